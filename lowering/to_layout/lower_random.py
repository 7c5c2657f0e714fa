"""Runs Philox once for all the neighbouring indices that a thread holds, as it gives four words at a time.

    bits = tile.random_bits (seed, start + iota)
    ->  words = stage.philox (seed, the first index of each four >> 2); bits = the word for each of the four

If it is not known that the four start at a multiple of four, they may span two counters, and Philox runs for both.
"""

from __future__ import annotations

import math

from cutile.grammar.dtypes import I32, I64, U32, U64
from cutile.grammar.layout import Digit
from cutile.grammar.nodes import Op, Value
from cutile.lowering.analysis.integers import run_of
from cutile.lowering.analysis.ir import made_by
from cutile.lowering.analysis.uses import ancestry
from cutile.lowering.rewrite import Index, Replacement, Rewriter, rewrite
from cutile.lowering.to_layout.algebra import layout_of, regrouped
from cutile.lowering.to_layout.building import at_place, in_layout, regroup

_WORDS = 4


def lower_random(kernel: Op) -> Op:
    return rewrite(kernel, _rule)


def _rule(b: Rewriter, op: Op) -> Replacement:
    if op.name != "tile.random_bits":
        return None
    (seed, index), layout = op.operands, op.result.tile.layout
    for _, axis, stride in layout.registers if layout else ():
        if axis and stride == 1 and axis not in seed.tile.axes and (run := _shared_run(b, index, axis)):
            return _in_runs(b, op, axis, *run)
    with in_layout(b, layout):
        return _word(b, seed, index, b.index(index) & 3)


def _shared_run(b: Rewriter, index: Value, axis: str) -> tuple[int, bool] | None:
    """How many consecutive indices a thread has along an axis, if that saves work, and whether they share a counter."""
    size = index.tile.sizes[axis]
    run = run_of(index, axis, size, b.axes)
    held = next(digit.size for digit in layout_of(index).registers if digit.axis == axis and digit.stride == 1)
    length = math.gcd(run.length, held, _WORDS)
    if run.counts_from is None or length == 1:
        return None
    if run.counts_from % length == 0:
        return length, True
    widened = [cast.operands[0] for x in ancestry([index]) if (cast := made_by(x, "math.cast"))]
    may_wrap = any((run_of(x, axis, size, b.axes).counts_from or 0) % length for x in widened if x.dtype is I32)
    return (length, False) if length == _WORDS and not may_wrap else None


def _in_runs(b: Rewriter, op: Op, axis: str, length: int, aligned: bool) -> Value:
    (seed, index), member, runs = op.operands, f"{axis}.word", op.result.tile.sizes[axis] // length
    whole = Digit(length, axis, 1), Digit(runs, axis, length)
    apart = Digit(length, member, 1), Digit(runs, axis, 1)
    with in_layout(b, regrouped(layout_of(op.result), whole, apart)):
        indices = regroup(b, index, whole, apart)
        first, place = at_place(b, indices, member, 0), b.iota(member, length)
        if not aligned or length < _WORDS:
            place = place + (b.index(first) & 3).narrowed()
        bits = _word(b, seed, first, place)
        if not aligned:
            bits = (place < _WORDS).where(bits, _word(b, seed, at_place(b, indices, member, length - 1), place)).value
    return regroup(b, bits, apart, whole)


def _word(b: Rewriter, seed: Value, index: Value, place: Index) -> Value:
    """The word at a place among the four that an index shares its counter with."""
    counter = b.cast(b.cast(b.math("shr", index, 2), I64), U64)
    halves = [b.value("stage.philox", seed, counter, half=half) for half in (0, 1)]
    pair = (place & 2).equals(0).where(*halves)
    return (place & 1).equals(0).where(b.cast(pair.value, U32), b.cast(b.math("shr", pair, 32), U32)).value
