"""Which deliveries can bring a part of a tensor into a buffer, and why the others cannot."""

from __future__ import annotations

import math

from cutile.grammar.declare import Axes
from cutile.grammar.dialects.stage import Access
from cutile.grammar.dtypes import I32
from cutile.grammar.types import BufferType
from cutile.lowering.analysis.contiguity import piece_of
from cutile.lowering.target import BOX_SIDE, VECTOR_BYTES, WARP, aligned_elements, why_not_tma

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
    if width * size % VECTOR_BYTES:
        return f"its tile's rows are {width * size} bytes, not a multiple of 16"
    if len(buffer.shape) == 2 and (
        buffer.panel > BOX_SIDE or buffer.shape[0][1] * buffer.panel * size % _TMA_ALIGNMENT
    ):
        return "its tile cannot be cut into TMA's boxes"
    if not access.is_box and not pieces(access, buffer, axes):
        return "its tile is not made of rectangles of the array, of at least 8 rows"
    if any(index.dtype is not I32 for index in access.indices):
        return "its indices do not fit 32 bits"
    return why_not_tma(access, axes)


def _against_bulk(access: Access, buffer: BufferType, line: int) -> str | None:
    if not access.is_box:
        return "its tile is not a rectangle of the array"
    if buffer.swizzle:
        return "a bulk copy cannot swizzle"
    if line < VECTOR_BYTES or buffer.shape[-1][1] * buffer.dtype.size % VECTOR_BYTES:
        return "its rows may not start and end at multiples of 16 bytes"
    return None
