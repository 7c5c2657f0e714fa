"""Fits a derived product to a call's extents, by the cost estimator. Any tile sizes give it the same result."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

from cutile.common.tables import remember
from cutile.grammar.nodes import Op, axes_of
from cutile.grammar.schedule import Schedule
from cutile.grammar.types import RegionType, Shape, ValueType
from cutile.lowering.analysis.ir import find, within
from cutile.lowering.cost.search import fastest, schedules
from cutile.runtime.arrays import describe
from cutile.runtime.launch.occupancy import processors

_SHAPES = [*((128, columns) for columns in range(256, 32, -32)), (64, 128), (64, 64)]
_MOST_SUMMED, _MOST_MERGED = 128 * 256, 128 * 128  # elements: merging parts takes registers for a second sum


def retiled(kernel: Op, sizes: Mapping[str, int], schedule: Schedule) -> Op:
    def resized(shape: Shape) -> Shape:
        return tuple((axis, sizes.get(axis, size)) for axis, size in shape)

    copy = kernel.clone()
    copy.attributes |= schedule.attributes()
    for op in within(copy):
        op.attributes |= {"tiles": dict(resized(tuple(op["tiles"].items())))} if "tiles" in op.attributes else {}
        for x in (*op.results, *(x for body in op.bodies for x in body.arguments)):
            if isinstance(x.type, ValueType):
                x.type = replace(x.type, shape=resized(x.type.shape))
            elif isinstance(x.type, RegionType):
                x.type = RegionType(resized(x.type.cuts), tuple((axis, resized(own)) for axis, own in x.type.routes))
    return copy


class Fitted:
    """Called like the module of a kernel whose blocks each sum a product on the tensor cores, and store it."""

    def __init__(self, module: Any, make: Callable[[Op], Any]) -> None:
        self.module, self.make = module, make
        self.axes = [axis for axis, size in find(module.ir, "tile.level")[0]["tiles"].items() if size >= 16]
        self._chosen: dict[Hashable, Any] = {}
        self._modules: dict[Hashable, Any] = {}

    @staticmethod
    def suits(kernel: Op) -> bool:
        (level, *inner), walks = find(kernel, "tile.level"), find(kernel, "tile.walk")
        sums = [x.tile for walk in walks for x in walk.results]
        axes = {axis for axis, size in level["tiles"].items() if size >= 16}
        is_plain = all(op.operands[0].tensor.access == "write" for op in find(kernel, "tile.store"))
        is_narrow = all(op.operands[0].dtype.size == 2 for op in find(kernel, "tile.dot"))
        is_product = len(axes) == 2 and bool(sums) and all({*type.axes} == axes for type in sums)
        return is_plain and is_narrow and is_product and len(walks) == 1 and not inner

    def __call__(self, *args: Any, **extents: int) -> None:
        key = *[getattr(x, "shape", None) for x in args], *extents.values()
        (self._chosen.get(key) or remember(self._chosen, key, self._choose(args, extents)))(*args, **extents)

    def _choose(self, args: Any, extents: Mapping[str, int]) -> Any:
        arrays = [describe(x) for x in args if hasattr(x, "__dlpack__")]
        if any(info.is_empty for info in arrays):
            return self.module
        variant, call = self.module._resolve(args, extents)
        work, options = variant.work(call), []
        count = len(find(variant.ir, "tile.walk")[0].results)
        units = [x.tensor.dims[x.tensor.unit or 0] for x in (op.operands[0] for op in find(variant.ir, "tile.store"))]
        if not all(transfer.way == "tma" for phase in work.phases[1:] for transfer in phase.transfers):
            work = work._replace(schedule=Schedule(cluster={}))
        for rows, columns in (x for x in _SHAPES if x[0] * x[1] * count <= _MOST_SUMMED):
            sizes = dict(zip(sorted(self.axes, key=units.__contains__), (rows, columns), strict=True))
            if all(size <= max(2 * axes_of(variant.ir)[axis].greatest, 64) for axis, size in sizes.items()):
                each, merges = work.retiled({**sizes}), rows * columns * count <= _MOST_MERGED
                options += [(sizes, each, x) for x in schedules(each, [None, "fill"] if merges else [None])]
        if not options:
            return self.module
        sizes, schedule = fastest(options, processors(arrays[0].device))
        if (key := (*sizes.items(), schedule)) not in self._modules:
            self._modules[key] = self.make(retiled(self.module.ir, sizes, schedule))
        return self._modules[key]
