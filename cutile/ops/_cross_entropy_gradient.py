"""The backward pass of `linear_cross_entropy`. A derived one would keep all the logits' gradients, or add atomically.

It takes a part of the vocabulary at a time: one product gives the gradients of those logits, and two more pass them on.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

import cutile as ct
from cutile.ops._cross_entropy_kernels import K, T, V, logits, tiles

_MOST_WORDS, _LEAST_PARTS = 8192, 4


@ct.kernel(x=ct.read(T, K), weight=ct.read(V, K), labels=ct.read(T), loss=ct.read(T), log_total=ct.write(T))
def log_totals(x: ct.Operand, weight: ct.Operand, labels: ct.Operand, loss: ct.Operand, log_total: ct.Operand) -> None:
    """A loss is the log-sum-exp less the label's logit, so the forward pass need save nothing."""
    for block in ct.blocks({T: 8}):
        total = loss[block]
        for step in block.at({V: labels[block]}).walk({K: 512}):
            total += (x[step].astype(loss.dtype) * weight[step].astype(loss.dtype)).sum(K)
        log_total[block] = total


_ROWS = dict.fromkeys(["labels", "log_total", "d_loss"], ct.read(T))


@ct.kernel(x=ct.read(T, K), weight=ct.read(V, K), d_logits=ct.write(T, V), **_ROWS)
def logit_gradients(
    x: ct.Operand,
    weight: ct.Operand,
    labels: ct.Operand,
    log_total: ct.Operand,
    d_loss: ct.Operand,
    d_logits: ct.Operand,
    first: ct.Tile,
    ignored: ct.Tile,
) -> None:
    """`weight` holds the words from `first` on."""
    rows, columns, _ = tiles(x.dtype)
    for block in ct.blocks({T: rows, V: columns}):
        scores, label = logits(x, weight, block), labels[block]
        is_ignored, place = label == ignored, ct.clip(label - first, -1, ct.extent(V)).astype(ct.int32)
        chances = ct.exp(scores - ct.where(is_ignored, math.inf, log_total[block]))
        d_logits[block] = ct.where(block.index(V) == place, chances - 1, chances) * ct.where(
            is_ignored, 0, d_loss[block]
        )


def backward(
    given: Sequence[Any],
    wanted: Collection[str],
    x: Any,
    weight: Any,
    labels: Any,
    result: Any,
    ignore_index: int = -100,
    **others: Any,
) -> dict[str, Any]:
    tokens, words = labels.numel(), weight.shape[0]
    rows, labels, d_loss = x.reshape(tokens, x.shape[-1]), labels.reshape(tokens), given[0].reshape(tokens).contiguous()
    log_totals(rows, weight, labels, result.reshape(tokens), log_total := result.new_empty(tokens))
    size = min(max(math.ceil(words / (_LEAST_PARTS * 256)), 1) * 256, _MOST_WORDS)
    buffer, d_x = x.new_empty(tokens, size), None if words else x.new_zeros(x.shape)
    d_weight = weight.new_empty(weight.shape) if "weight" in wanted else None
    for first in range(0, words, size):
        part = weight[first : first + size]
        logit_gradients(
            rows, part, labels, log_total, d_loss, d_logits := buffer[:, : len(part)], first, int(ignore_index)
        )
        if d_weight is not None:
            ct.ops.matmul(d_logits.T, rows, out=d_weight[first : first + size])
        if "x" in wanted:
            d_x = ct.ops.matmul(d_logits, part, bias=d_x, out_dtype=x.dtype if first + size >= words else result.dtype)
    return {"x": None if d_x is None else d_x.view(x.shape), "weight": d_weight}
