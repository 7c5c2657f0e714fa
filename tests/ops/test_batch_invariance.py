"""Under `ct.batch_invariant`, a request gets the same bits alone as in a batch, at sizes whose usual tiles differ."""

import threading

import numpy as np
import pytest

import cutile as ct
from cutile.common.invariance import mode
from tests.ops.running import run
from tests.ops.test_linear_attention import inputs
from tests.ops.test_paged import cache
from tests.support.yardstick import random, wide

OPS = ct.ops


def assert_same_bits(found, expected):
    assert found.shape == expected.shape and found.tobytes() == expected.tobytes()


def by_rows(op, batched, *shared, **options):
    """A function of a backend and a slice of the batch."""
    return lambda backend, part: run(backend, op, *(x[part] for x in batched), *shared, **options)


def paged(backend, part):
    *pages, table, _ = cache(lengths := [5, 1500, 300], 16, 2, (64, 64), np.float16)
    q = random(3, 8, 64, dtype=np.float16)
    return run(backend, OPS.paged_attention, q[part], *pages, table[part], np.int32(lengths)[part])


def recurrent(backend, part):
    """Alone, a sequence this long would be cut."""
    arrays = inputs(40, 1024, heads=(1, 1), sizes=(16, 16), delta_rule=False)[:4]
    return run(backend, OPS.linear_attention, *(x[part] for x in arrays))[1]


def grouped(backend, part):
    a, b = random(200, 200)[part], random(2, 200, 72)
    return run(backend, OPS.grouped_matmul, a, b, np.int32([0, len(a)]))


def quantized(backend, part):
    weight = OPS.quantize(random(1024, 128, dtype=np.float16))
    weight = weight.to_device() if backend.name == "gpu" else weight
    return run(backend, OPS.quantized_matmul, random(40, 1024, dtype=np.float16)[part], weight)


CALLS = {
    "matmul": by_rows(OPS.matmul, [random(200, 2048)], random(2048, 72, seed=1), out_dtype=np.float32),
    "float32 matmul": by_rows(OPS.matmul, [random(70, 101, dtype=np.float32)], random(101, 33, dtype=np.float32)),
    "gated_matmul": by_rows(OPS.gated_matmul, [random(70, 1024)], *random(2, 1024, 72), out_dtype=np.float32),
    "attention": by_rows(OPS.attention, [random(5, 4, 2, 32), *random(2, 5, 1, 1300, 32)], dropout=0.1, seed=1),
    "conv2d": by_rows(OPS.conv2d, [random(130, 3, 3, 64)], random(16, 3, 3, 64), padding=1),
    "grouped_matmul": grouped,
    "quantized_matmul": quantized,
    "layer_norm": by_rows(OPS.layer_norm, [random(9, 1001, dtype=np.float32)], None, None, eps=0),
    "softmax": by_rows(OPS.softmax, [random(9, 1001, dtype=np.float32)]),
    "sample": by_rows(OPS.sample, [random(3, 1001)], top_p=0.8, seed=3),
    "linear_attention": recurrent,
    "paged_attention": paged,
}


@pytest.mark.parametrize("name", CALLS)
def test_alone_and_in_a_batch(backend, name):
    with ct.batch_invariant():
        whole = CALLS[name](backend, slice(None))
        for part in (slice(0, 1), slice(1, 2), slice(-1, None)):
            assert_same_bits(CALLS[name](backend, part), whole[part])


@pytest.mark.parametrize("size", [1e-17, 1, 1e17])
def test_rows_are_as_accurate(size):
    x = (random(3, 777, dtype=np.float32) - 2.3) * np.float32(size)
    x[2, 5] = np.nan
    with ct.batch_invariant():
        found = OPS.layer_norm(x, None, None, eps=0)
    centred = wide(x) - wide(x).mean(1, keepdims=True)
    np.testing.assert_allclose(found, centred / centred.std(1, keepdims=True), atol=2e-6)


def test_ragged_sequences():
    q, (k, v, table, _) = random(420, 8, 64), cache([400, 50, 1100], 16, 2, (64, 64), random(1).dtype)

    def last(count):
        ends, lengths = np.cumsum(np.int32([400, 17, 3][-count:])), np.int32([400, 50, 1100][-count:])
        own = q[-ends[-1] :]
        ragged = OPS.attention(own, own[:, :2], own[:, 2:4], q_ends=ends, k_ends=ends, dropout=0.5, seed=1)
        return np.stack([ragged[-3:], OPS.paged_attention(own, k, v, table[-count:], lengths, q_ends=ends)[-3:]])

    with ct.batch_invariant():
        assert_same_bits(last(1), last(3))


def test_the_mode_nests_is_per_thread_and_is_part_of_a_plan(pretend):
    q, seen = pretend.array(np.ones((2, 1, 8, 8), np.float32)), []
    for _ in range(2):
        with ct.batch_invariant():
            with ct.batch_invariant():
                (thread := threading.Thread(target=lambda: seen.append(mode.is_invariant))).start()
                thread.join()
            assert_same_bits(*OPS.attention(q, q, q, dropout=0.5, seed=0).numpy())
        assert not np.array_equal(*OPS.attention(q, q, q, dropout=0.5, seed=0).numpy())
    assert seen == [False, False]
