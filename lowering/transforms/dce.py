"""Removes ops, carried values and results of branches on which no effect depends."""

from __future__ import annotations

from cutile.grammar.dialects import DECLARATIONS
from cutile.grammar.nodes import Block, Op, Value
from cutile.lowering.analysis.ir import has_trait
from cutile.lowering.analysis.uses import reachable


def dce(kernel: Op) -> Op:
    """A plain op stands for its results. Those of an op with bodies live or die one by one."""
    owners: dict[Op | Value, Op] = {}
    needs: dict[Op | Value, list[Value]] = {}
    roots: list[Op | Value] = []

    def survey(parent: Op) -> None:
        for body in parent.bodies:
            for op in body.ops:
                owners[op], needs[op] = parent, op.operands
                if op.bodies:
                    needs[op] = op.operands[: _first_member(op) if has_trait(op, "combines") else _first_carried(op)]
                    needs[op] += op.results[:1] if op.get("until") else []
                    needs.update(_flows(op).items())
                    owners.update(dict.fromkeys(op.results, op))
                    survey(op)
                if DECLARATIONS[op.name].effect == "write" and op.name != "tile.yield":
                    roots.append(op)

    def needed_by(item: Op | Value) -> list[Op | Value]:
        found: list[Op | Value] = [owners.get(item, kernel)]
        for value in needs.get(item, ()):
            found.append(value.source if value.source and not value.source.bodies else value)
        return found

    survey(kernel)
    _sweep(kernel.body, reachable(roots, needed_by))
    return kernel


def _first_carried(op: Op) -> int | None:
    """Where a loop's carried values start among its operands."""
    operands = DECLARATIONS[op.name].operands
    return len(operands) - 1 if operands[-1:] == ("carried*",) else None


def _first_member(op: Op) -> int:
    """Where the values that an op combines start among its operands."""
    return len(op.operands) - len(op.results)


def _flows(op: Op) -> dict[Value, list[Value]]:
    """For the results and carried arguments of an op with bodies, the values that they need."""
    flows = {result: [body.yielded[i] for body in op.bodies] for i, result in enumerate(op.results)}
    if (first := _first_carried(op)) is not None:
        carried = zip(op.results, op.body.arguments[1:], op.operands[first:], strict=True)
        for result, argument, initial in carried:
            flows[result] += [argument, initial]
            flows[argument] = [result]
    if has_trait(op, "combines"):
        for i, result in enumerate(op.results):
            flows[result].append(op.operands[_first_member(op) + i])
            flows |= {argument: [result] for argument in op.body.arguments[i :: len(op.results)]}
    return flows


def _sweep(block: Block, live: set[Op | Value]) -> None:
    block.ops = [op for op in block.ops if op in live or (op.name == "tile.yield" and op.operands)]
    for op in block.ops:
        if not op.bodies:
            continue
        for i in reversed([i for i, result in enumerate(op.results) if result not in live]):
            if has_trait(op, "combines"):
                del op.operands[_first_member(op) + i], op.body.arguments[len(op.results) + i], op.body.arguments[i]
            del op.results[i]
            for body in op.bodies:
                del body.yielded[i]
            if (first := _first_carried(op)) is not None:
                del op.operands[first + i], op.body.arguments[1 + i]
        for body in op.bodies:
            _sweep(body, live)
