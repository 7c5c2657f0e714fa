"""What TMA, bulk copies, cp.async and vector accesses can move between a tensor and a buffer, and why not."""

from __future__ import annotations

import math

from cutile.grammar.declare import Axes
from cutile.grammar.dialects.stage import Access
from cutile.grammar.dtypes import I32
from cutile.grammar.types import BufferType, TensorType
from cutile.lowering.analysis.integers import multiple_of, run_of
from cutile.lowering.target import HOPPER, WARP

_TMA_ALIGNMENT = 128


def obstacles(access: Access, buffer: BufferType, axes: Axes) -> dict[str, str | None]:
    """For each delivery, fastest first, what stands in its way."""
    (last, width), size = buffer.shape[-1], buffer.dtype.size
    if access.unit_axis != last:
        turned = f"it must be contiguous along {last}, and is not"
        return {"tma": turned, "async": turned, "bulk": turned, "sync": None}
    line = aligned_elements(access, axes) * size
    narrow = "its rows may not start at multiples of 4 bytes" if math.gcd(line, width * size) < 4 else None
    if access.indices[access.axes.index(last)].tile.shape:
        narrow = f"its rows start at different places along {last}"
    return {
        "tma": _against_tma(access, buffer, axes),
        "async": narrow,
        "bulk": _against_bulk(access, buffer, line),
        "sync": None,
    }


def pieces(access: Access, buffer: BufferType, axes: Axes) -> tuple[int, int] | None:
    """For a gather of whole boxes of a buffer's rows, such as pages: the rows in each, and their dimension."""
    rows, height = buffer.shape[0]
    if len(buffer.shape) != 2 or any(index.tile.axes not in ((), (rows,)) for index in access.indices):
        return None
    length, dim = piece_of(access, rows, height, axes)
    count = height // length
    return (length, dim) if dim is not None and length % 8 == 0 and count <= WARP and count.bit_count() == 1 else None


def _against_tma(access: Access, buffer: BufferType, axes: Axes) -> str | None:
    width, size = buffer.shape[-1][1], buffer.dtype.size
    if len(buffer.shape) > 2:
        return "its tile has more than two axes"
    if buffer.padded:
        return "TMA cannot pad rows"
    if width * size % HOPPER.vector_bytes:
        return f"its tile's rows are {width * size} bytes, not a multiple of 16"
    if len(buffer.shape) == 2 and (
        buffer.panel > HOPPER.box_side or buffer.shape[0][1] * buffer.panel * size % _TMA_ALIGNMENT
    ):
        return "its tile cannot be cut into TMA's boxes"
    if not access.is_box and not pieces(access, buffer, axes):
        return "its tile is not made of rectangles of the array, of at least 8 rows"
    return _against_boxes(access, axes)


def _against_bulk(access: Access, buffer: BufferType, line: int) -> str | None:
    if not access.is_box:
        return "its tile is not a rectangle of the array"
    if buffer.swizzle:
        return "a bulk copy cannot swizzle"
    if line < HOPPER.vector_bytes or buffer.shape[-1][1] * buffer.dtype.size % HOPPER.vector_bytes:
        return "its rows may not start and end at multiples of 16 bytes"
    return None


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


def why_no_tensor_map(tensor: TensorType) -> str | None:
    """What keeps TMA from moving any box of a tensor."""
    if tensor.align < HOPPER.vector_bytes:
        return f"its address and strides are multiples of {tensor.align} bytes, not of 16"
    if not tensor.forward:
        return "one of its strides is zero or negative"
    return "it has more than five dimensions" if len(tensor.dims) > HOPPER.box_dimensions else None


def why_no_tma_store(access: Access, axes: Axes) -> str | None:
    tensor = access.tensor.tensor
    if not all(isinstance(dim, str) for dim in tensor.dims):
        return "it has a projection"
    if edge_multiple(access, axes) * tensor.dtype.size % HOPPER.vector_bytes:
        return "its rows may not end at multiples of 16 bytes, and TMA would write on past them"
    return _against_boxes(access, axes) if access.is_box else "it is a scatter"


def _against_boxes(access: Access, axes: Axes) -> str | None:
    if access.unit_axis is None:
        return "no axis of its tile has a stride of one element"
    if reason := why_no_tensor_map(access.tensor.tensor):
        return reason
    if aligned_elements(access, axes) * access.tensor.dtype.size < HOPPER.vector_bytes:
        return f"its tiles may not start at multiples of 16 bytes along {access.unit_axis}"
    return "its indices do not fit 32 bits" if any(index.dtype is not I32 for index in access.indices) else None


def piece_of(access: Access, axis: str, size: int, axes: Axes) -> tuple[int, int | None]:
    """The length of the runs along an axis that a gather reads as one, and the dimension that they run along.

    Without such a dimension, each run repeats one place.
    """
    runs = [run_of(index, axis, size, axes) for index in access.indices]
    counting = [dim for dim, run in enumerate(runs) if run.counts_from is not None]
    if axis in access.axes or len(counting) > 1 or any(access.axes[dim] for dim in counting):
        return 1, None
    return math.gcd(*(run.length for run in runs)), next(iter(counting), None)
