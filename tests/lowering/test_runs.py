"""Products whose tiles are cut at runs: persistent blocks pack the tiles, and pass over the rows past a run's end."""

import numpy as np
import pytest

import cutile as ct
from cutile.lowering.analysis.ir import find
from cutile.lowering.pipeline import lower
from tests.support.running import results
from tests.support.yardstick import small_integers

M, N, K, T, G = ct.axes("M N K T G")
COUNTS = [0, 300, 1, 0, 129, 64, 65]


@ct.kernel(x=ct.read(T, K), tokens=ct.read(M), w=ct.read(G, N, K), ends=ct.read(G), y=ct.write(M, N))
def experts(x, tokens, w, ends, y, *, rest=False, bm=128, bn=256):
    for block in ct.blocks({M: bm, N: bn}, runs={M: ends}, rest=rest):
        acc = ct.zeros(block.shape(M, N))
        for step in block.at({T: tokens[block]}).walk({K: 64}):
            acc += ct.dot(x[step], w[step], over=K)
        y[block] = acc + 1


def arguments_for(counts):
    ends = np.cumsum(counts, dtype=np.int32)
    tokens = np.arange(sum(counts) + 70, dtype=np.int32) * 7 % 50
    x, w = small_integers(50, 136, dtype=np.float16), small_integers(len(counts), 264, 136, dtype=np.float16)
    return [x, tokens, w, ends], [np.full((len(tokens), 264), -1, np.float16)]


CASES = {
    "default": (COUNTS, {}, {}),
    "rest": (COUNTS, {}, {"rest": True}),
    "more groups than lanes": ([3, 0, 70, 1] * 10, {}, {"rest": True}),
    "long runs, whose light tiles go last": ([513, 470, 600], {}, {}),
    "all empty": ([0, 0], {}, {}),
    "pingpong": (COUNTS, {"pingpong": True}, {"bm": 64}),
    "searched": (COUNTS, {"persistent": False}, {"rest": True}),
    "a cluster along the runs": (COUNTS, {"cluster": {M: 2}, "blocks": 6}, {}),
}


@pytest.mark.parametrize("name", CASES)
def test_each_row_is_multiplied_by_its_group(backend, name):
    counts, schedule, keywords = CASES[name]
    inputs, outputs = arguments_for(counts)
    x, tokens, w, ends = inputs
    expected = outputs[0].copy()
    expected[ends[-1] :] = 1 if keywords.get("rest") else -1
    for group, (count, end) in enumerate(zip(counts, ends, strict=True)):
        expected[end - count : end] = np.float32(x[tokens[end - count : end]]) @ w[group].T + 1
    (y,) = results(backend, experts.with_schedule(ct.Schedule(**schedule)), inputs, outputs, **keywords)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("ends", [[200, 100, 230], [-5, 10_000, 30]])
def test_ends_out_of_order_or_range_write_nothing_outside_the_result(ends):
    inputs, (y,) = arguments_for([100, 100, 30])
    whole = ct.to_device(np.concatenate([y, y, y]))
    experts(*map(ct.to_device, inputs[:-1]), ct.to_device(np.int32(ends)), whole[len(y) : 2 * len(y)])
    before, inside, after = np.split(whole.numpy(), 3)
    assert (before == -1).all() and (after == -1).all() and (inside[: ends[-1]] != -1).any(1).all()


def test_tiles_are_packed_and_gathers_stop_at_the_end_of_the_run():
    inputs, outputs = arguments_for(COUNTS)
    kernel = lower(experts.bind(*inputs, *outputs)[0], "stage")
    assert [source.get("unread") for source in find(kernel, "stage.source")] == ["M", None]
    assert any("passes over" in note for note in lower(kernel)["notes"])


def test_a_gather_is_whole_if_rows_are_mixed():
    @ct.kernel(**experts.specs)
    def centred(x, tokens, w, ends, y):
        for block in ct.blocks({M: 128, N: 128}, runs={M: ends}):
            acc = ct.zeros(block.shape(M, N))
            for step in block.at({T: tokens[block]}).walk({K: 64}):
                acc += ct.dot(x[step], w[step], over=K)
            y[block] = acc - acc.max(M)

    inputs, outputs = arguments_for(COUNTS)
    assert not any(op.get("unread") for op in find(lower(centred.bind(*inputs, *outputs)[0], "stage"), "stage.source"))
    assert centred.check(*inputs, *outputs).errors["y"] == 0


def test_a_box_is_not_multicast_if_another_in_its_slot_overruns_in_one_block_alone():
    @ct.kernel(a=ct.read(M, K), b=ct.read(N, K), ends=ct.read(G), d_a=ct.accumulate(M, K), d_b=ct.accumulate(N, K))
    def both(a, b, ends, d_a, d_b, stop):
        for block in ct.blocks({M: 128}, runs={M: ends}):
            for step in block.walk({N: 64, K: 64}, stop={N: stop}):
                weights = ct.dot(a[step], b[step], over=K).astype(ct.float16)
                d_a[step] += ct.dot(weights, b[step], over=N)
                d_b[step] += ct.dot(weights, a[step], over=M)

    a, b = small_integers(4096, 256, dtype=np.float16), small_integers(128, 256, dtype=np.float16)
    assert not any(both.check(a, b, np.int32([200, 330]), np.float32(a), np.float32(b), 100).errors.values())
