"""Folds constants and identities, merges common subexpressions, and removes what is unused.

x = math.mul (i, 1); y = math.add (x, 0); z = math.add (i, 0); w = math.sub (y, z)      ->      w = tile.full [value: 0]
"""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from cutile.grammar.dialects import DECLARATIONS
from cutile.grammar.dialects.pointwise import POINTWISE
from cutile.grammar.dialects.tiles import constant
from cutile.grammar.dtypes import BOOL, I32, Number
from cutile.grammar.nodes import Block, Op, Value
from cutile.grammar.types import ValueType
from cutile.lowering.analysis.ir import constant_of, has_trait, is_movable, made_by
from cutile.lowering.rewrite import Rewriter
from cutile.lowering.transforms.dce import dce


def canonicalize(kernel: Op) -> Op:
    _Folder(kernel).fold(kernel.body)
    return dce(kernel)


class _Folder:
    def __init__(self, kernel: Op) -> None:
        self.b = Rewriter.of(kernel, Block())
        self.replaced: dict[Value, Value] = {}
        self.known: dict[Hashable, Op] = {}

    def fold(self, block: Block) -> None:
        ops, block.ops, outer = block.ops, [], len(self.known)
        self.append(ops, block)
        while len(self.known) > outer:
            self.known.popitem()

    def append(self, ops: list[Op], block: Block) -> None:
        for op in ops:
            op.operands = [*map(self.replaced.get, op.operands, op.operands)]
            self.b.block.ops, self.b.location = [], op.location
            if (new := _simplified(self.b, op)) is not None:
                self.append(self.b.block.ops, block)
                self.replace(op, [self.replaced.get(value, value) for value in new])
            elif is_movable(op) and (twin := self.known.setdefault(_key(op), op)) is not op:
                self.replace(op, twin.results)
            else:
                for body in op.bodies:
                    self.fold(body)
                block.ops.append(op)

    def replace(self, op: Op, values: list[Value]) -> None:
        for old, new in zip(op.results, values, strict=True):
            self.replaced[old], new.name = new, new.name or old.name


def _key(op: Op) -> Hashable:
    return op.name, *op.operands, op.result.type, repr(op.attributes) if op.attributes else ""


def _simplified(b: Rewriter, op: Op) -> list[Value] | None:
    if op.name == "tile.if" and (taken := constant_of(op.operands[0])) is not None:
        return _inlined(b, op.bodies[0 if taken else 1], [])
    if op.name == "stage.for":
        start, stop = constant_of(op.operands[0]), constant_of(op.operands[1])
        if op.operands[0] is op.operands[1] or (start is not None and stop is not None and stop <= start):
            return op.operands[2:]
        if start is not None and stop == start + 1 and op.attributes.keys() <= {"unroll", "edge", "even"}:
            return _inlined(b, op.body, [op.operands[0], *op.operands[2:]])
    if op.name == "tile.mask" and _is_masked(op.operands[0], op):
        return op.operands[:1]
    if op.name.startswith("math."):
        value = _pointwise(b, op)
    elif op.name == "tile.broadcast" and (number := constant_of(op.operands[0])) is not None:
        value = b.constant(number, op.result.tile)
    elif op.name == "tile.broadcast" and op.operands[0].type == op.result.type:
        value = op.operands[0]
    else:
        return None
    return None if value is None else [b.broadcast(value, op.result.tile)]


def _is_masked(x: Value, mask: Op) -> bool:
    """Whether a tile already has a mask's fill in all the places that the mask covers."""
    inner = made_by(x, "tile.mask")
    if inner is None or repr(inner.get("fill")) != repr(mask.get("fill")) or x.type != mask.result.type:
        return False
    return (inner["axis"], inner.operands[1]) == (mask["axis"], mask.operands[1]) or _is_masked(inner.operands[0], mask)


def _inlined(b: Rewriter, body: Block, arguments: list[Value]) -> list[Value]:
    mapping = dict(zip(body.arguments, arguments, strict=True))
    b.copy(body.ops, mapping)
    return [mapping.get(value, value) for value in body.yielded]


def _pointwise(b: Rewriter, op: Op) -> Value | None:
    numbers = [constant_of(operand) for operand in op.operands]
    if all(number is not None for number in numbers):
        return _evaluated(b, op, [number for number in numbers if number is not None])
    if has_trait(op, "commutative") and numbers[0] is not None:
        op.operands.reverse()
        numbers.reverse()
    name, x, y = op.name.removeprefix("math."), op.operands[0], op.operands[-1]
    if name == "where":
        return (op.operands[1] if numbers[0] else y) if numbers[0] is not None or op.operands[1] is y else None
    if name == "cast":
        return _cast(b, op)
    if x.dtype.is_float:
        return x if name in ("mul", "div") and numbers[1] == 1 and x.dtype.size > 1 else None  # fp8 saturates
    if x.dtype is BOOL and name in ("and", "or") and numbers[1] is not None:
        return x if bool(numbers[1]) == (name == "and") else y
    if len(numbers) != 2:
        return None
    if (numbers[1] is not None and numbers[1] == POINTWISE[name].identity) or (x is y and name in ("min", "max")):
        return x
    if (name in ("mul", "and") and numbers[1] == 0) or (x is y and name == "sub"):
        return b.constant(0, x.dtype)
    if name == "sub" and (total := made_by(x, "math.add")) and y in total.operands:
        return total.operands[total.operands[0] is y]
    if name == "add" and (difference := made_by(y, "math.sub")) and difference.operands[1] is x:
        return difference.operands[0]
    return None


def _cast(b: Rewriter, op: Op) -> Value | None:
    x, target = op.operands[0], op.result.dtype
    if x.dtype is target:
        return x
    inner = made_by(x, "math.cast")
    if inner and inner.operands[0].dtype is target and target.size > 1 and x.dtype is target.arithmetic:
        return inner.operands[0]
    if inner and inner.operands[0].dtype is target is I32 and x.dtype.name == "i64":
        return inner.operands[0]
    return None


def _evaluated(b: Rewriter, op: Op, numbers: list[Number]) -> Value:
    """The op's own NumPy meaning, so that the folder cannot disagree with the simulator."""
    scalars = [Value(ValueType(operand.dtype)) for operand in op.operands]
    scalar = Op(op.name, scalars, results=[Value(ValueType(op.result.dtype))])
    meaning = DECLARATIONS[op.name].meaning
    assert meaning is not None
    with np.errstate(all="ignore"):
        result = meaning(scalar, *(constant(n, value.dtype) for n, value in zip(numbers, scalars, strict=True)))
    return b.constant(float(result) if op.result.dtype.is_float else result.item(), op.result.tile)
