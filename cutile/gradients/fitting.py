"""Whether a derived kernel fits in shared memory. It holds more tiles at once than the one that it is derived from."""

from __future__ import annotations

import math

from cutile.grammar.errors import SharedMemoryError, TileError
from cutile.grammar.nodes import Op, Value
from cutile.lowering.analysis.ir import find, is_tile, made_by
from cutile.lowering.pipeline import lower
from cutile.lowering.target import HOPPER


def fits(kernel: Op) -> bool:
    """Lowering takes time, so it is asked only if the kernel's tiles add up to too much."""
    try:
        if _most_bytes(kernel) > HOPPER.shared_bytes:
            lower(kernel)
    except TileError as error:  # any other is for the call on a GPU to raise, as the simulator may not mind
        return not isinstance(error, SharedMemoryError)
    return True


def _most_bytes(kernel: Op) -> int:
    """What is loaded or multiplied, and the largest other tile. Only 16-bit operands serve two products as they lie."""
    dots = find(kernel, "tile.dot")
    held = {(x, x.dtype.size == 2 or op): x for op in dots for x in op.operands[:2]}
    multiplied = {y for x in held.values() for y in _originals(x)}
    loaded = [op.result for op in find(kernel, "tile.load") if dots and op.result not in multiplied]
    tiles = [x for op in kernel.body.walk() for x in op.results if is_tile(x.type)]
    return sum(map(_padded_bytes, [*held.values(), *loaded])) + max(map(_padded_bytes, tiles), default=0)


def _originals(value: Value) -> list[Value]:
    """A tile, and those that it is a masked or renamed copy of."""
    op = made_by(value, "tile.mask", "tile.rename")
    return [value, *(_originals(op.operands[0]) if op else ())]


def _padded_bytes(value: Value) -> int:
    return value.dtype.size * math.prod(1 << (size - 1).bit_length() for _, size in value.tile.shape)
