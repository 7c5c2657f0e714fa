"""The peers that the kernels are timed beside.

A peer takes the reference function and one set of inputs, and returns the function to time.
"""

import functools
import itertools
import math

import torch
from torch._functorch import config as functorch
from torch._inductor import config as inductor
from torch.nn import functional
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from benchmarks.gradient_cases import Backward

aten = torch.ops.aten

MOST_CALLS = 256
# The peers that take seconds to compile, and keep the result on disk.
COMPILING = ("compiled", "flex", "sparse_flex", "triton", "gathering_mm", "associative_scan", "fla")
COMPILING += ("compiled_autograd", "flex_autograd", "fla_autograd")

torch.backends.cudnn.benchmark = True  # cuDNN times its algorithms at a first call
functorch.donated_buffer = False  # or a backward pass could run only once
inductor.autotune_local_cache = False  # or a choice that was timed while other processes used the GPU would stand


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


def read(reference, *inputs, **options):
    """The least that a kernel with a tiny result can do."""

    def run(x):
        x.amax()

    return run


def triton(reference, a, b):
    from benchmarks.triton_kernels import matmul

    return matmul


def scaled_mm(reference, a, b, *scales):
    ones = [] if scales else [torch.ones((), device=a.device)] * 2
    return lambda *inputs: torch._scaled_mm(*inputs, *ones, out_dtype=torch.bfloat16, use_fast_accum=False)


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


def sparse_flex(reference, q, k, v, chosen):
    """Every block is a whole one, which needs no mask. All sets of inputs have the same lists."""
    counts = torch.full_like(chosen[..., 0], chosen.shape[-1])
    lists = functional.pad(chosen, (0, chosen.shape[-2] - chosen.shape[-1]))
    mask = flex_attention.BlockMask.from_kv_blocks(counts * 0, lists * 0, counts, lists)
    attend = compiled(flex_attention.flex_attention, block_mask=mask)
    return lambda q, k, v, chosen: attend(q, k, v)


def joined_cudnn(reference, q, k, v, q_rope, rope):
    """It takes queries and keys that are joined to their rotary parts, which is done once and not timed."""
    q, k = torch.cat([q, q_rope], -1), torch.cat([k, rope[:, None].expand_as(q_rope)], -1)
    attend, copies = cudnn(reference, causal=False), itertools.cycle([(q.clone(), k.clone()) for _ in range(2)])
    return lambda q, k, v, *ropes: attend(*next(copies), v)


def cudnn_backward(reference, q, k, v, *rest, causal):
    _, shaped, *lengths, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal)
    return lambda q, k, v, d_out, out, lse: aten._scaled_dot_product_cudnn_attention_backward(
        d_out, q, k, v, out, lse.view(shaped.shape), seed, offset, None, *lengths, 0.0, causal
    )


def flash_backward(reference, q, k, v, *rest, causal):
    _, _, *lengths, seed, offset, _ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal)
    return lambda q, k, v, d_out, out, lse: aten._scaled_dot_product_flash_attention_backward(
        d_out, q, k, v, out, lse, *lengths, 0.0, causal, seed, offset
    )


def fla(reference, *inputs):
    """flash-linear-attention, where it is installed."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.simple_gla import chunk_simple_gla

    return functools.partial(chunk_gated_delta_rule if inputs[4:] else chunk_simple_gla, output_final_state=True)


def flash_4(reference, *inputs, causal):
    """FlashAttention-4, where it is installed."""
    from flash_attn.cute.interface import flash_attn_func

    return lambda *inputs: flash_attn_func(*(x.transpose(1, 2) for x in inputs), causal=causal)[0].transpose(1, 2)


def paged_flash_4(reference, q, k, v, table, lengths, ends):
    from flash_attn.cute.interface import flash_attn_varlen_func

    options = {"cu_seqlens_q": functional.pad(ends, (1, 0)), "max_seqlen_q": int(ends[0]), "causal": True}
    return lambda q, k, v, table, lengths, ends: flash_attn_varlen_func(
        q, k, v, seqused_k=lengths, page_table=table, **options
    )[0]


def associative_scan(reference, *inputs):
    from torch._higher_order_ops import associative_scan as scan

    from benchmarks.kernels import compose

    return compiled(lambda *inputs: scan(compose, inputs, 1)[1])


def grouped_conv(reference, x, taps):
    return lambda x, taps: functional.conv2d(x[None], taps[:, None], groups=len(x))[0]


def gathering_mm(reference, x, tokens, ends, *others):
    """The tokens' rows are copied out, and then go to grouped products."""

    def gated(x, tokens, ends, gate, up):
        rows = x[tokens]
        return functional.silu(torch._grouped_mm(rows, gate.mT, ends)) * torch._grouped_mm(rows, up.mT, ends)

    def gradient(x, tokens, ends, d_out):
        return torch._grouped_mm(d_out.T, x[tokens], ends)

    return compiled(gated) if len(others) == 2 else gradient


def _autograd(peer):
    return lambda reference, *inputs, **options: Backward(peer(reference.function, *inputs[:-1], **options))


eager_autograd, compiled_autograd, flex_autograd, fla_autograd = map(_autograd, (eager, compiled, flex, fla))
cudnn_autograd, flash_autograd, flash_4_autograd = map(_autograd, (cudnn, flash, flash_4))
