"""The seeds of the ops that draw random numbers: one number, or an array that is read on the device."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

import cutile as ct
from cutile.common.invariance import mode
from cutile.ops._checks import INDICES, require_dtype
from cutile.runtime.arrays import is_array
from cutile.runtime.arrays.memory import ArrayInfo


def seed_forms(seed: Any) -> tuple[Any, Any]:
    """What a plan depends on, which is an array or None, and what a launch takes. A new number needs no new plan."""
    if type(seed) is not int and is_array(seed):
        return seed, seed
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or not -(2**63) <= int(seed) < 2**63:
        raise ct.TileError(f"seed is {seed!r}", "pass a whole number that fits int64, or an array of them")
    return None, np.int64(seed)


def check_seeds(seeds: ArrayInfo | None, requests: tuple[int, ...]) -> bool:
    """Whether each request draws as it would alone, and not from its own part of one stream."""
    if seeds:
        require_dtype("seed", seeds, INDICES)
        if seeds.shape not in ((), requests):
            fix = f"pass one of shape (), or one for each request, of shape {requests}"
            raise ct.TileError(f"seed has shape {seeds.shape}", fix)
    return mode.is_invariant or bool(seeds and seeds.shape)


def value_at(given: ct.Operand | ct.Tile, region: ct.Region) -> ct.Tile:
    """Of an option that may be an array or a number."""
    return given[region] if isinstance(given, ct.Operand) else given
