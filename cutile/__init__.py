"""A tile-kernel compiler for NVIDIA Hopper."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from cutile.common.invariance import batch_invariant as batch_invariant
from cutile.grammar import dtypes as _dtypes
from cutile.grammar.dtypes import DType as DType
from cutile.grammar.errors import TileError as TileError
from cutile.grammar.schedule import Schedule as Schedule
from cutile.kernels import Kernel as Kernel, Module as Module, kernel as kernel, load as load, parse as parse
from cutile.language.control import print as print, when as when
from cutile.language.counting import range as range
from cutile.language.declaring import accumulate as accumulate, read as read, update as update, write as write
from cutile.language.functions import *  # noqa: F403
from cutile.language.inline import pointwise as pointwise
from cutile.language.merging import State as State
from cutile.language.operands import Operand as Operand
from cutile.language.procedural import procedural as procedural
from cutile.language.random import *  # noqa: F403
from cutile.language.ranking import argmax as argmax, argmin as argmin, sort as sort, topk as topk
from cutile.language.rearranging import *  # noqa: F403
from cutile.language.reductions import *  # noqa: F403
from cutile.language.regions import Region as Region, blocks as blocks, extent as extent
from cutile.language.repacking import repack as repack
from cutile.language.scans import *  # noqa: F403
from cutile.language.shaping import *  # noqa: F403
from cutile.language.solving import *  # noqa: F403
from cutile.language.specs import Axis as Axis, TileSpec as TileSpec, axes as axes, fuse as fuse
from cutile.language.surrogates import stop_gradient as stop_gradient, straight_through as straight_through
from cutile.language.tiles import Tile as Tile, where as where
from cutile.language.unknown import refuse as _refuse
from cutile.runtime.arrays.device import DeviceArray as DeviceArray, to_device as to_device
from cutile.tuning.candidates import Candidate as Candidate, candidates as candidates
from cutile.tuning.tuned import autotune as autotune

bool = _dtypes.BOOL
int8 = _dtypes.I8
int16 = _dtypes.I16
int32 = _dtypes.I32
int64 = _dtypes.I64
uint8 = _dtypes.U8
uint16 = _dtypes.U16
uint32 = _dtypes.U32
uint64 = _dtypes.U64
float8_e4m3fn = _dtypes.E4M3
float8_e5m2 = _dtypes.E5M2
float16 = _dtypes.F16
bfloat16 = _dtypes.BF16
float32 = _dtypes.F32
float64 = _dtypes.F64


def __getattr__(name: str) -> _ModuleType:
    if name != "ops":
        _refuse("cutile", _importlib.import_module(__name__), name)
    return _importlib.import_module("cutile.ops")
