"""Gives blocks fewer rows, if those are independent, so that a gradient's tiles fit in registers and shared memory.

for block in blocks(M: 128, N: 256): d_acc[block] = f(saved[slot], d_c[block])
->  for block in blocks(M: 8, N: 256): d_acc[block] = f(saved[slot, start % 128 + iota], d_c[block])
"""

from __future__ import annotations

from collections.abc import Mapping

from cutile.gradients.building import Copies, NestBuilder
from cutile.gradients.flow import own_axes
from cutile.gradients.shifts import named_axes
from cutile.gradients.space import Space
from cutile.grammar.dialects import DECLARATIONS
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import ValueType
from cutile.lowering.analysis.ir import constant_of, is_tile, made_by, maker
from cutile.lowering.analysis.uses import users
from cutile.lowering.rewrite import Replacement

_MOST_ELEMENTS, _LEAST_ROWS = 2048, 8


def thinned(space: Space, nest: Op) -> Op:
    """A nest with no walk, in tiles small enough to run at the speed of memory."""
    tiles = {axis: size for axis, size in nest["tiles"].items() if size > 1}
    if len(tiles) != 2 or any(op.bodies for op in nest.body.ops):
        return nest
    axis, columns = space.in_memory_order(tiles)
    rows = max(1 << (_MOST_ELEMENTS // tiles[columns]).bit_length() >> 1, _LEAST_ROWS)
    return _with_rows(space, nest, axis, rows) or nest


def halved(space: Space, nest: Op, times: int) -> Op:
    """With the longest side of its blocks' tile that can be halved, so many times."""
    for _ in range(times):
        sides = sorted(nest["tiles"].items(), key=lambda side: -side[1])
        nest = next(filter(None, (_with_rows(space, nest, axis, size // 2) for axis, size in sides if size > 3)), nest)
    return nest


def _with_rows(space: Space, nest: Op, axis: str, rows: int) -> Op | None:
    """Blocks that take runs keep their tiles, which start where a run does, and walk them."""
    size, uses, b = nest["tiles"][axis], users(nest), NestBuilder(space)
    places, is_walked = space.places(axis, size), axis == nest.get("runs")
    if size % rows or size == rows or not all(_is_by_rows(op, axis, size, places, uses) for op in nest.body.walk()):
        return None

    def rule(op: Op, copies: Copies) -> Replacement:
        if op.name == "math.quot" and (start := made_by(op.operands[0], "tile.start")) and start["axis"] == axis:
            return b.math("quot", b.start(b.root, axis), size)
        if op.name == "tile.load" and places in op.result.tile.axes:
            first = b.index(b.start(region, axis))
            own = (first - b.start(b.root, axis) if is_walked else first % size) + b.iota(places, rows)
            return b.value("tile.load", op.operands[0], b.routed(copies[op.operands[1]], {places: own.value}))
        if DECLARATIONS[op.name].typed:
            sizes = {x: rows if x == axis else n for x, n in op.result.tile.shape}
            return b.value(op.name, *copies.of(op.operands), type=ValueType.of(op.result.dtype, sizes), **op.attributes)
        return None

    b.location, tiles = nest.location, nest["tiles"] | {axis: size if is_walked else rows}
    level = b.begin(nest.name, *nest.operands, **nest.attributes | {"tiles": tiles})
    with b.enter(level) as (block,), b.walk(block, {axis: rows} if is_walked else {}) as region:
        block.name = "block"
        b.copy_ops(nest.body.ops, Copies({nest.body.arguments[0]: region}), rule)
    return level


def _is_masked(value: Value, axis: str) -> bool:
    """Whether the overhang along an axis, of which fewer rows leave less, adds nothing to a sum."""
    op = made_by(value, "tile.mask", "tile.reduce", "tile.broadcast", "math.cast")
    if op is None or op.get("fill") or op.get("by", "add") != "add":
        return False
    return op.get("axis") == axis or _is_masked(op.operands[0], axis)


def _is_by_rows(op: Op, axis: str, size: int, places: str, uses: Mapping[Value, list[Op]]) -> bool:
    """Whether an op does the same if the rows along `axis` are taken fewer at a time. `places` are a tape's rows."""

    def is_index(use: Op) -> bool:
        start, iota = made_by(use.operands[0], "tile.start"), made_by(use.operands[-1], "tile.iota")
        return bool(use.name == "math.add" and start and iota and iota.result.tile.shape == ((start["axis"], size),))

    if op.name == "tile.store":
        total = made_by(op.operands[2], "tile.reduce")
        return axis in own_axes(op) or bool(op.get("adds") and total and total["over"] == axis)
    if op.name == "tile.iota" or (op.name == "tile.load" and places not in op.result.tile.axes):
        return op.name == "tile.load" or axis not in op.result.tile.axes or all(map(is_index, uses[op.result]))
    if any(is_tile(x.type) and places in x.tile.axes for x in op.results):
        return op.name == "tile.load" and all(x.get("axes", {}).get(places) == axis for x in uses[op.result])
    if axis not in named_axes(op) or op.name == "tile.extent":
        return True
    if op.name == "tile.start":
        others = [x for x in uses[op.result] if not is_index(x)]
        return all(x.name == "math.quot" and constant_of(x.operands[1]) == size for x in others)
    if op.name == "tile.reduce":
        is_added = all(x.name == "tile.store" and axis not in own_axes(x) for x in uses[op.result])
        return op["by"] == "add" and is_added and _is_masked(op.operands[0], axis)
    if op.name == "tile.valid":
        return all(x.name == "tile.mask" and x["axis"] == axis for x in uses[op.result])
    if op.name == "tile.mask":
        return made_by(op.operands[1], "tile.valid") is not None and maker(op.operands[1])["axis"] == axis
    return op.name == "tile.rename" and op["axes"].get(places) == axis
