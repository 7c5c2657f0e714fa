"""The ops' options under `torch.compile`: one graph, with the eager result, from fake results of the right shapes."""

import subprocess
import sys

import pytest

import cutile as ct
from cutile import ops
from tests.support import ROOT

torch = pytest.importorskip("torch")

from tests.support.tensors import assert_same, compiled, integers, random  # noqa: E402

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")]


def products(x, scales):
    codes = (8 * x).to(torch.int8)
    scaled = ops.matmul(codes, codes.T, a_scale=scales[:, :2], b_scale=scales[0, 0], scale_block=16)
    return scaled, ops.matmul(x[0], x.T), ops.matmul(x, x[0]), ops.matmul(x[0], x[1]), ops.softmax(x, axis=0)


def attentions(q, mask, seeds):
    sinks = q[0, :, 0, 0]
    return (
        ops.attention(q, q, q, mask=mask > 0, sinks=sinks, dropout=0.5, seed=3),
        *ops.attention(q, q, q, mask=mask, dropout=0.5, seed=seeds, return_lse=True),
    )


def paged(q, pages, table, lengths, ends):
    return (ops.paged_attention(q, pages, pages[..., :8], table, lengths, q_ends=ends, sinks=q[0, :, 0], window=5),)


def convolutions(x, w):
    return [ops.conv2d(x, w, bias=w[:, 0, 0, 0], groups=2, padding=padding) for padding in ("same", "valid", (2, 1))]


def recurrences(q, g, ends):
    out, state = ops.linear_attention(q, q, q[..., :4], -g.abs(), g.sigmoid())
    return out, state, *ops.linear_attention(q[0], q[0], q[0, ..., :4], -g[0].abs(), state=state, ends=ends)


def samples(logits, counts):
    each = ops.sample(logits, temperature=counts / 4, top_k=counts, top_p=counts / 9, seed=counts)
    return each, ops.sample(logits[0], top_k=5, top_p=0.9, seed=2**40)


CALLS = {
    recurrences: lambda: (random(2, 5, 3, 8) / 3, random(2, 5, 3), integers(2, 5)),
    samples: lambda: (random(3, 40), integers(1, 5, 8)),
    products: lambda: (random(8, 32), random(8, 4)),
    attentions: lambda: (random(2, 2, 5, 8), random(5, 5), integers(1, 2)),
    paged: lambda: (random(3, 2, 16), random(4, 4, 1, 16), integers([0, 3], [2, 1]), integers(7, 5), integers(2, 3)),
    convolutions: lambda: (random(1, 5, 6, 4), random(6, 2, 3, 2)),
}


@pytest.mark.parametrize("function", CALLS, ids=lambda function: function.__name__)
def test_compiled_as_eager(function):
    def with_shapes(*arrays):
        return [(x, x.shape, x.dtype) for x in function(*arrays)]

    arrays = CALLS[function]()
    for found, expected in zip(compiled(with_shapes)(*arrays), with_shapes(*arrays), strict=True):
        assert_same(found[0], expected[0])
        assert found[1:] == expected[1:]


def test_a_changing_seed_and_batch_invariance_reach_the_graph():
    def dropped(q, seed):
        return ops.attention(q, q, q, dropout=0.5, seed=seed)

    def invariant(q, seed):
        with ct.batch_invariant():
            return dropped(q, seed)

    q, plain, inside = torch.ones(2, 1, 8, 8), compiled(dropped), compiled(invariant)
    for seed in range(12):  # more than PyTorch would compile for
        assert_same(plain(q, seed), dropped(q, seed))
    assert not torch.equal(*plain(q, 1)) and torch.equal(*inside(q, 1))
    with ct.batch_invariant():
        assert_same(plain(q, 1), inside(q, 1))


def test_pytorchs_own_samples():
    done = subprocess.run([sys.executable, "-m", "tests.ops.opinfo"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and int(done.stdout) >= 110, done.stderr
