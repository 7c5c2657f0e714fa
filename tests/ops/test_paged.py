"""`ops.paged_attention` against float64."""

import ml_dtypes
import numpy as np
import pytest

import cutile as ct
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
def test_one_long_sequence_is_split_and_short_ones_are_too(backend, lengths):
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
    ],
)
def test_refusals(change, message):
    pages, table = random(5, 4, 2, 8), np.zeros((2, 3), np.int32)
    given = {"q": random(2, 4, 8), "k_pages": pages, "v_pages": pages, "page_table": table, "lengths": table[:, 0]}
    with pytest.raises(ct.TileError, match=message):
        ct.ops.paged_attention(**given | change)


def test_many_uneven_sequences(backend):
    check(backend, [i * 53 % 200 if i != 131 else 3000 for i in range(150)])
