"""`cutile explain`, and the picture that it draws from a simulation."""

import itertools
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

import cutile as ct
from cutile.explain import explain
from cutile.runtime.cache.binary import Resources
from tests.support import pipelines
from tests.support.commands import MATMUL, cutile


def spans(explanation, group, name):
    (row,) = (row for row in explanation.timeline.rows if (row.group, row.name) == (group, name))
    return row.spans


def overlap(these, those):
    return sum(max(min(a.end, b.end) - max(a.start, b.start), 0) for a, b in itertools.product(these, those))


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def test_the_command(tmp_path):
    output = cutile("explain", MATMUL, "--svg", tmp_path / "pipeline.svg")
    assert all(
        note in output for note in explain(ct.parse(MATMUL.read_text(), str(MATMUL)), compile=False).lowered["notes"]
    )
    for words in ("a_slots", "4 × bf16[K: 64, N: 256]", "registers a thread", "no spills", "no wgmma is serialised"):
        assert words in output
    assert "ring of a, b  slot 0" in output and "not a measurement" in output
    shown = texts((tmp_path / "pipeline.svg").read_text(encoding="utf-8"))
    assert {"producer", "slot 3", "consumer 1"} <= set(shown) and "not a measurement" in shown[-1]


def test_a_lowered_file_is_explained_alike():
    """Only the estimate, which opens an explanation, needs an earlier phase."""
    first, *rest = cutile("explain", MATMUL, "--no-compile").split("\n\n")
    explained = {
        phase: cutile("explain", "-", "--no-compile", input=cutile("lower", MATMUL, "--to", phase)).split("\n\n")
        for phase in ("buffers", "hopper")
    }
    assert explained["hopper"][1:] == rest
    assert explained["buffers"][0].splitlines()[-2:] == first.splitlines()[-2:]
    assert "not estimated" in explained["hopper"][0]


@pytest.mark.parametrize("name", pipelines.NAMES)
def test_every_kind_of_kernel_is_drawn_within_the_width(name):
    explanation = explain(*pipelines.case(name), compile=False)
    picture = [line for line in explanation.text(90).splitlines() if "│" in line]
    assert picture and {len(line) for line in picture} == {90}
    assert len(texts(explanation.svg())) > len(picture)


def test_a_slot_is_loaded_before_it_is_read_and_not_again_until_after():
    explanation = explain(*pipelines.case("cluster"), compile=False)
    stays = [span for span in spans(explanation, "ring of a, b", "slot 1") if span.kind != "full"]
    assert [(span.kind, span.label) for span in stays[:4]] == [
        ("load", "1"),
        ("product", "1"),
        ("load", "3"),
        ("product", "3"),
    ]
    assert all(earlier.end <= later.start for earlier, later in itertools.pairwise(stays))


def test_a_ring_that_is_filled_from_registers_is_drawn():
    explanation = explain(*pipelines.matmul_case(64, 64, 320, tiles={"bn": 64}, prefetch="registers"), compile=False)
    assert [span.label for span in spans(explanation, "ring of a, b", "slot 1") if span.kind == "load"] == ["1", "3"]


def test_a_release_does_not_wait_for_the_copies_of_later_steps():
    explanation = explain(*pipelines.sums_case({"depth": 4}, delivery="async"), compile=False)
    rows = (spans(explanation, "ring of x", f"slot {slot}") for slot in (0, 1))
    loads = {span.label: span for row in rows for span in row if span.kind == "load"}
    assert loads["5"].start < loads["4"].end


def test_the_picture_shows_what_overlaps():
    def hidden_work(**schedule):
        explanation = explain(*pipelines.attention_case(**schedule), compile=False)
        return overlap(spans(explanation, "consumer 0", "threads"), spans(explanation, "consumer 0", "wgmma"))

    assert hidden_work(overlap=True) > hidden_work(overlap=False) == 0


def test_a_large_call_is_drawn_small_with_its_own_schedule():
    a = np.zeros((4096, 4096), ct.bfloat16.numpy)
    explanation = explain(pipelines.matmul_with(), (a, a, np.zeros_like(a)), compile=False)
    assert "M=768" in explanation.timeline.caption and explanation.lowered["resolved"].cluster


def test_a_kernel_and_a_module_explain_themselves():
    x, y = pipelines.softmax_case(5, 1000).arguments
    assert "M=5" in pipelines.softmax.explain(x, y, rows=2).timeline.caption
    assert pipelines.softmax.trace(x, y, rows=2).explain().resources.registers > 0


def test_trouble_stands_out():
    explanation = explain(*pipelines.case("cluster"), compile=False)
    text = str(replace(explanation, resources=Resources(168, 24, 20, 16, True, False, ("a remark",))))
    assert all(words in text for words in ("SPILLS: 20 bytes stored", "SERIALISED", "ptxas: a remark"))


def test_names_stay_text():
    ir = pipelines.case("cluster").bound()[0].clone()
    ir.symbol, ir.body.arguments[0].name = '</text><script>alert("&")</script>\x1b\0', "<b>\n"
    explanation = explain(ct.Module(ir), compile=False)
    assert 'The pipeline of </text><script>alert("&")</script>\\x1b\\x00' in texts(explanation.svg())
    assert "<script" not in explanation.svg() and "<b>\\n_slots" in explanation.text()
