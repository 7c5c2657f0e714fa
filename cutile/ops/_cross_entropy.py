"""A linear layer and the cross-entropy of its logits, which are never whole in memory."""

from __future__ import annotations

from typing import Any

import cutile as ct
from cutile.ops._checks import FLOATS, INDICES, require_all, require_dtype, require_number, shapes_of
from cutile.ops._cross_entropy_kernels import J, K, T, V, losses, summarise_logits, tiles
from cutile.ops._library import library_op
from cutile.ops._plans import Plan, Planner, made, new_array, specialise
from cutile.ops._views import Dim, as_rows, merge, numbered_axes, view
from cutile.runtime.arrays.memory import ArrayInfo


def _plan(x: ArrayInfo, weight: ArrayInfo, labels: ArrayInfo, ignore_index: Any) -> list[Plan]:
    require_dtype("x", x, FLOATS)
    require_dtype("weight", weight, (x.dtype,))
    require_dtype("labels", labels, INDICES)
    require_number("ignore_index", ignore_index, "a whole number", lambda n: n.is_integer() and abs(n) < 2**63)
    rules = {
        "pass [..., K] and [vocabulary, K]": len(weight.shape) == 2 and x.shape[-1:] == weight.shape[1:],
        "give labels the shape of x without its last dimension": labels.shape == x.shape[:-1],
    }
    require_all(shapes_of(x=x, weight=weight, labels=labels), rules)
    loss = new_array(x, labels.shape, x.dtype.arithmetic)
    dims = merge(labels.shape, [x.strides[:-1], labels.strides, loss.strides]) or [Dim(1, (0, 0, 0))]
    (rows,), outer = as_rows(dims, x), numbered_axes("B", len(dims) - 1)
    tags, results = (view(info, [(dim.extent, dim.strides[i]) for dim in dims]) for i, info in ((1, labels), (2, loss)))
    count = -(-weight.shape[0] // tiles(x.dtype)[1])
    parts, picked = (new_array(x, (*tags.shape[:-1], *own, tags.shape[-1]), loss.dtype) for own in ([count], []))
    specs = {"x": ct.read(*outer, T, K), "weight": ct.read(V, K), "labels": ct.read(*outer, T)}
    first = specs | {"parts": ct.write(*outer, J, T), "picked": ct.write(*outer, T)}
    second = {"parts": ct.read(*outer, J, T), "loss": ct.write(*outer, T)} | dict.fromkeys(
        ["labels", "picked"], specs["labels"]
    )
    summary, scalars = [made(parts), made(picked)], [weight.shape[0], int(ignore_index)]
    return [
        Plan(
            specialise(summarise_logits, first, batches=len(outer)),
            [x, weight, labels, parts, picked],
            [rows, weight, tags, parts, picked],
        ),
        Plan(
            specialise(losses, second, batches=len(outer)), [labels, *summary, loss], [tags, *summary, results], scalars
        ),
    ]


_LOSSES = Planner(_plan, ["x", "weight", "labels"])


@library_op
def linear_cross_entropy(x: Any, weight: Any, labels: Any, *, ignore_index: int = -100) -> Any:
    """Each token's cross-entropy, in float32, for the logits `x @ weightᵀ` of `[..., K]` and `[vocabulary, K]`.

    A token whose label is `ignore_index` has a loss of 0, and one whose label is outside the vocabulary has NaN.
    """
    first, second = _LOSSES.find((x, weight, labels), ignore_index)
    *_, parts, picked = first.run(x, weight, labels, None, None)
    return second.run(labels, parts, picked, None)[-1]
