"""Plans, which let a warm call of an op skip every decision."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import FunctionType
from typing import Any

import cutile as ct
from cutile.common.tables import remember
from cutile.lowering.cost.work import Work
from cutile.ops._views import Shape
from cutile.runtime.arrays import device, empty_like, keep_until_done, restride, torch_dtype
from cutile.runtime.arrays.memory import HOST, ArrayInfo, dense_strides
from cutile.runtime.binding.specialization import Described, describe_operand
from cutile.runtime.launch.dispatch import Direct
from cutile.runtime.pytorch.watchers import TORCH_TYPES, hot

MaybeOperand = ct.Operand | ct.Tile  # what a kernel sees of an optional operand
ABSENT = 0.0  # stands in a launch for an optional operand, whose parameter then has no spec

OPS: dict[str, Callable[..., Any]] = {}  # by name, as users call them

_MOST_KERNELS = 4096
_UNALLOCATED = -1


class Plan:
    """An op's launch for one set of shapes, strides and options.

    `operands` describes the kernel's arrays, with None for an absent one, and `views` the form in which it takes each.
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
        self.absent = [place for place, info in enumerate(operands) if info is None]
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
        for place in self.absent:
            passed[place] = ABSENT
        for place, shape, strides in self.views:
            passed[place] = restride(passed[place], shape, strides)
        if self.direct and self.direct.holds():
            self.direct.launch(passed)
        elif self.is_kept and self.on_gpu and all(given[place] is None for place in self.outputs):
            self.direct = Direct(self.kernel, passed, self.scalars)
            self.direct.launch(passed)
        else:
            self.kernel(*passed, *self.scalars)
            if not self.is_kept:
                keep_until_done(given)  # a view hides from the kernel whose array it is
        return operands

    @functools.cached_property
    def outputs(self) -> list[int]:
        return self.kernel.outputs({})


class Planner:
    """Remembers what a function plans. It gets a description of each of the named arrays, and then the options."""

    def __init__(self, plan: Callable[..., Plan], names: Sequence[str], optional: Sequence[str] = ()) -> None:
        self.plan, self.names, self.optional = plan, names, optional
        self.plans: dict[Hashable, Plan] = {}

    def find(self, arrays: Sequence[Any], *options: Any) -> Plan:
        key = [*options, *map(type, options)]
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
        plan = remember(self.plans, tuple(key), self._afresh(arrays, options))
        plan.is_kept = True
        return plan

    def _afresh(self, arrays: Sequence[Any], options: Sequence[Any]) -> Plan:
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
    """The one kernel for these specs and this schedule. Its constants are defaults, which cost a call the least."""
    given = tuple((name, spec) for name, spec in specs.items() if spec)
    return _specialised(function, given, tuple(constants.items()), schedule)


def work_of(kernel: ct.Kernel, views: Iterable[ArrayInfo | None], scalars: Sequence[Any] = ()) -> Work:
    """What a launch would ask of the GPU. The kernel is traced and profiled once for each compile key."""
    arrays = [Described(x._replace(address=max(x.address, 0))) if x else ABSENT for x in views]
    variant, call = kernel._resolve([*arrays, *scalars], {})
    return variant.work(call)


def new_array(like: ArrayInfo, shape: Shape, dtype: ct.DType) -> ArrayInfo:
    """Describes the result that a call will make."""
    return ArrayInfo(dtype, shape, dense_strides(shape), _UNALLOCATED, like.device)
