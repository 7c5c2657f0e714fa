"""Ends a loop at the first step that does nothing, if what it carries shows that no later one would do anything.

    stage.for (0, n, x) { if f(x): x = g(x) }
    ->  stage.for (0, n, false, x) [until: true] { if f(x): x = g(x); stopped = not f(x) }

The branch stays, so a later pass that makes a plain loop of it again loses only time.
"""

from __future__ import annotations

from cutile.grammar.dtypes import BOOL
from cutile.grammar.nodes import Block, Op, Value
from cutile.lowering.analysis.exits import loop_condition
from cutile.lowering.analysis.uses import ancestry
from cutile.lowering.diagnostics import note, walk_name
from cutile.lowering.rewrite import Rewriter, rewrite


def exit_early(kernel: Op) -> Op:
    def rule(b: Rewriter, loop: Op) -> None:
        condition = loop_condition(loop) if loop.name == "stage.for" and "unroll" not in loop.attributes else None
        if condition is None or ancestry([condition]).isdisjoint(loop.body.arguments):
            return
        with b.inside(Block()) as test:
            stopped = b.math("not", condition)
        loop.body.ops[-1:-1] = test.ops
        loop.body.yielded.insert(0, stopped)
        loop.operands.insert(2, b.constant(False, BOOL))
        loop.body.arguments.insert(1, Value(stopped.type, "stopped"))
        loop.results.insert(0, Value(stopped.type, "stopped", loop))
        loop.attributes["until"] = True
        note(kernel, f"{walk_name(loop)} ends once its condition fails, so its loads are not fetched ahead")

    return rewrite(kernel, rule)
