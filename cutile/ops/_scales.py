"""The scales of 8-bit operands, whose shapes say what each covers: a tensor, a row, a column or a block."""

from __future__ import annotations

from typing import Any

import cutile as ct
from cutile.ops._checks import FLOATS, broadcasts, require_count, require_dtype
from cutile.ops._views import Shape
from cutile.runtime.arrays.memory import ArrayInfo

Covers = tuple[int | None, int | None]  # the rows and the columns that share a scale, with None for all of them


def covers(name: str, scale: ArrayInfo, operand: ArrayInfo, batch: Shape, block: Any) -> Covers:
    """Checks the scale of an operand. `block` settles a size that the shapes leave in doubt."""
    if operand.dtype.size != 1:
        message = f"{name}_scale is given, but {name} holds {operand.dtype}"
        raise ct.TileError(message, "scale only fp8 and 8-bit integers, and multiply other types beforehand")
    require_dtype(f"{name}_scale", scale, FLOATS)
    found = f"{name}_scale has shape {scale.shape} and {name} has {operand.shape}"
    if scale.shape in ((), (1,)):
        return None, None
    if len(scale.shape) < 2 or not broadcasts(scale.shape[:-2], batch):
        fix = "give it a dimension for the rows and one for the columns, with 1 for all, and batches that broadcast"
        raise ct.TileError(found, fix)
    block = None if block is None else require_count("scale_block", block)
    rows, columns = (_size(found, scale.shape[place], operand.shape[place], block) for place in (-2, -1))
    return rows, columns


def _size(found: str, count: int, extent: int, block: int | None) -> int | None:
    """Blocks either divide the extent, or are a power of two with a short one last."""
    if count in (1, extent):
        return None if count == 1 else 1
    if block and -(-extent // block) == count:
        return block
    least = -(-extent // max(count, 1))
    sizes = {1 << max(least - 1, 0).bit_length(), *[least] * (least * count == extent)}
    fitting = sorted(size for size in sizes if size and -(-extent // size) == count)
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        message = f"{found}, so {count} scales could cover its {extent} in blocks of {fitting[0]} or of {fitting[1]}"
        raise ct.TileError(message, f"say which, as in scale_block={fitting[1]}")
    fix = "give one scale for each block, counting a short last one, and pass scale_block for an unusual size"
    raise ct.TileError(f"{found}, and {count} scales do not cover its {extent} in even blocks", fix)
