"""Takes a sum of products out of its kernel, and blocks it afresh for each gradient.

    for block in blocks(M, N): acc = Σ_K a·b; c[block] = f(acc)
    ->  for block in blocks(M, K): for step in walk(N): acc[step] += a·b       whose blocks own the tiles of d_a
        for block in blocks(K, N): for step in walk(M): acc[step] += a·b       and these, of d_b
        for block in blocks(M, N): c[block] = f(acc[block])

These nests are never run. They have the kernel's gradient, which `reverse` takes of each.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from cutile.gradients.bounds import Bounds, sums_along
from cutile.gradients.building import Copies, NestBuilder
from cutile.gradients.independence import Steps
from cutile.gradients.rules import product_dtype
from cutile.gradients.space import Space
from cutile.grammar.dialects import DECLARATIONS
from cutile.grammar.dtypes import F64, I32, I64, DType
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import Projection, TensorType, ValueType
from cutile.lowering.analysis.integers import Form
from cutile.lowering.analysis.ir import find, made_by
from cutile.lowering.analysis.uses import ancestry
from cutile.lowering.rewrite import Index, Replacement

_FEW = 16  # a tile that has fewer places along an axis keeps them
_MOST_ADDED, _FAR = 2**22, 2**61
_MOST_HELD = 256  # columns of gradients, beside a step of 64


@dataclass
class Sum:
    """A walk that has been taken out. The `terms` go to `tensors`, and `handed` values come from others."""

    steps: Steps
    bounds: Bounds
    terms: dict[int, list[Value]]
    tensors: dict[int, Value]
    handed: dict[Value, Value]

    def gradient_dtype(self, place: int) -> DType:
        """A gradient that only goes into products is kept as they take it."""
        dots = [made_by(term, "tile.dot") for term in self.terms[place]]
        dtypes = {product_dtype(dot.operands[0].dtype) if dot else self.tensors[place].dtype for dot in dots}
        return dtypes.pop() if len(dtypes) == 1 else self.tensors[place].dtype


def without_sums(space: Space, nest: Op, active: set[Value]) -> tuple[Op, list[Sum]]:
    """What is left of a nest, which loads the sums from tensors, and stores what it hands to them."""
    b, sums = NestBuilder(space), {x.steps.walk: x for x in _sums(space, nest, active)}

    def rule(op: Op, copies: Copies) -> Replacement:
        if op not in sums:
            return None
        for value, tensor in sums[op].handed.items():
            b.op("tile.store", tensor, b.root, copies[value], keeps=True)
        results = list(b.copy_op(op, copies))
        for place, tensor in sums[op].tensors.items():
            total = b.math("add", copies[op.operands[1 + place]], b.value("tile.load", tensor, b.root))
            results[place] = b.follow(results[place], total)
        return results

    return b.copy_nest(nest, rule), list(sums.values())


def _sums(space: Space, nest: Op, active: set[Value]) -> Iterator[Sum]:
    for walk in nest.body.ops:
        if walk.name != "tile.walk" or not find(walk, "tile.dot") or find(walk, "tile.store"):
            continue
        if any(map(space.is_counter, walk["tiles"])):
            continue
        steps = Steps(nest, walk, space.axes, active)
        terms = {place: each for place, each in (steps.terms() or {}).items() if each}
        every = [term for each in terms.values() for term in each]
        if not every or not (bounds := Bounds(steps, every)).free:
            continue
        needed = steps.closure(every)
        if any(x in space.mutable for x in needed):
            continue
        dims = [x for x in steps.blocked if x in nest["tiles"] and steps.blocked[x] == 1]

        def tensor(value: Value, stem: str, dims: list[str] = dims) -> Value:
            return space.tensor(value.name or stem, value.dtype, dims + space.in_memory_order(value.tile.axes))

        tensors = {place: tensor(walk.results[place], "sum") for place in terms}
        handed = [x for op in steps.before for x in op.results if x in needed and x in steps.handed]
        yield Sum(steps, bounds, terms, tensors, {x: tensor(x, "statistic") for x in handed})


@dataclass
class _Group:
    """Tensors whose gradients one nest gives. Its blocks take `axes`, of which some are `divided` by a projection."""

    tensors: list[Value]
    axes: frozenset[str]
    divided: dict[str, int]


def nests_of(
    space: Space, taken: Sum, places: Collection[int], deterministic: bool, halvings: int
) -> Iterator[tuple[Op, list[Value]]]:
    """Nests that each add some of a sum's terms to their tensors, and the operands to differentiate each for.

    If a product feeds another, each nest would compute it again, so one serves all. Gradients that its blocks do not
    own are then added atomically. The largest side of a tile is halved so many times.
    """
    terms = [term for place in places for term in taken.terms[place]]
    needed = taken.steps.closure(terms)
    ops = [op for op in (*taken.steps.before, *taken.steps.walk.body.ops) if not needed.isdisjoint(op.results)]
    loads = [op for op in ops if op.name == "tile.load" and op.result in taken.steps.active]
    dots = [op for op in ops if op.name == "tile.dot"]
    factors = ancestry(x for op in dots for x in op.operands)
    is_chained = any(op.result in factors for op in dots)
    groups = _groups(taken, loads)
    main = [x for x in groups if any(op.operands[0] in x.tensors and len(op.result.tile.axes) > 1 for op in loads)]
    main = main or groups[:1]
    if is_chained and not deterministic and main:
        main = [max(main, key=lambda x: (len(x.tensors), -len(x.axes), not x.axes <= taken.steps.blocked.keys()))]
    for group in (group for group in groups if group not in main):
        next((x for x in main if group.axes <= x.axes), main[0]).tensors += group.tensors
    for group in main:
        sizes = _halved(_tile_sizes(taken.steps, group, loads, dots, is_chained), group.axes, halvings)
        yield _Reblocker(space, taken, group, sizes).nest(places)


def _groups(taken: Sum, loads: Sequence[Op]) -> list[_Group]:
    steps, groups = taken.steps, list[_Group]()
    pinned = {axis for bound in taken.bounds.fixed for x in bound.values for axis in steps.varying(x)}
    pinned |= steps.blocked.keys() - steps.nest["tiles"].keys()
    for tensor in dict.fromkeys(op.operands[0] for op in loads):
        own = [op for op in loads if op.operands[0] is tensor]
        axes = frozenset(pinned.union(*(steps.varying(op.result) for op in own)))
        is_direct = all(not op.operands[1].source for op in own)
        quotients = [x for x in tensor.tensor.projections if x.is_quotient and x.divisor > 1 and not x.length]
        divided = {x.terms[0][0]: x.divisor for x in quotients if is_direct and steps.sizes.get(x.terms[0][0]) == 1}
        uses = [axis for dim in tensor.tensor.projections for axis, _ in dim.terms]
        divided = {axis: n for axis, n in divided.items() if axis not in pinned and uses.count(axis) == 1}
        if known := next((x for x in groups if (x.axes, x.divided) == (axes, divided)), None):
            known.tensors.append(tensor)
        else:
            groups.append(_Group([tensor], axes, divided))
    return groups


def _tile_sizes(
    steps: Steps, group: _Group, loads: Sequence[Op], dots: Sequence[Op], is_chained: bool
) -> dict[str, int]:
    """Tiles as large as leave a block's gradients, and the scores of a step, in the registers of two warpgroups."""
    held = [op for op in loads if op.operands[0] in group.tensors]
    held = [op for op in held if steps.tiled & {*op.result.tile.axes} == steps.tiled & group.axes] or held
    widths = [math.prod(n for axis, n in op.result.tile.shape if axis not in steps.tiled) for op in held]
    free = [axis for axis, size in steps.sizes.items() if size >= _FEW]
    units = [x.tensor.dims[x.tensor.unit] for x in group.tensors if x.tensor.unit is not None]
    own = sorted((axis for axis in free if axis in group.axes), key=units.__contains__)
    is_narrow = all(op.operands[0].dtype.size <= 2 for op in dots)
    if not is_narrow and (is_chained or not all(op.get("precision") for op in dots)):
        kept, walked = [32 if is_chained or max(widths) > 1 else 64] * 2, 32 if is_chained else 16
    elif len(own) > 1:
        kept, walked = [128, 256 if sum(widths) == 1 and not is_chained else 128], 64 if is_narrow else 32
    elif sum(widths) <= _MOST_HELD:
        kept, walked = [128], 128 if is_chained and max(widths) <= 64 else 64
    elif any(width > 128 and width % 128 for width in widths):  # whose columns two warpgroups cannot share
        kept, walked = [64], 32
    else:
        kept, walked = ([128], 32) if sum(widths) <= _MOST_HELD + 64 else ([64], 64)
    others = [axis for axis in free if axis not in own]
    sizes = (
        dict.fromkeys(free, _FEW) | dict(zip(own[::-1], kept[::-1], strict=False)) | dict.fromkeys(others[-1:], walked)
    )
    extents = {axis: steps.axes[axis].greatest for axis in sizes}
    return steps.sizes | {x: min(size, max(_FEW, 1 << (extents[x] - 1).bit_length())) for x, size in sizes.items()}


def _halved(sizes: dict[str, int], blocked: Collection[str], times: int) -> dict[str, int]:
    """Of two equal sides, the one that is walked goes first."""
    for _ in range(times):
        axis = max(sizes, key=lambda x: (sizes[x], x not in blocked))
        sizes[axis] //= 2 if sizes[axis] > _FEW else 1
    return sizes


class _Reblocker:
    def __init__(self, space: Space, taken: Sum, group: _Group, sizes: Mapping[str, int]) -> None:
        self.b, self.taken, self.steps, self.group, self.sizes = NestBuilder(space), taken, taken.steps, group, sizes
        self.ends: Value | None = None
        self.runs: str | None = None
        self.choose_runs()
        self.quotients = {
            axis: space.axis(f"{axis}_shared", functools.partial(_quotient, axis, n))
            for axis, n in self.group.divided.items()
        }
        self.retyped = {x: Value(self.divided(x.tensor), x.name) for x in group.tensors}
        self.counts: dict[str, Value] = {}
        self.read: list[tuple[str, Value]] = []  # how much of the block's tile the kernel ever loads, by axis

    def choose_runs(self) -> None:
        """Blocks that take an axis in runs keep to the runs. The rest of the kernel's own must not go missing."""
        old, axes = self.steps.nest, self.group.axes
        candidates = [(axis, self.taken.bounds.run_of(axis)) for axis in self.steps.walked if axis in axes]
        self.runs, self.ends = next(((axis, ends) for axis, ends in candidates if ends), (None, None))
        if "runs" in old.attributes:
            (group,) = old.operands[0].tensor.axes
            if self.ends and self.ends.tensor.axes != (group,):
                self.runs = self.ends = None
            lacks_group = any(group not in x.tensor.dims for x in self.group.tensors)
            if old["runs"] not in axes and not self.runs and old.get("rest") and lacks_group:
                self.group, self.sizes = _Group(self.group.tensors, frozenset(self.steps.blocked), {}), self.steps.sizes
            if old["runs"] in self.group.axes:
                self.runs, self.ends = old["runs"], old.operands[0]

    def divided(self, type: TensorType) -> TensorType:
        own = {
            Projection(((x, 1),), divisor=n): Projection(((self.quotients[x], 1),))
            for x, n in self.group.divided.items()
        }
        return replace(type, dims=tuple(own.get(dim, dim) if isinstance(dim, Projection) else dim for dim in type.dims))

    def nest(self, places: Collection[int]) -> tuple[Op, list[Value]]:
        b, steps, old = self.b, self.steps, self.steps.nest
        order = sorted(self.sizes, key=lambda axis: self.sizes[axis] > 1)
        blocked = {axis: self.sizes[axis] for axis in order if axis in self.group.axes and axis not in self.quotients}
        walked = {axis: self.sizes[axis] for axis in order if axis not in blocked}
        tiles = {self.quotients.get(x, x): self.sizes[x] for x in order if x in self.group.axes}
        tiles.pop(self.ends.tensor.axes[0] if self.ends else "", None)
        rest = old.get("rest") if self.runs == old.get("runs") else bool(self.runs and walked) or None
        b.location = old.location
        level = b.begin(old.name, *filter(None, [self.ends]), scope="block", tiles=tiles, runs=self.runs, rest=rest)
        with b.enter(level) as (block,):
            b.location = steps.walk.location
            with b.walk(self.bounded(block, blocked, walked), walked) as step:
                masks = [*self.taken.bounds.masks(b, step, self.sizes, walked, lambda x: self.value_of(x, step))]
                copies = self.copied([term for place in places for term in self.taken.terms[place]], step, masks)
                for place in places:
                    for term in self.taken.terms[place]:
                        b.op("tile.store", self.taken.tensors[place], step, copies[term], adds=True)
        return level, list(self.retyped.values())

    def bounded(self, block: Value, blocked: Mapping[str, int], walked: Mapping[str, int]) -> Value:
        """The block's region, narrowed to what the kernel as written adds up for it."""
        b, old, bounds = self.b, self.steps.nest, self.taken.bounds
        fixed = [x for x in bounds.fixed if x.axis != self.runs]
        found = [(x.axis, x.side, self.bound_of(x.form, block)) for x in fixed]
        if "runs" in old.attributes and self.runs != old["runs"]:
            found += [(old["runs"], side, x) for side, x in enumerate(b.run(block, old.operands[0]))]
        for axis, n in self.group.divided.items():
            first = b.index(b.start(block, self.quotients[axis])) * n
            found += [(axis, 0, first), (axis, 1, first + n)]
        tests = []
        if self.ends and self.runs != old.get("runs"):
            tests.append(b.index(b.start(block, group := self.ends.tensor.axes[0])) < b.extent(group))
        for axis in (axis for axis in blocked if any(x[0] == axis for x in found)):
            start, stop = _tightest(found, axis)
            narrowed = b.narrowed(block, axis, start, stop)
            if start is None and blocked[axis] > 1:  # a mask will do, and then every gradient is written
                self.counts[axis] = b.valid(narrowed, axis)
            else:
                block = narrowed
            tests.append(b.index(b.valid(narrowed, axis)) > 0)
        found += self.last_stops(block, blocked)
        found += bounds.from_masks(b, block, blocked, walked, lambda form: self.value_of(form, block))
        for axis in walked:
            start, stop = _tightest(found, axis)
            while tests:
                stop = tests.pop().where((stop or b.extent(axis)).signed(), 0)
            block = b.narrowed(block, axis, start, stop)
        return block

    def last_stops(self, block: Value, blocked: Mapping[str, int]) -> Iterator[tuple[str, int, Index]]:
        """Keeps out what the kernel never loads, which may be NaN. That takes registers, and few calls have any."""
        b, space = self.b, self.b.space
        for bound in self.taken.bounds.last:
            if not bound.values and space.assumed is not None:
                space.assumed.append(bound.form.plus(Form(0, {bound.axis: 1}), -1))
            elif all(self.steps.varying(x) <= blocked.keys() for x in bound.values):
                yield bound.axis, bound.side, (stop := self.bound_of(bound.form, block))
                if blocked.get(bound.axis, 1) > 1:
                    count = b.valid(b.narrowed(block, bound.axis, None, stop), bound.axis)
                    self.read.append((bound.axis, count))

    def bound_of(self, form: Form, block: Value) -> Index:
        value = next(iter(form.terms), None)
        if value is None or form != Form(0, {value: 1}):
            return self.value_of(form, block)
        if isinstance(value, str):
            return self.b.extent(value)
        return self.b.index(self.copied([value], block)[value]).signed()

    def value_of(self, form: Form, block: Value) -> Index:
        """In 64 bits, unless it is a number that can be added to any index. It saturates, with room to add some."""
        b, values = self.b, [x for x in form.terms if isinstance(x, Value)]
        is_small = not form.terms and abs(form.constant) < _MOST_ADDED
        copies, wrapped = self.copied(values, block), (form.constant + 2**63) % 2**64 - 2**63
        total, rough = b.index(b.constant(wrapped, I32 if is_small else I64)), b.constant(form.constant, F64)
        for term, factor in form.terms.items():
            part = b.extent(term) if isinstance(term, str) else b.index(copies[term])
            total, rough = total + part.widened() * factor, b.math("fma", b.cast(part.value, F64), factor, rough)
        if abs(form.constant) < _FAR and all(x.dtype.size <= 4 for x in values):
            return total
        far = b.index(b.math("lt", rough, 0)).where(b.constant(-_FAR, I64), _FAR)
        return b.index(b.math("lt", b.math("abs", rough), _FAR)).where(total, far)

    def copied(self, values: Sequence[Value], region: Value, masks: Sequence[tuple[str, Value]] = ()) -> Copies:
        """Computes some values of the kernel for a tile of the new nest. Sums along the axes of `masks` heed them."""
        b, steps, needed = self.b, self.steps, self.steps.closure(values)
        copies = Copies(self.retyped | {steps.root: region})

        def rule(op: Op, copies: Copies) -> Replacement:
            if op.result in self.taken.handed:
                return b.value("tile.load", self.taken.handed[op.result], region)
            if op.name == "tile.load" and (cuts := [x for x in self.read if x[0] in op.result.tile.axes]):
                tile = loaded = b.copy_op(op, copies)[0]
                for axis, count in cuts:
                    tile = b.value("tile.mask", tile, count, axis=axis)
                return b.follow(tile, loaded) if op.result in steps.active else tile
            if op in steps.bounding:
                return copies[op.operands[0]]
            if op.name == "tile.valid" and op["axis"] in self.counts and op.operands[0] is steps.step:
                return self.counts[op["axis"]]
            if tests := [test for axis, test in masks if sums_along(op, axis)]:
                operands = copies.of(op.operands)
                for test in tests:
                    place = next(i for i, x in enumerate(operands) if {*test.tile.axes} <= {*x.tile.axes})
                    operands[place] = _masked(b, operands[place], test)
                return b.value(op.name, *operands, **op.attributes)
            if DECLARATIONS[op.name].typed:
                type = ValueType.of(op.result.dtype, {x: self.sizes.get(x, n) for x, n in op.result.tile.shape})
                return b.value(op.name, *copies.of(op.operands), type=type, **op.attributes)
            return None

        b.copy_ops((op for op in steps.before if not needed.isdisjoint(op.results)), copies, rule)
        copies[steps.step] = copies[steps.walk.operands[0]]
        b.copy_ops((op for op in steps.walk.body.ops if not needed.isdisjoint(op.results)), copies, rule)
        return copies


def _masked(b: NestBuilder, value: Value, test: Value) -> Value:
    """Before any cast or other mask, so that the sums of one tile share the select."""
    op = made_by(value, "math.cast", "tile.mask")
    if op is None or not op.operands[0].dtype.is_float or op.get("fill"):
        return b.math("where", test, value, 0)
    return b.copy_op(op, Copies({op.operands[0]: _masked(b, op.operands[0], test)}))[0]


def _quotient(axis: str, divisor: int, extents: Mapping[str, int]) -> int:
    return (extents[axis] + divisor - 1) // divisor


def _tightest(bounds: Sequence[tuple[str, int, Index]], axis: str) -> tuple[Index | None, Index | None]:
    starts, stops = ([x.signed() for own, side, x in bounds if (own, side) == (axis, wanted)] for wanted in (0, 1))
    return (functools.reduce(Index.max, starts) if starts else None), (
        functools.reduce(Index.min, stops) if stops else None
    )
