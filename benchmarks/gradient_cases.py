"""The cases of backward passes, which go through PyTorch's autograd, and of the loss that training ends in."""

from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import numpy as np

import cutile as ct
from benchmarks import calls, model_cases
from benchmarks.case import COPIES, Case, Group, Operand, heads, layer, op, product
from cutile.runtime.launch import loader


class Backward:
    """Takes a function's inputs and then its first result's gradient, and gives those of its inputs of floats.

    The forward pass runs once for each set of inputs, on a stream that a CUDA graph's capture can take in.
    """

    def __init__(self, function):
        self.function = function

    def __call__(self, *inputs, **options):
        import torch

        result, leaves = self.forward(*inputs, **options)
        return torch.autograd.grad(result, leaves, inputs[-1].to(result.dtype), retain_graph=True)

    def forward(self, *inputs, **options):
        import torch

        known, first = vars(inputs[0]).setdefault("forward_passes", {}), inputs[0]
        if self not in known:
            if first.is_cuda:
                torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()) if first.is_cuda else nullcontext():
                leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs[:-1]]
                result = self.function(*leaves, **options)
            known[self] = result[0] if isinstance(result, tuple) else result, [x for x in leaves if x.requires_grad]
        return known[self]


def _given(case, shape, products=2.0, dtype=ct.bfloat16):
    """The case with a gradient for its result, whose backward pass has so many `products` for each of its own."""
    return replace(case, operands=(*case.operands, Operand(shape, dtype)), flops=products * case.flops)


def alibi(scores, head, query, key, math):
    return scores + (key - query) * math.exp2((head + 1) * -0.5)


def attention(batch, count, shared, length, dim, causal, **options):
    case = heads(length, dim, causal, tokens=batch * length, width=count * dim, **options)
    operands = case.operands[0], *[Operand((batch, shared, length, dim))] * 2
    case = replace(case, label=f"{batch}x{count}on{shared}x{case.label}", operands=operands)
    return _given(case, operands[0].shape, 2.5)


def recurrence(*sizes):
    case = model_cases.recurrence(*sizes)
    return _given(case, case.operands[2].shape)


def matmul(m, n, k, **options):
    return _given(product(m, n, k, **options), (m, n))


def norm(height, width, vectors):
    operands = Operand((height, width)), *[Operand((width,))] * vectors
    return _given(Case(f"{height}x{width}", operands, {"eps": 1e-5}), (height, width))


def losses(tokens, words, depth):
    labels = Operand((tokens,), ct.int64, contents=lambda x, w, *_: np.random.default_rng(0).integers(w[0], size=x[0]))
    operands = Operand((tokens, depth)), Operand((words, depth), scale=depth**-0.5), labels
    return Case(f"{tokens}x{words}x{depth}", operands, flops=2 * tokens * words * depth)


def _group(name, rivals, cases, ours=None, *, call="", also=(), bar=None, goal=None):
    rivals, also = ([x if x in COPIES else f"{x}_autograd" for x in each] for each in (rivals, also))
    ours = Backward(ours or op(call or name))
    return Group(f"{name}_gradients", ours, f"{call or name}_gradients", (*rivals,), (*also,), bar, goal, cases)


_SIZES = [(16384 // n, 2048 // dim, 2048 // dim, n, dim) for dim in (64, 128, 256) for n in (1024, 4096)]
_ATTENTION = [attention(*size, causal) for size in _SIZES for causal in (False, True)]
_ALIBI = [attention(batch, 16, 16, n, 128, True, modify=alibi) for batch, n in [(1, 2048), (4, 4096)]]
_MAMBA, _DELTA = (
    [replace(recurrence(*size, x), small=recurrence(1, 70, 2, x)) for size in [(11, 1024, 12), (1, 8192, 8)]]
    for x in (False, True)
)
_LAYERS = [(4096, 4096, 4096), (8192, 14336, 4096), (8192, 3072, 768)]
_RMS, _LAYER = ([norm(2**26 // n, n, vectors) for n in (128, 1024, 4096, 16384)] for vectors in (1, 2))
_LOSSES = [losses(4096, 49152, 576), losses(8192, 128256, 4096)]
_OF_LOSSES = [_given(case, case.operands[2].shape, 3, ct.float32) for case in _LOSSES]

GROUPS = [
    _group("attention", ["cudnn"], _ATTENTION, also=["flash", "flash_4"], bar=0.95, goal=1.15),
    _group("own_attention", ["flex"], _ALIBI, calls.attention, call="attention", bar=1.5, goal=2.0),
    _group("mamba2", ["fla"], _MAMBA, call="linear_attention"),
    _group("gated_delta_rule", ["fla"], _DELTA, call="linear_attention", bar=1.5, goal=3.0),
    _group("matmul", ["eager"], [matmul(*size) for size in _LAYERS], bar=0.95, goal=1.1),
    _group("gated_matmul", ["eager", "compiled"], [matmul(*size, weights=2) for size in _LAYERS]),
    _group("rms_norm", COPIES, _RMS, also=["compiled"], bar=0.85, goal=0.95),
    _group("layer_norm", COPIES, _LAYER, also=["compiled"], bar=0.85, goal=0.95),
    Group(
        "linear_cross_entropy",
        op("linear_cross_entropy"),
        "linear_cross_entropy",
        ("eager", "compiled"),
        (),
        None,
        None,
        _LOSSES,
    ),
    _group("linear_cross_entropy", ["eager", "compiled"], _OF_LOSSES),
]

# The calls that `gradient_cycles` takes, of which none may spill.
MODELLED = {
    "attention 16x2048x128": (op("attention"), attention(1, 16, 16, 2048, 128, False)),
    "attention causal 32 on 16x2048x128": (op("attention"), attention(1, 32, 16, 2048, 128, True)),
    "attention 16x2048x64": (op("attention"), attention(1, 16, 16, 2048, 64, False)),
    "alibi 16x2048x128": (calls.attention, _ALIBI[0]),
    "linear_attention delta rule 11x1024x12": (op("linear_attention"), _DELTA[0]),
    "linear_attention Mamba-2 11x1024x12": (op("linear_attention"), _MAMBA[0]),
    "matmul 4096x4096x1024": (op("matmul"), matmul(4096, 4096, 1024)),
    "conv2d 32x56x56x64": (op("conv2d"), _given(layer(32, 56, 64), (32, 56, 56, 64))),
    "rms_norm 8192x4096": (op("rms_norm"), norm(8192, 4096, 1)),
    "layer_norm 8192x4096": (op("layer_norm"), norm(8192, 4096, 2)),
    "layer_norm 512x65536": (op("layer_norm"), norm(512, 65536, 2)),
}


def binaries(ours, case):
    """Compiles both passes as for an H100, with no GPU, and gives what the backward one launches."""
    import torch

    def floats(operand):
        return torch.empty(operand.stored, dtype=getattr(torch, str(operand.dtype)))

    inputs, found = case.inputs(floats, torch.from_numpy), []
    with mock.patch("cutile.simulator.simulate", lambda ir, *rest: found.append(loader.fetch(ir)[1])):
        case.run(ours.forward, *inputs)
        found.clear()
        case.run(ours, *inputs)
    return found
