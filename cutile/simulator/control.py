"""The handlers of the `tile` dialect's structure: levels, walks, branches, regions, loads, stores and prints."""

from __future__ import annotations

import sys
from collections.abc import Iterator

import numpy as np

from cutile.grammar.dialects.regions import accessed_type
from cutile.grammar.dialects.shapes import aligned
from cutile.grammar.dtypes import Array, convert
from cutile.grammar.nodes import Op
from cutile.lowering.analysis.exits import loop_condition
from cutile.simulator.interpreter import Interpreter, Results, Running, handles
from cutile.simulator.memory import Tensor
from cutile.simulator.regions import Region, Route, Window


def _runs(whole: Region, level: Op, ends: Tensor) -> Iterator[Region]:
    axis, stops = level["runs"], ends.array.tolist()
    if level.get("rest"):
        stops = [*(min(stop, stops[-1]) for stop in stops), whole.windows[axis].end]
    for group, (start, stop) in enumerate(zip([0, *stops], stops, strict=False)):
        own = Region(whole.windows | {ends.type.axes[0]: Window(group, group + 1)}, {})
        yield own.narrowed(axis, start, stop)


def instances(interpreter: Interpreter, level: Op, over: Tensor | Region | None = None) -> Iterator[Region]:
    """The regions that a level deals out."""
    whole = over if isinstance(over, Region) else Region.whole(interpreter.extents)
    for region in _runs(whole, level, over) if isinstance(over, Tensor) else [whole]:
        yield from region.tiles(level["tiles"])


@handles("tile.level")
def _level(interpreter: Interpreter, op: Op, *over: Tensor | Region) -> Running:
    for tile in instances(interpreter, op, *over):
        yield from interpreter.run(op.body, [tile])
    return ()


@handles("tile.walk")
def _walk(interpreter: Interpreter, op: Op, region: Region, *initial: Array) -> Running:
    carried: Results = initial
    condition = loop_condition(op)
    for step in region.tiles(op["tiles"], region.steps, op.get("reverse", False)):
        carried = yield from interpreter.run(op.body, [step, *carried])
        if condition and not interpreter.values[condition]:
            break
    return carried


@handles("tile.steps")
def _steps(interpreter: Interpreter, op: Op, region: Region, first: Array, count: Array) -> Results:
    return [region._replace(steps=Window(0, sys.maxsize).narrowed(int(first), int(first) + int(count)))]


@handles("tile.merge")
def _merge(interpreter: Interpreter, op: Op, *state: Array) -> Results:
    return state


@handles("tile.if")
def _if(interpreter: Interpreter, op: Op, condition: Array) -> Running:
    return interpreter.run(op.bodies[0 if condition else 1])


@handles("tile.yield", "stage.anchor", "hopper.prefetch", "hopper.refresh")
def _nothing(interpreter: Interpreter, op: Op, *operands: object) -> Results:
    return ()


@handles("tile.range")
def _range(interpreter: Interpreter, op: Op, region: Region, start: Array, stop: Array) -> Results:
    return [region.narrowed(op["axis"], int(start), int(stop))]


@handles("tile.route")
def _route(interpreter: Interpreter, op: Op, region: Region, index: Array) -> Results:
    return [region.routed(op["axis"], Route(index, op.operands[1].tile.axes))]


@handles("tile.extent")
def _extent(interpreter: Interpreter, op: Op) -> Results:
    return [np.asarray(interpreter.extents[op["axis"]], op.result.dtype.numpy)]


@handles("tile.start")
def _start(interpreter: Interpreter, op: Op, region: Region) -> Results:
    return [np.asarray(region.windows[op["axis"]].start, op.result.dtype.numpy)]


@handles("tile.valid")
def _valid(interpreter: Interpreter, op: Op, region: Region) -> Results:
    return [np.asarray(region.windows[op["axis"]].length, op.result.dtype.numpy)]


@handles("tile.load")
def _load(interpreter: Interpreter, op: Op, tensor: Tensor, region: Region) -> Results:
    return [tensor.load(region, op.result.tile)]


@handles("tile.store", "tile.atomic")
def _store(interpreter: Interpreter, op: Op, tensor: Tensor, region: Region, value: Array) -> Results:
    source, target = op.operands[2].tile, accessed_type(op.operands[0], op.operands[1], interpreter.axes)
    stored = aligned(convert(value, source.dtype, target.dtype), source.axes, target.axes)
    reach, stored = tensor.reach(region, target, within_windows=True), np.broadcast_to(stored, target.dimensions)
    if op.results:
        return [reach.fetch(stored)]
    reach.store(stored)
    return ()


@handles("tile.print")
def print_tile(interpreter: Interpreter, op: Op, value: Array) -> Results:
    axes, sizes = op.operands[0].tile.axes, op.get("sizes", {})
    shown = value[tuple(slice(sizes.get(axis)) for axis in axes)]
    for place, element in np.ndenumerate(shown):
        indices = ", ".join(f"{axis}={index}" for axis, index in zip(axes, place, strict=True))
        print(f"{op['label']}[{indices}] = {element!s}" if axes else f"{op['label']} = {element!s}")
    return ()
