"""The record of choices that change a kernel's speed and rounding, never its meaning."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, get_args

from cutile.grammar.errors import TileError

Scope = Literal["block", "warpgroup", "warp", "thread"]
Spread = Literal["one_each", "contiguous", "interleaved"]
Prefetch = Literal["slots", "registers"]
Split = int | Literal["fill", "stream"]

_COUNTS = {"depth": 32, "warpgroups": 8, "strip": 1024, "blocks": 2**20, "split": 1024}
_WORDS = {"spread": get_args(Spread), "prefetch": get_args(Prefetch), "split": ("fill", "stream")}
_MOST_NEIGHBOURS = 8


@dataclass(frozen=True)
class Schedule:
    """How a kernel runs. The compiler chooses each field left unset; a field that is set applies or is refused.

    depth: the slots in each ring of shared-memory stages.
    rings: False has threads copy each product's operands to shared memory just before it. That is slow, and needs the
        least of it.
    warpgroups: the groups of 128 threads that compute, not counting the producer.
    producer: a warpgroup of its own fills the rings. Without one, the threads that compute fill them, some steps ahead.
    prefetch: with no producer, whether the next steps' tiles wait in "slots" or in "registers".
    pingpong: two warpgroups take alternate tiles, so that one's epilogue runs under the other's products.
    overlap: in a walk whose first product feeds its second, issue the next step's first product early. False also
        keeps a step's several products in the order written.
    cluster: how many neighbouring blocks along each axis share their loads by multicast; `{}` for none.
    coarsen: how many neighbouring tiles along each axis one block takes at once, sharing their loads; `{}` for one.
    persistent: launch only as many blocks as the device holds at once, and loop over the tiles.
    blocks: launch that many persistent blocks instead.
    spread: persistent blocks take "interleaved" tiles or a "contiguous" run each; "one_each" is not persistent.
    strip: visit the tiles in snaking strips this many wide, so that their operands stay in the L2; 1 for row by row.
    reverse: the axes whose tiles are visited from last to first.
    split: share a walk's steps among that many blocks for each tile; among as many as "fill" the device; or "stream"
        the steps of all tiles evenly through persistent blocks. The last block to arrive merges the parts.
    atomic: the parts of a split walk are added into the output instead, which must be a `ct.accumulate` operand.
    sequential: the scopes of levels whose first instance does all their tiles, as a check on the parallel form.
    """

    depth: int | None = None
    warpgroups: int | None = None
    producer: bool | None = None
    prefetch: Prefetch | None = None
    pingpong: bool | None = None
    overlap: bool | None = None
    cluster: Mapping[Any, int] | None = None
    persistent: bool | None = None
    blocks: int | None = None
    spread: Spread | None = None
    strip: int | None = None
    reverse: Collection[Any] | None = None
    split: Split | None = None
    atomic: bool | None = None
    sequential: Collection[Scope] | None = None
    coarsen: Mapping[Any, int] | None = None
    rings: bool | None = None

    def __post_init__(self) -> None:
        for name, value in self.attributes().items():
            object.__setattr__(self, name, checked_field(name, value))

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


@dataclass(frozen=True)
class ResolvedSchedule:
    """What lowering has settled on, for the fields of a `Schedule` that it chooses when they are unset.

    heavy: the axis along which tiles differ in their work, and so go heaviest first, and whether they get heavier.
    span: the blocks of a cluster whose registers hold one tile between them.
    resident: the blocks that a multiprocessor has registers for.
    """

    warpgroups: int = 1
    producer: bool = False
    pingpong: bool = False
    cluster: tuple[tuple[str, int], ...] = ()
    spread: Spread = "one_each"
    strip: int = 1
    heavy: tuple[str, bool] | None = None
    span: int = 1
    resident: int = 1

    @property
    def persistent(self) -> bool:
        return self.spread != "one_each"

    def over(self, schedule: Schedule) -> Schedule:
        """A user's schedule with these choices filled in."""
        chosen = {name: getattr(self, name) for name in ("warpgroups", "producer", "pingpong", "persistent", "spread")}
        return replace(schedule, **chosen, cluster=dict(self.cluster), strip=self.strip if self.strip > 1 else None)


def checked_field(name: str, value: Any) -> Any:
    """A field's value in its canonical form."""
    words = _WORDS.get(name, ())
    if name in ("cluster", "coarsen"):
        return _checked_neighbours(name, value)
    if name in ("reverse", "sequential"):
        if not isinstance(value, list | tuple | set | frozenset):
            raise _bad(name, value, "give a list, as in reverse=[M] or sequential=['warp']")
        if name == "sequential" and any(scope not in get_args(Scope) for scope in value):
            raise _bad(name, value, f"list some of {', '.join(get_args(Scope))}")
        return tuple(sorted(set(map(str, value))))
    if name in _COUNTS and not isinstance(value, str):
        _check_count(name, value, _COUNTS[name])
    elif words and value not in words:
        raise _bad(name, value, f"give {'a number, or ' * (name in _COUNTS)}{' or '.join(map(repr, words))}")
    elif not words and (name in _COUNTS or not isinstance(value, bool)):
        raise _bad(name, value, "give a whole number" if name in _COUNTS else "give True or False, or leave it unset")
    return value


def _checked_neighbours(name: str, counts: object) -> dict[str, int]:
    if not isinstance(counts, Mapping):
        raise _bad(name, counts, f"map axes to {'block' if name == 'cluster' else 'tile'} counts, as in {{M: 2}}")
    total = 1
    for axis, count in counts.items():
        _check_count(f"{name} along {axis}", count, _MOST_NEIGHBOURS)
        total *= count
    _check_count(f"{name} size", total, _MOST_NEIGHBOURS)
    return dict(sorted((str(axis), count) for axis, count in counts.items()))


def _check_count(name: str, value: object, most: int) -> None:
    if type(value) is not int or not 1 <= value <= most:
        raise _bad(name, value, f"give a whole number from 1 to {most}")


def _bad(name: str, value: object, fix: str) -> TileError:
    return TileError(f"a schedule's {name} is {value!r}", fix)
