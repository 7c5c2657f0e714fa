"""Keeps NumPy's BLAS to one thread. Tiles gain nothing from more, and lose manyfold when the cores are busy."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_lock = threading.Lock()
_limits: list[Any] = []  # one for each simulation under way; only the first knows what to restore


def product_in_order(x: Any, y: Any) -> Any:
    """`x @ y` without BLAS, whose rounding of a row depends on its place among the others."""
    return functools.reduce(operator.iadd, (x[..., k, None] * y[..., None, k, :] for k in range(x.shape[-1])))


@functools.cache
def _pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so it lasts until the last of the simulations that overlap has ended."""
    with _lock:
        _limits.append(_pools().limit(limits=1))
    try:
        yield
    finally:
        with _lock:
            _limits.pop().restore_original_limits()
