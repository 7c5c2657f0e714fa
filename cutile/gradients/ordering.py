"""Lets a gradient that several blocks add to do with fewer atomic additions, or with none."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import replace

from cutile.gradients.building import Copies, NestBuilder, cut_axes
from cutile.gradients.flow import Stores, own_axes
from cutile.gradients.preparing import as_walk
from cutile.gradients.rules import is_factor
from cutile.gradients.space import Space
from cutile.gradients.tapes import Slots
from cutile.grammar.nodes import Op, Value
from cutile.lowering.analysis.ir import find, made_by, together
from cutile.lowering.rewrite import Replacement
from cutile.lowering.transforms.dce import dce

_ROWS = {"small": 2, "medium": 4, "large": 16, "huge": 16}  # that a block takes, by the size class of their axis
_FEW_ROWS = 32


def chunked(space: Space, nest: Op, sources: Collection[Value]) -> Op:
    """If blocks of a few rows share an operand, such as a norm's weight, each adds its gradient up over more rows."""
    shared = [op.operands[0] for op in nest.body.ops if op.name == "tile.load" and op.operands[0] in sources]
    axes = [x for x in nest["tiles"] if any(x not in tensor.tensor.axes for tensor in shared)]
    axis = next((x for x in reversed(axes) if space.axes[x].greatest > nest["tiles"][x]), None)
    if axis is None:
        return nest
    size, rows = nest["tiles"][axis], _ROWS[space.axes[axis].size]
    if (count := max(rows // size, rows // 4 if size <= _FEW_ROWS else 1)) < 2:
        return nest
    b = NestBuilder(space)
    b.location = nest.location
    level = b.begin(nest.name, *nest.operands, **nest.attributes | {"tiles": nest["tiles"] | {axis: size * count}})
    with b.enter(level) as (block,), b.walk(block, {axis: size}) as step:
        b.copy_ops(nest.body.ops, Copies({nest.body.arguments[0]: step}))
    return level


def into_parts(space: Space, nest: Op, store: Op, name: str) -> tuple[Op, Value]:
    """Gives each of the blocks that share a store's elements a part of a new tensor, whose first axis numbers them."""
    b, slots = NestBuilder(space), Slots(space, [nest], only=Stores(nest, space.axes).shared_axes(store, nest))
    tensor = store.operands[0].tensor
    unit = None if tensor.unit is None else tensor.unit + 1
    parts = Value(replace(tensor, dims=(slots.axis, *tensor.dims), unit=unit), space.name(name))

    def rule(op: Op, copies: Copies) -> Replacement:
        if op is not store:
            return None
        region = b.routed(copies[op.operands[1]], {slots.axis: slots.number(b, b.loops)})
        return b.op("tile.store", parts, region, copies[op.operands[2]]).results

    return b.copy_nest(nest, rule), parts


def in_order(space: Space, nest: Op, tensors: Collection[Value]) -> Op:
    """Has each element of some tensors added to by one block only, which loads it, adds, and stores it."""
    b = NestBuilder(space)
    space.mutable.update(tensors)
    accesses = [op for op in find(nest, "tile.load", "tile.store") if op.operands[0] in tensors]
    own = set(cut_axes(nest)).intersection(*map(own_axes, accesses))

    def rule(op: Op, copies: Copies) -> Replacement:
        if op.name == "tile.level":
            return b.copy_op(as_walk(op), copies, rule)
        if op not in accesses or not op.get("adds"):
            return None
        _add_in_order(b, *copies.of(op.operands))
        return []

    tiles, runs = nest["tiles"], nest.get("runs")
    keeps_runs = {"runs": runs, "rest": nest.get("rest")} if runs in own else {}
    blocked = {axis: size for axis, size in tiles.items() if axis in own}
    b.location = nest.location
    level = b.begin(nest.name, *nest.operands[: len(keeps_runs)], scope="block", tiles=blocked, **keeps_runs)
    with b.enter(level) as (block,):
        for region in [block] if keeps_runs or not runs else _runs(b, block, nest):
            with b.walk(region, {axis: size for axis, size in tiles.items() if axis not in own}) as step:
                b.copy_ops(nest.body.ops, Copies({nest.body.arguments[0]: step}), rule)
    return level


def _runs(b: NestBuilder, block: Value, level: Op) -> Iterator[Value]:
    """The region of each run of a level, one after another."""
    (ends,), (group,), axis = level.operands, level.operands[0].tensor.axes, level["runs"]
    with b.walk(block, {group: 1}) as step:
        yield b.narrowed(step, axis, *b.run(step, ends))
    if level.get("rest"):
        rest = b.routed(block, {group: b.extent(group).value})
        yield b.narrowed(rest, axis, b.run(rest, ends)[0], None)


def _add_in_order(b: NestBuilder, tensor: Value, region: Value, value: Value) -> None:
    """A scatter may send several places of a tile to one element, so takes them one at a time."""
    routes = {axis: index for axis in tensor.tensor.axes if (index := b.route_of(region, axis))}
    own = set(tensor.tensor.axes) - routes.keys()
    places = {axis: size for index in routes.values() for axis, size in index.tile.shape if axis not in own}
    with ExitStack() as walks:
        for axis, size in places.items():
            step = walks.enter_context(b.walk(b.root, {(counter := b.space.places(axis, size)): 1}))
            here = b.iota(axis, size).equals(b.start(step, counter)).value
            value, *indices = (_element(b, x, here, axis) for x in (value, *routes.values()))
            routes = dict(zip(routes, indices, strict=True))
        region = b.routed(region, routes) if places else region
        total = b.math("add", b.widened(b.value("tile.load", tensor, region)), b.widened(value))
        b.op("tile.store", tensor, region, total)


def _element(b: NestBuilder, value: Value, here: Value, axis: str) -> Value:
    return b.reduced(b.math("where", here, b.widened(value), 0), [axis]) if axis in value.tile.axes else value


def without_factor(space: Space, nests: Collection[Op], name: str) -> Value | None:
    """Takes out of what is added to a tensor a scalar that all of it is multiplied by, and gives that."""
    stores = [op for nest in nests for op in find(nest, "tile.store") if op.operands[0].name == name]
    products = [op for store in stores if (op := made_by(store.operands[2], "math.mul"))]
    factor, *others = {op.operands[1] for op in products} or [None]
    if len(products) < len(stores) or others or not (factor and is_factor(space, factor)):
        return None
    for store, product in zip(stores, products, strict=True):
        store.operands[2] = product.operands[0]
    dce(together(list(nests)))
    return factor


def total(space: Space, source: Value, target: Value, parts: str | None, factor: Value | None) -> Op:
    """Scales and casts a dense array, seen as a vector. If it has an axis of `parts`, those are added up."""
    b, axis = NestBuilder(space), space.axis("element")
    source = Value(space.row_major(source.dtype, [*filter(None, [parts]), axis]), source.name)
    target = Value(space.row_major(target.dtype, [axis]), target.name)
    level = b.begin("tile.level", scope="block", tiles={axis: 32 if parts else 4096})
    with b.enter(level) as (block,):
        if parts:
            walk = b.begin("tile.walk", block, b.spread(b.constant(0, source.dtype), {axis: 32}), tiles={parts: 128})
            with b.enter(walk) as (step, known):
                b.finish([b.math("add", known, b.reduced(b.value("tile.load", source, step), [parts]))])
        value = b.end(walk)[0] if parts else b.value("tile.load", source, block)
        if factor:
            factor = b.copy_op(factor.source, Copies())[0] if factor.source else factor
            value = b.math("mul", value, b.cast(factor, value.dtype))
        b.op("tile.store", target, block, value)
    return level
