"""Splits each loop into the steps that need its masks and the steady ones, which do not.

stage.for (0, n) { where(i * 128 + iota < end, x, 0) }
->  stage.for (0, end // 128) { x };  stage.for (end // 128, n) [edge: true] { where(...) }

A step of many products and one masked tile is left to `guard_masks`: its copies would be slow to compile, and spill.
"""

from __future__ import annotations

from functools import partial

from cutile.grammar.nodes import Op, Value, resolved_of
from cutile.lowering.analysis.ir import find
from cutile.lowering.analysis.products import is_crowded
from cutile.lowering.diagnostics import note, walk_name
from cutile.lowering.rewrite import Index, Replacement, Rewriter, rewrite
from cutile.lowering.to_stage.guard_masks import masks_share_a_branch
from cutile.lowering.to_stage.steady_steps import steady_range


def peel_masked_steps(kernel: Op) -> Op:
    def rule(b: Rewriter, loop: Op) -> Replacement:
        if loop.name != "stage.for" or any(inner.get("edge") for inner in find(loop, "stage.for")):
            return None
        if "unroll" in loop.attributes or loop.get("until"):
            return None
        if is_crowded(loop.body.ops) and resolved_of(kernel).producer and masks_share_a_branch(loop):
            return None
        start, stop, *carried = loop.operands
        steady = steady_range(b, loop, b.index(stop))
        if not steady.settled:
            return None
        note(kernel, f"{walk_name(loop)} evaluates its masks only in the steps that they cut")

        def step(masked: bool, *arguments: Index | Value) -> list[Value]:
            values = [argument.value if isinstance(argument, Index) else argument for argument in arguments]
            known = steady.denied(b) if masked else steady.assumed(b)
            mapping = dict(zip(loop.body.arguments, values, strict=True)) | known
            for old in loop.body.arguments:
                mapping[old].name = old.name
            b.copy(loop.body.ops, mapping)
            return [mapping.get(value, value) for value in loop.body.yielded]

        if steady.start:
            carried = b.loop(start, steady.start, carried, partial(step, True), edge=True)
        carried = b.loop(steady.start or start, steady.stop, carried, partial(step, False))
        return b.loop(steady.stop, stop, carried, partial(step, True), edge=True)

    return rewrite(kernel, rule)
