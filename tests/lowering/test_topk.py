"""Every method of taking a top-k gives what a stable sort by NumPy does."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cutile as ct
from cutile.grammar.dtypes import DTYPES, F64, convert
from cutile.grammar.parser import parse
from cutile.grammar.printer import to_text
from cutile.lowering.analysis.ir import find
from cutile.lowering.emit import emit
from cutile.lowering.pipeline import lower

J, K, M, N = ct.axes("J K M N")

ROUNDS, SORT, THRESHOLD = "one by one", "by sorting", "by a threshold"


def awkward(dtype, *shape):
    """Numbers with many ties. A few of each row are the type's extremes, zeros of both signs, and NaN."""
    rng, dtype = np.random.default_rng(0), DTYPES[dtype]
    special = [np.nan, -np.nan, np.inf, -np.inf, -np.inf, 0.0, -0.0, -0.0, 1e-40, *dtype.limits]
    x = np.where(rng.random(shape) < 0.03, rng.choice(special, shape), (rng.normal(-5, 20, shape) * 4).round() / 4)
    return convert(x, F64, dtype)


def expected(x, k, indices=None):
    wide = x.astype(np.float64) if x.dtype.kind not in "iub" else x
    indices = np.broadcast_to(np.arange(x.shape[1]) if indices is None else indices, x.shape)
    kind = widened(x)
    values = np.full((len(x), k), -np.inf if kind.kind == "f" else np.iinfo(kind).min, kind)
    places = np.full((len(x), k), -1, indices.dtype)
    for row, (numbers, own) in enumerate(zip(wide.tolist(), indices.tolist(), strict=True)):
        keys = [
            (y == y, -y if y == y else 0, i, at) for at, (y, i) in enumerate(zip(numbers, own, strict=True)) if i >= 0
        ]
        best = [key[-1] for key in sorted(keys)[:k]]
        values[row, : len(best)], places[row, : len(best)] = x[row, best].astype(kind), indices[row, best]
    return values, places


def widened(x):
    return x.dtype if x.itemsize >= 4 else np.dtype(np.int32 if x.dtype.kind in "iub" else np.float32)


def assert_ranks(backend, kernel, inputs, wanted, method=None, **options):
    """The simulator runs the lowered kernel too."""
    outputs = [np.zeros(wanted[0].shape, wanted[0].dtype), np.zeros(wanted[1].shape, np.int64)]
    if backend.name == "simulator":
        report = kernel.check(*inputs, *outputs, **options)
        assert method is None or any(method in note for note in report.lowered["notes"])
        assert_array_equal(report.outputs["places"], wanted[1])
    outputs = [*map(backend.array, outputs)]
    kernel(*map(backend.array, inputs), *outputs, **options)
    for found, right in zip(outputs, wanted, strict=True):
        assert_array_equal(backend.numpy(found), right)
    return backend.numpy(outputs[0])


@ct.kernel(x=ct.read(M, N), values=ct.write(M, J), places=ct.write(M, J))
def top(x, values, places, *, k, rows=1, level=None):
    for block in ct.blocks({M: rows}):
        for part in getattr(block, level)({M: 1}) if level else [block]:
            values[part], places[part] = x[part].topk(k, N, into=J)


@pytest.mark.parametrize(
    ("k", "rows", "width", "method"),
    [
        (1, 4, 100, None),
        (2, 32, 64, None),
        (8, 32, 250, None),
        (8, 2, 1, None),
        (9, 32, 24, SORT),
        (40, 1, 16, SORT),
        (50, 1, 100, SORT),
        (50, 1, 4096, THRESHOLD),
        (50, 3, 1100, THRESHOLD),
        (64, 32, 64, SORT),
        (64, 8, 1024, THRESHOLD),
        (512, 1, 5000, THRESHOLD),
        (50, 1, 20000, THRESHOLD),
        (1024, 1, 1024, SORT),
        (1024, 2, 600, SORT),
    ],
)
def test_any_k_of_any_tile(backend, k, rows, width, method):
    x = awkward("f32", rows + 1, width)
    assert_ranks(backend, top, [x], expected(x, k), method, k=k, rows=rows)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_element_type(backend, dtype):
    x = awkward(dtype, 2, 1000)
    x[1, 20:] = x[1, 20:].min() if x.dtype.kind in "iub" else x[1, 0]
    assert_ranks(backend, top, [x], expected(x, 50), THRESHOLD, k=50)


@pytest.mark.parametrize(
    ("level", "k", "width", "method"),
    [
        ("warps", 2, 64, None),
        ("warps", 64, 100, SORT),
        ("warps", 50, 1000, THRESHOLD),
        ("threads", 2, 12, None),
        ("threads", 20, 24, ROUNDS),
    ],
)
def test_inner_levels(backend, level, k, width, method):
    x = awkward("f32", 11, width)
    assert_ranks(backend, top, [x], expected(x, k), method, k=k, rows=8, level=level)


def test_rows_that_defeat_the_first_threshold(backend):
    ramp = np.arange(2048, dtype=np.float32)
    crowded = np.where(ramp % 512 < 200, ramp + 4096, ramp)  # the best elements all lie in 50 groups
    x = np.stack([ramp, -ramp, crowded, ramp * 0, ramp * np.nan, ramp - np.inf])
    assert_ranks(backend, top, [x], expected(x, 50), THRESHOLD, k=50, rows=2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_zeros_of_both_signs_tie(backend, dtype):
    x = np.resize(np.array([-0.0, -1, 0.0, -0.0], dtype), (1, 128))
    values = assert_ranks(backend, top, [x], wanted := expected(x, 100), SORT, k=100)
    assert_array_equal(np.signbit(values), np.signbit(wanted[0]))


@ct.kernel(x=ct.read(M, N), given=ct.read(M, N), values=ct.write(M, J), places=ct.write(M, J))
def top_by(x, given, values, places, *, k):
    for block in ct.blocks({M: 2}):
        values[block], places[block] = x[block].topk(k, N, into=J, indices=given[block])


@pytest.mark.parametrize(
    ("dtype", "index"), [("f32", np.int32), ("f32", np.int64), ("i64", np.int64), ("u32", np.int16)]
)
@pytest.mark.parametrize(("k", "width"), [(3, 40), (40, 60), (40, 1000)])
def test_given_indices_break_ties_and_skip(backend, dtype, index, k, width):
    x, rng = awkward(dtype, 3, width), np.random.default_rng(1)
    given = np.stack([rng.permutation(width) - skipped for skipped in (5, width - 2, width)]).astype(index)
    given *= np.iinfo(index).max // width
    assert_ranks(backend, top_by, [x, given], expected(x, k, given), k=k)


@ct.kernel(x=ct.read(M, N), values=ct.write(M, J), places=ct.write(M, J))
def top_in_steps(x, values, places, *, k, tile, split=None):
    def best(tops, indices):
        return ct.concat(tops, J).topk(k, J, into=J, indices=ct.concat(indices, J))

    def merge(a, b):
        return dict(zip(["top", "at"], best([a.top, b.top], [a.at, b.at]), strict=True))

    for block in ct.blocks({M: 1}):
        top, at = ct.full({J: k}, -np.inf), ct.full({J: k}, -1)
        for step in block.walk({N: tile}, merge=merge if split else None, split=split):
            new, new_at = x[step].topk(k, N, into=J)
            top, at = best([top, new], [at, new_at])
        values[block], places[block] = top, at


@pytest.mark.parametrize(
    ("k", "tile", "width", "split"),
    [(50, 1024, 2060, None), (50, 1024, 30, None), (50, 1024, 5000, 3), (512, 1024, 2500, 2)],
)
def test_a_walk_merges_the_tops_of_its_steps(backend, k, tile, width, split):
    x = awkward("f32", 2, width)
    assert_ranks(backend, top_in_steps, [x], expected(x, k), k=k, tile=tile, split=split)


@pytest.mark.parametrize("k", [4, 48])
def test_the_best_scores_of_a_product(backend, k):
    @ct.kernel(a=ct.read(M, K), b=ct.read(N, K), values=ct.write(M, J), places=ct.write(M, J))
    def nearest(a, b, values, places):
        for block in ct.blocks({M: 64}):
            values[block], places[block] = ct.dot(a[block], b[block], over=K).topk(k, N, into=J)

    a, b = (np.random.default_rng(rows).integers(-4, 5, (rows, 32)).astype(np.float16) for rows in (70, 120))
    assert_ranks(backend, nearest, [a, b], expected((a @ b.T).astype(np.float32), k))


def test_the_code_stops_growing_once_a_threads_run_is_full():
    def lines(k):
        x, values, places = np.zeros((1, 2 * k), np.float32), np.zeros((1, k), np.float32), np.zeros((1, k), np.int32)
        ir = lower(top.trace(x, values, places, k=k).ir)
        assert not find(ir, "tile.topk")
        return emit(ir).count("\n")

    assert lines(4096) <= lines(2048)


def test_ranking_into_an_axis_that_stays_is_refused():
    @ct.kernel(x=ct.read(M, N))
    def kernel(x):
        for block in ct.blocks({M: 4}):
            x[block].topk(4, N, into=M)

    with pytest.raises(ct.TileError, match="into M, which it has"):
        kernel(np.zeros((4, 8), np.float32))


@pytest.mark.parametrize(("k", "width"), [(3, 40), (9, 24), (40, 60), (40, 1000)])
def test_every_dump_can_be_parsed_and_run(k, width):
    x = awkward("f32", 2, width)
    wanted, texts = expected(x, k), []
    lower(top.trace(x, *wanted, k=k, rows=2).ir, after=lambda _, ir: texts.append(to_text(ir)))
    for text in texts:
        ct.Module(parse(text))(x, *(outputs := [np.zeros_like(right) for right in wanted]))
        assert_array_equal(outputs, wanted)
