"""Users' kernels as functions that make their results, which is how their peers are called."""

import cutile as ct
from benchmarks import kernels
from cutile.runtime.arrays import empty_like
from examples import attention_backward as backward
from examples import attention_variants, block_scaled_fp8, gathered_experts, single_pass_scan
from examples.depthwise_conv import depthwise


def matmul(a, b, *, kernel=kernels.matmul, **constants):
    adds = isinstance(kernel, ct.Kernel) and kernel.specs["c"].access == "accumulate"
    c = empty_like(a, (a.shape[0], b.shape[1]), ct.float32 if adds else None)
    if adds:
        kernels.clear(c)
    kernel(a, b, c, **constants)
    return c


def attention(q, k, v, *, kernel=kernels.attention, causal=True, **constants):
    kernel(q, k, v, out := empty_like(q), q.shape[-1] ** -0.5, **constants)
    return out


def add(x, y):
    kernels.add(x, y, out := empty_like(x))
    return out


def attention_backward(q, k, v, d_out, out, lse, *, causal):
    delta, sums, (d_q, d_k, d_v) = empty_like(lse), empty_like(q, dtype=ct.float32), map(empty_like, (q, k, v))
    backward.prepare(out, d_out, delta, sums)
    dim = q.shape[-1]
    backward.gradients(q, k, v, d_out, lse, delta, sums, d_k, d_v, dim**-0.5, causal=causal, bq=64 if dim > 64 else 128)
    kernels.convert(sums.reshape(-1), d_q.reshape(-1))
    return d_q, d_k, d_v


def latent_prefill(q, k, v, q_rope, rope):
    scale = (q.shape[-1] + rope.shape[-1]) ** -0.5
    attention_variants.latent_prefill(q, k, v, q_rope, rope, out := empty_like(v), scale)
    return out


def block_sparse(q, k, v, chosen):
    attention_variants.block_sparse(q, k, v, chosen, out := empty_like(q), q.shape[-1] ** -0.5)
    return out


def norm_and_quantize(x, weight):
    results = empty_like(x, dtype=ct.float8_e4m3fn), empty_like(x, (x.shape[0], x.shape[1] // 128), ct.float32)
    block_scaled_fp8.norm_and_quantize(x, weight, *results, 1e-6, KI=128)
    return results


def experts_up(x, tokens, ends, gate, up):
    gathered_experts.experts(x, tokens, ends, gate, up, hidden := empty_like(x, (tokens.shape[0], up.shape[1])))
    return hidden


def experts_gradient(x, tokens, ends, d_out):
    d_weight = empty_like(x, (ends.shape[0], d_out.shape[1], x.shape[1]))
    gathered_experts.weight_gradient(x, tokens, ends, d_out, d_weight)
    return d_weight


def depthwise_conv(x, taps):
    shape = x.shape[0], *(x.shape[i] - taps.shape[i] + 1 for i in (1, 2))
    depthwise(x, taps, y := empty_like(x, shape))
    return y


def top_k(x, *, k):
    values, places = (empty_like(x, (x.shape[0], k), dtype) for dtype in (None, ct.int32))
    kernels.top_k(x, values, places, k=k)
    return values


def cumsum(x):
    kernels.cumsum(x, out := empty_like(x), step=min(x.shape[1], 4096))
    return out


def long_cumsum(x):
    """Of one row. Its posts and, last, its ticket counter are cleared together."""
    kernels.clear(words := empty_like(x, (1, -(-x.shape[1] // single_pass_scan.SIZE) + 1), ct.int64))
    single_pass_scan.cumsum(x[0], (out := empty_like(x))[0], words[0, -1:].reshape(()), words[0, :-1])
    return out


def linear_scan(decays, x):
    kernels.linear_scan(decays, x, out := empty_like(x))
    return out


def dropout(x, *, p):
    kernels.dropout(x, out := empty_like(x), p, 0)
    return out


def sort(x):
    kernels.sort(x, values := empty_like(x), empty_like(x, dtype=ct.int32))
    return values
