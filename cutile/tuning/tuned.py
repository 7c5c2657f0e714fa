"""A kernel that takes the fastest of its candidates for each size class of its calls."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from cutile.common.shelter import imported
from cutile.common.tables import remember
from cutile.common.tracebacks import user_facing
from cutile.grammar.errors import TileError
from cutile.kernels import Kernel, Module
from cutile.runtime import driver
from cutile.runtime.arrays.memory import HOST
from cutile.runtime.binding.aliasing import check_outputs
from cutile.runtime.binding.specialization import Call, all_extents, count_tiles
from cutile.runtime.launch.dispatch import Launcher, Variant, log
from cutile.tuning.candidates import Candidate

if TYPE_CHECKING:
    from cutile.tuning.trials import Trial, Tuning


def _size_class(call: Call) -> dict[str, int]:
    """Each extent, rounded up to a power of two."""
    return {axis: extent and 1 << (extent - 1).bit_length() for axis, extent in call.extents.items()}


class Tuned(Launcher):
    """Called like its kernel. Only a call that finds no plan gets to `_resolve`, so a warm one costs no more."""

    def __init__(self, kernel: Kernel | Module, candidates: Sequence[Candidate], tolerance: float | None) -> None:
        super().__init__(kernel.name, kernel.parameters)
        self.kernel, self.candidates, self.tolerance = kernel, candidates, tolerance
        self._kernels = [(x, kernel if x.schedule is None else kernel.with_schedule(x.schedule)) for x in candidates]
        self._tuned = {name for candidate in candidates for name in candidate.constants}
        self._winners: dict[Hashable, int] = {}

    def __repr__(self) -> str:
        return f"<{self.kernel!r} tuned over {len(self._kernels)} candidates>"

    def is_constant(self, keyword: str) -> bool:
        return self.kernel.is_constant(keyword)

    def outputs(self, constants: Mapping[str, Any]) -> list[int]:
        places, refusals = set[int](), []
        for candidate in self.candidates:
            try:
                places.update(self.kernel.outputs({**constants, **candidate.constants}))
            except TileError as error:
                refusals.append(error)
        if len(refusals) == len(self.candidates):
            raise refusals[0]
        return sorted(places)

    @user_facing
    def tune(self, /, *args: Any, **keywords: Any) -> list[Trial]:
        """Tunes for these arguments, whatever is on record, and writes none of them. The fastest trial is first."""
        records = imported("cutile.tuning.records")
        tuning = self.tuning(*args, **keywords)
        if tuning.call.device() == HOST:
            raise TileError(f"tuning {self.name} needs a GPU, and the arrays are on the CPU", "pass CUDA arrays")
        with records.turn():
            self._run(tuning)
        self._winners.clear()
        self._plans.clear()
        return sorted(tuning.trials, key=lambda trial: (trial.seconds is None, trial.seconds))

    def tuning(self, /, *args: Any, **keywords: Any) -> Tuning:
        """The traced candidates. Its `screen()` compiles them, and needs no GPU."""
        args = self._positional(args, keywords)
        self._require_untuned(keywords)
        tuning: Tuning = imported("cutile.tuning.trials").Tuning(self._kernels, args, keywords)
        return tuning

    def _defaults(self) -> Sequence[Any]:
        return self.kernel._defaults()

    def _require_untuned(self, keywords: Mapping[str, Any]) -> None:
        for name in sorted(keywords.keys() & self._tuned):
            raise TileError(f"this call of {self.name} passes {name}, which is tuned", "call .kernel to choose it")

    def _resolve_as(self, place: int, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Variant, Call]:
        candidate, kernel = self._kernels[place]
        return kernel._resolve(args, {**keywords, **candidate.constants})

    def _first_traced(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Variant, Call]:
        refusals = []
        for place in range(len(self._kernels)):
            try:
                return self._resolve_as(place, args, keywords)
            except TileError as error:
                refusals.append(error)
        raise refusals[0]

    def _resolve(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Variant, Call]:
        self._require_untuned(keywords)
        variant, call = self._first_traced(args, keywords)
        if call.device() == HOST or count_tiles(variant.ir, all_extents(variant.ir, call.extents)) == 0:
            return variant, call
        key = variant, call.device(), check_outputs(variant.ir, call)[1], *_size_class(call).values()
        if key not in self._winners:
            remember(self._winners, key, self._choose(self.tuning(*args, **keywords)))
        return self._resolve_as(self._winners[key], args, keywords)

    def _choose(self, tuning: Tuning) -> int:
        records = imported("cutile.tuning.records")

        def recorded() -> int | None:
            place = records.winner(self._key(tuning))
            return place if type(place) is int and tuning.screen(only=place) else None  # the compiler may have changed

        if (place := recorded()) is None:
            with records.turn():
                if (place := recorded()) is None:  # unless another process has tuned it meanwhile
                    place = self._run(tuning)
        return place

    def _run(self, tuning: Tuning) -> int:
        records = imported("cutile.tuning.records")
        place = tuning.run(self.tolerance)
        key, best = self._key(tuning), tuning.trials[place]
        log.info("tuned %s: %s takes %.3g s", key, best.candidate, best.seconds)
        records.save(key, {"winner": place, "candidate": repr(best.candidate), "seconds": best.seconds})
        return place

    def _key(self, tuning: Tuning) -> str:
        gpu = driver.hopper(tuning.call.device())
        sizes = " ".join(f"{axis}<={most}" for axis, most in _size_class(tuning.call).items())
        return f"{self.name} at {sizes} on {gpu.name} with {gpu.multiprocessors} SMs, {tuning.digest()}"


@user_facing
def autotune(kernel: Kernel | Module, candidates: Iterable[Candidate], *, tolerance: float | None = None) -> Tuned:
    """The kernel under whichever candidate is fastest for a call's device and size class.

    Candidates' results must agree to within `tolerance` of an output's largest element.
    """
    if not isinstance(kernel, Kernel | Module):
        raise TileError(f"autotune was given {kernel!r}", "pass a function under @ct.kernel, or a module")
    listed = list(candidates) if isinstance(candidates, Iterable) else []
    if not listed or not all(isinstance(candidate, Candidate) for candidate in listed):
        raise TileError(f"the candidates are {candidates!r}", "give one or more, as in ct.candidates(bm=[64, 128])")
    for name in (name for candidate in listed for name in candidate.constants if not kernel.is_constant(name)):
        raise TileError(f"{kernel.name} has no constant {name}", "tune keyword-only parameters and ct.Schedule fields")
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise TileError(f"the tolerance is {tolerance!r}", "give a number, 0 or more")
    return Tuned(kernel, listed, tolerance)
