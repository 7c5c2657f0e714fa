"""How the buffers of one slot are filled: by TMA, by bulk copies, by cp.async, or through registers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from cutile.grammar.dialects.stage import Access
from cutile.grammar.dtypes import BOOL
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import BufferType
from cutile.lowering import scratch
from cutile.lowering.analysis.copy_engines import aligned_elements, edge_multiple
from cutile.lowering.analysis.ir import is_tile
from cutile.lowering.positions import rank_along, rank_stride
from cutile.lowering.rewrite import Index, Rewriter
from cutile.lowering.target import HOPPER

_MANY_LINES = 8  # for a thread to copy, from which it pays to test a whole box's bounds at once


@dataclass
class Fill:
    """A source, and the buffer that it fills."""

    source: Op
    buffer: Value

    @property
    def access(self) -> Access:
        return Access.of(self.source)

    @property
    def bytes(self) -> int:
        return math.prod(self.buffer.buffer.sizes.values()) * self.buffer.dtype.size

    def by_tma(self, b: Rewriter, cluster: dict[str, int], barriers: Value, slot: Value) -> None:
        """Copies this block's share of the boxes that make up the buffer, to all the blocks that need them."""
        type, access, (sharers, member, mask) = self.buffer.buffer, self.access, self._sharing(b, cluster)
        *outer, columns = type.sizes
        side = {axis: self.source.get("piece") or type.sizes[axis] for axis in outer} | {columns: type.panel}
        split = next(
            axis for axis in (columns, *outer) if type.sizes[axis] // side[axis] % sharers == 0 or axis in outer
        )
        share = type.sizes | {split: type.sizes[split] // sharers}
        side = {axis: _box_side(min(size, share[axis])) for axis, size in side.items()}
        box, to = BufferType(type.dtype, tuple(side.items()), type.swizzle), "multicast" if sharers > 1 else "load"
        map = b.value("hopper.tensor_map", access.tensor, axes=access.axes, box=box, to=to)
        across, boxes = share[columns] // side[columns], math.prod(share[axis] // side[axis] for axis in side)

        def copy_box(number: Index) -> None:
            row, column = (number // across, number % across) if boxes > across else (b.index(0), number)
            at = {axis: row * side[axis] for axis in outer} | {columns: column * side[columns]}
            at[split] += member * share[split]
            moves = at | {axis: at[axis] % self.source["piece"] for axis in outer if "piece" in self.source.attributes}
            indices = [
                b.value("hopper.pick", i, (at[outer[0]] // self.source["piece"]).value) if is_tile(i.type) else i
                for i in access.indices
            ]
            places = [(moves[axis] + i).value if axis else i for i, axis in zip(indices, access.axes, strict=True)]
            b.op(
                "hopper.tma_load", map, self.buffer, barriers, slot, mask, *places, *scratch.offsets(b, self.buffer, at)
            )

        b.loop(0, boxes, [], lambda number: copy_box(number.named("box")), unroll=min(boxes, 4))

    def _sharing(self, b: Rewriter, cluster: dict[str, int]) -> tuple[int, Index, Value]:
        """How many blocks share the source, this one's number among them, and a bit for the rank of each."""
        shared = [axis for axis in self.source.get("multicast", ()) if axis in cluster]
        sharers, member, blocks = 1, b.index(0), 1
        first = b.position("block") if shared else b.index(0)
        for axis in shared:
            member, sharers = member + rank_along(b, cluster, axis) * sharers, sharers * cluster[axis]
            first -= rank_along(b, cluster, axis) * rank_stride(cluster, axis)
            blocks *= sum(1 << rank * rank_stride(cluster, axis) for rank in range(cluster[axis]))
        return sharers, member, b.math("shl", blocks, first)

    def overruns(self, b: Rewriter) -> Index:
        """Whether TMA, which stops only at the array's edge, would bring data from past the source's limits."""
        access, found = self.access, b.index(b.constant(False, BOOL))
        for dim, index, axis in zip(access.tensor.tensor.dims, access.indices, access.axes, strict=True):
            if axis in access.counts:
                count = b.index(access.counts[axis])
                short = count < self.buffer.buffer.sizes[axis]
                found |= short & (count + index < b.extent(dim)) if isinstance(dim, str) and access.is_box else short
        return found

    def is_inside(self, b: Rewriter) -> Index:
        """Whether all of the box lies inside the array and the limits, so that no line needs a test."""
        access, sizes, found = self.access, self.buffer.buffer.sizes, b.index(b.constant(True, BOOL))
        for number, (index, axis) in enumerate(zip(access.indices, access.axes, strict=True)):
            extent = b.index(b.value("stage.dimension", access.tensor, number=number))
            found &= (b.index(index) >= 0) & (extent - sizes.get(axis or "", 1) >= index)
        for axis, count in access.counts.items():
            found &= b.index(count) >= sizes[axis]
        return found

    def by_threads(self, b: Rewriter, threads: int) -> None:
        if self.source.name == "stage.computed":
            b.op("stage.write", self.source.operands[0], self.buffer, *scratch.offsets(b, self.buffer))
            return
        access, type = self.access, self.buffer.buffer
        run, by = aligned_elements(access, b.axes), "async" if self.source["delivery"] == "async" else "sync"
        run = math.gcd(run, type.sizes[access.unit_axis] if access.unit_axis else 1)
        if layout := self.source.get("layout"):
            attributes = {"vector": run, "layout": layout, "unread": self.source.get("unread"), **access.attributes}
            b.op("hopper.gather", self.buffer, *access.operands, **attributes)
            return
        if by == "sync":
            run = 1 if access.unit_axis in access.counts else math.gcd(run, edge_multiple(access, b.axes))
            if access.unit_axis != type.shape[-1][0]:
                squares = type.dtype.size == 1 and run >= 4 and type.shape[-1][1] % 16 == 0
                by, run = ("transpose", 4) if squares else ("sync", 1)

        def copy(part: Access, checked: bool | None = None) -> None:
            how: dict[str, Any] = {"vector": run, "by": by, "threads": threads, "checked": checked}
            b.op("hopper.copy", self.buffer, *part.operands, **how, **part.attributes)

        if self.source["delivery"] != "bulk" and math.prod(type.sizes.values()) >= _MANY_LINES * run * threads:
            b.branch(self.is_inside(b), lambda: copy(access._replace(counts={}), False), lambda: copy(access))
        else:
            copy(access)


def _box_side(size: int) -> int:
    """The longest piece of a side that a box can have, and that keeps the next one aligned."""
    return size if size <= HOPPER.box_side else next(n for n in (256, 192, 128, 64, 32, 16, 8) if size % n == 0)
