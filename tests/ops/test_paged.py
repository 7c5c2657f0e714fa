"""`ops.paged_attention` against float64."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import cutile as ct
from cutile.ops import _paged
from tests.ops.running import run, seldom_compiled
from tests.ops.test_attention import compare
from tests.support.yardstick import assert_rounded, random, rounding, wide


def cache(lengths, rows, heads, widths, dtype):
    """Shuffled pages with NaN wherever no sequence reaches, their table, and each sequence's own keys and values."""
    counts = [-(-length // rows) for length in lengths]
    pages = np.random.default_rng(rows).permutation(sum(counts) + 2)
    table = np.full((len(lengths), max(counts, default=0) + 1), pages[-1], np.int32)
    pools, sequences = [np.full((len(pages), rows, heads, width), np.nan, dtype) for width in widths], []
    for b, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        table[b, :count], pages, places = pages[:count], pages[count:], np.arange(length)
        sequences.append([random(length, heads, width, dtype=dtype, seed=2 * b + i) for i, width in enumerate(widths)])
        for pool, tokens in zip(pools, sequences[-1], strict=True):
            pool[table[b, places // rows], places % rows] = tokens
    return *pools, table, sequences


def check(
    backend, lengths, rows=16, heads=(8, 2), widths=(64, 64), dtype=ml_dtypes.bfloat16, stored=None, size=1, **options
):
    q = random(len(lengths), heads[0], widths[0], dtype=dtype, seed=99) * dtype(size)
    *pages, sequences = cache(lengths, rows, heads[1], widths, stored or dtype)
    out = backend.numpy(ct.ops.paged_attention(*map(backend.array, (q, *pages, np.int32(lengths))), **options))
    assert out.shape == (len(lengths), heads[0], widths[1]) and out.dtype == dtype
    scale = options.get("scale", widths[0] ** -0.5) * options.get("k_scale", 1)
    slack = rounding(dtype) + 32 * rounding(np.result_type(dtype, np.float32))
    for found, query, pair in zip(out, wide(q), sequences, strict=True):
        k, v = (wide(x).repeat(heads[0] // heads[1], 1) for x in pair)
        scores = np.einsum("hd,shd->hs", query, k) * scale
        weights = np.exp(scores - np.logaddexp.reduce(scores, 1, keepdims=True)) * options.get("v_scale", 1)
        assert_rounded(found, np.einsum("hs,shd->hd", weights, v), slack * np.einsum("hs,shd->hd", weights, abs(v)))


@pytest.mark.parametrize("rows", [1, 16, 24, 256])
def test_any_page_size_with_nan_in_what_is_unused(backend, rows):
    check(backend, [300, 1, 0, 128, 47], rows)


@pytest.mark.parametrize("lengths", [[2500], [5], [0], [129] * 9, []])
def test_one_long_sequence_is_split_and_short_ones_are_too(backend, lengths, monkeypatch):
    monkeypatch.setattr(_paged, "_CLEARLY", np.inf)
    monkeypatch.setattr(_paged._DECODES, "plans", {})
    check(backend, lengths)


@pytest.mark.parametrize(("heads", "widths"), [((3, 3), (128, 128)), ((71, 1), (80, 80)), ((12, 1), (256, 128))])
def test_heads_and_their_sizes(backend, heads, widths):
    check(backend, [150, 33], heads=heads, widths=widths, scale=0.05)


def test_an_fp8_cache_with_scales(backend):
    check(
        backend,
        [400, 70],
        32,
        widths=(128, 128),
        dtype=np.float16,
        stored=ml_dtypes.float8_e4m3fn,
        k_scale=0.5,
        v_scale=3,
    )


@pytest.mark.parametrize("size", [2.0**-90, 1, 2.0**90])
def test_bfloat16_queries_of_any_size_meet_an_fp8_cache(backend, size):
    check(backend, [200, 70], stored=ml_dtypes.float8_e4m3fn, size=size, scale=0.125 / size)


def test_float32(backend):
    check(backend, [100, 7], dtype=np.float32, widths=(32, 32))


def test_a_length_past_the_table_takes_all_of_it():
    q, pages, table = random(1, 2, 8), random(3, 4, 1, 8), np.int32([[2, 0]])
    found = [ct.ops.paged_attention(q, pages, pages, table, np.int64([n])).tolist() for n in (8, 2**40, -3, 0)]
    assert found[0] == found[1] != found[2] == found[3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": random(2, 3, 8)}, "multiple of the keys' heads"),
        ({"q": random(2, 4, 16)}, "one head size"),
        ({"q": random(2, 4, 1, 8)}, r"pass \[batch, heads, dim\]"),
        ({"lengths": np.int32([1])}, "one batch size"),
        ({"page_table": np.zeros((2, 3))}, "page_table holds float64"),
        ({"v_pages": random(5, 4, 2, 8, dtype=np.float16)}, "v_pages holds float16"),
        ({"v_scale": "2"}, "v_scale is '2'"),
        ({"q_ends": np.int32([1, 2, 2])}, "give q_ends, page_table and lengths one batch size"),
        ({"q_ends": np.float32([1, 2])}, "q_ends holds float32"),
        ({"sinks": random(2)}, "each of the 4 heads"),
        ({"window": 0}, "window is 0"),
        ({"v_pages": random(5, 4, 2, 577)}, "from 1 to 576"),
    ],
)
def test_refusals(change, message):
    pages, table = random(5, 4, 2, 8), np.zeros((2, 3), np.int32)
    given = {"q": random(2, 4, 8), "k_pages": pages, "v_pages": pages, "page_table": table, "lengths": table[:, 0]}
    with pytest.raises(ct.TileError, match=message):
        ct.ops.paged_attention(**given | change)


def test_many_uneven_sequences(backend):
    check(backend, [i * 53 % 200 if i != 131 else 3000 for i in range(150)])


def check_sequences(out, q, sequences, ends, **options):
    for found, queries, pair in zip(np.split(out, ends), np.split(q, ends), sequences, strict=False):
        found, *arrays = (x.swapaxes(0, 1) for x in (found, queries, *pair))
        compare(found, None, *arrays, causal=True, **options)
    assert not out[ends[-1] :].any()


@pytest.mark.parametrize(
    ("queries", "lengths", "options"),
    [
        ([4, 1, 0, 3], [1100, 17, 5, 2], {"sinks": random(8)}),
        ([600, 1], [650, 40], {}),
        ([150, 1, 70], [333, 90, 70], {"window": 100}),
    ],
    ids=["speculative", "prefill", "mixed"],
)
def test_several_queries_a_sequence(backend, queries, lengths, options):
    *pages, sequences = cache(lengths, 16, 2, (64, 64), ml_dtypes.bfloat16)
    q, ends = random(sum(queries) + 3, 8, 64, seed=99), np.cumsum(queries, dtype=np.int32)
    q[-3:] = np.nan
    out = run(backend, ct.ops.paged_attention, q, *pages, np.int32(lengths), q_ends=ends, **options)
    check_sequences(out, q, sequences, ends, **options)


@seldom_compiled
def test_what_lies_before_the_window_has_no_effect(backend):
    k, v, table, sequences = cache([700, 30], 16, 2, (64, 64), ml_dtypes.bfloat16)
    q, options, before = random(2, 8, 64), {"window": 250, "sinks": random(8)}, np.arange(450)
    k[table[0, before // 16], before % 16] = v[table[0, before // 16], before % 16] = np.nan
    out = run(backend, ct.ops.paged_attention, q, k, v, table, np.int32([700, 30]), **options)
    check_sequences(out, q, sequences, [1, 2], **options)


@pytest.mark.parametrize(("width", "first", "last"), [(576, 0, 512), (96, 16, 80), (64, 0, 64), (576, 0, 576)])
def test_values_that_are_columns_of_the_keys(backend, width, first, last):
    """The same shapes then come as two arrays, which must not be taken for one."""
    k, table, sequences = cache([150, 1, 67], 64, 1, (width,), ml_dtypes.bfloat16)
    q, (keys, others) = random(3, 20, width), map(backend.array, (k, -k))
    for pool, sign in [(keys, 1), (others, -1)]:
        out = run(
            backend,
            ct.ops.paged_attention,
            q,
            k_pages=keys,
            v_pages=pool[..., first:last],
            page_table=table,
            lengths=np.int32([150, 1, 67]),
        )
        check_sequences(out, q, [(x, x[..., first:last] * ml_dtypes.bfloat16(sign)) for (x,) in sequences], [1, 2, 3])


def test_latent_attention_loads_each_column_once():
    pages, table = np.empty((2, 64, 1, 576), ml_dtypes.bfloat16), np.int32([[0, 1]])
    with mock.patch("cutile.simulator.simulate") as simulate:
        ct.ops.paged_attention(random(1, 16, 576), pages, pages[..., :512], table, np.int32([100]))
    loads = [op for op in simulate.call_args.args[0].body.walk() if op.name == "tile.load"]
    assert sum(op.result.tile.count for op in loads if op.operands[0].name in ("k", "v")) == 64 * 576
