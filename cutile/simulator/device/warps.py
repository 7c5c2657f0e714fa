"""The threads of control on the device: warps, in blocks, in a cluster; and the table of what each op does to them."""

from __future__ import annotations

import functools
import random
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from cutile.grammar.dtypes import Array
from cutile.grammar.nodes import Op, Value
from cutile.lowering.target import WARP, WARPGROUP
from cutile.simulator.device import clocks
from cutile.simulator.device.clocks import Clock
from cutile.simulator.device.places import Part
from cutile.simulator.device.shared import Buffer, Means, Memory, Touch
from cutile.simulator.faults import Fault, cited
from cutile.simulator.interpreter import HANDLERS, Handler, Interpreter, Results, Running, by_meaning, handles

WARPS_IN_GROUP = WARPGROUP // WARP
DEVICE_HANDLERS: dict[str, Handler] = {}

# These may be given a product that is still running.
_HAND_ON = {"stage.for", "tile.yield", "stage.wait", "hopper.wgmma_wait", "stage.mma", "hopper.wgmma"}
_MOST_SCALARS = 2**16

Item = TypeVar("Item")


# Registers `handler(warp, op, *operands)`, which each warp runs at the op. To block, it yields a `Wait`.
on_device = functools.partial(handles, table=DEVICE_HANDLERS)


@functools.lru_cache(maxsize=1024)
def index(number: int) -> Array:
    return np.asarray(number, np.int32)


class Wait(NamedTuple):
    is_over: Callable[[], bool]
    reason: Callable[[], str]


class Product(NamedTuple):
    """The result of a warpgroup's `number`th product, which may be unfinished."""

    array: Array
    number: int
    op: Op


class Event(NamedTuple):
    """An entry in a warp's log. One that awaits a `key` follows all the others that have that key."""

    kind: Literal["work", "signal", "await", "fill", "multiply", "drain"]
    op: Op
    key: Hashable = None
    buffers: tuple[Buffer, ...] = ()
    bytes: int = 0


@dataclass
class Groups:
    """A warp's asynchronous copies of one kind. They land in order, and no sooner than something waits for them."""

    issued: int = 0
    landed: int = 0
    landings: deque[Callable[[], None]] = field(default_factory=deque)
    commits: list[int] = field(default_factory=list)

    def start(self, landing: Callable[[], None]) -> int:
        self.landings.append(landing)
        self.issued += 1
        return self.issued

    def land(self, count: int) -> None:
        while self.landed < count:
            self.landings.popleft()()
            self.landed += 1

    def wait(self, pending: int) -> None:
        self.land(self.commits[-1 - pending] if len(self.commits) > pending else 0)


@dataclass
class Tally:
    """A counter of a split walk that is not at zero, and the stores that those who came to it have published."""

    op: Op
    parts: int
    count: int = 0
    stores: set[int] = field(default_factory=set)


@dataclass
class Grid:
    """What a launch's clusters share. `stores` describes those to the workspace, which are numbered from 1."""

    launch: Op
    seed: int
    scalars: dict[Hashable, Results] = field(default_factory=dict)
    tallies: dict[int, Tally] = field(default_factory=dict)
    stores: list[str] = field(default_factory=list)


class Cluster:
    def __init__(self, grid: Grid, position: int) -> None:
        self.grid, self.position, launch = grid, position, grid.launch
        self.random = random.Random(f"{grid.seed} {position}")
        self.blocks = [Block(self, rank) for rank in range(launch["cluster"])]
        self.warp_count: int = launch["cluster"] * launch["warps"]
        self.agents: int = self.warp_count * clocks.AGENTS_OF_WARP
        self.in_flight: list[Callable[[], None]] = []  # what lands at a time of the scheduler's choosing
        self.parts: dict[Hashable, Any] = {}  # what its blocks share, by a key of the op that makes each
        self.tiles: dict[Hashable, list[Any]] = {}

    def new_agent(self) -> int:
        self.agents += 1
        return self.agents - 1


class Block:
    def __init__(self, cluster: Cluster, rank: int) -> None:
        self.cluster, self.rank, self.has_left = cluster, rank, False
        self.warps: list[Warp] = []
        self.spaces: dict[Hashable, Memory] = {}
        self.parts: dict[Hashable, Any] = {}  # its barriers, rings and tensor cores
        self.visits: dict[Warp, tuple[int, Op]] = {}  # the last from each warp of another block

    def memory(self, buffer: Buffer) -> Memory:
        if buffer.space not in self.spaces:
            self.spaces[buffer.space] = Memory(buffer.space_bytes)
        return self.spaces[buffer.space]

    def data_accesses(self) -> Iterator[Touch]:
        """The accesses so far to this block's shared memory, other than the setting up of mbarriers."""
        touches = (touch for space in self.spaces.values() for span in space.touches.values() for touch in span)
        return (touch for touch in touches if touch.means != "mbarrier")


def part_of(owner: Block | Cluster, key: Hashable, make: Callable[[], Item]) -> Item:
    """Something that warps share, made by the first that needs it."""
    if key not in owner.parts:
        owner.parts[key] = make()
    found: Item = owner.parts[key]
    return found


class Warp(Interpreter):
    """A warp has whole tiles, which are right at least in the places that its layout gives it.

    `known` is what all its lanes know. They learn of each other's accesses only when they meet. One elected lane
    starts TMA's copies and arrives for the warp, and only that lane knows when its stores have been read.
    """

    def __init__(self, host: Interpreter, block: Block, number: int) -> None:
        super().__init__(host.axes, host.extents, host.machine, dict(host.values))
        self.block, self.cluster, self.number, self.role = block, block.cluster, number, ""
        self.op = self.launch = self.cluster.grid.launch
        in_cluster = block.rank * self.launch["warps"] + number
        self.agent: int = in_cluster * clocks.AGENTS_OF_WARP
        self.team_size: int = self.launch["team"] // WARP
        self.spans_blocks: bool = self.team_size > self.launch["warps"]
        self.in_team: int = (in_cluster if self.spans_blocks else number) % self.team_size
        self.team: Hashable = in_cluster - self.in_team  # names the warps that compute the same tiles
        self.lane: int | None = None  # the one that runs, where each thread is a team
        self.parked: set[int] = set()  # the stores to the workspace that its last count has shown it
        self.known, self.tick, self.fenced_tick = clocks.START, 1, 0
        self.stores, self.copies = Groups(), Groups()
        self.products = self.finished_products = 0
        self.lent: dict[Value, Product] = {}  # registers that a product reads
        self.runs: Counter[Op] = Counter()
        self.may_touch_global = True
        self.log: list[Event] | None = None

    def __str__(self) -> str:
        return self.named(f"warp {self.number}")

    def named(self, noun: str) -> str:
        block = f" of block {self.block.rank}" if len(self.cluster.blocks) > 1 else ""
        return f"{self.role} {noun}{block}".lstrip()

    def note(self, kind: Any, key: Hashable = None, buffers: tuple[Buffer, ...] = (), bytes: int = 0) -> None:
        if self.log is not None:
            self.log.append(Event(kind, self.op, key, buffers, bytes))

    def execute(self, op: Op, operands: list[Any]) -> Results | Running:
        self.op = op
        self.machine.reached.add(op)
        if self.products and op.name not in _HAND_ON:
            operands = [self.finished(x) if type(x) is Product else x for x in operands]
        handler = DEVICE_HANDLERS.get(op.name) or HANDLERS.get(op.name, _pure)
        return handler(self, op, *operands)

    def define(self, names: Sequence[Value], results: Iterable[Any]) -> None:
        for name in names if self.lent else ():
            if name in self.lent and self.lent[name].number > self.finished_products:
                raise Fault(
                    "missing wait",
                    f"{self} overwrites the registers of {name.name or 'a tile'} while "
                    f"{cited(self.lent[name].op)} may still read them",
                    "let a wgmma_wait cover the product first",
                )
        self.values.update(zip(names, results, strict=True))

    def finished(self, operand: Any) -> Any:
        if not isinstance(operand, Product):
            return operand
        if operand.number > self.finished_products:
            raise Fault(
                "missing wait",
                f"in {self}, {self.op.name} uses the result of {cited(operand.op)}, which may still be running",
                "let a wgmma_wait cover the product first",
            )
        return operand.array

    def once(self, inputs: Sequence[Any], compute: Callable[[], Item]) -> Item:
        """`compute()`, or what another warp of the team got from this run of the op, if it had the same inputs."""
        if self.team_size == 1:
            return compute()
        self.runs[self.op] = run = self.runs[self.op] + 1
        key, tiles = (self.team, self.op, run), self.cluster.tiles
        inputs = [x if type(x) is bytes or x.ndim else x.tobytes() for x in inputs]
        left, earlier, result = tiles.pop(key, None) or (self.team_size, None, None)
        same = earlier is not None and all(
            x is y or (type(x) is bytes and x == y) for x, y in zip(inputs, earlier, strict=True)
        )
        if not same:
            result = compute()
        if left > 1:
            tiles[key] = [left - 1, inputs, result]
        return result  # type: ignore[return-value]

    def elected_clock(self) -> Clock:
        return clocks.raised(self.known, self._elected_ticks())

    def _elected_ticks(self) -> dict[int, int]:
        return {self.agent + clocks.PROGRESS: self.tick, self.agent + clocks.STORES: self.stores.landed}

    def publish(self, all_lanes: bool = True) -> Clock:
        """What one who hears from all the lanes, or from the elected one, comes to know."""
        ticks = self._elected_ticks()
        if all_lanes:
            ticks |= {self.agent + clocks.LANES: self.tick, self.agent + clocks.FENCED_LANES: self.fenced_tick}
        self.tick += 1
        return clocks.raised(self.known, ticks)

    def learn(self, clock: Clock) -> None:
        self.known = clocks.joined(self.known, clock)

    def converge(self) -> None:
        """The lanes meet."""
        self.known = self.publish()

    def follows(self, other: Warp, tick: int) -> bool:
        return other is self or clocks.knows(self.known, other.agent + clocks.PROGRESS, tick)

    def fence(self) -> None:
        self.known, self.fenced_tick = clocks.fenced(self.known, self.cluster.warp_count), self.tick
        self.tick += 1

    def visit(self, rank: int) -> Block:
        """A block of the cluster whose shared memory this warp is about to use."""
        if not 0 <= rank < len(self.cluster.blocks):
            message = f"{self} reaches block {rank} of a cluster of {len(self.cluster.blocks)}"
            raise Fault("out of bounds", message, "name only the cluster's blocks")
        block = self.cluster.blocks[rank]
        if block is self.block:
            return block
        if block.has_left:
            message = f"{self} uses the shared memory of block {rank}, which has left"
            raise Fault("early exit", message, "have each block wait for the others' last signals before it ends")
        if not any(self.follows(warp, 1) for warp in block.warps):
            message = f"{self} uses the shared memory of block {rank}, which may not have started"
            raise Fault("race", message, "put a hopper.sync of the cluster first")
        return block

    def touch(
        self,
        buffer: Buffer,
        part: Part,
        *,
        writes: bool,
        means: Means = "threads",
        until: tuple[int, int] | None = None,
        block: Block | None = None,
    ) -> Touch:
        """Checks and records an access. An asynchronous one lasts `until` some agent reaches some tick."""
        agent, tick = until or (self.agent + clocks.LANES, self.tick)
        touch = Touch(self.op, str(self), means, writes, agent, tick, buffer, part, self.lane)
        (block or self.block).memory(buffer).touch(touch, self.elected_clock() if means == "TMA" else self.known)
        return touch

    def write(self, buffer: Buffer, part: Part, values: Array, block: Block | None = None) -> None:
        self.touch(buffer, part, writes=True, block=block)
        (block or self.block).memory(buffer).put(buffer, part, values)


def _pure(warp: Warp, op: Op, *operands: Any) -> Results:
    """An op with a declared meaning. Most are on scalars, which many warps and steps work out alike."""
    if not op.results or not hasattr(op.result.type, "shape"):
        return by_meaning(warp, op, *operands)
    if op.result.tile.shape or any(x.ndim for x in operands):
        warp.note("work")
        return warp.once(operands, lambda: by_meaning(warp, op, *operands))
    key, scalars = (op, *[x.tobytes() for x in operands]), warp.cluster.grid.scalars
    if key not in scalars:
        if len(scalars) >= _MOST_SCALARS:
            scalars.clear()
        scalars[key] = by_meaning(warp, op, *operands)
    return scalars[key]
