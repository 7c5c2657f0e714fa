"""The winners of earlier tunings: one JSON file in the cache's folder, which is replaced whole."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from cutile.runtime import cache

_MOST_RECORDS = 4096


def _read() -> dict[str, Any]:
    """A file that is missing or damaged costs only a tuning."""
    try:
        records = json.loads((cache.directory() / cache.TUNINGS).read_bytes())
    except (OSError, ValueError):
        return {}
    return records if isinstance(records, dict) else {}


def winner(key: str) -> object:
    record = _read().get(key)
    return record.get("winner") if isinstance(record, dict) else None


@contextmanager
def turn() -> Iterator[None]:
    """Lets one process tune at a time, so that ranks agree on a winner and none disturbs another's timing."""
    with ExitStack() as held:
        with suppress(OSError):  # the cache may be read-only
            held.enter_context(cache.locked(cache.directory(), "tuning"))
        yield


def save(key: str, record: dict[str, Any]) -> None:
    """Adds a record, during this process's `turn`. Beyond the limit, the oldest go."""
    kept = [item for item in _read().items() if item[0] != key][1 - _MOST_RECORDS :]
    try:
        cache.write(cache.directory() / cache.TUNINGS, json.dumps(dict(kept) | {key: record}, indent=1).encode())
    except OSError as error:
        cache.log.warning("cannot write to the cache (%s), so this tuning is kept only until this process ends", error)
