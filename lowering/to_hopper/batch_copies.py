"""Says how many pieces of a box each thread has in flight at once, where a copy leaves that open.

hopper.copy (buffer, t, i) [vector: 8, by: sync]      ->      hopper.copy (buffer, t, i) [vector: 8, by: sync, batch: 4]
"""

from __future__ import annotations

from cutile.grammar.nodes import Op
from cutile.lowering.analysis.ir import find

_WORDS_IN_FLIGHT = 16  # of a thread's registers; twice as many where no tests of bounds take registers too
_BATCHES = {"async": 8, "transpose": 2}


def batch_copies(kernel: Op) -> Op:
    for op in find(kernel, "hopper.copy"):
        words = _WORDS_IN_FLIGHT * (1 if op.get("checked", True) else 2)
        pieces = words // max(op["vector"] * op.operands[0].dtype.size // 4, 1)
        op.attributes.setdefault("batch", _BATCHES.get(op["by"], pieces))
    return kernel
