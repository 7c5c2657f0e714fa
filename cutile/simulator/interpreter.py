"""Runs blocks of ops. An op's handler says what it does; a pure op needs none, as it has a declared meaning."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import GeneratorType
from typing import Any, TypeVar

from cutile.common.invariance import mode
from cutile.grammar.declare import Axes
from cutile.grammar.dialects import DECLARATIONS
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Block, Op, Value
from cutile.simulator.blas import product_in_order

Results = Sequence[Any]
Running = Generator[Any, None, Results]
Handler = Callable[..., Results | Running]
SomeHandler = TypeVar("SomeHandler", bound=Handler)

HANDLERS: dict[str, Handler] = {}


def handles(*names: str, table: dict[str, Handler] = HANDLERS) -> Callable[[SomeHandler], SomeHandler]:
    """Registers `handler(interpreter, op, *operands)`, which returns the op's results.

    A handler that runs a body or waits is a generator. What it yields goes to whoever drives the interpreter, so
    several interpreters can take turns as coroutines.
    """

    def register(handler: SomeHandler) -> SomeHandler:
        table.update(dict.fromkeys(names, handler))
        return handler

    return register


@dataclass
class Machine:
    """What is simulated beyond the kernel. Few `processors` make small inputs wrap a persistent loop.

    `seed` orders the warps and the copies. If there is a `log`, only the first cluster runs, and its warps fill that.
    `reached` gathers the ops that some warp has run.
    """

    seed: int = 0
    processors: int = 4
    log: dict[Any, list[Any]] | None = None
    reached: set[Op] = field(default_factory=set)


@dataclass(eq=False)
class Interpreter:
    """One thread of control. A tile or a scalar is an array that nobody writes to, with dimensions in axis order."""

    axes: Axes
    extents: Mapping[str, int]
    machine: Machine
    values: dict[Value, Any] = field(default_factory=dict)

    def run(self, block: Block, arguments: Sequence[Any] = ()) -> Running:
        """Runs a block, and returns what it yields."""
        values = self.values
        self.define(block.arguments, arguments)
        for op in block.ops:
            results = self.execute(op, [values[operand] for operand in op.operands])
            if isinstance(results, GeneratorType):
                results = yield from results
            if op.results:
                self.define(op.results, results)
        return [values[value] for value in block.yielded]

    def finish(self, block: Block, arguments: Sequence[Any] = ()) -> Results:
        """Runs a block to its end, with no other interpreter to take turns with."""
        deque(self.run(block, arguments), maxlen=0)
        return [self.values[value] for value in block.yielded]

    def define(self, names: Sequence[Value], results: Iterable[Any]) -> None:
        self.values.update(zip(names, results, strict=True))

    def execute(self, op: Op, operands: list[Any]) -> Results | Running:
        return HANDLERS.get(op.name, by_meaning)(self, op, *operands)


def by_meaning(interpreter: Interpreter, op: Op, *operands: Any) -> Results:
    declaration = DECLARATIONS[op.name]
    if declaration.meaning is None:
        raise TileError(f"the simulator cannot run {op.name} here", "move it into the stage.launch", op.location)
    if op.name == "tile.dot" and mode.is_invariant:
        return [declaration.meaning(op, *operands, multiply=product_in_order)]
    return declaration.evaluate(op, *operands)
