"""Random kernels' derived gradients agree with central differences, in the simulator and compiled.

`CUTILE_SEEDS=1000:1200` runs that range of seeds instead. A failure prints the kernel.
"""

import numpy as np
import pytest

import cutile as ct
from cutile.gradients.fitting import fits
from tests.gradients.differences import assert_matches_differences
from tests.gradients.smooth_kernels import generate
from tests.test_random_kernels import seeds


def check(seed, array):
    print(case := generate(seed))
    every = [operand.name for operand in case.operands] if seed % 4 == 1 else None  # what outputs held before, too
    arguments = case.arguments(case.buffers())
    assert_matches_differences(case.kernel(), *arguments, array=array, wrt=every, deterministic=seed % 3 == 2)


@pytest.mark.parametrize("seed", seeds(24, 400))
def test_simulated(seed):
    check(seed, np.asarray)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", seeds(3, 30))
def test_compiled(seed):
    if not fits((case := generate(seed)).kernel().trace(*case.arguments(case.buffers())).ir):
        pytest.skip("the kernel itself outgrows shared memory")
    check(seed, ct.to_device)
