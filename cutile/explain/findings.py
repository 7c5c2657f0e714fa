"""What costs a kernel much, each at its source line with what to change."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from cutile.grammar.errors import Location
from cutile.grammar.nodes import Op, Value, resolved_of, schedule_of
from cutile.lowering.analysis.ir import enclosing, find, is_tile, within
from cutile.lowering.analysis.liveness import Liveness, registers_in_layout
from cutile.lowering.cost.estimator import computing, unit_costs
from cutile.lowering.cost.work import Phase, Work
from cutile.lowering.diagnostics import walk_name
from cutile.runtime.cache.binary import Resources

_WORTH_SAYING = 0.15  # of a step's time
_LARGE_TILE_BYTES = 2048


class Finding(NamedTuple):
    """`kind` is "bound", "idle", "spills", "serialised", "uncoalesced", "bank conflicts" or "lost overlap"."""

    kind: str
    message: str
    fix: str
    location: Location | None

    def lines(self) -> list[str]:
        source = self.location.excerpt().split("\n")[1:2] if self.location else []
        return [f"{self.location}: " * bool(self.location) + self.message, *source, f"  fix: {self.fix}"]


def from_compile(kernel: Op, resources: Resources) -> Iterator[Finding]:
    if resources.spills:
        op, tiles = _most_crowded(kernel)
        held = ", ".join(
            f"{registers_in_layout(x)} for {x.name or 'a tile'} {list(x.tile.dimensions)}" for x in tiles[:3]
        )
        message = f"spills {resources.spill_store_bytes} bytes of registers"
        message += f". A thread holds the most here, with {held}" * bool(held)
        yield Finding("spills", message, "use smaller tiles or more warpgroups, or keep fewer tiles live", op.location)
    if resources.serialised_wgmma:
        paths = enclosing(kernel)
        product = max(find(kernel, "hopper.wgmma"), key=lambda op: len(paths[op]), default=kernel)
        why = next((remark.partition(" due to ")[2] for remark in resources.remarks if "serialized" in remark), "")
        message = "ptxas serialised the products, so each instruction waits for the last" + f": {why}" * bool(why)
        yield Finding(
            "serialised", message, "free registers with smaller tiles, or set overlap=False", product.location
        )


def _most_crowded(kernel: Op) -> tuple[Op, list[Value]]:
    """The op at which live tiles take the most registers, and those tiles, largest first."""
    liveness = Liveness(kernel)
    fused = {x for loop in find(kernel, "hopper.map") for op in loop.body.walk() for x in op.results}
    sizes = {x: size for x in liveness.lives if x not in fused and (size := registers_in_layout(x))}
    changes = [0] * (len(liveness.times) + 1)
    for value, size in sizes.items():
        changes[liveness.lives[value].start] += size
        changes[liveness.lives[value].stop - 1] -= size
    held = list(itertools.accumulate(changes))
    op = max((op for op in liveness.times if op.location), key=lambda op: held[liveness.times[op]], default=kernel)
    live = [value for value in sizes if liveness.times[op] in liveness.lives[value][:-1]]
    return op, sorted(live, key=sizes.__getitem__, reverse=True)


def lost_overlaps(kernel: Op, work: Work) -> Iterator[Finding]:
    """In each loop with products, the loads and the arithmetic for which the tensor cores stand idle."""
    for phase in work.phases[1:]:
        products, threads = unit_costs(phase.demands)
        if not products.cycles or not phase.loop:
            continue
        for load in (x for x in phase.transfers if x.way == "load" and x.bytes >= _LARGE_TILE_BYTES):
            message = f"lost overlap: {load.name} is not loaded ahead, so each step waits for memory"
            fix = "give it a delivery=, and keep it read-only with an address that no carried value decides"
            yield Finding("lost overlap", message, fix, load.op.location)
        step = computing(phase, work.schedule, work.resolved).cycles
        lost = min(step - max(products.cycles, threads.cycles), products.cycles, threads.cycles)
        if lost > _WORTH_SAYING * step and not _overlaps(kernel, phase):
            message = (
                f"lost overlap: a step's {threads.cycles:,.0f} cycles of arithmetic and {products.cycles:,.0f} of "
                "products take turns, as each product is waited for at once"
            )
            yield Finding("lost overlap", message, _to_overlap(kernel, phase.loop), phase.loop.location)


def _overlaps(kernel: Op, phase: Phase) -> bool:
    """Whether the lowered loop computes on a tile while one of its own products is in flight."""
    assert phase.loop
    for loop in (loop for loop in find(kernel, "stage.for") if loop.location == phase.loop.location):
        pending = 0
        for op in [*within(loop)] * 2:  # a product may stay in flight from one step to the next
            if op.name == "hopper.wgmma":
                pending += 1
            elif op.name == "hopper.wgmma_wait":
                pending = min(pending, op["pending"])
            elif pending and op.name == "hopper.map" and any(is_tile(x.type) for x in op.results):
                return True
    return False


def _to_overlap(kernel: Op, loop: Op) -> str:
    if schedule_of(kernel).overlap is False:
        return "leave overlap unset"
    for note in (note for note in kernel.get("notes", ()) if note.startswith(f"{walk_name(loop)} is not overlapped")):
        return f"use smaller tiles, since {note}"
    if resolved_of(kernel).warpgroups == 1:
        return "give the products 128 rows, so that one warpgroup computes while another multiplies"
    return "move arithmetic out of the loop, or take longer steps"
