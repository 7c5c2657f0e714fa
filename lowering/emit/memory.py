"""Translates the accesses that threads make to global and shared memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

from cutile.grammar.dialects.stage import Access, view_offset
from cutile.grammar.layout import Digit, Layout
from cutile.grammar.nodes import Op, Value, axes_of
from cutile.grammar.types import BufferType
from cutile.lowering.analysis.ir import constant_of
from cutile.lowering.emit.writer import Writer, digit_of, grouped, kind, place, times, total, translates
from cutile.lowering.target import HOPPER, WARP, alignment, footprint
from cutile.lowering.to_layout.algebra import by_warp, fragment_axes, layout_of

_ADDED_AS = {"i32": "s32", "i64": "u64", "f16": "noftz.f16", "bf16": "noftz.bf16"}


def byte_offset(type: BufferType, at: Mapping[str, str]) -> str:
    """Where an element is in a buffer, before the swizzle."""
    stride, terms = type.panel * type.dtype.size + HOPPER.vector_bytes * type.padded, list[str]()
    for axis, size in reversed(type.shape[:-1]):
        terms.insert(0, times(at[axis], stride))
        stride *= size
    column, width = (at[type.shape[-1][0]], type.shape[-1][1]) if type.shape else ("0", 1)
    if column.isdigit():
        return total(*terms, str(int(column) // type.panel * stride + int(column) % type.panel * type.dtype.size))
    if width > type.panel:
        terms.insert(0, times(digit_of(grouped(column), type.panel, width // type.panel, width), stride))
        column = digit_of(grouped(column), 1, type.panel, width)
    return total(*terms, times(column, type.dtype.size))


def shared_address(w: Writer, buffer: Value, at: Mapping[str, str]) -> str:
    offset, span = byte_offset(buffer.buffer, at), buffer.buffer.swizzle
    return total(
        f"{grouped(w[buffer])}.toint()", f"swizzle({offset}, {span})" if span > HOPPER.vector_bytes else offset
    )


def _own_address(w: Writer, buffer: Value, layout: Layout, offsets: Sequence[Value] = (), flip: str = "") -> str:
    """Where a thread's element is. If it and the register set different bits, the register's swizzle is a constant.

    The bits to `flip` are the thread's own, so they are flipped before that constant is added, and one sum serves many.
    """
    type, sizes = buffer.buffer, [digit.size for digit in layout.threads + layout.registers]
    own = {axis: w.thread_place(layout, axis) for axis in type.sizes}
    step = {axis: w.register_place(axis) for axis in type.sizes}
    binary = all(size.bit_count() == 1 for size in [*sizes, *type.sizes.values()])
    if binary and type.swizzle > HOPPER.vector_bytes and all(constant_of(offset) == 0 for offset in offsets):
        parts = f"{_flipped(byte_offset(type, own), flip)}, {byte_offset(type, step)}"
        return f"{grouped(w[buffer])}.toint() + swizzle_sum({parts}, {type.swizzle})"
    starts = dict(zip(type.sizes, (w.element(x) if x.tile.shape else w.number(x) for x in offsets), strict=False))
    at = {axis: total(starts.get(axis, ""), own[axis], step[axis]) for axis in type.sizes}
    return _flipped(shared_address(w, buffer, at), flip)


def _flipped(place: str, bits: str) -> str:
    return f"({place}) ^ ({bits})" if bits else place


def pointer(w: Writer, buffer: Value, offset: str, multiple: int) -> str:
    return total(w[buffer], offset) if offset.isdigit() else f"aligned({w[buffer]}, {offset}, {multiple})"


@translates("hopper.shared")
def _shared(w: Writer, op: Op) -> None:
    w.assign(op.result, total("shared", str(op["offset"])))


@translates("stage.slot")
def _slot(w: Writer, op: Op) -> None:
    (buffer, index), type = op.operands, op.result.buffer
    w.define(op.result, pointer(w, buffer, times(w.number(index), footprint(type)), alignment(type)))


@translates("stage.view")
def _view(w: Writer, op: Op) -> None:
    if offset := view_offset(op):
        w.define(op.result, total(w[op.operands[0]], str(offset)))
    else:
        w.names[op.result] = w[op.operands[0]]


@translates("stage.scatter")
@translates("hopper.read", "hopper.write", "stage.lookup")
def _shared_access(w: Writer, op: Op) -> None:
    tile, buffer, *offsets = op.results + op.operands
    if op.get("ldmatrix"):
        return _matrices(w, f"load_matrices({w.allocate(tile)}", buffer, layout_of(tile))
    layout, vector = w.layout_of(tile), op["vector"]
    registers = w.allocate(tile) if op.results else w.registers(tile)
    with w.each_register(layout, vector) as r:
        flip = "(thread & 4) << 4" if op.get("staggered") else ""
        address = w.assign("place", _own_address(w, buffer, layout, offsets, flip))
        first = " & ".join(w.is_first_replica(layout)) or "True"
        if op.name == "stage.scatter":
            first = f"below({w.element(offsets[-1])}, {buffer.buffer.shape[-1][1]}) & {first}".removesuffix(" & True")
        if op.results:
            w.line(f'load(units({registers}, {r}, {vector}), "shared", {address})')
        elif op.get("staggered"):
            w.line(f"store_staggered({registers}, {r}, {address}, thread)")
        elif "blocks" in op.attributes:
            with w.unrolled(op["blocks"], counter="rank"):
                w.line(
                    f'store(units({registers}, {r}, {vector}), "shared::cluster", in_block({address}, rank), {first})'
                )
        else:
            w.line(f'store(units({registers}, {r}, {vector}), "shared", {address}, {first})')


@translates("stage.combine")
def _combine(w: Writer, op: Op) -> None:
    (value, buffer, places), by = op.operands, op["by"]
    how = f"{by}.{'b' if by in ('and', 'or', 'xor') else 's' if value.dtype.kind == 'int' else 'u'}32"
    layout, old = w.layout_of(value), w.allocate(op.result) if op.results else ""
    with w.each_register(layout) as r:
        place, ((axis, size),) = w.element(places), buffer.buffer.shape
        enabled = " & ".join([f"below({place}, {size})", *w.is_first_replica(layout)])
        arguments = f"{w.element(value)}, {shared_address(w, buffer, {axis: place})}, {enabled}"
        call = f'atomic("{how}", {arguments}, fetches={bool(old)}, space="cta.shared")'
        w.line(f"{old}[{r}] = {call}" if old else call)


@translates("hopper.stmatrix")
def _stmatrix(w: Writer, op: Op) -> None:
    _matrices(w, f"store_matrices({w[op.operands[0]]}", op.operands[1], layout_of(op.operands[0]))


def _matrices(w: Writer, call: str, buffer: Value, layout: Layout) -> None:
    """Completes a call that moves 16 by 16 elements a warp, for which each lane gives the place of one row."""
    rows, columns = fragment_axes(layout) or ("", "")
    turned = buffer.buffer.shape[-1][0] == rows
    lane = {rows: "(thread & 8)" if turned else "(thread & 15)", columns: "(thread & 7)" if turned else ""}
    warps = by_warp(layout.threads)[1]
    warp = {axis: place([Digit(WARP), *warps], "thread", axis, w.threads) for axis in (rows, columns)}
    with w.each_register(layout, 8):
        row = w.assign("row", total(warp[rows], lane[rows], w.register_place(rows)))
        column = w.assign("column", total(warp[columns], "(thread >> 1 & 8)", lane[columns], w.register_place(columns)))
        w.line(f"{call}, r, {shared_address(w, buffer, {rows: row, columns: column})}, {turned})")


def _extent(w: Writer, tensor: Value, number: int) -> str:
    dim = tensor.tensor.dims[number]
    return w.extents[dim] if isinstance(dim, str) else f"{w[tensor]}.shape[{number}]"


def bounds_checks(
    w: Writer, access: Access, index: list[str], at: Mapping[str, str], checked: bool = True
) -> list[str]:
    """That an element lies within the array, and within the limits."""
    inside = [f"below({i}, {_extent(w, access.tensor, number)})" for number, i in enumerate(index) if checked]
    return inside + [f"({at[axis]} < {w[count]})" for axis, count in access.counts.items()]


@translates("hopper.load", "hopper.store", "hopper.gather", "stage.atomic")
def _global_access(w: Writer, op: Op) -> None:
    """The thread's part of the address is worked out once. Each register adds constant multiples of the strides."""
    if op.get("interleaved"):
        return _interleaved_access(w, op)
    access, tile, vector = Access.of(op), (op.results + op.operands)[0], op.get("vector", 1)
    layout, tensor = op.get("layout") or w.layout_of(tile), w[access.tensor]
    dims, sides = list(zip(access.indices, access.axes, strict=True)), [*layout.shape, *access.counts]
    registers = "" if op.name == "hopper.gather" else w.allocate(tile) if op.results else w.registers(tile)
    mine = [total("" if index.tile.shape else w[index], w.thread_place(layout, axis)) for index, axis in dims]
    mine = [start if start.isidentifier() or start == "0" else w.assign("index", start) for start in mine]
    base = w.assign("base", f"address({', '.join([tensor, *mine])})")
    with w.each_register(layout, vector) as r:
        steps = [total(w.element(index) if index.tile.shape else "", w.register_place(axis)) for index, axis in dims]
        at = {axis: total(w.thread_place(layout, axis), w.register_place(axis)) for axis in sides}
        index = [total(*pair) for pair in zip(mine, steps, strict=True)]
        conditions = bounds_checks(w, access, index, at, op.get("checked", True))
        replica = w.is_first_replica(layout) if op.name in ("hopper.store", "stage.atomic") else []
        enabled = w.assign("enabled", " & ".join(conditions + replica)) if conditions + replica else "True"
        address = f"{base} + offset({', '.join([tensor, *steps])})"
        if op.name == "hopper.gather":
            wanted = [f"({at[axis]} < {w[count]})" for axis, count in access.counts.items() if axis == op.get("unread")]
            wanted += w.is_first_replica(layout)
            with w.indented(f"if {' & '.join(wanted)}:") if wanted else nullcontext():
                start_copy(w, op, at, _own_address(w, op.operands[0], layout), address, enabled)
        elif access.tensor.tensor.access == "accumulate":
            w.line(_atomic(w, op, registers, r, f"{address}, {enabled}"))
        else:
            verb = "load" if op.results else "store"
            w.line(f'{verb}(units({registers}, {r}, {vector}), "global", {address}, {enabled})')


def _atomic(w: Writer, op: Op, registers: str, r: str, where: str) -> str:
    (value, tensor, *_), vector = op.operands, op.get("vector", 1)
    by, name = tensor.tensor.op, _ADDED_AS.get(value.dtype.name, value.dtype.name)
    how = f"add.{name}" if by == "add" else f"{by}.b{8 * value.dtype.size}"
    call = f'keep_extreme("{by}"' if by in ("max", "min") else f'atomic("{how}"'
    if op.results:
        return f"{registers}[{r}] = {call}, {w.element(value)}, {where})"
    if by != "add":
        return f"{call}, {w.element(value)}, {where}, fetches=False)"
    pairs = "x2" * (value.dtype.size == 2 <= vector)
    return f'add_atomically(units({registers}, {r}, {vector}), "{name}{pairs}", {where})'


def _interleaved_access(w: Writer, op: Op) -> None:
    access, tile, vector = Access.of(op), (op.results + op.operands)[0], op["vector"]
    layout, size = layout_of(tile), tile.dtype.size
    registers = w.allocate(tile) if op.results else w.registers(tile)
    own = times(digit_of("thread", 1, layout.thread_count, w.threads), vector * size)
    base = w.assign("base", f"address({w[access.tensor]}, {w[access.indices[0]]}) + Int64({own})")
    with w.each_register(layout, vector) as r:
        address = f"{base} + Int64({times(r, layout.thread_count * size)})"
        w.line(f'{"load" if op.results else "store"}(units({registers}, {r}, {vector}), "global", {address})')


def start_copy(w: Writer, op: Op, at: Mapping[str, str], to: str, source: str, enabled: str) -> None:
    access, vector, size = Access.of(op), op["vector"], op.operands[0].dtype.size
    if enabled == "True":
        return w.line(f"copy_async({to}, {source}, {vector * size}, {vector * size})")
    unit = access.unit_axis or ""
    dim = access.axes.index(unit)
    index, wide = access.indices[dim], kind(access.indices[dim].dtype)
    valid = (
        f"Int32(minimum({wide}({vector}), {wide}({_extent(w, access.tensor, dim)}) - ({total(w[index], at[unit])})))"
    )
    if unit in access.counts:
        valid = f"minimum({valid}, {grouped(w[access.counts[unit]])} - {at[unit]})"
    valid = w.assign("valid", f"where({enabled}, {valid} * {size}, Int32(0))")
    w.line(f"copy_async({to}, {source}, {vector * size}, {valid})")


@translates("stage.workspace")
def _workspace(w: Writer, op: Op) -> None:
    tensor, axes = op.result.tensor, axes_of(w.kernel)
    shape = "".join(f", {axes[dim].extent}" for dim in tensor.dims if isinstance(dim, str))
    w.names[op.result] = name = w.fresh(w.hints[op.result])
    w.line(f"{name}, needed = carve(workspace, needed, {kind(tensor.dtype)}, {w[op.operands[0]]}{shape})")


@translates("hopper.count")
def _count(w: Writer, op: Op) -> None:
    number, slot, parts = (w[operand] for operand in op.operands)
    leads = f"{digit_of('thread', 1, op['threads'], w.threads)} == 0"
    w.assign(op.result, f"count_in(workspace, {slot}, {parts}, {leads}, {number}, {op['threads']})")
