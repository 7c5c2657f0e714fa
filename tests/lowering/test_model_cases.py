"""What the tile model promises of a lowered pipeline: meetings, fills, storage, owners, orders and split walks."""

import itertools
import math
import re
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cutile as ct
from cutile.lowering.analysis.ir import find
from cutile.lowering.pipeline import lower
from cutile.simulator import check
from cutile.simulator.checker import bound, results_of
from cutile.simulator.interpreter import Machine
from tests.support import pipelines
from tests.support.pipelines import K, M, N, after_each_pass, sums_case

DELIVERIES = ("sync", "async", "bulk", "tma")


def whole(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def blank(*shape):
    return np.full(shape, 77, np.float32)


def results(backend, kernel, *arguments, **keywords):
    """The last argument after the call: from the GPU, or from the simulator before lowering and after each pass."""
    if backend.name == "gpu":
        placed = [backend.array(x) if isinstance(x, np.ndarray) else x for x in arguments]
        kernel(*placed, **keywords)
        yield "compiling", backend.numpy(placed[-1])
        return
    ir, values, extents = bound(kernel, arguments, keywords)
    for seed, (name, form) in enumerate([("tracing", ir), *after_each_pass(ir)]):
        yield name, results_of(form, values, extents, Machine(seed))[len(arguments) - 1]


def require(expected, backend, kernel, *arguments, **keywords):
    for name, found in results(backend, kernel, *arguments, **keywords):
        assert_array_equal(found, expected, f"after {name}")


def lowered(kernel, *arguments, to="hopper", **keywords):
    return lower(kernel.trace(*arguments, **keywords).ir, to)


def fills(kernel, *arguments, **keywords):
    """How often the first warp of the first block fills each buffer."""
    ir, values, extents = bound(kernel, arguments, keywords)
    log = {}
    results_of(lower(ir), values, extents, Machine(log=log))
    events = (event for warp in log if warp.number == 0 for event in log[warp])
    return Counter(event.buffers[0].name for event in events if event.kind == "fill")


def arrivals(kernel):
    return {op.result.name: op["arrivals"] for op in find(kernel, "hopper.barriers")}


def scheduled(kernel, **fields):
    return kernel.with_schedule(ct.Schedule(**fields))


def product(a=None, b=None, c=ct.write, **fields):
    """Of `a` and `b`, each is a spec, or the delivery of a plain one."""

    @ct.kernel(
        a=ct.read(M, K, delivery=a) if isinstance(a, str | None) else a,
        b=ct.read(K, N, delivery=b) if isinstance(b, str | None) else b,
        c=c(M, N),
    )
    def kernel(a, b, c, *, tiles=(8, 8, 4)):
        for block in ct.blocks({M: tiles[0], N: tiles[1]}):
            acc = ct.zeros(block.shape(M, N))
            for step in block.walk({K: tiles[2]}):
                acc += ct.dot(a[step], b[step], over=K)
            if c_adds:
                c[block] += acc
            else:
                c[block] = acc

    c_adds = c is ct.accumulate
    return scheduled(kernel, **fields)


@pytest.mark.parametrize(("depth", "length"), [(1, 16), (2, 16), (3, 20)])
def test_sync_and_async_agree_exactly_and_fill_each_step_once(depth, length):
    a, b = pipelines.normal(8, 32, dtype=ct.float32), pipelines.normal(32, 8, dtype=ct.float32)
    kernels = [product(delivery, delivery, depth=depth) for delivery in ("sync", "async")]
    found = [check(kernel, (a[:, :length], b[:length], blank(8, 8))).outputs["c"] for kernel in kernels]
    assert_array_equal(*found)
    assert_allclose(found[0], a[:, :length] @ b[:length], atol=1e-5)
    for kernel, trips in itertools.product(kernels, range(2 * depth + 2)):
        counts = fills(kernel, a[:, : 4 * trips], b[: 4 * trips], blank(8, 8))
        assert counts == Counter(a_slots=trips, b_slots=trips)


RAMP = ct.procedural(lambda m, k: (m + 2 * k) % 5, M, K, dtype=ct.float16, staged=True)
WIDE = {"tiles": (64, 64, 64)}


@pytest.mark.parametrize(
    ("a", "b", "meeting", "full"),
    [(RAMP, "sync", "block", None), ("tma", "tma", "barrier", 1), (RAMP, "tma", "barrier", 1 + 128)],
    ids=["procedural with sync", "TMA alone", "procedural with TMA"],
)
def test_the_meeting_follows_from_the_deliveries(backend, a, b, meeting, full):
    left = ((np.arange(70)[:, None] + 2 * np.arange(200)) % 5).astype(np.float16)
    kernel, right = product(a, b, producer=False), whole(200, 72, dtype=np.float16)
    arguments = *([] if a is RAMP else [left]), right, blank(70, 72)
    (ring,) = find(lowered(kernel, *arguments, to="stage", **WIDE), "stage.ring")
    assert ring["meeting"] == meeting
    assert arrivals(lowered(kernel, *arguments, **WIDE)).get(f"{ring.result.name}_full") == full
    require(left.astype(np.float32) @ right, backend, kernel, *arguments, **WIDE)


@pytest.mark.parametrize("delivery", DELIVERIES)
def test_an_operand_that_the_walk_does_not_step_is_filled_once(delivery):
    @ct.kernel(a=ct.read(M, K, delivery=delivery), b=ct.read(K, N, delivery=delivery), c=ct.write(M, N))
    def kernel(a, b, c):
        for block in ct.blocks({M: 8}):
            for step in block.walk({N: 4}):
                c[step] = ct.dot(a[step], b[step], over=K)

    arguments = whole(8, 8), whole(8, 8).T.copy(), blank(8, 8)
    assert fills(kernel, *arguments) == Counter(a_slots=1, b_slots=2)
    assert_array_equal(check(kernel, arguments).outputs["c"], arguments[0] @ arguments[1])


def test_rows_past_the_end_are_zero_under_deliveries_mixed_in_one_ring(backend):
    """The projection makes the last two rows data, so that no mask hides what the delivery put there."""
    specs = {name: ct.read(M + 1, N, delivery=delivery) for name, delivery in zip("abcd", DELIVERIES, strict=True)}

    @ct.kernel(**specs, out=ct.write(M, N))
    def kernel(a, b, c, d, out):
        for block in ct.blocks({}):
            for step in block.walk({M: 4}):
                out[step] = a[step] + 10 * b[step] + 100 * c[step] + 1000 * d[step]

    x = whole(15, 16)
    assert arrivals(lowered(kernel, x, x, x, x, blank(16, 16)))["a_b_c_d_full"] == 128 + 128 + 1 + 1
    require(np.pad(1111 * x[1:], [(0, 2), (0, 0)]), backend, kernel, x, x, x, x, blank(16, 16))


@pytest.mark.parametrize(("reduction", "identity"), [("sum", 0), ("max", -np.inf), ("min", np.inf)])
@pytest.mark.parametrize("delivery", ["sync", "async"])
def test_a_staged_tiles_overhang_is_the_reductions_identity(reduction, identity, delivery):
    combine = {"sum": lambda x, y: x + y, "max": ct.maximum, "min": ct.minimum}[reduction]

    @ct.kernel(x=ct.read(M, N, delivery=delivery), out=ct.write(M))
    def kernel(x, out):
        for block in ct.blocks({M: 2}):
            total = ct.full(block.shape(M), identity, ct.float32)
            for step in block.walk({N: 4}):
                total = combine(total, getattr(x[step], reduction)(N))
            out[block] = total

    x = np.arange(1, 7, dtype=np.float32) * np.float32([[1], [-1]])
    assert_array_equal(check(kernel, (x, blank(2))).outputs["out"], getattr(x, reduction)(1))


@ct.kernel(visits=ct.accumulate(M, N))
def visit(visits, *, prints=False):
    for block in ct.blocks({M: 1, N: 1}):
        visits[block] += 1
        if prints:
            ct.print("tile", 10 * block.start(M) + block.start(N))


@pytest.mark.parametrize(
    ("fields", "order"),
    [
        ({"strip": 2, "blocks": 1}, "0 10 11 1 21 20"),
        ({"strip": 2, "sequential": ["block"]}, "0 10 11 1 21 20"),
        ({"strip": 1, "blocks": 1, "reverse": [M]}, "20 21 10 11 0 1"),
        ({"strip": 1, "blocks": 2, "spread": "interleaved"}, "0 10 20 1 11 21"),
        ({"strip": 1, "blocks": 2, "spread": "contiguous", "reverse": [N]}, "1 0 11 10 21 20"),
    ],
)
def test_the_order_of_visits(capsys, fields, order):
    """The simulator runs one block after another."""
    check(scheduled(visit, **fields), (blank(3, 2),), {"prints": True})
    assert re.findall(r"tile = (\d+)", capsys.readouterr().out) == order.split()


GRIDS = [(6, 10), (7, 5), (13, 1)]
SPREADS = [{"spread": "one_each"}, {"spread": "contiguous", "blocks": 4}, {"spread": "interleaved", "blocks": 4}]


@pytest.mark.parametrize("spread", SPREADS, ids=lambda fields: fields["spread"])
@pytest.mark.parametrize("strip", [1, 2, 3, 4, 16])
def test_every_order_is_a_permutation(spread, strip):
    for reverse, shape in itertools.product([None, [M], [M, N]], GRIDS):
        kernel = scheduled(visit, strip=strip, reverse=reverse, **spread)
        assert_array_equal(check(kernel, (blank(*shape),)).outputs["visits"], blank(*shape) + 1)


@pytest.mark.gpu
@pytest.mark.parametrize("spread", SPREADS, ids=lambda fields: fields["spread"])
def test_a_compiled_order_is_a_permutation(spread):
    for shape in GRIDS:
        visits = ct.to_device(blank(16, 11))
        scheduled(visit, strip=3, reverse=[M], **spread)(visits[: shape[0], : shape[1]])
        assert_array_equal(visits.numpy() - 77, np.pad(np.ones(shape), [(0, 16 - shape[0]), (0, 11 - shape[1])]))


def test_a_limited_walk_fills_and_stores_only_its_own_tiles():
    @ct.kernel(x=ct.read(M, N, delivery="async"), out=ct.write(M, N))
    def kernel(x, out):
        for block in ct.blocks({}):
            for step in block.walk({M: 3, N: 5}, steps=(3, 2), depth=3):
                out[step] = x[step]

    x, touched = whole(12, 10), np.isin(np.arange(8), [3, 4]).reshape(4, 2).repeat(3, 0).repeat(5, 1)
    assert fills(kernel, x, blank(12, 10)) == Counter(x_slots=2)
    assert_array_equal(check(kernel, (x, blank(12, 10))).outputs["out"], np.where(touched, x, 77))


@pytest.mark.parametrize("blocks", [1, 7, 13, 61, 97])
def test_last_arrival_is_exact_over_any_number_of_blocks(blocks):
    """The check poisons the workspace, and faults unless the counters end at zero."""
    a, b = whole(12, 20), whole(20, 16)
    for seed in range(2):
        report = check(product(split="stream", blocks=blocks), (a, b, blank(12, 16)), {"tiles": (4, 4, 4)}, seed=seed)
        assert_array_equal(report.outputs["c"], a @ b)
        takes_whole_tiles = math.ceil(60 / blocks) % 5 == 0
        assert any(op.name == "hopper.count" for op in report.unreached) == takes_whole_tiles


@pytest.mark.gpu
@pytest.mark.parametrize("fields", [{"split": "stream", "blocks": n} for n in (7, 61)] + [{"split": "fill"}], ids=str)
def test_a_launch_leaves_the_counters_fit_for_the_next(fields):
    for length in (20, 20, 100, 20):
        a, b, c = whole(12, length), whole(length, 16), ct.to_device(blank(12, 16))
        product(**fields)(ct.to_device(a), ct.to_device(b), c, tiles=(4, 4, 4))
        assert_array_equal(c.numpy(), a @ b)


def test_atomic_parts_are_added_with_no_workspace(backend):
    kernel, a, b = product(c=ct.accumulate, split=3, atomic=True), whole(12, 20), whole(20, 16)
    assert not find(lowered(kernel, a, b, blank(12, 16)), "stage.workspace", "hopper.count")
    require(a @ b + 77, backend, kernel, a, b, blank(12, 16))


def test_only_sums_into_accumulated_operands_are_atomic():
    @ct.kernel(x=ct.read(M, N), out=ct.accumulate(M))
    def greatest(x, out):
        for block in ct.blocks({M: 4}):
            top = ct.full(block.shape(M), -np.inf)
            for step in block.walk({N: 4}):
                top = ct.maximum(top, x[step].max(N))
            out[block] += top

    x, operands = whole(12, 20), (whole(12, 20), whole(20, 16), blank(12, 16))
    assert_array_equal(check(scheduled(greatest, split=3), (x, blank(12))).outputs["out"], x.max(1) + 77)
    with pytest.raises(ct.TileError, match="atomic=True, but the walk carries a max, not a sum"):
        lowered(scheduled(greatest, split=3, atomic=True), x, blank(12))
    with pytest.raises(ct.TileError, match=r"atomic=True, but .* ct.accumulate operands"):
        lowered(product(split=3, atomic=True), *operands)
    with pytest.raises(ct.TileError, match="atomic=True, but no walk is split"):
        lowered(product(c=ct.accumulate, atomic=True), *operands)


@pytest.mark.parametrize(
    ("kernel", "tiles", "reason"),
    [
        (product(prefetch="registers", depth=3), (64, 64, 64), "the depth is 3"),
        (product("async", prefetch="registers", depth=2), (64, 64, 64), "an operand is not one that threads copy"),
        (product(RAMP, prefetch="registers"), (64, 64, 64), "an operand is not one that threads copy"),
        (product(prefetch="registers", warpgroups=1), (64, 128, 128), "each thread would hold 192 scalars, not 128"),
    ],
)
def test_prefetch_in_registers_is_refused(kernel, tiles, reason):
    operands = whole(64, 256, dtype=np.float16), whole(256, 128, dtype=np.float16), blank(64, 128)
    with pytest.raises(ct.TileError, match=f"prefetch='registers', but {reason}") as caught:
        lowered(kernel, *operands[-len(kernel.parameters) :], tiles=tiles)
    assert "prefetch='slots'" in caught.value.fix


@ct.kernel(a=ct.read(M, K), b=ct.read(K, N), scales=ct.read(N), c=ct.write(M, N))
def with_a_fixed_operand(a, b, scales, c):
    for block in ct.blocks({M: 64}):
        for step in block.walk({N: 32}, prefetch="registers"):
            c[step] = ct.dot(a[step], b[step], over=K) * scales[step]


@ct.kernel(a=ct.read(M, K), b=ct.read(K, N), scales=ct.read(K), c=ct.write(M, N))
def with_scales(a, b, scales, c):
    for block in ct.blocks({M: 64, N: 64}):
        acc = ct.zeros(block.shape(M, N))
        for step in block.walk({K: 16}, prefetch="registers"):
            acc += ct.dot(a[step] * scales[step], b[step], over=K)
        c[block] = acc


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [(with_a_fixed_operand, "an operand is filled only once"), (with_scales, "scales are staged beside the values")],
)
def test_prefetch_in_registers_falls_back_to_slots_and_says_so(kernel, reason):
    a, b, scales = (whole(*shape, dtype=np.float16) for shape in ((70, 64), (64, 64), (64,)))
    report = check(kernel, (a, b, scales, blank(70, 64)))
    assert any(note.endswith(f"in slots, not in registers, as {reason}") for note in report.lowered["notes"])
    assert_array_equal(report.outputs["c"], (a * scales) @ b if kernel is with_scales else (a @ b) * scales)


def require_sums(backend, case):
    for name, found in results(backend, case.kernel, *case.arguments, **case.keywords):
        assert_allclose(found, case.arguments[0].sum(1), atol=1e-4, err_msg=f"after {name}")


@pytest.mark.parametrize(
    ("staging", "delivery", "lies"),
    [
        ("row_major", "tma", [(0, False)]),
        ("padded", "bulk", [(0, True)]),
        ("padded", "async", [(0, True)]),
        ("swizzled", "sync", [(128, False)]),
        ("lanes", None, []),
    ],
)
def test_each_staging(backend, staging, delivery, lies):
    case = sums_case({}, staging=staging, delivery=delivery)
    rings = find(lower(case.bound()[0], "stage"), "stage.ring")
    assert [(buffer.swizzle, buffer.padded) for ring in rings for buffer in ring["buffers"]] == lies
    require_sums(backend, case)


@pytest.mark.parametrize(
    ("staging", "delivery", "reason"),
    [("padded", "tma", "TMA cannot pad rows"), ("swizzled", "bulk", "a bulk copy cannot swizzle")],
)
def test_a_staging_that_its_delivery_cannot_make_is_refused(staging, delivery, reason):
    with pytest.raises(ct.TileError, match=f"x cannot be delivered by {delivery}: {reason}"):
        sums_case({}, staging=staging, delivery=delivery).lowered()


@pytest.mark.parametrize(
    ("scope", "spread", "delivery", "meeting", "owners"),
    [
        ("warp", "one_each", "sync", "warp", 8),
        ("warp", "contiguous", "tma", "barrier", 8),
        ("warpgroup", "interleaved", "sync", "warpgroup", 2),
        ("warpgroup", "contiguous", "async", "barrier", 2),
    ],
)
def test_each_instance_of_an_inner_level_owns_a_ring(backend, scope, spread, delivery, meeting, owners):
    case = sums_case({"warpgroups": 2, "depth": 2, "blocks": 2}, scope=scope, spread=spread, delivery=delivery)
    (ring,) = find(lower(case.bound()[0], "stage"), "stage.ring")
    assert (ring["meeting"], ring["owners"]) == (meeting, owners)
    require_sums(backend, case)


@pytest.mark.parametrize("scope", ["warpgroup", "warp", "thread"])
def test_sequential_levels_give_the_same_bits_as_parallel_ones(scope):
    def output(sequential):
        return check(*sums_case({"sequential": sequential}, scope=scope, width=16)).outputs["out"]

    parallel = output([])
    for sequential in ([scope], ["block"], ["block", scope]):
        assert_array_equal(output(sequential), parallel)


def test_compiled_sequential_levels(backend):
    require_sums(backend, sums_case({"sequential": ["block", "warp"], "depth": 2}, scope="warp"))


def test_a_level_that_cannot_be_dealt_out_so_is_refused():
    with pytest.raises(ct.TileError, match=r"sequential=\('warp',\), but the kernel has no level over warps"):
        sums_case({"sequential": ["warp"]}).lowered()
    with pytest.raises(ct.TileError, match="4 tiles for its 2 warpgroups to take one each"):
        sums_case({"warpgroups": 2}, scope="warpgroup", spread="one_each").lowered()
    with pytest.raises(ct.TileError, match="producer=True, but the instances of an inner level fill their own"):
        sums_case({"producer": True}, scope="warp").lowered()
