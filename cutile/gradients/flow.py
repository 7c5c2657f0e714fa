"""Which values a gradient passes through, and which stores reach each element of a tensor once."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from cutile.gradients.building import LOOPS, cut_axes
from cutile.grammar.declare import Axes
from cutile.grammar.levels import cut_by, cutters_of
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import Projection, TensorType, ValueType
from cutile.lowering.analysis.ir import enclosing, find, made_by, together, within
from cutile.lowering.analysis.uses import inputs, reachable

Edges = defaultdict[Value, list[Value]]


def is_float(value: Value) -> bool:
    return isinstance(value.type, ValueType | TensorType) and value.dtype.is_float


def _edges(op: Op, of_values: bool) -> Iterator[tuple[Value, Iterable[Value]]]:
    """Values and tensors, each with some of those that it is a function of."""
    if op.name == "tile.walk":
        for result, argument, first, last in zip(
            op.results, op.body.arguments[1:], op.operands[1:], op.body.yielded, strict=True
        ):
            yield result, [argument]
            yield argument, [first, last]
    elif op.name == "tile.if":
        yield from ((x, [body.yielded[place] for body in op.bodies]) for place, x in enumerate(op.results))
    elif of_values and op.name in ("tile.scan", "tile.fold"):
        states = zip(op.operands[1:], op.body.yielded, strict=True)
        yield from zip([*op.body.arguments, *op.results], itertools.cycle(states))
    elif "follows" in op.attributes:
        yield op.result, op.operands[2 - of_values :]
    elif op.name == "math.bitcast":
        yield op.result, _floats_behind(op.operands[0])
    elif op.name == "tile.store":
        yield op.operands[0], op.operands[2:]
    else:
        yield from ((result, inputs(op)) for result in op.results)


def _floats_behind(bits: Value) -> list[Value]:
    """The floats whose bits an integer is made from."""

    def behind(x: Value) -> list[Value]:
        if not x.source or not isinstance(x.type, ValueType) or not x.dtype.is_integer:
            return []
        return [y for y in inputs(x.source) if not is_float(y) or made_by(x, "math.bitcast", "tile.inline_ptx")]

    return list(reachable([bits], behind))


def dependences(nest: Op, of_values: bool = False) -> tuple[Edges, Edges]:
    """For each float, the floats that it is a function of, and those that are functions of it.

    They are those that gradients see, to which a frozen value is a constant, unless they are `of_values`.
    """
    earlier, later = Edges(list), Edges(list)
    for op in within(nest):
        for value, operands in _edges(op, of_values):
            for operand in filter(is_float, operands) if is_float(value) else ():
                earlier[value].append(operand)
                later[operand].append(value)
    return earlier, later


def active_in(nest: Op, sources: Iterable[Value], results: Iterable[Value]) -> set[Value]:
    """The values and tensors on a path of floats from one of the `sources` to one of the `results`."""
    earlier, later = dependences(nest)
    return reachable(sources, later.__getitem__) & reachable(results, earlier.__getitem__)


def axis_of(dim: str | Projection) -> str | None:
    """The axis that a dimension is, if it is no more than one."""
    if isinstance(dim, str):
        return dim
    return dim.terms[0][0] if dim.is_quotient and dim.divisor == 1 else None


def own_axes(access: Op) -> set[str]:
    """The axes along which a load or a store takes its region's window of the array."""
    tensor, region = access.operands[:2]
    return {axis for axis in map(axis_of, tensor.tensor.dims) if axis} - dict(region.region.routes).keys()


def is_scatter(access: Op) -> bool:
    return any(axis in access.operands[0].tensor.axes for axis, _ in access.operands[1].region.routes)


class Stores:
    """The stores of a nest."""

    def __init__(self, nest: Op, axes: Axes) -> None:
        self.axes, self.paths, self._cutters = axes, enclosing(nest), cutters_of(together([nest]))
        self.of: defaultdict[str, list[Op]] = defaultdict(list)  # by the tensor's name
        for store in find(nest, "tile.store"):
            self.of[store.operands[0].name].append(store)

    def loops(self, store: Op) -> list[Op]:
        return [op for op in self.paths[store] if op.name in LOOPS]

    def shared_axes(self, store: Op, loop: Op) -> list[str]:
        """The axes along which a loop's iterations may store to the same elements."""
        own = own_axes(store) if loop in cut_by(store.operands[1], self._cutters) else set()
        tiles = loop["tiles"] if loop.get("runs") in own else cut_axes(loop)
        is_whole = {x for x, size in tiles.items() if 0 < (self.axes[x].extent or 0) <= size and x != loop.get("runs")}
        return [axis for axis in tiles if axis not in own and axis not in is_whole]

    def is_once(self, store: Op) -> bool:
        """Whether it reaches no element twice."""
        return not is_scatter(store) and not any(self.shared_axes(store, loop) for loop in self.loops(store))

    def covers(self, store: Op) -> bool:
        """Whether a store that `is_once` reaches every index of its tensor's axes."""
        dims, made = store.operands[0].tensor.dims, list(cut_by(store.operands[1], self._cutters))
        if len(own_axes(store)) < len(dims) or any(op not in made for op in self.paths[store]):
            return False
        return all(op.name in LOOPS and ("runs" not in op.attributes or op.get("rest")) for op in made)
