"""Convolution, as a matrix product whose left operand is read through a projection."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import Any

import cutile as ct
from cutile.lowering.cost.search import fastest
from cutile.ops._checks import FLOATS, require_dtype
from cutile.ops._library import library_op
from cutile.ops._plans import Plan, Planner, new_array, specialise, work_of
from cutile.runtime.arrays.memory import ArrayInfo
from cutile.runtime.launch.occupancy import processors

B, H, W, N, R, S, C = ct.axes("B H W N R S C")
PIXELS, PLACES, TAPS = ct.fuse(B, H, W), ct.fuse(H, W), ct.fuse(R, S, C)

Tile = tuple[int, int, int]
Pair = int | tuple[int, int]

_LARGEST_OPTION = 2**20
_FEW_CHANNELS = 16
_TILES = [(128, 256), (256, 128), (128, 128), (256, 64), (128, 64), (64, 64)]


def convolve(x: ct.Operand, w: ct.Operand, out: ct.Operand, *, tile: Tile, by_image: bool, fused: bool) -> None:
    """A tile's rows are a run of pixels or, if `by_image`, one pixel of many images, which is a box that TMA can move.

    A step takes some channels of one tap, or if `fused`, as one tap has too few, a stretch of all taps' channels.
    """
    bm, bn, bk = tile
    for block in ct.blocks({B: bm, PLACES: 1, N: bn} if by_image else {PIXELS: bm, N: bn}):
        acc = ct.zeros(block.shape(B if by_image else PIXELS, N), x.dtype.arithmetic)
        for step in block.walk({TAPS: bk} if fused else {R: 1, S: 1, C: bk}):
            acc += ct.dot(x[step], w[step], over=TAPS if fused else C)
        out[block] = acc


def choose(
    kernel_for: Callable[[Tile, bool], ct.Kernel], x: ArrayInfo, w: ArrayInfo, out: ArrayInfo
) -> tuple[Tile, bool, ct.Schedule]:
    """The rows, outputs and channels of a tile, whether rows are images, and a schedule."""
    if x.dtype.size > 2 or any(info.is_empty for info in (x, w, out)):
        return (64, 64, 16), False, ct.Schedule()
    bk, options = 32 if x.shape[3] <= 32 else 64, []
    for by_image in (False, True) if x.shape[3] >= _FEW_CHANNELS else (False,):
        work = work_of(kernel_for((128, 128, bk), by_image), [x, w, out])
        if by_image and any(transfer.way != "tma" for phase in work.phases[1:] for transfer in phase.transfers):
            continue
        cluster = {PLACES: 2} if by_image else None
        for bm, bn in (tile for tile in _TILES if tile[1] < 2 * max(w.shape[0], 64)):
            each = work.retiled({B if by_image else PIXELS: bm, N: bn})
            options += [
                (((bm, bn, bk), by_image), each, ct.Schedule(split=s, cluster=cluster)) for s in (None, "stream")
            ]
    (tile, by_image), schedule = fastest(options, processors(x.device))
    return tile, by_image, schedule


def _pair(name: str, value: Any, least: int) -> tuple[int, int]:
    parts = value if isinstance(value, tuple) and len(value) == 2 else (value, value)
    if not all(isinstance(part, numbers.Integral) and least <= int(part) <= _LARGEST_OPTION for part in parts):
        raise ct.TileError(
            f"{name} is {value!r}", f"pass a whole number from {least} to {_LARGEST_OPTION}, or a tuple of two"
        )
    return int(parts[0]), int(parts[1])


def _plan(x: ArrayInfo, w: ArrayInfo, stride: Any, padding: Any, dilation: Any) -> Plan:
    require_dtype("x", x, FLOATS)
    require_dtype("w", w, (x.dtype,))
    shapes = f"x has shape {x.shape} and w has {w.shape}"
    if len(x.shape) != 4 or len(w.shape) != 4 or x.shape[3] != w.shape[3] or 0 in w.shape[1:3]:
        raise ct.TileError(shapes, "pass [batch, height, width, in] and [out, r, s, in], permuting channels to be last")
    options = _pair("stride", stride, 1), _pair("padding", padding, 0), _pair("dilation", dilation, 1)
    windows, sizes = [], []
    for place, tap, length, taps, step, pad, gap in zip(
        (H, W), (R, S), x.shape[1:], w.shape[1:], *options, strict=False
    ):
        if (slack := length + 2 * pad - gap * (taps - 1) - 1) < 0:
            raise ct.TileError(f"{shapes}, so the filter is larger than the padded image", "add padding")
        windows.append(step * place + gap * tap - pad)
        sizes.append(slack // step + 1)
    out = new_array(x, (x.shape[0], *sizes, w.shape[0]), x.dtype)
    specs = {"x": ct.read(B, *windows, C), "w": ct.read(N, R, S, C), "out": ct.write(B, H, W, N)}
    kernel_for = functools.partial(specialise, convolve, specs, fused=x.shape[3] < _FEW_CHANNELS)
    tile, by_image, schedule = choose(lambda tile, by_image: kernel_for(tile=tile, by_image=by_image), x, w, out)
    return Plan(kernel_for(schedule, tile=tile, by_image=by_image), [x, w, out], [x, w, out])


_CONVOLUTIONS = Planner(_plan, ["x", "w"])


@library_op
def conv2d(x: Any, w: Any, *, stride: Pair = 1, padding: Pair = 0, dilation: Pair = 1) -> Any:
    """The cross-correlation of `[batch, height, width, in]` with `[out, r, s, in]`, with channels last.

    Each option is one number, or one for the height and one for the width. The padding is zeros.
    """
    return _CONVOLUTIONS.find((x, w), stride, padding, dilation).run(x, w, None)[-1]
