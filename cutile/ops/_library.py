"""The way into an op: straight to its function, or first through whatever part of PyTorch must see the call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from sys import modules
from typing import Any

import cutile as ct
from cutile.common.shelter import imported
from cutile.common.tracebacks import Parameters, Result, present
from cutile.ops._plans import OPS
from cutile.runtime.watchers import hot, is_torch, is_traced, watcher

# The arguments that autocast narrows, as it does those of PyTorch's own products.
_AUTOCAST = {
    "matmul": ("a", "b"),
    "gated_matmul": ("a", "gate", "up"),
    "grouped_matmul": ("a", "b"),
    "attention": ("q", "k", "v"),
    "linear_attention": ("q", "k", "v"),
    "linear_cross_entropy": ("x", "weight"),
    "conv2d": ("x", "w"),
}


def _narrowed(x: Any) -> Any:
    torch = modules["torch"]
    is_eligible = isinstance(x, torch.Tensor) and x.dtype in (torch.float32, torch.float16, torch.bfloat16)
    return (
        x.to(torch.get_autocast_dtype(x.device.type)) if is_eligible and torch.is_autocast_enabled(x.device.type) else x
    )


def _autocast(name: str, named: dict[str, Any]) -> dict[str, Any]:
    """A call that chooses its `out` or its `precision` is left as it is."""
    if named.get("out") is not None or named.get("precision") is not None:
        return named
    return {key: _narrowed(x) if key in _AUTOCAST.get(name, ()) else x for key, x in named.items()}


def _traced(name: str, positional: Sequence[str], named: dict[str, Any]) -> Any:
    from cutile.ops import _sharding, _torch

    if _sharding.is_sharded(named):
        return _sharding.sharded(name, OPS[name], named)
    keywords = {key: x for key, x in named.items() if key not in positional}
    return _torch.traced(name, tuple([named[key] for key in positional]), keywords)


def library_op(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Like `user_facing`, for an op that PyTorch knows as the custom op of the same name. It writes only to `out`."""
    name, positional = function.__name__, function.__code__.co_varnames[: function.__code__.co_argcount]
    defaults = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False)) | (
        function.__kwdefaults__ or {}
    )
    known, casts = {*positional, *defaults, *function.__annotations__} - {"return"}, name in _AUTOCAST

    def by_name(args: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
        named = {**defaults, **dict(zip(positional, args, strict=False)), **keywords}
        is_twice = len({*positional[: len(args)], *keywords}) < len(args) + len(keywords)
        if is_twice or {*named} != known:
            function(*args, **keywords)  # which says what is wrong
        return _autocast(name, named)

    @functools.wraps(function)
    def call(*args: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        if "torch._dynamo" in modules and is_traced():
            return _traced(name, positional, by_name(args, keywords))  # type: ignore[no-any-return]
        try:
            if "torch" not in modules:
                return function(*args, **keywords)
            values = (*args, *keywords.values()) if keywords else args
            if not (watching := watcher(name, values)) and not (casts and hot.autocasts() and is_torch(values[0])):
                return function(*args, **keywords)
            if watching == "dispatcher":
                imported("cutile.ops._torch")
                return _traced(name, positional, by_name(args, keywords))  # type: ignore[no-any-return]
            return imported("cutile.ops._gradients").recorded(name, function, by_name(args, keywords))  # type: ignore[no-any-return]
        except ct.TileError as error:
            present(error)
            raise

    OPS[name] = call
    return call
