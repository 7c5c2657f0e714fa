"""A kernel that takes the fastest of its candidates for each size class of its calls."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from cutile.common.shelter import imported
from cutile.common.tables import remember
from cutile.common.tracebacks import Result, user_facing
from cutile.grammar.errors import TileError
from cutile.kernels import Kernel, Module
from cutile.runtime.arrays.memory import HOST
from cutile.runtime.binding.aliasing import check_outputs
from cutile.runtime.binding.specialization import Call, all_extents, count_tiles
from cutile.runtime.launch.dispatch import Launcher, Variant
from cutile.tuning.candidates import Candidate, rounded_up

if TYPE_CHECKING:
    from cutile.tuning.trials import Trial, Tuning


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
        each = self._unrefused(lambda place: self.kernel.outputs({**constants, **self.candidates[place].constants}))
        return sorted({output for outputs in each for output in outputs})

    @user_facing
    def tune(self, /, *args: Any, **keywords: Any) -> list[Trial]:
        """Tunes for these arguments, whatever is on record, and writes none of them. The fastest trial is first."""
        tuning = self.tuning(*args, **keywords)
        if tuning.call.device() == HOST:
            raise TileError(f"tuning {self.name} needs a GPU, and the arrays are on the CPU", "pass CUDA arrays")
        tuning.choose(self.tolerance, afresh=True)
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

    def _unrefused(self, attempt: Callable[[int], Result]) -> Iterator[Result]:
        """What it gives for each candidate that it does not refuse. If it refuses all, the first refusal is raised."""
        refusals = []
        for place in range(len(self.candidates)):
            try:
                yield attempt(place)
            except TileError as error:
                refusals.append(error)
        if len(refusals) == len(self.candidates):
            raise refusals[0]

    def _resolve(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Variant, Call]:
        self._require_untuned(keywords)
        variant, call = next(self._unrefused(lambda place: self._resolve_as(place, args, keywords)))
        if call.device() == HOST or count_tiles(variant.ir, all_extents(variant.ir, call.extents)) == 0:
            return variant, call
        key = variant, call.device(), check_outputs(variant.ir, call)[1], *rounded_up(call.extents).values()
        if key not in self._winners:
            remember(self._winners, key, self.tuning(*args, **keywords).choose(self.tolerance))
        return self._resolve_as(self._winners[key], args, keywords)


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
