"""What the kernels compute, in PyTorch."""

import itertools
import math

import torch
from torch.nn import functional

from benchmarks.gradient_cases import Backward


def _attention(q, k, v, causal, modify=None):
    """A head at a time, so that the scores fit. The last query stands at the last key."""
    out, places = q.new_empty(*q.shape[:3], v.shape[3]), torch.arange(k.shape[2], device=q.device)
    query, key = places[-q.shape[2] :, None], places[None]
    for batch in range(q.shape[0]):
        for head in torch.arange(q.shape[1], device=q.device):
            shared = head // (q.shape[1] // k.shape[1])
            scores = q[batch, head] @ k[batch, shared].T * q.shape[-1] ** -0.5
            scores = modify(scores, head, query, key, torch) if modify else scores
            scores = scores.masked_fill(key > query, -math.inf) if causal else scores
            out[batch, head] = scores.softmax(-1) @ v[batch, shared]
    return out


def _paged_attention(q, k_pages, v_pages, table, lengths, ends=None):
    results, runs = [], q.split(1) if ends is None else q.tensor_split(ends[:-1].tolist())
    for queries, pages, length in zip(runs, table.long(), lengths.tolist(), strict=True):
        k, v = (pool[pages].flatten(0, 1)[:length].transpose(0, 1) for pool in (k_pages, v_pages))
        scores = queries.unflatten(1, (len(k), -1)).movedim(0, 2) @ k[:, None].mT * q.shape[-1] ** -0.5
        is_seen = torch.ones_like(scores[0, 0], dtype=torch.bool).tril(length - len(queries))
        results.append((scores.where(is_seen, -math.inf).softmax(-1) @ v[:, None]).movedim(2, 0).flatten(1, 2))
    return torch.cat(results)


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


def _latent_prefill(q, k, v, q_rope, rope):
    return _attention(torch.cat([q, q_rope], -1), torch.cat([k, rope[:, None].expand_as(q_rope)], -1), v, False)


def _block_sparse(q, k, v, chosen):
    def hide(scores, head, query, key, xp):
        seen = functional.one_hot(chosen[0, head].long(), chosen.shape[-2]).any(-2)
        return scores.masked_fill(~seen[query // 128, key // 128], -math.inf)

    return _attention(q, k, v, False, hide)


def _linear_attention(q, k, v, g, beta=None):
    out, state = torch.empty_like(v), q.new_zeros(q.shape[0], *q.shape[2:], v.shape[-1])
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None, None].exp()
        key, value = k[:, t, :, None], v[:, t, :, None]
        state = state + key.mT * (value if beta is None else beta[:, t, :, None, None] * (value - key @ state))
        out[:, t] = (q[:, t, :, None] @ state)[:, :, 0]
    return out * q.shape[-1] ** -0.5, state


def _scaled_matmul(a, b, a_scale, b_scale):
    def scaled(x, scale):
        for dim in range(2):
            scale = scale.repeat_interleave(x.shape[dim] // scale.shape[dim], dim)
        return x * scale

    return scaled(a, a_scale) @ scaled(b, b_scale)


def _sample(logits, top_k=None, top_p=None):
    """As serving engines do it in PyTorch: by a race of exponentials, which unlike `multinomial` never synchronises."""
    order = None
    if top_k or top_p:
        logits, order = logits.topk(min(top_k, logits.shape[1])) if top_k else logits.sort(descending=True)
    weights = logits.softmax(-1, dtype=torch.float32)
    weights = weights * (weights.cumsum(-1) - weights < top_p) if top_p else weights
    places = (weights / torch.empty_like(weights).exponential_()).argmax(-1)
    return places if order is None else order.gather(1, places[:, None])[:, 0]


def _linear_scan(decays, x):
    columns = itertools.accumulate(zip(decays.T, x.T, strict=True), lambda h, step: step[0] * h + step[1], initial=0)
    return torch.stack(list(columns)[1:], 1)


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
    "latent_decode": lambda q, cache, *paging: _paged_attention(q, cache, cache[..., :512], *paging),
    "latent_prefill": _latent_prefill,
    "block_sparse": _block_sparse,
    "linear_attention": _linear_attention,
    "scaled_matmul": _scaled_matmul,
    "linear_cross_entropy": lambda x, w, labels: functional.cross_entropy((x @ w.T).float(), labels, reduction="none"),
    "sample": _sample,
    "norm_and_quantize": _norm_and_quantize,
    "experts_up": _experts_up,
    "experts_gradient": _experts_gradient,
    "depthwise_conv": _depthwise_conv,
    "top_k": lambda x, k: x.topk(k).values,
    "cumsum": lambda x: x.cumsum(1),
    "long_cumsum": lambda x: x.cumsum(1),
    "linear_scan": _linear_scan,
    "dropout": functional.dropout,
    "sort": lambda x: x.sort(stable=True).values,
}
REFERENCES |= {f"{name}_gradients": Backward(function) for name, function in REFERENCES.items()}
