"""The lines of one emitted function, the Python names of IR values, and the table of each op's translation."""

from __future__ import annotations

import builtins
import keyword
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext

from cutile.grammar.dialects.tiles import constant
from cutile.grammar.dtypes import F64, DType, Number
from cutile.grammar.errors import TileError
from cutile.grammar.layout import Digit, Layout, weighted
from cutile.grammar.nodes import Block, Op, Value
from cutile.lowering.analysis.ir import constant_of, find, maker, within
from cutile.lowering.analysis.teams import teams
from cutile.lowering.analysis.uses import users
from cutile.lowering.emit.labels import given_name, headings, hints
from cutile.lowering.target import WARP

Translation = Callable[["Writer", Op], None]
TRANSLATIONS: dict[str, Translation] = {}

_LONGEST_INLINED = 80
_BRANCH = re.compile(r" *(if |for \w+ in cutlass\.)")


def translates(*names: str) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(names, translation))
        return translation

    return register


def kind(dtype: DType) -> str:
    """The DSL type that holds an element. It has no arithmetic on fp8, so those are kept as bytes."""
    return "Uint8" if dtype.is_float and dtype.size == 1 else dtype.cute


def literal(number: Number, dtype: DType) -> str:
    value = constant(number, dtype)
    if not dtype.is_float:
        return f"{kind(dtype)}({value.item()})"
    if dtype.size == 1:
        return f"Uint8({value.view('uint8').item()})"
    text = repr(float(value) if dtype is F64 or dtype.size == 2 else float(str(value)))
    return f"{kind(dtype)}({text if math.isfinite(float(value)) else f'float({text!r})'})"


def _outermost(expression: str) -> str:
    """An expression without what it has in brackets."""
    flat, before = expression, ""
    while flat != before:
        flat, before = re.sub(r"\([^()]*\)|\[[^\[\]]*\]", "", flat), flat
    return flat


def grouped(expression: str) -> str:
    """An expression that can stand as an operand."""
    flat = _outermost(expression)
    return f"({expression})" if " " in flat or flat.startswith("-") else expression


def total(*terms: str) -> str:
    """A term is bracketed if it has an operator that binds less tightly than `+`."""
    kept = [term for term in terms if term not in ("", "0")]
    return " + ".join(f"({x})" if kept[1:] and re.search(r"[&|^<>=]", _outermost(x)) else x for x in kept) or "0"


def times(expression: str, factor: int) -> str:
    if expression.isdigit():
        return str(int(expression) * factor)
    return expression if factor == 1 else f"{grouped(expression)} * {factor}"


def digit_of(index: str, weight: int, size: int, count: int | None) -> str:
    """A digit of an index that is below `count`, if that is known."""
    if weight > 1:
        index = f"({index} >> {weight.bit_length() - 1})" if weight.bit_count() == 1 else f"({index} // {weight})"
    if weight * size == count:
        return index
    return f"({index} & {size - 1})" if size.bit_count() == 1 else f"modulo({index}, {size})"


def place(digits: Iterable[Digit], index: str, axis: str | None, count: int | None) -> str:
    """The expression for how far along an axis an index leads."""
    found = [(weight, d) for weight, d in weighted(digits) if d.axis == axis and axis is not None]
    return total(*(times(digit_of(index, weight, d.size, count), d.stride) for weight, d in found))


class Writer:
    def __init__(self, kernel: Op, reserved: Iterable[str]) -> None:
        self.kernel, self.depth = kernel, 0
        self.lines: list[str] = []
        self.taken = Counter([*reserved, *keyword.kwlist, *keyword.softkwlist, *dir(builtins)])
        self.names: dict[Value, str] = {}
        self.extents: dict[str, str] = {}
        self.users, self.hints, self.headings = users(kernel), hints(kernel), headings(kernel)
        self.homes = {inner: body for op in within(kernel) for body in op.bodies for inner in body.ops}
        self.layout: Layout | None = None  # that the loop over registers now being written runs through
        self.elements = {value for map in find(kernel, "hopper.map") for op in map.body.ops for value in op.results}
        (launch,) = find(kernel, "stage.launch")
        self.teams, self.team = teams(kernel), 1  # of each op, and of the one being written
        self.threads: int = max(launch["team"], launch["warps"] * WARP)  # what `thread` counts up to

    def fresh(self, hint: str) -> str:
        """A new identifier. Of the user's text, only ASCII letters, digits and underscores reach the code."""
        name = stem = re.sub(r"^[^A-Za-z]+", "", re.sub(r"[^A-Za-z0-9]+", "_", hint))[:40] or "value"
        while self.taken[name]:
            self.taken[stem] += 1
            name = f"{stem}_{self.taken[stem]}"
        self.taken[name] += 1
        return name

    def __getitem__(self, value: Value) -> str:
        return self.names[value]

    def number(self, value: Value) -> str:
        """An integer scalar, as a plain number if it is constant."""
        known = constant_of(value)
        return self[value] if known is None else str(int(known))

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    @contextmanager
    def indented(self, header: str) -> Iterator[None]:
        """A body, whose names are free again after it."""
        self.line(header)
        self.depth, before, taken = self.depth + 1, len(self.lines), self.taken.copy()
        yield
        if all(line.lstrip().startswith("#") for line in self.lines[before:]):
            self.line("pass")
        self.depth, self.taken = self.depth - 1, taken

    def block(self, block: Block) -> None:
        for op in block.ops:
            if op in self.headings:
                self.line(self.headings[op])
            if op.name not in TRANSLATIONS:
                raise TileError(f"{op.name} is not an op of the hopper level", "lower the kernel first", op.location)
            self.team = self.teams.get(op, 1)
            TRANSLATIONS[op.name](self, op)

    def assign(self, hint: str | Value, expression: str) -> str:
        """A new variable. If it is called after a value, it stands for that from here on."""
        name = self.fresh(hint if isinstance(hint, str) else self.hints[hint])
        self.line(f"{name} = {expression}")
        self.names |= {} if isinstance(hint, str) else {hint: name}
        return name

    def define(self, value: Value, expression: str) -> None:
        """Names a pure expression, or keeps it to stand in its one use."""
        self.names[value], uses = expression, self.users[value]
        lone = len(uses) == 1 and self.homes[uses[0]] is self.homes[maker(value)]
        lone = lone and (not given_name(value) or uses[0].name == "tile.yield") and len(expression) <= _LONGEST_INLINED
        if not lone and not expression.isidentifier():
            self.assign(value, expression)

    def layout_of(self, value: Value) -> Layout:
        return value.tile.layout or Layout((Digit(self.team),), ())

    def is_scalar(self, value: Value) -> bool:
        """Whether a thread has only one element of a value, which is then a plain number, and quicker to compile."""
        return self.layout_of(value).register_count == 1

    def allocate(self, value: Value, fill: Number | None = None) -> str:
        """Registers for an op to fill, which stand for its result."""
        count, dtype = self.layout_of(value).register_count, value.dtype
        made = f"registers({count}, {kind(dtype)})" if fill is None else f"filled({count}, {literal(fill, dtype)})"
        name = self.assign(value, made)
        self.names[value] += "[0]" * self.is_scalar(value)
        return name

    def registers(self, value: Value) -> str:
        """A tile's registers, or one that holds a scalar."""
        return self.assign(self.hints[value], f"filled(1, {self[value]})") if self.is_scalar(value) else self[value]

    def take_over(self, value: Value, tied: Value) -> str:
        """The variable of a result that starts as an operand. `reuse_registers` has made sure that a tile is dead."""
        return self.assign(value, self[tied]) if self.is_scalar(value) else self.names.setdefault(value, self[tied])

    def compute(self, value: Value, element: Callable[[], str]) -> None:
        """Gives each element of a value by an expression."""
        result = "" if self.is_scalar(value) else self.allocate(value)
        with self.each_register(self.layout_of(value)):
            self.line(f"{result}[r] = {element()}") if result else self.assign(value, element())

    @contextmanager
    def unrolled(self, *bounds: int, counter: str = "r") -> Iterator[None]:
        """A body with branches stays a `for`: within a nested function, the DSL loses the variables that they use."""
        start, steps, margin = len(self.lines), ", ".join(map(str, bounds)), "    " * self.depth
        with self.indented(f"for {counter} in cutlass.range({steps}, unroll_full=True):"):
            yield
        if not any(_BRANCH.match(line) for line in self.lines[start + 1 :]):
            self.lines[start : start + 1] = f"{margin}@unrolled({steps})", f"{margin}def _({counter}):"

    @contextmanager
    def each_register(self, layout: Layout, step: int = 1) -> Iterator[str]:
        """Gives the register's number. A single register needs no loop."""
        count, self.layout = layout.register_count, layout
        with nullcontext() if count == 1 else self.unrolled(count) if step == 1 else self.unrolled(0, count, step):
            yield "0" if count == 1 else "r"
        self.layout = None

    def register_for(self, axes: Iterable[str]) -> str:
        """Within a loop over registers, the matching register of a tile that has only some of the axes."""
        assert self.layout is not None
        kept, stride, digits = set(axes), 1, []
        for digit in self.layout.registers:
            digits.append(Digit(digit.size, "kept", stride) if digit.axis in kept else Digit(digit.size))
            stride *= digit.size if digit.axis in kept else 1
        return place(Layout((), tuple(digits)).registers, "r", "kept", self.layout.register_count)

    def element(self, value: Value) -> str:
        """A scalar, or a tile's element within a loop over registers."""
        if value in self.elements or self.is_scalar(value):
            return self[value]
        return f"{self[value]}[{self.register_for(value.tile.axes)}]"

    def thread_place(self, layout: Layout, axis: str | None) -> str:
        return place(layout.threads, "thread", axis, self.threads)

    def register_place(self, axis: str | None) -> str:
        assert self.layout is not None
        return place(self.layout.registers, "r", axis, self.layout.register_count)

    def is_first_replica(self, layout: Layout) -> list[str]:
        """The conditions under which this thread is the first of those that hold its elements."""
        spare = [digit_of("thread", w, d.size, self.threads) for w, d in weighted(layout.threads) if d.axis is None]
        return [f"({digit} == 0)" for digit in spare]
