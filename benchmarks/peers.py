"""What the kernels compute, in PyTorch, and the peers that they are timed beside.

A peer takes the reference function and one set of inputs, and returns the function to time.
"""

import functools
import itertools
import math

import torch
from torch._inductor import config as inductor
from torch.nn import functional
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

MOST_CALLS = 256
COMPILING = ("compiled", "flex", "triton")  # the peers that take seconds to compile, and keep the result on disk

torch.backends.cudnn.benchmark = True  # cuDNN times its algorithms at a first call
inductor.autotune_local_cache = False  # or a choice that was timed while other processes used the GPU would stand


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


def _paged_attention(q, k_pages, v_pages, table, lengths):
    out = torch.empty_like(q)
    for batch, length in enumerate(lengths.tolist()):
        k, v = (pages[table[batch].long()].flatten(0, 1)[:length].transpose(0, 1) for pages in (k_pages, v_pages))
        scores = q[batch].unflatten(0, (len(k), -1)) @ k.mT * q.shape[-1] ** -0.5
        out[batch] = (scores.softmax(-1) @ v).flatten(0, 1)
    return out


def _grouped_matmul(a, b, ends):
    return torch.cat([rows @ weights for rows, weights in zip(a.tensor_split(ends[:-1].tolist()), b, strict=True)])


def _conv2d(x, w, **options):
    """Both arrays are channels last to PyTorch, and so is the result."""
    return functional.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), **options).permute(0, 2, 3, 1)


REFERENCES = {
    "matmul": lambda a, b: a @ b,
    "bias_gelu": lambda a, b, bias: functional.gelu(torch.addmm(bias, a, b)),
    "gated_matmul": lambda a, gate, up: functional.silu(a @ gate) * (a @ up),
    "attention": _attention,
    "softmax": lambda x: x.softmax(-1),
    "rms_norm": lambda x, weight, eps: functional.rms_norm(x, weight.shape, weight, eps),
    "layer_norm": lambda x, weight, bias, eps: functional.layer_norm(x, weight.shape, weight, bias, eps),
    "add": lambda x, y: x + y,
    "paged_attention": _paged_attention,
    "quantized_matmul": lambda a, weight: a @ weight,
    "grouped_matmul": _grouped_matmul,
    "conv2d": _conv2d,
}


def rotations(size):
    """How many sets of arrays of `size` bytes it takes to pass the L2 three times over."""
    return min(math.ceil(3 * torch.cuda.get_device_properties().L2_cache_size / size), MOST_CALLS)


def eager(reference, *inputs, **options):
    return functools.partial(reference, **options)


cublas = eager


def compiled(reference, *inputs, **options):
    torch.compiler.reset()
    return functools.partial(torch.compile(reference, dynamic=False), **options)


def _mover(move, reference, *inputs, **options):
    """Moves as many bytes as the kernel must: half of them in and half out."""
    words = sum(tensor.nbytes for tensor in (*inputs, inputs[0])) // 8
    pairs = itertools.cycle(
        [[torch.rand(words, device=inputs[0].device) for _ in range(2)] for _ in range(rotations(8 * words))]
    )

    def run(*inputs):
        move(*next(pairs))

    return run


copy = functools.partial(_mover, lambda source, target: target.copy_(source))
negate = functools.partial(_mover, lambda source, target: torch.neg(source, out=target))  # a copy that is a kernel


def triton(reference, a, b):
    from benchmarks.triton_kernels import matmul

    return matmul


def scaled_mm(reference, a, b):
    one = torch.ones((), device=a.device)
    return lambda a, b: torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16, use_fast_accum=False)


def grouped_mm(reference, a, b, ends):
    return torch._grouped_mm


def int4pack(reference, a, weight, group=128):
    """The weight's codes in PyTorch's packing, under the scales that they have in cutile's."""
    grouped = weight.T.float().unflatten(1, (-1, group))
    least = grouped.abs().masked_fill(grouped == 0, math.inf).amin(-1, keepdim=True)  # a code of 1 or -1
    codes = ((grouped / least).round().clamp(-8, 7) + 8).flatten(1).to(torch.uint8)
    packed = torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).contiguous(), 8)
    scales = torch.cat([least, torch.zeros_like(least)], -1).transpose(0, 1).contiguous().to(a.dtype)
    copies = itertools.cycle([(packed.clone(), group, scales.clone()) for _ in range(rotations(packed.nbytes))])
    return lambda a, weight: torch._weight_int4pack_mm(a, *next(copies))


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
