"""Sums along an axis. Threads share out a tile by its array's alignment, which may differ from batch to batch."""

from __future__ import annotations

from collections.abc import Callable

import cutile as ct
from cutile.common.invariance import mode

Sum = Callable[[ct.Tile, ct.Axis], ct.Tile]

_LEAST_NORMAL = {ct.float32: 2.0**-126, ct.float64: 2.0**-1022}


def sum_in_any_order(x: ct.Tile, axis: ct.Axis) -> ct.Tile:
    """It has the same bits in every layout, as it adds in 64-bit fixed point, scaled to the largest term."""
    peak, least, unit = abs(x).max(axis), _LEAST_NORMAL[x.dtype], 2.0 ** (60 - x.shape[axis].bit_length())
    scale = 1 / ct.clip(peak, least, 1 / least)
    total = (x * scale * unit).astype(ct.int64).sum(axis)
    rounded = total.astype(x.dtype) / unit / scale + (peak - peak)  # which is NaN unless all is finite
    return ct.straight_through(rounded, x.sum(axis))


def chosen_sum() -> Sum:
    return sum_in_any_order if mode.is_invariant else ct.sum
