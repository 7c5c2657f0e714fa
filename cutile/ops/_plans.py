"""Plans, which let a warm call of an op skip every decision."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import FunctionType
from typing import Any, Generic, TypeVar

import numpy as np

import cutile as ct
from cutile.common.invariance import mode
from cutile.common.tables import remember
from cutile.lowering.cost.work import Work
from cutile.ops._views import Shape
from cutile.runtime.arrays import device, empty_like, keep_until_done, restride, torch_dtype
from cutile.runtime.arrays.memory import HOST, ArrayInfo, dense_strides
from cutile.runtime.binding.specialization import Described, describe_operand
from cutile.runtime.launch.dispatch import Direct
from cutile.runtime.watchers import PLANNED, TORCH_TYPES, hot

OPS: dict[str, Callable[..., Any]] = {}  # by name, as users call them

_MOST_KERNELS = 4096
_UNALLOCATED = -1
_ABSENT = ct.read()  # the spec of a parameter that is always given None


class Plan:
    """An op's launch for one set of shapes, strides and options.

    `operands` describes the kernel's arrays, and `views` the form in which it takes each. They have None for an absent
    one, and for a scalar that changes from call to call. The `scalars` that follow them do not change.
    """

    def __init__(
        self,
        kernel: ct.Kernel,
        operands: Sequence[ArrayInfo | None],
        views: Sequence[ArrayInfo | None],
        scalars: Sequence[Any] = (),
    ) -> None:
        self.kernel, self.scalars = kernel, tuple(scalars)
        self.on_gpu = any(info and info.device != HOST for info in operands)
        self.is_kept = False  # by a planner, which keeps none for arrays that have to be borrowed
        self.direct: Direct | None = None
        self.numbers: list[int] = []  # the places of the NumPy scalars, which a direct launch takes as Python's
        self.new = [(i, x.shape, x.dtype, x.device) for i, x in enumerate(operands) if x and x.address == _UNALLOCATED]
        self.views = [(i, x.shape, x.strides) for i, x in enumerate(views) if x and x != operands[i]]

    def run(self, *given: Any) -> list[Any]:
        """Launches the kernel on its operands, among which None stands for each new result. Gives them all back."""
        operands, kind = list(given), type(given[0])
        for place, shape, dtype, ordinal in self.new:
            if kind is ct.DeviceArray:
                operands[place] = device.empty(shape, dtype, ordinal)
            elif kind is hot.tensor and ordinal != HOST:  # the quickest of PyTorch's ways
                operands[place] = hot.empty(shape, dense_strides(shape), dtype=torch_dtype(dtype), device=ordinal)
            else:
                operands[place] = empty_like(given[0], shape, dtype)
        passed = operands.copy()
        for place, shape, strides in self.views:
            passed[place] = restride(passed[place], shape, strides)
        if (planned := PLANNED.get()) is not None:  # its gradient will make the launch
            planned.append((self.kernel, operands, [*passed, *self.scalars]))
            return operands
        direct = self.direct if self.direct and self.direct.holds() else self._direct_for(given, passed)
        if direct:
            for place in self.numbers:
                passed[place] = passed[place].item()
            direct.launch(passed)
        else:
            self.kernel(*passed, *self.scalars)
            if not self.is_kept:
                keep_until_done(given)  # a view hides from the kernel whose array it is
        return operands

    def _direct_for(self, given: Sequence[Any], passed: list[Any]) -> Direct | None:
        if not (self.is_kept and self.on_gpu and all(given[place] is None for place in self.outputs)):
            return None
        self.numbers = [place for place, value in enumerate(passed) if isinstance(value, np.generic)]
        self.direct = Direct(self.kernel, passed, self.scalars)
        return self.direct

    @functools.cached_property
    def outputs(self) -> list[int]:
        return self.kernel.outputs({})


Planned = TypeVar("Planned", Plan, list[Plan])


class Planner(Generic[Planned]):
    """Remembers the launches that a function plans. It gets a description of each named array, and then the options."""

    def __init__(self, plan: Callable[..., Planned], names: Sequence[str], optional: Sequence[str] = ()) -> None:
        self.plan: Callable[..., Planned] = plan
        self.names, self.optional = names, optional
        self.plans: dict[Hashable, Planned] = {}

    def find(self, arrays: Sequence[Any], *options: Any) -> Planned:
        key = [mode.is_invariant, *options, *map(type, options)]
        try:
            for array in arrays:
                kind = type(array)
                if array is None:
                    key.append(None)
                elif kind is ct.DeviceArray:
                    key.append(array.key)
                elif kind in TORCH_TYPES:
                    key += array.dtype, array.shape, array.stride(), array.get_device()
                    key += array.data_ptr() & 15, array.is_neg()
                else:
                    return self._afresh(arrays, options)
            return self.plans[tuple(key)]
        except KeyError:
            pass
        except (TypeError, RuntimeError):  # an option that cannot be hashed, or a tensor with no strides
            return self._afresh(arrays, options)
        planned = remember(self.plans, tuple(key), self._afresh(arrays, options))
        for plan in planned if isinstance(planned, list) else [planned]:
            plan.is_kept = True
        return planned

    def _afresh(self, arrays: Sequence[Any], options: Sequence[Any]) -> Planned:
        infos = [
            None if array is None and name in self.optional else describe_operand(name, array)
            for name, array in zip(self.names, arrays, strict=True)
        ]
        return self.plan(*infos, *options)


@functools.lru_cache(maxsize=_MOST_KERNELS)
def _specialised(
    function: Callable[..., None],
    specs: tuple[tuple[str, ct.TileSpec], ...],
    constants: tuple[tuple[str, Hashable], ...],
    schedule: ct.Schedule | None,
) -> ct.Kernel:
    copy = FunctionType(function.__code__, function.__globals__, function.__name__)
    copy.__kwdefaults__ = dict(constants)
    return ct.Kernel(copy, dict(specs), schedule)


def specialise(
    function: Callable[..., None],
    specs: Mapping[str, ct.TileSpec | None],
    schedule: ct.Schedule | None = None,
    **constants: Hashable,
) -> ct.Kernel:
    """The one kernel for these specs and this schedule. Its constants are defaults, which cost a call the least.

    A parameter whose spec is None must be given None.
    """
    given = tuple((name, spec or _ABSENT) for name, spec in specs.items())
    return _specialised(function, given, tuple(constants.items()), schedule)


def work_of(kernel: ct.Kernel, views: Iterable[ArrayInfo | None], scalars: Sequence[Any] = ()) -> Work:
    """What a launch would ask of the GPU. The kernel is traced and profiled once for each compile key."""
    arrays = [x and Described(made(x)) for x in views]
    variant, call = kernel._resolve([*arrays, *scalars], {})
    return variant.work(call)


def new_array(like: ArrayInfo, shape: Shape, dtype: ct.DType) -> ArrayInfo:
    """Describes the result that a call will make."""
    return ArrayInfo(dtype, shape, dense_strides(shape), _UNALLOCATED, like.device)


def made(info: ArrayInfo) -> ArrayInfo:
    """A result of an earlier launch, as an input to a later one."""
    return info._replace(address=max(info.address, 0))
