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


class Fault(TileError):
    """A fault in a kernel. Its message starts with its `kind`."""

    def __init__(self, kind: Kind, message: str, fix: str, location: Location | None = None) -> None:
        super().__init__(f"{kind}: {message}", fix, location)
        self.kind, self.args = kind, (kind, message, fix, location)


def cited(op: Op) -> str:
    return f"{op.name} at {op.location}" if op.location else op.name
