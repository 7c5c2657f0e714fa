"""Inputs and float64 results for `paper_kernels.py`, and a command that runs those in an emulator's cycle model."""

import click
import numpy as np

import cutile as ct
from benchmarks import cycles, report
from benchmarks import paper_kernels as kernels
from examples.harness import bfloat16, exact, softmax

_numbers = np.random.default_rng(0)


def normal(*shape, scale=1.0, dtype=bfloat16):
    return (_numbers.standard_normal(shape, np.float32) * scale).astype(dtype)


def _heads(count, length, *dims):
    return [normal(count, length, dim) for dim in dims]


# Each gives a kernel's inputs, its outputs, and a function from the inputs to what the first output should be.


def differential(count, length):
    inputs = _heads(count, length, 64, 64, 64, 64, 128)
    return inputs, [inputs[4] * 0], lambda a, b, c, d, v: (softmax(a @ c.mT / 8) - softmax(b @ d.mT / 8) / 2) @ v


def sigmoid(count, length):
    inputs = _heads(count, length, 128, 128, 128)
    return inputs, [inputs[2] * 0], lambda q, k, v: np.tril(1 / (1 + np.exp(4 - q @ k.mT / 8))) @ v


def forgetting(count, length):
    def expected(q, k, v, at_query, at_key):
        return softmax(np.where(np.tri(length), q @ k.mT / 8 + at_query[..., None] - at_key[:, None], -np.inf)) @ v

    inputs, gates = _heads(count, length, 128, 128, 128), -0.05 * _numbers.random((count, length), np.float32).cumsum(1)
    return [*inputs, gates, gates], [inputs[2] * 0], expected


def sage(count, length):
    codes = _numbers.integers(-127, 128, (2, count, length, 128), np.int8)
    v, scales = normal(count, length, 128), normal(2, count, length, scale=0.003, dtype=np.float32)
    return [*codes, v, *scales], [v * 0], lambda q, k, v, a, b: softmax(q @ k.mT * a[..., None] * b[:, None]) @ v


def indexer(count, queries, keys):
    inputs = normal(count, queries, 128), normal(keys, 128), normal(count, queries, dtype=np.float32)
    return inputs, [np.zeros((queries, keys), np.float32)], lambda q, k, w: (w[..., None] * (q @ k.T).clip(0)).sum(0)


def gated_linear(count, length):
    def expected(q, k, v, g):
        return np.tril((q * np.exp(g.cumsum(1))) @ (k * np.exp(-g.cumsum(1))).mT) @ v

    inputs = [*_heads(count, length, 128, 128, 128), -abs(normal(count, length, 128, scale=0.05))]
    return inputs, [inputs[2] * 0], expected


def cut_cross_entropy(m, n, k):
    inputs = normal(m, k), normal(n, k, scale=k**-0.5)
    return inputs, [np.zeros(m, np.float32)], lambda x, w: np.log(np.exp(x @ w.T).sum(1))


def lora(m, n, k):
    inputs = normal(m, k), normal(n, k), normal(16, k), normal(n, 16)
    return inputs, [np.zeros((m, n), bfloat16)], lambda x, w, a, b: x @ (w + b @ a).T


def multi_head_ffn(m, n):
    inputs = normal(m, 128), normal(n, 128, scale=0.1), normal(n, 128)
    return inputs, [inputs[0] * 0], lambda x, up, down: (x @ up.T / (1 + np.exp(-x @ up.T))) @ down


def rotate_and_quantize(m):
    outputs = np.zeros((m, 128), np.int8), np.zeros(m, np.float32)
    return (normal(m, 128), normal(128, 128)), outputs, lambda x, h: 127 * x @ h / abs(x @ h).max(1, keepdims=True)


SIZES = {  # ragged ones to check, and large ones to time
    differential: ((2, 203), (8, 2048)),
    sigmoid: ((2, 203), (16, 4096)),
    forgetting: ((2, 204), (16, 4096)),
    sage: ((2, 204), (16, 2048)),
    indexer: ((3, 132, 200), (32, 1536, 2816)),
    gated_linear: ((2, 150), (132, 1024)),
    cut_cross_entropy: ((150, 600, 200), (16896, 1024, 1024)),
    lora: ((150, 264, 200), (4096, 2048, 2048)),
    multi_head_ffn: ((150, 300), (33792, 1024)),
    rotate_and_quantize: ((150,), (262144,)),
}


def error(make, place=np.asarray, fetch=np.asarray):
    """The relative error of a kernel's first output, at the small sizes."""
    inputs, outputs, expected = make(*SIZES[make][0])
    getattr(kernels, make.__name__)(*map(place, inputs), *(outputs := list(map(place, outputs))))
    wanted = expected(*exact(*inputs))
    return np.linalg.norm(fetch(outputs[0]) - wanted) / np.linalg.norm(wanted)


@click.command()
@click.argument("words", nargs=-1)
def main(words):
    """Print the kernels whose names start with any of WORDS, or all."""
    rows = [["kernel", "kilocycles", "tensor", "DRAM", "special", "spilled bytes", "serialised"]]
    with cycles.modelled() as new_launches:
        for make in (make for make in SIZES if make.__name__.startswith(words or "")):
            (inputs, outputs, _), kernel = make(*SIZES[make][1]), getattr(kernels, make.__name__)
            kernel(*map(ct.to_device, (*inputs, *outputs)))
            counts, used = new_launches()[-1], kernel.trace(*inputs, *outputs).compile().resources
            busy = [f"{counts['busy'][unit]:.0%}" for unit in ("tensor", "dram", "special")]
            faults = str(used.spill_store_bytes), "yes" if used.serialised_wgmma else "no"
            rows.append([make.__name__, f"{counts['model_cycles'] / 1000:.1f}", *busy, *faults])
    click.echo("\n".join(report.table(rows)))


if __name__ == "__main__":
    main()
