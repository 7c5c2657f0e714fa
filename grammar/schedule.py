"""The record of choices that change a kernel's speed and rounding, never its meaning."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from cutile.grammar.errors import TileError

_COUNTS = {"depth": 32, "warpgroups": 8, "strip": 1024}
_MOST_BLOCKS_IN_CLUSTER = 8


@dataclass(frozen=True)
class Schedule:
    """How a kernel runs. The compiler chooses each field left unset; a field that is set applies or is refused.

    depth: the slots in each ring of shared-memory stages.
    warpgroups: the groups of 128 threads that compute, not counting the producer.
    pingpong: two warpgroups take alternate tiles, so that one's epilogue runs under the other's products.
    overlap: in a walk whose first product feeds its second, issue the next step's first product early.
    cluster: how many neighbouring blocks along each axis share their loads by multicast; `{}` for none.
    persistent: launch only as many blocks as the device holds at once, and loop over the tiles.
    strip: visit the tiles in snaking strips this many wide, so that their operands stay in the L2; 1 for row by row.
    """

    depth: int | None = None
    warpgroups: int | None = None
    pingpong: bool | None = None
    overlap: bool | None = None
    cluster: Mapping[Any, int] | None = None
    persistent: bool | None = None
    strip: int | None = None

    def __post_init__(self) -> None:
        for name, value in self.attributes().items():
            if name in _COUNTS:
                _check_count(name, value, _COUNTS[name])
            elif name != "cluster" and not isinstance(value, bool):
                raise TileError(f"a schedule's {name} is {value!r}", "give True or False, or leave it unset")
        if self.cluster is None:
            return
        if not isinstance(self.cluster, Mapping):
            raise TileError(f"a schedule's cluster is {self.cluster!r}", "map axes to block counts, as in {M: 2}")
        blocks = 1
        for axis, count in self.cluster.items():
            _check_count(f"cluster along {axis}", count, _MOST_BLOCKS_IN_CLUSTER)
            blocks *= count
        _check_count("cluster size", blocks, _MOST_BLOCKS_IN_CLUSTER)
        object.__setattr__(self, "cluster", dict(sorted((str(axis), n) for axis, n in self.cluster.items())))

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"Schedule({', '.join(f'{name}={value!r}' for name, value in self.attributes().items())})"

    def attributes(self) -> dict[str, Any]:
        """The fields that are set, as they stand among a `tile.kernel`'s attributes."""
        return {name: value for name in FIELDS if (value := getattr(self, name)) is not None}

    @staticmethod
    def from_attributes(attributes: Mapping[str, Any]) -> Schedule:
        return Schedule(**{name: attributes[name] for name in FIELDS if name in attributes})


FIELDS = tuple(field.name for field in fields(Schedule))


def _check_count(name: str, value: object, most: int) -> None:
    if type(value) is not int or not 1 <= value <= most:
        raise TileError(f"a schedule's {name} is {value!r}", f"give a whole number from 1 to {most}")
