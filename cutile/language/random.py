"""Random numbers. Each is a function of a seed and an index alone, so no tiling or schedule changes it."""

from __future__ import annotations

from cutile.grammar.dtypes import F32, I32, I64, U64
from cutile.grammar.errors import TileError
from cutile.language.promotion import promote
from cutile.language.tiles import Tile, TileLike, apply, as_tile, pointwise, where

__all__ = ["rand", "randn", "random_bits"]


def random_bits(seed: TileLike, index: TileLike) -> Tile:
    """32 random bits for each index, as uint32, by Philox 4×32-10. The seed and the index have up to 64 bits."""
    seed, index = as_tile(seed), as_tile(index)
    for name, x in ("seed", seed), ("index", index):
        if not x.dtype.is_integer:
            raise TileError(
                f"the {name} of a random number is {x.dtype}, not an integer",
                "give an integer seed, and an index such as block.index(M) * ct.extent(N) + block.index(N)",
            )
    signed = I64 if index.dtype is U64 else promote(index.dtype, I32)
    return apply("tile.random_bits", as_tile(seed, U64), as_tile(index, signed))


def rand(seed: TileLike, index: TileLike) -> Tile:
    """A float32 that is uniform in [0, 1), from the top 24 of `random_bits`."""
    return (random_bits(seed, index) >> 8).astype(F32) * 2.0**-24


def randn(seed: TileLike, index: TileLike) -> Tile:
    """A standard normal float32: the quantile at which `random_bits` lie."""
    bits = random_bits(seed, index)
    lower = bits < 2**31
    tail = pointwise("ndtri", (where(lower, bits, ~bits).astype(F32) + 0.5) * 2.0**-32)  # floats are finest near 0
    return where(lower, tail, -tail)
