"""Keeps in memory what a backward pass cannot compute again, or only dearly. A *tape* has a slot for each iteration.

The forward pass *saves* what it loads from an `update` operand or fetches atomically, and the results of its outermost
walks. The state of a walk at each step is *replayed* instead: a kernel at the start of the backward pass walks again,
and writes it down. Every such value gets a tape, and only those are written that the backward pass turns out to read.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cutile.gradients.building import LOOPS, Copies, NestBuilder, cut_axes
from cutile.gradients.counting import limit_of
from cutile.gradients.reverse import values_only
from cutile.gradients.space import Space
from cutile.grammar.dtypes import DType
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Block, Op, Value
from cutile.grammar.types import ValueType
from cutile.grammar.verifier import verify
from cutile.lowering.analysis.integers import affine_form
from cutile.lowering.analysis.ir import constant_of, enclosing, find, made_by, maker, together
from cutile.lowering.analysis.uses import users
from cutile.lowering.rewrite import Index, Replacement, Rewriter
from cutile.lowering.transforms.dce import dce

_SMALL = 1024  # elements: a result of no more is saved even if it is cheap to compute again


class _Digit(NamedTuple):
    """One axis of one of the loops around a value. It takes at `most` so many tiles, or as many as cover `span`."""

    loop: int
    axis: str
    size: int
    most: int | None
    span: str
    groups: str | None

    def count(self, extent: Any) -> Any:
        """`extent` gives an axis's, as a number or as an `Index`."""
        tiles = self.most or (extent(self.span) + (self.size - 1)) // self.size
        return tiles + extent(self.groups) + 1 if self.groups else tiles


class Slots:
    """Numbers the iterations of some nested loops, along all their axes or `only` some.

    If they are for the forward pass, their number cannot depend on the call's scalars.
    """

    def __init__(
        self, space: Space, loops: Sequence[Op], only: Collection[str] | None = None, is_forward: bool = False
    ) -> None:
        self.digits = digits = [x for x in _digits(space, loops, is_forward) if only is None or x.axis in only]
        self.axis = space.axis("slot", lambda extents: math.prod(x.count(extents.__getitem__) for x in digits))
        for digit in (x for x in digits if x.most is None and space.is_counter(x.span)):
            space.refusals[self.axis] = TileError(
                "a gradient would have to keep a value for each step of this loop, and their number is not known",
                "bound it by a constant, as in ct.range(ct.minimum(n, 100))",
                loops[digit.loop].location,
            )

    def number(self, b: Rewriter, loops: Sequence[Op]) -> Value:
        number = b.index(0)
        for digit in self.digits:
            loop, region = loops[digit.loop], loops[digit.loop].body.arguments[0]
            start = _start(b, region, digit.axis)
            place = (start - _start(b, loop.operands[0], digit.axis) if digit.loop else start) // digit.size
            number = number * digit.count(b.extent) + (
                place + _start(b, region, digit.groups) if digit.groups else place
            )
        return number.named("slot").value


def _start(b: Rewriter, region: Value, axis: str) -> Index:
    return b.index(b.start(region, axis) if isinstance(b, NestBuilder) else b.value("tile.start", region, axis=axis))


def _digits(space: Space, loops: Sequence[Op], is_forward: bool) -> Iterator[_Digit]:
    for number, loop in enumerate(loops):
        for axis, size in loop["tiles"].items():
            longest, span = _longest(loop.operands[0], axis) if number else None, axis
            groups = next(iter(cut_axes(loop))) if axis == loop.get("runs") else None
            bounded = made_by(loop.operands[0], "tile.range") if number and space.is_counter(axis) else None
            if bounded and not (longest or is_forward) and (limit := limit_of(space, bounded.operands[2])):
                span = space.axis("steps", limit)
            yield _Digit(number, axis, size, longest and -(-longest // size), span, groups)


def _longest(region: Value, axis: str) -> int | None:
    """What a region's window on an axis is no longer than, if that is known."""
    lengths = [size for cut, size in region.region.cuts if cut == axis]
    while op := region.source:
        if op.name == "tile.range" and op["axis"] == axis:
            length = affine_form(op.operands[2]).plus(affine_form(op.operands[1]), -1)
            lengths += [] if length.terms else [max(length.constant, 1)]
            stop = made_by(op.operands[2], "math.min")
            lengths += [max(int(n), 1) for n in map(constant_of, stop.operands if stop else ()) if n is not None]
        region = op.operands[0]
    return min(lengths, default=None)


class Tape:
    """Memory for a tile in each iteration of some loops. It holds the overhang too."""

    def __init__(self, space: Space, name: str, type: ValueType, loops: Sequence[Op], is_forward: bool = False) -> None:
        self.slots = Slots(space, loops, is_forward=is_forward)
        self.names = {axis: space.places(axis, type.sizes[axis]) for axis in space.in_memory_order(type.axes)}
        self.tensor = space.tensor(name, type.dtype, [self.slots.axis, *self.names.values()])

    def _region(self, b: Rewriter, loops: Sequence[Op]) -> Value:
        return b.value("tile.route", loops[0].body.arguments[0], self.slots.number(b, loops), axis=self.slots.axis)

    def write(self, b: Rewriter, loops: Sequence[Op], value: Value, tensor: Value | None = None) -> None:
        value = b.value("tile.rename", value, axes=self.names) if self.names else value
        b.op("tile.store", tensor or self.tensor, self._region(b, loops), value)

    def read(self, b: NestBuilder, dtype: DType) -> Value:
        loaded = b.value("tile.load", self.tensor, self._region(b, b.loops))
        return b.cast(b.renamed(loaded, {new: old for old, new in self.names.items()}), dtype)


def with_saves(space: Space, nest: Op) -> tuple[Op, dict[Value, Tape]]:
    """The nest reading what the forward pass can save, and the tape for each of those values of the kernel."""
    b, tapes = NestBuilder(space), {}

    def rule(op: Op, copies: Copies) -> Replacement:
        if "origins" not in op.attributes:
            return None
        results = list(b.copy_op(op, copies, rule, origins=None))
        for place, origin in enumerate(op["origins"]):
            if not op.bodies or origin.tile.count <= _SMALL or find(op, "tile.dot"):
                name = origin.name or (not op.bodies and op.operands[0].name) or "state"
                if origin not in tapes:  # as it is if its walk has been copied
                    tapes[origin] = Tape(space, f"saved_{name}", origin.tile, b.loops, is_forward=True)
                results[place] = b.follow(tapes[origin].read(b, origin.dtype), results[place])
        return results

    return b.copy_nest(nest, rule), tapes


def saving_forward(space: Space, tapes: Mapping[Value, Tape]) -> Op:
    """The kernel, with one more operand for each value that it saves."""
    copies: dict[Value, Value] = {}
    kernel = space.kernel.clone(copies)
    paths = enclosing(kernel)
    for origin, tape in tapes.items():
        op, tensor = maker(copies[origin]), Value(replace(tape.tensor.tensor, access="write"), tape.tensor.name)
        b = Rewriter(Block(), space.axes, op.location)
        tape.write(b, [x for x in paths[op] if x.name in LOOPS], copies[origin], tensor)
        block = next(body for body in paths[op][-1].bodies if op in body.ops)
        block.ops[block.ops.index(op) + 1 : 0] = b.block.ops
        kernel.body.arguments.append(tensor)
    kernel.attributes["axes"] = space.axes_for(kernel) | kernel["axes"]
    if kernel.attributes.pop("atomic", None):  # under which no block would hold a walk's whole result
        kernel.attributes.pop("split", None)
    verify(kernel)
    return kernel


def taped(space: Space, nest: Op) -> Op:
    """The nest writing each walk's state at each step. Only a step that is taken in reverse reads it back."""
    b, uses = NestBuilder(space), users(nest)

    def rule(op: Op, copies: Copies) -> Replacement:
        if op.name != "tile.walk":
            return None
        walk = b.begin(op.name, *copies.of(op.operands), **op.attributes)
        with b.enter(walk) as (step, *state):
            copies[op.body.arguments[0]] = step
            for old, new, result in zip(op.body.arguments[1:], state, op.results, strict=True):
                type = new.tile.with_dtype(_kept_as(old, uses))
                tape = Tape(space, f"each_{result.name or old.name or 'state'}", type, b.loops)
                tape.write(b, b.loops, b.cast(new, type.dtype))
                copies[old] = b.follow(tape.read(b, new.dtype), new, when="reversed")
            b.copy_ops(op.body.ops, copies, rule)
        return b.end(walk)

    return b.copy_nest(nest, rule)


def _kept_as(state: Value, uses: Mapping[Value, list[Op]]) -> DType:
    """A state that is rounded to 16 bits for a product, and else only scaled and added to, is kept so rounded."""
    casts = [op.result for op in uses[state] if op.name == "math.cast" and op.result.dtype.size == 2]
    is_linear = all(op.name in ("math.cast", "math.mul", "math.add", "math.sub") for op in uses[state])
    for cast in casts if is_linear and state.dtype.is_float else ():
        takers = [x for op in uses[cast] for x in (uses[op.result] if op.name == "tile.mask" else [op])]
        if cast.dtype.is_float and any(op.name == "tile.dot" for op in takers):
            return cast.dtype
    return state.dtype


def replay(space: Space, nest: Op, tapes: Collection[Value]) -> Op:
    """A `taped` nest that only writes some of its tapes."""
    b = NestBuilder(space)

    def rule(op: Op, copies: Copies) -> Replacement:
        if op.name == "tile.store" and op.operands[0] in tapes:
            return None
        return values_only(b, op, copies, rule)

    dce(together([level := b.copy_nest(nest, rule)]))
    return level
