"""Kernels from recent papers, at ragged sizes against float64."""

import pytest

from benchmarks import paper_kernels, papers

each_kernel = pytest.mark.parametrize("make", papers.SIZES, ids=lambda make: make.__name__)


@each_kernel
def test_the_result(backend, make):
    assert papers.error(make, backend.array, backend.numpy) < 1e-2


@each_kernel
def test_the_lowered_kernel_has_no_race(make):
    inputs, outputs, _ = make(*papers.SIZES[make][0])
    assert max(getattr(paper_kernels, make.__name__).check(*inputs, *outputs).errors.values()) < 0.02
