"""Linear attention: its checks, and whether to cut its sequences across blocks."""

from __future__ import annotations

import math
from typing import Any

import cutile as ct
from cutile.ops._attention import score_scale
from cutile.ops._checks import FLOATS, INDICES, require_all, require_dtype, shapes_of
from cutile.ops._library import library_op
from cutile.ops._linear_kernels import B, C, H, N, P, T, W, chain, choose, recur, summarise
from cutile.ops._plans import Plan, Planner, made, new_array, specialise
from cutile.ops._views import dims_of, view
from cutile.runtime.arrays.memory import ArrayInfo

_WIDEST_KEY = 256


def _check(
    q: ArrayInfo,
    k: ArrayInfo,
    v: ArrayInfo,
    g: ArrayInfo,
    beta: ArrayInfo | None,
    ends: ArrayInfo | None,
    state: ArrayInfo | None,
) -> tuple[int, ...]:
    """Gives the shape of the state."""
    for name, info in {"q": q, "k": k, "v": v, "g": g, "beta": beta or g, "state": state or g}.items():
        require_dtype(name, info, (q.dtype,) if name in ("k", "v") else FLOATS)
    found = shapes_of(q=q, k=k, v=v, g=g, beta=beta, ends=ends, state=state)
    if ends:
        require_dtype("ends", ends, INDICES)
        if len(ends.shape) != 1 or len(q.shape) < 3 or q.shape[:-3] not in ((), (1,)):
            raise ct.TileError(found, "with each sequence's cumulative end, pass [tokens, heads, dim], or a batch of 1")
    elif len(q.shape) != 4:
        raise ct.TileError(found, "pass [batch, seq, heads, dim]")
    if len(v.shape) != len(q.shape) or v.shape[:-2] != q.shape[:-2] or k.shape != q.shape:
        raise ct.TileError(found, "give q and k one shape, and v the same batch and length")
    (shared, size), (heads, width) = q.shape[-2:], v.shape[-2:]
    shape = (ends or q).shape[0], heads, size, width
    rules = {
        "give v a multiple of the heads of q and k": heads % shared == 0 if shared else heads == 0,
        f"use keys of size 1 to {_WIDEST_KEY}": 1 <= size <= _WIDEST_KEY,
        "give g and beta the shape of v without its last dimension": g.shape == (beta or g).shape == v.shape[:-1],
        f"give state the shape {shape}": not state or state.shape == shape,
        "give the tokens a sequence": bool(shape[0]) or v.is_empty,
    }
    require_all(found, rules)
    return shape


def _plan(
    q: ArrayInfo,
    k: ArrayInfo,
    v: ArrayInfo,
    g: ArrayInfo,
    beta: ArrayInfo | None,
    ends: ArrayInfo | None,
    state: ArrayInfo | None,
    scale: Any,
) -> list[Plan]:
    batch, heads, size, width = shape = _check(q, k, v, g, beta, ends, state)
    out, last, dtype = new_array(q, v.shape, q.dtype), new_array(q, shape, q.dtype.arithmetic), q.dtype.arithmetic
    tile, parts = choose(q, v, batch, math.prod(q.shape[:-2]))
    tokens, by_state = (T,) if ends else (B, T), (B, H, N, P)
    keys, gates = ct.read(*tokens, H // max(heads // max(q.shape[-2], 1), 1), N), ct.read(*tokens, H)
    shared = {"k": keys, "v": ct.read(*tokens, H, P), "g": gates, "beta": beta and gates, "ends": ends and ct.read(B)}
    specs = {"q": keys, **shared, "out": ct.write(*tokens, H, P)}
    carried = {"first": state and ct.read(*by_state), "last": ct.write(*by_state)}

    def seen(*infos: ArrayInfo | None) -> list[ArrayInfo | None]:
        """Ragged tokens lose a batch of 1."""
        return [info and view(info, dims_of(info)[len(q.shape) - len(tokens) - 2 :]) for info in infos]

    def results(first: ArrayInfo | None, last: ArrayInfo | None, own: dict[str, ct.TileSpec | None]) -> Plan:
        views = [*seen(q, k, v, g, beta), ends, first, *seen(out), last]
        kernel = specialise(recur, specs | own, tile=tile)
        return Plan(kernel, [q, k, v, g, beta, ends, first, out, last], views, [score_scale(q, scale)])

    if parts == 1:
        return [results(state, last, carried)]
    summary, starts = (new_array(q, (batch, heads, parts, size, columns), dtype) for columns in (width + size, width))
    summarising = specialise(summarise, shared | {"summary": ct.write(B, H, C, N, W)}, tile=tile)
    links = {"summary": ct.read(B, H, C, N, W), "starts": ct.write(B, H, C, N, P), **carried}
    linked = [made(summary), state, starts, last]
    return [
        Plan(summarising, [k, v, g, beta, ends, summary], [*seen(k, v, g, beta), ends, summary]),
        Plan(specialise(chain, links, tf32=q.dtype.size == 2), linked, linked),
        results(made(starts), None, {"first": ct.read(B, H, C, N, P), "last": None}),
    ]


_RECURRENCES = Planner(_plan, ["q", "k", "v", "g", "beta", "ends", "state"], optional=["beta", "ends", "state"])


@library_op
def linear_attention(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any = None,
    *,
    scale: float | None = None,
    state: Any = None,
    ends: Any = None,
) -> tuple[Any, Any]:
    """The gated delta rule over `[batch, seq, heads, dim]`, or Mamba-2 without `beta`. Gives `(out, state)`.

    At each token the state `S`, of `[batch, heads, key_dim, value_dim]`, is multiplied by `exp(g)`, and then gains
    `beta * outer(k, v - k @ S)`, or else `outer(k, v)`. The token's result is `scale * q @ S`. `state` is the first
    `S`. With `ends`, the cumulative ends of ragged sequences, the arrays are `[tokens, heads, dim]` or a batch of 1.
    """
    *before, plan = _RECURRENCES.find((q, k, v, g, beta, ends, state), scale)
    if not before:
        *_, out, last = plan.run(q, k, v, g, beta, ends, state, None, None)
        return out, last
    summary = before[0].run(k, v, g, beta, ends, None)[-1]
    *_, starts, last = before[1].run(summary, state, None, None)
    return plan.run(q, k, v, g, beta, ends, starts, None, None)[-2], last
