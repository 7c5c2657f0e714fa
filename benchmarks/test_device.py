"""Each case of `cases.py` on a GPU, beside its peers."""

import pytest

from benchmarks.cases import GROUPS


class _DeviceClock:
    """Advances by our kernel's time on the device, which is what pytest-benchmark then records and compares."""

    now = 0.0

    @classmethod
    def read(cls):
        return cls.now


@pytest.mark.benchmark(group="device", timer=_DeviceClock.read)
@pytest.mark.parametrize(
    ("group", "case"),
    [pytest.param(group, case, id=f"{group.name}-{case.label}") for group in GROUPS for case in group.cases],
)
def test_device(group, case, torch, benchmark, results):
    from benchmarks.timing import ROUNDS, Race

    race = Race(group, case)

    def one_round():
        race.round()
        _DeviceClock.now += race.times["cutile"][-1]

    benchmark.pedantic(one_round, rounds=ROUNDS)
    results.append(race.result())
