"""The atomics that give old values, and those on shared memory. Any other is a store into an `accumulate` tensor."""

from __future__ import annotations

from cutile.grammar.declare import Axes, declare
from cutile.grammar.dialects.regions import accessed_type, store
from cutile.grammar.dialects.stage import ACCESS_ATTRIBUTES, Access
from cutile.grammar.dtypes import I32, U32
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op
from cutile.grammar.types import Accumulation, Type


@declare("tile.atomic", "tensor region value", effect="write", traits="observable", until="loops")
def atomic(op: Op, axes: Axes) -> list[Type]:
    """A `tile.store` into an `accumulate` tensor. It gives what each element held before, or zero where it skips."""
    tensor, region, _ = op.operands
    if tensor.tensor.access != "accumulate":
        raise TileError(
            f"{tensor.name} is a {tensor.tensor.access} operand, so it has no atomics", "declare it ct.accumulate"
        )
    store.rule(op, axes)
    return [accessed_type(tensor, region, axes)]


@declare("stage.atomic", "value tensor indices*", ACCESS_ATTRIBUTES, effect="write", traits="observable")
def indexed_atomic(op: Op, axes: Axes) -> list[Type]:
    """A `stage.store` into an `accumulate` tensor. It gives what each element held before, or zero where it skips.

    Once tiles have layouts, only the first of the threads that hold an element makes the access and gets the result.
    """
    if Access.of(op).tensor.tensor.access != "accumulate":
        raise TileError("stage.atomic needs an accumulate tensor", "check the operands")
    return [op.operands[0].tile]


@declare("stage.combine", "value buffer places", {"by": Accumulation, "fetches?": bool}, effect="write", since="layout")
def combine(op: Op, axes: Axes) -> list[Type]:
    """Combines integers atomically into a buffer of one axis, skipping places outside it.

    If it `fetches`, it gives the old values as a `stage.atomic` does.
    """
    value, buffer, places = op.operands[0].tile, op.operands[1].buffer, op.operands[2].tile
    is_plain = len(buffer.shape) == 1 and not buffer.swizzle and buffer.dtype is value.dtype in (I32, U32)
    if not is_plain or places.dtype is not I32 or places.shape != value.shape:
        fix = "give it integers of 32 bits, an unswizzled vector of those, and i32 places of their shape"
        raise TileError(f"stage.combine cannot combine {value} at {places}", fix)
    return [value] if op.get("fetches") else []
