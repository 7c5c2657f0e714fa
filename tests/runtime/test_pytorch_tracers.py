"""PyTorch's tracers, transforms, modes and subclasses each get the right result or a clear refusal."""

import functools

import numpy as np
import pytest

import cutile as ct
from cutile import ops

torch = pytest.importorskip("torch")

from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_map_only  # noqa: E402

from tests.support.tensors import assert_same, compiled, random, scale, scaled  # noqa: E402

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")]


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture(params=["kernel", "op", "out", "quantised"])
def call(request, device):
    """A function that is warm for inputs like the two that come with it."""
    x, w = random(8, 32, device=device), random(32, 32, device=device)
    functions = {"kernel": scaled, "op": ops.softmax, "out": lambda x: ops.matmul(x, w, out=torch.empty_like(x)) + 1}
    functions["quantised"] = functools.partial(ops.quantized_matmul, weight=ops.quantize(w))
    function = Function(functions[request.param])
    function(x)
    return function, x, 3 * x.flip(0)


TRACERS = {
    "make_fx": lambda f, x: make_fx(f)(x),
    "before dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "symbolic": lambda f, x: make_fx(f, tracing_mode="symbolic", _allow_non_fake_inputs=True)(x),
    "export": lambda f, x: torch.export.export(f, (x,)).module(),
    "strict export": lambda f, x: torch.export.export(f, (x,), strict=True).module(),
    "functional export": lambda f, x: torch.export.export(f, (x,)).run_decompositions().module(),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_graph_is_right_on_new_inputs_and_has_the_gradient(tracer, call):
    function, x, other = call
    graph = TRACERS[tracer](function, x)
    assert_same(graph(other), function(other))
    other.requires_grad_()
    assert_same(*[torch.autograd.grad(each(other).sin().sum(), other) for each in (graph, function)])


def dual(function, x):
    with forward_ad.dual_level():
        function(forward_ad.make_dual(x, x))


REFUSED = {
    "torch.jit.trace cannot record": torch.jit.trace,
    "torch.fx.symbolic_trace cannot record": lambda f, x: torch.fx.symbolic_trace(f),
    "torch.func cannot differentiate": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "has no forward-mode derivative": dual,
    "no forward-mode": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "is on meta": lambda f, x: f(x.to("meta")),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("words", REFUSED)
def test_refusals(words, call):
    with pytest.raises(ct.TileError, match=words):
        REFUSED[words](*call[:2])


def test_transforms_of_what_lies_around_a_call_are_right(call):
    function, x, other = call
    expected = function(other)
    assert_same(torch.func.grad(lambda x: (x * function(other)).sum())(x), expected)
    assert_same(torch.func.jvp(lambda x: x * function(other), (x,), (x,))[1], x * expected)
    assert_same(torch.vmap(lambda x: x * function(other))(x[None])[0], x * expected)
    with forward_ad.dual_level(), torch.device(x.device):
        assert_same(function(other), expected)


def test_vmap_and_functionalize_take_ops_and_refuse_writes(device):
    x = random(2, 8, 32, device=device)
    assert_same(torch.vmap(ops.softmax)(x), torch.stack([ops.softmax(part) for part in x]))
    assert_same(torch.func.functionalize(ops.softmax)(x[0]), ops.softmax(x[0]))
    with pytest.raises(RuntimeError, match="Batching rule not implemented for cutile::launch"):
        torch.vmap(scaled)(x)
    with pytest.raises(RuntimeError, match="cutile::launch"):
        torch.func.functionalize(scaled)(x[0])


def test_fake_tensors_launch_nothing(call):
    function, x, _ = call
    fake = FakeTensorMode(allow_non_fake_inputs=True).from_tensor(x)
    with fake.fake_mode:
        inside = function(fake)
    for found in (inside, function(fake)):
        assert type(found) is type(fake) and (found.shape, found.device) == (x.shape, x.device)


class Log(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.namespace)
        return op(*args, **kwargs or {})


def test_a_dispatch_mode_sees_each_call_once(call):
    function, x, _ = call
    with Log() as log:
        found = function(x)
    assert_same(found, function(x))
    assert log.names.count("cutile") == 1


def test_numpy_scalars_keep_their_types_under_a_mode_and_numpy_arrays_are_refused():
    x, y = torch.ones(2, 8, 32, dtype=torch.float64)
    with Log():
        scale(x, y, np.float64(0.1))
        with pytest.raises(ct.TileError, match="cannot follow its ndarray"):
            scale(x, np.zeros((8, 32)))
    assert y[0, 0].item() == 0.1


class Wrapper(torch.Tensor):
    """Like DTensor, it has no memory, and runs each op on a tensor that it holds."""

    @staticmethod
    def __new__(cls, held):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, held.shape, dtype=held.dtype, device=held.device)
        wrapper.held = held
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.held, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, op(*args, **kwargs))


class Passing(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return super().__torch_dispatch__(op, types, args, kwargs or {})


class Named(torch.Tensor):
    pass


def test_subclasses(call):
    function, x, _ = call
    assert_same(function(Wrapper(x)).held, function(x))
    for kind in (Passing, Named):
        assert function(torch.Tensor._make_subclass(kind, x)).tolist() == function(x).tolist()


def test_a_write_changes_a_wrapper_s_version():
    y = Wrapper(torch.zeros(8, 32))
    scale(random(8, 32), y)
    assert y._version > 0 and y.held._version > 0


def test_a_sharded_tensor_is_not_taken_for_the_whole():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        x = DTensor.from_local(random(8, 32), init_device_mesh("cpu", (2,)), [Shard(1)])
        with pytest.raises(NotImplementedError, match=r"cutile.* does not have a sharding strategy"):
            scaled(x)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "tracer", [torch.jit.trace, lambda f, x: torch.fx.symbolic_trace(f), TRACERS["make_fx"], TRACERS["export"]]
)
def test_no_graph_takes_a_quantised_input_for_a_constant(tracer):
    with pytest.raises(ct.TileError, match=r"cannot trace|cannot record|has no memory"):
        tracer(Function(lambda w: ops.quantize(w).dequantize()), random(8, 32))


def test_a_tensor_whose_memory_was_freed_is_refused():
    x = random(8, 32).clone()
    x.untyped_storage().resize_(0)
    with pytest.raises(ct.TileError, match="x: a Tensor has no memory"):
        scale(x, torch.empty(8, 32))


DELAYED = """
class Plain: pass
class Slotted: __slots__ = ("a", "b")
a, b, settings, slotted, listed = 1.0, 0, Plain(), Slotted(), [1.0]
settings.a = slotted.a = 1.0
def times(x): return x * {}
def function(x):
    global a, b
    {} = 3.0
    return scaled(x, then=times)
"""


@pytest.mark.parametrize("place", ["a", "settings.a", "slotted.a", "listed[0]"])
def test_a_kernel_may_not_read_what_the_compiled_function_assigns(place):
    exec(DELAYED.format(place, place), scope := {"scaled": scaled, "__name__": __name__})
    with pytest.raises(ct.TileError, match="which the compiled function changes"):
        compiled(scope["function"])(random(8, 32))


@pytest.mark.parametrize("owner", ["", "settings.", "slotted."])
def test_a_compiled_function_may_assign_what_no_kernel_reads(owner):
    exec(DELAYED.format(f"{owner}a", f"{owner}b"), scope := {"scaled": scaled, "__name__": __name__})
    assert_same(compiled(scope["function"])(x := random(8, 32)), scaled(x))
