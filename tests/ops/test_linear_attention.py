"""`ops.linear_attention` against its recurrence in float64."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import cutile as ct
from cutile.ops import _linear
from tests.ops.running import run, seldom_compiled
from tests.support.yardstick import random, rounding, wide


def reference(q, k, v, g, beta, state=None, scale=None):
    """Of one sequence, a token at a time."""
    q, k = (wide(x).repeat(v.shape[1] // x.shape[1], 1) for x in (q, k))
    out, state = np.empty(v.shape), np.zeros((*k.shape[1:], v.shape[2])) if state is None else wide(state)
    for t, (key, value) in enumerate(zip(k[:, :, None], wide(v)[:, :, None], strict=True)):
        state = state * np.exp(wide(g[t]))[:, None, None]
        state = state + key.mT * (value if beta is None else wide(beta[t])[:, None, None] * (value - key @ state))
        out[t] = (q[t, :, None] @ state)[:, 0]
    return out * (scale or q.shape[2] ** -0.5), state


def inputs(*tokens, heads=(2, 2), sizes=(64, 64), dtype=bfloat16, delta_rule=True):
    q, k = (random(*tokens, heads[0], sizes[0], dtype=float, seed=seed) for seed in range(2))
    g, beta = np.random.default_rng(0).random((2, *tokens, heads[1]), np.float32)
    k, v = k / np.linalg.norm(k, axis=-1, keepdims=True), random(*tokens, heads[1], sizes[1], dtype=dtype, seed=2)
    return [q.astype(dtype), k.astype(dtype), v, -0.02 * g, beta.astype(dtype) if delta_rule else None]


def assert_close(found, expected, dtype, growth=1):
    """The state and the weights are rounded to the operands' type on their way to each product."""
    roundings = growth * (4 if np.dtype(dtype).itemsize == 2 else 32)
    assert found.shape == expected.shape
    assert abs(wide(found) - expected).max(initial=0) <= roundings * rounding(dtype) * abs(expected).max(initial=0)


def check(backend, arrays, state=None, **options):
    out, last = run(backend, ct.ops.linear_attention, *arrays, state=state, **options)
    assert out.dtype == arrays[0].dtype and last.dtype == np.result_type(out.dtype, np.float32)
    for b in range(len(out)):
        own = [x if x is None else x[b] for x in (*arrays, state)]
        for found, expected in zip((out[b], last[b]), reference(*own, **options), strict=True):
            assert_close(found, expected, out.dtype)


@pytest.fixture
def parts(monkeypatch):
    def cut(count):
        choose = _linear.choose
        monkeypatch.setattr(_linear, "choose", lambda *call: (choose(*call)[0], count))
        monkeypatch.setattr(_linear._RECURRENCES, "plans", {})

    return cut


@pytest.mark.parametrize(
    ("length", "sizes", "dtype", "delta_rule"),
    [
        (150, (128, 128), bfloat16, True),
        (1, (64, 64), bfloat16, True),
        (0, (64, 64), bfloat16, True),
        (70, (256, 72), np.float16, True),
        (70, (20, 37), np.float32, True),
        (40, (8, 8), np.float64, True),
        (133, (40, 136), bfloat16, False),
    ],
)
def test_both_rules_from_a_state(backend, length, sizes, dtype, delta_rule):
    arrays = inputs(2, length, heads=(1, 2), sizes=sizes, dtype=dtype, delta_rule=delta_rule)
    check(backend, arrays, state=random(2, 2, *sizes, dtype=np.float32), scale=0.3)


def test_repeated_keys_and_decays_of_zero():
    """Summing the powers of the keys' overlaps would cancel numbers of 10¹⁸ here."""
    q, k, v, g, beta = inputs(1, 200)
    k[:, :130], g[:, :130], beta[:, :130] = k[:, :1], 0, 1
    g[0, 140, 0], g[0, 150:153, 1] = -np.inf, -1e30
    out, _ = ct.ops.linear_attention(q, k, v, g, beta)
    expected, _ = reference(q[0], k[0], v[0], g[0], beta[0])
    assert_close(out[0], expected, bfloat16, growth=8)  # a chunk's 64 roundings all lie along one key


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("delta_rule", [False, True])
@seldom_compiled
def test_ragged_sequences_whole_or_cut(backend, parts, count, delta_rule):
    parts(count)
    arrays, ends = inputs(520, delta_rule=delta_rule), np.int32([70, 70, 71, 450])
    for array in arrays[: 4 + delta_rule]:
        array[450:] = np.nan
    state = random(4, 2, 64, 64, dtype=np.float32)
    out, last = run(backend, ct.ops.linear_attention, *arrays, ends=ends, state=state)
    for b, run_of in enumerate(map(slice, [0, *ends], ends)):
        expected = reference(*(x if x is None else x[run_of] for x in arrays), state[b])
        assert_close(out[run_of], expected[0], bfloat16)
        assert_close(last[b], expected[1], bfloat16)
    assert not out[450:].any()


@pytest.mark.parametrize("ends", [None, np.int64([600])], ids=["dense", "ragged"])
def test_one_long_sequence_is_cut_across_blocks(ends):
    arrays = inputs(1, 600, heads=(1, 1), sizes=(16, 24), dtype=np.float32)
    assert len(_linear._RECURRENCES.find([*arrays, None, None], None)) == 3
    out, last = ct.ops.linear_attention(*arrays, ends=ends)
    for found, expected in zip((out[0], last[0]), reference(*(x[0] for x in arrays)), strict=True):
        assert_close(found, expected, np.float32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": random(5, 2, 8)}, r"pass \[batch, seq, heads, dim\]"),
        ({"k": random(2, 5, 2, 4)}, "give q and k one shape"),
        ({"v": random(2, 5, 2, 8, dtype=np.float32)}, "v holds float32"),
        ({"v": random(2, 5, 3, 8)}, "a multiple of the heads"),
        ({"beta": random(2, 5)}, "the shape of v without"),
        ({"g": np.zeros((2, 5, 2), np.int32)}, "g holds int32"),
        ({"state": random(2, 2, 8, 4)}, r"the shape \(2, 2, 8, 8\)"),
        ({"ends": np.int32([5, 10])}, "or a batch of 1"),
        ({"scale": "1"}, "scale is '1'"),
    ],
)
def test_refusals(change, message):
    given = dict(zip(["q", "k", "v", "g", "beta"], inputs(2, 5, sizes=(8, 8)), strict=True))
    with pytest.raises(ct.TileError, match=message):
        ct.ops.linear_attention(**given | change)
