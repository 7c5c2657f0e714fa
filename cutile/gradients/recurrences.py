"""The gradients of the ops in which each place follows from those before it: scans, and triangular inverses."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cutile.gradients.building import Copies, NestBuilder
from cutile.gradients.cotangents import Cotangent, Guard
from cutile.gradients.rules import Shares, Site, rule, shares
from cutile.grammar.dialects import DECLARATIONS
from cutile.grammar.dtypes import BOOL, I32
from cutile.grammar.nodes import Op, Value
from cutile.lowering.analysis.uses import following_from

Matrix = dict[tuple[int, int], Value]  # without its zeros


@rule("tile.cumsum")
def _cumsum(site: Site, g: Cotangent) -> Shares:
    b, axis = site.b, site.op["over"]
    ready = g.across(b, [axis])
    whole = b.spread(b.widened(ready.value), {axis: site.out.tile.sizes[axis]})
    turned = None if site.op.get("reverse") else True
    yield 0, replace(ready, value=b.value("tile.cumsum", whole, over=axis, reverse=turned))


@rule("tile.invert")
def _invert(site: Site, g: Cotangent) -> Shares:
    """The gradient of `y = x⁻¹` is `-yᵀ g yᵀ`."""
    b, rows, columns, dtype = site.b, site.op["rows"], site.op["columns"], site.operands[0].dtype
    size, ready, y = site.out.tile.sizes[rows], g.across(b, [rows, columns]), b.cast(site.out, dtype)
    inner = b.space.places(rows, size)
    product = functools.partial(b.value, "tile.dot", over=(inner,), precision=site.op.get("precision"))
    whole = b.spread(b.cast(ready.value, dtype), site.out.tile.sizes)
    left = product(b.renamed(y, {rows: inner, columns: rows}), b.renamed(whole, {rows: inner}))
    both = product(b.renamed(b.cast(left, dtype), {columns: inner}), b.renamed(y, {rows: columns, columns: inner}))
    yield 0, ready.becoming(b.math("neg", both)).guarded([Guard((b.iota(columns, size) < b.iota(rows, size)).value)])


@rule("tile.scan", "tile.fold")
def _scan(site: Site, *given: Cotangent | None) -> Shares:
    """Each place is `combine(place before, x)`, so the gradients follow a linear recurrence the other way round."""
    b, op, axis, (present, *members) = site.b, site.op, site.op["over"], site.operands
    type, forwards = members[0].tile, -1 if op.get("reverse") else 1
    place, floats = b.iota(axis, type.sizes[axis]), [i for i, x in enumerate(members) if x.dtype.is_float]

    def shifted(x: Value, by: int) -> Value:
        return b.value("tile.take", b.spread(x, type.sizes), (place + by).value, axes=(axis,))

    scan = Op("tile.scan", op.operands, op.attributes, bodies=op.bodies)
    so_far = b.copy_op(scan, Copies(site.copies)) if op.name == "tile.fold" else site.results
    count = b.spread(b.cast(present, I32), {axis: type.sizes[axis]})
    seen = b.math("lt", count, b.value("tile.cumsum", count, over=axis, reverse=op.get("reverse")))
    step = _Combination(site, [*(shifted(x, -forwards) for x in so_far), *members])
    is_combined, matrix = b.math("and", present, seen), Matrix()
    for row in floats:
        slopes = step.pulled_back({row: Cotangent(b.constant(1, members[row].dtype), ()).guarded([Guard(is_combined)])})
        for column in (i for i in floats if i in slopes or i == row):
            slope = slopes[column].settled(b).value if column in slopes else b.constant(0, members[row].dtype)
            matrix[column, row] = shifted(b.math("where", present, slope, 1) if column == row else slope, forwards)
    last = [] if op.name == "tile.scan" else [Guard(place.equals(type.sizes[axis] - 1).value)]
    seeds = {
        i: g.guarded(last).settled(b).value if g else b.constant(0, members[i].dtype)
        for i, g in zip(floats, given, strict=True)
    }
    wide = {i: b.spread(b.cast(x, members[i].dtype), type.sizes) for i, x in seeds.items()}
    totals = _linear_scan(b, matrix, wide, over=axis, reverse=forwards > 0 or None)
    live = {i: Cotangent(x, (Guard(b.math("ne", x, 0), lasting=True),)) for i, x in totals.items()}
    found = step.pulled_back({i: g.guarded([Guard(is_combined)]) for i, g in live.items()})
    for i in (i for i in floats if i + 1 in site.wanted):
        yield i + 1, live[i].guarded([Guard(present), Guard(seen, False)]).plus(b, found.get(len(members) + i))


class _Combination:
    """A scan's function, applied to two whole states."""

    def __init__(self, site: Site, states: Sequence[Value]) -> None:
        self.b, self.body, self.singular = site.b, site.op.body, site.singular
        self.copies = Copies(site.copies | dict(zip(self.body.arguments, states, strict=True)))
        self.b.copy_ops(self.body.ops[:-1], self.copies, self.on_tiles)
        self.varying = {
            *self.body.arguments,
            *(x for op in following_from(self.body.arguments, self.body.ops) for x in op.results),
        }

    def on_tiles(self, op: Op, copies: Copies) -> Value | None:
        if not (op.operands and DECLARATIONS[op.name].typed):
            return None
        (x,) = copies.of(op.operands)
        return self.b.value(op.name, x, type=x.tile.with_dtype(op.result.dtype))

    def pulled_back(self, seeds: Mapping[int, Cotangent]) -> dict[int, Cotangent]:
        """From the gradients of some of its results to those of its arguments, each by position."""
        found: dict[Value, Cotangent] = {}
        for place, g in seeds.items():
            found[self.body.yielded[place]] = g.plus(self.b, found.get(self.body.yielded[place]))
        for op in reversed(self.body.ops[:-1]):
            wanted = [i for i, x in enumerate(op.operands) if x in self.varying and x.dtype.is_float]
            if op.result in found and wanted:
                for place, g in shares(Site(self.b, op, self.copies, wanted, self.singular), [found[op.result]]):
                    found[op.operands[place]] = g.plus(self.b, found.get(op.operands[place]))
        return {place: found[x].multiplied(self.b) for place, x in enumerate(self.body.arguments) if x in found}


def _linear_scan(b: NestBuilder, matrix: Matrix, terms: Mapping[int, Value], **along: object) -> dict[int, Value]:
    """Solves `y = terms + matrix @ (y at the place before)`. A zero in `y` gives zero, whatever it is multiplied by."""
    for inner, row, column in itertools.product(terms, repeat=3):  # which products of such matrices can fill
        if (row, inner) in matrix and (inner, column) in matrix and (row, column) not in matrix:
            matrix[row, column] = b.constant(0, matrix[row, inner].tile)
    members = dict[int | tuple[int, int], Value]([*terms.items(), *matrix.items()])
    scan = b.begin("tile.scan", b.constant(True, BOOL), *members.values(), **along)
    with b.enter(scan) as arguments:
        first, second = (dict(zip(members, arguments[i * len(members) :], strict=False)) for i in (0, 1))

        def combined(key: int | tuple[int, int]) -> Value:
            row, parts = key if isinstance(key, int) else key[0], [second[key]] * isinstance(key, int)
            for inner in (i for i in terms if (row, i) in matrix):
                if isinstance(key, int):
                    product = b.math("mul", second[row, inner], first[inner])
                    parts.append(b.math("where", b.math("eq", first[inner], 0), 0, product))
                elif (inner, key[1]) in matrix:
                    parts.append(b.math("mul", second[row, inner], first[inner, key[1]]))
            return b.cast(functools.reduce(functools.partial(b.math, "add"), parts), members[key].dtype)

        b.finish([*map(combined, members)])
    return dict(zip(terms, b.end(scan), strict=False))
