"""One tuning: traces the candidates, drops the unfit, checks that the rest agree, and times them."""

from __future__ import annotations

import functools
import hashlib
import itertools
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import click
import ml_dtypes
import numpy as np

from cutile.common.dtypes import dtype_of
from cutile.common.shelter import imported, sheltered
from cutile.grammar.dtypes import Array
from cutile.grammar.errors import TileError
from cutile.grammar.printer import to_text
from cutile.runtime import cache, driver
from cutile.runtime.arrays import current_stream
from cutile.runtime.binding.aliasing import check_outputs, in_place
from cutile.runtime.cache import workers
from cutile.runtime.launch import loader
from cutile.runtime.launch.dispatch import Launcher
from cutile.tuning import records
from cutile.tuning.candidates import Candidate, rounded_up
from cutile.tuning.timing import StandIns, Stopwatch

_ROUNDS = 9

Item = TypeVar("Item")


@dataclass
class Trial:
    """What became of a candidate: its median `seconds`, or why it was `dropped`."""

    candidate: Candidate
    launch: Callable[..., None]
    seconds: float | None = None
    dropped: str | None = None


def _shown(items: Iterable[Item], count: int, label: str) -> Iterator[Item]:
    """The items, under a progress bar if standard error is a terminal."""
    hidden = not sys.stderr.isatty()
    with sheltered(lambda: click.progressbar(items, count, label, hidden, file=sys.stderr)) as bar:  # it imports more
        yield from bar


class Tuning:
    """The candidates for one call. Making it traces them, which is all that a recorded winner needs."""

    def __init__(
        self, kernels: Sequence[tuple[Candidate, Launcher]], args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> None:
        self.name, self.args, self.trials = kernels[0][1].name, args, []
        self._texts, self._kernels = {}, {}
        refusals = []
        for place, (candidate, kernel) in enumerate(kernels):
            named = {**keywords, **candidate.constants}
            self.trials.append(Trial(candidate, functools.partial(kernel, **named)))
            try:
                variant, self.call = kernel._resolve(args, named)
                self.ir, self.aliases = variant.ir, check_outputs(variant.ir, self.call)[1]
            except TileError as error:
                refusals.append(error)
                self.trials[place].dropped = f"refused: {error.message}"
            else:
                self._kernels[place] = in_place(variant.ir, self.aliases)
                self._texts[place] = to_text(self._kernels[place], locations=False)
        if not self._kernels:
            raise refusals[0]

    def choose(self, tolerance: float | None, afresh: bool = False) -> int:
        """The place of the winner: the one on record, or else that of a new tuning, which is then recorded."""
        gpu = driver.hopper(self.call.device())
        sizes = " ".join(f"{axis}<={most}" for axis, most in rounded_up(self.call.extents).items())
        digest = hashlib.sha256(repr(self._texts).encode()).hexdigest()[:32]  # the same from any file and line
        key = f"{self.name} at {sizes} on {gpu.name} with {gpu.multiprocessors} SMs, {digest}"

        def recorded() -> int | None:
            place = None if afresh else records.winner(key)
            return place if type(place) is int and self.screen(only=place) else None  # the compiler may have changed

        if (place := recorded()) is None:
            with records.turn():
                if (place := recorded()) is None:  # unless another process has tuned it meanwhile
                    best = self.trials[place := self.run(tolerance)]
                    cache.log.info("tuned %s: %s takes %.3g s", key, best.candidate, best.seconds)
                    records.save(key, {"winner": place, "candidate": repr(best.candidate), "seconds": best.seconds})
        return place

    def screen(self, only: int | None = None) -> list[Trial]:
        """Compiles the candidates, or only one, and returns those that are fit to time."""
        jobs: dict[int, workers.Job] = {}
        for place, kernel in self._kernels.items():
            try:
                if only in (None, place):
                    jobs[place] = self.name, loader.source_for(kernel)
            except TileError as error:
                self.trials[place].dropped = f"refused: {error.message}"
        distinct = list(dict.fromkeys(jobs.values()))
        compiled = workers.compile_all(distinct)
        binaries = dict(_shown(compiled, len(distinct), f"compiling {self.name}") if only is None else compiled)
        for place, job in jobs.items():
            if (used := binaries[job].resources).spills:
                self.trials[place].dropped = f"spills {used.spill_store_bytes} bytes of registers"
        return [self.trials[place] for place in jobs if not self.trials[place].dropped]

    def run(self, tolerance: float | None) -> int:
        """The place of the fastest candidate."""
        tvm_ffi, device = imported("tvm_ffi"), self.call.device()
        stream = current_stream(self.args, device)
        if driver.is_capturing(stream, device):
            raise TileError(f"{self.name} cannot be tuned during graph capture", "make this call once before capturing")
        fit = self.screen()
        if not fit:
            reasons = "".join(f"\n  {trial.candidate}: {trial.dropped}" for trial in self.trials)
            raise TileError(f"no candidate for {self.name} can be used:{reasons}", "add one with smaller tiles")
        with driver.on(device), tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", device), stream):
            stand_ins = StandIns(self.ir, self.call, self.args, self.aliases, stream)
            self._require_agreement(fit, stand_ins, tolerance)
            self._time(fit, Stopwatch(stand_ins, device, stream))
        return self.trials.index(min(fit, key=lambda trial: trial.seconds or 0))

    def _require_agreement(self, fit: Sequence[Trial], stand_ins: StandIns, tolerance: float | None) -> None:
        first = stand_ins.results(fit[0].launch)
        for trial in _shown(fit[1:], len(fit) - 1, f"checking {self.name}"):
            for name, found in stand_ins.results(trial.launch).items():
                allowed = _usual_tolerance(found) if tolerance is None else tolerance
                if not (gap := _gap(found, first[name])) <= allowed:
                    raise TileError(
                        f"{name} differs by {gap:.2g} of its largest element between {fit[0].candidate} and "
                        f"{trial.candidate}, and {allowed:.2g} is allowed",
                        "tune only constants that leave the result as it is, or raise tolerance=",
                    )

    def _time(self, fit: Sequence[Trial], stopwatch: Stopwatch) -> None:
        """Who goes first rotates, since a GPU's clock follows its recent load."""
        times: list[list[float]] = [[] for _ in fit]
        for turn in _shown(range(_ROUNDS), _ROUNDS, f"timing {self.name}"):
            order = list(itertools.islice(itertools.cycle(range(len(fit))), turn, turn + len(fit)))
            for place, seconds in zip(order, stopwatch.round([fit[place].launch for place in order]), strict=True):
                times[place].append(seconds)
        for trial, samples in zip(fit, times, strict=True):
            trial.seconds = statistics.median(samples)


def _usual_tolerance(array: Array) -> float:
    """A float32 result may have come through bfloat16, whose roundings depend on the tiles."""
    return max(2.0**-6, 2 * float(ml_dtypes.finfo(array.dtype).eps)) if dtype_of(array.dtype).is_float else 0.0


def _gap(found: Array, expected: Array) -> float:
    """The greatest difference, relative to the largest finite element. NaNs in the same places do not differ."""
    with np.errstate(all="ignore"):
        differ = (found != expected) & ((found == found) | (expected == expected))
        if not differ.any():
            return 0.0
        wide = expected.astype(np.float64)
        largest = np.abs(wide[np.isfinite(wide)]).max(initial=0)
        return max(float(np.abs(found[differ].astype(np.float64) - wide[differ]).max() / largest), sys.float_info.min)
