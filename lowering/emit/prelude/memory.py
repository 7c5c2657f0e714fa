"""The accesses that threads make to global and shared memory."""

import math

import cutlass
from cutlass import Boolean, Int32, Int64, Numeric, Uint8, Uint16, Uint32, cute

from cutile.lowering.emit.prelude.arithmetic import execute, ptx, quotient
from cutile.lowering.emit.prelude.tiles import registers, viewed


def offset(tensor: cute.Tensor, *index: Numeric) -> Int64:
    """In bytes, and in 64 bits."""
    size = max(tensor.element_type.width // 8, 1)
    return sum((Int64(i) * Int64(stride) for i, stride in zip(index, tensor.stride, strict=False)), Int64(0)) * size


def address(tensor: cute.Tensor, *index: Numeric) -> Int64:
    return tensor.iterator.toint() + offset(tensor, *index)


def shared_memory() -> cute.Pointer:
    """The detour through a register keeps ptxas from working the address out again at each use."""
    start = cute.arch.make_warp_uniform(cute.arch.get_dyn_smem(Uint8, 1024).toint())
    return cute.make_ptr(Uint8, start, cutlass.AddressSpace.smem, assumed_align=1024)


def aligned(start: cute.Pointer, offset: Int32, multiple: int) -> cute.Pointer:
    return start + cute.assume(offset, divby=multiple)


def swizzle(place: Numeric, span: int) -> Numeric:
    """Permutes the 16-byte pieces of a row of `span` bytes, as TMA and wgmma do."""
    return place ^ (place >> 3 & (span - 16))


def swizzle_sum(x: Numeric, y: Numeric, span: int) -> Numeric:
    """The swizzle of the sum of two places that share no bit."""
    moved = swizzle(y, span)
    return (swizzle(x, span) ^ (moved & (span - 16))) + (moved & ~(span - 16))


def units(tile: cute.Tensor, first: Int32, count: int) -> tuple[cute.Tensor, Int32, int, str]:
    """Some registers of a tile as the units that one access moves: a view, the first unit, how many, and their type."""
    size = tile.element_type.width // 8
    unit = min(size * count, 4)
    view = viewed(tile, {1: Uint8, 2: Uint16, 4: Uint32}[unit])
    return view, first * size // unit, size * count // unit, f"u{8 * unit}"


def load(
    tile: cute.Tensor, first: Int32, count: int, space: str, place: Numeric, enabled: Boolean | bool = True
) -> None:
    """Fills `count` registers with one access, or with zeros if it is not enabled.

    Global loads are not `.nc`: the kernel before this one may still be writing when this one starts.
    """
    view, start, n, unit = units(tile, first, count)
    kind, names = Uint32 if unit == "u32" else Uint16, [f"{{$w{i}}}" for i in range(n)]
    code = f"ld.{space}{f'.v{n}' if n > 1 else ''}.{unit} {{ {', '.join(names)} }}, [{{$r0}}];"
    arguments = [place]
    if enabled is not True:
        zeros = " ".join(f"mov.b{kind.width} {name}, 0;" for name in names)
        guard = f".reg .pred p; .reg .b64 a; setp.ne.u32 p, {{$r1}}, 0; mov.b64 a, {{$r0}}; {zeros}"
        code = f"{{ {guard} @p {code.replace('{$r0}', 'a')} }}"
        arguments.append(Uint32(enabled))
    values = cute.arch.inline_ptx(code, write_only_types=[kind] * n, read_only_args=arguments)
    for i, value in enumerate(values if n > 1 else [values]):
        view[start + i] = view.element_type(value)


def store(
    tile: cute.Tensor, first: Int32, count: int, space: str, place: Numeric, enabled: Boolean | bool = True
) -> None:
    view, start, n, unit = units(tile, first, count)
    values = [(Uint32 if unit == "u32" else Uint16)(view[start + i]) for i in range(n)]
    names = ", ".join(f"{{$r{i + 1}}}" for i in range(n))
    execute(f"st.{space}{f'.v{n}' if n > 1 else ''}.{unit} [{{$r0}}], {{ {names} }};", [place, *values], enabled)


def add_atomically(value: Numeric, kind: str, place: Numeric, enabled: Boolean | bool) -> None:
    bits = value.bitcast(Uint16) if value.width == 16 else value
    execute(f"red.relaxed.gpu.global.add.{kind} [{{$r0}}], {{$r1}};", [place, bits], enabled)


def in_block(place: Numeric, rank: Int32) -> Numeric:
    """Where a place in this block's shared memory is in another block of the cluster."""
    return ptx("mapa.shared::cluster.u32 {$w0}, {$r0}, {$r1};", Int32, place, Int32(rank))


def store_matrices(tile: cute.Tensor, first: Int32, place: Numeric, turned: bool) -> None:
    words = viewed(tile, Uint32)
    code = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * turned}.shared.b16" + " [{$r0}], { {$r1}, {$r2}, {$r3}, {$r4} };"
    execute(code, [place, *(words[first // 2 + i] for i in range(4))])


def copy_async(to: Int32, source: Int64, size: int, valid: Int32) -> None:
    """Copies the first `valid` of `size` bytes, and zeros the rest."""
    cache = "cg" if size == 16 else "ca"
    execute(f"cp.async.{cache}.shared.global [{{$r0}}], [{{$r1}}], {size}, {{$r2}};", [to, source, Int32(valid)])


def copy_bulk(to: Int32, source: Int64, size: int, barrier: cute.Pointer) -> None:
    code = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [{$r0}], [{$r1}], {$r2}, [{$r3}];"
    execute(code, [to, source, Int32(size), barrier.toint()])


def carve(
    workspace: cute.Tensor, used: Int64, kind: type[Numeric], slots: Int32, *shape: int
) -> tuple[cute.Tensor, Int64]:
    """A tensor in the workspace, and the bytes needed with it. The first 64th of a workspace is its counters."""
    strides = [math.prod(shape[dim:]) for dim in range(len(shape) + 1)]
    start = workspace.iterator.toint() + quotient(Int64(workspace.shape[0]), Int64(64)) + used
    layout = cute.make_layout((slots, *shape), stride=tuple(strides))
    size = -(-strides[0] * kind.width // 2048) * 256
    return cute.make_tensor(cute.make_ptr(kind, start, cutlass.AddressSpace.gmem), layout), used + Int64(slots) * size


def count_in(
    workspace: cute.Tensor, slot: Int32, parts: Int32, leads: Boolean, barrier: Int32, threads: int
) -> Boolean:
    """Whether this team is the last of `parts` at a counter, which then wraps to zero."""
    code = (
        "{ .reg .pred p, last; .reg .u32 seen, most; setp.ne.u32 p, {$r2}, 0; sub.u32 most, {$r1}, 1; mov.u32 seen, 0;"
        " @p atom.acq_rel.gpu.global.inc.u32 seen, [{$r0}], most;"
        " setp.eq.u32 last, seen, most; bar.red.or.pred last, {$r3}, {$r4}, last; selp.u32 {$w0}, 1, 0, last; }"
    )
    arguments = [workspace.iterator.toint() + Int64(slot) * 4, parts, Uint32(leads), barrier, Int32(threads)]
    return (
        cute.arch.make_warp_uniform(cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=arguments)) != 0
    )


def column_of_bytes(rows: cute.Tensor, column: Int32) -> cute.Tensor:
    """One byte of each of 16 words, as four words."""
    words, line = viewed(rows, Uint32), registers(4, Uint32)
    pick, code = Uint32(column * 0x11 + 0x40), "prmt.b32 {$w0}, {$r0}, {$r1}, {$r2};"
    for i in range(4):
        low, high = (ptx(code, Uint32, words[4 * i + j], words[4 * i + j + 1], pick) for j in (0, 2))
        line[i] = ptx(code, Uint32, low, high, Uint32(0x5410))
    return line
