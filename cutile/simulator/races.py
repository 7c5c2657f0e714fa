"""Finds the blocks, or instances of an inner level, of which one loads from an `update` operand what another stores.

That counts as a race only if the loaded value matters, so a gather may overhang or be masked. Two stores to one element
are left alone, as a scatter leaves it unspecified which of them remains.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from cutile.common.signature import outputs_of
from cutile.grammar.dialects.regions import accessed_type
from cutile.grammar.dialects.shapes import aligned
from cutile.grammar.dtypes import F64, Array, convert
from cutile.grammar.nodes import Op, axes_of
from cutile.grammar.types import TensorType
from cutile.simulator.control import instances
from cutile.simulator.faults import Fault
from cutile.simulator.interpreter import Interpreter, Machine, Results, Running
from cutile.simulator.memory import Tensor
from cutile.simulator.regions import Region, Window
from cutile.simulator.running import run

_SAMPLED = 2  # tiles at each end of each axis
_MOST_SAMPLED = 8  # at each end of a loop
_SPOILERS = (100.0, -100.0, 0.0)  # finite, so that a product with 0 still discards them


class _Access(NamedTuple):
    op: Op
    number: int  # among all the accesses of a run
    elements: Array  # the flat index in the array of each place, or -1


class _Race(NamedTuple):
    scope: str
    load: _Access
    places: Array  # whether another instance stores to the element that each place loads
    store: Op

    def fault(self, arguments: Mapping[Any, Tensor]) -> Fault:
        tensor, scope = self.load.op.operands[0], self.scope
        index = [int(i) for i in np.unravel_index(self.load.elements[self.places][0], arguments[tensor].array.shape)]
        where = f" at {self.store.location}" if self.store.location else ""
        return Fault(
            "race",
            f"one {scope} loads {tensor.name}{index} here and another stores to it{where}, but {scope}s keep no order",
            f"load from a copy in a ct.read operand, add into a ct.accumulate one, or walk these tiles in one {scope}",
            self.load.op.location,
        )


@dataclass(eq=False)
class _Watcher(Interpreter):
    """Runs a first-level kernel, and notes its races. The `spoiled` places of each load give `spoiler` instead."""

    spoiled: Mapping[int, Array] = field(default_factory=dict)
    spoiler: float = 0
    accesses: list[_Access] = field(default_factory=list)
    races: list[_Race] = field(default_factory=list)

    def execute(self, op: Op, operands: list[Any]) -> Results | Running:
        if op.name == "tile.level":
            return self.level(op, instances(self, op, *operands))
        results = super().execute(op, operands)
        if _updates(op):
            access = self.note(op, *operands[:2])
            places = self.spoiled.get(access.number)
            if op.results and places is not None and places.shape == access.elements.shape:
                return [np.where(places, convert(np.asarray(self.spoiler), F64, op.result.dtype), x) for x in results]
        return results

    def note(self, op: Op, tensor: Tensor, region: Region) -> _Access:
        tile = accessed_type(op.operands[0], op.operands[1], self.axes)
        self.accesses.append(_Access(op, len(self.accesses), tensor.reach(region, tile, True).flat_indices()))
        return self.accesses[-1]

    def level(self, op: Op, tiles: Iterable[Region]) -> Running:
        owned: list[tuple[int, _Access]] = []
        for instance, tile in enumerate(tiles):
            first = len(self.accesses)
            yield from self.run(op.body, [tile])
            owned += [(instance, access) for access in self.accesses[first:]]
        for tensor in dict.fromkeys(access.op.operands[0] for _, access in owned):
            self.races += _races(op["scope"], [pair for pair in owned if pair[1].op.operands[0] is tensor])
        return ()


def _updates(op: Op) -> bool:
    return op.name in ("tile.load", "tile.store") and op.operands[0].tensor.access == "update"


def _races(scope: str, owned: list[tuple[int, _Access]]) -> Iterator[_Race]:
    """The races among one array's accesses, each given with its instance, in the order of those."""
    stores = [(instance, access) for instance, access in owned if not access.op.results]
    if not stores:
        return
    elements = np.concatenate([access.elements.ravel() for _, access in stores])
    order = np.argsort(elements, kind="stable")
    numbers = np.repeat(np.arange(len(stores)), [access.elements.size for _, access in stores])[order]
    elements, storers = elements[order], np.array([instance for instance, _ in stores])[numbers]
    for instance, load in (pair for pair in owned if pair[1].op.results):
        first = np.minimum(np.searchsorted(elements, load.elements), len(elements) - 1)
        last = np.searchsorted(elements, load.elements, "right") - 1
        other = np.where(storers[first] == instance, last, first)  # if any of an element's storers is, one of these is
        places = (load.elements >= 0) & (elements[other] == load.elements) & (storers[other] != instance)
        if places.any():
            yield _Race(scope, load, places, stores[numbers[other[places][0]]][1].op)


def check_races(kernel: Op, arguments: Sequence[Any], extents: Mapping[str, int]) -> None:
    """Raises a `Fault` if a first-level kernel's results change with what a racing load gives. Nothing is written."""
    written = outputs_of(kernel)

    def watch(races: Sequence[_Race], spoiler: float) -> tuple[_Watcher, list[bytes]]:
        spoiled = {race.load.number: race.places for race in races}
        watcher = _Watcher(axes_of(kernel), extents, Machine(), spoiled=spoiled, spoiler=spoiler)
        copies = [np.array(given) if place in written else given for place, given in enumerate(arguments)]
        run(watcher, kernel, copies)
        return watcher, [np.asarray(copies[i] + copies[i].dtype.type(0)).tobytes() for i in written]  # with no -0

    if not any(map(_updates, kernel.body.walk())):
        return
    watcher, results = watch([], 0.0)
    finite = [x[np.isfinite(x)] for x in (np.abs(np.asarray(given, np.float64)) for given in arguments)]
    beyond = 2 * max(x.max(initial=0) for x in finite) + 1  # which even a maximum or a minimum cannot ignore
    spoilers = (*_SPOILERS, beyond, -beyond)
    for load in dict.fromkeys(race.load.op for race in watcher.races):
        races = [race for race in watcher.races if race.load.op is load]
        if any(watch(races, spoiler)[1] != results for spoiler in spoilers):
            raise races[0].fault(watcher.values)


class _Data(NamedTuple):
    """A value that the extents do not settle. It plainly depends on each of these loads, made from these regions."""

    loads: Mapping[int, Region]


@dataclass(eq=False)
class _Surveyor(_Watcher):
    """Runs only what the extents settle, for the tiles at the ends of each loop. `stored` are the loads that matter."""

    stored: set[int] = field(default_factory=set)

    def execute(self, op: Op, operands: list[Any]) -> Results | Running:
        data = [x for x in operands if isinstance(x, _Data)]
        if op.name in ("tile.load", "tile.store", "tile.atomic"):
            return self.access(op, *operands)
        if op.name == "tile.level" and not data and "runs" not in op.attributes:
            return self.level(op, _sampled(operands[0] if operands else Region.whole(self.extents), op["tiles"]))
        if op.name == "tile.walk" and isinstance(operands[0], Region):
            return self.walk(op, *operands)
        if op.name in ("tile.level", "tile.print") or data:
            kept = {} if _may_discard(op, operands) else {key: at for x in data for key, at in x.loads.items()}
            return [_Data(kept)] * len(op.results)
        return Interpreter.execute(self, op, operands)

    def walk(self, op: Op, region: Region, *initial: Any) -> Running:
        """What it carries is unknown, as steps are skipped."""
        carried: Results = initial
        for step in _sampled(region, op["tiles"]) if region.steps is None else ():
            carried = yield from self.run(op.body, [step, *map(_unknown, carried)])
        return [*map(_unknown, carried)]

    def access(self, op: Op, tensor: Tensor, region: Region | _Data, value: Any = None) -> Results:
        if isinstance(region, _Data):
            return [_Data({})] * len(op.results)
        kept = [axis for axis in tensor.axes if axis in op.operands[-1].tile.axes] if value is not None else []
        for number, source in _unknown(value).loads.items():
            if all(region.windows[axis].length >= source.windows[axis].length for axis in kept):
                self.stored.add(number)
        if not _updates(op):
            return [_Data({})] * len(op.results)
        access = self.note(op, tensor, region)
        if op.results:
            self.accesses[-1] = access._replace(elements=np.where(_inside(op, region), access.elements, -1))
        return [_Data({access.number: region})] * len(op.results)


def _unknown(value: Any) -> _Data:
    return value if isinstance(value, _Data) else _Data({})


def _may_discard(op: Op, operands: list[Any]) -> bool:
    """Whether an op may ignore places of a tile, as a selection does, a minimum may, or a product with 0."""
    chooses = op.name in ("math.min", "math.max") or op.get("by") in ("min", "max") or op.get("semiring")
    if op.name in ("math.where", "tile.slice", "tile.take", "tile.topk", "tile.invert") or op.bodies or chooses:
        return True
    by_zero = any(isinstance(x, np.ndarray) and not x.all() for x in operands)
    return by_zero and op.name in ("math.mul", "math.fma", "math.and", "tile.dot", "tile.mask")


def _inside(load: Op, region: Region) -> Array:
    """The places of a gathered tile that do not overhang the region."""
    tile, inside = load.result.tile, np.asarray(True)
    for axis, size in tile.shape:
        if axis in region.windows:
            inside = inside & aligned(np.arange(size) < region.windows[axis].length, (axis,), tile.axes)
    return inside


def _sampled(region: Region, sizes: Mapping[str, int]) -> Iterator[Region]:
    """The tiles that lie near the ends of all the axes, or the first and the last of those."""
    windows = []
    for axis, size in sizes.items():
        starts = range(*region.windows[axis], size)
        ends = sorted({*starts[:_SAMPLED], *starts[-_SAMPLED:]})
        windows.append([region.windows[axis].narrowed(start, start + size) for start in ends])
    orders = itertools.product(*windows), itertools.product(*(along[::-1] for along in windows))
    corners: list[tuple[Window, ...]] = [x for order in orders for x in itertools.islice(order, _MOST_SAMPLED)]
    for corner in sorted(set(corners)):
        yield Region(region.windows | dict(zip(sizes, corner, strict=True)), region.routes)


def refuse_plain_races(kernel: Op, shapes: Mapping[int, tuple[int, ...]], extents: Mapping[str, int]) -> None:
    """Raises a `Fault` for a race that shows in a few tiles, whatever the arrays and the scalars hold."""
    arguments = [
        Tensor(np.broadcast_to(False, shapes[position]), value.type, changes=False)
        if isinstance(value.type, TensorType)
        else _Data({})
        for position, value in enumerate(kernel.body.arguments)
    ]
    surveyor = _Surveyor(axes_of(kernel), extents, Machine())
    with np.errstate(all="ignore"):
        surveyor.finish(kernel.body, arguments)
    for race in surveyor.races:
        if race.load.number in surveyor.stored:
            raise race.fault(surveyor.values)
