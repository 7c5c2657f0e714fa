"""Binding a call's arguments: the facts that key a kernel, scalars, extents, and the errors."""

import gc
import logging
import weakref

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import cutile as ct
from cutile.grammar.types import Axis
from cutile.runtime.arrays.device import DeviceArray
from examples.matmul import matmul
from tests.support import ROOT
from tests.support.tracebacks import assert_only_the_users_frames

M, N, R = ct.axes("M N R")


def make_scale():
    @ct.kernel(x=ct.read(M, N), y=ct.write(M, N))
    def scale(x, y, factor=2.0, *, bm=4, bn=8):
        for block in ct.blocks({M: bm, N: bn}):
            y[block] = x[block] * factor

    return scale


scale = make_scale()


def numbers(*shape, dtype=np.float32):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


def fake(shape, dtype=np.float32):
    """An array of any size that takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def refusal(call, *args, **keywords):
    with pytest.raises(ct.TileError) as caught:
        call(*args, **keywords)
    assert caught.value.fix
    return str(caught.value)


BASE = np.zeros((64, 64), np.float16)


@pytest.mark.parametrize(
    ("view", "unit", "align", "forward"),
    [
        (BASE, 1, 16, True),
        (BASE.T, 0, 16, True),
        (BASE[:, 1:], 1, 2, True),
        (BASE[:, 4:], 1, 8, True),
        (BASE[::-1], 1, 16, False),
        (BASE[:, ::-1], None, 2, False),
        (BASE[:, ::2], None, 4, True),
        (BASE.reshape(-1)[: 8 * 511].reshape(8, 511), 1, 2, True),
        (np.broadcast_to(BASE[0], (5, 64)), 1, 16, False),
        (BASE[:1, :3], 1, 16, True),
        (BASE[::-1][:1], 1, 16, True),
        (BASE[:, :1], 1, 16, True),
        (BASE[0, :, None], 0, 16, True),
        (BASE[:1, :1], 1, 16, True),
        (BASE[:0], None, 2, False),
    ],
)
def test_facts_of_views(view, unit, align, forward):
    type = scale.trace(view, view).ir.body.arguments[0].type
    assert (type.unit, type.align, type.forward) == (unit, align, forward)


@pytest.mark.parametrize(
    ("shape", "dtype", "rows", "columns"),
    [
        ((256, 48), np.float32, Axis(size="small"), Axis(multiple=4, size="small")),
        ((257, 1024), np.int8, Axis(size="medium"), Axis(multiple=16, size="medium")),
        ((1025, 6), np.float16, Axis(size="large"), Axis(multiple=2, size="small")),
        ((2**31, 7), np.float64, Axis(size="huge"), Axis(size="small")),
        ((0, 8), np.float32, Axis(0, size="small"), Axis(size="small")),
    ],
)
def test_facts_of_axes(shape, dtype, rows, columns):
    x = np.broadcast_to(np.zeros(shape[1], dtype), shape)
    assert scale.trace(x, x).ir["axes"] == {"M": rows, "N": columns}


@pytest.mark.parametrize(
    ("value", "dtype", "positive"),
    [
        (True, ct.bool, False),
        (2**31 - 1, ct.int32, False),
        (-(2**31), ct.int32, False),
        (2**31, ct.int64, False),
        (0.5, ct.float32, True),
        (2.0**60, ct.float32, True),
        (2.0**61, ct.float32, False),
        (2.0**-61, ct.float32, False),
        (-1.0, ct.float32, False),
        (float("nan"), ct.float32, False),
        (np.float64(3), ct.float64, True),
        (np.uint8(3), ct.uint8, False),
    ],
)
def test_types_of_scalars(value, dtype, positive):
    ir = scale.trace(numbers(2, 2), numbers(2, 2), value).ir
    assert (ir.body.arguments[2].dtype, ir.get("positive", ())) == (dtype, (2,) * positive)


def test_warm_calls_tell_scalars_apart(pretend):
    x, y, kernel = numbers(3, 5), numbers(3, 5), make_scale()
    for factor in (2.0, -2.0, 0.0, 3, True, 2**40, -(2**31) - 1, -(2**31), np.float32(5), np.int8(-3), 7.0) * 2:
        kernel(pretend.array(x), pretend.array(y), factor)
        np.testing.assert_allclose(y, x * float(factor), 1e-6)
    assert len(pretend.loaded) == 7


def test_scalars_of_every_type_reach_the_kernel(backend):
    @ct.kernel(y=ct.write(M))
    def spread(y, a, b, c, d, e, f, g, h, i, j, k):
        for block in ct.blocks({M: 16}):
            y[block] = sum(
                ct.where(block.index(M) == place, x.astype(ct.float64), 0.0)
                for place, x in enumerate([a, b, c, d, e, f, g, h, i, j, k])
            )

    narrow = [dtype.numpy.type(1.5) for dtype in (ct.float16, ct.bfloat16, ct.float8_e4m3fn)]
    values = [True, -7, -(2**40), 0.25, np.float64(0.1), np.int8(-3), np.uint8(200), np.uint32(2**32 - 1), *narrow]
    for _ in range(2):
        spread(y := backend.array(np.zeros(11)), *values)
        assert backend.numpy(y).tolist() == [float(value) for value in values]


def test_the_stride_of_a_dimension_of_extent_1_counts_for_nothing(backend):
    a, b = numbers(1, 64, dtype=np.float16) % 3, numbers(64, 64, dtype=np.float16) % 5
    for stride in (128, 2, 0, -6):
        c = backend.array(as_strided(a * 0, strides=(stride, 2)))
        matmul(backend.array(as_strided(a, strides=(stride, 2))), backend.array(b), c)
        assert (backend.numpy(c) == a @ b).all()


def test_parameters_by_name_and_by_default(pretend):
    x, y, kernel = numbers(3, 5), numbers(3, 5), make_scale()
    for _ in range(2):
        kernel(y=pretend.array(y), x=pretend.array(x))
        assert (y == 2 * x).all()
        kernel(pretend.array(x), pretend.array(y), bn=16, factor=5.0)
        assert (y == 5 * x).all()


def views(draw, shape):
    whole = np.random.default_rng(draw(st.integers(0, 9))).integers(0, 99, (40, 40)).astype(np.float32)
    whole = whole.T if draw(st.booleans()) else whole
    cuts = [slice(draw(st.sampled_from([0, 0, 1, 4])), None, draw(st.sampled_from([1, 1, 2]))) for _ in shape]
    view = whole[tuple(cuts)][: shape[0], : shape[1]]
    return view[::-1] if draw(st.booleans()) else view


@settings(max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_no_call_gets_a_kernel_whose_facts_it_breaks(pretend, data):
    shape = [data.draw(st.sampled_from([0, 1, 4, 6, 9])) for _ in range(2)]
    x, y = views(data.draw, shape), views(data.draw, shape)
    warm_scale(pretend.array(x), pretend.array(y))
    assert (y == 2 * x).all()


warm_scale = make_scale()


def test_one_kernel_serves_a_size_class(pretend):
    kernel = make_scale()
    for rows in (3, 7, 200, 3):
        kernel(pretend.array(numbers(rows, 8)), pretend.array(numbers(rows, 8)))
    assert (len(pretend.loaded), len(pretend.launches)) == (1, 4)


def test_an_empty_call_compiles_and_launches_nothing(pretend):
    make_scale()(pretend.array(numbers(0, 8)), pretend.array(numbers(0, 8)))
    assert pretend.loaded == []


def test_an_axis_taken_whole_is_traced_for_each_extent(pretend):
    @ct.kernel(x=ct.read(M, N), y=ct.write(M))
    def total(x, y):
        for block in ct.blocks({M: 4}):
            y[block] = x[block].sum(N)

    for width in (8, 12, 8):
        x, y = numbers(5, width), numbers(5)
        total(pretend.array(x), pretend.array(y))
        assert (y == x.sum(1)).all()
    assert [ir["axes"]["N"].extent for ir in pretend.loaded] == [8, 12]


@ct.kernel(x=lambda stride: ct.read(stride * M + R), y=ct.write(M))
def pool(x, y, *, stride=1):
    for block in ct.blocks({M: 4}):
        total = ct.zeros(block.shape(M), ct.float32)
        for step in block.walk({R: 1}):
            total += x[step]
        y[block] = total


def test_specs_of_constants_and_extents_by_keyword(backend):
    x, y = numbers(30), backend.array(numbers(9))
    for taps in (3, 2):
        pool(backend.array(x), y, stride=2, R=taps)
        assert backend.numpy(y).tolist() == [x[2 * i : 2 * i + taps].sum() for i in range(9)]


def test_with_schedule_leaves_the_kernel_alone():
    x, schedule = numbers(2, 2), ct.Schedule(persistent=False)
    assert scale.with_schedule(schedule).trace(x, x).ir["persistent"] is False
    assert "persistent" not in scale.trace(x, x).ir.attributes
    assert str(scale.trace(x, x).with_schedule(schedule)) == str(scale.with_schedule(schedule).trace(x, x))
    assert "pass a ct.Schedule" in refusal(scale.with_schedule, {"depth": 2})


def test_mismatched_extents_name_the_operands_and_the_line():
    with pytest.raises(ct.TileError) as caught:
        scale(numbers(4, 6), numbers(4, 7))
    assert "axis N is 6 in x (dimension 1 of (4, 6)) but 7 in y (dimension 1 of (4, 7))" in str(caught.value)
    assert "scale(numbers(4, 6), numbers(4, 7))" in str(caught.value)
    assert_only_the_users_frames(caught, __file__)


SQUARE = numbers(4, 4)
UNALIGNED = np.zeros(65, np.uint8)[1:].view(np.float32).reshape(4, 4)


@pytest.mark.parametrize(
    ("args", "keywords", "message"),
    [
        ((SQUARE,), {}, "lacks y"),
        ((SQUARE, SQUARE, 1.0, 2), {}, "has 4 positional arguments"),
        ((SQUARE, SQUARE), {"x": SQUARE}, "passes x twice"),
        ((SQUARE, SQUARE), {"bk": 64}, "no constant or axis bk"),
        ((SQUARE, SQUARE), {"mode": "fast"}, "its constants are bm, bn"),
        ((SQUARE, SQUARE), {"M": 5}, r"but 5 in the call (M=5)"),
        ((SQUARE, SQUARE), {"M": 4.0}, "extent of axis M is given as 4.0"),
        ((SQUARE[0], SQUARE), {}, "x has shape (4,), but is declared with 2 dimensions"),
        ((SQUARE.tolist(), SQUARE), {}, "x: an array is needed, not list"),
        ((SQUARE.astype(complex), SQUARE), {}, "x: cutile has no element type complex128"),
        ((SQUARE.astype(">f4"), SQUARE), {}, "no element type >f4"),
        ((np.ma.masked_less(SQUARE, 3), SQUARE), {}, "masked array"),
        ((UNALIGNED, SQUARE), {}, "4-byte elements are misaligned"),
        ((np.zeros((4, 4), "u1,f4")["f1"], SQUARE), {}, "elements are misaligned"),
        ((SQUARE, SQUARE, "2"), {}, "factor has no spec, so is a run-time scalar, but was given str"),
        ((SQUARE, SQUARE, SQUARE), {}, "factor=ct.read"),
        ((SQUARE, SQUARE, 2**64), {}, "does not fit 64 bits"),
    ],
)
def test_bad_calls(args, keywords, message):
    assert message in refusal(scale, *args, **keywords)


def test_missing_extents_and_constants():
    @ct.kernel(x=lambda group: ct.read(M // group), y=ct.write(M))
    def repeat(x, y, *, times): ...

    assert "gives the extent of axis R" in refusal(pool, numbers(9), numbers(4))
    assert "lacks the constant times" in refusal(repeat, numbers(4), numbers(4))
    assert "takes group, which is not a constant" in refusal(repeat, numbers(4), numbers(4), times=2)


def test_bad_declarations():
    assert "not a positional parameter" in refusal(ct.kernel(z=ct.read(M)), lambda x: None)
    assert "the spec of x is (M, N)" in refusal(ct.kernel(x=(M, N)), lambda x: None)
    assert "*args" in refusal(ct.kernel(), lambda *xs: None)
    assert "specs by name" in refusal(ct.kernel, lambda x: None)


def test_mixed_devices(pretend):
    x, y = numbers(4, 4), numbers(4, 4)
    scale(pretend.array(x), pretend.array(y))
    assert "x is on the CPU, y is on GPU 64" in refusal(scale, x, pretend.array(y))
    assert "x is on GPU 64, y is on GPU 1" in refusal(scale, pretend.array(x), pretend.array(y, 1))


def test_too_many_tiles(pretend):
    info = pretend.array(numbers(1, 1)).info._replace(shape=(2**16, 2**15), strides=(2**15, 1))
    x, y = (DeviceArray(info._replace(address=address), None) for address in (2**40, 2**41))
    assert "2147483648 tiles (65536 along M × 32768 along N)" in refusal(scale, x, y, bm=1, bn=1)


def test_the_log_says_why_a_call_retraced(caplog):
    kernel, x = make_scale(), numbers(8, 8)
    with caplog.at_level(logging.INFO, "cutile"):
        kernel(x, x.copy())
        kernel(x, x.copy())
        kernel(x[::-1], x.copy(), -1.0)
        kernel(x, x.copy(), bm=2)
    assert caplog.messages == [
        "tracing scale with the constants {}",
        "retracing scale: factor is not positive; x has forward False, not True",
        "tracing scale with the constants {'bm': 2}",
    ]


def test_the_first_example_of_the_manual():
    page = (ROOT / "docs/runtime.md").read_text()
    exec(page.split("```python")[1].split("```")[0], scope := {})
    assert (scope["y"] == -1).all()


def test_a_module_takes_its_facts_from_the_arrays(pretend):
    module = ct.parse(str(scale.trace(numbers(8, 8), numbers(8, 8), 2.0)))
    text = str(module)
    for x, factor in [(numbers(9, 14)[::-1, 1:], -3.0), (numbers(7, 300).T, 4), (numbers(8, 8), 0.5)]:
        y = np.zeros(x.shape, np.float32)
        module(pretend.array(x), pretend.array(y), factor)
        assert (y == factor * x).all()
    assert str(module) == text


def test_a_module_checks_what_it_fixes():
    @ct.kernel(x=ct.read(M, N), y=ct.write(M))
    def total(x, y, shift):
        for block in ct.blocks({M: 4}):
            y[block] = x[block].sum(N) + shift

    x, y = numbers(4, 8), numbers(4)
    module = total.trace(x, y, np.int8(1))
    module(x, y, -128)
    assert (y == x.sum(1) - 128).all()
    assert "x holds float16, but the kernel declares float32" in refusal(module, x.astype(np.float16), y, 1)
    assert "declared with 2 dimensions" in refusal(module, y, y, 1)
    assert "axis N is 7 in this call, but total fixes it at 8" in refusal(module, x[:, :7], y, 1)
    assert "shift is 128, which is not a value of int8" in refusal(module, x, y, 128)
    assert "shift is 1.5" in refusal(module, x, y, 1.5)
    assert "no parameter or axis bm" in refusal(module, x, y, 1, bm=8)
    assert "32-bit indices" in refusal(module, fake((2**31, 8)), fake((2**31,)), 1)


def test_a_lowered_module_refuses_arrays_that_break_its_facts():
    from cutile.lowering.pipeline import lower

    x = numbers(8, 8)
    for level in ("stage", "hopper"):
        module = ct.parse(str(ct.Module(lower(scale.trace(x, x).ir, level))))
        assert "axis N is a multiple of 4" in refusal(module, x[:, :7], x.copy()[:, :7], 2.0)
        assert "dimension 1 of x is contiguous" in refusal(module, x.T, x.copy(), 2.0)
        assert "factor lies between" in refusal(module, x, x.copy(), -2.0)


def test_one_collection_frees_the_arrays_of_a_call_that_traced():
    """PyTorch's CUDA graphs collect once, and then count any tensor that is left as a leak."""

    @ct.kernel(x=ct.update("M"))
    def doubled(x):
        for block in ct.blocks({"M": 8}):
            x[block] = x[block] * (3 if hasattr(x[block], "sparse") else 2)

    doubled(x := np.ones(9, np.float32))
    left = weakref.ref(x)
    del x
    gc.collect()
    assert left() is None
