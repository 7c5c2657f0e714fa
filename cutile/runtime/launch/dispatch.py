"""The path of every call. A warm one finds its plan by its arguments' shapes and strides, and launches."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from sys import modules
from typing import Any, TypeVar

import numpy as np

from cutile.common.constants import PLAIN_TYPES, constant_key
from cutile.common.shelter import imported
from cutile.common.signature import outputs_of
from cutile.common.tables import remember
from cutile.common.tracebacks import present, user_facing
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op, launch_extents
from cutile.runtime import driver
from cutile.runtime.arrays import current_stream, dlpack, is_array, is_foreign, keep_until_done, to_numpy
from cutile.runtime.arrays.device import DeviceArray
from cutile.runtime.arrays.memory import HOST, ArrayInfo
from cutile.runtime.binding import specialization
from cutile.runtime.binding.aliasing import Aliases, Pair, check_outputs
from cutile.runtime.binding.specialization import GREATEST_POSITIVE, LEAST_POSITIVE, Call
from cutile.runtime.launch.occupancy import usable_processors
from cutile.runtime.launch.own_gradient import OwnGradient
from cutile.runtime.launch.variants import Function, Variant
from cutile.runtime.watchers import TORCH_TYPES, hot, is_torch, is_traced, watcher

log = logging.getLogger("cutile")

_UNKEYED = object()  # in a key, an argument for which no plan is kept

Kind = TypeVar("Kind", bound="Launcher")
_Meetings = tuple[int | None, ...]


def _skip(*arguments: Any) -> None:
    """Stands for the launch of a call that has no tiles."""


class _Plan:
    """How to launch one set of shapes, strides and constants. `tail` follows the call's own arguments.

    `written` has the positions of the outputs that are tensors.
    """

    __slots__ = ("apart", "holds", "meeting", "pairs", "tail", "written")

    def __init__(self, holds: Callable[[], bool], pairs: list[Pair], tail: list[int], written: list[int]) -> None:
        self.holds, self.pairs, self.tail, self.written = holds, pairs, tail, written
        self.apart: Function | None = None  # for when no output's span meets another array's
        self.meeting: dict[_Meetings, Function] = {}  # for each way of meeting that has been checked

    def meetings(self, addresses: list[int]) -> _Meetings:
        """For each pair whose spans meet, how far apart its addresses are."""
        return tuple(
            [
                distance if low < (distance := addresses[other] - addresses[output]) < high else None
                for output, other, low, high in self.pairs
            ]
        )

    def learn(self, addresses: list[int], function: Function) -> None:
        meetings = self.meetings(addresses)
        if all(distance is None for distance in meetings):
            self.apart = function
        else:
            remember(self.meeting, meetings, function)


def _launch_of(variant: Variant, call: Call, aliases: Aliases) -> tuple[Function, list[int]]:
    """The function for a call on a GPU, and what it takes after the call's own arguments."""
    extents = specialization.all_extents(variant.ir, call.extents)
    tiles = specialization.count_tiles(variant.ir, extents)
    tail = [*(extents[axis] for axis in launch_extents(variant.ir)), usable_processors(variant.ir, call.device())]
    return _skip if tiles == 0 else variant.fitted(call).function(aliases), tail


class Direct:
    """A launch that checks nothing, for a caller whose GPU arrays are always like `arrays`, with new outputs."""

    def __init__(self, launcher: Launcher, arrays: Sequence[Any], scalars: Sequence[Any]) -> None:
        variant, call = launcher._resolve([*arrays, *scalars], {})
        self.function, tail = _launch_of(variant, call, ())
        self.name, self.holds, self.tail = launcher.name, variant.holds, [*call.values[len(arrays) :], *tail]

    def launch(self, arrays: Sequence[Any]) -> None:
        try:
            passed = [x.tensor if type(x) is DeviceArray else False if x is None else x for x in arrays]
            self.function(*passed, *self.tail)
        except Exception as error:
            driver.explain_launch(self.name, error)
            raise


class Launcher:
    """Something that can be called on arrays: a kernel, a module or a built kernel."""

    def __init__(self, name: str, parameters: Sequence[str]) -> None:
        self.name, self.parameters = name, tuple(parameters)
        self._arity = len(self.parameters)
        self._plans: dict[Hashable, _Plan] = {}
        self._resolved: dict[Hashable, tuple[Variant, dict[str, int]]] = {}
        self._gradients: dict[Hashable, Any] = {}
        self._own_gradient: Any = None

    def _resolve(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Variant, Call]:
        """Binds the arguments, and finds the IR that serves them."""
        raise NotImplementedError

    def _first(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Variant, Call]:
        """The same, or if that would take a tuning, some IR that computes the same."""
        return self._resolve(args, keywords)

    def _derive(
        self, ir: Op, wrt: Collection[str] | None, of: Collection[str] | None = None, deterministic: bool = False
    ) -> Any:
        raise NotImplementedError

    @user_facing
    def gradient(
        self,
        /,
        *args: Any,
        wrt: Collection[str] | None = None,
        of: Collection[str] | None = None,
        deterministic: bool = False,
        **keywords: Any,
    ) -> Any:
        """The derived backward pass of this call, whose arrays are not read or written. A module needs no arguments.

        `wrt` names the operands that get a gradient: by default, all those of floats that are loaded. `of` names the
        outputs that are given one: by default, all those of floats. A `deterministic` pass has no atomic additions.
        """
        ir = getattr(self, "ir", None) if not args and not keywords else None
        return self._derive(
            ir or self._resolve(self._positional(args, keywords), keywords)[0].ir, wrt, of, deterministic
        )

    @user_facing
    def with_gradient(self: Kind, function: Callable[..., Any]) -> Kind:
        """The same kernel, with a backward pass for autograd to use: a function, or what `gradient` gave.

        The function takes the call's arguments and then the gradient of each output of floats, with the call's
        keywords. It gives the operands' gradients as a dict by name, or one for each operand of floats that is loaded.
        """
        if not callable(function):
            raise TileError(f"with_gradient was given {function!r}", "pass a function, or what kernel.gradient gave")
        own = copy.copy(self)
        own._own_gradient, own._gradients = function, {}
        return own

    def gradient_for(self, variant: Variant, keywords: Mapping[str, Any], wrt: tuple[str, ...]) -> Any:
        """The backward pass that autograd uses."""
        if self._own_gradient and not hasattr(self._own_gradient, "run_backward"):
            return OwnGradient(self._own_gradient, variant.ir, wrt, keywords)
        if (variant, wrt) not in self._gradients:
            found = self._own_gradient.serving(variant.ir, wrt) if self._own_gradient else self._derive(variant.ir, wrt)
            remember(self._gradients, (variant, wrt), found)
        return self._gradients[variant, wrt]

    def resolved(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Variant, dict[str, int]]:
        """The IR and the extents of a call on tensors, which are found once for each set of shapes and strides."""
        parts = [
            (x.dtype, x.shape, x.stride(), x.get_device(), x.data_ptr() & 15) if is_torch(x) else _scalar_key(x)[0]
            for x in args
        ]
        key = *parts, constant_key(sorted(keywords.items()))
        known = self._resolved.get(key)
        if known is None or not known[0].holds() or _UNKEYED in parts:
            variant, call = self._resolve(args, keywords)
            known = remember(self._resolved, key, (variant, specialization.all_extents(variant.ir, call.extents)))
        return known

    def is_constant(self, keyword: str) -> bool:
        """Whether a keyword argument is a compile-time constant, and not an axis's extent."""
        return False

    def outputs(self, constants: Mapping[str, Any]) -> list[int]:
        """The positions of the arguments that a call with these constants writes."""
        raise NotImplementedError

    def _defaults(self) -> Sequence[Any]:
        """The defaults of the last positional parameters."""
        return ()

    def _positional(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
        """All positional arguments in order. Those that were passed by name leave `keywords`."""
        if len(args) == self._arity:
            return args
        defaults = dict(zip(reversed(self.parameters), reversed(self._defaults()), strict=False))
        rest = self.parameters[len(args) :]
        missing = [name for name in rest if name not in keywords and name not in defaults]
        if missing or len(args) > self._arity:
            problem = f"lacks {', '.join(missing)}" if missing else f"has {len(args)} positional arguments"
            raise TileError(
                f"this call of {self.name} {problem}",
                f"call {self.name}({', '.join(self.parameters)}), with any constants and extents by keyword",
            )
        return (*args, *[keywords.pop(name) if name in keywords else defaults[name] for name in rest])

    def __call__(self, /, *args: Any, **keywords: Any) -> None:
        # One function with its cases written out, because each further call costs a few percent of a launch.
        if "torch._dynamo" in modules and is_traced():  # outside the `try`, in which Dynamo cannot break a graph
            from cutile.runtime.pytorch import custom_ops

            return custom_ops.launch(self, self._positional(args, keywords), keywords)
        try:
            if len(args) != self._arity:
                args = self._positional(args, keywords)
            key: list[Any] = []
            passed, addresses, requires_grad = [], [], None  # None until a tensor is met
            for value in args:
                kind, address = type(value), 0
                if kind is DeviceArray:
                    key.append(value.key)
                    address, value = value.address, value.tensor
                elif kind in TORCH_TYPES:
                    requires_grad = requires_grad or value.requires_grad
                    try:
                        address = value.data_ptr()
                        key += (
                            value.dtype,
                            value.shape,
                            value.stride(),
                            value.get_device(),
                            value.is_neg(),
                            address & 15,
                        )
                    except RuntimeError:  # it has no plain memory, which binding explains
                        key.append(_UNKEYED)
                elif kind is float:
                    key.append("positive" if LEAST_POSITIVE <= value <= GREATEST_POSITIVE else "float")
                else:
                    part, value = _scalar_key(value)
                    key.append(part)
                passed.append(value)
                addresses.append(address)
            if not (requires_grad is None or hot.is_plain(requires_grad)) and self._call_watched(args, keywords):
                return None
            for name, value in keywords.items():
                kind = type(value)
                key += (name, kind, value) if kind in PLAIN_TYPES else (name, constant_key(value))
            plan = self._plans.get(tuple(key))
            if plan is not None and plan.holds():
                function = plan.apart
                for output, other, low, high in plan.pairs:
                    if low < addresses[other] - addresses[output] < high:
                        function = plan.meeting.get(plan.meetings(addresses))
                        break
                if function is not None:
                    for place in plan.written:
                        hot.mark_written((args[place],))
                    return function(*passed, *plan.tail)
            return self._call_afresh(args, keywords, tuple(key), addresses)
        except TileError as error:
            present(error)
            raise
        except Exception as error:
            driver.explain_launch(self.name, error)
            raise

    def _call_watched(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
        """Whether PyTorch must see the call. If so it has been made again, from a point where PyTorch had seen it."""
        watching = watcher(self.name, args)
        if watching == "dispatcher":
            imported("cutile.runtime.pytorch.custom_ops").launch(self, args, keywords)
        elif watching:
            imported("cutile.runtime.pytorch.rules").call_kernel(self, args, keywords)
        return watching is not None

    def _call_afresh(
        self, args: Sequence[Any], keywords: Mapping[str, Any], key: tuple[Any, ...], addresses: list[int]
    ) -> None:
        if self._call_watched(args, keywords):
            return None
        if any(map(is_foreign, args)):
            return self._call_borrowing(args, keywords)
        variant, call = self._resolve(args, keywords)
        device, extents = call.device(), specialization.all_extents(variant.ir, call.extents)
        pairs, aliases = check_outputs(variant.ir, call)
        values = [arg if isinstance(x, ArrayInfo) else x for arg, x in zip(args, call.values, strict=True)]
        written = [place for place in outputs_of(variant.ir) if is_torch(args[place])]
        for place in written:
            hot.mark_written((args[place],))
        if device == HOST:
            simulate: Function = imported("cutile.simulator").simulate
            specialization.count_tiles(variant.ir, extents)  # which refuses what a GPU would
            return simulate(variant.ir, [to_numpy(x) if is_array(x) else x for x in values], extents)
        function, tail = _launch_of(variant, call, aliases)
        if _UNKEYED not in key:
            plan = self._plans.get(key)
            if plan is None or plan.holds is not variant.holds:
                plan = remember(self._plans, key, _Plan(variant.holds, pairs, tail, written))
            plan.learn(addresses, function)
        return function(*[x.tensor if type(x) is DeviceArray else x for x in values], *tail)

    def _call_borrowing(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        """Calls with other libraries' GPU arrays as views, once their producers have made them ready for the stream."""
        tvm_ffi = imported("tvm_ffi")
        ordinal = next(filter(is_foreign, args)).__dlpack_device__()[1]
        stream = current_stream(args, ordinal)
        views = [DeviceArray(*dlpack.borrow(x, stream)) if is_foreign(x) else x for x in args]
        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", ordinal), stream):
            self(*views, **keywords)
        keep_until_done(args)


def _scalar_key(value: Any) -> tuple[object, Any]:
    """All that a plan depends on of a scalar, and the form in which a launch takes it."""
    if value is None:  # an absent operand
        return None, False
    number = value.item() if isinstance(value, np.generic) else value
    if type(number) not in (bool, int, float):
        return _UNKEYED, value
    bits = None if type(number) is float else (number < 0, max(number, ~int(number)).bit_length())
    return (type(value), bits, LEAST_POSITIVE <= number <= GREATEST_POSITIVE), number
