"""The passes in their order, and the driver that runs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op
from cutile.lowering.rewrite import find
from cutile.lowering.to_buffers.dot_to_fma import dot_to_fma
from cutile.lowering.to_buffers.dot_to_mma import dot_to_mma
from cutile.lowering.to_buffers.fast_math import fast_math
from cutile.lowering.to_buffers.insert_syncs import insert_syncs
from cutile.lowering.to_buffers.lower_unpack import lower_unpack
from cutile.lowering.to_buffers.multibuffer import multibuffer
from cutile.lowering.to_buffers.promote_to_shared import promote_to_shared
from cutile.lowering.to_buffers.stage_halos import stage_halos
from cutile.lowering.to_buffers.widen_arithmetic import widen_arithmetic
from cutile.lowering.to_hopper.allocate_shared import allocate_shared
from cutile.lowering.to_hopper.fuse_pointwise import fuse_pointwise
from cutile.lowering.to_hopper.lower_barriers import lower_barriers
from cutile.lowering.to_hopper.select_instructions import select_instructions
from cutile.lowering.to_hopper.tma_store import tma_store
from cutile.lowering.to_layout.infer_layouts import infer_layouts
from cutile.lowering.to_layout.lower_cross_thread import lower_cross_thread
from cutile.lowering.to_layout.lower_scan import lower_scan
from cutile.lowering.to_layout.sink_reductions import sink_reductions
from cutile.lowering.to_loops.eliminate_masks import eliminate_masks
from cutile.lowering.to_loops.legalize_dot import legalize_dot
from cutile.lowering.to_loops.lower_regions import lower_regions
from cutile.lowering.to_loops.lower_slices import lower_slices
from cutile.lowering.to_loops.narrow_indices import narrow_indices, saturate_indices
from cutile.lowering.to_loops.pad_tiles import pad_tiles
from cutile.lowering.to_loops.simplify_gathers import dedupe_loads, gathers_to_boxes
from cutile.lowering.to_loops.split_reduction import split_reduction
from cutile.lowering.to_stage.async_accumulate import async_accumulate
from cutile.lowering.to_stage.distribute_tiles import distribute_tiles
from cutile.lowering.to_stage.overlap_products import overlap_products
from cutile.lowering.to_stage.peel_masked_steps import peel_masked_steps
from cutile.lowering.to_stage.prefetch import prefetch
from cutile.lowering.to_stage.resolve_schedule import resolve_schedule
from cutile.lowering.to_stage.warp_specialize import warp_specialize
from cutile.lowering.transforms.canonicalize import canonicalize
from cutile.lowering.transforms.licm import licm

Pass = Callable[[Op], Op]

# fmt: off
_TO_STAGE: list[Pass] = [
    narrow_indices, lower_regions, canonicalize, gathers_to_boxes, saturate_indices, canonicalize, split_reduction, legalize_dot, lower_slices, pad_tiles, dedupe_loads, canonicalize, eliminate_masks, licm,
    dot_to_mma, dot_to_fma, stage_halos, promote_to_shared, canonicalize, licm, multibuffer, lower_unpack, widen_arithmetic, fast_math, insert_syncs, canonicalize, licm,
    resolve_schedule, overlap_products, async_accumulate, prefetch, peel_masked_steps, distribute_tiles, warp_specialize, canonicalize,
]
_TO_HOPPER: list[Pass] = [infer_layouts, sink_reductions, lower_scan, lower_cross_thread, tma_store, allocate_shared, lower_barriers, canonicalize, select_instructions, canonicalize, fuse_pointwise]
# fmt: on

PASSES: dict[str, Pass] = {step.__name__: step for step in _TO_STAGE + _TO_HOPPER}
LEVELS = {"tile": [], "stage": _TO_STAGE, "hopper": _TO_STAGE + _TO_HOPPER}


def level_of(kernel: Op) -> str:
    if find(kernel, "tile.level"):
        return "tile"
    return "hopper" if any("shared" in launch.attributes for launch in find(kernel, "stage.launch")) else "stage"


def lower(
    kernel: Op,
    to: str = "hopper",
    passes: Sequence[str] | None = None,
    after: Callable[[str, Op], None] | None = None,
) -> Op:
    """A copy of `kernel`, taken from its own level down `to` another, or through just the named `passes`."""
    for name in passes or ():
        if name not in PASSES:
            raise TileError(f"there is no pass {name}", f"use some of {', '.join(PASSES)}")
    steps = LEVELS[to][len(LEVELS[level_of(kernel)]) :] if passes is None else [PASSES[name] for name in passes]
    kernel = kernel.clone()
    for step in steps:
        try:
            kernel = step(kernel)
        except (LookupError, ValueError, AssertionError, StopIteration) as error:
            if passes is None:
                raise
            order = ", ".join(step.__name__ for step in LEVELS["hopper"])
            raise TileError(f"{step.__name__} needs passes before it that have not run", f"keep to {order}") from error
        kernel.attributes.setdefault("notes", ())
        if after:
            after(step.__name__, kernel)
    return kernel
