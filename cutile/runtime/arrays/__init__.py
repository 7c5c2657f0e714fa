"""One way to describe, make and view the arrays of NumPy, PyTorch, cutile and any library with DLPack."""

from __future__ import annotations

import functools
import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from cutile.common.dtypes import dtype_of
from cutile.common.shelter import imported
from cutile.common.tables import taken
from cutile.grammar.dtypes import Array, DType
from cutile.grammar.errors import TileError
from cutile.runtime import driver
from cutile.runtime.arrays import device, dlpack
from cutile.runtime.arrays.device import DeviceArray
from cutile.runtime.arrays.memory import HOST, ArrayInfo, describe_numpy
from cutile.runtime.watchers import is_torch, refuse_proxy, require_no_tracer

_NO_TIMING = 2  # a flag of events

_in_use: deque[tuple[Any, list[Any]]] = deque()  # borrowed arrays, and the event after which no kernel reads them


def is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__") and not isinstance(value, np.generic | type)


def _has_memory(tensor: Any) -> bool:
    try:
        storage = tensor.untyped_storage()
        return storage.device == tensor.device and bool(storage.data_ptr() or not tensor.numel())
    except RuntimeError:
        return False


def _describe_torch(tensor: Any) -> ArrayInfo:
    if not (tensor.is_cuda or tensor.is_cpu):
        raise TileError(f"a tensor is on {tensor.device}", "move it to the CPU or a CUDA GPU")
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_nested or tensor.is_neg():
        raise TileError(
            "a tensor is sparse, nested or lazily negated, so its memory does not hold its elements as they are",
            "pass .to_dense() or .resolve_neg() of it",
        )
    if not _has_memory(tensor):
        raise TileError(
            f"a {type(tensor).__name__} has no memory of its own: it is fake, freed, or wraps other tensors",
            "pass a plain tensor, and make this call outside PyTorch's tracers and transforms",
        )
    return ArrayInfo(
        dtype_of(tensor.dtype), tuple(tensor.shape), tensor.stride(), tensor.data_ptr(), tensor.get_device()
    )


def describe(array: Any) -> ArrayInfo:
    """An array's `dtype`, `shape`, `strides` in elements, `address` and `device`."""
    if type(array) is DeviceArray:
        return array.info
    if isinstance(array, np.ndarray):
        if type(array) is not np.ndarray and hasattr(array, "mask"):
            raise TileError("a masked array's mask would be ignored", "pass its .filled(value)")
        return describe_numpy(array)
    if is_torch(array):
        return _describe_torch(array)
    refuse_proxy("this call", array)
    if not is_array(array):
        raise TileError(
            f"an array is needed, not {type(array).__name__}", "pass a NumPy array, a tensor or anything with DLPack"
        )
    return dlpack.borrow(array)[0]


@functools.cache
def torch_dtype(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], dtype.long_name)


def _is_cupy(array: object) -> bool:
    return type(array).__module__.partition(".")[0] == "cupy"


def empty_like(array: Any, shape: Sequence[int] | None = None, dtype: Any = None) -> Any:
    """A new row-major array of the same library and device as `array`, by default with its shape and type.

    For libraries other than NumPy, PyTorch and CuPy it is a NumPy array or a `DeviceArray`.
    """
    shape = tuple(array.shape if shape is None else shape)
    if is_torch(array):
        return array.new_empty(shape, dtype=None if dtype is None else torch_dtype(dtype_of(dtype)))
    info = describe(array)
    element = info.dtype if dtype is None else dtype_of(dtype)
    if info.device == HOST:
        return np.empty(shape, element.numpy)
    if _is_cupy(array):
        with array.device:
            return sys.modules["cupy"].empty(shape, element.numpy)
    return device.empty(shape, element, info.device)


def filled(array: Any, source: Any) -> Any:
    """A new dense array, once 0 or another array's elements have been put in it."""
    if type(array) is not DeviceArray:
        array[...] = source
    elif is_array(source):
        host = array.numpy()
        host[...] = to_numpy(source)
        return device.to_device(host, array.info.device)
    else:
        with driver.on(ordinal := array.info.device):
            driver.call("cuMemsetD8Async", array.address, 0, array.info.span()[1], current_stream([array], ordinal))
    return array


def restride(array: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """A view from the same first element, with `strides` in elements. It must stay within the array's memory."""
    if type(array) is DeviceArray:
        dtype, _, _, address, ordinal, writable = array.info
        return DeviceArray((dtype, tuple(shape), tuple(strides), address, ordinal, writable), array.owner)
    if is_torch(array):
        return array.as_strided(shape, strides)
    if _is_cupy(array):
        steps = [stride * array.itemsize for stride in strides]
        return sys.modules["cupy"].ndarray(tuple(shape), array.dtype, array.data, steps)
    info = describe(array)._replace(shape=tuple(shape), strides=tuple(strides))
    if info.device != HOST:
        return DeviceArray(info, dlpack.borrow(array, current_stream([array], info.device))[1])
    view = info.on_host(array)
    view.flags.writeable = info.writable
    return view


def add_torch_view(array: Any) -> None:
    """Gives a `DeviceArray` that will stay where it is a tensor of the same memory, which a graph can take for it."""
    if type(array) is DeviceArray and array.torch_view is None:
        view = sys.modules["torch"].from_dlpack(array)
        view._dynamo_static_input_type = "unguarded"  # as `mark_static_address` does, so CUDA graphs do not copy it
        array.torch_view = view


def to_torch(host: Array) -> Any:
    """A copy of a NumPy array. PyTorch does not know ml_dtypes, so the bits cross as integers."""
    bits = sys.modules["torch"].from_numpy(host.copy("K").view(f"i{host.itemsize}"))
    return bits.view(torch_dtype(dtype_of(host.dtype)))


def to_numpy(array: Any) -> Array:
    """A NumPy view of an array on the CPU, or a copy of one on a GPU."""
    if type(array) is np.ndarray:
        return array
    if is_torch(array):
        require_no_tracer()
    info = describe(array)
    return info.on_host(array) if info.device == HOST else DeviceArray(info, array).numpy()


def is_foreign(value: object) -> bool:
    """Whether this is a GPU array that must be borrowed before a kernel can take it."""
    return type(value) is not DeviceArray and is_array(value) and not is_torch(value) and dlpack.is_on_gpu(value)


def torch_stream(ordinal: int) -> int:
    """PyTorch's current stream, by the call that Inductor's launches use. The public one builds an object."""
    return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(ordinal))


def current_stream(arrays: Sequence[Any], ordinal: int) -> int:
    """The stream of a call: PyTorch's if any array is its own, else CuPy's, else TVM FFI's for this thread."""
    if any(is_torch(array) and array.is_cuda for array in arrays):
        return torch_stream(ordinal)
    if any(_is_cupy(array) for array in arrays):
        return int(sys.modules["cupy"].cuda.get_current_stream(ordinal).ptr)
    tvm_ffi = imported("tvm_ffi")
    return int(tvm_ffi.get_raw_stream(tvm_ffi.device("cuda", ordinal)))


def keep_until_done(args: Sequence[Any]) -> None:
    """Holds the arrays that a launch has just borrowed, as their library may reuse the memory on a stream of its own.

    They are let go by the first such call after the kernel has finished. CuPy's pool reuses memory in stream order.
    """
    lent = [array for array in args if is_foreign(array) and not _is_cupy(array)]
    if not lent:
        return
    ordinal = lent[0].__dlpack_device__()[1]
    stream = current_stream(args, ordinal)
    if driver.is_capturing(stream, ordinal):
        return
    with driver.on(ordinal):
        for event, arrays in list(taken(_in_use)):
            if driver.has_happened(event):
                driver.call("cuEventDestroy", event)
            else:
                _in_use.append((event, arrays))
        event = driver.call("cuEventCreate", _NO_TIMING)
        driver.call("cuEventRecord", event, stream)
        _in_use.append((event, lent))
