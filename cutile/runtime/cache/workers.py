"""Compiles many kernels at once. The DSL takes one at a time, so each worker is a process that runs this module.

Workers are new interpreters: a fork would inherit the driver, and `multiprocessing` would run the user's script.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue

from cutile.common.shelter import sheltered
from cutile.common.tables import taken
from cutile.runtime import cache
from cutile.runtime.cache.binary import Binary

_MOST_WORKERS = 8

Job = tuple[str, str]  # a kernel's name and its emitted source


def compile_all(jobs: Sequence[Job]) -> Iterator[tuple[Job, Binary]]:
    """Each distinct job's binary, as it becomes ready."""
    distinct = list(dict.fromkeys(jobs))
    waiting = deque(job for job in distinct if not cache.path_of(*job).exists())
    workers = min(len(waiting), len(os.sched_getaffinity(0)), _MOST_WORKERS)
    done: SimpleQueue[Job] = SimpleQueue()
    for job in distinct:
        if workers < 2 or job not in waiting:
            done.put(job)
    with ThreadPoolExecutor(_MOST_WORKERS) as pool:
        try:
            for _ in range(workers if workers > 1 else 0):
                pool.submit(_feed, waiting, done)
            for _ in distinct:
                job = done.get()
                yield job, cache.fetch(*job)[1]  # this compiles here if no worker has, and so reports any error
        finally:
            waiting.clear()


def _start() -> subprocess.Popen[bytes]:
    command, environment = [sys.executable, "-m", __name__], os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment)


def _feed(waiting: deque[Job], done: SimpleQueue[Job]) -> None:
    """Hands jobs to one worker until none is left. If it fails or dies, its jobs are passed on undone."""
    with suppress(OSError), sheltered(_start) as worker:
        assert worker.stdin and worker.stdout
        for job in taken(waiting):
            try:
                pickle.dump(job, worker.stdin)
                worker.stdin.flush()
                worker.stdout.read(1)
            finally:
                done.put(job)
        worker.kill()  # closing its input would not end it, if a fork has copied the pipe
    for job in taken(waiting):
        done.put(job)


def _serve() -> None:
    replies = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever the DSL prints is no reply
    with suppress(EOFError):
        while True:
            cache.fetch(*pickle.load(sys.stdin.buffer))
            os.write(replies, b".")


if __name__ == "__main__":
    _serve()
