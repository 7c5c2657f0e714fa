"""Outputs that are read-only or share memory."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import cutile as ct

M, N, K = ct.axes("M N K")
in_and_out = ct.kernel(x=ct.read(M, N), y=ct.write(M, N))


@in_and_out
def double(x, y):
    for block in ct.blocks({M: 4, N: 8}):
        y[block] = x[block] * 2


@in_and_out
def normalise(x, y):
    for block in ct.blocks({M: 4}):
        total = ct.zeros(block.shape(M), ct.float32)
        for step in block.walk({N: 8}):
            total += x[step].sum(N)
        for step in block.walk({N: 8}):
            y[step] = x[step] / total


@in_and_out
def reverse(x, y):
    for block in ct.blocks({M: 4, N: 8}):
        y[block] = x[block.at({N: ct.extent(N) - 1 - block.index(N)})]


@in_and_out
def load_after_store(x, y):
    for block in ct.blocks({M: 4, N: 8}):
        y[block] = x[block] + 1
        y[block] = x[block] + 2


@in_and_out
def whole_row_at_each_step(x, y):
    for block in ct.blocks({M: 4}):
        for step in block.walk({N: 8}):
            y[step] = x[block].sum(N)


@in_and_out
def again_and_again(x, y):
    for block in ct.blocks({M: 4, N: 8}):
        for step in block.walk({K: 1}):
            y[step] = x[step] + 1


@ct.kernel(x=ct.read(N, M), y=ct.write(M, N))
def transpose(x, y):
    for block in ct.blocks({M: 4, N: 4}):
        y[block] = x[block]


@ct.kernel(x=ct.read(M, N), y=ct.write(M, N), z=ct.write(M, N))
def move(x, y, z):
    for block in ct.blocks({M: 4, N: 8}):
        z[block] = x[block]
        y[block] = 0.0


def numbers(rows=16, columns=16):
    return np.arange(1, rows * columns + 1, dtype=np.float32).reshape(rows, columns)


def test_in_place(backend):
    x = backend.array(numbers(10, 20))
    double(x, x)
    assert (backend.numpy(x) == 2 * numbers(10, 20)).all()
    normalise(x, x[:])
    np.testing.assert_allclose(backend.numpy(x), numbers(10, 20) / numbers(10, 20).sum(1, keepdims=True), 1e-5)


@pytest.mark.parametrize("kernel", [reverse, load_after_store, whole_row_at_each_step, again_and_again, transpose])
def test_kernels_that_cannot_run_in_place(kernel):
    x, extents = numbers(), {"K": 2} if kernel is again_and_again else {}
    kernel(x, x.copy(), **extents)
    with pytest.raises(ct.TileError, match="the output y overlaps the input x, and a tile may read"):
        kernel(x, x, **extents)
    assert (x == numbers()).all()


def test_in_place_beside_another_output(backend):
    x, z = backend.array(numbers()), backend.array(numbers() * 0)
    move(x, x, z)
    assert (backend.numpy(x) == 0).all() and (backend.numpy(z) == numbers()).all()


def test_warm_calls_in_place_and_apart_get_their_own_kernels(pretend):
    kernel, x, y = in_and_out(double.function), numbers(), numbers()
    for _ in range(2):
        kernel(pretend.array(x), pretend.array(x))
        kernel(pretend.array(x), pretend.array(y))
    assert (x == 4 * numbers()).all() and (y == 8 * numbers()).all()
    assert [ir.body.arguments[1].type.access for ir in pretend.loaded] == ["update", "write"]


def test_outputs_may_not_overlap_each_other():
    y = numbers()
    with pytest.raises(ct.TileError, match="the outputs y and z overlap"):
        move(numbers(), y, y)


@pytest.mark.parametrize(
    "halves", [lambda a: (a[:, :8], a[:, 8:]), lambda a: (a[::2], a[1::2]), lambda a: (a[:, ::2], a[::-1, 1::2])]
)
def test_disjoint_views_of_one_buffer(halves, pretend):
    for place in (np.asarray, pretend.array, pretend.array):
        whole = numbers()
        double(*halves(place(whole)))
        x, y = halves(whole)
        assert (y == 2 * x).all() and (x == halves(numbers())[0]).all()


@pytest.mark.parametrize("other", [lambda a: a[1:9, :8], lambda a: a[:8, :8].T, lambda a: a[:8, 4:12]])
def test_another_view_is_refused_also_after_warm_calls(other, pretend):
    whole, spare = pretend.array(numbers()), pretend.array(numbers())
    for _ in range(2):
        double(whole[:8, :8], other(spare))
        double(whole[:8, :8], whole[:8, 8:])
        double(whole[:8, :8], whole[:8, :8])
        with pytest.raises(ct.TileError, match="is not the same view"):
            double(whole[:8, :8], other(whole))


@pytest.mark.parametrize("strides", [(0, 4), (4, 4), (12, 8), (-8, 4)])
def test_an_output_that_overlaps_itself(strides):
    with pytest.raises(ct.TileError, match="the output y overlaps itself"):
        double(numbers(4, 4), as_strided(numbers()[8], (4, 4), strides))


def test_interleaved_strides_that_never_meet():
    y = as_strided(numbers(), (2, 3), (12, 8))
    double(numbers(2, 3), y)
    assert (y == 2 * numbers(2, 3)).all()


def test_a_read_only_output():
    y = numbers()
    y.flags.writeable = False
    double(y, numbers())
    with pytest.raises(ct.TileError, match="the output y is read-only"):
        double(numbers(), y)
