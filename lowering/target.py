"""The GPU that kernels are lowered for: its limits and rates, and the shapes of buffers that follow from them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from cutile.grammar.dialects.pointwise import LIBRARY_FUNCTIONS
from cutile.grammar.dtypes import BF16, F16, F32, DType
from cutile.grammar.nodes import Op
from cutile.grammar.types import BufferType
from cutile.lowering.analysis.ir import has_trait, is_tile

WARP = 32
WARPGROUP = 128


class Target(NamedTuple):
    """Rates are rough, for the cost estimator. They count cycles of one multiprocessor."""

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

    l2_bytes: int = 50 * 2**20

    # The widths of a multiprocessor's units.
    cycles_a_second: float = 1.755e9
    mma_bytes_a_cycle: int = 4096  # of depth, summed over the elements of the result
    lanes: int = 128  # of float32 arithmetic
    special_lanes: int = 16
    shared_bytes_a_cycle: int = 128
    banks: int = 32
    sector_bytes: int = 32
    # For an element, the ordinary and the special-function instructions of the ops that do not take one and none.
    instructions: Mapping[str, tuple[float, float]] = {
        **dict.fromkeys(("math.bitcast", "math.neg", "math.abs", "math.rescale", "tile.broadcast"), (0, 0)),
        **dict.fromkeys(("math.exp2", "math.rcp", "math.rsqrt", "math.sqrt"), (0, 1)),
        **dict.fromkeys(("math.exp", "math.div", "math.div_fast"), (5, 1)),
        **dict.fromkeys(("math.erf", "math.tanh", "math.expm1", "math.floordiv", "math.mod", "math.quot"), (10, 1)),
        **dict.fromkeys(("math.log", "math.log2", "math.log1p", "math.sin", "math.cos"), (20, 0)),
        **dict.fromkeys(map("math.{}".format, LIBRARY_FUNCTIONS), (30, 1)),
        **dict.fromkeys(("math.pow", "math.fmod", "tile.topk"), (50, 1)),
        **dict.fromkeys(("tile.cumsum", "tile.take"), (4, 0)),
        "tile.random_bits": (12, 0),
    }

    # Memory. The first two are for the whole GPU, and the rest for one block.
    dram_bytes_a_cycle: int = 1664  # a device copy on an H100
    l2_bytes_a_cycle: int = 4864
    block_dram_bytes_a_cycle: int = 23
    block_l2_bytes_a_cycle: int = 64
    block_store_bytes_a_cycle: int = 48
    # Where threads fill a ring. The first two are from one matmul under each delivery on an H100.
    fill_bytes_a_cycle: Mapping[str, int] = {"async": 38, "sync": 15, "gather": 21}
    load_cycles: int = 600  # the latency
    exposed_traffic: float = 0.15  # the share of the L2's or DRAM's time that does not hide under other work

    # From timing kernels on an H100.
    merge_cycles: int = 6000  # of a split walk, before its first part is read
    wait_cycles: int = 200  # in a step, for each product that it must wait for, and for a fill by threads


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
