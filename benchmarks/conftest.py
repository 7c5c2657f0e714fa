"""Collects each benchmark's figure, and prints them beside their targets at the end."""

import pytest

from benchmarks import report
from cutile.runtime import driver

_HOST, _DEVICE = [], []
_UNITS = {"s": 1, "ms": 1e3, "us": 1e6, "x": 1}


@pytest.fixture
def target(request, benchmark):
    """Records a figure, by default the benchmark's median, beside the bar and the goal that it should stay under."""

    def record(unit, bar=None, goal=None, figure=None):
        if benchmark.disabled:
            return
        figure = (figure or benchmark.stats["median"]) * _UNITS[unit]
        judged = [f"{bar} {unit}", f"{goal} {unit}", report.verdict(figure, bar, goal)] if bar else []
        _HOST.append([request.node.name.removeprefix("test_"), f"{figure:.3g} {unit}", *judged])

    return record


@pytest.fixture
def results():
    return _DEVICE


@pytest.fixture
def gpu():
    if reason := driver.why_no_gpu():
        pytest.skip(reason)


@pytest.fixture
def torch(gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    return torch


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    sections = {}
    if _HOST:
        sections["on the host"] = report.table([["benchmark", "median", "bar", "goal", "reached"], *_HOST])
    if _DEVICE:
        sections[f"each case on {driver.gpu(0).name}"] = report.by_case(_DEVICE)
        sections["speed relative to the peers: geometric mean and worst case"] = report.by_group(_DEVICE)
    for title, lines in sections.items():
        terminalreporter.section(title)
        terminalreporter.write_line("\n".join(lines))
