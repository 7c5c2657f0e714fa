"""The cumulative sum of one long array in one pass over it, by decoupled look-back, as in CUB.

Each block posts its tile's sum, and then adds up the posts before its own until it meets one that is a whole prefix.
Tiles are handed out by ticket, so a block waits only for blocks that have started.
"""

import cutile as ct

N, T, INSIDE, BACK = ct.axes("N T INSIDE BACK")
SIZE, WINDOW = 8192, 32
SUM, PREFIX = 1, 2  # what a post holds; 0 is nothing yet


def post(kind, x):
    """The kind and the float32 are one word, so that they arrive together. A later kind is a greater word."""
    return x.bitcast(ct.uint32).astype(ct.int64) | kind << 32


def look_back(block, posts, end):
    """The sum of the tiles before `end`."""
    before, back = 0.0, ct.arange(BACK, WINDOW)
    for _ in ct.range(2**30, until=lambda: end <= 0):  # noqa: B023
        seen = posts.fetch_max(block.at({T: end - 1 - back}), 0)
        kinds = ct.where(back < end, seen >> 32, PREFIX)
        missing, prefix = (ct.where(kinds == kind, back, WINDOW).min(BACK) for kind in (0, PREFIX))
        count = ct.minimum(missing, prefix + 1)
        before += ct.where(back < count, seen.astype(ct.uint32).bitcast(ct.float32), 0).sum(BACK)
        end = ct.where(prefix < missing, 0, end - count)
    return before


@ct.kernel(x=ct.read(N), y=ct.write(N), tickets=ct.accumulate(), posts=ct.accumulate(T, op="max"))
def cumsum(x, y, tickets, posts):
    """`tickets` and `posts`, which has an int64 for each tile, must start as zeros."""
    for block in ct.blocks({T: 1}):
        tile = tickets.fetch_add(block, 1)
        own, mailbox = block.at({N: tile * SIZE + ct.arange(INSIDE, SIZE)}), block.at({T: tile})
        values = x[own]
        posts[mailbox] = post(SUM, total := values.sum(INSIDE))
        before = look_back(block, posts, tile)
        posts[mailbox] = post(PREFIX, before + total)
        y[own] = before + values.cumsum(INSIDE)


if __name__ == "__main__":
    import numpy as np
    from harness import check, place, random

    x = random(40 * SIZE - 5, dtype=np.float32).round()  # whole numbers, whose sums are the same in any order
    arrays = place(x, np.empty_like(x), np.zeros((), np.int32), np.zeros(40, np.int64))
    cumsum(*arrays)
    check("single-pass scan", arrays[1], x.cumsum(dtype=float), roundings=0)
