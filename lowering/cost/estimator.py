"""How many cycles some work takes under a schedule, and where they go.

A step takes as long as its slowest part: its products and arithmetic, its own loads, or its share of the L2 and DRAM
among the blocks that are running. Tiles run in waves, so the last may leave multiprocessors idle.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cutile.grammar.nodes import Op
from cutile.grammar.schedule import ResolvedSchedule, Schedule
from cutile.lowering.cost.work import Demand, Phase, Transfer, Work
from cutile.lowering.target import HOPPER
from cutile.lowering.to_stage.stream_k import LEAST_STEPS

_DEEPEST = 8
# What a step and a call add of the time that does not bound them, so that of two with one bound the lighter wins.
_STEP_SLACK, _CALL_SLACK = 0.005, 0.05
_IN_TURN = 1.25  # times its busier unit, from which a step is blamed on the turns that the two take
_THREADS = ("arithmetic", "special functions", "shared memory")


class Cost(NamedTuple):
    """Some `cycles`, what `cause` holds the block up for them, and the op that is most to blame."""

    cycles: float
    cause: str
    op: Op | None = None

    def times(self, factor: float) -> Cost:
        return Cost(self.cycles * factor, self.cause, self.op)


class Estimate(NamedTuple):
    """`costs` are those of the block that ends last. It does a `share` of a tile's steps: its waves, if none is split.

    There are so many `tiles` in so many `parts` each, which keep the `processors` `filled` for a share of the time.
    """

    cycles: float
    costs: list[Cost]
    tiles: int
    parts: int
    processors: int
    filled: float
    share: float
    tensor_busy: float
    dram_busy: float

    @property
    def seconds(self) -> float:
        return self.cycles / HOPPER.cycles_a_second

    @property
    def bound(self) -> Cost:
        """The cause that takes the most cycles, with all of them."""
        totals: dict[str, float] = defaultdict(float)
        for cost in self.costs:
            totals[cost.cause] += cost.cycles
        cause = max(totals, key=totals.__getitem__)
        return _greatest(cost for cost in self.costs if cost.cause == cause)._replace(cycles=totals[cause])


def estimate(work: Work, schedule: Schedule | None = None, processors: int = HOPPER.processors) -> Estimate:
    """Under the work's own schedule, or under one that differs from it in `cluster`, `split` or `depth`."""
    return _Launch(work, work.schedule if schedule is None else schedule, processors).estimate()


def _greatest(costs: Iterable[Cost]) -> Cost:
    return max(costs, key=lambda cost: cost.cycles, default=Cost(0, "latency"))


def _total(cause: str, parts: Sequence[tuple[float, Op]]) -> Cost:
    if not parts:
        return Cost(0, cause)
    return Cost(sum(cycles for cycles, _ in parts), cause, max(parts, key=lambda part: part[0])[1])


def unit_costs(demands: Iterable[Demand]) -> tuple[Cost, Cost]:
    """The time of the products, and of the threads' own instructions."""
    by_unit = defaultdict(list)
    for unit, cycles, _, op in demands:
        by_unit[unit].append((cycles, op))
    products = [_total(unit, parts) for unit, parts in by_unit.items() if unit not in _THREADS]
    threads = [_total(unit, parts) for unit, parts in by_unit.items() if unit in _THREADS]
    return _greatest(products), _greatest(threads)._replace(cycles=sum(cost.cycles for cost in threads))


def computing(phase: Phase, schedule: Schedule, resolved: ResolvedSchedule) -> Cost:
    """Of one step. A warpgroup computes, and waits for its own share of the products. The others' run meanwhile."""
    products, threads = unit_costs(phase.demands)
    turns = 1 if schedule.overlap is False or resolved.pingpong else resolved.warpgroups
    in_turn = threads.cycles + products.cycles / turns + HOPPER.wait_cycles * phase.waits
    longer = _greatest([products, threads])
    if products.cycles and in_turn > _IN_TURN * longer.cycles:
        longer = Cost(0, "turns", phase.loop or longer.op)
    return longer._replace(cycles=max(products.cycles, in_turn) / resolved.span)


class _Step(NamedTuple):
    """The time of a phase's step if its block were `alone`, and its `traffic` for each block that runs beside it."""

    alone: Cost
    traffic: Cost

    def among(self, blocks: float) -> Cost:
        traffic = self.traffic.times(blocks)
        cycles, cause, op = _greatest([self.alone, traffic])
        return Cost(cycles + HOPPER.exposed_traffic * traffic.cycles + _STEP_SLACK * self.alone.cycles, cause, op)


class _Launch:
    def __init__(self, work: Work, schedule: Schedule, processors: int) -> None:
        self.work, self.schedule, self.resolved, self.processors = work, schedule, work.resolved, processors
        self.cluster = dict(work.resolved.cluster) if schedule.cluster is None else schedule.cluster
        self.grid = {axis: count + -count % self.cluster.get(axis, 1) for axis, count in work.grid.items()}
        if work.runs:  # each leaves half of a cluster's rows idle on average
            axis, groups = work.runs
            self.grid[axis] = work.grid[axis] + groups * self.cluster.get(axis, 1) // 2
        self.tiles = max(math.prod(self.grid.values()), 1)
        together = math.prod(self.cluster.values())
        blocks = 1 if "block" in (schedule.sequential or ()) else min(schedule.blocks or processors, processors)
        self.room = max(blocks // self.resolved.span // together, 1) * together
        self.walk = next((phase for phase in work.phases if phase.loop and phase.loop is work.walk), None)
        self.split = work.split or schedule.split
        self.streams = self.split == "stream" and self.walk is not None
        self.parts = self._parts()
        self.moved: dict[str, float] = defaultdict(float)
        for phase in work.phases:
            for transfer in phase.transfers:
                self.moved[transfer.name] += transfer.bytes * phase.steps * self.tiles

    def _parts(self) -> int:
        split = self.split
        if self.walk is None or split is None or split == "stream":
            return 1
        most = min(self.room // self.tiles, self.walk.most // LEAST_STEPS) if split == "fill" else int(split)
        return max(int(min(most, self.walk.most)), 1)

    def _loops(self) -> tuple[list[Cost], float]:
        """The time of the last block's loops, and how many tiles' steps that block takes."""
        loops, (waves, rest) = self.work.phases[1:], divmod(self.tiles * self.parts, self.room)
        costs, share = [], (waves + bool(rest)) / self.parts
        in_waves = not self.streams and not self.work.runs and all(phase.steps == phase.most for phase in loops)
        for phase in loops:
            step, longest, total = self._step(phase), math.ceil(phase.most / self.parts), phase.steps * self.tiles
            if in_waves:
                costs += [step.among(self.room).times(longest * waves), step.among(rest).times(longest * bool(rest))]
            else:  # the blocks end together, unless one tile outlasts them
                steps = max(total / self.room, 1 if self.streams else longest)
                costs.append(step.among(min(total / steps, self.room)).times(steps))
                share = steps / phase.steps
        return costs, share

    def estimate(self) -> Estimate:
        (costs, share), phases = self._loops(), self.work.phases
        costs += self._rest(math.ceil(self.tiles * self.parts / self.room), sum(cost.cycles for cost in costs))
        costs += self._merges()
        dram = _total("DRAM", [(self._dram_bytes(x) * p.steps, x.op) for p in phases for x in p.transfers])
        dram = dram.times(self.tiles / HOPPER.dram_bytes_a_cycle)
        if dram.cycles > sum(cost.cycles for cost in costs):
            costs = [dram, *(cost.times(_CALL_SLACK) for cost in costs)]
        else:
            costs.append(dram.times(_CALL_SLACK))
        cycles = sum(cost.cycles for cost in costs) + HOPPER.load_cycles
        tensor = sum(x.cycles * p.steps for p in phases for x in p.demands if x.unit == "tensor cores")
        tiles = math.prod(self.work.grid.values())
        filled, tensor = tiles * self.resolved.span / self.processors / share, tensor * tiles / self.processors
        busy = tensor / cycles, dram.cycles / cycles
        return Estimate(cycles, costs, tiles, self.parts, self.processors, filled, share, *busy)

    def _l2_bytes(self, transfer: Transfer) -> float:
        return transfer.bytes / math.prod([n for axis, n in self.cluster.items() if axis in transfer.multicast])

    def _dram_bytes(self, transfer: Transfer) -> float:
        """An array crosses once, as the blocks that share a tile run side by side. Under stream-K they are at different
        steps, so each fetches it again unless the whole array stays in the L2, whose halves each keep a copy.
        """
        crossings, first_time = 1.0, transfer.footprint / self.moved[transfer.name]
        if self.streams and transfer.footprint > HOPPER.l2_bytes / 4:
            crossings = math.prod(n for axis, n in self.grid.items() if axis not in transfer.varies)
            crossings *= self._l2_bytes(transfer) / transfer.bytes
        return min(self._l2_bytes(transfer), transfer.bytes * crossings * first_time)

    def _moving(self, transfers: Sequence[Transfer]) -> Cost:
        """The time that one multiprocessor takes to move some tiles."""
        rates, loads = HOPPER.fill_bytes_a_cycle, [x for x in transfers if x.way != "store"]
        limits = {
            "loads": [(x.bytes / HOPPER.block_l2_bytes_a_cycle, x.op) for x in loads],
            "fills": [(x.bytes / rates[x.way] + HOPPER.wait_cycles, x.op) for x in loads if x.way in rates],
            "stores": [(x.bytes / HOPPER.block_store_bytes_a_cycle, x.op) for x in transfers if x.way == "store"],
        }
        fetches = [(self._dram_bytes(x) / HOPPER.block_dram_bytes_a_cycle, x.op) for x in loads]
        costs = [_total("loads", fetches), *(_total(cause, parts) for cause, parts in limits.items() if parts)]
        return _greatest(costs).times(1 / self.resolved.span)

    def _step(self, phase: Phase) -> _Step:
        busy, moving = computing(phase, self.schedule, self.resolved), self._moving(phase.transfers)
        limits = [busy, moving]
        if slot := sum(x.bytes for x in phase.transfers if x.way not in ("load", "store")):
            asked = (phase.loop and phase.loop.get("depth")) or self.schedule.depth
            depth = asked or max(min(HOPPER.shared_bytes // slot, _DEEPEST), 1)
            lap = HOPPER.load_cycles + moving.cycles + busy.cycles  # of a slot, from empty to empty
            limits.append(Cost(lap / depth, "ring depth", phase.loop))
        elif loads := [x.op for x in phase.transfers if x.way == "load" and (x.axes or not self.resolved.producer)]:
            limits.append(Cost((HOPPER.load_cycles + busy.cycles) / self.resolved.resident, "latency", loads[0]))
        l2 = _total("L2", [(self._l2_bytes(x) / HOPPER.l2_bytes_a_cycle, x.op) for x in phase.transfers])
        dram = _total("DRAM", [(self._dram_bytes(x) / HOPPER.dram_bytes_a_cycle, x.op) for x in phase.transfers])
        return _Step(_greatest(limits), _greatest([l2, dram]))

    def _rest(self, waves: int, loops: float) -> list[Cost]:
        """What a block's tiles do outside their loops, which between them take so many cycles."""
        resolved, phase = self.resolved, self.work.phases[0]
        ahead = resolved.producer and resolved.persistent and len(self.work.phases) > 1  # loads run under the last tile
        moved = [x for x in phase.transfers if not ahead or x.way == "store"]
        costs = [computing(phase, self.schedule, resolved), self._moving(moved)]
        if resolved.resident > 1:
            costs = [_greatest(costs)]
        if not ahead:
            costs.append(Cost(HOPPER.load_cycles / resolved.resident, "latency", moved[0].op if moved else None))
        exposed = float(waves)
        if resolved.pingpong and self.split in (None, 1):  # the other warpgroup multiplies meanwhile
            exposed = max(waves - loops / (sum(cost.cycles for cost in costs) or 1), 1)
        return [cost.times(exposed) for cost in costs]

    def _merges(self) -> list[Cost]:
        """One part is parked, and all are read back. Under stream-K, a block also parks one on its way."""
        if self.schedule.atomic or not (self.streams or self.parts > 1):
            return []
        parts = 1 + self.room / self.tiles if self.streams else self.parts
        cycles = HOPPER.merge_cycles + (parts + 1) * self.work.state_bytes / HOPPER.block_store_bytes_a_cycle
        return [Cost(cycles * (1.5 if self.streams else 1), "merging", self.work.walk)]
