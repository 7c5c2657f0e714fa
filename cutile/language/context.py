"""The trace in progress: its open bodies, its axes, and where in the user's source it stands."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType, FrameType

from cutile.grammar.builder import Builder
from cutile.grammar.dialects.regions import LARGEST_TILE
from cutile.grammar.errors import Location, TileError
from cutile.grammar.nodes import Block, Op, Value
from cutile.grammar.types import SIZE_CLASSES, Axis
from cutile.language.specs import name_of

OUR_MODULES = ("cutile.language.", "cutile.grammar.")


@dataclass(eq=False)
class Scope:
    """A body that is being traced. What it defines can be used only while it is open."""

    what: str
    location: Location | None
    parent: Scope | None = None
    block: Block = field(default_factory=Block)
    level: Op | None = None  # the level whose body this is
    open: bool = True
    doubtful: bool = False  # it may depend on Python state that the tracer cannot see
    excuse: TileError | None = None  # reported in place of any error that the body raises
    scalars: dict[Hashable, Value] = field(default_factory=dict)

    def outwards(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    def require_open(self, name: str) -> None:
        if not self.open:
            raise TileError(
                f"{name} was made in the {self.what} at {self.location}, and is used outside it",
                "give it a first value before that, so that it is carried out",
            )

    def left_early(self) -> TileError:
        return TileError(
            f"this {self.what} was left early, by break, return or an exception, but a traced loop runs every step",
            "limit a walk with stop= or until=lambda: condition, or skip work with @ct.when(condition)",
            self.location,
        )


class Trace:
    """The state of one call of `tracing.trace`, whose frame is `root`."""

    def __init__(self, scope: Scope, axes: Mapping[str, Axis], extents: Mapping[str, int], root: FrameType) -> None:
        self.scope, self.axes, self.extents, self.root = scope, dict(axes), dict(extents), root
        self.level: object = None  # the region of the loop over blocks, once that has begun
        self._columns: dict[CodeType, list[int]] = {}

    def frames(self) -> Iterator[FrameType]:
        """The user's frames, innermost first."""
        frame: FrameType | None = sys._getframe(1)
        while frame and frame is not self.root:
            if not is_ours(frame):
                yield frame
            frame = frame.f_back

    def here(self) -> Location | None:
        """This runs for every op, so it finds the user's innermost frame without a call."""
        frame: FrameType | None = sys._getframe(1)
        while frame and frame is not self.root:
            if not str(frame.f_globals.get("__name__")).startswith(OUR_MODULES):
                return self.locate(frame.f_code, frame.f_lineno, frame.f_lasti)
            frame = frame.f_back
        return self.scope.location

    def locate(self, code: CodeType, line: int, offset: int) -> Location:
        if sys.version_info < (3, 11):
            return Location(code.co_filename, line)
        if code not in self._columns:
            self._columns[code] = [0 if start is None else start + 1 for _, _, start, _ in code.co_positions()]
        return Location(code.co_filename, line, self._columns[code][offset // 2])

    def enter(self, what: str) -> Scope:
        self.scope = Scope(what, self.here(), self.scope)
        return self.scope

    def require_innermost(self, scope: Scope) -> None:
        if self.scope is not scope:
            raise self.scope.left_early()

    def leave(self) -> None:
        self.scope.open = False
        self.scope = self.scope.parent or self.scope

    def once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """The scalar that `make` builds, unless an open body has built it already."""
        for scope in self.scope.outwards():
            if key in scope.scalars:
                return scope.scalars[key]
        return self.scope.scalars.setdefault(key, make())

    def axis(self, axis: object) -> str:
        """The name of an axis that has an extent. A fused axis joins the kernel's axes on its first use."""
        name, members = name_of(axis), getattr(axis, "fuses", ())
        if members and name not in self.axes:
            self._fuse(name, members)
        if name not in self.axes:
            raise TileError(f"no operand has the axis {name}", f"use one of {', '.join(self.axes)}")
        if members and self.axes[name].fuses != members:
            raise TileError(f"fusing {', '.join(members)} gives {name}, which is another axis", "rename that axis")
        return name

    def _fuse(self, name: str, members: tuple[str, ...]) -> None:
        self.extents[name] = extent = math.prod(self.extents[self.axis(member)] for member in members)
        size = next(size for size, most in SIZE_CLASSES.items() if extent <= most or size == "huge")
        self.axes[name] = Axis(None if extent else 0, size=size, fuses=members)

    def fix_extent(self, name: str) -> int:
        """Makes this call's extent of an axis part of the kernel, and returns it."""
        extent, fact = self.extents[name], self.axes[name]
        if extent > LARGEST_TILE:
            raise TileError(
                f"this takes all {extent} places of {name} at once, and a tile holds at most {LARGEST_TILE}",
                f"cut {name} in ct.blocks or in a walk",
            )
        for member in fact.fuses:
            self.fix_extent(member)
        self.axes[name] = Axis(extent, fuses=fact.fuses)
        return extent


ACTIVE: ContextVar[Trace | None] = ContextVar("trace", default=None)


def is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(OUR_MODULES)


def current() -> Trace:
    trace = ACTIVE.get()
    if trace is None:
        raise TileError("tiles and regions exist only while a kernel is traced", "move this into a @ct.kernel function")
    return trace


def build() -> Builder:
    """A builder at the end of the innermost open body, located at the user's line."""
    trace = current()
    return Builder(trace.scope.block, trace.axes, trace.here())
