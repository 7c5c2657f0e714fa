"""A depthwise convolution. The overlapping windows of a tile are loaded once."""

import cutile as ct

C, H, W, R, S = ct.axes("C H W R S")


@ct.kernel(x=ct.read(C, H + R, W + S), taps=ct.read(C, R, S), y=ct.write(C, H, W))
def depthwise(x, taps, y):
    for block in ct.blocks({C: 1, H: 16, W: 128}):
        y[block] = (x[block].astype(ct.float32) * taps[block]).sum((R, S))


if __name__ == "__main__":
    import numpy as np
    from harness import bfloat16, check, exact, place, random

    x, taps = random(3, 40, 152), random(3, 3, 3, seed=1)
    *inputs, y = place(x, taps, np.empty((3, 38, 150), bfloat16))
    depthwise(*inputs, y)
    x, taps = exact(x, taps)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))
    check("depthwise", y, np.einsum("chwrs,crs->chw", windows, taps))
