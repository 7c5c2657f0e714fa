"""Traces the body of a `for` statement, carrying what it rebinds as Python would.

Before the body runs, each place that holds a tile gets a placeholder of its own. The places that hold something else
afterwards are carried, and are rebound to the loop's results. That takes one run of the body, unless:

- a carried value turns out wider than it began, or a Python number changes. Then every place is restored, and the body
  runs again with placeholders of the new types;
- other Python values change, or the body touches state that cannot be watched. Then the body runs on as a second step
  would, and the loop is refused unless that gives the same ops and leaves the same Python state.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Generic, TypeVar

from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Block, Op, Value
from cutile.language.context import Scope, build, current
from cutile.language.loop_carried import Form, changes, form_for, poison, stand_in
from cutile.language.merging import Carried, Merge, merged
from cutile.language.overhang import Spans
from cutile.language.python_state.accesses import RECORDING
from cutile.language.python_state.snapshots import Path, Snapshot
from cutile.language.stopping import Until, guard, trace_test
from cutile.language.tiles import Tile, Unusable

T = TypeVar("T")
U = TypeVar("U")

_MOST_ROUNDS = 32
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_DELEGATING = ("GET_YIELD_FROM_ITER", "YIELD_FROM", "SEND", "RESUME", "YIELD_VALUE")


class Steps(Generic[T]):
    """The regions of a level or a walk. Only a `for` statement can visit them."""

    def __init__(self, start: Callable[[], Iterator[T]]) -> None:
        self._start, self.scope = start, current().scope

    def map(self, function: Callable[[T], U]) -> Steps[U]:
        return Steps(lambda: (function(x) for x in self._start()))

    def __iter__(self) -> Iterator[T]:
        self.scope.require_open("this walk")
        for frame in current().frames():
            _require_for_statement(frame)
            if not _is_generator(frame):
                break
        return self._start()


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def _require_for_statement(frame: FrameType) -> None:
    code, offset = frame.f_code.co_code, frame.f_lasti
    while dis.opname[code[offset]] == "CACHE":  # a specialised instruction rests on the last of its cache entries
        offset -= 2
    names = (dis.opname[opcode] for opcode in code[offset::2])
    ahead = (name for name in names if name not in ("EXTENDED_ARG", "CACHE"))
    now, following = next(ahead), next(ahead, "")
    looping = now == "FOR_ITER" or (now, following) == ("GET_ITER", "FOR_ITER")
    delegating = _is_generator(frame) and (now in _DELEGATING or following == "YIELD_FROM")
    if not (looping or delegating) or frame.f_code.co_name in _COMPREHENSIONS:
        raise TileError(
            "the number of steps is known only when the kernel runs, so enumerate, zip, list and comprehensions "
            "cannot visit them",
            "use a plain for statement; step.start(axis) says where a step is",
        )


class Loop:
    """One level or walk. `op` holds its attributes, and its operands other than the carried values."""

    def __init__(self, op: Op, merge: Merge | None = None, until: Until | None = None) -> None:
        self.op, self.merge, self.until, self.trace = op, merge, until, current()
        self.test: Op | None = None  # of `until`, in the last run of the body
        self.carries = op.name == "tile.walk"
        self.walked: Spans = {}
        self.frames = list(self.trace.frames())
        self.accesses = RECORDING.get()
        self.before = self.after = Snapshot(self.accesses, self.frames)
        self.forms: dict[Path, Form] = {}
        self._add_tiles()
        self.unchanged = 0  # how many objects native code had changed when the body began
        self.latest: dict[Path, Any] = {}  # what each place held after the last run of the body
        self.placeholders: dict[Path, Tile] = {}
        self.carried: list[Path] = []
        self.lost: list[Path] = []
        self.changed_python: list[str] = []

    def rounds(self) -> Iterator[Scope]:
        """Yields an open scope each time that the body should run, and then appends the op."""
        doubts = self.accesses.doubts
        for _ in range(_MOST_ROUNDS):
            scope = self._begin()
            yield scope
            if self._end(scope):
                break
            self.before.restore()
            self.after = self.before
        else:
            raise TileError("the types of this loop's carried values never settle", "give them their final types first")
        unseen = scope.doubtful or self.accesses.doubts > doubts or _is_generator(self.frames[0])
        if (self.changed_python or unseen) and not self._runs_once():
            first, excuse = _signature(scope.block), self._not_repeatable(scope)
            state = self._state()
            scope = self._begin()
            scope.excuse = excuse
            yield scope
            if not self._end(scope) or _signature(scope.block) != first or self._state() != state:
                raise excuse
            self.accesses.caches.update(path[0] for path in self.lost)
        self._finish(scope)

    def _state(self) -> dict[Path, object]:
        return Snapshot(self.accesses, self.frames, self.before, alike=False).differences(self.before)

    def _runs_once(self) -> bool:
        """Whether this is a loop over one block, in every call that the trace will serve."""
        if self.op.get("scope") != "block" or self.op.get("runs"):
            return False
        return all(self.accesses.unsure and self.trace.extents[x] <= size for x, size in self.op["tiles"].items())

    def _add_tiles(self) -> bool:
        """Gives a form to each tile from before the loop, and says whether all had one."""
        entries = self.before.entries.items()
        new = {path: Form.of(entry.value) for path, entry in entries if entry.kind == "tile" and path not in self.forms}
        self.forms |= new
        return not new

    def _begin(self) -> Scope:
        self.unchanged = len(self.accesses.changed)
        scope = self.trace.enter("walk" if self.carries else f"loop over {self.op['scope']}s")
        self.placeholders = {}
        for path, form in self.forms.items():
            if path not in self.after.entries or (self.after is not self.before and path in self.lost):
                continue
            place = self.after.entries[path].place
            held = place.get()
            if type(held) is not Tile or held.scope is not scope:  # a cell or a global is reached by several paths
                old = self.before.entries[path].value
                tile = stand_in(Value(form.type, place.name), form, old, self.latest.get(path, old))
                tile.began_as_number = type(old) is not Tile or old.began_as_number or old.is_number
                self.placeholders[path] = tile
                place.set(tile)
        self.test = trace_test(self.until, scope) if self.until else None
        return scope

    def _end(self, scope: Scope) -> bool:
        """Closes the body, and says whether it ran with placeholders of the right forms."""
        self.trace.require_innermost(scope)
        if list(self.trace.frames()) != self.frames:
            raise scope.left_early()
        self.accesses.lose_changed(self.unchanged, scope.what, scope.location)
        self.after = Snapshot(self.accesses, self.frames, self.before)
        self.latest = {path: entry.value for path, entry in self.after.entries.items()}
        self.carried, self.lost, self.changed_python = [], [], []
        settled = self._add_tiles() & self._sort_python_values(scope) & self._sort_tiles(scope)
        if settled:
            self._complete_body(scope)
        self.trace.leave()
        unbound = (path for path in self.lost if self.before.entries[path].kind == "dead")
        for place in (*self.after.new, *(self.after.entries[path].place for path in unbound)):
            poison(place, scope)
        return settled

    def _sort_python_values(self, scope: Scope) -> bool:
        settled = True
        for path, old, new in changes(self.before, self.after, scope):
            if path in self.forms:
                continue
            carriable = self.carries and old.kind == "number" and new.kind in ("tile", "number")
            form = form_for(old.value, new.value, scope) if carriable and type(new.value) is not bool else None
            if form:
                self.forms[path], settled = form, False
                continue
            self.lost.append(path)
            if old.kind != "dead":
                self.changed_python.append(old.place.label)
        return settled

    def _sort_tiles(self, scope: Scope) -> bool:
        held = self.latest
        changed = [path for path, placeholder in self.placeholders.items() if held.get(path) is not placeholder]
        read = {operand for op in scope.block.walk() for operand in op.operands}
        read |= {held[path].raw for path in changed if type(held.get(path)) is Tile}
        settled = True
        for path in changed:
            old, new = self.forms[path], held.get(path)
            carriable = self.carries and not isinstance(new, Unusable)
            if carriable and (form := old.holding(new, scope) or form_for(self.before.entries[path].value, new, scope)):
                self.carried.append(path)
                self.forms[path] = form
                settled &= form.behaves_like(old)
            elif self.placeholders[path].raw in read:
                raise self._not_carriable(path, new, scope)
            else:
                self.lost.append(path)
        return settled

    def _complete_body(self, scope: Scope) -> None:
        """Yields the carried values, and puts the values from before the loop where the other placeholders stood."""
        results = []
        for path in self.carried:
            argument = self.placeholders[path].raw
            scope.block.arguments.append(argument)
            results.append(self.forms[path].settle(self.after.entries[path].value, argument, scope, self.walked))
        if results:
            build().op("tile.yield", *results)
        originals = {}
        for path, placeholder in self.placeholders.items():
            if path not in self.carried:
                originals[placeholder.raw] = self._original(path, scope)
        for op in scope.block.walk():
            op.operands[:] = [originals.get(operand, operand) for operand in op.operands]

    def _original(self, path: Path, scope: Scope) -> Value:
        old, form = self.before.entries[path].value, self.forms[path]
        if isinstance(old, Tile) and old.raw.type == form.type:
            return old.raw
        raise self._not_repeatable(scope)

    def _finish(self, scope: Scope) -> None:
        if self.test:
            guard(scope.block, self.test)
        first = [self.forms[path].convert(self.before.entries[path].value) for path in self.carried]
        op = build().op(self.op.name, *self.op.operands, *first, bodies=[scope.block], **self.op.attributes)
        for path in self.placeholders:
            if path not in self.carried and path not in self.lost:
                self.after.entries[path].place.set(self.before.entries[path].value)
        self._rebind(op, scope)
        for path in self.lost:
            if path in self.after.entries:
                poison(self.after.entries[path].place, scope)

    def _rebind(self, op: Op, scope: Scope) -> None:
        """Puts the walk's results in the carried places. Under a merge, only those that it combines have a value."""
        results = dict(zip(self.carried, op.results, strict=True))
        for path, result in results.items():
            result.name = self.after.entries[path].place.name
        final = {result: result for result in op.results}
        if self.merge:
            read = {operand for inner in scope.block.walk() for operand in inner.operands}
            state = [Carried(x, self.forms[path], self.placeholders[path].raw in read) for path, x in results.items()]
            final = merged(self.merge, state)
        for path, result in results.items():
            place = self.after.entries[path].place
            if result in final:
                final[result].name = place.name
                place.set(stand_in(final[result], self.forms[path], self.before.entries[path].value, self.latest[path]))
            else:
                place.set(Unusable(f"the walk's merge gives no {place.label}", "add it to the dict that is returned"))

    def _not_carriable(self, path: Path, new: object, scope: Scope) -> TileError:
        label = self.before.entries[path].place.label
        if not self.carries:
            return TileError(
                f"{label} is read and rebound in this {scope.what}, but they run in parallel and pass nothing on",
                "use a new name inside the loop, or combine their results in a ct.accumulate operand",
                scope.location,
            )
        now = new.raw.type if type(new) is Tile else "gone" if new is None or isinstance(new, Unusable) else repr(new)
        return TileError(
            f"{label} is {self.forms[path].type} before this walk, and {now} after a step of it",
            "give it its final type and shape before the walk, or use a new name inside",
            scope.location,
        )

    def _not_repeatable(self, scope: Scope) -> TileError:
        names = ", ".join(dict.fromkeys(self.changed_python)) or "Python state that cannot be traced"
        return TileError(
            f"this {scope.what} changes {names}, so that a second step would differ from the first",
            "only tiles and numbers are carried, and only by walks: start from one, as in ct.full(shape, -math.inf), "
            "and keep it in a variable, or in a list, dict or attribute that one name refers to",
            scope.location,
        )


def _signature(block: Block, numbers: dict[Value, int] | None = None) -> list[object]:
    """Equal for two blocks that compute the same from the same outer values."""
    known = {} if numbers is None else numbers
    signature: list[object] = []

    def define(values: list[Value]) -> None:
        for value in values:
            known[value] = len(known)
            signature.append(value.type)

    define(block.arguments)
    for op in block.ops:
        signature.append((op.name, repr(op.attributes), [known.get(operand, operand) for operand in op.operands]))
        signature.extend(_signature(body, known) for body in op.bodies)
        define(op.results)
    return signature
