"""Keeps a block's accesses to one array in program order, as different threads may make them.

x = stage.load (t); stage.store (y, t)      ->      x = stage.load (t); stage.sync; stage.store (y, t); stage.sync

A store that no other access to its array can meet, in this step or another, needs nothing.
"""

from __future__ import annotations

from cutile.grammar.dialects.stage import Access
from cutile.grammar.nodes import Op
from cutile.lowering.rewrite import Replacement, Rewriter, find, rewrite


def order(kernel: Op) -> Op:
    stores = [Access.of(op).tensor for op in find(kernel, "stage.store")]
    loaded = [op.operands[0] for op in find(kernel, "stage.load")]
    updated = any(tensor.tensor.access == "update" and tensor.source is None for tensor in loaded)
    ordered: set[Op] = set()
    walked = {store for loop in find(kernel, "stage.for") for store in find(loop, "stage.store")}

    def rule(b: Rewriter, op: Op) -> Replacement:
        if op.name == "stage.store" and (access := Access.of(op)).tensor.tensor.access != "accumulate":
            scattered = op in walked and not access.is_box
            needs = access.tensor.source is None and (updated or scattered or stores.count(access.tensor) > 1)
        else:
            inner = op.name == "stage.level" and op["scope"] != "block"
            needs = inner and (updated or not ordered.isdisjoint(op.body.walk()))
        if not needs:
            return None
        ordered.add(op)
        b.op("stage.sync")
        b.block.ops.append(op)
        b.op("stage.sync")
        return []

    return rewrite(kernel, rule)
