"""Lays the steps of all the tiles' split walks end to end, and finds the stretch of them that a cluster takes.

A tile whose walk is empty counts as one step, as what follows the walk must still run.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from cutile.grammar.dialects.shapes import joined
from cutile.grammar.dtypes import I32, I64
from cutile.grammar.nodes import Block, Op, Value
from cutile.grammar.types import ValueType
from cutile.lowering.analysis.grid import Grid
from cutile.lowering.analysis.ir import is_movable, is_tile
from cutile.lowering.analysis.uses import leading_to
from cutile.lowering.rewrite import Index, Places, Rewriter, check_bounds, product
from cutile.lowering.target import WARP
from cutile.lowering.to_stage.rasterization import Order

LEAST_STEPS = 4  # in a part of a walk that is split to fill the device
TILE_STEPS = 4  # idle steps after each surveyed tile, which stand for the cost of starting on one
_PARKING_STEPS = 2  # a part is stored and then counted in, and each trip to memory takes about as long as a step
_SURVEYED = "tiles.surveyed"
_AT_ONCE = 128


class Steps:
    """How many steps the split walk of a tile has."""

    def __init__(self, grid: Grid, share: Op) -> None:
        self.grid, self.share, self.count = grid, share, share.operands[0]
        self.ops, self.axes = leading_to(share.operands, grid.level.body.walk()), grid.varying(share.operands)
        self.is_plain = all(_is_scalar(op) for op in self.ops)
        self.is_even = self.is_plain and not self.axes and all(op.name != "stage.load" for op in self.ops)

    def at(self, b: Rewriter, places: Places) -> Index:
        """The count for one tile, or for many if the places are tiles. They need not be places of the grid."""
        mapping = {self.grid.positions[axis]: places[axis].value for axis in self.axes}
        for op in self.ops:
            operands = [mapping.get(operand, operand) for operand in op.operands]
            sizes = joined(operand.tile.shape for operand in operands if is_tile(operand.type))
            mapping[op.result] = b.value(op.name, *operands, type=ValueType.of(op.result.dtype, sizes), **op.attributes)
            check_bounds(b.block.ops[-1])
        return b.index(mapping.get(self.count, self.count))


def _is_scalar(op: Op) -> bool:
    plain = op.name.startswith("math.") or op.name in ("tile.full", "tile.extent", "stage.load")
    return plain and is_movable(op) and not is_tile(op.result.type)


class Stretch(NamedTuple):
    """Of `total` steps that so many `clusters` share, this one's lie in the tiles from `first` to `end`."""

    total: Index
    clusters: Index
    first: Index
    end: Index
    before: Index  # the steps of the tiles before the first

    def taker(self, step: Index) -> Index:
        """The cluster whose stretch holds a step."""
        return (((step + 1) * self.clusters - 1) // self.total).narrowed()


def own_steps(total: Index, clusters: Index) -> tuple[Index, Index]:
    """Where this cluster's stretch starts and stops. It need not be a whole share, so equal tiles can be cut alike."""
    me = total.builder.position("cluster")
    return total * me // clusters, total * (me + 1) // clusters


def idle_steps(each: Index, share: Index) -> Index:
    """Those that follow each of equal tiles, so that a cluster which must park a part on its way gets less to do.

    There are none if stretches are short, or begin and end with tiles.
    """
    crosses = (share > 4 * _PARKING_STEPS) & (each % share > 0) & (share % each > 0)
    return crosses.where(_PARKING_STEPS, 0).named("idle_steps")


def even_stretch(each: Index, total: Index, clusters: Index) -> Stretch:
    start, stop = own_steps(total, clusters)
    return Stretch(total, clusters, (start // each).narrowed(), stop.ceil_divide(each).narrowed(), start // each * each)


def surveyed_stretch(b: Rewriter, steps: Steps, order: Order, room: Index) -> Stretch:
    """Each warp adds up the steps of all the tiles for itself, so that no role or block waits for another."""
    with b.inside(Block()) as body:
        b.op("tile.yield", *(number.value for number in _Survey(b, steps, order).stretch(room)))
    results = b.op("stage.team", bodies=[body], threads=WARP).results
    return Stretch(*(b.index(result).named(name) for result, name in zip(results, Stretch._fields, strict=True)))


class _Survey:
    """It looks at one tile of each group of neighbours that differ only along axes which leave the steps the same."""

    def __init__(self, builder: Rewriter, steps: Steps, order: Order) -> None:
        self.b, self.steps, self.order, self.counts = builder, steps, order, order.leading(steps.axes)
        self.groups = product(builder, self.counts)
        self.size = product(builder, {axis: n for axis, n in order.counts.items() if axis not in self.counts})

    def over_groups(self, state: list[Index], add: Callable[..., list[Index]]) -> list[Index]:
        """Folds `add(steps, *state)` over tiles of the groups' steps.

        Each lap loads the next one's, so that all folds share the first load and `add` is compiled only once.
        """
        b = self.b

        def steps_in(lap: Index) -> Value:
            number = (lap * _AT_ONCE + b.iota(_SURVEYED, _AT_ONCE)).named("group")
            steps = self.steps.at(b, self.order.places(number, self.counts)).max(1) + TILE_STEPS
            return (number < self.groups).where(steps, 0).named("group_steps").value

        def step(lap: Index, *state: Value) -> list[Value]:
            return [steps_in(lap.named("groups_lap") + 1), *(x.value for x in add(*map(b.index, state)))]

        first = [steps_in(b.index(0)), *(x.value for x in state)]
        return [*map(b.index, b.loop(0, self.groups.ceil_divide(_AT_ONCE), first, step)[1:])]

    def sum(self, x: Index) -> Index:
        return self.b.index(self.b.value("tile.reduce", x.value, over=_SURVEYED, by="add"))

    def stretch(self, room: Index) -> Stretch:
        b, zero, wide_zero = self.b, self.b.index(0), self.b.index(self.b.constant(0, I64))
        (total,) = self.over_groups([wide_zero], lambda steps, total: [total + self.sum(steps.widened() * self.size)])
        clusters = (total // LEAST_STEPS).min(room).narrowed()
        start, stop = own_steps(total, clusters)

        def search(steps: Index, sofar: Index, *found: Index) -> list[Index]:
            """For each end, adds in the groups before its own, their steps, and those of one tile of its own."""
            work, more = steps.widened() * self.size, list[Index]()
            ends = sofar + b.value("tile.cumsum", work.value, over=_SURVEYED)
            for step in (start, stop - 1):
                passed, holds = (ends <= step) & (steps > 0), (ends > step) & (ends - work <= step)
                more += [passed.where(b.constant(1, I32), 0), passed.where(work, 0), holds.where(steps, 0)]
            return [sofar + self.sum(work), *(old + self.sum(new) for old, new in zip(found, more, strict=True))]

        def tile_of(step: Index, groups: Index, before: Index, each: Index) -> tuple[Index, Index]:
            within = (step - before) // each.max(1)
            return groups * self.size + within.narrowed(), before + within * each

        no_steps = b.index(b.constant(0, self.steps.count.dtype))
        _, *found = self.over_groups([wide_zero, *[zero, wide_zero, no_steps] * 2], search)
        (first, before), (last, _) = tile_of(start, *found[:3]), tile_of(stop - 1, *found[3:])
        return Stretch(total, clusters, first, (start < total).where(last + 1, first), before)
