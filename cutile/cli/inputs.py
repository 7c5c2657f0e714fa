"""A kernel's arguments from `NAME=VALUE` words, with random ones for whatever they leave out."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cutile.grammar.dtypes import F32, Array, DType, Number, convert
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op, axes_of
from cutile.grammar.types import Projection, TensorType
from cutile.runtime.memory import dtype_of

_UNCUT_EXTENT = 8


def arguments(kernel: Op, words: Sequence[str], seed: int) -> tuple[list[Any], dict[str, int]]:
    """The kernel's arguments as NumPy arrays and numbers, and the extent of each plain axis."""
    parameters = {value.name: value for value in kernel.body.arguments}
    axes = [name for name, axis in axes_of(kernel).items() if not axis.fuses]
    given: dict[str, Any] = {}
    extents: dict[str, Any] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not equals or (name not in parameters and name not in axes):
            raise TileError(
                f"{word} sets nothing of {kernel.symbol}",
                f"write NAME=VALUE for any of {', '.join([*parameters, *axes])}",
            )
        if name not in parameters:
            extents[name] = _extent(word, text)
        elif isinstance(parameters[name].type, TensorType):
            given[name] = _load(text, parameters[name].dtype)
        else:
            given[name] = _number(word, text)
    for name, array in given.items():
        if isinstance(type := parameters[name].type, TensorType):
            extents = {dim: n for dim, n in zip(type.dims, array.shape, strict=False) if isinstance(dim, str)} | extents
    extents = {name: extents.get(name, _default_extent(kernel, name)) for name in axes}
    random = np.random.default_rng(seed)
    for name, value in parameters.items():
        if name not in given:
            given[name] = _invent(value.type, extents, random) if isinstance(value.type, TensorType) else 1
    return [given[name] for name in parameters], extents


def _extent(word: str, text: str) -> int:
    if not text.isdecimal() or len(text) > 18:
        raise TileError(f"{word} does not give an extent", "give a whole number, 0 or more")
    return int(text)


def _number(word: str, text: str) -> Number:
    if text in ("true", "false"):
        return text == "true"
    try:
        return int(text) if text.removeprefix("-").isdecimal() else float(text)
    except ValueError:
        raise TileError(f"{word} does not give a scalar", "give a number, true or false") from None


def _load(path: str, dtype: DType) -> Array:
    """A `.npy` file as `dtype`, converted as a store would. NumPy saves bfloat16 and fp8 as raw bytes."""
    try:
        with open(path, "rb") as file:
            array: Array = np.lib.format.read_array(file, allow_pickle=False)
    except ValueError as error:
        raise TileError(f"{path} is not a .npy file of numbers: {error}", "write it with numpy.save") from None
    if array.dtype.kind == "V" and array.itemsize == dtype.size:
        return array.view(dtype.numpy)
    return convert(array, dtype_of(array.dtype), dtype)


def portable(array: Array) -> Array:
    """The array in a type that a `.npy` file can name."""
    return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)


def _default_extent(kernel: Op, name: str) -> int:
    """The stated extent, or else two of the largest tiles that cut the axis."""
    axis = axes_of(kernel)[name]
    tiles = [2 * op["tiles"][name] for op in kernel.body.walk() if name in op.get("tiles", ())]
    extent = max(tiles, default=_UNCUT_EXTENT)
    return -(-extent // axis.multiple) * axis.multiple if axis.extent is None else axis.extent


def _reach(dim: Projection, extents: Mapping[str, int]) -> int:
    """The least extent of a dimension that holds every index that its axes give."""
    greatest = sum(max(step * (extents[axis] - 1), 0) for axis, step in dim.terms) + dim.offset
    return max(greatest // dim.divisor + 1, 0) if all(extents[axis] for axis, _ in dim.terms) else 0


def _invent(type: TensorType, extents: Mapping[str, int], random: np.random.Generator) -> Array:
    """Zeros for an operand that is only written, else random values. The stated unit dimension is contiguous."""
    shape = [_reach(dim, extents) for dim in type.projections]
    if math.prod(shape) >= 2**48:
        raise TileError(f"an array of shape {tuple(shape)} is too large to make", "give smaller extents")
    order = sorted(range(len(shape)), key=lambda dim: dim == type.unit)
    stored = [shape[dim] for dim in order]
    if type.access in ("write", "accumulate"):
        values = np.zeros(stored, type.dtype.numpy)
    elif type.dtype.is_float:
        values = convert(random.standard_normal(stored, np.float32), F32, type.dtype)
    else:
        values = random.integers(0, 8 if type.dtype.is_integer else 2, stored).astype(type.dtype.numpy)
    return values.transpose([order.index(dim) for dim in range(len(shape))])
