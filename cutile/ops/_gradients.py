"""What the ops' gradients need. Most are derived from the kernel that the op launches, and need nothing here."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cutile.ops import _conv_gradient, _cross_entropy_gradient, _linear_gradient
from cutile.runtime.pytorch.autograd import is_recorded, record, record_into, unrecorded
from cutile.runtime.pytorch.rules import OP_GRADIENTS, Derived, OpGradient, Written, launch_of_op

_MOST_ROWS, _MOST_COLUMNS = 192, 256  # in a tile, all of which is saved
_SLACK = 1024


def _wide(x: Any) -> int:
    return max(int(x.element_size()), 4)


def _statistics(q: Any, *, q_ends: Any = None, **others: Any) -> Any:
    """A maximum and a total for each query."""
    sequences = q.shape[0] if q_ends is None else q_ends.shape[0] + 2
    return 2 * _wide(q) * (math.prod(q.shape[:-1]) + sequences * q.shape[1] * _MOST_ROWS) + _SLACK


def _sums(a: Any, b: Any, count: int) -> Any:
    rows, columns = (a.shape[-2] if a.ndim > 1 else 1), (b.shape[-1] if b.ndim > 1 else 1)
    batch = math.prod(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    return count * _wide(a) * batch * (rows + _MOST_ROWS) * (columns + _MOST_COLUMNS) + _SLACK


def _product(a: Any, b: Any, activation: str | None = None, **others: Any) -> Any:
    return _sums(a, b, 1) if activation else 0


OP_GRADIENTS.update(
    attention=OpGradient(room=_statistics, reads_result=True),
    attention_with_lse=OpGradient(room=_statistics, reads_result=True),
    conv2d=OpGradient(_conv_gradient.backward),
    linear_attention=OpGradient(_linear_gradient.backward),
    linear_cross_entropy=OpGradient(_cross_entropy_gradient.backward, reads_result=True),
    matmul=OpGradient(room=_product),
    gated_matmul=OpGradient(room=lambda a, gate, **others: _sums(a, gate, 2)),
    sample=OpGradient(is_zero=True),
)


def recorded(name: str, function: Callable[..., Any], named: dict[str, Any]) -> Any:
    """An eager call that autograd must see."""
    names, gradient = [*named], OP_GRADIENTS.get(name, OpGradient())
    if gradient.is_zero or not is_recorded(name, [*named.values()]):
        return unrecorded(lambda: function(**named))
    if (out := named.get("out")) is not None:
        if not (torch.is_tensor(out) and out.is_floating_point()):
            return function(**named)
        record_into(name, out, lambda **own: recorded(name, function, own), named | {"out": None})
        return out

    def run(arguments: Sequence[Any]) -> Any:
        return function(**dict(zip(names, arguments, strict=True)))

    rule = Written(gradient, names, run) if gradient.backward else Derived(functools.partial(launch_of_op, run))
    return record(name, rule, [*named.values()])
