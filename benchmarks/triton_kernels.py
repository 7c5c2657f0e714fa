"""Triton's side of the comparison: a persistent TMA matmul tuned for each shape, an attention and a small kernel."""

import ctypes

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver, CudaLauncher, CudaUtils
from triton.compiler import ASTSource
from triton.tools.tensor_descriptor import TensorDescriptor

HOPPER = GPUTarget("cuda", 90, 32)


class BareDriver(CudaDriver):
    """Triton's driver without PyTorch. It always answers with the first GPU and its default stream, at no cost."""

    def __init__(self):
        cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        if cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) or cuda.cuCtxSetCurrent(context):
            raise RuntimeError("the driver cannot start")
        self.utils, self.launcher_cls = CudaUtils(), CudaLauncher

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return HOPPER


class Floats:
    """Managed memory in the form that Triton takes. It is never freed."""

    dtype = tl.float32

    def __init__(self, count):
        address = ctypes.c_uint64()
        if ctypes.CDLL("libcuda.so.1").cuMemAllocManaged(ctypes.byref(address), ctypes.c_size_t(4 * count), 1):
            raise MemoryError
        self.data_ptr = address.value.__index__  # as quick as a tensor's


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


def launch_add(x, y, out):
    add[(1,)](x, y, out, 4096, 4096)


def bare_arguments():
    """Arguments for `launch_add`, which is then ready to run without PyTorch."""
    triton.runtime.driver.set_active(BareDriver())
    return [Floats(4096) for _ in range(3)]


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


def compile_for_hopper(name, launcher=False):
    """Compiles "matmul" or "attention" to a cubin at the tiles of ours. The host code to launch it needs a driver."""
    if name == "matmul":
        function, constants = _matmul.fn, {"TRANSPOSED": False, "BLOCKS": 132, "BM": 128, "BN": 256, "BK": 64}
        boxes, scalars = {"a": [128, 64], "b": [64, 256], "c": [128, 256]}, dict.fromkeys("mnk", "i32")
    else:
        function, constants = _attention, {"BQ": 128, "BS": 128, "D": 128}
        boxes, scalars = {x: [128, 128] for x in ("q", "k", "v", "out")}, {"length": "i32", "scale": "fp32"}
    types = {x: f"tensordesc<bf16{box}>" for x, box in boxes.items()} | scalars | dict.fromkeys(constants, "constexpr")
    source = ASTSource(function, types, constants)
    kernel = triton.compile(source, HOPPER, {"num_warps": 8, "num_stages": 3})
    if launcher:
        CudaLauncher(source, kernel.metadata)
    return kernel.asm["cubin"]
