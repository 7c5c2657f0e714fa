"""Turns gathers into boxes where their indices count up, and loads once what their indices repeat.

stage.load (t, start + iota) [axes: [none]]      ->      stage.load (t, start) [axes: [K]]
stage.load (scales, (start + iota) // 32)        ->      tile.regroup (stage.load (scales, start // 32) [axes: [K]])
"""

from __future__ import annotations

from functools import partial
from typing import Any

from cutile.grammar.dialects.stage import Access
from cutile.grammar.layout import Digit
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import ValueType
from cutile.lowering.analysis.copy_engines import piece_of
from cutile.lowering.analysis.integers import run_of
from cutile.lowering.analysis.ir import constant_of, find, made_by
from cutile.lowering.analysis.uses import ancestry
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite
from cutile.lowering.sampling import in_pieces, sampled


def gathers_to_boxes(kernel: Op) -> Op:
    return rewrite(kernel, partial(_rule, spared=None))


def dedupe_loads(kernel: Op) -> Op:
    """Also thins out loads that repeat in runs. This makes tiles of new sizes, so it comes after padding.

    Loads of indices are spared, so that the runs of the gathers that they lead to stay plain to see.
    """
    indices = ancestry(index for load in find(kernel, "stage.load") for index in load.operands)
    return rewrite(kernel, partial(_rule, spared=indices))


def _rule(b: Rewriter, op: Op, spared: set[Value] | None) -> Replacement:
    if op.name not in ("stage.load", "stage.store") or (access := Access.of(op)).is_box:
        return None
    tile = (op.results + op.operands)[0]
    sizes, repeated, may_thin = tile.tile.sizes, {}, op.results and spared is not None and tile not in spared
    for axis, size in tile.tile.shape:
        length, dim = piece_of(access, axis, size, b.axes)
        if length == size and (dim is not None or op.results):
            access, sizes[axis] = in_pieces(b, access, axis, size, dim), 1 if dim is None else size
        elif may_thin and length > 1 and dim is None and size.bit_count() == 1:
            access, sizes[axis], repeated[axis] = _thinned(b, access, axis, size, length), size // length, length
    if access == Access.of(op):
        return None
    attributes: dict[str, Any] = op.attributes | {"axes": access.axes}
    if not op.results:
        return b.op(op.name, tile, *access.operands, **attributes).results
    value = b.value(op.name, *access.operands, type=ValueType.of(tile.dtype, sizes), **attributes)
    for axis, length in repeated.items():
        source = Digit(length), Digit(sizes[axis], axis, 1)
        target = Digit(length, axis, 1), Digit(sizes[axis], axis, length)
        value = b.value("tile.regroup", value, source=source, target=target)
    return b.broadcast(value, tile.tile)


def _thinned(b: Rewriter, access: Access, axis: str, size: int, length: int) -> Access:
    """The access of one place in each run. An index that divides a count by the runs' length then counts up itself."""
    varying = [dim for dim, index in enumerate(access.indices) if axis in index.tile.axes]
    if (
        len(varying) == 1
        and access.axes[varying[0]] is None
        and _divides_count(b, access.indices[varying[0]], axis, size, length)
    ):
        return in_pieces(b, access, axis, size, varying[0])
    return access._replace(indices=tuple(sampled(b, index, axis, length) for index in access.indices))


def _divides_count(b: Rewriter, index: Value, axis: str, size: int, length: int) -> bool:
    division = made_by(index, "math.floordiv")
    if division is None or constant_of(division.operands[1]) != length:
        return False
    run = run_of(division.operands[0], axis, size, b.axes)
    return run.length == size and run.counts_from is not None
