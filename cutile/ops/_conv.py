"""Convolution, as a matrix product whose left operand is read through a projection."""

from __future__ import annotations

import math
import numbers
from typing import Any

import cutile as ct
from cutile.lowering.target import HOPPER
from cutile.ops._checks import FLOATS, require_dtype
from cutile.ops._hardware import merge_cycles, processors, suits_tma
from cutile.ops._library import library_op
from cutile.ops._plans import Plan, Planner, new_array, specialise
from cutile.ops._views import Shape
from cutile.runtime.arrays.memory import ArrayInfo

B, H, W, N, R, S, C = ct.axes("B H W N R S C")
PIXELS, PLACES, TAPS = ct.fuse(B, H, W), ct.fuse(H, W), ct.fuse(R, S, C)

Tile = tuple[int, int, int]
Pair = int | tuple[int, int]

_LARGEST_OPTION = 2**20
_FEW_CHANNELS = 16
_GATHERED_BYTES_A_CYCLE = 21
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


def choose(x: ArrayInfo, w: ArrayInfo, shape: Shape) -> tuple[Tile, bool, ct.Schedule]:
    """For a result of some shape, the rows, outputs and channels of a tile, whether rows are images, and a schedule."""
    if x.dtype.size > 2:
        return (64, 64, 16), False, ct.Schedule()
    (batch, height, width, outputs), channels, room = shape, x.shape[3], processors(x)
    bk = 32 if channels <= 32 else 64
    steps = w.shape[1] * w.shape[2] * math.ceil(channels / bk)

    def cycles(option: tuple[int, int, bool, bool]) -> float:
        """A step is bound by its products, by the L2, from which two blocks share the filters, or by its gather."""
        bm, bn, by_image, streams = option
        rows = (
            math.ceil(batch / bm) * math.ceil(height * width / 2) * 2
            if by_image
            else math.ceil(math.prod(shape[:3]) / bm)
        )
        waves = rows * math.ceil(outputs / bn) / room
        products, loads = bm * bn / HOPPER.mma_bytes_a_cycle, (bm + bn / 2) * room / HOPPER.l2_bytes_a_cycle
        step = 2 * bk * max(products, loads, 0 if by_image else bm / _GATHERED_BYTES_A_CYCLE)
        merge = 2 * merge_cycles(bm * bn, 1 + 1 / max(waves, 0.01))  # at each end of a block's stretch
        return waves * steps * step + merge if streams else math.ceil(waves) * steps * step

    tiles = [tile for tile in _TILES if tile[1] < 2 * max(outputs, 64)]
    boxes = channels >= _FEW_CHANNELS and suits_tma(x, -1) and suits_tma(w, -1)
    bm, bn, by_image, streams = min(
        ((*tile, by_image, streams) for tile in tiles for by_image in {False, boxes} for streams in (False, True)),
        key=cycles,
    )
    schedule = ct.Schedule(split="stream" if streams else None, cluster={PLACES: 2} if by_image else None)
    return (bm, bn, bk), by_image, schedule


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
    tile, by_image, schedule = choose(x, w, out.shape)
    specs = {"x": ct.read(B, *windows, C), "w": ct.read(N, R, S, C), "out": ct.write(B, H, W, N)}
    kernel = specialise(convolve, specs, schedule, tile=tile, by_image=by_image, fused=x.shape[3] < _FEW_CHANNELS)
    return Plan(kernel, [x, w, out], [x, w, out])


_CONVOLUTIONS = Planner(_plan, ["x", "w"])


@library_op
def conv2d(x: Any, w: Any, *, stride: Pair = 1, padding: Pair = 0, dilation: Pair = 1) -> Any:
    """The cross-correlation of `[batch, height, width, in]` with `[out, r, s, in]`, with channels last.

    Each option is one number, or one for the height and one for the width. The padding is zeros.
    """
    return _CONVOLUTIONS.find((x, w), stride, padding, dilation).run(x, w, None)[-1]
