"""Times kernels on a GPU: random inputs rotated past the L2, results checked first, graph replays interleaved."""

import functools
import math
import statistics

import torch

from benchmarks import peers

TOLERANCE = 1e-2  # of the norm of the error, against float32; rounding to bfloat16 alone gives 2e-3
ROUNDS = 15
_SECONDS_A_GRAPH = 3e-3
_MOST_CALLS = 256


def random_inputs(case, device):
    tensors = []
    for operand in case.operands:
        values = (torch.randn(operand.stored, device=device) * operand.scale).to(getattr(torch, str(operand.dtype)))
        tensors.append(values.mT if operand.transposed else values)
    return tensors


def check(name, result, expected):
    error = float((result.float() - expected).norm() / expected.norm())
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

    def __init__(self, case, reference):
        torch.cuda.empty_cache()
        self.case, self.reference = case, peers.REFERENCES[reference]
        self.sets = [random_inputs(case, "cuda")]
        self.expected = self.reference(*(x.float() for x in self.sets[0]), **case.options)
        size = sum(x.nbytes for x in self.sets[0])
        self.bytes = size + self.expected.numel() * 2
        count = math.ceil(3 * torch.cuda.get_device_properties().L2_cache_size / size)
        self.sets += [random_inputs(case, "cuda") for _ in range(min(count, _MOST_CALLS) - 1)]
        self.graphs, self.times, self.absent = {}, {}, {}

    def enter(self, name, function):
        if (result := function(*self.sets[0])) is not None:  # a copy has none
            check(name, result, self.expected)
        once = _seconds(lambda: function(*self.sets[0]))
        calls = len(self.sets) * math.ceil(min(_SECONDS_A_GRAPH / once, _MOST_CALLS) / len(self.sets))
        graph, outputs = torch.cuda.CUDAGraph(), {}
        with torch.cuda.graph(graph):
            for call in range(calls):
                which = call % len(self.sets)
                outputs[which] = function(*self.sets[which])  # kept, so that the outputs rotate too
        graph.replay()
        if outputs[0] is not None:
            check(f"{name}, replayed,", outputs[0], self.expected)
        self.graphs[name], self.times[name] = (graph, calls, function), []

    def enter_ours(self, name, function):
        self.enter(name, functools.partial(function, **self.case.options))

    def enter_peer(self, name):
        """A peer that cannot run the case is left out, with its reason."""
        try:
            self.enter(name, getattr(peers, name)(self.reference, *self.sets[0], **self.case.options))
        except Exception as error:
            self.absent[name] = f"{type(error).__name__}: {str(error).strip()[:100]!r}"

    def round(self):
        """Times each contender once. Who goes first rotates, since a GPU's clock follows its recent load."""
        names = list(self.graphs)
        first = len(self.times[names[0]]) % len(names)
        for name in names[first:] + names[:first]:
            graph, calls, _ = self.graphs[name]
            torch.cuda._sleep(100_000)  # keeps the GPU busy until the graph has been submitted
            self.times[name].append(_seconds(graph.replay) / calls)

    def medians(self):
        return {name: statistics.median(times) for name, times in self.times.items()}

    def rate(self, seconds):
        if self.case.flops:
            return f"{self.case.flops / seconds / 1e12:.0f} TFLOP/s"
        return f"{self.bytes / seconds / 1e9:.0f} GB/s"
