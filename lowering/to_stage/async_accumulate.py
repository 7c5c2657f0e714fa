"""Keeps products in flight from step to step where a loop only accumulates them.

for i: take; acc = mma(a, b, acc); wait 0; release
->  for i: take; acc = mma(a, b, acc); wait 1; if i > 0: release
    wait 0; if there was a step: release
"""

from __future__ import annotations

from cutile.grammar.nodes import Op
from cutile.lowering.analysis.rings import least_depth, ring_of
from cutile.lowering.rewrite import Replacement, Rewriter, find, made_by, note, rewrite, users, walk_name


def async_accumulate(kernel: Op) -> Op:
    def rule(b: Rewriter, loop: Op) -> Replacement:
        through_registers = loop.get("prefetch", kernel.get("prefetch")) == "registers"
        if through_registers or not only_accumulates(loop, 2 if kernel["producer"] else 3):
            return None
        note(kernel, f"{walk_name(loop)} keeps a step's products in flight, and frees each slot a step late")
        (start, stop), yielded = loop.operands[:2], loop.body.ops[-1]
        waits, releases = find(loop, "stage.wait"), find(loop, "stage.release")
        products = {wait.result: wait.operands[0] for wait in waits}
        sums = [i for i, value in enumerate(yielded.operands) if value in products]
        loop.body.ops = [op for op in loop.body.ops[:-1] if op not in waits + releases]
        for op in [*loop.body.ops, yielded]:
            op.operands = [products.get(operand, operand) for operand in op.operands]
        with b.inside(loop.body):
            b.op("stage.wait", pending=len(waits))
            with b.when(b.index(start) < loop.body.arguments[0]):
                b.copy(releases, {})
        loop.body.ops.append(yielded)
        b.block.ops.append(chained := loop.clone())
        results = list(chained.results)
        for i, result in zip(sums, b.op("stage.wait", *(results[i] for i in sums), pending=0).results, strict=True):
            results[i] = result
        with b.when(b.index(start) < stop):
            b.copy(releases, {})
        return results

    return rewrite(kernel, rule)


def only_accumulates(loop: Op, depth: int) -> bool:
    """Whether a loop's products read rings of at least that depth, and pass their sums only to each other."""
    mmas = find(loop, "stage.mma") if loop.name == "stage.for" else []
    if not mmas or len(find(loop, "stage.wait")) != len(mmas) or any(op.bodies for op in loop.body.ops):
        return False
    if any(least_depth(ring_of(take)) < depth for take in find(loop, "stage.take")):
        return False
    if not all(made_by(operand, "stage.take") for mma in mmas for operand in mma.operands[:2]):
        return False
    uses, reached = users(loop), 0
    for total, yielded in zip(loop.body.arguments[1:], loop.body.yielded, strict=True):
        links = []
        while len(uses[total]) == 1 and (mma := uses[total][0]).name == "stage.mma":
            links.append(mma)
            total = uses[mma.result][0].result
        if links and total is yielded and len(uses[total]) == 1 and len({mma["rows"] for mma in links}) == 1:
            reached += len(links)
    return reached == len(mmas)
