"""Vector clocks: for each agent, the last of its ticks that is known to have happened.

Each warp is several agents. Its `PROGRESS` orders only control flow. Its `LANES` and its cp.async `COPIES` access
memory through the generic proxy, and each has a twin that says how much of that a proxy fence has covered. Its TMA
`STORES` read through the async proxy. Tensor cores and mbarriers are agents too, numbered as they appear.
"""

from __future__ import annotations

import numpy as np

from cutile.grammar.dtypes import Array

PROGRESS, STORES, LANES, COPIES, FENCED_LANES, FENCED_COPIES = range(6)
AGENTS_OF_WARP = 6
FENCED = FENCED_LANES - LANES  # from an agent to its twin
NEVER = 2**31 - 1  # the tick of what has not happened yet

Clock = Array  # never changed in place; agents past its end are at 0
START: Clock = np.zeros(0, np.int32)


def knows(clock: Clock, agent: int, tick: int) -> bool:
    return agent < len(clock) and bool(clock[agent] >= tick)


def joined(a: Clock, b: Clock) -> Clock:
    if len(a) == len(b):
        return np.maximum(a, b)
    short, long = sorted((a, b), key=len)
    return np.concatenate([np.maximum(short, long[: len(short)]), long[len(short) :]])


def raised(clock: Clock, ticks: dict[int, int]) -> Clock:
    """The clock, with some agents at least at these ticks."""
    later = np.zeros(max(len(clock), max(ticks) + 1), np.int32)
    later[: len(clock)] = clock
    for agent, tick in ticks.items():
        if later[agent] < tick:
            later[agent] = tick
    return later


def fenced(clock: Clock, warps: int) -> Clock:
    """The clock, with all the generic accesses that it knows of covered by a proxy fence."""
    later = raised(clock, {warps * AGENTS_OF_WARP - 1: 0})
    agents = later[: warps * AGENTS_OF_WARP].reshape(warps, AGENTS_OF_WARP)
    agents[:, FENCED_LANES:] = np.maximum(agents[:, FENCED_LANES:], agents[:, LANES:FENCED_LANES])
    return later
