"""The passes that lead to each phase, and the driver that runs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cutile.grammar.declare import PHASES, Phase
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op
from cutile.grammar.phases import blaming_edits, is_lowered, phase_of
from cutile.grammar.verifier import verify
from cutile.lowering.analysis.ir import find
from cutile.lowering.target import HOPPER
from cutile.lowering.to_buffers.copy_operands import copy_operands
from cutile.lowering.to_buffers.dot_to_fma import dot_to_fma
from cutile.lowering.to_buffers.dot_to_mma import dot_to_mma
from cutile.lowering.to_buffers.fast_math import fast_math
from cutile.lowering.to_buffers.fold_scales import fold_scales
from cutile.lowering.to_buffers.insert_syncs import insert_syncs
from cutile.lowering.to_buffers.lower_unpack import lower_unpack
from cutile.lowering.to_buffers.multibuffer import multibuffer
from cutile.lowering.to_buffers.promote_to_shared import promote_to_shared
from cutile.lowering.to_buffers.reread_operands import reread_operands
from cutile.lowering.to_buffers.stage_halos import stage_halos
from cutile.lowering.to_buffers.strip_mine_scales import strip_mine_scales
from cutile.lowering.to_buffers.unroll_taps import unroll_taps
from cutile.lowering.to_buffers.unroll_topk import unroll_topk
from cutile.lowering.to_buffers.widen_arithmetic import widen_arithmetic
from cutile.lowering.to_hopper.allocate_shared import allocate_shared
from cutile.lowering.to_hopper.alternate_scratch import alternate_scratch
from cutile.lowering.to_hopper.batch_copies import batch_copies
from cutile.lowering.to_hopper.elect_warpgroup import elect_warpgroup
from cutile.lowering.to_hopper.fuse_pointwise import fuse_pointwise
from cutile.lowering.to_hopper.guard_rescale import guard_rescale
from cutile.lowering.to_hopper.lower_barriers import lower_barriers
from cutile.lowering.to_hopper.merge_syncs import merge_syncs
from cutile.lowering.to_hopper.reuse_registers import reuse_registers
from cutile.lowering.to_hopper.schedule_products import schedule_products
from cutile.lowering.to_hopper.select_instructions import select_instructions
from cutile.lowering.to_hopper.skip_idle_warpgroups import skip_idle_warpgroups
from cutile.lowering.to_hopper.tma_store import tma_store
from cutile.lowering.to_hopper.version_steps import version_steps
from cutile.lowering.to_hopper.write_early import write_early
from cutile.lowering.to_layout.hoist_over_reductions import hoist_over_reductions
from cutile.lowering.to_layout.infer_layouts import infer_layouts
from cutile.lowering.to_layout.lower_cross_thread import lower_cross_thread
from cutile.lowering.to_layout.lower_random import lower_random
from cutile.lowering.to_layout.lower_scan import lower_scan
from cutile.lowering.to_layout.lower_take import lower_take
from cutile.lowering.to_layout.lower_topk import lower_topk
from cutile.lowering.to_layout.privatize_atomics import privatize_atomics
from cutile.lowering.to_layout.share_operands import share_operands
from cutile.lowering.to_layout.sink_reductions import sink_reductions
from cutile.lowering.to_loops.coarsen_tiles import coarsen_tiles
from cutile.lowering.to_loops.eliminate_masks import eliminate_masks
from cutile.lowering.to_loops.exit_early import exit_early
from cutile.lowering.to_loops.factor_scales import factor_scales
from cutile.lowering.to_loops.legalize_dot import legalize_dot
from cutile.lowering.to_loops.lower_invert import lower_invert
from cutile.lowering.to_loops.lower_regions import lower_regions
from cutile.lowering.to_loops.lower_slices import lower_slices
from cutile.lowering.to_loops.merge_masks import merge_masks
from cutile.lowering.to_loops.narrow_indices import narrow_indices, saturate_indices
from cutile.lowering.to_loops.order_reductions import order_reductions
from cutile.lowering.to_loops.pad_tiles import pad_tiles
from cutile.lowering.to_loops.simplify_gathers import dedupe_loads, gathers_to_boxes
from cutile.lowering.to_loops.split_reduction import split_reduction
from cutile.lowering.to_stage.bound_depths import bound_depths
from cutile.lowering.to_stage.distribute_tiles import distribute_tiles
from cutile.lowering.to_stage.flatten_loops import flatten_loops
from cutile.lowering.to_stage.guard_masks import guard_masks
from cutile.lowering.to_stage.keep_products_whole import keep_products_whole
from cutile.lowering.to_stage.limit_gathers import limit_gathers
from cutile.lowering.to_stage.peel_masked_steps import peel_masked_steps
from cutile.lowering.to_stage.pipeline_loops import pipeline_loops
from cutile.lowering.to_stage.prefetch import prefetch
from cutile.lowering.to_stage.resolve_schedule import resolve_schedule
from cutile.lowering.to_stage.warp_specialize import warp_specialize
from cutile.lowering.transforms.canonicalize import canonicalize
from cutile.lowering.transforms.dce import dce
from cutile.lowering.transforms.licm import licm

Transform = Callable[[Op], Op]


class Pass(NamedTuple):
    """A transform with the clean-ups that follow it. An `optional` one is only for speed.

    One that only `removes` some op is not needed by a kernel that lacks it.
    """

    transform: Transform
    then: tuple[Transform, ...] = ()
    optional: bool = False
    removes: str | None = None

    @property
    def name(self) -> str:
        return self.transform.__name__

    def is_needed(self, kernel: Op) -> bool:
        return not self.optional and (self.removes is None or bool(find(kernel, self.removes)))


_TIDY, _TIDY_LOOPS = (canonicalize,), (canonicalize, licm)
# These run again on a kernel that is in the last phase already, as it may have been edited, or stored without them.
_FINISHING = [Pass(guard_rescale), Pass(batch_copies), Pass(reuse_registers)]

PASSES_TO: dict[Phase, list[Pass]] = {
    "loops": [
        Pass(narrow_indices),
        Pass(lower_invert, removes="tile.invert"),
        Pass(lower_regions, _TIDY),
        Pass(gathers_to_boxes, optional=True),
        Pass(saturate_indices, _TIDY, optional=True),
        Pass(factor_scales, optional=True),
        Pass(split_reduction),
        Pass(legalize_dot),
        Pass(lower_slices),
        Pass(order_reductions, optional=True),
        Pass(pad_tiles),
        Pass(dedupe_loads, _TIDY, optional=True),
        Pass(eliminate_masks, (licm,), optional=True),
        Pass(exit_early, optional=True),
        Pass(coarsen_tiles, optional=True),
        Pass(merge_masks, optional=True),
    ],
    "buffers": [
        Pass(dot_to_mma),
        Pass(dot_to_fma),
        Pass(copy_operands, optional=True),
        Pass(stage_halos, optional=True),
        Pass(unroll_taps, _TIDY, optional=True),
        Pass(unroll_topk, optional=True),
        Pass(strip_mine_scales, optional=True),
        Pass(reread_operands, optional=True),
        Pass(promote_to_shared, _TIDY_LOOPS),
        Pass(multibuffer),
        Pass(lower_unpack),
        Pass(widen_arithmetic),
        Pass(fold_scales, optional=True),
        Pass(fast_math),
        Pass(insert_syncs, _TIDY_LOOPS),
    ],
    "stage": [
        Pass(resolve_schedule),
        Pass(bound_depths),
        Pass(limit_gathers, optional=True),
        Pass(flatten_loops, optional=True),
        Pass(pipeline_loops, optional=True),
        Pass(keep_products_whole, optional=True),
        Pass(prefetch),
        Pass(peel_masked_steps, optional=True),
        Pass(guard_masks, optional=True),
        Pass(distribute_tiles),
        Pass(warp_specialize, _TIDY),
    ],
    "layout": [
        Pass(privatize_atomics, optional=True),
        Pass(lower_topk),
        Pass(infer_layouts),
        Pass(share_operands, optional=True),
        Pass(sink_reductions, optional=True),
        Pass(hoist_over_reductions, optional=True),
        Pass(lower_random, removes="tile.random_bits"),
        Pass(lower_scan),
        Pass(lower_take, removes="tile.take"),
        Pass(lower_cross_thread),
    ],
    "hopper": [
        Pass(elect_warpgroup, optional=True),
        Pass(write_early, optional=True),
        Pass(merge_syncs, optional=True),
        Pass(schedule_products, optional=True),
        Pass(skip_idle_warpgroups, optional=True),
        Pass(tma_store, optional=True),
        Pass(alternate_scratch, optional=True),
        Pass(allocate_shared),
        Pass(version_steps, optional=True),
        Pass(lower_barriers, _TIDY),
        Pass(select_instructions, _TIDY),
        Pass(fuse_pointwise),
        *_FINISHING,
    ],
}
PASSES = {step.name: step for steps in PASSES_TO.values() for step in steps}
CLEANUPS = {transform.__name__: transform for transform in (canonicalize, dce, licm)}  # which may run at any point


def lower(
    kernel: Op,
    to: Phase = "hopper",
    passes: Sequence[str] | None = None,
    after: Callable[[str, Op], None] | None = None,
) -> Op:
    """A copy of `kernel`, taken from where it stands `to` a phase, or through just the named `passes`."""
    given, kernel = kernel, kernel.clone()
    if PHASES.index(to) < PHASES.index(phase_of(kernel)):
        raise TileError(f"this kernel is already past the phase {to}", "start from an earlier phase")
    for name in [step.name for step in _remaining(kernel, to)] if passes is None else passes:
        with blaming_edits(given, f"taken through {name}"):
            kernel = CLEANUPS[name](kernel) if name in CLEANUPS else _run(_checked(name, kernel), kernel)
        if after:
            after(name, kernel)
    if is_lowered(given):
        verify(kernel)
        if (shared := kernel.body.ops[-1].get("shared", 0)) > HOPPER.shared_bytes:
            raise TileError(
                f"this kernel takes {shared:,} bytes of shared memory", f"fit it in {HOPPER.shared_bytes:,}"
            )
    return kernel


def _remaining(kernel: Op, to: Phase = "hopper") -> list[Pass]:
    if phase_of(kernel) == to == "hopper":
        return _FINISHING
    phases = PHASES[PHASES.index(phase_of(kernel)) + 1 : PHASES.index(to) + 1]
    steps = [step for phase in phases for step in PASSES_TO[phase]]
    if not steps or "after" not in kernel.attributes:
        return steps
    names = [step.name for step in PASSES_TO[phases[0]]]
    if kernel["after"] not in names:
        message = f"this kernel comes after the pass {kernel['after']}, which is none of those that lead to {phases[0]}"
        raise TileError(message, f"name one of {', '.join(names)}, or lower an earlier phase", kernel.location)
    return steps[names.index(kernel["after"]) + 1 :]


def _checked(name: str, kernel: Op) -> Pass:
    """The pass of that name, if the kernel is ready for it."""
    if name not in PASSES:
        raise TileError(f"there is no pass {name}", f"use some of {', '.join([*PASSES, *CLEANUPS])}")
    if PASSES[name] not in (remaining := _remaining(kernel)):
        raise TileError(f"this kernel is already past {name}", "start from an earlier phase")
    skipped = [step.name for step in remaining[: remaining.index(PASSES[name])] if step.is_needed(kernel)]
    if skipped and remaining is not _FINISHING:
        raise TileError(f"{name} needs {skipped[-1]} to have run", f"first run {', '.join(skipped)}")
    return PASSES[name]


def _run(step: Pass, kernel: Op) -> Op:
    for transform in (step.transform, *step.then):
        kernel = transform(kernel)
    goal = next(phase for phase, steps in PASSES_TO.items() if step in steps)
    kernel.attributes.pop("after", None)
    if step is PASSES_TO[goal][-1] or phase_of(kernel) == goal:
        kernel.attributes["phase"] = goal
    else:
        kernel.attributes |= {"phase": PHASES[PHASES.index(goal) - 1], "after": step.name}
    return kernel
