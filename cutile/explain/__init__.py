"""Explains a kernel: what lowering chose and why, what it takes of a multiprocessor, and how its pipeline runs."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np

from cutile.common.tracebacks import user_facing
from cutile.explain import sections, svg, terminal
from cutile.explain.timeline import Timeline, timeline_of
from cutile.grammar.nodes import Op
from cutile.runtime.binding.specialization import all_extents
from cutile.runtime.cache.binary import Resources
from cutile.runtime.launch import loader
from cutile.simulator.checker import Checkable, CheckableModule, bound, lowered, results_of
from cutile.simulator.interpreter import Machine
from cutile.simulator.samples import sample

_TILES = 6  # along each axis, in the call that is drawn
_MOST_ELEMENTS = 2**22  # of a call that is drawn as it is


@dataclass(frozen=True, repr=False)
class Explanation:
    """Prints as text, and shows as a picture in a notebook. `resources` is None if nothing was compiled."""

    lowered: Op
    resources: Resources | None
    timeline: Timeline

    def text(self, width: int = 120) -> str:
        parts = {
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
    ir, values, sizes = bound(kernel, arguments or (), extents or {})
    if sum(map(np.size, values)) > _MOST_ELEMENTS:
        invented, sizes = sample(ir, (), 0, tiles=_TILES, steps=_TILES)
        values = [new if isinstance(new, np.ndarray) else old for old, new in zip(values, invented, strict=True)]
        sizes = all_extents(ir, sizes)
    return _explain(ir, values, sizes, compile)


def explain_file(module: CheckableModule, words: Sequence[str], *, compile: bool) -> Explanation:
    return _explain(*bound(module, *sample(module.ir, words, 0, tiles=_TILES, steps=_TILES)), compile)


def _explain(ir: Op, arguments: Sequence[Any], extents: Mapping[str, int], compile: bool) -> Explanation:
    kernel, log = lowered(ir), dict[Any, list[Any]]()
    with redirect_stdout(io.StringIO()):
        results_of(kernel, arguments, extents, Machine(processors=1, log=log))
    resources = loader.fetch(kernel)[1].resources if compile else None
    return Explanation(kernel, resources, timeline_of(kernel, extents, log))
