"""Pointwise ops that a user declares. The IR holds their PTX, and their NumPy meanings stay in the process."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from cutile.grammar.declare import Axes, declare
from cutile.grammar.dialects.pointwise import ELEMENTWISE, broadcast_operands, broadcast_result
from cutile.grammar.dtypes import Array, DType
from cutile.grammar.errors import TileError, counted, shorten
from cutile.grammar.nodes import Op
from cutile.grammar.types import Type

MEANINGS: dict[Hashable, Callable[..., Any]] = {}  # by name, PTX, and the types of the inputs and of the outputs


def check_ptx(code: str, inputs: Sequence[DType], outputs: Sequence[DType]) -> None:
    """LLVM ends the process at an operand that it cannot place, so those are looked for here."""
    if not inputs or not outputs:
        raise TileError("a pointwise op needs an input and an output", "give the type of each")
    for dtype in (*inputs, *outputs):
        if dtype.size < 2:
            raise TileError(f"PTX has no register for {dtype}", "use a type of 16 bits or more, and cast or bitcast")
    if not re.fullmatch(r"[ -~\t\n]*", code):
        raise TileError(f"the PTX {shorten(ascii(code))} is not plain ASCII", "remove the other characters")
    if not re.sub(r"//.*", "", code).rstrip().endswith((";", "}")):
        raise TileError("the PTX does not end in a semicolon or a brace", "end each instruction with a semicolon")
    known = [f"${number}" for number in range(len(outputs) + len(inputs))]
    used = re.findall(r"\$\w*", code)
    fix = (
        f"write the outputs as {', '.join(known[: len(outputs)])} and the inputs as {', '.join(known[len(outputs) :])}"
    )
    for name in used:
        if name not in known:
            raise TileError(f"the PTX has {shorten(name)}, which is none of its operands", fix)
    for name in known[: len(outputs)]:
        if name not in used:
            raise TileError(f"the PTX never sets {name}", fix)


_ATTRIBUTES = {"name": str, "code": str, "outputs": tuple[DType, ...], "output?": int}


@declare("tile.inline_ptx", "inputs*", _ATTRIBUTES, traits=ELEMENTWISE)
def inline_ptx(op: Op, axes: Axes) -> list[Type]:
    """One `output`, by default the first, of some PTX on each element. `$0` and so on are its outputs, then its inputs.

    To simulate it, the process must have declared an op of the same name, code and types with `ct.pointwise`.
    """
    check_ptx(op["code"], [x.tile.dtype for x in op.operands], op["outputs"])
    if not 0 <= op.get("output", 0) < len(op["outputs"]):
        raise TileError(f"{op['name']} has no output {op['output']}", "count them from 0")
    return broadcast_result(op, op["outputs"][op.get("output", 0)])


@inline_ptx.means
def _inline_ptx(op: Op, *arrays: Array) -> Array:
    name, outputs = op["name"], op["outputs"]
    meaning = MEANINGS.get((name, op["code"], tuple(x.dtype for x in op.operands), outputs))
    if meaning is None:
        message = f"{name} cannot be simulated, as nothing has declared its NumPy meaning for this PTX and these types"
        raise TileError(message, "import the module that declares it with ct.pointwise, or run on a GPU", op.location)
    operands = broadcast_operands(op, arrays)
    shape = np.broadcast_shapes(*(np.shape(x) for x in operands))
    found = meaning(*(np.broadcast_to(x, shape).ravel().copy() for x in operands))
    results = [np.asarray(x) for x in (found if isinstance(found, tuple) else [found])]
    if len(results) != len(outputs) or any(x.shape != (int(np.prod(shape)),) for x in results):
        message = f"the NumPy meaning of {name} does not give {counted(len(outputs), 'array')} like its arguments"
        raise TileError(message, "compute on each element, and return a tuple for several outputs", op.location)
    return np.reshape(results[op.get("output", 0)].astype(op.result.dtype.numpy), shape)
