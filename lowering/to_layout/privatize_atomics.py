"""Combines a scatter into a short vector of integers in shared memory first, as a histogram or a counting sort needs.

    stage.store (ones, counts, bins)
    ->  own = stage.scratch; stage.combine (ones, own, bins); stage.store (stage.read (own), counts, 0)

Global memory then gets one atomic for each bin, where it would have taken all those on one bin in turn. An element's
old value is its bin's in global memory, combined with its own in shared memory.
"""

from __future__ import annotations

from cutile.grammar.dialects.stage import Access
from cutile.grammar.dtypes import I32, U32
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import BufferType, ValueType
from cutile.lowering import scratch
from cutile.lowering.analysis.ir import find
from cutile.lowering.analysis.reductions import neutral
from cutile.lowering.analysis.shared_memory import spare_bytes, team_counts
from cutile.lowering.analysis.teams import teams
from cutile.lowering.diagnostics import note
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite
from cutile.lowering.target import WARP
from cutile.lowering.transforms.dce import dce


def privatize_atomics(kernel: Op) -> Op:
    b = Rewriter.of(kernel)
    bins = {op: count for op in find(kernel, "stage.store", "stage.atomic") if (count := _bins(b, op))}
    if not bins:
        return kernel
    (launch,), sizes = find(kernel, "stage.launch"), teams(kernel)
    copies, room = team_counts(kernel, sizes, bins), spare_bytes(kernel) // 4 // len(bins)

    def rule(b: Rewriter, op: Op) -> Replacement:
        if op not in bins or not WARP <= sizes[op] <= launch["warps"] * WARP or 8 * bins[op] * copies[op] > room:
            return None
        note(kernel, f"the atomics on {op.operands[1].name} are combined in shared memory first")
        return _privatized(b, op, bins[op])

    return dce(rewrite(kernel, rule))


def _bins(b: Rewriter, op: Op) -> int | None:
    """A power of two that the tensor's length is within, if a tile has at least as many elements."""
    access, tensor = Access.of(op), op.operands[1].tensor
    if tensor.access != "accumulate" or tensor.dtype not in (I32, U32) or access.axes != (None,):
        return None
    if not isinstance(axis := tensor.dims[0], str) or not access.indices[0].tile.shape:
        return None
    bins = max(1 << (b.axes[axis].greatest - 1).bit_length(), WARP)
    return bins if bins <= op.operands[0].tile.count else None


def _privatized(b: Rewriter, op: Op, bins: int) -> list[Value]:
    value, access = op.operands[0], Access.of(op)
    by, axis, index = (
        access.tensor.tensor.op,
        f"{access.tensor.tensor.dims[0]}.bin",
        b.index(access.indices[0]).signed(),
    )
    inside = (index >= 0) & (index < b.extent(str(access.tensor.tensor.dims[0])))
    for along, count in access.counts.items():
        inside &= b.iota(along, value.tile.sizes.get(along, 1)) < count
    places = b.broadcast(inside.where(index.narrowed(), -1).value, value.tile)
    vector, type = ValueType(value.dtype, ((axis, bins),)), BufferType(value.dtype, ((axis, bins),))
    (own,) = scratch.share(b, [(b.constant(neutral(by, value.dtype), vector), type)])
    before = b.op("stage.combine", value, own, places, by=by, fetches=bool(op.results) or None).results
    b.op("stage.sync")
    old = b.op(op.name, scratch.read(b, own, vector), access.tensor, b.index(0).value, axes=(axis,)).results
    if not old:
        return []
    (olds,) = scratch.share(b, [(old[0], type)])
    first = b.value("stage.lookup", olds, b.math("max", places, 0), type=value.type)
    return [b.math("where", inside, b.math(by, first, *before), 0)]
