"""Finds the accesses that waste memory's width, from the addresses of one instruction of the first warp."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from cutile.explain.findings import Finding
from cutile.grammar.declare import DECLARATIONS
from cutile.grammar.dialects.stage import Access
from cutile.grammar.dtypes import Array
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import BufferType, ValueType
from cutile.lowering.analysis.ir import find, is_tile, made_by
from cutile.lowering.cost.profile import lengths_of
from cutile.lowering.cost.scalars import Scalars
from cutile.lowering.cost.work import Work
from cutile.lowering.target import HOPPER, WARP
from cutile.simulator.device import places

Lanes = dict[str, Array]  # by axis, where in a tile each lane's access starts

_LEAST_BYTES = 2048  # of a tile whose access is worth reporting
_WORTH_SAYING = 0.25  # of all the bytes that a call moves
_WORD, _FARTHEST = 4, 2**40
_FAR_APART = 4099  # what indices that come from the data are taken to step by


class _Indices:
    """Evaluates index tiles in the first block and step."""

    def __init__(self, extents: Mapping[str, int]) -> None:
        self.scalars, self.tiles = Scalars(extents, {}), dict[Value, Array]()

    def at(self, index: Value, lanes: Lanes) -> Array:
        return np.broadcast_to(self.whole(index)[tuple(lanes.get(axis, 0) for axis in index.tile.axes)], WARP)

    def whole(self, value: Value) -> Array:
        if value not in self.tiles:
            with np.errstate(all="ignore"):
                self.tiles[value] = np.asarray(self._evaluate(value), value.dtype.numpy)
        return self.tiles[value]

    def _evaluate(self, value: Value) -> Array:
        op, tile = value.source, value.tile
        if not is_tile(tile):
            return np.asarray(self.scalars[value] or 0)
        if op and op.name == "hopper.map":
            return self.whole(op.body.yielded[op.results.index(value)])
        if op and DECLARATIONS[op.name].meaning:
            return DECLARATIONS[op.name].evaluate(op, *map(self.whole, op.operands))[op.results.index(value)]
        return (np.arange(tile.count).reshape(tile.dimensions) * _FAR_APART).astype(value.dtype.numpy)


def _lanes_of(tile: ValueType) -> Lanes:
    assert tile.layout
    return {axis: np.resize(places.steps(tile.layout.threads, {axis: 1}), WARP) for axis in tile.axes}


def _lanes_of_copy(copy: Op) -> Lanes:
    """Its lanes take pieces in turn along the array's contiguous axis."""
    sizes, lanes, number = copy.operands[0].buffer.sizes, {}, np.arange(WARP)
    unit, last = Access.of(copy).unit_axis or list(sizes)[-1], list(sizes)[-1]
    piece = {unit: copy["vector"]} | ({last: HOPPER.vector_bytes} if copy["by"] == "transpose" else {})
    for axis in sorted(sizes, key=lambda axis: axis != unit):
        number, place = np.divmod(number, sizes[axis] // piece.get(axis, 1))
        lanes[axis] = place * piece.get(axis, 1)
    return lanes


def _shape_of(op: Op) -> ValueType | BufferType:
    value = (op.results + op.operands)[0]
    return value.buffer if op.name == "hopper.copy" else value.tile


def _sizeable(kernel: Op, *names: str) -> list[tuple[Op, Lanes]]:
    shapes = {op: _shape_of(op) for op in find(kernel, *names) if not op.get("interleaved")}
    large = [op for op, x in shapes.items() if np.prod(x.dimensions) * x.dtype.size >= _LEAST_BYTES]
    return [
        (op, _lanes_of_copy(op) if op.name == "hopper.copy" else _lanes_of((op.results + op.operands)[0].tile))
        for op in large
    ]


def uncoalesced(kernel: Op, extents: Mapping[str, int], work: Work | None) -> Iterator[Finding]:
    """Those that add much to the call's traffic. An access may have a second form for edges, and the better counts."""
    indices, best = _Indices(extents), dict[object, tuple[float, Op]]()
    for op, lanes in _sizeable(kernel, "hopper.load", "hopper.store", "hopper.copy"):
        if not made_by((access := Access.of(op)).tensor, "stage.workspace"):
            pairs = zip(access.indices, access.axes, _strides(access.tensor, extents), strict=True)
            starts = sum((indices.at(x, lanes).astype(np.int64) + lanes.get(axis or "", 0)) * n for x, axis, n in pairs)
            used, key = _used(np.add.outer(starts, np.arange(op["vector"])), access.tensor.dtype.size), op.location
            best[key, access.tensor] = max(best.get((key, access.tensor), (0, op)), (used, op), key=lambda x: x[0])
    moved = [(x.name, x.bytes * phase.steps) for phase in (work.phases if work else ()) for x in phase.transfers]
    for used, op in best.values():
        array = Access.of(op).tensor
        own, total = sum(size for name, size in moved if name == array.name), sum(size for _, size in moved)
        if used <= 0.5 and own * (1 / used - 1) >= _WORTH_SAYING * total:
            access_of = f"{'store to' if op.name == 'hopper.store' else 'load of'} {array.name}"
            message = f"uncoalesced: this {access_of} uses {used:.0%} of each sector that it touches"
            yield Finding("uncoalesced", message, _to_coalesce(array), op.location)


def _used(elements: Array, size: int) -> float:
    """The share of their sectors that some elements take, if the first starts one. A lone sector is no waste."""
    places = np.unique(elements) * size
    sectors = len(np.unique((places - places[0]) // HOPPER.sector_bytes))
    return max(len(places) * size / HOPPER.sector_bytes, 1) / sectors


def _to_coalesce(array: Value) -> str:
    if (unit := array.tensor.unit) is None:
        return f"pass a contiguous copy of {array.name}, which has no dimension with a stride of 1"
    dim, count = array.tensor.dims[unit], HOPPER.sector_bytes // array.dtype.size
    along = dim if isinstance(dim, str) else f"dimension {unit}"
    return f"take {count} or more neighbours along {along}, where {array.name} is contiguous, or lay it out another way"


def _strides(array: Value, extents: Mapping[str, int]) -> Sequence[int]:
    """Those of a dense array with the same contiguous dimension. If it has none, no two elements share a sector."""
    lengths, unit = lengths_of(array.tensor, extents), array.tensor.unit
    strides, step = [0] * len(lengths), HOPPER.sector_bytes if unit is None else 1
    for dim in sorted(range(len(lengths)), key=lambda dim: (dim != unit, -dim)):
        strides[dim], step = step, min(step * max(lengths[dim], 1), _FARTHEST)
    return strides


def bank_conflicts(kernel: Op, extents: Mapping[str, int]) -> Iterator[Finding]:
    indices, worst = _Indices(extents), dict[object, tuple[int, Op]]()
    for op, lanes in _sizeable(kernel, "hopper.read", "hopper.write", "hopper.copy", "stage.lookup"):
        if op.get("staggered") or op.get("by") == "transpose":  # their lanes take their pieces in different orders
            continue
        buffer, *offsets = op.operands[op.name == "hopper.write" :][: 1 if op.name == "hopper.copy" else None]
        type, starts = buffer.buffer, [indices.at(offset, lanes) for offset in offsets]
        at: list[Array] = [
            np.asarray(lanes.get(x, 0) + (starts[i] if starts else 0)) % n for i, (x, n) in enumerate(type.shape)
        ]
        size = op["vector"] * type.dtype.size
        ways = _ways(np.broadcast_to(places.whole(type).elements[tuple(at)], WARP) * type.dtype.size, size)
        worst[op.location] = max(worst.get(op.location, (0, op)), (ways, op), key=lambda pair: pair[0])
    for ways, op in (pair for pair in worst.values() if pair[0] > 1):
        if op.name == "hopper.copy":
            name = Access.of(op).tensor.name
            message = f"{ways}-way bank conflicts as threads transpose {name} into shared memory"
            fix = f"pass {name} contiguous along {op.operands[0].buffer.shape[-1][0]}"
        else:
            message = (
                f"{ways}-way bank conflicts in a {'write to' if op.name == 'hopper.write' else 'read of'} shared memory"
            )
            fix = 'keep one contiguous axis from load to store, or else try staging="swizzled"'
        yield Finding("bank conflicts", message, fix, op.location)


def _ways(starts: Array, size: int) -> int:
    """The most words in one bank, among the lanes whose accesses of that size are served together."""
    words = np.add.outer(starts // _WORD, np.arange(max(size // _WORD, 1))).reshape(-1, HOPPER.banks)
    return max(int(np.bincount(np.unique(group) % HOPPER.banks).max()) for group in words)
