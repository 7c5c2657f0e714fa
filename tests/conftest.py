"""Fixtures for tests that run both in the simulator and as compiled kernels."""

import itertools
from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import pytest

from cutile import simulator
from cutile.runtime.arrays import to_numpy
from cutile.runtime.arrays.device import to_device
from cutile.runtime.driver import hopper, why_no_gpu
from cutile.runtime.launch import loader
from tests.support.pretend import PretendGpu


class Backend(NamedTuple):
    """`array` gives a NumPy array in the form that runs on this backend, and `numpy` reads one back.

    Both keep a view's strides and misalignment. The simulator works on the array itself and a GPU on a copy, so read
    results only through `numpy`. To check the neighbours of a view, slice after `array`, and read the whole back.
    """

    name: str
    array: Callable
    numpy: Callable = to_numpy


@pytest.fixture(params=["simulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    return Backend(request.param, to_device if request.param == "gpu" else np.asarray)


@pytest.fixture
def torch_gpu(request, monkeypatch):
    """The device for PyTorch's tensors. To fill the cache it is the CPU, and what is simulated is compiled too."""
    torch = pytest.importorskip("torch")
    if request.config.getoption("--fill-cache"):
        real = simulator.simulate
        monkeypatch.setattr(simulator, "simulate", lambda ir, *rest: loader.fetch(ir) and real(ir, *rest))
        return "cpu"
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    return "cuda"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """For tests of PyTorch that run both in the simulator and as compiled kernels."""
    return request.getfixturevalue("torch_gpu") if request.param == "cuda" else "cpu"


@pytest.fixture
def emulator():
    """For tests that a real GPU cannot run, and whose kernels are therefore not packed."""
    if "emulator" not in hopper(0).name or not find_spec("cutlass"):
        pytest.skip("this needs an emulator and the DSL")


@pytest.fixture
def pretend(monkeypatch):
    return PretendGpu(monkeypatch)


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    """A cache folder of the test's own, for this process and those that it starts."""
    monkeypatch.setenv("CUTILE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def pytest_addoption(parser):
    parser.addoption("--fill-cache", action="store_true", help="compile what the gpu tests launch, but simulate it")
    parser.addoption("--cases", type=int, help="run at most so many cases of each test, spread from first to last")


def pytest_configure(config):
    if config.getoption("--fill-cache", False):
        PretendGpu(pytest.MonkeyPatch(), compiles=True)


def _spread(items, most):
    tests = [list(cases) for _, cases in itertools.groupby(items, lambda item: (item.path, item.originalname))]
    return {cases[round(place)] for cases in tests for place in np.linspace(0, len(cases) - 1, most)}


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """A default `-m` in the configuration would not do, as `-m gpu` replaces it."""
    whole = "exhaustive" in config.getoption("markexpr")
    kept = [item for item in items if whole or not item.get_closest_marker("exhaustive")]
    kept = _spread(kept, most) if (most := config.getoption("--cases", None)) else set(kept)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        pytest.skip(reason)
