"""The `tile` dialect's ops on values: constants, masks, contractions, reductions and changes of shape."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np

from cutile.grammar.declare import Axes, declare
from cutile.grammar.dialects.pointwise import POINTWISE
from cutile.grammar.dialects.shapes import aligned, joined, require_integer_scalar
from cutile.grammar.dtypes import BOOL, F32, I32, I64, Array, DType, Number, convert
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op
from cutile.grammar.types import Projection, Type, ValueType

Combiner = Literal["add", "mul", "max", "min"]


def identity(combiner: str, dtype: DType) -> Number:
    """The value that changes nothing in a reduction by `combiner`."""
    least, greatest = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    value = {"add": 0, "mul": 1, "max": least, "min": greatest}[combiner]
    return float(value) if dtype.is_float else value


def constant(value: Number, dtype: DType) -> Array:
    """`value`, rounded to `dtype`, as an array of no dimensions."""
    if dtype.is_float and dtype.size < 4:
        return convert(constant(value, F32), F32, dtype)
    with np.errstate(over="ignore"):
        return np.asarray(value, dtype.numpy)


def _require_fits(value: Number, dtype: DType) -> None:
    least, greatest = dtype.limits
    if not dtype.is_float and not (least <= value <= greatest and value == int(value)):
        raise TileError(f"{value} is not a value of {dtype}", "use a wider type or a float type")


@declare("tile.full", attributes={"value": Number}, typed=True, traits="generator fillable in_registers")
def full(op: Op, axes: Axes) -> list[Type]:
    """A scalar, or a tile with one value throughout."""
    _require_fits(op["value"], op.result.tile.dtype)
    return [op.result.type]


@full.means
def _full(op: Op) -> Array:
    return np.broadcast_to(constant(op["value"], op.result.dtype), op.result.tile.dimensions)


@declare("tile.iota", typed=True, traits="generator fillable")
def iota(op: Op, axes: Axes) -> list[Type]:
    """0, 1, 2 and so on along the result's one axis."""
    if len(op.result.tile.shape) != 1 or op.result.dtype is not I32:
        raise TileError(f"tile.iota cannot give {op.result.tile}", "give it type i32 and one axis")
    return [op.result.type]


@iota.means
def _iota(op: Op) -> Array:
    return np.arange(op.result.tile.count, dtype=np.int32)


@declare("tile.project", "indices*", {"map": Projection}, until="loops")
def project(op: Op, axes: Axes) -> list[Type]:
    """What a projection makes of an integer scalar or tile for each of its terms, in 64 bits."""
    if len(op.operands) != len(op["map"].terms) or not all(index.dtype.is_integer for index in op.operands):
        raise TileError("tile.project needs an integer index for each term of its map", "check the operands")
    return [ValueType.of(I64, joined(index.tile.shape for index in op.operands))]


@project.means
def _project(op: Op, *indices: Array) -> Array:
    pairs = zip(indices, op.operands, strict=True)
    return projected(op["map"], (aligned(array, index.tile.axes, op.result.tile.axes) for array, index in pairs))


def projected(dim: Projection, indices: Iterable[Array]) -> Array:
    total = np.asarray(dim.offset, np.int64)
    for index, (_, coefficient) in zip(indices, dim.terms, strict=True):
        limit = dim.limit(coefficient)
        total = total + coefficient * np.clip(index.astype(np.int64), -limit, limit)
    return np.asarray(total // dim.divisor)


@declare("tile.broadcast", "x", typed=True, traits="pointwise fillable linear may_alias")
def broadcast(op: Op, axes: Axes) -> list[Type]:
    """`x`, repeated along the axes that only the result has."""
    return [ValueType.of(op.operands[0].dtype, joined([op.operands[0].tile.shape, op.result.tile.shape]))]


@broadcast.means
def _broadcast(op: Op, x: Array) -> Array:
    return np.broadcast_to(aligned(x, op.operands[0].tile.axes, op.result.tile.axes), op.result.tile.dimensions)


@declare("tile.staged", "x", traits="fillable", until="buffers")
def staged(op: Op, axes: Axes) -> list[Type]:
    """`x`, with the request that the fill of a ring compute it, so that shared memory holds the finished values."""
    return [op.operands[0].tile]


@staged.means
def _staged(op: Op, x: Array) -> Array:
    return x


@declare("tile.mask", "x count", {"axis": str, "fill?": Number}, traits="fillable", until="buffers")
def mask(op: Op, axes: Axes) -> list[Type]:
    """`x` in its first `count` places along `axis`, and `fill` (by default 0) in the rest, which overhang."""
    x, count = op.operands
    require_integer_scalar(count, "a mask's count")
    _require_fits(op.get("fill", 0), x.tile.dtype)
    require_axes(x.tile, [op["axis"]], "mask")
    return [x.type]


@mask.means
def _mask(op: Op, x: Array, count: Array) -> Array:
    type, axis = op.result.tile, op["axis"]
    if count >= type.sizes[axis]:
        return x
    inside = aligned(np.arange(type.sizes[axis]) < count, (axis,), type.axes)
    return np.where(inside, x, constant(op.get("fill", 0), type.dtype))


def require_axes(type: ValueType, wanted: list[str], verb: str) -> None:
    for axis in wanted:
        if axis not in type.sizes:
            raise TileError(f"cannot {verb} {type} along {axis}, which it lacks", "name one of the tile's own axes")


class Contraction(NamedTuple):
    """The axes of a `tile.dot`, by the part that they play."""

    batch: tuple[str, ...]
    left: tuple[str, ...]
    right: tuple[str, ...]
    over: tuple[str, ...]

    @staticmethod
    def of(op: Op) -> Contraction:
        a, b, over = op.operands[0].tile.axes, op.operands[1].tile.axes, tuple(op["over"])
        return Contraction(
            tuple(axis for axis in a if axis in b and axis not in over),
            tuple(axis for axis in a if axis not in b),
            tuple(axis for axis in b if axis not in a),
            over,
        )


_DOT_ATTRIBUTES = {
    "over": tuple[str, ...],
    "semiring?": Literal["min_plus", "max_plus"],
    "precision?": Literal["tf32", "fast"],
    "tensor_cores?": bool,
}


@declare("tile.dot", "a b addend?", _DOT_ATTRIBUTES, until="buffers")
def dot(op: Op, axes: Axes) -> list[Type]:
    """Contracts `a` and `b` `over` some axes, onto `addend` if there is one. Other shared axes are batch axes.

    Types narrower than 32 bits give f32 or i32. `precision: tf32` lets f32 operands lose all but 10 bits of mantissa;
    `precision: fast` lets fp8 products accumulate in the tensor cores' own coarse sums. Lowering marks those that
    will run on the `tensor_cores`.
    """
    a, b = op.operands[0].tile, op.operands[1].tile
    eight_bit_pair = a.dtype.size == b.dtype.size == 1 and a.dtype.is_float == b.dtype.is_float
    if BOOL in (a.dtype, b.dtype) or (a.dtype is not b.dtype and not eight_bit_pair):
        raise TileError(f"cannot contract {a} with {b}: they need one number type", "cast one to the other's type")
    if len(set(op["over"])) != len(op["over"]):
        raise TileError(f"a contraction over {', '.join(op['over'])} repeats an axis", "name each axis once")
    require_axes(a, op["over"], "contract")
    require_axes(b, op["over"], "contract")
    sizes = {axis: size for axis, size in joined([a.shape, b.shape]).items() if axis not in op["over"]}
    result = ValueType.of(a.dtype.arithmetic, sizes)
    if len(op.operands) > 2 and op.operands[2].tile != result:
        raise TileError(f"cannot add a product of {result} onto {op.operands[2].tile}", "give both one type")
    return [result]


@dot.means
def _dot(op: Op, a: Array, b: Array, addend: Array | None = None, *, multiply: Any = np.matmul) -> Array:
    batch, left, right, over = Contraction.of(op)
    result = op.result.tile
    sizes = joined(operand.tile.shape for operand in op.operands)

    def matrices(index: int, array: Array, *groups: tuple[str, ...]) -> Array:
        type = op.operands[index].tile
        wide = aligned(convert(array, type.dtype, result.dtype), type.axes, sum(groups, ()))
        if op.get("precision") == "tf32" and type.dtype is F32:
            wide = (wide.view(np.int32) & ~0x1FFF).view(np.float32)
        return wide.reshape([math.prod(sizes[axis] for axis in group) for group in groups])

    x, y = matrices(0, a, batch, left, over), matrices(1, b, batch, over, right)
    combine = POINTWISE[op.get("semiring", "add").removesuffix("_plus")].numpy
    if op.get("semiring"):
        product = combine.reduce(x[..., None] + y[:, None], axis=2)  # type: ignore[attr-defined]
    elif result.dtype.is_integer and op.operands[0].dtype.size == 1:
        product = (x.astype(np.float64) @ y.astype(np.float64)).astype(np.int64).astype(np.int32)  # exact, by BLAS
    else:
        product = multiply(x, y)
    order = batch + left + right
    product = aligned(product.reshape([sizes[axis] for axis in order]), order, result.axes)
    return np.asarray(product if addend is None else combine(addend, product))


def require_arithmetic(type: ValueType, verb: str) -> None:
    if type.dtype is BOOL or type.dtype.arithmetic is not type.dtype:
        raise TileError(f"cannot {verb} {type}", "cast it to a number type of 32 or 64 bits first")


@declare("tile.reduce", "x", {"over": str, "by": Combiner}, until="layout")
def reduce(op: Op, axes: Axes) -> list[Type]:
    """Combines the elements along one axis, in no fixed order. A NaN among them makes a max or a min NaN."""
    x = op.operands[0].tile
    require_axes(x, [op["over"]], "reduce")
    require_arithmetic(x, "reduce")
    return [ValueType.of(x.dtype, x.sizes | {op["over"]: 1})]


@reduce.means
def _reduce(op: Op, x: Array) -> Array:
    position = op.operands[0].tile.axes.index(op["over"])
    return np.asarray(POINTWISE[op["by"]].numpy.reduce(x, axis=position, dtype=x.dtype))  # type: ignore[attr-defined]


@declare("tile.rename", "x", {"axes": dict[str, str]}, traits="fillable may_alias")
def rename(op: Op, axes: Axes) -> list[Type]:
    """`x` with new names for some axes."""
    x = op.operands[0].tile
    require_axes(x, list(op["axes"]), "rename")
    sizes = {op["axes"].get(axis, axis): size for axis, size in x.shape}
    if len(sizes) != len(x.shape):
        raise TileError(f"renaming {op['axes']} gives two axes of {x} one name", "use a name that the tile lacks")
    return [ValueType.of(x.dtype, sizes)]


@rename.means
def _rename(op: Op, x: Array) -> Array:
    return aligned(x, tuple(op["axes"].get(axis, axis) for axis in op.operands[0].tile.axes), op.result.tile.axes)


@declare("tile.slice", "x", {"axis": str, "start": int, "size": int}, until="loops")
def slice_(op: Op, axes: Axes) -> list[Type]:
    """`size` places of `x` along `axis`, from `start`."""
    x, axis, start, size = op.operands[0].tile, op["axis"], op["start"], op["size"]
    require_axes(x, [axis], "slice")
    if not 0 <= start < start + size <= x.sizes[axis]:
        raise TileError(f"the slice {start}:{start + size} of {axis} is empty or leaves {x}", "keep it inside the tile")
    return [ValueType.of(x.dtype, x.sizes | {axis: size})]


@slice_.means
def _slice(op: Op, x: Array) -> Array:
    places = np.arange(op["start"], op["start"] + op["size"])
    return np.take(x, places, axis=op.operands[0].tile.axes.index(op["axis"])).reshape(op.result.tile.dimensions)


@declare("tile.concat", "first second rest*", {"axis": str}, until="loops")
def concat(op: Op, axes: Axes) -> list[Type]:
    """The operands end to end along `axis`. One that lacks the axis takes one place, so this also stacks."""
    axis, types = op["axis"], [operand.tile for operand in op.operands]
    if len({ValueType.of(type.dtype, type.sizes | {axis: 1}) for type in types}) > 1:
        raise TileError(f"cannot join {' and '.join(map(str, types))} along {axis}", "give them one type otherwise")
    return [ValueType.of(types[0].dtype, types[0].sizes | {axis: sum(type.sizes.get(axis, 1) for type in types)})]


@concat.means
def _concat(op: Op, *arrays: Array) -> Array:
    axes = op.result.tile.axes
    parts = [aligned(array, operand.tile.axes, axes) for operand, array in zip(op.operands, arrays, strict=True)]
    return np.concatenate(parts, axis=axes.index(op["axis"]))


@declare("tile.take", "x indices*", {"axes": tuple[str, ...]}, traits="crosses_threads", until="layout")
def take(op: Op, axes: Axes) -> list[Type]:
    """The elements of `x` at an i32 scalar or tile of places for each of some `axes`, or zero outside the tile.

    The indices broadcast against one another, and against the other axes of `x`.
    """
    (x, *indices), taken = (operand.tile for operand in op.operands), op["axes"]
    require_axes(x, taken, "take from")
    if not 0 < len(set(taken)) == len(taken) == len(indices) or any(index.dtype is not I32 for index in indices):
        raise TileError(f"{op.name} needs an i32 index for each of its axes", "name each once, and cast the indices")
    rest = tuple(side for side in x.shape if side[0] not in taken)
    return [ValueType.of(x.dtype, joined([rest, *(index.shape for index in indices)]))]


@take.means
def taken_from(op: Op, x: Array, *indices: Array) -> Array:
    source, axes, inside = op.operands[0].tile, op.result.tile.axes, np.asarray(True)
    places = {axis: aligned(np.arange(size), (axis,), axes) for axis, size in source.shape if axis not in op["axes"]}
    for axis, operand, index in zip(op["axes"], op.operands[1:], indices, strict=True):
        place = aligned(np.asarray(index), operand.tile.axes, axes)
        places[axis] = np.clip(place, 0, source.sizes[axis] - 1)
        inside = inside & (places[axis] == place)
    return np.where(inside, x[tuple(places[axis] for axis in source.axes)], np.zeros((), x.dtype))


_INVERT_ATTRIBUTES = {"rows": str, "columns": str, "precision?": Literal["tf32"]}


@declare("tile.invert", "x", _INVERT_ATTRIBUTES, until="loops")
def invert(op: Op, axes: Axes) -> list[Type]:
    """The inverse of the matrix that is `x` below its diagonal, one on it, and zero above. Other axes are batch axes.

    It takes products in the type of `x`, at a `precision` as for `tile.dot`, and gives f32 for a narrower type.
    """
    x, rows, columns = op.operands[0].tile, op["rows"], op["columns"]
    require_axes(x, [rows, columns], "invert")
    if rows == columns or x.sizes[rows] != x.sizes[columns] or not x.dtype.is_float or x.dtype.size == 1:
        raise TileError(f"cannot invert {x} along {rows} and {columns}", "give a square of floats of 16 bits or more")
    return [ValueType(x.dtype.arithmetic, x.shape)]


@invert.means
def _invert(op: Op, x: Array) -> Array:
    type, result, matrix = op.operands[0].tile, op.result.tile, (op["rows"], op["columns"])
    order = (*(axis for axis in type.axes if axis not in matrix), *matrix)
    lower = aligned(convert(x, type.dtype, result.dtype), type.axes, order)
    inverse = np.broadcast_to(np.eye(lower.shape[-1], dtype=lower.dtype), lower.shape).copy()
    for row in range(1, lower.shape[-1]):
        inverse[..., row, None, :row] = -lower[..., row, None, :row] @ inverse[..., :row, :row]
    return aligned(inverse, order, result.axes)
