"""The backward pass of `conv2d`. The image's derived gradient is a scatter of every tap, and this is a convolution."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch

import cutile as ct
from cutile.ops._conv_filters import of_filters
from cutile.runtime.pytorch.rules import derived


def _pair(value: Any) -> tuple[int, int]:
    return (value[0], value[1]) if isinstance(value, tuple | list) else (value, value)


def backward(
    given: Sequence[Any], wanted: Collection[str], x: Any, w: Any, bias: Any, padding: Any, groups: int, **others: Any
) -> dict[str, Any]:
    """A stride would have the convolution multiply mostly zeros, so then it serves only if there may be no atomics."""
    stride, dilation = _pair(others["stride"]), _pair(others["dilation"])
    padding = "same" if padding is None else padding if isinstance(padding, str) else _pair(padding)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    own = {}
    if "x" in wanted and x.numel() > 0 and (stride == (1, 1) or torch.are_deterministic_algorithms_enabled()):
        own["x"] = _of_image(given[0], x, w, **options)
    if "w" in wanted and (d_w := of_filters(given[0].contiguous(), x, w, **options)) is not None:
        own["w"] = d_w
    return own | derived(ct.ops.conv2d, {"x": x, "w": w, "bias": bias, **options}, {*wanted} - own.keys(), given)


def _of_image(d_out: Any, x: Any, w: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Any:
    """The result's gradient, spread out by the stride, under the filters turned round."""
    reaches = [gap * (taps - 1) for gap, taps in zip(dilation, w.shape[1:3], strict=True)]
    pads = {"same": [reach // 2 for reach in reaches], "valid": (0, 0)}.get(padding, padding)
    if stride != (1, 1):
        lengths = [(n - 1) * step + 1 for n, step in zip(d_out.shape[1:3], stride, strict=True)]
        spread = d_out.new_zeros(len(x), *lengths, w.shape[0])
        spread[:, :: stride[0], :: stride[1]], d_out = d_out, spread
    before = [reach - pad for reach, pad in zip(reaches, pads, strict=True)]
    after = [length + pad - n for length, pad, n in zip(x.shape[1:3], pads, d_out.shape[1:3], strict=True)]
    if before != after or min(before) < 0:
        d_out, before = torch.nn.functional.pad(d_out, (0, 0, before[1], after[1], before[0], after[0])), [0, 0]
    turned = w.flip(1, 2).unflatten(0, (groups, -1)).transpose(1, 4).flatten(0, 1).contiguous()
    return ct.ops.conv2d(d_out.contiguous(), turned, padding=_pair(before), dilation=dilation, groups=groups)
