"""DeepSeek-V3's fp8: an RMS norm that quantises each 128 elements of a row, and a product that applies the scales."""

import cutile as ct

M, N, K, KB, KI = ct.axes("M N K KB KI")
IN_BLOCKS = 128 * KB + KI


@ct.kernel(x=ct.read(M, IN_BLOCKS), weight=ct.read(IN_BLOCKS), codes=ct.write(M, IN_BLOCKS), scales=ct.write(M, KB))
def norm_and_quantize(x, weight, codes, scales, eps):
    for block in ct.blocks({M: 1}):
        row = x[block].astype(ct.float32)
        row *= ct.rsqrt((row * row).sum((KB, KI)) / (128 * ct.extent(KB)) + eps) * weight[block]
        scales[block] = scale = ct.maximum(abs(row).max(KI), 1e-4) / 448
        codes[block] = row / scale


SCALES = {"a_scales": ct.read(M, K // 128), "b_scales": ct.read(K // 128, N // 128)}


@ct.kernel(a=ct.read(M, K), b=ct.read(K, N), **SCALES, c=ct.write(M, N))
def block_scaled_matmul(a, b, a_scales, b_scales, c):
    for block in ct.blocks({M: 128, N: 128}):
        acc = ct.zeros(block.shape(M, N))
        for step in block.walk({K: 128}):
            start = step.at({K: step.start(K)})
            acc += ct.dot(a[step], b[step], over=K, precision="fast") * (a_scales[start] * b_scales[start])
        c[block] = acc


if __name__ == "__main__":
    import numpy as np
    from harness import bfloat16, check, exact, fetch, place, random

    fp8 = ct.float8_e4m3fn.numpy
    x, weight = random(150, 384), random(384, seed=1)
    b, b_scales = random(256, 384, dtype=fp8).T, random(3, 2, dtype=np.float32)
    *inputs, codes, scales = place(x, weight, np.empty(x.shape, fp8), np.empty((150, 3), np.float32))
    norm_and_quantize(*inputs, codes, scales, 1e-6, KI=128)
    *weights, c = place(b, b_scales, np.empty((150, 256), bfloat16))
    block_scaled_matmul(codes, weights[0], scales, weights[1], c)

    x, weight, b, a = exact(x, weight, b, fetch(codes))
    normed, spread = x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6) * weight, fetch(scales).repeat(128, 1)
    check("codes", codes, normed / spread)
    check("product", c, (a * spread) @ (b * b_scales.repeat(128, 0).repeat(128, 1)), roundings=2)
