"""The few CUDA driver calls that cutile makes itself. Launches go through compiled host code instead."""

from __future__ import annotations

import ctypes
import functools
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from cutile.common.shelter import imported
from cutile.grammar.errors import TileError

_HOPPER = (9, 0)
_CAPTURE_IS_ACTIVE, _RELAXED = 1, 2  # a status and a mode of captures
_USE_THE_SIMULATOR = "pass NumPy arrays or CPU tensors, which run in the simulator"
_FAULTS = {
    f"CUDA_ERROR_{name}"
    for name in ("ILLEGAL_ADDRESS", "ILLEGAL_INSTRUCTION", "MISALIGNED_ADDRESS", "LAUNCH_FAILED", "LAUNCH_TIMEOUT")
}
_AFTER_A_FAULT = (
    ": a kernel has faulted, perhaps an earlier one, and this process cannot use the GPU again\n"
    "fix: set CUDA_LAUNCH_BLOCKING=1 to stop at the kernel, and run its .check(...) on the same arguments"
)


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    context: Any


@functools.cache
def _bindings() -> Any:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise TileError(
            "there is no NVIDIA driver on this machine (libcuda.so.1 cannot be loaded)",
            f"install the driver, or {_USE_THE_SIMULATOR}",
        ) from None
    driver = imported("cuda.bindings.driver")
    if status := driver.cuInit(0)[0]:
        raise TileError(
            f"the NVIDIA driver cannot start: {status.name}",
            f"check nvidia-smi and CUDA_VISIBLE_DEVICES, or {_USE_THE_SIMULATOR}",
        )
    return driver


def call(name: str, *arguments: Any) -> Any:
    """Calls a function of the driver API, and returns its result if it has one."""
    status, *results = getattr(_bindings(), name)(*arguments)
    if status:
        raise _failure(name, status.name)
    return results[0] if results else None


class DriverError(RuntimeError):
    """A call of the CUDA driver, or a launch, has failed."""


def _failure(what: str, status: str) -> Exception:
    if status == "CUDA_ERROR_OUT_OF_MEMORY":
        return MemoryError(f"{what} failed with {status}")
    return DriverError(f"{what} failed with {status}{_AFTER_A_FAULT if status in _FAULTS else ''}")


def explain_launch(kernel: str, error: Exception) -> None:
    """Raises our error in place of one from compiled host code, whose class depends on whether the DSL is loaded."""
    found = re.match(r"CUDA Error Code: (\d+)", getattr(getattr(error, "__tvm_ffi_error__", None), "message", ""))
    if found:
        names = {int(status): status.name for status in _bindings().CUresult}  # the runtime API numbers them alike
        raise _failure(f"launching {kernel}", names.get(int(found[1]), f"CUDA error {found[1]}")) from None


def is_capturing(stream: int, ordinal: int) -> bool:
    """Whether a stream's work is going into a CUDA graph. The default stream's never is."""
    if not stream:
        return False
    bindings = _bindings()
    bindings.cuCtxPushCurrent(gpu(ordinal).context)  # as `on` does, in a third of the time
    try:
        return bool(call("cuStreamIsCapturing", stream))
    finally:
        bindings.cuCtxPopCurrent()


def capture_of(stream: int) -> tuple[int, Any]:
    """The number of a stream's capture, which no other has, and the graph that it is making."""
    status, state, number, graph, *_ = _bindings().cuStreamGetCaptureInfo(stream)
    if status or state != _CAPTURE_IS_ACTIVE:
        raise _failure("capturing a launch", status.name if status else "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED")
    return int(number), graph


@contextmanager
def beside_captures() -> Iterator[None]:
    """Lets this thread allocate, free, and wait for a stream that is not captured, without spoiling any capture."""
    mode = call("cuThreadExchangeStreamCaptureMode", _bindings().CUstreamCaptureMode(_RELAXED))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", mode)


def has_happened(event: Any) -> bool:
    return not _bindings().cuEventQuery(event)[0]


def attribute(name: str, ordinal: int) -> int:
    which = getattr(_bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", which, call("cuDeviceGet", ordinal)))


@functools.cache
def gpu(ordinal: int) -> Gpu:
    count = call("cuDeviceGetCount")
    if not 0 <= ordinal < count:
        raise TileError(f"there is no GPU {ordinal}: the driver sees {count}", "check CUDA_VISIBLE_DEVICES")
    device = call("cuDeviceGet", ordinal)
    return Gpu(
        call("cuDeviceGetName", 128, device).partition(b"\0")[0].decode(),
        (attribute("COMPUTE_CAPABILITY_MAJOR", ordinal), attribute("COMPUTE_CAPABILITY_MINOR", ordinal)),
        attribute("MULTIPROCESSOR_COUNT", ordinal),
        call("cuDevicePrimaryCtxRetain", device),
    )


def hopper(ordinal: int) -> Gpu:
    """A GPU that can run cutile's kernels."""
    found = gpu(ordinal)
    if found.capability != _HOPPER:
        major, minor = found.capability
        raise TileError(
            f"GPU {ordinal} ({found.name}) has compute capability {major}.{minor}, and cutile's kernels need 9.0",
            f"use a Hopper GPU (H100, H200 or GH200), or {_USE_THE_SIMULATOR}",
        )
    return found


def why_no_gpu() -> str | None:
    """Why the first GPU cannot run kernels, or None if it can."""
    try:
        hopper(0)
    except TileError as error:
        return error.message
    return None


@contextmanager
def on(ordinal: int) -> Iterator[None]:
    """Makes a GPU's primary context current, and then restores the thread's own."""
    call("cuCtxPushCurrent", gpu(ordinal).context)
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


class Allocation:
    """GPU memory that lives as long as this object."""

    address = 0

    def __init__(self, size: int, device: int) -> None:
        self.size = size
        with on(device), beside_captures():
            self.address = int(call("cuMemAlloc", max(size, 1)))
        self._context, self._driver = gpu(device).context, _bindings()

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing, relaxed: int = _RELAXED) -> None:
        # This may run at exit or after a kernel has faulted, so it uses no global and raises nothing.
        if self.address and not is_exiting():
            self._driver.cuCtxPushCurrent(self._context)
            exchange = self._driver.cuThreadExchangeStreamCaptureMode  # as `beside_captures` does
            _, mode = exchange(self._driver.CUstreamCaptureMode(relaxed))
            self._driver.cuMemFree(self.address)
            if mode is not None:
                exchange(mode)
            self._driver.cuCtxPopCurrent()
