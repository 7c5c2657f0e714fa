"""A matrix product, which the compiler makes persistent, warp-specialised and fed by TMA."""

import cutile as ct

M, N, K = ct.axes("M N K")


@ct.kernel(a=ct.read(M, K), b=ct.read(K, N), c=ct.write(M, N))
def matmul(a, b, c, *, bm=128, bn=256, bk=64):
    for block in ct.blocks({M: bm, N: bn}):
        acc = ct.zeros(block.shape(M, N), ct.float32)
        for step in block.walk({K: bk}):
            acc += ct.dot(a[step], b[step], over=K)
        c[block] = acc


if __name__ == "__main__":
    import numpy as np
    from harness import bfloat16, check, exact, place, random

    a, b = random(1000, 328), random(328, 520, seed=1)
    scheduled = matmul.with_schedule(ct.Schedule(depth=3, cluster={M: 2}))
    for name, kernel, constants in [("default", matmul, {}), ("scheduled", scheduled, {"bn": 192})]:
        *inputs, c = place(a, b, np.zeros((1000, 520), bfloat16))
        kernel(*inputs, c, **constants)
        check(name, c, np.matmul(*exact(a, b)))
