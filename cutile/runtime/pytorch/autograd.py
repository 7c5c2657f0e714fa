"""What autograd sees of a call of a kernel or an op: one node, from what it reads to what it makes or writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from cutile.grammar.errors import TileError

LIBRARY = torch.library.Library("cutile", "FRAGMENT")

_DETACH = "if no derivative should pass through the call, give it .detach() of its operands"
_WRAP = f"wrap the call and its backward kernel in a torch.autograd.Function; or, {_DETACH}"


def _refuse(name: str, gradients: Sequence[Any]) -> Any:
    raise TileError(f"a backward pass has reached {name}, which has no gradient", _WRAP)


# An op, because `torch.compile` traces the backward pass of a function that may only ever run forward.
LIBRARY.define("no_gradient(str name, Tensor[] gradients) -> Tensor")
LIBRARY.impl("no_gradient", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake("cutile::no_gradient", lambda name, gradients: gradients[0].new_empty(()), lib=LIBRARY)


class Call(torch.autograd.Function):  # type: ignore[misc]
    """`run` makes the call and gives its new tensors. The first `written` of `tensors` are outputs too."""

    @staticmethod
    def forward(context: Any, name: str, run: Callable[[], list[Any]], written: int, *tensors: Any) -> tuple[Any, ...]:
        context.call_name, context.inputs = name, [(x.shape, x.dtype) for x in tensors]
        context.set_materialize_grads(False)
        results = run()
        if written:
            context.mark_dirty(*tensors[:written])
        return *tensors[:written], *results

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        """From the gradients of the outputs to those of `tensors`. Every backward pass, eager or traced, comes here."""
        given = [gradient for gradient in gradients if gradient is not None]
        if not given:
            return (None,) * len(context.needs_input_grad)
        refusal = torch.ops.cutile.no_gradient(context.call_name, given)
        inputs = zip(context.inputs, context.needs_input_grad[3:], strict=True)
        found = [refusal.to(dtype).expand(shape) if needed else None for (shape, dtype), needed in inputs]
        return None, None, None, *found


def _owner(name: str, tensor: Any) -> Any:
    """The tensor whose history a write changes. A node can change several only if none of them is a view."""
    owner = tensor if tensor._base is None else tensor._base
    if any(x.is_leaf and x.requires_grad for x in (tensor, owner)):
        raise TileError(
            f"{name} would write to a leaf tensor that requires grad, or to a view of one",
            "make the call under torch.no_grad(), as for PyTorch's own in-place ops",
        )
    if tensor.is_inference():
        raise TileError(
            f"{name} reads tensors that require grad, and would write to one that was made in inference mode",
            "make the call under torch.inference_mode() or torch.no_grad()",
        )
    if owner is not tensor:  # or autograd would refuse any later use of a view from `chunk` or `unbind`
        torch._C._autograd._set_creation_meta(tensor, torch._C._autograd.CreationMeta.DEFAULT)
    return owner


def record(name: str, run: Callable[[], Any], arguments: Sequence[Any], written: Sequence[Any]) -> Any:
    """Tells autograd of `run`, a call that makes new tensors or writes some of `arguments`, and gives its result."""
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise TileError(f"{name} has no forward-mode derivative", _DETACH)
    sources = [x for x in tensors if x.requires_grad] if torch.is_grad_enabled() else []
    if not sources:
        with forward_ad._set_fwd_grad_enabled(False):
            return run()
    if torch._C._are_functorch_transforms_active():
        raise TileError(f"torch.func cannot differentiate {name}, which has no gradient", _DETACH)
    written = [x for x in written if isinstance(x, torch.Tensor)]
    owners = {id(owner := _owner(name, x)): owner for x in written if x.is_floating_point()}
    result = None

    def new_tensors() -> list[Any]:
        nonlocal result
        result = run()
        return [] if written else list(result) if type(result) is tuple else [result]

    Call.apply(name, new_tensors, len(owners), *owners.values(), *[x for x in sources if id(x) not in owners])
    return result
