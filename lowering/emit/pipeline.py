"""Translates the asynchronous ops, and the barriers and fences between them."""

from __future__ import annotations

import math

from cutile.grammar.dtypes import F32, DType
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import BufferType
from cutile.lowering.analysis.ir import find, maker
from cutile.lowering.emit.memory import byte_offset, pointer
from cutile.lowering.emit.writer import Writer, digit_of, total, translates
from cutile.lowering.target import HOPPER, WARP, WARPGROUP, alignment
from cutile.lowering.to_layout.algebra import column_parts, layout_of

_BESIDE_A_SUM = 26  # registers that ptxas wants for a wgmma, and four more if they hold its left operand

# The lines of the ops that need no more than their attributes put in, by the op and its kind.
_STATEMENTS = {
    ("tile.yield", None): [],
    ("hopper.fence", "proxy"): ['cute.arch.fence_proxy("async.shared", space="cta")'],
    ("hopper.fence", "barriers"): ["cute.arch.mbarrier_init_fence()"],
    ("hopper.sync", "warp"): ["cute.arch.sync_warp()"],
    ("hopper.sync", "block"): ["cute.arch.sync_threads()"],
    ("hopper.sync", "cluster"): ["cute.arch.cluster_arrive()", "cute.arch.cluster_wait()"],
    ("hopper.sync", "relaxed"): ["cute.arch.cluster_arrive_relaxed()", "cute.arch.cluster_wait()"],
    ("hopper.depend", None): ["cute.arch.griddepcontrol_wait()", "cute.arch.griddepcontrol_launch_dependents()"],
    ("hopper.registers", "grow"): ["cute.arch.setmaxregister_increase({count})"],
    ("hopper.registers", "shrink"): ["cute.arch.setmaxregister_decrease({count})"],
    ("hopper.store_commit", None): ["cute.arch.cp_async_bulk_commit_group()"],
    ("hopper.store_wait", None): ["cute.arch.cp_async_bulk_wait_group({pending}, read=True)"],
}
_TMA_OPS = {"load": "G2SOp", "multicast": "G2SMulticastOp", "store": "S2GOp", "add": "S2GOp"}


@translates(*(name for name, _ in _STATEMENTS))
def _statement(w: Writer, op: Op) -> None:
    for line in _STATEMENTS[op.name, "relaxed" if op.get("relaxed") else op.get("of", op.get("to"))]:
        w.line(line.format_map(op.attributes))


@translates("hopper.meet")
def _meet(w: Writer, op: Op) -> None:
    function = "barrier" if op["wait"] else "barrier_arrive"
    w.line(f"cute.arch.{function}(barrier_id={w.number(op.operands[0])}, number_of_threads={op['threads']})")


@translates("hopper.barriers")
def _barriers(w: Writer, op: Op) -> None:
    w.assign(op.result, f"barriers(shared + {op['offset']}, {op['count']}, {op['arrivals']}, thread)")


@translates("hopper.cursor")
def _cursor(w: Writer, op: Op) -> None:
    w.names[op.result] = f"{w.fresh(op.result.name + '_slot')}, {w.fresh(op.result.name + '_parity')}"
    w.line(f"{w[op.result]} = Int32(0), Int32({op['parity']})")


@translates("hopper.advance")
def _advance(w: Writer, op: Op) -> None:
    cursor, *count = op.operands
    for result, part in zip(op.results, w[cursor].split(", "), strict=True):
        if w.users[result]:
            w.assign(result, part)
    arguments = ", ".join([w[cursor], str(maker(cursor)["depth"]), *(w[n] for n in count)])
    w.line(f"{w[cursor]} = {'skip' if count else 'advance'}({arguments})")


def _barrier(w: Writer, barriers: Value, slot: Value) -> str:
    return total(w[barriers], w.number(slot))


@translates("hopper.wait")
def _wait(w: Writer, op: Op) -> None:
    w.line(f"cute.arch.mbarrier_wait({_barrier(w, *op.operands[:2])}, {w[op.operands[2]]})")


@translates("hopper.arrive")
def _arrive(w: Writer, op: Op) -> None:
    barrier, size = _barrier(w, *op.operands), {"warp": WARP, "warpgroup": WARPGROUP}.get(op["by"], 1)
    if op["by"] == "copies":
        w.line(f"cute.arch.cp_async_mbarrier_arrive_noinc({barrier})")
    elif "bytes" in op.attributes:
        w.line(f"expect({barrier}, {op['bytes']})")
    elif "blocks" in op.attributes:
        w.line(f"arrive_in_cluster({barrier}, thread & {size - 1}, {op['blocks']})")
    else:
        w.line(f"arrive({barrier}{f', (thread & {size - 1}) == 0' if size > 1 else ''})")


def _dims(map: Op) -> list[int | None]:
    """The tensor's dimensions in the map's order: the box's first. A box of one axis gets a row of no dimension."""
    boxed = [map["axes"].index(axis) for axis, _ in map["box"].shape]
    return [None] * (2 - len(boxed)) + boxed + [dim for dim in reversed(range(len(map["axes"]))) if dim not in boxed]


def _moved_kind(map: Op) -> str:
    """Unless it adds, TMA only moves bits, and a load would round what it took for tf32."""
    dtype: DType = map["box"].dtype
    return dtype.cute if map["to"] == "add" else f"Uint{8 * dtype.size}"


def _geometry(type: BufferType) -> str:
    return f"{math.prod(size for _, size in type.shape[:-1])}, {type.shape[-1][1]}, {type.swizzle}"


@translates("hopper.tensor_map")
def _tensor_map(w: Writer, op: Op) -> None:
    w.names[op.result] = f"{w.fresh(op.result.name)}, {w.fresh(op.operands[0].name + '_coordinates')}"
    operation = f"cpasync.Copy{'Reduce' * (op['to'] == 'add')}BulkTensorTile{_TMA_OPS[op['to']]}()"
    tensor = f"{w[op.operands[0]]}, {_moved_kind(op)}, {tuple(_dims(op))}"
    w.line(f"{w[op.result]} = tensor_map({operation}, {tensor}, ({_geometry(op['box'])}))")


@translates("hopper.prefetch")
def _prefetch(w: Writer, op: Op) -> None:
    w.line(f"cpasync.prefetch_descriptor({w[op.operands[0]].split(', ')[0]})")


@translates("hopper.tma_load", "hopper.tma_store")
def _tma(w: Writer, op: Op) -> None:
    map, buffer, *rest = op.operands
    box, rank, type = maker(map)["box"], len(maker(map)["axes"]), buffer.buffer
    places = rest[-rank - len(type.shape) :]
    offsets = {axis: w.number(offset) for axis, offset in zip(type.sizes, places[rank:], strict=True)}
    start = pointer(w, buffer, byte_offset(type, offsets), alignment(type))
    tile = w.assign("box", f"shared_tile({start}, {_moved_kind(maker(map))}, {_geometry(box)})")
    arguments = [w[map], f"({', '.join('0' if dim is None else w[places[dim]] for dim in _dims(maker(map)))})", tile]
    if op.name == "hopper.tma_load":
        arguments.append(f"tma_bar_ptr={_barrier(w, rest[0], rest[1])}")
        arguments += [f"mcast_mask=Int16({w.number(rest[2])})"] if maker(map)["to"] == "multicast" else []
    w.line(f"tma_copy({', '.join(arguments)})")


def _operand_kind(dtype: DType) -> str:
    return "cutlass.TFloat32" if dtype is F32 else dtype.cute


def _operand(w: Writer, buffer: Value, mma: Op) -> str:
    start = f"by_way_of({mma['afresh']}, {w[buffer]}, thread)" if "afresh" in mma.attributes else w[buffer]
    over, tile = mma["over"], f"shared_tile({start}, {_operand_kind(buffer.dtype)}, {_geometry(buffer.buffer)})"
    return w.assign(f"{w.hints[buffer]}_view", tile if buffer.buffer.shape[-1][0] == over else f"transposed({tile})")


@translates("hopper.wgmma")
def _wgmma(w: Writer, op: Op) -> None:
    (a, b, *addend), sizes = op.operands, op.result.tile.sizes
    result = w.take_over(op.result, addend[0]) if addend else w.allocate(op.result)
    rows, shared = sizes[op["rows"]], isinstance(a.type, BufferType)
    groups = rows // HOPPER.mma_rows * sizes[op["columns"]] // (2 * layout_of(op.result).register_count)
    group, parts = digit_of("warp", 4, groups, None) if groups > 1 else "0", column_parts(layout_of(op.result))
    left, right = _operand(w, a, op) if shared else w[a], _operand(w, b, op)
    held = "" if shared else f", a_kind={_operand_kind(a.dtype)}"
    share = f"({rows}, {group}, {groups // parts}, {parts}, {_width(w.kernel, op, parts)})"
    w.line(f"wgmma({result}, {left}, {right}, {share}, adds={bool(addend) and not op.get('overwrites')}{held})")


def _width(kernel: Op, wgmma: Op, parts: int) -> int:
    """The columns of one instruction. ptxas has it fit the registers that a thread has before any `setmaxnreg`."""
    columns, right = wgmma.result.tile.sizes[wgmma["columns"]] // parts, wgmma.operands[1].buffer
    registers = HOPPER.processor_registers // (find(kernel, "stage.launch")[0]["warps"] * WARP) // 8 * 8
    registers -= _BESIDE_A_SUM + 4 * (not isinstance(wgmma.operands[0].type, BufferType))
    widest = min(HOPPER.mma_columns, 2 * registers)
    unit = max(right.panel if right.shape[-1][0] == wgmma["columns"] else 1, 16 if right.dtype.is_integer else 8)
    if columns <= widest:
        return columns
    if parts > 1:
        message = f"{parts} warpgroups share this product's columns, and have too few registers for {columns} each"
        raise TileError(message, "use fewer warpgroups, or smaller tiles", wgmma.location)
    return max(width for width in range(unit, widest + 1, unit) if columns % width == 0)


@translates("hopper.wgmma_wait")
def _wgmma_wait(w: Writer, op: Op) -> None:
    w.line(f"wg.wait_group({op['pending']})")
    for result, product in zip(op.results, op.operands, strict=True):
        w.line(f"settle({w.take_over(result, product)})")
