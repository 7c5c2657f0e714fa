"""A kernel's IR for one compile key, with its binaries and what a call of it would cost."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from cutile.common.shelter import imported
from cutile.grammar.dialects.regions import WALK_FIELDS
from cutile.grammar.dtypes import U64
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op, axes_of
from cutile.grammar.schedule import FIELDS
from cutile.grammar.types import ValueType
from cutile.runtime.binding.aliasing import Aliases, in_place
from cutile.runtime.binding.specialization import Call, all_extents, block_level, tiles_along
from cutile.runtime.launch.occupancy import processors

if TYPE_CHECKING:
    from cutile.language.python_state.guards import Guard
    from cutile.lowering.cost.profile import Profile
    from cutile.lowering.cost.work import Work

Function = Callable[..., None]

_SMALL_TILE = 128 * 128
_LEAST_DEPTH = 3  # of the ring that a pair of tiles shares


def _always() -> bool:
    return True


def _with_signed_scalars(function: Function, kernel: Op) -> Function:
    """The FFI carries every integer as an int64, so a uint64 goes as the one with the same bits."""
    wide = [argument.type == ValueType(U64) for argument in kernel.body.arguments]

    def call(*given: Any) -> None:
        function(*[x - (x >> 63 << 64) if unsigned else x for x, unsigned in itertools.zip_longest(given, wide)])

    return call if any(wide) else function


class Variant:
    """It stands for its source while `holds()`, which depends on its `reads`."""

    def __init__(self, ir: Op, guard: Guard | None = None) -> None:
        self.ir, self.holds, self.reads = ir, guard.holds if guard else _always, guard.reads if guard else {}
        self._functions: dict[Aliases, Function] = {}
        self._others: dict[Hashable, Variant] = {}

    def load(self, aliases: Aliases) -> Function:
        function: Function = imported("cutile.runtime.launch.loader").function_for(in_place(self.ir, aliases))
        return function

    def function(self, aliases: Aliases) -> Function:
        if aliases not in self._functions:
            self._functions[aliases] = _with_signed_scalars(self.load(aliases), self.ir)
        return self._functions[aliases]

    @functools.cached_property
    def _profile(self) -> Profile:
        profile: Profile = imported("cutile.lowering.cost.profile").Profile(self.ir)
        return profile

    def work(self, call: Call) -> Work:
        return self._profile.work(all_extents(self.ir, call.extents), call.values)

    def fitted(self, call: Call) -> Variant:
        """Itself, or one that differs in the fields whose best values depend on a call's extents."""
        level = block_level(self.ir)
        if level is None or "cluster" in self.ir.attributes or all(op.name != "tile.walk" for op in level.body.walk()):
            return self
        counts = tiles_along(level, all_extents(self.ir, call.extents))
        own, room = self._clustered(call, level, counts), processors(call.device())
        if math.prod(counts.values()) <= room or not self._may_coarsen(level):
            return own
        search = imported("cutile.lowering.cost.search")
        if (tiles := search.coarsening(own.work(call))) is None:
            return own
        coarse = self._with("coarsen", tiles, "this call's tiles are coarsened, to take some load off the L2")
        try:
            coarse = coarse._clustered(call, level, {axis: -(-n // tiles.get(axis, 1)) for axis, n in counts.items()})
            is_faster = search.is_clearly_faster(coarse.work(call), own.work(call), room)
        except TileError:  # the pair does not suit the kernel
            return own
        return coarse if is_faster and coarse._depth >= _LEAST_DEPTH else own

    @functools.cached_property
    def _depth(self) -> int:
        return int(imported("cutile.lowering.cost.profile").largest_rings_depth(self.ir))

    def _may_coarsen(self, level: Op) -> bool:
        """That takes products, small matrices for tiles, and a free schedule. This rules most calls out unlowered."""
        sides = [size for size in level["tiles"].values() if size > 1]
        scheduled = [self.ir, *(op for op in level.body.walk() if op.name == "tile.walk")]
        asked = {name for op in scheduled for name in op.attributes if op is self.ir or name in WALK_FIELDS}
        if len(sides) != 2 or math.prod(sides) > _SMALL_TILE or not asked.isdisjoint(FIELDS):
            return False
        return any(op.name == "tile.dot" for op in level.body.walk())

    def _clustered(self, call: Call, level: Op, counts: dict[str, int]) -> Variant:
        """Itself, unless its default cluster's spare blocks cost too much. That is a pair along a large axis."""
        spare = [axis for axis, count in counts.items() if count % 2 or axis == level.get("runs")]
        if all(axes_of(self.ir)[axis].size != "large" for axis in spare):
            return self
        cluster = imported("cutile.lowering.cost.search").better_cluster(self.work(call), processors(call.device()))
        why = "this call has a cluster of its own choosing, as the default one's spare blocks would cost it a wave"
        return self if cluster is None else self._with("cluster", cluster, why)

    def _with(self, field: str, counts: dict[str, int], why: str) -> Variant:
        if (key := (field, *counts.items())) not in self._others:
            ir = self.ir.clone()
            ir.attributes |= {field: counts, "notes": (*ir.get("notes", ()), why)}
            self._others[key] = Variant(ir)
        return self._others[key]
