"""Has a warpgroup whose rows all lie past a limit, such as a run's end, pass over the tile.

    for tiles: acc = for i: { acquire; mma; release }; store (acc) [limits: [M]]
    ->  for tiles: if the warpgroup has a row within the limit: the same; else: for i: { acquire; release }

That is possible where the warpgroups never meet, and all that they store is rows of their own.
"""

from __future__ import annotations

from cutile.grammar.dialects import DECLARATIONS
from cutile.grammar.dialects.stage import Access
from cutile.grammar.nodes import Block, Op, Value, resolved_of
from cutile.lowering.analysis.ir import find, find_with, is_tile, together
from cutile.lowering.analysis.uses import leading_to
from cutile.lowering.diagnostics import note
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite
from cutile.lowering.target import HOPPER, WARPGROUP
from cutile.lowering.to_layout.algebra import column_parts, fragment_axes, layout_of
from cutile.lowering.transforms.dce import dce

_KEPT = ("stage.acquire", "stage.reacquire", "stage.turn", "tile.yield")


def skip_idle_warpgroups(kernel: Op) -> Op:
    resolved, mmas = resolved_of(kernel), find(kernel, "stage.mma")
    if not mmas or not resolved.producer or resolved.pingpong or resolved.warpgroups == 1:
        return kernel
    (roles,), rows = find(kernel, "stage.roles"), mmas[0]["rows"]
    tiles = next((op for op in roles.bodies[0].ops if op.name == "stage.for" and find(op, "stage.mma")), None)
    if not resolved.persistent or tiles is None or tiles.results:
        return kernel
    work = together(tiles.body.ops)
    limits = {_limit(op, rows, resolved.warpgroups) for op in find_with(work, "observable")}
    if find(work, "stage.sync", "stage.arrive") or len(limits) != 1:
        return kernel
    limit = limits.pop()
    if limit is None or limit.source not in tiles.body.ops:
        return kernel
    b, ops = Rewriter.of(kernel, Block()), tiles.body.ops
    both = leading_to([limit], ops)
    rings = [op.operands[0] for op in both if op.name == "stage.acquire"]  # the one that hands over the tile's place
    both = [op for op in ops if op in both or (op.name == "stage.release" and op.operands[0] in rings)]
    own = Block(ops=[op for op in tiles.body.ops if op not in both])
    b.location = tiles.location
    has_rows = (b.position("warpgroup") * HOPPER.mma_rows < limit).named("has_rows")
    b.op("tile.if", has_rows.value, bodies=[own, _idle(kernel, own)])
    tiles.body.ops = both + b.block.ops
    note(kernel, f"a warpgroup passes over a tile in which none of its places along {rows} is stored")
    return dce(kernel)


def _limit(effect: Op, rows: str, warpgroups: int) -> Value | None:
    """How many rows a store writes, if each warpgroup holds the next 64 of them."""
    if effect.name != "stage.store" or not is_tile((value := effect.operands[0]).type):
        return None
    layout = layout_of(value)
    in_order = (fragment_axes(layout) or [None])[0] == rows and column_parts(layout) == 1
    return (
        Access.of(effect).counts.get(rows) if in_order and layout.shape[rows] == warpgroups * HOPPER.mma_rows else None
    )


def _idle(kernel: Op, work: Block) -> Block:
    """A copy that only frees slots and passes turns on.

    One thread speaks for its warpgroup, so the warps meet before it frees one.
    """
    b = Rewriter.of(kernel, Block())
    b.copy(work.ops, {})

    def rule(b: Rewriter, op: Op) -> Replacement:
        if op.name == "stage.release":
            with b.inside(Block()) as meeting:
                b.op("stage.sync")
            b.op("stage.team", bodies=[meeting], threads=WARPGROUP)
        elif DECLARATIONS[op.name].effect == "write" and op.name not in _KEPT:
            return [b.constant(0, x.tile) for x in op.results]
        return None

    rewrite(kernel, rule, b.block)
    return b.block
