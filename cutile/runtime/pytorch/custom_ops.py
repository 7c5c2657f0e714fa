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
from cutile.common.dtypes import dtype_of
from cutile.common.signature import tensors_of
from cutile.grammar.errors import TileError
from cutile.grammar.schedule import Schedule
from cutile.runtime.arrays.memory import HOST, ArrayInfo
from cutile.runtime.binding.specialization import Described, all_extents, scalar
from cutile.runtime.pytorch import replays
from cutile.runtime.pytorch.autograd import is_recorded, record, record_into, unrecorded
from cutile.runtime.pytorch.custom_gradients import (
    DIFFERENTIABLE,
    LIBRARY,
    Differentiable,
    Guess,
    Traced,
    flat,
    of_library,
    shaped,
)
from cutile.runtime.pytorch.pinning import Pin, Unpinned, pinned, unpinned
from cutile.runtime.pytorch.rules import Launch, room_for
from cutile.runtime.watchers import is_traced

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


def define(
    name: str,
    schema: str,
    run: Callable[..., Any],
    result: Callable[..., Any],
    differentiable: Differentiable | None = None,
) -> None:
    """Makes `torch.ops.cutile.NAME`. `result` gives an empty result, of a shape that may be symbolic.

    Unless it says how it is `differentiable`, it is an op of the library.
    """
    LIBRARY.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    op = getattr(torch.ops.cutile, name).default
    names, outputs = ([x.name for x in op._schema.arguments if x.is_write or every] for every in (True, False))

    def recorded(keys: Any, *args: Any, **keywords: Any) -> Any:
        named, has_gradients = dict(zip(names, args, strict=False)) | keywords, torch.is_grad_enabled()
        arguments, marks = flat(named), flat({key: [key] * len(flat({key: x})) for key, x in named.items()})
        places = [place for place, key in enumerate(marks) if key in outputs]

        def below() -> Any:
            torch._C._increment_version([arguments[x] for x in places])  # of a subclass, which the kernel never sees
            # A compiled graph would take a write that is made with gradients off to leave its target's history alone.
            with torch.set_grad_enabled(has_gradients), torch._C._AutoDispatchBelowAutograd():
                return op.redispatch(keys & torch._C._after_autograd_keyset, *args, **keywords)

        called = args[0].partition("#")[0] if name == "launch" else name.removesuffix("_out")
        is_whole = DIFFERENTIABLE[name].gradient().is_zero or (
            outputs == ["out"] and not named["out"].is_floating_point()
        )
        if is_whole or not is_recorded(called, arguments):
            return unrecorded(below)
        if outputs == ["out"]:
            return record_into(called, named.pop("out"), getattr(torch.ops.cutile, called), named)
        rule = Traced(name, named, places, below, lambda: result(*args, **keywords))
        return record(called, rule, arguments, places)

    DIFFERENTIABLE[name] = differentiable or of_library(name, run)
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
_latest: dict[object, Any] = {}  # the IR and the extents of a site's last forward pass, by the shapes of its tensors


def _arranged(site: str, reads: Sequence[Any], writes: Sequence[Any], scalars: Sequence[Any]) -> list[Any]:
    """A site's positional arguments, and then its extents."""
    if site not in _sites:
        raise TileError(f"the graph calls {site}, which another process traced", "compile or export it in this one")
    sources = {_READ: iter(reads), _WRITTEN: iter(writes), _SCALAR: iter(scalars), _ABSENT: itertools.repeat(None)}
    return [next(sources[role]) for role in _sites[site].roles]


def _call_of(site: str, given: Sequence[Any]) -> tuple[Any, list[Any], dict[str, Any]]:
    launcher, constants, extents, _, types = _sites[site]
    values = [np.dtype(name).type(value) if name else value for name, value in zip(types, given, strict=True)]
    count = len(launcher.parameters)
    return launcher, values[:count], constants | dict(zip(extents, values[count:], strict=True))


def _watch(site: str, launcher: Launcher, args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
    """Keeps the graph in step with the Python state that the kernel reads."""
    if site in _unchecked:
        replays.refuse_delayed(launcher.name, launcher._resolve(args, keywords)[0].reads, _unchecked[site])
        del _unchecked[site]
    if any(torch.is_tensor(x) and x.is_cuda for x in args) and torch.cuda.is_current_stream_capturing():
        replays.EPOCHS.captured[site].add(launcher._resolve(args, keywords)[0].holds)


def _run(site: str, reads: Sequence[Any], writes: Sequence[Any], scalars: Sequence[Any]) -> None:
    launcher, args, keywords = _call_of(site, _arranged(site, reads, writes, scalars))
    _watch(site, launcher, args, keywords)
    launcher(*args, **keywords)


def _plan(named: dict[str, Any], *others: Any) -> Launch:
    launcher, args, keywords = _call_of(site := named["site"], _arranged(**named))
    places, roles = _arranged(**shaped(named, [site, *range(1, len(flat(named)))])), _sites[site].roles
    sources = {i: places[i] for i, role in enumerate(roles) if role in (_READ, _WRITTEN)}
    return Launch(launcher, args, keywords, sources, [i for i, role in enumerate(roles) if role == _WRITTEN])


def _find(named: dict[str, Any], is_forward: bool, buffer: Any, launch: Launch) -> Any:
    """The backward pass takes the trace that its forward pass took, or the site's last if the buffer has been moved."""
    forms = [(x.shape, x.dtype) if torch.is_tensor(x) else x is None or scalar("", x)[0] for x in launch.args]
    key = (site := named["site"]), *forms, *[launch.keywords[name] for name in _sites[site].extents]
    if is_forward:
        _watch(site, launch.launcher, launch.args, launch.keywords)
    if key not in _latest or (is_forward and not _latest[key][0].holds()):
        _latest[key] = launch.launcher.resolved(launch.args, launch.keywords)
    traces = vars(buffer.untyped_storage()).setdefault("traces", {})
    traces |= {key: _latest[key]} if is_forward else {}
    return traces.get(key, _latest[key])


def _guess(named: dict[str, Any], needs: Sequence[bool]) -> Guess:
    """By the kernel for the sizes that PyTorch is tracing with."""
    given, roles = _arranged(**named), _sites[named["site"]].roles
    launcher, args, keywords = _call_of(named["site"], [*map(_example, given)])
    places = _arranged(**shaped(named, [named["site"], *needs[1:]]))
    wrt = tuple(name for name, needed in zip(launcher.parameters, places, strict=False) if needed)
    try:
        variant, call = launcher._first(args, keywords)
        gradient = launcher.gradient_for(variant, keywords, wrt)
    except TileError:
        return Guess(0, ())
    extents = dict(call.extents) | dict(zip(_sites[named["site"]].extents, given[len(args) :], strict=True))
    for place, type in tensors_of(variant.ir).items():
        extents |= {dim: size for dim, size in zip(type.dims, given[place].shape, strict=True) if isinstance(dim, str)}
    written = [name for name, role in zip(launcher.parameters, roles, strict=False) if role == _WRITTEN]
    kept, updated = ([i for i, name in enumerate(written) if name in x] for x in (gradient.reads, gradient.updated))
    room = sum(room_for(gradient, all_extents(variant.ir, extents))) + 1  # as a graph would not keep an empty buffer
    return Guess(room, kept, updated)


def _example(value: Any) -> Any:
    """What stands for a tensor or a symbol while PyTorch traces."""
    if isinstance(value, torch.SymBool | torch.SymInt | torch.SymFloat):
        return value.node.pytype(2) if value.node.hint is None else value.node.hint
    if not torch.is_tensor(value):
        return value
    shape, strides = (tuple(map(_example, sizes)) for sizes in (value.shape, value.stride()))
    return Described(ArrayInfo(dtype_of(value.dtype), shape, strides, 0, HOST))


_LAUNCH = "(str site, Tensor[] reads, Tensor(a!)[] writes, Scalar[] scalars) -> ()"
define("launch", _LAUNCH, _run, lambda *args: None, Differentiable(_plan, _guess, find=_find))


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
    values = constant_key(sorted(constants.items()))  # objects that are alike now may not stay so
    key = launcher, values, pin if by_dynamo else None, extents, kinds, stays_here, delayed
    if key in _names and constant_key(sorted(_sites[_names[key]].constants.items())) != values:
        del _names[key]
    name = _names.setdefault(key, f"{launcher.name}#{len(_sites) if stays_here else os.urandom(8).hex()}")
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
