"""Rounds tile sizes up to ones that threads and tensor cores can share out. The padding is more overhang.

    x : f32[N: 1000]; s = tile.reduce (x)      ->      x : f32[N: 1024]; m = tile.mask (x, 1000); s = tile.reduce (m)

Stores and prints are limited to the places that were there before. A branch that loops over tiles of its own, as the
merge of a split walk does, is not padded for the products outside it until it yields.
"""

from __future__ import annotations

import math

from cutile.grammar.dialects.packing import regrouping
from cutile.grammar.dialects.stage import Access
from cutile.grammar.dialects.tiles import Contraction, identity
from cutile.grammar.dtypes import Number
from cutile.grammar.layout import Digit
from cutile.grammar.nodes import Block, Op, Value
from cutile.grammar.types import ValueType
from cutile.lowering.analysis.integers import reaches_edge
from cutile.lowering.analysis.ir import find, is_tile, together, within
from cutile.lowering.analysis.uses import inputs
from cutile.lowering.diagnostics import note
from cutile.lowering.rewrite import Index, Rewriter, check_bounds, rewrite
from cutile.lowering.target import HOPPER
from cutile.lowering.to_buffers.unroll_topk import unrolls, width_of

Side = tuple[str, int]  # an axis at one tile size


def pad_tiles(kernel: Op) -> Op:
    padded = _padded_sides(kernel)
    rewrite(kernel, lambda b, op: _as_take(b, op) if op.name == "tile.regroup" and _is_uneven(op, padded) else None)
    if not padded:
        return kernel
    for_products = {side for side, size in padded.items() if (side[1] * size).bit_count() == 1}
    arms = [(op, arm) for op in find(kernel, "tile.if") for arm in op.bodies]
    apart = [(op, arm, arm.ops) for op, arm in arms if _gains_apart(arm, for_products)]
    for _, arm, _ in apart:
        arm.ops = []
    _pad(kernel, kernel.body, padded)
    for branch, arm, arm.ops in apart:
        _pad(kernel, arm, {side: size for side, size in padded.items() if side not in for_products})
        b, ending = Rewriter.of(kernel, arm), arm.ops.pop()
        b.location = ending.location
        b.op("tile.yield", *(_repeated(b, x, y.tile) for x, y in zip(ending.operands, branch.results, strict=True)))
    for (axis, size), new in padded.items():
        note(kernel, f"tiles of {size} along {axis} are padded to {new}, which the hardware can share out")
    return kernel


def _is_uneven(regroup: Op, padded: dict[Side, int]) -> bool:
    """Whether a regroup's digits will not line up with those of layouts, so that elements must move."""
    (source, target), sizes = regrouping(regroup), regroup.operands[0].tile.sizes
    read = [(axis, sizes[axis]) for _, axis, _ in source if axis]
    made = [side for side in regroup.result.tile.shape if side[0] in (digit.axis for digit in target)]
    odd = [
        size for size in (*(digit.size for digit in source), *(padded.get(x, 1) for x in made)) if size.bit_count() > 1
    ]
    return bool(odd) or any(side in padded for side in read)


def _as_take(b: Rewriter, regroup: Op) -> Value:
    x, result, places = regroup.operands[0], regroup.result.tile, dict[str, Index]()
    for old, new in zip(*regrouping(regroup), strict=True):
        if old.axis and new.axis:
            digit = b.iota(new.axis, result.sizes[new.axis]) // new.stride % new.size
            places[old.axis] = digit * old.stride + places.get(old.axis, 0)
    taken = b.value("tile.take", x, *(place.value for place in places.values()), axes=tuple(places)) if places else x
    return b.broadcast(taken, result)


def _gains_apart(arm: Block, sides: set[Side]) -> bool:
    """Whether an arm of a branch loops over tiles of its own, with no product, and yields some with those sides."""
    whole = together(arm.ops)
    if all(sides.isdisjoint(value.tile.shape) for value in arm.yielded) or find(whole, "tile.dot", "tile.if"):
        return False
    return bool(find(whole, "stage.for")) and not any(is_tile(value.type) for value in inputs(whole))


def _repeated(b: Rewriter, x: Value, type: ValueType) -> Value:
    """A tile with its padding filled by repeats, in a layout of its own."""
    grown = [(axis, size, type.sizes[axis] // size) for axis, size in x.tile.shape if size < type.sizes[axis]]
    if not grown:
        return x
    source = tuple(digit for axis, size, times in grown for digit in (Digit(size, axis, 1), Digit(times)))
    target = tuple(digit for axis, size, times in grown for digit in (Digit(size, axis, 1), Digit(times, axis, size)))
    return b.value("tile.regroup", b.value("stage.convert", x, type=x.type), source=source, target=target)


def _pad(kernel: Op, root: Block, padded: dict[Side, int]) -> None:
    def limit(b: Rewriter, op: Op) -> None:
        if op.name == "tile.reduce":
            op.operands[0] = _masked(b, op.operands[0], [op["over"]], identity(op["by"], op.result.dtype), padded)
        elif op.name == "tile.dot" and "semiring" not in op.attributes:
            op.operands[:2] = [_masked(b, value, op["over"], 0, padded) for value in op.operands[:2]]
        elif op.name == "tile.dot":
            fill = identity(op["semiring"].removesuffix("_plus"), op.operands[0].dtype)
            op.operands[0] = _masked(b, op.operands[0], op["over"], fill, padded)
            op.operands[1] = _masked(b, op.operands[1], op["over"], 0, padded)
        elif op.name == "tile.take" or (op.name == "tile.cumsum" and op.get("reverse")):
            op.operands[0] = _masked(b, op.operands[0], op.get("axes") or [op["over"]], 0, padded)
        elif op.name == "tile.fold" or (op.name == "tile.scan" and op.get("reverse")):
            op.operands[0] = _present(b, op.operands[0], (op["over"], op.operands[1].tile.sizes[op["over"]]), padded)
        elif op.name == "tile.topk":
            _limit_topk(b, op, padded)
        elif op.name == "tile.print":
            op.attributes["sizes"] = op.operands[0].tile.sizes | op.get("sizes", {})
        elif op.name == "stage.load" and not Access.of(op).is_box:
            op.attributes["sizes"] = {axis: size for axis, size in op.result.tile.shape if (axis, size) in padded}
        elif op.name in ("stage.store", "stage.atomic"):
            _limit_store(b, op, padded)
        elif op.name == "tile.regroup":
            _stretch(op, padded)
        check_bounds(op)

    rewrite(kernel, limit, root)
    for op in root.walk():
        for value in op.results + [argument for body in op.bodies for argument in body.arguments]:
            if is_tile(value.type):
                value.type = ValueType(value.dtype, tuple((s[0], padded.get(s, s[1])) for s in value.tile.shape))


def _padded_sides(kernel: Op) -> dict[Side, int]:
    multiples: dict[Side, int] = {}
    for dot in (dot for dot in find(kernel, "tile.dot") if dot.get("tensor_cores")):
        _, (rows,), (columns,), (over,) = Contraction.of(dot)
        dtype, sizes = dot.operands[0].dtype, dot.operands[0].tile.sizes | dot.operands[1].tile.sizes
        narrowest = 16 if dtype.is_integer and sizes[columns] > 8 else 8
        for axis, multiple in (
            (rows, HOPPER.mma_rows),
            (columns, narrowest),
            (over, HOPPER.mma_depth_bytes // dtype.size),
        ):
            multiples[axis, sizes[axis]] = math.lcm(multiple, multiples.get((axis, sizes[axis]), 1))
    for topk in (topk for topk in find(kernel, "tile.topk") if not unrolls(topk)):  # to be dealt out to groups
        multiples.setdefault((topk["over"], width_of(topk)), 1 << (width_of(topk) - 1).bit_length())
    twins = [
        ((old, op.operands[0].tile.sizes[old]), (new, op.result.tile.sizes[new]))
        for op in find(kernel, "tile.rename")
        for old, new in op["axes"].items()
    ]
    for first, second in twins * len(twins):
        if first in multiples or second in multiples:
            multiples[first] = multiples[second] = math.lcm(multiples.get(first, 1), multiples.get(second, 1))
    sides = {side for op in within(kernel) for value in op.results if is_tile(value.type) for side in value.tile.shape}
    rounded = {side: -(-side[1] // (step := multiples.get(side, _step(side[1])))) * step for side in sorted(sides)}
    return {side: size for side, size in rounded.items() if size != side[1]}


def _step(size: int) -> int:
    """Short sides become powers of two, and long ones keep three significant bits."""
    return 1 << (size - 1).bit_length() - (3 if size > 256 else 0)


def _masked(b: Rewriter, value: Value, axes: list[str], fill: Number, padded: dict[Side, int]) -> Value:
    for axis, size in value.tile.shape:
        if axis in axes and (axis, size) in padded:
            value = b.value("tile.mask", value, b.index(size).value, axis=axis, fill=fill)
    return value


def _present(b: Rewriter, present: Value, side: Side, padded: dict[Side, int]) -> Value:
    return b.math("and", present, b.iota(*side) < side[1]) if side in padded else present


def _limit_topk(b: Rewriter, op: Op, padded: dict[Side, int]) -> None:
    op.operands[2] = _present(b, op.operands[2], (op["over"], width_of(op)), padded)
    if size := padded.get((op["into"], op.result.tile.sizes[op["into"]])):
        op.attributes["size"] = size


def _stretch(regroup: Op, padded: dict[Side, int]) -> None:
    """Fills the padding of a regroup's new axes with repeats."""
    source, target = regrouping(regroup)
    for axis, size in regroup.result.tile.shape:
        if (axis, size) in padded and any(digit.axis == axis for digit in target):
            source.append(Digit(padded[axis, size] // size))
            target.append(Digit(padded[axis, size] // size, axis, size))
    regroup.attributes |= {"source": tuple(source), "target": tuple(target)}


def _limit_store(b: Rewriter, op: Op, padded: dict[Side, int]) -> None:
    access, value = Access.of(op), op.operands[0]
    for axis, size in value.tile.shape:
        if (axis, size) not in padded:
            continue
        dims = zip(access.tensor.tensor.dims, access.indices, access.axes, strict=True)
        if not any(a == axis and reaches_edge(size, i, padded[axis, size], dim, b.axes) for dim, i, a in dims):
            access.counts[axis] = b.index(access.counts.get(axis, size)).min(size).value
    op.operands[1:] = access.operands
    if access.counts:
        op.attributes["limits"] = tuple(access.counts)
