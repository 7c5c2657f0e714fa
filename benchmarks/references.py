"""What the kernels compute, in PyTorch."""

import itertools
import math

import torch
from torch.nn import functional


def _attention(q, k, v, causal, modify=None):
    """A head at a time, so that the scores fit."""
    out, places = torch.empty_like(v), torch.arange(q.shape[2], device=q.device)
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


def _attention_backward(q, k, v, d_out, out, lse, causal):
    gradients = [torch.empty_like(x) for x in (q, k, v)]
    for head in itertools.product(*map(range, q.shape[:2])):
        inputs = [x[head][None, None].requires_grad_() for x in (q, k, v)]
        own = torch.autograd.grad(_attention(*inputs, causal), inputs, d_out[head][None, None])
        for gradient, part in zip(gradients, own, strict=True):
            gradient[head] = part[0, 0]
    return gradients


def _latent_decode(q, cache, table, lengths):
    caches = [cache[pages.long()].flatten(0, 1)[:length] for pages, length in zip(table, lengths.tolist(), strict=True)]
    return torch.stack([(x @ keys.T / 24).softmax(-1) @ keys[:, :512] for x, keys in zip(q, caches, strict=True)])


def _latent_prefill(q, k, v, q_rope, rope):
    return _attention(torch.cat([q, q_rope], -1), torch.cat([k, rope[:, None].expand_as(q_rope)], -1), v, False)


def _block_sparse(q, k, v, chosen):
    def hide(scores, head, query, key, xp):
        seen = functional.one_hot(chosen[0, head].long(), chosen.shape[-2]).any(-2)
        return scores.masked_fill(~seen[query // 128, key // 128], -math.inf)

    return _attention(q, k, v, False, hide)


def _linear_attention(q, k, v, g, beta, delta_rule):
    out, state = torch.empty_like(v), q.new_zeros(q.shape[0], *q.shape[2:], v.shape[-1])
    for t in range(q.shape[1]):
        state *= g[:, t, :, None, None].exp()
        key, value = k[:, t, :, None], v[:, t, :, None]
        state += key.mT * (beta[:, t, :, None, None] * (value - key @ state) if delta_rule else value)
        out[:, t] = (q[:, t, :, None] @ state)[:, :, 0]
    return out


def _block_scaled_matmul(a, b, a_scales, b_scales):
    b_scales = b_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return (a * a_scales.repeat_interleave(128, 1)) @ (b * b_scales)


def _norm_and_quantize(x, weight):
    blocks = functional.rms_norm(x.float(), weight.shape, weight.float(), 1e-6).unflatten(1, (-1, 128))
    scales = blocks.abs().amax(-1).clamp(min=1e-4) / 448
    return (blocks / scales[..., None]).flatten(1).to(torch.float8_e4m3fn), scales


def _experts_up(x, tokens, ends, gate, up):
    return functional.silu(_grouped_matmul(x[tokens], gate.mT, ends)) * _grouped_matmul(x[tokens], up.mT, ends)


def _experts_gradient(x, tokens, ends, d_out):
    runs = (rows.tensor_split(ends[:-1].tolist()) for rows in (d_out, x[tokens]))
    return torch.stack([d.T @ rows for d, rows in zip(*runs, strict=True)])


def _depthwise_conv(x, taps):
    windows = x.unfold(1, taps.shape[1], 1).unfold(2, taps.shape[2], 1)
    return sum(
        windows[..., r, s] * taps[:, r, s, None, None] for r, s in itertools.product(*map(range, taps.shape[1:]))
    )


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
    "attention_backward": _attention_backward,
    "latent_decode": _latent_decode,
    "latent_prefill": _latent_prefill,
    "block_sparse": _block_sparse,
    "linear_attention": _linear_attention,
    "block_scaled_matmul": _block_scaled_matmul,
    "norm_and_quantize": _norm_and_quantize,
    "experts_up": _experts_up,
    "experts_gradient": _experts_gradient,
    "depthwise_conv": _depthwise_conv,
    "top_k": lambda x, k: x.topk(k).values,
}
