"""Evaluates the scalars that decide how often things run, for many of a call's tiles at once."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from cutile.grammar.dialects.pointwise import POINTWISE
from cutile.grammar.dialects.stage import Access
from cutile.grammar.nodes import Value
from cutile.lowering.analysis.ir import is_tile

Numbers = Any  # a number or an array of them, or None if it depends on data that is not at hand


class Scalars:
    """`known` starts with the blocks' arguments, among which may be arrays. A split walk counts as whole."""

    def __init__(self, extents: Mapping[str, int], known: Mapping[Value, Numbers]) -> None:
        self.extents, self.known = extents, dict(known)

    def __getitem__(self, value: Value) -> Numbers:
        pending = [value]
        while pending:  # a chain of scalars may be too long for recursion
            top = pending.pop()
            op = None if top in self.known or is_tile(top.type) else top.source
            if missing := [x for x in (op.operands if op and not op.bodies else ()) if x not in self.known]:
                pending += [top, *missing]
            elif top not in self.known:
                self.known[top] = self._evaluate(top)
        return self.known[value]

    def _evaluate(self, value: Value) -> Numbers:
        op = value.source
        if op is None or is_tile(value.type):
            return None
        if op.name == "tile.full":
            return op["value"]
        if op.name == "tile.extent":
            return self.extents[op["axis"]]
        if op.name == "stage.share":  # the first step, the stop, the part, the parts, and two slot numbers
            return (0, self[op.operands[0]], 0, 1, 0, 1)[op.results.index(value)]
        if op.name == "stage.load" and value.dtype.is_integer:
            return self._loaded(Access.of(op))
        dialect, _, name = op.name.partition(".")
        if dialect != "math" or value.dtype.kind not in ("int", "bool"):
            return None
        operands = [self[operand] for operand in op.operands]
        if any(operand is None for operand in operands):
            return None
        if name in ("popcount", "clz", "bit_reverse", "mulhi"):  # which depend on the width
            return POINTWISE[name].numpy(*(np.asarray(x).astype(value.dtype.numpy) for x in operands)).astype(np.int64)
        if name in POINTWISE:
            return POINTWISE[name].numpy(*operands)
        return np.where(*operands) if name == "where" else np.asarray(operands[0]).astype(np.int64)

    def _loaded(self, access: Access) -> Numbers:
        array, places = self[access.tensor], [self[index] for index in access.indices]
        if array is None or not array.size or any(place is None for place in places):
            return None
        nearest = [np.clip(place, 0, length - 1) for place, length in zip(places, array.shape, strict=True)]
        inside = math.prod(place == near for place, near in zip(places, nearest, strict=True))
        return array[tuple(nearest)].astype(np.int64) * inside
