"""The tiles and schedules that the ops choose by the estimator: mostly those that an H100 preferred, at little cost."""

import math

import pytest

import cutile as ct
from benchmarks.cases import Case, Operand, decode, experts, heads, layer, op, product, quantized
from benchmarks.library import Call
from cutile import kernels
from cutile.grammar.nodes import schedule_of


def chosen(name, case):
    """The sides of a block's tile and then of a step, less those of 1; the schedule; and the number of tiles."""
    ir, _, extents = Call(op(name), case).simulated()
    level, walk = (next(x for x in ir.body.walk() if x.name == kind)["tiles"] for kind in ("tile.level", "tile.walk"))
    tiles = math.prod(math.ceil(extents[axis] / size) for axis, size in level.items())
    return tuple(size for size in (*level.values(), *walk.values()) if size > 1), schedule_of(ir), tiles


@pytest.mark.parametrize(
    ("shape", "tile", "schedule"),
    [
        ((4096, 4096, 4096), (128, 256, 64), {"cluster": {"M": 2}}),
        ((1024, 6144, 4096), (128, 192, 64), {"cluster": {"M": 2}}),
        ((1024, 10240, 8192), (128, 224, 64), {"cluster": {"M": 2}}),
        ((4224, 1024, 4096), (128, 256, 64), {"cluster": {"N": 2}}),
        ((128, 28672, 4096), (128, 128, 64), {"cluster": {}}),
        ((384, 14336, 256), (128, 128, 64), {"cluster": {"N": 2}}),
        ((16, 6144, 4096), (16, 64, 256), {"cluster": {}}),
        ((1, 57344, 8192), (16, 64, 256), {"cluster": {}}),
        ((512, 512, 32768), (128, 128, 64), {"cluster": {"M": 2}, "split": "fill"}),
        ((4096, 4096, 4096, ct.float8_e4m3fn), (128, 128, 128), {"cluster": {"M": 2}, "coarsen": {"N": 2}}),
    ],
    ids=str,
)
def test_products(shape, tile, schedule):
    assert chosen("matmul", product(*shape))[:2] == (tile, ct.Schedule(**schedule))


@pytest.mark.parametrize("shape", [(1024, 1024, 1024), (256, 4096, 4096), (2048, 2048, 2048), (16, 8192, 4096)])
def test_small_products_fill_the_chip_once(shape):
    _, schedule, tiles = chosen("matmul", product(*shape))
    assert 100 <= tiles * (132 // tiles if schedule.split == "fill" else 1) <= 132


@pytest.mark.parametrize(
    ("dim", "causal", "tile"),
    [(64, False, (192, 160)), (64, True, (192, 128)), (128, False, (128, 128)), (256, True, (128, 80))],
)
def test_attention(dim, causal, tile):
    assert chosen("attention", heads(4096, dim, causal))[:2] == (tile, ct.Schedule())


@pytest.mark.parametrize(("batch", "tile", "split"), [(1, (4, 128), "fill"), (64, (4, 128), None)])
def test_decoding_splits_the_keys_only_if_blocks_are_few(batch, tile, split):
    case = Case("", (Operand((batch, 32, 1, 128)), *[Operand((batch, 8, 4096, 128))] * 2))
    assert chosen("attention", case)[:2] == (tile, ct.Schedule(split=split))


@pytest.mark.parametrize(("batch", "tokens", "split"), [(16, 1024, None), (17, 1024, "stream"), (16, 4096, "stream")])
def test_paged_decoding_is_streamed_unless_it_is_short_and_fills_its_waves(batch, tokens, split):
    assert chosen("paged_attention", decode(batch, tokens))[1].split == split


@pytest.mark.parametrize(
    ("shape", "tile"), [((8, 8192, 14336, 4096), (128, 256, 64)), ((8, 64, 512, 512), (32, 128, 64))]
)
def test_grouped_products(shape, tile):
    assert chosen("grouped_matmul", experts(*shape))[0] == tile


@pytest.mark.parametrize(("n", "k", "split"), [(8192, 8192, "fill"), (8192, 28672, "fill"), (7168, 10240, "stream")])
def test_int4_streams_where_equal_parts_would_leave_multiprocessors_idle(n, k, split):
    assert chosen("quantized_matmul", quantized(8, n, k))[1].split == split


@pytest.mark.parametrize(("shape", "tile"), [((128, 14, 256), (128, 128, 64)), ((32, 56, 64), (256, 64, 64))])
def test_convolutions(shape, tile):
    assert chosen("conv2d", layer(*shape))[0] == tile


def test_a_new_shape_traces_only_the_kernel_that_it_runs(monkeypatch):
    chosen("matmul", product(2048, 2048, 2048, ct.float16))
    traced, real = [], kernels.trace
    monkeypatch.setattr(kernels, "trace", lambda *args: traced.append(args) or real(*args))
    chosen("matmul", product(3000, 5000, 2000, ct.float16))
    assert len(traced) <= 1
