"""How a producer fills the buffers of one slot: by TMA, by cp.async, or through its registers."""

from __future__ import annotations

import math
from dataclasses import dataclass

from cutile.grammar.dialects.stage import Access
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import BufferType
from cutile.lowering import scratch
from cutile.lowering.hardware import BOX_SIDE, aligned_elements, edge_multiple
from cutile.lowering.passes.distribute import rank_along, rank_stride
from cutile.lowering.rewrite import Index, Rewriter


@dataclass
class Fill:
    """A source, and the buffer that it fills."""

    source: Op
    buffer: Value

    @property
    def access(self) -> Access:
        return Access.of(self.source)

    def by_tma(self, b: Rewriter, cluster: dict[str, int], barriers: Value, slot: Value) -> None:
        """Copies this block's share of the boxes that make up the buffer, to all the blocks that need them."""
        type, access, shared = self.buffer.buffer, self.access, self.source.get("multicast", ())
        (rows, _), (columns, width) = type.shape
        sharers, member, blocks = 1, b.index(0), b.index(1)
        first = b.position("block") if shared else b.index(0)
        for axis in shared:
            member, sharers = member + rank_along(b, cluster, axis) * sharers, sharers * cluster[axis]
            first -= rank_along(b, cluster, axis) * rank_stride(cluster, axis)
            blocks *= sum(1 << rank * rank_stride(cluster, axis) for rank in range(cluster[axis]))
        split = columns if width // type.panel % sharers == 0 else rows
        share = type.sizes | {split: type.sizes[split] // sharers}
        tall = next(n for n in range(min(share[rows], BOX_SIDE), 0, -8) if share[rows] % n == 0)
        box = BufferType(type.dtype, ((rows, tall), (columns, type.panel)), type.swizzle)
        map = b.value(
            "hopper.tensor_map", access.tensor, axes=access.axes, box=box, to="multicast" if shared else "load"
        )
        mask = b.math("shl", blocks, first)
        panels = share[columns] // type.panel

        def copy_box(number: Index) -> None:
            at = {rows: number // panels * tall, columns: number % panels * type.panel}
            at[split] += member * share[split]
            indices = [(at[axis] + i).value if axis else i for i, axis in zip(access.indices, access.axes, strict=True)]
            offsets = scratch.offsets(b, self.buffer, at)
            b.op("hopper.tma_load", map, self.buffer, barriers, slot, mask, *indices, *offsets)

        boxes = panels * share[rows] // tall
        b.loop(0, boxes, [], copy_box, unroll=boxes)

    def overruns(self, b: Rewriter) -> Index:
        """Whether TMA, which stops only at the array's edge, would bring data from past the source's limits."""
        access, found = self.access, b.index(b.math("lt", 0, 0))
        for dim, index, axis in zip(access.tensor.tensor.dims, access.indices, access.axes, strict=True):
            if axis in access.counts:
                count = b.index(access.counts[axis])
                short = count < self.buffer.buffer.sizes[axis]
                found |= short & (count + index < b.extent(dim)) if isinstance(dim, str) else short
        return found

    def by_threads(self, b: Rewriter) -> None:
        access, type = self.access, self.buffer.buffer
        run, by = aligned_elements(access, b.axes), self.source["delivery"]
        if by == "sync":
            ragged = access.unit_axis in access.counts
            run = 1 if ragged else math.gcd(run, edge_multiple(access, b.axes))
            if access.unit_axis != type.shape[-1][0]:
                by, run = ("transpose", 4) if type.dtype.size == 1 and run >= 4 else ("sync", 1)
        b.op("hopper.copy", self.buffer, *access.operands, vector=run, by=by, **access.attributes)
