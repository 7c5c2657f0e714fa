"""The GPU that kernels are lowered for: its limits and rates, and the shapes of buffers that follow from them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from cutile.grammar.dtypes import BF16, F16, F32, DType
from cutile.grammar.nodes import Op
from cutile.grammar.types import BufferType
from cutile.lowering.analysis.ir import has_trait, is_tile

WARP = 32
WARPGROUP = 128


class Target(NamedTuple):
    """Rates are rough, for choosing among tiles. They count cycles of one multiprocessor."""

    processors: int = 132  # of an H100 SXM. Only choices depend on it; launches ask the device.
    block_threads: int = 1024
    cluster_blocks: int = 16
    shared_bytes: int = 232_448
    barrier_bytes: int = 8
    vector_bytes: int = 16  # the widest access, and the unit in which TMA moves rows
    box_side: int = 256  # of one TMA copy
    box_dimensions: int = 5

    processor_registers: int = 65_536
    thread_registers: int = 255
    # By the number of consumer warpgroups, what `setmaxnreg` can give a consumer and a producer: where the producer
    # only issues TMA, and where it does more.
    register_splits: Mapping[int, tuple[tuple[int, int], tuple[int, int]]] = {
        2: ((240, 24), (216, 72)),
        3: ((160, 32), (152, 56)),
        4: ((112, 32), (104, 64)),
    }

    mma_rows: int = 64
    mma_columns: int = 256
    mma_depth_bytes: int = 32

    mma_bytes_a_cycle: int = 4096  # of depth, summed over the elements of the result
    l2_bytes_a_cycle: int = 4864  # for the whole GPU
    dram_bytes_a_cycle: int = 1664
    block_l2_bytes_a_cycle: int = 64  # for one block
    block_dram_bytes_a_cycle: int = 23
    block_merge_bytes_a_cycle: int = 48  # of a split walk's parts
    merge_cycles: int = 6000  # before the first part, from timing split and whole products on an H100


HOPPER = Target()


def swizzled(dtype: DType, *shape: tuple[str, int]) -> BufferType:
    """A buffer with the widest swizzle that its rows allow."""
    span = math.gcd(128, shape[-1][1] * dtype.size)
    return BufferType(dtype, shape, span if span >= HOPPER.vector_bytes else 0)


def rounded_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def footprint(buffer: BufferType) -> int:
    """The bytes from one copy of a buffer to the next."""
    return rounded_up(buffer.bytes, alignment(buffer))


def alignment(buffer: BufferType) -> int:
    """A swizzle's pattern follows the address, and repeats every eight rows. TMA needs 128 bytes in any case."""
    return max(8 * buffer.swizzle, 128)


def suits_tensor_cores(dot: Op) -> bool:
    """Whether a `tile.dot` has the types and the semiring for wgmma."""
    dtype = dot.operands[0].dtype
    typed = dtype in (BF16, F16) or dtype.size == 1 or (dtype is F32 and dot.get("precision") == "tf32")
    return typed and "semiring" not in dot.attributes


def sums_coarsely(dot: Op) -> bool:
    """Whether wgmma would keep only 13 bits of a `tile.dot`'s running sum, without the kernel's leave."""
    dtype = dot.operands[0].dtype
    return dtype.is_float and dtype.size == 1 and dot.get("precision") != "fast"


def is_paired(op: Op) -> bool:
    """Whether the hardware does an op on two 16-bit floats at once, with the same rounding."""
    return has_trait(op, "paired") and op.result.dtype in (BF16, F16) and is_tile(op.result.type)
