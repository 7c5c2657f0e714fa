"""Puts matrix products on the tensor cores, and gives each operand its place.

    x = stage.load (a, ...); y = stage.load (b, ...)            xs, ys = stage.take (ring, source_x, source_y)
    d = tile.dot (x, y, acc)                              ->    p = stage.mma (xs, ys, acc); d = stage.wait (p)
                                                                stage.release (ring)

A load whose address a producer can work out for itself goes through a ring, along with those that share a product
with it. Any other operand stays in registers if it has the rows, and goes through a scratch buffer if not.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from cutile.grammar.declare import Axes
from cutile.grammar.dialects.stage import Access
from cutile.grammar.dialects.tiles import Contraction
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Block, Op, Value, axes_of, schedule_of
from cutile.grammar.types import BufferType, ValueType
from cutile.lowering import scratch
from cutile.lowering.hardware import SHARED_BYTES, aligned_elements, footprint, sums_coarsely, swizzled, why_not_tma
from cutile.lowering.passes.pad import is_matrix_product
from cutile.lowering.passes.prune import prune
from cutile.lowering.rewrite import (
    Replacement,
    Rewriter,
    ancestry,
    enclosing,
    find,
    is_movable,
    is_tile,
    made_by,
    note,
    rewrite,
    within,
)

_DEEPEST = 8


@dataclass(eq=False)
class _Operand:
    """A load, with the masks on it, that products read from shared memory."""

    value: Value
    access: Access
    type: BufferType
    dots: list[Op] = field(default_factory=list)


def stages(kernel: Op) -> Op:
    paths = enclosing(kernel)
    operands: dict[tuple[Value, str], _Operand] = {}
    for dot in filter(is_matrix_product, find(kernel, "tile.dot")):
        for value in dot.operands[:2]:
            access = _masked_box(value)
            if access and _is_known_early(access, paths[dot], paths):
                type = _buffer_type(value, dot["over"][0], access.unit_axis)
                operands.setdefault((value, type.shape[-1][0]), _Operand(value, access, type)).dots.append(dot)
    buffers: dict[tuple[Op, Value], Value] = {}
    homes = {op: body for parent in paths for body in parent.bodies for op in body.ops}
    for group in _groups(list(operands.values()), homes):
        source = group[0].value.source
        assert source is not None
        walk = next((op for op in reversed(paths[source]) if op.name == "stage.for"), None)
        buffers |= _stage(kernel, group, homes[source], walk)
    _bound_depths(kernel)

    def multiply(b: Rewriter, op: Op) -> Replacement:
        if op.name != "tile.dot" or not is_matrix_product(op):
            return None
        return _mma(b, op, [buffers.get((op, value), value) for value in op.operands[:2]])

    return _check_deliveries(prune(rewrite(kernel, multiply)))


def _masked_box(value: Value) -> Access | None:
    counts: dict[str, Value] = {}
    while (mask := made_by(value, "tile.mask")) and mask.get("fill", 0) == 0 and mask["axis"] not in counts:
        value, counts[mask["axis"]] = mask.operands
    load = made_by(value, "stage.load")
    return Access.of(load)._replace(counts=counts) if load and is_movable(load) and Access.of(load).is_box else None


def _is_known_early(access: Access, path: tuple[Op, ...], paths: dict[Op, tuple[Op, ...]]) -> bool:
    """Whether the address, and the control flow that leads to it, come from scalars that no step computes."""
    control = [value for op in path if op.name in ("stage.for", "tile.if") for value in op.operands[:2]]
    carried = {value for op in paths if op.name == "stage.for" for value in op.body.arguments[1:]}
    for value in ancestry([*access.operands, *control]):
        ops = [op for op in within(value.source) if not op.bodies and op.name != "tile.yield"] if value.source else []
        if value in carried or is_tile(value.type) or not all(is_movable(op) for op in ops):
            return False
        if any(is_tile(result.type) for op in ops for result in op.results):
            return False
    return True


def _buffer_type(value: Value, over: str, unit: str | None) -> BufferType:
    """Only 16-bit operands may lie either way round. The others need their depth contiguous."""
    last = unit if unit and value.dtype.size == 2 else over
    return swizzled(value.dtype, *sorted(value.tile.shape, key=lambda side: side[0] == last))


def _groups(operands: list[_Operand], homes: dict[Op, Block]) -> list[list[_Operand]]:
    """The operands that are loaded in one block and linked by products."""

    def linked(a: _Operand, b: _Operand) -> bool:
        assert a.value.source and b.value.source
        return homes[a.value.source] is homes[b.value.source] and not set(a.dots).isdisjoint(b.dots)

    groups: list[list[_Operand]] = []
    for operand in operands:
        joined = [group for group in groups if any(linked(operand, member) for member in group)]
        groups = [group for group in groups if group not in joined]
        groups.append([*(member for group in joined for member in group), operand])
    return groups


def _stage(kernel: Op, group: list[_Operand], home: Block, walk: Op | None) -> dict[tuple[Op, Value], Value]:
    """Takes a slot before the group's first product and releases it after the last. Returns each product's buffers."""
    dots = {dot for operand in group for dot in operand.dots}
    spots = [i for i, op in enumerate(home.ops) if not dots.isdisjoint(within(op))]
    before, during, after = home.ops[: spots[0]], home.ops[spots[0] : spots[-1] + 1], home.ops[spots[-1] + 1 :]
    b = Rewriter.of(kernel, Block())
    b.location = (walk or during[0]).location
    depth = walk and (walk.get("depth") or schedule_of(kernel).depth)
    types = tuple(operand.type for operand in group)
    ring = b.op("stage.ring", buffers=types, depth=depth, least=2 if walk else 1, most=_DEEPEST if walk else 2)
    ring.result.name = "_".join(dict.fromkeys(operand.access.tensor.name for operand in group))
    kernel.body.ops.insert(len(find(kernel, "stage.ring")), ring)

    needed, early = ancestry(value for operand in group for value in operand.access.operands), dict[Value, Value]()
    b.block = Block(ops=before)
    b.copy([op for op in during if not needed.isdisjoint(op.results)], early)
    sources = []
    for operand in group:
        access, b.location = operand.access, operand.dots[0].location
        delivery = _delivery(kernel, access, operand.type, axes_of(kernel), b)
        values = [early.get(value, value) for value in access.operands]
        sources.append(b.value("stage.source", *values, delivery=delivery, **access.attributes))
    taken = b.op("stage.take", ring.result, *sources).results
    b.block.ops += during
    b.op("stage.release", ring.result)
    home.ops = b.block.ops + after
    for operand, buffer in zip(group, taken, strict=True):
        buffer.name = f"{operand.access.tensor.name}_tile"
    return {(dot, o.value): buffer for o, buffer in zip(group, taken, strict=True) for dot in o.dots}


def _delivery(kernel: Op, access: Access, buffer: BufferType, axes: Axes, b: Rewriter) -> str:
    """The fastest delivery that can move a tile, or the one that its operand asks for."""
    name, last, asked = access.tensor.name, buffer.shape[-1][0], access.tensor.tensor.delivery
    turned = None if access.unit_axis == last else f"the tensor cores need it contiguous along {last}, and it is not"
    narrow = aligned_elements(access, axes) * buffer.dtype.size < 4
    obstacles = {
        "tma": turned or why_not_tma(access, axes),
        "async": turned or ("its rows may not start at multiples of 4 bytes" if narrow else None),
        "sync": None,
    }
    best = next(delivery for delivery, obstacle in obstacles.items() if obstacle is None)
    if asked and obstacles[asked]:
        message = f"{name} cannot be delivered by {asked}: {obstacles[asked]}"
        raise TileError(message, f"leave its delivery unset, or ask for {best}", b.location)
    reason = "as its spec asks" if asked else f"not TMA, as {obstacles['tma']}" if obstacles["tma"] else "the fastest"
    note(kernel, f"{name} is delivered by {asked or best}: {reason}")
    return asked or best


def _bound_depths(kernel: Op) -> None:
    rings, depth = find(kernel, "stage.ring"), schedule_of(kernel).depth
    if depth and not rings:
        raise TileError(
            f"the schedule sets depth={depth}, but no operand of this kernel passes through a ring",
            "leave depth unset: only loads that feed the tensor cores are staged",
            kernel.location,
        )
    if depth and all(ring["least"] == 1 for ring in rings):
        for ring in rings:
            ring.attributes["depth"] = depth
    if sum(ring.get("depth", ring["least"]) * sum(map(footprint, ring["buffers"])) for ring in rings) > SHARED_BYTES:
        for ring in rings:
            ring.attributes["least"] = 1


def _check_deliveries(kernel: Op) -> Op:
    staged = {source.operands[0] for source in find(kernel, "stage.source")}
    for load in find(kernel, "stage.load"):
        tensor = load.operands[0]
        if tensor not in staged and tensor.tensor.delivery not in (None, "sync"):
            raise TileError(
                f"{tensor.name} cannot be delivered by {tensor.tensor.delivery}: it is loaded straight into registers",
                "leave its delivery unset",
                load.location,
            )
    return kernel


def _mma(b: Rewriter, dot: Op, operands: list[Value]) -> Value:
    _, (rows,), (columns,), (over,) = Contraction.of(dot)
    if isinstance(operands[1].type, ValueType):
        operands[1:] = scratch.share(b, [(operands[1], _buffer_type(operands[1], over, None))], publish=True)
    addend = dot.operands[2:]
    promoted = addend and sums_coarsely(dot)
    operands += [] if promoted else addend
    product = b.value("stage.mma", *operands, type=dot.result.type, rows=rows, columns=columns, over=over)
    product.name = "partial" if promoted else dot.result.name
    result = b.value("stage.wait", product, pending=0)
    return b.math("add", *addend, result) if promoted else result
