"""The axes of a convolution, and the windows that its stride, padding and dilation take of an image."""

from __future__ import annotations

import numbers
from typing import Any

import cutile as ct
from cutile.ops._checks import shapes_of
from cutile.runtime.arrays.memory import ArrayInfo

B, H, W, G, N, R, S, C = ct.axes("B H W G N R S C")

Tile = tuple[int, int, int]

_LARGEST_OPTION = 2**20


def _pair(name: str, value: Any, least: int) -> tuple[int, int]:
    parts = value if isinstance(value, tuple) and len(value) == 2 else (value, value)
    if not all(isinstance(part, numbers.Integral) and least <= int(part) <= _LARGEST_OPTION for part in parts):
        raise ct.TileError(
            f"{name} is {value!r}", f"pass a whole number from {least} to {_LARGEST_OPTION}, or a tuple of two"
        )
    return int(parts[0]), int(parts[1])


def windows_of(x: ArrayInfo, w: ArrayInfo, stride: Any, padding: Any, dilation: Any) -> tuple[list[Any], list[int]]:
    """The projections of the image's height and width, and the result's."""
    strides, gaps = _pair("stride", stride, 1), _pair("dilation", dilation, 1)
    reaches = [gap * (taps - 1) for gap, taps in zip(gaps, w.shape[1:], strict=False)]
    if not isinstance(padding, str):
        pads = [2 * pad for pad in _pair("padding", padding, 0)]
    elif padding == "valid" or (padding == "same" and strides == (1, 1)):
        pads = reaches if padding == "same" else [0, 0]
    else:
        message = f"padding is {padding!r} and stride is {stride!r}"
        raise ct.TileError(message, 'pass numbers, "valid", or with a stride of 1 "same"')
    slacks = [length + pad - reach - 1 for length, pad, reach in zip(x.shape[1:], pads, reaches, strict=False)]
    if min(slacks) < 0:
        raise ct.TileError(f"{shapes_of(x=x, w=w)}, so the filter is larger than the padded image", "add padding")
    terms = zip((H, W), (R, S), strides, gaps, pads, strict=True)
    windows = [step * place + gap * tap - pad // 2 for place, tap, step, gap, pad in terms]
    return windows, [slack // step + 1 for slack, step in zip(slacks, strides, strict=True)]
