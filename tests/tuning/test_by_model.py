"""Autotuning by the estimator, which needs no GPU and runs nothing."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cutile as ct
from cutile.grammar.nodes import schedule_of
from cutile.tuning import ranking
from examples.matmul import matmul
from tests.support.yardstick import small_integers

M, N, K = ct.axes("M N K")

TILES = ct.candidates(bm=[64, 128], bn=[64, 128, 256])


def empty(m, n, k):
    return [np.empty(shape, ct.bfloat16.numpy) for shape in [(m, k), (k, n), (m, n)]]


def best(candidates, *shape, kernel=matmul):
    found = ct.autotune(kernel, candidates, by="model").tune(*empty(*shape))[0].candidate
    return found.schedule, found.constants


@pytest.mark.parametrize(
    ("shape", "schedule", "tile"),
    [
        ((512, 512, 32768), ct.Schedule(cluster={M: 2}, split="fill"), {"bm": 128, "bn": 128}),
        ((4096, 4096, 4096), ct.Schedule(cluster={M: 2}), {"bm": 128, "bn": 256}),
        ((4224, 1024, 4096), ct.Schedule(cluster={N: 2}), {"bm": 128, "bn": 256}),
    ],
)
def test_a_plain_matmul_gets_what_the_op_gets(shape, schedule, tile):
    assert best(TILES, *shape) == (schedule, tile)


def test_fields_that_a_candidate_sets_are_kept():
    schedule = ct.Schedule(depth=3, cluster={}, split=1)
    assert best(ct.candidates(schedule, bn=[128]), 512, 512, 32768)[0] == schedule


def test_with_no_candidates_it_chooses_the_schedule_of_a_module():
    module = matmul.trace(*empty(512, 512, 32768))
    assert ct.autotune(module, by="model").tune(*empty(512, 512, 32768))[0].candidate.schedule.split == "fill"


def test_a_split_that_lowering_refuses_gives_way():
    @ct.kernel(a=ct.read(M, K), b=ct.read(K, N), c=ct.write(M, N))
    def decaying(a, b, c):
        for block in ct.blocks({M: 64, N: 64}):
            acc = ct.zeros(block.shape(M, N), ct.float32)
            for step in block.walk({K: 64}):
                acc = acc * 0.5 + ct.dot(a[step], b[step], over=K)
            c[block] = acc

    first, *_, last = ct.autotune(decaying, by="model").tune(*empty(64, 64, 32768))
    assert first.candidate.schedule.split is None and last.dropped.startswith("refused")
    assert last.estimate < first.estimate and first.seconds is None


def test_a_candidate_that_spills_gives_way():
    trials = ct.autotune(matmul, ct.candidates(bm=[256, 128], bn=[256]), by="model").tune(*empty(4096, 4096, 4096))
    assert trials[0].candidate.constants["bm"] == 128 and "spills" in trials[-1].dropped


def test_a_call_runs_the_choice_and_is_right(backend):
    a, b = small_integers(70, 8200, dtype=np.float16), small_integers(8200, 136, dtype=np.float16)
    c = backend.array(np.zeros((70, 136), np.float32))
    ct.autotune(matmul, ct.candidates(bn=[64, 256]), by="model")(backend.array(a), backend.array(b), c)
    assert_array_equal(backend.numpy(c), a.astype(np.float32) @ b.astype(np.float32))


def test_each_shape_is_ranked_once_and_launched_once(pretend, monkeypatch):
    pretend.runs, rankings, real = False, [], ranking.Ranking.winner
    monkeypatch.setattr(ranking.Ranking, "winner", lambda self, *args: rankings.append(self) or real(self, *args))
    tuned = ct.autotune(matmul, ct.candidates(bn=[128]), by="model")
    for depth in (32768, 32768, 256, 32768):
        tuned(*map(pretend.array, empty(512, 512, depth)))
    assert len(rankings) == 2
    assert [schedule_of(kernel).split for kernel in pretend.loaded] == ["fill", None]


def test_an_empty_call_launches_nothing(pretend):
    ct.autotune(matmul, TILES, by="model")(*map(pretend.array, empty(0, 512, 64)))
    assert not pretend.loaded


def test_a_call_in_place_does_not_get_a_split_that_only_other_calls_allow(backend):
    @ct.kernel(x=ct.read(M, N), y=ct.write(M, N))
    def normalise(x, y):
        for block in ct.blocks({M: 1}):
            top = ct.full(block.shape(M), -np.inf)
            for step in block.walk({N: 256}):
                top = ct.maximum(top, x[step].max(N))
            for step in block.walk({N: 256}):
                y[step] = x[step] - top

    x, tuned = small_integers(2, 65536), ct.autotune(normalise, by="model")
    assert tuned.tune(x, x.copy())[0].candidate.schedule.split
    tuned(both := backend.array(x.copy()), both)
    assert_array_equal(backend.numpy(both), x - x.max(1, keepdims=True))
