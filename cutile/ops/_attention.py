"""Attention by online softmax, over dense or ragged batches."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import cutile as ct
from cutile.lowering.cost.search import fastest
from cutile.ops._checks import FLOATS, require_dtype, require_number
from cutile.ops._library import library_op
from cutile.ops._plans import ABSENT, MaybeOperand, Plan, Planner, new_array, specialise, work_of
from cutile.ops._views import view
from cutile.runtime.arrays.memory import ArrayInfo
from cutile.runtime.launch.occupancy import processors

B, H, Q, S, D, E = ct.axes("B H Q S D E")

_WIDEST_HEAD = 256
_FEW_KEYS = 1024
_LONG_SEQUENCE = 2**29  # beyond this, a place plus a window may not fit 32 bits


def merge_softmax(a: ct.State, b: ct.State) -> dict[str, ct.Tile]:
    top = ct.maximum(a.top, b.top)
    first, second = ct.exp(a.top - top), ct.exp(b.top - top)
    return {"top": top, "total": a.total * first + b.total * second, "acc": a.acc * first + b.acc * second}


def attend(
    q: ct.Operand,
    k: ct.Operand,
    v: ct.Operand,
    q_ends: MaybeOperand,
    k_ends: MaybeOperand,
    out: ct.Operand,
    lse: MaybeOperand,
    scale: ct.Tile,
    cap: ct.Tile,
    window: ct.Tile,
    *,
    bq: int,
    bs: int,
    causal: bool,
    tanh: Callable[[ct.Tile], ct.Tile] | None,
    windowed: bool,
) -> None:
    dtype = q.dtype.arithmetic
    runs = {Q: q_ends} if isinstance(q_ends, ct.Operand) else None
    for block in ct.blocks({Q: bq, H: 1} if runs else {B: 1, H: 1, Q: bq}, runs=runs, rest=bool(runs)):
        keys = block.run(S, k_ends) if isinstance(k_ends, ct.Operand) else block
        # The last query stands at the last key.
        shift = keys.end(S) - (ct.minimum(runs[Q][block], ct.extent(Q)) if runs else ct.extent(Q))
        behind, ahead = window - 1 if windowed else None, 0 if causal else window - 1 if windowed else None
        start = None if behind is None else block.start(Q) + shift - behind
        stop = None if ahead is None else block.end(Q) + shift + ahead
        top = ct.full(block.shape(Q), dtype.limits[0], dtype)  # finite, so that a row with no key yet has no NaN
        total, acc = ct.zeros(block.shape(Q), dtype), ct.zeros(block.shape(Q, E), dtype)
        for step in keys.walk({S: bs}, start=start, stop=stop, merge=merge_softmax):
            scores = ct.dot(q[step], k[step], over=D) * scale
            scores = tanh(scores) * cap if tanh else scores
            if behind is not None:
                scores = ct.where(step.index(S) >= step.index(Q) + (shift - behind), scores, -math.inf)
            if ahead is not None:
                scores = ct.where(step.index(S) <= step.index(Q) + (shift + ahead), scores, -math.inf)
            new_top = ct.maximum(top, scores.max(S))
            weights, decay = ct.exp(scores - new_top), ct.exp(top - new_top)
            total = total * decay + weights.sum(S)
            acc = acc * decay + ct.dot(weights.astype(v.dtype), v[step], over=S)
            top = new_top
        out[block] = acc / ct.where(total == 0, 1, total)
        if isinstance(lse, ct.Operand):
            logs = top + ct.log(total)
            lse[block] = ct.where(block.start(B) < ct.extent(B), logs, 0) if runs else logs


def _quick_tanh(x: ct.Tile) -> ct.Tile:
    """Cheaper than `ct.tanh`, and within 2e-7 of it, which is enough for a 16-bit score under a modest cap."""
    return ct.fma(1 / (1 + ct.exp2(x * (2 * math.log2(math.e)))), -2.0, 1.0)


def tiles(dtype: ct.DType, width: int, keys: int, causal: bool) -> list[tuple[int, int]]:
    """The queries and the keys in each tile that is worth trying: for so many queries, the most that do not spill."""
    if dtype.size > 2:
        return [(32, 32)]
    if width > 128:
        return [(64, 64), (128, 80 if keys > _FEW_KEYS else 64)]
    return [(64, 128), (128, 128), *[(192, 128 if causal else 160)] * (width <= 64)]


def choose(
    kernel_for: Callable[[int, int], ct.Kernel],
    arrays: Sequence[ArrayInfo],
    scalars: Sequence[Any],
    causal: bool,
    splits: bool,
) -> tuple[int, int, ct.Schedule]:
    """The tile and the schedule for a dense q, k and v. One kernel is profiled, and stands for those of other rows."""
    q, k, v = arrays
    shapes = tiles(q.dtype, max(q.shape[-1], v.shape[-1]), k.shape[-2], causal)
    if q.is_empty or k.is_empty:
        return *shapes[0], ct.Schedule()
    out = new_array(q, (*q.shape[:-1], v.shape[-1]), q.dtype)
    work = work_of(kernel_for(*shapes[0]), [q, k, v, None, None, out, None], scalars)
    options = [(shape, ct.Schedule(cluster={})) for shape in shapes]
    if splits:  # few rows merge sooner
        bq = 16 if q.shape[-2] <= 16 and q.dtype.size == 2 else shapes[0][0]
        options.append(((bq, shapes[0][1]), ct.Schedule(cluster={}, split="fill")))
    shape, schedule = fastest([(x, work.retiled({Q: x[0]}), each) for x, each in options], processors(q.device))
    return *shape, ct.Schedule(split=schedule.split)


def _typical(info: ArrayInfo, batch: int) -> ArrayInfo:
    """A ragged batch as a dense one of equal sequences."""
    tokens, heads, width = info.shape
    return new_array(info, (batch, heads, -(-tokens // max(batch, 1)), width), info.dtype)


def head_rules(q: ArrayInfo, k: ArrayInfo, v: ArrayInfo, shared: int) -> dict[str, bool]:
    """Whether each rule holds, by its fix, where the keys have `shared` heads."""
    return {
        "give the keys and the values one shape, but for the last dimension": k.shape[:-1] == v.shape[:-1],
        "give q and the keys one head size": q.shape[-1] == k.shape[-1],
        "give q a multiple of the keys' heads": q.shape[1] % shared == 0 if shared else q.shape[1] == 0,
        f"use head sizes from 1 to {_WIDEST_HEAD}": all(1 <= info.shape[-1] <= _WIDEST_HEAD for info in (q, v)),
    }


def score_scale(q: ArrayInfo, scale: Any) -> float:
    return q.shape[-1] ** -0.5 if scale is None else require_number("scale", scale, "a finite number", math.isfinite)


def _check_arrays(q: ArrayInfo, k: ArrayInfo, v: ArrayInfo, ragged: bool) -> None:
    rank, layout = (3, "[tokens, heads, dim] with q_ends") if ragged else (4, "[batch, heads, seq, dim]")
    require_dtype("q", q, FLOATS)
    for name, info in {"q": q, "k": k, "v": v}.items():
        if len(info.shape) != rank:
            raise ct.TileError(f"{name} has shape {info.shape}", f"pass {layout}")
        if info.dtype is not q.dtype:
            raise ct.TileError(f"q holds {q.dtype} but {name} holds {info.dtype}", "convert them to one type")
    rules = head_rules(q, k, v, k.shape[1]) | {"give q and k one batch size": ragged or q.shape[0] == k.shape[0]}
    for fix, holds in rules.items():
        if not holds:
            raise ct.TileError(f"q, k and v have shapes {q.shape}, {k.shape} and {v.shape}, as {layout}", fix)


def _check_ends(q_ends: ArrayInfo | None, k_ends: ArrayInfo | None) -> None:
    if not (q_ends and k_ends):
        raise ct.TileError("a ragged batch needs both q_ends and k_ends", "pass both, which may be one array")
    for name, info in {"q_ends": q_ends, "k_ends": k_ends}.items():
        require_dtype(name, info, (ct.int32, ct.int64))
    if len(q_ends.shape) != 1 or q_ends.shape != k_ends.shape:
        raise ct.TileError(
            f"q_ends has shape {q_ends.shape} and k_ends has {k_ends.shape}",
            "give each the cumulative end of every sequence, with no leading 0",
        )


def _scalars(q: ArrayInfo, longest: int, scale: Any, soft_cap: Any, window: Any) -> list[Any]:
    """The kernel's scale, cap and window."""
    scale, cap = score_scale(q, scale), 1.0
    if soft_cap is not None:
        cap = require_number("soft_cap", soft_cap, "a positive number", lambda value: 0 < value < math.inf)
    if window is not None:
        require_number("window", window, "a whole number, 1 or more", lambda value: value >= 1 and value.is_integer())
    reach = ABSENT if window is None else (np.int64 if longest > _LONG_SEQUENCE else int)(min(int(window), longest))
    return [scale / cap, cap, reach]


def _specs(group: int, ragged: bool, return_lse: bool) -> dict[str, ct.TileSpec | None]:
    queries, keys = ((Q, H), (S, H // group)) if ragged else ((B, H, Q), (B, H // group, S))
    ends = ct.read(B) if ragged else None
    inputs = {"q": ct.read(*queries, D), "k": ct.read(*keys, D), "v": ct.read(*keys, E), "q_ends": ends, "k_ends": ends}
    return inputs | {"out": ct.write(*queries, E), "lse": ct.write(*queries) if return_lse else None}


def _heads_as_queries(info: ArrayInfo, group: int) -> ArrayInfo:
    """An array with one query, seen with a group's heads as its queries, so that they read their keys once."""
    batch, (heads, stride), _, *rest = zip(info.shape, info.strides, strict=True)
    return view(info, [batch, (heads // group, stride * group), (group, stride), *rest])


def _plan(
    q: ArrayInfo,
    k: ArrayInfo,
    v: ArrayInfo,
    q_ends: ArrayInfo | None,
    k_ends: ArrayInfo | None,
    causal: bool,
    scale: Any,
    soft_cap: Any,
    window: Any,
    return_lse: bool,
) -> Plan:
    if ragged := bool(q_ends or k_ends):
        _check_ends(q_ends, k_ends)
    _check_arrays(q, k, v, ragged)
    queries, keys = (info.shape[0 if ragged else 2] for info in (q, k))
    scalars = _scalars(q, max(queries, keys), scale, soft_cap, window)
    out = new_array(q, (*q.shape[:-1], v.shape[-1]), q.dtype)
    lse = new_array(q, q.shape[:-1], q.dtype.arithmetic) if return_lse else None
    operands = views = [q, k, v, q_ends, k_ends, out, lse]
    group = max(q.shape[1] // max(k.shape[1], 1), 1)
    if queries == 1 and group > 1 and not ragged and window is None:  # a group's heads all see every key
        views = [_heads_as_queries(q, group), *operands[1:5], *(x and _heads_as_queries(x, group) for x in (out, lse))]
        group, causal = 1, False
    flags = {
        "causal": causal,
        "tanh": None if soft_cap is None else _quick_tanh if q.dtype.size == 2 and soft_cap <= 256 else ct.tanh,
        "windowed": window is not None,
    }
    dense = [_typical(x, q_ends.shape[0]) for x in (q, k, v)] if q_ends else [views[0] or q, k, v]
    splits = not ragged and min(keys, window or keys) > _FEW_KEYS
    sample = functools.partial(specialise, attend, _specs(group, False, False), None, **flags)
    bq, bs, schedule = choose(lambda bq, bs: sample(bq=bq, bs=bs), dense, scalars, causal, splits)
    if ragged and causal:  # a run's last tiles have the most work
        schedule = ct.Schedule(reverse=[Q])
    kernel = specialise(attend, _specs(group, ragged, return_lse), schedule, bq=bq, bs=bs, **flags)
    return Plan(kernel, operands, views, scalars)


_ATTENTIONS = Planner(_plan, ["q", "k", "v", "q_ends", "k_ends"], optional=["q_ends", "k_ends"])


@library_op
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    q_ends: Any = None,
    k_ends: Any = None,
    return_lse: bool = False,
) -> Any:
    """`softmax(scale * q @ kᵀ) @ v` over `[batch, heads, seq, dim]`. `k` and `v` may have fewer heads than `q`.

    The last query stands at the last key. Under `causal` a query sees no later key, and under `window` only keys fewer
    than that many places away. A query that sees none gives zeros. `soft_cap` makes each score `cap * tanh(s / cap)`.
    With `q_ends` and `k_ends`, the cumulative ends of ragged sequences, the arrays are `[tokens, heads, dim]`, and
    result rows past the last end are zero.
    With `return_lse`, the result is a pair whose second item is the log-sum-exp of each query's scores.
    """
    plan = _ATTENTIONS.find((q, k, v, q_ends, k_ends), bool(causal), scale, soft_cap, window, bool(return_lse))
    *_, out, lse = plan.run(q, k, v, q_ends, k_ends, None, None)
    return (out, lse) if return_lse else out
