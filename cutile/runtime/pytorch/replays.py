"""Keeps a compiled graph in step with the Python state that its kernels read, which Dynamo does not see them read."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GetItemSource
from torch._dynamo.variables import NewGlobalVariable

from cutile.grammar.errors import TileError
from cutile.language.python_state.places import attributes_of
from cutile.runtime.pytorch.pinning import translator_of, variable_of

Delayed = frozenset[tuple[int, str | None]]  # the `id` of an owner, and the name assigned in it, or None for any


class _Epochs:
    """For each call site, how often a trace has gone stale after a CUDA graph captured its launch."""

    def __init__(self) -> None:
        self.captured: dict[str, set[Callable[[], bool]]] = collections.defaultdict(set)
        self._counts: collections.Counter[str] = collections.Counter()

    def __getitem__(self, site: str) -> int:
        if not all(holds() for holds in list(self.captured.get(site, ()))):
            self.captured.pop(site, None)
            self._counts[site] += 1
        return self._counts[site]


EPOCHS = _Epochs()
DELAYED: list[Delayed] = [frozenset()]  # Dynamo traces in one thread at a time


def guard_epoch(site: str) -> None:
    """Makes Dynamo compile, and so capture, again when a launch that it replays is of a stale trace."""
    epochs = EPOCHS  # noqa: F841 (read by name while Dynamo traces)
    comptime(_install_guard)


def _install_guard(context: Any) -> None:
    source = GetItemSource(variable_of(context, "epochs").source, context.get_local("site").as_python_constant())
    install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))


def find_delayed() -> None:
    """Leaves in `DELAYED` what the traced code has assigned so far. Dynamo does that only after the graph has run."""
    comptime(_find_delayed)


def _find_delayed(context: Any) -> None:
    output = translator_of(context).output
    effects, found = output.side_effects, set()
    for value in effects.keepalive:
        variable = effects.id_to_variable.get(id(value))
        if variable is not None and variable.source and effects.is_modified(variable):
            is_global = isinstance(variable, NewGlobalVariable)
            owners = [output.global_scope] if is_global else [value, attributes_of(value)]
            names: Collection[str | None] = effects.store_attr_mutations.get(variable) or [None]
            found |= {(id(owner), name) for owner in owners if owner is not None for name in names}
    DELAYED[0] = frozenset(found)


def refuse_delayed(kernel: str, reads: Mapping[tuple[int, Hashable], str], delayed: Delayed) -> None:
    for (owner, key), label in reads.items():
        if (owner, None) in delayed or (owner, getattr(key, "__name__", key)) in delayed:
            raise TileError(
                f"{kernel} reads {label}, which the compiled function changes, and PyTorch delays such a change until "
                "the graph has run",
                "pass the value as an argument, or change it outside the compiled function",
            )
