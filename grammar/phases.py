"""The phases of lowering, the ops that each allows, and how far a kernel has come through them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from cutile.grammar.declare import PHASES, Declaration, Phase
from cutile.grammar.dialects import DECLARATIONS
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op
from cutile.grammar.types import ValueType

UNRECORDED = "unrecorded"  # stands for the last pass in a format 1 file, which does not name it


def phase_of(kernel: Op) -> Phase:
    """The last phase that a kernel has reached. Its attribute `after` names any pass that has run since."""
    phase: Phase = kernel.get("phase", "tile")
    return phase


def is_lowered(kernel: Op) -> bool:
    """Whether passes have run, which may have built the kernel's stated facts into its ops."""
    return phase_of(kernel) != "tile" or "after" in kernel.attributes


@contextmanager
def blaming_edits(kernel: Op, doing: str) -> Iterator[None]:
    """Any crash on a traced kernel is our fault. A lowered one may have been edited to break an unverified rule."""
    try:
        yield
    except Exception as error:
        if isinstance(error, TileError | OSError) or not is_lowered(kernel):
            raise
        raise misfit(kernel, doing, error) from error


def misfit(op: Op, doing: str, error: Exception) -> TileError:
    message = f"{op.name} cannot be {doing} as it stands ({type(error).__name__}: {error})"
    return TileError(message, "undo any edit to the lowered kernel; if there is none, report this", op.location)


def is_legal(op: Declaration, phase: Phase, partway: bool = False) -> bool:
    """Whether an op may stand in a phase or, if `partway`, between that phase and the next."""
    reached = PHASES.index(phase)
    return PHASES.index(op.since) <= reached + partway and (op.until is None or reached < PHASES.index(op.until))


def check_phase(kernel: Op) -> None:
    phase, partway = phase_of(kernel), "after" in kernel.attributes
    for op in kernel.body.walk():
        declaration = DECLARATIONS[op.name]
        if not is_legal(declaration, phase, partway):
            is_early = PHASES.index(declaration.since) > PHASES.index(phase)
            why = f"comes with the phase {declaration.since}" if is_early else f"is gone by {declaration.until}"
            fix = "use the ops of the kernel's phase, which docs/ops.md lists, or correct its `phase`"
            raise TileError(f"this kernel is in the phase {phase}, and {op.name} {why}", fix, op.location)
        for value in op.results if phase in ("layout", "hopper") else ():
            if isinstance(value.type, ValueType) and value.type.shape and value.type.layout is None:
                message = f"{value.name or 'a tile'} has no layout, which every tile has in the phase {phase}"
                raise TileError(message, "give it that of a tile that it meets", op.location)
    launches = [op for op in kernel.body.walk() if op.name == "stage.launch"]
    if PHASES.index(phase) >= PHASES.index("stage") and (launches != kernel.body.ops[-1:] or not launches):
        raise TileError(f"a kernel in the phase {phase} ends in its one stage.launch", "add it, or move it there")
    if phase == "hopper" and "shared" not in launches[0].attributes:
        raise TileError("this launch does not say how much shared memory it has", "add `shared`", launches[0].location)
