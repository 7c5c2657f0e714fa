"""Triton's side of the comparison: a persistent TMA matmul tuned for each shape, an attention and a small kernel."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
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
    import torch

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


@triton.jit
def _attention(q, k, v, out, length, scale, BQ: tl.constexpr, BS: tl.constexpr, D: tl.constexpr):
    first, head = tl.program_id(0) * BQ, tl.program_id(1) * length
    queries = q.load([head + first, 0])
    top, total = tl.full((BQ,), -float("inf"), tl.float32), tl.zeros((BQ,), tl.float32)
    acc = tl.zeros((BQ, D), tl.float32)
    for key in range(0, first + BQ, BS):
        scores = tl.dot(queries, k.load([head + key, 0]).T) * scale
        scores = tl.where(key + tl.arange(0, BS)[None, :] <= first + tl.arange(0, BQ)[:, None], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total, top = total * decay + tl.sum(weights, 1), new_top
        acc = tl.dot(weights.to(v.dtype), v.load([head + key, 0]), acc * decay[:, None])
    out.store([head + first, 0], (acc / total[:, None]).to(out.dtype))


def compile_for_hopper(name):
    """Compiles "matmul" or "attention" to a cubin at the tiles of ours, with no GPU."""
    if name == "matmul":
        function, constants = _matmul.fn, {"TRANSPOSED": False, "BLOCKS": 132, "BM": 128, "BN": 256, "BK": 64}
        boxes, scalars = {"a": [128, 64], "b": [64, 256], "c": [128, 256]}, dict.fromkeys("mnk", "i32")
    else:
        function, constants = _attention, {"BQ": 128, "BS": 128, "D": 128}
        boxes, scalars = {x: [128, 128] for x in ("q", "k", "v", "out")}, {"length": "i32", "scale": "fp32"}
    types = {x: f"tensordesc<bf16{box}>" for x, box in boxes.items()} | scalars | dict.fromkeys(constants, "constexpr")
    source = ASTSource(function, types, constants)
    return triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 8, "num_stages": 3}).asm["cubin"]
