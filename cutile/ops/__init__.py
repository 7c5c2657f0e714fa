"""Ready-made kernels, written in the public language. Each returns the kind of array that it was given."""

from cutile.ops._attention import attention
from cutile.ops._conv import conv2d
from cutile.ops._cross_entropy import linear_cross_entropy
from cutile.ops._grouped import grouped_matmul
from cutile.ops._linear import linear_attention
from cutile.ops._matmul import gated_matmul, matmul
from cutile.ops._paged import paged_attention
from cutile.ops._quantized import quantized_matmul
from cutile.ops._rows import layer_norm, rms_norm, softmax
from cutile.ops._sample import sample
from cutile.ops._weights import QuantizedWeight, quantize

__all__ = [
    "QuantizedWeight",
    "attention",
    "conv2d",
    "gated_matmul",
    "grouped_matmul",
    "layer_norm",
    "linear_attention",
    "linear_cross_entropy",
    "matmul",
    "paged_attention",
    "quantize",
    "quantized_matmul",
    "rms_norm",
    "sample",
    "softmax",
]
