"""What the ops share on the host: checks, views, and plans that let a warm call skip every decision."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from sys import modules
from types import FunctionType
from typing import Any, NamedTuple

import cutile as ct
from cutile.runtime import device, driver
from cutile.runtime.arrays import TORCH_TYPES, empty_like, is_traced, keep_until_done, restride
from cutile.runtime.dispatch import Direct
from cutile.runtime.facts import describe_operand
from cutile.runtime.frames import Parameters, Result, present
from cutile.runtime.memory import HOST, ArrayInfo, dense_strides, dtype_of
from cutile.runtime.tables import remember

ABSENT = 0.0  # stands in a launch for an optional operand, whose parameter then has no spec
FLOATS = (ct.bfloat16, ct.float16, ct.float32, ct.float64)
FP8 = (ct.float8_e4m3fn, ct.float8_e5m2)

_MOST_KERNELS = 4096
_H100_PROCESSORS = 132
_UNALLOCATED = -1

Shape = tuple[int, ...]


def library_op(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Like `user_facing`, for an op that PyTorch traces as the custom op of the same name."""
    name, defaults = function.__name__, function.__kwdefaults__ or {}

    @functools.wraps(function)
    def call(*args: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        if "torch._dynamo" in modules and is_traced((*args, *keywords.values())):
            from cutile.ops import _torch

            return _torch.traced(name, args, {**defaults, **keywords})  # type: ignore[no-any-return]
        try:
            return function(*args, **keywords)
        except ct.TileError as error:
            present(error)
            raise

    return call


class Dim(NamedTuple):
    """A dimension that several arrays share, with its stride in each."""

    extent: int
    strides: Shape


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
        operands, is_ours = list(given), type(given[0]) is ct.DeviceArray
        for place, shape, dtype, ordinal in self.new:
            operands[place] = device.empty(shape, dtype, ordinal) if is_ours else empty_like(given[0], shape, dtype)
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


def new_array(like: ArrayInfo, shape: Shape, dtype: ct.DType) -> ArrayInfo:
    """Describes the result that a call will make."""
    return ArrayInfo(dtype, shape, dense_strides(shape), _UNALLOCATED, like.device)


def merge(shape: Shape, strides: Sequence[Shape]) -> list[Dim]:
    """The fewest dimensions that step through several arrays as `shape` does. None has an extent of 1."""
    dims: list[Dim] = []
    for extent, *steps in zip(shape, *strides, strict=True):
        if extent == 1:
            continue
        if dims and dims[-1].strides == tuple(step * extent for step in steps):
            extent *= dims.pop().extent
        dims.append(Dim(extent, tuple(steps)))
    return dims


def view(info: ArrayInfo, dims: Sequence[tuple[int, int]]) -> ArrayInfo:
    """An array under these extents and strides. It is the array itself if only strides that are never used differ."""
    shape = tuple(extent for extent, _ in dims)
    if shape == info.shape and all(n == 1 or new == old for (n, new), old in zip(dims, info.strides, strict=True)):
        return info
    return info._replace(shape=shape, strides=tuple(stride for _, stride in dims))


def numbered_axes(prefix: str, count: int) -> list[ct.Axis]:
    return [axis for number in range(count) for axis in ct.axes(f"{prefix}{number}")]


def processors(info: ArrayInfo) -> int:
    """The multiprocessors of an array's GPU. The simulator takes the tiles of an H100."""
    return _H100_PROCESSORS if info.device == HOST else driver.hopper(info.device).multiprocessors


def require_dtype(name: str, info: ArrayInfo, allowed: Sequence[ct.DType]) -> None:
    if info.dtype not in allowed:
        raise ct.TileError(f"{name} holds {info.dtype}", f"convert it to one of {', '.join(map(str, allowed))}")


def require_number(name: str, value: Any, rule: str, holds: Callable[[float], bool]) -> float:
    with suppress(OverflowError):
        if isinstance(value, numbers.Real) and not isinstance(value, bool) and holds(float(value)):
            return float(value)
    raise ct.TileError(f"{name} is {value!r}", f"pass {rule}")


def element_type(name: str, dtype: Any) -> ct.DType:
    try:
        return dtype_of(dtype)
    except TypeError:  # it cannot be hashed
        raise ct.TileError(f"{name} is {dtype!r}", "pass an element type, such as ct.bfloat16") from None


def scalar(value: float, dtype: ct.DType) -> Any:
    """A run-time scalar that is precise enough for arithmetic on `dtype`."""
    return dtype.numpy.type(value) if dtype is ct.float64 else value
