"""The library as PyTorch custom ops, `torch.ops.cutile.*`. An op's function here stands for it in a trace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from cutile.common.dtypes import dtype_of
from cutile.ops._checks import default_dtype, element_type
from cutile.ops._plans import OPS
from cutile.ops._weights import QuantizedWeight
from cutile.runtime.arrays import add_torch_view, torch_dtype
from cutile.runtime.arrays.device import DeviceArray
from cutile.runtime.pytorch.custom_ops import define
from cutile.runtime.pytorch.pinning import pinned, unpinned


def _define(name: str, schema: str, result: Callable[..., Any], op: Callable[..., Any] | None = None) -> None:
    """The schema has the names of the op's parameters. The op itself checks its arguments, when it runs."""
    names = [argument.name for argument in torch._C.parse_schema(name + schema).arguments]
    function = op or OPS[name.removesuffix("_out")]

    def run(*args: Any, **keywords: Any) -> Any:
        made = function(**dict(zip(names, args, strict=False)), **keywords)
        return None if name.endswith("_out") else made

    define(name, schema, run, result)


def _like(x: Any, *others: Any, **options: Any) -> Any:
    return x.new_empty(x.shape)


def _product(a: Any, b: Any, bias: Any, activation: str | None, out_dtype: Any, precision: Any) -> Any:
    shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    usual = default_dtype(dtype_of(a.dtype), None if bias is None else dtype_of(bias.dtype), activation)
    return a.new_empty(shape, dtype=out_dtype or torch_dtype(usual))


def _gated(a: Any, gate: Any, up: Any, out_dtype: Any, precision: Any) -> Any:
    return _product(a, gate, None, "silu", out_dtype, precision)


def _attended(q: Any, k: Any, v: Any, *others: Any, **options: Any) -> Any:
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


def _attended_with_lse(q: Any, k: Any, v: Any, *others: Any) -> tuple[Any, Any]:
    return _attended(q, k, v), q.new_empty(q.shape[:-1], dtype=torch_dtype(dtype_of(q.dtype).arithmetic))


def _grouped(a: Any, b: Any, ends: Any) -> Any:
    return a.new_empty((a.shape[0], b.shape[2]), dtype=torch_dtype(default_dtype(dtype_of(a.dtype), None, None)))


def _convolved(x: Any, w: Any, *, stride: list[int], padding: list[int], dilation: list[int]) -> Any:
    reaches = zip(x.shape[1:3], w.shape[1:3], stride, padding, dilation, strict=True)
    sizes = [(length + 2 * pad - gap * (taps - 1) - 1) // step + 1 for length, taps, step, pad, gap in reaches]
    return x.new_empty((x.shape[0], *sizes, w.shape[0]))


def _quantized(a: Any, arrays: Any, format: str, group: int, shape: list[int]) -> Any:
    return a.new_empty((*a.shape[:-1], shape[1]))


def _with_lse(**arguments: Any) -> Any:
    return OPS["attention"](**arguments, return_lse=True)


def _run_conv2d(x: Any, w: Any, **options: list[int]) -> Any:
    return OPS["conv2d"](x, w, **{name: (first, second) for name, (first, second) in options.items()})


def _run_quantized(a: Any, arrays: list[Any], format: Any, group: int, shape: list[int]) -> Any:
    words, scales, zeros, codebook, order = arrays
    weight = QuantizedWeight(
        format, group, (shape[0], shape[1]), dtype_of(a.dtype), words, scales, zeros, codebook, order, a
    )
    return OPS["quantized_matmul"](a, weight)


_MATMUL = "Tensor a, Tensor b, Tensor? bias, str? activation, ScalarType? out_dtype, str? precision"
_GATED = "Tensor a, Tensor gate, Tensor up, ScalarType? out_dtype, str? precision"
_ATTENTION = (
    "Tensor q, Tensor k, Tensor v, Tensor? q_ends, Tensor? k_ends, "
    "bool causal, float? scale, SymInt? window, float? soft_cap"
)
_PAGED = (
    "Tensor q, Tensor k_pages, Tensor v_pages, Tensor page_table, Tensor lengths, "
    "*, float? scale, float k_scale, float v_scale"
)
_CONV = "Tensor x, Tensor w, *, int[2] stride, int[2] padding, int[2] dilation"
_QUANTIZED = "Tensor a, Tensor?[] arrays, str format, int group, int[2] shape"

_define("matmul", f"({_MATMUL}) -> Tensor", _product)
_define("matmul_out", f"({_MATMUL}, Tensor(a!) out) -> ()", lambda *arguments: None)
_define("gated_matmul", f"({_GATED}) -> Tensor", _gated)
_define("gated_matmul_out", f"({_GATED}, Tensor(a!) out) -> ()", lambda *arguments: None)
_define("softmax", "(Tensor x) -> Tensor", _like)
_define("rms_norm", "(Tensor x, Tensor? weight, *, float eps) -> Tensor", _like)
_define("layer_norm", "(Tensor x, Tensor? weight, Tensor? bias, *, float eps) -> Tensor", _like)
_define("attention", f"({_ATTENTION}) -> Tensor", _attended)
_define("attention_with_lse", f"({_ATTENTION}) -> (Tensor, Tensor)", _attended_with_lse, _with_lse)
_define("paged_attention", f"({_PAGED}) -> Tensor", _attended)
_define("grouped_matmul", "(Tensor a, Tensor b, Tensor ends) -> Tensor", _grouped)
_define("conv2d", f"({_CONV}) -> Tensor", _convolved, _run_conv2d)
_define("quantized_matmul", f"({_QUANTIZED}) -> Tensor", _quantized, _run_quantized)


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


def _product_into(name: str, out: Any, *arguments: Any) -> Any:
    if out is None:
        return getattr(torch.ops.cutile, name)(*arguments)
    getattr(torch.ops.cutile, f"{name}_out")(*arguments, out)
    return out


def _matmul(a: Any, b: Any, *, bias: Any, activation: Any, out: Any, out_dtype: Any, precision: Any) -> Any:
    return _product_into("matmul", out, a, b, bias, activation, _wanted_type(pinned(out_dtype)), precision)


def _gated_matmul(a: Any, gate: Any, up: Any, *, out: Any, out_dtype: Any, precision: Any) -> Any:
    return _product_into("gated_matmul", out, a, gate, up, _wanted_type(pinned(out_dtype)), precision)


def _attention(q: Any, k: Any, v: Any, *, causal: Any, return_lse: Any, **named: Any) -> Any:
    op = torch.ops.cutile.attention_with_lse if return_lse else torch.ops.cutile.attention
    return op(q, k, v, causal=bool(causal), **named)


def _conv2d(x: Any, w: Any, **options: Any) -> Any:
    pairs = {name: value if isinstance(value, tuple) else (value, value) for name, value in options.items()}
    return torch.ops.cutile.conv2d(x, w, **pairs)


def _quantized_matmul(a: Any, weight: QuantizedWeight) -> Any:
    arrays = [_as_tensor(array) for array in weight.arrays]
    return torch.ops.cutile.quantized_matmul(a, arrays, weight.format, weight.group, weight.shape)


_ADAPTERS: dict[str, Callable[..., Any]] = {
    "matmul": _matmul,
    "gated_matmul": _gated_matmul,
    "attention": _attention,
    "conv2d": _conv2d,
    "quantized_matmul": _quantized_matmul,
}


def traced(name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Puts an op in the graph."""
    return (_ADAPTERS[name] if name in _ADAPTERS else getattr(torch.ops.cutile, name))(*args, **keywords)
