"""How the ops run on DTensors: each rank calls the op on its own part, once those are laid out so that it can.

A rule names the dimensions of each argument and result, as `einsum` does, counting from the last. `*` stands for batch
dimensions, which broadcast. Along each dimension of the mesh, the work is divided along one name or none. An argument
that lacks the name is replicated and gets a partial gradient, and a result that lacks it is a partial sum.
"""

from __future__ import annotations

from collections.abc import Callable
from sys import modules
from typing import Any, NamedTuple

from cutile.grammar.errors import TileError


class _Rule(NamedTuple):
    """`divisible` has the names that the work may be divided along, other than those of batch dimensions."""

    arguments: dict[str, str]
    results: tuple[str, ...]
    divisible: str


def _has(named: dict[str, Any], *keys: str) -> bool:
    return any([named.get(key) is not None for key in keys])  # noqa: C419  (for Dynamo)


def _product(named: dict[str, Any]) -> _Rule:
    """The depth is divided only if nothing follows the sum. Scales cover blocks, which a division might cut."""
    rows, columns = "m" * (named["a"].ndim > 1), "n" * (named["b" if "b" in named else "gate"].ndim > 1)
    weight, result = f"*k{columns}" if columns else "k", f"*{rows}{columns}"
    arguments = {"a": f"*{rows}k" if rows else "k", "b": weight, "gate": weight, "up": weight, "bias": result}
    divisible = (
        "" if _has(named, "a_scale", "b_scale") else "mn" if _has(named, "bias", "activation", "gate") else "mnk"
    )
    return _Rule(arguments, (result,), divisible)


def _attention(named: dict[str, Any]) -> _Rule:
    """Random masks follow absolute batch and head numbers, so with dropout nothing is divided."""
    queries, keys = ("qh", "sh") if _has(named, "q_ends") else ("bhq", "bhs")
    arguments = {"q": f"{queries}d", "k": f"{keys}d", "v": f"{keys}e", "mask": "bhqs", "sinks": "h"}
    return _Rule(arguments, (f"{queries}e", queries), "" if named.get("dropout") else "bh")


def _linear_attention(named: dict[str, Any]) -> _Rule:
    arguments = {"q": "bthd", "k": "bthd", "v": "bthe", "g": "bth", "beta": "bth", "state": "bhde"}
    return _Rule(arguments, ("bthe", "bhde"), "h" if _has(named, "ends") else "bh")


def _softmax(named: dict[str, Any]) -> _Rule:
    dims = "abcdefghijklmnop"[: named["x"].ndim]
    return _Rule({"x": dims}, (dims,), dims.replace(dims[named.get("axis", -1)], ""))


def _conv2d(named: dict[str, Any]) -> _Rule:
    return _Rule({"x": "bhwc", "w": "nrsc", "bias": "n"}, ("byzn",), "bn" if named.get("groups", 1) == 1 else "b")


def _paged(named: dict[str, Any]) -> _Rule:
    return _Rule({"q": "bhd", "k_pages": "prhd", "v_pages": "prhe", "sinks": "h"}, ("bhe",), "h")


_NORM = _Rule({"x": "*n", "weight": "n", "bias": "n"}, ("*n",), "")
_RULES: dict[str, _Rule | Callable[[dict[str, Any]], _Rule]] = {
    "matmul": _product,
    "gated_matmul": _product,
    "grouped_matmul": _Rule({"a": "mk", "b": "gkn"}, ("mn",), "nk"),
    "quantized_matmul": _Rule({"a": "*k"}, ("*n",), ""),
    "attention": _attention,
    "paged_attention": _paged,
    "linear_attention": _linear_attention,
    "linear_cross_entropy": _Rule({"x": "*k", "weight": "vk", "labels": "*"}, ("*",), ""),
    "softmax": _softmax,
    "rms_norm": _NORM,
    "layer_norm": _NORM,
    "conv2d": _conv2d,
}


def is_sharded(named: dict[str, Any]) -> bool:
    module = modules.get("torch.distributed.tensor")
    return module is not None and any([isinstance(x, module.DTensor) for x in named.values()])  # noqa: C419


def _names(dims: str, rank: int) -> list[str]:
    """The name of each dimension of an array. Batch dimensions are numbered from the last."""
    own = list(dims.removeprefix("*"))
    return [f"*{number}" for number in range(rank - len(own), 0, -1)] + own[max(len(own) - rank, 0) :]


def _divided(rule: _Rule, tensors: dict[str, Any], dims: dict[str, list[str]], along: int, parts: int) -> str | None:
    """The name along which the largest argument that is sharded is, if the work can be divided evenly so."""
    chosen, most = None, -1
    for key, x in tensors.items():
        placement = x.placements[along]
        name = dims[key][placement.dim] if type(placement).__name__ == "Shard" and dims[key] else "?"
        if (name in rule.divisible or name.startswith("*")) and x.numel() > most:
            sizes = [y.shape[dims[other].index(name)] for other, y in tensors.items() if name in dims[other]]
            if all([size % parts == 0 or size == 1 for size in sizes]) and x.shape[placement.dim] > 1:  # noqa: C419
                chosen, most = name, x.numel()
    return chosen


def sharded(name: str, op: Callable[..., Any], named: dict[str, Any]) -> Any:
    from torch import Tensor
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    rule = _RULES.get(name, _Rule({}, ("",), ""))
    rule = rule if isinstance(rule, _Rule) else rule(named)
    tensors = {key: x for key, x in named.items() if isinstance(x, DTensor)}
    mesh = next(iter(tensors.values())).device_mesh
    if _has(named, "out") or any([x.device_mesh != mesh for x in tensors.values()]):  # noqa: C419
        raise TileError(
            f"{name} takes DTensors only on one mesh, and with no out=", "redistribute them, and use its result"
        )
    for key, x in named.items():
        if isinstance(x, Tensor) and key not in tensors and key in rule.arguments:
            raise TileError(f"{name} has DTensors, but {key} is a plain tensor", "make it one with DTensor.from_local")
    is_scaled = _has(named, "a_scale", "b_scale")
    dims = {
        key: _names(rule.arguments[key], x.ndim) if key in rule.arguments and not is_scaled else []
        for key, x in tensors.items()
    }
    chosen: list[str | None] = []
    for along in range(mesh.ndim):
        parts = mesh.size(along)
        found = _divided(rule, tensors, dims, along, parts)
        chosen.append(None if found in chosen else found)

    def placed(names: list[str], otherwise: Any) -> list[Any]:
        return [Replicate() if x is None else Shard(names.index(x)) if x in names else otherwise for x in chosen]

    local = dict(named)
    for key, x in tensors.items():
        names = [own if size != 1 else "" for own, size in zip(dims[key], x.shape, strict=False)]
        local[key] = x.redistribute(mesh, placed(names, Replicate())).to_local(grad_placements=placed(names, Partial()))
    made = op(**local)
    results = [
        DTensor.from_local(x, mesh, placed(_names(own, x.ndim), Partial()), run_check=False)
        for own, x in zip(rule.results, made if isinstance(made, tuple) else (made,), strict=False)
    ]
    return tuple(results) if isinstance(made, tuple) else results[0]
