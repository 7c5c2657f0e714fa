"""Which ops use a value, and what a value is computed from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

from cutile.grammar.nodes import Op, Value
from cutile.lowering.analysis.ir import within

Node = TypeVar("Node")


def reachable(starts: Iterable[Node], onward: Callable[[Node], Iterable[Node]]) -> set[Node]:
    seen, pending = set(), list(starts)
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += onward(node)
    return seen


def users(root: Op) -> defaultdict[Value, list[Op]]:
    found: defaultdict[Value, list[Op]] = defaultdict(list)
    for op in within(root):
        for operand in op.operands:
            found[operand].append(op)
    return found


def inputs(op: Op) -> list[Value]:
    """The values from outside an op that it, or any op inside it, uses."""
    if not op.bodies:
        return op.operands
    ops = list(within(op))
    own = {value for inner in ops for value in inner.results}
    own.update(argument for inner in ops for body in inner.bodies for argument in body.arguments)
    return list(dict.fromkeys(operand for inner in ops for operand in inner.operands if operand not in own))


def ancestry(values: Iterable[Value], back_to: str = "") -> set[Value]:
    """The given values and all that they come from, as far back as blocks' arguments, or the ops of one name."""
    return reachable(values, lambda x: inputs(op) if (op := x.source) and op.name != back_to else ())


def leading_to(values: Iterable[Value], ops: Iterable[Op]) -> list[Op]:
    """Those of `ops` that the values are computed by."""
    needed = ancestry(values)
    return [op for op in ops if not needed.isdisjoint(op.results)]


def following_from(values: Iterable[Value], ops: Iterable[Op]) -> list[Op]:
    """Those of `ops` that use the values, directly or through one another."""
    tainted, found = set(values), []
    for op in ops:
        if not tainted.isdisjoint(inputs(op)):
            tainted.update(op.results)
            found.append(op)
    return found


def using(value: Value, ops: Iterable[Op]) -> list[Op]:
    """Those of `ops` that use a value, in themselves or in their bodies."""
    return [op for op in ops if value in inputs(op)]


def wait_for(mma: Op, ops: Iterable[Op]) -> Op:
    """The `stage.wait` that hands on a product's result."""
    return next(op for op in using(mma.result, ops) if op.name == "stage.wait")
