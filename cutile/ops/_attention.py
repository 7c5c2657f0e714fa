"""Attention over dense or ragged batches: its checks, and its choice of tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import cutile as ct
from cutile.common.invariance import mode
from cutile.grammar.schedule import Split
from cutile.lowering.cost.search import fastest
from cutile.lowering.cost.work import Work
from cutile.ops._attention_kernel import B, D, E, Form, H, Q, S, Tiling, attend, quick_tanh
from cutile.ops._checks import (
    FLOATS,
    INDICES,
    broadcasts,
    require_all,
    require_count,
    require_dtype,
    require_number,
    require_probability,
    shapes_of,
)
from cutile.ops._library import library_op
from cutile.ops._plans import Plan, Planner, new_array, specialise, work_of
from cutile.ops._seeds import check_seeds, seed_forms
from cutile.ops._views import broadcast_strides, view
from cutile.runtime.arrays.memory import ArrayInfo
from cutile.runtime.launch.occupancy import processors

OPERANDS = ("q", "k", "v", "table", "q_ends", "k_ends", "mask", "sinks", "seed", "out", "lse")
SCALARS = ("scale", "cap", "window", "dropout", "gain")

FEW_KEYS = 1024
_WIDEST_HEAD = 256
_FEW_QUERIES = 64
_LONG_SEQUENCE = 2**29  # beyond this, a place plus a window may not fit 32 bits

Specs = dict[str, ct.TileSpec | None]


def tiles(dtype: ct.DType, width: int, keys: int, causal: bool) -> list[tuple[int, int]]:
    """The rows and the keys in each tile that is worth trying: for so many rows, the most that do not spill."""
    if dtype.size > 2:
        return [(32, 32)]
    if width > 128:
        return [(64, 64), (128, 80 if keys > FEW_KEYS else 64)]
    narrow = [(192, 128)] if causal else [(192, 160), (128, 208)]
    return [(64, 128), (128, 128), *narrow * (width <= 64)]


def packed(rows: int, keys: int, heads: int, group: int, queries: int) -> Tiling:
    """A tile of at most so many rows, with as many of a group's heads as fit, and then with up to so many queries."""
    most = min(group, rows)
    shared = most if group == heads else next(count for count in range(most, 0, -1) if group % count == 0)
    least = 8 if shared == 1 else 1  # a single row would not go to the tensor cores
    return Tiling(shared, min(rows // shared, max(1 << max(queries - 1, 0).bit_length(), least)), keys)


def choose(
    work_for: Callable[[Tiling], Work], q: ArrayInfo, k: ArrayInfo, shapes: list[tuple[int, int]], splits: bool
) -> tuple[Tiling, ct.Schedule]:
    """The tile and the schedule for a dense q and k. One kernel is profiled, and stands for those of other rows."""
    if q.is_empty or k.is_empty:
        return Tiling(1, *shapes[0]), ct.Schedule()
    work, options = work_for(Tiling(1, *shapes[0])), [(shape, ct.Schedule(cluster={})) for shape in shapes]
    if splits:  # few rows merge sooner
        rows = 16 if q.shape[2] <= 16 and q.dtype.size == 2 else shapes[0][0]
        options.append(((rows, shapes[0][1]), ct.Schedule(cluster={}, split="fill")))
    works = [((rows, keys), work.retiled({Q: rows, S: keys}), each) for (rows, keys), each in options]
    shape, schedule = fastest(works, processors(q.device))
    return Tiling(1, *shape), ct.Schedule(split=schedule.split)


def choose_packed(
    work_for: Callable[[Tiling], Work],
    q: ArrayInfo,
    group: int,
    shapes: list[tuple[int, int]],
    ragged: bool,
    splits: bool,
) -> tuple[Tiling, ct.Schedule]:
    """For so few queries that a group's heads share a tile, and read their keys once."""
    _, heads, queries, _ = q.shape
    rows, keys = shapes[:2][-1] if queries * group > shapes[0][0] else shapes[0]
    tile = packed(rows, keys, heads, group, rows if ragged else queries)
    return tile, ct.Schedule(
        split=best_split(work_for(tile), ["fill"], q.device) if splits and not q.is_empty else None
    )


def best_split(work: Work, splits: Sequence[Split], device: int) -> Split | None:
    options = [(split, work, ct.Schedule(cluster={}, split=split)) for split in (None, *splits)]
    return fastest(options, processors(device))[0]


def typical(info: ArrayInfo, batch: int) -> ArrayInfo:
    """A ragged batch as a dense one of equal sequences."""
    tokens, heads, width = info.shape
    return new_array(info, (batch, heads, -(-tokens // max(batch, 1)), width), info.dtype)


def head_rules(q: ArrayInfo, k: ArrayInfo, v: ArrayInfo, shared: int, widest: int) -> dict[str, bool]:
    """Whether each rule holds, by its fix, where the keys have `shared` heads."""
    return {
        "give the keys and the values one shape, but for the last dimension": k.shape[:-1] == v.shape[:-1],
        "give q and the keys one head size": q.shape[-1] == k.shape[-1],
        "give q a multiple of the keys' heads": q.shape[1] % shared == 0 if shared else q.shape[1] == 0,
        f"use head sizes from 1 to {widest}": all(1 <= info.shape[-1] <= widest for info in (q, v)),
    }


def score_scale(q: ArrayInfo, scale: Any) -> float:
    return q.shape[-1] ** -0.5 if scale is None else require_number("scale", scale, "a finite number", math.isfinite)


def reach(window: Any, longest: int) -> Any:
    """The kernel's window."""
    if window is None:
        return None
    return (np.int64 if longest > _LONG_SEQUENCE else int)(min(require_count("window", window), longest))


def check_sinks(sinks: ArrayInfo | None, heads: int) -> None:
    if sinks:
        require_dtype("sinks", sinks, FLOATS)
        require_all(shapes_of(sinks=sinks), {f"give one for each of the {heads} heads of q": sinks.shape == (heads,)})


def _check_arrays(q: ArrayInfo, k: ArrayInfo, v: ArrayInfo, ragged: bool) -> None:
    rank, layout = (3, "[tokens, heads, dim] with q_ends") if ragged else (4, "[batch, heads, seq, dim]")
    require_dtype("q", q, FLOATS)
    for name, info in {"q": q, "k": k, "v": v}.items():
        if len(info.shape) != rank:
            raise ct.TileError(f"{name} has shape {info.shape}", f"pass {layout}")
        if info.dtype is not q.dtype:
            raise ct.TileError(f"q holds {q.dtype} but {name} holds {info.dtype}", "convert them to one type")
    rules = head_rules(q, k, v, k.shape[1], _WIDEST_HEAD)
    rules["give q and k one batch size"] = ragged or q.shape[0] == k.shape[0]
    require_all(f"{shapes_of(q=q, k=k, v=v)}, as {layout}", rules)


def _check_ends(q_ends: ArrayInfo | None, k_ends: ArrayInfo | None, mask: ArrayInfo | None) -> None:
    if not (q_ends and k_ends):
        raise ct.TileError("a ragged batch needs both q_ends and k_ends", "pass both, which may be one array")
    for name, info in {"q_ends": q_ends, "k_ends": k_ends}.items():
        require_dtype(name, info, INDICES)
    if len(q_ends.shape) != 1 or q_ends.shape != k_ends.shape:
        raise ct.TileError(
            f"q_ends has shape {q_ends.shape} and k_ends has {k_ends.shape}",
            "give each the cumulative end of every sequence, with no leading 0",
        )
    if mask:
        raise ct.TileError("a ragged batch takes no mask", "use causal and window, or pad it to a dense batch")


def _mask_dims(mask: ArrayInfo, scores: tuple[int, ...]) -> dict[ct.Axis, tuple[int, int]]:
    """Its extent and stride along each axis that it is not constant along."""
    require_dtype("mask", mask, (ct.bool, *FLOATS))
    if not broadcasts(mask.shape, scores):
        message = f"mask has shape {mask.shape}, which does not broadcast to the scores' {scores}"
        raise ct.TileError(message, "pass [batch, heads, queries, keys], with 1 for any of them")
    dims = zip((B, H, Q, S), scores, broadcast_strides(mask, 4), strict=True)
    return {axis: (extent, stride) for axis, extent, stride in dims if stride or mask.is_empty}


def _scalars(q: ArrayInfo, longest: int, scale: Any, cap: Any, window: Any, dropout: Any) -> dict[str, Any]:
    if cap is not None:
        cap = require_number("soft_cap", cap, "a positive number", lambda value: 0 < value < math.inf)
    dropout = require_probability("dropout", dropout) or None
    gain = dropout and (1 / (1 - dropout) if dropout < 1 else 1.0)
    return dict(
        zip(SCALARS, [score_scale(q, scale) / (cap or 1), cap, reach(window, longest), dropout, gain], strict=True)
    )


def kernel_for(
    specs: Specs, scalars: Mapping[str, Any], form: Form, tile: Tiling, schedule: ct.Schedule | None = None
) -> ct.Kernel:
    """The operands that `specs` leaves out are absent, but for a seed that is a number."""
    numbers = {name for name, value in scalars.items() if value is not None}
    absent = {*OPERANDS, *SCALARS} - numbers - ({"seed"} if "dropout" in numbers else set())
    return specialise(attend, dict.fromkeys(sorted(absent)) | specs, schedule, tile=tile, form=form)


def _specs(group: int, ragged: bool, return_lse: bool) -> Specs:
    queries, keys = ((Q, H), (S, H // group)) if ragged else ((B, H, Q), (B, H // group, S))
    ends = ct.read(B) if ragged else None
    inputs = {"q": ct.read(*queries, D), "k": ct.read(*keys, D), "v": ct.read(*keys, E), "q_ends": ends, "k_ends": ends}
    return inputs | {"out": ct.write(*queries, E), "lse": ct.write(*queries) if return_lse else None}


def _tile_and_schedule(
    dense: list[ArrayInfo], scalars: dict[str, Any], form: Form, ragged: bool, is_crowded: bool
) -> tuple[Tiling, ct.Schedule]:
    """`is_crowded` if a step also holds a tile of the mask or of random numbers, which leaves room for fewer keys."""
    q, k, v = dense
    (_, heads, queries, _), keys = q.shape, 0 if mode.is_invariant else k.shape[2]
    group, plain = max(heads // max(k.shape[1], 1), 1), scalars | {"dropout": None}
    shapes = tiles(q.dtype, max(q.shape[-1], v.shape[-1]), keys, form.causal)
    shapes = [(rows, min(step, 64)) for rows, step in shapes[:2]] if is_crowded else shapes
    splits = not ragged and min(keys, scalars["window"] or keys) > FEW_KEYS

    def work_for(tile: Tiling) -> Work:
        arrays = {"q": q, "k": k, "v": v, "out": new_array(q, (*q.shape[:-1], form.width), q.dtype)}
        sample = kernel_for(_specs(group, False, False), plain, form, tile)
        return work_of(sample, map(arrays.get, OPERANDS), list(plain.values()))

    if group > 1 and queries <= _FEW_QUERIES and not (ragged and mode.is_invariant):
        tile, schedule = choose_packed(work_for, q, group, shapes, ragged, splits)
    elif mode.is_invariant:
        tile, schedule = Tiling(1, *shapes[:2][-1]), ct.Schedule()
    else:
        tile, schedule = choose(work_for, q, k, shapes, splits)
    return tile, ct.Schedule(reverse=[Q]) if ragged and form.causal else schedule  # a run's last tiles have most work


def _plan(
    q: ArrayInfo,
    k: ArrayInfo,
    v: ArrayInfo,
    q_ends: ArrayInfo | None,
    k_ends: ArrayInfo | None,
    mask: ArrayInfo | None,
    sinks: ArrayInfo | None,
    seeds: ArrayInfo | None,
    causal: bool,
    return_lse: bool,
    *options: Any,
) -> Plan:
    if ragged := bool(q_ends or k_ends):
        _check_ends(q_ends, k_ends, mask)
    _check_arrays(q, k, v, ragged)
    check_sinks(sinks, q.shape[1])
    queries, keys = (info.shape[0 if ragged else 2] for info in (q, k))
    scalars = _scalars(q, max(queries, keys), *options)
    cap, mask_dims = scalars["cap"], _mask_dims(mask, (*q.shape[:3], keys)) if mask else {}
    tanh = None if cap is None else quick_tanh if q.dtype.size == 2 and cap <= 256 else ct.tanh
    alone = check_seeds(seeds, (q_ends or q).shape[:1]) and bool(scalars["dropout"])
    form = Form(v.shape[-1], causal and (ragged or queries > 1), tanh, alone=alone)
    out = new_array(q, (*q.shape[:-1], v.shape[-1]), q.dtype)
    lse = new_array(q, q.shape[:-1], q.dtype.arithmetic) if return_lse else None
    dense = [typical(x, q_ends.shape[0]) for x in (q, k, v)] if q_ends else [q, k, v]
    is_crowded = bool(scalars["dropout"] or mask_dims.keys() >= {Q, S})
    specs = _specs(max(q.shape[1] // max(k.shape[1], 1), 1), ragged, return_lse)
    specs |= {"mask": mask and ct.read(*mask_dims), "sinks": sinks and ct.read(H)}
    specs |= {"seed": ct.read(*[B] * len(seeds.shape))} if seeds else {}
    kernel = kernel_for(specs, scalars, form, *_tile_and_schedule(dense, scalars, form, ragged, is_crowded))
    operands = [q, k, v, None, q_ends, k_ends, mask, sinks, seeds, out, lse]
    views = [*operands[:6], mask and view(mask, list(mask_dims.values())), *operands[7:]]
    return Plan(kernel, operands, views, list(scalars.values()))


_OPTIONAL = ["q_ends", "k_ends", "mask", "sinks", "seed"]
_ATTENTIONS = Planner(_plan, ["q", "k", "v", *_OPTIONAL], _OPTIONAL)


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
    mask: Any = None,
    sinks: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    q_ends: Any = None,
    k_ends: Any = None,
    return_lse: bool = False,
) -> Any:
    """`softmax(scale * q @ kᵀ) @ v` over `[batch, heads, seq, dim]`. `k` and `v` may have fewer heads than `q`.

    The last query stands at the last key. Under `causal` a query sees no later key, and under `window` only keys fewer
    than that many places away. A query that sees none gives zeros. `soft_cap` makes each score `cap * tanh(s / cap)`.
    `mask` broadcasts to the scores, and is true where a key is seen or else is added to them. `sinks` has a logit for
    each head, which joins the denominator. `dropout` zeroes that share of the weights, as `seed` decides.
    With `q_ends` and `k_ends`, the cumulative ends of ragged sequences, the arrays are `[tokens, heads, dim]`, and
    result rows past the last end are zero.
    With `return_lse`, the result is a pair whose second item is the log-sum-exp of each query's scores.
    """
    seeds, seed = seed_forms(seed) if dropout and require_probability("dropout", dropout) else (None, None)
    arrays = (q, k, v, q_ends, k_ends, mask, sinks, seeds)
    plan = _ATTENTIONS.find(arrays, bool(causal), bool(return_lse), scale, soft_cap, window, dropout)
    *_, out, lse = plan.run(q, k, v, None, q_ends, k_ends, mask, sinks, seed, None, None)
    return (out, lse) if return_lse else out
