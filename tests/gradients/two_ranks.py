"""Run as a script, with a file for the ranks to meet at. They are forked, and talk by gloo over the loopback device."""

import copy
import itertools
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import cutile.ops._torch  # noqa: F401  (once, before the fork)
from cutile import ops
from examples.causal_attention import attention
from tests.support.tensors import compiled, integers, random


class Block(torch.nn.Module):
    """It has a kernel of the user's own, beside the ops."""

    def __init__(self):
        super().__init__()
        shapes = {"gain": (16,), "qkv": (48, 16), "gate": (24, 16), "up": (16, 24), "words": (40, 24)}
        for name, shape in shapes.items():
            self.register_parameter(name, torch.nn.Parameter(random(*shape) / 3))

    def forward(self, x, labels):
        packed = ops.matmul(ops.rms_norm(x, self.gain, eps=1e-5), self.qkv.T)
        q, k, v = packed.unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        attention(ops.attention(q, k, v), k, v, out := q.new_empty(q.shape), 0.3, bq=16, bs=16)
        hidden = ops.gated_matmul(out.transpose(1, 2).flatten(2), self.gate.T, self.up)
        return ops.linear_cross_entropy(hidden, self.words, labels).mean()


def data_parallel(wrap, rank):
    whole, x, labels = Block(), random(4, 10, 16), torch.arange(40).view(4, 10)
    shared = wrap(copy.deepcopy(whole))
    for model, rows in [(whole, slice(None)), (shared, slice(2 * rank, 2 * rank + 2))]:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            model(x[rows], labels[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
    found = [x.full_tensor() if hasattr(x, "full_tensor") else x for x in shared.parameters()]
    torch.testing.assert_close(found, list(whole.parameters()))


def assert_as_in_one_process(function, shapes, placements, mesh):
    """Gives the placement of the result."""
    wholes = [(random(*shape) + place / 8).requires_grad_() for place, shape in enumerate(shapes)]
    parts = [
        distribute_tensor(x.detach(), mesh, [each]).requires_grad_() for x, each in zip(wholes, placements, strict=True)
    ]
    expected, found = function(*wholes), function(*parts)
    for result in (expected, whole := found.full_tensor()):
        result.backward(random(*expected.shape))
    torch.testing.assert_close(
        [whole, *(x.grad.full_tensor() for x in parts)], [expected, *(x.grad for x in wholes)], rtol=1e-4, atol=1e-4
    )
    return found.placements[0]


def mlp(x, gate, up, down):
    return ops.matmul(ops.gated_matmul(x, gate, up), down)


def tensor_parallel(mesh):
    """Columns and then rows leave a partial sum, and heads stay where they are, as in Megatron."""
    shapes, placements = [(2, 6, 8), (8, 12), (8, 12), (12, 8)], [Replicate(), Shard(1), Shard(1), Shard(0)]
    for function in (mlp, compiled(mlp)):
        assert assert_as_in_one_process(function, shapes, placements, mesh).is_partial()
    heads = [(1, 4, 6, 8), (1, 2, 6, 8), (1, 2, 6, 8)]
    assert assert_as_in_one_process(ops.attention, heads, [Shard(1)] * 3, mesh) == Shard(1)


def any_placement(mesh):
    def with_labels(x, weight):
        labels = torch.arange(4)
        return ops.linear_cross_entropy(
            x, weight, distribute_tensor(labels, mesh) if hasattr(x, "placements") else labels
        )

    calls = [
        (lambda a, b, bias: ops.matmul(a, b, bias=bias, activation="gelu"), [(2, 4, 6), (6, 3), (3,)]),
        (ops.matmul, [(4, 6), (2, 6, 2)]),
        (lambda a, b: ops.grouped_matmul(a, b, integers(1, 4)), [(4, 6), (2, 6, 2)]),
        (lambda q, k, sinks: ops.attention(q, k, k, causal=True, sinks=sinks), [(2, 2, 4, 4), (2, 1, 4, 4), (2,)]),
        (lambda x, w, bias: ops.layer_norm(x, w, bias, eps=1e-5), [(2, 4, 6), (6,), (6,)]),
        (lambda x: ops.softmax(x, axis=1), [(2, 4, 6)]),
        (lambda x, w: ops.conv2d(x, w, padding=1), [(2, 4, 4, 2), (2, 3, 3, 2)]),
        (with_labels, [(4, 6), (10, 6)]),
    ]
    for (function, shapes), place in itertools.product(calls, (0, 1)):
        for dim in range(len(shapes[place]) if shapes[place:] else 0):
            placements = [Shard(dim) if i == place else Replicate() for i in range(len(shapes))]
            assert_as_in_one_process(function, shapes, placements, mesh)


def run(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    checks = {
        "DDP": lambda: data_parallel(torch.nn.parallel.DistributedDataParallel, rank),
        "FSDP2": lambda: data_parallel(lambda model: fully_shard(model, mesh=mesh), rank),
        "tensor parallelism": lambda: tensor_parallel(mesh),
        "any placement": lambda: any_placement(mesh),
    }
    for name, check in checks.items():
        check()
        print(f"{name} agrees on rank {rank}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(run, (sys.argv[1],), 2, start_method="fork")
