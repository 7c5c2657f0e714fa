"""A tile-kernel compiler for NVIDIA Hopper."""

import importlib
from types import ModuleType

from cutile.grammar.dtypes import BF16 as bfloat16
from cutile.grammar.dtypes import BOOL as bool
from cutile.grammar.dtypes import E4M3 as float8_e4m3fn
from cutile.grammar.dtypes import E5M2 as float8_e5m2
from cutile.grammar.dtypes import F16 as float16
from cutile.grammar.dtypes import F32 as float32
from cutile.grammar.dtypes import F64 as float64
from cutile.grammar.dtypes import I8 as int8
from cutile.grammar.dtypes import I16 as int16
from cutile.grammar.dtypes import I32 as int32
from cutile.grammar.dtypes import I64 as int64
from cutile.grammar.dtypes import U8 as uint8
from cutile.grammar.dtypes import U16 as uint16
from cutile.grammar.dtypes import U32 as uint32
from cutile.grammar.dtypes import DType
from cutile.grammar.errors import TileError
from cutile.grammar.schedule import Schedule
from cutile.kernels import Kernel, Module, kernel, load, parse
from cutile.language.control import print, when
from cutile.language.declaring import accumulate, read, update, write
from cutile.language.functions import (
    abs,
    ceil,
    clip,
    cos,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    fma,
    gelu,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    maximum,
    minimum,
    relu,
    round,
    rsqrt,
    sigmoid,
    silu,
    sin,
    softplus,
    sqrt,
    tanh,
)
from cutile.language.merging import State
from cutile.language.operands import Operand
from cutile.language.procedural import procedural
from cutile.language.ranking import argmax, argmin, topk
from cutile.language.reductions import all, any, cumsum, dot, max, min, prod, sum
from cutile.language.regions import Region, blocks, extent
from cutile.language.repacking import repack
from cutile.language.shaping import concat, full, stack, staged, zeros
from cutile.language.specs import Axis, TileSpec, axes, fuse
from cutile.language.tiles import Tile, where
from cutile.runtime.arrays.device import DeviceArray, to_device
from cutile.tuning.candidates import Candidate, candidates
from cutile.tuning.tuned import autotune

__all__ = [
    "Axis",
    "Candidate",
    "DType",
    "DeviceArray",
    "Kernel",
    "Module",
    "Operand",
    "Region",
    "Schedule",
    "State",
    "Tile",
    "TileError",
    "TileSpec",
    "abs",
    "accumulate",
    "all",
    "any",
    "argmax",
    "argmin",
    "autotune",
    "axes",
    "bfloat16",
    "blocks",
    "bool",
    "candidates",
    "ceil",
    "clip",
    "concat",
    "cos",
    "cumsum",
    "dot",
    "erf",
    "exp",
    "exp2",
    "expm1",
    "extent",
    "float8_e4m3fn",
    "float8_e5m2",
    "float16",
    "float32",
    "float64",
    "floor",
    "fma",
    "full",
    "fuse",
    "gelu",
    "int8",
    "int16",
    "int32",
    "int64",
    "isfinite",
    "isinf",
    "isnan",
    "kernel",
    "load",
    "log",
    "log1p",
    "log2",
    "max",
    "maximum",
    "min",
    "minimum",
    "parse",
    "print",
    "procedural",
    "prod",
    "read",
    "relu",
    "repack",
    "round",
    "rsqrt",
    "sigmoid",
    "silu",
    "sin",
    "softplus",
    "sqrt",
    "stack",
    "staged",
    "sum",
    "tanh",
    "to_device",
    "topk",
    "uint8",
    "uint16",
    "uint32",
    "update",
    "when",
    "where",
    "write",
    "zeros",
]


def __getattr__(name: str) -> ModuleType:
    if name != "ops":
        raise AttributeError(f"module 'cutile' has no attribute {name!r}")
    return importlib.import_module("cutile.ops")
