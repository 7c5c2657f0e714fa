"""Stores what the tensor cores' warps hold through shared memory and TMA, a few columns at a time.

    y = f(acc); stage.store (y, c, ...)
    ->  for each chunk: y = f(chunk of acc); wait for a free buffer; hopper.stmatrix; fence; hopper.tma_store; commit

Each warp stores its own 16 rows, so it waits for no other. The stores drain while the next chunk is computed, and then
under the next tile's products, or the next step's. Into an `accumulate` operand, TMA adds. A tile whose columns are
dealt to several warpgroups is one chunk. Stores share their buffers where they can.

Chunk n uses buffer n % copies, and is a commit group of its own, so it waits until only copies - 1 groups are left. The
first chunk waits for all.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace

from cutile.grammar.dialects.stage import Access
from cutile.grammar.dtypes import BOOL
from cutile.grammar.nodes import Block, Op, Value, axes_of, resolved_of
from cutile.grammar.types import SIZE_CLASSES, BufferType
from cutile.lowering import scratch
from cutile.lowering.analysis.copy_engines import why_no_tma_store
from cutile.lowering.analysis.ir import enclosing, find, is_movable, is_pointwise, is_tile
from cutile.lowering.analysis.shared_memory import RING_ALIGNMENT, deepened, spare_bytes
from cutile.lowering.diagnostics import note
from cutile.lowering.rewrite import Operand, Replacement, Rewriter, rewrite
from cutile.lowering.target import WARP, footprint, rounded_up, swizzled
from cutile.lowering.to_layout.algebra import column_parts, fragment_axes, laid_out, layout_of, resized
from cutile.lowering.transforms.dce import dce

_WARP_ROWS = 16
_PAST_ANY_END = SIZE_CLASSES["large"]
_STAGING_BYTES = 32 * 1024
_PREFETCHED_BYTES = 256  # of a thread's, that are loaded before the first chunk


@dataclass
class _Staging:
    rows: str
    columns: str
    buffer: BufferType
    copies: int
    parts: int  # of the columns, each with warpgroups of its own
    holds_all: bool = False  # a buffer for each chunk of a tile, so that no wait counts the chunks

    @property
    def width(self) -> int:
        return self.buffer.sizes[self.columns]

    @property
    def bytes(self) -> int:
        return footprint(self.buffer) * self.copies

    @property
    def form(self) -> Hashable:
        """What decides which bytes each warp writes."""
        axis, size = self.buffer.shape[0]
        return axis == self.rows, size, self.buffer.bytes, self.buffer.swizzle, self.parts

    @property
    def box_columns(self) -> int:
        own = self.width // self.parts
        return self.buffer.panel if self.buffer.shape[-1][0] == self.columns else own


def tma_store(kernel: Op) -> Op:
    paths = enclosing(kernel)
    stores = [op for op in find(kernel, "stage.store") if is_tile(op.operands[0].type)]
    stores = [op for op in stores if fragment_axes(layout_of(op.operands[0])) and op.operands[1].source is None]
    stores = [op for op in stores if all(outer.name != "stage.team" for outer in paths[op])]
    stores = [op for op in stores if not _is_rare(op, paths[op])]
    alike: defaultdict[Hashable, list[Op]] = defaultdict(list)
    for store in stores:
        if reason := _obstacle(kernel, store):
            note(kernel, f"{store.operands[1].name} is stored from registers, not by TMA: {reason}")
        else:
            alike[_form(store)].append(store)
    (consumers,) = find(kernel, "stage.roles") or find(kernel, "stage.launch")
    with (b := Rewriter.of(kernel)).inside(Block()) as head:
        plans = _plans(b, kernel, list(alike.values()), paths)

    sent: list[tuple[Block, Value | None, int]] = [(head, None, 0)]  # where each store went, and the chunks so far

    def rule(b: Rewriter, op: Op) -> Replacement:
        """A store that follows one through the same buffers goes on round them, if both are sure to go by TMA."""
        if op not in plans:
            return None
        (plan, buffers), is_sure = plans[op], not Access.of(op).counts and not op.get("anywhere")
        block, through, count = sent[-1]
        first = count if is_sure and block is b.block and through is buffers else 0
        count = first + op.operands[0].tile.sizes[plan.columns] // plan.width
        sent.append((b.block, buffers if is_sure else None, count))
        return _store_in_chunks(b, op, plan, buffers, first)

    if plans:
        last = Op("hopper.store_wait", attributes={"pending": 0}, location=consumers.location)
        consumers.body.ops = [*head.ops, *consumers.body.ops, last]
    return dce(rewrite(kernel, rule))


def _form(store: Op) -> Hashable:
    """What is the same for stores that are sure to share their buffers."""
    value, layout = store.operands[0], layout_of(store.operands[0])
    axes = fragment_axes(layout) or ()
    return value.dtype, column_parts(layout), *((layout.shape[x], x == Access.of(store).unit_axis) for x in axes)


def _plans(
    b: Rewriter, kernel: Op, groups: list[list[Op]], paths: dict[Op, tuple[Op, ...]]
) -> dict[Op, tuple[_Staging, Value]]:
    """Each store's chunks and buffers. The groups that run most often choose first."""
    teams, spare = 2 if resolved_of(kernel).pingpong else 1, spare_bytes(kernel)
    plans: dict[Op, tuple[_Staging, Value]] = {}
    depths = [max(sum(op.name == "stage.for" for op in paths[store]) for store in group) for group in groups]
    for depth in sorted(set(depths), reverse=True):
        room = min(spare, _STAGING_BYTES) // (depths.count(depth) * teams)
        for store in (store for group, own in zip(groups, depths, strict=True) if own == depth for store in group):
            name, b.location = store.operands[1].name, store.location
            if shared := next(filter(None, (_beside(store, *other) for other in plans.values())), None):
                plans[store] = shared
            elif plan := _staging(store, room):
                if len(groups) == 1 and resolved_of(kernel).persistent and not find(kernel, "stage.scratch"):
                    _add_copies(kernel, plan, groups[0], spare, teams)
                plans[store] = plan, b.value("stage.scratch", type=plan.buffer, copies=plan.copies, private=True)
                plans[store][1].name = f"{name}_staging"
                spare -= rounded_up(plan.bytes * teams, RING_ALIGNMENT)
            else:
                note(kernel, f"{name} is stored from registers, not by TMA: shared memory is too short")
                continue
            note(kernel, f"{name} is stored by TMA, {plans[store][0].width} columns at a time")
    return plans


def _add_copies(kernel: Op, plan: _Staging, stores: list[Op], spare: int, teams: int) -> None:
    """Up to a buffer for each chunk, from memory that the rings cannot use. The next tile then starts sooner."""
    left = deepened(kernel, spare - rounded_up(plan.bytes * teams, RING_ALIGNMENT))[1] - RING_ALIGNMENT
    chunks = sum(store.operands[0].tile.count for store in stores) // math.prod(plan.buffer.dimensions)
    plan.copies = min(plan.copies + max(left, 0) // (footprint(plan.buffer) * teams), chunks)
    plan.holds_all = plan.copies == chunks


def _beside(store: Op, other: _Staging, buffers: Value) -> tuple[_Staging, Value] | None:
    """How a store can use another's buffers, if each warp would use the same bytes of them. It waits for its own."""
    plan = _staging(store, footprint(other.buffer) * min(other.copies, 2))
    if plan is None or plan.form != other.form:
        return None
    return replace(plan, copies=other.copies, holds_all=other.holds_all), buffers


def _is_rare(store: Op, path: tuple[Op, ...]) -> bool:
    """Whether a store is the copy of another for the steps at an edge, which is not worth a buffer."""
    return bool(store.get("alone")) and any(outer.get("edge") for outer in path)


def _obstacle(kernel: Op, store: Op) -> str | None:
    access, axes = Access.of(store), axes_of(kernel)
    tensor, layout_axes = access.tensor.tensor, fragment_axes(layout_of(store.operands[0])) or ()
    if tensor.delivery not in (None, "tma"):
        return f"its spec asks for {tensor.delivery}"
    adds, stores = tensor.access == "accumulate", [op.operands[1] for op in find(kernel, "stage.store")]
    if tensor.op != "add":
        return f"it accumulates by {tensor.op}"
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


def _store_in_chunks(b: Rewriter, store: Op, plan: _Staging, buffers: Value, first: int) -> list[Value]:
    value, access, width = store.operands[0], Access.of(store), plan.width
    sides = {plan.rows: _WARP_ROWS, plan.columns: plan.box_columns}
    box = BufferType(value.dtype, tuple((axis, sides[axis]) for axis in plan.buffer.sizes), plan.buffer.swizzle)
    to = "add" if access.tensor.tensor.access == "accumulate" else "store"
    map = b.value("hopper.tensor_map", access.tensor, axes=access.axes, box=box, to=to)
    buffers = buffers if buffers.type == plan.buffer else b.value("stage.view", buffers, type=plan.buffer)
    local = set(b.block.ops)
    fits = b.index(b.constant(True, BOOL))
    for axis, count in access.counts.items():
        fits &= b.index(count) >= value.tile.sizes[axis]
    for index in access.indices if store.get("anywhere") else ():
        fits &= b.index(index) >= 0
    access = _past_the_end(b, access) if store.get("astray") else access
    for number, start in enumerate(range(0, value.tile.sizes[plan.columns], width), first):
        chunk = value if plan.parts > 1 else _Chunks(b, local, plan.columns, start, width).of(value)
        part = _shifted(b, access, plan.columns, start)
        b.location = store.location

        def by_tma(chunk: Value = chunk, part: Access = part, number: int = number) -> None:
            if number == 0 or number >= plan.copies:
                b.op("hopper.store_wait", pending=plan.copies - 1 if number else 0)
                b.op("hopper.sync", of="warp")
            _send(b, chunk, b.value("stage.slot", buffers, b.index(number % plan.copies).value), map, part, plan)
            if not plan.holds_all or (number - first + 1) * width == value.tile.sizes[plan.columns]:
                b.op("hopper.store_commit")

        def directly(chunk: Value = chunk, part: Access = part) -> None:
            b.op("stage.store", chunk, *part.operands, **part.attributes)

        b.branch(fits, by_tma, directly)
    return []


def _past_the_end(b: Rewriter, access: Access) -> Access:
    """TMA stores at no negative place. A box that would lie wholly before the array can as well lie after it."""
    pairs = zip(map(b.index, access.indices), access.axes, strict=True)
    return access._replace(indices=tuple((i if axis else (i < 0).where(_PAST_ANY_END, i)).value for i, axis in pairs))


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
