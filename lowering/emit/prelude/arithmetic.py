"""Arithmetic on one element."""

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Numeric, Uint16, Uint32, Uint64, cute


def ptx(code: str, result: type[Numeric], *arguments: Numeric) -> Numeric:
    return cute.arch.inline_ptx(code, write_only_types=[result], read_only_args=list(arguments), has_side_effects=False)


def users_ptx(code: str, results: list[type[Numeric]], *arguments: Numeric) -> list[Numeric]:
    """The PTX of a `ct.pointwise`. It gets floats of 16 bits as their bits."""
    kinds = [Uint16 if kind.width == 16 else kind for kind in results]
    inputs = [x.bitcast(Uint16) if x.width == 16 else x for x in arguments]
    found = cute.arch.inline_ptx(code, write_only_types=kinds, read_only_args=inputs, has_side_effects=False)
    return [x.bitcast(kind) for x, kind in zip(found if len(kinds) > 1 else [found], results, strict=True)]


def execute(code: str, arguments: list[Numeric], enabled: Boolean | bool = True) -> None:
    if enabled is not True:
        code = f"{{ .reg .pred p; setp.ne.u32 p, {{$r{len(arguments)}}}, 0; @p {code} }}"
        arguments = [*arguments, Uint32(enabled)]
    cute.arch.inline_ptx(code, read_only_args=arguments)


def where(condition: Boolean, x: Numeric, y: Numeric) -> Numeric:
    return type(x)(cutlass.select_(condition, x, y))


def invert(x: Numeric) -> Numeric:
    return x ^ Boolean(True) if isinstance(x, Boolean) else ~x


def absolute(x: Numeric) -> Numeric:
    return cute.math.abs(x) if type(x).is_float else where(x < 0, -x, x)


def maximum(x: Numeric, y: Numeric) -> Numeric:
    """NaN if either is."""
    if isinstance(x, Float32):
        return cute.arch.fmax(x, y, nan=True)
    return where((x > y) | invert(x == x) if type(x).is_float else x > y, x, y)


def minimum(x: Numeric, y: Numeric) -> Numeric:
    """NaN if either is."""
    if isinstance(x, Float32):
        return cute.arch.fmin(x, y, nan=True)
    return where((x < y) | invert(x == x) if type(x).is_float else x < y, x, y)


def multiply_rounded(x: Numeric, y: Numeric) -> Numeric:
    """Never fused into an addition."""
    return cute.math.mul(x, y, rounding=cute.math.RoundingMode.NEAREST_EVEN)


def exp2(x: Numeric) -> Numeric:
    return cute.math.exp2(x, fastmath=isinstance(x, Float32))


def square_root(x: Numeric) -> Numeric:
    return cute.math.sqrt(x, approx=isinstance(x, Float32))


def unsigned(x: Numeric) -> Numeric:
    """By a bitcast, as a conversion would leave an extent signed."""
    return x.bitcast(Uint64 if x.width == 64 else Uint32)


def below(x: Numeric, limit: Numeric) -> Boolean:
    """Whether 0 <= x < limit."""
    wide = Int64 if isinstance(x, Int64) or isinstance(limit, Int64) else Int32
    return unsigned(wide(x)) < unsigned(wide(limit))


def quotient(x: Numeric, y: Numeric) -> Numeric:
    """For an x that is not negative and a positive y."""
    return type(x)(unsigned(x) // unsigned(y))


def modulo(x: Numeric, y: int) -> Numeric:
    return x - quotient(x, Int32(y)) * y


def floor_divide(x: Numeric, y: Numeric) -> Numeric:
    """Rounds down. A divisor of 0 gives 0."""
    kind = type(x)
    awkward = (y == 0) | (y == -1) if kind.signed else y == 0
    return where(awkward, x * y, x // where(awkward, kind(1), y))


def floor_modulo(x: Numeric, y: Numeric) -> Numeric:
    return where(y == 0, y, x - floor_divide(x, y) * y)


def shift_left(x: Numeric, count: Numeric) -> Numeric:
    return where(unsigned(count) < x.width, x << (count & (x.width - 1)), type(x)(0))


def shift_right(x: Numeric, count: Numeric) -> Numeric:
    last = type(x)(x.width - 1)
    return where(unsigned(count) < x.width, x >> (count & last), x >> last >> type(x)(1))


def leading_zeros(x: Numeric) -> Numeric:
    return type(x)(cute.arch.clz(x))


def to_integer(x: Numeric, kind: type[Numeric], least: int, greatest: int) -> Numeric:
    """Truncates and saturates. NaN gives 0. It is PTX, as the DSL's conversion is undefined beyond the range."""
    wide = kind if kind.width >= 32 else Int32
    whole = ptx(f"cvt.rzi.{'s' if wide.signed else 'u'}{wide.width}.f{x.width} {{$w0}}, {{$r0}};", wide, x)
    return kind(minimum(maximum(where(x == x, whole, wide(0)), wide(least)), wide(greatest)))


def to_fp8_pair(x: Numeric, y: Numeric, format: str) -> Numeric:
    """It is PTX, as CuTe holds fp8 only in whole 32-bit vectors."""
    return ptx(f"cvt.rn.satfinite.{format}x2.f32 {{$w0}}, {{$r1}}, {{$r0}};", Uint16, x, y)


def from_fp8_pair(bytes: Uint16, format: str) -> Numeric:
    """It is PTX, as CuTe holds fp8 only in whole 32-bit vectors."""
    return ptx(f"cvt.rn.f16x2.{format}x2 {{$w0}}, {{$r0}};", Uint32, bytes)


def libdevice(name: str, *operands: Numeric) -> Numeric:
    """A function of CUDA's math library that the DSL does not wrap."""
    kind = type(operands[0])
    symbol = f"__nv_{name}{'f' * (kind is Float32)}"
    return kind(cute.ffi(name=symbol, params_types=[kind] * len(operands), return_type=kind)(*operands))


def philox(key: Uint64, counter: Uint64) -> tuple[Uint64, Uint64]:
    """Philox 4x32-10: its first two words and its last two."""
    a, b, c, d, low, high = Uint32(counter), Uint32(counter >> 32), Uint32(0), Uint32(0), Uint32(key), Uint32(key >> 32)
    for _ in range(10):
        first, second = Uint64(a) * Uint64(0xD2511F53), Uint64(c) * Uint64(0xCD9E8D57)
        a, b, c, d = Uint32(second >> 32) ^ b ^ low, Uint32(second), Uint32(first >> 32) ^ d ^ high, Uint32(first)
        low, high = low + Uint32(0x9E3779B9), high + Uint32(0xBB67AE85)
    return Uint64(b) << 32 | Uint64(a), Uint64(d) << 32 | Uint64(c)
