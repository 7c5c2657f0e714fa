"""The backward pass of `linear_attention`. A derived one holds every tile of a step at once, and so spills.

If the sequences are cut, the gradient of the state before a part is `transitionᵀ @ (that after it) + added`, so the
parts are chained as in the forward pass, last first.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

import cutile as ct
from cutile.ops._linear_gradient_kernels import CHUNK, J, replay, unwind
from cutile.ops._linear_kernels import B, C, H, N, P, T, U, W, chain, choose, summarise
from cutile.ops._plans import specialise
from cutile.runtime.arrays import describe

_WRITTEN: dict[Callable[..., None], list[str]] = {
    summarise: ["summary"],
    chain: ["starts", "last"],
    replay: ["states", "solvers", "residuals"],
    unwind: ["d_first", "d_q", "d_k", "d_v", "d_g", "d_beta"],
}
# Deeper rings would leave no room to store by TMA, and a loop over tiles would take registers that `replay` needs.
_SCHEDULES = {replay: ct.Schedule(depth=2, persistent=False), unwind: ct.Schedule(depth=1)}


def _launch(
    function: Callable[..., None], dims: dict[str, Any], arrays: dict[str, Any], *scalars: Any, **constants: Any
) -> None:
    """Passes a kernel the arrays that it has parameters for, and None for any that is missing."""
    names = function.__code__.co_varnames[: function.__code__.co_argcount - len(scalars)]
    written = _WRITTEN[function]
    specs = {x: None if arrays.get(x) is None else (ct.write if x in written else ct.read)(*dims[x]) for x in names}
    specialise(function, specs, _SCHEDULES.get(function), **constants)(*map(arrays.get, names), *scalars)


def _dims(is_ragged: bool, group: int, is_cut: bool) -> dict[str, Any]:
    tokens = (T,) if is_ragged else (B, T)
    kinds = {
        "q k": (*tokens, H // group, N),
        "v residuals d_out d_v": (*tokens, H, P),
        "g beta": (*tokens, H),
        "d_q d_k": (*tokens, H, J, N),
        "d_g d_beta": (*tokens, H, J),
        "solvers": (*tokens, H, U),
        "states": (*tokens[:-1], CHUNK, H, P, N),
        "first d_last d_first": (B, H, C, N, P) if is_cut else (B, H, N, P),
        "summary": (B, H, C, N, W),
        "ends": (B,),
    }
    return {name: dims for names, dims in kinds.items() for name in names.split()}


def _chained(summary: Any, first: Any, tf32: bool) -> tuple[Any, Any]:
    """The state before each part, and that after the last."""
    starts = summary.new_empty(*summary.shape[:-1], summary.shape[-1] - summary.shape[-2])
    arrays = {"summary": summary, "first": first, "starts": starts, "last": starts.new_empty(starts[:, :, 0].shape)}
    dims = {"summary": (B, H, C, N, W), "starts": (B, H, C, N, P), "first": (B, H, N, P), "last": (B, H, N, P)}
    _launch(chain, dims, arrays, tf32=tf32)
    return starts, arrays["last"]


def backward(given: Sequence[Any], wanted: Collection[str], q: Any, v: Any, **others: Any) -> dict[str, Any]:
    named, (d_out, d_last) = {"q": q, "v": v, **others}, given
    if not v.numel():
        passed = {} if d_last is None else {"state": d_last}
        return {name: torch.zeros_like(named[name]).add_(passed.get(name, 0)) for name in wanted}
    arrays = {name: named.get(name) for name in ("q", "k", "v", "g", "beta")}
    arrays["d_out"] = v.new_zeros(v.shape) if d_out is None else d_out.contiguous()
    if (ends := named.get("ends")) is not None and q.ndim == 4:
        arrays = {name: x if x is None else x[0] for name, x in arrays.items()}
    scale = q.shape[-1] ** -0.5 if named.get("scale") is None else float(named["scale"])
    found = _Pass(arrays | {"ends": ends, "first": named.get("state"), "d_last": d_last}, scale).run("state" in wanted)
    return {name: found[name].view(named[name].shape).to(named[name].dtype) for name in wanted}


class _Pass:
    """`arrays` has those of the kernels' operands that exist so far, by name."""

    def __init__(self, arrays: dict[str, Any], scale: float) -> None:
        self.arrays, self.scale, self.q, v, ends = arrays, scale, arrays["q"], arrays["v"], arrays["ends"]
        *self.tokens, self.heads, self.width = v.shape
        self.batch, self.wide = len(v if ends is None else ends), torch.promote_types(v.dtype, torch.float32)
        self.tile, self.parts = choose(describe(self.q), describe(v), self.batch, math.prod(self.tokens))
        self.dims = _dims(ends is not None, self.heads // self.q.shape[-2], self.parts > 1)
        self.options = {"tile": self.tile, "is_cut": self.parts > 1}

    def run(self, wants_first: bool) -> dict[str, Any]:
        arrays, q, size, is_narrow = self.arrays, self.q, self.q.shape[-1], self.q.dtype != self.wide
        if self.parts == 1:
            self.replay()
            d_first = q.new_empty(self.batch, self.heads, size, self.width, dtype=self.wide) if wants_first else None
            return self.unwind(d_first) | {"state": d_first}
        summary = q.new_empty(self.batch, self.heads, self.parts, size, self.width + size, dtype=self.wide)
        _launch(summarise, self.dims, arrays | {"summary": summary}, tile=self.tile)
        arrays["first"] = _chained(summary, arrays["first"], is_narrow)[0]
        self.replay()
        added, transitions = summary.split([self.width, size], -1)
        _launch(unwind, self.dims, arrays | {"d_last": None, "d_first": added}, self.scale, **self.options)
        afters, d_first = _chained(torch.cat([added, transitions.mT], -1).flip(2), arrays["d_last"], is_narrow)
        arrays["d_last"] = afters.flip(2)
        return self.unwind(None) | {"state": d_first}

    def replay(self) -> None:
        arrays, q, (*batch, length) = self.arrays, self.q, self.tokens
        chunks = math.ceil(length / self.tile.tokens) + (0 if batch else self.batch)
        arrays["states"] = q.new_empty(*batch, chunks, self.heads, self.width, q.shape[-1])
        if arrays["beta"] is not None:
            arrays["solvers"] = q.new_empty(*self.tokens, self.heads, self.tile.tokens)
            arrays["residuals"] = q.new_empty(arrays["v"].shape)
        _launch(replay, self.dims, arrays, **self.options)
        arrays.setdefault("residuals", arrays["v"])

    def unwind(self, d_first: Any) -> dict[str, Any]:
        """Heads that share a key, and blocks that share a state, each give a part of a sum."""
        arrays, (shared, size), count = self.arrays, self.q.shape[-2:], math.ceil(self.width / self.tile.columns)
        new, shape = self.q.new_empty if arrays["ends"] is None else self.q.new_zeros, (*self.tokens, self.heads, count)
        gates = [name for name in ("g", "beta") if arrays[name] is not None]
        found = {"q": new(*shape, size), "k": new(*shape, size), "v": new(arrays["v"].shape)}
        found |= {name: new(shape, dtype=arrays[name].dtype if count == 1 else self.wide) for name in gates}
        written = {f"d_{name}": x for name, x in found.items()} | {"d_first": d_first}
        _launch(unwind, self.dims, arrays | written, self.scale, **self.options)
        if self.heads * count > shared:
            found |= {name: found[name].view(*self.tokens, shared, -1, size).sum(-2) for name in ("q", "k")}
        return found | {name: found[name].sum(-1) for name in gates if count > 1}
