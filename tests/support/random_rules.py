"""The rules of random kernels for scans, sorts, rearrangements, random numbers, atomics and loops that only count."""

from tests.support.random_writer import WIDEST, Value, Writer, arithmetic, listed

AFFINE = "lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1])"  # does not commute
DISTANCE = 'ct.pointwise("sad.s32 $0, $1, $2, 0;", (ct.int32, ct.int32), ct.int32)(lambda x, y: abs(x - y))'
# Each gives a whole number up to 99 of one up to 15.
ON_INTEGERS = [
    *("ct.popcount({})", "ct.clz({})", "ct.mulhi({}, 2**30)", "ct.cdiv({}, 4)", "ct.fmod({}, 4)", "ct.sign({})"),
    *("(ct.bit_reverse({}) >> 28)", "(abs({}).astype(ct.uint64) << 40 >> 39).astype(ct.int32)", DISTANCE + "({}, 2)"),
]
ON_FLOATS = [
    *("ct.trunc({} * 0.75)", "ct.copysign(3, {} + 0.5)", "ct.fmod({}, 4)", "ct.round(ct.hypot({}, 4))"),
    *("ct.round(ct.tan(ct.atan({})))", "ct.round(ct.sinh(ct.asinh({})))", "ct.round(ct.atan2({} + 0.5, -2) * 3)"),
    *("ct.round(ct.cbrt({} ** 3))", "ct.round(ct.log10(abs({}) + 1) * 5)"),
]


class MoreRules(Writer):
    """Each rule gives a tile with exactly the axes asked for, or None where it does not apply."""

    def plain(self, axes):
        """One of the axes along which the overhang comes last, if there is one."""
        return self.pick(*[axis for axis in axes if axis not in self.derived] or [None])

    def signs(self, axes, depth):
        return f"ct.where({self.tile(axes, depth - 1).text} > 0, -1, 1)"

    def summable(self, axes, over, depth):
        """A tile of a wide type whose sums along some axes are exact, and the bound of those."""
        x = self.tile(axes, depth)
        x = self.cast(x, arithmetic(x.dtype), WIDEST // self.count(over))
        return x, x.bound * self.count(over)

    def scan(self, axes, depth):
        if not axes:
            return None
        axis, kind = self.pick(*axes), self.pick("cumsum", "cumsum", "cumprod", "affine")
        along = f"{axis}, reverse={self.chance(0.4)}"
        if kind == "cumprod":
            return self.let(f"{self.signs(axes, depth)}.cumprod({along})", axes, "int32", 1)
        x, bound = self.summable(axes, (axis,), depth)
        if kind == "cumsum":
            return self.let(f"{x.text}.cumsum({along})", axes, x.dtype, bound)
        signs = f"{self.signs(self.some(axes), depth)}.astype(ct.{x.dtype})"
        return self.let(f"ct.scan({AFFINE}, ({signs}, {x.text}), {along})[1]", axes, x.dtype, bound)

    def fold(self, axes, depth):
        averages = self.chance(0.4)
        if not (axis := self.other_axis(axes, self.largest // self.count(axes), plain=averages)):
            return None
        if averages:
            x = self.cast(self.tile((*axes, axis), depth), "float32", 15)
            return self.let(f"ct.round({x.text}.mean({axis}) * 4)", axes, "float32", 60)
        x, bound = self.summable((*axes, axis), (axis,), depth)
        signs = f"{self.signs(self.some((*axes, axis)), depth)}.astype(ct.{x.dtype})"
        return self.let(f"ct.reduce({AFFINE}, ({signs}, {x.text}), {axis})[1]", axes, x.dtype, bound)

    def sort(self, axes, depth):
        if not (axis := self.plain(axes)) or self.count(axes) > 4096:
            return None
        x = self.tile(axes, depth)
        text = f"{x.text}.sort({axis}, {self.chance(0.5)}, indices={self.region}.index({axis}))"
        if self.chance(0.5):
            return self.let(f"{text}[1]", axes, "int32", self.extents[axis])
        return self.let(f"{text}[0]", axes, arithmetic(x.dtype), x.bound)

    def take(self, axes, depth):
        rest = self.some(axes)
        if not (axis := self.other_axis(rest, self.largest // self.count(rest), plain=True)):
            return None
        x = self.tile((*rest, axis), depth)
        places = self.tile([other for other in axes if other not in rest or self.chance(0.5)], depth - 1)
        places = f"{self.cast(places, self.pick('int32', 'int64'), 15).text} * {self.pick(1, 1, 7)} + 2"
        return self.let(f"{x.text}.take({axis}, {places})", axes, x.dtype, x.bound)

    def flip(self, axes, depth):
        if not axes or self.count(axes) > 4096:
            return None
        x = self.tile(axes, depth)
        return self.let(f"{x.text}.flip({self.pick(*axes)})", axes, x.dtype, x.bound)

    def regroup(self, axes, depth):
        """Sums along two axes as one, or reduces the two parts of an axis in different ways."""
        first, second = self.name("F"), self.name("F")
        if len(axes) > 1 and self.chance(0.6):
            pair = tuple(self.random.sample(axes, 2))
            (x, bound), sizes = self.summable(axes, pair, depth), ", ".join(f"{a}: {self.sizes[a]}" for a in pair)
            text = f"{x.text}.flatten({listed(pair)}, {first!r}).cumsum({first!r}).unflatten({first!r}, {{{sizes}}})"
            return self.let(text, axes, x.dtype, bound)
        axis = self.pick("D", "E")
        if axis in axes or self.count((*axes, axis)) > self.largest:
            return None
        (x, bound), size = self.summable((*axes, axis), (axis,), depth), self.sizes[axis]
        part = self.pick(*(n for n in range(1, size + 1) if size % n == 0))
        text = f"{x.text}.unflatten({axis}, { ({first: size // part, second: part}) }).max({second!r}).sum({first!r})"
        return self.let(text, axes, x.dtype, bound)

    def solve(self, axes, depth):
        """Below its diagonal, each row of the matrix has one sign, so the inverse has only signs too."""
        axis, columns = self.plain(axes), repr(self.name("C"))
        if not axis or self.sizes[axis] > 64 or self.count(axes) * self.sizes[axis] > 2**17:
            return None
        x, upper = self.cast(self.tile(axes, depth), "float32", 15), self.chance(0.3)
        rows, signs = f"{self.region}.index({axis})", self.signs((axis,), depth)
        below = f"({rows} - {rows}.rename({{{axis}: {columns}}})) * {-1 if upper else 1}"
        matrix = (
            f"ct.where({below} < 0, 5, ct.where({below} < 2, {signs}, 0)).astype(ct.{self.pick('float32', 'float16')})"
        )
        options = f"upper={upper}, unit_diagonal={self.chance(0.5)}"
        text = f"ct.round(ct.solve_triangular({matrix}, {x.text}, {axis}, {columns}, {options}))"
        return self.let(text, axes, "float32", 15 * self.sizes[axis])

    def noise(self, axes, depth):
        if self.derived.keys() & set(axes) or self.chance(0.2):
            index = self.cast(self.tile(axes, depth), self.pick("int32", "int64")).text
        else:
            terms = [f"{self.region}.index({axis}) * {self.pick(1, 1, 1, 4, 1000, 999)}" for axis in axes]
            index = " + ".join([*terms, str(self.pick(0, 0, 2, self.scalar(self.pick(-5, 2**33))))])
        arguments = f"({self.scalar(self.pick(0, 7, 2**40))}, {index})"
        text = self.pick("(ct.random_bits{} >> 28)", "ct.floor(ct.rand{} * 16)", "(ct.randn{} > 0)").format(arguments)
        return self.let(f"{text}.astype(ct.int32)", axes, "int32", 15)

    def function(self, axes, depth):
        dtype, text = self.pick(("int32", self.pick(*ON_INTEGERS)), ("float32", self.pick(*ON_FLOATS)))
        return self.let(text.replace("{}", self.cast(self.tile(axes, depth), dtype, 15).text), axes, dtype, 99)

    def accumulation(self, dtype):
        return self.pick("add", "add", "add", "max", "min", *("and", "or", "xor") * (dtype == "int32"))

    def fetch(self, axes, depth):
        """Each element is updated once, so its old value is known."""
        if self.walks or self.derived.keys() & set(axes) or not set(self.blocks) <= set(axes):
            return None
        dtype = self.pick("float32", "int32")
        x, operand = self.cast(self.tile(self.some(axes), depth), dtype, 255), self.operand("accumulate", axes, dtype)
        operand.op = self.accumulation(dtype)
        return self.let(f"{operand.name}.fetch_{operand.op}({self.region}, {x.text})", axes, dtype, 3)

    def count_in_bins(self, axes, depth):
        """Leaves the tile as it is."""
        bins, x = self.name("V"), self.cast(self.tile(axes, depth), "int32", 15)
        self.extents[bins] = self.pick(1, 12, 300)
        operand = self.operand("accumulate", (bins,), "int32")
        operand.op = self.accumulation("int32")
        self.line(f"{operand.name}.fetch_{operand.op}({self.region}.at({{{bins}: {x.text} + 2}}), {x.text} * 3)")
        return x

    def until(self, carried, axes):
        test = f"({carried} > {self.pick(0, 2, 9)})"
        return f", until=lambda: {test}.any({listed(axes)})" if axes else f", until=lambda: {test}"

    def repeat(self, axes, depth):
        if self.walks == 2:
            return None
        acc, counter = self.name("acc"), self.name("i")
        self.line(f"{acc} = {self.cast(self.leaf(axes, 0), 'int32', 15).text}")
        bounds = self.pick("3", self.scalar(self.pick(0, 1, 4)), f"{self.scalar(7)}, -2, -3")
        with self.suite(f"for {counter} in ct.range({bounds}{self.until(acc, axes) * self.chance(0.5)}):"):
            self.walks = 2
            self.pool += [Value(acc, axes, "int32", 16), Value(counter, (), "int32", 7)]
            x = self.cast(self.tile(self.some(axes), depth), "int32", 255)
            self.line(f"{acc} = ({acc} * 2 + {x.text} + {counter}) % 17")
        return self.let(acc, axes, "int32", 16)
