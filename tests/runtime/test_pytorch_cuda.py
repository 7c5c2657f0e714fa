"""PyTorch's streams, CUDA graphs and Inductor. No shape here depends on data, so the kernels can be compiled ahead."""

import functools
import pickle
import types

import pytest

import cutile as ct
from cutile import ops

torch = pytest.importorskip("torch")

from cutile.ops._plans import OPS  # noqa: E402
from cutile.runtime import driver  # noqa: E402
from tests.support.tensors import assert_same, compiled, integers, random, scaled  # noqa: E402

pytestmark = [pytest.mark.torch, pytest.mark.gpu, pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")]

B, H, D = ct.axes("B H D")
KERNEL_NODE = 0


@pytest.fixture
def cuda(torch_gpu):
    return functools.partial(torch.randn, device=torch_gpu, dtype=torch.bfloat16)


def assert_product(found, a, b):
    expected = a.float() @ b.float()
    assert (found - expected).norm() < 1e-2 * expected.norm()


PRODUCTS = [pytest.param(1536, 1536, 64, id="whole"), pytest.param(128, 128, 16384, id="split")]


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


@pytest.mark.parametrize(("m", "n", "k"), PRODUCTS)
def test_a_graph_replays_on_new_contents(m, n, k, cuda):
    ops.matmul(a := cuda(m, k), b := cuda(k, n))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = ops.matmul(a, b)
    for _ in range(3):
        a.normal_()
        graph.replay()
        assert_product(found, a, b)


@pytest.mark.parametrize(("m", "n", "k"), PRODUCTS)
def test_compiled_with_cuda_graphs(m, n, k, cuda):
    run, b = compiled(lambda a, b: ops.matmul(a * 2, b), "inductor", mode="reduce-overhead"), cuda(k, n)
    for _ in range(4):
        assert_product(run(a := cuda(m, k), b), a * 2, b)


def test_a_replay_follows_the_python_state_that_a_kernel_reads(torch_gpu):
    def times(x):
        return x * settings.factor

    settings, found = types.SimpleNamespace(), []
    run, x = compiled(lambda x: scaled(x, then=times), "inductor", mode="reduce-overhead"), random(8, 32) * 0
    for settings.factor in (2.0, 5.0, 2.0):
        found += [run(x.to(torch_gpu))[0, 0].item() for _ in range(4)]
    assert found == [3] * 4 + [9] * 4 + [3] * 4


def test_captured_split_calls_are_one_kernel_node_each(cuda):
    ops.matmul(a := cuda(128, 16384), b := cuda(16384, 128))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(keep_graph=True)):
        results = [ops.matmul(a, b) for _ in range(3)]
    raw = graph.raw_cuda_graph()
    nodes = driver.call("cuGraphGetNodes", raw, driver._bindings().cuGraphGetNodes(raw)[-1])
    assert [driver.call("cuGraphNodeGetType", node) for node in nodes] == [KERNEL_NODE] * 3
    graph.replay()
    for found in results:
        assert_product(found, a, b)


def weights_made_every_way(device):
    w = random(256, 128, dtype=torch.float16)
    words, zeros = (torch.arange(size, dtype=torch.int32).mul(40503).view(-1, n) for size, n in [(4096, 128), (32, 16)])
    gptq = [words, zeros, w[:2] / 64, torch.arange(256, dtype=torch.int32) % 2]
    return {
        "on the gpu": lambda: ops.quantize(w.to(device)),
        "from a parameter": lambda: ops.quantize(torch.nn.Parameter(w.to(device))),
        "moved": lambda: ops.quantize(w).to_device() if device == "cuda" else ops.quantize(w),
        "moved from numpy": lambda: ops.quantize(w.numpy()).to_device() if device == "cuda" else ops.quantize(w),
        "unpickled": lambda: pickle.loads(pickle.dumps(ops.quantize(w.to(device)))),
        "reordered gptq": lambda: ops.QuantizedWeight.from_gptq(*[x.to(device) for x in gptq]),
    }


@pytest.mark.parametrize("made", weights_made_every_way("cpu"))
def test_a_quantised_weight_compiles_and_exports(made, torch_gpu):
    class Model(torch.nn.Module):
        def forward(self, x):
            return ops.quantized_matmul(x, weight)

    weight, x = weights_made_every_way(torch_gpu)[made](), random(8, 256, dtype=torch.float16, device=torch_gpu)
    expected = Model()(x)
    assert_product(expected, x, torch.from_dlpack(weight.dequantize()))
    assert_same(compiled(Model(), "inductor")(x), expected)
    assert_same(torch.export.export(Model(), (x,)).module()(x), expected)


def test_one_graph_serves_every_weight_of_a_shape_and_copies_none(torch_gpu, monkeypatch):
    run = compiled(ops.quantized_matmul, "inductor", mode="reduce-overhead")
    x, w = (random(*shape, dtype=torch.float16, device=torch_gpu) for shape in [(8, 256), (256, 128)])
    weights = [ops.quantize(w + layer) for layer in range(3)]
    expected, seen, product = [ops.quantized_matmul(x, weight) for weight in weights], set(), ops.quantized_matmul

    def spy(a, weight):
        seen.add(weight.words.data_ptr())
        return product(a, weight)

    monkeypatch.setitem(OPS, "quantized_matmul", spy)
    for call in range(9):
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            assert_same(run(x, weights[call % 3]), expected[call % 3])
    assert seen == {weight.words.address for weight in weights}


@ct.kernel(x=ct.update(B, H, D), turns=ct.read(B, D))
def modulate(x, turns, gain):
    for block in ct.blocks({B: 1, H: 4}):
        x[block] = x[block].astype(ct.float32) * ct.cos(turns[block]) * gain


class DecoderLayer(torch.nn.Module):
    """One step of decoding, with a paged cache. PyTorch's own ops in it are exact or round once, however it fuses."""

    WIDTH, HEADS, KV_HEADS, DIM, PAGE = 256, 4, 2, 64, 16

    def __init__(self, device):
        super().__init__()

        def weight(*shape):
            return random(*shape, dtype=torch.bfloat16, device=device) / 16

        self.norm = torch.nn.Parameter(weight(self.WIDTH) + 1)
        self.qkv = ops.quantize(weight(self.WIDTH, (self.HEADS + 2 * self.KV_HEADS) * self.DIM))
        self.out, self.gate, self.up = (torch.nn.Parameter(weight(self.WIDTH, self.WIDTH).roll(n)) for n in range(3))
        self.down = ops.quantize(weight(self.WIDTH, self.WIDTH))
        self.register_buffer("keys", 16 * weight(8, self.PAGE, self.KV_HEADS, self.DIM))
        self.register_buffer("values", self.keys.flip(0))

    def forward(self, x, turns, table, lengths, place):
        qkv = ops.quantized_matmul(ops.rms_norm(x, self.norm, eps=1e-5), self.qkv).view(len(x), -1, self.DIM)
        modulate(qkv[:, : -self.KV_HEADS], turns, 1.5)
        q, k, v = qkv.split([self.HEADS, self.KV_HEADS, self.KV_HEADS], 1)
        self.keys[place], self.values[place] = k, v
        x = x + ops.matmul(ops.paged_attention(q, self.keys, self.values, table, lengths).flatten(1), self.out)
        hidden = ops.gated_matmul(ops.rms_norm(x, self.norm, eps=1e-5), self.gate, self.up)
        return x + ops.quantized_matmul(hidden, self.down)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_decoder_layer_matches_eager_under_cuda_graphs(mode, torch_gpu, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    eager, graphed = DecoderLayer(torch_gpu), DecoderLayer(torch_gpu)
    run = compiled(graphed, "inductor", mode="reduce-overhead")
    table = integers([5, 0, 3, 6], [2, 7, 1, 4])
    for step in range(5):
        x = random(2, DecoderLayer.WIDTH, dtype=torch.bfloat16, device=torch_gpu).roll(step)
        turns = random(2, DecoderLayer.DIM, device=torch_gpu) * step
        last = integers(13, 46) + step
        place = table[[0, 1], last // DecoderLayer.PAGE].to(torch_gpu), (last % DecoderLayer.PAGE).to(torch_gpu)
        inputs = x, turns, table.to(torch_gpu), (last + 1).to(torch_gpu), place
        with mode():
            assert_same(run(*inputs), eager(*inputs))
    assert_same(graphed.state_dict(), eager.state_dict())
    if mode is not torch.enable_grad:  # or the cache gains a history, for which PyTorch compiles again
        assert len(replays) == 4  # one whole graph at each step but the first
