"""The library as PyTorch custom ops, `torch.ops.cutile.*`. An op's function here stands for it in a trace."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from cutile.common.dtypes import dtype_of
from cutile.common.invariance import batch_invariant, mode
from cutile.grammar.errors import TileError
from cutile.ops import _gradients  # noqa: F401  (it fills a table)
from cutile.ops._checks import default_dtype, element_type
from cutile.ops._plans import OPS
from cutile.ops._weights import QuantizedWeight
from cutile.runtime.arrays import add_torch_view, torch_dtype
from cutile.runtime.arrays.device import DeviceArray
from cutile.runtime.pytorch.custom_ops import define
from cutile.runtime.pytorch.pinning import pinned, unpinned

_NUMBER_OR_TENSOR = ("seed", "temperature", "top_k", "top_p")  # a schema has a parameter for each form


def _define(
    name: str, parameters: str, results: str, result: Callable[..., Any], op: Callable[..., Any] | None = None
) -> None:
    """The parameters have the names of the op's. The op itself checks its arguments, when it runs.

    A graph runs after `ct.batch_invariant` has been left, so each op also takes whether it was traced within that.
    """
    schema = f"({parameters}, {'' if '*' in parameters else '*, '}bool invariant=False) -> {results}"
    names = [argument.name for argument in torch._C.parse_schema(name + schema).arguments]
    function = op or OPS[name.removesuffix("_out")]

    def run(*args: Any, invariant: bool = False, **keywords: Any) -> Any:
        named = dict(zip(names, args, strict=False)) | keywords
        for option in _NUMBER_OR_TENSOR:
            if (tensor := named.pop(f"{option}_tensor", None)) is not None:
                named[option] = tensor
        with batch_invariant() if invariant else nullcontext():
            made = function(**named)
        return None if name.endswith("_out") else made

    define(name, schema, run, lambda *args, invariant=False, **keywords: result(*args, **keywords))


def _call(name: str, *args: Any, **keywords: Any) -> Any:
    for option in _NUMBER_OR_TENSOR:
        if option in keywords:
            value = keywords[option]
            forms = (None, value) if isinstance(value, torch.Tensor) else (value, None)
            keywords[option], keywords[f"{option}_tensor"] = forms
    return getattr(torch.ops.cutile, name)(*args, **keywords, invariant=mode.is_invariant)


def _like(x: Any, *others: Any, **options: Any) -> Any:
    return x.new_empty(x.shape)


def _product(a: Any, b: Any, terms: list[Any], activation: str | None, out_dtype: Any) -> Any:
    shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:])
    usual = default_dtype(dtype_of(a.dtype), [dtype_of(x.dtype) for x in terms if x is not None], activation)
    return a.new_empty(shape, dtype=out_dtype or torch_dtype(usual))


def _multiplied(
    a: Any, b: Any, bias: Any, a_scale: Any, b_scale: Any, activation: str | None, out_dtype: Any, *others: Any
) -> Any:
    return _product(a, b, [bias, a_scale, b_scale], activation, out_dtype)


def _gated(a: Any, gate: Any, up: Any, out_dtype: Any, precision: Any) -> Any:
    return _product(a, gate, [], "silu", out_dtype)


def _attended(q: Any, k: Any, v: Any, *others: Any, **options: Any) -> Any:
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


def _attended_with_lse(q: Any, k: Any, v: Any, *others: Any) -> tuple[Any, Any]:
    return _attended(q, k, v), q.new_empty(q.shape[:-1], dtype=torch_dtype(dtype_of(q.dtype).arithmetic))


def _recurred(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, ends: Any, *, scale: Any) -> tuple[Any, Any]:
    shape = (q if ends is None else ends).shape[0], v.shape[-2], q.shape[-1], v.shape[-1]
    return q.new_empty(v.shape), q.new_empty(shape, dtype=torch_dtype(dtype_of(q.dtype).arithmetic))


def _sampled(logits: Any, *others: Any) -> Any:
    return logits.new_empty(logits.shape[:-1], dtype=torch.int32)


def _grouped(a: Any, b: Any, ends: Any) -> Any:
    return a.new_empty((a.shape[0], b.shape[2]), dtype=torch_dtype(default_dtype(dtype_of(a.dtype))))


def _convolved(x: Any, w: Any, bias: Any, *, stride: list[int], padding: Any, dilation: list[int], groups: int) -> Any:
    reaches = zip(x.shape[1:3], w.shape[1:3], stride, padding or (0, 0), dilation, strict=True)
    sizes = [(length + 2 * pad - gap * (taps - 1) - 1) // step + 1 for length, taps, step, pad, gap in reaches]
    return x.new_empty((x.shape[0], *(sizes if padding else x.shape[1:3]), w.shape[0]))


def _losses(x: Any, weight: Any, labels: Any, **options: Any) -> Any:
    return x.new_empty(labels.shape, dtype=torch_dtype(dtype_of(x.dtype).arithmetic))


def _quantized(a: Any, arrays: Any, format: str, group: int, shape: list[int]) -> Any:
    return a.new_empty((*a.shape[:-1], shape[1]))


def _with_lse(**arguments: Any) -> Any:
    return OPS["attention"](**arguments, return_lse=True)


def _run_conv2d(x: Any, w: Any, bias: Any, groups: int, **options: list[int] | None) -> Any:
    """A padding of None stands for "same"."""
    pairs = {name: tuple(pair) if pair else "same" for name, pair in options.items()}
    return OPS["conv2d"](x, w, bias=bias, groups=groups, **pairs)


def _run_quantized(a: Any, arrays: list[Any], format: Any, group: int, shape: list[int]) -> Any:
    words, scales, zeros, codebook, order = arrays
    weight = QuantizedWeight(
        format, group, (shape[0], shape[1]), dtype_of(a.dtype), words, scales, zeros, codebook, order, a
    )
    return OPS["quantized_matmul"](a, weight)


_MATMUL = (
    "Tensor a, Tensor b, Tensor? bias, Tensor? a_scale, Tensor? b_scale, "
    "str? activation, ScalarType? out_dtype, str? precision, int? scale_block"
)
_GATED = "Tensor a, Tensor gate, Tensor up, ScalarType? out_dtype, str? precision"
_ATTENTION = (
    "Tensor q, Tensor k, Tensor v, Tensor? q_ends, Tensor? k_ends, Tensor? mask, Tensor? sinks, Tensor? seed_tensor, "
    "bool causal, float? scale, SymInt? window, float? soft_cap, float dropout, SymInt? seed"
)
_PAGED = (
    "Tensor q, Tensor k_pages, Tensor v_pages, Tensor page_table, Tensor lengths, Tensor? q_ends, Tensor? sinks, "
    "*, float? scale, float k_scale, float v_scale, SymInt? window"
)
_CONV = "Tensor x, Tensor w, Tensor? bias, *, int[2] stride, int[2]? padding, int[2] dilation, int groups"
_LINEAR = "Tensor q, Tensor k, Tensor v, Tensor g, Tensor? beta, Tensor? state, Tensor? ends, *, float? scale"
_SAMPLE = (
    "Tensor logits, Tensor? temperature_tensor, Tensor? top_k_tensor, Tensor? top_p_tensor, Tensor? seed_tensor, "
    "float? temperature, SymInt? top_k, float? top_p, SymInt? seed"
)
_QUANTIZED = "Tensor a, Tensor?[] arrays, str format, int group, int[2] shape"

_define("matmul", _MATMUL, "Tensor", _multiplied)
_define("matmul_out", f"{_MATMUL}, Tensor(a!) out", "()", lambda *arguments: None)
_define("gated_matmul", _GATED, "Tensor", _gated)
_define("gated_matmul_out", f"{_GATED}, Tensor(a!) out", "()", lambda *arguments: None)
_define("softmax", "Tensor x, *, int axis=-1", "Tensor", _like)
_define("rms_norm", "Tensor x, Tensor? weight, *, float eps", "Tensor", _like)
_define("layer_norm", "Tensor x, Tensor? weight, Tensor? bias, *, float eps", "Tensor", _like)
_define("attention", _ATTENTION, "Tensor", _attended)
_define("attention_with_lse", _ATTENTION, "(Tensor, Tensor)", _attended_with_lse, _with_lse)
_define("paged_attention", _PAGED, "Tensor", _attended)
_define("linear_attention", _LINEAR, "(Tensor, Tensor)", _recurred)
_define("sample", _SAMPLE, "Tensor", _sampled)
_define("grouped_matmul", "Tensor a, Tensor b, Tensor ends", "Tensor", _grouped)
_define("linear_cross_entropy", "Tensor x, Tensor weight, Tensor labels, *, int ignore_index", "Tensor", _losses)
_define("conv2d", _CONV, "Tensor", _convolved, _run_conv2d)
_define("quantized_matmul", _QUANTIZED, "Tensor", _quantized, _run_quantized)


def _wanted_type(pin: Any) -> Any:
    dtype = unpinned(pin)
    return None if dtype is None else torch_dtype(element_type("out_dtype", dtype))


def _add_view(pin: Any) -> None:
    add_torch_view(unpinned(pin))


torch.compiler.assume_constant_result(_wanted_type)
torch.compiler.assume_constant_result(_add_view)


def _as_tensor(array: Any) -> Any:
    """One of a weight's arrays. It lacks a view if the weight was made from NumPy, or unpickled."""
    if not isinstance(array, DeviceArray):
        return array
    if "torch_view" not in vars(array):
        _add_view(pinned(array))
    return array.torch_view


def _product_into(name: str, *args: Any, out: Any, out_dtype: Any, **named: Any) -> Any:
    named["out_dtype"] = _wanted_type(pinned(out_dtype))
    if out is None:
        return _call(name, *args, **named)
    _call(f"{name}_out", *args, out=out, **named)
    return out


def _attention(*args: Any, causal: Any, return_lse: Any, **named: Any) -> Any:
    return _call("attention_with_lse" if return_lse else "attention", *args, causal=bool(causal), **named)


def _linear_attention(q: Any, k: Any, v: Any, g: Any, beta: Any = None, **named: Any) -> Any:
    return _call("linear_attention", q, k, v, g, beta, **named)


def _conv2d(x: Any, w: Any, *, bias: Any, groups: Any, **options: Any) -> Any:
    pairs: dict[str, Any] = {
        name: value if isinstance(value, tuple) else (value, value) for name, value in options.items()
    }
    if isinstance(padding := options["padding"], str):
        if padding not in ("same", "valid"):
            raise TileError(f"padding is {padding!r}", 'pass numbers, "valid" or "same"')
        pairs["padding"] = None if padding == "same" else (0, 0)
    return _call("conv2d", x, w, bias, groups=groups, **pairs)


def _quantized_matmul(a: Any, weight: QuantizedWeight) -> Any:
    arrays = [_as_tensor(array) for array in weight.arrays]
    return _call("quantized_matmul", a, arrays, weight.format, weight.group, weight.shape)


_ADAPTERS: dict[str, Callable[..., Any]] = {
    "matmul": partial(_product_into, "matmul"),
    "gated_matmul": partial(_product_into, "gated_matmul"),
    "attention": _attention,
    "linear_attention": _linear_attention,
    "conv2d": _conv2d,
    "quantized_matmul": _quantized_matmul,
}


def traced(name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Puts an op in the graph."""
    return _ADAPTERS[name](*args, **keywords) if name in _ADAPTERS else _call(name, *args, **keywords)
