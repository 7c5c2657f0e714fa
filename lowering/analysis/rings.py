"""What passes need to know of a ring, and of the takes and puts of its slots."""

from __future__ import annotations

from cutile.grammar.nodes import Op
from cutile.lowering.rewrite import maker
from cutile.lowering.target import BARRIER_BYTES, footprint


def ring_of(op: Op) -> Op:
    return maker(op.operands[0])


def sources_of(op: Op) -> list[Op]:
    return [maker(source) for source in op.operands[1:]]


def delivery_of(source: Op) -> str:
    return str(source.get("delivery", "sync"))


def least_depth(ring: Op) -> int:
    return int(ring.get("depth", ring["least"]))


def slot_bytes(ring: Op) -> int:
    return (sum(map(footprint, ring["buffers"])) + 2 * BARRIER_BYTES) * int(ring.get("owners", 1))
