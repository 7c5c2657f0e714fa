"""The kernels of linear attention. Tokens go in chunks, between which the state matrix stays in registers.

A sequence's state after a stretch of tokens is `transition @ before + added`. So a long one can be cut into parts:
`summarise` finds those two matrices for every part at once, `chain` each part's first state, and `recur` the results.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import cutile as ct
from cutile.common.invariance import mode
from cutile.runtime.arrays.memory import ArrayInfo
from cutile.runtime.launch.occupancy import processors

B, C, H, T, U, N, P, W, X = ct.axes("B C H T U N P W X")

_LEAST_PARTS, _MOST_PARTS = 4, 32  # cutting nearly triples the work, and the parts are chained one by one
_LEAST_CHUNKS = 4  # in a part


class Tiling(NamedTuple):
    tokens: int
    columns: int  # of the state


def choose(q: ArrayInfo, v: ArrayInfo, batch: int, tokens: int) -> tuple[Tiling, int]:
    """The tile, and the parts into which each of so many sequences is cut."""
    width, most = v.shape[-1], 32 if q.dtype.size > 2 else 128 if q.shape[-1] <= 128 else 64
    tile = Tiling(32 if q.dtype.size > 2 else 64, most if width > 64 else min(most, 64))
    blocks = max(batch * v.shape[-2] * math.ceil(width / tile.columns), 1)
    parts = min(processors(q.device) // blocks, tokens // max(batch, 1) // (_LEAST_CHUNKS * tile.tokens), _MOST_PARTS)
    return tile, parts if parts >= _LEAST_PARTS and not (mode.is_invariant or v.is_empty) else 1


def earlier(x: ct.Tile) -> ct.Tile:
    """The same tokens, as those that others look back at."""
    return x.rename({T: U})


class Decays:
    """The logarithms of a step's decays, up to each token and in all, and the decay between each pair of its tokens."""

    def __init__(self, g: ct.Tile, dtype: ct.DType, size: int) -> None:
        least = -750 if dtype is ct.float64 else -105  # as good as -inf, whose differences would be NaN
        logs, t = ct.maximum(g.astype(dtype), least), ct.arange(T, size)
        self.so_far, self.whole = logs.cumsum(T), logs.sum(T)
        self.decays = ct.exp(ct.where(earlier(t) <= t, self.so_far - earlier(self.so_far), -math.inf))


class Chunk(Decays):
    """The tokens of one step. `writes` is what each adds to the state along its key."""

    def __init__(self, state: ct.Tile, keys: ct.Tile, values: ct.Tile, g: ct.Tile, beta: ct.Tile | None = None) -> None:
        self.keys, self.state, self.known = keys, state, state.astype(keys.dtype)
        super().__init__(g, state.dtype, keys.shape[T])
        self.writes = values
        if beta is not None:
            rates = beta.astype(state.dtype)
            solver = self.inverse(rates * ct.dot(keys, earlier(keys), over=N)) * earlier(rates)
            self.writes = ct.dot(solver.astype(keys.dtype), earlier(self.errors(values)), over=U)

    def inverse(self, overlaps: ct.Tile) -> ct.Tile:
        """Of the identity plus the overlaps of each token's key with earlier ones, once those have decayed."""
        overlaps = overlaps * self.decays
        overlaps = overlaps.astype(ct.float16) if self.keys.dtype.size == 2 else overlaps  # for its 11 bits
        return ct.invert_triangular(overlaps, T, U, unit_diagonal=True)

    def errors(self, values: ct.Tile) -> ct.Tile:
        """The values, less what the state before the chunk holds for their keys."""
        return (values - ct.exp(self.so_far) * ct.dot(self.keys, self.known, over=N)).astype(self.keys.dtype)

    def read(self, queries: ct.Tile) -> ct.Tile:
        weights = (ct.dot(queries, earlier(self.keys), over=N) * self.decays).astype(queries.dtype)
        recalled = ct.dot(queries, self.known, over=N) * ct.exp(self.so_far)
        return recalled + ct.dot(weights, earlier(self.writes.astype(queries.dtype)), over=U)

    def next_state(self) -> ct.Tile:
        lasting = (self.writes * ct.exp(self.whole - self.so_far)).astype(self.keys.dtype)
        return self.state * ct.exp(self.whole) + ct.dot(self.keys, lasting, over=T)


def own_tokens(block: ct.Region, ends: ct.Operand | None, is_cut: bool, chunk: int) -> ct.Region:
    """Those of the block's sequence, or of its part of that."""
    tokens = block.run(T, ends) if ends else block
    if not is_cut:
        return tokens
    each = ct.cdiv(tokens.end(T) - tokens.start(T), chunk * ct.extent(C)) * chunk
    first = tokens.start(T) + block.start(C) * each
    return tokens.within(T, first, first + each)


def in_run(step: ct.Region) -> ct.Region:
    """The same region as a scatter, as the verifier cannot know that two sequences, or two parts of one, never meet."""
    return step.at({H: step.start(H)})


def recur(
    q: ct.Operand,
    k: ct.Operand,
    v: ct.Operand,
    g: ct.Operand,
    beta: ct.Operand | None,
    ends: ct.Operand | None,
    first: ct.Operand | None,
    out: ct.Operand,
    last: ct.Operand | None,
    scale: ct.Tile,
    *,
    tile: Tiling,
) -> None:
    """Without `last`, the sequences are cut, and `first` has a state for each of their parts."""
    dtype = q.dtype.arithmetic
    for block in ct.blocks({B: 1, H: 1, P: tile.columns} | ({} if last else {C: 1})):
        state = first[block].astype(dtype) if first else ct.zeros(block.shape(N, P), dtype)
        for step in own_tokens(block, ends, not last, tile.tokens).walk({T: tile.tokens}):
            chunk = Chunk(state, k[step], v[step], g[step], beta[step] if beta else None)
            out[step if last and not ends else in_run(step)] = chunk.read(q[step]) * scale
            state = chunk.next_state()
            del chunk
        if last:
            last[block] = state
        if ends:
            is_last = block.end(B) == ct.extent(B)
            for step in block.walk({T: tile.tokens}, start=ct.where(is_last, ends[block], ct.extent(T))):
                out[in_run(step)] = 0


def summarise(
    k: ct.Operand,
    v: ct.Operand,
    g: ct.Operand,
    beta: ct.Operand | None,
    ends: ct.Operand | None,
    summary: ct.Operand,
    *,
    tile: Tiling,
) -> None:
    """The columns W are those of `added`, and then those of `transition`: what no values make of an identity."""
    for block in ct.blocks({B: 1, H: 1, C: 1, W: tile.columns}):
        state = (block.index(W) - ct.extent(P) == block.index(N)).astype(summary.dtype)
        for step in own_tokens(block, ends, True, tile.tokens).walk({T: tile.tokens}):
            values = v[step.at({P: block.index(W)})]
            state = Chunk(state, k[step], values, g[step], beta[step] if beta else None).next_state()
        summary[block] = state


def chain(summary: ct.Operand, first: ct.Operand | None, starts: ct.Operand, last: ct.Operand, *, tf32: bool) -> None:
    for block in ct.blocks({B: 1, H: 1, P: 16}):
        state = first[block].astype(last.dtype) if first else ct.zeros(block.shape(N, P), last.dtype)
        for part in block.walk({C: 1}):
            starts[part] = state
            transition = summary[part.at({W: ct.extent(P) + ct.arange(X, state.shape[N])})]
            carried = ct.dot(transition, state.rename({N: X}), over=X, precision="tf32" if tf32 else None)
            state = carried + summary[part.at({W: block.index(P)})]
        last[block] = state
