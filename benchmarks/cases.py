"""What is measured on a GPU, and beside what. To add a shape, a peer or an op, add it to `GROUPS`.

Nothing here imports PyTorch, so that the kernels can be compiled where there is none. Peers are named by their
functions in `peers.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import cutile as ct
from benchmarks import kernels
from cutile.runtime.arrays import empty_like


class Operand(NamedTuple):
    """A random input. One that is `transposed` is stored with its last two dimensions swapped, as weights are."""

    shape: tuple[int, ...]
    dtype: ct.DType = ct.bfloat16
    transposed: bool = False
    scale: float = 1.0

    @property
    def stored(self):
        return (*self.shape[:-2], *self.shape[:-3:-1]) if self.transposed else self.shape


@dataclass(frozen=True)
class Case:
    label: str
    operands: tuple[Operand, ...]
    options: dict = field(default_factory=dict)  # keyword arguments for every contender
    flops: float = 0  # for a kernel bound by memory, none


@dataclass(frozen=True)
class Group:
    """Cases that share a target. `bar` and `goal` are speeds relative to the fastest of the `rivals`."""

    name: str
    ours: Callable
    reference: str
    rivals: tuple[str, ...]
    also: tuple[str, ...]
    bar: float
    goal: float
    cases: list[Case]


def op(name, **fixed):
    return lambda *args, **options: getattr(ct.ops, name)(*args, **fixed, **options)


def bias_gelu(a, b, bias):
    return ct.ops.matmul(a, b, bias=bias, activation="gelu")


def own_attention(q, k, v, *, kernel=kernels.attention, causal=True, **constants):
    kernel(q, k, v, out := empty_like(q), q.shape[-1] ** -0.5, **constants)
    return out


def own_add(x, y):
    kernels.add(x, y, out := empty_like(x))
    return out


def alibi(scores, head, query, key, math):
    return scores + (key - query) * math.exp2((head + 1) * -0.5)


def soft_cap(scores, head, query, key, math):
    return 20.0 * math.tanh(scores * 0.05)


def product(m, n, k, dtype=ct.bfloat16, *, transposed=True, weights=1, bias=False):
    b = Operand((k, n), dtype, transposed, 1.0 if dtype.size == 1 else k**-0.5)
    operands = (Operand((m, k), dtype), *[b] * weights, *[Operand((n,))] * bias)
    return Case(f"{m}x{n}x{k}{'' if transposed else '-nn'}", operands, flops=2 * m * n * k * weights)


def heads(length, dim, causal, **options):
    """16,384 tokens of a model 2,048 wide."""
    shape = (16384 // length, 2048 // dim, length, dim)
    words = [f"{length}x{dim}", *["causal"] * causal, *(value.__name__ for value in options.values())]
    flops = 4 * 16384 * length * 2048 / (1 + causal)
    return Case("-".join(words), (Operand(shape),) * 3, {"causal": causal, **options}, flops)


def rows(width, vectors=0, **options):
    """256 MB of rows."""
    return Case(
        f"{2**27 // width}x{width}", (Operand((2**27 // width, width)), *[Operand((width,))] * vectors), options
    )


LLAMA_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
LLAMA_70B = [(10240, 8192), (57344, 8192), (8192, 28672)]
CUBES = [(n, n, n) for n in (2048, 4096, 8192)]
LAYERS = [(m, n, k) for m in (1024, 8192) for n, k in LLAMA_8B + LLAMA_70B]
FEW_ROWS = [(m, n, k) for m in (1, 16, 256) for n, k in LLAMA_8B[::3] + LLAMA_70B[:2]]
MLPS = [(2048, 14336, 4096), (8192, 3072, 768), (8192, 8192, 2048)]
WIDTHS = [256, 1000, 4096, 16384, 65536, 262144]

LARGE = [product(*size) for size in CUBES + LAYERS]
LARGE += [product(*size, transposed=False) for size in [(4096, 4096, 4096), (3000, 5000, 1000)]]
SMALL = [product(*size) for size in [*FEW_ROWS, (512, 512, 32768)]]
FP8 = [product(*size, ct.float8_e4m3fn) for size in [*CUBES, (4096, 28672, 4096)]]
BIASED = [product(*size, bias=True) for size in MLPS]
GATED = [product(*size, weights=2) for size in MLPS]
ATTENTION = [heads(n, dim, causal) for dim in (64, 128, 256) for causal in (False, True) for n in (1024, 4096, 16384)]
MODIFIED = [heads(n, 128, True, modify=modify) for modify in (alibi, soft_cap) for n in (2048, 8192)]
SOFTMAX = [rows(width) for width in WIDTHS]
RMS_NORM = [rows(width, 1, eps=1e-5) for width in WIDTHS]
LAYER_NORM = [rows(width, 2, eps=1e-5) for width in WIDTHS]
PAIRS = [Case("16384x8192", (Operand((16384, 8192)),) * 2)]
COPIES = ("copy", "negate")

GROUPS = [
    Group("matmul", op("matmul"), "matmul", ("cublas",), ("triton",), 0.97, 1.10, LARGE),
    Group("small_matmul", op("matmul"), "matmul", ("cublas",), (), 0.95, 1.3, SMALL),
    Group("fp8_matmul", op("matmul", out_dtype=ct.bfloat16), "matmul", ("scaled_mm",), (), 0.95, 1.10, FP8),
    Group("bias_gelu", bias_gelu, "bias_gelu", ("eager", "compiled"), (), 1.05, 1.3, BIASED),
    Group("gated_matmul", op("gated_matmul"), "gated_matmul", ("eager", "compiled"), (), 1.05, 1.3, GATED),
    Group("attention", op("attention"), "attention", ("cudnn",), ("flash",), 0.95, 1.10, ATTENTION),
    Group("own_attention", own_attention, "attention", ("flex",), (), 1.3, 2.0, MODIFIED),
    Group("softmax", op("softmax"), "softmax", COPIES, ("compiled",), 0.88, 0.97, SOFTMAX),
    Group("rms_norm", op("rms_norm"), "rms_norm", COPIES, ("compiled",), 0.88, 0.97, RMS_NORM),
    Group("layer_norm", op("layer_norm"), "layer_norm", COPIES, ("compiled",), 0.88, 0.97, LAYER_NORM),
    Group("add", own_add, "add", COPIES, ("eager",), 0.88, 0.97, PAIRS),
]
