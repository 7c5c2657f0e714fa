"""What a benchmark's case is, and a group of them."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

import cutile as ct

COPIES = ("copy", "negate")


class Operand(NamedTuple):
    """A random input. One that is `transposed` is stored with its last two dimensions swapped, as weights are."""

    shape: tuple[int, ...]
    dtype: ct.DType = ct.bfloat16
    transposed: bool = False
    scale: float = 1.0
    contents: Callable | None = None  # makes what must not be normally distributed, from the shapes of all
    format: str | None = None  # of a quantised weight, which peers get dequantised

    @property
    def stored(self):
        return (*self.shape[:-2], *self.shape[:-3:-1]) if self.transposed else self.shape


@dataclass(frozen=True)
class Case:
    label: str
    operands: tuple[Operand, ...]
    options: dict = field(default_factory=dict)  # keyword arguments for every contender
    flops: float = 0  # for a kernel bound by memory, none
    settings: dict = field(default_factory=dict)  # keyword arguments for ours alone
    derived: Callable = lambda *inputs, **options: ()  # further inputs, such as a forward pass's results
    compared: Callable = lambda result, *inputs, **options: result  # what contenders must agree on
    small: "Case | None" = None  # what it shrinks to, if its extents depend on each other

    def inputs(self, floats, place):
        """`floats(operand)` makes an array of an operand's stored shape, and `place` moves NumPy arrays beside it."""
        given = list(self._operands(floats, place))
        return [*given, *self.derived(*given, **self.options)]

    def _operands(self, floats, place):
        for operand in self.operands:
            if operand.contents:
                yield place(operand.contents(*(x.shape for x in self.operands)).astype(operand.dtype.numpy))
            elif operand.format:
                weight = _quantized(operand)
                names = [name for name, value in vars(weight).items() if isinstance(value, np.ndarray)]
                yield replace(weight, **{name: place(getattr(weight, name)) for name in names})
            else:
                yield floats(operand).mT if operand.transposed else floats(operand)

    def run(self, function, *inputs):
        return function(*inputs, **self.options, **self.settings)

    def shrunk(self, most):
        """The same case with each extent cut to at most `most`, which keeps those that were equal so."""
        operands = [x._replace(shape=tuple(min(extent, most) for extent in x.shape), scale=1.0) for x in self.operands]
        return self.small or replace(self, operands=tuple(operands))


@functools.cache
def _quantized(operand):
    """A strip of columns is quantised and then repeated, as a whole layer would take the host many seconds."""
    (k, n), strip = operand.shape, math.gcd(operand.shape[1], 1024)
    values = np.random.default_rng(0).standard_normal((k, strip), np.float32) * operand.scale
    weight = ct.ops.quantize(values.astype(operand.dtype.numpy), format=operand.format)
    scales, zeros = (x if x is None else np.tile(x, n // strip) for x in (weight.scales, weight.zeros))
    return replace(weight, shape=(k, n), words=np.tile(weight.words, (n // strip, 1, 1)), scales=scales, zeros=zeros)


@dataclass(frozen=True)
class Group:
    """Cases that share a target, if any. `bar` and `goal` are speeds relative to the fastest of the `rivals`."""

    name: str
    ours: Callable
    reference: str
    rivals: tuple[str, ...]
    also: tuple[str, ...]
    bar: float | None
    goal: float | None
    cases: list[Case]


def op(name, **fixed):
    return lambda *args, **options: getattr(ct.ops, name)(*args, **fixed, **options)


def shuffled(count):
    return np.random.default_rng(0).permutation(count)


def product(m, n, k, dtype=ct.bfloat16, *, transposed=True, weights=1, bias=False):
    b = Operand((k, n), dtype, transposed, 1.0 if dtype.size == 1 else k**-0.5)
    operands = (Operand((m, k), dtype), *[b] * weights, *[Operand((n,))] * bias)
    return Case(f"{m}x{n}x{k}{'' if transposed else '-nn'}", operands, flops=2 * m * n * k * weights)


def heads(length, dim, causal, *, tokens=16384, width=2048, **options):
    shape = (tokens // length, width // dim, length, dim)
    words = [f"{length}x{dim}", *["causal"] * causal, *(value.__name__ for value in options.values())]
    flops = 4 * tokens * length * width / (1 + causal)
    return Case("-".join(words), (Operand(shape),) * 3, {"causal": causal, **options}, flops)


def layer(batch, side, channels, stride=1):
    """One of ResNet-50's 3×3 layers."""
    image, taps = (batch, side, side, channels), (channels, 3, 3, channels)
    operands = Operand(image), Operand(taps, scale=(9 * channels) ** -0.5)
    flops = 2 * batch * (side // stride) ** 2 * 9 * channels**2
    return Case(f"{batch}x{side}x{side}x{channels}-stride{stride}", operands, {"stride": stride, "padding": 1}, flops)
