"""Unpacks fields with bit tricks, as the conversion instructions are several times slower.

    x = tile.unpack (w) [field: u4] : bf16      ->      x = bitcast((w >> 4 * j) & 0x000F000F ^ 0x43004300) - 128

A code put into the mantissa of a power of two is that power plus the code. For 16-bit results, fields j and j + half
of a word are decoded together, and an int8 zero point is subtracted along with the power.
"""

from __future__ import annotations

from cutile.grammar.dialects.packing import field_bits
from cutile.grammar.dtypes import BF16, DTYPES, F16, F32, I8, I32, U8, U16, U32, DType
from cutile.grammar.layout import Digit
from cutile.grammar.nodes import Op, Value
from cutile.lowering.analysis.ir import find, made_by
from cutile.lowering.analysis.uses import users
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite

# The bits of the mantissa, and the bias of the exponent.
_FORMATS = {BF16: (7, 127), F16: (10, 15), F32: (23, 127)}


def lower_unpack(kernel: Op) -> Op:
    uses = users(kernel)
    offset = {op: unpack for op in find(kernel, "math.sub") if (unpack := _less_zero_point(op, uses))}
    raised = set(offset.values())

    def rule(b: Rewriter, op: Op) -> Replacement:
        if op in offset:
            op.operands[1] = b.math("add", op.operands[1], 2.0 ** _FORMATS[op.result.dtype][0])
        return _unpacked(b, op, op in raised) if op.name == "tile.unpack" else None

    return rewrite(kernel, rule)


def _less_zero_point(difference: Op, uses: dict[Value, list[Op]]) -> Op | None:
    """The op that unpacks unsigned codes, if all that is done with them is to subtract int8s, whose sums are exact."""
    codes, zero = difference.operands
    while len(uses[codes]) == 1 and (regroup := made_by(codes, "tile.regroup")):
        codes = regroup.operands[0]
    unpack, cast = made_by(codes, "tile.unpack"), made_by(zero, "math.cast")
    suits = unpack and unpack["field"] in ("u2", "u4") and codes.dtype in (BF16, F16) and len(uses[codes]) == 1
    return unpack if suits and cast and cast.operands[0].dtype is I8 else None


def _bitcast(b: Rewriter, x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else b.value("math.bitcast", x, type=x.tile.with_dtype(dtype))


def _shifted(b: Rewriter, words: Value, axis: str, count: int, bits: int) -> Value:
    return b.math("shr", words, b.cast((b.iota(axis, count) * bits).value, U32))


def _unpacked(b: Rewriter, op: Op, raised: bool) -> Value:
    """The fields' values, which if `raised` are left in the mantissa of their power of two."""
    words, field, axis, dtype = _bitcast(b, op.operands[0], U32), op["field"], op["axis"], op.result.dtype
    bits = field_bits(field)
    tricky = (field[0] in "iu" and field != "ue8m0") or field == "e2m1"
    if tricky and dtype in (BF16, F16) and bits <= _FORMATS[dtype][0]:
        low, high, half = f"{axis}.low", f"{axis}.high", 16 // bits
        pairs, finish, number = _as_floats(b, _shifted(b, words, low, half, bits), field, dtype, 0x10001)
        halves = _bitcast(b, b.cast(_shifted(b, pairs, high, 2, 16), U16), dtype)
        source, target = (Digit(half, low, 1), Digit(2, high, 1)), (Digit(half, axis, 1), Digit(2, axis, half))
        return b.value(
            "tile.regroup", halves if raised else b.math(finish, halves, number), source=source, target=target
        )
    codes = _shifted(b, words, axis, 32 // bits, bits)
    if field in DTYPES and (field[0] == "e" or dtype.is_integer):
        return b.cast(_bitcast(b, b.cast(codes, U8), DTYPES[field]), dtype)
    if field == "ue8m0":
        code = b.math("and", codes, 0xFF)
        mantissa = b.math(
            "where", b.math("eq", b.math("and", b.math("add", code, 1), 0xFE), 0), b.constant(1 << 22, U32), 0
        )
        return b.cast(_bitcast(b, b.math("or", b.math("shl", code, 23), mantissa), F32), dtype)
    if dtype.is_float or field == "e2m1":
        return _via_f32(b, codes, field, dtype)
    sign = 1 << bits - 1 if field[0] == "i" else 0
    return b.cast(b.math("sub", _bitcast(b, b.math("and_xor", codes, (1 << bits) - 1, sign), I32), sign), dtype)


def _via_f32(b: Rewriter, codes: Value, field: str, dtype: DType) -> Value:
    pattern, finish, number = _as_floats(b, codes, field, F32, 1)
    return b.cast(b.math(finish, _bitcast(b, pattern, F32), number), dtype)


def _as_floats(b: Rewriter, codes: Value, field: str, dtype: DType, copies: int) -> tuple[Value, str, float]:
    """The bits of a float for the lowest field, or for two, and the op and number that then give its value."""
    (mantissa, bias), bits = _FORMATS[dtype], field_bits(field)
    if field == "e2m1":
        size = b.math("and", b.math("shl", codes, mantissa - 1), (7 << mantissa - 1) * copies)
        sign = b.math("shl", codes, 8 * dtype.size - 4)
        return b.math("and_xor", sign, (1 << 8 * dtype.size - 1) * copies, size), "mul", 2.0 ** (bias - 1)
    offset = 1 << bits - 1 if field[0] == "i" else 0
    power = (bias + mantissa << mantissa) | offset
    return b.math("and_xor", codes, ((1 << bits) - 1) * copies, power * copies), "sub", 2.0**mantissa + offset
