"""Split walks: the workspace in which their parts are parked, and the counters at which their blocks arrive."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cutile.grammar.dtypes import I32, Array
from cutile.grammar.errors import counted
from cutile.grammar.nodes import Op
from cutile.grammar.types import TensorType
from cutile.simulator.device import clocks
from cutile.simulator.device.barriers import meet_numbered, meet_team
from cutile.simulator.device.shared import POISON
from cutile.simulator.device.warps import Grid, Tally, Warp, index, on_device, part_of
from cutile.simulator.faults import Fault, cited
from cutile.simulator.interpreter import Interpreter, Results, Running, handles
from cutile.simulator.memory import Reach, Tensor

_UNWRITTEN = -1


class Workspace(Tensor):
    """Beside each element is the number of the store that parked it. Only a counter can make that visible."""

    def __init__(self, name: str, shape: list[int], type: TensorType) -> None:
        poison = np.full(type.dtype.size, POISON, np.uint8).view(type.dtype.numpy)
        super().__init__(np.full(shape, poison[0]), type, changes=True)
        self.name, self.numbers = name, Tensor(np.full(shape, _UNWRITTEN, np.int32), type, changes=True)

    def _slot(self, reach: Reach) -> str:
        if not 0 <= reach.indices[0] < len(self.array):
            message = f"this takes slot {reach.indices[0]} of {self.name}, which has {len(self.array)}"
            raise Fault("out of bounds", message, "give the workspace a slot for each part")
        return f"slot {reach.indices[0]} of {self.name}"

    def park(self, warp: Warp, reach: Reach, places: Array | None) -> None:
        slot, numbers, stores = self._slot(reach), replace(reach, tensor=self.numbers), warp.cluster.grid.stores
        earlier = numbers.load(I32)
        if last := int((earlier if places is None else earlier.ravel()[places]).max(initial=0)):
            message = f"{warp} of cluster {warp.cluster.position} parks in {slot}, over\n  {stores[last - 1]}"
            raise Fault("race", message, "give each part a slot of its own")
        stores.append(f"the store by {warp} of cluster {warp.cluster.position} ({cited(warp.op)})")
        _uncounted(warp)[len(stores)] = warp.agent + clocks.LANES, warp.tick
        numbers.store(np.full(earlier.shape, len(stores), np.int32), places)

    def require_parked(self, warp: Warp, reach: Reach) -> None:
        slot, numbers = self._slot(reach), replace(reach, tensor=self.numbers).load(I32)
        for number in sorted(set(np.unique(numbers).tolist()) - warp.parked - {0}):
            reader = f"{warp} of cluster {warp.cluster.position} reads {slot} before it is parked"
            if number == _UNWRITTEN:
                raise Fault("race", f"{reader}: no block has stored all of it", "merge only after the last arrival")
            raise Fault(
                "race",
                f"{reader}: no count that it has seen follows\n  {warp.cluster.grid.stores[number - 1]}",
                "have the team meet between its stores and its count, and merge only after the last count",
            )


def _uncounted(warp: Warp) -> dict[int, tuple[int, int]]:
    """The cluster's stores that no count has followed yet, with the agent and the tick of each."""
    return part_of(warp.cluster, Workspace, dict)


@handles("stage.share")
def _share(interpreter: Interpreter, op: Op, steps: Array) -> Results:
    return [np.zeros_like(steps), steps, *map(index, (0, 1, 0, 1))]


@handles("stage.workspace")
def _workspace(host: Interpreter, op: Op, slots: Array | int = 0) -> Results:
    type = op.result.tensor
    sides = [host.axes[dim].extent or 0 for dim in type.dims if isinstance(dim, str)]
    return [Workspace(op.result.name or "the workspace", [max(int(slots), 0), *sides], type)]


def _count_in(warp: Warp, slot: int, parts: int) -> set[int] | None:
    """Counts one in, with the stores that it knows of. The last to come gets those of all."""
    grid, uncounted = warp.cluster.grid, _uncounted(warp)
    tally = grid.tallies.setdefault(slot, Tally(warp.op, parts))
    if parts != tally.parts or parts < 1 or slot < 0:
        message = f"{warp} comes to counter {slot} as one of {parts}, where the first to come was one of {tally.parts}"
        raise Fault("wrong count", message, "give all the parts of a tile one counter from 0 up, and one count")
    known = {number for number, moment in uncounted.items() if clocks.knows(warp.known, *moment)}
    for number in known:
        del uncounted[number]
    tally.stores |= known
    tally.count += 1
    return grid.tallies.pop(slot).stores if tally.count == parts else None


def _count(warp: Warp, slot: Array, parts: Array, meeting: Running) -> Running:
    """The team's first warp counts, and the others hear the outcome at a meeting."""
    warp.runs[warp.op] += 1
    outcome: list[set[int] | None] = part_of(warp.block, (warp.op, warp.team, warp.runs[warp.op]), lambda: [None])
    if warp.in_team == 0:
        outcome[0] = _count_in(warp, int(slot), int(parts))
    yield from meeting
    warp.parked = outcome[0] or set()
    return [np.asarray(outcome[0] is not None)]


@on_device("stage.arrive")
def _arrive(warp: Warp, op: Op, slot: Array, parts: Array) -> Running:
    yield from meet_team(warp)
    return (yield from _count(warp, slot, parts, meet_team(warp)))


@on_device("hopper.count")
def _count_at_barrier(warp: Warp, op: Op, number: Array, slot: Array, parts: Array) -> Running:
    return _count(warp, slot, parts, meet_numbered(warp, int(number), op["threads"]))


def require_counters_at_zero(grid: Grid) -> None:
    for slot, tally in grid.tallies.items():
        raise Fault(
            "wrong count",
            f"counter {slot} ends at {tally.count}, not 0: it expects {counted(tally.parts, 'part')}, so none of them "
            "merges, and the next launch would miscount",
            "have each part count itself in once",
            tally.op.location,
        )
