"""Random kernels give what NumPy gives, in the simulator and compiled, and are valid IR after every pass.

`CUTILE_SEEDS=1000:1200` runs that range of seeds instead, and `CUTILE_SEEDS=7` one. A failure prints the kernel.
"""

import os

import numpy as np
import pytest

import cutile as ct
from cutile.grammar.parser import parse
from cutile.grammar.printer import to_text
from cutile.grammar.verifier import verify
from cutile.lowering.emit import emit
from cutile.lowering.pipeline import lower
from tests.support.random_kernels import generate


def seeds(usual, exhaustive):
    if chosen := os.environ.get("CUTILE_SEEDS"):
        first, _, stop = chosen.partition(":")
        return range(int(first), int(stop or int(first) + 1))
    return [*range(usual), *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(usual, exhaustive))]


def shown(seed):
    case = generate(seed)
    print(case)
    return case


def with_accepted_schedule(case, attempt):
    """Calls `attempt` with the case's kernel, less each field of its schedule that the compiler refuses by name."""
    kernel, fields = case.kernel(), dict(case.schedule)
    while True:
        try:
            return attempt(kernel.with_schedule(ct.Schedule(**fields)))
        except ct.TileError as error:
            said = f"{error.message} {error.fix}"
            refused = [name for name in fields if f"{name}=" in said or f"leave {name} unset" in said]
            if not refused:
                raise
            print(f"# without {refused[0]}: {error.message}")
            del fields[refused[0]]


def check(case, kernel, array, numpy):
    buffers = case.buffers(array)
    kernel(*case.arguments(buffers))
    for name, expected in case.expected().items():
        np.testing.assert_array_equal(numpy(buffers[name]).astype(np.float64), expected, f"the buffer of {name}")


def verify_after(name, kernel):
    try:
        verify(kernel)
    except ct.TileError as error:
        raise AssertionError(f"the pass {name} left invalid IR") from error


def round_trip(kernel):
    text = to_text(kernel)
    parsed = parse(text)
    assert to_text(parsed) == text
    return parsed


@pytest.mark.parametrize("seed", seeds(150, 300))
def test_simulated(seed):
    case = shown(seed)
    check(case, case.kernel(), np.asarray, np.asarray)


@pytest.mark.parametrize("seed", seeds(60, 300))
def test_lowered(seed):
    def attempt(kernel):
        staged = lower(kernel.trace(*case.arguments(case.buffers())).ir, "stage", after=verify_after)
        return lower(round_trip(staged), "hopper", after=verify_after)

    case = shown(seed)
    compile(emit(round_trip(with_accepted_schedule(case, attempt))), "emitted.py", "exec")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", seeds(15, 50))
def test_compiled(seed):
    case = shown(seed)
    with_accepted_schedule(case, lambda kernel: check(case, kernel, ct.to_device, lambda array: array.numpy()))


def test_a_seed_gives_one_case():
    assert str(generate(3)) == str(generate(3)) != str(generate(4))
