"""Matrix products with fused epilogues."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

import cutile as ct
from cutile.common.invariance import mode
from cutile.lowering.cost.search import fastest, schedules
from cutile.lowering.cost.work import Work
from cutile.ops._checks import FLOATS, FP8, broadcasts, default_dtype, element_type, require_dtype
from cutile.ops._library import library_op
from cutile.ops._plans import Plan, Planner, new_array, specialise, work_of
from cutile.ops._scales import Covers, covers
from cutile.ops._views import Dim, Shape, broadcast_strides, dims_of, merge, numbered_axes, unsqueezed, view
from cutile.runtime.arrays.memory import ArrayInfo
from cutile.runtime.launch.occupancy import processors

M, N, K = ct.axes("M N K")

Precision = Literal["tf32", "fast"] | None
Dims = dict[Any, tuple[int, int]]  # an extent and a stride for each of a spec's dimensions

_WEIGHTS, _TERMS = ("b", "up", "b_scale"), ("bias", "a_scale", "b_scale")
_BYTES = (ct.int8, ct.uint8)
_ACTIVATIONS = {"relu": ct.relu, "gelu": ct.gelu, "silu": ct.silu}
_PRECISIONS = {"tf32": (ct.float32,), "fast": FP8}
_SHAPES = [*((128, n) for n in range(256, 32, -32)), (64, 128), (64, 64)]

_FEW_ROWS = 32
_LINE = 128  # the bytes in one row of a step's tile


def product(
    a: ct.Operand,
    b: ct.Operand,
    up: ct.Operand | None,
    bias: ct.Operand | None,
    a_scale: ct.Operand | None,
    b_scale: ct.Operand | None,
    out: ct.Operand,
    *,
    batches: int,
    tile: Tiling,
    activation: str | None,
    precision: Precision,
    depth: int | None,
) -> None:
    """out = activation(a @ b + bias) * (a @ up), less the parts whose operands are absent.

    Scales are constant over each `depth` of K, or over all of it if that is None.
    """
    weights, scales = [b, up] if up else [b], [scale for scale in (a_scale, b_scale) if scale]
    for block in ct.blocks({**dict.fromkeys(numbered_axes("B", batches), 1), M: tile.m, N: tile.n}):
        sums = [ct.zeros(block.shape(M, N), ct.float32 if depth else a.dtype.arithmetic) for _ in weights]
        for step in block.walk({K: tile.k}):
            if depth is None:
                rows = a[step]
                for i, weight in enumerate(weights):
                    sums[i] += ct.dot(rows, weight[step], over=K, precision=precision)
            elif depth % tile.k == 0:
                part = ct.dot(a[step], b[step], over=K, precision="fast" if a.dtype in FP8 else None)
                sums[0] += part.astype(ct.float32) * _factor(scales, step.at({K: step.start(K)}))
            else:
                sums[0] += ct.dot(_scaled(a, a_scale, step), _scaled(b, b_scale, step), over=K)
        result = sums[0].astype(ct.float32) * _factor(scales, block) if scales and not depth else sums[0]
        result = result + bias[block] if bias else result
        result = _ACTIVATIONS[activation](result) if activation else result
        out[block] = result * sums[1] if sums[1:] else result


def _factor(scales: list[ct.Operand], region: ct.Region) -> ct.Tile:
    return functools.reduce(operator.mul, [scale[region].astype(ct.float32) for scale in scales])


def _scaled(x: ct.Operand, scale: ct.Operand | None, region: ct.Region) -> ct.Tile:
    return x[region].astype(ct.float32) * _factor([scale], region) if scale else x[region].astype(ct.float32)


class Tiling(NamedTuple):
    m: int
    n: int
    k: int


def _tilings(dtype: ct.DType, rows: int, widest: int, depth: int | None) -> list[Tiling]:
    """Those worth trying on the tensor cores. Scales that change along K must not do so within a step."""
    line = math.gcd(_LINE // dtype.size, depth or 0)
    if rows <= _FEW_ROWS:  # the weights stream from memory, so long steps keep more bytes in flight
        return [Tiling(16 if rows <= 16 else 32, 64, lines * line) for lines in ((1,) if depth else (4, 2))]
    return [Tiling(m, n, line) for m, n in _SHAPES if n <= widest and not (depth and _LINE % n)]


def _on_cuda_cores(work_for: Callable[[Tiling], Work], fits_large: bool, room: int) -> tuple[Tiling, ct.Schedule]:
    large, small = Tiling(128, 128, 16), Tiling(64, 64, 16)
    if not fits_large:
        return small, ct.Schedule()
    work = work_for(small)
    return fastest([(x, work.retiled({M: x.m, N: x.n}), ct.Schedule()) for x in (large, small)], room)


def choose(
    kernel_for: Callable[[Tiling], ct.Kernel],
    views: Mapping[str, ArrayInfo | None],
    precision: Precision,
    depth: int | None,
) -> tuple[Tiling, ct.Schedule]:
    """The tiles and the schedule for a product. One kernel is profiled, and stands for the others."""
    a, out = views["a"], views["out"]
    assert a and out
    room, rows, weights = processors(a.device), out.shape[-2], 2 if views["up"] else 1
    is_fixed = mode.is_invariant or a.is_empty or out.is_empty
    if (a.dtype.size >= 4 and precision is None) or (depth or 0) % 16:
        fits_large = a.dtype.size * weights == 4 and not is_fixed
        return _on_cuda_cores(lambda tile: work_of(kernel_for(tile), views.values()), fits_large, room)
    sample = _tilings(a.dtype, 128 if is_fixed else rows, 128 // weights, depth)[0]
    if is_fixed:
        return sample, ct.Schedule()
    work = work_of(kernel_for(sample), views.values())
    by_tma = all(x.way == "tma" for phase in work.phases[1:] for x in phase.transfers if x.name in ("a", "b", "up"))
    promoted = depth or (a.dtype in FP8 and precision is None)  # which holds a second sum
    widest = 256 if not promoted else 192 if by_tma else 128
    if rows <= _FEW_ROWS or not by_tma:
        work = work._replace(schedule=ct.Schedule(cluster={}))
    options = []
    if promoted and a.dtype in FP8 and by_tma and weights == 1 and rows > _FEW_ROWS:  # two take turns with that sum
        each = work.retiled({N: 2 * sample.n})
        options += [(sample, each, replace(schedule, coarsen={N: 2})) for schedule in schedules(each, [None])]
    for tile in _tilings(a.dtype, rows, widest // weights, depth):
        each = work.retiled({M: tile.m, N: tile.n, K: tile.k})
        merges = tile.m * tile.n * weights <= 128 * 128  # which takes registers for a second sum
        options += [(tile, each, schedule) for schedule in schedules(each, [None, "fill"] if merges else [None])]
    return fastest(options, room)


def _as_matrices(a: ArrayInfo, weights: dict[str, ArrayInfo]) -> tuple[ArrayInfo, list[ArrayInfo], Shape]:
    """The operands, with a vector as one row of `a` or one column of a weight, and the shape of their product."""
    for name, info in {"a": a, **weights}.items():
        require_dtype(name, info, (*FLOATS, *FP8, *_BYTES))
        if not info.shape:
            raise ct.TileError(f"{name} has shape (), so is not a matrix or a vector", "give it one dimension or more")
    (name, b), *_ = weights.items()
    for other, info in weights.items():
        if info.dtype is not a.dtype and not any(a.dtype in kind and info.dtype in kind for kind in (FP8, _BYTES)):
            raise ct.TileError(f"a holds {a.dtype} but {other} holds {info.dtype}", "convert them to one type")
        if info.shape != b.shape:
            raise ct.TileError(f"{name} has shape {b.shape} but {other} has {info.shape}", "give them one shape")
    shapes = f"a has shape {a.shape} and {name} has {b.shape}"
    a = a if a.shape[1:] else unsqueezed(a, -2)
    b, *_ = matrices = [info if info.shape[1:] else unsqueezed(info, -1) for info in weights.values()]
    if a.shape[-1] != b.shape[-2]:
        raise ct.TileError(
            f"{shapes}, so K is both {a.shape[-1]} and {b.shape[-2]}",
            "pass [..., M, K] and [..., K, N], transposing one if need be",
        )
    try:
        return a, matrices, (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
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
    if bias and not broadcasts(bias.shape, shape):
        fix = f"pass one of shape {shape[-1:]}"
        raise ct.TileError(f"bias has shape {bias.shape}, which does not broadcast to the result's {shape}", fix)
    if out and out.shape != shape:
        raise ct.TileError(f"out has shape {out.shape}, but the result has {shape}", "pass an array of that shape")
    if out and out_dtype not in (None, out.dtype):
        raise ct.TileError(f"out holds {out.dtype}, but out_dtype is {out_dtype}", "leave out_dtype unset")


def _batch_and_rows(shape: Shape, arrays: Mapping[str, ArrayInfo | None], folds: bool) -> list[Dim]:
    """The merged batch dimensions, and then M, which if it `folds` takes in any that share their weights."""
    strides = [broadcast_strides(info, len(shape))[:-1] for info in arrays.values()]
    weights = [place for place, name in enumerate(arrays) if name in _WEIGHTS]
    strides = [(*steps[:-1], 0) if place in weights else steps for place, steps in enumerate(strides)]
    if not folds:
        return [*merge(shape[:-2], [steps[:-1] for steps in strides]), Dim(shape[-2], tuple(x[-1] for x in strides))]
    dims = merge(shape[:-1], strides)
    has_rows = dims and not any(dims[-1].strides[place] for place in weights)
    return dims if has_rows else [*dims, Dim(1, (0,) * len(arrays))]


def _inner_dims(name: str, info: ArrayInfo, by_row: tuple[int, int], n: int, covered: Covers) -> Dims:
    """An operand's last dimensions. A bias or a scale lacks those that it is constant along."""
    own = dims_of(info)
    if name == "bias":
        inner: Dims = {M: by_row, N: (n, broadcast_strides(info, 1)[-1])}
        return {axis: dim for axis, dim in inner.items() if dim[1]}
    if name.endswith("_scale"):
        sides = zip((M, K) if name == "a_scale" else (K, N), covered, own[-2:], strict=False)
        return {axis // size: by_row if (axis, size) == (M, 1) else dim for axis, size, dim in sides if size}
    if name in _WEIGHTS:
        return {K: own[-2], N: own[-1]}
    return {M: by_row, (K if name == "a" else N): own[-1]}


def _launch(
    arrays: dict[str, ArrayInfo | None], shape: Shape, covered: dict[str, Covers], **options: Any
) -> tuple[ct.Kernel, list[ArrayInfo | None]]:
    """The kernel, and its views of arrays that are all matrices."""
    (rows_covered, left), (right, _) = (covered.get(name, (None, None)) for name in ("a_scale", "b_scale"))
    *batch, rows = _batch_and_rows(shape, arrays, folds=rows_covered in (None, 1))
    specs, views = dict[str, ct.TileSpec | None].fromkeys(arrays), dict[str, ArrayInfo | None].fromkeys(arrays)
    for place, (name, info) in enumerate(arrays.items()):
        if info:
            outer = zip(numbered_axes("B", len(batch)), batch, strict=True)
            dims: Dims = {
                x: (dim.extent, dim.strides[place]) for x, dim in outer if dim.strides[place] or name == "out"
            }
            by_row = rows.extent, rows.strides[place]
            dims |= _inner_dims(name, info, by_row, shape[-1], covered.get(name, (None, None)))
            specs[name] = (ct.write if name == "out" else ct.read)(*dims)
            views[name] = view(info, list(dims.values()))
    depth = math.gcd(left or 0, right or 0) or None
    kernel_for = functools.partial(specialise, product, specs, batches=len(batch), depth=depth, **options)
    tile, schedule = choose(lambda tile: kernel_for(tile=tile), views, options["precision"], depth)
    return kernel_for(schedule=schedule, tile=tile), list(views.values())


def _plan(
    a: ArrayInfo,
    weights: dict[str, ArrayInfo],
    terms: dict[str, ArrayInfo | None],
    given: ArrayInfo | None,
    activation: str | None,
    out_dtype: Any,
    precision: Precision,
    scale_block: Any = None,
) -> Plan:
    """`terms` has the bias and the scales."""
    left, right, shape = _as_matrices(a, weights)
    vectors = [place for place, info in [(-1, next(iter(weights.values()))), (-2, a)] if len(info.shape) == 1]
    result = tuple(extent for place, extent in enumerate(shape, -len(shape)) if place not in vectors)
    wanted = None if out_dtype is None else element_type("out_dtype", out_dtype)
    _check_options(a.dtype, activation, precision)
    _check_epilogue(result, terms["bias"], given, wanted)
    dtype = wanted or default_dtype(a.dtype, [term.dtype for term in terms.values() if term], activation)
    out = given or new_array(a, result, dtype)
    arrays = {"a": left, "b": right[0], "up": right[1] if right[1:] else None, **terms, "out": out}
    for place in vectors:
        for name in ("bias", "out"):
            arrays[name] = unsqueezed(info, place) if (info := arrays[name]) and len(info.shape) >= -1 - place else info
    covered = {
        f"{name}_scale": covers(name, scale, operand, shape[:-2], scale_block)
        for name, operand in [("a", left), ("b", right[0])]
        if (scale := arrays[f"{name}_scale"])
    }
    kernel, views = _launch(arrays, shape, covered, activation=activation, precision=precision)
    return Plan(kernel, [a, *[*weights.values(), None][:2], *terms.values(), out], views)


def _plan_matmul(a: ArrayInfo, b: ArrayInfo, *rest: Any) -> Plan:
    return _plan(a, {"b": b}, dict(zip(_TERMS, rest, strict=False)), *rest[len(_TERMS) :])


def _plan_gated(a: ArrayInfo, gate: ArrayInfo, up: ArrayInfo, out: ArrayInfo | None, *options: Any) -> Plan:
    return _plan(a, {"gate": gate, "up": up}, dict.fromkeys(_TERMS), out, "silu", *options)


_MATMULS = Planner(_plan_matmul, ["a", "b", *_TERMS, "out"], optional=[*_TERMS, "out"])
_GATED = Planner(_plan_gated, ["a", "gate", "up", "out"], optional=["out"])


@library_op
def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    activation: Literal["relu", "gelu", "silu"] | None = None,
    a_scale: Any = None,
    b_scale: Any = None,
    scale_block: int | None = None,
    out: Any = None,
    out_dtype: Any = None,
    precision: Precision = None,
) -> Any:
    """`activation(a @ b + bias)` of `[..., M, K]` and `[..., K, N]`, or of vectors, as in NumPy. The bias broadcasts.

    The result has the operands' type, or bfloat16 for fp8 and int32 for 8-bit integers. Sums are kept in float32,
    and `precision="tf32"` rounds float32 operands. The tensor cores keep only 13 bits of a sum of fp8 products: of 128
    at a time, or of them all if `precision` is "fast".
    `a_scale` and `b_scale`, of shapes `[M/i, K/j]` and `[K/j, N/l]`, multiply blocks of 8-bit operands. `scale_block`
    is a block's side, and is needed only where two sizes would give a scale the same shape.
    """
    plan = _MATMULS.find((a, b, bias, a_scale, b_scale, out), activation, out_dtype, precision, scale_block)
    return plan.run(a, b, None, bias, a_scale, b_scale, out)[-1]


@library_op
def gated_matmul(
    a: Any, gate: Any, up: Any, *, out: Any = None, out_dtype: Any = None, precision: Precision = None
) -> Any:
    """`silu(a @ gate) * (a @ up)` in one kernel. Shapes, types and options are those of `matmul`."""
    plan = _GATED.find((a, gate, up, out), out_dtype, precision)
    return plan.run(a, gate, up, None, None, None, out)[-1]
