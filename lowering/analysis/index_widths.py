"""Which of the compiler's own index arithmetic needs 64 bits, and which bounds on the extents would spare it them.

That arithmetic is the sum in each projection, and the count of each walk's steps and each inner level's tiles. All of
it is judged at the `tile` level, where a window is known to lie within its axis.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from cutile.grammar.declare import Axes
from cutile.grammar.dialects.regions import tile_size
from cutile.grammar.levels import cut_by, cutters_of
from cutile.grammar.nodes import Op, Value, axes_of
from cutile.grammar.types import Axis, Projection
from cutile.lowering.analysis.integers import Integers, Known, numerator

Sum = tuple[Op, Projection | None]  # an op with one of its projections, or alone for the count of its tiles


class Widths:
    def __init__(self, kernel: Op) -> None:
        self.axes, self.cutters = axes_of(kernel), cutters_of(kernel)
        self.sums: list[Sum] = []
        for op in kernel.body.walk():
            if op.name in ("tile.load", "tile.store", "tile.atomic"):
                self.sums += [(op, dim) for dim in op.operands[0].tensor.projections if not dim.is_quotient]
            elif op.name == "tile.project":
                self.sums.append((op, op["map"]))
            elif op.name == "tile.walk" or (op.name == "tile.level" and op["scope"] != "block"):
                self.sums.append((op, None))

    def wide(self, axes: Axes | None = None) -> set[Sum]:
        """The sums that may not fit 32 bits, given the kernel's facts about its axes, or those in `axes`."""
        integers = Integers(axes or self.axes)
        return {(op, dim) for op, dim in self.sums if not self._known(op, dim, integers).is_index}

    def bounded_axes(self, extents: Mapping[str, int]) -> dict[str, Axis]:
        """The kernel's axes, with the loosest bounds that hold for these extents and keep the most sums in 32 bits.

        The axes share one cap, a power of two, so that most calls of a kernel get the same bounds and the same binary.
        """
        if not (unbounded := self.wide()):
            return self.axes

        def capped(cap: int) -> dict[str, Axis]:
            return {name: _at_most(axis, cap, extents[name]) for name, axis in self.axes.items()}

        if (fewest := self.wide(capped(1))) == unbounded:
            return self.axes
        axes = next(axes for bits in range(30, -1, -1) if self.wide(axes := capped(1 << bits)) == fewest)
        for name, axis in self.axes.items():
            if self.wide(looser := axes | {name: axis}) == fewest:
                axes = looser
        return axes

    def _known(self, op: Op, dim: Projection | None, integers: Integers) -> Known:
        if dim is None:
            cuts = dict(op.operands[0].region.cuts)
            counts = (-(-cuts.get(axis, integers.axes[axis].greatest) // size) for axis, size in op["tiles"].items())
            return Known(0, math.prod(counts))
        if op.name == "tile.project":
            return numerator(dim, map(integers.of, op.operands))
        return numerator(dim, (self._places(op.operands[1], axis, integers) for axis, _ in dim.terms))

    def _places(self, region: Value, axis: str, integers: Integers) -> Known:
        """The indices of a region's tile along an axis, with its overhang."""
        for op in cut_by(region, self.cutters):
            if op.name == "tile.route" and op["axis"] == axis:
                return integers.of(op.operands[1])
        return Known(0, integers.axes[axis].greatest + tile_size(region.region, axis, self.axes))


def _at_most(axis: Axis, cap: int, extent: int) -> Axis:
    most = max(cap, 1 << (extent - 1).bit_length())
    return replace(axis, most=most) if axis.extent is None and axis.size != "huge" and most < axis.greatest else axis
