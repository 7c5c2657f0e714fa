"""Fine-tunes a Hugging Face Llama for a few steps through cutile's ops, and checks its losses against PyTorch's.

    pip install ".[torch]"
    python examples/fine_tune.py [--gpu] [--steps N] [--dtype bfloat16] [--model NAME] [TEXT]

Every product, norm and attention runs in cutile in both passes, and so does the loss. The parameters stay in float32,
and autocast narrows the products.
"""

import copy

import click
import torch
import transformers

from cutile import ops

if __package__:
    from examples.llama import swap
else:
    from llama import swap

TEXT = "A tile that overhangs its array changes no result, and its gradient is zero, whatever was computed there."


def own_loss(model, ids):
    """The logits are never whole in memory."""
    hidden = model.model(ids, use_cache=False).last_hidden_state
    return ops.linear_cross_entropy(hidden[:, :-1], model.lm_head.weight, ids[:, 1:]).mean()


def usual_loss(model, ids):
    return model(ids, labels=ids, use_cache=False).loss


def train(model, loss_of, ids, steps, dtype, rate):
    optimizer, losses = torch.optim.SGD(model.train().parameters(), lr=rate), []
    for _ in range(steps):
        with torch.autocast(ids.device.type, dtype, enabled=dtype is not torch.float32):
            loss = loss_of(model, ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def compare(original, ids, steps, dtype, rate):
    """The losses through cutile, through PyTorch, and through that in float32. Ours may err three times as much."""
    own = train(swap(copy.deepcopy(original)), own_loss, ids, steps, dtype, rate)
    exact, usual = (train(copy.deepcopy(original), usual_loss, ids, steps, x, rate) for x in (torch.float32, dtype))
    error, allowed = (own - exact).abs().max(), 3 * (usual - exact).abs().max() + 1e-4 * exact.max()
    assert error <= allowed, f"the losses are off by {error:.2g}, and {allowed:.2g} is allowed"
    return own, usual, exact


@click.command()
@click.argument("text", default=TEXT)
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--steps", type=click.IntRange(1), default=3, show_default=True)
@click.option("--rate", type=click.FloatRange(0), default=0.005, show_default=True, help="The learning rate.")
@click.option("--dtype", type=click.Choice(["bfloat16", "float32"]), default="bfloat16", show_default=True)
@click.option("--gpu", is_flag=True, help="Run on the GPU, and not in the simulator.")
def main(text, name, steps, rate, dtype, gpu):
    device = "cuda" if gpu else "cpu"
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.to(device)
    if ids.shape[1] < 2:
        raise click.BadParameter("give a text of two tokens or more")
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    losses = compare(original, ids, steps, getattr(torch, dtype), rate)
    for step, (own, usual, exact) in enumerate(zip(*losses, strict=True), 1):
        print(f"step {step}: loss {own:.3f}; PyTorch's {usual:.3f}, or in float32 {exact:.3f}")
    print("losses: ok")


if __name__ == "__main__":
    main()
