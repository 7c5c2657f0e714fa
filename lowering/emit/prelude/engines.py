"""TMA and the tensor cores, through CuTe's atoms."""

from typing import Any

from cutlass import Float32, Int32, Int64, Numeric, Uint32, cute
from cutlass.cute.nvgpu import OperandMajorMode, cpasync
from cutlass.cute.nvgpu import warpgroup as wg

from cutile.lowering.emit.prelude.arithmetic import where
from cutile.lowering.emit.prelude.tiles import unrolled, viewed


def swizzle_of(span: int) -> cute.Swizzle:
    return cute.make_swizzle(max(span.bit_length() - 5, 0), 4, 3)


def shared_tile(pointer: cute.Pointer, kind: type[Numeric], rows: int, columns: int, span: int) -> cute.Tensor:
    """A tile in shared memory whose rows are cut into swizzled panels of `span` bytes."""
    panel = span * 8 // kind.width or columns
    layout = cute.make_layout((rows, (panel, columns // panel)), stride=(panel, (1, rows * panel)))
    return cute.make_tensor(cute.recast_ptr(pointer, swizzle_of(span), kind), layout)


def transposed(tile: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(tile.iterator, cute.select(tile.layout, [1, 0]))


def tensor_map(op: cute.atom.CopyOp, tensor: cute.Tensor, kind: type[Numeric], dims: Any, box: Any) -> Any:
    """A TMA atom for boxes of the first two `dims`, and its tensor of coordinates.

    `box` is their rows, their columns and their swizzle's span. An extent of 1 has any stride.
    """
    shape = [Int32(1 if dim is None else tensor.shape[dim]) for dim in dims]
    strides = [where(n == 1, Int64(16), Int64(tensor.stride[dim or 0])) for dim, n in zip(dims, shape, strict=True)]
    layout = cute.make_layout(tuple(shape), stride=(strides[0], 1, *strides[2:]))
    view = cute.make_tensor(cute.recast_ptr(tensor.iterator, dtype=kind), layout)
    in_shared = cute.make_composed_layout(swizzle_of(box[2]), 0, cute.make_layout(box[:2], stride=(box[1], 1)))
    return tuple(cpasync.make_tiled_tma_atom(op, view, in_shared, box[:2]))


def tma_copy(atom: cute.CopyAtom, coordinates: cute.Tensor, origin: Any, box: cute.Tensor, **load: object) -> None:
    """Starts to store a box of shared memory at `origin`, or to load it if an mbarrier is given as `tma_bar_ptr`."""
    shape = tuple(cute.size(box, [mode]) for mode in range(2))
    window = cute.local_tile(cute.domain_offset(origin, coordinates), shape, (0,) * len(origin))
    ends = cpasync.tma_partition(atom, 0, cute.make_layout(1), *(cute.group_modes(x, 0, 2) for x in (box, window)))
    cute.copy(atom, *(reversed(ends) if load else ends), **load)


def wgmma(result: cute.Tensor, a: cute.Tensor, b: cute.Tensor, share: Any, adds: bool, a_kind: Any = None) -> None:
    """Starts result (+)= a @ b.T. `b` is a shared tile, and so is `a` unless `a_kind` gives its registers' type.

    `share` is the rows, this warpgroup's number, how many take 64 rows in turn, how many share the columns, and how
    many columns one instruction takes.
    """
    (rows, group, groups, parts, width), columns, depth = share, cute.size(b, [0]), cute.size(b, [1])
    source = wg.OperandSource.RMEM if a_kind else wg.OperandSource.SMEM
    majors = [OperandMajorMode.MN if cute.rank(x) > 1 and cute.rank(x, [0]) > 1 else OperandMajorMode.K for x in (a, b)]
    kinds, shape = (a_kind or a.element_type, b.element_type), (64, width, 256 // b.element_type.width)
    if kinds[0].width == 16:
        op = wg.MmaF16BF16Op(kinds[0], Float32, shape, source, *majors)
    elif kinds[0].width == 8:
        op = (wg.MmaF8Op if kinds[0].is_float else wg.mma.MmaI8Op)(*kinds, result.element_type, shape, source, *majors)
    else:
        # The DSL's compiler has the tf32 atom, but no Python class admits its types.
        op = type("MmaTF32Op", (wg.MmaF8Op,), {"_verify": lambda self: None})(*kinds, Float32, shape, source, *majors)
    mma = cute.make_tiled_mma(op, (groups, parts, 1))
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
    by_columns = cute.make_ordered_layout(mma.partition_shape_C((rows, columns)), order=(0, 2, 1))
    total = cute.make_tensor(result.iterator, by_columns)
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
