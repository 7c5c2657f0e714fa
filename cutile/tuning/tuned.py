"""A kernel that takes the fastest of its candidates for each call: by timing them, or by their estimates."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from cutile.common.shelter import imported
from cutile.common.tables import remember
from cutile.common.tracebacks import Result, user_facing
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op
from cutile.grammar.phases import is_lowered
from cutile.grammar.schedule import Schedule
from cutile.kernels import Kernel, Module
from cutile.runtime.arrays.memory import HOST
from cutile.runtime.binding.aliasing import check_outputs
from cutile.runtime.binding.specialization import Call, all_extents, count_tiles
from cutile.runtime.launch.dispatch import Launcher
from cutile.runtime.launch.variants import Variant
from cutile.tuning.candidates import Candidate, Trial, rounded_up

if TYPE_CHECKING:
    from cutile.tuning.ranking import Ranking
    from cutile.tuning.trials import Tuning


class Tuned(Launcher):
    """Called like its kernel. Only a call that finds no plan gets to `_resolve`, so a warm one costs no more."""

    def __init__(self, kernel: Kernel | Module, candidates: Sequence[Candidate], tolerance: float | None) -> None:
        super().__init__(kernel.name, kernel.parameters)
        self.kernel, self.candidates, self.tolerance = kernel, candidates, tolerance
        self._scheduled: dict[Schedule | None, Kernel | Module] = {None: kernel}
        self._kernels = [(candidate, self._kernel_for(candidate)) for candidate in candidates]
        self._tuned = {name for candidate in candidates for name in candidate.constants}
        self._winners: dict[Hashable, int] = {}
        self._own_gradient = kernel._own_gradient

    def __repr__(self) -> str:
        return f"<{self.kernel!r} tuned over {len(self._kernels)} candidates>"

    def _derive(
        self, ir: Op, wrt: Collection[str] | None, of: Collection[str] | None = None, deterministic: bool = False
    ) -> Any:
        return self.kernel._derive(ir, wrt, of, deterministic)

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
        self._resolved.clear()
        return sorted(tuning.trials, key=lambda trial: (trial.seconds is None, trial.seconds))

    def tuning(self, /, *args: Any, **keywords: Any) -> Tuning:
        """The traced candidates. Its `screen()` compiles them, and needs no GPU."""
        args = self._positional(args, keywords)
        self._require_untuned(keywords)
        tuning: Tuning = imported("cutile.tuning.trials").Tuning(self._kernels, args, keywords)
        return tuning

    def _kernel_for(self, candidate: Candidate) -> Kernel | Module:
        schedule = candidate.schedule
        if not isinstance(schedule, Schedule | None) or (schedule and schedule not in self._scheduled):
            self._scheduled[schedule] = self.kernel.with_schedule(schedule)  # which refuses anything else
        return self._scheduled[schedule]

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

    def _first(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Variant, Call]:
        """The call under the first candidate that traces."""
        self._require_untuned(keywords)
        return next(self._unrefused(lambda place: self._resolve_as(place, args, keywords)))

    def _resolve(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Variant, Call]:
        variant, call = self._first(args, keywords)
        if count_tiles(variant.ir, all_extents(variant.ir, call.extents)) == 0:
            return variant, call
        return self._choose(variant, call, args, keywords)

    def _choose(
        self, variant: Variant, call: Call, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[Variant, Call]:
        if call.device() == HOST:
            return variant, call
        key = variant, call.device(), check_outputs(variant.ir, call)[1], *rounded_up(call.extents).values()
        if key not in self._winners:
            remember(self._winners, key, self.tuning(*args, **keywords).choose(self.tolerance))
        return self._resolve_as(self._winners[key], args, keywords)


class Modelled(Tuned):
    """Its choice follows a call's exact extents, as they decide the waves."""

    def __init__(self, kernel: Kernel | Module, candidates: Sequence[Candidate]) -> None:
        super().__init__(kernel, candidates, None)
        self._chosen: dict[Hashable, Candidate] = {}
        self._flaws: dict[Hashable, str | None] = {}

    @user_facing
    def tune(self, /, *args: Any, **keywords: Any) -> list[Trial]:
        """Ranks the candidates for these arguments, which may be on the CPU. The first is what a GPU would run."""
        ranking = self._ranking(self._positional(args, keywords), keywords)
        ranking.winner(self._flaws, compiling=True)
        return sorted(ranking.trials, key=lambda trial: trial.dropped is not None)

    def _ranking(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Ranking:
        self._first(args, keywords)
        ranking: Ranking = imported("cutile.tuning.ranking").Ranking(self._kernel_for, self.candidates, args, keywords)
        return ranking

    def _choose(
        self, variant: Variant, call: Call, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[Variant, Call]:
        key = variant, call.device(), check_outputs(variant.ir, call)[1], *call.extents.values()
        if key not in self._chosen:
            remember(self._chosen, key, self._ranking(args, keywords).winner(self._flaws, call.device() != HOST))
        return self._kernel_for(self._chosen[key])._resolve(args, {**keywords, **self._chosen[key].constants})


@user_facing
def autotune(
    kernel: Kernel | Module,
    candidates: Iterable[Candidate] = (Candidate(),),
    *,
    by: Literal["time", "model"] = "time",
    tolerance: float | None = None,
) -> Tuned:
    """The kernel under whichever candidate is fastest for a call.

    By "time" they are run on the GPU, once for each size class, and their results must agree to within `tolerance` of
    an output's largest element. By "model" nothing is run: the cost estimator chooses, and also picks the `cluster` and
    the `split` that a candidate leaves unset.
    """
    if by not in ("time", "model"):
        raise TileError(f"autotune was given by={by!r}", 'use "time" or "model"')
    if by == "model" and tolerance is not None:
        raise TileError('a tuning by="model" runs nothing, so has no results to compare', "leave tolerance unset")
    if not isinstance(kernel, Kernel | Module):
        raise TileError(f"autotune was given {kernel!r}", "pass a function under @ct.kernel, or a module")
    listed = list(candidates) if isinstance(candidates, Iterable) else []
    if not listed or not all(isinstance(candidate, Candidate) for candidate in listed):
        raise TileError(f"the candidates are {candidates!r}", "give one or more, as in ct.candidates(bm=[64, 128])")
    for name in (name for candidate in listed for name in candidate.constants if not kernel.is_constant(name)):
        raise TileError(f"{kernel.name} has no constant {name}", "tune keyword-only parameters and ct.Schedule fields")
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise TileError(f"the tolerance is {tolerance!r}", "give a number, 0 or more")
    if by == "model" and isinstance(kernel, Module) and is_lowered(kernel.ir):
        raise TileError(f"{kernel.name} is lowered, so its schedule is built in", "tune the first-level module")
    return Modelled(kernel, listed) if by == "model" else Tuned(kernel, listed, tolerance)
