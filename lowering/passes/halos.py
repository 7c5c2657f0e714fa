"""Stages once the physical window of a load whose places overlap, as a convolution's do.

    x = stage.load (t, start + 2 * iota(O) + iota(R))
    ->  window = stage.hold (stage.load (t, start) [axes: [O.R]]); x = stage.lookup (window, 2 * iota(O) + iota(R))

A window has 1 + Σ (size - 1) · coefficient / g cells, where g is the coefficients' greatest common divisor. The
operands of contractions are left dense.
"""

from __future__ import annotations

import math

from cutile.grammar.dialects.stage import Access
from cutile.grammar.dtypes import I64
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import ValueType
from cutile.lowering.holding import for_threads, hold, in_fills, is_known_early
from cutile.lowering.rewrite import (
    Index,
    Replacement,
    Rewriter,
    constant_of,
    enclosing,
    inner_scope,
    is_movable,
    made_by,
    rewrite,
)
from cutile.lowering.runs import sampled


def halos(kernel: Op) -> Op:
    paths, filled = enclosing(kernel), in_fills(kernel)

    def rule(b: Rewriter, op: Op) -> Replacement:
        if op.name != "stage.load" or op.result in filled or not is_movable(op) or Access.of(op).is_box:
            return None
        tensor, path = op.operands[0].tensor, paths[op]
        wanted = tensor.staging or tensor.delivery or path[-1].name == "stage.for"
        if not wanted or tensor.staging == "lanes" or inner_scope(path) == "thread":
            return None
        return _through_window(b, op) if is_known_early(op.operands, path) else None

    return rewrite(kernel, rule)


def _steps(index: Value) -> dict[str, int] | None:
    """How far an index moves for a step along each of its axes, if it is linear."""
    op = index.source
    if not index.tile.shape or op is None:
        return None if index.tile.shape else {}
    if op.name == "tile.iota":
        return {index.tile.axes[0]: 1}
    if op.name == "math.cast" and made_by(op.operands[0], "tile.iota"):
        return _steps(op.operands[0]) if index.dtype is I64 else None
    first = _steps(op.operands[0]) if op.name in ("math.add", "math.mul") else None
    if first is None:
        return None
    if op.name == "math.mul":
        factor = constant_of(op.operands[1])
        return {axis: step * int(factor) for axis, step in first.items()} if factor and factor > 0 else None
    second = _steps(op.operands[1])
    return None if second is None else {axis: first.get(axis, 0) + second.get(axis, 0) for axis in first | second}


def _through_window(b: Rewriter, load: Op) -> Value | None:
    access, tile = Access.of(load), load.result.tile
    sizes = tile.sizes | load.get("sizes", {})
    found = [_steps(index) for index in access.indices]
    dims = [
        steps | ({axis: 1} if axis else {}) for steps, axis in zip(found, access.axes, strict=True) if steps is not None
    ]
    if len(dims) < len(found) or sorted(axis for steps in dims for axis in steps) != list(tile.axes):
        return None
    if not all(len(steps) < 2 or _cells(steps, sizes) <= math.prod(sizes[axis] for axis in steps) for steps in dims):
        return None
    if all(len(steps) < 2 for steps in dims) or any(a in (s or {}) for s, a in zip(found, access.axes, strict=True)):
        return None
    indices, axes = list(access.indices), list(access.axes)
    shape: dict[str, int] = {}
    places: dict[str, Index] = {}
    for dim, steps in enumerate(dims):
        if len(steps) < 2:
            shape |= {axis: tile.sizes[axis] for axis in steps}
            continue
        name, step, cells, start = ".".join(steps), math.gcd(*steps.values()), _cells(steps, sizes), indices[dim]
        for axis in start.tile.axes:
            start = sampled(b, start, axis, tile.sizes[axis])
        counting = b.index(b.cast(b.iota(name, cells).value, start.dtype))
        indices[dim], axes[dim] = (start, name) if step == 1 else ((counting * step + start).value, None)
        place = sum((b.iota(axis, tile.sizes[axis]) * (n // step) for axis, n in steps.items()), b.index(0))
        shape[name], places[name] = cells, place.min(cells - 1)
    window = b.value("stage.load", access.tensor, *indices, type=ValueType.of(tile.dtype, shape), axes=tuple(axes))
    buffer = hold(b, window, for_threads(window, window.tile.axes[-1]))
    offsets = [b.index(places.get(axis, 0)).value for axis in buffer.buffer.sizes]
    return b.value("stage.lookup", buffer, *offsets, type=tile)


def _cells(steps: dict[str, int], sizes: dict[str, int]) -> int:
    return 1 + sum((sizes[axis] - 1) * step for axis, step in steps.items()) // math.gcd(*steps.values())
