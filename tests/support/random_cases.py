"""A generated kernel with its arguments: how to print it, run it, and find what it should give."""

import linecache
import math
from dataclasses import dataclass

import numpy as np

import cutile as ct
from tests.support import eager


@dataclass
class Operand:
    """The argument is `buffer[cut].transpose(order)`. A store must leave the rest of the buffer alone."""

    name: str
    access: str
    dims: list[str]
    dtype: str
    buffer: np.ndarray
    cut: tuple[slice, ...]
    order: list[int]
    delivery: str | None = None
    op: str = "add"

    def view(self, buffer):
        return buffer[self.cut].transpose(*self.order)

    def spec(self):
        delivery = f", delivery={self.delivery!r}" if self.delivery else ""
        op = f", op={self.op!r}" if self.op != "add" else ""
        return f"{self.name}=ct.{self.access}({', '.join(self.dims)}{delivery}{op})"

    def __str__(self):
        cut = ", ".join(":".join("" if n is None else str(n) for n in (s.start, s.stop, s.step)) for s in self.cut)
        return f"{self.name} = np.empty({self.buffer.shape}, {self.dtype!r})[{cut}].transpose({self.order})"


def random_operand(random, name, access, dims, shape, dtype, bound, untidy):
    """Whole numbers up to `bound`. With probability `untidy`, the view is shifted, stepped or reversed."""
    stored = random.sample(range(len(shape)), len(shape))
    sizes, cut = [], []
    for dim in stored:
        kind = random.choice(["dense", "shifted", "stepped", "reversed"]) if random.random() < untidy else "aligned"
        n = shape[dim]
        size, part = {
            "aligned": ((n // 16 + 1) * 16 if dim == stored[-1] else n + 1, slice(n)),
            "dense": (n, slice(None)),
            "shifted": (n + 2, slice(1, n + 1)),
            "stepped": (2 * n, slice(None, None, 2)),
            "reversed": (n, slice(None, None, -1)),
        }[kind]
        sizes.append(size)
        cut.append(part)
    numbers = np.random.default_rng(random.getrandbits(32)).integers(-bound, bound + 1, sizes)
    buffer = numbers.astype(np.float32).astype(getattr(ct, dtype).numpy)
    return Operand(name, access, dims, dtype, buffer, tuple(cut), [stored.index(dim) for dim in range(len(shape))])


def random_schedule(random, block_axes):
    """The fields of a schedule. The kernel may refuse some of them."""
    options = {
        "depth": [1, 2, 3, 4],
        "warpgroups": [1, 2, 2, 3, 4],
        "pingpong": [False, True],
        "overlap": [False, True],
        "cluster": [{}, *({axis: 2} for axis in block_axes), dict.fromkeys(block_axes, 2)],
        "persistent": [False, True],
        "strip": [1, 2, 3],
    }
    rarer = {
        "producer": [False, False, True],
        "prefetch": ["slots", "registers"],
        "blocks": [1, 2, 6],
        "spread": ["one_each", "contiguous", "interleaved"],
        "reverse": [block_axes[:1], block_axes],
        "split": [2, 3, "fill", "stream"],
        "sequential": [["block"]],
    }
    share = random.choice([0, 0.4, 0.7])
    chosen = {name: random.choice(values) for name, values in options.items() if random.random() < share}
    return chosen | {name: random.choice(values) for name, values in rarer.items() if random.random() < share / 2}


@dataclass
class Case:
    seed: int
    axes: list[str]
    extents: dict[str, int]
    operands: list[Operand]
    scalars: dict[str, int | float]
    body: list[str]
    schedule: dict

    def function_source(self):
        parameters = [operand.name for operand in self.operands] + list(self.scalars)
        return "\n".join([f"def kernel({', '.join(parameters)}):", *self.body, ""])

    def source(self):
        specs = "".join(f"    {operand.spec()},\n" for operand in self.operands)
        axes = f"{', '.join(self.axes)}, = ct.axes({' '.join(self.axes)!r})"
        return f"{axes}\n\n@ct.kernel(\n{specs})\n{self.function_source()}"

    def __str__(self):
        call = [*map(str, self.operands), f"# scalars {self.scalars}, extents {self.extents}"]
        return "\n".join([f"# seed {self.seed}, schedule {self.schedule}", self.source(), *call])

    def _define(self, source, file, names):
        linecache.cache[file] = (len(source), None, source.splitlines(True), file)
        names["inf"] = math.inf
        exec(compile(source, file, "exec"), names)
        return names["kernel"]

    def kernel(self):
        return self._define(self.source(), f"seed_{self.seed}.py", {"ct": ct})

    def buffers(self, array=np.asarray):
        return {operand.name: array(operand.buffer.copy()) for operand in self.operands}

    def arguments(self, buffers):
        return [operand.view(buffers[operand.name]) for operand in self.operands] + list(self.scalars.values())

    def expected(self):
        """Every buffer after the call, in float64."""
        names = {"ct": eager, **{axis: axis for axis in self.axes}}
        function = self._define(self.function_source(), f"reference_{self.seed}.py", names)
        buffers = self.buffers(lambda buffer: buffer.astype(np.float64))
        operands = [eager.Operand(x.view(buffers[x.name]), x.dims, x.op) for x in self.operands]
        eager.run(function, [*operands, *self.scalars.values()], self.extents)
        return buffers
