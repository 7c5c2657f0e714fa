"""Runs launches on stand-ins for a call's outputs, and times them between device events."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from cutile.common.signature import outputs_of
from cutile.grammar.dtypes import Array
from cutile.grammar.nodes import Op
from cutile.runtime import driver
from cutile.runtime.arrays import pool
from cutile.runtime.arrays.device import like
from cutile.runtime.binding.aliasing import Aliases
from cutile.runtime.binding.specialization import Call


class StandIns:
    """A call's arguments, with a copy of the same strides and alignment in place of each output."""

    def __init__(self, kernel: Op, call: Call, args: Sequence[Any], aliases: Aliases, stream: int) -> None:
        self.args, self.outputs, self._call, self._stream = list(args), outputs_of(kernel), call, stream
        updated = {place for place in self.outputs if kernel.body.arguments[place].tensor.access != "write"}
        self._read = updated | {output for _, output in aliases}
        for place in self.outputs:
            self.args[place] = like(call.arrays[place])
        for source, output in aliases:
            self.args[source] = self.args[output]

    def reset(self) -> None:
        """Gives each output that the kernel reads the user's contents. The others get zeros, to be comparable."""
        for place in self.outputs:
            original, copy = self._call.arrays[place], self.args[place]
            low, high = original.span()
            if place in self._read:
                driver.call("cuMemcpyDtoDAsync", copy.address + low, original.address + low, high - low, self._stream)
            else:
                driver.call("cuMemsetD8Async", copy.address + low, 0, high - low, self._stream)

    def results(self, launch: Callable[..., None]) -> dict[str, Array]:
        self.reset()
        launch(*self.args)
        return {self._call.names[place]: self.args[place].numpy() for place in self.outputs}


class Stopwatch:
    """Times launches on a stream, each from a cold L2."""

    def __init__(self, stand_ins: StandIns, device: int, stream: int) -> None:
        self._stand_ins, self._stream = stand_ins, stream
        self._sweeper = pool.of(device).allocate(2 * driver.attribute("L2_CACHE_SIZE", device))

    def round(self, launches: Sequence[Callable[..., None]]) -> list[float]:
        """The seconds of each launch. Sweeping the L2 also keeps the GPU busy while the host prepares the launch."""
        with ExitStack() as stack:
            pairs = [[stack.enter_context(_event()) for _ in range(2)] for _ in launches]
            for launch, (start, end) in zip(launches, pairs, strict=True):
                self._stand_ins.reset()
                driver.call("cuMemsetD8Async", self._sweeper.address, 0, self._sweeper.size, self._stream)
                driver.call("cuEventRecord", start, self._stream)
                launch(*self._stand_ins.args)
                driver.call("cuEventRecord", end, self._stream)
            driver.call("cuEventSynchronize", pairs[-1][1])
            return [driver.call("cuEventElapsedTime", *pair) / 1e3 for pair in pairs]


@contextmanager
def _event() -> Iterator[Any]:
    event = driver.call("cuEventCreate", 0)
    try:
        yield event
    finally:
        driver.call("cuEventDestroy", event)
