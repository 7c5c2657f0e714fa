"""Brings a kernel that was stored in an earlier format into the present one."""

from __future__ import annotations

from dataclasses import fields

from cutile.grammar.declare import PHASES
from cutile.grammar.dialects import DECLARATIONS
from cutile.grammar.nodes import Op
from cutile.grammar.phases import UNRECORDED, is_legal
from cutile.grammar.schedule import ResolvedSchedule
from cutile.grammar.validity import check_fields


def from_format_1(kernel: Op) -> None:
    """Format 1 did not record the phase, and wrote the compiler's choices over the user's schedule."""
    ops = [DECLARATIONS[op.name] for op in kernel.body.walk()]
    if any(op.name == "tile.level" for op in ops) or all(is_legal(op, "tile") for op in ops):
        return
    phase = "hopper" if "shared" in kernel.body.ops[-1].attributes else "stage"
    if all(is_legal(op, phase) for op in ops):  # type: ignore[arg-type]
        kernel.attributes["phase"] = phase
    else:
        reached = max(PHASES.index(op.since) for op in ops)
        kernel.attributes |= {"phase": PHASES[reached - 1], "after": UNRECORDED}
    chosen = {field.name: kernel[field.name] for field in fields(ResolvedSchedule) if field.name in kernel.attributes}
    check_fields(ResolvedSchedule, chosen := chosen | {"cluster": tuple(kernel.get("cluster", {}).items())})
    kernel.attributes["resolved"] = ResolvedSchedule(**chosen)
