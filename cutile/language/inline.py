"""Declaring a pointwise op from its PTX and its NumPy meaning."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cutile.common.tracebacks import user_facing
from cutile.grammar.dialects.inline import MEANINGS, check_ptx
from cutile.grammar.dtypes import DType
from cutile.grammar.errors import TileError, counted
from cutile.language.context import build
from cutile.language.overhang import join_spans
from cutile.language.promotion import as_dtype
from cutile.language.surrogates import stop_gradient, straight_through
from cutile.language.tiles import Tile, TileLike, as_tile

Function = Callable[..., Any]


@user_facing
def pointwise(
    ptx: str, inputs: DType | Sequence[DType], outputs: DType | Sequence[DType], *, derivative: Function | None = None
) -> Callable[[Function], Function]:
    """Makes a function of tiles from the decorated one of NumPy vectors, which the simulator runs in place of `ptx`.

    In the PTX, `$0` and so on are the outputs, then the inputs. It must have no effects. `derivative(*inputs, output)`
    gives the output's derivative by each input as a tile, or `None` for one that gets no gradient.
    """
    takes, gives = _dtypes(inputs), _dtypes(outputs)
    if not isinstance(ptx, str):
        raise TileError(f"ct.pointwise is given {type(ptx).__name__}", 'give PTX, such as "tanh.approx.f32 $0, $1;"')
    check_ptx(ptx, takes, gives)
    if derivative is not None and not (callable(derivative) and len(gives) == 1 and gives[0].is_float):
        raise TileError("a derivative is a function, for an op that has one float output", "give one, or leave it out")

    def declare(meaning: Function) -> Function:
        name = getattr(meaning, "__name__", "op")
        MEANINGS[name, ptx, takes, gives] = meaning

        @functools.wraps(meaning, ("__name__", "__qualname__", "__doc__"), ())
        def function(*operands: TileLike) -> Tile | tuple[Tile, ...]:
            if len(operands) != len(takes):
                raise TileError(f"{name} takes {counted(len(takes), 'operand')}, not {len(operands)}", "give one each")
            tiles = [as_tile(x, dtype) for x, dtype in zip(operands, takes, strict=True)]
            results = [_output(tiles, name=name, code=ptx, outputs=gives, output=i or None) for i in range(len(gives))]
            if derivative:
                results = [_with_gradient(results[0], tiles, derivative)]
            return results[0] if isinstance(outputs, DType) else tuple(results)

        return function

    return declare


def _dtypes(given: object) -> tuple[DType, ...]:
    return tuple(map(as_dtype, given if isinstance(given, tuple | list) else [given]))


def _output(tiles: list[Tile], **attributes: Any) -> Tile:
    value = build().value("tile.inline_ptx", *(x.value for x in tiles), **attributes)
    return Tile(value, join_spans(x.spans for x in tiles))


def _with_gradient(result: Tile, inputs: list[Tile], derivative: Function) -> Tile:
    """Its gradient is that of the linear function that has these slopes."""
    given = derivative(*inputs, result)
    slopes = given if isinstance(given, tuple | list) else [given]
    if len(slopes) != len(inputs):
        message = f"the derivative gives {counted(len(slopes), 'value')}, for {counted(len(inputs), 'input')}"
        raise TileError(message, "return a tuple with a tile, a number or None for each input")
    terms = [stop_gradient(slope) * x for slope, x in zip(slopes, inputs, strict=True) if slope is not None]
    return straight_through(result, sum(terms))
