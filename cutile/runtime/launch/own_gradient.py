"""A backward pass that a user has written, in the place of a derived one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op
from cutile.grammar.types import TensorType
from cutile.runtime.arrays import describe, empty_like, filled, is_array
from cutile.runtime.arrays.memory import ArrayInfo


class OwnGradient:
    """`function` takes a call's arguments and then the gradient of each output of floats, with the call's keywords."""

    def __init__(self, function: Callable[..., Any], ir: Op, wrt: Sequence[str], keywords: Mapping[str, Any]) -> None:
        self.function, self.name, self.wrt, self.keywords = function, ir.symbol, wrt, dict(keywords)
        self.reads = [x.name for x in ir.body.arguments]
        self.access = {x.name: x.type.access for x in ir.body.arguments if isinstance(x.type, TensorType)}
        floats = [x.name for x in ir.body.arguments if x.name in self.access and x.dtype.is_float]
        self.of = [name for name in floats if self.access[name] != "read"]
        self.loaded = [name for name in floats if self.access[name] in ("read", "update")]
        self.updated = [name for name, access in self.access.items() if access == "update"]

    def saved_forms(self, extents: Mapping[str, Any]) -> dict[str, Any]:
        return {}

    def run_backward(
        self, values: Mapping[str, Any], infos: Mapping[str, ArrayInfo], given: Mapping[str, Any], *others: Any
    ) -> dict[str, Any]:
        """An output is taken to be written whole, or added to, unless the function says otherwise."""
        sample = next(iter(given.values()))

        def zeros(name: str) -> Any:
            return filled(empty_like(sample, infos[name].shape, infos[name].dtype), 0)

        given = {name: given[name] if name in given else zeros(name) for name in self.of}
        found = self._by_name(self.function(*map(values.get, self.reads), *given.values(), **self.keywords))
        found = {
            name: x if self.access[name] == "accumulate" else None
            for name, x in given.items()
            if name not in self.loaded
        } | found
        for name in self.wrt:
            if name not in found:
                raise TileError(
                    f"the gradient of {self.name} gives nothing for {name}", "give an array, or None for zeros"
                )
            if found[name] is not None and (
                not is_array(found[name]) or describe(found[name]).shape != infos[name].shape
            ):
                what = f"shape {describe(found[name]).shape}" if is_array(found[name]) else type(found[name]).__name__
                raise TileError(
                    f"the gradient of {self.name} gives {what} for {name}",
                    f"give an array of shape {infos[name].shape}",
                )
        return {name: zeros(name) if found[name] is None else found[name] for name in self.wrt}

    def _by_name(self, found: Any) -> dict[str, Any]:
        if isinstance(found, Mapping):
            return dict(found)
        parts = list(found) if isinstance(found, tuple | list) else [found]
        if len(parts) != len(self.loaded):
            fix = f"return a dict by name, or one for each of {', '.join(self.loaded)}"
            raise TileError(f"the gradient of {self.name} gives {len(parts)} values", fix)
        return dict(zip(self.loaded, parts, strict=True))
