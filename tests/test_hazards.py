"""Faults that tile compilers are known to have, each as a kernel with its right result, on both backends.

Most data are small whole numbers, so that results are exact. Run-time bounds vary a walk without a new compile.
"""

import ctypes
import math

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from numpy.testing import assert_allclose, assert_array_equal

import cutile as ct
from cutile.grammar.builder import Builder
from cutile.grammar.errors import Location
from cutile.grammar.nodes import Block, Op, Value
from cutile.grammar.printer import to_text
from cutile.grammar.types import Axis, RegionType, TensorType
from cutile.runtime import driver
from cutile.runtime.arrays import device

M, N, K, D, E, G, J, R = ct.axes("M N K D E G J R")


def whole(shape, dtype=np.float16, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32).astype(dtype)


def blank(*shape, dtype=np.float32):
    return np.full(shape, 77, dtype)


def wide(array):
    return array.astype(np.float64)


def run(backend, kernel, *arguments, **keywords):
    """The last array among the arguments, after the call."""
    moved = [backend.array(x) if isinstance(x, np.ndarray) else x for x in arguments]
    kernel(*moved, **keywords)
    return backend.numpy([x for x, given in zip(moved, arguments, strict=True) if isinstance(given, np.ndarray)][-1])


@ct.kernel(
    a=lambda delivery: ct.read(M, K, delivery=delivery),
    b=lambda delivery: ct.read(N, K, delivery=delivery),
    c=ct.write(M, N),
)
def product(a, b, c, stop=2**30, *, tiles=(64, 64, 64), delivery=None):
    for block in ct.blocks({M: tiles[0], N: tiles[1]}):
        acc = ct.zeros(block.shape(M, N), ct.int32 if a.dtype is ct.int8 else ct.float32)
        for step in block.walk({K: tiles[2]}, stop=stop):
            acc += ct.dot(a[step], b[step], over=K)
        c[block] = acc


def test_a_store_into_466_of_512_columns_spares_the_rest(backend):
    @ct.kernel(a=ct.read(M, K), b=ct.read(N, K), products=ct.write(M, N), indices=ct.write(M, N))
    def kernel(a, b, products, indices):
        for block in ct.blocks({M: 64, N: 128}):
            products[block] = ct.dot(a[block], b[block], over=K)
            indices[block] = block.index(N)

    a, b = whole((32, 64), np.int8), whole((466, 64), np.int8, 1)
    expected, out = blank(2, 32, 512, dtype=np.int32), backend.array(blank(2, 32, 512, dtype=np.int32))
    kernel(backend.array(a), backend.array(b), out[0, :, :466], out[1, :, :466])
    expected[0, :, :466], expected[1, :, :466] = wide(a) @ wide(b).T, np.arange(466)
    assert_array_equal(backend.numpy(out), expected)


def test_padding_stays_out_of_a_layer_norm_and_of_a_negative_maximum(backend):
    @ct.kernel(x=ct.read(M, N), out=ct.write(J, M, N))
    def kernel(x, out):
        for block in ct.blocks({M: 2, N: 1024}):
            centred = x[block] - x[block].sum(N) / ct.extent(N)
            out[block.at({J: 0})] = centred * ct.rsqrt((centred * centred).sum(N) / ct.extent(N))
            out[block.at({J: 1})] = x[block].max(N)

    x = np.random.default_rng(0).normal(-2.3, 0.1, (3, 1000)).astype(np.float32)
    normal, top = run(backend, kernel, x, blank(2, 3, 1000))
    assert_allclose(normal, (x - wide(x).mean(1, keepdims=True)) / wide(x).std(1, keepdims=True), atol=1e-4)
    assert (top == x.max(1, keepdims=True)).all()


def test_an_fp8_softmax_is_masked_after_widening(backend):
    @ct.kernel(x=ct.read(M, N), out=ct.write(M, N))
    def kernel(x, out):
        for block in ct.blocks({M: 1, N: 128}):
            weights = ct.exp(x[block] - x[block].max(N))
            out[block] = weights / weights.sum(N)

    x = np.array([whole(100) - 4, np.full(100, -448)]).astype(float8_e4m3fn)  # the least that the type holds
    weights = np.exp(wide(x) - wide(x).max(1, keepdims=True))
    assert_allclose(run(backend, kernel, x, blank(2, 100)), weights / weights.sum(1, keepdims=True), rtol=1e-5)


def test_overhang_is_each_reductions_identity_and_48_items_count_once(backend):
    @ct.kernel(x=ct.read(M, N), items=ct.read(D), out=ct.write(M, J))
    def kernel(x, items, out):
        for block in ct.blocks({M: 2}):
            for step in block.walk({N: 4}, start=4):
                tile = x[step]
                out[block] = ct.stack([(tile + 1).sum(N), tile.max(N), tile.min(N), items[block].sum(D)], J)

    x = np.array([[1, 2, 3, 4, 5, 6], [-1, -2, -3, -4, -5, -6]], np.float32)
    out = run(backend, kernel, x, np.arange(1, 49, dtype=np.float32), blank(2, 4))
    assert out.tolist() == [[13, 6, 5, 1176], [-9, -5, -6, 1176]]


def test_values_that_several_threads_hold_count_once(backend):
    @ct.kernel(a=ct.read(M, K), b=ct.read(N, K), out=ct.accumulate(J))
    def kernel(a, b, out):
        for block in ct.blocks({M: 128}):
            scores = ct.dot(a[block], b[block], over=K)
            out[block] += ct.stack([scores.max(N).sum(M), scores.max(M).sum(N), scores.sum((M, N))], J)

    a, b = whole((100, 32)), whole((48, 32), seed=1)
    scores = wide(a) @ wide(b).T
    out = run(backend, kernel, a, b, np.zeros(3, np.float32))
    assert out.tolist() == [scores.max(1).sum(), scores.max(0).sum(), scores.sum()]


@pytest.mark.parametrize(("depth", "delivery"), [(1, "async"), (2, "sync"), (3, "async")])
def test_each_step_of_a_tiny_product_runs_once_at_any_trip_count(backend, depth, delivery):
    kernel, a, b = product.with_schedule(ct.Schedule(depth=depth)), whole((8, 32)), whole((8, 32), seed=1)
    for stop in range(0, 4 * (2 * depth + 2) + 1, 4):
        c = run(backend, kernel, a, b, blank(8, 8), stop, tiles=(8, 8, 4), delivery=delivery)
        assert_array_equal(c, wide(a[:, :stop]) @ wide(b[:, :stop]).T, f"{stop // 4} steps")


@pytest.mark.parametrize("pingpong", [False, True])
def test_slot_and_parity_carry_over_to_a_blocks_next_tile(backend, pingpong):
    kernel = product.with_schedule(ct.Schedule(depth=3, persistent=True, pingpong=pingpong))
    a, b = whole((64 * 17, 112)), whole((8 * 17, 112), seed=1)  # over twice as many tiles as an H100 has blocks
    for steps in (0, 1, 2, 4, 7):
        c = run(backend, kernel, a, b, blank(len(a), len(b)), 16 * steps, tiles=(64, 8, 16))
        assert_array_equal(c, wide(a[:, : 16 * steps]) @ wide(b[:, : 16 * steps]).T, f"{steps} steps")


def test_an_empty_contraction_gives_zeros_and_an_empty_batch_nothing(backend):
    assert_array_equal(run(backend, product, whole((70, 0)), whole((24, 0)), blank(70, 24)), np.zeros((70, 24)))
    c = backend.array(blank(4, 24))
    product(backend.array(whole((0, 64))), backend.array(whole((24, 64))), c[:0])
    assert_array_equal(backend.numpy(c), blank(4, 24))


def test_a_walk_rebinds_swaps_and_passes_through_as_python_does(backend):
    def advance(a, b, same, last, count):
        return b, a + 2 * b, same, a, count + 1

    @ct.kernel(x=ct.read(M), out=ct.write(J, M))
    def kernel(x, out, trips):
        for block in ct.blocks({M: 8}):
            state = x[block], x[block] + 1, x[block], -x[block], 0
            left, right = x[block], x[block] * 5
            for _ in block.walk({K: 1}, stop=trips):
                state = advance(*state)
                left, right = right, left
            out[block] = ct.stack([*state, left, right], J)

    x = np.arange(5, dtype=np.int32)
    for trips in range(4):
        state = x, x + 1, x, -x, 0 * x
        for _ in range(trips):
            state = advance(*state)
        expected = [*state, *([5 * x, x] if trips % 2 else [x, 5 * x])]
        assert_array_equal(run(backend, kernel, x, blank(7, 5, dtype=np.int32), trips, K=3), expected)


@pytest.mark.parametrize("through", ["registers", "tensor cores"])
def test_a_walk_reads_what_its_last_step_stored(backend, through):
    @ct.kernel(turn=ct.read(K, N), x=ct.update(G, M, K))
    def kernel(turn, x):
        for block in ct.blocks({}):
            for step in block.walk({G: 1}, start=1):
                last = x[step.at({G: step.start(G) - 1})]
                if through == "registers":
                    x[step] = last.rename({M: K, K: M}) + x[step]
                else:
                    x[step] = ct.dot(last, turn[step], over=K).rename({N: K}) + x[step]

    x, turn = whole((6, 64, 64)), np.roll(np.eye(64, dtype=np.float16), 9, 1)
    expected = wide(x)
    for step in range(1, 6):
        expected[step] += expected[step - 1].T if through == "registers" else expected[step - 1] @ turn
    assert_array_equal(run(backend, kernel, turn, x), expected)


def test_operands_that_threads_compute_anew_at_each_step(backend):
    """One goes to the tensor cores through shared memory, behind a fence, and one stays in registers until the wait."""

    @ct.kernel(a=ct.read(M, K), b=ct.read(N, K), c=ct.write(M, N))
    def kernel(a, b, c):
        for block in ct.blocks({M: 128, N: 64}):
            acc = ct.zeros(block.shape(M, N))
            for step in block.walk({K: 32}):
                acc += ct.dot(a[step] + 1, b[step], over=K)
                acc += ct.dot(a[step], abs(b[step]), over=K)
            c[block] = acc

    a, b = whole((130, 200)), whole((64, 200), seed=1)
    assert_array_equal(run(backend, kernel, a, b, blank(130, 64)), (wide(a) + 1) @ wide(b).T + wide(a) @ abs(wide(b)).T)


def test_a_swizzled_buffer_after_an_odd_sized_one(backend):
    @ct.kernel(a=ct.read(M, D), b=ct.read(K, D), v=ct.read(K, N), c=ct.write(M, N))
    def kernel(a, b, v, c):
        for block in ct.blocks({M: 64, N: 64}):
            acc = ct.zeros(block.shape(M, N))
            for step in block.walk({K: 24}):  # a tile of b has 768 bytes
                acc += ct.dot(ct.dot(a[step], b[step], over=D).astype(ct.float16), v[step], over=K)
            c[block] = acc

    a, b, v = whole((64, 16)), whole((100, 16), seed=1), whole((100, 64), seed=2)
    assert_array_equal(run(backend, kernel, a, b, v, blank(64, 64)), wide(a) @ wide(b).T @ wide(v))


@pytest.mark.parametrize("shape", [(65_600, 1), (1, 65_600)])
def test_more_than_65535_tiles_on_an_axis(backend, shape):
    @ct.kernel(out=ct.write(M, N))
    def kernel(out):
        for block in ct.blocks({M: 1, N: 1}):
            out[block] = block.start(M) - block.start(N)

    assert_array_equal(run(backend, kernel, blank(*shape, dtype=np.int32)), np.subtract(*np.indices(shape)))


def far_apart(backend, rows, stride):
    """The int8 `rows` as a view of an allocation of which nothing else is touched."""
    shape = (len(rows), stride)
    if backend.name == "simulator":
        view = np.empty(shape, np.int8)[:, : rows.shape[1]]
        view[...] = rows
        return view
    view = device.empty(shape, ct.int8)[:, : rows.shape[1]]
    with driver.on(0):
        for index, row in enumerate(rows):
            driver.call("cuMemcpyHtoD", view[index].address, row.ctypes.data, row.size)
    return view


def test_offsets_past_2_to_the_31(backend):
    @ct.kernel(a=ct.read(M, K), b=ct.read(N, K), x=ct.update(M, N))
    def kernel(a, b, x):
        for block in ct.blocks({M: 64, N: 64}):
            x[block] = ct.dot(a[block], b[block], over=K) + x[block] + x[block.at({M: block.index(M)})]

    rows, b = whole((5, 128), np.int8), whole((64, 64), np.int8, 1) // 3
    both = far_apart(backend, rows, 2**29 + 128)
    kernel(both[:, :64], backend.array(b), both[:, 64:])
    expected = wide(rows[:, :64]) @ wide(b).T + 2 * rows[:, 64:]
    assert_array_equal([backend.numpy(both[index, 64:]) for index in range(5)], expected)


def test_an_extent_past_2_to_the_31(backend):
    @ct.kernel(x=ct.update(M))
    def kernel(x, start):
        for block in ct.blocks({}):
            for step in block.walk({M: 128}, start=start):
                x[step] = step.index(M) % 101

    extent = 2**31 + 200
    x = np.empty(extent, np.int8) if backend.name == "simulator" else device.empty((extent,), ct.int8)
    kernel(x, extent - 500)
    assert_array_equal(backend.numpy(x[-500:]), np.arange(extent - 500, extent) % 101)


def test_awkward_views_after_an_aligned_call(backend):
    data = whole((512, 1024), bfloat16)
    views = {
        "aligned, aligned": lambda x: (x[:72, :512], x[72:96, :512]),
        "511 columns, shifted": lambda x: (x.reshape(-1)[: 72 * 511].reshape(72, 511), x[:24, 1:512]),
        "transposed, stepped": lambda x: (x[:, :72].T, x[:24, ::2]),
        "reversed, broadcast": lambda x: (x[71::-1, 511::-1], broadcast(x[:1, :512], (24, 512))),
    }

    def broadcast(x, shape):
        return np.broadcast_to(x, shape) if isinstance(x, np.ndarray) else x.broadcast_to(shape)

    moved = backend.array(data)
    for name, view in views.items():
        a, b = view(wide(data))
        c = backend.array(blank(72, 24))
        product(*view(moved), c)
        assert_array_equal(backend.numpy(c), a @ b.T, name)


def test_division_floors_in_constants_scalars_and_tiles(backend):
    @ct.kernel(out=ct.write(J, M))
    def kernel(out, x, y):
        for block in ct.blocks({M: 4}):
            constant, index = ct.full({}, -7), block.index(M) - 7
            pairs = [divmod(constant, 3), divmod(x, 3), divmod(x, y), divmod(index, 3), divmod(index, 4)]
            out[block] = ct.stack([part for pair in pairs for part in pair], J)

    index = np.arange(10) - 7
    expected = np.broadcast_arrays(*[-3, 2] * 3, *divmod(index, 3), *divmod(index, 4))
    assert_array_equal(run(backend, kernel, blank(10, 10, dtype=np.int32), -7, 3), expected)


@ct.kernel(q=ct.read(M, D), k=ct.read(K, D), v=ct.read(K, E), out=ct.write(M, E))
def attend(q, k, v, out, length, skew):
    """Row `m` sees the keys from `m + skew` up to `length`."""
    for block in ct.blocks({M: 64}):
        top, total, acc = ct.full(block.shape(M), -math.inf), ct.zeros(block.shape(M)), ct.zeros(block.shape(M, E))
        for step in block.walk({K: 32}, stop=length):
            scores = ct.dot(q[step], k[step], over=D) * 0.125
            scores = ct.where(step.index(K) >= step.index(M) + skew, scores, -math.inf)
            new_top = ct.maximum(top, scores.max(K))
            shift = ct.where(new_top == -math.inf, 0, new_top)
            weights, decay = ct.exp(scores - shift), ct.exp(top - shift)
            total = total * decay + weights.sum(K)
            acc = acc * decay + ct.dot(weights.astype(v.dtype), v[step], over=K)
            top = new_top
        out[block] = ct.where(total > 0, acc / total, 0)


@pytest.mark.parametrize(
    ("length", "skew"),
    [(150, 70), (150, 200), (0, 0), (75, -100), (1, -100)],
    ids=["first blocks masked", "all masked", "no keys", "NaN past the end", "one key"],
)
def test_masked_keys_and_nan_past_the_end_weigh_nothing(backend, length, skew):
    q, k, v = whole((100, 32)), whole((150, 32), seed=1), whole((150, 32), seed=2)
    seen = np.arange(length) >= np.arange(100)[:, None] + skew
    weights = np.exp(wide(q) @ wide(k[:length]).T / 8) * seen
    expected = weights @ wide(v[:length]) / np.where(seen.any(1), weights.sum(1), 1)[:, None]
    k[length:] = v[length:] = np.nan
    out = run(backend, attend, q, k, v, blank(100, 32), length, skew)
    assert_allclose(out, expected, atol=3e-3)
    assert not out[~seen.any(1)].any()


def test_long_fp8_products_are_promoted(backend):
    a, b = np.random.default_rng(0).uniform(0.5, 2, (2, 64, 16384)).astype(float8_e4m3fn)
    c = run(backend, product, a, b[:16], blank(64, 16), tiles=(64, 16, 128))
    assert_allclose(c, wide(a) @ wide(b[:16]).T, rtol=5e-4)  # one step's coarse sum; unpromoted, it is off by percents


def test_float32_products_keep_every_bit(backend):
    a, b = np.random.default_rng(0).uniform(1, 2, (2, 64, 64)).astype(np.float32)
    assert_allclose(run(backend, product, a, b, blank(64, 64), tiles=(64, 64, 16)), wide(a) @ wide(b).T, rtol=2e-6)


def test_python_syntax_in_names_stays_text(backend, capfd):
    syntax = '"\'\'\'"""); raise SystemExit(1) # {0} {x!r} %d %s 100% \\n \\\nraise SystemExit(2)\n'
    names = [syntax, "lambda", "cute", "None"]
    axes = {syntax: Axis()}
    tensors = [Value(TensorType(ct.int32, (syntax,)), name) for name in names]
    kernel = Op("tile.kernel", attributes={"axes": axes}, bodies=[Block(tensors)], symbol=syntax)
    body = Block([Value(RegionType(((syntax, 2),)), "class")])
    Builder(kernel.body, axes).op("tile.level", bodies=[body], scope="block", tiles={syntax: 2})
    builder = Builder(body, axes, Location(syntax, 1))
    for tensor in tensors:
        tile = builder.value("tile.load", tensor, body.arguments[0])
        tile.name = f"import {tensor.name}"
        builder.op("tile.print", tile, label=tensor.name)

    arrays = np.arange(8, dtype=np.int32).reshape(4, 2)
    run(backend, ct.parse(to_text(kernel)), *arrays)
    ctypes.CDLL(None).fflush(None)
    printed = capfd.readouterr().out
    for name, array in zip(names, arrays, strict=True):
        for index, number in enumerate(array):
            assert printed.count(f"{name}[{syntax}={index}] = {number}\n") == 1


def test_an_operand_that_a_walk_does_not_step_serves_every_step(backend):
    @ct.kernel(a=ct.read(M, K), b=ct.read(K, N), c=ct.write(M, N))
    def kernel(a, b, c):
        for block in ct.blocks({M: 8}):
            for step in block.walk({N: 4}):
                c[step] = ct.dot(a[step], b[step], over=K)

    a, b = whole((8, 8)), whole((8, 8), seed=1)
    assert_array_equal(run(backend, kernel, a, b, blank(8, 8)), wide(a) @ wide(b))


def test_rows_past_the_end_are_zero_under_every_delivery(backend):
    """The projection makes the last two rows data, so that no mask hides what the delivery put there."""
    deliveries = {"a": "sync", "b": "async", "c": "tma"}
    specs = {name: ct.read(M + 1, K, delivery=delivery) for name, delivery in deliveries.items()}

    @ct.kernel(**specs, eye=ct.read(N, K), out=ct.write(J, M, N))
    def kernel(a, b, c, eye, out):
        for block in ct.blocks({M: 4}):
            out[block] = ct.stack([ct.dot(x[block], eye[block], over=K) for x in (a, b, c)], J)

    x, expected = whole((17, 16)), np.zeros((3, 16, 16))
    expected[:, :14], x[15:] = x[1:15], np.nan
    inside = backend.array(x)[:15]
    assert_array_equal(
        run(backend, kernel, inside, inside, inside, np.eye(16, dtype=np.float16), blank(3, 16, 16)), expected
    )


def test_windows_at_each_stride_and_dilation(backend):
    steps = {"a": (1, 1), "b": (2, 1), "c": (2, 2)}
    specs = {name: ct.read(stride * M + dilation * R, K) for name, (stride, dilation) in steps.items()}

    @ct.kernel(**specs, w=ct.read(R, N, K), out=ct.write(J, M, N))
    def kernel(a, b, c, w, out):
        for block in ct.blocks({M: 8}):
            out[block] = ct.stack([ct.dot(x[block], w[block], over=(R, K)) for x in (a, b, c)], J)

    x, w = whole((19, 16)), whole((3, 8, 16), seed=1)
    rows = [stride * np.arange(8)[:, None] + dilation * np.arange(3) for stride, dilation in steps.values()]
    expected = np.einsum("jmrk,rnk->jmn", wide(x)[np.array(rows)], wide(w))
    assert_array_equal(run(backend, kernel, x[:10], x[:17], x, w, blank(3, 8, 8)), expected)


def test_walks_over_runs_with_empty_ones_and_nan_beyond(backend):
    @ct.kernel(x=ct.read(M), ends=ct.read(G), sums=ct.write(G))
    def kernel(x, ends, sums):
        for block in ct.blocks({G: 1}):
            total = 0
            for step in block.run(M, ends).walk({M: 4}):
                total += x[step].sum(M)
            sums[block] = total

    x = np.array([*range(0, 100, 10), np.nan, np.nan], np.float32)
    assert run(backend, kernel, x, np.array([2, 2, 7, 10], np.int32), blank(4)).tolist() == [10, 0, 200, 240]


def test_a_function_of_coordinates_floors_its_negatives_in_place_and_staged(backend):
    @ct.kernel(eye=ct.read(K, M), out=ct.write(J, M, N))
    def kernel(eye, out):
        for block in ct.blocks({}):
            quarters = (2 * block.index(N) - 3) / 4
            tile = block.index(M) - (quarters - ct.floor(quarters))
            staged = ct.dot(eye[block], tile.astype(ct.float16), over=M).rename({K: M})
            out[block] = ct.stack([tile, staged], J)

    expected = np.arange(4)[:, None] - (2 * np.arange(6) - 3) / 4 % 1
    assert_array_equal(run(backend, kernel, np.eye(4, dtype=np.float16), blank(2, 4, 6)), [expected, expected])
