"""What `explain` opens with: the bound, and each large cost at its line."""

import linecache
from dataclasses import replace

import numpy as np
import pytest

import cutile as ct
from cutile.explain import explain
from cutile.runtime.cache.binary import Resources
from tests.support import pipelines
from tests.support.commands import MATMUL, cutile

M, N, K = ct.axes("M N K")


def product(m, n, k, dtype=ct.bfloat16, tiles=None, compile=False, **settings):
    arrays = [np.zeros(shape, dtype.numpy) for shape in [(m, k), (k, n), (m, n)]]
    return explain(pipelines.matmul_with(**settings), arrays, tiles, compile=compile)


def only(explanation, kind):
    """The one finding of a kind, and its source line."""
    (finding,) = (finding for finding in explanation.findings if finding.kind == kind)
    assert all(line in explanation.text() for line in finding.lines())
    return finding, linecache.getline(finding.location.file, finding.location.line)


def test_a_good_kernel_has_only_its_bound():
    explanation = product(4096, 4096, 4096)
    finding, line = only(explanation, "bound")
    assert explanation.findings == [finding] and "ct.dot" in line
    title, first, *_ = explanation.text().splitlines()
    assert title == "Bound" and "bound by the tensor cores" in first
    assert "Estimated, not measured" in explanation.text() and "M=4096, K=4096" in explanation.text()


def test_too_few_blocks_come_first_with_the_split_that_helps():
    explanation = product(512, 512, 32768)
    finding, line = only(explanation, "idle")
    assert explanation.findings[0] == finding and "ct.blocks" in line
    assert "8 tiles" in finding.message and "94% idle" in finding.message and "split='fill'" in finding.fix


def test_the_command_estimates_the_extents_that_it_is_given():
    assert "too few blocks: with 2 tiles" in cutile("explain", MATMUL, "M=256", "N=256", "K=8192", "--no-compile")


def test_a_slow_delivery_comes_with_its_reason():
    finding, _ = only(product(2048, 2048, 1025), "bound")
    assert "copies that threads make" in finding.message and "a is delivered by sync" in finding.fix


def test_a_float32_product_is_told_of_the_tensor_cores():
    assert "tf32" in only(product(2048, 2048, 512, ct.float32, {"bm": 64, "bn": 64, "bk": 16}), "bound")[0].fix


def test_a_spill_names_the_tiles_that_crowd_the_registers():
    @ct.kernel(x=ct.read(M, N), y=ct.write(M, N))
    def crowded(x, y):
        for block in ct.blocks({M: 128}):
            first, second = x[block], x[block] * 2
            for _ in block.walk({K: 1}):
                first, second = first * second, first + second
            y[block] = first - second

    explanation = crowded.with_schedule(ct.Schedule(warpgroups=1)).explain(*np.zeros((2, 128, 256), np.float32), K=3)
    finding, line = only(explanation, "spills")
    assert "256 for" in finding.message and "[128, 256]" in finding.message and "first" in line


def test_serialised_products_are_placed_at_the_dot():
    remark = "Potential Performance Loss: wgmma.mma_async instructions are serialized due to too few registers"
    explanation = replace(product(256, 256, 256), resources=Resources(168, 0, 0, 0, True, False, (remark,)))
    finding, line = only(explanation, "serialised")
    assert "ct.dot" in line and finding.message.endswith(": too few registers")


@ct.kernel(x=ct.read(M, N), y=ct.write(M, N))
def double(x, y, *, tile):
    for block in ct.blocks({M: tile[0], N: tile[1]}):
        loaded = x[block]
        y[block] = loaded * 2


@pytest.mark.parametrize(
    ("view", "tile", "share", "fix"),
    [
        (lambda x: x[:, ::2], (16, 256), "12%", "a contiguous copy of x"),
        (lambda x: x[:1024, :1024].T, (1, 1024), "12%", "8 or more neighbours along M"),
    ],
)
def test_an_uncoalesced_load(view, tile, share, fix):
    x = view(np.zeros((1024, 2048), np.float32))
    finding, line = only(
        explain(double, (x, np.zeros(x.shape, np.float32)), {"tile": tile}, compile=False), "uncoalesced"
    )
    assert "loaded = x[block]" in line and f"load of x uses {share}" in finding.message and fix in finding.fix


def test_a_gather_of_single_elements_is_uncoalesced_and_one_of_rows_is_not():
    def findings(along):
        @ct.kernel(x=ct.read(M, N), places=ct.read(along), y=ct.write(M, N))
        def gather(x, places, y):
            for block in ct.blocks({M: 8, N: 256}):
                y[block] = x[block.at({along: places[block]})]

        x = np.zeros((1024, 1024), np.float32)
        return [f.kind for f in explain(gather, (x, np.zeros(1024, np.int32), x.copy()), compile=False).wastes]

    assert (findings(N), findings(M)) == (["uncoalesced"], [])


def test_a_copy_that_transposes_single_elements_meets_bank_conflicts():
    tiles = {"bn": 128, "bk": 128}
    finding, line = only(product(512, 511, 512, ct.int8, tiles), "bank conflicts")
    assert "b[step]" in line and "transpose b" in finding.message and "contiguous along K" in finding.fix
    assert "bank conflicts" not in product(512, 512, 512, ct.int8, tiles).text()  # which goes by squares of bytes


def test_a_lost_overlap():
    def attention(**schedule):
        return explain(*pipelines.attention_case(bs=128, **schedule), compile=False)

    finding, line = only(attention(overlap=False), "lost overlap")
    assert "walk" in line and finding.fix == "leave overlap unset"
    assert not attention().wastes


def test_an_operand_that_cannot_be_loaded_ahead():
    @ct.kernel(a=ct.read(M, K), b=ct.read(K, N), c=ct.update(M, N))
    def in_memory(a, b, c):
        for block in ct.blocks({M: 128, N: 128}):
            for step in block.walk({K: 64}):
                before = c[block]
                c[block] = before + ct.dot(a[step], b[step], over=K)

    a = np.zeros((512, 512), np.float16)
    wastes = explain(in_memory, (a, a, np.zeros((512, 512), np.float32)), compile=False).wastes
    assert any("c is not loaded ahead" in finding.message for finding in wastes)


def test_reading_a_plain_buffer_by_columns_meets_bank_conflicts():
    @ct.kernel(x=ct.read(M, N, staging="row_major"), y=ct.write(N, M))
    def transpose(x, y):
        for block in ct.blocks({M: 64, N: 64}):
            y[block] = x[block]

    finding, line = only(explain(transpose, [*np.zeros((2, 128, 128), np.float32)], compile=False), "bank conflicts")
    assert "16-way" in finding.message and "x[block]" in line
