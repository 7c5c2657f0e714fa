"""Triton's side of the comparison: a persistent TMA matmul that is tuned for each shape, and a small kernel."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


def _size_boxes(arguments):
    bm, bn, bk = arguments["BM"], arguments["BN"], arguments["BK"]
    arguments["a"].block_shape = [bm, bk]
    arguments["b"].block_shape = [bn, bk] if arguments["TRANSPOSED"] else [bk, bn]
    arguments["c"].block_shape = [bm, bn]


CONFIGS = [
    triton.Config({"BM": 128, "BN": bn, "BK": 64}, num_warps=warps, num_stages=stages, pre_hook=_size_boxes)
    for bn, warps, stages in [(256, 8, 3), (128, 8, 5), (128, 4, 4)]
]


@triton.autotune(CONFIGS, key=["m", "n", "k", "TRANSPOSED"])
@triton.jit
def _matmul(
    a,
    b,
    c,
    m,
    n,
    k,
    TRANSPOSED: tl.constexpr,
    BLOCKS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    rows, columns = tl.cdiv(m, BM), tl.cdiv(n, BN)
    for tile in tl.range(tl.program_id(0), rows * columns, BLOCKS, flatten=True):
        first, within = tile // (8 * columns) * 8, tile % (8 * columns)  # strips of 8 rows, for the L2
        height = min(rows - first, 8)
        row, column = (first + within % height) * BM, within // height * BN
        acc = tl.zeros((BM, BN), tl.float32)
        for step in range(tl.cdiv(k, BK)):
            right = b.load([column, step * BK]).T if TRANSPOSED else b.load([step * BK, column])
            acc = tl.dot(a.load([row, step * BK]), right, acc)
        c.store([row, column], acc.to(c.dtype))


def matmul(a, b):
    (m, k), n, transposed = a.shape, b.shape[1], b.stride(0) == 1
    c = a.new_empty(m, n)
    blocks = torch.cuda.get_device_properties(a.device).multi_processor_count
    maps = [TensorDescriptor.from_tensor(x, [1, 1]) for x in (a, b.T if transposed else b, c)]
    _matmul[(blocks,)](*maps, m, n, k, transposed, blocks)
    return c


@triton.jit
def add(x, y, out, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    tl.store(out + places, tl.load(x + places, inside) + tl.load(y + places, inside), inside)
