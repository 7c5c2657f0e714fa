"""Times kernels on a GPU: random inputs rotated past the L2, results checked first, graph replays interleaved."""

import functools
import math
import random
import statistics

import torch
from torch.utils._pytree import tree_leaves

import cutile as ct
from benchmarks import peers
from benchmarks.gradient_cases import Backward
from benchmarks.references import REFERENCES
from benchmarks.report import Result

TOLERANCE = 1e-2  # of the norm of the error, against float32; rounding to bfloat16 alone gives 2e-3
ROUNDS = 21
_SECONDS_A_GRAPH = 3e-3


def random_inputs(case, device):
    def floats(operand):
        return (torch.randn(operand.stored, device=device) * operand.scale).to(getattr(torch, str(operand.dtype)))

    def place(array):
        dtype = getattr(torch, array.dtype.name)  # PyTorch does not know ml_dtypes, so the bits cross as integers
        return torch.tensor(array.view(f"i{array.itemsize}"), device=device).view(dtype)

    return list(case.inputs(floats, place))


def dense(inputs):
    """The inputs as peers take them. A quantised weight is laid out as a linear layer's is."""
    return [x.dequantize().T.contiguous().T if isinstance(x, ct.ops.QuantizedWeight) else x for x in inputs]


def expected_result(case, reference, inputs):
    result = reference(*(x.float() if x.is_floating_point() else x for x in dense(inputs)), **case.options)
    return case.compared(result, *inputs, **case.options)


def _size(value):
    parts = value.arrays if isinstance(value, ct.ops.QuantizedWeight) else [value]
    return sum(part.nbytes for part in parts if part is not None)


def check(name, result, expected):
    for got, wanted in zip(tree_leaves(result), tree_leaves(expected), strict=True):
        error = float((got.float() - wanted.float()).norm() / wanted.float().norm())
        assert error < TOLERANCE, f"{name} differs from float32 by {error:.1e}"


def _seconds(work):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


class Race:
    """Contenders on one case. Each is checked and captured as it enters, and each round replays them all in turn."""

    def __init__(self, group, case):
        torch.cuda.empty_cache()
        self.group, self.case, self.reference = group, case, REFERENCES[group.reference]
        self.sets = [random_inputs(case, "cuda")]
        self.expected = expected_result(case, self.reference, self.sets[0])
        size = sum(map(_size, self.sets[0]))
        self.bytes = size + sum(x.numel() for x in tree_leaves(self.expected)) * 2
        self.sets += [random_inputs(case, "cuda") for _ in range(peers.rotations(size) - 1)]
        self.graphs, self.times, self.absent = {}, {}, {}
        self.enter("cutile", functools.partial(case.run, group.ours), self.sets)
        for peer in group.rivals + group.also:
            self.enter_peer(peer)

    def check(self, name, result):
        check(name, self.case.compared(result, *self.sets[0], **self.case.options), self.expected)

    def enter(self, name, function, sets):
        if (result := function(*sets[0])) is not None:  # a copy has none
            self.check(name, result)
        for inputs in sets[1:] if isinstance(self.reference, Backward) else ():
            function(*inputs)  # which makes its forward pass
        once = _seconds(lambda: function(*sets[0]))
        calls = len(sets) * math.ceil(min(_SECONDS_A_GRAPH / once, peers.MOST_CALLS) / len(sets))
        graph, outputs = torch.cuda.CUDAGraph(), {}
        with torch.cuda.graph(graph):
            for call in range(calls):
                which = call % len(sets)
                outputs[which] = function(*sets[which])  # kept, so that the outputs rotate too
        graph.replay()
        if outputs[0] is not None:
            self.check(f"{name}, replayed,", outputs[0])
        self.graphs[name], self.times[name] = (graph, calls, (function, sets)), []

    def enter_peer(self, name):
        """A peer that cannot run the case is left out, with its reason."""
        sets = list(map(dense, self.sets))
        try:
            self.enter(name, getattr(peers, name)(self.reference, *sets[0], **self.case.options), sets)
        except Exception as error:
            self.absent[name] = f"{type(error).__name__}: {str(error).strip()[:100]!r}"

    def round(self):
        """Times each contender once. The order is random, since a GPU's clock follows its recent load."""
        for name in random.sample(list(self.graphs), len(self.graphs)):
            graph, calls, _ = self.graphs[name]
            torch.cuda._sleep(100_000)  # keeps the GPU busy until the graph has been submitted
            self.times[name].append(_seconds(graph.replay) / calls)

    def result(self):
        seconds = {name: statistics.median(times) for name, times in self.times.items()}
        work, unit = (self.case.flops / 1e12, "TFLOP/s") if self.case.flops else (self.bytes / 1e9, "GB/s")
        rate = f"{work / seconds['cutile']:.0f} {unit}"
        return Result(self.group, self.case.label, seconds, rate, self.absent, torch.cuda.get_device_name())
