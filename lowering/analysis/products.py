"""How the products of a loop's step hang together, and with those of the next step."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import BufferType
from cutile.lowering.analysis.ir import find, made_by
from cutile.lowering.analysis.rings import ring_of, unviewed
from cutile.lowering.analysis.uses import ancestry, users, wait_for


def products(ops: Iterable[Op]) -> list[Op]:
    return [op for op in ops if op.name == "stage.mma"]


def waits_for_each(ops: list[Op]) -> bool:
    """Whether some ops have products, and wait for each at once. So they do until they are scheduled."""
    pairs = [(x, y) for x, y in itertools.pairwise(ops) if y.name == "stage.wait" and y["pending"] == 0]
    awaited = [x for x, y in pairs if x.results == y.operands]
    return bool(awaited) and awaited == products(ops) and len(pairs) == sum(op.name == "stage.wait" for op in ops)


def is_straight(loop: Op) -> bool:
    """Whether an op is a loop whose every step runs all its products, and waits for each at once."""
    ops = loop.body.ops if loop.name == "stage.for" else []
    return waits_for_each(ops) and products(ops) == find(loop, "stage.mma")


def is_crowded(step: Iterable[Op]) -> bool:
    """Whether a step has so many products that their tiles leave few registers for anything else."""
    return sum(op.name in ("tile.dot", "stage.mma") for op in step) > 3


def is_long(step: Iterable[Op]) -> bool:
    """Whether a step has so many products that what an early one needs should not be kept for a late one."""
    return len(products(step)) > 5


def ends_with_none_in_flight(ops: list[Op]) -> bool:
    """Whether some ops have products, and wait for them all in the end."""
    return [op.get("pending") for op in ops if op.name in ("stage.mma", "stage.wait")][-1:] == [0]


def slot_of(buffer: Value) -> Op | None:
    """The op that gave a buffer, if that is part of a ring's slot."""
    is_buffer = isinstance(buffer.type, BufferType)
    return made_by(unviewed(buffer), "stage.take", "stage.acquire", "stage.reacquire") if is_buffer else None


def rings_read(mmas: Iterable[Op], loop: Op) -> list[Op]:
    """The rings of which some products read a slot in each step."""
    slots = [slot for mma in mmas for x in mma.operands[:2] if (slot := slot_of(x)) and slot in loop.body.ops]
    return list(dict.fromkeys(map(ring_of, slots)))


def running_sums(loop: Op) -> dict[Op, bool]:
    """The products that add into a carried sum which the rest of the step does not need.

    Each comes with whether only products touch that sum, so that the next step need not wait for it either.
    """
    ops, uses, found = loop.body.ops, users(loop), dict[Op, bool]()
    adding = {mma.operands[2]: mma for mma in products(ops) if mma.operands[2:]}
    awaited = {wait_for(mma, ops).result: mma for mma in adding.values()}
    for carried, total in zip(loop.body.arguments[1:], loop.body.yielded, strict=True):
        chain = []
        while total in awaited and len(uses[total]) == 1:
            chain.append(awaited[total])
            total = chain[-1].operands[2]
        if chain and carried in ancestry([total]):
            found |= dict.fromkeys(chain, total is carried and len(uses[total]) == 1)
    return found


def only_accumulates(loop: Op) -> bool:
    """Whether a loop's products read only rings, and pass their sums only to each other."""
    sums = running_sums(loop) if is_straight(loop) else {}
    return bool(sums) and all(sums.get(mma) and all(map(slot_of, mma.operands[:2])) for mma in products(loop.body.ops))
