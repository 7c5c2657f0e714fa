"""What is measured on a GPU, and beside what. To add a shape, a peer or an op, add it to `GROUPS`.

Nothing here imports PyTorch, so that the kernels can be compiled where there is none. Peers are named by their
functions in `peers.py`.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

import cutile as ct
from benchmarks import calls, gradient_cases, kernels, model_cases, user_cases
from benchmarks.case import COPIES, Case, Group, Operand, heads, layer, op, product
from benchmarks.gradient_cases import alibi


def bias_gelu(a, b, bias):
    return ct.ops.matmul(a, b, bias=bias, activation="gelu")


def soft_cap(scores, head, query, key, math):
    return 20.0 * math.tanh(scores * 0.05)


def rows(width, vectors=0, *, elements=2**27, dtype=ct.bfloat16, **options):
    shape = elements // width, width
    return Case(f"{shape[0]}x{width}", (Operand(shape, dtype), *[Operand((width,), dtype)] * vectors), options)


def decode(batch, tokens, page=16, longest=None):
    """Llama 8B's heads, which read 4 KB a token. The first sequence may be the `longest`."""
    lengths = np.array([longest or tokens] + [tokens] * (batch - 1))
    counts = -(-lengths // page)

    def shuffled_pages(q, k, v, table, _):
        used = np.arange(table[1]) < counts[: table[0], None]
        return np.random.default_rng(0).permutation(k[0]).take(used.cumsum(), mode="wrap").reshape(table)

    cache = Operand((int(counts.sum()), page, 8, 128))
    table = Operand((batch, int(counts.max())), ct.int32, contents=shuffled_pages)
    stops = Operand((batch,), ct.int32, contents=lambda q, *rest: lengths[: q[0]])
    label = f"{batch}x{tokens}{f'-longest{longest}' if longest else ''}-page{page}"
    return Case(label, (Operand((batch, 32, 128)), cache, cache, table, stops))


def quantized(m, n, k, format="int4"):
    return Case(f"{m}x{n}x{k}-{format}", (Operand((m, k)), Operand((k, n), scale=k**-0.5, format=format)))


def _uneven_ends(a, b, ends):
    random = np.random.default_rng(0)
    return random.multinomial(a[0], random.dirichlet([2] * b[0])).cumsum()


def experts(groups, tokens, n, k):
    weights = Operand((groups, k, n), transposed=True, scale=k**-0.5)
    operands = Operand((tokens, k)), weights, Operand((groups,), ct.int32, contents=_uneven_ends)
    return Case(f"{groups}x{tokens}x{n}x{k}", operands, flops=2 * tokens * n * k)


def delivered(case, delivery):
    specs = {name: replace(spec, delivery=delivery) for name, spec in kernels.matmul.specs.items() if name != "c"}
    kernel = ct.Kernel(kernels.matmul.function, {**kernels.matmul.specs, **specs})
    return replace(case, label=f"{case.label}-delivery={delivery}", settings={"kernel": kernel})


def scheduled(case, kernel, tile=None, **fields):
    label = ",".join(f"{name}={value}" for name, value in fields.items()).replace("'", "").replace(" ", "")
    settings = {"kernel": kernel.with_schedule(ct.Schedule(**fields)), **(tile or {})}
    return replace(case, label=f"{case.label}-{label or 'default'}", settings=settings)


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
PAGED = [decode(*size) for size in [(1, 32768), (8, 4096), (32, 1024), (256, 1024), (64, 8192), (8, 32768, 256)]]
PAGED += [decode(17, 1000), decode(16, 200, longest=32000)]
INT4 = [quantized(m, n, k) for n, k in [(8192, 8192), (28672, 8192), (8192, 28672)] for m in (1, 16)]
FORMATS = [quantized(16, 8192, 8192, format) for format in ("int8", "int2", "nf4", "mxfp4", "fp8")]
EXPERTS = [experts(*size) for size in [(8, 8192, 14336, 4096), (64, 16384, 1408, 2048), (128, 4096, 1536, 2048)]]
RESNET = [layer(128, *size) for size in [(56, 64), (28, 128), (14, 256), (7, 512)]]
RESNET += [layer(128, *size, 2) for size in [(56, 128), (28, 256), (14, 512)]]

_CUBE, _LONG, _NARROW = product(4096, 4096, 4096), product(512, 512, 32768), {"bn": 128}
_CHANGES = {"depth": [3], "producer": [False], "cluster": [{}, {"N": 2}], "persistent": [False]}
_CHANGES |= {"blocks": [128], "spread": ["contiguous"], "strip": [1], "reverse": [["M"]]}
SCHEDULES = [
    scheduled(_CUBE, kernels.matmul),
    *(scheduled(_CUBE, kernels.matmul, **{name: x}) for name, values in _CHANGES.items() for x in values),
    *(scheduled(_CUBE, kernels.matmul, _NARROW, producer=False, prefetch=x) for x in ("slots", "registers")),
    *(delivered(_CUBE, delivery) for delivery in ("async", "sync")),
    scheduled(_CUBE, kernels.matmul, _NARROW, pingpong=True),
    scheduled(_CUBE, kernels.matmul, _NARROW, coarsen={"N": 2}),
    scheduled(_CUBE, kernels.matmul, _NARROW, warpgroups=1),
    scheduled(_CUBE, kernels.matmul, _NARROW, rings=False),
    *(scheduled(_LONG, kernels.matmul, _NARROW, split=split) for split in (4, "fill", "stream")),
    scheduled(_LONG, kernels.added_matmul, _NARROW, split=8, atomic=True),
    scheduled(product(512, 512, 512), kernels.matmul, sequential=["block"]),
]
OVERLAPS = [scheduled(heads(4096, 128, True), kernels.attention, overlap=overlap) for overlap in (True, False)]
PARSED = ct.parse((Path(__file__).parent.parent / "examples/matmul.tile").read_text("utf-8"))
FILES = [replace(product(n, n, n, transposed=False), settings={"kernel": PARSED}) for n in (256, 4096)]

# Each op at a size where latency is all, beside eager PyTorch.
_FEW = {"elements": 8 * 4096}
TINY = {
    "matmul": product(64, 256, 256),
    "gated_matmul": product(8, 1536, 576, weights=2),
    "attention": heads(128, 64, True, tokens=128, width=512),
    "softmax": rows(4096, **_FEW),
    "rms_norm": rows(4096, 1, eps=1e-5, **_FEW),
    "layer_norm": rows(4096, 2, eps=1e-5, **_FEW),
    "paged_attention": decode(1, 256),
    "quantized_matmul": quantized(1, 1024, 1024),
    "grouped_matmul": experts(8, 64, 512, 512),
    "conv2d": layer(1, 14, 64),
    "linear_attention": replace(model_cases.recurrence(1, 1, 8), small=model_cases.recurrence(1, 1, 2)),
    "linear_cross_entropy": gradient_cases.losses(16, 1024, 256),
    "sample": model_cases.sampling(1, 32000),
}
_TINY_PEERS = {
    "attention": "cudnn",
    "paged_attention": "copy",
    "grouped_matmul": "grouped_mm",
    "linear_attention": "fla",
}

REHEARSAL_EXTENT = 32

GROUPS = [
    Group("matmul", op("matmul"), "matmul", ("cublas",), ("triton",), 0.97, 1.10, LARGE),
    Group("small_matmul", op("matmul"), "matmul", ("cublas",), (), 0.95, 1.3, SMALL),
    Group("fp8_matmul", op("matmul", out_dtype=ct.bfloat16), "matmul", ("scaled_mm",), (), 0.95, 1.10, FP8),
    Group("bias_gelu", bias_gelu, "bias_gelu", ("eager", "compiled"), (), 1.05, 1.3, BIASED),
    Group("gated_matmul", op("gated_matmul"), "gated_matmul", ("eager", "compiled"), (), 1.05, 1.3, GATED),
    Group("attention", op("attention"), "attention", ("cudnn",), ("flash",), 0.95, 1.10, ATTENTION),
    Group("own_attention", calls.attention, "attention", ("flex",), (), 1.3, 2.0, MODIFIED),
    Group("softmax", op("softmax"), "softmax", COPIES, ("compiled",), 0.88, 0.97, SOFTMAX),
    Group("rms_norm", op("rms_norm"), "rms_norm", COPIES, ("compiled",), 0.88, 0.97, RMS_NORM),
    Group("layer_norm", op("layer_norm"), "layer_norm", COPIES, ("compiled",), 0.88, 0.97, LAYER_NORM),
    Group("add", calls.add, "add", COPIES, ("eager",), 0.88, 0.97, PAIRS),
    Group("paged_attention", op("paged_attention"), "paged_attention", COPIES, (), 0.80, 0.95, PAGED),
    Group("int4", op("quantized_matmul"), "quantized_matmul", ("cublas",), ("int4pack",), 2.5, 3.6, INT4),
    Group("formats", op("quantized_matmul"), "quantized_matmul", ("cublas",), (), None, None, FORMATS),
    Group("grouped_matmul", op("grouped_matmul"), "grouped_matmul", ("grouped_mm",), (), 1.0, 1.3, EXPERTS),
    Group("conv2d", op("conv2d"), "conv2d", ("eager",), (), 0.8, 1.1, RESNET),
    *model_cases.GROUPS,
    *user_cases.GROUPS,
    *gradient_cases.GROUPS,
    Group("schedules", calls.matmul, "matmul", ("cublas",), (), None, None, SCHEDULES),
    Group("overlap", calls.attention, "attention", ("cudnn",), (), None, None, OVERLAPS),
    Group("tile_file", calls.matmul, "matmul", ("cublas",), (), None, None, FILES),
    *(
        Group(f"tiny_{name}", op(name), name, (_TINY_PEERS.get(name, "eager"),), (), None, None, [case])
        for name, case in TINY.items()
    ),
]
