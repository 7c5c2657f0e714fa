"""How many steps a `ct.range` takes at most, as a function of a call's scalars and extents."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cutile.gradients.space import Space
from cutile.grammar.dialects import DECLARATIONS
from cutile.grammar.nodes import Value
from cutile.lowering.analysis.ir import made_by
from cutile.lowering.analysis.uses import ancestry

Limit = Callable[[Mapping[Any, Any]], int]  # given each extent by its axis, and each scalar as `("scalar", name)`


def limit_of(space: Space, stop: Value) -> Limit | None:
    """A bound on an integer, unless that depends on what the kernel loads or on where it is."""
    if all(_is_known(space, x) for x in ancestry([stop])):
        return lambda call: max(int(_evaluated(stop, call)), 1)
    op = made_by(stop, "math.min", "math.cast")
    return next(filter(None, (limit_of(space, x) for x in op.operands)), None) if op else None


def _is_known(space: Space, value: Value) -> bool:
    if value.source is None:
        return value in space.shared.values() and value not in space.access
    return value.source.name in ("tile.extent", "tile.full") or value.source.name.startswith("math.")


def _evaluated(value: Value, call: Mapping[Any, Any]) -> Any:
    op = value.source
    if op is None or op.name == "tile.extent":
        return np.asarray(call[op["axis"] if op else ("scalar", value.name)], value.dtype.numpy)
    meaning = DECLARATIONS[op.name].meaning
    assert meaning is not None
    with np.errstate(all="ignore"):
        return meaning(op, *(_evaluated(x, call) for x in op.operands))
