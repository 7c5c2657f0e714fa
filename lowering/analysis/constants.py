"""The elements of a tile that is computed from constants and places alone."""

from __future__ import annotations

import numpy as np

from cutile.grammar.declare import DECLARATIONS
from cutile.grammar.dtypes import Array
from cutile.grammar.nodes import Value
from cutile.lowering.analysis.ir import has_trait

_DEEPEST = 12


def known_elements(value: Value, depth: int = _DEEPEST) -> Array | None:
    op, arrays = value.source, []
    if op is None or not depth or not (has_trait(op, "generator") or op.name.startswith("math.")):
        return None
    for operand in op.operands:
        if (array := known_elements(operand, depth - 1)) is None:
            return None
        arrays.append(array)
    with np.errstate(all="ignore"):
        return DECLARATIONS[op.name].evaluate(op, *arrays)[0]
