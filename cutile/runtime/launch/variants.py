"""A kernel's IR for one compile key, with its binaries and what a call of it would cost."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from cutile.common.shelter import imported
from cutile.grammar.dtypes import U64
from cutile.grammar.nodes import Op, axes_of
from cutile.grammar.types import ValueType
from cutile.runtime.binding.aliasing import Aliases, in_place
from cutile.runtime.binding.specialization import Call, all_extents, block_level, tiles_along
from cutile.runtime.launch.occupancy import processors

if TYPE_CHECKING:
    from cutile.language.python_state.guards import Guard
    from cutile.lowering.cost.profile import Profile
    from cutile.lowering.cost.work import Work

Function = Callable[..., None]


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
        self._clustered: dict[tuple[str, ...], Variant] = {}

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
        """Itself or, if its default cluster's spare blocks would cost this call a wave, one with another cluster."""
        if not self._may_have_spare_blocks(call):
            return self
        cluster = imported("cutile.lowering.cost.search").better_cluster(self.work(call), processors(call.device()))
        if cluster is None:
            return self
        if tuple(cluster) not in self._clustered:
            ir = self.ir.clone()
            why = "this call has a cluster of its own choosing, as the default one's spare blocks would cost it a wave"
            ir.attributes |= {"cluster": cluster, "notes": (*ir.get("notes", ()), why)}
            self._clustered[tuple(cluster)] = Variant(ir)
        return self._clustered[tuple(cluster)]

    def _may_have_spare_blocks(self, call: Call) -> bool:
        """A default cluster is a pair of tiles that walk, along a large axis. This rules most calls out unlowered."""
        level = block_level(self.ir)
        if level is None or "cluster" in self.ir.attributes or all(op.name != "tile.walk" for op in level.body.walk()):
            return False
        counts = tiles_along(level, all_extents(self.ir, call.extents))
        return any(count % 2 and axes_of(self.ir)[axis].size == "large" for axis, count in counts.items())
