"""The example that swaps the library into a Hugging Face decoder, on a tiny one with random weights."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from examples import llama  # noqa: E402

pytestmark = pytest.mark.torch


def tiny(device="cpu"):
    """It has no token that ends a text, so the shapes of its calls do not depend on what it generates."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=300, num_hidden_layers=2, initializer_range=0.2, eos_token_id=None, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval().to(device), torch.randint(3, 300, (2, 7)).to(device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_logits_and_greedy_tokens_of_a_padded_batch(device, dtype):
    model, prompt = tiny(device)
    tokens, same, _ = llama.compare(model, [prompt[0], prompt[1, :3]], 4, dtype)
    assert tokens.shape == (2, 4) and (same == 8 or dtype is torch.bfloat16)


def test_decoding_from_a_paged_cache_replays_one_graph(device, monkeypatch):
    (model, prompt), replays, replay = tiny(device), [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    tokens, same, _ = llama.compare(model, [prompt.ravel(), prompt[1, :3]], 5, torch.float32, llama.generate_paged)
    assert tokens.shape == (2, 5) and same == 10
    assert replays == replays[:1] * 3 and bool(replays) == (device == "cuda")


@torch.no_grad()
def test_it_compiles_whole_and_leaves_pytorch_no_product(device):
    model, prompt = tiny(device)
    expected, targets = model(prompt).logits, []

    def backend(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    found = torch.compile(llama.swap(model), fullgraph=True, backend=backend)(prompt).logits
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    counts = [targets.count(f"cutile.{name}") for name in ("matmul", "gated_matmul", "rms_norm", "attention")]
    assert counts == [11, 2, 5, 2]


@torch.no_grad()
@pytest.mark.parametrize("how", ["padded on the right", "static cache", "packed"])
def test_other_masks(how):
    model, prompt = tiny()

    def logits():
        options = {
            "padded on the right": {"attention_mask": torch.arange(7) < torch.tensor([[7], [4]])},
            "static cache": {"past_key_values": transformers.StaticCache(model.config, 12)},
            "packed": {"position_ids": torch.arange(7).expand(2, 7) % 4, "use_cache": False},
        }
        return model(prompt, **options[how]).logits

    expected = logits()
    llama.swap(model)
    torch.testing.assert_close(logits(), expected, rtol=1e-4, atol=1e-4)
