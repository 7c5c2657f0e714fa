"""The one kernel of dense, ragged and paged attention: an online softmax over each tile's keys."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import cutile as ct
from cutile.ops._checks import FP8
from cutile.ops._seeds import value_at

B, H, Q, S, D, E, J, ROWS, BEFORE, AFTER = ct.axes("B H Q S D E J ROWS BEFORE AFTER")

WIDEST_SUM, _SUM_PIECE = 512, 192  # wider values are cut among blocks, as two warpgroups cannot hold their sums


class Tiling(NamedTuple):
    """A tile's rows are some `queries` of each of some `heads`, which share the `keys` of a step."""

    heads: int
    queries: int
    keys: int


class Form(NamedTuple):
    """What a call fixes at compile time, beside its tiles."""

    width: int  # of the values
    causal: bool = False
    tanh: Callable[[ct.Tile], ct.Tile] | None = None
    inside: tuple[int, int] | None = None  # if the values are columns of the keys, how many come before and after them
    alone: bool = False  # whether a sequence's dropout ignores its place in the batch


class Rows(NamedTuple):
    """A tile's rows: their `shape`, each one's `head` and `query`, and the `routes` that index an operand by them."""

    shape: dict[ct.Axis, int]
    head: ct.Tile
    query: ct.Tile
    routes: dict[ct.Axis, ct.Tile]


def _rows(block: ct.Region, tile: Tiling) -> Rows:
    """Heads and queries together are gathered into one axis, heads fastest."""
    if tile.heads == 1 or tile.queries == 1:
        head, query = (block.index(H), block.start(Q)) if tile.heads > 1 else (block.start(H), block.index(Q))
        return Rows(block.shape(H if tile.heads > 1 else Q), head, query, {H: head} if tile.heads > 1 else {})
    row = ct.arange(ROWS, tile.heads * tile.queries)
    head, query = block.start(H) + row % tile.heads, block.start(Q) + row // tile.heads
    return Rows(row.shape, head, query, {H: head, Q: ct.where(query < block.end(Q), query, -1)})


def merge_softmax(a: ct.State, b: ct.State) -> dict[str, ct.Tile]:
    top = ct.maximum(a.top, b.top)
    first, second = ct.exp(a.top - top), ct.exp(b.top - top)
    return {"top": top, "total": a.total * first + b.total * second, "acc": a.acc * first + b.acc * second}


def quick_tanh(x: ct.Tile) -> ct.Tile:
    """Cheaper than `ct.tanh`, and within 2e-7 of it, which is enough for a 16-bit score under a modest cap."""
    return ct.fma(1 / (1 + ct.exp2(x * (2 * math.log2(math.e)))), -2.0, 1.0)


def rescales(queries: ct.DType, keys: ct.DType) -> bool:
    """fp8 widens to float16 in one instruction, and to bfloat16 in four."""
    return keys in FP8 and queries is ct.bfloat16


def _in_float16(parts: dict[ct.Axis, ct.Tile], scale: ct.Tile) -> tuple[dict[ct.Axis, ct.Tile], ct.Tile]:
    """Each query times the power of two that brings it near float16's largest, and the scale that undoes that."""
    power = ct.full({}, -120.0)
    for axis, part in parts.items():
        power = ct.maximum(ct.floor(ct.log2(abs(part.astype(ct.float32)).max(axis))) - 14, power)
    narrow = {axis: (part.astype(ct.float32) * ct.exp2(-power)).astype(ct.float16) for axis, part in parts.items()}
    return narrow, scale * ct.exp2(power)


def _parts(x: ct.Operand, region: ct.Region, form: Form) -> dict[ct.Axis, ct.Tile]:
    """Queries or keys, by the axis of their columns. Those that are also the values are a part of their own."""
    if form.inside is None:
        return {D: x[region]}
    before, after = form.inside
    spans = {E: (before, form.width), BEFORE: (0, before), AFTER: (before + form.width, after)}
    return {axis: x[region.at({D: first + ct.arange(axis, count)})] for axis, (first, count) in spans.items() if count}


class Band:
    """The keys that a tile's queries may see. Query `i` stands at key `i + shift`, so the last is at the last key."""

    def __init__(
        self, block: ct.Region, keys: ct.Region, q_ends: ct.Operand | None, window: ct.Tile | None, causal: bool
    ) -> None:
        shift = keys.end(S) - (ct.minimum(q_ends[block], ct.extent(Q)) if q_ends else ct.extent(Q))
        self.least = None if window is None else shift - (window - 1)
        self.most = shift if causal else None if window is None else shift + (window - 1)
        self.start = None if self.least is None else block.start(Q) + self.least
        self.stop = None if self.most is None else block.end(Q) + self.most

    def masked(self, scores: ct.Tile, query: ct.Tile, key: ct.Tile) -> ct.Tile:
        if not query.shape:  # for one query, the walk's bounds are enough
            return scores
        if self.least is not None:
            scores = ct.where(key >= query + self.least, scores, -math.inf)
        if self.most is not None:
            scores = ct.where(key <= query + self.most, scores, -math.inf)
        return scores


def _scores(queries: dict[ct.Axis, ct.Tile], keys: dict[ct.Axis, ct.Tile]) -> ct.Tile:
    first, *others = (ct.dot(part, keys[axis].astype(part.dtype), over=axis) for axis, part in queries.items())
    return sum(others, first)


def _under_mask(scores: ct.Tile, mask: ct.Tile) -> ct.Tile:
    return ct.where(mask, scores, -math.inf) if mask.dtype is ct.bool else scores + mask.astype(scores.dtype)


def _stream_of(block: ct.Region, rows: Rows, q_ends: ct.Operand | None, alone: bool) -> ct.Tile:
    """Where each row's stretch of the random stream begins. Its keys count on from there."""
    token = rows.query.astype(ct.int64)
    if q_ends and alone:
        token -= q_ends[block.at({B: block.start(B) - 1})]
    elif not (q_ends or alone):
        token += block.start(B).astype(ct.int64) * ct.extent(Q)
    return (token * ct.extent(H) + rows.head) * 2**32


def _with_sink(top: ct.Tile, total: ct.Tile, acc: ct.Tile, sink: ct.Tile) -> tuple[ct.Tile, ct.Tile, ct.Tile]:
    """The state after one more key, whose value is zero."""
    new_top = ct.maximum(top, sink)
    decay = ct.exp(top - new_top)
    return new_top, total * decay + ct.exp(sink - new_top), acc * decay


def attend(
    q: ct.Operand,
    k: ct.Operand,
    v: ct.Operand,
    table: ct.Operand | None,
    q_ends: ct.Operand | None,
    k_ends: ct.Operand | None,
    mask: ct.Operand | None,
    sinks: ct.Operand | None,
    seed: ct.Operand | ct.Tile | None,
    out: ct.Operand,
    lse: ct.Operand | None,
    scale: ct.Tile,
    cap: ct.Tile | None,
    window: ct.Tile | None,
    dropout: ct.Tile | None,
    gain: ct.Tile | None,
    *,
    tile: Tiling,
    form: Form,
) -> None:
    """Under a page table, each sequence counts its keys from 0, so `k_ends` holds their lengths."""
    dtype, narrow = q.dtype.arithmetic, ct.float16 if v.dtype in FP8 and q.dtype.size == 2 else q.dtype
    cuts = {Q: tile.queries, H: tile.heads} if q_ends else {B: 1, H: tile.heads, Q: tile.queries}
    cuts |= {E: _SUM_PIECE} if form.width > WIDEST_SUM else {}
    for block in ct.blocks(cuts, runs={Q: q_ends} if q_ends else None, rest=bool(q_ends)):
        rows, keys = _rows(block, tile), block.at({H: block.start(H)}) if tile.heads > 1 else block
        own = block.at(rows.routes) if ROWS in rows.shape else block
        if k_ends:
            keys = keys.within(S, None, k_ends[block]) if table else keys.run(S, k_ends)
        band = Band(block, keys, q_ends, window, form.causal)
        queries, factor = _parts(q, own, form), scale
        if rescales(q.dtype, k.dtype):
            queries, factor = _in_float16(queries, scale)
        top = ct.full(rows.shape, dtype.limits[0], dtype)  # finite, so that a row with no key yet has no NaN
        total, acc = ct.zeros(rows.shape, dtype), ct.zeros(rows.shape | block.shape(E), dtype)
        for step in keys.walk({S: tile.keys}, start=band.start, stop=band.stop, merge=merge_softmax):
            parts = _parts(k, step, form)
            scores = _scores(queries, parts) * factor
            scores = form.tanh(scores) * cap if form.tanh and cap is not None else scores
            scores = _under_mask(scores, mask[step.at(rows.routes)]) if mask else scores
            scores = band.masked(scores, rows.query, step.index(S))
            new_top = ct.maximum(top, scores.max(S))
            weights, decay = ct.exp(scores - new_top), ct.exp(top - new_top)
            total = total * decay + weights.sum(S)
            if seed is not None and dropout is not None:
                place = _stream_of(block, rows, q_ends, form.alone) + (step.index(S) - keys.start(S))
                weights = ct.where(ct.rand(value_at(seed, block), place) >= dropout, weights, 0)
            values = parts[E] if form.inside else v[step]
            acc = acc * decay + ct.dot(weights.astype(narrow), values.astype(narrow), over=S)
            top = new_top
        if sinks:
            top, total, acc = _with_sink(top, total, acc, sinks[own].astype(dtype))
        divisor = ct.where(total == 0, 1, total)
        out[own] = acc / divisor if gain is None else acc * (gain / divisor)
        if lse:
            logs = top + ct.log(total)
            lse[own] = ct.where(block.start(B) < ct.extent(B), logs, 0) if q_ends else logs
