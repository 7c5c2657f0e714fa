"""What passes need to know of a ring, and of the takes and puts of its slots."""

from __future__ import annotations

from cutile.grammar.nodes import Op, Value
from cutile.lowering.analysis.ir import made_by, maker
from cutile.lowering.target import HOPPER, footprint


def ring_of(op: Op) -> Op:
    return maker(op.operands[0])


def unviewed(buffer: Value) -> Value:
    view = made_by(buffer, "stage.view")
    return unviewed(view.operands[0]) if view else buffer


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
