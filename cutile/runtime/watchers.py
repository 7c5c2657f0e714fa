"""Tells whether PyTorch must see a call. Most calls launch with no trip through its dispatcher."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from sys import modules
from typing import Any, Literal

from cutile.grammar.errors import TileError

TORCH_TYPES: set[type] = set()  # torch.Tensor, and those subclasses seen so far that leave its ops as they are
_NOT_TENSORS: set[type] = set()  # the other types of arguments seen so far

# While this is a list, an op adds to it the kernel, the operands and the arguments of its launch, and does not make it.
PLANNED: ContextVar[list[Any] | None] = ContextVar("planned", default=None)


class _Hot:
    """What warm calls ask of PyTorch, bound when the first tensor is seen."""

    tensor: type | None = None
    empty: Callable[..., Any]
    autocasts: Callable[[], bool] = bool
    is_plain: Callable[[bool], bool]  # whether surely nothing watches a call, given whether an operand requires grad
    mark_written: Callable[[Iterable[Any]], None]  # tells autograd that what it may have saved of tensors is gone

    def bind(self, torch: Any) -> None:
        core, forward = torch._C, torch.autograd.forward_ad
        has_gradients, modes, traces = core.is_grad_enabled, core._len_torch_dispatch_stack, core._is_tracing
        transforms, overrides = core._are_functorch_transforms_active, core._is_torch_function_mode_enabled

        def is_plain(requires_grad: bool) -> bool:
            if requires_grad and has_gradients():
                return False
            return not (modes() or traces() or transforms() or overrides() or forward._current_level >= 0)

        self.is_plain, self.mark_written = is_plain, core._increment_version
        self.autocasts = core._is_any_autocast_enabled
        self.empty, self.tensor = torch.empty_strided, torch.Tensor


hot = _Hot()


def is_torch(array: object) -> bool:
    kind: Any = type(array)
    if kind in TORCH_TYPES:
        return True
    tensor = getattr(modules.get("torch"), "Tensor", None)  # another thread may be importing it
    if tensor is None or not issubclass(kind, tensor):
        return False
    if hot.tensor is None:
        hot.bind(modules["torch"])
    if kind.__torch_dispatch__ is tensor.__torch_dispatch__:
        TORCH_TYPES.add(kind)
    return True


def is_traced() -> bool:
    """Whether Dynamo, which must have been imported, is reading this code and not running it."""
    return modules["torch"].compiler.is_dynamo_compiling()  # type: ignore[no-any-return]


def watcher(name: str, values: Iterable[Any]) -> Literal["dispatcher", "autograd"] | None:
    """Who must see a call that takes these values. Tracers, transforms, modes and subclasses are the dispatcher's."""
    has_tensor = requires_grad = False
    for value in values:
        if (kind := type(value)) in _NOT_TENSORS:
            continue
        if kind not in TORCH_TYPES:
            if not is_torch(value):
                refuse_proxy(name, value)
                _NOT_TENSORS.add(kind)
                continue
            if kind not in TORCH_TYPES and not value.is_nested and not _has_passed_subclasses():
                return "dispatcher"
        has_tensor = True
        requires_grad |= value.requires_grad
    return None if not has_tensor or hot.is_plain(requires_grad) else _watcher_of_thread(name, requires_grad)


def _watcher_of_thread(name: str, requires_grad: bool) -> Literal["dispatcher", "autograd"] | None:
    core = (torch := modules["torch"])._C
    if core._is_tracing():
        raise TileError(f"torch.jit.trace cannot record {name}", "use torch.export or torch.compile")
    is_included = core._dispatch_tls_is_dispatch_key_included
    exports = core._is_torch_function_mode_enabled() and is_included(core.DispatchKey.PreDispatch)
    if exports or core._len_torch_dispatch_stack() or core._are_functorch_transforms_active():
        return "dispatcher"
    may_be_dual = torch.autograd.forward_ad._current_level >= 0 and core._is_fwd_grad_enabled()
    return "autograd" if may_be_dual or (requires_grad and core.is_grad_enabled()) else None


def _has_passed_subclasses() -> bool:
    """Whether a subclass has handed its own tensors on to the op, as plain ones."""
    core = modules["torch"]._C
    return core._dispatch_tls_is_dispatch_key_excluded(core.DispatchKey.Python)  # type: ignore[no-any-return]


def refuse_proxy(name: str, value: Any) -> None:
    if isinstance(value, getattr(modules.get("torch.fx"), "Proxy", ())):
        raise TileError(
            f"torch.fx.symbolic_trace cannot record {name}",
            "use torch.export or make_fx, or make the call in a function that is given to torch.fx.wrap",
        )


def require_no_tracer() -> None:
    """For work on a tensor's values that is done outside PyTorch, whose result a graph would hold as a constant."""
    proxies = modules.get("torch.fx.experimental.proxy_tensor")
    if modules["torch"]._C._is_tracing() or (proxies and proxies.get_proxy_mode()):
        raise TileError(
            "this reads a tensor's values on the host, which PyTorch cannot trace", "do it before the tracing starts"
        )
