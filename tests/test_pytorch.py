"""Kernels and the library under `torch.compile` and `torch.export`, on CPU tensors, which run in the simulator."""

import dataclasses
import functools

import pytest

import cutile as ct
from cutile import ops

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")

M, N, R = ct.axes("M N R")


@ct.kernel(x=ct.read(M, N), y=ct.write(M, N))
def scale(x, y, factor=2.0, *, offset=0, then=None):
    for block in ct.blocks({M: 8, N: 32}):
        value = x[block] * factor + offset
        y[block] = then(value) if then else value


@ct.kernel(x=ct.update(M, N), total=ct.accumulate(N))
def bump(x, total, step, twice):
    for block in ct.blocks({M: 8}):
        x[block] = x[block] + ct.where(twice, 2 * step, step)
        total[block] += x[block].sum(M)


@ct.kernel(x=lambda stride: ct.read(stride * M + R), y=ct.write(M))
def pool(x, y, *, stride):
    for block in ct.blocks({M: 8}):
        y[block] = x[block].sum(R)


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def scaled(x, *args, kernel=scale, **constants):
    y = torch.empty_like(x)
    kernel(x + 1, y, *args, **constants)
    return y - 1


def calls():
    a, b, row = random(2, 5, 16), random(16, 8), random(16)
    small = [x.to(torch.int8) for x in (a, b)]
    q, k = random(2, 4, 5, 8, dtype=torch.bfloat16), random(2, 2, 7, 8, dtype=torch.bfloat16)
    tokens, ends = random(6, 2, 8), integers(2, 6)
    pages, table = random(4, 4, 2, 8), integers([2, 0], [1, 3])
    return {
        "matmul": (ops.matmul, (a, b), {"bias": b[0], "activation": "gelu", "out_dtype": ct.bfloat16}),
        "integer matmul": (ops.matmul, small, {}),
        "fp8 matmul": (ops.matmul, [x.to(torch.float8_e4m3fn) for x in (a, b)], {}),
        "gated_matmul": (ops.gated_matmul, (a, b), {"up": b + 1, "out_dtype": torch.float16}),
        "softmax": (ops.softmax, (a.transpose(0, 2),), {}),
        "rms_norm": (ops.rms_norm, (a, None), {"eps": 1e-5}),
        "layer_norm": (ops.layer_norm, (a, row, row), {"eps": 1e-5}),
        "attention": (ops.attention, (q, k, k[..., :4]), {"causal": True, "window": 3, "return_lse": True}),
        "ragged attention": (ops.attention, (tokens,) * 3, {"q_ends": ends, "k_ends": ends, "soft_cap": 2}),
        "paged_attention": (ops.paged_attention, (random(2, 4, 8), pages, pages, table, integers(5, 8)), {}),
        "grouped_matmul": (ops.grouped_matmul, (tokens[:, 0], random(2, 8, 3), ends), {}),
        "conv2d": (ops.conv2d, (random(1, 7, 8, 3), random(4, 3, 2, 3)), {"stride": (2, 1), "padding": 1}),
        "quantized_matmul": (ops.quantized_matmul, (a, ops.quantize(b, format="nf4")), {}),
    }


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
        assert not found.requires_grad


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


@pytest.fixture
def cuda(torch_gpu):
    return functools.partial(torch.randn, device=torch_gpu, dtype=torch.bfloat16)


def assert_product(found, a, b):
    expected = a.float() @ b.float()
    assert (found - expected).norm() < 1e-2 * expected.norm()


PRODUCTS = [pytest.param(2048, 2048, 256, id="whole"), pytest.param(128, 128, 16384, id="split")]


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k"), PRODUCTS)
def test_calls_follow_the_current_stream(m, n, k, cuda):
    ops.matmul(cuda(m, k), b := cuda(k, n))
    streams, results = [torch.cuda.Stream() for _ in range(2)], []
    torch.cuda.synchronize()
    for stream in streams * 4:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10_000_000)  # a launch on any other stream would run before its input is written
            results.append((ops.matmul(a := cuda(m, k), b), a))
    torch.cuda.synchronize()
    for found, a in results:
        assert_product(found, a, b)


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k"), PRODUCTS)
def test_a_graph_replays_on_new_contents(m, n, k, cuda):
    ops.matmul(a := cuda(m, k), b := cuda(k, n))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = ops.matmul(a, b)
    for _ in range(3):
        a.normal_()
        graph.replay()
        assert_product(found, a, b)


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k"), PRODUCTS)
def test_compiled_with_cuda_graphs(m, n, k, cuda):
    run, b = compiled(lambda a, b: ops.matmul(a * 2, b), "inductor", mode="reduce-overhead"), cuda(k, n)
    for _ in range(4):
        assert_product(run(a := cuda(m, k), b), a * 2, b)
