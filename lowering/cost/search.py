"""Chooses among tiles and schedules by their estimates."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from cutile.grammar.schedule import Schedule, Split
from cutile.lowering.cost.estimator import Estimate, estimate
from cutile.lowering.cost.work import Work

Choice = TypeVar("Choice")

SPLITS: tuple[Split | None, ...] = (None, "fill", "stream")

_TIE, _CLEAR = 1.0005, 1.05
_COARSENED_STATE = 64 * 1024  # bytes. Two warpgroups have registers for two such sums and a product.


def clusters(work: Work) -> list[dict[str, int]]:
    """None, and a pair along each axis along which some step's tile can be multicast."""
    shared = {axis for phase in work.phases[1:] for transfer in phase.transfers for axis in transfer.multicast}
    return [{}, *({axis: 2} for axis in work.grid if axis in shared)]


def schedules(work: Work, splits: Sequence[Split | None] = SPLITS) -> list[Schedule]:
    """The work's schedule with each `cluster` and `split` that it leaves open. Lowering may still refuse a split."""
    own = work.schedule
    if work.split or work.walk is None:
        splits = [own.split]
    shapes = clusters(work) if own.cluster is None and not own.blocks and not own.sequential else [own.cluster]
    return [replace(own, cluster=shape, split=split) for shape in shapes for split in splits]


def ranked(
    options: Iterable[tuple[Choice, Work, Schedule]], processors: int
) -> list[tuple[Choice, Schedule, Estimate]]:
    """Best first, and in the order given where they all but tie with the best.

    An option is left out if its split is one that the work does not ask for, and would not split anything.
    """
    estimated = [(choice, work, schedule, estimate(work, schedule, processors)) for choice, work, schedule in options]
    useful = [(c, s, x) for c, work, s, x in estimated if s.split != "fill" or x.parts > 1 or work.split]
    tied = _TIE * min((found.cycles for *_, found in useful), default=0)
    return sorted(useful, key=lambda option: max(option[2].cycles, tied))


def fastest(options: Iterable[tuple[Choice, Work, Schedule]], processors: int) -> tuple[Choice, Schedule]:
    return ranked(options, processors)[0][:2]


def better_cluster(work: Work, processors: int) -> dict[str, int] | None:
    """A cluster to use instead of the default one, if that one's spare blocks would cost a wave. Stream-K has none.

    Runs have spare blocks all through the grid, so for them it is any that is clearly faster.
    """
    if work.split == "stream":
        return None
    options = [replace(work.schedule, cluster=cluster) for cluster in clusters(work)]
    if work.runs:
        best = fastest(((None, work, x) for x in options), processors)[1]
        return dict(best.cluster or {}) if is_clearly_faster(work._replace(schedule=best), work, processors) else None
    shares = [estimate(work, schedule, processors).share for schedule in options]
    if estimate(work, None, processors).share <= shares[0]:
        return None
    fitting = ((None, work, x) for x, share in zip(options, shares, strict=True) if share <= shares[0])
    return dict(fastest(fitting, processors)[1].cluster or {})


def coarsening(work: Work) -> dict[str, int] | None:
    """A pair of tiles that is worth trying for each block, if they would share some loads and registers allow."""
    fits = work.rows and not work.split and 0 < sum(size for size, _ in work.state) <= _COARSENED_STATE
    if not fits or work.runs:
        return None
    moved = [(x, phase.steps) for phase in work.phases[1:] for x in phase.transfers]
    shared = {axis: sum(x.bytes * steps for x, steps in moved if axis not in x.varies) for axis in work.grid}
    axis = max(shared, key=shared.__getitem__)
    return {axis: 2} if shared[axis] else None


def is_clearly_faster(work: Work, other: Work, processors: int) -> bool:
    return estimate(work, None, processors).cycles * _CLEAR < estimate(other, None, processors).cycles
