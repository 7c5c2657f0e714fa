"""Keeps a block's accesses to one array in program order, as different threads may make them.

    x = stage.load (t); stage.store (y, t)      ->      x = stage.load (t); stage.sync; stage.store (y, t)

A store needs a sync only on the sides where another access to its array can meet it, in this step or another. One
in a walk that meets none is marked `alone`, which stays true of the copies that later passes make of its step.
"""

from __future__ import annotations

from cutile.grammar.dialects.stage import Access
from cutile.grammar.nodes import Op
from cutile.lowering.analysis.ir import enclosing, find
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite


def insert_syncs(kernel: Op) -> Op:
    paths, accesses = enclosing(kernel), find(kernel, "stage.load", "stage.store")
    before, after = set[Op](), set[Op]()
    for store in find(kernel, "stage.store"):
        access = Access.of(store)
        if access.tensor.tensor.access == "accumulate" or access.tensor.source is not None or store.get("alone"):
            continue
        same = [op for op in accesses if Access.of(op).tensor is access.tensor]
        walked = any(op.name == "stage.for" for op in paths[store])
        again = store.get("again") or (len(same) > 1 and walked)
        store.attributes |= {"alone": True} if walked and not again else {}
        levels = [op for op in paths[store] if op.name == "stage.level" and op["scope"] != "block"]
        for side, needs in ((before, again or same[0] is not store), (after, again or same[-1] is not store)):
            side.update([store, *levels] if needs else ())

    def rule(b: Rewriter, op: Op) -> Replacement:
        if op in before:
            b.op("stage.sync")
        if op not in after:
            return None
        b.block.ops.append(op)
        b.op("stage.sync")
        return []

    return rewrite(kernel, rule)
