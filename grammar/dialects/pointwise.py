"""The `math` dialect: ops on each element, at every level. Operands broadcast by axis name."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cutile.grammar.declare import Axes, declare
from cutile.grammar.dialects import special
from cutile.grammar.dialects.shapes import aligned, joined
from cutile.grammar.dtypes import BOOL, Array, DType, convert
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op
from cutile.grammar.types import Type, ValueType

FLOATS, INTEGERS = ("float",), ("int", "uint")
NUMBERS, BITS = FLOATS + INTEGERS, ("bool", *INTEGERS)
ANY = ("bool", *NUMBERS)
ELEMENTWISE = "pointwise fillable in_registers"  # the traits of every op here
_MONOID = "commutative associative"


class Pointwise(NamedTuple):
    """An op whose operands share one element type, of one of `kinds`. Its result has that type unless it `tests`."""

    arity: int
    kinds: tuple[str, ...]
    numpy: Callable[..., Any]
    cute: str  # the expression for one element; bare function names are those of the emitter's prelude
    traits: str = ""
    identity: int | None = None  # the second operand that leaves an integer as it is
    tests: bool = False
    # What each operand gets of the result's gradient `g`, with commas between, in terms of `x`, `y`, `z`, the result
    # `out`, `where` and the ops of this table. `None` is nothing. Without it, no gradient may reach the op.
    derivative: str = ""


def _library(symbol: str, numpy: Callable[..., Any], derivative: str, arity: int = 1) -> Pointwise:
    """A function of floats that CUDA's math library has under some symbol."""
    operands = ", ".join(f"{{{place}}}" for place in range(arity))
    return Pointwise(arity, FLOATS, numpy, f'libdevice("{symbol}", {operands})', derivative=derivative)


LIBRARY_FUNCTIONS = {
    "tan": _library("tan", np.tan, "g * (1 + out * out)"),
    "asin": _library("asin", np.arcsin, "g * rsqrt((1 - x) * (1 + x))"),
    "acos": _library("acos", np.arccos, "-g * rsqrt((1 - x) * (1 + x))"),
    "atan": _library("atan", np.arctan, "g / (1 + x * x)"),
    "atan2": _library("atan2", np.arctan2, "g * y / (x * x + y * y), -g * x / (x * x + y * y)", arity=2),
    "sinh": _library("sinh", np.sinh, "g * cosh(x)"),
    "cosh": _library("cosh", np.cosh, "g * sinh(x)"),
    "asinh": _library("asinh", np.arcsinh, "g / hypot(x, 1)"),
    "acosh": _library("acosh", np.arccosh, "g * rsqrt((x - 1) * (x + 1))"),
    "atanh": _library("atanh", np.arctanh, "g / ((1 - x) * (1 + x))"),
    "log10": _library("log10", np.log10, "g / (x * log(10))"),
    "cbrt": _library("cbrt", np.cbrt, "g / (3 * out * out)"),
    "hypot": _library("hypot", np.hypot, "where(out == 0, 0, g * x / out), where(out == 0, 0, g * y / out)", arity=2),
    "erfc": _library("erfc", special.for_each(math.erfc), "g * exp(-x * x) * -1.1283791670955126"),
    "erfinv": _library("erfinv", special.erfinv, "g * exp(out * out) * 0.886226925452758"),
    "ndtri": _library("normcdfinv", special.ndtri, "g * exp(0.5 * out * out) * 2.5066282746310002"),
    "lgamma": _library("lgamma", special.for_each(special.lgamma), ""),
}


POINTWISE = {
    "add": Pointwise(
        2, NUMBERS, np.add, "{0} + {1}", f"{_MONOID} linear keeps_zero any_width paired", identity=0, derivative="g, g"
    ),
    "sub": Pointwise(
        2, NUMBERS, np.subtract, "{0} - {1}", "linear keeps_zero any_width paired", identity=0, derivative="g, -g"
    ),
    "mul": Pointwise(
        2, NUMBERS, np.multiply, "{0} * {1}", f"{_MONOID} keeps_zero any_width paired", 1, derivative="g * y, g * x"
    ),
    # never fused into an addition
    "mul_rn": Pointwise(2, FLOATS, np.multiply, "multiply_rounded({0}, {1})", derivative="g * y, g * x"),
    "div": Pointwise(2, FLOATS, np.divide, "{0} / {1}", derivative="g / y, -(g / y) * out"),
    # for f32, within 2 ulp
    "div_fast": Pointwise(
        2, FLOATS, np.divide, "cute.math.div({0}, {1}, full=True)", derivative="g / y, -(g / y) * out"
    ),
    "rescale": Pointwise(  # x - z / y, which is exactly 0 if z is the rounded product
        3,
        FLOATS,
        lambda x, y, z: np.where(z == 0, x, (x * y - z) / y),
        "(multiply_rounded({0}, {1}) - {2}) * cute.arch.rcp_approx({1})",
    ),
    # for f32, and flushes denormals
    "rcp": Pointwise(1, FLOATS, np.reciprocal, "cute.arch.rcp_approx({0})", derivative="-g * out * out"),
    "fma": Pointwise(3, FLOATS, special.fma, "cute.math.fma({0}, {1}, {2})", derivative="g * y, g * x, g"),
    "floordiv": Pointwise(2, INTEGERS, np.floor_divide, "floor_divide({0}, {1})", "any_width", identity=1),
    "mod": Pointwise(2, INTEGERS, np.mod, "floor_modulo({0}, {1})", "any_width"),
    "quot": Pointwise(2, INTEGERS, np.floor_divide, "quotient({0}, {1})", identity=1),  # only for x >= 0 and y > 0
    # exact, with the sign of x
    "fmod": Pointwise(2, FLOATS, np.fmod, "{0} % {1}", derivative="g, -g * round((x - out) / y)"),
    "pow": Pointwise(
        2,
        FLOATS,
        np.power,
        "cute.math.pow({0}, {1})",
        derivative="where(y == 0, 0, g * y * pow(x, y - 1)), where(out == 0, 0, g * out * log(x))",
    ),
    "neg": Pointwise(1, NUMBERS, np.negative, "-{0}", "linear keeps_zero", derivative="-g"),
    "abs": Pointwise(
        1, NUMBERS, np.abs, "absolute({0})", "keeps_zero", derivative="where(x == 0, 0, where(x < 0, -g, g))"
    ),
    "max": Pointwise(2, NUMBERS, np.maximum, "maximum({0}, {1})", f"{_MONOID} any_width"),
    "min": Pointwise(2, NUMBERS, np.minimum, "minimum({0}, {1})", f"{_MONOID} any_width"),
    "exp": Pointwise(1, FLOATS, np.exp, "cute.math.exp({0})", derivative="g * out"),
    "exp2": Pointwise(1, FLOATS, np.exp2, "exp2({0})", derivative="g * out * log(2)"),
    "expm1": Pointwise(1, FLOATS, np.expm1, "cute.math.expm1({0})", derivative="g * (out + 1)"),
    "log": Pointwise(1, FLOATS, np.log, "cute.math.log({0})", derivative="g / x"),
    "log2": Pointwise(1, FLOATS, np.log2, "cute.math.log2({0})", derivative="g / (x * log(2))"),
    "log1p": Pointwise(1, FLOATS, np.log1p, "cute.math.log1p({0})", derivative="g / (x + 1)"),
    "sqrt": Pointwise(1, FLOATS, np.sqrt, "square_root({0})", derivative="g / (2 * out)"),
    "rsqrt": Pointwise(
        1, FLOATS, lambda x: 1 / np.sqrt(x), "cute.math.rsqrt({0})", derivative="g * (-0.5 * out * out * out)"
    ),
    "sin": Pointwise(1, FLOATS, np.sin, "cute.math.sin({0})", derivative="g * cos(x)"),
    "cos": Pointwise(1, FLOATS, np.cos, "cute.math.cos({0})", derivative="-g * sin(x)"),
    "tanh": Pointwise(1, FLOATS, np.tanh, "cute.math.tanh({0})", derivative="g * (1 - out * out)"),
    "erf": Pointwise(
        1, FLOATS, special.for_each(math.erf), "cute.math.erf({0})", derivative="g * exp(-x * x) * 1.1283791670955126"
    ),
    "floor": Pointwise(1, FLOATS, np.floor, "cute.math.floor({0})", derivative="None"),
    "ceil": Pointwise(1, FLOATS, np.ceil, "cute.math.ceil({0})", derivative="None"),
    "round": Pointwise(1, FLOATS, np.rint, "cute.math.roundeven({0})", derivative="None"),
    "trunc": Pointwise(1, FLOATS, np.trunc, "cute.math.trunc({0})", derivative="None"),
    "copysign": Pointwise(
        2, FLOATS, np.copysign, "cute.math.copysign({0}, {1})", derivative="where(x == 0, 0, g * (out / x)), None"
    ),
    **LIBRARY_FUNCTIONS,
    "popcount": Pointwise(1, INTEGERS, special.popcount, "cute.arch.popc({0})"),
    "clz": Pointwise(1, INTEGERS, special.clz, "leading_zeros({0})"),
    "bit_reverse": Pointwise(1, INTEGERS, special.bit_reverse, "cute.arch.brev({0})"),
    "mulhi": Pointwise(2, INTEGERS, special.mulhi, "cute.arch.mul_hi({0}, {1})", "commutative"),
    "and": Pointwise(2, BITS, np.bitwise_and, "{0} & {1}", f"{_MONOID} any_width"),
    "or": Pointwise(2, BITS, np.bitwise_or, "{0} | {1}", f"{_MONOID}", identity=0),
    "xor": Pointwise(2, BITS, np.bitwise_xor, "{0} ^ {1}", f"{_MONOID}", identity=0),
    "and_xor": Pointwise(3, INTEGERS, lambda x, y, z: x & y ^ z, "cute.arch.lop3({0}, {1}, {2}, 0x6A)"),
    "not": Pointwise(1, BITS, np.invert, "invert({0})"),
    "shl": Pointwise(2, INTEGERS, np.left_shift, "shift_left({0}, {1})", identity=0),
    "shr": Pointwise(2, INTEGERS, np.right_shift, "shift_right({0}, {1})", identity=0),
    "lt": Pointwise(2, NUMBERS, np.less, "{0} < {1}", "any_width", tests=True),
    "le": Pointwise(2, NUMBERS, np.less_equal, "{0} <= {1}", "any_width", tests=True),
    "eq": Pointwise(2, ANY, np.equal, "{0} == {1}", "commutative any_width", tests=True),
    "ne": Pointwise(2, ANY, np.not_equal, "invert({0} == {1})", "commutative any_width", tests=True),
}


def broadcast_result(op: Op, dtype: DType) -> list[Type]:
    return [ValueType.of(dtype, joined(operand.tile.shape for operand in op.operands))]


def broadcast_operands(op: Op, arrays: Sequence[Array]) -> list[Array]:
    axes = op.result.tile.axes
    return [aligned(array, operand.tile.axes, axes) for operand, array in zip(op.operands, arrays, strict=True)]


def _common_dtype(op: Op, first: int = 0) -> DType:
    dtypes = [operand.tile.dtype for operand in op.operands[first:]]
    if dtypes.count(dtypes[0]) < len(dtypes):
        names = " and ".join(dtype.name for dtype in dtypes)
        raise TileError(f"{op.name} needs operands of one element type, but has {names}", "convert with math.cast")
    return dtypes[0]


def _declare_row(name: str, row: Pointwise) -> None:
    def rule(op: Op, axes: Axes) -> list[Type]:
        dtype = _common_dtype(op)
        if dtype.kind not in row.kinds:
            raise TileError(f"{name} takes {' or '.join(row.kinds)} values, not {dtype}", "cast the operand first")
        return broadcast_result(op, BOOL if row.tests else dtype)

    def meaning(op: Op, *arrays: Array) -> Array:
        dtype = op.operands[0].dtype
        wide = dtype.arithmetic
        result = np.asarray(row.numpy(*(convert(array, dtype, wide) for array in broadcast_operands(op, arrays))))
        return result if row.tests else convert(result, wide, dtype)

    rule.__doc__ = f"`{name}` of each element."
    declare(f"math.{name}", " ".join("xyz"[: row.arity]), traits=f"{ELEMENTWISE} {row.traits}")(rule).means(meaning)


for _name, _row in POINTWISE.items():
    _declare_row(_name, _row)


@declare("math.where", "condition x y", {"follows?": str}, traits=f"{ELEMENTWISE} any_width may_alias")
def where(op: Op, axes: Axes) -> list[Type]:
    """`x` where the condition holds, else `y`. If it `follows: always`, all its gradient goes to `y`."""
    if op.operands[0].dtype is not BOOL:
        raise TileError(f"the condition of where is {op.operands[0].dtype}, not bool", "compare it with something")
    return broadcast_result(op, _common_dtype(op, first=1))


@where.means
def _where(op: Op, *arrays: Array) -> Array:
    condition, x, y = broadcast_operands(op, arrays)
    return np.where(condition, x, y)


@declare("math.cast", "x", typed=True, traits=f"{ELEMENTWISE} keeps_zero may_alias")
def cast(op: Op, axes: Axes) -> list[Type]:
    """`x` in another element type. Floats round to nearest, and saturate as fp8 or integers. Integers wrap."""
    return broadcast_result(op, op.result.tile.dtype)


@cast.means
def _cast(op: Op, x: Array) -> Array:
    return convert(x, op.operands[0].dtype, op.result.dtype)


@declare("math.bitcast", "x", typed=True, traits=f"{ELEMENTWISE} may_alias")
def bitcast(op: Op, axes: Axes) -> list[Type]:
    """The bits of `x`, read as another element type of the same size."""
    source, target = op.operands[0].dtype, op.result.tile.dtype
    if source.size != target.size or BOOL in (source, target):
        raise TileError(f"the bits of {source} cannot be read as {target}", "use two number types of one size")
    return broadcast_result(op, target)


@bitcast.means
def _bitcast(op: Op, x: Array) -> Array:
    return x.view(op.result.dtype.numpy)
