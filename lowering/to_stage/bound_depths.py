"""Says how few and how many slots each ring may have. Pipelining relies on the least, and allocation picks the depth.

    ring = stage.ring [buffers: [...]]      ->      ring = stage.ring [buffers: [...], least: 2, most: 8]

A producer runs as far ahead as the slots let it, so its rings can take whatever memory is left. With no producer the
loop itself looks ahead by a fixed distance, and the two bounds are equal. So they are where the user sets a depth.
"""

from __future__ import annotations

from cutile.grammar.nodes import Op, resolved_of
from cutile.lowering.analysis.ir import enclosing, find
from cutile.lowering.analysis.rings import buffer_bytes, ring_of, slot_bytes
from cutile.lowering.target import HOPPER

_DEEPEST = 8
_BYTES_IN_FLIGHT = 96 * 1024  # that a ring of small slots deepens to, to cover the latency of memory


def bound_depths(kernel: Op) -> Op:
    paths, takes = enclosing(kernel), {ring_of(take): take for take in find(kernel, "stage.take")}
    walks = {ring: [op for op in paths[take] if op.name == "stage.for"][-1:] for ring, take in takes.items()}
    is_walked = any(walks.values())
    asked = {
        ring: (walk[0].get("depth") if walk else None) or (kernel.get("depth") if walk or not is_walked else None)
        for ring, walk in walks.items()
    }
    usual = {ring: asked[ring] or (2 if walk else 1) for ring, walk in walks.items()}
    fits = sum(depth * buffer_bytes(ring) for ring, depth in usual.items()) <= HOPPER.shared_bytes
    room = HOPPER.shared_bytes // 2 // max(sum(map(slot_bytes, takes)), 1)
    for ring, take in takes.items():
        least = usual[ring] if fits else 1
        most = min(max(_DEEPEST, _BYTES_IN_FLIGHT // buffer_bytes(ring)), 2 * _DEEPEST) if walks[ring] else 2
        if asked[ring]:
            least = most = usual[ring]
        elif not resolved_of(kernel).producer:
            deepest = 1 if paths[take][-1].name != "stage.for" else 4 if ring["meeting"] == "barrier" else 2
            least = most = min(max(room, 3 if room > 1 else least), deepest)
        ring.attributes |= {"least": least, "most": most}
    return kernel
