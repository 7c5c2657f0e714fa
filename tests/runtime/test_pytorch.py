"""Kernels and the library under `torch.compile` and `torch.export`, on CPU tensors, which run in the simulator."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import pytest

import cutile as ct
from cutile import ops

torch = pytest.importorskip("torch")

from cutile.runtime.pytorch import custom_ops  # noqa: E402
from tests.support.tensors import M, N, assert_same, bump, calls, compiled, random, scale, scaled  # noqa: E402

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")]

(R,) = ct.axes("R")


@ct.kernel(x=lambda stride: ct.read(stride * M + R), y=ct.write(M))
def pool(x, y, *, stride):
    for block in ct.blocks({M: 8}):
        y[block] = x[block].sum(R)


def layout(result):
    return [(tuple(x.shape), x.stride(), x.dtype) for x in (result if isinstance(result, tuple) else [result])]


@pytest.mark.parametrize("name", calls())
def test_an_op_is_one_node_whose_fake_result_is_like_the_real_one(name):
    op, args, keywords = calls()[name]
    nodes = []

    def backend(graph, inputs):
        nodes.extend(node for node in graph.graph.nodes if "cutile" in str(node.target))
        return graph

    expected = op(*args, **keywords)
    assert_same(compiled(lambda *args, **keywords: op(*args, **keywords), backend)(*args, **keywords), expected)
    assert [layout(node.meta["example_value"]) for node in nodes] == [layout(expected)]


def test_inductor_takes_a_model_with_changing_sizes_and_outputs_in_place():
    def model(x, weight, total):
        hidden = scaled(ops.rms_norm(x, weight[0], eps=1e-5), 0.5).sin()
        out = ops.matmul(hidden, weight, out=torch.empty_like(x))
        bump(out[1:], total, x.shape[0], True)
        return ops.softmax(ops.gated_matmul(out / 50, weight, weight.T, out=hidden))

    run, weight = compiled(model, "inductor", dynamic=True), torch.nn.Parameter(random(16, 16))
    for place, rows in enumerate((5, 9, 20)):
        totals = torch.zeros(2, 16)
        with torch.compiler.set_stance("fail_on_recompile" if place else "default"):
            found = run(random(rows, 16), weight, totals[0].view(16))
        torch.testing.assert_close(found, model(random(rows, 16), weight, totals[1]), rtol=1e-3, atol=1e-5)
        torch.testing.assert_close(totals[0], totals[1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        found.sum().backward()


def test_scalars_and_constants_may_change_between_calls():
    def times(factor):
        return lambda value: value * factor

    run, x = compiled(scaled), random(9, 40)
    changes = [((), {}), ((3.0,), {"offset": 1}), ((4.0,), {"offset": 2}), ((5.0,), {"offset": 3})]
    changes += [((), {"then": times(2)}), ((), {"then": times(3)}), ((), {"then": ct.relu})]
    for args, constants in changes:
        assert_same(run(x, *args, **constants), scaled(x, *args, **constants))


def test_modules_schedules_and_tuned_kernels_compile_too():
    x = random(9, 40)
    kernels = [scale.trace(x, x.clone(), 2.0, offset=1), scale.with_schedule(ct.Schedule(persistent=True))]
    run = compiled(scaled)
    for kernel in [*kernels, ct.autotune(scale, ct.candidates(ct.Schedule(), ct.Schedule(blocks=2)))]:
        assert_same(run(x, 3.0, kernel=kernel), scaled(x, 3.0, kernel=kernel))


@dataclasses.dataclass(frozen=True)
class Times:
    factor: float = 1.0

    def __call__(self, value):
        return value * self.factor


def test_constants_that_are_objects():
    @ct.kernel(x=ct.read(M, N), y=ct.write(M, N))
    def rounded(x, y, *, to):
        for block in ct.blocks({M: 8}):
            y[block] = x[block].astype(to)

    run, x = compiled(scaled), random(9, 40)
    calls = [{"then": Times(2)}, {"then": Times(3)}, *({"kernel": rounded, "to": to} for to in (ct.bfloat16, ct.int8))]
    for keywords in calls:
        assert_same(run(x, **keywords), scaled(x, **keywords))


def test_an_object_made_in_the_trace_breaks_the_graph_and_is_not_mistaken():
    def model(x):
        return scaled(x, then=Times(3))

    x = random(9, 40)
    with pytest.raises(Exception, match="outside the compiled function"):
        compiled(model)(x)
    torch.compiler.reset()
    assert_same(torch.compile(model, backend="eager")(x), model(x))


def test_a_schedule_may_be_given_in_the_trace():
    def model(x):
        first = scaled(x, kernel=scale.with_schedule(ct.Schedule(blocks=2, reverse=[M])), then=lambda value: -value)
        bump.with_schedule(ct.Schedule(cluster={M: 1}))(first, torch.zeros(40), 1, False)
        return first

    x = random(9, 40)
    assert_same(compiled(model)(x), model(x))
    kept, _ = compiled(lambda x: (scale.with_schedule(ct.Schedule(blocks=2)), x + 1))(x)
    assert kept.schedule.blocks == 2
    assert_same(scaled(x, kernel=kept), scaled(x))


def test_specs_of_constants_and_extents_by_keyword():
    def pooled(x, stride):
        y = x.new_empty(x.shape[0] // stride)
        pool(x, y=y, stride=stride, R=stride)
        return y

    run, x = compiled(pooled), random(24)
    for stride in (2, 3, 4):
        torch.testing.assert_close(run(x, stride), x.view(-1, stride).sum(1))


def test_an_output_may_be_an_input():
    def doubled(x):
        scale(x, x)
        return x + 1

    x = random(9, 40)
    assert_same(compiled(doubled)(copy := x.clone()), 2 * x + 1)
    assert_same(copy, 2 * x)


def test_a_kernel_or_an_op_can_be_compiled_by_itself():
    x, y = random(9, 40), torch.empty(9, 40)
    compiled(scale)(x, y, 3.0)
    assert_same(y, 3 * x)
    assert_same(compiled(ops.softmax)(x), ops.softmax(x))


def test_a_mistake_is_a_tile_error_when_the_graph_runs():
    with pytest.raises(ct.TileError, match="K is both 3 and 4"):
        compiled(lambda a, b: ops.matmul(a, b))(random(2, 3), random(4, 5))


def test_export():
    class Model(torch.nn.Module):
        def forward(self, x):
            return scaled(ops.softmax(x), offset=1)

    x = random(9, 40)
    program = torch.export.export(Model(), (x,))
    assert "cutile.softmax" in str(program) and "cutile.launch" in str(program)
    assert_same(program.module()(x + 1), Model()(x + 1))


class Activation:
    def __init__(self, factor):
        self.factor = factor

    def apply(self, value):
        return value * self.factor


def test_methods_partials_and_containers_as_constants():
    @ct.kernel(x=ct.read(M, N), y=ct.write(M, N))
    def chained(x, y, *, steps):
        for block in ct.blocks({M: 8}):
            y[block] = functools.reduce(lambda value, step: step(value), steps["all"], x[block])

    run, x = compiled(lambda x, a, b: scaled(x, kernel=chained, steps={"all": [a.apply, b]})), random(9, 40)
    for a, most in [(Activation(2), 1), (Activation(3), 1), (Activation(3), 2)]:
        b = functools.partial(ct.minimum, most)
        assert_same(run(x, a, b), scaled(x, kernel=chained, steps={"all": [a.apply, b]}))


class Pair(NamedTuple):
    first: int
    second: int


@pytest.mark.parametrize("make", [lambda n: Pair(n, 1), lambda n: torch.Size([n]), lambda n: range(n, 9)])
def test_constants_that_are_made_afresh_compile_again_only_when_they_differ(make):
    @ct.kernel(x=ct.read(M, N), y=ct.write(M, N))
    def by_first(x, y, *, items):
        for block in ct.blocks({M: 8}):
            y[block] = x[block] * items[0]

    run, x = compiled(scaled), random(9, 40)
    for n, stance in [(2, "default"), (3, "default"), (3, "fail_on_recompile")]:
        with torch.compiler.set_stance(stance):
            assert_same(run(x, kernel=by_first, items=make(n)), (x + 1) * n - 1)


def test_what_a_graph_cannot_hold_breaks_it_and_is_not_mistaken():
    """More often than Dynamo will compile one function, so that it also gives up."""

    def model(x, held, factor, then, out):
        held.factor = factor
        scale(x.numpy(), out, factor)
        return scaled(x, then=held.apply) + scaled(x, then=lambda value: then(value)) + scaled(x, then=Times(factor))

    torch.compiler.reset()
    run, x, out = torch.compile(model, backend="eager"), random(9, 40), np.zeros((9, 40), np.float32)
    for factor in range(2, 13):
        found = run(x, Activation(0), factor, Activation(factor).apply, out)
        assert_same(torch.from_numpy(out), x * factor)
        assert_same(found, model(x, Activation(0), factor, Activation(factor).apply, out))


def test_a_constant_that_the_traced_code_changes_has_its_new_state():
    def model(x, held):
        held.factor += 1
        return scaled(x, then=held.apply)

    torch.compiler.reset()
    run, x, held = torch.compile(model, backend="eager"), random(9, 40), Activation(1)
    for factor in (2, 3):
        assert_same(run(x, held), scaled(x, then=Times(factor)))


def test_a_saved_graph_never_runs_another_process_s_kernel(monkeypatch):
    class Model(torch.nn.Module):
        def forward(self, x):
            return scaled(x, offset=self.offset)

    def exported_in_a_new_process(offset):
        monkeypatch.setattr(custom_ops, "_sites", {})
        monkeypatch.setattr(custom_ops, "_names", {})
        model.offset = offset
        return torch.export.export(model, (x,), strict=strict).module()

    x, model = random(9, 40), Model()
    for strict in (False, True):  # noqa: B007
        first, second = exported_in_a_new_process(1), exported_in_a_new_process(2)
        assert_same(second(x), model(x))
        with pytest.raises(ct.TileError, match="another process traced"):
            first(x)
