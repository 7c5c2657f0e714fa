"""The kernels of `linear_cross_entropy`: one keeps a number of each tile of logits, and one merges those."""

from __future__ import annotations

import math

import cutile as ct
from cutile.ops._views import numbered_axes

T, V, K, J = ct.axes("T V K J")


def tiles(dtype: ct.DType) -> tuple[int, int, int]:
    """The tokens, the words and the depth of a product's tile."""
    return (128, 256, 64) if dtype.size == 2 else (64, 64, 16)


def logits(x: ct.Operand, weight: ct.Operand, block: ct.Region) -> ct.Tile:
    acc = ct.zeros(block.shape(T, V), x.dtype.arithmetic)
    for step in block.walk({K: tiles(x.dtype)[2]}):
        acc += ct.dot(x[step], weight[step], over=K)
    return acc


def summarise_logits(
    x: ct.Operand, weight: ct.Operand, labels: ct.Operand, parts: ct.Operand, picked: ct.Operand, *, batches: int
) -> None:
    """Keeps of each tile of logits their log-sum-exp, and the label's own, if it is among them."""
    rows, columns, _ = tiles(x.dtype)
    for block in ct.blocks({**dict.fromkeys(numbered_axes("B", batches), 1), T: rows, V: columns}):
        scores, label = logits(x, weight, block), labels[block]
        top = ct.maximum(scores.max(V), scores.dtype.limits[0])
        parts[block.at({J: block.start(V) // columns})] = top + ct.log(ct.exp(scores - top).sum(V))
        is_here = (block.start(V) <= label) & (label < block.end(V))
        place = (label - block.start(V)).astype(ct.int32)
        own = ct.where(ct.arange(V, columns) == place, scores.pad(0), 0).sum(V)
        picked[block.at({T: ct.where(is_here, block.index(T), -1)})] = own


def losses(
    labels: ct.Operand,
    parts: ct.Operand,
    picked: ct.Operand,
    loss: ct.Operand,
    words: ct.Tile,
    ignored: ct.Tile,
    *,
    batches: int,
) -> None:
    for block in ct.blocks({**dict.fromkeys(numbered_axes("B", batches), 1), T: 32}):
        top, total = ct.full(block.shape(T), loss.dtype.limits[0], loss.dtype), ct.zeros(block.shape(T), loss.dtype)
        for step in block.walk({J: 128}):
            new_top = ct.maximum(top, parts[step].max(J))
            total = total * ct.exp(top - new_top) + ct.exp(parts[step] - new_top).sum(J)
            top = new_top
        label = labels[block]
        found = ct.where((label >= 0) & (label < words), top - picked[block] + ct.log(total), math.nan)
        loss[block] = ct.where(label == ignored, 0, found)
