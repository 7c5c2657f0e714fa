"""What all the ops share: the kind of their results, their warm path and their errors."""

import numpy as np
import pytest

import cutile as ct
from cutile.ops import _attention, _matmul, _rows
from tests.support.tracebacks import assert_only_the_users_frames
from tests.support.yardstick import random

A, B, HEADS, TOKENS = random(4, 8), random(8, 6), random(1, 4, 5, 8), random(5, 4, 8)
ENDS, BYTES = np.array([2, 5], np.int32), np.ones((8, 8), np.int8)
CALLS = {
    "matmul": (_matmul._MATMULS, [random(2, 4, 8), B], {"activation": "relu"}),
    "gated_matmul": (_matmul._GATED, [A, B, B], {}),
    "attention": (_attention._ATTENTIONS, [HEADS] * 3, {"causal": True, "window": 2}),
    "softmax": (_rows._SOFTMAXES, [HEADS], {}),
    "rms_norm": (_rows._NORMS, [A, A[0]], {"eps": 0.5}),
    "layer_norm": (_rows._NORMS, [A, A[0], A[1]], {"eps": 0.5}),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_warm_call_plans_nothing_and_makes_a_new_result(name, pretend, monkeypatch):
    planner, arrays, options = CALLS[name]
    op, on_device = getattr(ct.ops, name), [pretend.array(x) for x in arrays]
    expected, first = op(*arrays, **options), op(*on_device, **options)
    monkeypatch.setattr(planner, "plan", None)
    second = op(*on_device, **options)
    assert type(expected) is np.ndarray and type(first) is ct.DeviceArray and first.address != second.address
    assert first.numpy().tolist() == second.numpy().tolist() == expected.tolist()


def test_a_warm_call_still_checks_the_out_that_it_is_given(pretend):
    a, b, out = (pretend.array(random(8, 8)) for _ in range(3))
    for _ in range(2):
        ct.ops.matmul(a, b, out=out)
    with pytest.raises(ct.TileError, match="overlaps"):
        ct.ops.matmul(a, b, out=a)


def test_options_are_part_of_a_plan(pretend):
    x = pretend.array(np.ones((1, 4), np.float32))
    assert [ct.ops.rms_norm(x, None, eps=eps).numpy()[0, 0] for eps in (0, 3, 0)] == [1, 0.5, 1]
    with pytest.raises(ct.TileError, match="eps is False"):
        ct.ops.rms_norm(x, None, eps=False)


@pytest.mark.torch
def test_tensors_come_back_as_tensors():
    torch = pytest.importorskip("torch")
    a, b = torch.ones(2, 3, 8, dtype=torch.bfloat16), torch.ones(8, 4, dtype=torch.bfloat16)
    for _ in range(3):
        assert torch.equal(ct.ops.matmul(a, b, out_dtype=torch.float32), torch.full((2, 3, 4), 8.0))


def ragged(**ends):
    return ct.ops.attention(TOKENS, TOKENS, TOKENS, **ends)


MISTAKES = {
    "a: an array is needed, not list": lambda: ct.ops.matmul([[1.0]], B),
    "b: an array is needed, not NoneType": lambda: ct.ops.matmul(A, None),
    "so is not a matrix": lambda: ct.ops.matmul(A[0, 0, ...], B),
    "a_scale is given, but a holds bfloat16": lambda: ct.ops.matmul(A, B, a_scale=A),
    "a dimension for the rows and one for the columns": lambda: ct.ops.matmul(BYTES, BYTES, a_scale=A[0]),
    "b_scale holds int8": lambda: ct.ops.matmul(BYTES, BYTES, b_scale=BYTES),
    "6 scales do not cover its 8": lambda: ct.ops.matmul(BYTES, BYTES, b_scale=B),
    "K is both 8 and 6": lambda: ct.ops.matmul(A, B.T),
    "do not broadcast": lambda: ct.ops.matmul(random(2, 4, 8), random(3, 8, 6)),
    "a holds bfloat16 but b holds float32": lambda: ct.ops.matmul(A, B.astype(np.float32)),
    "a holds int32": lambda: ct.ops.matmul(A.astype(np.int32), B),
    "no activation 'swish'": lambda: ct.ops.matmul(A, B, activation="swish"),
    "no activation ['relu']": lambda: ct.ops.matmul(A, B, activation=["relu"]),
    "no precision 'tf32' for bfloat16": lambda: ct.ops.matmul(A, B, precision="tf32"),
    "bias has shape (8,)": lambda: ct.ops.matmul(A, B, bias=A[0]),
    "out has shape (4, 8), but the result has (4, 6)": lambda: ct.ops.matmul(A, B, out=A.copy()),
    "but out_dtype is float32": lambda: ct.ops.matmul(A, B, out=random(4, 6), out_dtype=np.float32),
    "no element type half a float": lambda: ct.ops.matmul(A, B, out_dtype="half a float"),
    "out_dtype is []": lambda: ct.ops.matmul(A, B, out_dtype=[]),
    "overlap": lambda: ct.ops.matmul(A, B, out=A[:, :6]),
    "gate has shape (8, 6) but up has (8, 5)": lambda: ct.ops.gated_matmul(A, B, B[:, :5]),
    "pass [batch, heads, seq, dim]": lambda: ct.ops.attention(TOKENS, TOKENS, TOKENS),
    "q holds bfloat16 but v holds float16": lambda: ct.ops.attention(HEADS, HEADS, HEADS.astype(np.float16)),
    "give the keys and the values one shape": lambda: ct.ops.attention(HEADS, HEADS, HEADS[:, :, :4]),
    "one head size": lambda: ct.ops.attention(HEADS[..., :4], HEADS, HEADS),
    "one batch size": lambda: ct.ops.attention(random(2, 4, 5, 8), HEADS, HEADS),
    "a multiple of the keys' heads": lambda: ct.ops.attention(HEADS, HEADS[:, :3], HEADS[:, :3]),
    "from 1 to 256": lambda: ct.ops.attention(HEADS, HEADS, random(1, 4, 5, 257)),
    "scale is nan": lambda: ct.ops.attention(HEADS, HEADS, HEADS, scale=np.nan),
    "soft_cap is 0": lambda: ct.ops.attention(HEADS, HEADS, HEADS, soft_cap=0),
    "window is -1": lambda: ct.ops.attention(HEADS, HEADS, HEADS, window=-1),
    "window is (3, 0)": lambda: ct.ops.attention(HEADS, HEADS, HEADS, window=(3, 0)),
    "does not broadcast to the scores' (1, 4, 5, 5)": lambda: ct.ops.attention(HEADS, HEADS, HEADS, mask=A),
    "mask holds int32": lambda: ct.ops.attention(HEADS, HEADS, HEADS, mask=ENDS[:1]),
    "takes no mask": lambda: ragged(q_ends=ENDS, k_ends=ENDS, mask=A),
    "one for each of the 4 heads": lambda: ct.ops.attention(HEADS, HEADS, HEADS, sinks=A[0]),
    "dropout is 1.5": lambda: ct.ops.attention(HEADS, HEADS, HEADS, dropout=1.5, seed=0),
    "seed is None": lambda: ct.ops.attention(HEADS, HEADS, HEADS, dropout=0.5),
    "seed has shape (2,)": lambda: ct.ops.attention(HEADS, HEADS, HEADS, dropout=0.5, seed=ENDS),
    "axis is 2": lambda: ct.ops.softmax(A, axis=2),
    "needs both": lambda: ragged(q_ends=ENDS),
    "k_ends holds float32": lambda: ragged(q_ends=ENDS, k_ends=ENDS.astype(np.float32)),
    "k_ends has (1,)": lambda: ragged(q_ends=ENDS, k_ends=ENDS[:1]),
    "x holds int32": lambda: ct.ops.softmax(ENDS),
    "has no rows": lambda: ct.ops.softmax(np.ones(())),
    "weight has shape (6,), but x has shape (4, 8)": lambda: ct.ops.rms_norm(A, B[0], eps=0),
    "eps is -1": lambda: ct.ops.layer_norm(A, None, None, eps=-1),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_reported_at_the_call(message):
    with pytest.raises(ct.TileError) as caught:
        MISTAKES[message]()
    assert (
        message in f"{caught.value.message} {caught.value.fix}"
        and caught.value.fix
        and caught.value.location.file == __file__
    )
    assert_only_the_users_frames(caught, __file__)


def test_arrays_on_two_devices(pretend):
    with pytest.raises(ct.TileError, match="different devices"):
        ct.ops.matmul(pretend.array(A), B)
