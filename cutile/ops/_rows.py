"""Softmax and norms over the last axis. A row that fits in registers is read once, and a wider one twice."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import cutile as ct
from cutile.ops._checks import FLOATS, FP8, require_dtype, require_number
from cutile.ops._library import library_op
from cutile.ops._plans import Plan, Planner, new_array, specialise
from cutile.ops._sums import Sum, chosen_sum
from cutile.ops._views import Dim, as_rows, merge, moved_last, numbered_axes
from cutile.runtime.arrays.memory import ArrayInfo

M, N = ct.axes("M N")

_WIDEST_HELD = 262_144  # the registers of a cluster of 16 blocks
_BLOCK_ELEMENTS = 4096
_STEP = 16_384

Cuts = tuple[tuple[ct.Axis, int], ...]


def _wide(x: ct.Tile) -> ct.Tile:
    return x.astype(x.dtype.arithmetic)


def _mean(x: ct.Tile, add: Sum) -> ct.Tile:
    return add(x, N) / ct.extent(N)


def _affine(x: ct.Tile, weight: ct.Operand | None, bias: ct.Operand | None, region: ct.Region) -> ct.Tile:
    x = x * weight[region] if weight else x
    return x + bias[region] if bias else x


def softmax_held(x: ct.Operand, y: ct.Operand, *, cuts: Cuts, add: Sum) -> None:
    for block in ct.blocks(dict(cuts)):
        row = _wide(x[block])
        weights = ct.exp(row - row.max(N))
        y[block] = weights / add(weights, N)


def softmax_walked(x: ct.Operand, y: ct.Operand, *, cuts: Cuts, add: Sum) -> None:
    dtype = x.dtype.arithmetic
    for block in ct.blocks(dict(cuts)):
        top, total = ct.full({}, dtype.limits[0], dtype), ct.zeros({}, dtype)  # finite, as a step may be all -inf
        for step in block.walk({N: _STEP}):
            part = _wide(x[step])
            new_top = ct.maximum(top, part.max(N))
            total = total * ct.exp(top - new_top) + add(ct.exp(part - new_top), N)
            top = new_top
        for step in block.walk({N: _STEP}):
            y[step] = ct.exp(_wide(x[step]) - top) / total


def norm_held(
    x: ct.Operand,
    weight: ct.Operand | None,
    bias: ct.Operand | None,
    y: ct.Operand,
    eps: ct.Tile,
    *,
    cuts: Cuts,
    add: Sum,
    centred: bool,
) -> None:
    for block in ct.blocks(dict(cuts)):
        row = _wide(x[block])
        row = row - _mean(row, add) if centred else row
        y[block] = _affine(row * ct.rsqrt(_mean(row * row, add) + eps), weight, bias, block)


def norm_walked(
    x: ct.Operand,
    weight: ct.Operand | None,
    bias: ct.Operand | None,
    y: ct.Operand,
    eps: ct.Tile,
    *,
    cuts: Cuts,
    add: Sum,
    centred: bool,
) -> None:
    for block in ct.blocks(dict(cuts)):
        mean = squares = ct.zeros({}, x.dtype.arithmetic)
        for step in block.walk({N: _STEP}):
            part = _wide(x[step])
            if centred:  # each step is centred on its own mean, so that nothing cancels
                count = (step.end(N) - step.start(N)).astype(part.dtype)
                own = add(part, N) / count
                part, gap, share = part - own, own - mean, count / step.end(N)
                mean, squares = mean + gap * share, squares + gap * gap * share * step.start(N)
            squares += add(part * part, N)
        scale = ct.rsqrt(squares / ct.extent(N) + eps)
        for step in block.walk({N: _STEP}):
            y[step] = _affine((_wide(x[step]) - mean) * scale, weight, bias, step)


def choose(width: int) -> dict[ct.Axis, int]:
    """A block's tile. Widths round up to four sizes an octave, so that a width that keeps changing seldom compiles."""
    if width > _WIDEST_HELD:
        return {M: 1}
    bits = max(width - 1, 0).bit_length()
    step = 1 << (bits - 3 if width > 256 else bits)
    held = max(math.ceil(width / step), 1) * step
    return {M: max(_BLOCK_ELEMENTS >> bits, 1)} | ({} if held == width else {N: held})


def _check(x: ArrayInfo, vectors: dict[str, ArrayInfo | None]) -> None:
    require_dtype("x", x, FLOATS + FP8)
    if not x.shape:
        raise ct.TileError("x has shape (), so has no rows", "give it one dimension or more")
    for name, info in vectors.items():
        if info is None:
            continue
        require_dtype(name, info, FLOATS + FP8)
        if info.shape != x.shape[-1:]:
            raise ct.TileError(
                f"{name} has shape {info.shape}, but x has shape {x.shape}", f"pass a {name} of shape {x.shape[-1:]}"
            )


def _leading(x: ArrayInfo, y: ArrayInfo, rows: int) -> list[Dim]:
    """The dimensions before the last, ending in M. They are merged only to fill a tile's rows, as views cost time."""
    dims = [Dim(extent, (own, new)) for extent, own, new in zip(x.shape[:-1], x.strides, y.strides, strict=False)]
    if dims and -dims[-1].extent % rows <= dims[-1].extent // 16:
        return dims
    return sorted(merge(x.shape[:-1], [x.strides[:-1], y.strides[:-1]])) or [Dim(1, (0, 0))]


def _plan(
    held: Callable[..., None],
    walked: Callable[..., None],
    x: ArrayInfo,
    vectors: dict[str, ArrayInfo | None],
    scalars: Iterable[Any] = (),
    axis: int = -1,
    **constants: bool,
) -> Plan:
    _check(x, vectors)
    y = new_array(x, x.shape, x.dtype)
    x_view, y_view = (moved_last(info, axis) for info in (x, y))
    tile = choose(width := x_view.shape[-1])
    dims = _leading(x_view, y_view, tile[M])
    outer = numbered_axes("B", len(dims) - 1)
    x_view, y_view = as_rows(dims, x_view, y_view)
    specs: dict[str, ct.TileSpec | None] = {"x": ct.read(*outer, M, N), "y": ct.write(*outer, M, N)}
    specs |= {name: info and ct.read(N) for name, info in vectors.items()}
    cuts = tuple((dict.fromkeys(outer, 1) | tile).items())
    kernel = specialise(walked if width > _WIDEST_HELD else held, specs, None, cuts=cuts, add=chosen_sum(), **constants)
    return Plan(kernel, [x, *vectors.values(), y], [x_view, *vectors.values(), y_view], list(scalars))


def _plan_softmax(x: ArrayInfo, axis: Any) -> Plan:
    rank = max(len(x.shape), 1)
    rule = f"one of the dimensions of x, from {-rank} to {rank - 1}"
    require_number("axis", axis, rule, lambda value: value.is_integer() and -rank <= value < rank)
    return _plan(softmax_held, softmax_walked, x, {}, axis=int(axis))


def _plan_norm(x: ArrayInfo, weight: ArrayInfo | None, bias: ArrayInfo | None, eps: Any, centred: bool) -> Plan:
    eps = require_number("eps", eps, "a finite number, 0 or more", lambda value: 0 <= value < math.inf)
    return _plan(norm_held, norm_walked, x, {"weight": weight, "bias": bias}, [eps], centred=centred)


_SOFTMAXES = Planner(_plan_softmax, ["x"])
_NORMS = Planner(_plan_norm, ["x", "weight", "bias"], optional=["weight", "bias"])


@library_op
def softmax(x: Any, *, axis: int = -1) -> Any:
    """The softmax over one dimension, which is fastest if that is the last."""
    return _SOFTMAXES.find((x,), axis).run(x, None)[-1]


@library_op
def rms_norm(x: Any, weight: Any, *, eps: float) -> Any:
    """`x / sqrt(mean(x²) + eps) * weight`, over the last axis. `weight` may be None."""
    return _NORMS.find((x, weight, None), eps, False).run(x, weight, None, None)[-1]


@library_op
def layer_norm(x: Any, weight: Any, bias: Any, *, eps: float) -> Any:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axis. `weight` and `bias` may be None."""
    return _NORMS.find((x, weight, bias), eps, True).run(x, weight, bias, None)[-1]
