"""Which loads, stores and trip counts depend on a block's place in the grid of tiles."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from cutile.grammar.dialects.stage import Access
from cutile.grammar.nodes import Op, Value, schedule_of
from cutile.grammar.types import BufferType
from cutile.lowering.analysis.integers import trend
from cutile.lowering.analysis.ir import enclosing, find, made_by
from cutile.lowering.analysis.rings import sources_of
from cutile.lowering.analysis.uses import ancestry


class Grid:
    """The `stage.level` of a kernel, and the staged operands inside it."""

    def __init__(self, kernel: Op) -> None:
        self.level = find(kernel, "stage.level")[0]
        self.axes: tuple[str, ...] = self.level["axes"]
        self.positions = dict(zip(self.axes, self.level.body.arguments, strict=True))
        self.run = next(iter(find(self.level, "stage.run")), None)
        self.paths = enclosing(self.level)
        self.takes = find(self.level, "stage.take", "stage.put")
        self.sources: dict[Op, BufferType] = {op: op["buffer"] for take in self.takes for op in sources_of(take)}
        around = dict.fromkeys(op for take in self.takes for op in self.paths[take] if op.name != "stage.level")
        self.control = [bound for op in around for bound in op.operands[:2]]  # decides how often the rings turn
        self.work = [bound for op in around if not op.get("even") for bound in op.operands[:2]]  # and how unevenly

    @property
    def packed(self) -> Op | None:
        """The level's `stage.run`, if its tiles are dealt so that a cluster's lie in one run."""
        return self.run if self.run and self.run.get("packed") else None

    def varying(self, values: Iterable[Value]) -> list[str]:
        """The axes along which some of `values` may differ from block to block."""
        return self._axes_among(ancestry(values))

    def varying_in_run(self, values: Iterable[Value]) -> list[str]:
        """The same for blocks whose tiles lie in one run."""
        sources = ancestry(values, "stage.run")
        return self._axes_among(
            sources | {self.run.operands[1]} if self.run and self.run.results[1] in sources else sources
        )

    def varying_in_cluster(self, values: Iterable[Value]) -> list[str]:
        return self.varying_in_run(values) if self.packed else self.varying(values)

    def _axes_among(self, sources: set[Value]) -> list[str]:
        return [axis for axis, position in self.positions.items() if position in sources]

    def reused_bytes(self, axis: str) -> int:
        """What neighbours along an axis both load, if they lie in one run."""
        return sum(x.bytes for op, x in self.sources.items() if axis not in self.varying_in_run(op.operands))

    def trend(self, axis: str) -> int:
        """Whether blocks take more steps along an axis (1), fewer (-1), or about as many (0)."""
        loops = {op for take in self.takes for op in self.paths[take] if op.name == "stage.for"}
        change = sum(trend(loop.operands[1], self.positions[axis]) for loop in loops)
        return max(min(change, 1), -1)

    def is_walked(self, source: Op) -> bool:
        takes = [take for take in self.takes if source.result in take.operands]
        return any(op.name == "stage.for" for take in takes for op in self.paths[take])

    def depends_on_data(self) -> bool:
        reading = ("stage.load",) if self.packed else ("stage.load", "stage.run")
        return any(made_by(value, *reading) for value in ancestry(self.work))

    def shared_along(self, axis: str, cluster: Mapping[str, int]) -> list[Op]:
        """The sources that a cluster's blocks along one of its axes can fetch a part of each, and multicast."""
        return [
            source
            for source, buffer in self.sources.items()
            if source.get("delivery") == "tma"
            and len(buffer.shape) == 2
            and "piece" not in source.attributes
            and axis not in self.varying_in_cluster([*source.operands, *self._overrun_tests(source)])
            and buffer.shape[0][1] % (8 * math.prod(cluster[x] for x in {axis, *source.get("multicast", ())})) == 0
        ]

    def _overrun_tests(self, source: Op) -> list[Value]:
        """What decides whether a source is loaded unshared, as all a slot's limited boxes are if one overruns."""
        mates = [x for take in self.takes if source in sources_of(take) for x in sources_of(take)]
        limited = [Access.of(x) for x in mates if x.get("delivery") == "tma" and Access.of(source).counts]
        starts = [i for x in limited for i, axis in zip(x.indices, x.axes, strict=True) if axis in x.counts]
        return [*starts, *(count for x in limited for count in x.counts.values())]

    def why_no_cluster(self, axis: str) -> str | None:
        if axis not in self.axes:
            return f"the blocks are laid out along {', '.join(self.axes)}, not {axis}"
        if axis in self.varying_in_cluster(self.control):
            return f"blocks along {axis} take different numbers of steps"
        return "the rings of an inner level are not shared" if len(find(self.level, "stage.level")) > 1 else None

    def falls_outside(self, effect: Op, axis: str) -> bool:
        """Whether a store by a block that lies past the grid's end along an axis also lies past the array's."""
        if effect.name != "stage.store":
            return False
        access = Access.of(effect)
        if self.packed and axis == self.packed["axis"]:  # or else past its run's
            return axis in access.counts
        starts = [index for dim, index in zip(access.tensor.tensor.dims, access.indices, strict=True) if dim == axis]
        tiles = [product.operands[0] if (product := made_by(start, "math.mul")) else start for start in starts]
        return self.positions[axis] in tiles


def fixed_blocks(kernel: Op) -> int | None:
    """How many blocks the schedule asks for."""
    return 1 if "block" in kernel.get("sequential", ()) else schedule_of(kernel).blocks
