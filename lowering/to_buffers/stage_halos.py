"""Stages once the physical window of a load whose places overlap, as a convolution's do.

    x = stage.load (t, start + 2 * iota(O) + iota(R))
    ->  window = stage.hold (stage.load (t, start) [axes: [O.R]]); x = stage.lookup (window, 2 * iota(O) + iota(R))

A window has 1 + Σ (size - 1) · coefficient / g cells, where g is the coefficients' greatest common divisor. The
operands of contractions are left dense.
"""

from __future__ import annotations

import math

from cutile.grammar.dialects.stage import Access
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import ValueType
from cutile.lowering.analysis.integers import strides
from cutile.lowering.analysis.ir import enclosing, inner_scope, is_movable
from cutile.lowering.analysis.loads import for_threads, in_fills, is_known_early
from cutile.lowering.rewrite import Index, Replacement, Rewriter, rewrite
from cutile.lowering.sampling import sampled
from cutile.lowering.scratch import hold


def stage_halos(kernel: Op) -> Op:
    paths, filled = enclosing(kernel), in_fills(kernel)

    def rule(b: Rewriter, op: Op) -> Replacement:
        if op.name != "stage.load" or op.result in filled or not is_movable(op) or Access.of(op).is_box:
            return None
        tensor, path = op.operands[0].tensor, paths[op]
        if tensor.staging == "lanes" or inner_scope(path) == "thread":
            return None
        asked = bool(tensor.staging or tensor.delivery) or path[-1].name == "stage.for"
        return _through_window(b, op, asked) if is_known_early(op.operands, path) else None

    return rewrite(kernel, rule)


def _through_window(b: Rewriter, load: Op, asked: bool) -> Value | None:
    """Unless it is `asked` for, or arrives early in a walk, a window must save at least half of the loads."""
    access, tile = Access.of(load), load.result.tile
    sizes = tile.sizes | load.get("sizes", {})
    found = [strides(index) for index in access.indices]
    dims = [
        steps | ({axis: 1} if axis else {})
        for steps, axis in zip(found, access.axes, strict=True)
        if steps is not None and min(steps.values(), default=1) > 0
    ]
    if len(dims) < len(found) or sorted(axis for steps in dims for axis in steps) != list(tile.axes):
        return None
    if not all(len(steps) < 2 or _cells(steps, sizes) <= math.prod(sizes[axis] for axis in steps) for steps in dims):
        return None
    if all(len(steps) < 2 for steps in dims) or any(a in (s or {}) for s, a in zip(found, access.axes, strict=True)):
        return None
    if not asked and 2 * math.prod(_cells(steps, sizes) for steps in dims if steps) > math.prod(sizes.values()):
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
