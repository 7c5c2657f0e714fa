"""A GPU made of host memory, to test the path of a warm call with no driver and no compile.

Its arrays claim to be on a GPU, and its "compiled" functions simulate the IR that they were loaded for, after checking
that the arguments bear out every fact that it states.
"""

import ctypes
import functools

import numpy as np

from cutile.grammar.nodes import axes_of, launch_extents
from cutile.runtime import driver
from cutile.runtime.arrays import describe, dlpack
from cutile.runtime.arrays.device import DeviceArray
from cutile.runtime.arrays.memory import HOST
from cutile.runtime.binding import assumptions, specialization
from cutile.runtime.launch import loader, occupancy
from cutile.runtime.launch.variants import Variant
from cutile.simulator import simulate

MULTIPROCESSORS = 132
ORDINAL = 64  # no real GPU has it, so no real call finds a plan that was made here


class _Driver:
    """Allocates and copies on the host. Every other call succeeds and does nothing."""

    def __init__(self):
        self.buffers = {}

    def cuMemAlloc(self, size):
        buffer = np.empty(size + 256, np.uint8)
        address = -(-buffer.ctypes.data // 256) * 256
        self.buffers[address] = buffer
        return 0, address

    def cuMemFree(self, address):
        del self.buffers[address]

    def cuMemcpyHtoD(self, target, source, size):
        ctypes.memmove(target, source, size)
        return (0,)

    cuMemcpyDtoH = cuMemcpyHtoD

    def cuMemsetD8Async(self, target, byte, size, stream):
        ctypes.memset(target, byte, size)
        return (0,)

    def __getattr__(self, name):
        return lambda *arguments: (0, 0)


class PretendGpu:
    """With `compiles`, each kernel is also compiled into the cache. Without `runs`, a launch does nothing."""

    def __init__(self, monkeypatch, compiles=False, runs=True):
        self.loaded, self.launches, self.compiles, self.runs = [], [], compiles, runs
        bindings = _Driver()
        monkeypatch.setattr(driver, "_bindings", lambda: bindings)
        monkeypatch.setattr(driver, "gpu", lambda ordinal: driver.Gpu("pretend", (9, 0), MULTIPROCESSORS, None))
        monkeypatch.setattr(occupancy, "_resident_clusters", lambda blocks, ordinal: MULTIPROCESSORS // blocks)
        monkeypatch.setattr(loader, "function_for", self._function_for)
        load = functools.cache(lambda variant, aliases: variant.load(aliases))  # so that no kernel keeps it
        monkeypatch.setattr(Variant, "function", load)

    @staticmethod
    def array(host, device=ORDINAL):
        """The same memory, as if on a GPU."""
        return DeviceArray(describe(host)._replace(device=device), host)

    def _function_for(self, kernel):
        self.loaded.append(kernel)
        if self.compiles:
            loader.fetch(kernel)
        count = len(kernel.body.arguments)

        def launch(*passed):
            import tvm_ffi

            *extents, multiprocessors = passed[count:]
            assert multiprocessors == occupancy.usable_processors(kernel, ORDINAL)
            args = [self._on_host(x) if isinstance(x, tvm_ffi.Tensor) else x for x in passed[:count]]
            assert all(isinstance(x, np.ndarray) or type(x) in (bool, int, float) for x in args)
            call = assumptions.bind(kernel, args, dict(zip(launch_extents(kernel), extents, strict=True)))
            assumptions.require_facts(kernel, call, "compiled", "")
            assert call.extents.keys() <= axes_of(kernel).keys()
            self.launches.append(tvm_ffi.get_raw_stream(tvm_ffi.device("cuda", ORDINAL)))
            simulate(kernel, args, specialization.all_extents(kernel, call.extents))

        return launch if self.runs else lambda *passed: None

    @staticmethod
    def _on_host(tensor):
        info, capsule = dlpack.borrow(tensor)
        return info._replace(device=HOST).on_host(capsule)
