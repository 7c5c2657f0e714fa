"""The ops of a top-k: the ranking itself, and the store into shared memory that its sort needs."""

from __future__ import annotations

import math

import numpy as np

from cutile.grammar.declare import Axes, declare
from cutile.grammar.dialects.shapes import aligned, require_integer_scalar
from cutile.grammar.dialects.tiles import constant, identity
from cutile.grammar.dtypes import BOOL, I32, I64, Array, DType, Number
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op
from cutile.grammar.types import Type, ValueType


def last_ranked(dtype: DType, ascending: bool) -> Number:
    """The value that no other ranks after."""
    return math.nan if ascending and dtype.is_float else identity("min" if ascending else "max", dtype)


_TOPK_ATTRIBUTES = {"over": str, "into": str, "k": int, "size?": int, "ascending?": bool}


@declare("tile.topk", "x indices present", _TOPK_ATTRIBUTES, until="layout")
def topk(op: Op, axes: Axes) -> list[Type]:
    """The `k` greatest of the `present` elements along `over`, in order along `into`, and then their indices.

    NaN ranks first, then the value, then the lower index. The indices of present elements are distinct and not
    negative. If too few are present, the rest are the least value and -1. Where the results have been padded to a
    `size`, their places from `k` on hold any value.

    If it is `ascending`, the values rank the other way round, with NaN last. A sort is a top-k of all the elements.
    """
    (x, indices, present), k = (operand.tile for operand in op.operands), op["k"]
    typed = x.dtype is not BOOL and x.dtype.size >= 4 and indices.dtype in (I32, I64) and present.dtype is BOOL
    if not typed or not x.shape == indices.shape == present.shape:
        fix = "give it numbers of 32 or 64 bits, i32 or i64 indices, and bools, all of one shape"
        raise TileError(f"tile.topk cannot rank {x} by {indices} where {present}", fix)
    rows = {axis: size for axis, size in x.shape if axis != op["over"]}
    if op["into"] in rows:
        raise TileError(f"cannot rank {x} into {op['into']}, which it has", "use a new axis, or the one that is ranked")
    if not 2 <= k <= op.get("size", k):
        raise TileError(f"tile.topk has a k of {k}", "make it at least 2, and at most its size")
    return [ValueType.of(type.dtype, rows | {op["into"]: op.get("size", k)}) for type in (x, indices)]


@topk.means
def _topk(op: Op, *operands: Array) -> tuple[Array, ...]:
    type, result = op.operands[0].tile, op.result.tile
    rows, size = tuple(axis for axis in type.axes if axis != op["over"]), result.sizes[op["into"]]
    x, indices, present = (aligned(array, type.axes, (*rows, op["over"])) for array in operands)
    descending = np.where(x == x, -x, 0) if type.dtype.is_float else ~x
    ascending = op.get("ascending", False)
    keys = (np.where(x == x, x, 0), x != x) if ascending else (descending, x == x)
    order = np.lexsort((indices, *keys, ~present))[..., :size]

    def ranked(array: Array, padding: Array) -> Array:
        found = np.full((*x.shape[:-1], size), padding, array.dtype)
        found[..., : order.shape[-1]] = np.take_along_axis(np.where(present, array, padding), order, -1)
        return aligned(found, (*rows, op["into"]), result.axes)

    return ranked(x, constant(last_ranked(type.dtype, ascending), type.dtype)), ranked(indices, constant(-1, I32))


@declare("stage.scatter", "value buffer offsets*", {"vector": int, "blocks?": int}, effect="write", since="layout")
def scatter(op: Op, axes: Axes) -> list[Type]:
    """A `hopper.write` of a `vector` of 1, whose last offset is a tile: each element's place along that axis.

    The value lacks that axis of the buffer. An element whose place is outside the buffer is skipped.
    """
    (value, buffer, *offsets), places = op.operands, op.operands[-1].tile
    fits = len(offsets) == len(buffer.buffer.shape) > 0 and buffer.buffer.shape[-1][0] not in value.tile.axes
    if not fits or op["vector"] != 1 or places.dtype is not I32 or places.shape != value.tile.shape:
        fix = "give an offset for each axis of the buffer, the last an i32 tile of the value's shape, and a vector of 1"
        raise TileError(f"stage.scatter cannot write {value.tile} at {places}", fix)
    for offset in offsets[:-1]:
        require_integer_scalar(offset, "an offset along a leading axis")
    return []
