"""The cases of the ops that serve language models: speculation, latent caches, recurrences, fp8 and sampling."""

from dataclasses import replace

import numpy as np

import cutile as ct
from benchmarks.case import COPIES, Case, Group, Operand, op, product, shuffled


def speculation(batch, queries, keys):
    """Llama 8B's heads."""
    operands = Operand((batch, 32, queries, 128)), *[Operand((batch, 8, keys, 128))] * 2
    return Case(f"{batch}x{queries}x{keys}", operands, {"causal": True})


def _paging(batch, tokens, page):
    pages = tokens // page
    table = Operand((batch, pages), ct.int32, contents=lambda *_: shuffled(batch * pages).reshape(batch, pages))
    return table, Operand((batch,), ct.int32, contents=lambda *_: np.full(batch, tokens))


def several_queries(batch, queries, keys):
    """The same heads, on a paged cache."""
    cache = Operand((batch * keys // 16, 16, 8, 128))
    ends = Operand((batch,), ct.int32, contents=lambda *_: queries * np.arange(1, batch + 1))
    operands = Operand((batch * queries, 32, 128)), cache, cache, *_paging(batch, keys, 16), ends
    flops = 4 * batch * queries * (keys - queries / 2) * 32 * 128
    return Case(f"{batch}x{queries}x{keys}", operands, flops=flops if queries > 64 else 0)


def paged_queries(q, k_pages, v_pages, table, lengths, ends):
    return ct.ops.paged_attention(q, k_pages, v_pages, table, lengths, q_ends=ends)


def latent(batch, count, tokens):
    operands = Operand((batch, count, 576)), Operand((batch * tokens // 64, 64, 1, 576)), *_paging(batch, tokens, 64)
    return Case(f"{batch}x{count}x{tokens}", operands, flops=2 * batch * count * tokens * 1088 if count > 64 else 0)


def latent_decode(q, cache, table, lengths):
    return ct.ops.paged_attention(q, cache, cache[..., :512], table, lengths)


def recurrence(batch, length, count, delta_rule=True):
    shape, uniform = (batch, length, count, 128), np.random.default_rng(0).random
    gates = [Operand(shape[:3], ct.float32, contents=lambda *_, by=by: by * uniform(shape[:3])) for by in (-0.1, 1)]
    operands = Operand(shape), Operand(shape, scale=128**-0.5), Operand(shape), *gates[: 1 + delta_rule]
    return Case(f"{batch}x{length}x{count}", operands)


def scaled(m, n, k, cover):
    """Scales for each "row" and column, or for DeepSeek-V3's "block", laid out as cuBLAS wants them."""
    case, shapes = product(m, n, k, ct.float8_e4m3fn), [(m, 1), (1, n)]
    shapes = shapes if cover == "row" else [(m, k // 128), (k // 128, n // 128)]
    scales = [Operand(shape, ct.float32, transposed=cover == "block") for shape in shapes]
    return replace(case, label=f"{case.label}-{cover}", operands=(*case.operands, *scales))


def scaled_matmul(a, b, a_scale, b_scale):
    return ct.ops.matmul(a, b, a_scale=a_scale, b_scale=b_scale)


def _is_kept(tokens, logits, top_k=None, top_p=1.0):
    """Contenders draw different tokens, so what is compared is whether the filters keep each."""
    weights = logits.float().softmax(-1)
    is_ahead = weights > weights.gather(1, tokens.long()[:, None])
    return (is_ahead.sum(1) < (top_k or logits.shape[1])) & ((weights * is_ahead).sum(1) < top_p + 0.01)


def _logits(shape):
    """They are far flatter than a model's, which is the slow case of `top_p`."""
    return 3 * np.random.default_rng(0).standard_normal(shape, np.float32)


def sampling(rows, width, dtype=ct.bfloat16, **options):
    label = "-".join([f"{rows}x{width}", str(dtype), *(f"{name}={value}" for name, value in options.items())])
    logits = Operand((rows, width), dtype, contents=_logits)
    return Case(label, (logits,), options, settings={"seed": 0}, compared=_is_kept)


def _cases(make, sizes, small):
    return [replace(make(*size), small=make(*small)) for size in sizes]


_SPECULATION = _cases(speculation, [(8, 4, 4096), (64, 4, 2048), (1, 8, 32768)], (1, 2, 32))
_PAGED_SPECULATION = _cases(several_queries, [(8, 4, 4096), (64, 4, 2048)], (2, 2, 32))
_PREFILL = _cases(several_queries, [(2, 512, 2048), (4, 2048, 8192)], (2, 2, 32))
_LATENT, _WIDE_LATENT = (_cases(latent, [(132, n, 2048), (40, n, 8192)], (2, n, 64)) for n in (16, 128))
_LENGTHS = [(11, 1024, 12), (8, 2048, 32), (4, 4096, 32), (1, 32768, 8)]
_MAMBA, _DELTA = (_cases(recurrence, [(*size, x) for size in _LENGTHS], (1, 70, 2, x)) for x in (False, True))
_LAYERS = [(4096, 4096, 4096), (4096, 7168, 2048), (8192, 2048, 7168)]
_BY_ROW, _BY_BLOCK = (_cases(scaled, [(*size, x) for size in _LAYERS], (128, 128, 512, x)) for x in ("row", "block"))
_FILTERS = [{}, {"top_k": 50}, {"top_k": 50, "top_p": 0.9}, {"top_p": 0.9}]
_SAMPLING = [sampling(rows, 131072, **options) for rows in (256, 1) for options in _FILTERS]

GROUPS = [
    Group("speculation", op("attention"), "attention", COPIES, ("flash_4",), 0.8, 0.95, _SPECULATION),
    Group("paged_speculation", paged_queries, "paged_attention", COPIES, (), 0.8, 0.95, _PAGED_SPECULATION),
    Group("chunked_prefill", paged_queries, "paged_attention", ("paged_flash_4",), (), None, None, _PREFILL),
    Group("latent_decode", latent_decode, "latent_decode", COPIES, (), 0.8, 0.95, _LATENT),
    Group("wide_latent_decode", latent_decode, "latent_decode", COPIES, (), None, None, _WIDE_LATENT),
    Group("mamba2", op("linear_attention"), "linear_attention", ("fla",), ("copy",), None, None, _MAMBA),
    Group("gated_delta_rule", op("linear_attention"), "linear_attention", ("fla",), ("copy",), 2.5, 4.0, _DELTA),
    Group("row_scaled_matmul", scaled_matmul, "scaled_matmul", ("scaled_mm",), (), 0.95, 1.1, _BY_ROW),
    Group("block_scaled_matmul", scaled_matmul, "scaled_matmul", ("scaled_mm",), (), 0.95, 1.1, _BY_BLOCK),
    Group("sample", op("sample"), "sample", ("eager",), ("read",), None, None, _SAMPLING),
]
