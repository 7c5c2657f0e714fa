"""The cases of kernels that the library lacks, and that the examples write as a user would."""

from dataclasses import replace

import numpy as np

import cutile as ct
from benchmarks import calls
from benchmarks.case import COPIES, Case, Group, Operand, heads, shuffled


def _forward(q, k, v, d_out, *, causal):
    return ct.ops.attention(q, k, v, causal=causal, return_lse=True)


def backward(length, dim, causal):
    case = heads(length, dim, causal)
    return replace(case, operands=case.operands[:1] * 4, flops=2.5 * case.flops, derived=_forward)


def latent_prefill(batch, count, length):
    operands = *[Operand((batch, count, length, 128))] * 3, Operand((batch, count, length, 64))
    flops = 2 * batch * count * length**2 * 320
    return Case(f"{batch}x{count}x{length}", (*operands, Operand((batch, length, 64))), flops=flops)


def block_sparse(count, blocks, kept):
    def lists(*shapes):
        return np.random.default_rng(0).random((1, count, blocks, blocks)).argsort()[..., :kept]

    operands = (
        *[Operand((1, count, 128 * blocks, 128))] * 3,
        Operand((1, count, blocks, kept), ct.int32, contents=lists),
    )
    return Case(f"{count}x{128 * blocks}-{kept}of{blocks}", operands, flops=4 * count * blocks * kept * 128**3)


def routed(groups, tokens, n, k, weights):
    """Each token has two experts. Their ends are multiples of 8, which PyTorch needs."""
    shares = np.random.default_rng(0).multinomial(tokens // 4, [1 / groups] * groups)
    rows = Operand((2 * tokens,), ct.int32, contents=lambda *_: shuffled(2 * tokens) // 2)
    operands = Operand((tokens, k)), rows, Operand((groups,), ct.int32, contents=lambda *_: 8 * shares.cumsum())
    others = [Operand((groups, n, k), scale=k**-0.5)] * weights or [Operand((2 * tokens, n))]
    return Case(f"{groups}x{tokens}x{n}x{k}", (*operands, *others), flops=4 * tokens * n * k * max(weights, 1))


def norm(height, width):
    return Case(f"{height}x{width}", (Operand((height, width)), Operand((width,))))


def depthwise(channels, side, taps):
    operands = Operand((channels, side, side), ct.float32), Operand((channels, taps, taps), ct.float32)
    return Case(f"{channels}x{side}x{side}-{taps}x{taps}", operands)


def top(height, width, k):
    return Case(f"{height}x{width}-{k}", (Operand((height, width), ct.float32),), {"k": k})


def rows(height, width):
    return Case(f"{height}x{width}", (Operand((height, width), ct.float32),))


def decaying(height, width):
    decays = Operand((height, width), ct.float32, contents=lambda shape, _: np.random.default_rng(0).random(shape))
    return Case(f"{height}x{width}", (decays, Operand((height, width), ct.float32)))


def _is_dropped_or_scaled(y, x, p):
    """Contenders drop different elements, so what is compared is that each is one or the other, and about how many."""
    is_right = (y == 0) | ((y.float() * (1 - p) - x).abs() <= x.abs() / 64)
    return is_right & (((y == 0).float().mean() - p).abs() < 3 * x.numel() ** -0.5 + 0.005)


def dropping(height, width):
    return Case(f"{height}x{width}", (Operand((height, width)),), {"p": 0.1}, compared=_is_dropped_or_scaled)


def _group(name, rivals, make, sizes, small=None, *, call="", also=(), bar=None, goal=None):
    cases = [replace(make(*size), small=small and make(*small)) for size in sizes]
    return Group(name, getattr(calls, call or name), call or name, rivals, also, bar, goal, cases)


_BACKWARD = [(n, dim, causal) for dim in (64, 128) for causal in (False, True) for n in (1024, 8192)]
_EXPERTS = [(16, 4096, 768, 2048), (64, 16384, 1408, 2048)]

GROUPS = [
    _group(
        "attention_backward", ("cudnn_backward",), backward, _BACKWARD, also=("flash_backward",), bar=0.95, goal=1.15
    ),
    _group("latent_prefill", ("joined_cudnn",), latent_prefill, [(4, 16, 2048), (1, 16, 8192)]),
    _group("block_sparse", ("sparse_flex",), block_sparse, [(16, 64, 8), (8, 128, 32)], (1, 2, 1), bar=1.3, goal=2.0),
    _group("experts_up", ("gathering_mm",), routed, [(*size, 2) for size in _EXPERTS], (2, 16, 32, 32, 2)),
    _group("experts_gradient", ("gathering_mm",), routed, [(*size, 0) for size in _EXPERTS], (2, 16, 32, 32, 0)),
    _group("norm_and_quantize", ("compiled",), norm, [(16384, 7168), (32768, 2048)], (8, 256)),
    _group("depthwise_conv", ("grouped_conv", "compiled"), depthwise, [(128, 512, 3), (512, 224, 7)], also=("copy",)),
    _group("top_k", ("eager",), top, [(256, 131072, 50), (4096, 8192, 8), (132, 32768, 512)], (2, 100, 8)),
    _group("cumsum", COPIES, rows, [(4096, 16384), (65536, 1024)], also=("eager",), bar=0.7, goal=0.9),
    _group("long_cumsum", COPIES, rows, [(1, 2**26)], also=("eager",), bar=0.7, goal=0.9),
    _group("linear_scan", COPIES, decaying, [(4096, 8192)], also=("associative_scan",), bar=0.7, goal=0.9),
    _group("dropout", COPIES, dropping, [(16384, 8192)], also=("eager",), bar=0.7, goal=0.9),
    _group("sort", ("eager",), rows, [(4096, 1024)]),
]
