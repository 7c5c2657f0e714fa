"""What the derivation makes of each kind of kernel: that it is right, and which kernels it comes to."""

import math

import ml_dtypes
import numpy as np
import pytest

import cutile as ct
from cutile.grammar.dialects.pointwise import POINTWISE
from cutile.lowering.analysis.ir import find
from examples.causal_attention import attention
from tests.gradients.differences import assert_matches_differences, derived, normal

B, G, H, M, N, K, Q, S, D, E, J, X = ct.axes("B G H M N K Q S D E J X")
deterministic = pytest.mark.parametrize("deterministic", [False, True])


def blocks(gradient):
    """The axes that each kernel's blocks take, and the arrays that it adds to atomically."""
    return [
        (
            "".join(find(x.ir, "tile.level")[0]["tiles"]),
            [y.name for y in x.ir.body.arguments if "accumulate" in repr(y.type)],
        )
        for x in gradient
    ]


def on_rows(function, *arrays, **options):
    """Checks a function of tiles that overhang along both axes, with a weight that would show up a NaN there."""

    @ct.kernel(x=ct.read(M, N), w=ct.read(), y=ct.write(M, N))
    def rows(x, w, y):
        for block in ct.blocks({M: 4, N: 24}):
            y[block] = function(ct.log(x[block]) * w[...], block)

    x = arrays[0] if arrays else abs(normal(6, 45)) + 0.1
    return assert_matches_differences(rows, x, np.array(0.7), np.empty_like(x), **options)


def affine(a, b):
    return a[0] * b[0], a[1] * b[0] + b[1]


def softmax_state(a, b):
    top = ct.maximum(a[0], b[0])
    return top, a[1] * ct.exp(a[0] - top) + b[1] * ct.exp(b[0] - top)


def solved(x, upper):
    matrix = ct.sin(x * x.rename({N: K})).sum(M) * 0.05 + (ct.arange(N, 24) == ct.arange(K, 24))
    return ct.solve_triangular(matrix, x, N, K, upper=upper)


ON_ROWS = {
    "cumsum": lambda x, block: x.cumsum(N, reverse=True) * x.cumsum(M),
    "cumprod": lambda x, block: ct.cos(x).cumprod(N) + ct.scan(ct.maximum, x, M),
    "scan": lambda x, block: ct.scan(affine, (ct.sin(x), x), N)[1] * ct.scan(affine, (x, x), M, reverse=True)[1],
    "reduce": lambda x, block: x * ct.reduce(softmax_state, (x, ct.cos(x)), N)[1],
    "scan of matrices": lambda x, block: ct.scan(lambda a, b: a + b + a.sum(M) * 0.1, x, N),
    "flip": lambda x, block: x.pad(0).flip(N) + x.slice(N, 1, 24, 3).sum(N),
    "take": lambda x, block: x.pad(1).take(N, block.index(N) * block.index(M) % 29) + x.take(M, 1),
    "sort": lambda x, block: x.sort(N)[0] + x.sort(M, descending=True)[0],
    "topk": lambda x, block: x + x.topk(12, N, J)[0].cumsum(J).sum(J) + x.topk(2, N, N)[0].sum(N),
    "reshape": lambda x, block: x.unflatten(N, {J: 8, K: 3}).cumsum(J).flatten((J, K), N),
    "halves": lambda x, block: x + ct.concat([x.slice(N, 12, 24), x.slice(N, 0, 12) ** 2], N).sum(N),
    "solve": lambda x, block: solved(x, False) + solved(x, True),
    "dropout": lambda x, block: ct.where(ct.rand(3, block.index(M) * 64 + block.index(N)) < 0.4, 0, x),
    "mean": lambda x, block: (x - x.mean(N)) * x.prod(M),
    "untaken arm": lambda x, block: ct.where(x > 0, ct.sqrt(x), ct.log(-x)),
}


@pytest.mark.parametrize("name", ON_ROWS)
def test_ops_on_tiles_that_overhang(name):
    on_rows(ON_ROWS[name])


@pytest.mark.gpu
@pytest.mark.parametrize("names", [("scan", "reduce", "sort", "flip"), ("solve", "take", "topk", "reshape", "halves")])
def test_ops_on_tiles_compiled(names):
    on_rows(lambda *args: sum(ON_ROWS[name](*args) for name in names), array=ct.to_device)


def test_every_derivative_in_the_table():
    from cutile.language.tiles import pointwise

    for name, row in ((name, row) for name, row in POINTWISE.items() if row.derivative):
        shift = 1 if name == "acosh" else 0
        x = np.exp(np.linspace(0.13, 1.21, 10)).reshape(2, 5)
        on_rows(lambda x, block: pointwise(name, *[x + shift, 0.3 - x * x, 2 * x][: row.arity]), x)  # noqa: B023


def test_a_take_that_is_too_wide_for_one_tile():
    @ct.kernel(x=ct.read(N), places=ct.read(K), y=ct.write(K))
    def taken(x, places, y):
        for block in ct.blocks({}):
            y[block] = x[block].take(N, places[block])

    assert_matches_differences(taken, normal(300), np.arange(-5, 195, dtype=np.int32) * 7 % 311, np.empty(200))


@ct.kernel(x=ct.read(N), y=ct.write(N))
def apply(x, y, *, function):
    for block in ct.blocks({N: 8}):
        y[block] = function(x[block])


def slopes(function, *points):
    x = np.float32(points)
    return apply.gradient(x, x.copy(), function=function)(x, x.copy(), np.ones_like(x))["x"].tolist()


def test_activations_at_zero_and_far_out():
    for function, expected in [
        (ct.relu, [0, 0, 1]),
        (ct.sigmoid, [0, 0.25, 0]),
        (ct.tanh, [0, 1, 0]),
        *((function, [0, 0.5, 1]) for function in (ct.silu, ct.gelu, ct.softplus)),
        (abs, [-1, 0, 1]),
    ]:
        assert slopes(function, -5000, 0, 5000) == expected


def test_ties_share_a_gradient_and_a_product_has_one_at_zero():
    assert slopes(lambda x: x.max(N), 1, 3, 3, 2) == [0, 2, 2, 0]
    assert slopes(lambda x: x.prod(N), 2, 0, 3) == [0, 18, 0]


def test_a_gradient_may_be_stopped_or_sent_straight_through():
    assert slopes(lambda x: x * ct.stop_gradient(x) + ct.straight_through(ct.round(x), 10 * x), 1.25) == [11.25]
    assert slopes(lambda x: ct.round(x) + x.astype(ct.int32), 1.25) == [0]


def test_an_op_with_no_derivative_is_refused_at_its_line_only_if_a_gradient_reaches_it():
    assert slopes(lambda x: x * ct.lgamma(ct.stop_gradient(x)), 2) == [0]
    with pytest.raises(ct.TileError, match=r"(?s)test_derivation.py.*lgamma has no derivative"):
        slopes(lambda x: ct.lgamma(x), 2)


def test_an_op_of_the_user_s_own_has_the_derivative_that_it_is_given():
    def declared(output=ct.float32, **options):
        return ct.pointwise("mov.b32 $0, $1;", ct.float32, output, **options)(lambda x: x.view(output.numpy))

    assert slopes(declared(derivative=lambda x, out: 3 * out), 2) == [6]
    with pytest.raises(ct.TileError, match=r"(?s)test_derivation.py.*a derivative="):
        slopes(declared(), 2)
    bits = declared(ct.int32)
    with pytest.raises(ct.TileError, match="bits of another"):
        slopes(lambda x: bits(x).bitcast(ct.float32), 2)


@ct.kernel(x=ct.read(M, N), w=ct.read(N, K), counts=ct.read(), y=ct.write(M, N))
def iterate(x, w, counts, y, n, *, steps):
    for block in ct.blocks({M: 4}):
        state, total = x[block], ct.zeros(block.shape(M, N), ct.float64)
        for i in steps(n, counts[...], lambda: abs(state).max((M, N)) < 0.6):  # noqa: B023
            state = ct.sin(state) * 0.9 + i * 1e-3
        for i in ct.range(counts[...]):
            total += ct.dot(x[block], (w[block] * i).rename({K: J}), over=N).rename({J: N})
        y[block] = state + total


RANGES = {
    "constant": lambda n, loaded, done: ct.range(2, 11, 3),
    "scalars": lambda n, loaded, done: ct.range(ct.extent(M), 3 * n + 1, 2),
    "until": lambda n, loaded, done: ct.range(n + 20, until=done),
    "bounded": lambda n, loaded, done: ct.range(ct.minimum(loaded, 9)),
}


@pytest.mark.parametrize("name", RANGES)
def test_counted_loops(name, backend):
    args = normal(6, 5), normal(5, 5), np.array(3, np.int32), np.empty((6, 5)), 4
    assert_matches_differences(iterate, *args, array=backend.array, steps=RANGES[name])


def test_a_recurrence_whose_length_is_loaded_is_refused():
    args = normal(6, 5), normal(5, 5), np.array(3, np.int32), np.empty((6, 5)), 4
    with pytest.raises(ct.TileError, match=r"(?s)test_derivation.py.*number is not known"):
        iterate.gradient(*args, steps=lambda n, loaded, done: ct.range(loaded))


@ct.kernel(x=ct.read(M), count=ct.accumulate(), total=ct.accumulate(), top=ct.accumulate(op="max"), y=ct.write(X))
def compact(x, count, total, top, y, *, fetched=0):
    for block in ct.blocks({M: 1}):
        top[block] = x[block]
        before = total.fetch_add(block, x[block] ** 2)
        y[block.at({X: count.fetch_add(block, 1)})] = ct.sin(x[block] + before if fetched else x[block])


def test_a_gradient_goes_back_to_the_place_that_an_atomic_gave(backend):
    x, d_y = normal(40), normal(40, seed=1)
    args = [backend.array(a) for a in (x, np.array(0, np.int32), np.array(0.0), np.array(0.0), np.empty(40))]
    found = compact.gradient(*args)(*args, backend.array(np.array(0.5)), backend.array(d_y))["x"]
    places = abs(backend.numpy(args[4]) - np.sin(x)[:, None]).argmin(1)
    np.testing.assert_allclose(backend.numpy(found), x + d_y[places] * np.cos(x))
    for options, words in [({"of": ["top"]}, "atomic maximum has no"), ({"fetched": 1}, "order in which blocks run")]:
        with pytest.raises(ct.TileError, match=rf"(?s)test_derivation.py.*{words}"):
            compact.gradient(*args, **options)


@ct.kernel(a=ct.read(M, K), b=ct.read(K, N), bias=ct.read(N), c=ct.write(M, N))
def matmul(a, b, bias, c, *, activation=None):
    for block in ct.blocks({M: 32, N: 32}):
        acc = ct.zeros(block.shape(M, N), a.dtype.arithmetic)
        for step in block.walk({K: 16}):
            acc += ct.dot(a[step], b[step], over=K)
        acc = acc if bias is None else acc + bias[block]
        c[block] = activation(acc) if activation else acc


def test_a_matmul_gives_two_matmuls_and_saves_nothing():
    args = normal(70, 50), normal(50, 90), None, np.empty((70, 90))
    gradient = assert_matches_differences(matmul, *args)
    assert blocks(gradient) == [("MK", []), ("NK", [])] and not gradient.saved
    gradient = assert_matches_differences(matmul, *args, wrt=["b"])
    assert blocks(gradient) == [("NK", [])] and "b" not in gradient.reads


@deterministic
def test_an_epilogue_s_gradient_is_taken_once(deterministic):
    args = normal(70, 50), normal(50, 90), normal(90), np.empty((70, 90))
    gradient = assert_matches_differences(matmul, *args, activation=ct.gelu, deterministic=deterministic)
    assert sum(len(find(module.ir, "tile.dot")) for module in gradient) == 2


@deterministic
@pytest.mark.parametrize(
    ("epilogue", "rows"),
    [
        (lambda x, block: ct.gelu(x) * x.max(N), 8),
        (lambda x, block: ct.gelu(x) * x.sum(M), 64),
        (lambda x, block: ct.gelu(x) * (block.start(M) + 1), 64),
        (lambda x, block: ct.gelu(x) * ct.arange(M, 64), 64),
    ],
)
def test_an_epilogue_s_gradient_takes_fewer_rows_if_they_are_independent(epilogue, rows, deterministic):
    @ct.kernel(a=ct.read(M, K), b=ct.read(K, N), bias=ct.read(N), c=ct.write(M, N))
    def wide(a, b, bias, c):
        for block in ct.blocks({M: 64, N: 256}):
            acc = ct.zeros(block.shape(M, N), ct.float64)
            for step in block.walk({K: 16}):
                acc += ct.dot(a[step], b[step], over=K)
            c[block] = epilogue(acc + bias[block], block)

    args = normal(150, 20) / 4, normal(20, 300), normal(300), np.empty((150, 300))
    gradient = assert_matches_differences(wide, *args, deterministic=deterministic)
    assert find(gradient.kernels["wide_seeds"].ir, "tile.level")[0]["tiles"]["M"] == rows


@pytest.mark.parametrize("rest", [False, True])
def test_the_gradient_of_an_epilogue_in_runs_walks_fewer_rows(rest, backend):
    @ct.kernel(a=ct.read(M, K), b=ct.read(G, K, N), ends=ct.read(G), c=ct.write(M, N))
    def grouped(a, b, ends, c):
        for block in ct.blocks({M: 64, N: 128}, runs={M: ends}, rest=rest):
            acc = ct.zeros(block.shape(M, N), ct.float64)
            for step in block.walk({K: 16}):
                acc += ct.dot(a[step], b[step], over=K)
            c[block] = ct.sin(acc) * block.index(M)

    args = normal(190, 20) / 4, normal(3, 20, 130), np.int32([77, 77, 171]), np.zeros((190, 130))
    gradient = assert_matches_differences(grouped, *args, array=backend.array, wrt=["a"])
    assert find(gradient.kernels["grouped_seeds"].ir, "tile.walk")[0]["tiles"] == {"M": 16}


@pytest.mark.gpu
def test_a_tile_that_starts_at_a_masked_index():
    """As the rows of a saved sum do. The `&` binds less tightly than the `+` that a thread's own place is added by."""

    @ct.kernel(x=ct.read(K, N), y=ct.write(M, N))
    def wrapped(x, y):
        for block in ct.blocks({M: 16}):
            y[block] = x[block.at({K: (block.start(M) & 31) + ct.arange(M, 16)})]

    wrapped(ct.to_device(x := normal(32, 64, dtype=np.float32)), y := ct.to_device(np.empty((64, 64), np.float32)))
    assert (y.numpy() == np.tile(x, (2, 1))).all()


def softmax(scores, values, state, exp=ct.exp):
    top, total, acc = state
    new = ct.maximum(top, scores.max(S))
    safe = ct.where(new == -math.inf, 0, new)
    weights, decay = exp(scores - safe), exp(top - safe)
    return new, total * decay + weights.sum(S), acc * decay + ct.dot(weights, values, over=S)


def empty(block):
    return ct.full(block.shape(Q), -math.inf, ct.float64), *(
        ct.zeros(block.shape(*x), ct.float64) for x in ([Q], [Q, E])
    )


@ct.kernel(
    q=ct.read(H, Q, D), k=ct.read(H // 2, S, D), v=ct.read(H // 2, S, E), slopes=ct.read(H), out=ct.write(H, Q, E)
)
def variant(q, k, v, slopes, out, *, steps, seen=None, ending=lambda top, total, acc: acc / ct.maximum(total, 1e-30)):
    for block in ct.blocks({H: 1, Q: 32}):
        state = empty(block)
        for region, options in steps(block):
            for step in region.walk({S: 16}, **options):
                query, key = step.index(Q), step.index(S)
                scores = ct.dot(q[step], k[step], over=D) + slopes[step] * (key - query) * 0.1
                state = softmax(ct.where(seen(query, key), scores, -math.inf) if seen else scores, v[step], state)
        out[block] = ending(*state)


def causal(query, key):
    return key <= query - 5  # which leaves some rows with no key


def chosen_blocks(block):
    for choice in block.within(H, 0).walk({Q: 16}):
        yield block, {"start": choice.start(Q), "stop": choice.start(Q) + 16}


def with_sink(top, total, acc):
    decay = ct.exp(top - (new := ct.maximum(top, 7.0)))
    total = total * decay + ct.exp(7.0 - new)
    return acc * decay / ct.where(total == 0, 1, total)


# For each: its constants, and the axes of the blocks that give the keys' gradient.
VARIANTS = {
    "dense": ({"steps": lambda block: [(block, {})]}, "H_sharedS"),
    "causal": ({"steps": lambda block: [(block, {"stop": block.end(Q)})], "seen": causal}, "H_sharedS"),
    "window": (
        {
            "steps": lambda block: [(block, {"start": block.start(Q) - 20, "stop": ct.minimum(block.end(Q), 61)})],
            "seen": lambda query, key: (query - 20 <= key) & ~(query < key),
        },
        "H_sharedS",
    ),
    "bounds that no mask implies": (
        {"steps": lambda block: [(block, {"stop": block.end(Q) - 9})], "seen": causal},
        "HQ",
    ),
    "two walks": (
        {
            "steps": lambda block: [
                (block, {"stop": block.start(Q)}),
                (block, {"start": block.start(Q), "stop": block.end(Q)}),
            ]
        },
        "HQ",
    ),
    "nested walks": ({"steps": chosen_blocks}, "HQ"),
    "a sink": ({"steps": lambda block: [(block, {})], "ending": with_sink}, "H_sharedS"),
    "a guard that counts": (
        {"steps": lambda block: [(block, {})], "ending": lambda top, total, acc: acc / ct.maximum(total * 1e-5, 1e-4)},
        "HQ",
    ),
    "a maximum that counts": (
        {"steps": lambda block: [(block, {})], "ending": lambda top, total, acc: acc * top},
        "HQ",
    ),
}


@deterministic
@pytest.mark.parametrize("name", VARIANTS)
def test_softmax_walks(name, deterministic):
    constants, axes = VARIANTS[name]
    args = normal(4, 75, 8), normal(3, 70, 8), normal(2, 70, 4), normal(4), np.empty((4, 75, 4))
    gradient = assert_matches_differences(variant, *args, deterministic=deterministic, **constants)
    assert deterministic or axes in dict(blocks(gradient))
    assert not {"each_acc", "each_state_2"} & gradient.reads, "the sums need no tape"


def test_steps_that_a_branch_skips_are_skipped_in_the_gradient(backend):
    @ct.kernel(q=ct.read(Q, D), k=ct.read(S, D), v=ct.read(S, E), chosen=ct.read(Q // 32, S // 16), out=ct.write(Q, E))
    def skipping(q, k, v, chosen, out):
        for block in ct.blocks({Q: 32}):
            state = empty(block)
            for step in block.walk({S: 16}):

                @ct.when(chosen[step.at({Q: step.start(Q), S: step.start(S)})] != 0)
                def _(step=step):
                    nonlocal state
                    state = softmax(ct.dot(q[step], k[step], over=D), v[step], state)

            out[block] = state[2] / ct.where(state[1] == 0, 1, state[1])

    chosen = np.int32([[1, 0, 1, 0, 1], [0, 0, 0, 0, 0], [0, 1, 1, 0, 0]])
    args = normal(75, 8), normal(70, 8), normal(70, 4), chosen, np.empty((75, 4))
    (main,) = assert_matches_differences(skipping, *args, array=backend.array)
    assert sum(len(find(op, "tile.dot")) for op in find(main.ir, "tile.if")) == len(find(main.ir, "tile.dot")) == 5


def test_a_guard_within_a_branch_holds_outside_it():
    def function(x, block):
        root, kept = ct.sqrt(x), x

        @ct.when(block.start(M) == 0)
        def _():
            nonlocal kept
            kept = ct.where(2 * x > 0, root, 1)

        return kept

    on_rows(function)


def pooled(x, first, *, masked=False, part=False, resumed=False, gate=1.0, floor=0.0):
    """An online softmax of values `sin(x)`, in spellings whose total or divisor is not what it may seem."""

    @ct.kernel(x=ct.read(Q, S), first=ct.read(Q), out=ct.write(Q), other=ct.write(Q))
    def pool(x, first, out, other):
        for block in ct.blocks({Q: 8}):
            some = total = acc = ct.zeros(block.shape(Q), ct.float64)
            top, acc = (first[block], first[block]) if resumed else (acc - 1e300, acc)
            for step in block.walk({S: 2}, stop=0 if resumed else None):
                new = ct.maximum(top, x[step].max(S))
                weights, decay, top = ct.exp(x[step] - new), ct.exp(top - new), new
                weights = ct.where(step.index(S) > 0, weights, 0) if masked else weights
                some = some * decay + ct.where(step.index(S) < step.index(Q), weights, 0).sum(S) if part else some
                total, acc = total * decay + weights.sum(S), acc * decay + (weights * ct.sin(x[step])).sum(S)
            divisor = ct.maximum(total, floor) if floor else ct.where(total == 0, 1, total)
            out[block] = acc * ct.where(block.index(Q) > 0, 1.0, gate) / divisor
            other[block] = some / divisor if gate else top + ct.log(total)

    return assert_matches_differences(pool, x, first, np.empty(3), np.empty(3))


@pytest.mark.parametrize(
    "options", [{"part": True}, {"gate": 0.0}, {"masked": True, "floor": 1e-6}, {"resumed": True}], ids=str
)
def test_totals_and_divisors_that_may_be_small_in_a_row_that_counts(options):
    pooled(normal(3, 5) + np.eye(1, 5) * 17 * ("floor" in options), normal(3), **options)


def test_the_logarithm_of_an_empty_row_s_total_sends_back_no_nan():
    def ending(top, total, acc):
        return acc * ct.exp(top) + ct.exp(top + ct.log(total))

    args = normal(4, 40, 8) / 4, normal(2, 40, 8), normal(2, 40, 4), normal(4) / 4, np.empty((4, 40, 4))
    assert_matches_differences(variant, *args, ending=ending, **VARIANTS["causal"][0])


def test_attention_s_backward_pass_is_five_products_that_skip_what_is_masked():
    q = np.zeros((1, 2, 300, 64), ml_dtypes.bfloat16)
    gradient = attention.gradient(q, q, q, q.copy(), 0.1)
    _, main, _ = gradient
    assert blocks(gradient) == [("BHQ", []), ("BHS", ["d_q_sum"]), ("element", [])]
    first = find(main.ir, "tile.walk")[0].operands[0].source.operands[1].source
    assert len(find(main.ir, "tile.dot")) == 5 and (first.name, first["axis"]) == ("tile.start", "S")
    assert gradient.saved == ("saved_top", "saved_total")


def test_nan_past_a_sequence_s_end_reaches_no_gradient():
    @ct.kernel(q=ct.read(B, Q, D), k=ct.read(B, S, D), v=ct.read(B, S, E), lengths=ct.read(B), out=ct.write(B, Q, E))
    def padded(q, k, v, lengths, out):
        for block in ct.blocks({B: 1, Q: 32}):
            state = empty(block)
            for step in block.walk({S: 16}, stop=lengths[block]):
                state = softmax(ct.dot(q[step], k[step], over=D), v[step], state)
            out[block] = state[2] / state[1]

    k, lengths = normal(3, 70, 8), np.int32([41, 0, 70])
    k[np.arange(70) >= lengths[:, None]] = np.nan
    gradient = assert_matches_differences(padded, normal(3, 40, 8), k, k + 1, lengths, np.empty((3, 40, 8)))
    assert "BS" in dict(blocks(gradient))


@deterministic
@pytest.mark.parametrize("rest", [False, True])
def test_ragged_runs_of_gathered_rows(rest, deterministic):
    @ct.kernel(
        x=ct.read(X, K), rows=ct.read(M), ends=ct.read(G), w=ct.read(G, K, N), shared=ct.read(K, N), y=ct.write(M, N)
    )
    def experts(x, rows, ends, w, shared, y):
        for block in ct.blocks({M: 16, N: 16}, runs={M: ends}, rest=rest):
            acc, state = ct.zeros(block.shape(M, N), ct.float64), ct.zeros(block.shape(M, N), ct.float64)
            for step in block.at({X: rows[block]}).walk({K: 16}):
                acc += ct.dot(x[step], w[step] + shared[step], over=K)
            for step in block.walk({K: 8}):
                state = ct.sin(state + acc * shared[step].sum(K))
            y[block] = state

    rows, ends = np.arange(50, dtype=np.int32) * 3 % 11, np.int32([19, 19, 41])
    args = normal(10, 20), rows, ends, normal(3, 20, 18) / 9, normal(20, 18) / 9, np.zeros((50, 18))
    assert_matches_differences(experts, *args, deterministic=deterministic)


@deterministic
def test_a_walk_that_reads_what_its_earlier_steps_stored(deterministic, backend):
    @ct.kernel(x=ct.update(M, N), w=ct.read(N), last=ct.write(M))
    def recur(x, w, last):
        for block in ct.blocks({M: 4}):
            for step in block.walk({N: 1}, start=1):
                x[step] = last[block] = ct.tanh(x[step] + w[step] * x[step.at({N: step.start(N) - 1})])

    assert_matches_differences(
        recur,
        normal(6, 5),
        normal(5),
        normal(6),
        wrt=["x", "w", "last"],
        array=backend.array,
        deterministic=deterministic,
    )


@deterministic
def test_inner_levels_and_operands_with_formats(deterministic):
    @ct.kernel(
        x=ct.read(M, N + J - 1, boundary="clamp"),
        codes=ct.read(M, N, field="u2", codebook="book", scales="scales", dtype=ct.float64),
        book=ct.read(X),
        scales=ct.read(M, N // 16),
        pool=ct.read(N, paged={N: "table"}),
        table=ct.read(K),
        gain=ct.read(),
        y=ct.write(M, N),
        z=ct.write(M),
    )
    def formats(x, codes, book, scales, pool, table, gain, y, z):
        for block in ct.blocks({M: 4}):
            factor = gain[...]
            for warp in block.warps({M: 1}):
                for step in warp.walk({N: 16}):
                    y[step] = (x[step] ** 2).sum(J) * codes[step] * pool[step]
            for thread in block.threads({M: 1}):
                z[thread] = factor * scales[thread.at({N: 0})]

    codes = ct.repack(np.arange(160).reshape(5, 32) % 4, formats.specs["codes"])
    args = normal(5, 32), codes, normal(4), normal(5, 2), normal(3, 8), np.int32([2, 0, 2, 1]), normal()
    assert_matches_differences(formats, *args, np.empty((5, 32)), np.empty(5), J=3, deterministic=deterministic)


def test_a_split_walk_saves_its_merged_sum():
    for schedule in (ct.Schedule(split=3), ct.Schedule(split="stream")):
        args = normal(70, 50), normal(50, 90), None, np.empty((70, 90))
        gradient, _, _ = derived(matmul.with_schedule(schedule), args, activation=ct.gelu)
        assert gradient.forward.check(
            *args, np.empty(*[x[0] for x in gradient.saved_forms({"M": 70, "N": 90}).values()])
        )


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda x: apply.gradient(x, x.copy(), function=abs, wrt=["z"]), "some of x, y"),
        (lambda x: apply.gradient(x, x.copy(), function=abs, of=["x"]), "each must be an output"),
        (lambda x: apply.gradient(x, x.astype(int), function=abs), "no output of floats"),
        (lambda x: apply.gradient(x, x.copy(), function=abs)(x, x.copy()), "pass x, y, d_y"),
        (lambda x: apply.gradient(x, x.copy(), function=abs)(x, x.copy(), x[1:]), r"d_y is float64 of shape \(2,\)"),
        (lambda x: apply.with_gradient(3), "pass a function"),
    ],
)
def test_mistakes(attempt, words):
    with pytest.raises(ct.TileError, match=words):
        attempt(normal(3))


def test_a_learnt_factor_after_a_mask_of_infinities():
    @ct.kernel(x=ct.read(M, N), temperature=ct.read(M), y=ct.write(M, N))
    def tempered(x, temperature, y):
        for block in ct.blocks({M: 8}):
            y[block] = ct.exp(ct.where(block.index(N) <= block.index(M), x[block], -math.inf) * temperature[block])

    assert_matches_differences(tempered, normal(11, 13), 1 + abs(normal(11)), np.zeros((11, 13)))


@pytest.mark.parametrize("columns", [1, 16])
def test_an_online_softmax_in_place(columns):
    @ct.kernel(x=ct.update(M, N))
    def in_place(x):
        for block in ct.blocks({M: 8}):
            top, total = ct.full(block.shape(M), -math.inf, x.dtype), ct.zeros(block.shape(M), x.dtype)
            for step in block.walk({N: columns}):
                new = ct.maximum(top, x[step].max(N))
                top, total = new, total * ct.exp(top - new) + ct.exp(x[step] - new).sum(N)
            for step in block.walk({N: columns}):
                x[step] = ct.exp(x[step] - top) / total

    assert_matches_differences(in_place, normal(11, 21))
