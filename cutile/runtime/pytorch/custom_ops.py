"""Calls as PyTorch custom ops. This is imported only once one of PyTorch's tracers, transforms or modes meets a call.

Dynamo traces `launch`. Under it, `_register` runs for real, and all that the graph keeps of the kernel is a name.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from cutile.common.constants import constant_key
from cutile.grammar.errors import TileError
from cutile.grammar.schedule import Schedule
from cutile.runtime.pytorch import replays
from cutile.runtime.pytorch.autograd import LIBRARY, record
from cutile.runtime.pytorch.pinning import Pin, Unpinned, pinned, unpinned
from cutile.runtime.pytorch.watchers import is_traced

_READ, _WRITTEN, _SCALAR, _ABSENT = "rwsa"
_WHY_OUTSIDE = (
    "pass a kernel only tensors and Python numbers, and make and change it, and any constant that is an object, "
    "outside the compiled function"
)


class Launcher(Protocol):
    """A kernel, a module or a built kernel."""

    name: str
    parameters: tuple[str, ...]

    def __call__(self, /, *args: Any, **keywords: Any) -> None: ...

    def is_constant(self, keyword: str) -> bool: ...

    def _resolve(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Any, Any]: ...


def _flat(values: Sequence[Any]) -> list[Any]:
    return [x for value in values for x in (value if isinstance(value, list) else [value])]


def define(name: str, schema: str, run: Callable[..., Any], result: Callable[..., Any]) -> None:
    """Makes `torch.ops.cutile.NAME`. `result` gives an empty result, of a shape that may be symbolic."""
    LIBRARY.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    op = getattr(torch.ops.cutile, name).default
    places = [place for place, argument in enumerate(op._schema.arguments) if argument.is_write]

    def recorded(keys: Any, *args: Any, **keywords: Any) -> Any:
        written, has_gradients = _flat([args[place] for place in places]), torch.is_grad_enabled()

        def below() -> Any:
            torch._C._increment_version(written)  # of a subclass, which the kernel itself never sees
            # A compiled graph would take a write that is made with gradients off to leave its target's history alone.
            with torch.set_grad_enabled(has_gradients), torch._C._AutoDispatchBelowAutograd():
                return op.redispatch(keys & torch._C._after_autograd_keyset, *args, **keywords)

        called = args[0].partition("#")[0] if name == "launch" else name.removesuffix("_out")
        return record(called, below, _flat(args), written)

    LIBRARY.impl(name, torch.compiler.disable(torch.no_grad()(run)), "CompositeExplicitAutograd")
    LIBRARY.impl(name, torch.compiler.disable(recorded), "Autograd", with_keyset=True)
    torch.library.register_fake(op, result, lib=LIBRARY)


class _Site(NamedTuple):
    """What a call fixes when it is traced.

    `roles` has a letter for each positional argument and each of `extents`, and `types` the type of each NumPy scalar.
    """

    launcher: Launcher
    constants: dict[str, Any]
    extents: tuple[str, ...]
    roles: str
    types: tuple[str | None, ...]


_sites: dict[str, _Site] = {}
_names: dict[object, str] = {}
_unchecked: dict[str, replays.Delayed] = {}  # until the site's next run


def _run(site: str, reads: Sequence[Any], writes: Sequence[Any], scalars: Sequence[Any]) -> None:
    if site not in _sites:
        raise TileError(f"the graph calls {site}, which another process traced", "compile or export it in this one")
    launcher, constants, extents, roles, types = _sites[site]
    sources = {_READ: iter(reads), _WRITTEN: iter(writes), _SCALAR: iter(scalars), _ABSENT: itertools.repeat(None)}
    given, count = [next(sources[role]) for role in roles], len(launcher.parameters)
    values = [np.dtype(name).type(value) if name else value for name, value in zip(types, given, strict=True)]
    args, keywords = values[:count], constants | dict(zip(extents, values[count:], strict=True))
    if site in _unchecked:
        replays.refuse_delayed(launcher.name, launcher._resolve(args, keywords)[0].reads, _unchecked[site])
        del _unchecked[site]
    launcher(*args, **keywords)
    if writes and writes[0].is_cuda and torch.cuda.is_current_stream_capturing():
        replays.EPOCHS.captured[site].add(launcher._resolve(args, keywords)[0].holds)


define("launch", "(str site, Tensor[] reads, Tensor(a!)[] writes, Scalar[] scalars) -> ()", _run, lambda *args: None)


def _register(pin: Pin, extents: tuple[str, ...], kinds: tuple[str | None, ...], by_dynamo: bool) -> tuple[str, str]:
    """The site's name and roles, which are empty if a graph cannot hold the call.

    For `torch.compile` the name is the same from run to run, so that its caches serve. Any other graph may be saved, so
    gets a name that no other process can have given to some other kernel.
    """
    try:
        launcher, schedule, constants = unpinned(pin)
    except Unpinned:
        return "", ""
    launcher = launcher if schedule is None else launcher.with_schedule(Schedule(**schedule))
    written = launcher.outputs(constants)
    by_kind = [{"tensor": _WRITTEN if i in written else _READ, "absent": _ABSENT} for i in range(len(kinds))]
    roles = "".join(role.get(kind or "", _SCALAR) for role, kind in zip(by_kind, kinds, strict=True))
    stays_here = by_dynamo and not torch.compiler.is_exporting()
    delayed = replays.DELAYED[0] if stays_here else frozenset()
    key = launcher, constant_key(sorted(constants.items())), extents, kinds, stays_here, delayed
    name = _names.setdefault(key, f"{launcher.name}#{len(_names) if stays_here else os.urandom(8).hex()}")
    types = tuple(None if kind in ("tensor", "absent") else kind for kind in kinds)
    _sites.setdefault(name, _Site(launcher, constants, extents, roles, types))
    if delayed:
        _unchecked[name] = delayed
    return name, roles


torch.compiler.assume_constant_result(_register)


def _kind(value: Any) -> str | None:
    """What the op passes a value as: a "tensor", a NumPy scalar's type, None for a Python number, or not at all."""
    if isinstance(value, torch.Tensor):
        return "tensor"
    if value is None:
        return "absent"
    if isinstance(value, np.generic):
        return value.dtype.name
    return None if isinstance(value, (int, float, torch.SymBool, torch.SymInt, torch.SymFloat)) else "other"


@torch.compiler.disable(reason=_WHY_OUTSIDE)  # type: ignore[untyped-decorator]
def _launch_outside_the_graph(launcher: Any, args: Sequence[Any], keywords: Any, schedule: Schedule | None) -> None:
    (launcher if schedule is None else launcher.with_schedule(schedule))(*args, **keywords)


def launch(
    launcher: Launcher, args: Sequence[Any], keywords: Mapping[str, Any], schedule: Schedule | None = None
) -> None:
    """Puts a call in the graph. Run-time scalars and extents may stay symbolic."""
    constants = {name: value for name, value in keywords.items() if launcher.is_constant(name)}
    extents = tuple([name for name in keywords if name not in constants])
    values = [*args, *[keywords[name] for name in extents]]
    kinds = tuple([_kind(value) for value in values])
    if "other" in kinds and not is_traced():
        other = type(values[kinds.index("other")]).__name__
        raise TileError(
            f"PyTorch is tracing this call of {launcher.name}, and cannot follow its {other}",
            "pass only tensors and numbers",
        )
    pin = pinned((launcher, None if schedule is None else schedule.attributes(), constants))
    replays.find_delayed()
    site, roles = ("", "") if "other" in kinds else _register(pin, extents, kinds, is_traced())
    if not site:
        return _launch_outside_the_graph(launcher, args, keywords, schedule)  # type: ignore[no-any-return]
    replays.guard_epoch(site)
    reads, writes, scalars = (
        [value for value, role in zip(values, roles, strict=True) if role == wanted]
        for wanted in (_READ, _WRITTEN, _SCALAR)
    )
    torch.ops.cutile.launch(site, reads, writes, [x.item() if isinstance(x, np.generic) else x for x in scalars])


class Scheduled:
    """What `with_schedule` gives in a trace, where a new kernel cannot be made. It may outlive the trace."""

    def __init__(self, kernel: Any, schedule: Schedule) -> None:
        self._kernel, self._schedule = kernel, schedule

    def __call__(self, /, *args: Any, **keywords: Any) -> None:
        if is_traced():
            launch(self._kernel, self._kernel._positional(args, keywords), keywords, self._schedule)
        else:
            self._kernel.with_schedule(self._schedule)(*args, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel.with_schedule(self._schedule), name)
