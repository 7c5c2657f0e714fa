"""Runs PyTorch's own samples of its ops through ours, against float64. It is a script, as their import changes PyTorch.

Each function here takes PyTorch's arguments, and brings them to our layouts by views alone.
"""

import importlib.util
import sys
import types
import unittest

import torch

from cutile import ops


def linear(x, weight, bias=None):
    return ops.matmul(x, weight.t(), bias=bias)


def softmax(x, dim, dtype=None):
    return ops.softmax(torch.atleast_1d(x).to(dtype), axis=dim).view(x.shape)


def _norm(op, x, shape, vectors, eps):
    return op(x.flatten(-len(shape)), *(v if v is None else v.flatten() for v in vectors), eps=eps).view(x.shape)


def layer_norm(x, shape, weight=None, bias=None, eps=1e-5):
    return _norm(ops.layer_norm, x, shape, [weight, bias], eps)


def rms_norm(x, shape, weight=None, eps=0.0):
    return _norm(ops.rms_norm, x, shape, [weight], eps)


def conv2d(x, w, bias, **options):
    out = ops.conv2d(x.view(-1, *x.shape[-3:]).movedim(1, -1), w.movedim(1, -1), bias=bias, **options).movedim(-1, 1)
    return out if x.dim() == 4 else out[0]


def attention(q, k, v, is_causal, dropout_p, attn_mask=None):
    """PyTorch's first query stands at the first key, so none sees the keys past the last query's."""
    lead, seen = torch.broadcast_shapes(q.shape[:-2], k.shape[:-2]), q.shape[-2] if is_causal else None
    q, k, v = (x.expand(*[1] * (2 - len(lead)), *lead, -1, -1) for x in (q, k[..., :seen, :], v[..., :seen, :]))
    out = ops.attention(q, k, v, causal=is_causal, mask=attn_mask, dropout=dropout_p, seed=0)
    return out.view(*lead, *out.shape[2:])


def dropped_attention(q, k, v, **options):
    """PyTorch's weights, less those that our seed drops. Values that are an identity give the weights back."""
    identity = torch.eye(k.shape[-2], dtype=q.dtype).expand(*k.shape[:-1], -1)
    weights = torch.nn.functional.scaled_dot_product_attention(q, k, identity, **options | {"dropout_p": 0.0})
    is_kept = attention(q, k, identity, **options) != 0
    assert 0.25 < is_kept[weights != 0].double().mean() < 0.75
    return weights * is_kept / (1 - options["dropout_p"]) @ v


OURS = dict.fromkeys(["matmul", "mm", "bmm"], ops.matmul) | {"scaled_dot_product_attention": attention}
OURS |= {function.__name__: function for function in (linear, softmax, layer_norm, rms_norm, conv2d)}


def main():
    if not importlib.util.find_spec("expecttest"):  # of which the samples need only a base class
        sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase)
    from torch.testing._internal.common_methods_invocations import op_db

    count = 0
    for info in op_db:
        ours = OURS.get(info.name.removeprefix("nn.functional."))
        for sample in info.sample_inputs("cpu", torch.float32) if ours else ():
            if sample.kwargs.get("eps", 0) < 0:  # which the norms refuse
                continue
            wide = sample.transform(lambda x: x.double() if torch.is_tensor(x) and x.is_floating_point() else x)
            reference = dropped_attention if sample.kwargs.get("dropout_p") else info.op
            found, expected = (
                ours(sample.input, *sample.args, **sample.kwargs),
                reference(wide.input, *wide.args, **wide.kwargs),
            )
            torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=1e-4)
            count += 1
    print(count)


if __name__ == "__main__":
    main()
