"""What native code reads and changes of a NumPy array. A view belongs to whoever owns the memory under it."""

from __future__ import annotations

from typing import Any

import numpy as np

from cutile.language.python_state import places
from cutile.language.python_state.accesses import Step
from cutile.language.tiles import Tile

_LARGEST_COMPARED_BYTES = 2**20


def note_array(step: Step, array: Any, whole: bool, changes: bool = False) -> None:
    memory, accesses = places.memory_of(array), step.accesses
    accesses.use(memory, changes)
    if not accesses.follows(memory):
        return
    accesses.follow_part(array, accesses.label(memory), memory)
    step.read_aspect(array, _layout)
    if whole and (type(array) is not np.ndarray or array.dtype.hasobject or array.nbytes > _LARGEST_COMPARED_BYTES):
        step.doubt(f"it reads all of {accesses.label(array)}, an array that is too large or too general to compare")
    elif whole:
        before = step.read_aspect(array, np.ndarray.tobytes)
        step.afterwards.append(lambda _: accesses.use(memory, changes=array.tobytes() != before))


def note_part_of_array(step: Step, array: Any, key: object) -> bool:
    """Notes that one element or a view is taken, if that is what this key does."""
    parts = key if type(key) is tuple else (key,)
    if any(type(part) is Tile for part in parts):  # NumPy would swallow the tile's own error
        fix = "make the table an operand, and gather from it with region.at"
        step.accesses.refuse(
            "a NumPy array is indexed by a value that is known only when the kernel runs", fix, step.frame
        )
    is_basic = all(part is None or part is ... or type(part) is slice or is_index(part) for part in parts)
    if not is_basic or array.dtype.kind in "OV":
        return False
    note_array(step, array, whole=False)
    if len(parts) == array.ndim and all(map(is_index, parts)):
        step.read(places.computed(f"{step.accesses.label(array)}{list(parts)}", array, parts, array.__getitem__, parts))
    return True


def is_index(key: object) -> bool:
    return issubclass(type(key), int | np.integer) and type(key) is not bool


def _layout(array: Any) -> object:
    return array.shape, array.strides, array.dtype
