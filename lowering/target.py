"""Hopper's limits, and what its tensor cores and its copy engine accept."""

from __future__ import annotations

import math

from cutile.grammar.declare import Axes
from cutile.grammar.dialects.stage import Access
from cutile.grammar.dtypes import BF16, F16, F32, I32, DType
from cutile.grammar.nodes import Op
from cutile.grammar.types import BufferType
from cutile.lowering.analysis.integers import multiple_of

WARP = 32
WARPGROUP = 128
MOST_THREADS = 1024
PROCESSORS = 132  # of an H100 SXM. Only choices depend on it; launches ask the device.
SHARED_BYTES = 232_448
BARRIER_BYTES = 8
VECTOR_BYTES = 16

MMA_ROWS = 64
MMA_COLUMNS = 256
MMA_DEPTH_BYTES = 32
BOX_SIDE = 256


def suits_tensor_cores(dot: Op) -> bool:
    """Whether a `tile.dot` has the types and the semiring for wgmma."""
    dtype = dot.operands[0].dtype
    typed = dtype in (BF16, F16) or dtype.size == 1 or (dtype is F32 and dot.get("precision") == "tf32")
    return typed and "semiring" not in dot.attributes


def sums_coarsely(dot: Op) -> bool:
    """Whether wgmma would keep only 13 bits of a `tile.dot`'s running sum, without the kernel's leave."""
    dtype = dot.operands[0].dtype
    return dtype.is_float and dtype.size == 1 and dot.get("precision") != "fast"


def swizzled(dtype: DType, *shape: tuple[str, int]) -> BufferType:
    """A buffer with the widest swizzle that its rows allow."""
    span = math.gcd(128, shape[-1][1] * dtype.size)
    return BufferType(dtype, shape, span if span >= VECTOR_BYTES else 0)


def rounded_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def footprint(buffer: BufferType) -> int:
    """The bytes from one copy of a buffer to the next."""
    return rounded_up(buffer.bytes, alignment(buffer))


def alignment(buffer: BufferType) -> int:
    """A swizzle's pattern follows the address, and repeats every eight rows. TMA needs 128 bytes in any case."""
    return max(8 * buffer.swizzle, 128)


def aligned_elements(access: Access, axes: Axes) -> int:
    """The longest run along the unit axis, within 16 bytes, whose multiples all start at aligned addresses."""
    tensor = access.tensor.tensor
    if tensor.unit is None or access.unit_axis is None:
        return 1
    return math.gcd(max(tensor.align // tensor.dtype.size, 1), multiple_of(access.indices[tensor.unit], axes))


def edge_multiple(access: Access, axes: Axes) -> int:
    """A number that divides the extent of the unit dimension."""
    tensor = access.tensor.tensor
    dim = None if tensor.unit is None else tensor.dims[tensor.unit]
    return (axes[dim].extent or axes[dim].multiple) if isinstance(dim, str) else 1


def why_not_tma(access: Access, axes: Axes) -> str | None:
    tensor = access.tensor.tensor
    if access.unit_axis is None:
        return "no axis of its tile has a stride of one element"
    if tensor.align < VECTOR_BYTES:
        return f"its address and strides are multiples of {tensor.align} bytes, not of 16"
    if aligned_elements(access, axes) * tensor.dtype.size < VECTOR_BYTES:
        return f"its tiles may not start at multiples of 16 bytes along {access.unit_axis}"
    if not tensor.forward:
        return "one of its strides is zero or negative"
    if len(tensor.dims) > 5:
        return "it has more than five dimensions"
    if any(index.dtype is not I32 for index in access.indices):
        return "its indices do not fit 32 bits"
    return None
