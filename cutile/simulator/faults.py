"""What the simulator raises when a kernel races, or a lowered one breaks a rule of the hardware."""

from __future__ import annotations

from typing import Literal

from cutile.grammar.errors import Location, TileError
from cutile.grammar.nodes import Op

Kind = Literal[
    "race",
    "deadlock",
    "missing fence",
    "missing wait",
    "wrong count",
    "out of bounds",
    "early exit",
    "wrong result",
]

# What the ops of a file that was edited by hand can raise, if they break a rule that the verifier does not know.
MISFITS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    MemoryError,
    RuntimeError,
    StopIteration,
    TypeError,
    ValueError,
)


class Fault(TileError):
    """A fault in a kernel. Its message starts with its `kind`."""

    def __init__(self, kind: Kind, message: str, fix: str, location: Location | None = None) -> None:
        super().__init__(f"{kind}: {message}", fix, location)
        self.kind, self.args = kind, (kind, message, fix, location)


def misfit(op: Op, doing: str, error: Exception) -> TileError:
    message = f"{op.name} cannot be {doing} as it stands ({type(error).__name__}: {error})"
    return TileError(message, "undo any edit to the lowered kernel; if there is none, report this", op.location)


def cited(op: Op) -> str:
    return f"{op.name} at {op.location}" if op.location else op.name
