"""Does the contractions that the tensor cores cannot on the ordinary units.

A small one, or one of a matrix with a vector, is a pointwise product and a reduction. Any other shares its operands
and sums one outer product after another:

    d = tile.dot (a, b) [over: [K]]      ->      stage.for (0, 64, acc) { acc + stage.read (a, k) * stage.read (b, k) }
"""

from __future__ import annotations

import math

from cutile.grammar.dialects.tiles import Contraction, identity
from cutile.grammar.dtypes import F32, I32
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import ValueType
from cutile.lowering import scratch
from cutile.lowering.analysis.ir import enclosing, inner_scope
from cutile.lowering.analysis.loads import for_threads, loaded
from cutile.lowering.diagnostics import note
from cutile.lowering.rewrite import Index, Replacement, Rewriter, rewrite
from cutile.lowering.scratch import hold

_SMALL_PRODUCT = 4096


def dot_to_fma(kernel: Op) -> Op:
    paths = enclosing(kernel)

    def rule(b: Rewriter, op: Op) -> Replacement:
        if op.name != "tile.dot":
            return None
        x, y = (operand.tile for operand in op.operands[:2])
        note(kernel, f"the contraction of {x} with {y} runs on the ordinary units, as wgmma lacks its type or shape")
        _, left, right, _ = Contraction.of(op)
        small = math.prod((x.sizes | y.sizes).values()) <= _SMALL_PRODUCT
        in_lanes = any((access := loaded(x)) and access.tensor.tensor.staging == "lanes" for x in op.operands[:2])
        small = small or in_lanes or inner_scope(paths[op]) == "thread"
        return _by_reduction(b, op) if small or not left or not right else _by_outer_products(b, op)

    return rewrite(kernel, rule)


def _operators(dot: Op) -> tuple[str, str]:
    """The semiring's sum and product."""
    return (dot["semiring"].removesuffix("_plus"), "add") if "semiring" in dot.attributes else ("add", "mul")


def _widened(b: Rewriter, dot: Op, value: Value) -> Value:
    if dot.get("precision") == "tf32" and value.dtype is F32:
        bits = b.value("math.bitcast", value, type=value.tile.with_dtype(I32))
        return b.value("math.bitcast", b.math("and", bits, ~0x1FFF), type=value.type)
    return b.cast(value, dot.result.dtype)


def _by_reduction(b: Rewriter, dot: Op) -> Value:
    plus, times = _operators(dot)
    total = b.math(times, *(_widened(b, dot, operand) for operand in dot.operands[:2]))
    for axis in dot["over"]:
        total = b.value("tile.reduce", total, over=axis, by=plus)
    return b.math(plus, dot.operands[2], total) if dot.operands[2:] else total


def _by_outer_products(b: Rewriter, dot: Op) -> Value:
    (plus, times), over, result = _operators(dot), dot["over"], dot.result.tile
    types = [for_threads(x, next(axis for axis in reversed(x.tile.axes) if axis not in over)) for x in dot.operands[:2]]
    buffers, sizes = [hold(b, x, type) for x, type in zip(dot.operands, types, strict=False)], types[0].sizes

    def step(counter: Index, total: Value) -> list[Value]:
        at = {}
        for axis in over:
            at[axis], counter = counter % sizes[axis], counter // sizes[axis]
        lines = [ValueType.of(type.dtype, type.sizes | dict.fromkeys(over, 1)) for type in types]
        x, y = (_widened(b, dot, scratch.read(b, *pair, at)) for pair in zip(buffers, lines, strict=True))
        if plus == "add" and result.dtype.is_float:
            return [b.math("fma", x, y, total)]
        return [b.math(plus, total, b.math(times, x, y))]

    start = dot.operands[2:] or [b.constant(identity(plus, result.dtype), result)]
    return b.loop(0, math.prod(sizes[axis] for axis in over), start, step, unroll=4)[0]
