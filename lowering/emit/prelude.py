"""The helpers that emitted kernels call. This file is never imported: each module gets a copy of those that it uses."""

import math
from collections.abc import Callable

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Numeric, Uint8, Uint16, Uint32, Uint64, cute
from cutlass._mlir.dialects import llvm
from cutlass.cute.nvgpu import OperandMajorMode, cpasync
from cutlass.cute.nvgpu import warpgroup as wg


def ptx(code: str, result: type[Numeric], *arguments: Numeric) -> Numeric:
    return cute.arch.inline_ptx(code, write_only_types=[result], read_only_args=list(arguments), has_side_effects=False)


def where(condition: Boolean, x: Numeric, y: Numeric) -> Numeric:
    return type(x)(cutlass.select_(condition, x, y))


def invert(x: Numeric) -> Numeric:
    return x ^ Boolean(True) if isinstance(x, Boolean) else ~x


def absolute(x: Numeric) -> Numeric:
    return cute.math.abs(x) if type(x).is_float else where(x < 0, -x, x)


def maximum(x: Numeric, y: Numeric) -> Numeric:
    """NaN if either is."""
    if isinstance(x, Float32):
        return cute.arch.fmax(x, y, nan=True)
    return where((x > y) | invert(x == x) if type(x).is_float else x > y, x, y)


def minimum(x: Numeric, y: Numeric) -> Numeric:
    """NaN if either is."""
    if isinstance(x, Float32):
        return cute.arch.fmin(x, y, nan=True)
    return where((x < y) | invert(x == x) if type(x).is_float else x < y, x, y)


def multiply_rounded(x: Numeric, y: Numeric) -> Numeric:
    return ptx("mul.rn.f32 {$w0}, {$r0}, {$r1};", Float32, x, y)


def and_xor(x: Numeric, y: Numeric, z: Numeric) -> Numeric:
    return ptx("lop3.b32 {$w0}, {$r0}, {$r1}, {$r2}, 0x6a;", type(x), x, y, z)


def divide_fast(x: Numeric, y: Numeric) -> Numeric:
    return ptx("div.full.f32 {$w0}, {$r0}, {$r1};", Float32, x, y)


def reciprocal(x: Numeric) -> Numeric:
    return ptx("rcp.approx.ftz.f32 {$w0}, {$r0};", Float32, x)


def exp2(x: Numeric) -> Numeric:
    return cute.math.exp2(x, fastmath=isinstance(x, Float32))


def square_root(x: Numeric) -> Numeric:
    return ptx("sqrt.approx.f32 {$w0}, {$r0};", Float32, x) if isinstance(x, Float32) else cute.math.sqrt(x)


def unsigned(x: Numeric) -> Numeric:
    """By a bitcast, as a conversion would leave an extent signed."""
    return x.bitcast(Uint64 if x.width == 64 else Uint32)


def below(x: Numeric, limit: Numeric) -> Boolean:
    """Whether 0 <= x < limit."""
    wide = Int64 if isinstance(x, Int64) or isinstance(limit, Int64) else Int32
    return unsigned(wide(x)) < unsigned(wide(limit))


def quotient(x: Numeric, y: Numeric) -> Numeric:
    """For an x that is not negative and a positive y."""
    return type(x)(unsigned(x) // unsigned(y))


def modulo(x: Numeric, y: int) -> Numeric:
    return x - quotient(x, Int32(y)) * y


def floor_divide(x: Numeric, y: Numeric) -> Numeric:
    """Rounds down. A divisor of 0 gives 0."""
    kind = type(x)
    awkward = (y == 0) | (y == -1) if kind.signed else y == 0
    return where(awkward, x * y, x // where(awkward, kind(1), y))


def floor_modulo(x: Numeric, y: Numeric) -> Numeric:
    return where(y == 0, y, x - floor_divide(x, y) * y)


def shift_left(x: Numeric, count: Numeric) -> Numeric:
    return where(unsigned(count) < x.width, x << (count & (x.width - 1)), type(x)(0))


def shift_right(x: Numeric, count: Numeric) -> Numeric:
    last = type(x)(x.width - 1)
    return where(unsigned(count) < x.width, x >> (count & last), x >> last >> type(x)(1))


def to_integer(x: Numeric, kind: type[Numeric], least: int, greatest: int) -> Numeric:
    """Truncates and saturates. NaN gives 0."""
    wide = kind if kind.width >= 32 else Int32
    whole = ptx(f"cvt.rzi.{'s' if wide.signed else 'u'}{wide.width}.f{x.width} {{$w0}}, {{$r0}};", wide, x)
    return kind(minimum(maximum(where(x == x, whole, wide(0)), wide(least)), wide(greatest)))


def to_fp8_pair(x: Numeric, y: Numeric, format: str) -> Numeric:
    return ptx(f"cvt.rn.satfinite.{format}x2.f32 {{$w0}}, {{$r1}}, {{$r0}};", Uint16, x, y)


def from_fp8_pair(bytes: Uint16, format: str) -> Numeric:
    return ptx(f"cvt.rn.f16x2.{format}x2 {{$w0}}, {{$r0}};", Uint32, bytes)


def pinned(x: Numeric) -> Numeric:
    """Keeps the compiler from moving what is computed from `x` to an earlier place, such as out of a loop."""
    constraints = "=f,0" if isinstance(x, Float32) else "=r,0"
    return type(x)(llvm.inline_asm(type(x).mlir_type, [x.ir_value()], "", constraints, has_side_effects=True))


def unrolled(*bounds: int) -> Callable[[Callable[[Int32], None]], None]:
    """Runs a function over a range. It is traced once and unrolled by LLVM, like a `for` with `unroll_full`.

    A `for` costs the DSL several times as much to trace, as it carries every tile that its body touches.
    """

    def run(body: Callable[[Int32], None]) -> None:
        for counter in cutlass.for_generate(*bounds, unroll=cutlass.LoopUnroll(full=True)):
            body(counter)
            cutlass.yield_out()

    return run


def registers(count: int, kind: type[Numeric]) -> cute.Tensor:
    return cute.make_rmem_tensor(count, kind)


def filled(count: int, value: Numeric) -> cute.Tensor:
    tile = registers(count, type(value))
    tile.fill(value)
    return tile


def move(to: cute.Tensor, tile: cute.Tensor) -> None:
    to.store(tile.load().to(to.element_type))


def viewed(tile: cute.Tensor, kind: type[Numeric]) -> cute.Tensor:
    """The same registers as another type."""
    count = cute.size(tile) * tile.element_type.width // kind.width
    return cute.make_tensor(cute.recast_ptr(tile.iterator, dtype=kind), count)


def copy_of(tile: cute.Tensor) -> cute.Tensor:
    copy = registers(cute.size(tile), tile.element_type)
    move(copy, tile)
    return copy


def settle(tile: cute.Tensor) -> None:
    """Keeps the uses of a product after the wait that has just covered it."""

    @unrolled(cute.size(tile))
    def _(r: Int32) -> None:
        tile[r] = pinned(tile[r])


def anchor(tile: cute.Tensor) -> None:
    """A side effect that hangs on every register of a tile. If it ever happens, it is a sleep of no time."""
    view = viewed(tile, Uint32)
    words = [view[r] for r in range(cute.size(view))]
    while len(words) > 1:
        three = [word.ir_value() for word in (*words, Uint32(0))[:3]]
        words = [
            *words[3:],
            Uint32(llvm.inline_asm(Uint32.mlir_type, three, "lop3.b32 $0, $1, $2, $3, 0x96;", "=r,r,r,r")),
        ]
    execute("nanosleep.u32 0;", [], words[0] == 1)


def offset(tensor: cute.Tensor, *index: Numeric) -> Int64:
    """In bytes, and in 64 bits."""
    size = max(tensor.element_type.width // 8, 1)
    return sum((Int64(i) * Int64(stride) for i, stride in zip(index, tensor.stride, strict=False)), Int64(0)) * size


def address(tensor: cute.Tensor, *index: Numeric) -> Int64:
    return tensor.iterator.toint() + offset(tensor, *index)


def uniform(x: Numeric) -> Numeric:
    """Tells ptxas that a warp's lanes agree on a number, so that it need not allow for them to branch apart."""
    return cute.arch.shuffle_sync(x, 0)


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


def execute(code: str, arguments: list[Numeric], enabled: Boolean | bool = True) -> None:
    if enabled is not True:
        code = f"{{ .reg .pred p; setp.ne.u32 p, {{$r{len(arguments)}}}, 0; @p {code} }}"
        arguments = [*arguments, Uint32(enabled)]
    cute.arch.inline_ptx(code, read_only_args=arguments)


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
        " @p fence.acq_rel.gpu; @p atom.relaxed.gpu.global.inc.u32 seen, [{$r0}], most; @p fence.acq_rel.gpu;"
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


def barriers(start: cute.Pointer, count: int, arrivals: int, thread: Int32) -> cute.Pointer:
    """The first thread sets them up."""
    first = cute.recast_ptr(start, dtype=Int64)

    def set_up() -> None:
        for number in range(count):
            cute.arch.mbarrier_init(first + number, arrivals)

    cutlass.if_generate(thread == 0, set_up)
    return first


def advance(slot: Int32, parity: Int32, depth: int) -> tuple[Int32, Int32]:
    laps = slot == depth - 1
    return where(laps, Int32(0), slot + 1), parity ^ Int32(laps)


def skip(slot: Int32, parity: Int32, depth: int, count: Int32) -> tuple[Int32, Int32]:
    laps = quotient(slot + count, Int32(depth))
    return slot + count - laps * depth, parity ^ (laps & 1)


def arrive(barrier: cute.Pointer, enabled: Boolean | bool = True) -> None:
    execute("mbarrier.arrive.shared::cta.b64 _, [{$r0}];", [barrier.toint()], enabled)


def expect(barrier: cute.Pointer, bytes: int) -> None:
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(barrier, bytes)


def arrive_in_cluster(barrier: cute.Pointer, thread: Int32, blocks: int) -> None:
    """The first threads each arrive in one block."""
    place = in_block(barrier.toint(), minimum(thread, Int32(blocks - 1)))
    execute("mbarrier.arrive.shared::cluster.b64 _, [{$r0}];", [place], thread < blocks)


def swizzle_of(span: int) -> cute.Swizzle:
    return cute.make_swizzle(max(span.bit_length() - 5, 0), 4, 3)


def shared_tile(pointer: cute.Pointer, kind: type[Numeric], rows: int, columns: int, span: int) -> cute.Tensor:
    """A tile in shared memory whose rows are cut into swizzled panels of `span` bytes."""
    panel = span * 8 // kind.width or columns
    layout = cute.make_layout((rows, (panel, columns // panel)), stride=(panel, (1, rows * panel)))
    return cute.make_tensor(cute.recast_ptr(pointer, swizzle_of(span), kind), layout)


def transposed(tile: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(tile.iterator, cute.select(tile.layout, [1, 0]))


def tensor_map(
    op: cute.atom.CopyOp,
    tensor: cute.Tensor,
    kind: type[Numeric],
    dims: tuple[int | None, ...],
    rows: int,
    columns: int,
    span: int,
) -> tuple[cute.CopyAtom, cute.Tensor]:
    """A TMA atom for boxes of the first two `dims`, and its tensor of coordinates. An extent of 1 has any stride."""
    shape = [Int32(1 if dim is None else tensor.shape[dim]) for dim in dims]
    strides = [where(n == 1, Int64(16), Int64(tensor.stride[dim or 0])) for dim, n in zip(dims, shape, strict=True)]
    layout = cute.make_layout(tuple(shape), stride=(strides[0], 1, *strides[2:]))
    view = cute.make_tensor(cute.recast_ptr(tensor.iterator, dtype=kind), layout)
    box = cute.make_composed_layout(swizzle_of(span), 0, cute.make_layout((rows, columns), stride=(columns, 1)))
    atom, coordinates = cpasync.make_tiled_tma_atom(op, view, box, (rows, columns))
    return atom, coordinates


def tma_operands(
    atom: cute.CopyAtom, coordinates: cute.Tensor, origin: tuple[Int32, ...], box: cute.Tensor
) -> tuple[cute.Tensor, cute.Tensor]:
    shape = tuple(cute.size(box, [mode]) for mode in range(2))
    window = cute.local_tile(cute.domain_offset(origin, coordinates), shape, (0,) * len(origin))
    modes = cute.group_modes(box, 0, 2), cute.group_modes(window, 0, 2)
    shared, in_tensor = cpasync.tma_partition(atom, 0, cute.make_layout(1), *modes)
    return shared, in_tensor


def tma_load(
    atom: cute.CopyAtom,
    coordinates: cute.Tensor,
    origin: tuple[Int32, ...],
    box: cute.Tensor,
    barrier: cute.Pointer,
    **multicast: Numeric,
) -> None:
    shared, source = tma_operands(atom, coordinates, origin, box)
    cute.copy(atom, source, shared, tma_bar_ptr=barrier, **multicast)


def tma_store(atom: cute.CopyAtom, coordinates: cute.Tensor, origin: tuple[Int32, ...], box: cute.Tensor) -> None:
    shared, target = tma_operands(atom, coordinates, origin, box)
    cute.copy(atom, shared, target)


def wgmma(
    result: cute.Tensor,
    a: cute.Tensor,
    b: cute.Tensor,
    rows: int,
    group: Int32,
    groups: int,
    adds: bool,
    a_kind: type[Numeric] | None = None,
) -> None:
    """Starts result (+)= a @ b.T, in which `groups` warpgroups take 64 of the rows each in turn.

    `b` is a shared tile, and so is `a` unless `a_kind` gives the type that its registers hold.
    """
    columns, depth = cute.size(b, [0]), cute.size(b, [1])
    source = wg.OperandSource.RMEM if a_kind else wg.OperandSource.SMEM
    majors = [OperandMajorMode.MN if cute.rank(x) > 1 and cute.rank(x, [0]) > 1 else OperandMajorMode.K for x in (a, b)]
    kinds, shape = (a_kind or a.element_type, b.element_type), (64, columns, 256 // b.element_type.width)
    if kinds[0].width == 16:
        op = wg.MmaF16BF16Op(kinds[0], Float32, shape, source, *majors)
    elif kinds[0].width == 8:
        op = (wg.MmaF8Op if kinds[0].is_float else wg.mma.MmaI8Op)(*kinds, result.element_type, shape, source, *majors)
    else:
        # The DSL's compiler has the tf32 atom, but no Python class admits its types.
        op = type("MmaTF32Op", (wg.MmaF8Op,), {"_verify": lambda self: None})(*kinds, Float32, shape, source, *majors)
    mma = cute.make_tiled_mma(op, (groups, 1, 1))
    mine = mma.get_slice(group * 128)
    if a_kind:
        order = cute.make_ordered_layout(mma.partition_shape_A((rows, depth)), order=(0, 2, 1))
        fragment = mma.make_fragment_A(order.shape)
        words = viewed(a, Uint32)
        cute.make_tensor(cute.recast_ptr(fragment.iterator, dtype=Uint32), words.layout).store(words.load())
        left = cute.make_tensor(fragment.iterator, order)
    else:
        left = mma.make_fragment_A(mine.partition_A(a))
    right = mma.make_fragment_B(mine.partition_B(b))
    total = cute.make_tensor(result.iterator, mma.partition_shape_C((rows, columns)))
    steps = cute.size(right, [2])

    def step(k: Int32) -> None:
        mma.set(wg.Field.ACCUMULATE, adds or k > 0)
        cute.gemm(mma, total, left[None, None, k], right[None, None, k], total)

    wg.fence()
    if steps > 4 and columns >= 64:  # quicker to compile, but it can leave a move or two beside each instruction
        unrolled(steps)(step)
    else:
        for k in range(steps):
            step(k)
    wg.commit_group()
