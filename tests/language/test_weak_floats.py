"""A Python float that meets float64 data keeps its digits and its range, and costs narrower kernels nothing."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cutile as ct
from tests.support.yardstick import random

J, K, N = ct.axes("J K N")

X = np.array([1.0, 3.0, -0.7, 1e-3, 5.0])


def table(function):
    """A kernel that stores each of the values that a function gives."""

    @ct.kernel(x=ct.read(N), out=ct.write(J, N))
    def kernel(x, by, out):
        for block in ct.blocks({N: 4}):
            for row, value in enumerate(function(x[block], by, block)):
                out[block.at({J: row})] = value

    return kernel


def run(backend, kernel, by, rows, x=X):
    kernel(backend.array(x), by, out := backend.array(np.zeros((rows, len(x)), x.dtype)))
    return backend.numpy(out)


def float_types(module):
    return {
        x.dtype for op in module.ir.body.walk() for x in op.results if hasattr(x.type, "dtype") and x.dtype.is_float
    }


@table
def arithmetic(x, by, block):
    yield from (x + by, x * (1 / by), by, ct.sqrt(by) * x, x * (by * 0.1 + 0.3), by.astype(ct.float64))
    yield from (x * (by * block.index(N) / ct.extent(N)), ct.where(by > 1e-55, by, 0.3) * x, ct.full({}, by) * x)
    yield from (x * by**2, x * (by % 0.03), ct.where(x > 2, by, 0.1), ct.full(block.shape(N), 0.1) * x)


@pytest.mark.parametrize("form", ["kernel", "module", "text"])
def test_scalars_and_arithmetic_on_them(backend, form):
    module = arithmetic.trace(X, 0.5, np.zeros((13, 5)))
    kernel = {"kernel": arithmetic, "module": module, "text": ct.parse(str(module))}[form]
    for by in (0.1, 2e50, 3e-60, 0.7):
        expected = [X + by, X * (1 / by), by, math.sqrt(by) * X, X * (by * 0.1 + 0.3), by]
        expected += [X * (by * np.arange(5) / 5), (by if by > 1e-55 else 0.3) * X, by * X]
        expected += [X * by**2, X * (by % 0.03), np.where(X > 2, by, 0.1), 0.1 * X]
        assert_allclose(run(backend, kernel, by, 13), np.broadcast_arrays(*expected), rtol=1e-15)


def test_functions_of_scalars_and_of_literals(backend):
    @table
    def functions(x, by, block):
        yield from (x * ct.exp(by), x * ct.sigmoid(by), x * ct.log(0.3), x * ct.gelu(by), x * ct.maximum(by, 0.1))
        yield from (x * ct.exp(by * 1000), x + 1e-300 * (x > 0), ct.stack([by, 0.1], K).sum(K) + x, x * 1e200)

    gelu = 0.3 * (1 + math.erf(0.3 / math.sqrt(2))) / 2
    expected = [X * math.exp(0.3), X / (1 + math.exp(-0.3)), X * math.log(0.3), X * gelu, X * 0.3]
    expected += [X * math.exp(300), X + 1e-300 * (X > 0), 0.4 + X, X * 1e200]
    assert_allclose(run(backend, functions, 0.3, 9), expected, rtol=1e-14)


def test_a_scalar_that_is_only_compared(backend):
    kernel = table(lambda x, by, block: [ct.where(by > 0, x, -x)])
    assert_array_equal(run(backend, kernel, 1e-60, 1), [X])


@pytest.mark.parametrize("split", [None, 2])
def test_carried_numbers_and_branches(backend, split):
    @ct.kernel(x=ct.read(N), out=ct.write(J, N))
    def carried(x, by, out):
        for block in ct.blocks({N: 4}):
            factor, weight, total, chosen = 1.0, by, 0.1, 0.7
            for _ in block.walk({K: 1}, split=split):
                factor, weight, total = factor * 0.9, weight + by, total + x[block]

            @ct.when(ct.extent(N) > 1)
            def _():
                nonlocal chosen
                chosen = by / 3

            out[block] = ct.stack([factor * x[block], weight, total, chosen], J)

    carried(backend.array(X), 0.1, out := backend.array(np.zeros((4, 5))), K=3)
    assert_allclose(backend.numpy(out), np.broadcast_arrays(0.9**3 * X, 0.4, 0.1 + 3 * X, 0.1 / 3), rtol=1e-15)


def test_fills_and_procedural_operands(backend):
    ramp = ct.procedural(lambda n, *, by: by * n + 0.1, N, dtype=ct.float64)

    @ct.kernel(x=ct.read(N + 3, boundary=0.1), ramp=ramp, out=ct.write(J, N), sums=ct.accumulate(N))
    def kernel(x, ramp, by, out, sums):
        for block in ct.blocks({N: 8}):
            padded = x[block.within(N, stop=1)].pad(1e-70)
            out[block] = ct.stack([x[block], ramp[block], padded, ct.full({}, 0.1, ct.float64)], J)
            sums[block] += by

    out, sums = backend.array(np.zeros((4, 5))), backend.array(X.copy())
    kernel(backend.array(X), 0.3, out, sums)
    expected = [[1e-3, 5, 0.1, 0.1, 0.1], 0.3 * np.arange(5) + 0.1, [1e-3] + [1e-70] * 4, [0.1] * 5]
    assert_allclose(backend.numpy(out), expected, rtol=1e-15)
    assert_array_equal(backend.numpy(sums), X + 0.3)


def test_a_float32_that_is_asked_for_stays_one(backend):
    asked = table(lambda x, by, block: [x * by.astype(ct.float32), x * ct.full({}, 0.1, ct.float32), x * by])
    assert_array_equal(run(backend, asked, 0.1, 3), [X * np.float32(0.1), X * np.float32(0.1), X * 0.1])
    typed = table(lambda x, by, block: [x * (by + 0.1)])
    for by in (0.25, np.float32(0.25), np.float64(0.25)):
        assert_array_equal(run(backend, typed, by, 1), [X * (by + type(by)(0.1))])


def test_a_scalar_that_meets_both_widths_suits_each(backend):
    @ct.kernel(x=ct.update(N), y=ct.update(N))
    def kernel(x, y, both, narrow):
        for block in ct.blocks({N: 4}):
            assert (y[block] * both).dtype is ct.float32
            x[block], y[block] = x[block] * both, y[block] * both * narrow

    y = X.astype(np.float32)
    assert [x.dtype for x in kernel.trace(X, y, 0.1, 0.3).ir.body.arguments[2:]] == [ct.float64, ct.float32]
    kernel(wide := backend.array(X.copy()), narrow := backend.array(y.copy()), 0.1, 0.3)
    assert_array_equal(backend.numpy(wide), X * 0.1)
    assert_array_equal(backend.numpy(narrow), y * np.float32(0.1) * np.float32(0.3))


def test_float32_data_that_is_widened_in_the_kernel(backend):
    kernel = table(lambda x, by, block: [(x.astype(ct.float64) * by - x.astype(ct.float64)) * 1e12])
    x = np.float32([1, 2, 3])
    assert_allclose(run(backend, kernel, 1 + 1e-12, 1, x), [x], rtol=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32])
def test_narrower_kernels_have_no_float64(dtype):
    kernel = table(lambda x, by, block: [x * (1 / by), ct.exp(by) + 0.1 * block.index(N)])
    module = kernel.trace(X.astype(dtype), 0.1, np.zeros((2, 5), dtype))
    assert module.ir.body.arguments[1].dtype is ct.float32
    assert ct.float64 not in float_types(module)


def test_the_options_of_ops(backend):
    x = random(1, 1, 9, 8, dtype=np.float64)
    normed = backend.numpy(ct.ops.rms_norm(backend.array(x * 1e-30), None, eps=1e-60))
    assert_allclose(normed, x / np.sqrt((x * x).mean(-1, keepdims=True) + 1), rtol=1e-14)
    weights = np.exp(3.3 * np.tanh(x @ x.swapaxes(2, 3) * 0.1 / 3.3))
    out = ct.ops.attention(*[backend.array(x)] * 3, scale=0.1, soft_cap=3.3)
    assert_allclose(backend.numpy(out), weights @ x / weights.sum(-1, keepdims=True), atol=1e-14)
