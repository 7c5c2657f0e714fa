"""Attention for decoding: one query a sequence, over a paged cache of keys and values."""

from __future__ import annotations

import math
from typing import Any

import cutile as ct
from cutile.ops._attention import head_rules, merge_softmax, score_scale
from cutile.ops._checks import FLOATS, FP8, require_dtype, require_number
from cutile.ops._library import library_op
from cutile.ops._plans import Plan, Planner, new_array, specialise
from cutile.ops._views import view
from cutile.runtime.arrays.memory import ArrayInfo
from cutile.runtime.launch.occupancy import processors

B, H, G, S, J, D, E = ct.axes("B H G S J D E")


def _rescales(queries: ct.DType, keys: ct.DType) -> bool:
    """fp8 widens to float16 in one instruction, and to bfloat16 in four."""
    return keys in FP8 and queries is ct.bfloat16


def _in_float16(q: ct.Tile, scale: ct.Tile) -> tuple[ct.Tile, ct.Tile]:
    """Each query times the power of two that brings it near float16's largest, and the scale that undoes that."""
    wide = q.astype(ct.float32)
    power = ct.maximum(ct.floor(ct.log2(abs(wide).max(D))) - 14, -120)
    return (wide * ct.exp2(-power)).astype(ct.float16), scale * ct.exp2(power)


def decode_attention(
    q: ct.Operand,
    k: ct.Operand,
    v: ct.Operand,
    table: ct.Operand,
    lengths: ct.Operand,
    out: ct.Operand,
    scale: ct.Tile,
    v_scale: ct.Tile,
    *,
    bg: int,
    bs: int,
) -> None:
    """The G query heads that share a head H of the cache are the rows of one tile."""
    dtype = q.dtype.arithmetic
    narrow = ct.float16 if v.dtype in FP8 and q.dtype.size == 2 else q.dtype
    for block in ct.blocks({B: 1, H: 1, G: bg}):
        top = ct.full(block.shape(G), dtype.limits[0], dtype)  # finite, so that a part with no key has no NaN
        total, acc = ct.zeros(block.shape(G), dtype), ct.zeros(block.shape(G, E), dtype)
        query, factor = _in_float16(q[block], scale) if _rescales(q.dtype, k.dtype) else (q[block], scale)
        for step in block.walk({S: bs}, stop=lengths[block], merge=merge_softmax):
            scores = ct.dot(query, k[step].astype(query.dtype), over=D) * factor
            before, top = top, ct.maximum(top, scores.max(S))
            weights, decay = ct.exp(scores - top), ct.exp(before - top)
            total = total * decay + weights.sum(S)
            acc = acc * decay + ct.dot(weights.astype(narrow), v[step].astype(narrow), over=S)
        out[block] = acc * (v_scale / ct.where(total == 0, 1, total))


def choose(dtype: ct.DType, cache: ct.DType, group: int, width: int, room: int) -> tuple[int, int, ct.Schedule]:
    """The query heads and the keys in a tile, and the schedule.

    On an H100, two slots of 32 KB each for the keys and the values were as fast as any deeper ring of smaller ones.
    """
    if dtype.size > 2:
        return 8, 32, ct.Schedule(split="stream")
    bg = next(size for size in (8, 16, 32, 64) if group <= size or size == 64)
    blocks = room - room % 16 or room  # so that equal sequences in the usual batches are cut alike, or not at all
    row = width * cache.size
    bs = 128 if row <= 256 else 64
    return bg, bs, ct.Schedule(split="stream", blocks=blocks, depth=2 if row > 64 else 4)


def _check_arrays(q: ArrayInfo, k: ArrayInfo, v: ArrayInfo, table: ArrayInfo, lengths: ArrayInfo) -> None:
    require_dtype("q", q, FLOATS)
    for name, info in {"k_pages": k, "v_pages": v}.items():
        require_dtype(name, info, (q.dtype, *FP8))
    for name, info in {"page_table": table, "lengths": lengths}.items():
        require_dtype(name, info, (ct.int32, ct.int64))
    shapes = [info.shape for info in (q, k, v, table, lengths)]
    found = f"q, k_pages, v_pages, page_table and lengths have shapes {', '.join(map(str, shapes))}"
    if list(map(len, shapes)) != [3, 4, 4, 2, 1]:
        raise ct.TileError(
            found, "pass [batch, heads, dim], two of [page, row, kv_heads, dim], [batch, pages] and [batch]"
        )
    rules = {
        **head_rules(q, k, v, k.shape[2]),
        "give q, page_table and lengths one batch size": q.shape[0] == table.shape[0] == lengths.shape[0],
    }
    for fix in (fix for fix, holds in rules.items() if not holds):
        raise ct.TileError(found, fix)


def _by_kv_head(info: ArrayInfo, heads: int, group: int) -> ArrayInfo:
    (batch, _, width), (by_batch, by_head, by_place) = info.shape, info.strides
    return view(info, [(batch, by_batch), (heads, by_head * group), (group, by_head), (width, by_place)])


def _plan(
    q: ArrayInfo, k: ArrayInfo, v: ArrayInfo, table: ArrayInfo, lengths: ArrayInfo, scale: Any, *cache_scales: Any
) -> Plan:
    _check_arrays(q, k, v, table, lengths)
    given = zip(["k_scale", "v_scale"], cache_scales, strict=True)
    k_scale, v_scale = (require_number(name, x, "a finite number", math.isfinite) for name, x in given)
    out, heads = new_array(q, (*q.shape[:-1], v.shape[-1]), q.dtype), k.shape[2]
    group = q.shape[1] // max(heads, 1)
    specs = {
        "q": ct.read(B, H, G, D, staging="swizzled" if _rescales(q.dtype, k.dtype) else None),
        "k": ct.read(S, H, D, paged={S: "table"}),
        "v": ct.read(S, H, E, paged={S: "table"}),
        "table": ct.read(B, J),
        "lengths": ct.read(B),
        "out": ct.write(B, H, G, E),
    }
    bg, bs, schedule = choose(q.dtype, k.dtype, group, max(q.shape[-1], v.shape[-1]), processors(q.device))
    kernel, cache = specialise(decode_attention, specs, schedule, bg=bg, bs=bs), [k, v, table, lengths]
    views = [_by_kv_head(q, heads, group), *cache, _by_kv_head(out, heads, group)]
    return Plan(kernel, [q, *cache, out], views, [score_scale(q, scale) * k_scale, v_scale])


_DECODES = Planner(_plan, ["q", "k_pages", "v_pages", "page_table", "lengths"])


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
) -> Any:
    """Attention of `q`, `[batch, heads, dim]`, over the first `lengths[b]` keys of each sequence `b`.

    The cache is `[page, row, kv_heads, dim]`, and key `s` is row `s % rows` of page `page_table[b, s // rows]`. It may
    be fp8, with values that stand for `k_scale` and `v_scale` times as much. A sequence with no key gives zeros.
    """
    arrays = (q, k_pages, v_pages, page_table, lengths)
    return _DECODES.find(arrays, scale, k_scale, v_scale).run(*arrays, None)[-1]
