"""The backward pass of `linear_attention`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import cutile as ct
from cutile.runtime.pytorch.rules import derived


def backward(given: Sequence[Any], wanted: Collection[str], **named: Any) -> dict[str, Any]:
    named.pop("invariant", None)
    with ct.batch_invariant():  # under which the op is one launch
        return derived(ct.ops.linear_attention, named, wanted, given)
