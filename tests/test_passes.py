"""Each pass, once folded, gives `tests/golden/<pass>.tile`. `CUTILE_REGOLD=1` writes them anew.

That each pass keeps a kernel's result is tested in `test_simulator_passes.py`.
"""

import math
import os
from pathlib import Path

import numpy as np
import pytest

import cutile as ct
from cutile.grammar.printer import to_text
from cutile.lowering.passes.fold import fold
from cutile.lowering.pipeline import PASSES, lower

GOLDEN = Path(__file__).parent / "golden"
M, N, K, S = ct.axes("M N K S")


def halves(*shape):
    return np.zeros(shape, np.float16)


@ct.kernel(a=ct.read(M, K), b=ct.read(K, N), c=ct.write(M, N))
def product(a, b, c, *, bm=64, bn=64, precision=None):
    for block in ct.blocks({M: bm, N: bn}):
        acc = ct.zeros(block.shape(M, N))
        for step in block.walk({K: 64}):
            acc += ct.dot(a[step], b[step], over=K, precision=precision)
        c[block] = acc


@ct.kernel(q=ct.read(M, K), k=ct.read(S, K), out=ct.write(M, K))
def two_products(q, k, out):
    for block in ct.blocks({M: 128}):
        acc = ct.zeros(block.shape(M, K))
        for step in block.walk({S: 64}):
            scores = ct.dot(q[step], k[step], over=K)
            acc += ct.dot(ct.relu(scores).astype(ct.float16), k[step.at({S: step.index(S) + 1})], over=S)
        out[block] = acc


@ct.kernel(x=ct.read(M, N), scale=ct.read(N // 32), y=ct.write(M))
def row_sums(x, scale, y):
    for block in ct.blocks({M: 1}):
        total = 0.0
        for step in block.walk({N: 1024}):
            total += (ct.exp(x[step]) * scale[step]).sum(N)
        y[block] = total


@ct.kernel(x=ct.update(N))
def rolled(x):
    for block in ct.blocks({}):
        row = x[block]
        x[block] = ct.concat([row.slice(N, 1, 100), row.slice(N, 0, 1)], N) / ct.maximum(row.max(N), -math.inf)


@ct.kernel(x=ct.read(N, field="u4", dtype=ct.bfloat16), y=ct.write(N))
def unpacked(x, y):
    for block in ct.blocks({N: 1024}):
        y[block] = x[block]


@ct.kernel(x=ct.read(2 * M + S, N), w=ct.read(S, N), y=ct.write(M))
def taps(x, w, y):
    for block in ct.blocks({M: 8}):
        total = 0.0
        for step in block.walk({N: 16}):
            total += (x[step] * w[step]).sum((S, N))
        y[block] = total


@ct.kernel(x=ct.read(M, N), y=ct.write(M, N))
def running(x, y):
    for block in ct.blocks({M: 1}):
        y[block] = x[block].cumsum(N)


@ct.kernel(x=ct.read(2 * M - 1, boundary="clamp"), table=ct.read(K, M), y=ct.write(M))
def every_other(x, table, row, y):
    for block in ct.blocks({M: 128}):
        y[block] = x[block] + table[block.at({K: row})]


def matmul(schedule=None, dtype=np.float16, **constants):
    kernel = product.with_schedule(schedule or ct.Schedule())
    return kernel.trace(*(np.zeros((256, 256), dtype) for _ in "abc"), **constants)


def rows(schedule=None):
    return row_sums.with_schedule(schedule or ct.Schedule()).trace(halves(8, 4096), halves(128), halves(8))


CASES = {
    matmul: "windows fold contract unmask products rings choose chain distribute roles epilogue allocate meetings",
    rows: "repeats widen algebra split layouts defer exchange select fuse",
    lambda: rows(ct.Schedule(depth=2)): "early prefetch",
    lambda: matmul(ct.Schedule(split=2)): "share",
    lambda: matmul(dtype=np.float32): "multiply",
    lambda: two_products.trace(halves(256, 64), halves(256, 64), halves(256, 64)): "gathers hoist rotate",
    lambda: rolled.trace(np.zeros(100, np.float32)): "shapes pad order",
    lambda: running.trace(*(np.zeros((4, 512), np.float32) for _ in "xy")): "scan",
    lambda: taps.trace(halves(100, 32), halves(3, 32), halves(49)): "halos",
    lambda: unpacked.trace(np.zeros(512, np.int32), halves(4096)): "decode",
    lambda: every_other.trace(halves(4096), halves(3, 2048), np.int64(1), halves(2048)): "narrow saturate",
}
TRACES = {name: trace for trace, names in CASES.items() for name in names.split()}


def text_of(kernel):
    """Notes name lines of this file, so they are left out."""
    bare = kernel.clone()
    bare.attributes.pop("notes", None)
    return to_text(bare, locations=False)


@pytest.mark.parametrize("name", PASSES)
def test_a_pass_gives_its_golden_file(name):
    kernel = TRACES[name]().ir
    history = [("trace", kernel)]
    lower(kernel, after=lambda step, ir: history.append((step, ir.clone())))
    at = [step for step, _ in history].index(name)
    (_, before), (_, after), golden = history[at - 1], history[at], GOLDEN / f"{name}.tile"
    assert text_of(after) != text_of(before)
    text = text_of(after if name == "fuse" else fold(after))
    if os.environ.get("CUTILE_REGOLD"):
        golden.write_text(text)
    assert text == golden.read_text()
