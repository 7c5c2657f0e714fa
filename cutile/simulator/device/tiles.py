"""What threads do with tiles: pointwise loops, partial reductions, and accesses to global and shared memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from cutile.grammar.dialects.pointwise import POINTWISE
from cutile.grammar.dialects.shapes import aligned
from cutile.grammar.dialects.stage import Access, view_offset
from cutile.grammar.dtypes import Array
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import Shape, TensorType, ValueType
from cutile.lowering.analysis.uses import inputs
from cutile.lowering.target import alignment, footprint
from cutile.lowering.to_layout.algebra import by_warp, layout_of
from cutile.simulator.control import print_tile
from cutile.simulator.device import places
from cutile.simulator.device.parts import Workspace
from cutile.simulator.device.shared import RING_SUFFIX, Buffer
from cutile.simulator.device.warps import Warp, on_device, part_of
from cutile.simulator.faults import Fault
from cutile.simulator.interpreter import Interpreter, Results, handles
from cutile.simulator.memory import Reach, Tensor
from cutile.simulator.scans import COMBINING, combined


@on_device("hopper.map")
def _map(warp: Warp, op: Op, into: Array | None = None, enabled: Array | bool = True) -> Results:
    if not enabled:
        return [into]
    names: list[Value] = part_of(warp.cluster, op, lambda: list(inputs(op)))
    values = {name: warp.finished(warp.values[name]) for name in names}
    inner = Interpreter(warp.axes, warp.extents, warp.machine, values)
    warp.note("work")
    return warp.once(list(values.values()), lambda: inner.finish(op.body))


@on_device("hopper.fold", "hopper.shuffle")
def _partial_reduction(warp: Warp, op: Op, x: Array) -> Results:
    def compute() -> Results:
        layout, axis = layout_of(op.operands[0]), op["over"]
        lanes, warps = by_warp(layout.threads)
        groups = (layout.threads, layout.registers) if op.name == "hopper.fold" else (warps, lanes)
        kept, reduced = (places.steps([d for d in digits if d.axis == axis], {axis: 1}) for digits in groups)
        position = op.operands[0].tile.axes.index(axis)
        combine: Any = POINTWISE[op["by"]].numpy
        parts = combine.reduce(x.take(reduced[:, None] + kept, position), position, dtype=x.dtype)
        return [np.reshape(parts, op.result.tile.dimensions)]

    warp.note("work")
    return warp.once([x], compute)


@on_device(*COMBINING)
def _combined(warp: Warp, op: Op, *operands: Array) -> Results:
    warp.note("work")
    return warp.once([warp.finished(warp.values[x]) for x in inputs(op)], lambda: combined(warp, op, *operands))


@on_device("tile.print")
def _print(warp: Warp, op: Op, value: Array) -> Results:
    return print_tile(warp, op, value) if warp.in_team == 0 else ()


def require_turn_of_stream(warp: Warp) -> None:
    if not warp.may_touch_global:
        message = f"{warp} reaches global memory while the stream's previous kernel may still be running"
        raise Fault("missing wait", message, "put a hopper.depend first")


def reach(warp: Warp, op: Op, operands: Results, shape: Shape) -> Reach:
    require_turn_of_stream(warp)
    found, name = Reach.of(op, operands, shape), Access.of(op).tensor.name
    if op.name == "hopper.bulk":
        found.require_inside(name, "copy a box that crosses an edge by threads")
    elif not op.get("checked", True):
        found.require_inside(name, "leave the operand checked, or keep every tile inside the array")
    if op.get("by") != "async" and op.name != "hopper.gather":  # cp.async is told how many of its bytes to read
        found.require_whole_vectors(name, op.get("vector", 1))
    return found


def loaded(warp: Warp, op: Op, operands: Results, shape: Shape, value: Value) -> Array:
    """A tile of `value`'s element type. If the kernel changes the tensor, each warp looks for itself."""

    def load() -> Array:
        found = reach(warp, op, operands, shape)
        if isinstance(found.tensor, Workspace):
            found.tensor.require_parked(warp, found)
        return found.load(value.dtype)

    if not operands[0].changes:
        return warp.once(operands[1:], load)
    tile = load()
    return warp.once([tile.tobytes()], lambda: tile)


@handles("stage.run")
def _run(interpreter: Interpreter, op: Op, ends: Tensor, position: Array) -> Results:
    extent, size = interpreter.extents[op["axis"]], op["size"]
    stops = [min(max(int(end), 0), extent) for end in (0, *ends.array)]
    stops = [*(min(stop, stops[-1]) for stop in stops), extent] if op.get("rest") else stops
    group = max(g for g, start in enumerate(stops[:-1] or [0]) if start // size + g <= position)
    start = stops[group] + (int(position) - group - stops[group] // size) * size
    found = group, start, [*stops, 0][group + 1]
    return [np.asarray(number, result.dtype.numpy) for number, result in zip(found, op.results, strict=True)]


@on_device("stage.load", "hopper.load")
def _load(warp: Warp, op: Op, *operands: Any) -> Results:
    warp.note("work")
    return [loaded(warp, op, operands, op.result.tile.shape, op.result)]


@on_device("stage.store", "hopper.store")
def _store(warp: Warp, op: Op, value: Array, *operands: Any) -> Results:
    tile = op.operands[0].tile
    mine = None if warp.team_size == 1 else places.held(tile, warp.in_team, warp.team_size, True)
    found = reach(warp, op, operands, tile.shape)
    if isinstance(found.tensor, Workspace):
        found.tensor.park(warp, found, mine)
    found.store(np.asarray(value), mine)
    warp.note("work")
    return ()


@on_device("stage.atomic")
def _atomic(warp: Warp, op: Op, value: Array, *operands: Any) -> Results:
    return [_fetched(warp, op.result.tile, value, reach(warp, op, operands, op.result.tile.shape))]


@on_device("stage.combine")
def _combine(warp: Warp, op: Op, value: Array, buffer: Buffer, at: Array) -> Results:
    tile, type = op.operands[0].tile, TensorType(buffer.type.dtype, ("bin",), "accumulate", op=op["by"])
    warp.touch(buffer, places.whole(buffer.type), writes=True, means="atomics")
    bins = Tensor(warp.block.memory(buffer).elements(buffer), type, changes=True)
    return [_fetched(warp, tile, value, Reach(bins, [at], [None], {}, tile.shape))][: len(op.results)]


def _fetched(warp: Warp, tile: ValueType, value: Array, found: Reach) -> Array:
    """Until a tile has a layout, the first warp to come makes the access for its team."""
    warp.note("work")
    if tile.layout is None:
        return warp.once([], lambda: found.fetch(np.asarray(value)))
    return found.fetch(np.asarray(value), places.held(tile, warp.in_team, warp.team_size, True))


@on_device("stage.scratch")
def _scratch(warp: Warp, op: Op) -> Results:
    type, copies = op.result.buffer, op.get("copies", 1)
    space = op, 0 if warp.spans_blocks else warp.team
    return [Buffer(op.result.name or "a scratch buffer", type, 0, copies, space, copies * footprint(type))]


def placed(buffer: Buffer, multiple: int, size: int) -> Buffer:
    """A buffer of `size` bytes, once it is known to lie aligned in the block's shared memory."""
    if buffer.start < 0 or buffer.start + size > buffer.space_bytes or buffer.start % multiple:
        raise Fault(
            "out of bounds",
            f"{buffer} takes bytes {buffer.start:,} to {buffer.start + size:,} of the block's {buffer.space_bytes:,}",
            f"start it at a multiple of {multiple:,}, and give the launch enough shared memory",
        )
    return buffer


def buffer_name(shared: Op, launch: Op) -> str:
    """Where each team takes its own copies of a buffer, the name is on those."""
    slots = (op for op in launch.body.walk() if op.name == "stage.slot" and op.operands[0] is shared.result)
    return shared.result.name or next(slots, shared).result.name or f"scratch_{shared['offset']}"


@on_device("hopper.shared")
def _shared(warp: Warp, op: Op) -> Results:
    type, name = op.result.buffer, part_of(warp.cluster, op, lambda: buffer_name(op, warp.launch))
    buffer = Buffer(name, type, op["offset"], op["copies"], None, warp.launch.get("shared", 0))
    return [placed(buffer, alignment(type), op["copies"] * footprint(type))]


@on_device("stage.slot")
def _slot(warp: Warp, op: Op, buffer: Buffer, slot: Array) -> Results:
    return [buffer.at(int(slot))]


@on_device("stage.view")
def _view(warp: Warp, op: Op, buffer: Buffer) -> Results:
    return [buffer._replace(type=op.result.buffer, start=buffer.start + view_offset(op))]


@on_device("stage.read", "hopper.read")
def _read(warp: Warp, op: Op, buffer: Buffer, *offsets: Array) -> Results:
    tile, at = op.result.tile, tuple(map(int, offsets))
    warp.touch(buffer, places.share(buffer.type, tile, at, warp.in_team, warp.team_size, False), writes=False)
    value = warp.block.memory(buffer).get(buffer, places.window(buffer.type, tile, at))
    warp.note("work", buffers=(buffer,))
    return warp.once([value.tobytes()], lambda: [value])


@on_device("stage.lookup")
def _lookup(warp: Warp, op: Op, buffer: Buffer, *offsets: Array) -> Results:
    """Which places a warp reads hangs on the offsets, so it counts as reading them all."""
    tile, whole, origin = op.result.tile, ValueType(buffer.type.dtype, buffer.type.shape), (0,) * len(offsets)
    warp.touch(buffer, places.share(buffer.type, whole, origin, 0, 1, False), writes=False)
    held = warp.block.memory(buffer).get(buffer, places.window(buffer.type, whole, origin))
    at: dict[str, Any] = {}
    for axis, operand, offset in zip(buffer.type.sizes, op.operands[1:], offsets, strict=True):
        along = aligned(np.arange(tile.sizes[axis]), (axis,), tile.axes) if axis in tile.axes else 0
        at[axis] = aligned(np.asarray(offset), operand.tile.axes, tile.axes) + along
    value = np.broadcast_to(held[tuple(at[axis] for axis in whole.axes)], tile.dimensions)
    warp.note("work", buffers=(buffer,))
    return warp.once([value.tobytes()], lambda: [value])


@on_device("stage.write", "hopper.write", "hopper.stmatrix")
def _write(warp: Warp, op: Op, value: Array, buffer: Buffer, *offsets: Array) -> Results:
    tile, at = op.operands[0].tile, tuple(map(int, offsets)) or (0,) * len(buffer.type.shape)
    part = places.share(buffer.type, tile, at, warp.in_team, warp.team_size, True)
    mine = np.ravel(value)[places.held(tile, warp.in_team, warp.team_size, True)]
    _write_to_blocks(warp, op, buffer, part, mine)
    if buffer.name.endswith(RING_SUFFIX):
        warp.note("fill", None, (buffer,), buffer.type.bytes)
    else:
        warp.note("work")
    return ()


@on_device("stage.scatter")
def _scatter(warp: Warp, op: Op, value: Array, buffer: Buffer, *offsets: Array) -> Results:
    tile, (*leading, targets) = op.operands[0].tile, offsets
    mine = places.held(tile, warp.in_team, warp.team_size, True)
    mine = mine[np.ravel((targets >= 0) & (targets < buffer.type.shape[-1][1]))[mine]]
    own = dict(zip(tile.axes, np.unravel_index(mine, tile.dimensions), strict=True))
    rows = [own.get(axis, 0) + offset for axis, offset in zip(buffer.type.sizes, leading, strict=False)]
    elements = places.whole(buffer.type).elements[(*rows, np.ravel(targets)[mine])]
    _write_to_blocks(warp, op, buffer, places.Part.of(elements, tile.dtype.size), np.ravel(value)[mine])
    warp.note("work")
    return ()


def _write_to_blocks(warp: Warp, op: Op, buffer: Buffer, part: places.Part, values: Array) -> None:
    blocks = len(warp.cluster.blocks) if op.name == "stage.write" and warp.spans_blocks else op.get("blocks")
    for block in [warp.visit(rank) for rank in range(blocks)] if blocks else [warp.block]:
        if part.mask:
            warp.write(buffer, part, values, block)
