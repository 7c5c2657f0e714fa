"""A choice by the cost estimator, which runs nothing. It also fills in each candidate's `cluster` and `split`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any

from cutile.grammar.nodes import Op
from cutile.lowering.cost.search import ranked, schedules
from cutile.lowering.pipeline import lower
from cutile.runtime.binding.aliasing import check_outputs, in_place
from cutile.runtime.binding.specialization import Call
from cutile.runtime.launch import loader
from cutile.runtime.launch.dispatch import Launcher
from cutile.runtime.launch.occupancy import processors
from cutile.runtime.launch.variants import Variant
from cutile.tuning.candidates import Candidate, Trial, none_fit


class Ranking:
    """The `trials` for one call, best first. Each candidate is profiled once, and only the best are lowered whole."""

    def __init__(
        self,
        kernel_for: Callable[[Candidate], Launcher],
        candidates: Sequence[Candidate],
        args: Sequence[Any],
        keywords: Mapping[str, Any],
    ) -> None:
        self.kernel_for, self.args, self.keywords = kernel_for, args, keywords
        options, refused, room = [], [], 0
        for candidate in candidates:
            trial = self._trial(candidate)
            with trial.refusable():
                variant, call = self.resolve(candidate)
                work, room = variant.work(call), processors(call.device())
                options += [(candidate.constants, work, schedule) for schedule in schedules(work)]
            refused += [trial] * bool(trial.dropped)
        self.trials = [self._trial(Candidate(x, **own), found.seconds) for own, x, found in ranked(options, room)]
        self.trials += refused

    def _trial(self, candidate: Candidate, estimate: float | None = None) -> Trial:
        return Trial(candidate, functools.partial(self._launch, candidate), estimate=estimate)

    def _launch(self, candidate: Candidate, /, *args: Any) -> None:
        self.kernel_for(candidate)(*args, **self.keywords, **candidate.constants)

    def resolve(self, candidate: Candidate) -> tuple[Variant, Call]:
        return self.kernel_for(candidate)._resolve(self.args, {**self.keywords, **candidate.constants})

    def winner(self, flaws: MutableMapping[Hashable, str | None], compiling: bool) -> Candidate:
        """The first that lowering does not refuse and, if `compiling`, that does not spill. `flaws` remembers which."""
        for trial in (trial for trial in self.trials if not trial.dropped):
            with trial.refusable():
                variant, call = self.resolve(trial.candidate)
                aliases = check_outputs(variant.ir, call)[1]
                if (key := (variant, aliases, compiling)) not in flaws:
                    flaws[key] = _flaw(trial, in_place(variant.ir, aliases), compiling)
                trial.dropped = flaws[key]
            if not trial.dropped:
                return trial.candidate
        raise none_fit(self.kernel_for(self.trials[0].candidate).name, self.trials)


def _flaw(trial: Trial, kernel: Op, compiling: bool) -> str | None:
    with trial.refusable():
        if compiling:
            trial.drop_if_spilling(loader.fetch(kernel)[1].resources)
        else:
            lower(kernel)
    return trial.dropped
