"""Kernels whose lowered pipelines the simulator, the checker and `explain` are tested on."""

import functools
from typing import NamedTuple

import numpy as np

import cutile as ct
from cutile.grammar.printer import to_text
from cutile.lowering.pipeline import lower
from examples import causal_attention
from examples.matmul import matmul

M, N, K = ct.axes("M N K")
G, Q, S, D, E = ct.axes("G Q S D E")


def matmul_with(a=None, b=None, **schedule):
    specs = {"a": ct.read(M, K, delivery=a), "b": ct.read(K, N, delivery=b), "c": ct.write(M, N)}
    return ct.kernel(**specs)(matmul.function).with_schedule(ct.Schedule(**schedule))


@ct.kernel(**causal_attention.attention.specs)
def attention(q, k, v, out, scale, keys, *, bs):
    """The number of keys is not a constant here."""
    causal_attention.attention.function(q, k, v, out, scale, keys=keys, bs=bs)


@ct.kernel(
    q=ct.read(G, Q, D),
    k=ct.read(S, D),
    v=ct.read(S, E),
    d_out=ct.read(G, Q, E),
    lse=ct.read(G, Q),
    delta=ct.read(G, Q),
    d_q=ct.accumulate(G, Q, D),
    d_k=ct.write(S, D),
    d_v=ct.write(S, E),
)
def backward(q, k, v, d_out, lse, delta, d_q, d_k, d_v, scale, *, causal, bq):
    """The gradients of attention for a group of heads: five products, of which the last sums over the others' rows."""
    for block in ct.blocks({S: 128}):
        keys, values = ct.zeros(block.shape(S, D)), ct.zeros(block.shape(S, E))
        for step in block.walk({G: 1, Q: bq}, start={Q: block.start(S)} if causal else None):
            weights = ct.exp(ct.dot(q[step], k[step], over=D) * scale - lse[step])
            weights = ct.where(step.index(S) <= step.index(Q), weights, 0.0) if causal else weights
            values += ct.dot(weights.astype(v.dtype), d_out[step], over=Q)
            d_scores = (weights * (ct.dot(d_out[step], v[step], over=E) - delta[step])).astype(q.dtype)
            d_q[step] += ct.dot(d_scores, k[step], over=S) * scale
            keys += ct.dot(d_scores, q[step], over=Q)
        d_k[block], d_v[block] = keys * scale, values


@ct.kernel(q=ct.read(Q, D), cache=ct.read(S, D), out=ct.write(Q, D))
def latent(q, cache, out, keys):
    """Attention whose keys are its values, with few rows and many columns."""
    for block in ct.blocks({Q: 64}):
        top, total, acc = ct.full(block.shape(Q), -3e38), ct.zeros(block.shape(Q)), ct.zeros(block.shape(Q, D))
        for step in block.walk({S: 64}, stop=keys):
            scores = ct.dot(q[step], cache[step], over=D) * 0.05
            new = ct.maximum(top, scores.max(S))
            weights, decay = ct.exp(scores - new), ct.exp(top - new)
            top, total = new, total * decay + weights.sum(S)
            acc = acc * decay + ct.dot(weights.astype(cache.dtype), cache[step], over=S)
        out[block] = acc / total


@ct.kernel(x=ct.read(M, N), y=ct.write(M, N))
def softmax(x, y, *, rows=1):
    for block in ct.blocks({M: rows}):
        weights = ct.exp(x[block] - x[block].max(N))
        y[block] = weights / weights.sum(N)


@ct.kernel(x=ct.update(M, N), total=ct.accumulate(N))
def running_sums(x, total):
    for block in ct.blocks({M: 8}):
        total[block] += x[block].sum(M)
        x[block] = ct.cumsum(x[block], N)


@ct.kernel(
    x=lambda delivery, staging: ct.read(M, N, delivery=delivery, staging=staging),
    out=ct.write(M),
)
def row_sums(x, out, *, scope=None, spread=None, delivery=None, staging=None, width=64):
    """Threads read its ring, which each instance of an inner `scope` has to itself."""
    for block in ct.blocks({M: 32}):
        for part in getattr(block, f"{scope}s")({M: 8}, spread=spread) if scope else [block]:
            total = ct.zeros(part.shape(M))
            for step in part.walk({N: width}):
                total += x[step].sum(N)
            out[part] = total


def normal(*shape, dtype=ct.bfloat16):
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(dtype.numpy)


class Case(NamedTuple):
    kernel: ct.Kernel
    arguments: tuple
    keywords: dict

    def bound(self):
        """The first-level IR, the arguments and the extents."""
        return self.kernel.bind(*self.arguments, **self.keywords)

    def lowered(self):
        return lower(self.bound()[0])


def matmul_case(m, n, k, dtype=ct.bfloat16, tiles=None, **settings):
    arguments = normal(m, k, dtype=dtype), normal(k, n, dtype=dtype), normal(m, n)
    return Case(matmul_with(**settings), arguments, tiles or {})


def attention_case(queries=400, keys=300, bs=64, **schedule):
    """The walk stops short of the array's end, and past the stop the values are NaN."""
    q, k, v = normal(1, 1, queries, 64), normal(1, 1, 408, 64), normal(1, 1, 408, 64)[:, :, ::-1].copy()
    v[:, :, keys:] = np.nan
    return Case(attention.with_schedule(ct.Schedule(**schedule)), (q, k, v, q * 0, 0.125, keys), {"bs": bs})


def backward_case(dim=128, bq=64, causal=False, **schedule):
    q, k, statistics = normal(2, 204, dim), normal(150, dim), normal(2, 2, 204, dtype=ct.float32)
    inputs = q, k, k[::-1].copy(), q[::-1].copy(), statistics[0] + 4, statistics[1]
    arguments = *inputs, normal(2, 204, dim, dtype=ct.float32) / 8, k * 0, k * 0, 0.1
    return Case(backward.with_schedule(ct.Schedule(**schedule)), arguments, {"causal": causal, "bq": bq})


def latent_case(dim=512, keys=203, **schedule):
    """Past the walk's stop the cache is NaN."""
    q, cache = normal(70, dim), normal(300, dim)
    cache[keys:] = np.nan
    return Case(latent.with_schedule(ct.Schedule(**schedule)), (q, cache, q * 0, keys), {})


def softmax_case(height, width, **constants):
    return Case(softmax, (normal(height, width, dtype=ct.float32), np.zeros((height, width), np.float32)), constants)


def sums_case(schedule, height=75, **constants):
    arguments = normal(height, 328, dtype=ct.float32), np.zeros(height, np.float32)
    defaults = {"delivery": None, "staging": None}
    return Case(row_sums.with_schedule(ct.Schedule(**schedule)), arguments, defaults | constants)


_NARROW = {"bn": 128}
_CASES = {
    "cluster": lambda: matmul_case(300, 264, 200, cluster={M: 2}, depth=2),
    "two buffers to store from": lambda: matmul_case(200, 264, 328, blocks=1),
    "pingpong": lambda: matmul_case(300, 264, 200, tiles=_NARROW, pingpong=True, depth=2),
    "threads": lambda: matmul_case(300, 264, 200, a="sync", depth=2),
    "cp.async": lambda: matmul_case(300, 264, 200, b="async", depth=2),
    "attention": lambda: attention_case(bs=32, depth=2),  # more masked steps than slots
    "no producer": lambda: matmul_case(200, 264, 328, producer=False, depth=3, blocks=1),
    "by syncs": lambda: matmul_case(200, 264, 312, a="sync", b="sync", producer=False, blocks=1),
    "read by threads": lambda: sums_case({"producer": True, "depth": 2}),
    "owned by warps": lambda: sums_case({"depth": 2, "blocks": 1}, scope="warp", delivery="bulk"),
    "split": lambda: matmul_case(130, 264, 328, split=3, depth=2),
    "odd matmul": lambda: matmul_case(127, 255, 65),
    "no depth": lambda: matmul_case(70, 64, 0),
    "fp8": lambda: matmul_case(130, 144, 272, ct.float8_e4m3fn, {"bn": 128, "bk": 128}),
    "float32": lambda: matmul_case(40, 40, 20, ct.float32, {"bm": 32, "bn": 32, "bk": 8}),
    "plain attention": lambda: attention_case(200, 150, overlap=False),
    "backward": lambda: backward_case(causal=True, depth=2, blocks=1),
    "latent": latent_case,
    "softmax": lambda: softmax_case(5, 1000, rows=2),
    "wide softmax": lambda: softmax_case(2, 20000),
    "sums": lambda: Case(running_sums, (normal(19, 100, dtype=ct.float32), np.ones(100, np.float32)), {}),
}
NAMES = list(_CASES)


@functools.cache
def case(name):
    return _CASES[name]()


def after_each_pass(kernel):
    """The name and the IR of each pass that changes the kernel."""
    forms, texts = [], set()

    def keep(name, ir):
        if (text := to_text(ir)) not in texts:
            texts.add(text)
            forms.append((name, ir.clone()))

    lower(kernel, after=keep)
    return forms


ORDERING = ("wait", "arrive", "fence", "sync", "meet", "wgmma_wait", "store_wait", "store_commit", "depend")


def ordering_ops(kernel):
    return [op for op in kernel.body.walk() if op.name in [f"hopper.{name}" for name in ORDERING]]


def without(kernel, *victims):
    """A copy that lacks some ops. Whatever used a deleted wait's results gets the products that it was given."""
    mutant = kernel.clone()
    gone = [twin for op, twin in zip(kernel.body.walk(), mutant.body.walk(), strict=True) if op in victims]
    passed = {result: operand for op in gone for result, operand in zip(op.results, op.operands, strict=False)}
    for op in list(mutant.body.walk()):
        op.operands = [passed.get(operand, operand) for operand in op.operands]
        for body in op.bodies:
            body.ops = [inner for inner in body.ops if inner not in gone]
    return mutant
