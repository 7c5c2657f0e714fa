"""Products on the tensor cores. Each is worked out at once, but its operands stay in use until a wait covers it."""

from __future__ import annotations

from typing import Any

from cutile.grammar.dialects import tiles
from cutile.grammar.dtypes import Array
from cutile.grammar.nodes import Op, Value
from cutile.simulator.device import clocks, places
from cutile.simulator.device.shared import Buffer
from cutile.simulator.device.warps import WARPS_IN_GROUP, Product, Wait, Warp, on_device, part_of
from cutile.simulator.interpreter import Results, Running


class _TensorCores:
    """A warpgroup's. Its warps issue each product together, so a wait in one of them covers all four."""

    def __init__(self, warp: Warp) -> None:
        first = warp.number - warp.number % WARPS_IN_GROUP
        self.agent = warp.cluster.new_agent()
        self.issues: dict[Warp, list[int]] = {each: [] for each in warp.block.warps[first : first + WARPS_IN_GROUP]}

    @staticmethod
    def of(warp: Warp) -> _TensorCores:
        return part_of(warp.block, (_TensorCores, warp.number // WARPS_IN_GROUP), lambda: _TensorCores(warp))

    def have_issued(self, count: int) -> bool:
        return all(len(ticks) >= count for ticks in self.issues.values())


@on_device("stage.mma", "hopper.wgmma")
def _multiply(warp: Warp, op: Op, a: Any, b: Buffer, *addend: Any) -> Results:
    cores, a = _TensorCores.of(warp), warp.finished(a)
    cores.issues[warp].append(warp.tick)
    warp.tick += 1
    warp.products += 1
    until, buffers = (cores.agent, warp.products), (a, b) if isinstance(a, Buffer) else (b,)
    if isinstance(a, Buffer):
        rows = places.rows(a.type, op.result.tile, op["rows"], warp.in_team // WARPS_IN_GROUP)
        warp.touch(a, rows, writes=False, means="wgmma", until=until)
    warp.touch(b, places.whole(b.type), writes=False, means="wgmma", until=until)
    if op.get("overwrites"):
        warp.finished(addend[0])
        addend = ()
    operands = [a, b, *(x.array if isinstance(x, Product) else x for x in addend)]
    contents = [warp.block.memory(x).elements(x).tobytes() if isinstance(x, Buffer) else x for x in operands]
    product = Product(warp.once(contents, lambda: _dot(warp, op, operands)), warp.products, op)
    if not isinstance(a, Buffer):
        warp.lent[op.operands[0]] = product
    warp.note("multiply", until, buffers)
    return [product]


def _dot(warp: Warp, op: Op, operands: list[Any]) -> Array:
    types, arrays = [], []
    for value, x in zip(op.operands, operands, strict=False):
        types.append(places.tile_of(x.type) if isinstance(x, Buffer) else value.tile)
        if isinstance(x, Buffer):
            x = warp.block.memory(x).get(x, places.window(x.type, types[-1], (0,) * len(x.type.shape)))
        arrays.append(x)
    dot = Op("tile.dot", [Value(type) for type in types], {"over": (op["over"],), "precision": "tf32"}, op.results)
    assert tiles.dot.meaning is not None
    return tiles.dot.meaning(dot, *arrays)


@on_device("stage.wait", "hopper.wgmma_wait")
def _wait(warp: Warp, op: Op, *products: Any) -> Running:
    cores, count = _TensorCores.of(warp), warp.products - max(op["pending"], 0)
    if count > warp.finished_products:
        if not cores.have_issued(count):
            yield Wait(lambda: cores.have_issued(count), lambda: "a product that some of its warpgroup never issue")
        issued = {each.agent + clocks.PROGRESS: ticks[count - 1] for each, ticks in cores.issues.items()}
        warp.known, warp.finished_products = clocks.raised(warp.known, issued | {cores.agent: count}), count
        warp.note("await", (cores.agent, count))
    return products
