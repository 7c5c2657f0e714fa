"""Reads what a kernel does off its IR, once its products, rings and schedule are settled and before it is pipelined."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from cutile.grammar.declare import PHASES
from cutile.grammar.dialects.stage import Access
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op, Value, resolved_of, schedule_of
from cutile.grammar.phases import phase_of
from cutile.grammar.types import Projection, TensorType
from cutile.lowering.analysis.grid import Grid
from cutile.lowering.analysis.ir import find, made_by, within
from cutile.lowering.analysis.products import only_accumulates
from cutile.lowering.analysis.rings import slot_bytes
from cutile.lowering.analysis.uses import ancestry
from cutile.lowering.cost.demands import demands_of
from cutile.lowering.cost.scalars import Numbers, Scalars
from cutile.lowering.cost.work import Axes, Demand, Phase, Transfer, Work
from cutile.lowering.pipeline import lower

_ACCESSES = ("stage.source", "stage.load", "stage.store")
_MOST_SAMPLED = 1024  # tiles whose steps are counted
_STEPS_UNTIL = 16  # a guess, for a loop that moves no tiles and ends on a condition


def can_profile(kernel: Op) -> bool:
    return PHASES.index(phase_of(kernel)) <= PHASES.index("buffers") and "resolved" not in kernel.attributes


def largest_rings_depth(kernel: Op) -> int:
    """The slots that the ring of most bytes gets in the end, or 0 if lowering refuses the kernel."""
    rings: list[Op] = []
    with suppress(TileError):
        lower(kernel, after=lambda name, ir: rings.extend(find(ir, "stage.ring") if name == "allocate_shared" else ()))
        return max([(ring["depth"] * slot_bytes(ring), ring["depth"]) for ring in rings], default=(0, 0))[1]
    return 0


@dataclass
class _Body:
    """The ops that run equally often: those of the `number`th block of an `owner`, and apart from them those inside."""

    owner: Op
    number: int
    phase: Op | None
    demands: list[Demand] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    inner: list[_Body] = field(default_factory=list)


class Profile:
    """All that does not depend on a call. A loop that moves tiles is a phase. Any other joins the one around it."""

    def __init__(self, kernel: Op) -> None:
        self.kernel = lower(lower(kernel, "buffers"), passes=["resolve_schedule"])
        self.grid = Grid(self.kernel)
        self.unsplit = (
            1 if any("split" in op.attributes for op in within(kernel)) else None
        )  # if a split comes to nothing
        self.sizes: dict[str, int] = {}
        self.along: dict[Op | None, Axes] = {None: frozenset()}
        cluster, axes = dict(resolved_of(self.kernel).cluster), self.grid.axes
        self.multicast = {
            x: self.grid.shared_along(x, {x: 2} | cluster) for x in axes if not self.grid.why_no_cluster(x)
        }
        self.root = self._read(self.grid.level, 0, None)
        loops = [loop for loop in self.along if loop and not only_accumulates(loop)]
        self.waits: dict[Op | None, int] = {loop: sum(op.name == "stage.mma" for op in loop.body.ops) for loop in loops}
        self.control = self.grid.varying(x for loop in find(self.grid.level, "stage.for") for x in loop.operands[:2])
        walks = [loop for loop in self.along if loop and loop.results and _is_outermost(self.grid.paths[loop])]
        self.walk = next((x for x in walks if any(made_by(y, "stage.share") for y in ancestry(x.operands[:2]))), None)
        self.walk = self.walk or next(iter(walks), None)

    def _read(self, owner: Op, number: int, phase: Op | None) -> _Body:
        if owner.name == "stage.for" and (moves := [op for op in find(owner, *_ACCESSES) if _tile_sizes(op)]):
            phase, self.along[owner] = owner, self._walked_axes(owner, moves)
        body, alike = _Body(owner, number, phase), defaultdict(list)
        for op in owner.bodies[number].ops:
            body.inner += [self._read(op, i, phase) for i in range(len(op.bodies))]
            if op.name in _ACCESSES:
                body.transfers += self._transfers(op)
            elif not op.bodies:
                for demand in demands_of(op):
                    alike[demand.unit, demand.axes].append(demand)
            for value in op.results if op.name == "stage.mma" else ():
                self.sizes |= value.tile.sizes
        for demands in alike.values():
            body.demands.append(max(demands, key=lambda x: x.cycles)._replace(cycles=sum(x.cycles for x in demands)))
        return body

    def _walked_axes(self, loop: Op, moves: Iterable[Op]) -> Axes:
        """The axes of tiles along which the loop's counter moves them."""
        found: set[str | None] = set()
        for access in map(Access.of, moves):
            for axis, index in zip(access.axes, access.indices, strict=True):
                if loop.body.arguments[0] in ancestry([index]):
                    found.update([axis], index.tile.axes)
        return frozenset(axis for axis in found if axis and axis not in self.grid.axes)

    def _transfers(self, op: Op) -> list[Transfer]:
        access, sizes = Access.of(op), _tile_sizes(op)
        if made_by(access.tensor, "stage.workspace"):
            return []
        self.sizes = sizes | self.sizes
        way = op.get("delivery") or op.name.removeprefix("stage.")
        way = "gather" if way == "async" and not access.is_box else way
        size, varies = math.prod(sizes.values()) * access.tensor.dtype.size, frozenset(self.grid.varying(op.operands))
        multicast = frozenset(axis for axis, sources in self.multicast.items() if op in sources)
        return [Transfer(op, access.tensor.name, way, size, frozenset(sizes), varies, multicast)]

    def work(self, extents: Mapping[str, int], arguments: Sequence[object] = ()) -> Work:
        """For a call. Of its `arguments`, the integers and any NumPy arrays help to count the steps of loops."""
        pairs = zip(self.kernel.body.arguments, arguments, strict=False)
        call = _Call(self, Scalars(extents, {x: given for x, given in pairs if isinstance(given, int | np.ndarray)}))
        with np.errstate(all="ignore"):
            grid = call.sample()
            call.count(self.root, np.ones(call.samples))
        walk, mmas = self.walk, find(self.kernel, "stage.mma")
        state = [(x.tile.count * x.dtype.size, frozenset(x.tile.axes)) for x in (walk.results if walk else ())]
        split = next((share.get("split") for share in find(self.kernel, "stage.share")), self.unsplit)
        run, runs = self.grid.run, None
        if run:
            runs = run["axis"], extents[run.operands[0].tensor.axes[0]]
            grid[run["axis"]] = -(-extents[run["axis"]] // run["size"])
        return Work(
            grid,
            self.sizes,
            extents,
            tuple(call.phase(loop) for loop, steps in call.steps.items() if steps.any()),
            walk,
            split,
            tuple(state),
            max(mmas, key=lambda mma: mma.result.tile.sizes[mma["rows"]])["rows"] if mmas else None,
            bool(walk and len(self.along) == 2 and only_accumulates(walk)),
            schedule_of(self.kernel),
            resolved_of(self.kernel),
            call.guessed,
            self.grid.level.location,
            runs,
        )


class _Call:
    """Counts how often each body runs in a sample of the tiles."""

    def __init__(self, profile: Profile, scalars: Scalars) -> None:
        self.profile, self.scalars, self.samples, self.guessed = profile, scalars, 1, False
        self.steps: dict[Op | None, Numbers] = {}
        self.bodies: dict[Op | None, list[tuple[_Body, float]]] = defaultdict(list)

    def sample(self) -> dict[str, int]:
        """Spreads the sample along the axes that loops' bounds depend on. Returns the tiles along each axis."""
        grid, control = self.profile.grid, self.profile.control
        counts = {axis: self.known(count, 1) for axis, count in zip(grid.axes, grid.level.operands, strict=True)}
        most = round(_MOST_SAMPLED ** (1 / max(len(control), 1)))
        lines = [np.linspace(0, counts[x] - 1, min(counts[x], most) or 1).round().astype(np.int64) for x in control]
        places = dict(zip(control, map(np.ravel, np.meshgrid(*lines)), strict=True))
        self.scalars.known |= {position: places.get(axis, 0) for axis, position in grid.positions.items()}
        self.samples = math.prod(map(len, lines))
        return {axis: int(count) for axis, count in counts.items()}

    def known(self, value: Value, otherwise: Numbers) -> Numbers:
        found = self.scalars[value]
        return otherwise if found is None else found

    def count(self, body: _Body, times: Numbers) -> None:
        self.steps.setdefault(body.phase, times)
        self.bodies[body.phase].append((body, float(times.mean())))
        for inner in body.inner:
            self.count(inner, times * self.repeats(inner))

    def repeats(self, body: _Body) -> Numbers:
        """How often a body runs for each time that its owner does. A counter is taken at the middle of its range."""
        op = body.owner
        if op.name == "tile.if":
            return self.known(op.operands[0], True) != bool(body.number)
        if op.name == "stage.level":
            counts = [self.known(count, 1) for count in op.operands]
            self.scalars.known |= {x: count // 2 for x, count in zip(op.body.arguments, counts, strict=True)}
            return math.prod(count * 1.0 for count in counts)
        if op.name != "stage.for":
            return 1
        start, stop = (self.scalars[bound] for bound in op.operands[:2])
        if start is None or stop is None:
            along, extents = self.profile.along.get(op, ()), self.scalars.extents
            self.guessed |= op in self.profile.along
            return math.prod(-(-extents.get(axis, 1) // self.profile.sizes.get(axis, 1)) for axis in along)
        self.scalars.known[op.body.arguments[0]] = (start + stop) // 2
        self.guessed |= bool(op.get("until"))
        return np.clip(stop - start, 0, _STEPS_UNTIL if op.get("until") and not self.profile.along.get(op) else None)

    def bytes_of(self, tensor: TensorType) -> int:
        return math.prod(lengths_of(tensor, self.scalars.extents)) * tensor.dtype.size

    def phase(self, loop: Op | None) -> Phase:
        steps = float(self.steps[loop].mean())
        bodies = [(body, times / steps) for body, times in self.bodies[loop] if times]
        demands = [x._replace(cycles=x.cycles * share) for body, share in bodies for x in body.demands]
        transfers = [
            x._replace(bytes=x.bytes * share, footprint=self.bytes_of(Access.of(x.op).tensor.tensor))
            for body, share in bodies
            for x in body.transfers
        ]
        along, waits = self.profile.along[loop], self.profile.waits.get(loop, 0)
        return Phase(loop, along, steps, float(self.steps[loop].max()), waits, tuple(demands), tuple(transfers))


def _tile_sizes(access: Op) -> dict[str, int]:
    if access.name == "stage.source":
        return dict(access["buffer"].sizes)
    return (access.operands[0] if access.name == "stage.store" else access.result).tile.sizes


def _is_outermost(path: Sequence[Op]) -> bool:
    return all(op.name == "tile.if" for op in path[1:])


def lengths_of(tensor: TensorType, extents: Mapping[str, int]) -> list[int]:
    """A projected dimension counts as long as its indices reach."""

    def reach(dim: Projection) -> int:
        return 1 + sum(abs(factor) * (extents.get(axis, 1) - 1) for axis, factor in dim.terms) // dim.divisor

    return [extents[dim] if isinstance(dim, str) else reach(dim) for dim in tensor.dims]
