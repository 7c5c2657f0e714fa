"""Autotuning: what is dropped, what is left undisturbed, and what is remembered."""

import functools
import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import cutile as ct
from cutile.runtime import cache, driver
from cutile.runtime.cache import workers
from cutile.tuning import records, trials
from cutile.tuning.timing import Stopwatch
from examples.matmul import matmul
from tests.support import ROOT

M, N, R = ct.axes("M N R")


@ct.kernel(x=ct.read(M, N), y=ct.write(M, N), total=ct.accumulate(N))
def shift(x, y, total, *, bm=8, by=1):
    for block in ct.blocks({M: bm, N: 32}):
        total[block] += x[block].sum(M)
        y[block] = x[block] + by


ROWS = ct.candidates(bm=[4, 8])


def arrays(rows=20, place=ct.to_device):
    x = np.arange(rows * 32, dtype=np.float32).reshape(rows, 32)
    return x, [place(x.copy()), place(np.full_like(x, np.nan)), place(np.ones(32, np.float32))]


@pytest.fixture
def recorded(monkeypatch, tmp_path):
    """A file of tunings of the test's own, beside the shared cache of kernels."""
    monkeypatch.setattr(cache, "TUNINGS", tmp_path / "tunings.json")
    return tmp_path / "tunings.json"


@pytest.fixture
def rounds(monkeypatch, recorded):
    """Launches run as ever, but each reports a second for each row of its tile, less for more."""
    taken, real = [], Stopwatch.round

    def round(self, launches):
        assert all(seconds >= 0 for seconds in real(self, launches))
        taken.append(len(launches))
        return [1 / launch.keywords["bm"] for launch in launches]

    monkeypatch.setattr(Stopwatch, "round", round)
    return taken


def test_on_the_cpu_the_first_candidate_that_traces_runs(recorded):
    x, args = arrays(place=np.asarray)
    ct.autotune(shift, ct.candidates(bm=[0, 4]))(*args, by=3)
    np.testing.assert_array_equal(args[1], x + 3)
    assert not recorded.exists()


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda args: ct.autotune(shift, []), "give one or more"),
        (lambda args: ct.autotune(shift, [{"bm": 4}]), "ct.candidates"),
        (lambda args: ct.autotune(shift.function, ROWS), "under @ct.kernel"),
        (lambda args: ct.autotune(shift, ct.candidates(depth=[2])), "no constant depth"),
        (lambda args: ct.autotune(shift, ct.candidates({"depth": 2})), "pass a ct.Schedule"),
        (lambda args: ct.autotune(shift, ROWS, tolerance=-1), "0 or more"),
        (lambda args: ct.autotune(shift, ROWS, by="guess"), '"time" or "model"'),
        (lambda args: ct.autotune(shift, ROWS, by="model", tolerance=0.1), "no results to compare"),
        (lambda args: ct.autotune(shift, ROWS, by="model")(*args, bm=2), "passes bm, which is tuned"),
        (lambda args: ct.autotune(shift, ROWS, by="model").tune(args[0][:3], *args[1:]), "axis M is 3"),
        (lambda args: ct.autotune(shift, ct.candidates(ct.Schedule(split=2)), by="model")(*args), "no candidate"),
        (lambda args: ct.candidates(bm=4), r"bm=\[4\]"),
        (lambda args: ct.autotune(shift, ROWS)(*args, bm=2), "passes bm, which is tuned"),
        (lambda args: ct.autotune(shift, ROWS)(args[0][:3], *args[1:]), "axis M is 3"),
        (lambda args: ct.autotune(shift, ROWS).tune(*args), "needs a GPU"),
    ],
)
def test_mistakes(mistake, words):
    with pytest.raises(ct.TileError, match=words):
        mistake(arrays(place=np.asarray)[1])


def test_unfit_candidates_are_dropped_before_timing():
    @ct.kernel(x=ct.read(M, N), y=ct.write(M, N))
    def recur(x, y, *, bm):
        for block in ct.blocks({M: bm}):
            held = [x[block] * factor for factor in range(1, 13)]
            for _ in block.walk({R: 1}):
                held = [first * second for first, second in zip(held, held[1:] + held[:1], strict=True)]
            y[block] = sum(held)

    unfit = [
        ct.Candidate(bm=0),
        ct.Candidate(ct.Schedule(pingpong=True), bm=4),
        ct.Candidate(ct.Schedule(warpgroups=1), bm=24),
    ]
    tuning = ct.autotune(recur, [*unfit, ct.Candidate(bm=4)]).tuning(*np.zeros((2, 640, 128), np.float32), R=5)
    assert tuning.screen() == tuning.trials[-1:]
    assert [trial.dropped.split()[0] for trial in tuning.trials[:-1]] == ["refused:", "refused:", "spills"]


@pytest.mark.parametrize("workers_start", [True, False])
def test_compiles_run_in_workers_or_else_here(workers_start, empty_cache, monkeypatch):
    here, real = [], cache.compiler.compile_file
    monkeypatch.setattr(cache.compiler, "compile_file", lambda *args: here.append(args) or real(*args))
    monkeypatch.setattr(workers.os, "sched_getaffinity", lambda process: {0, 1})
    if not workers_start:
        monkeypatch.setattr(sys, "executable", "/bin/false")
    jobs = [("shift", shift.trace(*arrays(place=np.asarray)[1], bm=bm).emit()) for bm in (4, 8, 8)]
    assert sorted(job for job, binary in workers.compile_all(jobs) if binary.resources.registers) == sorted(jobs[:2])
    assert len(here) == (0 if workers_start else 2)


@pytest.mark.gpu
@pytest.mark.parametrize("in_place", [False, True])
def test_a_call_that_tunes_has_its_effect_once(in_place, rounds):
    x, (source, target, total) = arrays()
    target = source if in_place else target
    ct.autotune(shift, ROWS)(source, target, total)
    assert set(rounds) == {2}
    np.testing.assert_array_equal(target.numpy(), x + 1)
    np.testing.assert_array_equal(total.numpy(), x.sum(0) + 1)


@pytest.mark.gpu
def test_tune_writes_nothing_and_ranks_the_trials(rounds):
    _, args = arrays()
    before = [array.numpy() for array in args]
    found = ct.autotune(shift, ct.candidates(bm=[4, 0, 8])).tune(*args)
    assert [(trial.candidate.constants["bm"], trial.seconds) for trial in found] == [(8, 1 / 8), (4, 1 / 4), (0, None)]
    for array, contents in zip(args, before, strict=True):
        np.testing.assert_array_equal(array.numpy(), contents)


@pytest.mark.gpu
def test_a_winner_is_kept_by_size_class_and_device(rounds, recorded, monkeypatch):
    def tunes(rows, candidates=ROWS):
        rounds.clear()
        ct.autotune(shift, candidates)(*arrays(rows)[1])
        return bool(rounds)

    assert [tunes(20), tunes(20), tunes(32), tunes(33), tunes(20, ROWS[::-1])] == [True, False, False, True, True]
    assert [record["candidate"] for record in json.loads(recorded.read_text()).values()] == ["Candidate(bm=8)"] * 3
    another = driver.gpu(0)._replace(name="another")
    monkeypatch.setattr(driver, "hopper", lambda ordinal: another)
    assert [tunes(20), tunes(20)] == [True, False]
    for damage in ('{"cut', "[]", recorded.read_text().replace('"winner": 1', '"winner": 7')):
        recorded.write_text(damage)
        assert [tunes(20), tunes(20)] == [True, False]


@pytest.mark.gpu
def test_candidates_that_disagree_are_refused(recorded):
    x, args = arrays(2)
    differing = ct.candidates(by=[1, 3])
    with pytest.raises(ct.TileError, match=r"y differs by 0.031 .* Candidate\(by=1\) and Candidate\(by=3\)"):
        ct.autotune(shift, differing)(*args)
    assert np.isnan(args[1].numpy()).all() and not recorded.exists()
    ct.autotune(shift, differing, tolerance=0.1)(*args)
    assert set(np.unique(args[1].numpy() - x)) in ({1}, {3})


@pytest.mark.gpu
def test_a_terminal_gets_a_progress_bar(recorded, capsys, monkeypatch):
    tune = functools.partial(ct.autotune(shift, ROWS).tune, *arrays()[1])
    tune()
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    tune()
    assert "timing shift  [####" in capsys.readouterr().err


def test_nans_and_infinities_must_lie_in_the_same_places():
    expected = np.array([np.nan, np.inf, 4, 1])
    assert trials._gap(expected.copy(), expected) == 0
    assert trials._gap(np.array([np.nan, np.inf, 4, 2]), expected) == 0.25
    for wrong in ([0, np.inf, 4, 1], [np.nan, 4, 4, 1], [np.nan, np.inf, np.nan, 1]):
        assert not trials._gap(np.array(wrong), expected) < 1
    assert trials._gap(np.array([2**62 + 1]), np.array([2**62])) > 0


def test_processes_that_record_at_once_lose_nothing(empty_cache):
    script = """
import sys
from types import SimpleNamespace
from cutile.tuning import records
for number in range(30):
    with records.turn():
        records.save(f"{sys.argv[1]}{number}", {"winner": number})
"""
    ranks = [subprocess.Popen([sys.executable, "-c", script, rank], cwd=ROOT) for rank in "abc"]
    assert [rank.wait() for rank in ranks] == [0] * 3
    assert [records.winner(f"{rank}{number}") for rank in "abc" for number in range(30)] == [*range(30)] * 3
    cache.clear()
    assert records.winner("a0") is None


def product_arrays(m, n, k, place=np.asarray):
    return [place(np.empty(shape, ct.bfloat16.numpy)) for shape in [(m, k), (k, n), (m, n)]]


def test_hopeless_candidates_are_not_compiled(monkeypatch):
    compiled = []

    def compile_all(jobs):
        compiled.extend(jobs)
        return [(job, SimpleNamespace(resources=SimpleNamespace(spills=False))) for job in jobs]

    monkeypatch.setattr(workers, "compile_all", compile_all)
    tiles = ct.candidates(bm=[64, 128], bn=[16, 32, 64, 128, 192, 256])
    tuning = ct.autotune(matmul, tiles).tuning(*product_arrays(4096, 4096, 4096))
    fit = tuning.screen()
    assert len(compiled) == len(fit) == 9 and tuning.trials[-1] in fit
    assert all(trial in fit or trial.dropped.startswith("estimated at") for trial in tuning.trials)
    assert max(trial.estimate for trial in fit) <= min(trial.estimate for trial in tuning.trials if trial.dropped)


def test_a_winner_that_the_first_release_recorded_is_found(pretend, recorded, monkeypatch):
    key = "matmul at M<=8192 K<=64 N<=1024 on pretend with 132 SMs, b3dba9ed383ebc45f8eba8081a59ec26"
    recorded.write_text(json.dumps({key: {"winner": 1, "candidate": "Candidate(bn=256)", "seconds": 1e-5}}))
    monkeypatch.delattr(trials.Tuning, "run")
    arrays = product_arrays(4224, 1024, 64, pretend.array)
    assert ct.autotune(matmul, ct.candidates(bn=[128, 256])).tuning(*arrays).choose(None) == 1
