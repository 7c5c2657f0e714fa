"""How many registers a kernel's threads have, and how many its tiles take."""

from __future__ import annotations

import math

from cutile.grammar.nodes import Op
from cutile.grammar.types import ValueType
from cutile.lowering.rewrite import ancestry, enclosing, find, inner_scope, is_tile
from cutile.lowering.target import WARPGROUP

# By the number of consumers, the registers of a consumer and of a producer that only issues TMA, or that does more.
REGISTERS = {2: ((240, 24), (216, 72)), 3: ((160, 32), (152, 56)), 4: ((112, 32), (104, 64))}
_MOST_REGISTERS = 255
_ONE_BLOCK_TILE = 16384
EXCHANGES = ("stage.window", "stage.convert", "tile.cumsum")  # which may go through shared memory


def register_split(kernel: Op) -> tuple[int, int] | None:
    """What `setmaxnreg` gives each consumer and each producer thread, if the even share is too little."""
    splits = REGISTERS.get(kernel["warpgroups"]) if kernel["producer"] else None
    sources = find(kernel, "stage.source", "stage.computed")
    return splits and splits[any(source.get("delivery") != "tma" or "piece" in source.attributes for source in sources)]


def consumer_registers(kernel: Op) -> int:
    split = register_split(kernel)
    return split[0] if split else min(_MOST_REGISTERS, 65536 // (WARPGROUP * int(kernel["warpgroups"])))


def registers_of(type: ValueType, warpgroups: int) -> int:
    return type.count * type.dtype.size // (4 * WARPGROUP * warpgroups)


def largest_tile(kernel: Op) -> int:
    """Of those that a whole block holds in its registers."""
    paths, sources = enclosing(kernel), ancestry(source.result for source in find(kernel, "stage.computed"))
    own = [
        value for op, path in paths.items() if len(path) > 1 and inner_scope(path) == "block" for value in op.results
    ]
    return max((value.tile.count for value in own if is_tile(value.type) and value not in sources), default=1)


def blocks_per_tile(kernel: Op) -> int:
    """A tile too large for one block's registers, whose threads only meet to reduce it, is spread over a cluster."""
    busy = find(kernel, "stage.mma", "stage.ring", "stage.scratch", "stage.share", "tile.print", *EXCHANGES)
    plain = len(find(kernel, "stage.level")) == 1 and kernel.get("spread", "one_each") == "one_each"
    if busy or not plain or not find(kernel, "tile.reduce"):
        return 1
    return min(16, power_of_two(largest_tile(kernel) / _ONE_BLOCK_TILE))


def resident_blocks(kernel: Op) -> int:
    """How many blocks to leave room for on a multiprocessor, at 128 registers a thread if their tiles are small."""
    threads = int(kernel["warpgroups"]) * WARPGROUP
    if find(kernel, "stage.mma", "stage.ring") or largest_tile(kernel) > 64 * threads * blocks_per_tile(kernel):
        return 1
    return max(512 // threads, 1)


def power_of_two(least: float) -> int:
    return 1 << (math.ceil(least) - 1).bit_length()
