"""A split never changes a result, whatever state the walk starts from."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cutile as ct
from cutile.lowering.analysis.ir import find
from cutile.lowering.pipeline import lower
from tests.support.yardstick import random, small_integers

B, J, N = ct.axes("B J N")

LENGTHS = np.int32([700, 0, 5, 333])


def merge_softmax(a, b):
    top = ct.maximum(a.top, b.top)
    return {"top": top, "total": a.total * ct.exp(a.top - top) + b.total * ct.exp(b.top - top)}


def softmax(steps, top, total):
    for x, _ in steps(merge_softmax):
        new = ct.maximum(top, x.max(N))
        total, top = total * ct.exp(top - new) + ct.exp(x - new).sum(N), new
    return top, total


def merge_moments(a, b):
    count = a.count + b.count
    return {"count": count, "mean": (a.mean * a.count + b.mean * b.count) / ct.maximum(count, 1)}


def moments(steps, count, mean):
    for x, _ in steps(merge_moments):
        more = count + (x * 0 + 1).sum(N)
        count, mean = more, (mean * count + x.sum(N)) / more
    return count, mean


def recurrence(steps, decay, state):
    """Its merge does not commute, and a first decay of 0 is unchanged by merging with itself."""
    for x, _ in steps(lambda a, b: {"decay": a.decay * b.decay, "state": a.state * b.decay + b.state}):
        factor = 1 + x.max(N) / 64
        decay, state = decay * factor, state * factor + x.sum(N)
    return decay, state


def last_hit(steps, place, other):
    """The hits are among the first steps, so the later parts must report none."""
    for _, index in steps(lambda a, b: {"place": ct.where(b.place >= 0, b.place, a.place)}):
        hit = ct.where(index < 20, index, -1).max(N).astype(ct.float32)
        place = ct.where(hit >= 0, hit, place)
    return place, other


def last_argmax(steps, top, place):
    """The first top is met in the first steps alone, and a later part that starts from it would win the tie."""

    def merge(a, b):
        return {"top": ct.maximum(a.top, b.top), "place": ct.where(b.top >= a.top, b.place, a.place)}

    for _, index in steps(merge):
        own = ct.where(index < 20, 50.0, 0.0).max(N)
        top, place = ct.maximum(top, own), ct.where(own >= top, index.max(N), place)
    return top, place


def log_sum(steps, total, other):
    def added(a, b):
        return ct.maximum(a, b) + ct.log1p(ct.exp(-abs(a - b)))

    for x, _ in steps(lambda a, b: {"total": added(a.total, b.total)}):
        total = added(total, ct.log(ct.exp(x).sum(N)))
    return total, other


def sum_and_last(steps, total, last):
    for x, _ in steps(lambda a, b: {"total": a.total + b.total, "last": b.last}):
        total, last = total + x.sum(N), x.max(N)
    return total, last


def merged_sums(steps, total, top):
    for x, _ in steps(lambda a, b: {"total": a.total + b.total, "top": ct.maximum(a.top, b.top)}):
        total, top = total + x.sum(N), ct.maximum(top, x.max(N))
    return total, top


def automatic(steps, product, least):
    for x, _ in steps(None):
        product, least = product * (1 + x.max(N) / 64), ct.minimum(least, x.min(N))
    return product, least


WALKS = {
    "a sink": (softmax, 3.0, 500.0),
    "a neutral softmax": (softmax, -math.inf, 0.0),
    "a prior": (moments, 100.0, 3.0),
    "no prior": (moments, 0.0, 0.0),
    "a first state": (recurrence, 1.0, 50.0),
    "a first decay of 0": (recurrence, 0.0, 50.0),
    "a default place": (last_hit, 7.0, 0.0),
    "a tie": (last_argmax, 50.0, -1.0),
    "a sum of logs": (log_sum, 8.0, 0.0),
    "the last step's": (sum_and_last, 100.0, 9.0),
    "merged sums": (merged_sums, 100.0, 2.5),
    "automatic": (automatic, 3.0, -2.5),
}


@ct.kernel(x=ct.read(B, N), lengths=ct.read(B), loaded=ct.read(J, B), out=ct.write(J, B))
def fold(x, lengths, loaded, p, q, out, *, walk, first, split):
    for block in ct.blocks({B: 1}):

        def steps(merge, block=block):
            for step in block.walk({N: 16}, stop=lengths[block], merge=merge, split=split):
                yield x[step], step.index(N)

        given = {"scalars": (p, q), "loaded": [loaded[block.at({J: j})] for j in range(2)]}.get(first, first)
        out[block] = ct.stack(walk(steps, *given), J)


def compare(backend, name, first, split, scale=1.0):
    """The simulator runs the lowered kernel, as the first level splits nothing."""
    (walk, *numbers), x = WALKS[name] if isinstance(name, str) else name, random(4, 700, dtype=np.float32) * scale
    arguments = [x, LENGTHS, np.float32(numbers)[:, None].repeat(4, 1), *numbers, np.zeros((2, 4), np.float32)]
    constants = {"walk": walk, "first": tuple(numbers) if first == "constant" else first, "split": split}
    fold(*arguments[:-1], expected := np.zeros((2, 4), np.float32), **constants)
    if backend.name == "simulator":
        found = fold.check(*arguments, **constants).outputs["out"]
    else:
        moved = [backend.array(x) if isinstance(x, np.ndarray) else x for x in arguments]
        fold(*moved, **constants)
        found = backend.numpy(moved[-1])
    assert_allclose(found, expected, rtol=1e-4)
    return lower(fold.trace(*arguments, **constants).ir, "stage")


@pytest.mark.parametrize(("first", "split"), [("constant", 5), ("loaded", 3)])
@pytest.mark.parametrize("name", WALKS)
def test_first_values_count_once(backend, name, first, split):
    assert find(compare(backend, name, first, split), "stage.arrive")


@pytest.mark.parametrize("split", ["fill", "stream"])
def test_run_time_scalars_under_the_other_splits(backend, split):
    compare(backend, "a sink", "scalars", split)


def test_first_values_count_once_however_small(backend):
    compare(backend, (sum_and_last, 1e-20, 0.0), "constant", 5, scale=1e-22)
    compare(backend, (softmax, -1e4, 1.0), "constant", 5)


def test_neutral_first_values_are_left_as_they_are():
    for name, selects in {"a neutral softmax": 0, "a sink": 1}.items():
        walk, *first = WALKS[name]
        arguments = [random(4, 70, dtype=np.float32), LENGTHS, out := np.zeros((2, 4), np.float32), 0, 0, out.copy()]
        ir = lower(fold.trace(*arguments, walk=walk, first=tuple(first), split=2).ir, "stage")
        loop = find(ir, "stage.for")[0]
        assert [x.source.name for x in loop.operands[2:]].count("math.where") == selects


def test_a_top_k_that_starts_from_earlier_results(backend):
    def best(values, places):
        return ct.concat(values, J).topk(3, J, into=J, indices=ct.concat(places, J))

    def merge(a, b):
        return dict(zip(["top", "at"], best([a.top, b.top], [a.at, b.at]), strict=True))

    @ct.kernel(x=ct.read(N), earlier=ct.read(J), values=ct.write(J), places=ct.write(J))
    def top3(x, earlier, values, places):
        for block in ct.blocks({}):
            top, at = earlier[block], block.index(J) + 1000
            for step in block.walk({N: 32}, merge=merge, split=4):
                new, new_at = x[step].topk(3, N, into=J)
                top, at = best([top, new], [at, new_at])
            values[block], places[block] = top, at

    arguments = np.arange(500, dtype=np.float32), np.float32([900, 498.5, 0]), np.zeros(3, np.float32)
    top3(*map(backend.array, arguments), places := backend.array(np.zeros(3, np.int32)))
    assert backend.numpy(places).tolist() == [1000, 499, 1001]
    assert find(top3.check(*arguments, np.zeros(3, np.int32)).lowered, "hopper.count")


@pytest.mark.parametrize("k", [2, 4, 16])
def test_a_top_k_of_negative_values(backend, k):
    """A part that started from zeros would report them."""

    def best(*values):
        return ct.concat(list(values), J).topk(k, J, into=J)[0]

    @ct.kernel(x=ct.read(N), earlier=ct.read(J), out=ct.write(J))
    def top_k(x, earlier, out):
        for block in ct.blocks({}):
            top = earlier[block]
            for step in block.walk({N: 128}, merge=lambda a, b: {"top": best(a.top, b.top)}, split=4):
                top = best(top, x[step].topk(k, N, into=J)[0])
            out[block] = top

    x = -1 - abs(random(2000, dtype=np.float32))
    top_k(backend.array(x), backend.array(np.full(k, -np.inf, np.float32)), out := backend.array(np.zeros(k, x.dtype)))
    assert_array_equal(backend.numpy(out), np.sort(x)[::-1][:k])


def test_attention_with_loaded_sinks(backend):
    def merge(a, b):
        top = ct.maximum(a.top, b.top)
        first, second = (ct.exp(x.top - top) * (ct.extent(B) > 0) for x in (a, b))
        return {"top": top, "total": a.total * first + b.total * second, "acc": a.acc * first + b.acc * second}

    @ct.kernel(q=ct.read(B, J), k=ct.read(N, J), sinks=ct.read(B), out=ct.write(B, J))
    def attend(q, k, sinks, out):
        for block in ct.blocks({B: 64}):
            top, total, acc = sinks[block], ct.full(block.shape(B), 1.0), ct.zeros(block.shape(B, J))
            for step in block.walk({N: 64}, merge=merge, split=3):
                scores = ct.dot(q[step], k[step], over=J) * 0.125
                new = ct.maximum(top, scores.max(N))
                weights, decay = ct.exp(scores - new), ct.exp(top - new)
                acc = acc * decay + ct.dot(weights.astype(ct.float16), k[step], over=N)
                top, total = new, total * decay + weights.sum(N)
            out[block] = acc / total

    q, k, sinks = random(70, 64, dtype=np.float16), random(400, 64, dtype=np.float16), np.float32(range(70)) / 7
    assert find(attend.check(q, k, sinks, np.zeros((70, 64), np.float32)).lowered, "hopper.count")
    attend(*map(backend.array, (q, k, sinks)), out := backend.array(np.zeros((70, 64), np.float32)))
    weights = np.exp(q.astype(float) @ k.T / 8)
    assert_allclose(backend.numpy(out), weights @ k / (weights.sum(1) + np.exp(sinks))[:, None], atol=3e-3)


def shifted_sum(steps, total, other):
    """Its neutral state is 7."""
    for x, _ in steps(lambda a, b: {"total": a.total + b.total - 7}):
        total = (total * 2 + x.sum(N) * 2) / 2
    return total, other


def test_a_state_with_no_known_neutral_is_refused_if_constant_and_else_has_one_part(backend):
    assert find(compare(backend, (shifted_sum, 7.0, 0.0), "constant", 3), "stage.arrive")
    assert "has one part" in str(compare(backend, (shifted_sum, 50.0, 0.0), "loaded", "stream")["notes"])
    with pytest.raises(ct.TileError, match="would count the walk's first values again") as caught:
        compare(backend, (shifted_sum, 50.0, 0.0), "constant", 3)
    assert caught.value.location.file == __file__


@pytest.mark.parametrize("merge", [None, lambda a, b: {"total": a.total + b.total}], ids=["plain", "merged"])
def test_an_atomic_split_adds_its_first_value_once(backend, merge):
    @ct.kernel(x=ct.read(B, N), bias=ct.read(B), out=ct.accumulate(B))
    def sums(x, bias, out):
        for block in ct.blocks({B: 2}):
            total = bias[block]
            for step in block.walk({N: 16}, merge=merge):
                total += x[step].sum(N)
            out[block] += 2 * total

    x, bias, out = small_integers(3, 200), np.float32([100, 200, 300]), backend.array(np.zeros(3, np.float32))
    kernel = sums.with_schedule(ct.Schedule(split=4, atomic=True))
    assert kernel.check(x, bias, np.zeros(3, np.float32)).errors == {"out": 0}
    kernel(backend.array(x), backend.array(bias), out)
    assert_array_equal(backend.numpy(out), 2 * (bias + x.sum(1)))


def test_an_effect_before_the_branch_around_a_split_walk_is_refused():
    @ct.kernel(x=ct.read(N), calls=ct.accumulate(), out=ct.write())
    def sums(x, calls, wanted, out):
        for block in ct.blocks({}):
            calls[block] += 1

            @ct.when(wanted)
            def _(block=block):
                total = 0.0
                for step in block.walk({N: 16}, split=4):
                    total += x[step].sum(N)
                out[block] = total

    with pytest.raises(ct.TileError, match="repeat the effects before the walk"):
        sums.check(small_integers(200), np.zeros((), np.int32), True, np.zeros((), np.float32))


def test_a_contraction_onto_the_state_merges_by_its_own_semiring():
    text = """
    tile.kernel @distances [split: 3] {
      ^entry(a: tile.tensor<f32, [B, N]>, b: tile.tensor<f32, [J, N]>, c: tile.tensor<f32, [B, J], access: write>):
        tile.level [scope: block, tiles: {B: 8, J: 8}] {
          ^each(block):
            far = tile.full [value: -3.0] : tile.value<f32, [B: 8, J: 8]>;
            least = tile.walk (block, far) [tiles: {N: 8}] {
              ^step(step, sofar):
                x = tile.load (a, step);
                y = tile.load (b, step);
                next = tile.dot (x, y, sofar) [over: [N], semiring: min_plus];
                tile.yield (next)
            };
            tile.store (c, block, least)
        }
    }"""
    a = random(8, 48, dtype=np.float32)
    report = ct.parse(text).check(a, a, np.zeros((8, 8), np.float32))
    assert_array_equal(report.outputs["c"], np.minimum((a[:, None] + a).min(2), -3))
