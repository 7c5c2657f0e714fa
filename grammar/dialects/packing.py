"""The `tile` dialect's ops for packed and tiled storage: fields out of words, and digits from axis to axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from cutile.grammar.declare import Axes, declare
from cutile.grammar.dialects.shapes import aligned
from cutile.grammar.dtypes import F32, I32, U32, Array, convert
from cutile.grammar.errors import TileError
from cutile.grammar.layout import Digit
from cutile.grammar.nodes import Op
from cutile.grammar.types import Type, ValueType

Field = Literal["i8", "u8", "i4", "u4", "i2", "u2", "e2m1", "e4m3", "e5m2", "ue8m0"]

FLOAT_FIELDS = {"e2m1": "float4_e2m1fn", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "ue8m0": "float8_e8m0fnu"}


def field_bits(field: str) -> int:
    return int(field[1]) if field not in FLOAT_FIELDS else 4 if field == "e2m1" else 8


@declare("tile.unpack", "words", {"field": Field, "axis": str}, typed=True, traits="fillable", until="buffers")
def unpack(op: Op, axes: Axes) -> list[Type]:
    """The fields of each 32-bit word, lowest bits first, along a new axis, and cast to the result's element type."""
    words = op.operands[0].tile
    if words.dtype not in (I32, U32) or op["axis"] in words.axes:
        raise TileError(f"cannot unpack {words} along {op['axis']}", "give it i32 or u32 words, and a new axis")
    return [ValueType.of(op.result.tile.dtype, words.sizes | {op["axis"]: 32 // field_bits(op["field"])})]


@unpack.means
def _unpack(op: Op, words: Array) -> Array:
    import ml_dtypes

    field, axes, bits = op["field"], op.result.tile.axes, field_bits(op["field"])
    shifts = aligned(np.arange(0, 32, bits, dtype=np.int32), (op["axis"],), axes)
    codes = aligned(words.view(np.int32), op.operands[0].tile.axes, axes) >> shifts & (1 << bits) - 1
    if field in FLOAT_FIELDS:
        values = codes.astype(np.uint8).view(getattr(ml_dtypes, FLOAT_FIELDS[field])).astype(np.float32)
        return convert(values, F32, op.result.dtype)
    sign = 1 << bits - 1 if field[0] == "i" else 0
    return convert((codes ^ sign) - sign, I32, op.result.dtype)


def _spans(digits: Sequence[Digit]) -> dict[str, int]:
    """The size of each axis that the digits cover, each place once."""
    sizes: dict[str, int] = {}
    for size, axis, stride in sorted((digit for digit in digits if digit.axis is not None), key=lambda d: d.stride):
        if size < 2 or stride != sizes.get(axis or "", 1):
            raise TileError(f"the digits of {axis} leave gaps or overlap", "give sizes of 2 or more, from stride 1")
        sizes[axis or ""] = size * stride
    return sizes


def regrouping(op: Op) -> tuple[list[Digit], list[Digit]]:
    return [Digit(*digit) for digit in op["source"]], [Digit(*digit) for digit in op["target"]]


@declare("tile.regroup", "x", {"source": tuple[Digit, ...], "target": tuple[Digit, ...]}, traits="fillable may_alias")
def regroup(op: Op, axes: Axes) -> list[Type]:
    """A reshape: each `source` digit `[size, axis, stride]` of `x` becomes the `target` digit at its place in the list.

    The digits cover their axes, and other axes pass through. A source digit with no axis repeats `x` along its target.
    From the phase `loops` until tiles have layouts, the digits' sizes are powers of two.
    """
    x, (source, target) = op.operands[0].tile, regrouping(op)
    before, after = _spans(source), _spans(target)
    kept = {axis: size for axis, size in x.shape if axis not in before}
    matched = [digit.size for digit in source] == [digit.size for digit in target if digit.axis is not None]
    if not matched or len(source) != len(target) or before | kept != x.sizes or not kept.keys().isdisjoint(after):
        raise TileError(f"these digits do not regroup {x}", "cover whole axes, with the same sizes in both lists")
    return [ValueType.of(x.dtype, kept | after)]


@regroup.means
def _regroup(op: Op, x: Array) -> Array:
    source, target = regrouping(op)

    def order(type: ValueType, digits: list[Digit]) -> list[tuple[str | int, int]]:
        """The dimensions of a value's array once it is split into digits, each known by its place in the lists."""
        places = sorted(range(len(digits)), key=lambda i: -digits[i].stride)
        split: dict[str, list[tuple[str | int, int]]] = {
            axis: [(i, digits[i].size) for i in places if digits[i].axis == axis] for axis in type.axes
        }
        return [part for axis, size in type.shape for part in split[axis] or [(axis, size)]]

    before, after = order(op.operands[0].tile, source), order(op.result.tile, target)
    moved = aligned(
        x.reshape([size for _, size in before]), *([repr(name) for name, _ in dims] for dims in (before, after))
    )
    return np.broadcast_to(moved, [size for _, size in after]).reshape(op.result.tile.dimensions)
