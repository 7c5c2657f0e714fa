"""The settings among which a tuning chooses."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from cutile.common.tracebacks import user_facing
from cutile.grammar.errors import TileError
from cutile.grammar.schedule import Schedule


class Candidate:
    """A schedule, or None for the kernel's own, and values for some of its constants."""

    def __init__(self, schedule: Schedule | None = None, /, **constants: Any) -> None:
        self.schedule, self.constants = schedule, constants

    def __repr__(self) -> str:
        schedule = [] if self.schedule is None else [repr(self.schedule)]
        return f"Candidate({', '.join(schedule + [f'{name}={value!r}' for name, value in self.constants.items()])})"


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
