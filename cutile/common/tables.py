"""Tables and queues that threads share without a lock."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


def remember(table: dict[Key, Item], key: Key, item: Item, most: int = 4096) -> Item:
    """Adds to a table that starts afresh when it is full."""
    if len(table) >= most:
        table.clear()
    table[key] = item
    return item


def taken(queue: deque[Item]) -> Iterator[Item]:
    """Takes items until none is left. Each goes to one thread."""
    with suppress(IndexError):
        while True:
            yield queue.popleft()
