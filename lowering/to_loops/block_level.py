"""The blocks' level in integers: how many tiles there are, and where each lies."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from cutile.grammar.dialects.stage import INDEX
from cutile.grammar.dtypes import I32
from cutile.grammar.nodes import Block, Op, Value
from cutile.grammar.types import ValueType
from cutile.lowering.rewrite import Index, Rewriter
from cutile.lowering.to_loops.windows import Region, Window, clipped, named, whole


@contextmanager
def block_level(b: Rewriter, op: Op) -> Iterator[Region]:
    """Builds the `stage.level` for a `tile.level`, around what is built for the region that it yields."""
    runs, b.location = op.get("runs"), op.location
    counts = {axis: whole(b, axis).count(size).narrowed() for axis, size in op["tiles"].items()}
    if runs:
        groups = b.extent(op.operands[0].tensor.axes[0]).narrowed()
        counts[runs] = counts[runs] + groups if op.get("rest") else (groups > 0).where(counts[runs] + groups - 1, 0)
    body = Block([Value(INDEX, f"{axis.lower()}_tile") for axis in counts])
    positions = {axis: b.index(argument) for axis, argument in zip(counts, body.arguments, strict=True)}
    with b.inside(body), ExitStack() as stack:
        region: Region = {axis: whole(b, axis) for axis in b.axes}
        for axis, size in op["tiles"].items():
            region[axis] = named(whole(b, axis).cut(positions[axis], size), axis)
        if runs:
            stack.enter_context(b.when(_find_run(b, op, positions[runs], region)))
        yield region
    counted = [count.named(f"{axis.lower()}_tiles").value for axis, count in counts.items()]
    b.location = op.location
    b.op("stage.level", *counted, bodies=[body], scope="block", axes=tuple(counts))


def _find_run(b: Rewriter, op: Op, position: Index, region: Region) -> Index:
    """Sets the region to a tile of a run, and returns whether there is one at this position.

    The tiles of group g take the positions from start(g) // size + g on. That grows with g, so a binary search
    finds the group with no prefix sum, at the price of at most one idle position for each group. Even
    if ends decrease, the tiles that it finds cover all that lies before the last end.
    """
    ends, axis = op.operands[0], op["runs"]
    group_axis, size, extent = ends.tensor.axes[0], op["tiles"][axis], b.extent(axis)
    groups, rest = b.extent(group_axis).narrowed(), int(op.get("rest", False))

    def start_of(group: Index, most: Index) -> Index:
        end = b.value("stage.load", ends, (group - 1).value, type=ValueType(ends.dtype), axes=(None,))
        return clipped(end, b.index(0), most)

    last = start_of(groups, extent) if rest else extent
    bits = min(max(b.axes[group_axis].greatest + rest - 1, 1), 2**30).bit_length()

    def halve(step: Index, found: Value) -> list[Value]:
        guess = b.index(found) + (1 << (bits - 1 - step))
        reached = (guess < groups + rest) & (start_of(guess, last) // size + guess <= position)
        return [reached.where(guess, found).value]

    group = b.index(b.loop(0, bits, [b.constant(0, I32)], halve, split=1)[0]).named("group")
    start, end = start_of(group, last), start_of(group + 1, last)
    end = (group < groups).where(end, extent) if rest else end
    tile = Window(start, end).cut(position - group - (start // size).narrowed(), size)
    region[axis], region[group_axis] = named(tile, axis), whole(b, group_axis).cut(group, 1)
    return tile.start < end
