"""Runs work that must not be left half done, out of reach of Ctrl-C and of forks.

The DSL aborts the process when an exception crosses its C++ frames. An import that is cut short cannot always be made
again, and one that is under way at a fork never ends in the child.
"""

from __future__ import annotations

import _thread
import atexit
import concurrent.futures.thread  # noqa: F401  (the DSL needs a lock that its fork hook takes, so ours must run first)
import functools
import importlib
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from cutile.common.tracebacks import Result

_busy = threading.RLock()


def _wait() -> None:
    with _busy:
        pass


os.register_at_fork(before=_busy.acquire, after_in_parent=_busy.release, after_in_child=_busy.release)
atexit.register(_wait)


def sheltered(work: Callable[[], Result]) -> Result:
    """Runs one piece of work at a time. A fork or an exit waits for it, and Ctrl-C leaves it to finish unattended."""
    main = threading.main_thread()
    if threading.get_ident() != main.ident or not main.is_alive():  # only it gets signals; at exit no thread starts
        with _busy:
            return work()
    outcome: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def run() -> None:
        try:
            outcome.put((sheltered(work), None))
        except BaseException as error:
            outcome.put((None, error))

    _thread.start_new_thread(run, ())  # `Thread.start` and `join` can themselves be left half done
    result, error = outcome.get()
    if error is not None:
        raise error
    return result  # type: ignore[no-any-return]


@functools.cache
def imported(module: str) -> Any:
    """A module that is too slow to import before it is needed."""
    return sheltered(lambda: importlib.import_module(module))
