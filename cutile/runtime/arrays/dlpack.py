"""Reads and writes DLPack capsules.

TVM FFI's tensors cannot do this for us: they drop the read-only flag, and Python cannot make one from an address.
"""

from __future__ import annotations

import ctypes
from typing import Any

from cutile.grammar.dtypes import BF16, BOOL, DTYPES, E4M3, E5M2
from cutile.grammar.errors import TileError
from cutile.runtime.arrays.memory import HOST, ArrayInfo, dense_strides

CUDA = 2
_CPU, _PINNED, _MANAGED = 1, 3, 13
_READ_ONLY = 1
_LEGACY_DEFAULT_STREAM = 1  # DLPack's number for stream 0
_VERSIONED_HEADER_BYTES = 32  # version, manager, deleter, flags
_SPECIAL_CODES = {BF16: 4, BOOL: 6, E4M3: 10, E5M2: 12}
_CODES = {d: _SPECIAL_CODES.get(d) or ("int", "uint", "float").index(d.kind) for d in DTYPES.values()}
_DTYPES = {(code, 8 * dtype.size, 1): dtype for dtype, code in _CODES.items()}

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )


def _open(capsule: object) -> tuple[_Tensor, int]:
    """A capsule's tensor, in place, and its flags."""
    name = _name_of(capsule)
    pointer = _pointer_of(capsule, name)
    if name == b"dltensor":
        return _Tensor.from_address(pointer), 0
    pointer += _VERSIONED_HEADER_BYTES
    return _Tensor.from_address(pointer), ctypes.c_uint64.from_address(pointer - 8).value


def export(info: ArrayInfo, owner: object, max_version: tuple[int, int] | None = None) -> Any:
    """A capsule for GPU memory. NumPy makes it, so that its deleter keeps `owner` alive, and it is then relabelled."""
    capsule = info.shadow(owner).__dlpack__(max_version=max_version)
    tensor, _ = _open(capsule)
    tensor.data, tensor.device_type, tensor.device, tensor.code = info.address, CUDA, info.device, _CODES[info.dtype]
    return capsule


def borrow(array: Any, stream: int | None = None) -> tuple[ArrayInfo, object]:
    """Describes an array of any library, which makes it ready for `stream`. The second result keeps its memory."""
    stream = _LEGACY_DEFAULT_STREAM if stream == 0 else stream
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # the protocol's way to say that a producer predates versions
        capsule = array.__dlpack__(stream=stream)
    tensor, flags = _open(capsule)
    dtype = _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise TileError(f"cutile has no element type {getattr(array, 'dtype', 'for this array')}", "convert it first")
    if tensor.device_type not in (_CPU, _PINNED, CUDA, _MANAGED):
        raise TileError(f"an array is on DLPack device type {tensor.device_type}", "move it to the CPU or a CUDA GPU")
    shape = tuple(tensor.shape[: tensor.rank])
    strides = tuple(tensor.strides[: tensor.rank]) if tensor.strides else dense_strides(shape)
    device = tensor.device if tensor.device_type in (CUDA, _MANAGED) else HOST
    immutable = bool(flags & _READ_ONLY) or type(array).__module__.startswith("jax")  # JAX sets no flag
    return ArrayInfo(dtype, shape, strides, tensor.data + tensor.offset, device, not immutable), capsule


def is_on_gpu(array: Any) -> bool:
    return array.__dlpack_device__()[0] in (CUDA, _MANAGED)
