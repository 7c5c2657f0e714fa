"""Convolution, as a matrix product whose left operand is read through a projection."""

from __future__ import annotations

import math
import numbers
from typing import Any

import cutile as ct
from cutile.ops._plans import FLOATS, Plan, Planner, library_op, new_array, processors, require_dtype, specialise
from cutile.runtime.memory import ArrayInfo

B, H, W, N, R, S, C = ct.axes("B H W N R S C")
PIXELS, TAPS = ct.fuse(B, H, W), ct.fuse(R, S, C)

Tile = tuple[int, int, int]
Pair = int | tuple[int, int]

_LARGEST_OPTION = 2**20
_TILES = [(128, 256), (256, 128), (128, 128), (256, 64), (128, 64), (64, 64)]


def convolve(x: ct.Operand, w: ct.Operand, out: ct.Operand, *, tile: Tile, fused: bool) -> None:
    """A step takes some channels of one tap, or if `fused`, as one tap has too few, a stretch of all taps' channels."""
    bm, bn, bk = tile
    for block in ct.blocks({PIXELS: bm, N: bn}):
        acc = ct.zeros(block.shape(PIXELS, N), x.dtype.arithmetic)
        for step in block.walk({TAPS: bk} if fused else {R: 1, S: 1, C: bk}):
            acc += ct.dot(x[step], w[step], over=TAPS if fused else C)
        out[block] = acc


def choose(dtype: ct.DType, pixels: int, outputs: int, channels: int, room: int) -> tuple[Tile, ct.Schedule]:
    """The pixels, outputs and channels of a tile, and the schedule."""
    if dtype.size > 2:
        return (64, 64, 16), ct.Schedule()

    def cycles(option: tuple[int, int, bool]) -> float:
        """Each wave's steps are bound by products or by loads from the L2."""
        bm, bn, split = option
        tiles = math.ceil(pixels / bm) * math.ceil(outputs / bn)
        waves = 1.25 / max(room // max(tiles, 1), 1) * math.ceil(tiles / room) if split else math.ceil(tiles / room)
        return waves * max(bm * bn / 32, 3.2 * (bm + bn))

    options = [(*tile, False) for tile in _TILES if tile[1] < 2 * max(outputs, 64)]
    bm, bn, split = min(options + [(128, 128, True)] * (channels >= 256), key=cycles)
    return (bm, bn, 32 if channels <= 32 else 64), ct.Schedule(split="fill" if split else None)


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
    tile, schedule = choose(x.dtype, math.prod(out.shape[:3]), w.shape[0], x.shape[3], processors(x))
    specs = {"x": ct.read(B, *windows, C), "w": ct.read(N, R, S, C), "out": ct.write(B, H, W, N)}
    return Plan(specialise(convolve, specs, schedule, tile=tile, fused=x.shape[3] < 16), [x, w, out], [x, w, out])


_CONVOLUTIONS = Planner(_plan, ["x", "w"])


@library_op
def conv2d(x: Any, w: Any, *, stride: Pair = 1, padding: Pair = 0, dilation: Pair = 1) -> Any:
    """The cross-correlation of `[batch, height, width, in]` with `[out, r, s, in]`, with channels last.

    Each option is one number, or one for the height and one for the width. The padding is zeros.
    """
    return _CONVOLUTIONS.find((x, w), stride, padding, dilation).run(x, w, None)[-1]
