"""Finds the runs along an axis in which a tile of indices stays the same, or counts up by one."""

from __future__ import annotations

import math
from typing import NamedTuple

from cutile.grammar.declare import Axes
from cutile.grammar.dialects.stage import Access
from cutile.grammar.dtypes import I32, I64
from cutile.grammar.nodes import Value
from cutile.grammar.types import ValueType
from cutile.lowering.affine import multiple_of
from cutile.lowering.rewrite import Rewriter, constant_of, is_movable, is_pointwise


class Run(NamedTuple):
    """In each aligned run of `length` places, values are equal, or else count up from a multiple of `counts_from`."""

    length: int
    counts_from: int | None = None

    def within(self, length: int) -> Run:
        length = math.gcd(self.length, length)
        if self.counts_from is None or length == self.length:
            return Run(length, self.counts_from)
        return Run(length, math.gcd(self.counts_from, length))


def run_of(value: Value, axis: str, size: int, axes: Axes, depth: int = 0) -> Run:
    op = value.source
    if axis not in value.tile.axes or constant_of(value) is not None:
        return Run(size)
    if op is None or depth > 12:
        return Run(1)
    if op.name == "tile.iota":
        return Run(size, 0)
    loaded = op.name == "stage.load" and is_movable(op) and axis not in op["axes"]
    if not loaded and not is_pointwise(op):
        return Run(1)
    runs = [run_of(operand, axis, size, axes, depth + 1) for operand in op.operands[loaded:]]
    length, counting = (
        math.gcd(*(run.length for run in runs)),
        [i for i, run in enumerate(runs) if run.counts_from is not None],
    )
    if not counting:
        return Run(length)
    if len(counting) > 1 or loaded:
        return Run(1)
    run, other = runs[counting[0]].within(length), op.operands[counting[0] - 1]
    start = run.counts_from or 0
    if op.name == "math.add" or (op.name == "math.sub" and counting == [0]):
        return Run(length, math.gcd(start, multiple_of(other, axes)))
    if op.name == "tile.broadcast" or (op.name == "math.cast" and {op.operands[0].dtype, value.dtype} == {I32, I64}):
        return run
    if op.name in ("math.floordiv", "math.mod") and counting == [0] and (divisor := int(constant_of(other) or 0)) > 0:
        length = math.gcd(length, start, divisor)
        return Run(length) if op.name == "math.floordiv" else Run(length, length)
    return Run(1)


def piece_of(access: Access, axis: str, size: int, axes: Axes) -> tuple[int, int | None]:
    """The length of the runs along an axis that a gather reads as one, and the dimension that they run along.

    Without such a dimension, each run repeats one place.
    """
    runs = [run_of(index, axis, size, axes) for index in access.indices]
    counting = [dim for dim, run in enumerate(runs) if run.counts_from is not None]
    if axis in access.axes or len(counting) > 1 or any(access.axes[dim] for dim in counting):
        return 1, None
    return math.gcd(*(run.length for run in runs)), next(iter(counting), None)


def sampled(b: Rewriter, value: Value, axis: str, step: int) -> Value:
    """Every `step`th place along an axis of a tile that `run_of` has looked into."""
    op = value.source
    if axis not in value.tile.axes or op is None:
        return value
    count = value.tile.sizes[axis] // step
    if op.name == "tile.iota":
        return (b.iota(axis, count) * step).value
    operands = [sampled(b, x, axis, step) if isinstance(x.type, ValueType) else x for x in op.operands]
    return b.value(
        op.name, *operands, type=ValueType.of(value.dtype, value.tile.sizes | {axis: count}), **op.attributes
    )


def in_pieces(b: Rewriter, access: Access, axis: str, length: int, dim: int | None) -> Access:
    """The access with indices for only the first place of each run."""
    indices = tuple(sampled(b, index, axis, length) for index in access.indices)
    return access._replace(indices=indices, axes=tuple(axis if i == dim else a for i, a in enumerate(access.axes)))
