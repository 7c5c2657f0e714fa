"""The accesses that threads make to global and shared memory."""

import math

import cutlass
from cutlass import Boolean, Int32, Int64, Numeric, Uint8, Uint16, Uint32, Uint64, cute

from cutile.lowering.emit.prelude.arithmetic import execute, quotient, where
from cutile.lowering.emit.prelude.tiles import registers, viewed


def offset(tensor: cute.Tensor, *index: Numeric) -> Int64:
    """In bytes, and in 64 bits."""
    size = max(tensor.element_type.width // 8, 1)
    return sum((Int64(i) * Int64(stride) for i, stride in zip(index, tensor.stride, strict=False)), Int64(0)) * size


def address(tensor: cute.Tensor, *index: Numeric) -> Int64:
    return tensor.iterator.toint() + offset(tensor, *index)


def shared_memory() -> cute.Pointer:
    """The detour through a register keeps ptxas from working the address out again at each use."""
    return pointer("shared", cute.arch.make_warp_uniform(cute.arch.get_dyn_smem(Uint8, 1024).toint()), align=1024)


def by_way_of(lane: int, start: cute.Pointer, thread: Int32) -> cute.Pointer:
    """The same place, through a shuffle that hides this from ptxas."""
    return pointer("shared", cute.arch.shuffle_sync(start.toint() + ((thread & 31) ^ lane), lane), align=128)


def aligned(start: cute.Pointer, offset: Int32, multiple: int) -> cute.Pointer:
    return start + cute.assume(offset, divby=multiple)


def swizzle(place: Numeric, span: int) -> Numeric:
    """Permutes the 16-byte pieces of a row of `span` bytes, as TMA and wgmma do."""
    return place ^ (place >> 3 & (span - 16))


def swizzle_sum(x: Numeric, y: Numeric, span: int) -> Numeric:
    """The swizzle of the sum of two places that share no bit."""
    moved = swizzle(y, span)
    return (swizzle(x, span) ^ (moved & (span - 16))) + (moved & ~(span - 16))


def pointer(space: str, place: Numeric, kind: type[Numeric] = Uint8, align: int = 1) -> cute.Pointer:
    return cute.make_ptr(
        kind, place, cutlass.AddressSpace["gmem" if space == "global" else "smem"], assumed_align=align
    )


def units(tile: cute.Tensor, first: Int32, count: int) -> cute.Tensor:
    """Some registers of a tile, as the units of up to 32 bits that one access moves."""
    size = tile.element_type.width // 8
    unit = min(size * count, 4)
    view = viewed(tile, {1: Uint8, 2: Uint16, 4: Uint32}[unit])
    return cute.make_tensor(view.iterator + first * size // unit, size * count // unit)


def load(to: cute.Tensor, space: str, place: Numeric, enabled: Boolean | bool = True) -> None:
    """Fills some units with one access, or with zeros if it is not enabled.

    It is PTX: `cute.arch.load` takes no predicate, and even without one it can lengthen a loop short of registers.
    Global loads are not `.nc`: the kernel before this one may still be writing when this one starts.
    """
    n, unit = cute.size(to), to.element_type
    kind, names, arguments = Uint32 if unit.width == 32 else Uint16, [f"{{$w{i}}}" for i in range(n)], [place]
    code = f"ld.{space}{f'.v{n}' * (n > 1)}.u{unit.width} {{ {', '.join(names)} }}, [{{$r0}}];"
    if enabled is not True:
        zeros = " ".join(f"mov.b{kind.width} {name}, 0;" for name in names)
        guard = f".reg .pred p; .reg .b64 a; setp.ne.u32 p, {{$r1}}, 0; mov.b64 a, {{$r0}}; {zeros}"
        code, arguments = f"{{ {guard} @p {code.replace('{$r0}', 'a')} }}", [place, Uint32(enabled)]
    values = cute.arch.inline_ptx(code, write_only_types=[kind] * n, read_only_args=arguments)
    for i, value in enumerate(values if n > 1 else [values]):
        to[i] = unit(value)


def store(held: cute.Tensor, space: str, place: Numeric, enabled: Boolean | bool = True) -> None:
    """CuTe's stores take no predicate and reach no other block, so those cases are PTX."""
    n, unit = cute.size(held), held.element_type
    if enabled is True and space != "shared::cluster":
        return cute.arch.store(pointer(space, place), held.load() if n > 1 else held[0])  # type: ignore[no-any-return]
    values = [(Uint32 if unit.width == 32 else Uint16)(held[i]) for i in range(n)]
    names = ", ".join(f"{{$r{i + 1}}}" for i in range(n))
    execute(f"st.{space}{f'.v{n}' * (n > 1)}.u{unit.width} [{{$r0}}], {{ {names} }};", [place, *values], enabled)


def store_staggered(tile: cute.Tensor, first: Int32, place: Numeric, thread: Int32) -> None:
    """Stores two words of a product. An odd row's lanes store those 16 columns away, which are 8 registers away."""
    words, pair, odd = viewed(tile, Uint32), registers(2, Uint32), thread & 4
    for i in range(2):
        pair[i] = where(odd != 0, words[(first ^ 8) + i], words[first + i])
    store(pair, "shared", place)


def add_atomically(held: cute.Tensor, kind: str, place: Numeric, enabled: Boolean | bool) -> None:
    """It is PTX for the predicate: a branch around each `cute.arch.red` lengthens a loop, and can make it spill."""
    held = viewed(held, Uint64) if kind.endswith("64") else held
    n, (*modes, name) = cute.size(held), kind.split(".")
    names = ", ".join(f"{{$r{i + 1}}}" for i in range(n))
    form = ".".join([*modes, *[f"v{n}"] * (n > 1), name])
    values = f"{{ {names} }}" if n > 1 else names
    execute(f"red.relaxed.gpu.global.add.{form} [{{$r0}}], {values};", [place, *(held[i] for i in range(n))], enabled)


def atomic(
    how: str, value: Numeric, place: Numeric, enabled: Boolean | bool, fetches: bool = True, space: str = "gpu.global"
) -> Numeric:
    """Combines a value into memory. It gives what was there if it `fetches` and is enabled, and else zero."""
    bits = {16: Uint16, 32: Uint32, 64: Uint64}[value.width]
    if not fetches:
        execute(f"red.relaxed.{space}.{how} [{{$r0}}], {{$r1}};", [place, value.bitcast(bits)], enabled)
        return type(value)(0)
    code = (
        f"{{ .reg .pred p; .reg .b{bits.width} old; setp.ne.u32 p, {{$r2}}, 0; mov.b{bits.width} old, 0;"
        f" @p atom.relaxed.{space}.{how} old, [{{$r0}}], {{$r1}}; mov.b{bits.width} {{$w0}}, old; }}"
    )
    arguments = [place, value.bitcast(bits), Uint32(enabled)]
    return cute.arch.inline_ptx(code, write_only_types=[bits], read_only_args=arguments).bitcast(type(value))


def keep_extreme(by: str, value: Numeric, place: Numeric, enabled: Boolean | bool, fetches: bool = True) -> Numeric:
    """An atomic max or min. Positive floats are ordered as their bits are, and negative ones the other way."""
    kind, width = type(value), value.width
    if not kind.is_float:
        return atomic(f"{by}.{'s' if kind.signed else 'u'}{width}", value, place, enabled, fetches)
    signed, other = Int32 if width == 32 else Int64, "min" if by == "max" else "max"
    winning_nan = signed(2 ** (width - 1) - 1 if by == "max" else -1)
    bits = where(value == value, value.bitcast(signed), winning_nan)
    old = atomic(f"{by}.s{width}", bits, place, (bits >= 0) & enabled, fetches)
    return (old | atomic(f"{other}.u{width}", bits, place, (bits < 0) & enabled, fetches)).bitcast(kind)


def in_block(place: Numeric, rank: Int32) -> Numeric:
    """Where a place in this block's shared memory is in another block of the cluster."""
    return cute.arch.map_dsmem_ptr(pointer("shared", place), rank).toint()


def store_matrices(tile: cute.Tensor, first: Int32, place: Numeric, turned: bool) -> None:
    """A warp writes four 8 by 8 matrices, from eight registers of each lane. Each lane gives the place of one row."""
    atom = cute.make_copy_atom(cute.nvgpu.warp.StMatrix8x8x16bOp(turned, 4), tile.element_type)
    ends = tile.iterator + cute.assume(first, 8), pointer("shared", place, tile.element_type, 16)
    cute.copy(atom, *(cute.make_tensor(end, (8,)) for end in ends))


def load_matrices(tile: cute.Tensor, first: Int32, place: Numeric, turned: bool) -> None:
    """A warp reads four 8 by 8 matrices, into eight registers of each lane. Each lane gives the place of one row."""
    atom = cute.make_copy_atom(cute.nvgpu.warp.LdMatrix8x8x16bOp(turned, 4), tile.element_type)
    ends = pointer("shared", place, tile.element_type, 16), tile.iterator + cute.assume(first, 8)
    cute.copy(atom, *(cute.make_tensor(end, (8,)) for end in ends))


def copy_async(to: Int32, source: Int64, size: int, valid: Int32) -> None:
    """Copies the first `valid` of `size` bytes, and zeros the rest. It is PTX, as CuTe's atom copies all or nothing."""
    cache = "cg" if size == 16 else "ca"
    execute(f"cp.async.{cache}.shared.global [{{$r0}}], [{{$r1}}], {size}, {{$r2}};", [to, source, Int32(valid)])


def copy_bulk(to: Int32, source: Int64, size: int, barrier: cute.Pointer) -> None:
    atom = cute.make_copy_atom(cute.nvgpu.cpasync.CopyBulkG2SOp(), Uint8, num_bits_per_copy=8 * size)
    ends = pointer("global", source, align=16), pointer("shared", to, align=16)
    cute.copy(atom, *(cute.make_tensor(end, (size,)) for end in ends), mbar_ptr=barrier)


def carve(
    workspace: cute.Tensor, used: Int64, kind: type[Numeric], slots: Int32, *shape: int
) -> tuple[cute.Tensor, Int64]:
    """A tensor in the workspace, and the bytes needed with it. The first 64th of a workspace is its counters."""
    strides = [math.prod(shape[dim:]) for dim in range(len(shape) + 1)]
    start = workspace.iterator.toint() + quotient(Int64(workspace.shape[0]), Int64(64)) + used
    layout = cute.make_layout((slots, *shape), stride=tuple(strides))
    size = -(-strides[0] * kind.width // 2048) * 256
    return cute.make_tensor(pointer("global", start, kind, kind.width // 8), layout), used + Int64(slots) * size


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
    pick = Uint32(column * 0x11 + 0x40)
    for i in range(4):
        low, high = (cute.arch.prmt(words[4 * i + j], words[4 * i + j + 1], pick) for j in (0, 2))
        line[i] = cute.arch.prmt(low, high, 0x5410)
    return line
