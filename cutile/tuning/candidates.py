"""The settings among which a tuning chooses, and what becomes of each."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cutile.common.tracebacks import user_facing
from cutile.grammar.errors import TileError
from cutile.grammar.schedule import Schedule

if TYPE_CHECKING:
    from cutile.runtime.cache.binary import Resources


class Candidate:
    """A schedule, or None for the kernel's own, and values for some of its constants."""

    def __init__(self, schedule: Schedule | None = None, /, **constants: Any) -> None:
        self.schedule, self.constants = schedule, constants

    def __repr__(self) -> str:
        schedule = [] if self.schedule is None else [repr(self.schedule)]
        return f"Candidate({', '.join(schedule + [f'{name}={value!r}' for name, value in self.constants.items()])})"


@dataclass
class Trial:
    """What became of a candidate: its median `seconds` on the GPU, their `estimate`, or why it was `dropped`."""

    candidate: Candidate
    launch: Callable[..., None]
    seconds: float | None = None
    dropped: str | None = None
    estimate: float | None = None

    @contextmanager
    def refusable(self) -> Iterator[None]:
        try:
            yield
        except TileError as error:
            self.dropped = f"refused: {error.message}"

    def drop_if_spilling(self, used: Resources) -> None:
        if used.spills:
            self.dropped = f"spills {used.spill_store_bytes} bytes of registers"


def none_fit(name: str, trials: Iterable[Trial]) -> TileError:
    reasons = "".join(f"\n  {trial.candidate}: {trial.dropped}" for trial in trials)
    return TileError(f"no candidate for {name} can be used:{reasons}", "add one with smaller tiles")


@user_facing
def candidates(*schedules: Schedule, **choices: Iterable[Any]) -> list[Candidate]:
    """Every combination of one of the schedules with one of each constant's choices."""
    for name, values in choices.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise TileError(f"the choices for {name} are {values!r}", f"give a list, as in {name}=[{values!r}]")
    return [
        Candidate(schedule, **dict(zip(choices, values, strict=True)))
        for values in itertools.product(*choices.values())
        for schedule in schedules or [None]
    ]


def rounded_up(extents: Mapping[str, int]) -> dict[str, int]:
    """Each extent as a power of two. Calls that agree on these share a winner."""
    return {axis: extent and 1 << (extent - 1).bit_length() for axis, extent in extents.items()}
