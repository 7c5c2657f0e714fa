"""Builds the place of a team in its block, and of a block in its cluster."""

from __future__ import annotations

import math

from cutile.lowering.analysis.teams import SCOPE_THREADS
from cutile.lowering.rewrite import Index, Rewriter


def team_number(b: Rewriter, threads: int) -> Index:
    """The position in its block of this thread's team, which is a warpgroup or smaller."""
    return b.position(next(scope for scope, size in SCOPE_THREADS.items() if size == threads))


def rank_along(b: Rewriter, cluster: dict[str, int], axis: str) -> Index:
    return b.position("block") // rank_stride(cluster, axis) % cluster[axis]


def rank_stride(cluster: dict[str, int], axis: str) -> int:
    return math.prod(list(cluster.values())[: list(cluster).index(axis)])
