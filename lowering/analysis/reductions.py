"""Tells whether the steps of a loop only fold their own contributions into what it carries, and by which operator."""

from __future__ import annotations

from cutile.grammar.dialects.pointwise import POINTWISE
from cutile.grammar.dialects.tiles import identity
from cutile.grammar.dtypes import BOOL, DType, Number
from cutile.grammar.nodes import Op, Value
from cutile.lowering.analysis.ir import find, find_with, has_trait, is_movable
from cutile.lowering.analysis.uses import ancestry

# The operator of each op that can fold, and the places among its operands where the state may stand.
_FOLDS = {
    **{f"math.{name}": (name, (0, 1)) for name, row in POINTWISE.items() if "associative" in row.traits},
    "math.sub": ("add", (0,)),
    "math.fma": ("add", (2,)),
    "tile.dot": ("add", (2,)),
}
_OTHER = {"other"}


def neutral(operator: str, dtype: DType) -> Number:
    if operator == "and":
        return True if dtype is BOOL else -1 if dtype.kind == "int" else dtype.limits[1]
    return identity("add" if operator in ("or", "xor") else operator, dtype)


def operators(loop: Op) -> list[str | None]:
    """For each carried value its operator, or None if a step does more with it than that."""
    state = set(loop.body.arguments[1:])
    seen = ancestry(x for op in find_with(loop, "observable") for x in op.operands)
    seen |= ancestry(x for op in find(loop, "tile.if", "stage.for")[1:] for x in op.operands[:2])
    seen |= ancestry(x for op in find(loop, "stage.for")[1:] if find_with(op, "observable") for x in op.operands)
    pairs = zip(loop.body.yielded, loop.body.arguments[1:], strict=True)
    found = [_OTHER if own in seen else _between(last, own, state) for last, own in pairs]
    return [next(iter(kinds)) if len(kinds) == 1 and kinds != _OTHER else None for kinds in found]


def _between(value: Value, start: Value, state: set[Value]) -> set[str]:
    """The operators that lead from `start` to `value`, with operands that owe nothing to the `state`."""
    op = value.source
    if value is start or op is None:
        return set() if value is start else _OTHER
    tied = [i for i, operand in enumerate(op.operands) if not state.isdisjoint(ancestry([operand]))]
    position = op.results.index(value)
    if op.name in _FOLDS and len(tied) == 1 and tied[0] in _FOLDS[op.name][1]:
        operator = op.get("semiring", _FOLDS[op.name][0]).removesuffix("_plus")
        return {operator} | _between(op.operands[tied[0]], start, state)
    if op.name == "math.where" and 0 not in tied:
        return _between(op.operands[1], start, state) | _between(op.operands[2], start, state)
    if op.name == "tile.if" and not tied:
        return set().union(*(_between(body.yielded[position], start, state) for body in op.bodies))
    if op.name == "stage.for" and 0 not in tied and 1 not in tied:
        inner = _between(op.body.yielded[position], op.body.arguments[1 + position], state | set(op.body.arguments[1:]))
        return inner | _between(op.operands[2 + position], start, state)
    return _OTHER


def adds_linearly(ops: list[Op], sums: list[Value]) -> bool:
    """Whether all that `ops` do is add linear functions of the sums into `accumulate` tensors."""
    linear = set(sums)
    for op in ops:
        parts = [operand in linear for operand in op.operands]
        if op.name == "stage.store":
            tensor = op.operands[1].tensor
            fits = parts[0] and sum(parts) == 1 and (tensor.access, tensor.op) == ("accumulate", "add")
        elif not any(parts):
            fits = is_movable(op)
        elif op.name == "math.cast":
            source, target = op.operands[0].dtype, op.result.dtype
            fits = (
                (target.is_float and target.size > 1)
                if source.is_float
                else source.kind == target.kind and source.size <= target.size
            )
        elif has_trait(op, "linear"):
            fits = all(parts)
        else:
            fits = (op.name == "math.mul" and sum(parts) == 1) or (op.name == "math.div" and parts == [True, False])
        if not fits:
            return False
        linear.update(op.results if any(parts) else ())
    return True
