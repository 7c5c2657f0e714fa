"""The gradient of a convolution's filters. A step takes one pixel of many images, which is a box that TMA can move.

A batch too small to fill a step is left to the derived gradient, which gathers a run of pixels.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import cutile as ct
from cutile.lowering.cost.search import fastest, schedules
from cutile.lowering.target import rounded_up
from cutile.ops._conv_windows import B, C, G, H, N, R, S, Tile, W, windows_of
from cutile.ops._plans import Plan, Planner, new_array, specialise, work_of
from cutile.ops._views import split
from cutile.runtime.arrays.memory import ArrayInfo
from cutile.runtime.launch.occupancy import processors

_LEAST_IMAGES, _MOST_IMAGES = 16, 64  # in a step
_TILES = [(128, 128), (128, 64), (64, 128), (64, 64)]


def correlate(x: ct.Operand, d_out: ct.Operand, d_w: ct.Operand, *, tile: Tile, grouped: bool) -> None:
    bn, bc, images = tile
    for block in ct.blocks(({G: 1} if grouped else {}) | {N: bn, C: bc, R: 1, S: 1}):
        acc = ct.zeros(block.shape(N, C), ct.float32)
        for step in block.walk({B: images, H: 1, W: 1}):
            acc += ct.dot(d_out[step], x[step], over=B)
        d_w[block] = acc


def _plan(x: ArrayInfo, w: ArrayInfo, d_out: ArrayInfo, groups: int, *options: Any) -> list[Plan]:
    """No launch, unless the tensor cores and TMA can do all of it."""
    if x.dtype.size != 2 or x.shape[0] < _LEAST_IMAGES or x.is_empty or w.is_empty:
        return []
    operands = views = [x, d_out, new_array(w, w.shape, w.dtype)]
    if group := [G] * (groups > 1):
        views = [split(info, place, groups) for info, place in zip(operands, (3, 3, 0), strict=True)]
    specs = {"x": ct.read(B, *windows_of(x, w, *options)[0], *group, C), "d_out": ct.read(B, H, W, *group, N)}
    specs["d_w"] = ct.write(*group, N, R, S, C)
    kernel_for = functools.partial(specialise, correlate, specs, grouped=bool(group))
    images = rounded_up(math.ceil(x.shape[0] / math.ceil(x.shape[0] / _MOST_IMAGES)), _LEAST_IMAGES)
    work = work_of(kernel_for(tile=(128, 128, images)), views)
    if any(transfer.way != "tma" for phase in work.phases[1:] for transfer in phase.transfers):
        return []
    works = {(bn, bc, images): work.retiled({N: bn, C: bc}) for bn, bc in _TILES}
    choices = [(tile, each, schedule) for tile, each in works.items() for schedule in schedules(each)]
    tile, schedule = fastest(choices, processors(x.device))
    return [Plan(kernel_for(schedule, tile=tile), operands, views)]


_CORRELATIONS = Planner(_plan, ["x", "w", "d_out"])


def of_filters(d_out: Any, x: Any, w: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Any:
    """None if it is to be derived."""
    plans = _CORRELATIONS.find((x, w, d_out), groups, stride, padding, dilation)
    return plans[0].run(x, d_out, None)[-1] if plans else None
