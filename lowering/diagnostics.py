"""How passes tell the user what they chose, and why they refuse a schedule."""

from __future__ import annotations

from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op


def note(kernel: Op, text: str) -> None:
    """Records a choice and its reason among the kernel's attributes."""
    if text not in kernel.get("notes", ()):
        kernel.attributes["notes"] = (*kernel.get("notes", ()), text)


def refusal(kernel: Op, field: str, reason: str, fix: str = "", at: Op | None = None) -> TileError:
    """The error for a field of the schedule, or of the walk `at`, that is set and cannot apply."""
    owner = at if at and at.get(field, kernel.get(field)) != kernel.get(field) else kernel
    message = f"the {'schedule' if owner is kernel else 'walk'} sets {field}={owner[field]!r}, but {reason}"
    return TileError(message, fix or f"leave {field} unset", (at or kernel).location)


def walk_name(loop: Op) -> str:
    return f"the walk at line {loop.location.line}" if loop.location else "a walk"
