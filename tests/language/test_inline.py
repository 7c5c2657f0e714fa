"""Pointwise ops that a user declares from PTX and a NumPy meaning."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cutile as ct
from cutile.grammar.printer import to_text
from cutile.lowering.emit import emit
from cutile.lowering.pipeline import lower
from tests.support.running import results
from tests.support.yardstick import random

M, N = ct.axes("M N")


@ct.pointwise("tanh.approx.f32 $0, $1;", ct.float32, ct.float32, derivative=lambda x, out: 1 - out * out)
def fast_tanh(x):
    return np.tanh(x)


@ct.pointwise("sad.s32 $0, $1, $2, $3;", [ct.int32] * 3, ct.int32)
def add_distance(x, y, total):
    return abs(x - y) + total


@ct.pointwise(
    "{ .reg .b32 t; mov.b32 t, {$2, $2}; mov.b32 $0, t; cvt.f64.bf16 $1, $2; }", ct.bfloat16, (ct.uint32, ct.float64)
)
def twice_and_wide(x):
    return x.view(np.uint16).astype(np.uint32) * 0x10001, x


@ct.pointwise("max.s32 $0, $1, $2;", (ct.int32, ct.int32), ct.int32)
def greater(x, y):
    return np.maximum(x, y)


def test_ops_broadcast_overhang_and_combine(backend):
    @ct.kernel(x=ct.read(M, N), sums=ct.write(M), far=ct.write(M, N), bits=ct.write(M, N), wide=ct.write(M, N))
    def kernel(x, sums, far, bits, wide):
        for block in ct.blocks({M: 4}):
            total = fast_tanh(0.0)
            for step in block.walk({N: 64}):
                total += fast_tanh(x[step].astype(ct.float32) + 1).sum(N)
                far[step] = ct.scan(greater, add_distance(step.index(M) * 9, step.index(N), 3), N)
                bits[step], wide[step] = twice_and_wide(x[step])
            sums[block] = total

    x = random(7, 50)
    outputs = [np.zeros(7, np.float32), *(np.zeros(x.shape, dtype) for dtype in (np.int32, np.uint32, np.float64))]
    sums, far, bits, wide = results(backend, kernel, [x], outputs)
    assert_allclose(sums, np.tanh(x.astype(np.float64) + 1).sum(1), rtol=1e-3)
    assert_array_equal(far, np.maximum.accumulate(abs(np.arange(7)[:, None] * 9 - np.arange(50)) + 3, 1))
    assert_array_equal(bits.view(ml_dtypes.bfloat16), x.repeat(2, 1))
    assert_array_equal(wide, x.astype(np.float64))


def applying(function):
    @ct.kernel(x=ct.update(M))
    def kernel(x):
        for block in ct.blocks({M: 32}):
            x[block] = function(x[block])

    return kernel


def test_a_file_holds_the_ptx_and_finds_the_meaning_by_it():
    x = np.ones(5, np.float32)
    text = to_text(applying(fast_tanh).trace(x).ir)
    ct.parse(text)(x)
    assert_allclose(x, np.tanh(1), rtol=1e-6)
    stranger = ct.parse(text.replace("tanh.approx.f32 $0, $1;", "abs.f32 $0, $1; // ') \\n print('x;"))
    compile(emit(lower(stranger.ir)), "emitted.py", "exec")
    with pytest.raises(ct.TileError, match="nothing has declared its NumPy meaning"):
        stranger(x)
    with pytest.raises(ct.TileError, match=r"has \$2, which is none of its operands"):
        ct.parse(text.replace("$1;", "$2;"))


def test_a_derivative_is_not_run_in_the_forward_pass():
    assert "1.0" not in emit(lower(applying(fast_tanh).trace(np.ones(5, np.float32)).ir))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("abs.f32 $0, $2;", ct.float32, ct.float32), "none of its operands"),
        (("abs.f32 %0, %1;", ct.float32, ct.float32), r"never sets \$0"),
        (("abs.f32 $0, ${1};", ct.float32, ct.float32), "none of its operands"),
        (("abs.f32 $0, $1;\0", ct.float32, ct.float32), "not plain ASCII"),
        (("abs.f32 $0, $1", ct.float32, ct.float32), "does not end in a semicolon"),
        (("abs.s16 $0, $1;", ct.int8, ct.int8), "no register for int8"),
        (("mov.u32 $0, %clock;", (), ct.uint32), "needs an input"),
        (("abs.f32 $0, $1;", np.float32, ct.float32), "not an element type"),
        ((np.abs, ct.float32, ct.float32), "give PTX"),
    ],
)
def test_bad_declarations(arguments, message):
    with pytest.raises(ct.TileError, match=message):
        ct.pointwise(*arguments)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (add_distance, "takes 3 operands, not 1"),
        (ct.pointwise("abs.f32 $0, $1;", ct.float32, ct.float32)(np.sum), "does not give 1 array like its arguments"),
        (
            ct.pointwise("abs.f32 $0, $1;", ct.float32, ct.float32, derivative=lambda x, y: (x, y))(abs),
            "gives 2 values",
        ),
    ],
)
def test_bad_uses(function, message):
    with pytest.raises(ct.TileError, match=message):
        applying(function)(np.ones(5, np.float32))


@pytest.mark.gpu
def test_what_ptxas_rejects_is_reported(emulator):
    misspelt = ct.pointwise("tanh.aprox.f32 $0, $1;", ct.float32, ct.float32)(np.tanh)
    with pytest.raises(ct.TileError, match=r"Unknown modifier '\.aprox'"):
        applying(misspelt)(ct.to_device(np.ones(5, np.float32)))
