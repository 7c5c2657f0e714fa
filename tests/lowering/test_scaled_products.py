"""Scales that do not vary along a product's depth leave it on the tensor cores, in its operands' 8 bits."""

import numpy as np
import pytest

import cutile as ct
from cutile.lowering.analysis.ir import find
from cutile.lowering.pipeline import lower

M, N, K = ct.axes("M N K")
CASES = {
    "blocks": (ct.float8_e4m3fn, None, 128),
    "as bfloat16": (ct.float8_e4m3fn, ct.bfloat16, 128),
    "half a block a step": (ct.float8_e5m2, None, 64),
    "integers": (ct.int8, None, 128),
    "two blocks a step": (ct.float8_e4m3fn, ct.bfloat16, 256),
}


def block_scaled(served, step):
    @ct.kernel(
        a=ct.read(M, K, scales="a_scales", dtype=served),
        a_scales=ct.read(M, K // 128),
        b=ct.read(N, K, scales=("b_scales", "whole"), dtype=served),
        b_scales=ct.read(N // 128, K // 128),
        whole=ct.read(),
        c=ct.write(M, N),
    )
    def product(a, a_scales, b, b_scales, whole, c, stop):
        for block in ct.blocks({M: 128, N: 128}):
            acc = ct.zeros(block.shape(M, N))
            for each in block.walk({K: step}, stop=stop):
                acc += ct.dot(a[each], b[each], over=K)
            c[block] = acc

    return product


def arguments_of(dtype):
    """Small whole numbers and powers of two, so that sums are exact. Past the stop the scales are NaN."""
    numbers = np.random.default_rng(0)
    a, b = (numbers.integers(-2, 3, (rows, 512)).astype(dtype.numpy) for rows in (150, 200))
    a_scales, b_scales = (np.float32(2.0 ** numbers.integers(-2, 3, (rows, 4))) for rows in (150, 2))
    a_scales[:, 3] = b_scales[:, 3] = np.nan
    return [a, a_scales, b, b_scales, np.array(0.5, np.float32), np.zeros((150, 200), np.float32)]


@pytest.mark.parametrize("name", CASES)
def test_scaled_operands(backend, name):
    (dtype, *settings), stop = CASES[name], 300
    a, a_scales, b, b_scales, *_ = arguments = arguments_of(dtype)
    block_scaled(*settings)(*(arguments := [*map(backend.array, arguments)]), stop)
    a = a.astype(np.float32) * a_scales.repeat(128, 1)
    b = b.astype(np.float32) * b_scales.repeat(128, 0).repeat(128, 1)[:200] / 2
    np.testing.assert_array_equal(backend.numpy(arguments[-1]), a[:, :stop] @ b[:, :stop].T)


@pytest.mark.parametrize("name", list(CASES)[:4])
def test_the_tensor_cores_read_them_as_they_are_stored(name):
    dtype, *settings = CASES[name]
    mmas = find(lower(block_scaled(*settings).bind(*arguments_of(dtype), 300)[0], "buffers"), "stage.mma")
    assert {x.buffer.dtype for mma in mmas for x in mma.operands[:2]} == {dtype}


def test_padded_rows_are_zero_whatever_their_scales():
    @ct.kernel(a=ct.read(M, K), scales=ct.read(M), b=ct.read(N, K), c=ct.write(M, N))
    def product(a, scales, b, c):
        for block in ct.blocks({M: 64, N: 64}):
            some = block.within(M, 0, 40)
            c[block] = ct.dot((a[some] * scales[some]).pad(0), b[block].astype(ct.float32), over=K)

    a, scales = np.ones((64, 64), np.int8), np.float32([2] * 40 + [np.nan] * 24)
    c = product.check(a, scales, a, np.empty((64, 64), np.float32)).outputs["c"]
    assert (c[:40] == 128).all() and (c[40:] == 0).all()
