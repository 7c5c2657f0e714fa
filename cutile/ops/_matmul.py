"""Matrix products with fused epilogues."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

import cutile as ct
from cutile.lowering.cost.search import fastest, schedules
from cutile.ops._checks import FLOATS, FP8, default_dtype, element_type, require_dtype
from cutile.ops._library import library_op
from cutile.ops._plans import MaybeOperand, Plan, Planner, new_array, specialise, work_of
from cutile.ops._views import Dim, Shape, merge, numbered_axes, view
from cutile.runtime.arrays.memory import ArrayInfo
from cutile.runtime.launch.occupancy import processors

M, N, K = ct.axes("M N K")

Precision = Literal["tf32", "fast"] | None

_BYTES = (ct.int8, ct.uint8)
_ACTIVATIONS = {"relu": ct.relu, "gelu": ct.gelu, "silu": ct.silu}
_PRECISIONS = {"tf32": (ct.float32,), "fast": FP8}
_SHAPES = [*((128, n) for n in range(256, 32, -32)), (64, 128), (64, 64)]

_FEW_ROWS = 32
_LINE = 128  # the bytes in one row of a step's tile


def product(
    a: ct.Operand,
    b: ct.Operand,
    up: MaybeOperand,
    bias: MaybeOperand,
    out: ct.Operand,
    *,
    batches: int,
    tile: Tiling,
    activation: str | None,
    precision: Precision,
) -> None:
    """out = activation(a @ b + bias) * (a @ up), less the parts whose operands are absent."""
    weights = [b, up] if isinstance(up, ct.Operand) else [b]
    for block in ct.blocks({**dict.fromkeys(numbered_axes("B", batches), 1), M: tile.m, N: tile.n}):
        sums = [ct.zeros(block.shape(M, N), a.dtype.arithmetic) for _ in weights]
        for step in block.walk({K: tile.k}):
            rows = a[step]
            for i, weight in enumerate(weights):
                sums[i] += ct.dot(rows, weight[step], over=K, precision=precision)
        result = sums[0] + bias[block] if isinstance(bias, ct.Operand) else sums[0]
        result = _ACTIVATIONS[activation](result) if activation else result
        out[block] = result * sums[1] if sums[1:] else result


class Tiling(NamedTuple):
    m: int
    n: int
    k: int


def _tilings(dtype: ct.DType, rows: int, widest: int) -> list[Tiling]:
    """Those worth trying on the tensor cores."""
    depth = _LINE // dtype.size
    if rows <= _FEW_ROWS:  # the weights stream from memory, so long steps keep more bytes in flight
        return [Tiling(16 if rows <= 16 else 32, 64, lines * depth) for lines in (4, 2)]
    return [Tiling(m, n, depth) for m, n in _SHAPES if n <= widest]


def choose(
    kernel_for: Callable[[Tiling], ct.Kernel], views: Mapping[str, ArrayInfo | None], precision: Precision
) -> tuple[Tiling, ct.Schedule]:
    """The tiles and the schedule for a product. One kernel is profiled, and stands for the others."""
    a, b, up, _, out = views.values()
    assert a and b and out
    room, rows, weights = processors(a.device), out.shape[-2], 2 if up else 1
    if a.dtype.size >= 4 and precision is None:  # on the ordinary units
        side = 128 if math.prod(out.shape) >= 128 * 128 * room and a.dtype.size * weights == 4 else 64
        return Tiling(side, side, 16), ct.Schedule()
    sample = _tilings(a.dtype, rows, 128 // weights)[0]
    if a.is_empty or out.is_empty:
        return sample, ct.Schedule()
    work = work_of(kernel_for(sample), views.values())
    by_tma = all(transfer.way == "tma" for phase in work.phases[1:] for transfer in phase.transfers)
    promoted = a.dtype in FP8 and precision is None  # which holds a second sum
    widest = 256 if not promoted else 192 if by_tma else 128
    if rows <= _FEW_ROWS or not by_tma:
        work = work._replace(schedule=ct.Schedule(cluster={}))
    options = []
    for tile in _tilings(a.dtype, rows, widest // weights):
        each = work.retiled({M: tile.m, N: tile.n, K: tile.k})
        merges = tile.m * tile.n * weights <= 128 * 128  # which takes registers for a second sum
        options += [(tile, each, schedule) for schedule in schedules(each, [None, "fill"] if merges else [None])]
    return fastest(options, room)


def _result_shape(a: ArrayInfo, weights: dict[str, ArrayInfo]) -> Shape:
    for name, info in {"a": a, **weights}.items():
        require_dtype(name, info, (*FLOATS, *FP8, *_BYTES))
        if len(info.shape) < 2:
            raise ct.TileError(f"{name} has shape {info.shape}, so is not a matrix", "give it two dimensions or more")
    (name, b), *_ = weights.items()
    for other, info in weights.items():
        if info.dtype is not a.dtype and not any(a.dtype in kind and info.dtype in kind for kind in (FP8, _BYTES)):
            raise ct.TileError(f"a holds {a.dtype} but {other} holds {info.dtype}", "convert them to one type")
        if info.shape != b.shape:
            raise ct.TileError(f"{name} has shape {b.shape} but {other} has {info.shape}", "give them one shape")
    shapes = f"a has shape {a.shape} and {name} has {b.shape}"
    if a.shape[-1] != b.shape[-2]:
        raise ct.TileError(
            f"{shapes}, so K is both {a.shape[-1]} and {b.shape[-2]}",
            "pass [..., M, K] and [..., K, N], transposing one if need be",
        )
    try:
        return (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    except ValueError:
        fix = "make each batch dimension the same in both, or 1 in one"
        raise ct.TileError(f"{shapes}, whose batch dimensions do not broadcast", fix) from None


def _check_options(dtype: ct.DType, activation: Any, precision: Any) -> None:
    if activation not in (None, *_ACTIVATIONS):
        raise ct.TileError(f"there is no activation {activation!r}", 'use "relu", "gelu" or "silu", or leave it unset')
    if precision not in (None, *(name for name, dtypes in _PRECISIONS.items() if dtype in dtypes)):
        raise ct.TileError(
            f"there is no precision {precision!r} for {dtype}",
            'use "tf32" for float32 or "fast" for fp8, or leave it unset',
        )


def _check_epilogue(shape: Shape, bias: ArrayInfo | None, out: ArrayInfo | None, out_dtype: ct.DType | None) -> None:
    if bias:
        pairs = zip(reversed(bias.shape), reversed(shape), strict=False)
        if len(bias.shape) > len(shape) or any(own not in (1, wanted) for own, wanted in pairs):
            fix = f"pass one of shape {shape[-1:]}"
            raise ct.TileError(f"bias has shape {bias.shape}, which does not broadcast to the result's {shape}", fix)
    if out and out.shape != shape:
        raise ct.TileError(f"out has shape {out.shape}, but the result has {shape}", "pass an array of that shape")
    if out and out_dtype not in (None, out.dtype):
        raise ct.TileError(f"out holds {out.dtype}, but out_dtype is {out_dtype}", "leave out_dtype unset")


def _broadcast_strides(info: ArrayInfo | None, rank: int) -> Shape:
    own = [0 if n == 1 else stride for n, stride in zip(info.shape, info.strides, strict=True)] if info else []
    return (0,) * (rank - len(own)) + tuple(own)


def _batch_and_rows(shape: Shape, operands: Sequence[ArrayInfo | None]) -> list[Dim]:
    """The merged batch dimensions, and then M, which takes in any that share their weights."""
    strides = [_broadcast_strides(info, len(shape))[:-1] for info in operands]
    strides[1:3] = [(*steps[:-1], 0) for steps in strides[1:3]]
    dims = merge(shape[:-1], strides)
    return dims if dims and not any(dims[-1].strides[1:3]) else [*dims, Dim(1, (0,) * len(operands))]


def _plan(
    a: ArrayInfo,
    weights: dict[str, ArrayInfo],
    bias: ArrayInfo | None,
    given: ArrayInfo | None,
    activation: str | None,
    out_dtype: Any,
    precision: Precision,
) -> Plan:
    shape, wanted = _result_shape(a, weights), None if out_dtype is None else element_type("out_dtype", out_dtype)
    _check_options(a.dtype, activation, precision)
    _check_epilogue(shape, bias, given, wanted)
    out = given or new_array(a, shape, wanted or default_dtype(a.dtype, bias.dtype if bias else None, activation))
    b, up = [*weights.values(), None][:2]
    operands = {"a": a, "b": b, "up": up, "bias": bias, "out": out}
    *batch, rows = _batch_and_rows(shape, list(operands.values()))
    specs, views = {}, {}
    for place, (name, info) in enumerate(operands.items()):
        dims = _dims(name, info, batch, rows, place, shape[-1]) if info else {}
        specs[name] = info and (ct.write if name == "out" else ct.read)(*dims)
        views[name] = info and view(info, list(dims.values()))
    constants = {"batches": len(batch), "activation": activation, "precision": precision}
    tile, schedule = choose(lambda tile: specialise(product, specs, None, tile=tile, **constants), views, precision)
    kernel = specialise(product, specs, schedule, tile=tile, **constants)
    return Plan(kernel, list(operands.values()), list(views.values()))


def _dims(name: str, info: ArrayInfo, batch: list[Dim], rows: Dim, place: int, n: int) -> dict[ct.Axis, Any]:
    """An operand's extent and stride by axis. An input lacks the batch axes that it is constant along."""
    axes = numbered_axes("B", len(batch))
    dims = {axis: (dim.extent, dim.strides[place]) for axis, dim in zip(axes, batch, strict=True)}
    dims = {axis: dim for axis, dim in dims.items() if dim[1] or name == "out"}
    own, by_row = list(zip(info.shape, info.strides, strict=True)), (rows.extent, rows.strides[place])
    if name == "bias":
        inner = {M: by_row, N: (n, _broadcast_strides(info, 1)[-1])}
        return dims | {axis: dim for axis, dim in inner.items() if dim[1]}
    if name in ("b", "up"):
        return dims | {K: own[-2], N: own[-1]}
    return dims | {M: by_row, (K if name == "a" else N): own[-1]}


def _plan_matmul(a: ArrayInfo, b: ArrayInfo, *rest: Any) -> Plan:
    return _plan(a, {"b": b}, *rest)


def _plan_gated(a: ArrayInfo, gate: ArrayInfo, up: ArrayInfo, out: ArrayInfo | None, *options: Any) -> Plan:
    return _plan(a, {"gate": gate, "up": up}, None, out, "silu", *options)


_MATMULS = Planner(_plan_matmul, ["a", "b", "bias", "out"], optional=["bias", "out"])
_GATED = Planner(_plan_gated, ["a", "gate", "up", "out"], optional=["out"])


@library_op
def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    activation: Literal["relu", "gelu", "silu"] | None = None,
    out: Any = None,
    out_dtype: Any = None,
    precision: Precision = None,
) -> Any:
    """`activation(a @ b + bias)` of `[..., M, K]` and `[..., K, N]`, with any strides. Batches and bias broadcast.

    The result has the operands' type, or bfloat16 for fp8 and int32 for 8-bit integers. Sums are kept in float32,
    and `precision="tf32"` rounds float32 operands. The tensor cores keep only 13 bits of a sum of fp8 products: of 128
    at a time, or of them all if `precision` is "fast".
    """
    plan = _MATMULS.find((a, b, bias, out), activation, out_dtype, precision)
    return plan.run(a, b, None, bias, out)[-1]


@library_op
def gated_matmul(
    a: Any, gate: Any, up: Any, *, out: Any = None, out_dtype: Any = None, precision: Precision = None
) -> Any:
    """`silu(a @ gate) * (a @ up)` in one kernel. Shapes, types and options are those of `matmul`."""
    plan = _GATED.find((a, gate, up, out), out_dtype, precision)
    return plan.run(a, gate, up, None, out)[-1]
