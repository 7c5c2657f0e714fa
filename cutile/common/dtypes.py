"""Other libraries' element types as cutile's."""

import functools
from typing import Any

import numpy as np

from cutile.grammar.dtypes import DTYPES, DType
from cutile.grammar.errors import TileError

_BY_LONG_NAME = {dtype.long_name: dtype for dtype in DTYPES.values()}


@functools.cache
def dtype_of(dtype: Any) -> DType:
    """The element type that a NumPy or PyTorch dtype, a name, or one of cutile's own stands for."""
    name = str(np.dtype(dtype) if isinstance(dtype, type) else dtype).removeprefix("torch.")
    if name not in _BY_LONG_NAME:
        raise TileError(f"cutile has no element type {name}", f"convert it to one of {', '.join(_BY_LONG_NAME)}")
    return _BY_LONG_NAME[name]
