"""Each op's gradient is PyTorch's, to within the error that PyTorch's own has in the op's type."""

from itertools import pairwise

import numpy as np
import pytest

import cutile as ct
from benchmarks.gradient_cases import MODELLED, Backward, binaries
from cutile import ops, simulator

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402

from tests.support.tensors import compiled, integers  # noqa: E402

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")]


def attention(q, k, v, *, causal=False, window=None, soft_cap=None, mask=None, sinks=None, return_lse=False):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) * q.shape[-1] ** -0.5
    scores = scores if soft_cap is None else soft_cap * (scores / soft_cap).tanh()
    ahead = torch.arange(k.shape[2]) - torch.arange(q.shape[2])[:, None] - (k.shape[2] - q.shape[2])
    seen = (ahead <= 0 if causal else ahead == ahead) & (ahead.abs() < (window or 2**30))
    if mask is not None:
        scores, seen = (scores, seen & mask) if mask.dtype is torch.bool else (scores + mask, seen)
    sink = scores.new_full((), -1e30) if sinks is None else sinks[:, None, None].to(scores.dtype)
    scores = torch.cat([scores.masked_fill(~seen, -torch.inf), sink.expand(*scores.shape[:-1], 1)], -1)
    out = scores.softmax(-1)[..., :-1].to(v.dtype) @ v
    return (out, scores.logsumexp(-1)) if return_lse else out


def ragged_attention(q, k, v, *, q_ends, k_ends, **options):
    parts = [
        x.transpose(0, 1)[None].tensor_split(ends.tolist(), 2) for x, ends in [(q, q_ends), (k, k_ends), (v, k_ends)]
    ]
    outs = [attention(*each, **options)[0].transpose(0, 1) for each in zip(*parts, strict=True)]
    return torch.cat([*outs[:-1], 0 * outs[-1]])


def paged_attention(q, k_pages, v_pages, table, lengths):
    keys = [
        [x[table[i]].flatten(0, 1)[:n].transpose(0, 1)[None] for x in (k_pages, v_pages)] for i, n in enumerate(lengths)
    ]
    return torch.cat([attention(x[None, :, None], *each)[:, :, 0] for x, each in zip(q, keys, strict=True)])


def grouped_matmul(a, b, ends):
    parts = a.tensor_split(ends.tolist())
    return torch.cat([*(x @ w for x, w in zip(parts, b, strict=False)), 0 * parts[-1] @ b[0]])


def conv2d(x, w, bias=None, **options):
    return F.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), bias, **options).permute(0, 2, 3, 1)


def linear_cross_entropy(x, weight, labels):
    logits = (x @ weight.T).to(torch.promote_types(x.dtype, torch.float32))
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none").view(labels.shape)


def linear_attention(q, k, v, g, beta=None, state=None, ends=None):
    if ends is not None:
        tokens = [[x if x is None else x[None, a:b] for x in (q, k, v, g, beta)] for a, b in pairwise([0, *ends])]
        outs, lasts = zip(*(linear_attention(*x, state[i, None]) for i, x in enumerate(tokens)), strict=True)
        return torch.cat([*(x[0] for x in outs), 0 * v[ends[-1] :]]), torch.cat(lasts)
    wide = torch.promote_types(q.dtype, torch.float32)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2).to(wide) for x in (q, k))
    state = q.new_zeros(len(q), *q.shape[2:], v.shape[3]) if state is None else state.to(wide)
    outs = [v[:, :0]]
    for query, key, value, log, *rate in zip(*(x.unbind(1) for x in (q, k, v, g, beta) if x is not None), strict=True):
        state = state * log[..., None, None].to(wide).exp()
        new = rate[0][..., None] * (value - (key[..., None] * state).sum(2)) if rate else value
        state = state + key[..., None] * new[:, :, None]
        outs.append((query[..., None] * state).sum(2)[:, None].to(v.dtype) * q.shape[3] ** -0.5)
    return torch.cat(outs, 1), state


def recurrence(tokens, shared, size, width, *, delta_rule=True, decay=1 / 16, **options):
    """Of two heads. Keys are about one long, decays below 1 and rates between 0 and 1."""

    def gated(function):
        def run(q, k, v, g, *beta, **options):
            return function(
                q,
                k * 2.0 ** -(size.bit_length() // 2),
                v,
                -(g.abs() + 1) * decay,
                *[x.sigmoid() for x in beta],
                **options,
            )

        return run

    shapes = [*[(*tokens, shared, size)] * 2, (*tokens, 2, width), *[(*tokens, 2)] * (1 + delta_rule)]
    return case(gated(ops.linear_attention), gated(linear_attention), *shapes, **options)


def scaled_matmul(a, b, a_scale, b_scale):
    return (a * a_scale.to(a.dtype)) @ (b * b_scale.to(a.dtype))


def case(op, reference, *arguments, **options):
    """A tuple stands for a tensor of that shape, which gets a gradient."""
    return op, reference, arguments, options


def heads(queries, keys, width=16, shared=2):
    return (2, 2, queries, width), (2, shared, keys, width), (2, shared, keys, width)


RARE = [pytest.mark.gpu, pytest.mark.exhaustive]
LABELS = (torch.arange(140).view(2, 70) * 37 % 700).masked_fill(torch.arange(70) % 9 == 4, -100)
RAGGED = {"q_ends": integers(70, 70, 75, 160), "k_ends": integers(90, 95, 95, 230)}
PADDING = torch.tensor([[-1e9] * 70, [0.0] * 50 + [-torch.inf] * 20])[:, None, None]
CASES = {
    "causal attention": case(ops.attention, attention, *heads(203, 150, 64, 1), causal=True),
    "attention": case(ops.attention, attention, *heads(70, 131), return_lse=True),
    "windowed attention": case(ops.attention, attention, *heads(150, 190), window=37, soft_cap=3.0),
    "attention with a bias and sinks": case(ops.attention, attention, *heads(70, 90), mask=(2, 70, 90), sinks=(2,)),
    "masked attention": case(ops.attention, attention, *heads(70, 70), mask=torch.ones(70, 70).tril(-3) > 0),
    "few queries": case(ops.attention, attention, *heads(3, 90, shared=1), causal=True),
    "one query": case(ops.attention, attention, *heads(1, 90, shared=1), window=40),
    "ragged attention": case(
        ops.attention, ragged_attention, (170, 4, 16), (240, 2, 16), (240, 2, 8), causal=True, **RAGGED
    ),
    "paged_attention": case(
        ops.paged_attention,
        paged_attention,
        (2, 4, 16),
        *[(4, 16, 2, 16)] * 2,
        integers([2, 0], [1, 3]),
        integers(21, 32),
    ),
    "delta rule": recurrence((1, 150), 2, 128, 128, state=(1, 2, 128, 128)),
    "mamba": recurrence((1, 150), 1, 32, 48, delta_rule=False),
    "ragged delta rule": recurrence((210,), 1, 16, 160, ends=integers(70, 70, 75, 200), state=(4, 2, 16, 160)),
    "long delta rule": recurrence((1, 1100), 2, 16, 16, decay=2**-9, state=(1, 2, 16, 16)),
    "long ragged mamba": recurrence(
        (2100,), 2, 16, 16, delta_rule=False, decay=2**-9, ends=integers(1300, 2090), state=(2, 2, 16, 16)
    ),
    "forgetful delta rule": recurrence((2, 100), 2, 256, 32, decay=4),
    "empty delta rule": recurrence((1, 0), 2, 16, 16, state=(1, 2, 16, 16)),
    "matmul": case(ops.matmul, torch.matmul, (3, 50, 72), (72, 136)),
    "broadcast matmul": case(ops.matmul, torch.matmul, (2, 1, 20, 24), (3, 24, 8)),
    "vector matmul": case(ops.matmul, torch.matmul, (24,), (3, 24, 8)),
    "empty matmul": case(ops.matmul, torch.matmul, (0, 24), (24, 8)),
    "matmul with an epilogue": case(
        ops.matmul,
        lambda a, b, bias, activation: F.gelu(a @ b + bias),
        (150, 72),
        (72, 40),
        bias=(40,),
        activation="gelu",
    ),
    "scaled matmul": case(
        lambda a, b, x, y: ops.matmul(
            *(z.to(torch.float8_e4m3fn) for z in (a, b)), a_scale=x.float(), b_scale=y.float()
        ),
        scaled_matmul,
        *[(torch.arange(1280).reshape(shape) % 7 - 3.0) for shape in [(40, 32), (32, 40)]],
        (40, 1),
        (1, 40),
    ),
    "gated_matmul": case(
        ops.gated_matmul, lambda a, gate, up: F.silu(a @ gate) * (a @ up), (150, 72), (72, 40), (72, 40)
    ),
    "grouped_matmul": case(ops.grouped_matmul, grouped_matmul, (210, 72), (4, 72, 40), integers(70, 70, 75, 200)),
    "linear_cross_entropy": case(ops.linear_cross_entropy, linear_cross_entropy, (2, 70, 40), (700, 40), LABELS),
    "softmax": case(ops.softmax, lambda x: x.softmax(-1), (3, 7, 100)),
    "softmax of columns": case(ops.softmax, lambda x, axis: x.softmax(axis), (3, 70, 10), axis=1),
    "conv2d": case(ops.conv2d, conv2d, (2, 9, 11, 16), (24, 3, 3, 16), bias=(24,), padding=1),
    "strided conv2d": case(
        ops.conv2d, conv2d, (2, 12, 11, 3), (8, 3, 2, 3), stride=(2, 3), padding=(0, 2), dilation=(2, 1)
    ),
    "grouped conv2d": case(ops.conv2d, conv2d, (2, 7, 8, 16), (12, 3, 3, 8), groups=2, padding="same"),
    "conv2d of many images": case(ops.conv2d, conv2d, (70, 5, 6, 72), (24, 3, 2, 72), bias=(24,), padding="same"),
    "strided and grouped conv2d of many images": case(
        ops.conv2d, conv2d, (17, 9, 8, 16), (32, 2, 3, 8), stride=(2, 3), padding=(1, 2), dilation=(2, 1), groups=2
    ),
    "depthwise conv2d": case(ops.conv2d, conv2d, (2, 7, 8, 6), (6, 3, 3, 1), groups=6, stride=2),
    "rms_norm": case(ops.rms_norm, lambda x, w, eps: F.rms_norm(x, w.shape, w, eps), (3, 37, 3000), (3000,), eps=1e-5),
    "layer_norm": case(
        ops.layer_norm,
        lambda x, w, b, eps: F.layer_norm(x, w.shape, w, b, eps),
        (1100, 1000),
        (1000,),
        (1000,),
        eps=1e-5,
    ),
}
NARROW = ["scaled matmul", "forgetful delta rule"]  # whose float32 is less exact than the reference's, in both passes


def gradients(function, arguments, options, dtype, device="cpu", rounding=torch.bfloat16):
    generator, leaves = torch.Generator().manual_seed(0), []

    def normal(shape):
        return torch.randn(shape, generator=generator).to(rounding).to(device, dtype)

    def made(x):
        if isinstance(x, tuple):
            leaves.append(normal(x).requires_grad_())
            return leaves[-1]
        return x.to(device, dtype if x.is_floating_point() else None) if torch.is_tensor(x) else x

    named = {key: x if key in ("stride", "padding", "dilation") else made(x) for key, x in options.items()}
    results = function(*map(made, arguments), **named)
    results = results if isinstance(results, tuple) else (results,)
    found = torch.autograd.grad(results, leaves, [normal(x.shape).to(x.dtype) for x in results], materialize_grads=True)
    return [x.cpu().double() for x in found]


def check(op, reference, arguments, options, dtype=torch.bfloat16, device="cpu"):
    exact, usual = (gradients(reference, arguments, options, each) for each in (torch.float64, dtype))
    for place, found in enumerate(gradients(op, arguments, options, dtype, device)):
        allowed = 2 * (usual[place] - exact[place]).norm() + 2 * torch.finfo(dtype).eps * exact[place].norm()
        assert (found - exact[place]).norm() <= allowed, f"the gradient of tensor {place}"


def usually(*names):
    return [name if name in names else pytest.param(name, marks=pytest.mark.exhaustive) for name in CASES]


@pytest.mark.parametrize("name", CASES)
def test_in_bfloat16(name):
    check(*CASES[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", usually("causal attention", "matmul with an epilogue", "rms_norm"))
def test_compiled(name, torch_gpu):
    check(*CASES[name], device=torch_gpu)


@pytest.mark.parametrize(
    "name", usually("attention with a bias and sinks", "ragged attention", "strided conv2d", "rms_norm")
)
def test_in_float32_with_no_atomics(name, monkeypatch):
    def simulate(kernel, *rest):
        assert all(getattr(x.type, "access", None) != "accumulate" for x in kernel.body.arguments)
        real(kernel, *rest)

    real = simulator.simulate
    monkeypatch.setattr(simulator, "simulate", simulate)
    torch.use_deterministic_algorithms(True)
    try:
        check(*CASES[name], dtype=torch.bfloat16 if name in NARROW else torch.float32)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "name", usually("attention", "mamba", "gated_matmul", "linear_cross_entropy", "grouped conv2d", "rms_norm")
)
def test_under_torch_compile(name):
    op, _, arguments, options = CASES[name]
    found, expected = (gradients(x, arguments, options, torch.bfloat16) for x in (compiled(op), op))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "name", [x if x.startswith(("alibi", "layer")) else pytest.param(x, marks=pytest.mark.exhaustive) for x in MODELLED]
)
def test_nothing_spills(name):
    function, case = MODELLED[name]
    used = [binary.resources for binary in binaries(Backward(function), case)]
    assert used and not any(x.spills or x.serialised_wgmma for x in used)


def test_a_row_whose_every_score_is_masked_by_a_large_number():
    found = gradients(ops.attention, heads(70, 70), {"mask": PADDING}, torch.bfloat16)[2]
    exact = gradients(attention, heads(70, 70), {"mask": PADDING}, torch.float32)[2]
    assert (found - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=RARE)], indirect=True)
def test_dropout_drops_the_same_weights_in_both_passes(device):
    """With the identity for values, the result is the weights themselves."""
    identity = torch.eye(64).expand(2, 2, 64, 64)

    def dropped(q, k, v):
        return ops.attention(q, k, v, causal=True, dropout=0.3, seed=5)

    kept = dropped(*[torch.zeros(2, 2, 64, 64)] * 2, identity) > 0
    check(
        dropped,
        lambda q, k, v: (attention(q, k, identity.to(q.dtype), causal=True) * kept / 0.7) @ v,
        heads(64, 64, 64), {}, device=device,
    )  # fmt: skip


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=RARE)], indirect=True)
def test_a_quantised_weight_passes_a_gradient_to_its_input(device):
    weight = ops.quantize(torch.randn(256, 72, generator=torch.Generator().manual_seed(1)).to(device, torch.bfloat16))
    plain = weight.dequantize().cpu()
    check(lambda a: ops.quantized_matmul(a, weight), lambda a: a @ plain.to(a.dtype), [(3, 30, 256)], {}, device=device)


@pytest.mark.parametrize("name", ["softmax", "rms_norm", "causal attention"])
def test_within_batch_invariant(name):
    with ct.batch_invariant():
        check(*CASES[name])


@pytest.mark.parametrize("way", [lambda f: f, compiled])
def test_views_that_share_repeat_and_skip_elements(way):
    def model(attention, matmul):
        def run(packed, w):
            q, k, v = matmul(packed[..., ::2], w.T).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
            return attention(q, q, v) + attention(q, k[:1].expand_as(k), v), matmul(w[:1].expand(5, 16), w.mT)

        return run

    check(
        way(model(ops.attention, ops.matmul)),
        model(attention, torch.matmul),
        [(2, 20, 32), (48, 16)],
        {},
        torch.float32,
    )


@pytest.mark.parametrize("way", [lambda f: f, compiled])
def test_autocast_narrows_products_and_gives_gradients_in_the_parameters_type(way):
    def block(matmul, norm):
        def run(x, w, gain):
            with torch.autocast(x.device.type, torch.bfloat16):
                result = matmul(norm(matmul(x, w), gain), w.T)
            assert result.dtype is torch.bfloat16
            return result

        return run

    ours = way(block(ops.matmul, lambda x, gain: ops.rms_norm(x, gain, eps=1e-5)))
    theirs = block(torch.matmul, lambda x, gain: F.rms_norm(x.float(), (40,), gain, 1e-5))
    shapes = [(50, 72), (72, 40), (40,)]
    pairs = gradients(ours, shapes, {}, torch.float32), gradients(theirs, shapes, {}, torch.float32)
    assert all((x - y).norm() < 0.02 * y.norm() for x, y in zip(*pairs, strict=True))


def test_attention_keeps_only_its_arguments_its_result_and_two_numbers_for_each_query():
    q, k, v = torch.randn(3, 1, 2, 512, 16, dtype=torch.bfloat16, requires_grad=True)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda _: None):
        ops.attention(q, k, v)
    assert sum(sizes) <= 4 * q.numel() + 2 * 2 * (512 + 192)


@pytest.mark.parametrize("way", [lambda f: f, compiled])
def test_sampling_from_logits_that_require_grad(way):
    logits = torch.eye(8, requires_grad=True)
    assert way(lambda x: ops.sample(100 * x, seed=1))(logits).tolist() == [*range(8)]


def test_linear_cross_entropy_s_losses():
    x, weight = torch.randn(2, 71, 40)[:, :-1], 30 * torch.randn(700, 40)
    found = ops.linear_cross_entropy(x, weight, LABELS.int())
    torch.testing.assert_close(
        found, linear_cross_entropy(x.double(), weight.double(), LABELS).float(), rtol=1e-5, atol=1e-3
    )
    found = ops.linear_cross_entropy(
        x[0, :4].numpy(), weight.numpy(), integers(-1, 700, 3, 699).numpy(), ignore_index=3
    )
    assert np.isnan(found[:2]).all() and found[2] == 0 and found[3] > 0
    assert ops.linear_cross_entropy(x[:0], weight, LABELS[:0]).shape == (0, 70)
    for arguments, words in [
        ((x, weight.T, LABELS), "vocabulary, K"),
        ((x, weight, LABELS[0]), "give labels the shape"),
    ]:
        with pytest.raises(ct.TileError, match=words):
            ops.linear_cross_entropy(*arguments)
