"""A sum whose bounds follow its block's tile is blocked afresh, and adds up the same terms."""

import random
import sys

import numpy as np
import pytest

import cutile as ct
from cutile.gradients.tiling import retiled
from cutile.kernels import Module
from tests.gradients.differences import assert_matches_differences, normal
from tests.test_random_kernels import seeds

H, Q, S, D = ct.axes("H Q S D")


@ct.kernel(q=ct.read(H, Q, D), k=ct.read(H // 2, S, D), bias=ct.read(Q, S), out=ct.write(H, Q, D))
def banded(q, k, bias, out, shift, *, rows, columns, start, stop, chained, padded):
    for block in ct.blocks({H: 1, Q: rows}):
        acc = ct.zeros(block.shape(Q, D), ct.float64)
        edges = [block.start(Q), block.end(Q), ct.extent(Q) - block.start(Q), ct.extent(Q) - block.end(Q)]
        first, last = (x and edges[x[0]] + x[1] + shift * x[2] for x in (start, stop))
        first = ct.maximum(first, shift) if padded and start else first
        for step in block.walk({S: columns}, start=first, stop=last):
            weights = ct.sin(ct.dot(q[step], k[step], over=D) + bias[step]) if chained else bias[step]
            weights = ct.where(step.index(S) <= step.index(Q), weights, 0) if padded else weights
            acc -= ct.dot(weights, k[step], over=S)
        out[block] = acc * q[block]


def check(seed, array):
    pick = random.Random(seed).choice
    start = pick([None, *((edge, pick([0, 0, -16, -37, 3]), pick([0, -1])) for edge in (0, 0, 1, 2, 3))])
    stop = pick([None] * bool(start) + [(edge, pick([0, 0, 16, 21, -3]), pick([0, 1])) for edge in (0, 1, 1, 2, 3)])
    constants = {"rows": pick([16, 24, 32, 64, 96]), "columns": pick([8, 16, 20, 64]), "padded": seed % 2}
    queries, keys = pick([(150, 131), (70, 170), (128, 128), (9, 40)])
    q = normal(3, queries, 4)
    gradient = assert_matches_differences(
        banded, q, normal(2, keys, 4), normal(queries, keys), np.empty_like(q), pick([0, 5, 50]),
        array=array, deterministic=seed % 3 == 2, start=start, stop=stop, chained=pick([False, True]), **constants,
    )  # fmt: skip
    assert "banded_backward" not in gradient.kernels


@pytest.mark.parametrize("seed", seeds(12, 300))
def test_simulated(seed):
    check(seed, np.asarray)


def test_a_mask_and_a_start_that_is_not_aligned():
    args = normal(2, 150, 4), normal(1, 150, 4), normal(150, 150), np.empty((2, 150, 4)), 5
    constants = {"rows": 64, "columns": 16, "start": (0, -48, 0), "stop": (1, 0, 0), "chained": True, "padded": True}
    assert_matches_differences(banded, *args, wrt=["k"], **constants)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", seeds(0, 12))
def test_compiled(seed):
    check(seed, ct.to_device)


@ct.kernel(q=ct.read(Q, D), k=ct.read(S, D), out=ct.write(Q, D))
def windowed(q, k, out, left, right, *, stops):
    for block in ct.blocks({Q: 16}):
        acc = ct.zeros(block.shape(Q, D), ct.float64)
        for step in block.walk({S: 16}, stop=block.end(Q) if stops else None):
            seen = (step.index(Q) - step.index(S) < left) & (step.index(S) - right <= step.index(Q))
            acc += ct.dot(ct.where(seen, ct.dot(q[step], k[step], over=D), 0), k[step], over=S)
        out[block] = acc


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_window_as_wide_as_an_integer_can_be(deterministic):
    args = normal(40, 4), normal(50, 4), np.empty((40, 4)), sys.maxsize, sys.maxsize
    assert_matches_differences(windowed, *args, stops=False, deterministic=deterministic)


@pytest.mark.parametrize("deterministic", [False, True])
def test_nan_past_the_last_block_s_stop_reaches_no_gradient(deterministic, backend):
    k = np.where(np.arange(100)[:, None] < 40, normal(100, 4), np.nan)
    args = normal(40, 4), k, np.empty((40, 4)), 25, 0
    assert_matches_differences(windowed, *args, stops=True, deterministic=deterministic, array=backend.array)


def test_a_product_s_blocks_may_be_given_other_tiles():
    """As they are for each call, so that one may straddle two of the kernel's own."""

    @ct.kernel(a=ct.read(Q, S), b=ct.read(S, D), c=ct.write(Q, D))
    def staircase(a, b, c):
        for block in ct.blocks({Q: 128, D: 64}):
            acc = ct.zeros(block.shape(Q, D))
            for step in block.walk({S: 64}, stop=block.end(Q)):
                acc += ct.dot(a[step], b[step], over=S)
            c[block] = acc

    a, b = np.ones((300, 300), np.float16), np.ones((300, 64), np.float16)
    gradient = staircase.gradient(a, b, b.copy(), wrt=["a"])
    (name,) = gradient.kernels
    gradient.kernels[name] = Module(retiled(gradient.kernels[name].ir, {"Q": 96}, ct.Schedule()))
    seen = np.arange(300) // 128 <= np.arange(300)[:, None] // 128
    np.testing.assert_array_equal(gradient(a, b, b.copy(), b)["a"], 64 * seen)
