"""Random numbers by Philox 4×32-10, a counter-based generator: each is a function of a seed and an index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from cutile.grammar.declare import Axes, declare
from cutile.grammar.dialects.pointwise import ELEMENTWISE, broadcast_operands, broadcast_result
from cutile.grammar.dtypes import I32, I64, U32, U64, Array
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op
from cutile.grammar.types import Type

_LOW = 2**32 - 1


def philox_words(counter: Sequence[Array], key: Sequence[Array]) -> list[Array]:
    """The four words for four of a counter and two of a key. Each word has 32 bits, and is held in a uint64."""
    (a, b, c, d), (low, high) = counter, key
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = second >> 32 ^ b ^ low, second & _LOW, first >> 32 ^ d ^ high, first & _LOW
        low, high = low + 0x9E3779B9 & _LOW, high + 0xBB67AE85 & _LOW
    return [a, b, c, d]


def _words(key: Array, counter: Array) -> list[Array]:
    zero = np.zeros((), np.uint64)
    return philox_words([counter & _LOW, counter >> 32, zero, zero], [key & _LOW, key >> 32])


@declare("tile.random_bits", "seed index", traits=ELEMENTWISE, until="layout")
def random_bits(op: Op, axes: Axes) -> list[Type]:
    """Word `index % 4` of Philox 4×32-10, with `seed` as its key and `index // 4` as the low 64 bits of its counter."""
    seed, index = (operand.tile for operand in op.operands)
    if seed.dtype is not U64 or index.dtype not in (I32, I64):
        raise TileError(f"tile.random_bits is given {seed} and {index}", "give it a u64 seed, and i32 or i64 indices")
    return broadcast_result(op, U32)


@random_bits.means
def _random_bits(op: Op, *operands: Array) -> Array:
    seed, index = broadcast_operands(op, operands)
    return np.asarray(np.choose(index & 3, _words(seed, (index >> 2).astype(np.uint64))), np.uint32)


@declare("stage.philox", "key counter", {"half": Literal[0, 1]}, traits=ELEMENTWISE, since="layout")
def philox(op: Op, axes: Axes) -> list[Type]:
    """The first or the last two words of Philox 4×32-10, the earlier in the low bits. The halves share their work."""
    if any(operand.dtype is not U64 for operand in op.operands):
        raise TileError("stage.philox takes a key and a counter of type u64", "cast them")
    return broadcast_result(op, U64)


@philox.means
def _philox(op: Op, *operands: Array) -> Array:
    low, high = _words(*broadcast_operands(op, operands))[2 * op["half"] :][:2]
    return np.asarray(high << 32 | low)
