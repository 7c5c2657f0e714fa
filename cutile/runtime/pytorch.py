"""A kernel's call as a PyTorch custom op. This is imported only once `torch.compile` or `torch.export` meets one.

Dynamo traces `launch`. Under it, `_register` runs for real, and all that the graph keeps of the kernel is a name.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from cutile.grammar.errors import TileError
from cutile.grammar.schedule import Schedule
from cutile.runtime.arrays import is_traced
from cutile.runtime.constants import constant_key
from cutile.runtime.dispatch import Launcher

_READ, _WRITTEN, _SCALAR = "rws"
_PASSED_WHOLE = (FunctionType, BuiltinFunctionType, type, torch.dtype)


class _Site(NamedTuple):
    """What a call fixes when it is traced. `roles` has a letter for each positional argument and each of `extents`."""

    launcher: Launcher
    constants: dict[str, Any]
    extents: tuple[str, ...]
    roles: str


_sites: dict[str, _Site] = {}
_names: dict[object, str] = {}


def _run(site: str, reads: Sequence[Any], writes: Sequence[Any], scalars: Sequence[Any]) -> None:
    if site not in _sites:
        raise TileError(f"the graph calls {site}, which another process traced", "compile or export it in this one")
    launcher, constants, extents, roles = _sites[site]
    sources = {_READ: iter(reads), _WRITTEN: iter(writes), _SCALAR: iter(scalars)}
    values, count = [next(sources[role]) for role in roles], len(launcher.parameters)
    launcher(*values[:count], **constants, **dict(zip(extents, values[count:], strict=True)))


_SCHEMA = "(str site, Tensor[] reads, Tensor(a!)[] writes, Scalar[] scalars) -> ()"
torch.library.custom_op("cutile::launch", _run, mutates_args=["writes"], schema=_SCHEMA)


def _register(
    launcher: Any,
    schedule: dict[str, Any] | None,
    names: Sequence[str],
    extents: Sequence[str],
    tensors: Sequence[bool],
    *values: Any,
) -> tuple[str, str]:
    """The site's name and roles. The name is the same from run to run, so that PyTorch's caches serve."""
    launcher = launcher if schedule is None else launcher.with_schedule(Schedule(**schedule))
    constants = dict(zip(names, values, strict=True))
    written = launcher.outputs(constants)
    roles = "".join(_SCALAR if not x else _WRITTEN if place in written else _READ for place, x in enumerate(tensors))
    key = launcher, constant_key(sorted(constants.items())), tuple(extents), roles
    name = _names.setdefault(key, f"{launcher.name}#{len(_names)}")
    _sites.setdefault(name, _Site(launcher, constants, tuple(extents), roles))
    return name, roles


def _exists(value: Any, identity: int) -> bool:
    """Of an object that the traced code itself makes, Dynamo passes only an empty stand-in, under a made-up `id`."""
    return id(value) == identity or isinstance(value, _PASSED_WHOLE)


torch.compiler.assume_constant_result(_register)
torch.compiler.assume_constant_result(_exists)


def _fixed(value: Any) -> Any:
    """A constant, with the guards that make Dynamo trace again when it changes. `id` guards an object's identity."""
    if isinstance(value, (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)):
        return guard_scalar(value)
    if value is None or isinstance(value, str):
        return value
    if type(value) in (tuple, list):
        return type(value)([_fixed(item) for item in value])
    if type(value) is dict:
        return {key: _fixed(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        raise TileError("a constant of a kernel is a tensor", "make it an operand, or pass a Python number")
    if not _exists(value, id(value)):
        torch._dynamo.graph_break(
            msg="make a kernel, and any constant that is an object, outside the compiled function"
        )
    return value


def launch(
    launcher: Launcher, args: Sequence[Any], keywords: Mapping[str, Any], schedule: Schedule | None = None
) -> None:
    """Puts a call in the graph. Run-time scalars and extents may stay symbolic."""
    names = [name for name in keywords if launcher.is_constant(name)]
    extents = [name for name in keywords if name not in names]
    values = [*args, *[keywords[name] for name in extents]]
    tensors = [isinstance(value, torch.Tensor) for value in values]
    fields = None if schedule is None else _fixed(schedule.attributes())
    constants = [_fixed(keywords[name]) for name in names]
    site, roles = _register(_fixed(launcher), fields, names, extents, tensors, *constants)
    reads, writes, scalars = (
        [value for value, role in zip(values, roles, strict=True) if role == wanted]
        for wanted in (_READ, _WRITTEN, _SCALAR)
    )
    with torch.no_grad():  # as in an eager call
        torch.ops.cutile.launch(site, reads, writes, scalars)


class Scheduled:
    """What `with_schedule` gives in a trace, where a new kernel cannot be made. It may outlive the trace."""

    def __init__(self, kernel: Any, schedule: Schedule) -> None:
        self._kernel, self._schedule = kernel, schedule

    def __call__(self, /, *args: Any, **keywords: Any) -> None:
        if is_traced(args):
            launch(self._kernel, self._kernel._positional(args, keywords), keywords, self._schedule)
        else:
            self._kernel.with_schedule(self._schedule)(*args, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel.with_schedule(self._schedule), name)
