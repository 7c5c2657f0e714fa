"""Quantised weights: made from floats, or brought in from GPTQ and AWQ tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

import cutile as ct
from cutile.common.tracebacks import user_facing
from cutile.grammar.dtypes import Array
from cutile.ops._checks import FLOATS, require_dtype, require_number
from cutile.ops._formats import FORMATS, NF4, STORED_TILE, Codes, K, N, encode, specs
from cutile.ops._plans import specialise
from cutile.runtime.arrays import add_torch_view, describe, empty_like, to_numpy, to_torch
from cutile.runtime.arrays.memory import HOST
from cutile.runtime.binding.specialization import describe_operand
from cutile.runtime.watchers import is_torch

FormatName = Literal["int4", "int8", "int2", "nf4", "mxfp4", "fp8"]

_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # the field that holds each of a word's eight columns
_ARRAYS = ("words", "scales", "zeros", "codebook", "order", "like")
_LARGEST_GROUP = 2**24


def decode(
    w: ct.Operand,
    scales: ct.Operand,
    zeros: ct.Operand | None,
    codebook: ct.Operand | None,
    order: ct.Operand | None,
    out: ct.Operand,
) -> None:
    for block in ct.blocks({N: STORED_TILE, K: STORED_TILE}):
        out[block.at({K: order[block]}) if order else block] = w[block]


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A `[K, N]` matrix as codes in stored tiles, and what decodes them. `order` gives the row of each stored row."""

    format: FormatName
    group: int
    shape: tuple[int, int]
    dtype: ct.DType
    words: Any = field(repr=False)
    scales: Any = field(repr=False)
    zeros: Any = field(repr=False)
    codebook: Any = field(repr=False)
    order: Any = field(repr=False)
    like: Any = field(repr=False)  # an empty array of the kind that it was made from

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self.words, self.scales, self.zeros, self.codebook, self.order

    @user_facing
    def dequantize(self) -> Any:
        """The matrix that the codes stand for, in the type and on the device that they came from."""
        out = empty_like(self.like, self.shape, self.dtype)
        every = specs(self.format, self.group, self.zeros is not None, self.dtype)
        kernel = specialise(
            decode, every | {"order": None if self.order is None else ct.read(K), "out": ct.write(K, N)}
        )
        kernel(*self.arrays, out)
        return out

    @user_facing
    def to_device(self, device: int = 0) -> QuantizedWeight:
        """A copy on a GPU."""
        moved = self._converted(lambda host: ct.to_device(host, device))
        if is_torch(self.like) and sys.modules["torch"].cuda.is_available():  # so that one graph serves every layer
            for array in moved.arrays:
                add_torch_view(array)
        return moved

    def _converted(self, convert: Callable[[Array], Any]) -> QuantizedWeight:
        names = [name for name in _ARRAYS if getattr(self, name) is not None]
        return replace(self, **{name: convert(to_numpy(getattr(self, name))) for name in names})

    @staticmethod
    @user_facing
    def from_gptq(
        qweight: Any, qzeros: Any, scales: Any, g_idx: Any = None, *, group: int | None = None, zero_offset: int = 1
    ) -> QuantizedWeight:
        """From 4-bit GPTQ tensors: `qweight` `[K/8, N]`, `qzeros` `[groups, N/8]` and `scales` `[groups, N]`.

        `g_idx` gives each row's group. `zero_offset` is added to the stored zero points: 0 for the "gptq_v2" format.
        """
        codes = _nibbles("qweight", qweight).transpose(0, 2, 1)
        offset = int(require_number("zero_offset", zero_offset, "0 or 1", lambda value: value in (0, 1)))
        words = _matrix("qzeros", qzeros, (ct.int32, ct.uint32)).view(np.uint32)
        zeros = _joined(_nibbles("qzeros", words + np.uint32(offset * 0x11111111)))  # a stored 0 borrowed from the next
        return _imported(codes.reshape(len(codes) * 8, codes.shape[2]), zeros, scales, g_idx, group)

    @staticmethod
    @user_facing
    def from_awq(qweight: Any, qzeros: Any, scales: Any, *, group: int | None = None) -> QuantizedWeight:
        """From AWQ's GEMM tensors: `qweight` `[K, N/8]`, `qzeros` `[groups, N/8]` and `scales` `[groups, N]`."""
        codes, zeros = (_nibbles(*pair)[..., _AWQ_FIELDS] for pair in [("qweight", qweight), ("qzeros", qzeros)])
        return _imported(_joined(codes), _joined(zeros), scales, None, group)


def _matrix(name: str, array: Any, dtypes: tuple[ct.DType, ...]) -> Array:
    info = describe_operand(name, array)
    require_dtype(name, info, dtypes)
    if len(info.shape) != 2:
        raise ct.TileError(f"{name} has shape {info.shape}, so is not a matrix", "give it two dimensions")
    return to_numpy(array)


def _nibbles(name: str, words: Any) -> Array:
    """The eight fields of each word along a new last dimension, lowest first."""
    octets = np.ascontiguousarray(_matrix(name, words, (ct.int32, ct.uint32))[..., None]).view(np.uint8)
    return np.stack([octets & 15, octets >> 4], -1).reshape(*octets.shape[:2], 8)


def _joined(fields: Array) -> Array:
    return fields.reshape(len(fields), fields.shape[1] * 8)


def _group_size(group: Any) -> int:
    rule = f"a whole number from 1 to {_LARGEST_GROUP}"
    return int(require_number("group", group, rule, lambda value: 1 <= value <= _LARGEST_GROUP and value.is_integer()))


def _implied_group(rows: int, count: int, groups: Array | None) -> int:
    """Shapes alone cannot tell a short last group from smaller groups, so they are trusted only for powers of two."""
    size = max(rows // max(count, 1) if groups is None else int(np.count_nonzero(groups == 0)), 1)
    if groups is None and count > 1 and (rows % count or size.bit_count() != 1):
        raise ct.TileError(f"{rows} rows lie in {count} groups, so the size of a group is unclear", "pass group=")
    return size


def _imported(codes: Array, zeros: Array, given: Any, g_idx: Any, group: int | None) -> QuantizedWeight:
    scales, (rows, columns) = _matrix("scales", given, FLOATS), codes.shape
    groups = None if g_idx is None else to_numpy(g_idx)
    group = _group_size(_implied_group(rows, len(scales), groups) if group is None else group)
    if not scales.shape == zeros.shape == (-(-rows // group), columns):
        raise ct.TileError(
            f"there are {codes.shape} codes in groups of {group}, with {scales.shape} scales and {zeros.shape} zeros",
            "pass one layer's 4-bit tensors as they are stored",
        )
    in_order, order = np.arange(rows) // group, None
    if groups is not None and not np.array_equal(groups, in_order):
        if groups.shape != (rows,) or not np.array_equal(np.sort(groups), in_order):
            raise ct.TileError(f"g_idx does not deal {rows} rows to groups of {group}", "pass the layer's own g_idx")
        order = np.argsort(groups, kind="stable").astype(np.int32)
        codes = codes[order]
    is_symmetric = bool((zeros == 8).all())
    parts = Codes(codes.view(np.int8) - 8, scales) if is_symmetric else Codes(codes, scales, zeros.view(np.int8))
    return _stored("int4", group, parts, given, order)


def _stored(format: FormatName, group: int, parts: Codes, like: Any, order: Array | None = None) -> QuantizedWeight:
    """The weight that has these codes, with the type and on the device of `like`."""
    info = describe(like)
    every = specs(format, group, parts.zeros is not None, info.dtype)
    assert every["w"] and every["scales"]
    words, scales = ct.repack(parts.codes.T, every["w"]), ct.repack(parts.scales, every["scales"])
    codebook = NF4.astype(info.dtype.numpy) if format == "nf4" else None
    shape, empty = (parts.codes.shape[0], parts.codes.shape[1]), empty_like(like, (0,))
    weight = QuantizedWeight(format, group, shape, info.dtype, words, scales, parts.zeros, codebook, order, empty)
    if info.device == HOST:
        return weight._converted(to_torch) if is_torch(like) else weight
    return replace(weight.to_device(info.device), like=empty)


@user_facing
def quantize(w: Any, *, format: FormatName = "int4", group: int | None = None) -> QuantizedWeight:
    """Rounds `[K, N]` weights to a format, with a scale for each `group` of K: by default 128, and 32 for mxfp4.

    The work is done on the host, and the result lies where `w` does.
    """
    if not isinstance(format, str) or format not in FORMATS:
        raise ct.TileError(f"there is no format {format!r}", f"use one of {', '.join(FORMATS)}")
    host, size = _matrix("w", w, FLOATS), FORMATS[format].group if group is None else _group_size(group)
    if not np.isfinite(host).all():
        raise ct.TileError("w holds an infinity or a NaN, which would spoil its whole group", "pass finite weights")
    return _stored(format, size, encode(host, format, size), w)
