"""Kernels and calls for the tests of PyTorch. Import it only once PyTorch is known to be installed."""

import torch

import cutile as ct
from cutile import ops

M, N = ct.axes("M N")


@ct.kernel(x=ct.read(M, N), y=ct.write(M, N))
def scale(x, y, factor=2.0, *, offset=0, then=None):
    for block in ct.blocks({M: 8, N: 32}):
        value = x[block] * factor + offset
        y[block] = then(value) if then else value


@ct.kernel(x=ct.update(M, N), total=ct.accumulate(N))
def bump(x, total, step, twice):
    for block in ct.blocks({M: 8}):
        x[block] = x[block] + ct.where(twice, 2 * step, step)
        total[block] += x[block].sum(M)


def random(*shape, dtype=torch.float32, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def scaled(x, *args, kernel=scale, **constants):
    y = torch.empty_like(x)
    kernel(x + 1, y, *args, **constants)
    return y - 1


def calls():
    a, b, row = random(2, 5, 16), random(16, 8), random(16)
    small = [x.to(torch.int8) for x in (a, b)]
    q, k = random(2, 4, 5, 8, dtype=torch.bfloat16), random(2, 2, 7, 8, dtype=torch.bfloat16)
    tokens, ends = random(6, 2, 8), integers(2, 6)
    pages, table = random(4, 4, 2, 8), integers([2, 0], [1, 3])
    return {
        "matmul": (ops.matmul, (a, b), {"bias": b[0], "activation": "gelu", "out_dtype": ct.bfloat16}),
        "integer matmul": (ops.matmul, small, {}),
        "fp8 matmul": (ops.matmul, [x.to(torch.float8_e4m3fn) for x in (a, b)], {}),
        "gated_matmul": (ops.gated_matmul, (a, b), {"up": b + 1, "out_dtype": torch.float16}),
        "softmax": (ops.softmax, (a.transpose(0, 2),), {}),
        "rms_norm": (ops.rms_norm, (a, None), {"eps": 1e-5}),
        "layer_norm": (ops.layer_norm, (a, row, row), {"eps": 1e-5}),
        "attention": (ops.attention, (q, k, k[..., :4]), {"causal": True, "window": 3, "return_lse": True}),
        "ragged attention": (ops.attention, (tokens,) * 3, {"q_ends": ends, "k_ends": ends, "soft_cap": 2}),
        "paged_attention": (ops.paged_attention, (random(2, 4, 8), pages, pages, table, integers(5, 8)), {}),
        "grouped_matmul": (ops.grouped_matmul, (tokens[:, 0], random(2, 8, 3), ends), {}),
        "conv2d": (ops.conv2d, (random(1, 7, 8, 3), random(4, 3, 2, 3)), {"stride": (2, 1), "padding": 1}),
        "quantized_matmul": (ops.quantized_matmul, (a, ops.quantize(b, format="nf4")), {}),
        "bfloat16 quantized_matmul": (ops.quantized_matmul, (a.bfloat16(), ops.quantize(b.bfloat16())), {}),
    }
