"""Swaps cutile's ops into a Hugging Face Llama, and checks its logits and greedy tokens against the original's.

    pip install ".[torch]"
    python examples/llama.py [--gpu] [--paged] [--tokens N] [--model NAME] [PROMPT...]

Every product, norm and attention then runs in cutile. Embeddings, RoPE, residuals and writes to the cache stay in
PyTorch. The prompts go as one padded batch, or with --paged as a ragged one into a paged cache.
"""

import copy
import itertools
import math

import click
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers import masking_utils
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from cutile import ops

PAGE = 16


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


def key_mask(*, q_length, kv_length, q_offset=0, kv_offset=0, attention_mask=None, **options):
    """ops.attention is causal by itself, so usually needs only to be told which keys are padding."""
    is_causal = options["mask_function"] is masking_utils.causal_mask_function
    if is_causal and isinstance(q_offset, int) and q_offset + q_length == kv_offset + kv_length:
        return None if attention_mask is None else attention_mask[:, None, None, -kv_length:]
    sizes = {"q_length": q_length, "kv_length": kv_length, "q_offset": q_offset, "kv_offset": kv_offset}
    return masking_utils.sdpa_mask(**options | sizes | {"allow_is_causal_skip": False}, attention_mask=attention_mask)


def attention(module, q, k, v, mask, *, scaling, dropout=0.0, **unused):
    """A mask with a row for each query, as for a static cache or packed sequences, says everything."""
    causal, seed = mask is None or mask.shape[2] == 1, torch.randint(2**62, (), device=q.device) if dropout else None
    out = ops.attention(q, k, v, causal=causal, mask=mask, scale=scaling, dropout=dropout, seed=seed)
    return out.transpose(1, 2), None


def paged_attention(module, q, k, v, mask, *, scaling, paged, places, q_ends, **unused):
    """The tokens of all the sequences come end to end, as a batch of one."""
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    keys, values = paged.pools[module.layer_idx]
    keys[places], values[places] = k, v
    return ops.paged_attention(q, keys, values, paged.table, paged.lengths, scale=scaling, q_ends=q_ends)[None], None


transformers.AttentionInterface.register("cutile", attention)
transformers.AttentionMaskInterface.register("cutile", key_mask)
transformers.AttentionInterface.register("cutile_pages", paged_attention)  # with no mask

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


def generate_padded(model, prompts, count):
    """Greedy tokens and their logits, by transformers' own loop on a batch that is padded on the left."""
    ids, mask = (
        pad_sequence(rows, batch_first=True, padding_side="left")
        for rows in (list(prompts), [torch.ones_like(prompt) for prompt in prompts])
    )
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    found = model.generate(ids, attention_mask=mask, max_new_tokens=count, **options)
    return found.sequences[:, ids.shape[1] :], torch.stack(found.logits, 1)


class PagedDecoder:
    """A batch in a paged cache. `step` reads and writes only tensors that stay where they are, so it can be a graph."""

    def __init__(self, model, prompts, count, temperature):
        config, device, batch = model.config, model.device, len(prompts)
        pages = math.ceil((max(map(len, prompts)) + count) / PAGE)
        shape = config.num_hidden_layers, 2, batch * pages, PAGE, config.num_key_value_heads, config.head_dim
        self.model, self.temperature, self.pools = (
            model,
            temperature,
            torch.empty(shape, dtype=model.dtype, device=device),
        )
        self.table = torch.arange(batch * pages, device=device).view(pages, batch).T.contiguous()
        self.lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
        self.sequences, self.seed = torch.arange(batch, device=device), torch.randint(2**62, (), device=device)
        positions = torch.cat([torch.arange(len(prompt), device=device) for prompt in prompts])
        sequences = self.sequences.repeat_interleave(self.lengths)
        self.logits, self.tokens = self._run(torch.cat(list(prompts)), sequences, positions, self.lengths.cumsum(0))

    def step(self):
        self.lengths += 1
        self.seed += 1
        self.logits[:], self.tokens[:] = self._run(self.tokens, self.sequences, self.lengths - 1)

    def _run(self, tokens, sequences, positions, q_ends=None):
        pages = positions // PAGE
        cached = {"paged": self, "places": (self.table[sequences, pages], positions - pages * PAGE), "q_ends": q_ends}
        hidden = self.model.model(tokens[None], position_ids=positions[None], use_cache=False, **cached)[0][0]
        logits = self.model.lm_head(hidden if q_ends is None else hidden[q_ends - 1])
        return logits, ops.sample(logits, temperature=self.temperature, seed=self.seed)


@torch.no_grad()
def generate_paged(model, prompts, count, temperature=0.0):
    """Tokens and their logits. On a GPU, each step after the first, which compiles, is one replay of one CUDA graph."""
    model.set_attn_implementation("cutile_pages")
    decoder = PagedDecoder(model, prompts, count, temperature)
    step, results = decoder.step, [(decoder.tokens.long(), decoder.logits.clone())]
    for number in range(1, count):
        if number == 2 and model.device.type == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                decoder.step()
            step = graph.replay
        step()
        results.append((decoder.tokens.long(), decoder.logits.clone()))
    model.set_attn_implementation("cutile")
    return [torch.stack(column, 1) for column in zip(*results, strict=True)]


@torch.no_grad()
def compare(original, prompts, count, dtype, generate=generate_padded):
    """The greedy tokens of the swapped model, and its logits' greatest error against the float32 original's.

    The original sees each sequence alone. The error may be three times its own in `dtype`, and the tokens may differ
    only where that ties them.
    """
    narrow = copy.deepcopy(original).to(dtype)
    tokens, logits = generate(swap(copy.deepcopy(narrow)), prompts, count)
    texts = [torch.cat([prompt, own[:-1]])[None] for prompt, own in zip(prompts, tokens, strict=True)]
    exact, usual = (
        torch.cat([model(text).logits[:, -tokens.shape[1] :].float() for text in texts]) for model in (original, narrow)
    )
    error, allowed = (logits - exact).abs().max(), 3 * (usual - exact).abs().max() + 1e-5 * exact.abs().max()
    assert error <= allowed, f"the logits are off by {error:.2g}, and {allowed:.2g} is allowed"
    return tokens, int((tokens == exact.argmax(-1)).sum()), float(error)


@click.command()
@click.argument("prompts", nargs=-1)
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--tokens", "count", type=click.IntRange(1), default=8, show_default=True)
@click.option("--dtype", type=click.Choice(["bfloat16", "float32"]), default="bfloat16", show_default=True)
@click.option("--paged", is_flag=True, help="Decode from a paged cache, which on a GPU is done in one CUDA graph.")
@click.option("--gpu", is_flag=True, help="Run on the GPU, and not in the simulator.")
def main(prompts, name, count, dtype, paged, gpu):
    device = "cuda" if gpu else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts or ["What is the capital of France?"]]
    ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    given, generate = [torch.tensor(own, device=device) for own in ids], generate_paged if paged else generate_padded
    tokens, same, error = compare(original, given, count, getattr(torch, dtype), generate)
    for own in tokens.tolist():
        print(tokenizer.decode(list(itertools.takewhile(tokenizer.eos_token_id.__ne__, own))))
    print(f"logits: ok, within {error:.2g} of the original's in float32; {same} of {tokens.numel()} tokens are its own")


if __name__ == "__main__":
    main()
