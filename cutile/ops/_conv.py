"""Convolution, as a matrix product whose left operand is read through a projection."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Literal

import cutile as ct
from cutile.common.invariance import mode
from cutile.lowering.cost.search import fastest
from cutile.ops._checks import FLOATS, require_all, require_count, require_dtype, shapes_of
from cutile.ops._conv_windows import B, C, G, H, N, R, S, Tile, W, windows_of
from cutile.ops._library import library_op
from cutile.ops._plans import Plan, Planner, new_array, specialise, work_of
from cutile.ops._views import split
from cutile.runtime.arrays.memory import ArrayInfo
from cutile.runtime.launch.occupancy import processors

PIXELS, PLACES, TAPS = ct.fuse(B, H, W), ct.fuse(H, W), ct.fuse(R, S, C)

Pair = int | tuple[int, int]

_FEW_CHANNELS = 16
_NARROW_GROUP = 16  # its inputs times its outputs
_TILES = [(128, 256), (256, 128), (128, 128), (256, 64), (128, 64), (64, 64)]


def convolve(
    x: ct.Operand,
    w: ct.Operand,
    bias: ct.Operand | None,
    out: ct.Operand,
    *,
    tile: Tile,
    by_image: bool,
    fused: bool,
    grouped: bool,
) -> None:
    """A tile's rows are a run of pixels or, if `by_image`, one pixel of many images, which is a box that TMA can move.

    A step takes some channels of one tap, or if `fused`, as one tap has too few, a stretch of all taps' channels.
    """
    bm, bn, bk = tile
    rows = {B: bm, PLACES: 1} if by_image else {PIXELS: bm}
    for block in ct.blocks({G: 1, **rows, N: bn} if grouped else {**rows, N: bn}):
        acc = ct.zeros(block.shape(B if by_image else PIXELS, N), x.dtype.arithmetic)
        for step in block.walk({TAPS: bk} if fused else {R: 1, S: 1, C: bk}):
            acc += ct.dot(x[step], w[step], over=TAPS if fused else C)
        out[block] = acc + bias[block] if bias else acc


def convolve_narrow(x: ct.Operand, w: ct.Operand, bias: ct.Operand | None, out: ct.Operand, *, groups: int) -> None:
    """Groups of so few channels, as in a depthwise convolution, would leave the tensor cores all but empty."""
    dtype = x.dtype.arithmetic
    for block in ct.blocks({B: 1, H: 4, W: 16, G: groups}):
        acc = ct.zeros(block.shape(H, W, G, N), dtype)
        for step in block.walk({R: 1, S: 1}):
            acc += (x[step].astype(dtype) * w[step].astype(dtype)).sum(C)
        out[block] = acc + bias[block] if bias else acc


def choose(
    kernel_for: Callable[[Tile, bool], ct.Kernel], views: list[ArrayInfo | None]
) -> tuple[Tile, bool, ct.Schedule]:
    """The rows, outputs and channels of a tile, whether rows are images, and a schedule."""
    x, w, _, out = views
    assert x and w and out
    if x.dtype.size > 2 or any(info.is_empty for info in (x, w, out)):
        return (64, 64, 16), False, ct.Schedule()
    bk, options = 32 if x.shape[-1] <= 32 else 64, []
    if mode.is_invariant:
        return (128, 64 if out.shape[-1] <= 64 else 128, bk), False, ct.Schedule()
    for by_image in (False, True) if x.shape[-1] >= _FEW_CHANNELS else (False,):
        work = work_of(kernel_for((128, 128, bk), by_image), views)
        if by_image and any(transfer.way != "tma" for phase in work.phases[1:] for transfer in phase.transfers):
            continue
        cluster = {PLACES: 2} if by_image else None
        for bm, bn in (tile for tile in _TILES if tile[1] < 2 * max(out.shape[-1], 64)):
            each = work.retiled({B if by_image else PIXELS: bm, N: bn})
            options += [
                (((bm, bn, bk), by_image), each, ct.Schedule(split=s, cluster=cluster)) for s in (None, "stream")
            ]
    (tile, by_image), schedule = fastest(options, processors(x.device))
    return tile, by_image, schedule


def _check_arrays(x: ArrayInfo, w: ArrayInfo, bias: ArrayInfo | None, groups: int) -> None:
    require_dtype("x", x, FLOATS)
    require_dtype("w", w, (x.dtype,))
    found = shapes_of(x=x, w=w, bias=bias) + f", in {groups} groups" * (groups > 1)
    if len(x.shape) != 4 or len(w.shape) != 4 or x.shape[3] != groups * w.shape[3] or 0 in w.shape[1:3]:
        fix = "pass [batch, height, width, in] and [out, r, s, in / groups], permuting channels to be last"
        raise ct.TileError(found, fix)
    rules = {
        "give each group as many filters": w.shape[0] % groups == 0,
        "give one bias for each filter": not bias or bias.shape == w.shape[:1],
    }
    require_all(found, rules)
    if bias:
        require_dtype("bias", bias, FLOATS)


def _plan(x: ArrayInfo, w: ArrayInfo, bias: ArrayInfo | None, groups: Any, *options: Any) -> Plan:
    _check_arrays(x, w, bias, groups := require_count("groups", groups))
    windows, sizes = windows_of(x, w, *options)
    out, group = new_array(x, (x.shape[0], *sizes, w.shape[0]), x.dtype), [G] * (groups > 1)
    operands = views = [x, w, bias, out]
    if group:
        views = [info and split(info, place, groups) for info, place in zip(operands, (3, 0, 0, 3), strict=True)]
    specs = {"x": ct.read(B, *windows, *group, C), "w": ct.read(*group, N, R, S, C)}
    every = {**specs, "bias": bias and ct.read(*group, N), "out": ct.write(B, H, W, *group, N)}
    if group and 0 < (pairs := w.shape[0] // groups * w.shape[3]) <= _NARROW_GROUP:
        return Plan(specialise(convolve_narrow, every, groups=64 >> (pairs - 1).bit_length()), operands, views)
    kernel_for = functools.partial(specialise, convolve, every, fused=w.shape[3] < _FEW_CHANNELS, grouped=bool(group))
    tile, by_image, schedule = choose(lambda tile, by_image: kernel_for(tile=tile, by_image=by_image), views)
    return Plan(kernel_for(schedule, tile=tile, by_image=by_image), operands, views)


_CONVOLUTIONS = Planner(_plan, ["x", "w", "bias"], optional=["bias"])


@library_op
def conv2d(
    x: Any,
    w: Any,
    *,
    bias: Any = None,
    stride: Pair = 1,
    padding: Pair | Literal["same", "valid"] = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Any:
    """The cross-correlation of `[batch, height, width, in]` with `[out, r, s, in / groups]`, with channels last.

    `stride`, `padding` and `dilation` are each one number, or one for the height and one for the width. The padding is
    zeros. As in PyTorch, each of the `groups` of filters sees its own share of the channels.
    """
    return _CONVOLUTIONS.find((x, w, bias), groups, stride, padding, dilation).run(x, w, bias, None)[-1]
