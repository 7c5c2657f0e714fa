"""The rules by which calls on real tensors are differentiated: by a kernel's gradient, or by a function of an op's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from cutile.grammar.errors import TileError
from cutile.runtime.arrays import describe, is_array, torch_dtype
from cutile.runtime.arrays.memory import ArrayInfo, compact_strides
from cutile.runtime.binding.specialization import describe_operand
from cutile.runtime.pytorch.autograd import as_list, before_writes, is_recorded, record, unrecorded
from cutile.runtime.watchers import PLANNED

_ALIGNMENT = 256


class OpGradient(NamedTuple):
    """What an op's gradient needs. Each function takes the op's arguments by name.

    Unless there is a `backward`, it is that of the one kernel that the op launches. `room` gives the bytes which that
    saves, at sizes that may be symbolic. A `backward` first takes a list of its results' gradients and the names of the
    arguments that need one, and gives those by name. If it `reads_result`, the op's first is its `result`.
    The gradient `is_zero` if the op gives only integers.
    """

    backward: Callable[..., Mapping[str, Any]] | None = None
    room: Callable[..., Any] = lambda **arguments: 0
    reads_result: bool = False
    is_zero: bool = False


OP_GRADIENTS: dict[str, OpGradient] = {}


@dataclass
class Launch:
    """A call of a kernel that has not been made yet, for a call of it or of an op.

    `sources` has the place among that call's arguments of each array that is one, or a view of one. `outputs` has the
    kernel's place for each argument that the call writes, and then for each of its `result`.
    """

    launcher: Any
    args: list[Any]
    keywords: Mapping[str, Any]
    sources: dict[int, int]
    outputs: list[int]
    result: Any = None
    arguments: Sequence[Any] = ()  # of that call, if the kernel was given copies of some


def call_kernel(launcher: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
    """An eager call that autograd must see."""
    if not is_recorded(launcher.name, args):
        return unrecorded(lambda: launcher(*args, **keywords))  # type: ignore[no-any-return]
    written = sorted(
        {*launcher.outputs({name: value for name, value in keywords.items() if launcher.is_constant(name)})}
    )
    launch = Launch(launcher, list(args), keywords, {place: place for place in range(len(args))}, written)
    record(launcher.name, Derived(lambda arguments, needs: launch), args, written)


def launch_of_op(run: Callable[..., Any], arguments: Sequence[Any], needs: Sequence[bool]) -> Launch:
    """Has an op plan its launch. Each argument is made an object of its own, which nothing is broadcast along."""
    own = [_apart(x.detach()) if needed else x for x, needed in zip(arguments, needs, strict=True)]
    token = PLANNED.set(planned := list[Any]())
    try:
        result = run(own)
    finally:
        PLANNED.reset(token)
    ((kernel, operands, args),) = planned
    sources = {i: place for i, x in enumerate(operands) for place, y in enumerate(own) if needs[place] and x is y}
    outputs = [next(i for i, x in enumerate(operands) if x is made) for made in as_list(result)]
    return Launch(kernel, args, {}, sources, outputs, result, own)


def _apart(tensor: Any) -> Any:
    """A tensor no two of whose indices give one element."""
    reach = 0
    for stride, size in sorted(x for x in zip(tensor.stride(), tensor.shape, strict=True) if x[1] > 1):
        if stride <= reach:
            return tensor.contiguous()
        reach += stride * (size - 1)
    return tensor


def room_for(gradient: Any, extents: Mapping[str, Any]) -> list[Any]:
    """The bytes that each saved array takes of a buffer that holds them all."""
    forms = gradient.saved_forms(extents).values()
    return [(math.prod(shape) * dtype.size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT for shape, dtype in forms]


@dataclass
class Derived:
    """The rule for a call that is one launch. `plan` gives that from its arguments, and which need a gradient."""

    plan: Callable[[Sequence[Any], Sequence[bool]], Launch]
    gradient: Any = None
    extents: Mapping[str, int] = field(default_factory=dict)
    refusal: TileError | None = None

    def prepare(
        self, arguments: Sequence[Any], needs: Sequence[bool], find: Callable[..., Any] | None = None
    ) -> Launch:
        """A kernel that has no gradient still runs. It is refused only if a backward pass reaches it."""
        launch = self.plan(arguments, needs)
        names = launch.launcher.parameters
        self.infos = {
            name: describe_operand(name, x) for name, x in zip(names, launch.args, strict=True) if is_array(x)
        }
        self.sources = {names[i]: place for i, place in launch.sources.items() if needs[place]}
        self.wanted = {place: describe(x) for place, x in enumerate(launch.arguments or arguments) if needs[place]}
        self.outputs = [names[i] for i in launch.outputs]
        self.results = dict(zip(self.outputs[::-1], map(describe, as_list(launch.result)[::-1]), strict=False))
        try:
            if self.wanted.keys() - self.sources.values():
                raise TileError(
                    f"{launch.launcher.name} has no gradient for one of its arguments", "pass .detach() of it"
                )
            variant, self.extents = find(launch) if find else launch.launcher.resolved(launch.args, launch.keywords)
            self.gradient = launch.launcher.gradient_for(variant, launch.keywords, (*self.sources,))
        except TileError as error:
            self.refusal = error
        return launch

    def saved(self, sample: Any, buffer: Any = None) -> dict[str, Any] | None:
        """The arrays that the forward pass saves: new ones, or parts of a buffer, unless that is too small."""
        forms = self.gradient.saved_forms(self.extents) if self.gradient else {}
        if buffer is None or not forms:
            return {name: sample.new_empty(shape, dtype=torch_dtype(dtype)) for name, (shape, dtype) in forms.items()}
        if sum(sizes := room_for(self.gradient, self.extents)) > buffer.numel():
            return None
        parts = zip(forms.items(), buffer[: sum(sizes)].split(sizes), strict=True)
        return {name: x.view(torch_dtype(dtype))[: math.prod(shape)].view(shape) for (name, (shape, dtype)), x in parts}

    def run(self, launch: Launch, saved: Mapping[str, Any] | None) -> None:
        if saved:
            self.gradient.run_forward(launch.args, saved, self.extents)
        else:
            launch.launcher(*launch.args, **launch.keywords)

    def forward(self, arguments: Sequence[Any], needs: Sequence[bool]) -> tuple[Any, list[Any]]:
        launch = self.prepare(arguments, needs)
        del self.plan
        values = dict(zip(launch.launcher.parameters, launch.args, strict=True))
        reads: Collection[str] = self.gradient.reads if self.gradient else ()
        tensors = {name: x for name, x in values.items() if isinstance(x, torch.Tensor)}
        written = [tensors[name] for name in self.outputs if name in tensors]
        later = [name for name in self.outputs if name in reads and name not in self.gradient.updated]
        kept = {name: before_writes(x, written) for name, x in tensors.items() if name in reads and name not in later}
        others = {name: _as_it_is(x) for name, x in values.items() if name not in tensors and name in reads}
        self.run(launch, saved := self.saved(next(iter(tensors.values()))) or {})
        for name in later:
            if name not in tensors:
                others[name] = _as_it_is(values[name])
            else:
                kept[name] = tensors[name].detach() if name in self.results else after_write(tensors[name])
        self.others, self.kept = others, [*kept, *saved]
        return launch.result, [*kept.values(), *saved.values()]

    def backward(self, kept: Sequence[Any], given: Sequence[Any]) -> dict[int, Any]:
        return self.differentiate(self.others | dict(zip(self.kept, kept, strict=True)), given)

    def differentiate(self, values: Mapping[str, Any], given: Sequence[Any]) -> dict[int, Any]:
        if self.refusal:
            raise self.refusal
        seen = {name: self.as_launched(name, x) for name, x in zip(self.outputs, given, strict=True) if x is not None}
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        found, totals = (
            self.gradient.run_backward(values, self.infos, seen, self.extents, is_deterministic),
            dict[int, Any](),
        )
        for name, place in self.sources.items():
            part = _as_given(found[name], self.infos[name], self.wanted[place])
            totals[place] = totals[place] + part if place in totals else part
        return totals

    def as_launched(self, name: str, gradient: Any) -> Any:
        """An output's gradient, under the view that the kernel had of it. Tiles load faster if it is not broadcast."""
        info, gradient = self.infos[name], gradient.resolve_neg()
        if name in self.results and self.results[name][1:3] != info[1:3]:
            return gradient.contiguous().as_strided(info.shape, info.strides)
        return gradient.contiguous() if 0 in gradient.stride() else gradient


def derived(
    op: Callable[..., Any], named: Mapping[str, Any], wanted: Collection[str], given: Sequence[Any]
) -> dict[str, Any]:
    """For a function of an op's that leaves some gradients to be derived. They must need nothing to have been saved."""
    if not wanted:
        return {}
    rule = Derived(functools.partial(launch_of_op, lambda own: op(**dict(zip(named, own, strict=True)))))
    launch = rule.prepare([*named.values()], [name in wanted for name in named])
    found = rule.differentiate(dict(zip(launch.launcher.parameters, launch.args, strict=True)), given)
    return {name: found[place] for place, name in enumerate(named) if place in found}


def _as_given(gradient: Any, seen: ArrayInfo, given: ArrayInfo) -> Any:
    """The gradient of an argument from that of a view of all of it. Both are dense, and in the same order."""
    if seen[1:3] == given[1:3]:
        return gradient
    if repeats := [dim for dim, (n, stride) in enumerate(zip(*seen[1:3], strict=True)) if n > 1 and not stride]:
        shape = tuple(1 if dim in repeats else n for dim, n in enumerate(seen.shape))
        total = gradient.new_empty_strided(shape, compact_strides(shape, seen.strides))
        gradient = torch.sum(gradient, repeats, keepdim=True, out=total)
    if not gradient.numel():
        return gradient.new_zeros(given.shape)
    assert gradient.numel() == math.prod(given.shape), "an op launches on a view of all of an argument"
    return gradient.as_strided(given.shape, compact_strides(given.shape, given.strides))


def _as_it_is(value: Any) -> Any:
    """A NumPy array has no version by which a later change would be noticed."""
    return value.copy("K") if isinstance(value, np.ndarray) else value


def after_write(tensor: Any) -> Any:
    """A write to another part of a view's tensor would make autograd think that this part had changed."""
    return tensor.detach() if tensor._base is None else tensor.detach().clone()


@dataclass
class Written:
    """The rule for an op whose gradient is a function. `run` takes its arguments, which have `names`."""

    gradient: OpGradient
    names: Sequence[str]
    run: Callable[[Sequence[Any]], Any]

    def forward(self, arguments: Sequence[Any], needs: Sequence[bool]) -> tuple[Any, list[Any]]:
        result, self.needs = self.run(arguments), needs
        self.others = {place: _as_it_is(x) for place, x in enumerate(arguments) if not isinstance(x, torch.Tensor)}
        results = [x.detach() for x in as_list(result)[:1] if self.gradient.reads_result]
        return result, [*(x for place, x in enumerate(arguments) if place not in self.others), *results]

    def backward(self, kept: Sequence[Any], given: Sequence[Any]) -> dict[int, Any]:
        rest = iter(kept)
        arguments = [self.others[place] if place in self.others else next(rest) for place in range(len(self.names))]
        return self.differentiate(arguments, self.needs, list(rest), given)

    def differentiate(
        self, arguments: Sequence[Any], needs: Sequence[bool], results: Sequence[Any], given: Sequence[Any]
    ) -> dict[int, Any]:
        assert self.gradient.backward
        named = {name: x.detach() if torch.is_tensor(x) else x for name, x in zip(self.names, arguments, strict=True)}
        wanted = {name: place for place, name in enumerate(self.names) if needs[place]}
        with torch.autocast(next(x for x in given if x is not None).device.type, enabled=False):
            found = self.gradient.backward(given, {*wanted}, **named, **({"result": results[0]} if results else {}))
        return {place: found[name] for name, place in wanted.items()}
