"""Swaps cutile's ops into a Hugging Face Llama, and checks its logits and greedy tokens against the original's.

    pip install ".[torch]"
    python examples/llama.py [--gpu] [--tokens N] [--model NAME] [PROMPT]

Every product, norm and attention then runs in cutile. Embeddings, RoPE, residuals and the cache stay in PyTorch.
"""

import copy

import click
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from cutile import ops

SCOPE = "this example takes unpadded prompts, and an empty dynamic cache"


class Linear(torch.nn.Module):
    def __init__(self, original):
        super().__init__()
        self.weight, self.bias = original.weight, original.bias

    def forward(self, x):
        return ops.matmul(x, self.weight.T, bias=self.bias)


class Norm(torch.nn.Module):
    def __init__(self, original):
        super().__init__()
        self.weight, self.eps = original.weight, original.variance_epsilon

    def forward(self, x):
        return ops.rms_norm(x, self.weight, eps=self.eps)


class GatedMlp(torch.nn.Module):
    def __init__(self, original):
        super().__init__()
        if original.config.hidden_act != "silu" or original.config.mlp_bias:
            raise ValueError("gated_matmul serves only an MLP with SiLU and no bias")
        self.gate, self.up, self.down = original.gate_proj.weight, original.up_proj.weight, Linear(original.down_proj)

    def forward(self, x):
        return self.down(ops.gated_matmul(x, self.gate.T, self.up.T))


def no_mask(*, attention_mask=None, allow_is_causal_skip=True, **unused):
    """A plain causal mask is the only one that ops.attention makes, and it needs no array."""
    if not allow_is_causal_skip or (attention_mask is not None and not attention_mask.all()):
        raise ValueError(SCOPE)


def attention(module, q, k, v, mask, *, scaling, **unused):
    if mask is not None or 1 < q.shape[2] < k.shape[2]:
        raise ValueError(SCOPE)
    return ops.attention(q, k, v, causal=True, scale=scaling).transpose(1, 2), None


transformers.AttentionInterface.register("cutile", attention)
transformers.AttentionMaskInterface.register("cutile", no_mask)

REPLACEMENTS = {torch.nn.Linear: Linear, LlamaRMSNorm: Norm, LlamaMLP: GatedMlp}


def swap(model):
    """Changes a model in place. It keeps its weights, with no copy."""
    if not isinstance(model, transformers.LlamaForCausalLM):
        raise ValueError(f"this example takes a Llama, not a {type(model).__name__}")
    _swap_children(model)
    model.set_attn_implementation("cutile")
    return model


def _swap_children(module):
    for name, child in list(module.named_children()):
        if type(child) in REPLACEMENTS:
            setattr(module, name, REPLACEMENTS[type(child)](child))
        else:
            _swap_children(child)


@torch.no_grad()
def compare(original, prompt, count, dtype):
    """The greedy tokens of the swapped model, and its logits' greatest error against the float32 original's.

    The error may be three times the original's own in `dtype`, and the tokens may differ only where that ties them.
    """
    narrow = copy.deepcopy(original).to(dtype)
    ours = swap(copy.deepcopy(narrow)).generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    start = prompt.shape[1]
    tokens, logits = ours.sequences[:, start:], torch.stack(ours.logits, 1)
    exact, usual = (model(ours.sequences[:, :-1]).logits[:, start - 1 :].float() for model in (original, narrow))
    error, allowed = (logits - exact).abs().max(), 3 * (usual - exact).abs().max() + 1e-5 * exact.abs().max()
    assert error <= allowed, f"the logits are off by {error:.2g}, and {allowed:.2g} is allowed"
    return tokens, int((tokens == exact.argmax(-1)).sum()), float(error)


@click.command()
@click.argument("prompt", default="What is the capital of France?")
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--tokens", "count", type=click.IntRange(1), default=8, show_default=True)
@click.option("--dtype", type=click.Choice(["bfloat16", "float32"]), default="bfloat16", show_default=True)
@click.option("--gpu", is_flag=True, help="Run on the GPU, and not in the simulator.")
def main(prompt, name, count, dtype, gpu):
    device = "cuda" if gpu else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    tokens, same, error = compare(original, chat["input_ids"].to(device), count, getattr(torch, dtype))
    print(tokenizer.decode(tokens[0], skip_special_tokens=True))
    print(f"logits: ok, within {error:.2g} of the original's in float32; {same} of {tokens.numel()} tokens are its own")


if __name__ == "__main__":
    main()
