"""`ops.softmax`, `ops.rms_norm` and `ops.layer_norm` against float64."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import cutile as ct
from cutile.ops._rows import choose
from tests.support.yardstick import assert_rounded, random, rounding, wide


def arithmetic(x):
    """The relative error of a few operations and a sum."""
    return 16 * rounding(np.float64 if x.dtype == np.float64 else np.float32)


def check_softmax(backend, x):
    result = backend.numpy(ct.ops.softmax(backend.array(x)))
    with np.errstate(invalid="ignore"):
        below = wide(x) - wide(x).max(-1, keepdims=True, initial=-np.inf)
    expected = np.exp(below) / np.exp(below).sum(-1, keepdims=True)
    assert result.dtype == x.dtype
    assert_rounded(result, expected, arithmetic(x) * expected * (1 - np.maximum(below, -100) / 4))


def check_norm(backend, x, centred, affine=True, eps=1e-5):
    weight, bias = (random(x.shape[-1], dtype=x.dtype, seed=seed) for seed in (1, 2))
    vectors = [backend.array(vector) if affine else None for vector in (weight, bias)[: 1 + centred]]
    result = backend.numpy((ct.ops.layer_norm if centred else ct.ops.rms_norm)(backend.array(x), *vectors, eps=eps))
    mean = wide(x).mean(-1, keepdims=True) * centred
    scale = (((wide(x) - mean) ** 2).mean(-1, keepdims=True) + eps) ** -0.5 * (wide(weight) if affine else 1)
    shift = wide(bias) * (centred and affine)
    size = (abs(wide(x)) + abs(wide(x)).mean(-1, keepdims=True) * centred) * abs(scale) + abs(shift)
    assert result.dtype == x.dtype
    assert_rounded(result, (wide(x) - mean) * scale + shift, arithmetic(x) * size)


@pytest.mark.parametrize("shape", [(5, 1), (300, 7), (37, 1000), (9, 1024), (3, 40_000), (2, 262_144)], ids=str)
def test_softmax_widths(backend, shape):
    check_softmax(backend, (random(*shape, dtype=np.float32) * 3 - 20).astype(bfloat16 if shape[0] < 5 else np.float32))


@pytest.mark.parametrize("shape", [(37, 1000), (2, 300_001)], ids=str)
def test_softmax_of_masked_rows(backend, shape):
    x = random(*shape, dtype=np.float32) + 1000
    x[0, : shape[1] // 2], x[0, -5:], x[1, ::2] = -np.inf, -1e30, -np.inf
    check_softmax(backend, x)
    x[0], x[1] = -np.inf, np.finfo(np.float32).min
    check_softmax(backend, x)


@pytest.mark.parametrize("dtype", [float8_e4m3fn, np.float16])
def test_softmax_types(backend, dtype):
    check_softmax(backend, random(19, 48, dtype=dtype))


@pytest.mark.parametrize("shape", [(5, 1), (37, 1000), (2, 300_000)], ids=str)
def test_rms_norm_widths(backend, shape):
    check_norm(backend, random(*shape), centred=False)


@pytest.mark.parametrize("shape", [(37, 1000), (3, 65_536)], ids=str)
def test_layer_norm_widths(backend, shape):
    check_norm(backend, (random(*shape, dtype=np.float32) - 2.3).astype(bfloat16), centred=True)


@pytest.mark.parametrize("width", [1000, 300_000])
def test_a_large_mean_does_not_cancel_the_variance(backend, width):
    x = random(2, width, dtype=np.float32) + np.linspace(1000, 1003, width, dtype=np.float32)
    check_norm(backend, x, centred=True, affine=width > 1000)


def test_float64_keeps_its_accuracy(backend):
    check_softmax(backend, random(3, 20, dtype=np.float64))
    check_norm(backend, random(3, 20, dtype=np.float64), centred=True, eps=0.1)


VIEWS = {
    "merged": lambda x: x,
    "one row": lambda x: x[1, 2, 3],
    "sliced": lambda x: x[:, :, 1:4],
    "whole tiles": lambda x: np.tile(x, (1, 1, 25, 1))[:, 1:],
    "permuted": lambda x: x.transpose(2, 1, 0, 3),
    "columns": lambda x: x.reshape(48, -1).T,
    "shifted and reversed": lambda x: x[::-1, 0, 0, 1:],
    "broadcast": lambda x: np.broadcast_to(x[0, 0, 0], (2, 3, 48)),
}


@pytest.mark.parametrize("view", VIEWS)
def test_leading_dimensions_and_views(backend, view):
    check_softmax(backend, VIEWS[view](random(2, 3, 5, 48, dtype=np.float16)))


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (2, 0, 8)], ids=str)
def test_empty_arrays(backend, shape):
    x, weight = backend.array(random(*shape)), backend.array(random(shape[-1]))
    assert ct.ops.softmax(x).shape == ct.ops.layer_norm(x, weight, weight, eps=0).shape == shape


def test_a_growing_width_seldom_compiles():
    assert len({tuple(choose(width).items()) for width in range(4097, 8193)}) == 5


@pytest.mark.parametrize("axis", [0, -2])
def test_softmax_over_another_dimension(backend, axis):
    x = random(5, 300, 70, dtype=np.float32)
    weights = np.exp(wide(x))
    found = backend.numpy(ct.ops.softmax(backend.array(x), axis=axis))
    np.testing.assert_allclose(found, weights / weights.sum(axis, keepdims=True), rtol=1e-5)
