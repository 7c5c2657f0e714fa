"""Which threads do each op together."""

from __future__ import annotations

from collections.abc import Iterable

from cutile.grammar.nodes import Op
from cutile.lowering.rewrite import Index, Rewriter, find, inner_scope
from cutile.lowering.target import WARP, WARPGROUP

SCOPE_THREADS = {"warpgroup": WARPGROUP, "warp": WARP, "thread": 1}


def scope_threads(kernel: Op, path: Iterable[Op]) -> int:
    """The threads in one instance of the innermost level around an op, before the levels are dealt out."""
    return SCOPE_THREADS.get(inner_scope(path)) or WARPGROUP * int(1 if kernel["pingpong"] else kernel["warpgroups"])


def teams(kernel: Op) -> dict[Op, int]:
    """The size of the team that does each op on the device."""
    (launch,) = find(kernel, "stage.launch")
    sizes: dict[Op, int] = {launch: launch["team"]}
    pending = [launch]
    for op in pending:
        for number, body in enumerate(op.bodies):
            outer = WARPGROUP if op.name == "stage.roles" and number else sizes[op]
            sizes.update(dict.fromkeys(body.ops, op["threads"] if op.name == "stage.team" else outer))
            pending += body.ops
    return sizes


def team_number(b: Rewriter, threads: int) -> Index:
    """The position in its block of this thread's team, which is a warpgroup or smaller."""
    return b.position(next(scope for scope, size in SCOPE_THREADS.items() if size == threads))
