"""What the kernels of one derivation share: axes, tensors and names.

Until it is made a kernel, a program is a *nest*: one `tile.level`, which uses the space's tensors directly. All of
those but the accumulated may be loaded, and a store that accumulates is marked `adds`. `kernel_of` works out the rest.
"""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from cutile.grammar.dtypes import DType
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Block, Op, Value, axes_of
from cutile.grammar.types import SIZE_CLASSES, Access, Axis, TensorType, ValueType, binds
from cutile.grammar.verifier import verify
from cutile.lowering.analysis.integers import Form
from cutile.lowering.analysis.ir import find, within
from cutile.lowering.analysis.uses import inputs
from cutile.lowering.transforms.canonicalize import canonicalize

Extent = Callable[[Mapping[Any, Any]], Any]  # of a new axis, from those of a call, which may be symbolic


class Space:
    """`shared` has what stands in nests for each of the kernel's arguments, and `access` how the kernel declares it."""

    def __init__(self, kernel: Op) -> None:
        self.kernel, self.axes = kernel, dict(axes_of(kernel))
        self.extents: dict[str, Extent] = {}
        self.assumed: list[Form] | None = None  # sums of extents that are taken not to be negative, if any may be
        self.shared = {x: Value(_open(x.type), x.name) for x in kernel.body.arguments}
        self.access = {self.shared[x]: x.type.access for x in self.shared if isinstance(x.type, TensorType)}
        self.mutable = {x for x, access in self.access.items() if access == "update"}  # whose loads stay in place
        self.positive = [self.shared[kernel.body.arguments[place]] for place in kernel.get("positive", ())]
        self.scratch: dict[str, Value] = {}  # new tensors, whose shapes are the extents of their axes
        self.refusals: dict[str, TileError] = {}  # for the new axes whose extents cannot be known
        self._names = {x.name for x in self.shared} | set(self.axes) | set(_axes_in(within(kernel)))
        self._places: dict[tuple[str, int], str] = {}

    def fork(self) -> Space:
        """A space that starts as this one is, and leaves it so."""
        fork = copy.copy(self)
        vars(fork).update({key: copy.copy(x) for key, x in vars(self).items() if isinstance(x, dict | set)})
        return fork

    def name(self, stem: str) -> str:
        """A name that no argument or axis has."""
        numbered = (f"{stem}_{number}" for number in itertools.count(2))
        self._names.add(name := next(x for x in itertools.chain([stem], numbered) if x not in self._names))
        return name

    def axis(self, stem: str, extent: Extent | None = None) -> str:
        """A new axis. Without an `extent`, it gets one from a tensor."""
        self.axes[name := self.name(stem)] = Axis()
        self.extents |= {name: extent} if extent else {}
        return name

    def places(self, axis: str, size: int) -> str:
        """An axis that runs over the places of one tile."""
        if (axis, size) not in self._places:
            name = self._places[axis, size] = self.axis(f"{axis}_{size}", lambda extents: size)
            self.axes[name] = Axis(size)
        return self._places[axis, size]

    def is_counter(self, axis: str) -> bool:
        """Whether it is the axis of a `ct.range`, which is as long as any can be."""
        return self.axes[axis].extent == SIZE_CLASSES[self.axes[axis].size] >= SIZE_CLASSES["large"]

    def row_major(self, dtype: DType, dims: Sequence[str]) -> TensorType:
        row = self.axes[dims[-1]].extent or self.axes[dims[-1]].multiple if dims[1:] else 16
        return TensorType(dtype, tuple(dims), "update", len(dims) - 1 if dims else None, math.gcd(row * dtype.size, 16))

    def tensor(self, stem: str, dtype: DType, dims: Sequence[str]) -> Value:
        """A new tensor, which lives as long as the backward pass needs it."""
        tensor = Value(self.row_major(dtype, dims), self.name(stem))
        self.scratch[tensor.name] = tensor
        return tensor

    def in_memory_order(self, axes: Iterable[str]) -> list[str]:
        """Some axes, with one last that is contiguous in an operand: an output, if possible."""
        operands = sorted(self.access, key=lambda x: self.access[x] != "read")
        units = [x.tensor.dims[x.tensor.unit] for x in operands if x.tensor.unit is not None]
        rank = {unit: place for place, unit in enumerate(units, 1)}
        return sorted(axes, key=lambda axis: rank.get(axis, 0))

    def kernel_of(self, nest: Op, name: str) -> Op:
        """A verified kernel whose parameters are what the nest uses."""
        order = {x.name: place for place, x in enumerate(self.shared.values())}
        used = sorted(inputs(nest), key=lambda x: order.get(x.name, len(order)))
        own = {x: Value(_closed(x, nest), x.name) for x in used}
        level = nest.clone(dict(own))
        for store in find(level, "tile.store"):
            store.attributes.pop("adds", None)
        kernel = Op(
            "tile.kernel", bodies=[Block(list(own.values()), [level])], location=self.kernel.location, symbol=name
        )
        kernel.attributes = {"format": 1, "axes": self.axes_for(kernel)}
        if places := tuple(place for place, x in enumerate(used) if x in self.positive):
            kernel.attributes["positive"] = places
        verify(canonicalize(kernel))
        return kernel

    def axes_for(self, kernel: Op) -> dict[str, Axis]:
        used = set(_axes_in(within(kernel)))
        if unknown := used & self.refusals.keys():
            raise self.refusals[min(unknown)]
        used |= {part for axis in used & self.axes.keys() for part in self.axes[axis].fuses}
        return {name: replace(axis, most=None) for name, axis in self.axes.items() if name in used}


def _open(type: Any) -> Any:
    """A backward pass tiles an operand in its own way, so keeps no promise or request that concerns the tiles."""
    if not isinstance(type, TensorType):
        return type
    access: Access = "accumulate" if type.access == "accumulate" else "update"
    return replace(type, access=access, delivery=None, staging=None, checked=True)


def _closed(argument: Value, nest: Op) -> Any:
    if not isinstance(argument.type, TensorType):
        return argument.type
    stores = [op for op in find(nest, "tile.store") if op.operands[0] is argument]
    is_loaded = any(op.operands[0] is argument for op in find(nest, "tile.load"))
    access: Access = "update" if is_loaded else "accumulate" if any(op.get("adds") for op in stores) else "write"
    return replace(argument.type, access=access if stores else "read")


def _axes_in(ops: Iterable[Op]) -> Iterator[str]:
    for op in ops:
        yield from op.get("tiles", ())
        yield from [op["axis"]] if "axis" in op.attributes else ()
        for value in (*op.results, *(x for body in op.bodies for x in body.arguments)):
            if isinstance(value.type, TensorType):
                yield from (*value.type.axes, *filter(None, map(binds, value.type.dims)))
            elif isinstance(value.type, ValueType):
                yield from value.type.axes
