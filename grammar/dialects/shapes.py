"""Broadcasting by axis name, for types and for the NumPy arrays that stand for values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from cutile.grammar.dtypes import U64, Array
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Value
from cutile.grammar.types import Shape


def joined(shapes: Iterable[Shape]) -> dict[str, int]:
    """The shape that all of `shapes` broadcast to."""
    sizes: dict[str, int] = {}
    for shape in shapes:
        for axis, size in shape:
            if sizes.setdefault(axis, size) != size:
                raise TileError(
                    f"axis {axis} has size {sizes[axis]} in one tile and {size} in another",
                    "take both from regions that cut it alike, or slice or rename one",
                )
    return sizes


def aligned(array: Array, axes: Sequence[str], onto: Sequence[str]) -> Array:
    """A view of `array`, whose dimensions are `axes`, that broadcasts against one whose dimensions are `onto`."""
    if axes == onto:
        return array
    ordered = np.transpose(array, [axes.index(axis) for axis in onto if axis in axes])
    return np.expand_dims(ordered, [i for i, axis in enumerate(onto) if axis not in axes])


def require_integer_scalar(value: Value, what: str) -> None:
    if value.tile.shape or not value.dtype.is_integer:
        raise TileError(f"{what} is {value.tile}, not an integer scalar", "reduce it or cast it first")
    if value.dtype is U64:
        raise TileError(f"{what} is a u64, which no index type holds", "cast it to i64")
