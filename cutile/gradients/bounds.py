"""The bounds of a sum's walk, in a form that holds whichever axes the blocks take.

A bound that follows the block's tile, such as causal attention's `stop=block.end(Q)`, may be implied by a mask such as
`key <= query`. Otherwise it becomes one: `key < query // 128 * 128 + 128`. Either inequality then bounds whichever of
its two axes is walked.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from cutile.gradients.building import NestBuilder
from cutile.gradients.cotangents import Guard
from cutile.gradients.independence import Steps, support
from cutile.gradients.shifts import named_axes
from cutile.grammar.dtypes import I32, I64
from cutile.grammar.nodes import Op, Value
from cutile.lowering.analysis.integers import Form, affine_form
from cutile.lowering.analysis.ir import find, made_by, maker
from cutile.lowering.rewrite import Index


class Inequality(NamedTuple):
    """`rest` plus the absolute index along some axes, each with a sign, is not negative.

    Along the axis that is `rounded`, it is the index at which the kernel's own tile starts.
    """

    signs: dict[str, int]
    rest: Form
    rounded: str | None = None


class Bound(NamedTuple):
    """The start of an axis if its `side` is 0, and its stop if that is 1."""

    axis: str
    side: int
    form: Form

    @property
    def values(self) -> list[Value]:
        return [term for term in self.form.terms if isinstance(term, Value)]


class Bounds:
    """`fixed` bounds are the same for all of the blocks' tiles, and those that are `following` move with one axis's.

    If some other is not implied, the sum is not `free`.
    """

    def __init__(self, steps: Steps, terms: Iterable[Value]) -> None:
        self.steps, self.fixed, self.free = steps, list[Bound](), True
        self.following: list[tuple[Bound, str]] = []
        self.last: list[Bound] = []  # the stops past which no block reads
        self.terms = terms = list(terms)
        shared = set.intersection(*map(support, terms))
        in_order = [op.result for op in find(steps.nest, "math.lt", "math.le")]
        guards = sorted((x for x in shared if x.test in in_order), key=lambda x: in_order.index(x.test))
        self.inequalities = [found for guard in guards if (found := self._inequality(guard))]
        for op in steps.bounding:
            for bound in self._bounds_of(op):
                if all(map(steps.of, bound.values)):
                    self.fixed.append(bound)
                    continue
                self.last += self._last_stop(bound)
                if not self._is_implied(bound):
                    self.free &= self._follow(bound)

    def _bounds_of(self, op: Op) -> Iterator[Bound]:
        if op.name == "tile.range":
            for side, value in enumerate(op.operands[1:]):
                forms = (affine_form(part) for part in _parts(value, ("math.max", "math.min")[side]))
                yield from (Bound(op["axis"], side, x) for x in forms if x != (Form(), Form(0, {op["axis"]: 1}))[side])
            return
        (axis, size), *others = self.steps.walked.items()
        first, count = (Form().plus(affine_form(x), size) for x in op.operands[1:])
        self.free &= not others and len(self.steps.bounding) == 1 and all(x.dtype is I32 for x in op.operands[1:])
        yield from [Bound(axis, 0, first)] * (first != Form())
        yield Bound(axis, 1, first.plus(count))

    def _inequality(self, guard: Guard) -> Inequality | None:
        op, signs = maker(guard.test), {}
        if guard.axis or op.operands[0].dtype not in (I32, I64):
            return None
        small, large = map(affine_form, op.operands[:: 1 if guard.outcome else -1])
        form = large.plus(small, -1).plus(Form(-int((op.name == "math.lt") == guard.outcome)))
        for term, factor in list(form.terms.items()):
            if (
                isinstance(term, Value)
                and made_by(term, "tile.iota")
                and (start := self._own("tile.start", term.tile.axes[0]))
            ):
                signs[term.tile.axes[0]] = factor
                form = form.plus(Form(0, {term: 1, start: 1}), -factor)
        values = [term for term in form.terms if isinstance(term, Value)]
        is_plain = all(self.steps.of(x) and not x.tile.shape for x in values) and {*signs.values()} <= {1, -1}
        return Inequality(signs, form) if is_plain else None

    def _own(self, name: str, axis: str) -> Value | None:
        ops = find(self.steps.nest, name)
        return next((op.result for op in ops if self.steps.is_own(op.result, name, axis)), None)

    def _is_implied(self, bound: Bound) -> bool:
        """Whether, for every element of a block's tile, some inequality fails for all that lies beyond a bound."""
        outwards = 2 * bound.side - 1
        for signs, rest, rounded in self.inequalities:
            if (
                rounded
                or signs.get(bound.axis) != -outwards
                or not signs.keys() - {bound.axis} <= self.steps.blocked.keys()
            ):
                continue
            reaches = [rest]  # how far out the axis can be, by one estimate or another of where a tile ends
            for axis in signs.keys() - {bound.axis}:
                start = Form(0, {self._own("tile.start", axis) or "": 1})
                ends = [Form(self.steps.sizes[axis] - 1), Form(-1, {self._own("tile.valid", axis) or "": 1})]
                extremes = [start.plus(end) for end in ends] if signs[axis] > 0 else [start]
                reaches = [reach.plus(extreme, signs[axis]) for reach in reaches for extreme in extremes]
            if any(Form().plus(bound.form, outwards).at_least(x.plus(Form(bound.side))) for x in reaches):
                return True
        return False

    def _leader(self, bound: Bound) -> str | None:
        """The axis of the blocks that a bound moves with, if there is only one, and it is not in runs."""
        nest, moving = self.steps.nest, {x for x in bound.values if not self.steps.of(x)}
        axes = (axis for axis in nest["tiles"] if axis != nest.get("runs"))
        return next((x for x in axes if moving <= {self._own("tile.start", x), self._own("tile.valid", x)}), None)

    def _last_stop(self, bound: Bound) -> list[Bound]:
        """That of the last block, if it is `block.end` and so much more. No block reads what lies past it."""
        if not bound.side or (axis := self._leader(bound)) is None:
            return []
        slope, count, rest = self.parts_of(bound, axis)
        last = rest.plus(self._extent(axis))
        return (
            [bound._replace(form=last)] if slope == count == 1 and not last.at_least(self._extent(bound.axis)) else []
        )

    def _extent(self, axis: str) -> Form:
        return Form(0, {axis: 1}) if (fixed := self.steps.axes[axis].extent) is None else Form(fixed)

    def _follow(self, bound: Bound) -> bool:
        """Whether a bound moves in step with one axis of the blocks, and each sum has a tile to mask for it."""
        steps, outwards, axis = self.steps, 2 * bound.side - 1, self._leader(bound)
        if axis is None or bound.axis not in steps.tiled:
            return False
        slope, count, rest = self.parts_of(bound, axis)
        sums = [x.source for x in steps.closure(self.terms) if x.source and sums_along(x.source, bound.axis)]
        if abs(slope) != 1 or not all(any(axis in x.tile.axes for x in op.operands) for op in sums):
            return False
        farthest = max(outwards * count, outwards * count * steps.sizes[axis]) - bound.side
        signs = {bound.axis: -outwards, axis: outwards * slope}
        self.inequalities.append(Inequality(signs, Form(farthest).plus(rest, outwards), axis))
        self.following.append((bound, axis))
        return True

    def parts_of(self, bound: Bound, axis: str) -> tuple[int, int, Form]:
        """The factors of the start and of the length of the block's tile along an axis, and the rest of a bound."""
        terms = dict(bound.form.terms)
        slope, count = (terms.pop(self._own(name, axis) or "", 0) for name in ("tile.start", "tile.valid"))
        return slope, count, Form(bound.form.constant, terms)

    def masks(
        self,
        b: NestBuilder,
        step: Value,
        sizes: Mapping[str, int],
        walked: Collection[str],
        value_of: Callable[[Form], Index],
    ) -> Iterator[tuple[str, Value]]:
        """The axis of each bound that follows, and where it holds in a step whose tiles have other `sizes`.

        A step that lies within one of the kernel's tiles has one limit. A block may yet be given another size.
        """
        for bound, axis in self.following:
            (slope, count, rest), size = self.parts_of(bound, axis), self.steps.sizes[axis]
            places = b.indices(step, axis, sizes[axis])
            start = b.index(places if size % sizes[axis] or axis not in walked else b.start(step, axis)) // size * size
            limit = value_of(rest) + start * slope + (b.extent(axis) - start).min(size) * count
            edge, own = b.broadcast(limit.value, places.tile), b.index(b.indices(step, bound.axis, sizes[bound.axis]))
            yield bound.axis, (own < edge if bound.side else own >= edge).value

    def run_of(self, axis: str) -> Value | None:
        """The tensor of ends, if an axis is bounded by nothing but its group's run."""
        own = sorted((x for x in self.fixed if x.axis == axis), key=lambda bound: bound.side)
        loads = [made_by(x.values[0], "tile.load") for x in own if x.values and x.form == Form(0, {x.values[0]: 1})]
        if [bound.side for bound in own] != [0, 1] or len(loads) != 2 or not loads[0] or not loads[1]:
            return None
        ends, route = loads[0].operands[0], made_by(loads[0].operands[1], "tile.route")
        group = ends.tensor.dims[0] if len(ends.tensor.dims) == 1 else None
        if (
            not route
            or route.operands[0] is not self.steps.root
            or not isinstance(group, str)
            or self.steps.blocked.get(group) != 1
        ):
            return None
        is_previous = affine_form(route.operands[1]) == Form(-1, {self._own("tile.start", group) or "": 1})
        return ends if is_previous and loads[1].operands == [ends, self.steps.root] else None

    def from_masks(
        self,
        b: NestBuilder,
        block: Value,
        blocked: Mapping[str, int],
        walked: Mapping[str, int],
        value_of: Callable[[Form], Index],
    ) -> Iterator[tuple[str, int, Index]]:
        """The axis, the side and the value of each bound that the inequalities give a walk from a block's tile.

        Each is rounded outwards to a whole step, so that loads stay aligned and whole. The masks cover what that adds.
        """
        for signs, rest, rounded in self.inequalities:
            varies = {axis for x in rest.terms if isinstance(x, Value) for axis in self.steps.varying(x)}
            if len(left := signs.keys() - blocked.keys()) != 1 or not varies <= blocked.keys():
                continue
            (own,), others = left, [axis for axis in signs if axis in blocked]
            side = int(signs[own] < 0)
            bound = value_of(Form(side).plus(rest, -signs[own]))
            for axis in others:
                start = b.index(b.start(block, axis))
                extreme = start + (b.index(b.valid(block, axis)) - 1) if signs[axis] > 0 else start
                extreme = extreme // (size := self.steps.sizes[axis]) * size if axis == rounded else extreme
                bound = bound.widened() if others[1:] else bound
                bound = bound - extreme if signs[axis] == signs[own] else bound + extreme
            if own == rounded:
                bound = bound.max(0).ceil_divide(size := self.steps.sizes[own]) * size
            is_aligned = not self.following and rest == Form()
            is_aligned &= all(signs[x] < 0 and blocked[x] % walked[own] == 0 for x in others)
            bound = bound.widened() + (walked[own] - 1) if side else bound
            yield own, side, bound if is_aligned and not side else bound.max(0) // walked[own] * walked[own]


def sums_along(op: Op, axis: str) -> bool:
    return op.name in ("tile.dot", "tile.reduce") and axis in named_axes(op)


def _parts(bound: Value, joined_by: str) -> list[Value]:
    op = made_by(bound, joined_by)
    return [part for x in op.operands for part in _parts(x, joined_by)] if op else [bound]
