"""Autograd is never misled: a write changes a tensor's version, and a backward pass through a call is refused."""

import functools

import pytest

import cutile as ct
from cutile import ops

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts  # noqa: E402

from cutile.runtime import ahead_of_time  # noqa: E402
from tests.support.tensors import assert_same, bump, calls, compiled, random, scale, scaled  # noqa: E402

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")]

WAYS = {
    "eager": lambda function: function,
    "aot": compiled,
    "inductor": lambda function: compiled(function, "inductor"),
}
ways = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def assert_refused(loss, name):
    with pytest.raises(ct.TileError, match=f"reached {name}, which has no gradient"):
        loss.sum().backward()


def writer(kind, x, folder):
    """A function that reads its first argument and writes its second."""
    module = scale.trace(x, x.clone(), 2.0)
    if kind == "built":
        ahead_of_time.build([module.ir], folder)
        module = ct.load(folder)["scale"]
    kernel = {"kernel": scale, "tuned": ct.autotune(scale, [ct.Candidate()])}.get(kind, module)
    w = random(x.shape[1], x.shape[1], device=x.device)
    return {
        "matmul": lambda x, y: ops.matmul(x.view(2, 4, -1), w, out=y.view(2, 4, -1)),
        "gated_matmul": lambda x, y: ops.gated_matmul(x, w, w, out=y),
    }.get(kind, lambda x, y: kernel(x, y, 2.0))


@pytest.mark.parametrize("way", ["eager", "inductor"])
@pytest.mark.parametrize("kind", ["kernel", "module", "built", "tuned", "matmul", "gated_matmul"])
def test_every_write_changes_the_version_of_what_it_writes_alone(kind, way, device, tmp_path):
    x, y = random(8, 32, device=device), torch.ones(8, 32, device=device)
    write, a = WAYS[way](writer(kind, x, tmp_path)), torch.ones_like(x, requires_grad=True)
    for mode in (torch.enable_grad, torch.enable_grad, torch.no_grad, torch.inference_mode):
        of_input, of_output = (a * x).sum(), (a * y).sum()
        with mode():
            write(x, y)
        assert_same(torch.autograd.grad(of_input, a)[0], x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            of_output.backward()


def test_updates_sums_and_views_change_versions_too(device):
    whole, total = random(9, 32, device=device), torch.zeros(32, device=device)
    for _ in range(2):
        before = whole._version, total._version
        bump(whole[1:], total, 1, False)
        assert whole._version > before[0] and total._version > before[1]


@pytest.mark.parametrize("way", ["eager", "aot"])
@pytest.mark.parametrize("name", calls())
def test_an_op_runs_forward_and_refuses_a_gradient_for_each_of_its_inputs(name, way):
    op, args, keywords = calls()[name]
    expected, given = op(*args, **keywords), {**dict(enumerate(args)), **keywords}
    for place in [place for place, x in given.items() if torch.is_tensor(x) and x.is_floating_point()]:
        changed = given | {place: given[place].clone().requires_grad_()}
        found = WAYS[way](op)(*[changed.pop(place) for place in range(len(args))], **changed)
        assert_same(found, expected)
        assert_refused(found[-1], r"\w+")


@ways
def test_a_plain_buffer_that_is_written_from_a_parameter_refuses(way, device):
    def model(x, buffer):
        scale(x, buffer[1:])
        return x + buffer[1:]

    x, run = random(8, 32, device=device).requires_grad_(), way(model)
    for through_buffer in (False, True):
        found = run(x, buffer := torch.zeros(9, 32, device=device))
        assert_same(found, 3 * x)
        assert_refused(x + buffer[1:] if through_buffer else found, "scale")


@ways
@pytest.mark.parametrize("name", ["scale", "matmul"])
def test_a_tensor_whose_history_is_overwritten_refuses(name, way, device):
    def model(a, x, w):
        y = a * 5
        scale(x, y) if name == "scale" else ops.matmul(x, w, out=y)
        return y + 1

    x, w = random(8, 32, device=device), 2 * torch.eye(32, device=device)
    found = way(model)(torch.ones_like(x, requires_grad=True), x, w)
    assert_same(found, 2 * x + 1)
    assert_refused(found, name)


@ways
def test_several_outputs_that_are_views_of_one_tensor(way):
    def model(a):
        x, totals = (a * 1).chunk(2)
        bump(x, totals[0], 1, False)
        return x * 1

    a = random(16, 32).requires_grad_()
    found = way(model)(a)
    assert_same(found, a[:8] + 1)
    assert_refused(found, "bump")


@ways
def test_gradients_that_pass_no_call_are_right(way, device):
    def model(x, w):
        with torch.no_grad():
            frozen = scaled(x)
        return x * frozen + w * scaled(x.detach())

    x, w = (random(8, 32, device=device).requires_grad_() for _ in range(2))
    way(model)(x, w).sum().backward()
    assert_same([x.grad, w.grad], [2 * (x + 1) - 1] * 2)


@ways
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_forward_pass_with_no_gradients_leaves_no_history(mode, way, device):
    w = torch.nn.Parameter(torch.eye(32, device=device))
    with mode():
        found = way(lambda x: scaled(ops.matmul(x, w)))(x := random(8, 32, device=device))
        scale(w.detach().clone(), w)
    assert_same(found, 2 * (x + 1) - 1)
    assert not found.requires_grad and w.is_leaf and w[0, 0] == 2


def test_a_write_that_autograd_cannot_follow_is_refused_before_it_is_made():
    x, leaf = random(8, 32).requires_grad_(), torch.zeros(8, 32, requires_grad=True)
    with torch.inference_mode():
        inference = torch.zeros(8, 32)
    for y, words in [(leaf, "a leaf"), (leaf[:], "a leaf"), (inference, "made in inference mode")]:
        with pytest.raises(ct.TileError, match=words):
            scale(x, y)
        assert not y.any()


def test_integer_and_numpy_outputs_have_no_history():
    x, whole = random(8, 32).requires_grad_(), torch.zeros(8, 32, dtype=torch.int32)
    scale(x, host := torch.zeros(8, 32).numpy())
    scale(x, whole, then=lambda value: value.astype(ct.int32))
    assert_same([torch.from_numpy(host), whole], [2 * x, (2 * x).int()])


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(x):
        scale(x, y := torch.empty_like(x))
        return y

    @staticmethod
    def setup_context(context, inputs, output):
        pass

    @staticmethod
    def backward(context, gradient):
        scale(gradient.contiguous(), result := gradient.new_empty(gradient.shape))
        return result


@ways
def test_a_backward_kernel_of_the_user_s_own_trains(way, device):
    x = random(8, 32, device=device).requires_grad_()
    way(lambda x: Doubled.apply(x) * x)(x).sum().backward()
    assert_same(x.grad, 4 * x)


def test_a_second_derivative_through_a_backward_kernel_refuses():
    x = random(8, 32).requires_grad_()
    (first,) = torch.autograd.grad((Doubled.apply(x) * x).sum(), x, create_graph=True)
    assert_refused(first, "scale")


def selectively():
    return create_selective_checkpoint_contexts(lambda *args, **keywords: CheckpointPolicy.PREFER_RECOMPUTE)


@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": selectively}],
    ids=["reentrant", "plain", "selective"],
)
def test_checkpointing(options):
    run, x = functools.partial(checkpoint, **options), random(8, 32).requires_grad_()
    run(lambda x: Doubled.apply(x) * x, x).sum().backward()
    assert_same(x.grad, 4 * x)
    assert_refused(run(lambda x: scaled(x) * x, x), "scale")
    assert_refused(run(lambda x: ops.softmax(x) * x, x), "softmax")
