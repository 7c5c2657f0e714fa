"""Cross-entropy over a large vocabulary. One walk finds the log-sum-exp, and a gather finds the label's logit."""

import numpy as np
from harness import check, place, random, softmax

import cutile as ct

T, V = ct.axes("T V")


@ct.kernel(logits=ct.read(T, V), labels=ct.read(T), loss=ct.write(T))
def cross_entropy(logits, labels, loss):
    for block in ct.blocks({T: 1}):
        top, total = -3e38, 0.0  # finite, as a whole step may be banned by -inf
        for step in block.walk({V: 8192}):
            part = logits[step].astype(ct.float32)
            new_top = ct.maximum(top, part.max(V))
            total = total * ct.exp(top - new_top) + ct.exp(part - new_top).sum(V)
            top = new_top
        label = labels[block]
        loss[block] = ct.where(label < 0, 0.0, top + ct.log(total) - logits[block.at({V: label})])


if __name__ == "__main__":
    logits, labels = random(5, 128_256), np.array([0, 128_255, -100, 77_777, 9000], np.int32)  # -100 is ignored
    logits[4, :9000] = -np.inf
    *inputs, loss = place(logits, labels, np.empty(5, np.float32))
    cross_entropy(*inputs, loss)

    chances = softmax(logits.astype(np.float64))[range(5), labels]
    check("loss", loss, np.where(labels < 0, 0, -np.log(chances)), roundings=8)
