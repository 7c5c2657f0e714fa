"""A loop that only counts. It is a walk along an axis of its own, which no operand has."""

from __future__ import annotations

from cutile.grammar.dtypes import I32, I64
from cutile.grammar.errors import TileError
from cutile.grammar.types import SIZE_CLASSES, Axis, SizeClass
from cutile.language.context import current
from cutile.language.loops import Steps
from cutile.language.promotion import as_number
from cutile.language.regions import Region
from cutile.language.stopping import Until
from cutile.language.tiles import Tile, TileLike, as_index, as_tile, dtype_for


def range(
    start: TileLike,
    stop: TileLike | None = None,
    step: TileLike = 1,
    *,
    until: Until | None = None,
    unroll: bool = False,
) -> Steps[Tile]:
    """Python's `range` as a loop in the kernel, whose bounds may be run-time scalars. The options are a walk's."""
    given = (0, start, step) if stop is None else (start, stop, step)
    bounds, block = [as_index(x) for x in given], current().level
    if not isinstance(block, Region):
        raise TileError("ct.range is used outside the loop over blocks", "move it into the ct.blocks loop")
    for bound in bounds:
        if bound.value.tile.shape or not bound.dtype.is_integer:
            raise TileError(f"ct.range is given {bound.value.type}, not one integer", "reduce it, or cast it to int32")
    if as_number(step) == 0:
        raise TileError("the step of ct.range is 0", "give another")
    dtype = dtype_for(bounds)
    first, stride, axis = as_tile(bounds[0], dtype), bounds[2], _counting_axis("large" if dtype is I32 else "huge")
    steps = block.walk({axis: 1}, stop=_count(*given), until=until, unroll=unroll)
    return steps.map(lambda region: first + region.start(axis) * stride)


def _count(start: TileLike, stop: TileLike, step: TileLike) -> TileLike:
    """How many steps there are, or less than none. It is a Python number if all the bounds are."""
    if not any(isinstance(x, Tile) for x in (start, stop, step)):
        return -((start - stop) // step)
    if as_number(start) == 0 and as_number(step) == 1:
        return stop
    span = as_tile(as_index(stop), I64) - as_tile(as_index(start), I64)
    return span if as_number(step) == 1 else -(-span // as_index(step))  # none, if the step is 0


def _counting_axis(size: SizeClass) -> str:
    trace, name, axis = current(), "count", Axis(SIZE_CLASSES[size], size=size)
    while trace.axes.get(name, axis) != axis:
        name += "_"
    trace.axes[name], trace.extents[name] = axis, SIZE_CLASSES[size]
    return name
