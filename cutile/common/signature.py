"""What a kernel's IR says of its parameters."""

from cutile.grammar.nodes import Op
from cutile.grammar.types import TensorType


def tensors_of(kernel: Op) -> dict[int, TensorType]:
    """By position among the arguments."""
    return {place: x.type for place, x in enumerate(kernel.body.arguments) if isinstance(x.type, TensorType)}


def outputs_of(kernel: Op) -> list[int]:
    return [place for place, tensor in tensors_of(kernel).items() if tensor.access != "read"]
