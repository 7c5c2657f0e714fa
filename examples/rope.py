"""Rotary position embedding. Each token gathers its angles from a table, and turns the two halves of every head."""

import numpy as np
from harness import check, exact, place, random

import cutile as ct

T, H, D, P = ct.axes("T H D P")


@ct.kernel(x=ct.read(T, H, D), positions=ct.read(T), table=ct.read(P, D), out=ct.write(T, H, D))
def rope(x, positions, table, out):
    for block in ct.blocks({T: 4, H: 8}):
        first, second = halves(x[block])
        cos, sin = halves(table[block.at({P: positions[block]})])
        out[block] = ct.concat([first * cos - second * sin, second * cos + first * sin], D)


def halves(tile):
    size = tile.shape[D]
    return tile.slice(D, 0, size // 2), tile.slice(D, size // 2, size)


if __name__ == "__main__":
    x, positions = random(45, 12, 128), np.random.default_rng(0).integers(0, 2048, 45, np.int32)
    angles = np.arange(2048)[:, None] * 10_000 ** -np.linspace(0, 1, 64, endpoint=False)
    table = np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
    *inputs, out = place(x, positions, table, np.empty_like(x))
    rope(*inputs, out)

    first, second = exact(x[..., :64], x[..., 64:])
    turned = (first + 1j * second) * np.exp(1j * angles[positions, None])
    check("rope", out, np.concatenate([turned.real, turned.imag], -1))
