"""What autograd sees of a call of a kernel or an op: one node, from what it reads to what it makes or writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad

from cutile.common.tracebacks import callers_frame
from cutile.grammar.errors import Location, TileError
from cutile.runtime.watchers import TORCH_TYPES

_DETACH = "if no derivative should pass through the call, give it .detach() of its operands"


class Rule(Protocol):
    """How one call is differentiated. It keeps no tensor itself, so that autograd can free or recompute them."""

    def forward(self, arguments: Sequence[Any], needs: Sequence[bool]) -> tuple[Any, list[Any]]:
        """Makes the call. Gives its result, and the tensors that `backward` will need."""

    def backward(self, kept: Sequence[Any], given: Sequence[Any]) -> dict[int, Any]:
        """From the gradient, or None, of each written argument and each result, to those that the arguments need."""


def as_list(result: Any) -> list[Any]:
    return [] if result is None else list(result) if type(result) is tuple else [result]


class _Written(NamedTuple):
    """An argument that is written, and the number of the tensor whose history that changes.

    If it is a `view` of that, it has a shape, strides and an offset there.
    """

    place: int
    owner: int | None
    view: tuple[Any, ...] | None


@dataclass
class _Job:
    name: str
    rule: Rule
    needs: list[bool]
    written: list[_Written]
    reads: list[int]  # the places of the other arguments that need a gradient
    owners: int
    location: Location | None
    arguments: Sequence[Any]
    result: Any = None
    traced: Sequence[Any] = ()  # what is kept, if it is only being traced, and the versions that the call left that at
    versions: Sequence[int] = ()


class Call(torch.autograd.Function):  # type: ignore[misc]
    """The first of `tensors` are those whose history the call changes. Its last output has no elements."""

    @staticmethod
    def forward(context: Any, job: _Job, *tensors: Any) -> tuple[Any, ...]:
        job.result, kept = job.rule.forward(job.arguments, job.needs)
        context.job, job.arguments, anchor = job, (), tensors[0].new_empty(0)
        context.layouts = [(x.shape, x.stride(), x.dtype) for x in tensors]
        context.set_materialize_grads(False)
        context.save_for_backward(anchor, *kept)
        job.traced = [x for x in kept if type(x) not in TORCH_TYPES and is_fake(x)]
        if job.owners:
            context.mark_dirty(*tensors[: job.owners])
        return *tensors[: job.owners], *as_list(job.result), anchor

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        job: _Job = context.job
        if all(gradient is None for gradient in gradients):
            return (None,) * len(context.needs_input_grad)
        if [x._version for x in job.traced] != job.versions:
            # torch.compile traces the backward pass of what may only ever run forward, so this fails only if it runs.
            failed = torch.ops.cutile.overwritten(job.name, [x for x in gradients if x is not None])
            forms = zip(context.layouts, context.needs_input_grad[1:], strict=True)
            return None, *[failed.to(dtype).expand(shape) if needed else None for (shape, _, dtype), needed in forms]
        anchor, *kept = context.saved_tensors
        with torch.no_grad():
            whole = [_laid_out(job, i, gradients[i], anchor, *x) for i, x in enumerate(context.layouts[: job.owners])]
            parts = [None if x.owner is None else _part(whole[x.owner], x) for x in job.written]
            found = job.rule.backward(kept, [*parts, *gradients[job.owners : -1]])
            for x, part in zip(job.written, parts, strict=True):
                if job.needs[x.place] and x.view and part is not None:
                    part.copy_(found[x.place])
                elif job.needs[x.place] and x.owner is not None:
                    whole[x.owner] = found[x.place]
            results = [x if needed else None for x, needed in zip(whole, context.needs_input_grad[1:], strict=False)]
            results += [found[place] for place in job.reads]
        if torch.is_grad_enabled():
            given = [x for x in gradients if x is not None]
            results = [x if x is None else _Gradient.apply(job, x, anchor, *given) for x in results]
        return None, *results


def _laid_out(job: _Job, owner: int, gradient: Any, sample: Any, shape: Any, strides: Any, dtype: Any) -> Any:
    """The gradient of a tensor of which views were written, as a copy that has the same views."""
    if not any(x.view for x in job.written if x.owner == owner):
        return gradient
    copy = sample.new_empty_strided(shape, strides, dtype=dtype)
    return copy.zero_() if gradient is None else copy.copy_(gradient)


def _part(gradient: Any, written: _Written) -> Any:
    return gradient.as_strided(*written.view) if written.view else gradient


class _Gradient(torch.autograd.Function):  # type: ignore[misc]
    """A gradient, as a function of all that it came from, which cannot itself be differentiated."""

    @staticmethod
    def forward(context: Any, job: _Job, gradient: Any, *sources: Any) -> Any:
        context.job = job
        return gradient.clone()

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        fix = f"write this step in PyTorch's own ops; or, {_DETACH}"
        raise TileError(f"{context.job.name} has no second derivative", fix, context.job.location)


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


def is_recorded(name: str, arguments: Sequence[Any]) -> bool:
    """Whether a gradient may pass through a call. Other kinds of derivative are refused."""
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise TileError(f"{name} has no forward-mode derivative", _DETACH)
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        return False
    if torch._C._are_functorch_transforms_active():
        raise TileError(
            f"torch.func cannot differentiate {name}", f"use backward() or torch.autograd.grad; or, {_DETACH}"
        )
    return True


def unrecorded(run: Callable[[], Any]) -> Any:
    with forward_ad._set_fwd_grad_enabled(False):
        return run()


def _callers_line() -> Location | None:
    frame = callers_frame()
    return frame and Location(frame.f_code.co_filename, frame.f_lineno)


def record(name: str, rule: Rule, arguments: Sequence[Any], places: Sequence[int] = ()) -> Any:
    """Makes a call that `is_recorded`, and gives its result. It writes the arguments at some `places`."""
    needs = [isinstance(x, torch.Tensor) and x.requires_grad for x in arguments]
    owners: dict[int, Any] = {}
    written = []
    for place in places:
        if not (isinstance(x := arguments[place], torch.Tensor) and x.is_floating_point()):
            written.append(_Written(place, None, None))
            continue
        owner = _owner(name, x)
        owners[id(owner)] = owner
        view = None if owner is x else (x.shape, x.stride(), x.storage_offset() - owner.storage_offset())
        written.append(_Written(place, list(owners).index(id(owner)), view))
    reads = [place for place, needed in enumerate(needs) if needed and place not in places]
    job = _Job(name, rule, needs, written, reads, len(owners), _callers_line(), arguments)
    Call.apply(job, *owners.values(), *[arguments[place] for place in reads])
    result, job.result, job.versions = job.result, None, [x._version for x in job.traced]
    return result


def before_writes(tensor: Any, written: Sequence[Any]) -> Any:
    return tensor.clone() if any(torch._C._is_alias_of(tensor, x) for x in written) else tensor


def record_into(name: str, out: Any, run: Callable[..., Any], named: dict[str, Any]) -> None:
    """An op's call with `out=`, as one that makes a new tensor, which is then copied."""
    _owner(name, out)
    named = {key: before_writes(x, [out]) if torch.is_tensor(x) else x for key, x in named.items()}
    made = run(**named | {"out_dtype": named["out_dtype"] or out.dtype})
    if (made.shape, made.dtype) != (out.shape, out.dtype):
        found, wanted = (f"{x.dtype} of shape {tuple(x.shape)}" for x in (out, made))
        raise TileError(f"out is {found}, but the result is {wanted}", "pass an array of that shape and type")
    out.copy_(made)
