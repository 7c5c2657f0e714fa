"""Makes a kernel a nest, with fewer kinds of op.

A value that the forward pass could save is marked with its `origins`: what it is in the kernel.
"""

from __future__ import annotations

from collections.abc import Collection

from cutile.gradients.building import Copies, NestBuilder
from cutile.gradients.flow import is_float
from cutile.gradients.rules import refusal
from cutile.gradients.space import Space
from cutile.grammar.dialects import DECLARATIONS
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import ValueType
from cutile.lowering.analysis.ir import constant_of, find, made_by
from cutile.lowering.analysis.uses import ancestry, inputs
from cutile.lowering.rewrite import Replacement

_KNOWN = {f"tile.{name}" for name in ("level", "walk", "if", "yield", "store", "atomic", "scan", "fold")}


def prepared(space: Space) -> Op:
    b, ops = NestBuilder(space), space.kernel.body.ops
    level = next(op for op in ops if op.name == "tile.level")
    merged = {x: y for op in find(level, "tile.merge") for x, y in zip(op.operands, op.results, strict=True)}
    scalars = [x for x in space.shared if isinstance(x.type, ValueType)]
    subtracting = {op for walk in find(level, "tile.walk") for x in walk.body.yielded for op in _subtractions(x, walk)}

    def rule(op: Op, copies: Copies) -> Replacement:
        operands = copies.of(op.operands)
        if op.name in ("tile.print", "tile.merge", "tile.staged"):
            return operands[: len(op.results)]
        if DECLARATIONS[op.name].effect in ("write", "body") and op.name not in _KNOWN:
            raise refusal(op, f"{op.name.partition('.')[2]} has no derivative")
        if op.name == "tile.atomic":
            b.op("tile.store", *operands, adds=True)
            return b.copy_op(op, copies, origins=(op.result,))
        if op.name == "math.fma":
            return b.math("add", b.math("mul", *operands[:2]), operands[2])
        if op in subtracting:
            return b.math("add", operands[0], b.math("neg", operands[1]))
        if op.name == "math.mul" and constant_of(op.operands[1]) == 1 and op.operands[0].type == op.result.type:
            return operands[0]
        if op.name == "tile.dot" and operands[2:]:
            product = b.value("tile.dot", *operands[:2], **op.attributes)
            return b.math(op.get("semiring", "add").removesuffix("_plus"), operands[2], product)
        if op.name == "tile.store" and space.access[operands[0]] == "accumulate":
            return b.copy_op(op, copies, adds=True)
        if op.name == "tile.load" and operands[0] in space.mutable:
            return b.copy_op(op, copies, origins=(op.result,))
        if op.name == "tile.walk" and op in level.body.ops:
            return b.copy_op(op, copies, rule, origins=tuple(merged.get(x, x) for x in op.results))
        if op.name == "tile.level" and any(_may_vary(x, scalars) for x in inputs(op)):
            return b.copy_op(as_walk(op), copies, rule)
        return None

    b.location, copies = level.location, Copies(space.shared)
    nest = b.begin(level.name, *copies.of(level.operands), **level.attributes)
    with b.enter(nest) as (block,):
        copies[level.body.arguments[0]], block.name = block, "block"
        b.copy_ops(ops[: ops.index(level)] + level.body.ops, copies, rule)
    return nest


def _subtractions(value: Value, walk: Op) -> list[Op]:
    """Those among the additions by which a step makes a value."""
    op = made_by(value, "math.add", "math.sub")
    if op is None or op not in walk.body.ops or not is_float(value):
        return []
    return [op] * (op.name == "math.sub") + [x for part in op.operands for x in _subtractions(part, walk)]


def _may_vary(value: Value, scalars: Collection[Value]) -> bool:
    """Whether a scalar may have a gradient, which the instances of an inner level could not add up."""
    if not isinstance(value.type, ValueType) or not is_float(value):
        return False
    return any(is_float(x) and not x.source and x not in scalars for x in ancestry([value]))


def as_walk(level: Op) -> Op:
    """An inner level, as a walk over the same tiles."""
    return Op("tile.walk", level.operands, {"tiles": level["tiles"]}, bodies=level.bodies, location=level.location)
