"""Attention over a paged cache of keys and values: its checks, and its choice of tiles."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cutile as ct
from cutile.common.invariance import mode
from cutile.lowering.cost.estimator import estimate
from cutile.lowering.cost.work import Work
from cutile.ops._attention import (
    OPERANDS,
    SCALARS,
    Specs,
    best_split,
    check_sinks,
    head_rules,
    kernel_for,
    packed,
    reach,
    score_scale,
    typical,
)
from cutile.ops._attention_kernel import WIDEST_SUM, B, D, E, Form, H, J, Q, S, Tiling, rescales
from cutile.ops._checks import FLOATS, FP8, INDICES, require_all, require_dtype, require_number, shapes_of
from cutile.ops._library import library_op
from cutile.ops._plans import Plan, Planner, new_array, work_of
from cutile.ops._views import unsqueezed
from cutile.runtime.arrays.memory import ArrayInfo
from cutile.runtime.binding.specialization import describe_operand
from cutile.runtime.launch.occupancy import processors
from cutile.runtime.watchers import TORCH_TYPES

_WIDEST_HEAD = 576
_WIDEST_ROW = 8 * _WIDEST_HEAD  # in bytes
_INVARIANT_PARTS = 4
_PARTS = (2, 4, 8, 16)
_CLEARLY = 1.1


def _step(q: ArrayInfo, k: ArrayInfo, form: Form) -> int:
    """The keys in a step. On an H100, two slots of 32 KB each for the keys and the values were as fast as any more."""
    widest, columns = max(q.shape[-1], form.width), q.shape[-1] + (0 if form.inside else form.width)
    if q.dtype.size > 2:
        return 32 if widest <= 256 else 8
    if widest <= 256:
        return 128 if widest * k.dtype.size <= 256 else 64
    return 64 if columns <= _WIDEST_HEAD and k.dtype not in FP8 else 32


def choose_decoding(
    work_for: Callable[[Tiling], Work] | None, q: ArrayInfo, k: ArrayInfo, form: Form, group: int
) -> tuple[Tiling, ct.Schedule]:
    """For one query a sequence. All their keys are dealt evenly to the blocks, as their lengths are not known here.

    The exception is a call that is so short, even with a full table, that merging would be much of it.
    """
    tile, room = packed(8 if q.dtype.size > 2 else 64, _step(q, k, form), q.shape[1], group, 1), processors(q.device)
    depth = None if q.dtype.size > 2 else 2 if max(q.shape[-1], form.width) * k.dtype.size > 64 else 4
    if not work_for:
        return tile, ct.Schedule(split=_INVARIANT_PARTS, depth=depth)
    work, whole = work_for(tile), ct.Schedule(depth=depth)
    # So that equal sequences in the usual batches are cut alike, or not at all.
    blocks = room if math.prod(work.grid.values()) % room == 0 else room - room % 16 or room
    streamed = ct.Schedule(split="stream", blocks=depth and blocks, depth=depth)
    is_short = estimate(work, whole, room).cycles * _CLEARLY < estimate(work, streamed, room).cycles
    return tile, whole if is_short else streamed


def choose_ragged(
    work_for: Callable[[Tiling], Work] | None, q: ArrayInfo, k: ArrayInfo, form: Form, group: int, batch: int
) -> tuple[Tiling, ct.Schedule]:
    """For any queries, of which only the total is known. If their tiles are few, each one's keys are split."""
    (tokens, heads, width), step = q.shape, _step(q, k, form)
    is_long = tokens * group > 128 * batch and max(width, form.width) <= 256 and not mode.is_invariant
    rows = 128 if is_long and k.dtype not in FP8 else 64
    tile = packed(8 if q.dtype.size > 2 else rows, step, heads, 1 if is_long and tokens > 256 * batch else group, rows)
    return tile, ct.Schedule(reverse=[Q], split=best_split(work_for(tile), _PARTS, q.device) if work_for else None)


def _check_arrays(
    q: ArrayInfo, k: ArrayInfo, v: ArrayInfo, table: ArrayInfo, lengths: ArrayInfo, q_ends: ArrayInfo | None
) -> None:
    require_dtype("q", q, FLOATS)
    for name, info in {"k_pages": k, "v_pages": v}.items():
        require_dtype(name, info, (q.dtype, *FP8))
    for name, info in {"page_table": table, "lengths": lengths, "q_ends": q_ends or lengths}.items():
        require_dtype(name, info, INDICES)
    found = shapes_of(q=q, k_pages=k, v_pages=v, page_table=table, lengths=lengths, q_ends=q_ends)
    if [len(info.shape) for info in (q, k, v, table, lengths, q_ends or lengths)] != [3, 4, 4, 2, 1, 1]:
        layouts = "two of [page, row, kv_heads, dim], [batch, pages] and [batch]"
        raise ct.TileError(found, f"pass [{'tokens' if q_ends else 'batch'}, heads, dim], {layouts}")
    agree = (q_ends or q).shape[0] == table.shape[0] == lengths.shape[0]
    rules = {f"give {'q_ends' if q_ends else 'q'}, page_table and lengths one batch size": agree}
    require_all(found, head_rules(q, k, v, k.shape[2], _WIDEST_HEAD) | rules)


def _address(name: str, array: Any) -> int:
    if type(array) in TORCH_TYPES:
        with suppress(RuntimeError):  # it has no plain memory, which `describe_operand` explains
            return int(array.data_ptr())
    return int(array.address if type(array) is ct.DeviceArray else describe_operand(name, array).address)


def _inside(k: ArrayInfo, v: ArrayInfo, gap: int | None) -> tuple[int, int] | None:
    """If the values, which start `gap` bytes after the keys, are some of their columns: those before and after."""
    strides = zip(k.shape, k.strides, v.strides, strict=True)
    if gap is None or k.dtype is not v.dtype or k.strides[-1] != 1 or any(n > 1 and x != y for n, x, y in strides):
        return None
    before = gap // k.dtype.size
    after = k.shape[-1] - before - v.shape[-1]
    return (before, after) if after >= 0 and v.shape[-1] <= WIDEST_SUM else None


def _specs(q: ArrayInfo, k: ArrayInfo, group: int, ragged: bool) -> Specs:
    rows = (Q, H) if ragged else (B, H, Q)
    return {
        "q": ct.read(*rows, D, staging="swizzled" if rescales(q.dtype, k.dtype) else None),
        "k": ct.read(S, H // group, D, paged={S: "table"}),
        "v": ct.read(S, H // group, E, paged={S: "table"}),
        "table": ct.read(B, J),
        "q_ends": ct.read(B) if ragged else None,
        "k_ends": ct.read(B),
        "out": ct.write(*rows, E),
    }


def _plan(
    q: ArrayInfo,
    k: ArrayInfo,
    v: ArrayInfo,
    table: ArrayInfo,
    lengths: ArrayInfo,
    q_ends: ArrayInfo | None,
    sinks: ArrayInfo | None,
    gap: int | None,
    scale: Any,
    window: Any,
    *cache_scales: Any,
) -> Plan:
    _check_arrays(q, k, v, table, lengths, q_ends)
    check_sinks(sinks, q.shape[1])
    given = zip(["k_scale", "v_scale"], cache_scales, strict=True)
    k_scale, v_scale = (require_number(name, x, "a finite number", math.isfinite) for name, x in given)
    keys, group = table.shape[1] * k.shape[1], max(q.shape[1] // max(k.shape[2], 1), 1)
    scalars: dict[str, Any] = dict.fromkeys(SCALARS) | {"scale": score_scale(q, scale) * k_scale, "gain": v_scale}
    scalars["window"] = reach(window, max(keys, q.shape[0] if q_ends else 1))
    form = Form(v.shape[-1], causal=bool(q_ends or window), inside=_inside(k, v, gap))
    out, batch = new_array(q, (*q.shape[:-1], form.width), q.dtype), table.shape[0]
    specs = _specs(q, k, group, bool(q_ends)) | {"sinks": sinks and ct.read(H)}

    def work_for(tile: Tiling) -> Work:
        """Of sequences with equal queries, that each see all the keys that they can."""
        pages = math.ceil(min(keys, scalars["window"] or keys) / k.shape[1])
        arrays = {"q": typical(q, batch), "k": k, "v": v, "k_ends": lengths, "out": typical(out, batch)}
        arrays["table"] = table._replace(shape=(batch, pages))
        sample = kernel_for(_specs(q, k, group, False), scalars, form, tile)
        return work_of(sample, map(arrays.get, OPERANDS), list(scalars.values()))

    estimated = None if mode.is_invariant or any(x.is_empty for x in (q, k, table)) else work_for
    choice = (
        choose_ragged(estimated, q, k, form, group, batch) if q_ends else choose_decoding(estimated, q, k, form, group)
    )
    operands = [q, k, v, table, q_ends, lengths, None, sinks, None, out, None]
    views = operands if q_ends else [unsqueezed(q, -2), *operands[1:-2], unsqueezed(out, -2), None]
    return Plan(kernel_for(specs, scalars, form, *choice), operands, views, list(scalars.values()))


_NAMES = ["q", "k_pages", "v_pages", "page_table", "lengths", "q_ends", "sinks"]
_DECODES = Planner(_plan, _NAMES, optional=["q_ends", "sinks"])


@library_op
def paged_attention(
    q: Any,
    k_pages: Any,
    v_pages: Any,
    page_table: Any,
    lengths: Any,
    *,
    scale: float | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    q_ends: Any = None,
    sinks: Any = None,
    window: int | None = None,
) -> Any:
    """Attention of `q`, `[batch, heads, dim]`, over the first `lengths[b]` keys of each sequence `b`.

    The cache is `[page, row, kv_heads, dim]`, and key `s` is row `s % rows` of page `page_table[b, s // rows]`. It may
    be fp8, with values that stand for `k_scale` and `v_scale` times as much. A sequence with no key gives zeros.
    With `q_ends`, `q` is `[tokens, heads, dim]`, and is causal with each sequence's last query at its last key.
    `sinks` and `window` are those of `attention`. If `v_pages` is a slice of the columns of `k_pages`, it is read once.
    """
    gap = _address("v_pages", v_pages) - _address("k_pages", k_pages)
    arrays = (q, k_pages, v_pages, page_table, lengths, q_ends, sinks)
    plan = _DECODES.find(arrays, gap if 0 <= gap < _WIDEST_ROW else None, scale, window, k_scale, v_scale)
    return plan.run(q, k_pages, v_pages, page_table, q_ends, lengths, None, sinks, None, None, None)[-2]
