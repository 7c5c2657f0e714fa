"""The way into an op: straight to its function, or first through whatever part of PyTorch must see the call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from sys import modules

import cutile as ct
from cutile.common.shelter import imported
from cutile.common.tracebacks import Parameters, Result, present
from cutile.ops._plans import OPS
from cutile.runtime.pytorch.watchers import is_traced, watcher


def library_op(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Like `user_facing`, for an op that PyTorch knows as the custom op of the same name. It writes only to `out`."""
    name, defaults = function.__name__, function.__kwdefaults__ or {}

    @functools.wraps(function)
    def call(*args: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        if "torch._dynamo" in modules and is_traced():
            from cutile.ops import _torch

            return _torch.traced(name, args, {**defaults, **keywords})  # type: ignore[no-any-return]
        try:
            values = (*args, *keywords.values()) if keywords else args
            if "torch" not in modules or not (watching := watcher(name, values)):
                return function(*args, **keywords)
            if watching == "dispatcher":
                return imported("cutile.ops._torch").traced(name, args, {**defaults, **keywords})  # type: ignore[no-any-return]
            run = functools.partial(function, *args, **keywords)
            return imported("cutile.runtime.pytorch.autograd").record(name, run, values, [keywords.get("out")])  # type: ignore[no-any-return]
        except ct.TileError as error:
            present(error)
            raise

    OPS[name] = call
    return call
