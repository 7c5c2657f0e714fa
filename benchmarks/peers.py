"""What the kernels compute, in PyTorch, and the peers that they are timed beside.

A peer takes the reference function and one set of inputs, and returns the function to time.
"""

import functools
import math

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel


def _attention(q, k, v, causal, modify=None):
    """A head at a time, so that the scores fit."""
    out, places = torch.empty_like(q), torch.arange(q.shape[2], device=q.device)
    query, key = places[:, None], places[None]
    for batch in range(q.shape[0]):
        for head in torch.arange(q.shape[1], device=q.device):
            scores = q[batch, head] @ k[batch, head].T * q.shape[-1] ** -0.5
            scores = modify(scores, head, query, key, torch) if modify else scores
            scores = scores.masked_fill(key > query, -math.inf) if causal else scores
            out[batch, head] = scores.softmax(-1) @ v[batch, head]
    return out


REFERENCES = {
    "matmul": lambda a, b: a @ b,
    "bias_gelu": lambda a, b, bias: functional.gelu(torch.addmm(bias, a, b)),
    "gated_matmul": lambda a, gate, up: functional.silu(a @ gate) * (a @ up),
    "attention": _attention,
    "softmax": lambda x: x.softmax(-1),
    "rms_norm": lambda x, weight, eps: functional.rms_norm(x, weight.shape, weight, eps),
    "layer_norm": lambda x, weight, bias, eps: functional.layer_norm(x, weight.shape, weight, bias, eps),
    "add": lambda x, y: x + y,
}


def eager(reference, *inputs, **options):
    return functools.partial(reference, **options)


cublas = eager


def compiled(reference, *inputs, **options):
    torch.compiler.reset()
    return functools.partial(torch.compile(reference, dynamic=False), **options)


def _mover(move, reference, *inputs, **options):
    """Moves as many bytes as the kernel must: half of them in and half out."""
    words = sum(tensor.nbytes for tensor in (*inputs, inputs[0])) // 8
    source, target = (torch.rand(words, device=inputs[0].device) for _ in range(2))

    def run(*inputs):
        move(source, target)

    return run


copy = functools.partial(_mover, lambda source, target: target.copy_(source))
negate = functools.partial(_mover, lambda source, target: torch.neg(source, out=target))  # a copy that is a kernel


def triton(reference, a, b):
    from benchmarks.triton_kernels import matmul

    return matmul


def scaled_mm(reference, a, b):
    one = torch.ones((), device=a.device)
    return lambda a, b: torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16, use_fast_accum=False)


def _sdpa(backend, reference, *inputs, causal):
    def attend(q, k, v):
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    return attend


cudnn = functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION)
flash = functools.partial(_sdpa, SDPBackend.FLASH_ATTENTION)


def flex(reference, q, k, v, causal, modify):
    def is_visible(batch, head, query, key):
        return key <= query

    def score(scores, batch, head, query, key):
        return modify(scores, head, query, key, torch)

    mask = (
        flex_attention.create_block_mask(is_visible, None, None, q.shape[2], k.shape[2], q.device) if causal else None
    )
    return compiled(flex_attention.flex_attention, score_mod=score, block_mask=mask)
