"""`None` for an operand: the body sees None, and the call is a kernel of its own."""

import numpy as np
import pytest

import cutile as ct
from cutile.runtime import ahead_of_time

M, N = ct.axes("M N")


@ct.kernel(x=ct.read(M), y=ct.write(M), bias=ct.read(N), copy=ct.write(M))
def shift(x, y, bias=None, copy=None, *, size=8):
    for block in ct.blocks({M: size}):
        y[block] = x[block] if bias is None else x[block] + bias[...].sum(N)
        if copy is not None:
            copy[block] = x[block]


def test_each_pattern_of_absent_operands_is_right_when_warm(backend):
    x, bias = backend.array(np.ones(20, np.float32)), backend.array(np.ones(3, np.float32))
    for given in (None, bias) * 2:
        y = backend.array(np.zeros(20, np.float32))
        shift(x, y, given)
        assert (backend.numpy(y) == (1 if given is None else 4)).all()


def test_modules_and_tuned_kernels_take_none():
    x, y, copy = np.ones(20, np.float32), *np.zeros((2, 20), np.float32)
    ct.autotune(shift, ct.candidates(size=[8, 16]))(x, y, None, copy)
    assert (y == 1).all() and (copy == 1).all()
    module = ct.parse(str(shift.trace(x, y)))
    module(2 * x, y, None, None)
    assert (y == 2).all()
    with pytest.raises(ct.TileError, match="traced with None for bias"):
        module(x, y, x, None)
    with pytest.raises(ct.TileError, match="traced with a value for x"):
        module(None, y, None, None)


@pytest.mark.gpu
def test_a_built_kernel_takes_the_variant_that_has_its_operands(tmp_path):
    x, y, bias = (ct.to_device(np.ones(size, np.float32)) for size in (20, 20, 3))
    ahead_of_time.build([shift.trace(x, y, given).ir for given in (None, bias)], tmp_path)
    for given in (bias, None):
        ct.load(tmp_path)["shift"](x, y, given, None)
        assert (y.numpy() == (1 if given is None else 4)).all()


@pytest.mark.torch
def test_under_torch_compile():
    torch = pytest.importorskip("torch")

    def shifted(x, bias):
        shift(x, y := torch.empty_like(x), bias)
        return y

    run = torch.compile(shifted, fullgraph=True, backend="aot_eager")
    assert [run(torch.ones(20), bias)[0].item() for bias in (None, torch.ones(3))] == [1, 4]
