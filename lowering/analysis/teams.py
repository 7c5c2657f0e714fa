"""Which threads do each op together."""

from __future__ import annotations

import math
from collections.abc import Iterable

from cutile.grammar.nodes import Op, resolved_of
from cutile.lowering.analysis.ir import find, inner_scope
from cutile.lowering.target import HOPPER, WARP, WARPGROUP

SCOPE_THREADS = {"warpgroup": WARPGROUP, "warp": WARP, "thread": 1}
_LEAST_COLUMNS = 32  # for a warpgroup. With fewer, reading the left operand takes as long as the whole product did.


def partition(mma: Op, warpgroups: int) -> tuple[int, int]:
    """Among how many warpgroups a product's rows are dealt, and among how many of those left over its columns are.

    Where the right operand's buffer is contiguous along the columns, each must get whole panels of it.
    """
    sizes, right = mma.result.tile.sizes, mma.operands[1].buffer
    by_rows = math.gcd(warpgroups, sizes[mma["rows"]] // HOPPER.mma_rows)
    unit = math.lcm(_LEAST_COLUMNS, right.panel if right.shape[-1][0] == mma["columns"] else 1)
    pieces, rest = divmod(sizes[mma["columns"]], unit)
    return by_rows, 1 if rest or mma.get("whole") else math.gcd(warpgroups // by_rows, pieces)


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
