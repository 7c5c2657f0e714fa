"""Explains a kernel: what bounds it, what lowering chose, what it takes, and how its pipeline runs."""

from __future__ import annotations

import io
import itertools
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np

from cutile.common.tracebacks import user_facing
from cutile.explain import accesses, findings, sections, svg, terminal
from cutile.explain.findings import Finding
from cutile.explain.limits import bounds, summary
from cutile.explain.timeline import Timeline, timeline_of
from cutile.grammar.nodes import Op
from cutile.lowering.cost.estimator import Estimate, estimate
from cutile.lowering.cost.profile import Profile, can_profile
from cutile.runtime.binding.specialization import all_extents
from cutile.runtime.cache.binary import Resources
from cutile.runtime.launch import loader
from cutile.simulator.checker import Checkable, CheckableModule, bound, lowered, results_of
from cutile.simulator.interpreter import Machine
from cutile.simulator.samples import sample

_TILES = 6  # along each axis, in the call that is drawn
_MOST_ELEMENTS = 2**22  # of a call that is drawn as it is
_TOO_LATE = "not estimated: explain the kernel as it was in the phase buffers, or before"


@dataclass(frozen=True, repr=False)
class Explanation:
    """Prints as text, and shows as a picture in a notebook.

    `resources` is None if nothing was compiled, and `estimate` if the kernel was given with its loops scheduled.
    """

    lowered: Op
    resources: Resources | None
    timeline: Timeline
    estimate: Estimate | None
    summary: list[str]
    bounds: list[Finding]
    wastes: list[Finding]

    @property
    def findings(self) -> list[Finding]:
        """What bounds the call, and then all that costs it much."""
        compiled = findings.from_compile(self.lowered, self.resources) if self.resources else ()
        return [*self.bounds, *compiled, *self.wastes]

    def text(self, width: int = 120) -> str:
        lines = [finding.lines() for finding in self.findings]
        parts = {
            "Bound": [*itertools.chain(*lines[: len(self.bounds)]), *self.summary],
            "Costs": [*itertools.chain(*lines[len(self.bounds) :])] or ["nothing else was found to cost much"],
            "Choices": sections.choices(self.lowered),
            "Shared memory": sections.shared_memory(self.lowered),
            "Threads and registers": sections.registers(self.lowered, self.resources),
            "Pipeline": terminal.draw(self.timeline, width - 2),
        }
        return "\n\n".join("\n  ".join([title, *map(terminal.plain, lines)]) for title, lines in parts.items())

    def svg(self) -> str:
        return svg.draw(self.timeline)

    def __repr__(self) -> str:
        return self.text()

    def _repr_svg_(self) -> str:
        return self.svg()


@user_facing
def explain(
    kernel: Checkable,
    arguments: Sequence[Any] | None = None,
    extents: Mapping[str, Any] | None = None,
    *,
    compile: bool = True,
) -> Explanation:
    """Explains the kernel that a call would run. A module needs no arguments; the rest is as for `check`.

    The pipeline of a large call is drawn for a smaller one, with the same scalars.
    """
    if arguments is None and isinstance(kernel, CheckableModule):
        return explain_file(kernel, (), compile=compile)
    return _explain(*bound(kernel, arguments or (), extents or {}), compile)


def explain_file(module: CheckableModule, words: Sequence[str], *, compile: bool) -> Explanation:
    return _explain(*bound(module, *sample(module.ir, words, 0, tiles=_TILES, steps=_TILES)), compile)


def _explain(ir: Op, arguments: Sequence[Any], extents: Mapping[str, int], compile: bool) -> Explanation:
    kernel = lowered(ir)
    timeline = _timeline(ir, kernel, arguments, extents)
    resources = loader.fetch(kernel)[1].resources if compile else None
    work = Profile(ir).work(extents, arguments) if can_profile(ir) else None
    wastes = [*accesses.uncoalesced(kernel, extents, work), *accesses.bank_conflicts(kernel, extents)]
    if work is None:
        return Explanation(kernel, resources, timeline, None, [_TOO_LATE], [], wastes)
    found, wastes = estimate(work), [*wastes, *findings.lost_overlaps(kernel, work)]
    limits = [*bounds(ir, kernel, work, found)]
    return Explanation(kernel, resources, timeline, found, summary(work, found), limits, wastes)


def _timeline(ir: Op, kernel: Op, arguments: Sequence[Any], extents: Mapping[str, int]) -> Timeline:
    if sum(map(np.size, arguments)) > _MOST_ELEMENTS:
        invented, extents = sample(ir, (), 0, tiles=_TILES, steps=_TILES)
        arguments = [new if isinstance(new, np.ndarray) else old for old, new in zip(arguments, invented, strict=True)]
        extents = all_extents(ir, extents)
    log = dict[Any, list[Any]]()
    with redirect_stdout(io.StringIO()):
        results_of(kernel, arguments, extents, Machine(processors=1, log=log))
    return timeline_of(kernel, extents, log)
