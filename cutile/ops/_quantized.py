"""Products with quantised weights, which are decoded in registers on their way to the tensor cores."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import cutile as ct
from cutile.common.invariance import mode
from cutile.lowering.cost.search import ranked
from cutile.ops._checks import FLOATS, require_dtype
from cutile.ops._formats import STORED_TILE, K, N, specs
from cutile.ops._library import library_op
from cutile.ops._plans import Plan, Planner, new_array, specialise, work_of
from cutile.ops._views import Dim, Shape, as_rows, merge, numbered_axes
from cutile.ops._weights import QuantizedWeight
from cutile.runtime.arrays.memory import ArrayInfo
from cutile.runtime.launch.occupancy import processors

(M,) = ct.axes("M")

Tile = tuple[int, int, int]

_FEW_ROWS = [ct.Schedule(split="fill", persistent=False, cluster={}), ct.Schedule(split="stream", cluster={})]
_SHORT = 0.1  # of a call's time


def quantized_product(
    a: ct.Operand,
    w: ct.Operand,
    scales: ct.Operand,
    zeros: ct.Operand | None,
    codebook: ct.Operand | None,
    out: ct.Operand,
    *,
    batches: int,
    tile: Tile,
) -> None:
    bm, bn, bk = tile
    for block in ct.blocks({**dict.fromkeys(numbered_axes("B", batches), 1), N: bn, M: bm}):
        acc = ct.zeros(block.shape(M, N), a.dtype.arithmetic)
        for step in block.walk({K: bk}):
            acc += ct.dot(w[step], a[step], over=K)
        out[block] = acc


def gather(a: ct.Operand, order: ct.Operand, out: ct.Operand, *, batches: int) -> None:
    """Brings the columns of `a` into the order of a weight's stored rows, once for all the product's tiles."""
    for block in ct.blocks({**dict.fromkeys(numbered_axes("B", batches), 1), M: 4, K: 256}):
        out[block] = a[block.at({K: order[block]})]


def choose(kernel_for: Callable[[Tile], ct.Kernel], views: Sequence[ArrayInfo | None]) -> tuple[Tile, ct.Schedule]:
    """The tile's M, N and K, and the schedule."""
    a, out = views[0], views[-1]
    assert a and out
    if a.dtype.size > 2:
        return (16, 32, 32), ct.Schedule()
    if mode.is_invariant:
        return (64, STORED_TILE, STORED_TILE), ct.Schedule()
    rows = a.shape[-2]
    tile = next(size for size in (8, 16, 32, 64, 128) if rows <= size or size == 128), STORED_TILE, STORED_TILE
    if rows > 16 or a.is_empty or out.is_empty:
        return tile, ct.Schedule(split="stream" if rows <= 128 else None)
    work = work_of(kernel_for(tile), views)
    _, schedule, found = ranked([(tile, work, schedule) for schedule in _FEW_ROWS], processors(a.device))[0]
    merging = sum(cost.cycles for cost in found.costs if cost.cause == "merging")
    if schedule.split == "stream" and merging > _SHORT * found.cycles:  # it pays to keep memory's queue short for them
        return tile, replace(schedule, depth=4)
    return tile, schedule


def _rows(a: ArrayInfo, words: ArrayInfo, shape: Shape, width: int) -> tuple[ArrayInfo, list[ct.Axis], list[ArrayInfo]]:
    """A new result with rows of some width, the axes before the last, and views of `a` and the result with those."""
    require_dtype("a", a, FLOATS)
    if a.shape[-1:] != shape[:1]:
        raise ct.TileError(f"a has shape {a.shape} and the weight has {shape}", "pass [..., K] and [K, N]")
    if a.device != words.device:
        raise ct.TileError(
            f"a is on {a.place} but the weight is on {words.place}", "move one, as with weight.to_device()"
        )
    out = new_array(a, (*a.shape[:-1], width), a.dtype)
    dims = merge(a.shape[:-1], [a.strides[:-1], out.strides[:-1]]) or [Dim(1, (0, 0))]
    return out, [*numbered_axes("B", len(dims) - 1), M], as_rows(dims, a, out)


def _plan_gather(a: ArrayInfo, order: ArrayInfo, shape: Shape) -> Plan:
    out, rows, (a_view, out_view) = _rows(a, order, shape, shape[0])
    every = {"a": ct.read(*rows, K), "order": ct.read(K), "out": ct.write(*rows, K)}
    return Plan(specialise(gather, every, batches=len(rows) - 1), [a, order, out], [a_view, order, out_view])


def _plan(a: ArrayInfo, *rest: Any) -> Plan:
    *arrays, format, group, shape = rest
    words, _, zeros, _ = arrays
    out, rows, (a_view, out_view) = _rows(a, words, shape, shape[1])
    every = specs(format, group, zeros is not None, a.dtype) | {"a": ct.read(*rows, K), "out": ct.write(*rows, N)}
    kernel_for = functools.partial(specialise, quantized_product, every, batches=len(rows) - 1)
    views = [a_view, *arrays, out_view]
    tile, schedule = choose(lambda tile: kernel_for(tile=tile), views)
    return Plan(kernel_for(schedule, tile=tile), [a, *arrays, out], views)


_GATHERS = Planner(_plan_gather, ["a", "order"])
_PRODUCTS = Planner(_plan, ["a", "words", "scales", "zeros", "codebook"], optional=["zeros", "codebook"])


@library_op
def quantized_matmul(a: Any, weight: QuantizedWeight) -> Any:
    """`a @ weight` of `[..., K]` and `[K, N]`. The weight is decoded in the type of `a`, which the result has too."""
    if not isinstance(weight, QuantizedWeight):
        raise ct.TileError(f"weight is a {type(weight).__name__}", "pass the result of ct.ops.quantize(w)")
    if weight.order is not None:
        a = _GATHERS.find((a, weight.order), weight.shape).run(a, weight.order, None)[-1]
    arrays = (a, weight.words, weight.scales, weight.zeros, weight.codebook)
    return _PRODUCTS.find(arrays, weight.format, weight.group, weight.shape).run(*arrays, None)[-1]
