"""Kernels that differ only in spelling get the same schedule, and the passes that see to it keep their results."""

import collections

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import cutile as ct
from cutile.lowering.analysis.ir import find, is_tile
from cutile.lowering.pipeline import lower
from tests.support.yardstick import random, small_integers, wide

C, D, E, H, K, M, N, R, S, W = ct.axes("C D E H K M N R S W")


def run(backend, kernel, *arguments, **constants):
    """The last array, after the lowered pipeline has been checked."""
    if backend.name == "simulator":
        return list(kernel.check(*arguments, **constants).outputs.values())[-1]
    moved = [backend.array(x) for x in arguments]
    kernel(*moved, **constants)
    return backend.numpy(moved[-1])


@ct.kernel(q=ct.read(M, D), k=ct.read(N, D), v=ct.read(N, D), p=ct.read(M, E), r=ct.read(N, E), out=ct.write(M, D))
def attend(q, k, v, p, r, out, *, score):
    for block in ct.blocks({M: 128}):
        top, total, acc = ct.full(block.shape(M), -np.inf), ct.zeros(block.shape(M)), ct.zeros(block.shape(M, D))
        for step in block.walk({N: 64}):
            scores = score(ct.dot(q[block], k[step], over=D), lambda at=step: ct.dot(p[at], r[at], over=E))
            new = ct.maximum(top, scores.max(N))
            weights, decay = ct.exp(scores - new), ct.exp(top - new)
            acc = acc * decay + ct.dot(weights.astype(ct.float16), v[step], over=N)
            top, total = new, total * decay + weights.sum(N)
        out[block] = acc / total


def attention_arguments():
    shapes = (150, 64), (300, 64), (300, 64), (150, 32), (300, 32)
    return [*(random(*x, dtype=np.float16, seed=i) for i, x in enumerate(shapes)), np.zeros((150, 64), np.float32)]


def tile_ops_in_loops(score):
    ir = lower(attend.trace(*attention_arguments(), score=score).ir, "stage")
    ops = [op for loop in find(ir, "stage.for") for op in loop.body.walk()]
    return collections.Counter(op.name for op in ops if any(is_tile(x.type) for x in op.results))


EIGHTHS = {
    "divided": lambda dot, _: dot / 8,
    "by a root": lambda dot, _: dot / ct.sqrt(ct.extent(D).astype(ct.float32)),
    "on both sides": lambda dot, _: 0.25 * dot * 0.5,
    "up and down": lambda dot, _: dot * 3 / 24,
}


@pytest.mark.parametrize("spelling", EIGHTHS)
def test_every_spelling_of_a_scale_gives_the_same_loop(spelling):
    assert tile_ops_in_loops(EIGHTHS[spelling]) == tile_ops_in_loops(lambda dot, _: dot * 0.125)


SCORES = {
    **{name: (score, 1 / 8, 0) for name, score in EIGHTHS.items()},
    "negative": (lambda dot, _: dot / -8, -1 / 8, 0),
    "two products": (lambda dot, other: (dot + other()) / 8, 1 / 8, 1 / 8),
}


@pytest.mark.parametrize("name", SCORES)
def test_scores_keep_their_values(backend, name):
    (score, first, second), arguments = SCORES[name], attention_arguments()
    q, k, v, p, r, _ = map(wide, arguments)
    weights = np.exp(q @ k.T * first + p @ r.T * second)
    assert_allclose(run(backend, attend, *arguments, score=score), weights @ v / weights.sum(1)[:, None], atol=4e-3)


def test_two_products_under_one_scale_add_into_each_other():
    apart, together = (lambda dot, other: dot / 8 + other() / 8), (lambda dot, other: (dot + other()) / 8)
    assert tile_ops_in_loops(apart) == tile_ops_in_loops(together)


def test_scores_that_add_two_products_are_overlapped():
    assert find(lower(attend.trace(*attention_arguments(), score=SCORES["two products"][0]).ir), "stage.anchor")


@pytest.mark.parametrize(("factors", "expected"), [((1e30, 1e30), 1e30), ((1e-30, 1e-30), 1e-30)])
def test_scales_whose_product_is_out_of_range_stay_apart(backend, factors, expected):
    @ct.kernel(a=ct.read(M, K), c=ct.write(M, N), b=ct.read(N, K))
    def scaled(a, b, c):
        for block in ct.blocks({M: 64, N: 64}):
            c[block] = ct.dot(a[block], b[block], over=K) * factors[0] * factors[1]

    a = np.full((64, 16), (expected / factors[0] / factors[1] / 16) ** 0.5).astype(ct.bfloat16.numpy)
    assert_allclose(run(backend, scaled, a, a, np.zeros((64, 64), np.float32)), expected, rtol=2e-2)


@pytest.mark.parametrize(("by", "taps", "width"), [("sum", (3, 3), 150), ("sum", (2, 5), 132), ("max", (3, 3), 131)])
def test_a_stencil_outside_a_walk(backend, by, taps, width):
    @ct.kernel(x=ct.read(C, H + R, W + S), w=ct.read(C, R, S), y=ct.write(C, H, W))
    def stencil(x, w, y):
        for block in ct.blocks({C: 1, H: 16, W: 128}):
            y[block] = getattr(x[block] * w[block] - 9, by)((R, S))

    x, w = small_integers(2, 37, width), small_integers(2, *taps)
    expected = getattr(sliding_window_view(x, taps, (1, 2)) * w[:, None, None] - 9, by)((3, 4))
    assert_array_equal(run(backend, stencil, x, w, y := np.zeros_like(expected)), expected)
    assert not find(lower(stencil.trace(x, w, y).ir, "buffers"), "tile.reduce")


@ct.kernel(x=ct.read(M, R, N), y=ct.write(M))
def reduce_twice(x, y, *, order, by):
    for block in ct.blocks({M: 1}):
        y[block] = getattr(getattr(x[block] - 9, by[0])(order[0]), by[1])(order[1])


@pytest.mark.parametrize("by", [("sum", "sum"), ("max", "max"), ("max", "sum")])
def test_two_reductions_of_padded_tiles(backend, by):
    x = small_integers(3, 11, 100)
    expected = getattr(getattr(x - 9, by[0])(1), by[1])(1)
    assert_array_equal(run(backend, reduce_twice, x, np.zeros(3, np.float32), order=(R, N), by=by), expected)


@pytest.mark.parametrize("order", [(R, N), (N, R)])
def test_the_contiguous_axis_is_reduced_first(order):
    module = reduce_twice.trace(small_integers(3, 16, 128), np.zeros(3, np.float32), order=order, by=("sum", "sum"))
    assert [op["over"] for op in find(lower(module.ir, "loops"), "tile.reduce")] == ["N", "R"]


@pytest.mark.parametrize("depth", [64, 200, 640])
def test_row_scales_that_are_loaded_a_step_early(backend, depth):
    @ct.kernel(a=ct.read(M, K), b=ct.read(N, K), scales=ct.read(S, M), c=ct.write(M, N))
    def scaled(a, b, scales, c):
        for block in ct.blocks({M: 128, N: 64}):
            acc = ct.zeros(block.shape(M, N))
            for step in block.walk({K: 64}):
                acc += ct.dot(a[step], b[step], over=K) * scales[step.at({S: step.start(K) // 64})]
            c[block] = acc

    a, b = small_integers(150, depth, dtype=np.float16), small_integers(70, depth, dtype=np.float16)
    scales = small_integers(-(-depth // 64), 150)
    expected = (wide(a) * scales.T.repeat(64, 1)[:, :depth]) @ wide(b).T
    assert_array_equal(run(backend, scaled, a, b, scales, np.zeros((150, 70), np.float32)), expected)


def test_a_tile_that_is_masked_twice_is_still_staged():
    M, N, K = ct.axes("M N K")

    @ct.kernel(a=ct.read(M, K), b=ct.read(K, N), c=ct.write(M, N))
    def product(a, b, c, stop):
        for block in ct.blocks({M: 64, N: 64}):
            acc = ct.zeros(block.shape(M, N))
            for step in block.walk({K: 64}, stop=stop):
                acc += ct.dot(a[step], b[step], over=K)
            c[block] = acc

    ir = product.bind(*np.zeros((3, 64, 64), np.float16), 50)[0].clone()
    (walk,) = find(ir, "tile.walk")
    for mask in find(walk, "tile.mask"):
        walk.body.ops.insert(walk.body.ops.index(mask), inner := mask.clone())
        mask.operands[0] = inner.result
    assert [source["delivery"] for source in find(lower(ir, "buffers"), "stage.source")] == ["tma", "tma"]
