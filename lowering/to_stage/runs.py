"""Finds the tiles of a level that is cut at runs, from the ends of the runs.

A block that has one tile finds it by a binary search, among positions of which some are idle. Persistent blocks would
get uneven shares of those, so there each warp *packs* the tiles: it adds up those of all the groups for itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from cutile.grammar.dtypes import I32
from cutile.grammar.nodes import Block, Op, Value
from cutile.grammar.types import ValueType
from cutile.lowering.rewrite import Index, Rewriter
from cutile.lowering.target import HOPPER, WARP
from cutile.lowering.to_loops.windows import clipped

_GROUPS = "runs.groups"
_AT_ONCE = WARP
# The rows of a group from which its products take longer than reading its weights from DRAM one and a half times.
_LONG_RUN = 3 * HOPPER.mma_bytes_a_cycle * HOPPER.processors // (2 * HOPPER.dram_bytes_a_cycle)


class _Ends:
    def __init__(self, b: Rewriter, run: Op) -> None:
        self.b, self.tensor, self.rest = b, run.operands[0], int(run.get("rest", False))
        self.axis, self.extent = self.tensor.tensor.axes[0], b.extent(run["axis"])
        self.groups = b.extent(self.axis).narrowed()
        self.last = self.start_of(self.groups, most=self.extent) if self.rest else self.extent

    def start_of(self, group: Index, many: int = 1, most: Index | None = None) -> Index:
        """Of a group, or of so many from it on."""
        type = ValueType.of(self.tensor.dtype, {_GROUPS: many})
        end = self.b.value("stage.load", self.tensor, (group - 1).value, type=type, axes=(next(iter(type.axes), None),))
        return clipped(end, self.b.index(0), most or self.last)

    def bounds(self, group: Index, many: int = 1) -> tuple[Index, Index]:
        start, end = self.start_of(group, many), self.start_of(group + 1, many)
        return start, (group + self.b.iota(_GROUPS, many) < self.groups).where(end, self.extent) if self.rest else end


def searched(b: Rewriter, run: Op) -> list[Index]:
    """A `stage.run`'s results. Even if ends decrease, the tiles that it finds cover all that lies before the last."""
    ends, position, size = _Ends(b, run), b.index(run.operands[1]), run["size"]
    bits = min(max(b.axes[ends.axis].greatest + ends.rest - 1, 1), 2**30).bit_length()

    def halve(step: Index, found: Value) -> list[Value]:
        guess = b.index(found) + (1 << (bits - 1 - step))
        reached = (guess < ends.groups + ends.rest) & (ends.start_of(guess) // size + guess <= position)
        return [reached.where(guess, found).value]

    group = b.index(b.loop(0, bits, [b.constant(0, I32)], halve)[0])
    start, end = ends.bounds(group)
    number = b.index(b.cast((position - group - (start // size).narrowed()).value, start.value.dtype))
    return [group, start + number * size, end]


class Stretch(NamedTuple):
    """The `number`th tile of a group's `stretches` of one kind, which begin at `start`."""

    group: Index
    start: Index
    end: Index
    stretches: Index
    number: Index


class Packing:
    """Numbers the tiles that clusters take, group by group. A *stretch* of a run has `rows`, and tiles `across`.

    One of at most `few` rows is *light*. Those are numbered apart from the full ones, so that both are dealt evenly.
    That reads the operands of about half the groups again, so it is done only if the runs are long.
    """

    def __init__(self, b: Rewriter, run: Op, rows: int, few: int, across: Index) -> None:
        self.b, self.ends, self.rows, self.across = b, _Ends(b, run), rows, across
        self.few = (self.ends.extent // _LONG_RUN >= self.ends.groups).where(few, 0).named("few_rows")
        self.fulls, self.lights = (x * across for x in self._sums(2, lambda full, light, *_: [full, light]))

    def _stretches(self, length: Index) -> tuple[Index, Index]:
        full = (length.max(0) - self.few).ceil_divide(self.rows)
        return full, (length > full * self.rows).where(1, 0)

    def _sums(self, count: int, terms: Callable[..., list[Index]]) -> list[Index]:
        """Adds up some tiles of `terms(full stretches, light ones, *the sums so far)` over all the groups."""
        b, groups = self.b, self.ends.groups + self.ends.rest

        def step(lap: Index, *sofar: Value) -> list[Value]:
            first = lap.named("groups_lap") * _AT_ONCE
            start, end = self.ends.bounds(first, _AT_ONCE)
            stretches = self._stretches((first + b.iota(_GROUPS, _AT_ONCE) < groups).where(end - start, 0))
            sums = [b.value("tile.reduce", x.value, over=_GROUPS, by="add") for x in terms(*stretches, *sofar)]
            return [b.math("add", old, new) for old, new in zip(sofar, sums, strict=True)]

        with b.inside(Block()) as body:
            b.finish(b.loop(0, groups.ceil_divide(_AT_ONCE), [b.constant(0, I32)] * count, step))
        return [*map(b.index, b.op("stage.team", bodies=[body], threads=WARP).results)]

    def find(self, is_light: Index, tile: Index) -> Stretch:
        """The light or the full tile of a number."""
        b, across = self.b, self.across

        def terms(fulls: Index, lights: Index, before: Value, *_: Value) -> list[Index]:
            own = is_light.where(lights, fulls)
            passed = b.index(b.value("tile.cumsum", own.value, over=_GROUPS)) + before <= tile // across
            return [own, passed.where(1, 0), passed.where(own, 0)]

        _, group, before = self._sums(3, terms)
        start, end = self.ends.bounds(group)
        count = self._stretches(end - start)[0]
        start, number = is_light.where(start + count * self.rows, start), (tile - before * across).named("in_group")
        return Stretch(group, start, end, is_light.where(1, count), number)

    def deal(self, me: Index, clusters: Index, run: Callable[[Stretch], None]) -> None:
        """Runs a cluster's full tiles, and then its light ones. Those with a full one fewer first take two of these.

        With 5 full tiles and 6 light ones for 3 clusters, clusters 0 and 1 take an `extra` full tile. Cluster 2 is
        `spare`, and takes light tiles 0 and 1 `early`. Light tiles 2 to 5 then go round them all `late`.
        """
        waves = (self.fulls // clusters).named("waves")
        extra = self.fulls - waves * clusters
        own, spare, place = waves + (me < extra).where(1, 0), (extra > 0).where(clusters - extra, 0), me - extra
        early = ((place >= 0) & (spare > 0)).where((self.lights - place).max(0).ceil_divide(spare.max(1)).min(2), 0)
        late = (self.lights - 2 * spare - me).max(0).ceil_divide(clusters)

        def each(wave: Index) -> None:
            after = wave.named("wave") - own
            light = (after < early).where(after * spare + place, 2 * spare + (after - early) * clusters + me)
            is_light = (after >= 0).named("is_light")
            run(self.find(is_light, is_light.where(light, wave * clusters + me).named("tile")))

        self.b.loop(0, own + early + late, [], each)
