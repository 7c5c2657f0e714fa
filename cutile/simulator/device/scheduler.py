"""Runs a cluster's warps in a seeded order, lands their copies late, and reports deadlocks and early exits."""

from __future__ import annotations

import functools
import itertools

from cutile.grammar.errors import TileError
from cutile.grammar.phases import misfit
from cutile.simulator.device import clocks
from cutile.simulator.device.warps import Block, Cluster, Wait, Warp
from cutile.simulator.faults import Fault, cited
from cutile.simulator.interpreter import Running

_CHANCE_TO_RUN, _CHANCE_TO_LAND = 0.75, 0.1  # in each round


def run(cluster: Cluster, tasks: dict[Warp, Running]) -> None:
    """In each round, most of the warps that can go on do so, up to their next wait or loop step."""
    waits: dict[Warp, Wait | None] = dict.fromkeys(tasks)
    random, in_flight = cluster.random, cluster.in_flight
    while waits:
        ready = [warp for warp, wait in waits.items() if wait is None or wait.is_over()]
        if not ready and not in_flight:
            raise _deadlock(waits)
        if in_flight and (not ready or random.random() < _CHANCE_TO_LAND):
            in_flight.pop(random.randrange(len(in_flight)))()
        random.shuffle(ready)
        for warp in ready:
            if random.random() < _CHANCE_TO_RUN and ((wait := waits[warp]) is None or wait.is_over()):
                _step(warp, tasks[warp], waits)


def _step(warp: Warp, task: Running, waits: dict[Warp, Wait | None]) -> None:
    try:
        waits[warp] = next(task)
    except TileError as error:
        raise error.at(warp.op.location) from None
    except StopIteration:
        del waits[warp]
        if waits.keys().isdisjoint(warp.block.warps):
            _leave(warp.block)
    except Exception as error:
        raise misfit(warp.op, "simulated", error) from error


def _leave(block: Block) -> None:
    """A block's shared memory goes when its last warp does, so between them they must know that it is out of use."""
    block.has_left = True
    known = functools.reduce(clocks.joined, (warp.publish() for warp in block.warps))
    touches = (touch for touch in block.data_accesses() if touch.mask)
    uses = [(str(touch), touch.op) for touch in touches if not clocks.knows(known, touch.agent, touch.tick)]
    uses += [
        (f"the signal from {warp} ({cited(op)})", op)
        for warp, (tick, op) in block.visits.items()
        if not clocks.knows(known, warp.agent + clocks.PROGRESS, tick)
    ]
    for use, op in uses:
        message = f"block {block.rank} may leave, and lose its shared memory, before the end of\n  {use}"
        raise Fault("early exit", message, "have one of its warps wait for that before it ends", op.location)


def _deadlock(waits: dict[Warp, Wait | None]) -> Fault:
    stuck = [(warp, f"at {cited(warp.op)}\n    for {wait.reason()}") for warp, wait in waits.items() if wait]
    lines = []
    for (_, _, reason), alike in itertools.groupby(stuck, lambda pair: (pair[0].block, pair[0].role, pair[1])):
        first, *others = [warp for warp, _ in alike]
        numbers = [warp.number for warp in (first, *others)]
        unbroken = numbers[-1] - numbers[0] == len(others)
        listed = f"{numbers[0]}-{numbers[-1]}" if unbroken else ", ".join(map(str, numbers))
        lines.append(f"  {first.named(f'warps {listed}')} wait {reason}" if others else f"  {first} waits {reason}")
    return Fault(
        "deadlock",
        "\n".join([f"no warp of cluster {stuck[0][0].cluster.position} can go on, and no copy is on its way", *lines]),
        "supply the arrival or the bytes that one of these lacks, or correct its count",
        stuck[0][0].op.location,
    )
