"""Integer keys that order elements as a top-k does, and from which each element and its index can be had back.

A key is a list of words, compared in turn, and the greater key ranks first. It is one 64-bit word if the value and the
index have 32 bits each, and otherwise one word for each. The value's part is equal for 0.0 and -0.0, and greatest for
NaN, and is inverted for an ascending order. The index's part falls as the index grows, and ends in a bit that is clear
only for -0.0.
"""

from __future__ import annotations

from collections.abc import Sequence

from cutile.grammar.dtypes import I32, I64, U32, DType
from cutile.grammar.nodes import Value
from cutile.lowering.rewrite import Operand, Rewriter

Key = Sequence[Value]


def _signed(dtype: DType) -> DType:
    return I32 if dtype.size == 4 else I64


def _reflected(b: Rewriter, bits: Value, dtype: DType) -> Value:
    """Turns the bits of a number into a signed integer of the same order, or back."""
    least = bits.dtype.limits[0]
    if dtype.is_float:
        return b.math("where", b.math("lt", bits, 0), b.math("sub", least, bits), bits)
    return b.math("xor", bits, least) if dtype.kind == "uint" else bits


def key_bytes(values: DType, indices: DType) -> int:
    return 8 if values.size == indices.size == 4 else values.size + 8


def to_key(b: Rewriter, x: Value, indices: Value, ascending: bool) -> Key:
    bits = b.bitcast(x, _signed(x.dtype))
    high, (least, greatest), flag = _reflected(b, bits, x.dtype), bits.dtype.limits, b.constant(1, indices.dtype)
    if x.dtype.is_float:
        high, flag = (
            b.math("where", b.math("ne", x, x), greatest, high),
            b.math("where", b.math("eq", bits, least), 0, flag),
        )
    high = b.math("not", high) if ascending else high
    low = b.math("add", b.math("sub", -2, b.math("add", indices, indices)), flag)
    if indices.dtype is I64:
        return [high, b.math("xor", low, I64.limits[0])]
    low = b.cast(b.bitcast(low, U32), I64)
    return [high, low] if high.dtype is I64 else [b.math("or", b.math("shl", b.cast(high, I64), 32), low)]


def from_key(b: Rewriter, key: Key, values: DType, indices: DType, ascending: bool) -> tuple[Value, Value]:
    high = key[0] if key[1:] else b.cast(b.math("shr", key[0], 32), I32)
    low = b.math("xor", key[-1], I64.limits[0]) if indices is I64 else b.cast(key[-1], I32)
    bits = _reflected(b, b.math("not", high) if ascending else high, values)
    if values.is_float:
        bits = b.math("where", b.math("eq", b.math("and", low, 1), 0), bits.dtype.limits[0], bits)
    return b.bitcast(bits, values), b.math("and", b.math("not", b.math("shr", low, 1)), indices.limits[1])


def exceeds(b: Rewriter, key: Key, other: Key) -> Value:
    test = b.math("lt", other[-1], key[-1])
    if key[1:]:
        test = b.math("or", b.math("lt", other[0], key[0]), b.math("and", b.math("eq", other[0], key[0]), test))
    return test


def yielding(b: Rewriter, key: Key, condition: Operand) -> Key:
    """The key, lowered just enough for an equal one to exceed it where a condition holds."""
    return [*key[:-1], b.math("where", condition, b.math("sub", key[-1], 1), key[-1])]
