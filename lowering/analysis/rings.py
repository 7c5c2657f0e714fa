"""What passes need to know of a ring, and of the takes and puts of its slots."""

from __future__ import annotations

from cutile.grammar.nodes import Op, Value
from cutile.lowering.analysis.ir import find, made_by, maker
from cutile.lowering.analysis.uses import users
from cutile.lowering.target import HOPPER, footprint


def ring_of(op: Op) -> Op:
    return maker(op.operands[0])


def unviewed(buffer: Value) -> Value:
    view = made_by(buffer, "stage.view")
    return view.operands[0] if view else buffer


def sources_of(op: Op) -> list[Op]:
    return [maker(source) for source in op.operands[1:]]


def delivery_of(source: Op) -> str:
    return str(source.get("delivery", "sync"))


def least_depth(ring: Op) -> int:
    return int(ring.get("depth") or ring["least"])


def buffer_bytes(ring: Op) -> int:
    return sum(map(footprint, ring["buffers"]))


def slot_bytes(ring: Op) -> int:
    """With its mbarriers, for all its owners."""
    return (buffer_bytes(ring) + 2 * HOPPER.barrier_bytes) * int(ring.get("owners", 1))


def only_accumulates(loop: Op) -> bool:
    """Whether a loop's products read only rings, and pass their sums only to each other."""
    mmas = find(loop, "stage.mma") if loop.name == "stage.for" else []
    if not mmas or len(find(loop, "stage.wait")) != len(mmas) or any(op.bodies for op in loop.body.ops):
        return False
    if not all(made_by(unviewed(operand), "stage.take") for mma in mmas for operand in mma.operands[:2]):
        return False
    uses, reached = users(loop), 0
    for total, yielded in zip(loop.body.arguments[1:], loop.body.yielded, strict=True):
        links = []
        while len(uses[total]) == 1 and (mma := uses[total][0]).name == "stage.mma":
            links.append(mma)
            total = uses[mma.result][0].result
        if links and total is yielded and len(uses[total]) == 1 and len({mma["rows"] for mma in links}) == 1:
            reached += len(links)
    return reached == len(mmas)
