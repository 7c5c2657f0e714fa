"""Picks elements out of a tile by the shortest way that its layout allows.

    y = tile.take (x, i) [axes: [N]]
    ->  hopper.butterfly (x), if i is known to be the place with some bits flipped, and no element leaves its warp
        hopper.take (x, i), by selects and shuffles, if N lies in a warp
        tile.reduce (where(iota == i, x, 0)), if it does not, and each row gives one element
        stage.lookup (x in shared memory, i), otherwise

A slice of one place goes by a shuffle too.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from cutile.grammar.dtypes import BOOL
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import BufferType, ValueType
from cutile.lowering import scratch
from cutile.lowering.analysis.constants import known_elements
from cutile.lowering.analysis.integers import Integers
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite
from cutile.lowering.target import WARP, swizzled
from cutile.lowering.to_layout.algebra import by_warp, laid_out, layout_of
from cutile.lowering.to_layout.building import as_words, from_words, in_layout

_MOST_SHUFFLES, _MOST_SELECTS = 4, 16  # for each element


def lower_take(kernel: Op) -> Op:
    return rewrite(kernel, _rule)


def is_one_a_row(take: Op) -> bool:
    """Whether the indices vary only along the tile's other axes."""
    return set(take.operands[0].tile.axes).difference(take["axes"]).issuperset(take.result.tile.axes)


def _rule(b: Rewriter, op: Op) -> Replacement:
    if op.name == "stage.window" and op["axis"] not in op.result.tile.axes:
        x, axes = op.operands[0], (op["axis"],)
        in_lanes = any(digit.axis in axes for digit in layout_of(x).threads)
        if in_lanes and x.dtype is not BOOL and _stays_in_warps(x, axes, op.result.tile):
            return b.value("hopper.take", x, b.index(op["offset"]).value, type=op.result.type, axes=axes)
    if op.name != "tile.take":
        return None
    (x, *indices), type = op.operands, op.result.tile
    if (flips := _flips(op)) is not None:
        return b.value("hopper.butterfly", x, axis=op["axes"][0], flips=flips) if flips else x
    in_warps = _stays_in_warps(x, op["axes"], type) and (is_one_a_row(op) or _is_short(x, op["axes"]))
    with in_layout(b, layout_of(x)):
        words = as_words(b, x) if x.dtype is BOOL or (is_one_a_row(op) and not in_warps) else x
    with in_layout(b, type.layout):
        places, inside = _bounded(b, x, dict(zip(op["axes"], indices, strict=True)))
        if in_warps:
            taken = b.value("hopper.take", words, *places.values(), type=type.with_dtype(words.dtype), axes=op["axes"])
        elif is_one_a_row(op):
            taken = _by_reduction(b, words, places)
        else:
            taken = _by_lookup(b, words, places, type.with_dtype(words.dtype))
        taken = b.math("where", inside, taken, 0) if inside else taken
        return taken if words is x else from_words(b, taken, x.dtype)


def _flips(take: Op) -> int | None:
    """The bits by which each place differs from the one that it takes, if all agree, and those are a warp's."""
    (x, index, *others), axis = take.operands, take["axes"][0]
    if others or x.type != take.result.type or x.dtype is BOOL or index.tile.shape != ((axis, x.tile.sizes[axis]),):
        return None
    places = known_elements(index)
    if places is None or len(flips := set((places ^ np.arange(len(places))).tolist())) > 1:
        return None
    found = layout_of(x).flipped(axis, bits := int(flips.pop()))
    return bits if found and found[0] < WARP else None


def _stays_in_warps(x: Value, axes: tuple[str, ...], result: ValueType) -> bool:
    layout, others = layout_of(x), set(x.tile.axes).difference(axes)
    alike = layout.project(others).threads == (result.layout or layout).project(others).threads
    return alike and not any(digit.axis in axes for digit in by_warp(layout.threads)[1])


def _is_short(x: Value, axes: tuple[str, ...]) -> bool:
    """Whether few of a thread's registers lie along the axes, as each may hold what is asked for."""
    layout = layout_of(x)
    most = _MOST_SHUFFLES if any(digit.axis in axes for digit in layout.threads) else _MOST_SELECTS
    return layout.thread_count == 1 or math.prod(d.size for d in layout.registers if d.axis in axes) <= most


def _bounded(b: Rewriter, x: Value, indices: Mapping[str, Value]) -> tuple[dict[str, Value], Value | None]:
    """The indices, brought inside the tile, and where they were so already, unless that is everywhere."""
    places, inside = dict(indices), None
    for axis, index in indices.items():
        known, size = Integers(b.axes).of(index), x.tile.sizes[axis]
        if known.low < 0 or known.high >= size:
            test = (b.index(index) >= 0) & (b.index(index) < size)
            places[axis], inside = test.where(index, 0).value, (test & inside if inside else test).value
    return places, inside


def _by_reduction(b: Rewriter, x: Value, places: Mapping[str, Value]) -> Value:
    for axis, place in places.items():
        with in_layout(b, layout_of(x)):
            alone = b.iota(axis, x.tile.sizes[axis]).equals(place).where(x, -0.0 if x.dtype.is_float else 0)
            x = b.value("tile.reduce", alone.value, over=axis, by="add")
    return x


def _by_lookup(b: Rewriter, x: Value, places: Mapping[str, Value], type: ValueType) -> Value:
    """The axes that are taken get names of their own, as the result may have theirs."""
    names = {axis: f"{axis}.taken" for axis in places}
    layout = layout_of(x).rename(names)
    x = b.value("tile.rename", x, type=laid_out(x, layout), axes=names)
    last = next(digit.axis for digit in layout.registers[:1] + layout.threads if digit.axis)
    shape = sorted(x.tile.shape, key=lambda side: side[0] == last)
    (buffer,) = scratch.share(b, [(x, swizzled(x.dtype, *shape) if shape[1:] else BufferType(x.dtype, x.tile.shape))])
    offsets = scratch.offsets(b, buffer, {names[axis]: place for axis, place in places.items()})
    return b.value("stage.lookup", buffer, *offsets, type=type)
