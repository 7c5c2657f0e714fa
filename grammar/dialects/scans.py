"""Scans and ordered reductions, whose body says how to combine two neighbouring stretches of an axis."""

from __future__ import annotations

import numpy as np

from cutile.grammar.declare import DECLARATIONS, Axes, declare
from cutile.grammar.dialects.regions import require_yields
from cutile.grammar.dialects.shapes import joined
from cutile.grammar.dialects.tiles import require_arithmetic, require_axes
from cutile.grammar.dtypes import BOOL, Array
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import Type, ValueType

_ALONG = {"over": str, "reverse?": bool}


def members(op: Op) -> list[Value]:
    """The tiles that an op combines."""
    return op.operands[op.name != "hopper.scan" :]


def _pair(op: Op, axes: Axes) -> list[Type]:
    return [ValueType(x.tile.dtype) for x in members(op) * 2]


def _checked(op: Op) -> list[ValueType]:
    """The members' types, once they and the body are found valid."""
    types = [x.tile for x in members(op)]
    require_axes(types[0], [op["over"]], "combine")
    for type in types:
        if type.dtype is not BOOL:
            require_arithmetic(type, "combine")
    mask = op.operands[0].tile if len(types) < len(op.operands) else ValueType(BOOL)
    if (
        len({x.shape for x in types}) > 1
        or mask.dtype is not BOOL
        or joined([mask.shape, types[0].shape]) != types[0].sizes
    ):
        fix = "give tiles of one shape, after bools that broadcast to it"
        raise TileError(f"{op.name} cannot combine {', '.join(map(str, types))} where {mask}", fix)
    for inner in (inner for inner in op.body.ops if inner.name != "tile.yield"):
        is_plain = "pointwise" in DECLARATIONS[inner.name].traits or inner.name in ("tile.full", "tile.extent")
        if not is_plain or inner.name == "tile.broadcast" or inner.result.tile.shape:
            raise TileError(f"the body of {op.name} holds {inner.name}", "use pointwise ops on scalars", inner.location)
    require_yields(op.body, [ValueType(type.dtype) for type in types])
    return types


_TRAITS = "combines crosses_threads"


@declare("tile.scan", "present x more*", _ALONG, bodies="pair", arguments=_pair, traits=_TRAITS, until="layout")
def scan(op: Op, axes: Axes) -> list[Type]:
    """Combines each place of some tiles with all before it along one axis, or in `reverse` with all after it.

    The body is associative. It takes a scalar of each tile for the stretch that the scan meets first, and then for the
    other. Places that are not `present` are left out, and where that leaves nothing, the results are zero.
    """
    return [ValueType(type.dtype, type.shape) for type in _checked(op)]


@declare("tile.fold", "present x more*", {"over": str}, bodies="pair", arguments=_pair, traits=_TRAITS, until="layout")
def fold(op: Op, axes: Axes) -> list[Type]:
    """The last place of a `tile.scan`: a reduction that keeps the order of the elements."""
    return [ValueType.of(type.dtype, type.sizes | {op["over"]: 1}) for type in _checked(op)]


@declare("tile.cumsum", "x", _ALONG | {"any_order?": bool}, traits="linear crosses_threads", until="layout")
def cumsum(op: Op, axes: Axes) -> list[Type]:
    """Short for a `tile.scan` of one tile by addition.

    With `any_order`, lowering may take the places in whichever order has the fewest sums cross threads.
    """
    require_axes(op.operands[0].tile, [op["over"]], "sum")
    require_arithmetic(op.operands[0].tile, "sum")
    return [op.operands[0].type]


@cumsum.means
def _cumsum(op: Op, x: Array) -> Array:
    position = op.result.tile.axes.index(op["over"])
    turned = (position,) if op.get("reverse") else ()
    return np.flip(np.cumsum(np.flip(x, turned), position, x.dtype), turned)


@declare(
    "hopper.scan", "x more*", _ALONG, bodies="pair", arguments=_pair, traits="combines in_registers", since="layout"
)
def scan_in_registers(op: Op, axes: Axes) -> list[Type]:
    """A `tile.scan`, one place after another, along an axis that is one digit of each thread's registers."""
    types = _checked(op)
    layout, whole = types[0].layout, (types[0].sizes[op["over"]], op["over"], 1)
    if layout is None or whole not in layout.registers or any(type.layout != layout for type in types):
        raise TileError(f"{op['over']} does not lie in the registers of these tiles", "give them one such layout")
    return list(types)
