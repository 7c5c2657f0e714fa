"""Scans and ordered reductions. Their bodies are pointwise, so each runs on whole arrays, once for each doubling."""

from __future__ import annotations

import numpy as np

from cutile.grammar.dialects.scans import members
from cutile.grammar.dialects.shapes import aligned
from cutile.grammar.dtypes import Array
from cutile.grammar.nodes import Op
from cutile.simulator.interpreter import Interpreter, Results, handles

COMBINING = ("tile.scan", "tile.fold", "hopper.scan")


@handles(*COMBINING)
def combined(outer: Interpreter, op: Op, *operands: Array) -> Results:
    tile, count = members(op)[0].tile, len(op.results)
    position, step = tile.axes.index(op["over"]), -1 if op.get("reverse") else 1
    mask = aligned(operands[0], op.operands[0].tile.axes, tile.axes) if len(operands) > count else np.asarray(True)
    arrays = [np.broadcast_to(mask, tile.dimensions), *(np.where(mask, x, x.dtype.type(0)) for x in operands[-count:])]
    present, *state = (np.moveaxis(x, position, 0)[::step].copy() for x in arrays)
    captured = {x: outer.values[x] for inner in op.body.ops for x in inner.operands if x in outer.values}
    inner = Interpreter(outer.axes, outer.extents, outer.machine, captured)
    for distance in (1 << bit for bit in range((len(present) - 1).bit_length())):
        earlier, later = [x[:-distance].copy() for x in state], [x[distance:].copy() for x in state]
        for x, a, b, both in zip(state, earlier, later, inner.finish(op.body, earlier + later), strict=True):
            x[distance:] = np.where(present[:-distance], np.where(present[distance:], both, a), b)
        present[distance:] = present[distance:] | present[:-distance]
    return [x[-1, ...] if op.name == "tile.fold" else np.moveaxis(x[::step], 0, position) for x in state]
