"""Matrix products in which each run of rows has its own weights."""

from __future__ import annotations

from typing import Any

import cutile as ct
from cutile.common.invariance import mode
from cutile.lowering.cost.search import fastest, schedules
from cutile.ops._checks import FLOATS, FP8, default_dtype, require_dtype
from cutile.ops._library import library_op
from cutile.ops._plans import Plan, Planner, new_array, specialise, work_of
from cutile.runtime.arrays.memory import ArrayInfo
from cutile.runtime.launch.occupancy import processors

G, M, N, K = ct.axes("G M N K")

Tile = tuple[int, int, int]

_SHAPES = [(128, 256), (128, 128), (64, 128), (32, 128)]
_SPECS = {"a": ct.read(M, K), "b": ct.read(G, K, N), "ends": ct.read(G), "out": ct.write(M, N)}


def grouped_product(a: ct.Operand, b: ct.Operand, ends: ct.Operand, out: ct.Operand, *, tile: Tile) -> None:
    bm, bn, bk = tile
    for block in ct.blocks({M: bm, N: bn}, runs={M: ends}, rest=True):
        acc = ct.zeros(block.shape(M, N), a.dtype.arithmetic)
        most = ct.where(block.start(G) < ct.extent(G), ct.extent(K), 0)  # the rest takes no steps, so stays zero
        for step in block.walk({K: bk}, steps=(0, most)):
            acc += ct.dot(a[step], b[step], over=K)
        out[block] = acc


def choose(operands: list[ArrayInfo]) -> Tile:
    """One kernel is profiled, and stands for the others."""
    a, depth = operands[0], 128 // operands[0].dtype.size
    if a.dtype.size > 2:
        return 64, 64, 16
    if mode.is_invariant or any(info.is_empty for info in operands):
        return 128, 128, depth
    work = work_of(specialise(grouped_product, _SPECS, tile=(128, 128, depth)), operands)
    shapes = _SHAPES[a.dtype in FP8 :]  # fp8's promotion holds a second sum
    sized = [((m, n, depth), work.retiled({M: m, N: n})) for m, n in shapes]
    return fastest([(tile, x, each) for tile, x in sized for each in schedules(x, [None])], processors(a.device))[0]


def _plan(a: ArrayInfo, b: ArrayInfo, ends: ArrayInfo) -> Plan:
    require_dtype("a", a, (*FLOATS, *FP8))
    require_dtype("b", b, FP8 if a.dtype in FP8 else (a.dtype,))
    require_dtype("ends", ends, (ct.int32, ct.int64))
    if (len(a.shape), len(b.shape)) != (2, 3) or b.shape[:2] != (*ends.shape, a.shape[1]):
        raise ct.TileError(
            f"a, b and ends have shapes {a.shape}, {b.shape} and {ends.shape}",
            "pass [tokens, K], [groups, K, N] and the cumulative end of each group, with no leading 0",
        )
    out = new_array(a, (a.shape[0], b.shape[2]), default_dtype(a.dtype))
    operands = [a, b, ends, out]
    return Plan(specialise(grouped_product, _SPECS, tile=choose(operands)), operands, operands)


_PRODUCTS = Planner(_plan, ["a", "b", "ends"])


@library_op
def grouped_matmul(a: Any, b: Any, ends: Any) -> Any:
    """`a[ends[g - 1]:ends[g]] @ b[g]` for each group `g`, of `[tokens, K]` and `[groups, K, N]`.

    `ends` is read on the device. Groups may be empty. Result rows past the last end are zero.
    """
    return _PRODUCTS.find((a, b, ends)).run(a, b, ends, None)[-1]
