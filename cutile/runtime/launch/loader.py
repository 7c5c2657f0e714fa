"""From IR to a function that launches it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from pathlib import Path

from cutile.common.shelter import imported
from cutile.grammar.nodes import Op
from cutile.grammar.phases import blaming_edits
from cutile.grammar.printer import to_text
from cutile.runtime import cache
from cutile.runtime.cache.binary import Binary
from cutile.runtime.launch import workspace

# Libraries are never unloaded: a launch or a captured graph may still need them.
_by_text: dict[str, Callable[..., None]] = {}
_by_entry: dict[str, Callable[..., None]] = {}
_runtime: list[ctypes.CDLL] = []


def source_for(kernel: Op) -> str:
    with blaming_edits(kernel, "emitted"):
        source: str = imported("cutile.lowering.emit").emit(imported("cutile.lowering.pipeline").lower(kernel))
    return source


def fetch(kernel: Op) -> tuple[Path, Binary]:
    with blaming_edits(kernel, "compiled"):
        return cache.fetch(kernel.symbol or "kernel", source_for(kernel))


def load(path: Path) -> Callable[..., None]:
    """The `launch` function of a library that has been checked."""
    tvm_ffi = imported("tvm_ffi")
    if not _runtime:
        _runtime.append(ctypes.CDLL(str(cache.runtime_library(path.parent)), ctypes.RTLD_GLOBAL))
    if path.name not in _by_entry:
        module = tvm_ffi.load_module(path, keep_module_alive=True)
        splits = module.implements_function("launch_split")
        _by_entry[path.name] = workspace.supplying(module["launch_split"]) if splits else module["launch"]
    return _by_entry[path.name]


def function_for(kernel: Op) -> Callable[..., None]:
    text = to_text(kernel)
    while text not in _by_text:
        path, _ = fetch(kernel)
        try:
            _by_text[text] = load(path)
        except RuntimeError:
            if path.exists():  # otherwise another process has just evicted it
                raise
    return _by_text[text]
