"""What an op's choice of tiles and schedule needs to know of the GPU."""

from __future__ import annotations

from cutile.grammar.types import TensorType
from cutile.lowering.analysis.copy_engines import why_no_tensor_map
from cutile.lowering.target import HOPPER
from cutile.runtime import driver
from cutile.runtime.arrays.memory import HOST, ArrayInfo
from cutile.runtime.binding.specialization import tensor_facts


def processors(info: ArrayInfo) -> int:
    """The multiprocessors of an array's GPU. The simulator takes the tiles of an H100."""
    return HOPPER.processors if info.device == HOST else driver.hopper(info.device).multiprocessors


def merge_cycles(sums: int, parts: float) -> float:
    """What it adds to split a walk over a tile of so many float32 sums: one part is parked, and all are read back."""
    return HOPPER.merge_cycles + (parts + 1) * 4 * sums / HOPPER.block_merge_bytes_a_cycle


def suits_tma(info: ArrayInfo, unit: int) -> bool:
    """Whether TMA can surely move boxes whose rows run along a dimension, counted from the last, as multicast needs."""
    rank = len(info.shape)
    tensor = tensor_facts("", TensorType(info.dtype, ("",) * rank), info)
    return (
        tensor.unit == rank + unit
        and info.shape[unit] > 1
        and max(info.shape) < 2**30
        and not why_no_tensor_map(tensor)
    )
