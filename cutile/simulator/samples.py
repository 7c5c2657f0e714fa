"""A kernel's arguments from `NAME=VALUE` words, with small random ones for whatever they leave out."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cutile.common.dtypes import dtype_of
from cutile.common.signature import tensors_of
from cutile.grammar.dtypes import F32, Array, DType, Number, convert
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op, axes_of
from cutile.grammar.types import Projection, TensorType

_BATCH = 2
_INTEGERS = 8  # random ones lie below this, which is also the extent of an axis that they may index
_MOST_ELEMENTS = 2**23  # beyond this, huge tiles make do with the fewest
_FEWEST_TILES = 1.4


def sample(
    kernel: Op, words: Sequence[str], seed: int, *, tiles: float, steps: float
) -> tuple[list[Any], dict[str, int]]:
    """The kernel's arguments as NumPy arrays and numbers, and the extent of each plain axis.

    An axis that the words leave open is so many `tiles` long if an output has it, and so many `steps` if none does.
    """
    given, fixed = _read_words(kernel, words)
    tensors = {value.name: value.type for value in kernel.body.arguments if isinstance(value.type, TensorType)}
    for name in (name for name in given if name in tensors):
        dims = zip(tensors[name].dims, given[name].shape, strict=False)
        fixed = {dim: extent for dim, extent in dims if isinstance(dim, str)} | fixed
    extents = _default_extents(kernel, tiles, steps)
    if any(math.prod(_shape(type, extents)) > _MOST_ELEMENTS for type in tensors.values()):
        extents = _default_extents(kernel, _FEWEST_TILES, _FEWEST_TILES)
    extents = {name: fixed.get(name, extent) for name, extent in extents.items()}
    random = np.random.default_rng(seed)
    for name in (value.name for value in kernel.body.arguments if value.name not in given):
        given[name] = _invent(tensors[name], extents, random) if name in tensors else 1
    return [given[value.name] for value in kernel.body.arguments], extents


def _read_words(kernel: Op, words: Sequence[str]) -> tuple[dict[str, Any], dict[str, int]]:
    """The arguments and the extents that the words give."""
    parameters = {value.name: value for value in kernel.body.arguments}
    axes = [name for name, axis in axes_of(kernel).items() if not axis.fuses]
    given: dict[str, Any] = {}
    extents: dict[str, int] = {}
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
    return given, extents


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


def _default_extents(kernel: Op, tiles: float, steps: float) -> dict[str, int]:
    """For each plain axis its stated extent, or else one that keeps to the kernel's other facts."""
    tensors = tensors_of(kernel).values()
    written = {axis for tensor in tensors if tensor.access != "read" for axis in tensor.axes}
    batches = written & {axis for tensor in tensors if tensor.access == "read" for axis in tensor.axes}
    batches.update(axis for op in kernel.body.walk() for axis in op.get("tiles", ()))
    sizes, extents = _tile_sizes(kernel), {}
    for name, axis in axes_of(kernel).items():
        if axis.fuses:
            continue
        untiled = _BATCH if name in batches else _INTEGERS
        wanted = sizes[name] * (tiles if name in written else steps) if name in sizes else untiled
        rows = [tensor for tensor in tensors if tensor.unit is not None and tensor.dims[tensor.unit] == name]
        step = math.lcm(axis.multiple, *(max(tensor.align // tensor.dtype.size, 1) for tensor in rows))
        count = min(math.ceil(wanted / step), axis.greatest // step)
        extents[name] = count * step if axis.extent is None else axis.extent
    return extents


def _tile_sizes(kernel: Op) -> dict[str, int]:
    """The largest along each axis that is cut. The last part of a fused axis stands for it."""
    sizes: dict[str, int] = {}
    for op in kernel.body.walk():
        shapes = [getattr(result.type, "shape", ()) for result in op.results]
        for name, size in (side for shape in (*shapes, op.get("tiles", {}).items()) for side in shape):
            parts = axes_of(kernel)[name].fuses if name in axes_of(kernel) else ()
            if size > sizes.get(name := parts[-1] if parts else name, 1):
                sizes[name] = size
    return sizes


def _reach(dim: Projection, extents: Mapping[str, int]) -> int:
    """The least extent of a dimension that holds every index that its axes give."""
    greatest = sum(max(step * (extents[axis] - 1), 0) for axis, step in dim.terms) + dim.offset
    return max(greatest // dim.divisor + 1, 0) if all(extents[axis] for axis, _ in dim.terms) else 0


def _shape(type: TensorType, extents: Mapping[str, int]) -> list[int]:
    return [extents[dim.length] if dim.length else _reach(dim, extents) for dim in type.projections]


def _invent(type: TensorType, extents: Mapping[str, int], random: np.random.Generator) -> Array:
    """Zeros for an operand that is only written, else random values. The stated unit dimension is contiguous."""
    shape = _shape(type, extents)
    if math.prod(shape) >= 2**48:
        raise TileError(f"an array of shape {tuple(shape)} is too large to make", "give smaller extents")
    order = sorted(range(len(shape)), key=lambda dim: dim == type.unit)
    stored = [shape[dim] for dim in order]
    if type.access in ("write", "accumulate"):
        values = np.zeros(stored, type.dtype.numpy)
    elif type.dtype.is_float:
        values = convert(random.standard_normal(stored, np.float32), F32, type.dtype)
    else:
        values = random.integers(0, _INTEGERS if type.dtype.is_integer else 2, stored).astype(type.dtype.numpy)
    return values.transpose([order.index(dim) for dim in range(len(shape))])
