"""Launches, loops, roles and positions."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import Any

import numpy as np

from cutile.grammar.dtypes import Array
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op
from cutile.lowering.hardware import MOST_THREADS, SHARED_BYTES, WARP
from cutile.simulator.device import scheduler
from cutile.simulator.device.warps import WARPS_IN_GROUP, Cluster, Warp, index, on_device
from cutile.simulator.interpreter import Interpreter, Results, Running, handles

_LARGEST_CLUSTER = 16
_FINAL_OPS = ("hopper.load", "hopper.store", "hopper.barriers")  # a kernel with these is launched to overlap the last


@handles("stage.processors")
def _processors(interpreter: Interpreter, op: Op) -> Results:
    return [index(interpreter.machine.processors)]


@handles("stage.for")
def _for(interpreter: Interpreter, op: Op, start: Array, stop: Array, *initial: Any) -> Running:
    carried: Results = initial
    for counter in range(int(start), int(stop)):
        carried = yield from interpreter.run(op.body, [np.asarray(counter, start.dtype), *carried])
        yield None  # keeps a team's warps near each other, so that few tiles wait to be shared
    return carried


@handles("stage.level")
def _level(host: Interpreter, op: Op, *counts: Array) -> Results:
    """Until there is a launch, one warp does all the work of each tile."""
    launch = Op("stage.launch", attributes={"warps": 1, "cluster": 1, "team": WARP}, location=op.location)
    scalars: dict[Hashable, Results] = {}
    for number, place in enumerate(itertools.product(*(range(int(count)) for count in counts))):
        cluster = Cluster(launch, number, host.machine.seed, scalars)
        (warp,) = _warps(host, cluster, 1)
        scheduler.run(cluster, {warp: warp.run(op.body, [index(position) for position in place])})
    return ()


@handles("stage.launch")
def _launch(host: Interpreter, op: Op, clusters: Array) -> Results:
    """Clusters run one after another. Until its rings have roles, a block is one team."""
    _require_launchable(op)
    names, log = {inner.name for inner in op.body.walk()}, host.machine.log
    count = op["team"] // WARP if "stage.take" in names else op["warps"]
    scalars: dict[Hashable, Results] = {}
    for position in range(int(clusters) if log is None else min(int(clusters), 1)):
        cluster = Cluster(op, position, host.machine.seed, scalars)
        warps = _warps(host, cluster, count)
        for warp in warps:
            warp.may_touch_global = names.isdisjoint(_FINAL_OPS)
            warp.log = None if log is None else log.setdefault(warp, [])
        scheduler.run(cluster, {warp: warp.run(op.body) for warp in warps})
    return ()


def _require_launchable(op: Op) -> None:
    limits = {"warps": (1, MOST_THREADS // WARP), "cluster": (1, _LARGEST_CLUSTER), "shared": (0, SHARED_BYTES)}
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


@on_device("stage.position")
def _position(warp: Warp, op: Op) -> Results:
    positions = {
        "cluster": warp.cluster.position,
        "block": warp.block.rank,
        "warpgroup": warp.number // WARPS_IN_GROUP,
        "warp": warp.number,
    }
    return [index(positions[op["of"]])]
