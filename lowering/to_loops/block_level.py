"""The blocks' level in integers: how many tiles there are, and where each lies."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from cutile.grammar.dialects.stage import INDEX
from cutile.grammar.nodes import Block, Op, Value
from cutile.lowering.rewrite import Index, Rewriter
from cutile.lowering.to_loops.windows import Region, Window, named, whole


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
    """Sets the region to a tile of a run, and returns whether there is one at this position."""
    ends, axis = op.operands[0], op["runs"]
    group_axis, size = ends.tensor.axes[0], op["tiles"][axis]
    run = b.op("stage.run", ends, position.value, axis=axis, size=size, rest=op.get("rest") or None)
    group, start, end = map(b.index, run.results)
    region[axis] = named(Window(start, end.named("run_end"), size, tiled=True), axis)
    region[group_axis] = whole(b, group_axis).cut(group.named("group"), 1)
    return start < end
