"""Kernels compiled ahead of time into a folder, which runs where the CuTe DSL is not installed."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from cutile.common.signature import outputs_of, tensors_of
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op, axes_of
from cutile.grammar.parser import parse
from cutile.grammar.printer import to_text
from cutile.grammar.types import SIZE_CLASSES
from cutile.runtime import cache
from cutile.runtime.binding import assumptions
from cutile.runtime.binding.aliasing import Aliases
from cutile.runtime.binding.specialization import Call
from cutile.runtime.launch import loader
from cutile.runtime.launch.dispatch import Launcher
from cutile.runtime.launch.variants import Function, Variant


def build(kernels: Sequence[Op], folder: Path) -> list[Path]:
    """Writes each kernel's library and text, and the DSL's runtime. Returns the libraries.

    A name's earlier variants in the folder are replaced, so that a stale one can never serve a call.
    """
    compiled = [(kernel, *loader.fetch(kernel)) for kernel in kernels]
    folder.mkdir(parents=True, exist_ok=True)
    names = {kernel.symbol for kernel in kernels}
    for library, earlier in _contents(folder).items():
        if earlier.symbol in names:
            library.with_suffix(".tile").unlink()
            library.unlink()
    for kernel, path, binary in compiled:
        cache.write(folder / path.name, binary.pack())
        cache.write(folder / f"{path.stem}.tile", to_text(kernel).encode())
    cache.add_runtime_library(folder)
    return [folder / path.name for _, path, _ in compiled]


def _contents(folder: Path) -> dict[Path, Op]:
    texts = [folder / f"{entry.name}.tile" for entry in cache.entries(folder)]
    return {text.with_suffix(".so"): parse(text.read_text("utf-8"), str(text)) for text in texts if text.exists()}


class _BuiltVariant(Variant):
    def __init__(self, ir: Op, library: Path) -> None:
        super().__init__(ir)
        self.library = library

    def fitted(self, call: Call) -> Variant:
        return self

    def load(self, aliases: Aliases) -> Function:
        if aliases:
            raise TileError(
                f"{self.ir.symbol} was built for outputs that are not also its inputs",
                "write to a separate array, or build a kernel with one ct.update operand",
            )
        if cache.read(self.library) is None:
            raise TileError(f"{self.library} is missing or damaged", "copy or build the folder again")
        return loader.load(self.library)


def _demands(variant: Variant) -> tuple[int, ...]:
    """Greater for a variant that assumes more, and so is the better where it applies."""
    tensors = tensors_of(variant.ir).values()
    axes = axes_of(variant.ir).values()
    return (
        sum(tensor.align + tensor.forward + (tensor.unit is not None) for tensor in tensors),
        sum(axis.multiple for axis in axes),
        -sum(list(SIZE_CLASSES).index(axis.size) for axis in axes),
        sum(axis.most is not None for axis in axes),
        len(variant.ir.get("positive", ())),
    )


class BuiltKernel(Launcher):
    """The variants of one kernel in a built folder. A call takes the most specific one whose facts hold."""

    def __init__(self, name: str, variants: Sequence[Variant], derive: Callable[..., Any]) -> None:
        super().__init__(name, [value.name for value in variants[0].ir.body.arguments])
        self.variants = sorted(variants, key=_demands, reverse=True)
        self.derive = derive

    def _derive(
        self, ir: Op, wrt: Collection[str] | None, of: Collection[str] | None = None, deterministic: bool = False
    ) -> Any:
        return self.derive(ir, wrt, of, deterministic)

    def outputs(self, constants: Mapping[str, Any]) -> list[int]:
        return [place for variant in self.variants for place in outputs_of(variant.ir)]

    def _resolve(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Variant, Call]:
        refusals = []
        for variant in self.variants:
            try:
                call = assumptions.bind(variant.ir, args, keywords)
                assumptions.require_facts(
                    variant.ir, call, "built", "add a variant traced on arrays like these to the build"
                )
                return variant, call
            except TileError as error:
                refusals.append(error)
        raise refusals[-1]


def load(folder: str | os.PathLike[str], derive: Callable[..., Any]) -> dict[str, BuiltKernel]:
    """`derive` gives a kernel's gradient, which is compiled when it is first used."""
    variants: dict[str, list[Variant]] = {}
    for library, kernel in _contents(Path(folder).absolute()).items():
        variants.setdefault(kernel.symbol or "kernel", []).append(_BuiltVariant(kernel, library))
    if not variants:
        raise TileError(f"{folder} holds no built kernel", "give the folder that `cutile build -o` wrote")
    for name, group in variants.items():
        if len({tuple(value.name for value in variant.ir.body.arguments) for variant in group}) > 1:
            raise TileError(f"the kernels named {name} in {folder} differ in their parameters", "rename one of them")
    return {name: BuiltKernel(name, group, derive) for name, group in sorted(variants.items())}
