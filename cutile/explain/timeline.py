"""The picture of a pipeline, as rows of spans: the producer, each ring's slots, and each consumer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cutile.explain.replay import Timed, replay
from cutile.grammar.nodes import Op
from cutile.simulator.device.shared import RING_SUFFIX, Buffer
from cutile.simulator.device.warps import WARPS_IN_GROUP, Event, Warp

Kind = Literal["load", "full", "product", "work", "store"]
MEANINGS: dict[Kind, str] = {
    "load": "loading",
    "full": "full, waiting",
    "product": "on the tensor cores",
    "work": "threads computing",
    "store": "storing",
}
CAVEAT = "A schematic, not a measurement: the order is the simulated kernel's, and the lengths are nominal."

_STEPS_OF_ONE_RING, _STEPS_OF_SEVERAL = 15, 9  # that are drawn


class Span(NamedTuple):
    """A `label` numbers the fills of a ring, after the ring's initial if there are several."""

    start: float
    end: float
    kind: Kind
    label: str = ""


class Row(NamedTuple):
    group: str
    name: str
    spans: list[Span]


@dataclass(frozen=True)
class Timeline:
    kernel: str
    caption: str
    rows: list[Row]
    end: float

    @property
    def kinds(self) -> list[Kind]:
        return [kind for kind in MEANINGS if any(span.kind == kind for row in self.rows for span in row.spans)]


@dataclass
class _Stay:
    """One filling of a slot, until its last read."""

    slot: int
    fills: list[Timed]
    reads: list[Timed]
    label: str = ""

    def spans(self) -> list[Span]:
        full = max(fill.end for fill in self.fills)
        spans = [Span(min(fill.start for fill in self.fills), full, "load", self.label)]
        if self.reads:
            first, last = self.reads[0], max(read.end for read in self.reads)
            spans += [Span(full, first.start, "full"), Span(first.start, last, _kind(first), self.label)]
        return spans


def timeline_of(kernel: Op, extents: Mapping[str, int], log: Mapping[Warp, Sequence[Event]]) -> Timeline:
    timed = sorted(replay(log), key=lambda entry: entry.start)
    rings = _rings(timed)
    by_pace = sorted(rings.values(), key=len)  # a product takes its label from the ring that turns fastest
    labels = {id(entry): stay.label for ring in by_pace for stay in ring for entry in stay.fills + stay.reads}
    warps = sorted({entry.warp for entry in timed}, key=lambda warp: warp.number)
    rows = [row for warp in warps if warp.role == "producer" for row in _warp_rows(warp, timed, labels)]
    for name, ring in rings.items():
        for slot in sorted({stay.slot for stay in ring}):
            spans = [span for stay in ring if stay.slot == slot for span in stay.spans()]
            rows.append(Row(f"ring of {name}", f"slot {slot}", spans))
    rows += [row for warp in warps if warp.role != "producer" for row in _warp_rows(warp, timed, labels)]
    end = max((entry.end for entry in timed), default=0) or 1
    steps = _STEPS_OF_ONE_RING if len(rings) == 1 else _STEPS_OF_SEVERAL
    if rings and len(by_pace[-1]) > steps:
        end = by_pace[-1][steps - 1].spans()[-1].end
    rows = [row._replace(spans=_clipped(row.spans, end)) for row in rows]
    call = ", ".join(f"{axis}={extent}" for axis, extent in extents.items())
    caption = f"The first block at {call}, from its start." + " Numbers count a ring's steps." * bool(rings)
    return Timeline(kernel.symbol or "kernel", caption, [row for row in rows if row.spans], end)


def _kind(entry: Timed) -> Kind:
    by_op: dict[str, Kind] = {"hopper.load": "load", "hopper.store": "store"}
    by_event: dict[str, Kind] = {"fill": "load", "multiply": "product", "drain": "store"}
    return by_event.get(entry.event.kind) or by_op.get(entry.event.op.name, "work")


def _clipped(spans: Iterable[Span], end: float) -> list[Span]:
    return [span._replace(end=min(span.end, end)) for span in spans if span.start < min(span.end, end)]


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in spans:
        if merged and merged[-1][2:] == span[2:] and span.start <= merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(span.end, merged[-1].end))
        elif span.end > span.start:
            merged.append(span)
    return merged


def _stays(timed: Sequence[Timed]) -> dict[str, list[_Stay]]:
    """By buffer, each filling of one of its slots."""
    stays: dict[str, list[_Stay]] = defaultdict(list)
    latest: dict[Buffer, _Stay] = {}
    for entry in timed:
        for buffer in entry.event.buffers:
            if entry.event.kind != "fill":
                if buffer in latest:
                    latest[buffer].reads.append(entry)
                continue
            if buffer not in latest or latest[buffer].reads:
                latest[buffer] = _Stay(buffer.slot or 0, [], [])
                stays[buffer.name].append(latest[buffer])
            latest[buffer].fills.append(entry)
    return stays


def _rings(timed: Sequence[Timed]) -> dict[str, list[_Stay]]:
    """Buffers that are always read together make one ring."""
    stays = _stays(timed)
    groups: dict[object, list[str]] = defaultdict(list)
    for name, ring in stays.items():
        groups[tuple((stay.slot, *map(id, stay.reads)) for stay in ring)].append(name)
    rings = {}
    for first, *others in groups.values():
        initial = first[0] if len(groups) > 1 and first[0].isalpha() else ""
        for step, stay in enumerate(stays[first]):
            stay.fills += [fill for other in others for fill in stays[other][step].fills]
            stay.label = f"{initial}{step}"
        rings[", ".join(name.removesuffix(RING_SUFFIX) for name in (first, *others))] = stays[first]
    return rings


def _warp_rows(warp: Warp, timed: Sequence[Timed], labels: Mapping[int, str]) -> list[Row]:
    group = "producer" if warp.role == "producer" else f"{warp.role or 'warpgroup'} {warp.number // WARPS_IN_GROUP}"
    rows = []
    for kind, name in {"fill": "copies", "multiply": "wgmma", "work": "threads", "drain": "TMA stores"}.items():
        mine = [entry for entry in timed if entry.warp is warp and entry.event.kind == kind]
        spans = (Span(e.start, e.end if kind == "work" else e.stop, _kind(e), labels.get(id(e), "")) for e in mine)
        rows.append(Row(group, name, _merged(spans)))
    return rows
