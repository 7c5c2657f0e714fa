"""The kernels of linear attention's backward pass. `replay` writes down each chunk's state, and `unwind` walks back.

Under the delta rule a token writes `beta * residual`, where its residual is its value less what the state holds for its
key. In Mamba-2 the residuals are the values. Overhang is padded with zeros, as tokens that do nothing need no masks.
"""

from __future__ import annotations

import cutile as ct
from cutile.ops._linear_kernels import B, C, Chunk, Decays, H, N, P, T, Tiling, U, earlier, in_run, own_tokens

CHUNK, J = ct.axes("CHUNK J")


def _chunk_of(step: ct.Region, ends: ct.Operand | None, tile: Tiling) -> ct.Region:
    """Each ragged sequence may begin one chunk more."""
    number = step.start(T) // tile.tokens
    return step.at({CHUNK: number + step.start(B) if ends else number})


def _state(first: ct.Operand | None, block: ct.Region, dtype: ct.DType) -> ct.Tile:
    return (first[block].astype(dtype) if first else ct.zeros(block.shape(N, P), dtype)).pad(0)


def _both(x: ct.Tile) -> tuple[ct.Tile, ct.Tile]:
    """Some tokens, as those that look back and as those that they look back at."""
    return x.pad(0), earlier(x).pad(0)


def _turned(pairs: ct.Tile) -> ct.Tile:
    return pairs.rename({T: U, U: T})


def replay(
    k: ct.Operand,
    v: ct.Operand,
    g: ct.Operand,
    beta: ct.Operand | None,
    ends: ct.Operand | None,
    first: ct.Operand | None,
    states: ct.Operand,
    solvers: ct.Operand | None,
    residuals: ct.Operand | None,
    *,
    tile: Tiling,
    is_cut: bool,
) -> None:
    """A chunk's solver is the matrix that takes its errors to its writes."""
    for block in ct.blocks({B: 1, H: 1, P: tile.columns} | ({C: 1} if is_cut else {})):
        state = _state(first, block, k.dtype.arithmetic)
        for step in own_tokens(block, ends, is_cut, tile.tokens).walk({T: tile.tokens}):
            keys, values = _both(k[step]), v[step].pad(0)
            chunk = Chunk(state, keys[0], values, g[step].pad(0))
            states[_chunk_of(step, ends, tile)] = chunk.known
            if beta and solvers and residuals:
                errors, rates = chunk.errors(values), beta[step].pad(0).astype(state.dtype)
                inverse = chunk.inverse(ct.dot(*keys, over=N) * earlier(rates))
                solvers[in_run(step)] = inverse * rates
                residuals[in_run(step)] = own = ct.dot(inverse.astype(k.dtype), earlier(errors), over=U)
                chunk.writes = own * rates
            state = chunk.next_state()
            del chunk


class _Adjoint(Decays):
    """A chunk, with the gradients of its results and of the state after it. Its methods are to be called in order.

    `rates` and `earlier_rates` are 1 in Mamba-2. The gradient of `g` is kept as those of the logarithms `so_far`, and
    of the decay `until_end` of each token's write. What would cancel between them is left out.
    """

    def __init__(
        self, q: ct.Tile, k: ct.Tile, g: ct.Tile, beta: ct.Tile | None, d_out: ct.Tile, d_state: ct.Tile, scale: ct.Tile
    ) -> None:
        super().__init__(g.pad(0), d_state.dtype, k.shape[T])
        (self.q, self.earlier_q), (self.k, self.earlier_k), (self.d_out, self.earlier_d_out) = map(_both, (q, k, d_out))
        self.d_state, self.scale, self.narrow, self.is_delta = d_state, scale, k.dtype, beta is not None
        self.rates = ct.full({}, 1, d_state.dtype) if beta is None else beta.pad(0).astype(d_state.dtype)
        self.earlier_rates = earlier(self.rates) if self.is_delta else self.rates
        self.scores = ct.dot(self.q, self.earlier_k, over=N) * self.decays * scale
        self.d_known, self.until_end = d_state.astype(k.dtype), ct.exp(self.whole - self.so_far)

    def of_values(self, solver: ct.Tile | None) -> ct.Tile:
        d_writes = ct.dot(self.k, self.d_known, over=N) * self.until_end
        d_writes += ct.dot(_turned(self.scores.astype(self.narrow)), self.earlier_d_out, over=U)
        if solver is not None:
            d_writes = ct.dot(_turned(solver).pad(0), earlier(d_writes.astype(self.narrow)), over=U)
        self.d_values = d_writes.astype(self.narrow)
        return self.d_values

    def of_pairs(self, residuals: ct.Tile) -> None:
        """Passes the gradients on to what each token reads of each earlier one's write, by its query and its key."""
        residuals, place = earlier(residuals).pad(0), ct.arange(T, self.k.shape[T])
        is_before, d_reads = earlier(place) < place, ct.dot(self.d_out, residuals, over=P)
        d_rates = d_reads * self.scores
        self.d_scores = (d_reads * self.decays * (self.earlier_rates * self.scale)).astype(self.narrow)
        if self.is_delta:
            d_reads = ct.where(is_before, ct.dot(self.d_values, residuals, over=P) * -self.decays, 0)
            d_rates += d_reads * ct.dot(self.k, self.earlier_k, over=N)
            self.d_overlaps = (d_reads * self.earlier_rates).astype(self.narrow)
        self.d_rates = d_rates.sum(T).rename({U: T})
        d_gaps = ct.where(is_before, d_rates * self.earlier_rates, 0)
        self.d_so_far = d_gaps.sum(U) - d_gaps.sum(T).rename({U: T})

    def of_queries(self, state: ct.Tile) -> ct.Tile:
        self.d_whole = ct.exp(self.whole) * (state * self.d_state).sum(N).sum(P)  # here, where few tiles are live
        d_q = ct.dot(self.d_out, state, over=P) * (ct.exp(self.so_far) * self.scale)
        self.d_so_far += (d_q * self.q).sum(N)
        return d_q + ct.dot(self.d_scores, self.earlier_k, over=U)

    def of_keys(self, state: ct.Tile, residuals: ct.Tile) -> ct.Tile:
        read = ct.dot(self.d_values, state, over=P) * -ct.exp(self.so_far) if self.is_delta else None
        written = ct.dot(residuals.pad(0), self.d_known, over=P) * self.until_end
        lasting = (written * self.k).sum(N)
        self.d_rates, self.d_until_end = self.d_rates + lasting, lasting * self.rates
        if read is None:
            return written + ct.dot(_turned(self.d_scores), self.earlier_q, over=U)
        self.d_so_far += (read * self.k).sum(N)
        d_k = read + written * self.rates + ct.dot(_turned(self.d_scores), self.earlier_q, over=U)
        d_k += ct.dot(self.d_overlaps, self.earlier_k, over=U)
        return d_k + ct.dot(_turned(self.d_overlaps), self.earlier_k, over=U)

    def of_decays(self) -> ct.Tile:
        return self.d_so_far.cumsum(T, reverse=True) + (self.d_until_end.cumsum(T) - self.d_until_end) + self.d_whole

    def of_state(self) -> ct.Tile:
        d_state, since_start = self.d_state * ct.exp(self.whole), ct.exp(self.so_far)
        if self.is_delta:
            d_state += ct.dot(self.k, (self.d_values * -since_start).astype(self.narrow), over=T)
        return d_state + ct.dot(self.q, (self.d_out * (since_start * self.scale)).astype(self.narrow), over=T)


def unwind(
    q: ct.Operand,
    k: ct.Operand,
    g: ct.Operand,
    beta: ct.Operand | None,
    ends: ct.Operand | None,
    states: ct.Operand,
    solvers: ct.Operand | None,
    residuals: ct.Operand,
    d_out: ct.Operand,
    d_last: ct.Operand | None,
    d_first: ct.Operand | None,
    d_q: ct.Operand | None,
    d_k: ct.Operand,
    d_v: ct.Operand,
    d_g: ct.Operand,
    d_beta: ct.Operand | None,
    scale: ct.Tile,
    *,
    tile: Tiling,
    is_cut: bool,
) -> None:
    """Without `d_q`, it gives only `d_first`. J numbers the blocks that share a sum over the state's columns."""
    for block in ct.blocks({B: 1, H: 1, P: tile.columns} | ({C: 1} if is_cut else {})):
        d_state = _state(d_last, block, k.dtype.arithmetic)
        for step in own_tokens(block, ends, is_cut, tile.tokens).walk({T: tile.tokens}, reverse=True):
            chunk = _Adjoint(q[step], k[step], g[step], beta[step] if beta else None, d_out[step], d_state, scale)
            d_values = chunk.of_values(solvers[step] if solvers else None)
            if d_q:
                own, state = step.at({J: block.start(P) // tile.columns}), states[_chunk_of(step, ends, tile)].pad(0)
                d_v[in_run(step)] = d_values
                chunk.of_pairs(residuals[step])
                d_q[own] = chunk.of_queries(state)
                d_k[own] = chunk.of_keys(state, residuals[step])
                d_g[own] = chunk.of_decays()
                if d_beta:
                    d_beta[own] = chunk.d_rates
            d_state = chunk.of_state()
            del chunk
        if d_first:
            d_first[block] = d_state
