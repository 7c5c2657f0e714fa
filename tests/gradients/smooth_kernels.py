"""Random kernels of float64, whose values are far from ties and kinks, so that differences give their gradients."""

from dataclasses import replace

import numpy as np

from tests.support.random_cases import Case
from tests.support.random_kernels import Generator
from tests.support.random_writer import ODD_TILES, Value, listed

RULES = {"leaf": 2, "unary": 3, "binary": 4, "where": 3, "reduce": 3, "cumsum": 3, "dot": 4, "gather": 1, "walk": 5}
RULES |= {"when": 1, "softmax": 3, "ranked": 1}
UNARY = [
    "-{}",
    "abs({})",
    "ct.relu({})",
    "ct.tanh({})",
    "ct.sigmoid({})",
    "ct.gelu({})",
    "ct.softplus({})",
    "ct.sin({})",
]
# The last three are not finite, or have no finite slope, at the zeros that overhang holds.
UNARY += ["ct.exp(ct.cos({}))", "ct.rsqrt({} ** 2 + 1)", "ct.floor({0}) + {0}"]
LOADED = ["{}", "{}", "ct.log(abs({}))", "ct.sqrt(abs({}))", "ct.tanh(1 / {})"]
BINARY = ["{} + {}", "{} - {}", "{} * {}", "{} * {}", "{} / (2 + ct.sin({}))", "ct.maximum({}, {} * 0.37 + 0.1)"]
ALONG = [
    "{}.cumsum({}) * 0.3",
    "{}.cumsum({}, reverse=True) * 0.3",
    "ct.cos({}).cumprod({})",
    "ct.scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (ct.sin({0}), {0}), {1})[1]",
    "ct.reduce(lambda a, b: a + b + a * b, ct.sin({0}) * 0.1, {1}) * {0}",
    "ct.tanh({0}).pad(0.5).flip({1}) + {0}",
    "ct.tanh({0}).sort({1})[0]",
]


class Smooth(Generator):
    def __init__(self, seed):
        super().__init__(seed)
        self.matrix = self.tidy = False
        self.tiles = {axis: [size for size in sizes if size <= 33] for axis, sizes in ODD_TILES.items()}
        self.largest, self.untidy = 4096, 0.3

    def tile(self, axes, depth):
        while True:
            drawn = self.random.choices(list(RULES), list(RULES.values()))[0] if depth > 0 else "leaf"
            if value := getattr(self, self.plan.pop(0) if self.plan else drawn)(tuple(axes), depth - 1):
                return value

    def cast(self, x, dtype, bound=None):
        return x if x.dtype == "float64" else x._replace(text=f"({x.text} * 0.1).astype(ct.float64)", dtype="float64")

    def real(self, axes, depth):
        return self.cast(self.tile(axes, depth), "float64").text

    def new(self, text, axes):
        return self.let(text, axes, "float64", 1)

    def operand(self, access, dims, dtype, bound=3, shape=None):
        operand = super().operand(access, dims, "float64", bound, shape)
        noise = np.random.default_rng(self.random.getrandbits(32)).standard_normal(operand.buffer.shape)
        self.operands[-1] = replace(operand, buffer=noise + 0.2 * np.sign(noise))
        return self.operands[-1]

    def load(self, axes, dtype):
        x = super().load(axes, "float64")
        is_plain = all(
            dim in axes for operand in self.operands if f"{operand.name}[" in self.lines[-1] for dim in operand.dims
        )
        return self.new(self.pick(*LOADED).format(x.text), axes) if is_plain else x

    def unary(self, axes, depth):
        return self.new(self.pick(*UNARY).format(self.real(axes, depth)), axes)

    def binary(self, axes, depth):
        first, second = self.split(axes)
        return self.new(self.pick(*BINARY).format(self.real(first, depth), self.real(second, depth - 1)), axes)

    def mask(self, axes, depth):
        return super().mask(axes, depth).replace("== ", "> 0.013 + ").replace("!= ", "< 0.013 + ")

    def reduce(self, axes, depth):
        if not (over := self.other_axis(axes, self.largest // self.count(axes))):
            return None
        x, by = self.real((*axes, over), depth), self.pick("sum", "sum", "max", "min", "prod")
        return self.new(f"ct.tanh(({'1 + 0.2 * ct.sin' * (by == 'prod')}({x})).{by}({over}) * 0.3)", axes)

    def ranked(self, axes, depth):
        over = self.other_axis(axes, self.largest // self.count(axes), plain=True)
        if not over or not all(axis in self.extents for axis in axes):
            return None
        best = f"{self.load((*axes, over), 'float64').text}.topk(3, {over}, into='J')[0]"
        return self.new(f"ct.tanh({best}).cumsum('J').sum('J')", axes)

    def cumsum(self, axes, depth):
        return self.new(self.pick(*ALONG).format(self.real(axes, depth), self.pick(*axes)), axes) if axes else None

    def dot(self, axes, depth):
        left = self.some(axes)
        right = tuple(axis for axis in axes if axis not in left or self.chance(0.15))
        if not (over := self.other_axis(axes, self.largest // max(self.count(left), self.count(right)))):
            return None
        a, b = (self.real((*side, over), depth if self.chance(0.4) else 0) for side in (left, right))
        if self.chance(0.1) and self.count([*axes, over]) <= self.largest:
            return self.new(f"ct.tanh(ct.dot({a}, {b}, over={over}, semiring='max_plus'))", axes)
        return self.new(f"ct.dot({a}, {b}, over={listed([over])})", axes)

    def gather(self, axes, depth):
        plain = [axis for axis in axes if axis not in self.derived]
        if not plain:
            return None
        along, table = self.pick(*plain), self.name("V")
        rest = tuple(axis for axis in axes if axis != along)
        if not all(axis in self.extents for axis in rest):
            return None
        self.extents[table] = self.pick(1, 5, 12)
        ids = f"{self.region}.index({along}) * 7 % 13 - 1"
        return self.new(
            f"{self.operand('read', (table, *rest), 'float64').name}[{self.region}.at({{{table}: {ids}}})]", axes
        )

    def when(self, axes, depth):
        x, name = self.real(axes, depth - 1), self.name("kept")
        self.line(f"{name} = {x}")
        self.line(f"@ct.when({self.mask((), depth)})")
        with self.suite("def _():"):
            self.line(f"nonlocal {name}")
            self.line(f"{name} = {self.pick('', f'{name} + ')}{self.real(axes, depth)}")
            self.maybe_store()
        return Value(name, axes, "float64", 1)

    def stepping(self, axes, first_lines, body):
        """A walk over an axis that `axes` lacks. `body` gets that axis."""
        free = [axis for axis in "KS" if axis not in map(self.base, axes)]
        if not free or self.walks == 2 or not all(axis in self.extents for axis in axes):
            return False
        axis, step = self.pick(*free), self.name("step")
        size = self.pick(*(n for n in self.tiles[axis] if n == 1 or n * self.count(axes) <= self.largest))
        if axis not in self.extents:
            self.new_extent(axis, size)
        size = max(size, self.extents[axis] // 9)
        for line in first_lines():
            self.line(line)
        options = self.bounds(axis) + ", reverse=True" * self.chance(0.1)
        with self.suite(f"for {step} in {self.region}.walk({{{axis}: {size}}}{options}):"):
            self.pool = [value for value in self.pool if axis not in map(self.base, value.axes)]
            self.sizes = {name: n for name, n in self.sizes.items() if self.base(name) != axis} | {axis: size}
            self.region, self.walks = step, self.walks + 1
            body(axis)
        return True

    def start(self, axes, value):
        return f"ct.full({self.region}.shape({', '.join(axes)}), {value}, ct.float64)"

    def walk(self, axes, depth):
        acc, kind = self.name("acc"), self.pick("product", "product", "sum", "max", "recurrence")

        def body(axis):
            if kind == "product":
                left = self.some(axes)
                a, b = (self.real((*x, axis), min(depth, 1)) for x in (left, [x for x in axes if x not in left]))
                return self.line(f"{acc} += ct.dot({a}, {b}, over={axis})")
            if kind == "recurrence":
                self.pool.append(Value(acc, axes, "float64", 1))
            x = f"({self.real((*axes, axis), depth)}).sum({axis}) * 0.3"
            texts = {"sum": f"{acc} + {x}", "max": f"ct.maximum({acc}, {x})", "recurrence": f"ct.sin({acc} + {x})"}
            self.line(f"{acc} = {texts[kind]}")
            return self.maybe_store()

        def first():
            return [f"{acc} = {self.start(axes, self.real(self.some(axes), 0) if self.chance(0.3) else 0.1)}"]

        return (
            self.new(f"ct.tanh({acc} * 0.2)" if self.chance(0.5) else acc, axes)
            if self.stepping(axes, first, body)
            else None
        )

    def softmax(self, axes, depth):
        """An online softmax in one of several spellings, whose maximum may or may not cancel."""
        rows, (top, total, acc) = tuple(x for x in axes if x in self.blocks), map(self.name, ("top", "total", "acc"))
        rate = self.pick("ct.exp({})", "ct.exp({})", "ct.exp2(({}) * 0.7)")

        def body(axis):
            self.plan = [self.pick("dot", "leaf")]
            scores = self.real((*rows, axis), min(depth, 1))
            if self.chance(0.6):
                scores = f"ct.where({self.mask((*rows, axis), 0)}, {scores}, -inf)"
            values = self.real((axis, *(x for x in axes if x not in rows)), 0)
            self.line(f"scores = {scores}")
            self.line(f"{top}, old = ct.maximum({top}, scores.max({axis})), {top}")
            self.line(f"weights, decay = {rate.format(f'scores - {top}')}, {rate.format(f'old - {top}')}")
            self.line(f"{total} = {total} * decay + weights.sum({axis})")
            self.line(f"{acc} = {acc} * decay + ct.dot(weights, {values}, over={axis})")

        def first():
            sink = self.chance(0.3)
            yield f"{top} = {self.start(rows, self.real(self.some(rows), 0) if sink else -1e300)}"
            yield f"{total}, {acc} = {self.start(rows, int(sink))}, {self.start(axes, 0)}"

        if not self.stepping(axes, first, body):
            return None
        safe = f"ct.where({total} == 0, 1, {total})"
        endings = [
            f"{acc} / {safe}",
            f"{acc} * (1 / {safe})",
            f"{acc} / ct.maximum({total}, 1e-30)",
            f"{acc} + {total}",
        ]
        return self.new(self.pick(*endings, f"{acc} / {safe} + ct.tanh({top} + ct.log({total}))"), axes)

    def store(self, axes, depth):
        access = self.pick("write", "write", "write", "update", "accumulate")
        axes = (self.some(axes) or axes) if access == "accumulate" else axes
        self.plan = [self.pick("walk", "softmax")] if self.indent == 2 and self.chance(0.5) else []
        x, dims, region = self.real(axes, depth), list(axes), self.region
        if access == "write" and self.chance(0.1):
            dims[0] = self.name("V")
            self.extents[dims[0]] = self.extents[axes[0]] + 2
            region += f".at({{{dims[0]}: {region}.index({axes[0]}) * 2 - 3}})"
        target = f"{self.operand(access, dims, 'float64').name}[{region}]"
        forms = {
            "write": f"= {x}",
            "accumulate": f"+= {x}",
            "update": self.pick(f"+= {x}", f"= ct.sin({target}) * {x}"),
        }
        self.line(f"{target} {forms[access]}")


def generate(seed):
    generator = Smooth(seed)
    generator.kernel()
    bound = {dim for operand in generator.operands for dim in operand.dims}
    for axis in sorted(generator.extents.keys() - bound):
        generator.operand("read", [axis], "float64")  # never loaded: it gives the axis its extent
    axes = list(generator.extents | generator.derived)
    return Case(seed, axes, generator.extents, generator.operands, generator.scalars, generator.lines, {})
