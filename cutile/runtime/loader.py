"""From IR to a function that launches it."""

from __future__ import annotations

import ctypes
from dataclasses import replace
from pathlib import Path

from cutile.grammar.builder import Builder
from cutile.grammar.dtypes import F32
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Block, Op, Value, axes_of
from cutile.grammar.printer import to_text
from cutile.grammar.types import ValueType
from cutile.runtime import cache
from cutile.runtime.binary import Binary
from cutile.runtime.dispatch import Function
from cutile.runtime.stated import is_lowered

# Libraries are never unloaded: a launch or a captured graph may still need them.
_by_text: dict[str, Function] = {}
_by_entry: dict[str, Function] = {}
_runtime: list[ctypes.CDLL] = []


def _with_wide_scalars(kernel: Op) -> Op:
    """The kernel taking each narrow float scalar as f32. Host code cannot round to fp8, nor portably to bfloat16."""
    narrow = [
        x for x in kernel.body.arguments if isinstance(x.type, ValueType) and x.dtype.is_float and x.dtype.size < 4
    ]
    if not narrow:
        return kernel
    if is_lowered(kernel):
        raise TileError(
            f"the scalar {narrow[0].name} is {narrow[0].dtype}, which a lowered kernel cannot be passed",
            "use the first-level module, or declare the scalar f32 and cast it",
            kernel.location,
        )
    wide = {x: Value(ValueType(F32) if x in narrow else x.type, x.name) for x in kernel.body.arguments}
    b = Builder(Block(list(wide.values())), axes_of(kernel), kernel.location)
    mapping = wide | {x: b.cast(wide[x], x.dtype) for x in narrow}
    b.block.ops += [op.clone(mapping) for op in kernel.body.ops]
    return replace(kernel, bodies=[b.block])


def source_for(kernel: Op) -> str:
    from cutile.lowering.emit import emit
    from cutile.lowering.pipeline import lower

    return emit(lower(_with_wide_scalars(kernel)))


def fetch(kernel: Op) -> tuple[Path, Binary]:
    return cache.fetch(kernel.symbol or "kernel", source_for(kernel))


def load(path: Path) -> Function:
    """The `launch` function of a library that has been checked."""
    import tvm_ffi

    if not _runtime:
        _runtime.append(ctypes.CDLL(str(cache.runtime_library(path.parent)), ctypes.RTLD_GLOBAL))
    if path.name not in _by_entry:
        _by_entry[path.name] = tvm_ffi.load_module(path, keep_module_alive=True)["launch"]
    return _by_entry[path.name]


def function_for(kernel: Op) -> Function:
    text = to_text(kernel)
    while text not in _by_text:
        path, _ = fetch(kernel)
        try:
            _by_text[text] = load(path)
        except RuntimeError:
            if path.exists():  # otherwise another process has just evicted it
                raise
    return _by_text[text]
