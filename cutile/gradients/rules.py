"""The gradient of each op that computes. That of a pointwise op is the `derivative` in its row of the table."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cutile.gradients.building import Copies, NestBuilder
from cutile.gradients.cotangents import Cotangent, Guard, guards_of
from cutile.gradients.singularities import Singularities
from cutile.gradients.space import Space
from cutile.grammar.dialects.pointwise import POINTWISE
from cutile.grammar.dialects.tiles import Contraction
from cutile.grammar.dtypes import BF16, F32, DType
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op, Value
from cutile.lowering.analysis.ir import constant_of, has_trait, made_by

Shares = Iterator[tuple[int, Cotangent]]  # an operand's position, and a part of its gradient

_ADDING = ("math.add", "math.sub", "math.neg", "math.cast", "math.where", "tile.mask", "tile.broadcast")


@dataclass(frozen=True)
class Site:
    """An op of the forward program. Its `operands` and `results` are those that the backward one has recomputed."""

    b: NestBuilder
    op: Op
    copies: Copies
    wanted: Sequence[int]  # the positions of the operands that need a gradient
    singular: Singularities

    @property
    def is_steep(self) -> bool:
        return self.op.results[0] in self.singular.steep

    @property
    def operands(self) -> list[Value]:
        return self.copies.of(self.op.operands)

    @property
    def results(self) -> list[Value]:
        return self.copies.of(self.op.results)

    @property
    def out(self) -> Value:
        return self.results[0]

    def unbroadcast(self, place: int, g: Cotangent, of: Value | None = None) -> tuple[int, Cotangent]:
        """An operand's share of the gradient of the result, or `of` another value that it was broadcast into."""
        own = self.operands[place].tile.axes
        return place, g.summed(self.b, {axis: size for axis, size in (of or self.out).tile.shape if axis not in own})


RULES: dict[str, Callable[..., Shares]] = {}


def rule(*names: str) -> Callable[[Callable[..., Shares]], Callable[..., Shares]]:
    """Registers a function of a site and the gradient of each float result, or None for one that has none."""

    def register(function: Callable[..., Shares]) -> Callable[..., Shares]:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def shares(site: Site, gradients: Sequence[Cotangent | None]) -> Shares:
    name = site.op.name
    row = POINTWISE.get(name.removeprefix("math."))
    if name not in RULES and not (row and row.derivative):
        raise refusal(site.op, f"{name.partition('.')[2]} has no derivative")
    floats = [g for g, result in zip(gradients, site.results, strict=True) if result.dtype.is_float]
    factor = floats[0].factor if len(floats) == 1 and floats[0] else None  # every rule is linear, so need not see it
    floats = [g and (replace(g, factor=None) if factor else g.multiplied(site.b)) for g in floats]
    return ((place, g.times(site.b, factor)) for place, g in RULES.get(name, _by_table)(site, *floats))


def refusal(op: Op, why: str, fix: str = "give the kernel a backward pass with kernel.with_gradient") -> TileError:
    fix = f"{fix}; or, if none should pass, use ct.stop_gradient or .detach()"
    return TileError(f"a gradient would have to pass through this, and {why}", fix, op.location)


def _operator(name: str, swapped: bool = False) -> Callable[[_Term, Any], _Term]:
    return lambda self, other: self.call(name, *((other, self) if swapped else (self, other)))


@dataclass(frozen=True, eq=False)
class _Term:
    """A value in the expression for a derivative, in which numbers have one `dtype`. It `reads` some variables."""

    b: NestBuilder
    value: Value
    dtype: DType
    reads: frozenset[str]

    def call(self, name: str, *operands: Any) -> _Term:
        values = [x.value if isinstance(x, _Term) else self.b.constant(x, self.dtype) for x in operands]
        reads = frozenset[str]().union(*(x.reads for x in operands if isinstance(x, _Term)))
        return replace(self, value=self.b.math(name, *values), reads=reads)

    __add__, __radd__, __sub__, __rsub__ = (_operator(name, x) for name in ("add", "sub") for x in (False, True))
    __mul__, __rmul__, __truediv__, __rtruediv__ = (_operator(x, y) for x in ("mul", "div") for y in (False, True))
    __lt__, __gt__, __le__, __ge__ = (_operator(name, x) for name in ("lt", "le") for x in (False, True))
    __eq__ = _operator("eq")  # type: ignore[assignment]

    def __neg__(self) -> _Term:
        return self.call("neg", self)


def _derivatives(site: Site, g: Value) -> Sequence[_Term | None]:
    """What each operand gets of a gradient, by the table."""
    b, name, wide = site.b, site.op.name.removeprefix("math."), site.out.dtype.arithmetic
    out = b.widened(site.out)
    if name.startswith("exp") and not site.op.get("bounded"):  # or a sigmoid's would be 0 × inf where exp overflows
        out = b.math("min", out, wide.limits[1])
    values = dict(zip("xyz", map(b.widened, site.operands), strict=False)) | {"out": out, "g": b.cast(g, wide)}
    terms = {key: _Term(b, value, wide, frozenset([key])) for key, value in values.items()}
    functions = {key: functools.partial(terms["g"].call, key) for key in (*POINTWISE, "where")}
    found: Sequence[_Term | None] = eval(f"({POINTWISE[name].derivative},)", functions | terms)
    return found


def _by_table(site: Site, g: Cotangent) -> Shares:
    b, found = site.b, _derivatives(site, g.value)
    factors = [x for place, x in enumerate(site.operands) if place not in site.wanted and is_factor(b.space, x)]
    for place, term in ((place, term) for place in site.wanted if (term := found[place]) is not None):
        if term.value is b.cast(g.value, term.dtype):
            yield site.unbroadcast(place, g)
        elif site.op.name == "math.mul" and factors:
            yield site.unbroadcast(place, g.times(b, b.widened(factors[0])))
        elif has_trait(site.op, "linear"):
            yield site.unbroadcast(place, replace(g, value=term.value))
        else:
            yield site.unbroadcast(place, g.becoming(_without_nan(site, place, g.value, term)))


def _without_nan(site: Site, place: int, g: Value, share: _Term) -> Value:
    """An operand's share, made 0 where it may be 0 × ∞."""
    b, op, value = site.b, site.op, share.value
    variables = dict(zip("xyz", op.operands, strict=False)) | {"out": op.result}
    read = [x for name, x in variables.items() if name in share.reads]
    if any(x in site.singular.infinite and x.tile.count == op.result.tile.count for x in read):
        value = b.math("where", b.math("eq", b.widened(g), 0), 0, value)
    if site.is_steep and not site.singular.vanishing.isdisjoint(read):
        slope = _derivatives(site, b.constant(1, share.dtype))[place]
        assert slope is not None
        value = b.math("where", b.math("eq", slope.value, 0), 0, value)
    return value


@rule("math.exp", "math.exp2")
def _exponential(site: Site, g: Cotangent) -> Shares:
    """A softmax's weights are masked for their product anyway, so its guards are applied to them, and only once."""
    b, weights = site.b, site.out
    if not (site.op.get("bounded") and not site.is_steep and _is_plain(g.value, weights.tile.count)):
        yield from _by_table(site, g)
        return
    value, left = b.widened(g.value), tuple(guard for guard in g.pending if guard.lasting)
    for guard in (x for x in reversed(g.pending) if x not in left):
        weights, value = guard.applied(b, weights), _finite_outside(b, value, guard)
    value = b.math("mul", value, b.widened(weights))
    yield (
        0,
        Cotangent(value, g.guards, left, b.constant(math.log(2), value.dtype) if site.op.name == "math.exp2" else None),
    )


def _is_plain(value: Value, count: int) -> bool:
    """Whether a tile of `count` elements only adds and picks products and vectors, so is finite if their data is."""
    op = made_by(value, *_ADDING)
    if op and value.tile.count == count:
        return all(_is_plain(x, count) for x in op.operands if x.dtype.is_float)
    return value.tile.count < count or made_by(value, "tile.dot", "tile.full") is not None


def _finite_outside(b: NestBuilder, value: Value, guard: Guard) -> Value:
    """A plain tile, made of products and vectors to which a guard has been applied wherever it can be."""
    op = made_by(value, *_ADDING, "tile.dot")
    if not {*guard.axes} <= {*value.tile.axes} or not value.dtype.is_float or made_by(value, "tile.full"):
        return value
    if op is None:
        return guard.applied(b, value)
    return b.copy_op(op, Copies({x: _finite_outside(b, x, guard) for x in op.operands}))[0]


def is_factor(space: Space, value: Value) -> bool:
    """Whether it is a constant, or a scalar that the call gives."""
    return not value.tile.shape and (value in space.shared.values() or made_by(value, "tile.full") is not None)


@rule("math.cast", "tile.broadcast")
def _unchanged(site: Site, g: Cotangent) -> Shares:
    yield site.unbroadcast(0, g)


@rule("math.bitcast")
def _bitcast(site: Site, g: Cotangent) -> Shares:
    raise refusal(site.op, "a float that is made from the bits of another has no derivative")


@rule("tile.inline_ptx")
def _inline(site: Site, g: Cotangent) -> Shares:
    raise refusal(site.op, f"{site.op['name']} has no derivative", "give its ct.pointwise a derivative=")


@rule("tile.atomic")
def _atomic(site: Site, g: Cotangent) -> Shares:
    raise refusal(site.op, "what an atomic fetches depends on the order in which blocks run")


@rule("math.where")
def _where(site: Site, g: Cotangent) -> Shares:
    if "follows" in site.op.attributes:
        yield 2, g
        return
    for place in site.wanted:
        yield site.unbroadcast(place, g.guarded(guards_of(site.operands[0], place == 1)))


@rule("math.max", "math.min")
def _choice(site: Site, g: Cotangent) -> Shares:
    """Equal operands get half each, unless one is a constant: as in PyTorch, relu has no slope at 0."""
    b, order = site.b, 1 if site.op.name == "math.max" else -1
    for place in site.wanted:
        own, other = site.operands[place], site.operands[1 - place]
        if constant_of(other) is not None:
            share = g.guarded([Guard(b.math("le", *(own, other)[::order]), False)])
        else:
            whole = b.widened(g.value)
            share = replace(g, value=b.math("where", b.math("eq", own, other), b.math("mul", whole, 0.5), whole))
            share = share.guarded([Guard(b.math("lt", *(own, other)[::order]), False)])
            if site.op.result in site.singular.infinite:
                share = share.guarded([_of_something(b, site.out, site.op.name.removeprefix("math."))])
        yield site.unbroadcast(place, share)


@rule("tile.mask")
def _mask(site: Site, g: Cotangent) -> Shares:
    axis = site.op["axis"]
    yield 0, g.guarded([Guard(site.operands[1], axis=axis, size=site.out.tile.sizes[axis])])


def _of_something(b: NestBuilder, extreme: Value, by: str) -> Guard:
    """Where a maximum is not that of masked scores alone, nor a minimum the like."""
    return Guard(b.math("ne", extreme, -math.inf if by == "max" else math.inf))


def _to_extremes(site: Site, g: Cotangent, x: Value, axes: Sequence[str], by: str) -> Cotangent:
    """The gradient of a maximum or a minimum, in equal parts for the elements that reach it."""
    b, hits = site.b, site.b.math("eq", x, site.out)
    count = b.reduced(b.cast(hits, x.dtype), axes)
    return g.becoming(b.math("div", g.value, count)).guarded([_of_something(b, site.out, by), Guard(hits)])


@rule("tile.reduce")
def _reduce(site: Site, g: Cotangent) -> Shares:
    b, (x,), axes = site.b, site.operands, [site.op["over"]]
    if site.op["by"] == "add":
        yield 0, g
    elif site.op["by"] == "mul":
        is_zero = b.math("eq", x, 0)
        safe, zeros = b.math("where", is_zero, 1, x), b.cast(is_zero, x.dtype)
        others = b.math("div", b.reduced(safe, axes, "mul"), safe)
        no_other_zero = b.math("eq", b.reduced(zeros, axes), zeros)
        yield 0, g.becoming(b.math("mul", g.value, others)).guarded([Guard(no_other_zero)])
    else:
        yield 0, _to_extremes(site, g, x, axes, site.op["by"])


def product_dtype(dtype: DType) -> DType:
    """The type in which the gradient of a product of `dtype` is multiplied."""
    return dtype if dtype.size > 1 else BF16


@rule("tile.dot")
def _dot(site: Site, g: Cotangent) -> Shares:
    if site.op.get("semiring"):
        yield from _semiring(site, g)
        return
    b, parts = site.b, Contraction.of(site.op)
    summed = {place: (parts.right, parts.left)[place] for place in site.wanted}
    dtype, every = product_dtype(site.operands[0].dtype), sum(summed.values(), ())
    if all(summed.values()):
        g = replace(g, value=b.cast(g.value, dtype))
    g = g.settled(b, lambda guard: guard.touches(every))  # once, so that both products read one tile
    for place, over in summed.items():
        other, ready = site.operands[1 - place], g.across(b, over)
        if site.is_steep and site.op.operands[1 - place] in site.singular.vanishing:
            counts = Guard(b.math("ne", b.widened(other), 0)).anywhere(b, site.op["over"] if over else ())
            ready = replace(ready, value=counts.applied(b, ready.value))
        if not over:
            yield place, ready.becoming(b.math("mul", b.widened(ready.value), b.widened(other)))
            continue
        other = b.cast(other, dtype)
        for guard in (x for x in g.guards if x.touches(over)):
            extra = [axis for axis in guard.axes if axis not in other.tile.axes]
            if guard.lasting or not extra:
                other = (guard.anywhere(b, extra) if extra else guard).applied(b, other)
        factors = (b.spread(b.cast(ready.value, dtype), site.out.tile.sizes), other)[:: 1 - 2 * place]
        precision = site.op.get("precision") if dtype is F32 else None
        yield place, ready.becoming(b.value("tile.dot", *factors, over=over, precision=precision))


def _semiring(site: Site, g: Cotangent) -> Shares:
    b = site.b
    sums = b.math("add", *map(b.widened, site.operands))
    each = _to_extremes(site, g, sums, site.op["over"], site.op["semiring"].removesuffix("_plus"))
    yield from (site.unbroadcast(place, each, sums) for place in site.wanted)
