"""Operands with no array, whose values are a function of absolute coordinates."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from cutile.common.tracebacks import user_facing
from cutile.grammar.dtypes import F32, I32, DType
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Value
from cutile.grammar.types import Axis, TensorType
from cutile.language import shaping
from cutile.language.addressing import project
from cutile.language.context import current
from cutile.language.declaring import Dimension
from cutile.language.operands import Operand
from cutile.language.promotion import as_dtype
from cutile.language.regions import Region
from cutile.language.specs import Dim, as_quotient, dimension
from cutile.language.tiles import Tile, TileLike, shape_of
from cutile.lowering.analysis.integers import Integers


@dataclass(frozen=True)
class Procedural:
    """The spec of an operand that calls do not pass. Make one with `procedural`."""

    function: Callable[..., TileLike]
    dims: tuple[Dim, ...]
    dtype: DType
    staged: bool


@user_facing
def procedural(
    function: Callable[..., TileLike], *dims: Dimension, dtype: DType = F32, staged: bool = False
) -> Procedural:
    """An operand whose values are `function` of a tile of indices for each dimension.

    The function's keyword-only parameters take the kernel's scalars and constants of those names. Its values are
    computed where they are used, or if `staged`, by the fill of a walk's stage.
    """
    try:
        inspect.signature(function).bind(*dims, **dict.fromkeys(_keywords(function)))
    except (TypeError, ValueError):
        raise TileError(
            f"{function!r} is not a function of {len(dims)} indices",
            "write ct.procedural(lambda row, column: row - column, M, N)",
        ) from None
    return Procedural(function, tuple(map(dimension, dims)), as_dtype(dtype), bool(staged))


def _keywords(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return {name: x for name, x in inspect.signature(function).parameters.items() if x.kind is x.KEYWORD_ONLY}


def _narrowest(index: Tile, dim: Dim) -> Tile:
    """A projection's index, as int32 if that holds it at all the extents that a module of this trace may serve."""
    loosest = {name: Axis(size="huge" if axis.size == "huge" else "large") for name, axis in current().axes.items()}
    return index.astype(I32) if not as_quotient(dim) and Integers(loosest).of(index.value).is_index else index


class Computed(Operand):
    """A procedural operand in a trace. `known` holds the kernel's arguments and constants."""

    is_array = False

    def __init__(self, name: str, spec: Procedural, known: Mapping[str, object]) -> None:
        super().__init__(Value(TensorType(spec.dtype, spec.dims), name))
        self.spec, self._known = spec, known
        for axis in self.type.axes:
            current().axis(axis)

    def _load(self, region: Region) -> Tile:
        spec, keywords = self.spec, {}
        for name, parameter in _keywords(spec.function).items():
            if name in self._known:
                keywords[name] = self._known[name]
            elif parameter.default is parameter.empty:
                raise TileError(
                    f"the function of {self.value.name} takes {name}, which is not a parameter of the kernel",
                    f"give the kernel a scalar or a constant {name}",
                )
        spans = self._spans(region)
        values = spec.function(*(_narrowest(project(dim, region.index), dim) for dim in spec.dims), **keywords)
        tile = shaping.full(shape_of(spans), values, spec.dtype)
        if extra := tile.value.tile.sizes.keys() - spans.keys():
            raise TileError(f"the function of {self.value.name} gives a tile along {min(extra)}", "reduce that axis")
        return shaping.staged(tile) if spec.staged else tile

    def _store(self, region: Region, tile: Tile, op: str = "tile.store") -> list[Value]:
        raise TileError(f"{self.value.name} is procedural, so it has no array to store to", "declare it ct.write")
