"""The formats of quantised weights: how NumPy makes their codes, and the specs under which a kernel reads them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import cutile as ct
from cutile.grammar.dialects.packing import Field, field_bits
from cutile.grammar.dtypes import Array

C, K, N = ct.axes("C K N")

STORED_TILE = 128  # places of N, and of K

# QLoRA's 4-bit NormalFloat: quantiles of the normal distribution, scaled to [-1, 1], with an exact zero.
NF4 = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)


class Codes(NamedTuple):
    """A quantised `[K, N]` matrix on the host, with an element for each value."""

    codes: Array
    scales: Array
    zeros: Array | None = None


class Format(NamedTuple):
    """`encode` takes float `[groups, group, N]`, and the type of the scales."""

    field: Field
    encode: Callable[[Array, np.dtype[Any]], Codes]
    group: int = 128


def _scales(largest: Array, top: float, dtype: np.dtype[Any]) -> Array:
    """The scales that make `largest` the code `top`. None is 0, none makes `top` overflow, and tiny ones round up."""
    import ml_dtypes

    limits = ml_dtypes.finfo(dtype)
    exact = np.minimum(largest, float(limits.max) * (1 - float(limits.eps))) / top
    tiny = exact < float(limits.smallest_normal)
    return np.where(tiny, exact + float(limits.smallest_subnormal), exact).astype(dtype)


def _symmetric(top: int) -> Callable[[Array, np.dtype[Any]], Codes]:
    def encode(groups: Array, dtype: np.dtype[Any]) -> Codes:
        scales = _scales(np.abs(groups).max(1, keepdims=True), top, dtype)
        return Codes(np.clip(np.rint(groups / scales), -top, top).astype(np.int8), scales)

    return encode


def _int2(groups: Array, dtype: np.dtype[Any]) -> Codes:
    """Four levels are too few to waste one on symmetry, so each group has a zero point."""
    low, high = groups.min(1, keepdims=True, initial=0), groups.max(1, keepdims=True, initial=0)
    scales = _scales(high.astype(np.float64) - low, 3, dtype)
    zeros = np.clip(np.rint(-low / scales), 0, 3)
    return Codes(np.clip(np.rint(groups / scales) + zeros, 0, 3).astype(np.uint8), scales, zeros.astype(np.int8))


def _nf4(groups: Array, dtype: np.dtype[Any]) -> Codes:
    scales = _scales(np.abs(groups).max(1, keepdims=True), 1, dtype)
    return Codes(np.searchsorted((NF4[1:] + NF4[:-1]) / 2, groups / scales).astype(np.uint8), scales)


def _mxfp4(groups: Array, dtype: np.dtype[Any]) -> Codes:
    """As the OCP microscaling formats define it: the scale is the largest value's power of two, over e2m1's."""
    import ml_dtypes

    _, exponent = np.frexp(np.abs(groups).max(1, keepdims=True))
    power = np.clip(exponent - 1 - 2, -127, 127)
    codes = np.clip(np.ldexp(groups, -power), -6, 6).astype(ml_dtypes.float4_e2m1fn)
    return Codes(codes, (power + 127).astype(np.uint8))


def _fp8(groups: Array, dtype: np.dtype[Any]) -> Codes:
    """One scale serves a square block."""
    group, width, top = groups.shape[1], groups.shape[2], ct.float8_e4m3fn.limits[1]
    largest = np.maximum.reduceat(np.abs(groups).max(1, keepdims=True), np.arange(0, width, group), axis=2)
    scales = _scales(largest, top, dtype)
    scaled = groups / scales.repeat(group, 2)[..., :width]
    return Codes(np.clip(scaled, -top, top).astype(ct.float8_e4m3fn.numpy), scales)


FORMATS = {
    "int4": Format("i4", _symmetric(7)),
    "int8": Format("i8", _symmetric(127)),
    "int2": Format("u2", _int2),
    "nf4": Format("u4", _nf4),
    "mxfp4": Format("e2m1", _mxfp4, group=32),
    "fp8": Format("e4m3", _fp8),
}


def encode(w: Array, format: str, group: int) -> Codes:
    rows, columns = w.shape
    padded = np.pad(w.astype(np.result_type(w.dtype, np.float32)), [(0, -rows % group), (0, 0)])
    codes, scales, zeros = FORMATS[format].encode(padded.reshape(len(padded) // group, group, columns), w.dtype)
    return Codes(codes.reshape(padded.shape)[:rows], scales[:, 0], None if zeros is None else zeros[:, 0])


def fragment_order(field: Field) -> list[tuple[ct.Axis, int, int]]:
    """The pieces of a stored tile, such that each thread reads its part of wgmma's register operand 16 bytes at a time.

    Neighbours along K make one register. They lie half a word apart, so that one mask takes out both.
    """
    registers = [(N, 2, 8), *((K, 2, stride) for stride in (8, 16, 32, 64))]
    in_word = (16 // field_bits(field)).bit_length() - 1
    word, words, rest = registers[:in_word], registers[in_word : in_word + 2], registers[in_word + 2 :]
    return [*word, (K, 2, 1), *words, (K, 4, 2), (N, 8, 1), (N, STORED_TILE // 16, 16), *rest]


def specs(format: str, group: int, has_zeros: bool, dtype: ct.DType) -> dict[str, ct.TileSpec | None]:
    """The specs of a weight's arrays, by the names that kernels give them, for values served as `dtype`."""
    field: Field = "u4" if has_zeros and format == "int4" else FORMATS[format].field
    by_group = ct.read(K // group, N // group if format == "fp8" else N)
    weight = ct.read(
        N,
        K,
        field=field,
        storage=fragment_order(field),
        dtype=dtype,
        codebook="codebook" if format == "nf4" else None,
        zero="zeros" if has_zeros else None,
        scales="scales",
    )
    return {
        "w": weight,
        "scales": ct.read(K // group, N, field="ue8m0", along=K) if format == "mxfp4" else by_group,
        "zeros": by_group if has_zeros else None,
        "codebook": ct.read(C) if format == "nf4" else None,
    }
