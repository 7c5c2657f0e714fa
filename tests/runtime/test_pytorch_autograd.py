"""Autograd is never misled: a write changes a tensor's version, and a backward pass through a call is right."""

import functools

import pytest

import cutile as ct
from cutile import ops

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts  # noqa: E402

from cutile.runtime import ahead_of_time  # noqa: E402
from cutile.runtime.pytorch import custom_gradients, custom_ops  # noqa: E402, F401
from examples.causal_attention import attention  # noqa: E402
from tests.support.tensors import assert_same, bump, compiled, random, scale, scaled  # noqa: E402

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")]

WAYS = {
    "eager": lambda function: function,
    "aot": compiled,
    "inductor": lambda function: compiled(function, "inductor"),
}
ways = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def gradients(function, *args):
    """Of a loss that weighs every element of the result differently."""
    args = [x.detach().requires_grad_() for x in args]
    result = function(*args)
    return result, torch.autograd.grad(
        result, args, random(*result.shape, device=result.device), materialize_grads=True
    )


def assert_like(function, reference, *args):
    torch.testing.assert_close(gradients(function, *args), gradients(reference, *args), rtol=1e-5, atol=1e-5)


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


@ways
def test_a_part_of_a_plain_buffer_is_written_from_a_parameter(way, device):
    def model(x):
        buffer = x.new_ones(9, 32)
        scale(x.sin(), buffer[1:], then=ct.tanh)
        return buffer * x[0]

    x = random(8, 32, device=device)
    assert_like(way(model), lambda x: torch.cat([x.new_ones(1, 32), (2 * x.sin()).tanh()]) * x[0], x)


@ways
@pytest.mark.parametrize("name", ["scale", "matmul"])
def test_what_is_overwritten_has_no_gradient_and_the_rest_keeps_its_own(name, way, device):
    def model(a, x, w):
        y = a * 5
        scale(x, y[2:]) if name == "scale" else ops.matmul(x, w, out=y[2:])
        return y + 1

    def reference(a, x, w):
        return torch.cat([a[:2] * 5, 2 * x if name == "scale" else x @ w]) + 1

    args = [random(rows, 32, device=device) for rows in (10, 8, 32)]
    assert_like(way(model), reference, *args)


@ways
def test_several_outputs_that_are_views_of_one_tensor(way):
    def model(a):
        whole = a * a
        x, totals = whole.chunk(2)
        bump(x, totals[0], 1, False)
        return whole * 1

    def reference(a):
        x, totals = (a * a).chunk(2)
        return torch.cat([x + 1, totals[:1] + (x + 1).sum(0), totals[1:]])

    assert_like(way(model), reference, random(16, 32))


@pytest.mark.parametrize("way", [WAYS["eager"], compiled])
def test_a_product_that_overwrites_its_bias(way):
    def model(a, c):
        return ops.matmul(a, a, bias=(c := c * 1), out=c, activation="silu")

    assert_like(way(model), lambda a, c: torch.nn.functional.silu(a @ a + c), *random(2, 8, 8) / 4)


@ways
def test_a_call_in_place(way):
    def model(a):
        scale(x := a * 1, x, then=ct.sin)
        return x

    assert_like(way(model), lambda a: (2 * a).sin(), random(8, 32))


@ways
def test_a_softmax_that_saves_its_statistics(way, device):
    def model(q, k, v):
        attention(q, k, v, out := torch.empty_like(q), 0.3, bq=16, bs=16)
        return out

    def reference(q, k, v):
        scores = (q @ k.mT * 0.3).masked_fill(q.new_ones(q.shape[2], q.shape[2]).triu(1) > 0, -torch.inf)
        return scores.softmax(-1) @ v

    run = way(model)
    for length in (21, 37, 50):  # which makes the sizes symbolic
        assert_like(run, reference, *random(3, 2, 2, length, 8, device=device))


@pytest.mark.parametrize("guess", [custom_gradients.Guess(0, ()), custom_gradients.Guess(2**16, ())])
def test_a_graph_that_keeps_too_little_makes_the_call_again(guess, monkeypatch):
    def model(q, k, v):
        attention(q, k, v, out := torch.empty_like(q), 0.3, bq=16, bs=16)
        return out

    wrong = custom_gradients.DIFFERENTIABLE["launch"]._replace(guess=lambda *args: guess)
    monkeypatch.setitem(custom_gradients.DIFFERENTIABLE, "launch", wrong)
    assert_like(compiled(model), model, *random(3, 1, 2, 21, 8))


@pytest.mark.parametrize("kind", ["module", "built", "tuned", "gated_matmul"])
def test_every_kind_of_kernel_has_its_gradient(kind, device, tmp_path):
    x = random(8, 32, device=device) / 8
    write, w = writer(kind, x, tmp_path), random(32, 32, device=device)

    def model(x):
        write(x, y := torch.empty_like(x))
        return y

    assert_like(model, lambda x: torch.nn.functional.silu(x @ w) * (x @ w) if "matmul" in kind else 2 * x, x)


@pytest.mark.gpu
@pytest.mark.parametrize("by", ["hand", "compiler"])
def test_both_passes_in_cuda_graphs(by, torch_gpu):
    def model(q, k, v):
        attention(q, k, v, out := torch.empty_like(q), 0.3, bq=16, bs=16)
        return out * 2

    args = random(3, 2, 2, 21, 8, device=torch_gpu)
    if torch_gpu == "cpu":
        return assert_like(model, model, *args)
    graphed = compiled(model, "inductor", mode="reduce-overhead")
    if by == "hand":
        graphed = torch.cuda.make_graphed_callables(model, tuple(x.clone().requires_grad_() for x in args))
    for turn in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_like(graphed, model, *(args + turn / 4))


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


@ways
def test_a_kernel_with_a_gradient_of_the_user_s_own(way):
    def backward(x, y, factor, d_y, *, then):
        return {"x": d_y * factor * (1 - y * y) * 10}

    kernel = scale.with_gradient(backward).with_schedule(ct.Schedule(warpgroups=1))
    x = random(8, 32)
    found = gradients(way(lambda x: scaled(x, 0.5, kernel=kernel, then=ct.tanh)), x)[1][0]
    torch.testing.assert_close(found, 10 * gradients(lambda x: (0.5 * (x + 1)).tanh(), x)[1][0])


@pytest.mark.parametrize(
    ("backward", "words"),
    [
        (lambda *args: {}, "gives nothing for x"),
        (lambda *args: (None, None), "gives 2 values"),
        (lambda *args: args[0][0], r"gives shape \(32,\) for x"),
        (scale.gradient(random(8, 32), random(8, 32), then=ct.exp), "derived for other constants"),
    ],
)
def test_a_wrong_gradient_of_the_user_s_own_is_refused(backward, words):
    with pytest.raises(ct.TileError, match=words):
        gradients(functools.partial(scaled, kernel=scale.with_gradient(backward)), random(8, 32))


def test_a_gradient_that_was_derived_for_the_same_ops_in_another_order_is_refused():
    x = random(8, 32)
    kernel = scale.with_gradient(scale.gradient(x, x.clone(), then=lambda value: ct.sin(value) - value))
    with pytest.raises(ct.TileError, match="derived for other constants"):
        gradients(functools.partial(scaled, kernel=kernel, then=lambda value: value - ct.sin(value)), x)


def test_a_derived_gradient_may_be_edited_and_handed_back():
    gradient = scale.gradient(x := random(8, 32), x.clone())
    ((name, module),) = gradient.kernels.items()
    gradient.kernels[name] = ct.parse(str(module).replace("math.mul", "math.div"))
    found = gradients(functools.partial(scaled, kernel=scale.with_gradient(gradient)), x)[1][0]
    assert_same(found, random(8, 32) / 2)


@pytest.mark.parametrize("way", [WAYS["eager"], compiled, compiled])  # the last has a closure like the one before
def test_a_backward_pass_keeps_to_the_python_state_that_its_call_read(way):
    def times(value):
        return value * state["factor"]

    run, x, state, results = way(lambda x: scaled(x, then=times)), random(8, 32).requires_grad_(), {}, []
    for state["factor"] in (3.0, 5.0):
        results.append(run(x).sum())
    assert [torch.autograd.grad(result, x)[0][0, 0] for result in results] == [6, 10]


def test_a_numpy_operand_may_change_before_the_backward_pass():
    q, k = random(1, 1, 16, 8).requires_grad_(), random(2, 1, 16, 8)[:1].numpy()
    attention(q, k, k, out := torch.empty_like(q), 0.3, bq=16, bs=16)
    before = torch.autograd.grad(out.sum(), q, retain_graph=True)
    k *= 2
    assert_same(torch.autograd.grad(out.sum(), q), before)


def halved_bits(x):
    return (x.bitcast(ct.int32) >> 1).bitcast(ct.float32)


@ways
def test_what_has_no_derivative_runs_forward_and_is_refused_at_its_line(way):
    result = way(lambda x: scaled(x, then=halved_bits))(random(8, 32).requires_grad_())
    with pytest.raises(ct.TileError, match=r"(?s)test_pytorch_autograd.py:.*bits of another.*>> 1"):
        result.sum().backward()


@pytest.mark.parametrize("function", [scaled, ops.softmax, Doubled.apply])
def test_a_second_derivative_is_refused_or_right(function):
    x = random(8, 32).requires_grad_()
    (first,) = torch.autograd.grad((function(x) * x).sum(), x, create_graph=True)
    if function == Doubled.apply:
        return assert_same(torch.autograd.grad(first.sum(), x)[0], torch.full_like(x, 4))
    with pytest.raises(ct.TileError, match=r"(?s)\.py:\d+: .* has no second derivative"):
        torch.autograd.grad(first.sum(), x)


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
    for function in (lambda x: scaled(x, then=ct.sin) * x, lambda x: ops.attention(*[x[None, None]] * 3)[0, 0] * x):
        x.grad = None
        run(function, x).backward(random(8, 32))
        assert_same(x.grad, gradients(function, x)[1][0])
