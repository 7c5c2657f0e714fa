"""Sends through shared memory the other loads of a walk that gain by arriving early, and those that ask for it.

    x = stage.load (t, ...)      ->      x = stage.read (stage.hold (stage.load (t, ...)))

By default those are the loads that TMA can move, in a walk that has a product. A schedule or a walk that sets a depth,
a prefetch or a producer stages all the loads of its walks.
"""

from __future__ import annotations

from cutile.grammar.dialects.stage import Access
from cutile.grammar.nodes import Op, axes_of
from cutile.lowering import scratch
from cutile.lowering.analysis.copy_engines import obstacles
from cutile.lowering.analysis.ir import enclosing, find, inner_scope, is_movable, is_tile
from cutile.lowering.analysis.loads import for_threads, in_fills, is_known_early, unmasked
from cutile.lowering.analysis.uses import ancestry
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite
from cutile.lowering.scratch import hold


def promote_to_shared(kernel: Op) -> Op:
    paths, filled = enclosing(kernel), in_fills(kernel)
    chosen = set()
    for op in reversed(find(kernel, "stage.load", "tile.staged")):
        if op.result not in filled and is_tile(op.result.type) and _gains(kernel, op, paths[op]):
            chosen.add(op)
            filled |= ancestry(op.results)

    def rule(b: Rewriter, op: Op) -> Replacement:
        if op not in chosen:
            return None
        b.block.ops.append(copy := op.clone())
        buffer = hold(b, copy.result, for_threads(unmasked(copy.result)[0]))
        return scratch.read(b, buffer, op.result.tile)

    return rewrite(kernel, rule)


def _gains(kernel: Op, op: Op, path: tuple[Op, ...]) -> bool:
    if op.name == "tile.staged":
        return True
    tensor, walk = op.operands[0].tensor, path[-1] if path[-1].name == "stage.for" else None
    if not is_movable(op) or tensor.staging == "lanes" or inner_scope(path) == "thread":
        return False
    if tensor.staging or tensor.delivery:
        return True
    if walk is None or not is_known_early(op.operands, path):
        return False
    if not find(walk, "stage.hold"):
        return any(owner.get(field) for owner in (walk, kernel) for field in ("depth", "prefetch", "producer"))
    return obstacles(Access.of(op), for_threads(op.result), axes_of(kernel))["tma"] is None
