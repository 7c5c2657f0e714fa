"""Element types, and what a conversion between two of them means."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Number = bool | int | float


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. There is one object for each, so `is` compares them."""

    name: str  # in the IR
    long_name: str  # in NumPy, PyTorch and DLPack
    cute: str  # in CuTe DSL
    kind: Literal["bool", "int", "uint", "float"]
    size: int  # in bytes

    def __repr__(self) -> str:
        return self.long_name

    def __reduce__(self) -> str:
        return self.name.upper()

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, self.long_name, self.long_name))

    @functools.cached_property
    def limits(self) -> tuple[Number, Number]:
        """The least and the greatest finite value."""
        import ml_dtypes

        if self.is_float:
            greatest = float(ml_dtypes.finfo(self.numpy).max)
            return -greatest, greatest
        return (int(np.iinfo(self.numpy).min), int(np.iinfo(self.numpy).max)) if self.is_integer else (False, True)

    @property
    def arithmetic(self) -> DType:
        """The type that arithmetic on this one is done in, before the result is rounded or wrapped back."""
        if self.size >= 4 or self is BOOL:
            return self
        return F32 if self.is_float else I32


BOOL = DType("bool", "bool", "Boolean", "bool", 1)
I8 = DType("i8", "int8", "Int8", "int", 1)
I16 = DType("i16", "int16", "Int16", "int", 2)
I32 = DType("i32", "int32", "Int32", "int", 4)
I64 = DType("i64", "int64", "Int64", "int", 8)
U8 = DType("u8", "uint8", "Uint8", "uint", 1)
U16 = DType("u16", "uint16", "Uint16", "uint", 2)
U32 = DType("u32", "uint32", "Uint32", "uint", 4)
U64 = DType("u64", "uint64", "Uint64", "uint", 8)
E4M3 = DType("e4m3", "float8_e4m3fn", "Float8E4M3FN", "float", 1)
E5M2 = DType("e5m2", "float8_e5m2", "Float8E5M2", "float", 1)
F16 = DType("f16", "float16", "Float16", "float", 2)
BF16 = DType("bf16", "bfloat16", "BFloat16", "float", 2)
F32 = DType("f32", "float32", "Float32", "float", 4)
F64 = DType("f64", "float64", "Float64", "float", 8)

DTYPES = {d.name: d for d in (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, E4M3, E5M2, F16, BF16, F32, F64)}


def convert(values: Array, source: DType, target: DType) -> Array:
    """`values` as `target`.

    Floats round to nearest, and saturate when they become fp8. A float that becomes an integer is truncated and
    saturates, and NaN gives 0. Integers wrap. Whatever becomes a float narrower than f32 passes through f32.
    """
    if source is target:
        return values
    with np.errstate(all="ignore"):
        values = values.astype(source.arithmetic.numpy, copy=False)
        least, greatest = target.limits
        if target.is_float:
            values = values.astype(target.arithmetic.numpy, copy=False)
            values = np.clip(values, least, greatest) if target.size == 1 else values
        elif source.is_float and target.is_integer:
            wide = np.nan_to_num(values.astype(np.float64))
            exact = np.maximum(wide, least).astype(target.numpy)
            values = np.where(wide >= greatest, target.numpy.type(greatest), exact)
        return np.asarray(values).astype(target.numpy, copy=False)
