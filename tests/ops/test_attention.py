"""`ops.attention` against float64."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import cutile as ct
from cutile.ops import _attention
from tests.ops.running import run, seldom_compiled
from tests.support.yardstick import assert_rounded, random, rounding, wide


def reference(q, k, v, causal=False, scale=None, window=None, soft_cap=None, mask=True, sinks=None, kept=1):
    """The result, the log-sum-exp, and the result for |v|, by which a relative error in the weights scales."""
    k, v = (np.repeat(wide(x), q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = wide(q) @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores
    ahead = np.arange(k.shape[-2]) - np.arange(k.shape[-2] - q.shape[-2], k.shape[-2])[:, None]
    seen = (ahead <= (0 if causal else np.inf)) & (abs(ahead) < (window or np.inf))
    scores = np.where(mask, scores, -np.inf) if np.asarray(mask).dtype == bool else scores + wide(mask)
    seen = seen & (scores != -np.inf)
    lse = np.logaddexp.reduce(scores, -1, initial=-np.inf, where=seen)
    lse = lse if sinks is None else np.logaddexp(lse, wide(sinks)[:, None])
    weights = kept * np.exp(np.subtract(scores, lse[..., None], np.full_like(scores, -np.inf), where=seen))
    return weights @ v, lse, weights @ abs(v)


def compare(out, lse, q, k, v, **options):
    """The weights are rounded to the operands' type, and the scores and sums lose a few bits of float32."""
    expected, expected_lse, size = reference(q, k, v, **options)
    arithmetic = 32 * rounding(np.result_type(q.dtype, np.float32))
    assert out.dtype == q.dtype
    assert_rounded(out, expected, (rounding(q.dtype) + arithmetic) * size)
    if lse is not None:
        assert_rounded(lse, expected_lse, arithmetic * np.nan_to_num(1 + abs(expected_lse), posinf=0))


def check(backend, q, k, v, return_lse=False, **options):
    results = run(backend, ct.ops.attention, q, k, v, return_lse=return_lse, **options)
    out, lse = results if return_lse else (results, None)
    compare(out, lse, q, k, v, **options)


def inputs(queries, keys, size=64, width=None, heads=(2, 2), batch=1, dtype=bfloat16):
    shapes = [(heads[0], queries, size), (heads[1], keys, size), (heads[1], keys, width or size)]
    return [random(batch, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


@pytest.fixture
def full_tiles(monkeypatch):
    """The tiles of a problem that fills the chip, whatever the sizes are."""
    tiles = _attention.tiles
    monkeypatch.setattr(_attention, "tiles", lambda *facts: [max(tiles(*facts))])
    monkeypatch.setattr(_attention._ATTENTIONS, "plans", {})


@pytest.mark.parametrize(
    ("size", "width", "causal"),
    [(32, 32, False), (80, 80, True), (96, 96, False), (128, 128, False), (256, 256, True), (192, 128, True)],
)
def test_head_sizes(backend, full_tiles, size, width, causal):
    check(backend, *inputs(150, 333, size, width), causal=causal)


def test_head_sizes_that_nothing_divides(backend):
    check(backend, *inputs(50, 70, 37, 5, dtype=np.float16))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_wide_types_keep_their_accuracy(backend, dtype):
    check(backend, *inputs(50, 70, 24, dtype=dtype), causal=True, scale=0.3)


@pytest.mark.parametrize(("queries", "keys"), [(333, 333), (300, 700), (700, 300), (256, 256), (257, 1)])
def test_causal_is_aligned_to_the_last_key(backend, full_tiles, queries, keys, monkeypatch):
    monkeypatch.setenv("HOPPER_EMU_SEED", str(queries))
    check(backend, *inputs(queries, keys, heads=(4, 2), batch=2), causal=True, return_lse=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [1, 100, 300, 2**70])
def test_window(backend, full_tiles, causal, window):
    check(backend, *inputs(400, 650), causal=causal, window=window)
    check(backend, *inputs(400, 150), causal=causal, window=window)


def test_keys_outside_every_window_are_not_walked(backend, full_tiles):
    q, k, v = inputs(200, 650)
    hidden = [x.copy() for x in (k, v)]
    for array in hidden:
        array[:, :, :351] = np.nan
    out = ct.ops.attention(*map(backend.array, (q, *hidden)), causal=True, window=100)
    compare(backend.numpy(out), None, q, k, v, causal=True, window=100)


@pytest.mark.parametrize("soft_cap", [0.5, 50])
def test_soft_cap(backend, soft_cap):
    check(backend, *inputs(60, 200), causal=True, soft_cap=soft_cap, return_lse=True)


@pytest.mark.parametrize("scale", [0, -0.2])
def test_scales_that_are_not_positive(backend, scale):
    check(backend, *inputs(60, 200), causal=True, scale=scale)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": 50}], ids=str)
def test_one_query_for_each_grouped_head(backend, options):
    check(backend, *inputs(1, 333, heads=(8, 2), batch=3), return_lse=True, **options)


@pytest.mark.parametrize(("queries", "options"), [(1, {}), (40, {"causal": True, "window": 1100})], ids=str)
def test_few_queries_split_their_many_keys(backend, queries, options):
    check(backend, *inputs(queries, 1300, heads=(2, 1)), return_lse=True, **options)


def test_heads_inside_tokens(backend, full_tiles):
    q, k, v = random(2, 300, 3, 2, 64).transpose(2, 0, 3, 1, 4)
    check(backend, q, k, v, causal=True, window=200)


@pytest.mark.parametrize("sizes", [(0, 5, 1, 2), (5, 0, 1, 2), (5, 5, 0, 2)], ids=["queries", "keys", "batch"])
def test_nothing_along_an_axis(backend, sizes):
    queries, keys, batch, heads = sizes
    check(backend, *inputs(queries, keys, heads=(heads, heads), batch=batch), return_lse=True)


@pytest.mark.parametrize("options", [{}, {"causal": True, "window": 150}], ids=str)
def test_ragged_batches(backend, full_tiles, options, monkeypatch):
    """Sequences with no query, no key or fewer keys than queries, and NaN in the next sequence and past the last."""
    q_ends, k_ends = (np.cumsum(n, dtype=np.int32) for n in ([130, 0, 7, 1, 200, 40], [300, 9, 0, 129, 77, 40]))
    q, k, v = (x[0].swapaxes(0, 1).copy() for x in inputs(400, 600, heads=(4, 2)))
    k[300:309] = v[300:309] = k[555:] = v[555:] = q[378:] = np.nan
    for seed in range(2):
        monkeypatch.setenv("HOPPER_EMU_SEED", str(seed))
        ends = {"q_ends": backend.array(q_ends), "k_ends": backend.array(k_ends.astype(np.int64))}
        out, lse = map(
            backend.numpy, ct.ops.attention(*map(backend.array, (q, k, v)), return_lse=True, **ends, **options)
        )
        runs = [
            np.split(out, q_ends),
            np.split(lse, q_ends),
            np.split(q, q_ends),
            *(np.split(x, k_ends) for x in (k, v)),
        ]
        for parts in list(zip(*runs, strict=True))[:-1]:
            compare(*(part.swapaxes(0, 1) for part in parts), **options)


def test_a_nan_in_a_query_stays_in_its_row(backend):
    q, k, v = inputs(60, 200)
    q[0, 1, 7, 3] = np.nan
    out = wide(backend.numpy(ct.ops.attention(*map(backend.array, (q, k, v)), causal=True, scale=0)))
    assert np.isnan(out[0, 1, 7]).all() and np.isnan(out).sum() == 64


@pytest.mark.parametrize(("queries", "heads"), [(4, (8, 2)), (3, (14, 2)), (64, (6, 2)), (5, (71, 1))], ids=str)
def test_a_groups_heads_and_few_queries_share_a_tile(backend, queries, heads):
    sinks = 3 * random(heads[0], seed=5)
    sinks[:2] = -np.inf, 200
    check(backend, *inputs(queries, 1100, heads=heads), causal=True, window=1050, sinks=sinks, return_lse=True)


@pytest.mark.parametrize(
    ("shape", "dtype", "queries"),
    [((2, 1, 1, 203), bool, 90), ((90, 1), bool, 90), ((2, 4, 5, 203), bool, 5), ((4, 90, 203), bfloat16, 90)],
    ids=str,
)
def test_masks_broadcast(backend, shape, dtype, queries):
    """Some rows see no key, and some none of the first tiles'."""
    seen = np.random.default_rng(0).random(shape) < 0.7
    seen.reshape(-1, shape[-1])[0], seen.reshape(-1, shape[-1])[1, :150] = False, False
    mask = seen if dtype is bool else np.where(seen, random(*shape), -np.inf).astype(dtype)
    check(backend, *inputs(queries, 203, heads=(4, 2), batch=2), mask=mask, causal=True, return_lse=True)


@seldom_compiled
def test_a_mask_of_the_least_float_is_added_like_any_other(backend):
    q, k, v = inputs(20, 150)
    mask = np.where(np.arange(150) >= 10 * np.arange(20)[:, None], 0, np.finfo(np.float32).min).astype(np.float32)
    out = run(backend, ct.ops.attention, q, k, v, mask=mask)
    compare(out[:, :, :15], None, q[:, :, :15], k, v, mask=mask[:15])
    compare(out[:, :, 15:], None, q[:, :, 15:], k, v, scale=0)  # it swamps the scores, as in PyTorch


def draws(seed, tokens, heads, keys):
    """What the docs say that dropout compares with its probability, as [heads, tokens, keys]."""
    (n,) = ct.axes("N")

    @ct.kernel(index=ct.read(n), out=ct.write(n))
    def draw(index, out, seed):
        for block in ct.blocks({n: 4096}):
            out[block] = ct.rand(seed, index[block])

    index = (np.asarray(tokens)[:, None] * heads + np.arange(heads)[:, None, None] << 32) + np.arange(keys)
    draw(index.ravel(), out := np.empty(index.size, np.float32), seed)
    return out.reshape(index.shape)


@pytest.mark.parametrize(("queries", "seed"), [(70, 2**40 + 1), (70, np.array(7)), (3, np.int32([5, 6]))], ids=str)
def test_dropout_follows_the_seed(backend, queries, seed):
    q, k, v = inputs(queries, 150, heads=(4, 2), batch=2)
    out, lse = run(backend, ct.ops.attention, q, k, v, causal=True, dropout=0.25, seed=seed, return_lse=True)
    streams = [(int(x), 0) for x in seed] if np.ndim(seed) else [(int(seed), 0), (int(seed), queries)]
    kept = np.stack([draws(x, first + np.arange(queries), 4, 150) >= 0.25 for x, first in streams])
    assert abs(kept.mean() - 0.75) < 0.03
    compare(out, lse, q, k, v, causal=True, kept=kept / 0.75)


def test_ragged_dropout_is_that_of_the_dense_batch():
    q, k, v = inputs(20, 30, batch=3)
    flat = [x.swapaxes(1, 2).reshape(-1, 2, 64) for x in (q, k, v)]
    for seed in (3, np.int64([1, 2, 3])):
        options = {"dropout": 0.5, "seed": seed}
        ragged = ct.ops.attention(*flat, q_ends=np.int32([20, 40, 60]), k_ends=np.int32([30, 60, 90]), **options)
        dense = ct.ops.attention(q, k, v, **options).swapaxes(1, 2).reshape(ragged.shape)
        np.testing.assert_allclose(wide(ragged), wide(dense), atol=2**-6)
    assert not ct.ops.attention(q, k, v, dropout=1, seed=0).any()
