"""The copies between global and shared memory: by TMA, by cp.async, and through registers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cutile.grammar.dtypes import Array
from cutile.grammar.nodes import Op
from cutile.grammar.types import ValueType
from cutile.lowering.target import HOPPER, WARP
from cutile.simulator.device import clocks, places
from cutile.simulator.device.places import Part
from cutile.simulator.device.shared import Buffer
from cutile.simulator.device.signals import barrier_of
from cutile.simulator.device.tiles import loaded, reach, require_turn_of_stream
from cutile.simulator.device.warps import Warp, on_device
from cutile.simulator.interpreter import Interpreter, Results, handles
from cutile.simulator.memory import Reach, Tensor


class _Map(NamedTuple):
    op: Op
    tensor: Tensor

    def locate(self, warp: Warp, buffer: Buffer, corner: Sequence[Array]) -> tuple[Reach, Part]:
        """A box in the tensor and in a buffer."""
        require_turn_of_stream(warp)
        axes, box = self.op["axes"], self.op["box"]
        part = places.box(box, buffer.type, tuple(map(int, corner[len(axes) :])))
        return Reach(self.tensor, corner[: len(axes)], axes, {}, box.shape), part


@handles("hopper.tensor_map")
def _tensor_map(interpreter: Interpreter, op: Op, tensor: Tensor) -> Results:
    return [_Map(op, tensor)]


@on_device("hopper.tma_load")
def _tma_load(
    warp: Warp, op: Op, map: _Map, buffer: Buffer, barriers: Op, slot: Array, blocks: Array, *corner: Array
) -> Results:
    box, part = map.locate(warp, buffer, corner)
    values = box.load(buffer.type.dtype)
    mask = int(blocks) & 0xFFFF if map.op["to"] == "multicast" else 1 << warp.block.rank
    for rank in range(mask.bit_length()):
        if mask >> rank & 1:
            barrier_of(warp, barriers, slot, warp.visit(rank), by_tma=True).fill(warp, buffer, part, values)
    return ()


@on_device("hopper.tma_store")
def _tma_store(warp: Warp, op: Op, map: _Map, buffer: Buffer, *corner: Array) -> Results:
    box, part = map.locate(warp, buffer, corner)
    box.require_whole_vectors(map.op.operands[0].name, HOPPER.vector_bytes // buffer.type.dtype.size)
    adds = map.op["to"] == "add"
    tick = warp.stores.start(lambda: box.store(warp.block.memory(buffer).get(buffer, part.elements), adds=adds))
    warp.touch(buffer, part, writes=False, means="TMA", until=(warp.agent + clocks.STORES, tick))
    warp.note("drain", (warp.stores.issued, warp), (buffer,), map.op["box"].bytes)
    return ()


@on_device("hopper.store_commit")
def _store_commit(warp: Warp, op: Op) -> Results:
    warp.stores.commits.append(warp.stores.issued)
    return ()


@on_device("hopper.store_wait")
def _store_wait(warp: Warp, op: Op) -> Results:
    warp.stores.wait(max(op["pending"], 0))
    warp.note("await", (warp.stores.landed, warp))
    return ()


def _start_async(warp: Warp, buffer: Buffer, part: Part, values: Array) -> None:
    tick = warp.copies.start(lambda: warp.block.memory(buffer).put(buffer, part, values))
    warp.touch(buffer, part, writes=True, means="cp.async", until=(warp.agent + clocks.COPIES, tick))


def _among(warp: Warp, threads: int) -> tuple[int, int]:
    """A warp's number among the warps of so many threads, and how many they are."""
    warps = max(threads // WARP, 1)
    return warp.number % warps, warps


@on_device("hopper.copy")
def _copy(warp: Warp, op: Op, buffer: Buffer, *operands: Any) -> Results:
    mine, part = places.copied(buffer.type, op["vector"], *_among(warp, op["threads"]))
    values = loaded(warp, op, operands, buffer.type.shape, op.operands[0]).ravel()[mine]
    if op["by"] == "async":
        _start_async(warp, buffer, part, values)
    else:
        warp.write(buffer, part, values)
    warp.note("fill", None, (buffer,), buffer.type.bytes)
    return ()


@on_device("hopper.gather")
def _gather(warp: Warp, op: Op, buffer: Buffer, *operands: Any) -> Results:
    tile, who = ValueType(buffer.type.dtype, buffer.type.shape, op["layout"]), _among(warp, op["layout"].thread_count)
    values = loaded(warp, op, operands, tile.shape, op.operands[0]).ravel()[places.held(tile, *who, True)]
    _start_async(warp, buffer, places.share(buffer.type, tile, (0,) * len(buffer.type.shape), *who, True), values)
    warp.note("fill", None, (buffer,), buffer.type.bytes)
    return ()


@on_device("hopper.bulk")
def _bulk(warp: Warp, op: Op, buffer: Buffer, barriers: Op, slot: Array, *operands: Any) -> Results:
    values = reach(warp, op, operands, buffer.type.shape).load(buffer.type.dtype)
    barrier_of(warp, barriers, slot, warp.block, by_tma=True).fill(warp, buffer, places.whole(buffer.type), values)
    return ()


@on_device("hopper.clear")
def _clear(warp: Warp, op: Op, buffer: Buffer, count: Array) -> Results:
    part = places.tail(buffer.type, op["axis"], max(int(count), 0), *_among(warp, op["threads"]))
    warp.write(buffer, part, np.zeros((), buffer.type.dtype.numpy))
    return ()
