"""Replaces regions by the scalars that describe them, walks by loops, and loads and stores by indexed ones.

    tile.walk (block) [tiles: {K: 64}] {          stage.for (0, ceil(K / 64)) {
      ^step(step):                          ->      ^step(i):
        x = tile.load (a, step) }                     x = stage.load (a, m * 128, i * 64) [axes: [M, K]] }

Ops that stand before the level move into it, so that all that is left outside can run on the host.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cutile.grammar.dialects.regions import WALK_FIELDS, accessed_type
from cutile.grammar.dialects.stage import Access
from cutile.grammar.dtypes import BOOL, F32, I64, U8, DType
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Block, Op, Value
from cutile.grammar.types import SIZE_CLASSES, Projection, TensorType, ValueType, binds
from cutile.lowering.analysis.index_widths import Sum, Widths
from cutile.lowering.analysis.integers import affine_form, multiple_of, reaches_edge
from cutile.lowering.analysis.ir import constant_of, made_by
from cutile.lowering.analysis.uses import ancestry
from cutile.lowering.rewrite import Index, Rewriter, digits, product
from cutile.lowering.to_loops.block_level import block_level
from cutile.lowering.to_loops.narrow_indices import FAR_OUTSIDE, project, tamed
from cutile.lowering.to_loops.windows import Region, Window, clipped, named

_MOST_GRAIN = 2**16  # only a power of two still divides a bound that has wrapped


def lower_regions(kernel: Op) -> Op:
    wide = Widths(kernel).wide()
    ops, kernel.body.ops = _widen_arguments(kernel) + kernel.body.ops, []
    level = next(op for op in ops if op.name == "tile.level")
    level.body.ops[:0] = ops[: ops.index(level)]
    _Windows(Rewriter.of(kernel), wide).level(level)
    for argument in kernel.body.arguments:
        if isinstance(type := argument.type, TensorType):  # the launch is told the extents of huge axes
            argument.type = replace(type, dims=tuple(binds(dim) or dim for dim in type.dims))
    return kernel


def _least(*bounds: float | None) -> int | None:
    return min((int(bound) for bound in bounds if bound is not None), default=None)


def _widen_arguments(kernel: Op) -> list[Op]:
    """Host code cannot round to fp8, nor portably to bfloat16, so narrow floats arrive as f32. Returns their casts."""
    casts = []
    for i, argument in enumerate(kernel.body.arguments):
        if isinstance(argument.type, ValueType) and argument.dtype.is_float and argument.dtype.size < 4:
            wide = kernel.body.arguments[i] = Value(ValueType(F32), argument.name)
            argument.source = Op("math.cast", [wide], results=[argument], location=kernel.location)
            casts.append(argument.source)
    return casts


class _Windows:
    def __init__(self, builder: Rewriter, wide: set[Sum]) -> None:
        self.b, self.wide = builder, wide
        self.regions: dict[Value, Region] = {}
        self.values: dict[Value, Value] = {}
        self.walked: list[tuple[str, Value]] = []  # the axes of the walks now open, with their counters
        self.stepped: dict[Value, Window] = {}  # by a walk's counter, a step's window, if it walks one axis
        self.varying: set[Value] = set()  # the arguments of walks and of inner levels
        self.limited: dict[Value, list[Value]] = {}  # regions whose walks take only some steps

    def level(self, op: Op) -> None:
        with block_level(self.b, op) as region:
            self.regions[op.body.arguments[0]] = region
            self.block(op.body)

    def inner_level(self, op: Op) -> None:
        b, tiles, region = self.b, op["tiles"], dict(self.regions[op.operands[0]])
        counts = self.counts(op)
        with b.inside(Block([Value(counts[axis].value.type, f"{axis.lower()}_part") for axis in tiles])) as body:
            for (axis, size), position in zip(tiles.items(), body.arguments, strict=True):
                region[axis] = named(self.window(op.operands[0], axis).cut(b.index(position), size), axis)
            self.regions[op.body.arguments[0]] = region
            self.varying.update(body.arguments)
            self.block(op.body)
        b.location = op.location
        attributes = {
            "scope": op["scope"],
            "axes": tuple(tiles),
            "spread": op.get("spread"),
            "most": self.most_tiles(op),
        }
        b.op("stage.level", *(count.value for count in counts.values()), bodies=[body], **attributes)

    def counts(self, op: Op) -> dict[str, Index]:
        """The tiles of a walk or an inner level along each axis, in a type that holds their product."""
        counts = {axis: self.window(op.operands[0], axis).count(size) for axis, size in op["tiles"].items()}
        wide = (op, None) in self.wide and (self.most_tiles(op, limited=False) or math.inf) > SIZE_CLASSES["large"]
        return {axis: count.widened() if wide else count.narrowed() for axis, count in counts.items()}

    def most_tiles(self, op: Op, limited: bool = True) -> int | None:
        """How many tiles a level or a walk has at most, if the sizes that it cuts, or its bounds, are fixed."""
        counts = []
        for axis, size in op["tiles"].items():
            window = self.window(op.operands[0], axis)
            span = _least(window.size, window.longest, self.b.axes[axis].extent)
            counts.append(None if span is None else -(-span // size))
        steps = constant_of(self.limited[op.operands[0]][1]) if limited and op.operands[0] in self.limited else None
        most = _least(None if None in counts else math.prod(count or 0 for count in counts), steps)
        return None if most is None else max(most, 1)

    def block(self, block: Block) -> None:
        handlers: dict[str, Callable[[Op], list[Value] | None]] = {
            "tile.level": self.inner_level,
            "tile.walk": self.walk,
            "tile.steps": self.steps,
            "tile.range": self.range,
            "tile.route": self.route,
            "tile.load": self.load,
            "tile.store": self.store,
            "tile.atomic": self.store,
            "tile.start": lambda op: [self.window(op.operands[0], op["axis"]).start.value],
            "tile.valid": lambda op: [
                self.b.cast(self.window(op.operands[0], op["axis"]).length().value, op.result.dtype)
            ],
            "tile.extent": lambda op: [self.b.extent(op["axis"]).value],
        }
        for op in block.ops:
            op.operands = [self.values.get(operand, operand) for operand in op.operands]
            self.b.location = op.location
            if op.name in handlers:
                for old, new in zip(op.results, handlers[op.name](op) or (), strict=False):
                    self.values[old], new.name = new, new.name or old.name
                continue
            for body in op.bodies:
                old_body, body.ops = Block(ops=body.ops), []
                with self.b.inside(body):
                    self.block(old_body)
            self.b.block.ops.append(op)

    def window(self, region: Value, axis: str) -> Window:
        window = self.regions[region][axis]
        assert isinstance(window, Window)
        return window

    def range(self, op: Op) -> None:
        old = self.window(op.operands[0], op["axis"])
        end = old.start + old.length() if old.tiled else old.limit
        start = clipped(op.operands[1], old.start, end)
        first, stop = map(constant_of, op.operands[1:])
        longest = _least(old.longest, None if stop is None else max(stop - max(first or 0, 0), 0))
        even = first is None and not affine_form(op.operands[2]).plus(affine_form(op.operands[1]), -1).terms
        limit = clipped(op.operands[2], start, end)
        multiples = (multiple_of(x, self.b.axes) for x in (old.start.value, *op.operands[1:]))
        grain = math.gcd(_MOST_GRAIN, *multiples)
        new = Window(start, limit, old.size, steps=old.steps, longest=longest, even=even, grain=grain, outer=end)
        self.regions[op.result] = self.regions[op.operands[0]] | {op["axis"]: new}

    def route(self, op: Op) -> None:
        self.regions[op.result] = self.regions[op.operands[0]] | {op["axis"]: op.operands[1]}

    def steps(self, op: Op) -> None:
        self.regions[op.result], self.limited[op.result] = self.regions[op.operands[0]], op.operands[1:]

    def walk(self, op: Op) -> list[Value]:
        """One loop for all the walk's axes, so that a pipeline runs through it unbroken."""
        b, tiles = self.b, op["tiles"]
        counts = self.counts(op)
        start, stop = self.step_numbers(op, product(b, counts))
        mirror = stop - 1 + start if op.get("reverse") else None

        def step(counter: Index, *carried: Value) -> None:
            region = dict(self.regions[op.operands[0]])
            counter.named(f"{'_'.join(tiles)}_step")
            for axis, position in digits(counter if mirror is None else mirror - counter, counts).items():
                window = self.window(op.operands[0], axis).cut(position, tiles[axis])
                window = named(replace(window, steps=(*window.steps, counter.value)), axis)
                region[axis] = self.stepped[counter.value] = window
            self.regions[op.body.arguments[0]] = region
            for old, new, result in zip(op.body.arguments[1:], carried, op.results, strict=True):
                self.values[old], new.name = new, result.name or old.name
            self.varying.update([counter.value, *carried])
            self.walked += [(axis, counter.value) for axis in tiles]
            self.block(op.body)
            del self.walked[-len(tiles) :]
            b.location = op.location

        attributes = {name: op.get(name) for name in WALK_FIELDS} | {
            "unroll": self.most_tiles(op) if op.get("unroll") else None
        }
        if op.get("unroll") and attributes["unroll"] is None:
            message = "this walk cannot be unrolled, as the extent that it walks is known only at run time"
            raise TileError(message, "give it a constant stop, walk within a tile, or drop unroll", op.location)
        even = op.operands[0] not in self.limited and all(self.window(op.operands[0], axis).even for axis in tiles)
        return b.loop(start, stop.named("steps"), op.operands[1:], step, even=even or None, **attributes)

    def step_numbers(self, walk: Op, total: Index) -> tuple[Index, Index]:
        """The first of a walk's steps, and the one after its last."""
        b, start = self.b, self.b.index(0)
        if walk.operands[0] not in self.limited:
            return start, total
        first, count = self.limited[walk.operands[0]]
        start = clipped(first, start, total)
        stop = count if constant_of(first) == 0 else (_addable(b, first) + _addable(b, count)).value
        return start, clipped(stop, start, total)

    def dimension(self, dim: Projection, region: Region, wide: bool) -> tuple[Index, str | None]:
        """A dimension's index, and the axis along which that grows by one."""
        b, terms, along = self.b, [], None
        for axis, factor in dim.terms:
            place = region[axis]
            if isinstance(place, Value):
                terms.append((tamed(b, place, dim, factor), factor))
                continue
            terms.append((place.start, factor))
            size = self.size(axis, place)
            if size > 1 and factor == dim.divisor == 1 and along is None:
                along = axis
            else:
                terms.append((b.iota(axis, size), factor))
        return project(b, dim, terms, wide), along

    def size(self, axis: str, window: Window) -> int:
        return window.size or self.b.axes[axis].extent or 2

    def access(self, op: Op) -> Access | None:
        """What a load or a store touches, or None if the array is empty."""
        tensor, region = op.operands[0], self.regions[op.operands[1]]
        if any(isinstance(dim, str) and self.b.axes[dim].extent == 0 for dim in tensor.tensor.dims):
            return None
        indices, axes = [], []
        for bound, projection in zip(map(binds, tensor.tensor.dims), tensor.tensor.projections, strict=True):
            index, along = self.dimension(projection, region, (op, projection) in self.wide)
            is_huge = bound is not None and self.b.axes[bound].size == "huge"
            indices.append((index.widened() if is_huge else index).value)
            axes.append(along)
        return Access(tensor, tuple(indices), tuple(axes), {})

    def load(self, op: Op) -> list[Value]:
        if (access := self.access(op)) is None:
            return [self.b.constant(0, op.result.tile)]
        stored = op.result.tile.with_dtype(_stored(op.result.dtype))
        return [
            self.b.cast(
                self.b.value("stage.load", *access.operands, type=stored, **_attributes(access)), op.result.dtype
            )
        ]

    def store(self, op: Op) -> list[Value]:
        if (access := self.access(op)) is None:
            return [self.b.constant(0, old.tile) for old in op.results]
        b, tensor, region = self.b, op.operands[0].tensor, self.regions[op.operands[1]]
        loose = {axis for axis in tensor.axes if isinstance(region[axis], Value)}  # whose indices may be negative
        for axis in tensor.axes:
            if isinstance(window := region[axis], Value):
                continue
            size, count = self.size(axis, window), window.length()
            dim = axis if axis in tensor.dims else Projection(())
            if reaches_edge(count.value, window.start.value, size, dim, b.axes):
                continue
            if size > 1:
                access.counts[axis] = count.narrowed().value
            else:
                dims = zip(tensor.projections, access.indices, strict=True)
                hidden = [(count > 0).where(i, FAR_OUTSIDE).value if axis in dict(d.terms) else i for d, i in dims]
                access, loose = access._replace(indices=tuple(hidden)), loose | {axis}
        value, type = op.operands[2], accessed_type(op.operands[0], op.operands[1], b.axes)
        value = b.broadcast(b.cast(b.cast(value, tensor.dtype), _stored(tensor.dtype)), type)
        own = {axis: place.steps for axis, place in region.items() if isinstance(place, Window)}
        apart = all(axis in tensor.dims and step in own.get(axis, ()) for axis, step in self.walked)
        apart = apart or any(self.numbers_steps(region[dim]) for dim in tensor.dims if isinstance(dim, str))
        attributes = {"again": not apart or None, **_signs(access, loose), **_attributes(access)}
        return b.op(op.name.replace("tile", "stage"), value, *access.operands, **attributes).results

    def numbers_steps(self, index: Window | Value) -> bool:
        """Whether an index is a scalar `start // size` of the one open walk's tile, plus what no step changes."""
        if len(self.walked) != 1 or not isinstance(index, Value) or index.tile.shape:
            return False
        window = self.stepped[self.walked[0][1]]

        def changes(term: Value) -> bool:
            return any(x in self.varying or made_by(x, "stage.load", "stage.atomic") for x in ancestry([term]))

        terms = [term for term in affine_form(index).terms if isinstance(term, Value) and changes(term)]
        quotient = made_by(terms[0], "math.floordiv") if len(terms) == 1 else None
        if quotient is None or not 0 < (constant_of(quotient.operands[1]) or 0) <= (window.size or 0):
            return False
        return affine_form(quotient.operands[0]) == affine_form(window.start.value)


def _addable(b: Rewriter, bound: Value) -> Index:
    """A bound in 64 bits, small enough that the sum of two does not wrap."""
    most = SIZE_CLASSES["huge"] - 1
    return b.index(bound).min(most).max(-most) if bound.dtype is I64 else b.index(bound).widened()


def _attributes(access: Access) -> dict[str, Any]:
    return {**access.attributes, "checked": None if access.tensor.tensor.checked else False}


def _signs(access: Access, loose: set[str]) -> dict[str, bool]:
    """Says which of a store's indices may be negative, if those along some axes may."""
    dims = zip(access.tensor.tensor.projections, access.indices, access.axes, strict=True)
    spans = [bool(along or index.tile.shape) for dim, index, along in dims if not loose.isdisjoint(dict(dim.terms))]
    return {"anywhere" if any(spans) else "astray": True} if spans else {}


def _stored(dtype: DType) -> DType:
    return U8 if dtype is BOOL else dtype
