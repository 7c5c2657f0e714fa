"""Ready-made kernels, written in the public language. Each returns the kind of array that it was given."""

from cutile.ops._attention import attention
from cutile.ops._matmul import gated_matmul, matmul
from cutile.ops._rows import layer_norm, rms_norm, softmax

__all__ = ["attention", "gated_matmul", "layer_norm", "matmul", "rms_norm", "softmax"]
