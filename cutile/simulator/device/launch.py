"""Launches, loops, roles and positions."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cutile.grammar.dtypes import Array
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Block, Op, Value
from cutile.lowering.analysis.uses import ancestry, inputs
from cutile.lowering.target import HOPPER, WARP
from cutile.simulator.device import scheduler
from cutile.simulator.device.parts import require_counters_at_zero
from cutile.simulator.device.warps import WARPS_IN_GROUP, Cluster, Grid, Warp, index, on_device, part_of
from cutile.simulator.interpreter import Interpreter, Results, Running, handles
from cutile.simulator.memory import Tensor

# A kernel with these is launched to overlap the stream's last one.
_FINAL_OPS = ("hopper.load", "hopper.store", "hopper.copy", "hopper.barriers")


@handles("stage.processors")
def _processors(interpreter: Interpreter, op: Op) -> Results:
    return [index(interpreter.machine.processors)]


@handles("stage.for")
def _for(interpreter: Interpreter, op: Op, start: Array, stop: Array, *initial: Any) -> Running:
    carried: Results = initial
    for counter in range(int(start), int(stop)):
        if op.get("until") and carried[0]:
            break
        carried = yield from interpreter.run(op.body, [np.asarray(counter, start.dtype), *carried])
        yield None  # keeps a team's warps near each other, so that few tiles wait to be shared
    return carried


@handles("stage.find")
def _find(interpreter: Interpreter, op: Op, start: Array, stop: Array) -> Running:
    for counter in range(int(start), int(stop)):
        (found,) = yield from interpreter.run(op.body, [np.asarray(counter, start.dtype)])
        if found:
            return [np.asarray(counter, start.dtype)]
    return [np.maximum(start, stop)]


@handles("stage.dimension")
def _dimension(interpreter: Interpreter, op: Op, tensor: Tensor) -> Results:
    return [np.asarray(tensor.array.shape[op["number"]], np.int64)]


def _places(counts: Sequence[Array]) -> Iterator[list[Array]]:
    for place in itertools.product(*(range(int(count)) for count in counts)):
        yield [np.asarray(position, count.dtype) for position, count in zip(place, counts, strict=True)]


@handles("stage.level")
def _level(host: Interpreter, op: Op, *counts: Array) -> Results:
    """Until there is a launch, one warp does all the work of each tile."""
    launch = Op("stage.launch", attributes={"warps": 1, "cluster": 1, "team": WARP}, location=op.location)
    grid = Grid(launch, host.machine.seed)
    for number, place in enumerate(_places(counts)):
        cluster = Cluster(grid, number)
        (warp,) = _warps(host, cluster, 1)
        scheduler.run(cluster, {warp: warp.run(op.body, place)})
    return ()


@on_device("stage.level")
def _inner_level(warp: Warp, op: Op, *counts: Array) -> Running:
    for place in _places(counts):
        yield from warp.run(op.body, place)
    return ()


@handles("stage.launch")
def _launch(host: Interpreter, op: Op, clusters: Array) -> Results:
    """Clusters run one after another, shuffled if they split a walk. Until its rings have roles, a block is a team."""
    _require_launchable(op)
    names, log, grid = {inner.name for inner in op.body.walk()}, host.machine.log, Grid(op, host.machine.seed)
    count = op["team"] // WARP if "stage.take" in names else op["warps"]
    order = list(range(int(clusters) if log is None else min(int(clusters), 1)))
    if not names.isdisjoint(("stage.arrive", "hopper.count")):
        random.Random(grid.seed).shuffle(order)
    for position in order:
        cluster = Cluster(grid, position)
        warps = _warps(host, cluster, count)
        for warp in warps:
            warp.may_touch_global = names.isdisjoint(_FINAL_OPS)
            warp.log = None if log is None else log.setdefault(warp, [])
        scheduler.run(cluster, {warp: warp.run(op.body) for warp in warps})
    if log is None:
        require_counters_at_zero(grid)
    return ()


def _require_launchable(op: Op) -> None:
    limits = {
        "warps": (1, HOPPER.block_threads // WARP),
        "cluster": (1, HOPPER.cluster_blocks),
        "shared": (0, HOPPER.shared_bytes),
    }
    limits["team"] = WARP, op["warps"] * op["cluster"] * WARP
    for name, (least, most) in limits.items():
        if not least <= op.get(name, least) <= most:
            raise TileError(f"this launch has {name}: {op[name]}", f"give it from {least} to {most}", op.location)


def _warps(host: Interpreter, cluster: Cluster, count: int) -> list[Warp]:
    for block in cluster.blocks:
        block.warps = [Warp(host, block, number) for number in range(count)]
    return [warp for block in cluster.blocks for warp in block.warps]


@on_device("stage.roles")
def _roles(warp: Warp, op: Op) -> Running:
    produces = warp.number >= op["consumers"]
    warp.role = "producer" if produces else "consumer"
    if produces:
        warp.team, warp.team_size = (warp.block.rank, warp.role), op["producers"]
        warp.in_team = warp.number - op["consumers"]
    return warp.run(op.bodies[produces])


@on_device("stage.team")
def _team(warp: Warp, op: Op) -> Running:
    """Where each thread is a team, a warp's lanes run one after another."""
    if op["threads"] != 1 and (op["threads"] < WARP or op["threads"] % WARP):
        raise TileError(f"this team has {op['threads']} threads", "give it one thread, or whole warps")
    outer, size = (warp.team, warp.team_size, warp.in_team, warp.lane), max(op["threads"] // WARP, 1)
    warp.team_size, warp.in_team = size, warp.number % size
    body = part_of(warp.cluster, op, lambda: Block(ops=[*_by_thread(op, warp.launch), *op.body.ops]))
    for lane in range(WARP) if op["threads"] == 1 else [None]:
        warp.team, warp.lane = (warp.block.rank, size, warp.number // size, lane), lane
        results = yield from warp.run(body)
    warp.team, warp.team_size, warp.in_team, warp.lane = outer
    return results


def _by_thread(team: Op, launch: Op) -> list[Op]:
    """The ops before a team that work out, for it, what depends on a thread's position."""
    needed, found, varying = ancestry(inputs(team)), [], set[Value]()
    for op in itertools.takewhile(lambda op: op is not team, launch.body.walk()):
        varies = op.get("of") == "thread" or not varying.isdisjoint(op.operands)
        if varies and not needed.isdisjoint(op.results):
            found.append(op)
            varying.update(op.results)
    return found


@on_device("stage.position")
def _position(warp: Warp, op: Op) -> Results:
    positions = {
        "cluster": warp.cluster.position,
        "block": warp.block.rank,
        "warpgroup": warp.number // WARPS_IN_GROUP,
        "warp": warp.number,
        "thread": warp.number * WARP + (warp.lane or 0),
    }
    return [index(positions[op["of"]])]
