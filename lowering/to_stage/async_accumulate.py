"""Keeps products in flight from step to step where a loop only accumulates them.

for i: take; acc = mma(a, b, acc); wait 0; release
->  for i: take; acc = mma(a, b, acc); wait 1; if i > 0: release
    wait 0; if there was a step: release
"""

from __future__ import annotations

from cutile.grammar.nodes import Op, resolved_of
from cutile.lowering.analysis.ir import find
from cutile.lowering.analysis.rings import least_depth, only_accumulates, ring_of
from cutile.lowering.diagnostics import note, walk_name
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite


def async_accumulate(kernel: Op) -> Op:
    def rule(b: Rewriter, loop: Op) -> Replacement:
        through_registers = loop.get("prefetch", kernel.get("prefetch")) == "registers"
        if through_registers or not only_accumulates(loop):
            return None
        rings = [ring_of(take) for take in find(loop, "stage.take")]
        if min(map(least_depth, rings)) < (2 if resolved_of(kernel).producer else 3):
            return None
        for ring in rings:
            ring.attributes["late"] = True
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
