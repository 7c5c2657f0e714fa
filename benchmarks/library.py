"""One call of each of the library's kernels at its default schedule, for the checks that need no GPU."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple
from unittest import mock

import numpy as np

import cutile as ct
from benchmarks import calls, model_cases, user_cases
from benchmarks.case import Case, heads, product
from benchmarks.cases import bias_gelu, decode, experts, layer, op, quantized, rows
from cutile.runtime.arrays import device


class Call(NamedTuple):
    """`shares` scales the traffic that is expected of operands which a tile reads only in part, or more than once."""

    function: Callable
    case: Case
    shares: Mapping[str, float] = {}

    def launches(self):
        """For each, the first-level IR that it would run on an H100, with its arguments and extents. Nothing runs."""
        inputs = list(self.case.inputs(lambda x: np.empty(x.stored, x.dtype.numpy), np.asarray))
        with mock.patch("cutile.simulator.simulate") as simulate:
            self.case.run(self.function, *inputs)
        return [call.args for call in simulate.call_args_list]

    def simulated(self):
        return self.launches()[-1]

    def launch(self):
        """Runs it on the device, with whatever fresh memory holds for floats."""
        self.case.run(self.function, *blank_inputs(self.case))


def blank_inputs(case, ordinal=0):
    """The floats lie side by side, so that which of their lines clash in a cache does not change from run to run."""
    sizes = [math.prod(x.shape) * x.dtype.size for x in case.operands if not x.contents and not x.format]
    *starts, total = itertools.accumulate((size + -size % 256 for size in sizes), initial=0)
    memory = device.empty((total,), ct.uint8, ordinal)
    pieces = (memory[start : start + size] for start, size in zip(starts, sizes, strict=True))
    return list(case.inputs(lambda x: next(pieces).view(x.dtype).reshape(x.stored), lambda x: ct.to_device(x, ordinal)))


def _attention(count, dim, causal=False, seen=1.0, **options):
    case = heads(4096, dim, causal, tokens=4096, width=count * dim)
    return Call(op("attention", **options), case, {"k": seen, "v": seen})


def _paged(batch, tokens, **options):
    return Call(op("paged_attention"), decode(batch, tokens, **options), {"k": 1 / batch, "v": 1 / batch})


def _rows(name, height, width, vectors=0, rows_in_tile=1, **options):
    """Each row's threads load the vectors for themselves, through the L1."""
    shares = dict.fromkeys(["weight", "bias"], rows_in_tile)
    return Call(op(name), rows(width, vectors, elements=height * width, **options), shares)


LIBRARY = {
    "matmul 4096x4096x4096": Call(op("matmul"), product(4096, 4096, 4096)),
    "matmul 3000x5000x1000, b row-major": Call(op("matmul"), product(3000, 5000, 1000, transposed=False)),
    "matmul 16x6144x4096": Call(op("matmul"), product(16, 6144, 4096)),
    "matmul 256x4096x4096": Call(op("matmul"), product(256, 4096, 4096)),
    "matmul 512x512x32768": Call(op("matmul"), product(512, 512, 32768)),
    "matmul fp8 2048x4096x2048": Call(op("matmul"), product(2048, 4096, 2048, ct.float8_e4m3fn)),
    "matmul int8 2048x4096x2048": Call(op("matmul"), product(2048, 4096, 2048, ct.int8)),
    "matmul bias gelu 4096x3072x768": Call(bias_gelu, product(4096, 3072, 768, bias=True)),
    "gated_matmul 2048x2048x1024": Call(op("gated_matmul"), product(2048, 2048, 1024, weights=2)),
    "attention 8x4096x64": _attention(8, 64),
    "attention causal 12x4096x64": _attention(12, 64, True, 35 / 64),
    "attention 8x4096x128": _attention(8, 128),
    "attention 4x4096x256": _attention(4, 256),
    "attention causal 16x4096x128": _attention(16, 128, True, 33 / 64),
    "attention window soft cap 8x4096x128": _attention(8, 128, True, 9 / 32, window=1024, soft_cap=30.0),
    "softmax float32 16384x1024": _rows("softmax", 16384, 1024, dtype=ct.float32),
    "softmax 32x262144": _rows("softmax", 32, 262144),
    "rms_norm 1024x4096": _rows("rms_norm", 1024, 4096, 1, eps=1e-5),
    "rms_norm 1024x5120": _rows("rms_norm", 1024, 5120, 1, eps=1e-5),
    "layer_norm 4096x768": _rows("layer_norm", 4096, 768, 2, rows_in_tile=4, eps=1e-5),
    "layer_norm 512x16384": _rows("layer_norm", 512, 16384, 2, eps=1e-5),
    "paged_attention 1x16384": _paged(1, 16384),
    "paged_attention 16x1024": _paged(16, 1024),
    "paged_attention 17x1024": _paged(17, 1024),
    "paged_attention 16x256, one of 16384": _paged(16, 256, longest=16384),
    "quantized_matmul int4 8x10240x8192": Call(op("quantized_matmul"), quantized(8, 10240, 8192)),
    "quantized_matmul int4 16x8192x8192": Call(op("quantized_matmul"), quantized(16, 8192, 8192)),
    "grouped_matmul 8x4096x2048x1024": Call(op("grouped_matmul"), experts(8, 4096, 2048, 1024), {"b": 1.125 / 8}),
    "conv2d 32x56x56x64": Call(op("conv2d"), layer(32, 56, 64), {"x": 9}),
    "conv2d 128x14x14x256": Call(op("conv2d"), layer(128, 14, 256), {"x": 9}),
}

_ROW_SCALED, _BLOCK_SCALED = (model_cases.scaled(4096, 4096, 4096, cover) for cover in ("row", "block"))

# Calls whose masks, barriers or several launches put them outside the rules for loops and traffic. None may spill.
OTHERS = {
    "attention, 8x4 queries on 4096 keys": Call(op("attention"), model_cases.speculation(8, 4, 4096)),
    "paged_attention, 8x4 queries on 4096 keys": Call(
        model_cases.paged_queries, model_cases.several_queries(8, 4, 4096)
    ),
    "paged_attention, 2x512 queries on 2048 keys": Call(
        model_cases.paged_queries, model_cases.several_queries(2, 512, 2048)
    ),
    "paged_attention latent 132x16x1024": Call(model_cases.latent_decode, model_cases.latent(132, 16, 1024)),
    "paged_attention latent 66x128x1024": Call(model_cases.latent_decode, model_cases.latent(66, 128, 1024)),
    "matmul fp8, row scales, 4096x4096x4096": Call(model_cases.scaled_matmul, _ROW_SCALED),
    "matmul fp8, block scales, 4096x4096x4096": Call(model_cases.scaled_matmul, _BLOCK_SCALED),
    "linear_attention delta rule 11x1024x12": Call(op("linear_attention"), model_cases.recurrence(11, 1024, 12)),
    "linear_attention Mamba-2 11x1024x12": Call(op("linear_attention"), model_cases.recurrence(11, 1024, 12, False)),
    "linear_attention delta rule 1x32768x8": Call(op("linear_attention"), model_cases.recurrence(1, 32768, 8)),
    "sample 256x131072": Call(op("sample"), model_cases.sampling(256, 131072)),
    "sample 256x131072, top 50 and 0.9": Call(op("sample"), model_cases.sampling(256, 131072, top_k=50, top_p=0.9)),
    "sample 256x131072, top 0.9": Call(op("sample"), model_cases.sampling(256, 131072, top_p=0.9)),
    "cumsum 1056x8192": Call(calls.cumsum, user_cases.rows(1056, 8192)),
    "cumsum 1x8388608": Call(calls.long_cumsum, user_cases.rows(1, 2**23)),
    "linear_scan 1056x4096": Call(calls.linear_scan, user_cases.decaying(1056, 4096)),
    "dropout 4096x4096": Call(calls.dropout, user_cases.dropping(4096, 4096)),
}
