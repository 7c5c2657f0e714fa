"""Gives every tile a register layout, without search, and converts where two meet.

    x : tile.value<f32, [M: 128, N: 256]>      ->      x : tile.value<f32, [M: 128, N: 256], layout: #0>

Layouts spread from the tensor cores' results, and from operands that no two warpgroups both need: first through loop
carries, then between tiles of one shape, then down to tiles with fewer axes. The largest tile left takes a coalesced
layout, which spreads likewise, and so on.

Constants and indices have no layout of their own, and are computed again in each one that is asked for. So too a vector
is read again from its buffer. A short vector that is scanned comes before all that, with a copy in each warp.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial

from cutile.grammar.dialects.packing import regrouping
from cutile.grammar.dialects.stage import Access
from cutile.grammar.layout import Digit, Layout
from cutile.grammar.nodes import Block, Op, Value, axes_of
from cutile.grammar.types import ValueType
from cutile.lowering.analysis.copy_engines import aligned_elements
from cutile.lowering.analysis.ir import find, has_trait, is_pointwise, is_tile, made_by, within
from cutile.lowering.analysis.teams import teams
from cutile.lowering.target import HOPPER
from cutile.lowering.to_layout.algebra import (
    coalesced,
    column_parts,
    fragment_axes,
    in_each_warp,
    in_runs,
    mma_layouts,
    regrouped,
    resized,
    unreplicated,
    vectorised,
)
from cutile.lowering.to_layout.lower_take import is_one_a_row
from cutile.lowering.transforms.dce import dce

Derive = Callable[[Layout], Layout | None]
_CARRIED, _SAME, _FEWER_AXES = range(3)
_LARGEST_RESHUFFLED = 16384
_ALONG_AN_AXIS = ("tile.reduce", "tile.cumsum", "tile.scan", "tile.fold", "tile.take")


def infer_layouts(kernel: Op) -> Op:
    inference = _Inference(kernel)
    inference.solve()
    _Assignment(inference).apply(kernel)
    return dce(kernel)


def _joined(op: Op) -> list[list[Value]]:
    """Groups of values that name the same registers."""
    if op.name == "stage.for":
        return [
            list(group)
            for group in zip(op.results, op.body.arguments[1:], op.body.yielded, op.operands[2:], strict=True)
        ]
    if op.name == "tile.if":
        return [[result, *(body.yielded[i] for body in op.bodies)] for i, result in enumerate(op.results)]
    if op.name == "stage.wait":
        return [list(pair) for pair in zip(op.results, op.operands, strict=True)]
    return [[op.result, *op.operands[2:]]] if op.name == "stage.mma" else []


def _keeps_layout(op: Op) -> bool:
    """Whether an op along an axis leaves its results in its operands' layout, less any axis that it removes."""
    return op.name in _ALONG_AN_AXIS and (op.name != "tile.take" or is_one_a_row(op))


def _widest(op: Op) -> Value:
    """An operand of an op along an axis that has all the others' axes."""
    return op.operands[-1 if op.bodies else 0]


@lru_cache(maxsize=256)
def _in_layout(tile: ValueType, layout: Layout) -> ValueType:
    return replace(tile, layout=layout)


def _inverse(rename: Op) -> dict[str, str]:
    return {new: old for old, new in rename["axes"].items()}


class _Inference:
    def __init__(self, kernel: Op) -> None:
        self.teams, self.axes, self.ops = teams(kernel), axes_of(kernel), list(within(kernel))
        self.team_of = {value: size for op, size in self.teams.items() for value in op.results}
        self.team_of |= {
            x: self.teams[op] for op in find(kernel, "stage.for") for x in op.body.arguments if op in self.teams
        }
        self.units: dict[Value, str] = {}  # the contiguous axis of the buffer that a tile is read from or written to
        self.scanned: defaultdict[Value, set[str]] = defaultdict(set)  # the axes along which neighbours are combined
        self.combined: defaultdict[Value, set[str]] = defaultdict(set)  # those that are reduced or scanned
        self.chosen: dict[Value, Layout] = {}
        self.cheap: set[Value] = set()
        self.edges: defaultdict[Value, list[tuple[int, Value, Derive]]] = defaultdict(list)
        self.accesses: defaultdict[Value, list[Op]] = defaultdict(list)
        for op in self.ops:
            self.connect(op)
        for op in reversed(self.ops):
            self.look_ahead(op)

    def tie(self, rank: int, a: Value, b: Value, forth: Derive = lambda x: x, back: Derive = lambda x: x) -> None:
        if is_tile(a.type) and is_tile(b.type):
            self.edges[a].append((rank, b, forth))
            self.edges[b].append((rank, a, back))

    def cover(self, whole: Value, part: Value) -> None:
        if is_tile(part.type) and whole.tile.shape == part.tile.shape:
            self.tie(_SAME, whole, part)
        elif is_tile(part.type):
            self.edges[whole].append((_FEWER_AXES, part, partial(Layout.project, axes=part.tile.axes)))

    def connect(self, op: Op) -> None:
        tiles = [operand for operand in op.operands if is_tile(operand.type)]
        if has_trait(op, "generator") or ((is_pointwise(op) or op.name == "tile.rename") and self.cheap >= {*tiles}):
            self.cheap.add(op.result)
        elif is_pointwise(op) or op.name in ("stage.load", "stage.store", "stage.atomic"):
            whole = op.operands[0] if op.name == "stage.store" else op.result
            if not is_pointwise(op):
                self.accesses[whole].append(op)
            for part in tiles:
                self.cover(whole, part)
        elif op.name == "stage.lookup":
            self.units[op.result] = op.get("lanes") or next(
                a for a in (*reversed(op.operands[0].buffer.sizes), *op.result.tile.axes) if a in op.result.tile.axes
            )
        elif op.name == "stage.scatter":
            self.cover(op.operands[0], op.operands[-1])
        elif op.name == "stage.combine":
            for part in (op.operands[0], *op.results):
                self.cover(op.operands[-1], part)
        elif op.name in ("stage.read", "stage.write", "stage.computed"):
            buffer = op.get("buffer") or op.operands[op.name == "stage.write"].buffer
            tile = op.result if op.name == "stage.read" else op.operands[0]
            if buffer.shape and buffer.shape[-1][0] in tile.tile.axes:
                self.units[tile] = buffer.shape[-1][0]
        elif op.name == "tile.regroup":
            source, target = regrouping(op)
            self.edges[op.result].append((_SAME, op.operands[0], partial(regrouped, source=target, target=source)))
            if all(digit.axis for digit in source):
                self.edges[op.operands[0]].append((_SAME, op.result, partial(regrouped, source=source, target=target)))
        elif op.name in _ALONG_AN_AXIS:
            self.connect_along_axis(op, tiles)
        elif op.name == "stage.convert":
            self.edges[op.result].append((_SAME, op.operands[0], unreplicated))
        elif op.name == "tile.rename":
            forth, back = (partial(Layout.rename, names=names) for names in (op["axes"], _inverse(op)))
            self.tie(_SAME, op.operands[0], op.result, forth, back)
        elif op.name == "stage.window":
            ends = op.result, op.operands[0]
            resize = [partial(resized, axis=op["axis"], size=end.tile.sizes.get(op["axis"], 1)) for end in ends]
            self.tie(_SAME, op.operands[0], op.result, *resize)
        for first, *rest in _joined(op):
            for other in rest:
                self.tie(_CARRIED, first, other)

    def connect_along_axis(self, op: Op, tiles: list[Value]) -> None:
        if op.name == "tile.take" and not is_one_a_row(op):
            for part in tiles[tiles[0].tile.shape != op.result.tile.shape :]:
                self.cover(op.result, part)
            return
        whole = [x for x in tiles if x.tile.shape == _widest(op).tile.shape]
        first = next((x for x in whole if x not in self.cheap), whole[0])
        for part in (*op.results, *(x for x in tiles if x is not first)):
            self.cover(first, part)
        self.combined[first].update(op.get("axes") or [op["over"]])
        if op.name not in ("tile.reduce", "tile.take") and not op.get("any_order"):
            self.scanned[first if op.name == "tile.fold" else op.result].add(op["over"])

    def look_ahead(self, op: Op) -> None:
        """Tells an operand which of its axes are combined later on, or are cut into parts of which the finest is."""
        if op.name not in ("tile.regroup", "tile.reduce", "math.cast") or op.result not in self.combined:
            return
        x, pairs = op.operands[0], list(zip(*regrouping(op), strict=True)) if op.name == "tile.regroup" else []
        kept = set(x.tile.axes).difference(old.axis for old, _ in pairs)
        self.combined[x] |= self.combined[op.result] & kept
        finest = {
            old.axis for old, new in pairs if old.axis and old.stride == 1 and new.axis in self.combined[op.result]
        }
        if axes := finest | self.scanned.get(op.result, set()) & kept:
            self.scanned[x] |= axes

    def solve(self) -> None:
        mmas = [(op, mma_layouts(op, self.teams[op])) for op in self.ops if op.name == "stage.mma"]
        scans = [op.result for op in self.ops if op.name in ("tile.cumsum", "tile.scan")]
        tables = [op.operands[0] for op in self.ops if op.name == "tile.take" and not is_one_a_row(op)]
        scans += [x for x in tables if x not in self.cheap]
        self.spread([(x, layout) for x in scans if (layout := in_each_warp(x.tile, self.team_of[x]))])
        self.spread([(op.result, result) for op, (result, _) in mmas])
        self.spread([(op.operands[0], left) for op, (result, left) in mmas if left and column_parts(result) == 1])
        for op in self.ops:
            if op.name == "stage.source" and (layout := self.for_gather(op)):
                op.attributes["layout"] = layout
                self.spread([(x, layout.project(x.tile.axes)) for x in op.operands if is_tile(x.type)])
        tiles = [value for op in self.ops for value in op.results if is_tile(value.type)]
        for value in sorted(tiles, key=lambda value: (-value.tile.count, value not in self.accesses)):
            if value not in self.chosen and value not in self.cheap:
                self.spread([(value, self.fresh(value))])

    def spread(self, seeds: list[tuple[Value, Layout]]) -> None:
        queues = [deque(seeds), deque(), deque()]
        while queue := next((queue for queue in queues if queue), None):
            value, layout = queue.popleft()
            if value in self.chosen or value in self.cheap:
                continue
            self.chosen[value] = layout
            for rank, other, derive in self.edges[value]:
                derived = None if other in self.chosen else derive(layout)
                if derived and derived.shape == other.tile.sizes:
                    queues[rank].append((other, derived))

    def fresh(self, value: Value) -> Layout:
        """The layout that suits the first load or store among the tiles of this shape that `value` is tied to."""
        tied, seen = [value], {value}
        for member in tied:
            for _, other, _ in self.edges[member]:
                if other not in seen and other not in self.cheap and other.tile.axes == value.tile.axes:
                    seen.add(other)
                    tied.append(other)
        accesses = [Access.of(op) for member in tied for op in self.accesses.get(member, ())]
        hints = [*(access.unit_axis for access in accesses), *map(self.units.get, tied), value.tile.axes[-1]]
        if not any(hints[:-1]) and not any(x in self.scanned for x in tied) and (layout := self.inherited(tied)):
            return layout
        unit = next(axis for axis in hints if axis)
        runs = [(aligned_elements(x, self.axes), x.tensor.dtype.size) for x in accesses if x.unit_axis == unit]
        whole = [run for run, size in runs if run * size == HOPPER.vector_bytes]  # longer runs would split sectors
        usual = min(HOPPER.vector_bytes // value.dtype.size, 8) if value in self.units else 4
        run = min(whole) if whole else max((run for run, _ in runs), default=usual)
        if any((op := made_by(x, "stage.lookup")) and unit in op.operands[-1].tile.axes for x in tied):
            run = 1  # as each element is read alone, neighbours in a thread would meet bank conflicts
        combined = {axis for x in tied for axis in self.combined.get(x, ())}
        layout = coalesced(value.tile.sizes, unit, run, self.team_of[value], combined)
        for axis in sorted({axis for x in tied for axis in self.scanned.get(x, ())} - {unit}):
            layout = in_runs(layout, axis)
        return layout

    def inherited(self, tied: list[Value]) -> Layout | None:
        """The layout of a tile of their shape that some tiles are built up from, after it has lost an axis."""
        shape, sources, seen = tied[0].tile.shape, list(tied), set(tied)
        for x in sources:
            if x.tile.shape == shape and x in self.chosen:
                return self.chosen[x]
            if (op := x.source) and (is_pointwise(op) or _keeps_layout(op)):
                sources += [y for y in op.operands if is_tile(y.type) and y not in seen]
                seen.update(op.operands)
        return None

    def for_gather(self, source: Op) -> Layout | None:
        """A warp's lanes have a box each for TMA. Otherwise the fillers share out the buffer's lines."""
        access, buffer, team = Access.of(source), source["buffer"], self.teams[source]
        if access.is_box:
            return None
        if "piece" in source.attributes:
            boxes = buffer.shape[0][1] // source["piece"]
            return Layout((Digit(boxes, buffer.shape[0][0], 1), Digit(team // boxes)), ())
        return coalesced(buffer.sizes, buffer.shape[-1][0], aligned_elements(access, self.axes), team)

    def for_access(self, op: Op, value: Value, layout: Layout) -> Layout:
        """`layout`, unless a warp would stride through memory in it, which is worse than a conversion."""
        access, sizes = Access.of(op), value.tile.sizes
        unit, lanes = access.unit_axis, layout.threads[0].axis if layout.threads else None
        if unit is None or lanes is None or min(sizes[unit], sizes[lanes]) < 8:
            return layout
        if fragment_axes(layout):  # a scatter cannot go by TMA, and from here would write half of each sector
            narrow = value.dtype.size == 2 and value.tile.count <= _LARGEST_RESHUFFLED
            if op.results or access.is_box or not narrow:
                return layout
        elif lanes == unit:
            return layout
        return coalesced(sizes, unit, aligned_elements(access, self.axes), layout.thread_count)


class _Assignment:
    """Types each op's results, and gives it operands in the layouts that it needs."""

    def __init__(self, inference: _Inference) -> None:
        self.inference = inference
        self.own = dict(inference.chosen)
        self.versions: dict[tuple[Value, Layout], Value] = {}
        self.added: defaultdict[Value, list[Op]] = defaultdict(list)  # to stand just after the value's definition

    def apply(self, kernel: Op) -> None:
        for op in self.inference.ops:
            if op.name == "stage.load" and op.result in self.own:
                layout = self.inference.for_access(op, op.result, self.own[op.result])
                self.own[op.result] = vectorised(layout, Access.of(op).unit_axis)
            elif op.name == "stage.read" and op.result in self.own:
                self.own[op.result] = vectorised(self.own[op.result], self.inference.units.get(op.result))
            elif op.name == "tile.rename" and op.result in self.own:
                self.own[op.result] = self.natural(op.operands[0]).rename(op["axes"])
            elif _keeps_layout(op):
                self.own |= {x: self.common(op).project(x.tile.axes) for x in op.results if x in self.own}
            for first, *rest in _joined(op) if op.name == "stage.for" else ():
                if first in self.own:
                    self.own[rest[0]] = self.own[first]
        for value, layout in self.own.items():
            value.type = _in_layout(value.tile, layout)
        for op in self.inference.ops:
            if op.name != "tile.yield" and not (op.results and op.result in self.inference.cheap):
                self.supply(op)
        self.place(kernel.body)

    def natural(self, value: Value) -> Layout:
        return self.own.get(value) or self.inference.fresh(value)

    def common(self, op: Op) -> Layout:
        """The layout in which an op along an axis takes all its operands."""
        whole = [x for x in op.operands if x.tile.shape == _widest(op).tile.shape]
        return self.natural(next((x for x in whole if x in self.own), _widest(op)))

    def supply(self, op: Op) -> None:
        def adapt(values: list[Value], layouts: list[Layout | None], first: int = 0) -> None:
            for i, layout in enumerate(layouts, first):
                if is_tile(values[i].type):
                    values[i] = self.version(
                        values[i], (layout or self.natural(values[i])).project(values[i].tile.axes)
                    )

        results = [self.own.get(result) for result in op.results]
        if _keeps_layout(op):
            adapt(op.operands, [self.common(op)] * len(op.operands))
        elif op.name == "tile.take":
            adapt(op.operands, [None, *results * len(op["axes"])])
        elif op.bodies:
            adapt(op.operands, results if op.name == "stage.for" else [], 2)
            for body in op.bodies:
                adapt(body.yielded, results)
        elif op.name == "tile.regroup":
            adapt(op.operands, [regrouped(self.own[op.result], *regrouping(op)[::-1])])
        elif op.name == "stage.source":
            adapt(op.operands, [op.get("layout")] * len(op.operands))
        elif op.name == "stage.scatter":
            adapt(op.operands, [self.natural(op.operands[0])] * len(op.operands))
        elif op.name == "stage.combine":
            adapt(op.operands, [next(iter(results), None) or self.natural(op.operands[-1])] * len(op.operands))
        elif op.name == "stage.wait":
            adapt(op.operands, results)
        elif op.name == "stage.mma":
            adapt(op.operands, [mma_layouts(op, self.inference.teams[op])[1], None, *results][: len(op.operands)])
        elif op.name == "stage.store" and is_tile((value := op.operands[0]).type):
            layout = self.inference.for_access(op, value, self.inference.chosen.get(value) or self.natural(value))
            adapt(op.operands, [layout] * len(op.operands))
        else:
            same = is_pointwise(op) or op.name in ("stage.load", "stage.lookup", "stage.atomic")
            adapt(op.operands, [results[0] if same else None] * len(op.operands))

    def version(self, value: Value, layout: Layout) -> Value:
        if self.own.get(value) == layout:
            return value
        if (value, layout) not in self.versions:
            source = value.source
            op = Op("stage.convert", [value], location=source.location if source else None)
            if source and (value in self.inference.cheap or (source.name == "stage.read" and len(layout.shape) == 1)):
                op.name, op.attributes = source.name, dict(source.attributes)
                theirs = layout.rename(_inverse(source)) if source.name == "tile.rename" else layout
                op.operands = [
                    self.version(x, theirs.project(x.tile.axes)) if is_tile(x.type) else x for x in source.operands
                ]
            self.versions[value, layout] = op.add_result(_in_layout(value.tile, layout), value.name)
            self.added[value].append(op)
        return self.versions[value, layout]

    def place(self, block: Block) -> None:
        ops, block.ops = block.ops, [new for argument in block.arguments for new in self.added.get(argument, ())]
        for op in ops:
            for body in op.bodies:
                self.place(body)
            block.ops += [op, *(new for result in op.results for new in self.added.get(result, ()))]
