"""Runs blocks of ops. An op's handler says what it does; a pure op needs none, as it has a declared meaning."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from types import GeneratorType
from typing import Any, TypeVar

from cutile.grammar.declare import Axes
from cutile.grammar.dialects import DECLARATIONS
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Block, Op, Value

Results = Sequence[Any]
Running = Generator[Any, None, Results]
Handler = Callable[..., Results | Running]
SomeHandler = TypeVar("SomeHandler", bound=Handler)

HANDLERS: dict[str, Handler] = {}


def handles(name: str) -> Callable[[SomeHandler], SomeHandler]:
    """Registers `handler(interpreter, op, *operands)`, which returns the op's results.

    A handler that runs a body or waits is a generator. What it yields goes to whoever drives the interpreter, so
    several interpreters can take turns as coroutines.
    """

    def register(handler: SomeHandler) -> SomeHandler:
        HANDLERS[name] = handler
        return handler

    return register


@dataclass
class Interpreter:
    """One thread of control. A tile or a scalar is an array that nobody writes to, with dimensions in axis order."""

    axes: Axes
    extents: Mapping[str, int]
    values: dict[Value, Any] = field(default_factory=dict)

    def run(self, block: Block, arguments: Sequence[Any] = ()) -> Running:
        """Runs a block, and returns what it yields."""
        values = self.values
        values.update(zip(block.arguments, arguments, strict=True))
        for op in block.ops:
            results = HANDLERS.get(op.name, _by_meaning)(self, op, *[values[operand] for operand in op.operands])
            if isinstance(results, GeneratorType):
                results = yield from results
            values.update(zip(op.results, results, strict=True))
        return [values[value] for value in block.yielded]


def _by_meaning(interpreter: Interpreter, op: Op, *operands: Any) -> Results:
    meaning = DECLARATIONS[op.name].meaning
    if meaning is None:
        raise TileError(
            f"the simulator cannot run {op.name}", "simulate the kernel at the tile level, before lowering", op.location
        )
    return [meaning(op, *operands)]
