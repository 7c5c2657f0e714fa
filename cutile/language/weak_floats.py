"""Keeps the digits and the range of Python floats that meet float64.

A float32 value is *weak* if it comes only from Python numbers and from integers, as `1 / by` and `0.1 * index` do. The
tracer cannot know what such a value will meet, so it is settled afterwards: weak values that are computed from one
another become float64 together if any of them meets float64, and are rounded where they meet a narrower float.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from cutile.grammar.dtypes import F32, F64, DType
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import RegionType
from cutile.lowering.analysis.ir import has_trait, within
from cutile.lowering.analysis.uses import reachable
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite

# Their results have the type that they are given, or that the kernel asked for.
_TYPED: tuple[str, ...] = (
    "math.cast",
    "math.bitcast",
    "tile.load",
    "tile.atomic",
    "tile.dot",
    "tile.unpack",
    "tile.invert",
)
_TYPED += ("tile.inline_ptx",)

Flow = tuple[Value, Value]  # a value, and one that takes its type from it


def settle_weak_floats(kernel: Op, python_floats: Collection[int]) -> None:
    """`python_floats` are positions among the arguments. A cast of float32 to itself ends weakness, and is removed."""
    values = [
        value
        for op in within(kernel)
        for value in (*op.results, *(argument for body in op.bodies for argument in body.arguments))
        if not isinstance(value.type, RegionType)
    ]
    if any(value.dtype is F64 for value in values):
        _widen(kernel, {kernel.body.arguments[position] for position in python_floats}, values)
    rewrite(kernel, _without_idle_cast)


def _without_idle_cast(b: Rewriter, op: Op) -> Replacement:
    return op.operands if op.name == "math.cast" and op.operands[0].dtype is op.result.dtype else None


def _widen(kernel: Op, given: set[Value], values: list[Value]) -> None:
    targets = {op: _targets(op, parent) for parent in within(kernel) for body in parent.bodies for op in body.ops}
    uses = [(op, x, target) for op in targets for x, target in zip(op.operands, targets[op], strict=True) if _is_f32(x)]
    flows = [(x, target) for _, x, target in uses if target] + [flow for op in targets for flow in _carries(op)]
    typed = [x for x in values if x.source and x.source.name in _TYPED and not _is_converted_integer(x.source)]
    strong = _reached([*typed, *set(kernel.body.arguments) - given], flows)
    links = [pair for flow in flows if strong.isdisjoint(flow) for pair in (flow, flow[::-1])]
    exits = [(op, x, _met(op)) for op, x, target in uses if x not in strong and (not target or target in strong)]
    narrow = _reached((x for _, x, met in exits if met is F32), links)
    wide = _reached([*(x for _, x, met in exits if met is F64), *given - narrow], links)
    for value in (widened := set(filter(_is_f32, wide))):
        value.type = value.tile.with_dtype(F64)

    def round_operands(b: Rewriter, op: Op) -> None:
        for position, (x, target) in enumerate(zip(op.operands, targets[op], strict=True)):
            if x in widened and target not in wide and _met(op) is F32:
                op.operands[position] = b.cast(x, F32)

    rewrite(kernel, round_operands)


def _is_f32(value: Value) -> bool:
    return not isinstance(value.type, RegionType) and value.dtype is F32


def _is_converted_integer(op: Op) -> bool:
    return op.name == "math.cast" and not op.operands[0].dtype.is_float


def _targets(op: Op, parent: Op) -> list[Value | None]:
    """For each operand the value that takes its type from it, if there is one. A comparison links what it compares."""
    if op.name in ("tile.yield", "tile.merge"):
        return [*(parent if op.name == "tile.yield" else op).results]
    if op.name in ("tile.walk", "tile.scan", "tile.fold"):
        return [None, *op.results]
    return [op.result if op.results and not op.bodies and op.name not in _TYPED else None for _ in op.operands]


def _carries(op: Op) -> Iterator[Flow]:
    """The arguments of a walk's, a merge's or a scan's body have the types of its results."""
    if op.name == "tile.walk" or has_trait(op, "combines"):
        yield from zip(op.results * 2, op.body.arguments[op.name == "tile.walk" :], strict=False)


def _met(op: Op) -> DType | None:
    """What an op makes of a weak operand: float64, float32 for any narrower float, or None for no float at all."""
    if op.name not in ("math.cast", "tile.store", "tile.atomic"):
        return None if op.name == "tile.print" else F32
    dtype = (op.results or op.operands)[0].dtype
    return F64 if dtype is F64 else F32 if dtype.is_float else None


def _reached(starts: Iterable[Value], flows: Iterable[Flow]) -> set[Value]:
    onward: Mapping[Value, list[Value]] = defaultdict(list)
    for source, target in flows:
        onward[source].append(target)
    return reachable(starts, onward.__getitem__)
