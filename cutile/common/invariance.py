"""The mode in which an op's result for one request does not depend on the rest of its batch."""

from __future__ import annotations

import threading


class _Mode(threading.local):
    """Not a context variable, as `torch.compile` can follow and guard only this."""

    is_invariant = False


mode = _Mode()


class batch_invariant:
    """Within `with ct.batch_invariant():`, each op gives a request the same bits in any batch. It is per thread."""

    def __enter__(self) -> None:
        self.before, mode.is_invariant = mode.is_invariant, True

    def __exit__(self, *exception: object) -> None:
        mode.is_invariant = self.before
