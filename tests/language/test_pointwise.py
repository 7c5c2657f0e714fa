"""Every pointwise op and cast, for each element type, on every pair of its edge values.

One kernel for each type computes them all. The references are Python's integers and NumPy's float64.
"""

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import cutile as ct

N, J = ct.axes("N J")

INTEGERS = [ct.int8, ct.int16, ct.int32, ct.int64, ct.uint8, ct.uint16, ct.uint32, ct.uint64]
FLOATS = [ct.float8_e4m3fn, ct.float8_e5m2, ct.float16, ct.bfloat16, ct.float32, ct.float64]
TYPES = [ct.bool, *INTEGERS, *FLOATS]


class Row(NamedTuple):
    """`function` takes the first `arity` of three tiles, and `reference` that many numbers."""

    name: str
    arity: int
    function: Callable
    reference: Callable
    result: object = None  # the result's type, where it is not the operands'
    ulps: int = 0  # the error allowed, in the type that arithmetic is done in
    scale: Callable | None = None  # the magnitude that `ulps` is of, where terms cancel
    rounds: bool = True  # false for ops that only move an element, and so keep an fp8 infinity


def operators(names, arity=2, **options):
    return [Row(name, arity, getattr(operator, name), getattr(operator, name), **options) for name in names.split()]


def functions(names, arity=1, **options):
    return [Row(name, arity, getattr(ct, name), getattr(np, name), **options) for name in names.split()]


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


@functools.cache
def inverse(function, y, least, greatest):
    """Where a rising function reaches `y`, by bisection of the bits of a float64."""
    if not least < y < greatest:
        return {least: -math.inf, greatest: math.inf}.get(y, math.nan)
    side = 1 if y > function(0) else -1
    bits = bisect.bisect_left(
        range(0x7FF << 52), side * y, key=lambda n: side * function(side * np.int64(n).view(float))
    )
    return side * np.int64(bits).view(float)


def normal_below(z):
    return math.erfc(-z / math.sqrt(2)) / 2


def lgamma(x):
    return math.inf if (x <= 0 and x % 1 == 0) or x > 1e306 else math.lgamma(x)


def with_constant(row, number):
    """A constant operand takes other paths through the compiler, such as a shift for a division."""
    return row._replace(
        name=f"{row.name} {number}",
        arity=1,
        function=lambda x: row.function(x, number),
        reference=lambda x: row.reference(x, number if isinstance(x, int) else np.float64(number)),
    )


COMMON = [
    *operators("lt le gt ge eq ne", result=ct.bool),
    Row("where", 3, lambda x, y, z: ct.where(x < y, y, z), lambda x, y, z: y if x < y else z, rounds=False),
]
BOOL_ROWS = [
    *operators("and_ or_ xor"),
    *operators("add sub mul", result=ct.int32),
    Row("invert", 1, operator.invert, operator.not_),
]
FLOAT_ROWS = [
    *operators("add sub mul"),
    *operators("neg abs", 1),
    *operators("truediv", ulps=4),
    *functions("floor ceil round trunc sign"),
    *functions("isnan isinf isfinite signbit", result=ct.bool),
    *functions("exp exp2 expm1 log log2 log1p sqrt sin cos tanh", ulps=4),
    *functions("tan asin acos atan sinh cosh asinh acosh atanh log10 cbrt", ulps=4),
    *functions("atan2 hypot", 2, ulps=4),
    *functions("copysign fmod", 2),
    Row("erfc", 1, ct.erfc, math.erfc, ulps=8),
    Row("erfinv", 1, ct.erfinv, lambda x: inverse(math.erf, x, -1, 1), ulps=8),
    # The reference has few digits for a denormal.
    Row("ndtri", 1, ct.ndtri, lambda x: inverse(normal_below, x, 0, 1), ulps=8, scale=lambda x: 1e13 * (x < 1e-320)),
    Row("lgamma", 1, ct.lgamma, lgamma, ulps=16, scale=lambda x: 1),
    Row("floordiv", 2, operator.floordiv, np.floor_divide, ulps=4),
    Row("mod", 2, operator.mod, np.mod, ulps=1),
    Row("pow", 2, operator.pow, np.float_power, ulps=8),
    Row("cube", 1, lambda x: x**3, lambda x: x**3, ulps=2),
    Row("rsqrt", 1, ct.rsqrt, lambda x: 1 / np.sqrt(x), ulps=4),
    Row("erf", 1, ct.erf, math.erf, ulps=4),
    Row("maximum", 2, ct.maximum, np.maximum),
    Row("minimum", 2, ct.minimum, np.minimum),
    Row("clip", 3, ct.clip, lambda x, y, z: np.minimum(np.maximum(x, y), z)),
    Row("fma", 3, ct.fma, lambda x, y, z: np.longdouble(x) * y + z, ulps=1),
    Row("relu", 1, ct.relu, lambda x: np.maximum(x, 0)),
    Row("sigmoid", 1, ct.sigmoid, sigmoid, ulps=8, scale=lambda x: 1),
    Row("silu", 1, ct.silu, lambda x: 0 if x == -np.inf else x * sigmoid(x), ulps=8, scale=lambda x: min(abs(x), 1)),
    Row("softplus", 1, ct.softplus, lambda x: np.logaddexp(0, x), ulps=8, scale=lambda x: 1),
    Row(
        "gelu",
        1,
        ct.gelu,
        lambda x: 0 if x == -np.inf else x * (math.erfc(-x / math.sqrt(2)) / 2),
        ulps=8,
        scale=lambda x: min(abs(x), 8),
    ),
    *(with_constant(row, number) for row in operators("add mul") for number in (0, 1, -1)),
    *(with_constant(row, number) for row in operators("truediv", ulps=4) for number in (2, 3)),
]


def integer_rows(dtype):
    bits = 8 * dtype.size
    divisions = [
        Row("floordiv", 2, operator.floordiv, lambda x, y: x // y if y else 0),
        Row("mod", 2, operator.mod, lambda x, y: x % y if y else 0),
    ]
    shifts = [
        Row("lshift", 2, operator.lshift, lambda x, y: x << y if 0 <= y < bits else 0),
        Row("rshift", 2, operator.rshift, lambda x, y: x >> (y if 0 <= y < bits else bits)),
    ]
    divisors = [0, 1, 3, 8] + ([-1, -3, -8] if dtype.kind == "int" else [])
    return [
        *operators("add sub mul and_ or_ xor"),
        *operators("neg abs invert", 1),
        *divisions,
        *shifts,
        *(with_constant(row, number) for row in divisions for number in divisors),
        *(with_constant(row, number) for row in shifts for number in (1, bits - 1, bits, 70)),
        Row("popcount", 1, ct.popcount, lambda x: (x % 2**bits).bit_count(), ct.int32),
        Row("clz", 1, ct.clz, lambda x: bits - (x % 2**bits).bit_length(), ct.int32),
        Row("bit_reverse", 1, ct.bit_reverse, lambda x: sum((x >> i & 1) << bits - 1 - i for i in range(bits))),
        Row("mulhi", 2, ct.mulhi, lambda x, y: x * y >> bits),
        Row("cdiv", 2, ct.cdiv, lambda x, y: -(-x // y) if y else 0),
        Row("fmod", 2, ct.fmod, lambda x, y: (abs(x) % abs(y) if y else 0) * (-1 if x < 0 else 1)),
        Row("sign", 1, ct.sign, lambda x: (x > 0) - (x < 0)),
        Row("maximum", 2, ct.maximum, max),
        Row("minimum", 2, ct.minimum, min),
        Row("clip", 3, ct.clip, lambda x, y, z: min(max(x, y), z)),
        Row("relu", 1, ct.relu, lambda x: max(x, 0)),
        Row("cube", 1, lambda x: x**3, lambda x: x**3),
        Row("truediv", 2, operator.truediv, np.divide, result=ct.float32, ulps=4),
    ]


def rows_for(dtype):
    rows = COMMON + (BOOL_ROWS if dtype is ct.bool else FLOAT_ROWS if dtype in FLOATS else integer_rows(dtype))
    for to in TYPES:
        rows.append(
            Row(f"astype {to}", 1, operator.methodcaller("astype", to), lambda x: x, to, rounds=to is not dtype)
        )
    return [row._replace(result=row.result or dtype) for row in rows]


def edge_values(dtype):
    if dtype is ct.bool:
        return np.array([False, True])
    if dtype in INTEGERS:
        limits, bits = np.iinfo(dtype.numpy), 8 * dtype.size
        numbers = [0, 1, -1, 2, 3, -3, 7, -7, 100, bits - 1, bits, bits + 1, 32, 64, 256, 449, -129, 65520, 2**24 + 1]
        numbers += [2**31, 2**32 + 1, 2**63, limits.min, limits.min + 1, limits.max - 1, limits.max]
        return np.array(sorted({n for n in numbers if limits.min <= n <= limits.max}), dtype.numpy)
    limits = ml_dtypes.finfo(dtype.numpy)
    numbers = [0, 0.1, 0.5, 1, 1.5, 2.5, 3, 7, 20, 128, 300, 464, 5000, 65520, 2.0**31, 2.0**32, 2.0**63]
    numbers += [float(limits.smallest_subnormal), float(limits.smallest_normal), float(limits.max)]
    numbers = sorted({n for n in numbers if n <= float(limits.max)})
    return np.array([*numbers, *(-float(n) for n in numbers), np.inf, -np.inf, np.nan]).astype(dtype.numpy)


def numbers_in(array):
    return array.tolist() if array.dtype.kind in "biu" else list(array.astype(np.float64))


def converted(number, dtype):
    """A number as the language converts it: integers wrap, and floats saturate as integers or fp8."""
    if dtype is ct.bool:
        return bool(number != 0)
    if dtype in INTEGERS:
        least, greatest = int(np.iinfo(dtype.numpy).min), int(np.iinfo(dtype.numpy).max)
        if isinstance(number, int):
            return (number - least) % (greatest - least + 1) + least
        return 0 if np.isnan(number) else int(min(max(float(number), least), greatest))
    number = np.array(number).astype(np.float64 if dtype is ct.float64 else np.float32)
    if dtype.size == 1:
        greatest = float(ml_dtypes.finfo(dtype.numpy).max)
        number = np.clip(number, -greatest, greatest)
    return float(number.astype(dtype.numpy))


def agrees(row, operands, got):
    exact = row.reference(*operands)
    expected = converted(exact, row.result) if row.rounds else exact
    if got == expected:
        keeps_sign = row.name.split()[0] in ("neg", "abs", "mul", "floor", "ceil", "round", "astype")
        return not keeps_sign or math.copysign(1, got) == math.copysign(1, expected)
    if math.isnan(got) or math.isnan(expected):
        return math.isnan(got) and math.isnan(expected)
    if not row.ulps or math.isinf(exact):
        return False
    limits = np.finfo(np.float64 if row.result is ct.float64 else np.float32)
    magnitude = max(abs(exact), row.scale(*operands) if row.scale else 0)
    slack = row.ulps * float(limits.eps) * magnitude + float(limits.smallest_normal)
    return converted(exact - slack, row.result) <= got <= converted(exact + slack, row.result)


def may_flush(row, operands, dtype):
    """Division on the GPU may take a denormal operand for zero."""
    least = np.finfo(np.float64 if dtype is ct.float64 else np.float32).smallest_normal
    return row.name.split()[0] in ("truediv", "floordiv", "mod") and any(0 < abs(x) < least for x in operands)


def faults(row, inputs, results, dtype, backend):
    cases = {tuple(map(repr, case)): case for case in zip(*inputs[: row.arity], results, strict=True)}
    for *operands, got in cases.values():
        if agrees(row, operands, got):
            continue
        if backend.name == "gpu" and may_flush(row, operands, dtype):
            flushed = [x * 0 if may_flush(row, [x], dtype) else x for x in operands]
            if agrees(row, flushed, got):
                continue
        yield f"({', '.join(map(str, operands))}) gives {got}, not {converted(row.reference(*operands), row.result)}"


@ct.kernel(
    **dict.fromkeys("xyz", ct.read(N)),
    **dict.fromkeys(["b", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64"], ct.write(J, N)),
    **dict.fromkeys(["e4m3", "e5m2", "f16", "bf16", "f32", "f64", "bits"], ct.write(J, N)),
)
def everything(x, y, z, b, i8, i16, i32, i64, u8, u16, u32, u64, e4m3, e5m2, f16, bf16, f32, f64, bits):
    """Row `j` of the output of its result's type gets op `j`, and the rows of `bits` get each bitcast and back."""
    outputs = dict(zip(TYPES, [b, i8, i16, i32, i64, u8, u16, u32, u64, e4m3, e5m2, f16, bf16, f32, f64], strict=True))
    for block in ct.blocks({N: 128}):
        tiles = x[block], y[block], z[block]
        for j, row in enumerate(rows_for(x.dtype)):
            result = row.function(*tiles[: row.arity])
            assert result.dtype is row.result, row.name
            outputs[row.result][block.at({J: j})] = result
        for j, other in enumerate(same_size(x.dtype)):
            bits[block.at({J: j})] = tiles[0].bitcast(other).bitcast(bits.dtype)


def same_size(dtype):
    return [other for other in INTEGERS + FLOATS if other.size == dtype.size and dtype is not ct.bool]


def cases():
    """A compile takes seconds, so a type with a near twin is compiled only in the exhaustive run. All cast to it."""
    twins = ct.int16, ct.uint8, ct.uint16, ct.float8_e5m2, ct.float16
    for dtype in TYPES:
        yield "simulator", dtype
        marks = [pytest.mark.exhaustive] if dtype in twins else []
        yield pytest.param("gpu", dtype, marks=[pytest.mark.gpu, *marks])


@pytest.mark.parametrize(("backend", "dtype"), list(cases()), ids=str, indirect=["backend"])
def test_every_op_and_cast(backend, dtype):
    values, rows = edge_values(dtype), rows_for(dtype)
    first, second = np.array(list(itertools.product(range(len(values)), repeat=2))).T
    inputs = [values[first], values[second], values[(3 * first + second + 1) % len(values)]]
    types = [to.numpy for to in TYPES] + [f"i{dtype.size}"]
    outputs = [backend.array(np.ones((len(rows), len(first)), to)) for to in types]

    everything(*map(backend.array, inputs), *outputs)

    *outputs, bits = map(backend.numpy, outputs)
    numbers, report = [numbers_in(x) for x in inputs], []
    with np.errstate(all="ignore"):
        for j, row in enumerate(rows):
            results = numbers_in(outputs[TYPES.index(row.result)][j])
            if wrong := list(faults(row, numbers, results, dtype, backend)):
                report.append(f"{row.name} is wrong {len(wrong)} times: {'; '.join(wrong[:: len(wrong) // 4 + 1])}")
    assert not report, "\n".join(report)
    for j, other in enumerate(same_size(dtype)):
        np.testing.assert_array_equal(bits[j], inputs[0].view(bits.dtype), f"bitcast to {other}")
