"""What an op's choice of tiles and schedule needs to know of the GPU."""

from __future__ import annotations

from cutile.runtime import driver
from cutile.runtime.arrays.memory import HOST, ArrayInfo
from cutile.runtime.binding.specialization import alignment

_H100_PROCESSORS = 132


def processors(info: ArrayInfo) -> int:
    """The multiprocessors of an array's GPU. The simulator takes the tiles of an H100."""
    return _H100_PROCESSORS if info.device == HOST else driver.hopper(info.device).multiprocessors


def suits_tma(info: ArrayInfo, unit: int) -> bool:
    """Whether TMA can surely move boxes whose rows run along a dimension, counted from the last, as multicast needs."""
    plain = not info.is_empty and max(info.shape) < 2**30 and min(info.strides) > 0 and len(info.shape) <= 5
    return plain and info.shape[unit] > 1 == info.strides[unit] and alignment(info, len(info.shape) + unit) == 16
