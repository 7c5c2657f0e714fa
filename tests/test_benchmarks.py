"""The benchmarks' cases and arithmetic, at sizes that the simulator can run."""

import dataclasses
from xml.etree import ElementTree

import pytest

import cutile as ct
from benchmarks import calls, chart, report
from benchmarks.cases import GROUPS, OVERLAPS, SCHEDULES, TINY
from benchmarks.library import Call
from cutile.grammar.schedule import FIELDS


@pytest.mark.torch
@pytest.mark.parametrize("group", GROUPS, ids=lambda group: group.name)
def test_each_group_computes_what_its_reference_does(group):
    pytest.importorskip("torch")
    from benchmarks import peers, timing
    from benchmarks.references import REFERENCES

    assert all(hasattr(peers, peer) for peer in group.rivals + group.also)
    for case in (group.cases[0].shrunk(16), group.cases[-1].shrunk(16)):
        inputs = timing.random_inputs(case, "cpu")
        expected = timing.expected_result(case, REFERENCES[group.reference], inputs)
        timing.check(group.name, case.compared(case.run(group.ours, *inputs), *inputs, **case.options), expected)


def test_every_op_and_every_field_of_a_schedule_is_timed():
    assert set(TINY) == set(ct.ops.__all__) - {"QuantizedWeight", "quantize"}
    schedules = [case.settings["kernel"].schedule for case in SCHEDULES + OVERLAPS]
    assert {name for schedule in schedules for name in schedule.attributes()} == set(FIELDS)


def test_the_table_of_ratios():
    group = dataclasses.replace(GROUPS[0], rivals=("a", "b"), also=("c", "d"), bar=0.9, goal=1.1)
    results = [
        report.Result(group, "one", {"cutile": 1.0, "a": 2.0, "b": 3.0, "c": 4.0}, "", {}, "H100"),
        report.Result(group, "two", {"cutile": 2.0, "b": 1.0}, "", {"a": "no such kernel"}, "H100"),
    ]
    rows = [line.split() for line in report.by_group(results)[1:]]
    assert rows[0][-6:] == ["1.000", "0.500", "two", "0.90", "1.10", "bar"]
    assert rows[1][-3:] == ["4.000", "4.000", "one"] and rows[2][-1].startswith("0/")
    assert "b 0.50, a failed (no such kernel)" in report.by_case(results)[2]
    assert [report.verdict(seconds, 6, 3) for seconds in (2, 4, 7)] == ["goal", "bar", "MISSED"]


def test_the_chart_puts_each_case_at_its_last_saved_ratio(tmp_path):
    def save(case, **seconds):
        report.save(tmp_path / "results", report.Result(GROUPS[0], case, seconds, "", {}, "<H100>"))

    save("even", cutile=1, cublas=3)
    save("a<b", cutile=1, cublas=2)
    save("even", cutile=3, cublas=3)
    save("alone", cutile=1)
    picture = ElementTree.fromstring(chart.draw(report.load(tmp_path / "results")))
    ticks = {text.text: text.get("x") for text in picture.findall("{*}text")}
    dots = {dot[0].text: dot.get("cx") for dot in picture.findall("{*}circle")}
    assert dots == {"a<b: 2.00": ticks["2×"], "even: 1.00": ticks["1×"]} and "1.41×" in ticks


@pytest.mark.parametrize("case", SCHEDULES, ids=lambda case: case.label)
def test_the_compiler_takes_each_schedule(case):
    assert "@cute.kernel" in ct.Module(Call(calls.matmul, case).simulated()[0]).emit()
