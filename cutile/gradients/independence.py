"""Finds the walks that only add up terms, each a function of absolute indices alone, so that any tiling will do."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from cutile.gradients.building import cut_axes
from cutile.gradients.cotangents import Guard, guards_of, mask_of
from cutile.gradients.shifts import addends, named_axes
from cutile.grammar.declare import Axes
from cutile.grammar.dialects import DECLARATIONS
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import ValueType
from cutile.lowering.analysis.ir import made_by, maker
from cutile.lowering.analysis.uses import reachable

_KEEPS_ZERO = ("math.cast", "math.neg", "math.div", "tile.broadcast")


@dataclass(frozen=True)
class _Facts:
    """The cut axes that a value `varies` along, and the walked ones that it is a step's part of the sum along."""

    varies: frozenset[str] = frozenset()
    summed: frozenset[str] = frozenset()


@dataclass
class Steps:
    """A `walk` directly in a `nest`, and the values there that do not depend on how the axes are tiled.

    Those that are `handed` do, but come from before the walk and have no gradient, so can be passed through memory.
    """

    nest: Op
    walk: Op
    axes: Axes
    active: set[Value]
    facts: dict[Value, _Facts] = field(default_factory=dict)
    handed: set[Value] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.root, self.step = self.nest.body.arguments[0], self.walk.body.arguments[0]
        self.blocked, self.walked = cut_axes(self.nest), dict(self.walk["tiles"])
        self.sizes = self.blocked | self.walked
        self.tiled = {axis for axis, size in self.sizes.items() if size > 1}
        self.before = self.nest.body.ops[: self.nest.body.ops.index(self.walk)]
        self.bounding = [op for op in self._chain() if op.name == "tile.steps" or op["axis"] in self.walked]
        self._made = {x for op in (*self.before, *self.walk.body.ops) for x in op.results} | {*self.walk.body.arguments}
        self.facts[self.root] = _Facts()
        for op in self.before:
            self._learn(op)
        if self.walk.operands[0] in self.facts and self.blocked.keys().isdisjoint(self.walked):
            self.facts[self.step] = _Facts()
        for op in self.walk.body.ops:
            self._learn(op)

    def _chain(self) -> Iterator[Op]:
        region = self.walk.operands[0]
        while region.source:
            yield region.source
            region = region.source.operands[0]

    def terms(self) -> dict[int, list[Value]] | None:
        """What a step adds to each carried value that has a gradient, if that is all that the walk does."""
        found, pairs = {}, zip(self.walk.body.arguments[1:], self.walk.body.yielded, strict=True)
        for place, (own, last) in enumerate(pairs):
            if own in self.active:
                found[place] = terms = [x for x in addends(last) if x is not own]
                is_sum = len(terms) + 1 == len(addends(last)) and self.is_placed(own.tile)
                if not is_sum or not all(x.type == own.type and self._is_whole_sum(x) for x in terms):
                    return None
        return found if self.step in self.facts else None

    def _is_whole_sum(self, term: Value) -> bool:
        return term in self.facts and self.facts[term].summed == self.tiled & self.walked.keys()

    def is_placed(self, type: ValueType) -> bool:
        """Whether a tile is a block's own part of an array."""
        own = {axis: size for axis, size in self.blocked.items() if size > 1}
        whole = {axis: self.axes[axis].extent for axis in type.axes if axis in self.axes and axis not in self.sizes}
        return type.sizes == own | whole

    def of(self, value: Value) -> _Facts | None:
        return self.facts.get(value, None if value in self._made else _Facts())

    def varying(self, value: Value) -> frozenset[str]:
        return (self.of(value) or _Facts()).varies

    def _can_be_handed(self, value: Value) -> bool:
        is_tile = isinstance(value.type, ValueType) and not made_by(value, "tile.iota")
        return is_tile and value not in self.active and value.source in self.before and self.is_placed(value.tile)

    def _learn(self, op: Op) -> None:
        """What is computed before the walk from a value that would be handed over is handed over in its place."""
        is_pure = DECLARATIONS[op.name].effect in ("pure", "read") and "origins" not in op.attributes
        tiles = [x.type for x in op.results if isinstance(x.type, ValueType)]
        fits = is_pure and all(self.sizes.get(axis, size) == size for type in tiles for axis, size in type.shape)
        found = self._facts_of(op) if fits else None
        for x in op.results:
            if (not found or not self.handed.isdisjoint(op.operands)) and self._can_be_handed(x):
                self.facts[x] = _Facts(frozenset(self.blocked))
                self.handed.add(x)
            elif found:
                self.facts[x] = found

    def _facts_of(self, op: Op) -> _Facts | None:
        if axis := self._indexed(op):
            return _Facts(frozenset([axis]))
        operands = op.operands[:1] if op in self.bounding or self._masked(op) else op.operands
        known = [facts for x in operands if (facts := self.of(x))]
        if len(known) < len(operands):
            return None
        varies = frozenset[str]().union(*(x.varies for x in known))
        if op.name == "tile.load":
            return self._loaded(op)
        if op.name in ("tile.start", "tile.valid"):
            return None if op["axis"] in self.tiled else _Facts(varies | {op["axis"]})
        if op.name in ("tile.dot", "tile.reduce") and (over := self.tiled & named_axes(op)):
            is_sum = op.get("by", "add") == "add" and not op.get("semiring") and self._is_linear(op, known)
            is_masked = all(any(self._has_mask(x, axis) for x in op.operands) for axis in over)
            return _Facts(varies, frozenset(over).union(*(x.summed for x in known))) if is_sum and is_masked else None
        is_along = not self.tiled.isdisjoint(
            named_axes(op) | set(op.result.tile.axes if op.name == "tile.iota" else ())
        )
        if is_along and not (
            op in self.bounding or self._masked(op) or op.name in ("tile.route", "tile.extent", "tile.project")
        ):
            return None
        summed = frozenset[str]().union(*(x.summed for x in known))
        return _Facts(varies, summed) if not summed or self._is_linear(op, known) else None

    def _is_linear(self, op: Op, known: list[_Facts]) -> bool:
        """Whether an op is linear in those of its operands that are parts of a sum."""
        parts = [x for x in known if x.summed]
        if not parts or op.name in ("math.add", "math.sub"):
            return not parts or known[0].summed == known[1].summed
        is_alone = len(parts) == 1 and all(x is parts[0] or x.varies.isdisjoint(parts[0].summed) for x in known)
        if op.name == "math.cast":
            return op.result.dtype.is_float and op.result.dtype.size >= 4
        is_first = known[0] is parts[0] and op.get("by", "add") == "add" and not op.get("fill")
        return is_alone and (
            op.name == "math.mul" or (is_first and op.name in (*_KEEPS_ZERO, "tile.reduce", "tile.mask"))
        )

    def is_own(self, value: Value, name: str, axis: str) -> bool:
        """Whether it is the start or the length of the window that the level or the walk cuts."""
        op = made_by(value, name)
        return op is not None and op["axis"] == axis and op.operands[0] in (self.root, self.step)

    def _indexed(self, op: Op) -> str | None:
        """The tiled axis whose absolute indices an op makes, or whose overhang in the walk it tests for."""
        if op.name not in ("math.add", "math.lt") or len(op.result.tile.axes) != 1:
            return None
        (axis,), (scalar, places) = op.result.tile.axes, op.operands[:: 1 if op.name == "math.add" else -1]
        places = maker(places).operands[0] if made_by(places, "math.cast") else places
        is_own = self.is_own(scalar, "tile.start" if op.name == "math.add" else "tile.valid", axis)
        return (
            axis if is_own and made_by(places, "tile.iota") and (op.name == "math.add" or axis in self.walked) else None
        )

    def _masked(self, op: Op) -> bool:
        """A mask along an axis of the blocks is left out, as it would let their overhang count."""
        axis = op.get("axis")
        return op.name == "tile.mask" and axis in self.walked and self.is_own(op.operands[1], "tile.valid", axis)

    def _has_mask(self, value: Value, axis: str) -> bool:
        op = made_by(value, "tile.mask", "tile.reduce")
        if op is None or op.get("fill"):
            return False
        return (self._masked(op) and op["axis"] == axis) or self._has_mask(op.operands[0], axis)

    def _loaded(self, op: Op) -> _Facts | None:
        varies, region, axes = set[str](), op.operands[1], set(op.operands[0].tensor.axes)
        while region is not self.root:
            if region is self.step:
                varies |= axes & self.walked.keys()
                axes, region = axes - self.walked.keys(), self.walk.operands[0]
                continue
            made = maker(region)
            if made.get("axis") in axes and made not in self.bounding:
                varies.update(axis for x in made.operands[1:] for axis in self.varying(x))
                axes -= {made["axis"]} if made.name == "tile.route" else set()
            region = made.operands[0]
        return None if axes & self.walked.keys() else _Facts(frozenset(varies | (axes & self.blocked.keys())))

    def closure(self, values: Iterable[Value]) -> set[Value]:
        """All that some values are computed from, back to what is handed over."""

        def needs(x: Value) -> list[Value]:
            if x is self.step:
                return self.walk.operands[:1]
            if not x.source or x in self.handed:
                return []
            return x.source.operands[:1] if x.source in self.bounding else x.source.operands

        return reachable(values, needs)


def support(term: Value) -> set[Guard]:
    """Conditions outside which the elements that a term adds up are zero."""
    op = term.source
    if op is None:
        return set()
    if mask := mask_of(term, 0):
        return {*guards_of(mask[0].test, mask[0].outcome)} | support(mask[1])
    if op.name in ("math.add", "math.sub"):
        return support(op.operands[0]) & support(op.operands[1])
    if op.name == "math.mul" or (op.name == "tile.dot" and not op.get("semiring")):
        return support(op.operands[0]) | support(op.operands[1])
    is_linear = (
        op.name in (*_KEEPS_ZERO, "tile.reduce", "tile.mask") and op.get("by", "add") == "add" and not op.get("fill")
    )
    return support(op.operands[0]) if is_linear else set()
