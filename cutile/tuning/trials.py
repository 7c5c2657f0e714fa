"""One tuning: traces the candidates, drops the unfit, checks that the rest agree, and times them."""

from __future__ import annotations

import functools
import hashlib
import itertools
import statistics
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import click
import ml_dtypes
import numpy as np

from cutile.common.dtypes import dtype_of
from cutile.common.shelter import imported, sheltered
from cutile.grammar.dtypes import Array
from cutile.grammar.errors import TileError
from cutile.grammar.printer import to_text
from cutile.lowering.cost.estimator import estimate
from cutile.lowering.cost.profile import can_profile
from cutile.runtime import cache, driver
from cutile.runtime.arrays import current_stream
from cutile.runtime.binding.aliasing import check_outputs, in_place
from cutile.runtime.cache import workers
from cutile.runtime.launch import loader
from cutile.runtime.launch.dispatch import Launcher
from cutile.runtime.launch.occupancy import processors
from cutile.tuning import records
from cutile.tuning.candidates import Candidate, Trial, none_fit, rounded_up
from cutile.tuning.timing import StandIns, Stopwatch

_ROUNDS = 9
_ALWAYS_TIMED, _HOPELESS = 8, 2.0  # beyond the best few, one that is estimated at so many times the best is not timed

Item = TypeVar("Item")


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
        self._texts, self._variants = {}, {}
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
                self._variants[place] = variant
                self._texts[place] = to_text(in_place(variant.ir, self.aliases), locations=False)
        if not self._variants:
            raise refusals[0]

    def choose(self, tolerance: float | None, afresh: bool = False) -> int:
        """The place of the winner: the one on record, or else that of a new tuning, which is then recorded."""
        gpu = driver.hopper(self.call.device())
        sizes = " ".join(f"{axis}<={most}" for axis, most in rounded_up(self.call.extents).items())
        digest = hashlib.sha256(repr(self._texts).encode()).hexdigest()[:32]  # the same from any file and line
        key = f"{self.name} at {sizes} on {gpu.name} with {gpu.multiprocessors} SMs, {digest}"

        def recorded() -> int | None:
            place = None if afresh else records.winner(key)
            return place if type(place) is int and self._compile([place]) else None  # the compiler may have changed

        if (place := recorded()) is None:
            with records.turn():
                if (place := recorded()) is None:  # unless another process has tuned it meanwhile
                    best = self.trials[place := self.run(tolerance)]
                    cache.log.info("tuned %s: %s takes %.3g s", key, best.candidate, best.seconds)
                    records.save(key, {"winner": place, "candidate": repr(best.candidate), "seconds": best.seconds})
        return place

    def screen(self) -> list[Trial]:
        """The candidates that are fit to time. Those with no hope are not compiled, unless a better one has failed."""
        room = processors(self.call.device())
        if not all(can_profile(variant.ir) for variant in self._variants.values()):
            return [self.trials[place] for place in self._compile(list(self._variants))]
        for place, variant in self._variants.items():
            with self.trials[place].refusable():
                self.trials[place].estimate = estimate(variant.fitted(self.call).work(self.call), None, room).seconds
        estimates = {place: seconds for place in self._variants if (seconds := self.trials[place].estimate)}
        waiting, fit = sorted(estimates, key=estimates.__getitem__), list[int]()
        while waiting:
            best = estimates[(fit or waiting)[0]]
            count = max(_ALWAYS_TIMED - len(fit), sum(estimates[place] <= _HOPELESS * best for place in waiting))
            if not count:
                break
            fit, waiting = fit + self._compile(waiting[:count]), waiting[count:]
        for place in waiting:
            self.trials[place].dropped = f"estimated at {estimates[place] / best:.1f} times the best"
        return [self.trials[place] for place in sorted(fit)]

    def _compile(self, places: Sequence[int]) -> list[int]:
        """Returns those of the candidates that are not refused, and do not spill."""
        jobs: dict[int, workers.Job] = {}
        for place in (place for place in places if place in self._variants):
            with self.trials[place].refusable():
                ir = in_place(self._variants[place].fitted(self.call).ir, self.aliases)
                jobs[place] = self.name, loader.source_for(ir)
        distinct = list(dict.fromkeys(jobs.values()))
        compiled = workers.compile_all(distinct)
        binaries = dict(_shown(compiled, len(distinct), f"compiling {self.name}") if places[1:] else compiled)
        for place, job in jobs.items():
            self.trials[place].drop_if_spilling(binaries[job].resources)
        return [place for place in jobs if not self.trials[place].dropped]

    def run(self, tolerance: float | None) -> int:
        """The place of the fastest candidate."""
        tvm_ffi, device = imported("tvm_ffi"), self.call.device()
        stream = current_stream(self.args, device)
        if driver.is_capturing(stream, device):
            raise TileError(f"{self.name} cannot be tuned during graph capture", "make this call once before capturing")
        fit = self.screen()
        if not fit:
            raise none_fit(self.name, self.trials)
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
