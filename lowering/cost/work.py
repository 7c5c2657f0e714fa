"""What one call of a kernel asks of the GPU, whichever way its tiles are dealt to blocks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

from cutile.grammar.errors import Location
from cutile.grammar.nodes import Op
from cutile.grammar.schedule import ResolvedSchedule, Schedule, Split
from cutile.lowering.target import HOPPER, WARPGROUP, rounded_up

Unit = Literal["tensor cores", "operand reads", "arithmetic", "special functions", "shared memory"]
Axes = frozenset[str]

_PINGPONG_BYTES = 128 * 4 * WARPGROUP


class Demand(NamedTuple):
    """Cycles of one of a multiprocessor's units, which are in proportion to the tile's size along some axes."""

    unit: Unit
    cycles: float
    axes: Axes
    op: Op


class Transfer(NamedTuple):
    """A tile that crosses from or to an array of `footprint` bytes.

    `way` is "store", "load" for a load into registers, or how a ring is filled. Blocks differ in what they move along
    the axes in `varies`, and a cluster could fetch it just once along those in `multicast`.
    """

    op: Op
    name: str
    way: str
    bytes: float
    axes: Axes
    varies: Axes
    multicast: Axes
    footprint: float = 0


class Phase(NamedTuple):
    """One step of a `loop` along some axes, or without a loop all that a tile does outside its loops.

    Tiles take `steps` of them on average, and the longest takes `most`. It `waits` for so many products.
    """

    loop: Op | None
    along: Axes
    steps: float
    most: float
    waits: int
    demands: tuple[Demand, ...]
    transfers: tuple[Transfer, ...]


class Work(NamedTuple):
    """`grid` counts the tiles along each axis, and `sizes` has a tile's sides. The first phase is outside all loops.

    `walk` is the loop that a split would share, and `split` how the kernel itself shares it. `state` has the bytes and
    the axes of each tile that it carries. `rows` is the axis that warpgroups divide, if there are products. The work is
    `guessed` if some loop's bounds are in data that is not at hand, and were taken to cover its whole axis. If the
    tiles are cut at `runs`, that has their axis and how many groups there are.
    """

    grid: Mapping[str, int]
    sizes: Mapping[str, int]
    extents: Mapping[str, int]
    phases: tuple[Phase, ...]
    walk: Op | None
    split: Split | None
    state: tuple[tuple[float, Axes], ...]
    rows: str | None
    only_accumulates: bool
    schedule: Schedule
    resolved: ResolvedSchedule
    guessed: bool
    location: Location | None
    runs: tuple[str, int] | None = None

    @property
    def state_bytes(self) -> float:
        """Less the overhang, which is not moved."""
        inside = {axis: min(self.extents.get(axis, size) / size, 1) for axis, size in self.sizes.items()}
        return sum(size * _scale(inside, axes) for size, axes in self.state)

    @property
    def transfers(self) -> list[Transfer]:
        return [transfer for phase in self.phases for transfer in phase.transfers]

    def retiled(self, sizes: Mapping[object, int]) -> Work:
        """The work of the same kernel with other tile sizes along some axes, which saves tracing and lowering that."""
        new = {str(axis): size for axis, size in sizes.items()}
        moved = {axis: size / self.sizes[axis] for axis, size in new.items()}
        computed, resolved = dict(moved), self.resolved
        state = tuple((size * _scale(moved, axes), axes) for size, axes in self.state)
        if self.rows:
            rows, before = (rounded_up(x[self.rows], HOPPER.mma_rows) for x in ({**self.sizes, **new}, self.sizes))
            computed[self.rows] = rows / before
            pingpong = self.only_accumulates and sum(size for size, _ in state) <= _PINGPONG_BYTES
            warpgroups = 2 if pingpong else rows // HOPPER.mma_rows
            resolved = replace(resolved, pingpong=pingpong, warpgroups=warpgroups)

        def rescaled(phase: Phase) -> Phase:
            most = math.ceil(phase.most / _scale(moved, phase.along) - 1e-9)
            return phase._replace(
                steps=phase.steps / (phase.most or 1) * most,
                most=most,
                demands=tuple(Demand(u, n * _scale(computed, axes), axes, op) for u, n, axes, op in phase.demands),
                transfers=tuple(x._replace(bytes=x.bytes * _scale(moved, x.axes)) for x in phase.transfers),
            )

        spans = {axis: size * (self.schedule.coarsen or {}).get(axis, 1) for axis, size in new.items()}
        grid = {axis: -(-self.extents[axis] // spans[axis]) if axis in new else n for axis, n in self.grid.items()}
        phases = tuple(map(rescaled, self.phases))
        return self._replace(grid=grid, sizes={**self.sizes, **new}, phases=phases, state=state, resolved=resolved)


def _scale(factors: Mapping[str, float], axes: Iterable[str]) -> float:
    return math.prod([factor for axis, factor in factors.items() if axis in axes])
