"""Arguments that are small, yet long enough to take a kernel round its rings and its persistent loop."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from cutile.cli import inputs
from cutile.grammar.nodes import Op, axes_of
from cutile.grammar.types import SIZE_CLASSES, TensorType

_UNCUT_EXTENT = 2


def sample(
    kernel: Op, words: Sequence[str], seed: int, *, tiles: float, steps: float
) -> tuple[list[Any], dict[str, int]]:
    """Arguments and extents, as `NAME=VALUE` words set them.

    An axis that they leave open is so many `tiles` long if an output has it, and so many `steps` if none does.
    """
    axes, given = axes_of(kernel), {word.partition("=")[0] for word in words}
    tensors = {value.name: value.type for value in kernel.body.arguments if isinstance(value.type, TensorType)}
    given.update(dim for name in given & tensors.keys() for dim in tensors[name].dims if isinstance(dim, str))
    given.update(name for name, axis in axes.items() if axis.extent is not None or axis.fuses)
    written = {axis for tensor in tensors.values() if tensor.access != "read" for axis in tensor.axes}
    sizes, chosen = _tile_sizes(kernel), []
    for name in (name for name in axes if name not in given):
        wanted = sizes[name] * (tiles if name in written else steps) if name in sizes else _UNCUT_EXTENT
        rows = [t for t in tensors.values() if t.unit is not None and t.dims[t.unit] == name]
        step = math.lcm(axes[name].multiple, *(max(t.align // t.dtype.size, 1) for t in rows))
        chosen.append(f"{name}={min(math.ceil(wanted / step), SIZE_CLASSES[axes[name].size] // step) * step}")
    return inputs.arguments(kernel, [*chosen, *words], seed)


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
