"""Stores what the tensor cores' warps hold through shared memory and TMA, a few columns at a time.

    y = f(acc); stage.store (y, c, ...)
    ->  for each chunk: y = f(chunk of acc); wait for a free buffer; hopper.stmatrix; fence; hopper.tma_store; commit

Each warp stores its own 16 rows, so it waits for no other. The stores drain while the next chunk is computed, and then
under the next tile's products, or the next step's. Into an `accumulate` operand, TMA adds. A tile whose columns are
dealt to several warpgroups is one chunk.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from cutile.grammar.dialects.stage import Access
from cutile.grammar.dtypes import BOOL
from cutile.grammar.nodes import Op, Value, axes_of, resolved_of
from cutile.grammar.types import BufferType
from cutile.lowering import scratch
from cutile.lowering.analysis.copy_engines import why_no_tma_store
from cutile.lowering.analysis.ir import enclosing, find, is_movable, is_pointwise, is_tile
from cutile.lowering.analysis.shared_memory import RING_ALIGNMENT, spare_bytes
from cutile.lowering.diagnostics import note
from cutile.lowering.rewrite import Operand, Replacement, Rewriter, rewrite
from cutile.lowering.target import WARP, footprint, rounded_up, swizzled
from cutile.lowering.to_layout.algebra import column_parts, fragment_axes, laid_out, layout_of, resized
from cutile.lowering.transforms.dce import dce

_WARP_ROWS = 16
_STAGING_BYTES = 32 * 1024
_PREFETCHED_BYTES = 256  # of a thread's, that are loaded before the first chunk


@dataclass
class _Staging:
    rows: str
    columns: str
    buffer: BufferType
    copies: int
    parts: int  # of the columns, each with warpgroups of its own

    @property
    def box_columns(self) -> int:
        own = self.buffer.sizes[self.columns] // self.parts
        return self.buffer.panel if self.buffer.shape[-1][0] == self.columns else own


def tma_store(kernel: Op) -> Op:
    paths, plans = enclosing(kernel), {}
    stores = [op for op in find(kernel, "stage.store") if is_tile(op.operands[0].type)]
    stores = [op for op in stores if fragment_axes(layout_of(op.operands[0])) and op.operands[1].source is None]
    stores = [op for op in stores if all(outer.name != "stage.team" for outer in paths[op])]
    stores = [op for op in stores if not _is_rare(op, paths[op])]
    teams = 2 if resolved_of(kernel).pingpong else 1
    spare, depths = spare_bytes(kernel), {op: sum(outer.name == "stage.for" for outer in paths[op]) for op in stores}
    for depth in sorted(set(depths.values()), reverse=True):  # the stores that run most often choose first
        peers = [store for store in stores if depths[store] == depth]
        room = min(spare, _STAGING_BYTES) // (len(peers) * teams)
        for store in peers:
            name, reason = store.operands[1].name, _obstacle(kernel, store)
            if reason is None and (plan := _staging(store, room)):
                plans[store] = plan
                spare -= rounded_up(footprint(plan.buffer) * plan.copies * teams, RING_ALIGNMENT)
                note(kernel, f"{name} is stored by TMA, {plan.buffer.sizes[plan.columns]} columns at a time")
            else:
                note(kernel, f"{name} is stored from registers, not by TMA: {reason or 'shared memory is too short'}")

    def rule(b: Rewriter, op: Op) -> Replacement:
        return _store_in_chunks(b, op, plans[op]) if op in plans else None

    if plans:
        (consumers,) = find(kernel, "stage.roles") or find(kernel, "stage.launch")
        consumers.body.ops.append(Op("hopper.store_wait", attributes={"pending": 0}, location=consumers.location))
    return dce(rewrite(kernel, rule))


def _is_rare(store: Op, path: tuple[Op, ...]) -> bool:
    """Whether a store is the copy of another for the steps at an edge, which is not worth a buffer."""
    return bool(store.get("alone")) and any(outer.get("edge") for outer in path)


def _obstacle(kernel: Op, store: Op) -> str | None:
    access, axes = Access.of(store), axes_of(kernel)
    tensor, layout_axes = access.tensor.tensor, fragment_axes(layout_of(store.operands[0])) or ()
    if tensor.delivery not in (None, "tma"):
        return f"its spec asks for {tensor.delivery}"
    adds, stores = tensor.access == "accumulate", [op.operands[1] for op in find(kernel, "stage.store")]
    if adds and tensor.dtype.size > 4:
        return "its elements have 64 bits"
    if not adds and (tensor.access != "write" or (stores.count(access.tensor) > 1 and not store.get("alone"))):
        return "its other loads or stores must stay in order with this one"
    if not adds and store.get("again"):
        return "later steps may store to the same place"
    if layout_of(store.operands[0]).threads[-1].axis is None:
        return "several warpgroups hold the same rows"
    if not adds and tensor.dtype.size == 4 and tensor.delivery is None and access.unit_axis in layout_axes[1:]:
        return "each quad of lanes fills a sector as it is, and would meet bank conflicts in shared memory"
    return why_no_tma_store(access, axes)


def _staging(store: Op, room: int) -> _Staging | None:
    """The widest chunks for which there is room for two buffers, or else for one."""
    value, axes = store.operands[0], fragment_axes(layout_of(store.operands[0]))
    assert axes is not None
    (rows, columns), sizes, size = axes, value.tile.sizes, value.dtype.size
    parts = column_parts(layout_of(value))
    widths = [math.gcd(span // size, sizes[columns]) for span in (128, 64, 32)] if parts == 1 else [sizes[columns]]
    for copies in (2, 1):
        for width in widths:
            if Access.of(store).unit_axis == columns:
                buffer = swizzled(value.dtype, (rows, sizes[rows]), (columns, width // parts))
                buffer = replace(buffer, shape=((rows, sizes[rows]), (columns, width)))
            else:
                buffer = BufferType(value.dtype, ((columns, width), (rows, sizes[rows])), _WARP_ROWS * size)
            if width >= 8 and buffer.swizzle and footprint(buffer) * copies <= room:
                return _Staging(rows, columns, buffer, min(copies, sizes[columns] // width), parts)
    return None


def _store_in_chunks(b: Rewriter, store: Op, plan: _Staging) -> list[Value]:
    value, access, width = store.operands[0], Access.of(store), plan.buffer.sizes[plan.columns]
    sides = {plan.rows: _WARP_ROWS, plan.columns: plan.box_columns}
    box = BufferType(value.dtype, tuple((axis, sides[axis]) for axis in plan.buffer.sizes), plan.buffer.swizzle)
    to = "add" if access.tensor.tensor.access == "accumulate" else "store"
    map = b.value("hopper.tensor_map", access.tensor, axes=access.axes, box=box, to=to)
    buffers = b.value("stage.scratch", type=plan.buffer, copies=plan.copies, private=True)
    buffers.name, local = f"{access.tensor.name}_staging", set(b.block.ops)
    fits = b.index(b.constant(True, BOOL))
    for axis, count in access.counts.items():
        fits &= b.index(count) >= value.tile.sizes[axis]
    for index in access.indices if store.get("anywhere") else ():
        fits &= b.index(index) >= 0
    for number, start in enumerate(range(0, value.tile.sizes[plan.columns], width)):
        chunk = value if plan.parts > 1 else _Chunks(b, local, plan.columns, start, width).of(value)
        part = _shifted(b, access, plan.columns, start)
        b.location = store.location

        def by_tma(chunk: Value = chunk, part: Access = part, number: int = number) -> None:
            if number == 0 or number >= plan.copies:
                b.op("hopper.store_wait", pending=plan.copies - 1 if number else 0)
                b.op("hopper.sync", of="warp")
            _send(b, chunk, b.value("stage.slot", buffers, b.index(number % plan.copies).value), map, part, plan)

        def directly(chunk: Value = chunk, part: Access = part) -> None:
            b.op("stage.store", chunk, *part.operands, **part.attributes)

        b.branch(fits, by_tma, directly)
    return []


def _send(b: Rewriter, chunk: Value, buffer: Value, map: Value, access: Access, plan: _Staging) -> None:
    if chunk.dtype.size == 2 and chunk.tile.sizes[plan.columns] % 16 == 0:
        b.op("hopper.stmatrix", chunk, buffer)
    else:
        b.op("stage.write", chunk, buffer, *scratch.offsets(b, buffer))
    b.op("hopper.fence", of="proxy")
    b.op("hopper.sync", of="warp")
    warps, own = layout_of(chunk).thread_count // WARP // plan.parts, chunk.tile.sizes[plan.columns] // plan.parts
    rows = range(0, chunk.tile.sizes[plan.rows], warps * _WARP_ROWS)
    for first_row, first_column in itertools.product(rows, range(0, own, plan.box_columns)):
        row = (b.position("warp") % warps * _WARP_ROWS + first_row).named("row")
        column = b.position("warp") // warps % plan.parts * own + first_column
        corner = _shifted(b, _shifted(b, access, plan.rows, row), plan.columns, column).indices
        offsets = scratch.offsets(b, buffer, {plan.rows: row, plan.columns: column})
        b.op("hopper.tma_store", map, buffer, *corner, *offsets)
    b.op("hopper.store_commit")


def _shifted(b: Rewriter, access: Access, axis: str, by: Operand) -> Access:
    indices = [
        b.math("add", i, by) if along == axis else i for i, along in zip(access.indices, access.axes, strict=True)
    ]
    counts = {along: b.math("sub", n, by) if along == axis else n for along, n in access.counts.items()}
    return access._replace(indices=tuple(indices), counts=counts)


class _Chunks:
    """Computes some columns of a tile alone, by redoing on them the pointwise ops that made it."""

    def __init__(self, builder: Rewriter, local: set[Op], axis: str, start: int, width: int) -> None:
        self.b, self.local, self.axis, self.start, self.width = builder, local, axis, start, width
        self.made: dict[Value, Value] = {}

    def of(self, value: Value) -> Value:
        if self.axis not in value.tile.axes:
            return value
        if value not in self.made:
            self.made[value] = self.make(value)
            self.made[value].name = value.name
        return self.made[value]

    def make(self, value: Value) -> Value:
        b, op, layout = self.b, value.source, resized(layout_of(value), self.axis, self.width)
        assert layout is not None
        type = laid_out(value, layout)
        if op and op.name == "tile.iota":
            return b.value("math.add", b.value(op.name, type=type), b.index(self.start).value, type=type)
        if op and (op.name == "tile.full" or (op in self.local and is_pointwise(op))):
            return b.value(op.name, *map(self.of, op.operands), type=type, **op.attributes)
        large = layout_of(value).register_count * value.dtype.size > _PREFETCHED_BYTES
        if op and op.name == "stage.load" and is_movable(op) and Access.of(op).is_box and large:
            return b.value(
                op.name, *_shifted(b, Access.of(op), self.axis, self.start).operands, type=type, **op.attributes
            )
        return b.value("hopper.move", value, type=type, axis=self.axis, offset=self.start)
