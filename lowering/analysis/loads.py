"""What passes need to know of a tile that is bound for shared memory."""

from __future__ import annotations

from collections.abc import Iterable

from cutile.grammar.dialects.stage import Access
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import BufferType
from cutile.lowering.analysis.ir import find, has_trait, is_movable, is_tile, made_by, within
from cutile.lowering.analysis.uses import ancestry
from cutile.lowering.target import swizzled


def unmasked(value: Value) -> tuple[Value, dict[str, Value]]:
    """A tile without the masks of zeros on it, and their counts."""
    counts: dict[str, Value] = {}
    while (mask := made_by(value, "tile.mask")) and mask.get("fill", 0) == 0 and mask["axis"] not in counts:
        value, counts[mask["axis"]] = mask.operands
    return value, counts


def loaded(value: Value) -> Access | None:
    """What a tile is a copy of, if it is one of part of a read operand."""
    value, counts = unmasked(value)
    load = made_by(value, "stage.load")
    return Access.of(load)._replace(counts=counts) if load and is_movable(load) else None


def is_loaded(value: Value) -> bool:
    """Whether a tile can reach shared memory without passing through the registers of the threads that use it."""
    op = made_by(value, "tile.mask", "tile.rename", "tile.slice")
    if op:
        return is_loaded(op.operands[0])
    load = made_by(value, "stage.load")
    return load.operands[0].tensor.staging != "lanes" if load else made_by(value, "tile.staged") is not None


def nearest_unit_axis(value: Value) -> str | None:
    """The axis along which the load that a tile is computed from is contiguous."""
    op = value.source
    if op and op.name == "stage.load":
        return Access.of(op).unit_axis
    if op is None or not has_trait(op, "fillable"):
        return None
    return next((nearest_unit_axis(x) for x in op.operands if x.tile.shape == value.tile.shape), None)


def in_fills(kernel: Op) -> set[Value]:
    """The tiles that fills fetch or compute, and all that they need for it."""
    holds = [op for op in find(kernel, "stage.hold") if op.get("computed") or loaded(op.operands[0])]
    return ancestry(op.operands[0] for op in holds)


def for_threads(value: Value, fallback: str | None = None) -> BufferType:
    """The buffer for a tile that threads read: as its operand asks, or else swizzled if it has rows."""
    access, last = loaded(value), nearest_unit_axis(value) or fallback
    shape = tuple(sorted(value.tile.shape, key=lambda side: side[0] == last))
    staging, delivery = (access.tensor.tensor.staging, access.tensor.tensor.delivery) if access else (None, None)
    if staging == "swizzled" or (staging is None and delivery != "bulk" and len(shape) > 1 and fallback is None):
        return swizzled(value.dtype, *shape)
    return BufferType(value.dtype, shape, padded=staging == "padded")


def is_known_early(values: Iterable[Value], path: tuple[Op, ...]) -> bool:
    """Whether a fill can work out these values, and the control flow that leads to them, before the steps have run."""
    control = [value for op in path if op.name in ("stage.for", "tile.if") for value in op.operands[:2]]
    carried = {value for op in path if op.name == "stage.for" for value in op.body.arguments[1:]}
    for value in ancestry([*values, *control]):
        for op in within(value.source) if value.source else ():
            plain = has_trait(op, "fillable") or not any(is_tile(x.type) for x in op.operands + op.results)
            if not plain or not (op.bodies or op.name == "tile.yield" or is_movable(op)):
                return False
        if value in carried:
            return False
    return True
