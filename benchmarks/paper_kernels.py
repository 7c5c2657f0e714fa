"""Ten kernels from recent papers, each written as it first comes to mind. The compiler knows nothing of them."""

import math

import cutile as ct
from examples.attention_variants import Softmax

H, Q, S, D, E, M, N, K, R, T, U, P = ct.axes("H Q S D E M N K R T U P")
QUERIES, KEYS, VALUES, OUT = ct.read(H, Q, D), ct.read(H, S, D), ct.read(H, S, E), ct.write(H, Q, E)


def causal(step, tile, otherwise):
    return ct.where(step.index(Q) - step.index(S) >= 0, tile, otherwise)


@ct.kernel(q1=QUERIES, q2=QUERIES, k1=KEYS, k2=KEYS, v=VALUES, out=OUT)
def differential(q1, q2, k1, k2, v, out):
    """Ye et al., "Differential Transformer", 2024."""
    for block in ct.blocks({H: 1, Q: 128}):
        first, second = Softmax(block, Q, E), Softmax(block, Q, E)
        for step in block.walk({S: 64}):
            first.add(ct.dot(q1[step], k1[step], over=D) / 8, v[step])
            second.add(ct.dot(q2[step], k2[step], over=D) / 8, v[step])
        out[block] = first.result() - 0.5 * second.result()


@ct.kernel(q=QUERIES, k=KEYS, v=VALUES, out=OUT)
def sigmoid(q, k, v, out):
    """Ramapuram et al., "Theory, Analysis, and Best Practices for Sigmoid Self-Attention", 2024."""
    for block in ct.blocks({H: 1, Q: 128}):
        acc = ct.zeros(block.shape(Q, E))
        for step in block.walk({S: 128}, stop=block.end(Q)):
            weights = causal(step, ct.sigmoid(ct.dot(q[step], k[step], over=D) / 8 - 4), 0.0)
            acc = ct.dot(weights.astype(v.dtype), v[step], over=S) + acc
        out[block] = acc


@ct.kernel(q=QUERIES, k=KEYS, v=VALUES, at_query=ct.read(H, Q), at_key=ct.read(H, S), out=OUT)
def forgetting(q, k, v, at_query, at_key, out):
    """Lin et al., "Forgetting Transformer", 2025. The vectors are the running sum of the log forget gates."""
    for block in ct.blocks({H: 1, Q: 128}):
        softmax = Softmax(block, Q, E)
        for step in block.walk({S: 128}, stop=block.end(Q)):
            scores = ct.dot(k[step], q[step], over=D) / 8 + at_query[block] - at_key[step]
            softmax.add(causal(step, scores, -math.inf), v[step])
        out[block] = softmax.result()


@ct.kernel(q=QUERIES, k=KEYS, v=VALUES, q_scales=ct.read(H, Q), k_scales=ct.read(H, S), out=OUT)
def sage(q, k, v, q_scales, k_scales, out):
    """Zhang et al., "SageAttention", 2024, with int8 queries and keys."""
    for block in ct.blocks({H: 1, Q: 128}):
        softmax = Softmax(block, Q, E)
        for step in block.walk({S: 128}):
            softmax.add(ct.dot(q[step], k[step], over=D) * q_scales[block] * k_scales[step], v[step])
        out[block] = softmax.result()


@ct.kernel(q=ct.read(H, Q, D), k=ct.read(S, D), weights=ct.read(H, Q), out=ct.write(Q, S))
def indexer(q, k, weights, out):
    """DeepSeek-AI, "DeepSeek-V3.2", 2025: the scores by which sparse attention picks its keys."""
    for block in ct.blocks({Q: 128, S: 128}):
        acc = ct.zeros(block.shape(Q, S))
        for head in block.walk({H: 1}):
            acc += weights[head] * ct.relu(ct.dot(q[head], k[block], over=D))
        out[block] = acc


@ct.kernel(q=ct.read(H, T, N), k=ct.read(H, T, N), v=ct.read(H, T, P), g=ct.read(H, T, N), out=ct.write(H, T, P))
def gated_linear(q, k, v, g, out):
    """Yang et al., "Gated Linear Attention Transformers with Hardware-Efficient Training", 2024."""
    for block in ct.blocks({H: 1, P: 128}):
        state = ct.zeros(block.shape(N, P))
        for step in block.walk({T: 64}):
            gates, t = g[step].astype(ct.float32), step.index(T)
            so_far, whole = gates.cumsum(T), ct.exp(gates.sum(T))
            queries, keys = (q[step] * ct.exp(so_far)).astype(q.dtype), (k[step] * ct.exp(-so_far)).astype(k.dtype)
            scores = ct.where(t.rename({T: U}) <= t, ct.dot(queries, keys.rename({T: U}), over=N), 0.0)
            within = ct.dot(scores.astype(v.dtype), v[step].rename({T: U}), over=U)
            out[step] = within + ct.dot(queries, state.astype(q.dtype), over=N)
            state = (state + ct.dot(keys, v[step], over=T)) * whole


@ct.kernel(x=ct.read(M, K), w=ct.read(N, K), out=ct.write(M))
def cut_cross_entropy(x, w, out):
    """Wijmans et al., "Cut Your Losses in Large-Vocabulary Language Models", 2024: the logits' log-sum-exp."""
    for block in ct.blocks({M: 128}):
        top, total = ct.full(block.shape(M), -math.inf), ct.zeros(block.shape(M))
        for words in block.walk({N: 256}):
            logits = ct.zeros(words.shape(M, N))
            for step in words.walk({K: 64}):
                logits += ct.dot(x[step], w[step], over=K)
            new = ct.maximum(top, logits.max(N))
            top, total = new, total * ct.exp(top - new) + ct.exp(logits - new).sum(N)
        out[block] = top + ct.log(total)


@ct.kernel(x=ct.read(M, K), w=ct.read(N, K), a=ct.read(R, K), b=ct.read(N, R), out=ct.write(M, N))
def lora(x, w, a, b, out):
    """Zhu et al., "LoRAFusion", 2025: a linear layer and its low-rank adapter in one pass over x."""
    for block in ct.blocks({M: 128, N: 256}):
        acc, low = ct.zeros(block.shape(M, N)), ct.zeros(block.shape(M, R))
        for step in block.walk({K: 64}):
            acc, low = acc + ct.dot(x[step], w[step], over=K), low + ct.dot(x[step], a[step], over=K)
        out[block] = acc + ct.dot(low.astype(x.dtype), b[block], over=R)


@ct.kernel(x=ct.read(M, D), up=ct.read(N, D), down=ct.read(N, E), out=ct.write(M, E))
def multi_head_ffn(x, up, down, out):
    """Zhang et al., "Flash Multi-Head Feed-Forward Network", 2025: one head, whose hidden layer is never stored."""
    for block in ct.blocks({M: 128}):
        acc = ct.zeros(block.shape(M, E))
        for step in block.walk({N: 128}):
            acc += ct.dot(ct.silu(ct.dot(x[block], up[step], over=D)).astype(x.dtype), down[step], over=N)
        out[block] = acc


@ct.kernel(x=ct.read(M, K), rotation=ct.read(K, N), codes=ct.write(M, N), scales=ct.write(M))
def rotate_and_quantize(x, rotation, codes, scales):
    """Ashkboos et al., "QuaRot", 2024: a Hadamard rotation of each head, and then int8."""
    for block in ct.blocks({M: 128}):
        rotated = ct.dot(x[block], rotation[block], over=K)
        scales[block] = scale = abs(rotated).max(N) / 127
        codes[block] = ct.round(rotated / scale)
