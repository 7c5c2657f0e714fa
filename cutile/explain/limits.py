"""What bounds a call, by the cost estimator."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from cutile.explain.findings import Finding
from cutile.grammar.errors import TileError, counted
from cutile.grammar.nodes import Op
from cutile.grammar.phases import is_lowered
from cutile.lowering.cost.estimator import Estimate
from cutile.lowering.cost.search import ranked, schedules
from cutile.lowering.cost.work import Work
from cutile.lowering.pipeline import lower

_WELL_FILLED, _WORTH_A_CHANGE = 0.75, 0.85
_LARGER = "use larger tiles, which load less for their work"

# For each cause, what to call it and what to change.
_CAUSES = {
    "tensor cores": ("the tensor cores", "none is needed: only fewer or narrower products would be faster"),
    "turns": ("products and arithmetic that wait for each other", "do less between products, or take longer steps"),
    "operand reads": ("wgmma's reads of shared memory", "give the product 64 columns or more"),
    "arithmetic": ("arithmetic", "do less for each element, or move it out of the loop"),
    "special functions": ("special functions, such as exp", "take fewer of them, or move them out of the loop"),
    "shared memory": ("threads' reads and writes of shared memory", "keep tiles in one layout, and in registers"),
    "DRAM": ("DRAM's bandwidth", "none is needed: only moving fewer bytes would be faster"),
    "L2": ("the L2's bandwidth", f"{_LARGER}, or a cluster, which shares them"),
    "loads": ("the rate at which one multiprocessor loads", f"{_LARGER}, or spread the work over more blocks"),
    "stores": ("the rate at which one multiprocessor stores", "spread the work over more blocks"),
    "fills": ("copies that threads make", "lay the operand out so that TMA can move it"),
    "ring depth": ("the latency of memory, which too few slots do not hide", "raise depth, or take shorter steps"),
    "latency": ("the latency of memory", "use larger tiles, or in a walk set depth, which loads ahead"),
    "merging": ("merging a split walk's parts", "split less, or use smaller tiles"),
}


def summary(work: Work, estimate: Estimate) -> list[str]:
    call = ", ".join(f"{axis}={extent}" for axis, extent in work.extents.items())
    return [
        f"Estimated, not measured: {estimate.cycles:,.0f} cycles, or {estimate.seconds * 1e6:,.1f} µs, at {call}.",
        f"The tensor cores are {estimate.tensor_busy:.0%} busy, and DRAM is {estimate.dram_busy:.0%} busy.",
        *["Loops whose bounds are found in the data are taken to cover their whole axes."] * work.guessed,
    ]


def bounds(kernel: Op, lowered: Op, work: Work, estimate: Estimate) -> Iterator[Finding]:
    """Idle multiprocessors, if many are, and then what holds up the busiest."""
    cost, better = estimate.bound, _better_schedule(kernel, work, estimate)
    if estimate.filled < _WELL_FILLED and cost.cause != "DRAM":
        units = counted(estimate.tiles, "tile") + f" in {estimate.parts} parts each" * (estimate.parts > 1)
        message = f"bound by too few blocks: with {units}, the multiprocessors are {1 - estimate.filled:.0%} idle"
        yield Finding(
            "idle", message, better or "use tiles that are smaller, or whose number fills the last wave", work.location
        )
        better = None
    name, fix = _CAUSES[cost.cause]
    notes = lowered.get("notes", ())
    if cost.cause == "fills":
        operand = next(x.name for x in work.transfers if x.op is cost.op)
        fix += "".join(f" ({note})" for note in notes if note.startswith(f"{operand} is delivered by"))
    elif cost.cause in ("arithmetic", "shared memory") and any("on the ordinary units" in note for note in notes):
        fix = 'put its contraction on the tensor cores, with 16-bit operands or precision="tf32"'
    subject = "the blocks that run are " * (estimate.filled < _WELL_FILLED and cost.cause != "DRAM")
    message = f"{subject}bound by {name}, for {min(cost.cycles / estimate.cycles, 1):.0%} of the time"
    yield Finding("bound", message, better or fix, (cost.op and cost.op.location) or work.location)


def _better_schedule(kernel: Op, work: Work, estimate: Estimate) -> str | None:
    """A cluster or a split that the kernel leaves open, that lowering accepts, and that would gain much."""
    options = [] if is_lowered(kernel) else [(None, work, schedule) for schedule in schedules(work)]
    for _, schedule, found in ranked(options, estimate.processors):
        if found.cycles > _WORTH_A_CHANGE * estimate.cycles:
            break
        trial = kernel.clone()
        trial.attributes |= schedule.attributes()
        with suppress(TileError):
            lower(trial)
            shown = replace(schedule, cluster=None) if schedule.cluster == dict(work.resolved.cluster) else schedule
            return f"use {shown}, which is estimated at {found.cycles:,.0f} cycles"
    return None
