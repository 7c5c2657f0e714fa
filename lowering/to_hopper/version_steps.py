"""Has a step that skips several masks test for them all at once, and then run without a branch.

    for i: ...; p = if (a) { mask } { x }; ...; q = if (b) { mask } { y }; ...
    ->  for i: if (a or b) { the step as it was } { the step with p = x and q = y }

Each branch in a step ends the stretch within which ptxas can interleave its work. This is only for steps that end with
no product in flight.
"""

from __future__ import annotations

from functools import partial, reduce

from cutile.grammar.nodes import Block, Op, Value
from cutile.lowering.analysis.ir import find, is_plain, is_tile
from cutile.lowering.analysis.products import ends_with_none_in_flight
from cutile.lowering.analysis.uses import leading_to
from cutile.lowering.rewrite import Rewriter


def version_steps(kernel: Op) -> Op:
    for loop in find(kernel, "stage.for"):
        ops = loop.body.ops
        guards = [op for op in ops if _is_guard(op, ops)]
        if len(guards) > 1 and ends_with_none_in_flight(ops) and not loop.get("edge"):
            _version(kernel, loop, guards)
    return kernel


def _is_guard(op: Op, step: list[Op]) -> bool:
    """Whether an op is a branch that changes some tiles or leaves them alone, on a test that needs only scalars."""
    if op.name != "tile.if" or not is_plain(op) or len(op.bodies[1].ops) != 1 or not is_tile(op.results[0].type):
        return False
    tests = leading_to(op.operands, step)
    return all(is_plain(test) and not any(is_tile(x.type) for x in test.operands) for test in tests)


def _version(kernel: Op, loop: Op, guards: list[Op]) -> None:
    conditions = [guard.operands[0] for guard in guards]
    ops, yielded = loop.body.ops, loop.body.yielded
    cut = next(place for place, op in enumerate(ops) if op.name == "stage.wait" or op in guards)
    tests = leading_to(conditions, ops[cut:])
    b, rest = Rewriter.of(kernel, Block(ops=ops[:cut] + tests)), [op for op in ops[cut:] if op not in tests]
    b.location = loop.location

    def step(skipped: list[Op]) -> list[Value]:
        mapping: dict[Value, Value] = {}
        for op in rest:
            if op in skipped:
                mapping |= zip(op.results, [mapping.get(x, x) for x in op.bodies[1].yielded], strict=True)
            b.copy([op], mapping)
        return [mapping.get(value, value) for value in yielded]

    b.finish(b.branch(reduce(partial(b.math, "or"), conditions), partial(step, []), partial(step, guards)))
    loop.body.ops = b.block.ops
