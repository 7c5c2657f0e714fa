"""Which threads do each op together."""

from __future__ import annotations

from collections.abc import Iterable

from cutile.grammar.nodes import Op, resolved_of
from cutile.lowering.analysis.ir import find, inner_scope
from cutile.lowering.target import WARP, WARPGROUP

SCOPE_THREADS = {"warpgroup": WARPGROUP, "warp": WARP, "thread": 1}


def scope_threads(kernel: Op, path: Iterable[Op]) -> int:
    """The threads in one instance of the innermost level around an op, before the levels are dealt out."""
    resolved = resolved_of(kernel)
    return SCOPE_THREADS.get(inner_scope(path)) or WARPGROUP * (1 if resolved.pingpong else resolved.warpgroups)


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
