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
Q, S, D, E = ct.axes("Q S D E")


def matmul_with(a=None, b=None, **schedule):
    specs = {"a": ct.read(M, K, delivery=a), "b": ct.read(K, N, delivery=b), "c": ct.write(M, N)}
    return ct.kernel(**specs)(matmul.function).with_schedule(ct.Schedule(**schedule))


@ct.kernel(**causal_attention.attention.specs)
def attention(q, k, v, out, scale, keys, *, bs):
    """The number of keys is not a constant here."""
    causal_attention.attention.function(q, k, v, out, scale, keys=keys, bs=bs)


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


def softmax_case(height, width, **constants):
    return Case(softmax, (normal(height, width, dtype=ct.float32), np.zeros((height, width), np.float32)), constants)


def sums_case(schedule, height=75, **constants):
    arguments = normal(height, 328, dtype=ct.float32), np.zeros(height, np.float32)
    defaults = {"delivery": None, "staging": None}
    return Case(row_sums.with_schedule(ct.Schedule(**schedule)), arguments, defaults | constants)


_NARROW = {"bn": 128}
_CASES = {
    "cluster": lambda: matmul_case(300, 264, 200, cluster={M: 2}, depth=2),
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
