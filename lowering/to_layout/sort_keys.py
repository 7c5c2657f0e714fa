"""Integer keys that order elements as a top-k does, and from which each element and its index can be had back.

A key is a list of words, compared in turn, and the greater key ranks first. The value's part is equal for 0.0 and -0.0,
and greatest for NaN, and is inverted for an ascending order. The index's part falls as the index grows, and ends in a
bit that is clear only for -0.0. The two parts share a word where they fit: one of 32 bits if the value has been widened
from a narrow float and the indices are small, or else one of 64. A key may also be the value's part alone.
"""

from __future__ import annotations

from collections.abc import Sequence

from cutile.grammar.dialects.tiles import identity
from cutile.grammar.dtypes import BF16, E4M3, E5M2, F16, F32, I32, I64, U32, DType
from cutile.grammar.nodes import Op, Value
from cutile.lowering.analysis.integers import Integers
from cutile.lowering.analysis.ir import made_by
from cutile.lowering.rewrite import Operand, Rewriter

Key = Sequence[Value]

_ZERO_BITS = {BF16: 16, F16: 13, E4M3: 16, E5M2: 16}  # that a float32 ends in, if it is widened from one of these


def _signed(dtype: DType) -> DType:
    return I32 if dtype.size == 4 else I64


def _zero_bits(x: Value) -> int:
    cast = made_by(x, "math.cast") if x.dtype is F32 else None
    return _ZERO_BITS.get(cast.operands[0].dtype, 0) if cast else 0


class Keys:
    """The keys of a `tile.topk`. Unless they are `indexed`, equal values have equal keys."""

    def __init__(self, b: Rewriter, topk: Op, indexed: bool) -> None:
        (x, indices, _), self.b, self.ascending = topk.operands, b, topk.get("ascending", False)
        self.values, self.indices, self.indexed = x.dtype, indices.dtype, indexed
        room = (1 << _zero_bits(x)) - 1
        fits = indexed and indices.dtype is I32 and Integers(b.axes).of(indices).high < room >> 1
        self.shared = room if fits else 0  # the bits of the value's word that hold the index's part

    @property
    def bytes(self) -> int:
        if self.shared or not self.indexed:
            return self.values.size
        return 8 if self.values.size == self.indices.size == 4 else self.values.size + 8

    def reflected(self, bits: Value) -> Value:
        """Turns the bits of a number into a signed integer of the same order, or back."""
        b, least = self.b, bits.dtype.limits[0]
        if self.values.is_float:  # with no index's part to keep its sign, -0.0 lies just below 0.0
            return b.math(
                "where", b.math("lt", bits, 0), b.math("sub", least if self.indexed else -least - 1, bits), bits
            )
        return b.math("xor", bits, least) if self.values.kind == "uint" else bits

    def encode(self, x: Value, indices: Value) -> Key:
        b, bits = self.b, self.b.bitcast(x, _signed(x.dtype))
        high, (least, greatest), flag = self.reflected(bits), bits.dtype.limits, b.constant(1, indices.dtype)
        if x.dtype.is_float:
            is_minus_zero = b.math("eq", bits, least)
            high, flag = b.math("where", b.math("ne", x, x), greatest, high), b.math("where", is_minus_zero, 0, flag)
        high = b.math("not", high) if self.ascending else high
        if not self.indexed:
            return [high]
        low = b.math("add", b.math("sub", -2, b.math("add", indices, indices)), flag)
        if self.shared:
            return [b.math("or", b.math("and", high, ~self.shared), b.math("and", low, self.shared))]
        if indices.dtype is I64:
            return [high, b.math("xor", low, I64.limits[0])]
        low = b.cast(b.bitcast(low, U32), I64)
        return [high, low] if high.dtype is I64 else [b.math("or", b.math("shl", b.cast(high, I64), 32), low)]

    def decode(self, key: Key) -> list[Value]:
        """The values, and their indices or -1."""
        b, is_packed = self.b, self.bytes > self.values.size and len(key) == 1
        high = b.cast(b.math("shr", key[0], 32), I32) if is_packed else key[0]
        high = b.math("not", high) if self.ascending else high
        bits = self.reflected(b.math("and", high, ~self.shared) if self.shared else high)
        if not self.indexed:
            return [b.bitcast(bits, self.values), b.constant(-1, bits.tile.with_dtype(self.indices))]
        low = b.math("xor", key[-1], I64.limits[0]) if self.indices is I64 else b.cast(key[-1], I32)
        if self.values.is_float:
            bits = b.math("where", b.math("eq", b.math("and", low, 1), 0), bits.dtype.limits[0], bits)
        nowhere = self.shared >> 1 or identity("min", self.indices)
        found = b.math("and", b.math("not", b.math("shr", low, 1)), nowhere)
        return [b.bitcast(bits, self.values), b.math("where", b.math("eq", found, nowhere), -1, found)]


def exceeds(b: Rewriter, key: Key, other: Key) -> Value:
    test = b.math("lt", other[-1], key[-1])
    if key[1:]:
        test = b.math("or", b.math("lt", other[0], key[0]), b.math("and", b.math("eq", other[0], key[0]), test))
    return test


def yielding(b: Rewriter, key: Key, condition: Operand) -> Key:
    """The key, lowered just enough for an equal one to exceed it where a condition holds."""
    return [*key[:-1], b.math("where", condition, b.math("sub", key[-1], 1), key[-1])]
