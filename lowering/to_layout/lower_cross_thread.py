"""Spells out how elements get from thread to thread, for reductions, conversions and windows.

y = tile.reduce (x)        ->      hopper.fold, in registers; hopper.shuffle, across lanes; across warps by a buffer
y = stage.convert (x)      ->      hopper.move within threads; hopper.permute within warps; else a buffer and a note
y = stage.window (x)       ->      hopper.move, hopper.slide along an axis that lies in the lanes, or a buffer
y = stage.atomic (x)       ->      the same, and then a buffer, if several threads hold one element
"""

from __future__ import annotations

import math
from dataclasses import replace

from cutile.grammar.dtypes import BOOL, U8
from cutile.grammar.layout import Digit, Layout
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import BufferType, ValueType
from cutile.lowering import scratch
from cutile.lowering.analysis.ir import enclosing, find
from cutile.lowering.analysis.teams import teams
from cutile.lowering.diagnostics import note
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite
from cutile.lowering.target import WARP, rounded_up, swizzled
from cutile.lowering.to_layout.algebra import (
    by_warp,
    coalesced,
    folded,
    in_each_warp,
    laid_out,
    layout_of,
    register_sources,
    renumbered,
)
from cutile.lowering.to_layout.building import gather

_LARGEST_PRIVATE = 2048


def lower_cross_thread(kernel: Op) -> Op:
    (launch,) = find(kernel, "stage.launch")
    paths, team_of = enclosing(kernel), teams(kernel)
    all_started = launch["team"] <= launch["warps"] * WARP  # no block may write to another until they have met

    def rule(b: Rewriter, op: Op) -> Replacement:
        nonlocal all_started
        if op.name in ("stage.convert", "stage.window"):
            return _moved(b, op, kernel)
        if op.name in ("stage.atomic", "stage.combine") and op.results:
            return _for_all_replicas(b, op, team_of[op])
        if op.name != "tile.reduce":
            return None
        partial = _within_warps(b, op, op.operands[0])
        if op["over"] not in partial.tile.axes:
            return partial
        is_wide = op.result.tile.count >= 4 * team_of[op] and partial.tile.sizes[op["over"]] > 2
        if is_wide and team_of[op] <= launch["warps"] * WARP:
            return _by_shares(b, op, partial, kernel)
        once = all(outer.name != "stage.for" for outer in paths[op])
        private = all_started and once and partial.tile.count * partial.dtype.size <= _LARGEST_PRIVATE
        all_started |= paths[op][-1] is launch
        return _within_warps(b, op, *gather(b, [partial], op["over"], private))

    return rewrite(kernel, rule)


def _for_all_replicas(b: Rewriter, atomic: Op, team: int) -> Value | None:
    tile = atomic.result.tile
    if all(digit.axis for digit in tile.layout.threads) if tile.layout else team == 1:
        return None
    b.block.ops.append(first := atomic.clone())
    return scratch.read(b, scratch.share(b, [(first.result, BufferType(tile.dtype, tile.shape))])[0], tile)


def _within_warps(b: Rewriter, reduction: Op, x: Value) -> Value:
    axis, layout = reduction["over"], layout_of(x)
    if any(digit.axis == axis for digit in layout.registers):
        x = b.value("hopper.fold", x, type=laid_out(x, folded(layout, axis)), **reduction.attributes)
    lanes, warps = by_warp(layout.threads)
    if any(digit.axis == axis for digit in lanes):
        threads = renumbered([*(Digit(d.size) if d.axis == axis else d for d in lanes), *warps], axis)
        shuffled = Layout(threads, layout_of(x).registers)
        x = b.value("hopper.shuffle", x, type=laid_out(x, shuffled), **reduction.attributes)
    return x


def _by_shares(b: Rewriter, reduction: Op, partial: Value, kernel: Op) -> Value:
    """A wide result is shared out among the threads, as each warp would otherwise read all the others' parts."""
    axis, result, layout = reduction["over"], reduction.result.tile, layout_of(reduction.result)
    unit = next(digit.axis for digit in layout.registers + layout.threads if digit.axis)
    shares = coalesced(result.sizes, unit, 4, layout.thread_count)
    parts = Layout(shares.threads, (*shares.registers, Digit(partial.tile.sizes[axis], axis, 1)))

    def converted(x: Value, to: Layout) -> Value:
        (op := Op("stage.convert", [x], location=reduction.location)).add_result(laid_out(x, to), x.name)
        return _moved(b, op, kernel)

    return converted(_within_warps(b, reduction, converted(partial, parts)), layout)


def _takes_sectors(tile: ValueType, axis: str | None) -> bool:
    """Whether each quad of lanes has 32 bytes of a row, so that only rows as short keep a warp's banks apart."""
    layout, run = tile.layout, 8 // tile.dtype.size
    return layout is not None and layout.run(axis) == run and layout.threads[0] == Digit(4, axis, run)


def _moved(b: Rewriter, op: Op, kernel: Op) -> Value:
    x, type, axis, offset = op.operands[0], op.result.tile, op.get("axis"), op.get("offset", 0)
    layout = layout_of(x)
    if register_sources(layout, type.layout or layout.project([]), axis, offset) is not None:
        return b.value("hopper.move", x, type=type, **op.attributes)
    if axis and type == x.type and Digit(type.sizes[axis], axis, 1) in by_warp(layout.threads)[0]:
        return b.value("hopper.slide", x, **op.attributes)
    if not axis and x.dtype.size == 4 and layout == in_each_warp(x.tile, layout.thread_count):
        return b.value("hopper.permute", x, type=type)
    line = f" at line {op.location.line}" if op.location else ""
    note(kernel, f"{x.name or 'a tile'} : {x.tile}{line} changes threads, through shared memory")
    if x.dtype is BOOL:
        x = b.value("math.where", x, b.constant(1, U8), b.constant(0, U8), type=x.tile.with_dtype(U8))
    sizes, before = x.tile.sizes, max(-offset, 0)
    last = next((digit.axis for digit in layout.registers[:1] + layout.threads if digit.axis), None)
    if axis:  # rows keep their alignment and their swizzle
        before = rounded_up(before, 16) if axis == last else before
        reach = before + max(sizes[axis], offset + type.sizes.get(axis, 1))
        sizes[axis] = reach + (-reach % math.gcd(sizes[axis], 128) if axis == last else 0)
    shape = sorted(sizes.items(), key=lambda side: side[0] == last)
    buffer_type = swizzled(x.dtype, *shape) if len(shape) > 1 else BufferType(x.dtype, tuple(shape))
    if len(shape) > 1 and all(_takes_sectors(side, last) for side in (x.tile, type)):
        buffer_type = replace(buffer_type, swizzle=min(buffer_type.swizzle, 32))
    (buffer,) = scratch.share(b, [(x, buffer_type)], {axis: before} if axis else None)
    moved = scratch.read(b, buffer, type.with_dtype(x.dtype), {axis: before + offset} if axis else None)
    return moved if x.dtype is type.dtype else b.value("math.ne", moved, b.constant(0, U8), type=type)
