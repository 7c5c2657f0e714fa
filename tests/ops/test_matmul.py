"""`ops.matmul` and `ops.gated_matmul` against float64."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from numpy.testing import assert_array_equal

import cutile as ct
from cutile.ops import _matmul
from cutile.ops._matmul import Tiling, choose
from tests.ops.running import run, seldom_compiled
from tests.support.yardstick import assert_rounded, random, wide

ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}


def summing_error(a, b, bits=21):
    """What adding up the products in float32 may lose: a few roundings of the sum of their sizes."""
    return 2.0**-bits * (abs(wide(a)) @ abs(wide(b)))


def check(backend, a, b, dtype=None, bits=21, **options):
    result = backend.numpy(ct.ops.matmul(backend.array(a), backend.array(b), **options))
    assert result.dtype == (dtype or a.dtype)
    assert_rounded(result, wide(a) @ wide(b), summing_error(a, b, bits))


def padded(rows, columns, **options):
    """A matrix whose rows start at multiples of 16 bytes, whatever its width."""
    return random(rows, -(-columns // 16) * 16 + 16, **options)[:, :columns]


@pytest.fixture
def force(monkeypatch):
    """Sets the tiles and the schedule, as a large product or another GPU would."""

    def apply(*tile, **schedule):
        monkeypatch.setattr(_matmul, "choose", lambda *problem: (Tiling(*tile), ct.Schedule(**schedule)))
        monkeypatch.setattr(_matmul._MATMULS, "plans", {})
        monkeypatch.setattr(_matmul._GATED, "plans", {})

    return apply


@pytest.mark.parametrize("shape", [(1, 1, 1), (127, 255, 65), (1000, 520, 328), (3, 200, 136), (24, 200, 136)], ids=str)
def test_shapes(backend, shape, monkeypatch):
    m, n, k = shape
    for seed in range(2):
        monkeypatch.setenv("HOPPER_EMU_SEED", str(seed))
        check(backend, random(m, k, seed=seed), random(k, n, seed=seed + 2))


@pytest.mark.parametrize(
    ("tile", "cluster"),
    [((128, 256), {"M": 2}), ((128, 192), {"N": 2}), ((128, 128), {"M": 2}), ((128, 96), {}), ((128, 176), {"M": 2})],
    ids=str,
)
def test_tiles(backend, tile, cluster, force, monkeypatch):
    """The tile counts are odd, the tiles outnumber a small GPU's blocks, and K runs from one step to past the ring."""
    force(*tile, 64, cluster=cluster)
    for seed, k in enumerate([8, 72, 200, 584]):
        monkeypatch.setenv("HOPPER_EMU_SEED", str(seed))
        check(backend, random(5 * 128 - 7, k, seed=seed), random(3 * tile[1] - 8, k, seed=9).T)


@pytest.mark.parametrize("shape", [(0, 8, 8), (8, 0, 8), (40, 24, 0)], ids=str)
def test_empty_axes(backend, shape):
    m, n, k = shape
    check(backend, random(m, k), random(k, n))


def test_an_empty_batch(backend):
    check(backend, random(0, 3, 8, 8), random(3, 8, 8))
    check(backend, random(2, 0, 8, 8), random(8, 8))


def test_no_depth_leaves_the_bias(backend):
    a, b, bias = random(40, 0), random(0, 24), random(24)
    result = ct.ops.matmul(backend.array(a), backend.array(b), bias=backend.array(bias), activation="relu")
    assert_array_equal(wide(backend.numpy(result)), np.tile(np.maximum(wide(bias), 0), (40, 1)))


VIEWS = {
    "a transposed": lambda a, b: (a.T[:104], b[:, :120]),
    "both transposed": lambda a, b: (a.T[:104], b.T[:, :120]),
    "shifted by one": lambda a, b: (a[:104, 1:], b[1:, 1:121]),
    "shifted by two": lambda a, b: (a[:104, 2:], b[2:, 2:122]),
    "stepped and reversed": lambda a, b: (a[:104, ::2], b[::-2, :120]),
    "broadcast": lambda a, b: (np.broadcast_to(a[:1], (104, 136)), b[:, :120]),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_after_an_aligned_call(backend, view):
    a, b = random(136, 136), random(136, 136, seed=1)
    check(backend, a[:104], b[:, :120])
    check(backend, *VIEWS[view](a, b))


@pytest.mark.parametrize(
    ("left", "right"),
    [((2, 3), (2, 3)), ((2, 3), ()), ((2, 1), (3,)), ((2, 1, 2, 1), (1, 2, 1, 2))],
    ids=str,
)
def test_batches_broadcast(backend, left, right):
    check(backend, random(*left, 40, 24), random(*right, 24, 56, seed=1))


def test_batches_that_do_not_merge(backend):
    check(backend, random(2, 40, 3, 24).swapaxes(1, 2), random(3, 2, 24, 56, seed=1).swapaxes(0, 1))
    check(backend, random(3, 50, 24)[:, :40], np.broadcast_to(random(24, 56, seed=1), (3, 24, 56)))


def test_rows_that_share_weights_become_one_matrix(monkeypatch):
    shapes = []
    monkeypatch.setattr(_matmul, "choose", lambda *args: shapes.append(args[1]["out"].shape) or choose(*args))
    ct.ops.matmul(random(5, 7, 1, 8), random(8, 8))
    assert shapes == [(35, 8)]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_float_types(backend, dtype):
    a, b = random(70, 100, dtype=dtype), random(100, 92, dtype=dtype, seed=1)
    check(backend, a, b, bits=50 if dtype is np.float64 else 21)


def test_tf32_on_request(backend):
    check(backend, random(70, 100, dtype=np.float32), random(92, 100, dtype=np.float32).T, bits=10, precision="tf32")


def coarse_summing_error(a, b, depth):
    """The most that the tensor cores lose of positive fp8 products, in sums that start afresh every `depth` of them.

    An instruction adds 32 products to the sum. It cuts each of them, the old sum and the new one to 13 bits below the
    largest, which is at most the new sum.
    """
    lost = total = 0
    for start in range(0, len(b), 32):
        products = wide(a[:, start : start + 32, None]) * wide(b[start : start + 32])
        total = products.sum(1) + (total if start % depth else 0)
        unit = 2 ** (np.floor(np.log2(total)) - 13)
        lost += (products % unit[:, None]).sum(1) + 2 * unit
    return lost


@pytest.mark.parametrize(("precision", "depth"), [(None, 128), ("fast", 16384)])
def test_fp8_sums_of_positive_data(backend, precision, depth):
    a, b = (abs(random(72, 16384, dtype=np.float32, seed=seed)).astype(float8_e4m3fn) for seed in range(2))
    result = ct.ops.matmul(backend.array(a), backend.array(b.T), out_dtype=np.float32, precision=precision)
    slack = summing_error(a, b.T) + coarse_summing_error(a, b.T, depth)
    assert_rounded(backend.numpy(result), wide(a) @ wide(b.T), slack)


def test_fp8_of_two_kinds_in_any_order(backend):
    a, b = random(80, 144, dtype=float8_e4m3fn), random(144, 96, dtype=float8_e5m2, seed=1)
    check(backend, a, b, bfloat16, bits=11)


@pytest.mark.parametrize("order", ["C", "F"])
def test_int8_is_exact(backend, order):
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 144, 144), np.int8)
    result = backend.numpy(ct.ops.matmul(backend.array(a[:77]), backend.array(np.asarray(b, order=order))))
    assert result.dtype == np.int32
    assert_array_equal(result, wide(a[:77]) @ wide(b))


@pytest.mark.parametrize(("activation", "bias_shape"), [("relu", (2, 50, 1)), ("gelu", (120,)), ("silu", (50, 120))])
def test_bias_and_activation(backend, activation, bias_shape):
    a, b, bias = random(2, 50, 72), random(72, 120, seed=1), random(*bias_shape, dtype=np.float32, seed=2)
    bias.flat[:2] = 5000, -5000
    result = ct.ops.matmul(backend.array(a), backend.array(b), bias=backend.array(bias), activation=activation)
    expected = ACTIVATIONS[activation](wide(a) @ wide(b) + bias)
    assert_rounded(backend.numpy(result), expected, 2 * summing_error(a, b) + 2.0**-22 * abs(bias))


def test_integer_products_become_floats_where_the_epilogue_needs_it():
    a, bias = np.ones((2, 2), np.int8), np.full(2, 0.5, np.float32)
    assert ct.ops.matmul(a, a, bias=bias).tolist() == [[2.5, 2.5]] * 2
    assert ct.ops.matmul(a, a, activation="silu").dtype == np.float32
    assert ct.ops.matmul(a, a, bias=a[0], activation="relu").dtype == np.int32


@pytest.mark.parametrize("transposed", [False, True])
def test_out_keeps_its_neighbours(backend, transposed):
    a, b, whole = padded(67, 72), padded(72, 67, seed=1), backend.array(np.full((80, 80), 7, np.float32))
    out = (whole.T if transposed else whole)[:67, :67]
    assert ct.ops.matmul(backend.array(a), backend.array(b), out=out) is out
    assert_rounded(backend.numpy(out), wide(a) @ wide(b), summing_error(a, b))
    assert (backend.numpy(whole)[67:] == 7).all() and (backend.numpy(whole)[:, 67:] == 7).all()


def test_adding_to_out_in_place(backend):
    a, b, before = random(2, 50, 72), random(72, 120, seed=1), random(2, 50, 120, seed=2)
    out = backend.array(before.copy())
    ct.ops.matmul(backend.array(a), backend.array(b), bias=out, out=out)
    assert_rounded(backend.numpy(out), wide(a) @ wide(b) + wide(before), 2 * summing_error(a, b))


@pytest.mark.parametrize(
    ("m", "dtype", "tile"), [(5, bfloat16, None), (300, bfloat16, (128, 128, 64)), (100, float8_e4m3fn, None)], ids=str
)
def test_gated(backend, m, dtype, tile, force):
    if tile:
        force(*tile, cluster={"M": 2})
    a, gate, up = random(m, 144, dtype=dtype), *(random(200, 144, dtype=dtype, seed=seed).T for seed in (1, 2))
    result = backend.numpy(ct.ops.gated_matmul(*map(backend.array, (a, gate, up))))
    opened, raised = ACTIVATIONS["silu"](wide(a) @ wide(gate)), wide(a) @ wide(up)
    bits = 21 if dtype is bfloat16 else 11
    slack = 2 * summing_error(a, gate, bits) * abs(raised) + summing_error(a, up, bits) * abs(opened)
    assert result.dtype == bfloat16
    assert_rounded(result, opened * raised, slack)


@pytest.mark.parametrize(("left", "right"), [((40,), (2, 40, 24)), ((40,), (40,)), ((3, 5, 40), (40,))], ids=str)
@seldom_compiled
def test_vectors(backend, left, right):
    a, b = random(*left), random(*right, seed=1)
    expected = np.asarray(wide(a) @ wide(b))
    bias = np.asarray(random(*expected.shape[-1:], seed=2)) if expected.shape else np.array(2, bfloat16)
    found = run(backend, ct.ops.matmul, a, b, bias=bias)
    assert found.shape == expected.shape
    assert_rounded(found.ravel(), np.ravel(expected + wide(bias)), 2**-16)


def spread(scale, sides, shape):
    return wide(scale).repeat(sides[0], -2).repeat(sides[1], -1)[..., : shape[-2], : shape[-1]]


@pytest.mark.parametrize(
    ("dtype", "left", "right"),
    [
        (float8_e4m3fn, (1, 128), (128, 128)),
        (float8_e4m3fn, (999, 999), (999, 999)),
        (float8_e4m3fn, (128, 32), (64, 1)),
        (float8_e4m3fn, (1, 999), (4, 1)),
        (np.int8, (1, 64), (999, 999)),
        (np.int8, (1, 999), (999, 1)),
    ],
    ids=str,
)
def test_scales_cover_what_their_shapes_say(backend, dtype, left, right):
    """Each batch has its own scales for a, so they must not be folded into its rows as if they were one matrix's."""
    size = 30 if dtype is np.int8 else 1
    a, b = ((size * random(*shape, dtype=float).clip(-4, 4)).astype(dtype) for shape in [(2, 151, 328), (263, 328)])
    a_scale = random(2, -(-151 // left[0]), -(-328 // left[1]), dtype=np.float32, seed=1)
    b_scale = random(-(-328 // right[0]), -(-263 // right[1]), dtype=np.float32, seed=2)
    bias = random(263, seed=3)
    found = run(backend, ct.ops.matmul, a, b.T, a_scale=a_scale, b_scale=b_scale, bias=bias)
    x, y = wide(a) * spread(a_scale, left, a.shape), wide(b.T) * spread(b_scale, right, b.T.shape)
    assert found.dtype == (np.float32 if dtype is np.int8 else bfloat16)
    assert_rounded(found, x @ y + wide(bias), summing_error(x, y, 20 if dtype is np.int8 else 11) + 2**-20)


@pytest.mark.parametrize("blocks", [3, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_a_pair_of_tiles_gives_the_bits_of_single_ones(backend, blocks, force):
    a, b = random(2, 151, 368, dtype=float8_e4m3fn), random(263, 368, dtype=float8_e4m3fn).T
    scales = {"a_scale": random(2, 151, blocks, dtype=np.float32), "b_scale": random(blocks, 3, dtype=np.float32)}
    force(128, 128, 128)
    single = run(backend, ct.ops.matmul, a, b, **scales)
    force(128, 128, 128, coarsen={"N": 2}, cluster={"M": 2})
    np.testing.assert_array_equal(wide(run(backend, ct.ops.matmul, a, b, **scales)), wide(single))


def test_a_shape_that_two_sizes_of_block_would_give_needs_scale_block():
    a, b, scale = np.ones((1, 200), np.int8), np.ones((200, 1), np.int8), np.float32([[1, 10]])
    with pytest.raises(ct.TileError, match="blocks of 100 or of 128"):
        ct.ops.matmul(a, b, a_scale=scale)
    found = [ct.ops.matmul(a, b, a_scale=scale, b_scale=np.array(2.0), scale_block=n).item() for n in (100, 128)]
    assert found == [2200, 1696]
