"""`ops.quantize` against each format's definition, and `ops.quantized_matmul` against float64."""

from statistics import NormalDist

import ml_dtypes
import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

import cutile as ct
from cutile.ops._formats import NF4
from tests.support.yardstick import assert_rounded, random, rounding, wide

FORMATS = ["int4", "int8", "int2", "nf4", "mxfp4", "fp8"]
LEVELS = {
    "int4": np.arange(-7, 8),
    "int8": np.arange(-127, 128),
    "int2": np.arange(-1, 3),
    "nf4": NF4,
    "mxfp4": np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn),
    "fp8": np.delete(np.arange(256, dtype=np.uint8), [127, 255]).view(ml_dtypes.float8_e4m3fn),
}


def representable(format, rows, columns, group):
    """Every level of a format, times a power of two for each group. Each group has the least and the greatest."""
    rng, levels = np.random.default_rng(0), LEVELS[format].astype(np.float32)
    values = rng.choice(levels, (rows, columns))
    values[::group], values[1::group] = levels.min(), levels.max()
    across = group if format == "fp8" else 1
    powers = rng.integers(-6, 3, (rows // group + 1, columns // across + 1))
    return (values * 2.0 ** powers.repeat(group, 0).repeat(across, 1)[:rows, :columns]).astype(bfloat16)


def check_product(backend, a, weight, dense):
    result = backend.numpy(ct.ops.quantized_matmul(backend.array(a), weight))
    assert result.dtype == a.dtype
    sums = 32 * rounding(np.result_type(a.dtype, np.float32))
    assert_rounded(result, wide(a) @ wide(dense), sums * (abs(wide(a)) @ abs(wide(dense))))


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_keeps_its_own_levels_exactly_and_multiplies_them(backend, format):
    w = representable(format, 424, 200, 32 if format == "mxfp4" else 128)
    weight = ct.ops.quantize(backend.array(w), format=format)
    assert (weight.format, weight.shape, weight.dtype) == (format, (424, 200), ct.bfloat16)
    assert_array_equal(wide(backend.numpy(weight.dequantize())), wide(w))
    check_product(backend, random(13, 424), weight, w)


def test_nf4_is_the_quantiles_that_qlora_defines():
    quantile, edge = np.vectorize(NormalDist().inv_cdf), 0.9677083
    levels = np.sort([*quantile(np.linspace(edge, 0.5, 9)), *-quantile(np.linspace(edge, 0.5, 8)[:-1])])
    assert_allclose(NF4, levels / levels.max(), atol=3e-7)


@pytest.mark.parametrize(("format", "most"), [("int4", 1 / 14), ("int8", 1 / 254), ("int2", 1 / 3), ("nf4", 0.152)])
@pytest.mark.parametrize("group", [24, 64])
def test_a_value_moves_by_at_most_half_a_step(format, most, group):
    w = random(192, 40, dtype=np.float32)
    error = abs(ct.ops.quantize(w, format=format, group=group).dequantize() - w).reshape(-1, group, 40)
    assert (error <= most * 1.001 * abs(w).reshape(error.shape).max(1, keepdims=True)).all()


def test_mxfp4_scales_by_the_largest_power_of_two_and_saturates():
    w = np.zeros((32, 2), np.float32)
    w[:4, 0] = [15, 2.5, 5, -0.6]
    assert ct.ops.quantize(w, format="mxfp4").dequantize()[:4].T.tolist() == [[12, 2, 4, -1], [0, 0, 0, 0]]


@pytest.mark.parametrize("format", FORMATS)
def test_zero_tiny_and_huge_groups_stay_finite_and_near(format):
    w = np.float16([0, 3e-7, 65504]).repeat(128)[:, None] * np.float16([1, 0.5])
    found = wide(ct.ops.quantize(w, format=format).dequantize())
    assert_allclose(found, wide(w), rtol=0.35, atol=1.2e-7)


@pytest.mark.parametrize(
    ("shape", "depth", "dtype"),
    [((1,), 2048, bfloat16), ((), 256, bfloat16), ((2, 75), 384, np.float16), ((5,), 70, np.float32)],
)
def test_batches_and_types(backend, shape, depth, dtype):
    weight = ct.ops.quantize(random(depth, 264, dtype=dtype))
    dense = weight.dequantize()
    weight = weight.to_device() if backend.name == "gpu" else weight
    check_product(backend, random(*shape, depth, dtype=dtype), weight, dense)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("m", "k", "n"), [(0, 8, 8), (3, 0, 8), (3, 8, 0), (1, 1, 1)])
def test_empty_and_tiny_products(format, m, k, n):
    weight, a = ct.ops.quantize(random(k, n), format=format), random(2, m, k).swapaxes(0, 1)
    assert_rounded(ct.ops.quantized_matmul(a, weight), wide(a) @ wide(weight.dequantize()), 1e-5)


def packed(fields, order=range(8)):
    """Words along the last dimension, whose field `i` holds the element `order[i]` of each eight."""
    eights = fields.reshape(*fields.shape[:-1], -1, 8).astype(np.uint32)
    return sum(eights[..., column] << 4 * i for i, column in enumerate(order)).view(np.int32)


def gptq_zeros(zeros):
    """Each word is stored less 1 in every field, so a zero point of 0 borrows from the next."""
    return packed(zeros) - np.int32(0x11111111)


def layer(symmetric=False):
    rng = np.random.default_rng(1)
    zeros = np.full((4, 136), 8) if symmetric else rng.integers(0, 16, (4, 136))
    return rng.integers(0, 16, (256, 136)), zeros, random(4, 136, dtype=np.float16)


@pytest.mark.parametrize(("symmetric", "reordered"), [(True, False), (False, False), (False, True)])
def test_gptq_tensors_keep_their_values(backend, symmetric, reordered):
    codes, zeros, scales = layer(symmetric)
    groups = np.random.default_rng(2).permutation(256) // 64 if reordered else np.arange(256) // 64
    tensors = packed(codes.T).T, gptq_zeros(zeros), scales, groups.astype(np.int32)
    weight = ct.ops.QuantizedWeight.from_gptq(*map(backend.array, tensors))
    dense = (codes - zeros[groups]).astype(np.float16) * scales[groups]
    assert_array_equal(backend.numpy(weight.dequantize()), dense)
    check_product(backend, random(7, 256, dtype=np.float16), weight, dense)


def test_reordered_gptq_rows_are_gathered_for_many_ragged_tiles(backend):
    rng = np.random.default_rng(3)
    codes, zeros, groups = rng.integers(0, 16, (320, 72)), rng.integers(0, 16, (5, 72)), rng.permutation(320) // 64
    scales = random(5, 72, dtype=np.float16)
    tensors = packed(codes.T).T, gptq_zeros(zeros), scales, groups.astype(np.int32)
    weight = ct.ops.QuantizedWeight.from_gptq(*map(backend.array, tensors))
    dense = (codes - zeros[groups]).astype(np.float16) * scales[groups]
    check_product(backend, random(3, 167, 320, dtype=np.float16), weight, dense)


@pytest.mark.parametrize("zero_offset", [0, 1])
def test_gptq_zero_points_of_0_in_every_field(backend, zero_offset):
    zeros = (np.arange(256)[:, None] >> np.arange(8) & 1) * np.array([1, 15, 2, 8, 1, 1, 7, 15])
    words = gptq_zeros(zeros) if zero_offset else packed(zeros)
    tensors = np.zeros((256, 8), np.int32), words, np.ones((256, 8), np.float16)
    weight = ct.ops.QuantizedWeight.from_gptq(*map(backend.array, tensors), zero_offset=zero_offset)
    assert_array_equal(backend.numpy(weight.dequantize()), -zeros.repeat(8, 0))


def test_awq_and_gptq_v2_tensors_keep_their_values():
    codes, zeros, scales = layer()
    dense, order = (codes - zeros.repeat(64, 0)).astype(np.float16) * scales.repeat(64, 0), [0, 2, 4, 6, 1, 3, 5, 7]
    awq = ct.ops.QuantizedWeight.from_awq(packed(codes, order), packed(zeros, order), scales)
    gptq = ct.ops.QuantizedWeight.from_gptq(packed(codes.T).T, packed(zeros), scales, zero_offset=0)
    assert_array_equal(awq.dequantize(), dense)
    assert_array_equal(gptq.dequantize(), dense)


WORDS, SCALES = np.zeros((2, 8), np.int32), np.ones((2, 8), np.float16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ct.ops.quantize(random(4, 4), format="int3"), "no format 'int3'"),
        (lambda: ct.ops.quantize(random(4, 4), group=0), "group is 0"),
        (lambda: ct.ops.quantize(random(4)), "not a matrix"),
        (lambda: ct.ops.quantize(WORDS), "w holds int32"),
        (lambda: ct.ops.quantize(SCALES * np.inf), "infinity"),
        (lambda: ct.ops.quantized_matmul(random(4, 4), random(4, 4)), "ct.ops.quantize"),
        (lambda: ct.ops.quantized_matmul(random(4, 5), ct.ops.quantize(random(4, 4))), r"shape \(4, 5\)"),
        (lambda: ct.ops.QuantizedWeight.from_awq(WORDS, WORDS, SCALES), "one layer's"),
        (lambda: ct.ops.QuantizedWeight.from_awq(np.zeros((192, 1), np.int32), WORDS[:, :1], SCALES), "pass group="),
        (lambda: ct.ops.QuantizedWeight.from_gptq(WORDS, WORDS[:, :1], SCALES, np.arange(16) // 8 * 2), "g_idx"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ct.TileError, match=message) as caught:
        call()
    assert caught.value.location.file == __file__
