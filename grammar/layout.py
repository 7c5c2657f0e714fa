"""The one register layout type: which thread holds each element of a tile, and in which register."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple


class Digit(NamedTuple):
    """A digit of a thread or register index. Each step of it moves `stride` along `axis`, or replicates."""

    size: int
    axis: str | None = None
    stride: int = 0


def _merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    merged: list[Digit] = []
    for digit in digits:
        if digit.size == 1:
            continue
        if merged and merged[-1].axis == digit.axis and merged[-1].size * merged[-1].stride == digit.stride:
            merged[-1] = merged[-1]._replace(size=merged[-1].size * digit.size)
        else:
            merged.append(digit)
    return tuple(merged)


def weighted(digits: Iterable[Digit]) -> list[tuple[int, Digit]]:
    """Each digit with its weight: what one step of it adds to the index."""
    pairs, weight = [], 1
    for digit in digits:
        pairs.append((weight, digit))
        weight *= digit.size
    return pairs


def coordinate(digits: Iterable[Digit], index: int, axis: str) -> int:
    """How far along `axis` a thread or register index leads."""
    place = 0
    for size, along, stride in digits:
        if along == axis:
            place += index % size * stride
        index //= size
    return place


@dataclass(frozen=True)
class Layout:
    """The digits of the thread index and of the register index, fastest first. Equal maps compare equal."""

    threads: tuple[Digit, ...]
    registers: tuple[Digit, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "threads", _merged(self.threads))
        object.__setattr__(self, "registers", _merged(self.registers))

    @property
    def thread_count(self) -> int:
        return math.prod(digit.size for digit in self.threads)

    @property
    def register_count(self) -> int:
        return math.prod(digit.size for digit in self.registers)

    @property
    def shape(self) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for size, axis, _ in self.threads + self.registers:
            if axis is not None:
                sizes[axis] = sizes.get(axis, 1) * size
        return sizes

    def project(self, axes: Iterable[str]) -> Layout:
        """The layout of a tile with only `axes` that broadcasts against this one with nothing moved."""
        kept = set(axes)
        return Layout(
            tuple(d if d.axis in kept else Digit(d.size) for d in self.threads),
            tuple(d for d in self.registers if d.axis in kept),
        )

    def rename(self, names: Mapping[str, str]) -> Layout:
        def renamed(digits: tuple[Digit, ...]) -> tuple[Digit, ...]:
            return tuple(d if d.axis is None else d._replace(axis=names.get(d.axis, d.axis)) for d in digits)

        return Layout(renamed(self.threads), renamed(self.registers))

    def flipped(self, axis: str, bits: int) -> tuple[int, int] | None:
        """The bits of the thread index and of the register index that are these bits of the place along an axis."""
        found, left = [0, 0], bits
        for i, digits in enumerate((self.threads, self.registers)):
            for weight, (size, along, stride) in weighted(digits):
                if along == axis and (weight * size * stride).bit_count() == 1:
                    found[i] |= bits // stride % size * weight
                    left &= ~((size - 1) * stride)
        return None if left or axis not in self.shape else (found[0], found[1])

    def run(self, axis: str | None) -> int:
        """How many leading registers hold neighbours along `axis`."""
        first = self.registers[0] if self.registers else Digit(1)
        return first.size if first.axis == axis and first.stride == 1 else 1
