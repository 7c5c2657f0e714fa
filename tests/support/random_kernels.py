"""Writes random kernels in the public language. `generate(seed)` gives the same case each time.

A tile is made to order: given the axes that it must have, a rule is drawn, which orders its own operands. Every value
is a whole number with a known bound that its type holds exactly, so results agree exactly in any order of summing.
"""

import math

from tests.support.random_cases import Case, random_schedule
from tests.support.random_rules import MoreRules
from tests.support.random_writer import DOT_TYPES, EXACT, TYPES, WIDEST, Value, arithmetic, listed

PLANS = [["walk", "dot"], ["walk", "dot"], ["binary", "walk", "dot"], ["walk", "dot", "dot"], ["dot"], ["dot", "dot"]]
PLANS += [["walk", "dot", "where", "dot"], ["walk", "dot", "unary", "dot"]]
RULES = {
    "leaf": 2,
    "unary": 2,
    "binary": 4,
    "where": 3,
    "reduce": 4,
    "rank": 1,
    "scan": 2,
    "dot": 3,
    "gather": 1,
    "walk": 4,
    "when": 1,
    "count_in_bins": 0.6,
    **dict.fromkeys(["fold", "sort", "take", "flip", "regroup", "solve", "noise", "function", "fetch", "repeat"], 0.8),
}


class Generator(MoreRules):
    """Each rule gives a tile with exactly the axes asked for, or None where it does not apply."""

    plan = ()

    def tile(self, axes, depth):
        while True:
            if self.plan:
                rule = self.plan.pop(0)
            else:
                rule = self.random.choices(list(RULES), list(RULES.values()))[0] if depth > 0 else "leaf"
            if value := getattr(self, rule)(tuple(axes), depth - 1):
                return value

    def leaf(self, axes, depth, dtype=None):
        known = [value for value in self.pool if set(value.axes) == set(axes)]
        if known and self.chance(0.15 if dtype else 0.5):
            return self.pick(*known)
        derived = [axis for axis in axes if axis in self.derived]
        if derived and (self.chance(0.7) or any(axis not in self.extents for axis in derived)):
            return self.reshaped(axes, self.pick(*derived))
        if not axes or (len(axes) == 1 and self.chance(0.25)):
            return self.coordinate(axes)
        return self.load(axes, dtype or self.pick(*TYPES))

    def coordinate(self, axes):
        if axes:
            return self.let(f"{self.region}.index({axes[0]})", axes, "int32", self.extents[axes[0]])
        axis, number = self.pick(*(axis for axis in self.sizes if axis not in self.derived)), self.pick(-2, 0, 3)
        if self.chance(0.5):
            number, dtype = self.pick((number, "int32"), (float(number), "float32"))
            return Value(self.scalar(number), (), dtype, 3)
        text = self.pick(f"{self.region}.start", f"{self.region}.end", "ct.extent")
        return self.let(f"{text}({axis})", (), "int32", self.extents[axis])

    def load(self, axes, dtype):
        dims, shape = list(axes), [self.extents[axis] for axis in axes]
        same = [x for x in self.operands if x.access == "read" and set(x.dims) == set(dims) and x.dtype == dtype]
        if self.twist(0.08):
            dims[0] = self.pick("{} // 2", "{} + 1", "{} * 2 - 3").format(dims[0])
        operand = same[0] if same and self.chance(0.3) else self.operand("read", dims, dtype, shape=shape)
        operand.delivery = "sync" if self.twist(0.08) else None
        return self.let(f"{operand.name}[{self.region}]", axes, dtype, 3)

    def reshaped(self, axes, axis):
        base, kind, start, stop, step = self.derived[axis]
        rest = tuple(other for other in axes if other != axis)
        if kind == "stack":
            x, y = self.alike(self.leaf(rest, 0), self.leaf(rest, 0))
            return self.let(f"ct.stack([{x.text}, {y.text}], {axis})", axes, x.dtype, max(x.bound, y.bound))
        if base in rest or self.count([*rest, base]) > self.largest:
            x, y = self.alike(self.reshaped((axis,), axis), self.leaf(rest, 0), 4)
            return self.let(f"{x.text} - {y.text}", axes, x.dtype, x.bound + y.bound)
        x = y = self.leaf((*rest, base), 0)
        if kind == "concat":
            x, y = self.alike(x, self.leaf((*rest, base), 0))
        part = f"{x.text}.slice({base}, {start}, {stop}, {step})"
        text = {"rename": x.text, "slice": part, "concat": f"ct.concat([{part}, {y.text}], {base})"}[kind]
        return self.let(f"{text}.rename({{{base}: {axis}}})", axes, x.dtype, max(x.bound, y.bound))

    def alike(self, x, y, bound=WIDEST):
        dtype = self.pick(x.dtype, y.dtype)
        return self.cast(x, dtype, bound), self.cast(y, dtype, bound)

    def split(self, axes):
        """Two sets of axes that broadcast to `axes`."""
        first = self.some(axes)
        second = tuple(axis for axis in axes if axis not in first or self.chance(0.7))
        return self.pick((first, second), (axes, first), (axes, axes))

    def unary(self, axes, depth):
        x = self.tile(axes, depth)
        options = [("-{}", 1), ("abs({})", 1), ("ct.relu({})", 1), ("{} * 3", 3), ("{} - 2", 3), ("{} // 3", 1)]
        if "int" in x.dtype:
            options += [("{} << 2", 4), ("{} >> 1", 1), ("{} % 4", 3), ("{} // -2", 1)]
        else:
            options += [("ct.floor({} * 0.5)", 1), ("ct.round({} * 0.5)", 1), ("ct.exp2(ct.clip({}, 0, 2))", 4)]
        text, growth = self.pick(*options)
        x = self.cast(x, x.dtype, EXACT.get(x.dtype, 2**16) // growth)
        return self.let(text.format(x.text), axes, x.dtype, x.bound * growth)

    def binary(self, axes, depth):
        first, second = (axes, self.some(axes)) if self.plan else self.split(axes)
        x, y = self.tile(first, depth), self.tile(second, depth - 1)
        dtype = self.pick(x.dtype, y.dtype, arithmetic(x.dtype))
        sums = ["{} + {}", "{} - {}", "ct.maximum({}, {})", "ct.minimum({}, {})"]
        if "int" in dtype:
            sums += ["{} & {}", "{} | {}", "{} ^ {}", "{} // (abs({}) + 1)", "{} % (abs({}) + 1)"]
        products = ["{} * {}", "{} * {}", "{0} * {1} + {0}" if "int" in dtype else "ct.fma({0}, {1}, {0})"]
        text, limit = self.pick(*sums, *products), EXACT.get(dtype, WIDEST)
        x, y = (self.cast(z, dtype, limit // 4 if text in sums else math.isqrt(limit // 2)) for z in (x, y))
        bound = 2 * (x.bound + y.bound) if text in sums else x.bound * (y.bound + 1)
        return self.let(text.format(x.text, y.text), axes, dtype, bound)

    def mask(self, axes, depth):
        """The text of a test on some of `axes`: of indices, as a causal or windowed mask is, or of data."""
        indices = [f"{self.region}.index({axis})" for axis in axes if axis not in self.derived]
        test = self.pick("<", "<=", ">", ">=")
        if indices and self.chance(0.6):
            self.random.shuffle(indices)
            limit = self.pick("0", "5", "40", self.scalar(self.random.randint(-9, 70)))
            text = f"({indices[0]} {test} {' + '.join([*indices[1:2], limit])})"
        else:
            x = self.tile(self.some(axes), depth - 1)
            text = f"({x.text} {self.pick(test, '==', '!=')} {self.pick(0, 1, 2)})"
        if self.chance(0.25):
            return f"({text} {self.pick('&', '|', '^', '& ~')} {self.mask(axes, 0)})"
        return text

    def where(self, axes, depth):
        x = self.tile(axes, depth)
        x, y = self.alike(x, self.tile(self.some(axes), depth - 1))
        text = f"ct.where({self.mask(axes, depth)}, {x.text}, {self.pick(y.text, 0, -1)})"
        return self.let(text, axes, x.dtype, max(x.bound, y.bound))

    def reduce(self, axes, depth):
        over = ()
        for _ in range(self.pick(1, 1, 1, 2)):
            axis = self.other_axis(axes + over, self.largest // self.count(axes + over))
            over += (axis,) if axis else ()
        if not over:
            return None
        x, by = self.tile(axes + over, depth), self.pick("sum", "sum", "sum", "max", "max", "min", "prod", "any", "all")
        dtype, call = arithmetic(x.dtype), f"{by}({listed(over)})"
        if by == "sum":
            x = self.cast(x, x.dtype, WIDEST // self.count(over))
            return self.let(f"{x.text}.{call}", axes, dtype, x.bound * self.count(over))
        if by == "prod":
            return self.let(f"ct.where({x.text} > 0, -1, 1).{call}", axes, "int32", 1)
        if by in ("any", "all"):
            return self.let(f"({x.text} {'==' if by == 'any' else '!='} 3).{call}.astype(ct.int8)", axes, "int8", 1)
        text = f"{x.text}.{call}"
        if dtype == "float32" and self.chance(0.4):
            text = f"ct.where({self.mask(x.axes, 0)}, {self.cast(x, dtype).text}, {'-' * (by == 'max')}inf).{call}"
        elif not set(over) & self.derived.keys():
            return self.let(text, axes, dtype, x.bound)
        return self.finite(text, axes, dtype, x.bound)

    def finite(self, text, axes, dtype, bound):
        """A maximum or minimum that may be of nothing."""
        return self.let(f"ct.clip({text}, {-bound - 1}, {bound + 1})", axes, dtype, bound + 1)

    def rank(self, axes, depth):
        over = self.other_axis(axes, self.largest // self.count(axes), plain=True)
        if over and all(axis in self.extents for axis in axes):
            # The loaded tile says where the axis starts, which a carried one may not know.
            x, y = self.load((*axes, over), "float32"), self.cast(self.tile(self.some(axes), depth), "float32", 99)
            text = f"({y.text} * {x.text}).{self.pick('argmax', 'argmin')}({over})"
            return self.let(text, axes, "int32", self.extents[over])
        return None

    def dot(self, axes, depth):
        if self.matrix and len(axes) > 1 and not self.twist(0.1):
            left, right = axes[:-1], (*self.some([axis for axis in axes[:-1] if axis == "B"]), axes[-1])
        else:
            left = self.some(axes)
            right = tuple(axis for axis in axes if axis not in left or self.chance(0.15))
        room = self.largest // max(self.count(left), self.count(right))
        over = (self.other_axis(axes, room),)
        if not over[0]:
            return None
        if self.twist(0.15) and (second := self.other_axis(axes + over, room // self.count(over), plain=True)):
            over += (second,)
        small = self.count(axes + over) <= 2**17
        dtype = self.pick(*DOT_TYPES, *["int32", "float32", "float64"] * small)
        if self.tidy and self.chance(0.7):
            dtype = self.pick("float16", "bfloat16")
        semiring = self.pick("min_plus", "max_plus") if small and self.twist(0.15) else None
        a, b = self.factor(left + over, dtype, depth, 0.4), self.factor(over + right, dtype, depth, 0.2)
        text = f"ct.dot({a.text}, {b.text}, over={listed(over)}"
        if semiring:
            return self.finite(f"{text}, semiring={semiring!r})", axes, arithmetic(dtype), a.bound + b.bound)
        if dtype == "float32" and (not small or self.chance(0.3)):
            text += ", precision='tf32'"
        return self.let(f"{text})", axes, arithmetic(dtype), a.bound * b.bound * self.count(over))

    def factor(self, axes, dtype, depth, computed):
        x = self.tile(axes, depth) if self.plan or self.twist(computed) else self.leaf(axes, 0, dtype)
        return self.cast(x, dtype, 3 if "float8" in dtype else 15)

    def gather(self, axes, depth):
        if not axes:
            return None
        rest = tuple(axis for axis in self.some(axes) if axis in self.extents)
        ids = self.cast(self.tile([axis for axis in axes if axis not in rest], depth), self.pick("int32", "int64"), 15)
        table = self.name("V")
        self.extents[table] = self.pick(1, 5, 12)
        operand = self.operand("read", (table, *rest), self.pick(*TYPES))
        text = f"{operand.name}[{self.region}.at({{{table}: {ids.text} + 2}})]"
        return self.let(text, axes, operand.dtype, 3)

    def when(self, axes, depth):
        x = self.tile(axes, depth - 1)
        name = self.name("kept")
        self.line(f"{name} = {x.text}")
        self.line(f"@ct.when({self.mask((), depth)})")
        with self.suite("def _():"):
            self.line(f"nonlocal {name}")
            y = self.cast(self.tile(axes, depth), x.dtype)
            self.line(f"{name} = {y.text}")
            self.maybe_store()
        return Value(name, axes, x.dtype, max(x.bound, y.bound))

    def bounds(self, axis):
        extent = self.extents[axis]
        starts = [3, self.tiles[axis][0], f"block.start({self.blocks[-1]}) - 4"]
        stops = [extent // 2 + 1, f"block.end({self.blocks[0]})", f"block.end({self.blocks[-1]}) + 5"]
        text = ""
        for keyword, options, probability in ("start", starts, 0.25), ("stop", stops, 0.4):
            if self.chance(probability):
                given = self.pick(*options, None, None)
                text += f", {keyword}={given or self.scalar(self.random.randint(-1, extent + 2))}"
        return text

    def walk(self, axes, depth):
        """Carries a sum, a maximum, a sum for each lane of the walked axis, or two values that feed each other."""
        free = [axis for axis in "KS" if axis not in map(self.base, axes)]
        if not free or self.walks == 2:
            return None
        axis, dtype = self.pick(*free), "float32" if self.plan else self.pick("float32", "float32", "int32")
        size = self.pick(*self.tiles[axis])
        if axis not in self.extents:
            self.new_extent(axis, size)
        size = max(size, self.extents[axis] // 9, self.sizes.get(axis, 0) // 4)
        kind = self.pick("sum", "sum", "sum", "scaled", *[] if self.plan else ["max", "lanes", "pair"])
        lanes = (axis,) * (kind == "lanes" and self.count(axes) * size <= self.largest)
        acc, other, step = self.name("acc"), self.name("old"), self.name("step")
        if all(axis in self.extents for axis in axes) and self.chance(0.8):
            shape = f"{self.region}.shape({', '.join(axes)})" + f" | {{{axis}: {size}}}" * len(lanes)
            self.line(f"{acc} = ct.full({shape}, {self.pick(0, 0, 0, 1)}, ct.{dtype})")
        else:
            lanes = ()
            self.line(f"{acc} = {self.cast(self.leaf(axes, 0), dtype, 15).text}")
        if kind == "pair":
            self.line(f"{other} = {acc} + 1")
        options = self.bounds(axis) + ", reverse=True" * self.chance(0.15)
        options += self.until(acc, axes + lanes) if self.twist(0.2) else ""
        with self.suite(f"for {step} in {self.region}.walk({{{axis}: {size}}}{options}):"):
            self.pool = [value for value in self.pool if axis not in map(self.base, value.axes)]
            self.sizes = {name: n for name, n in self.sizes.items() if self.base(name) != axis} | {axis: size}
            self.region, self.walks = step, self.walks + 1
            bound = self.step(kind, Value(acc, axes + lanes, dtype, 16), other, depth)
            self.maybe_store()
        bound = 16 + bound * (1 + self.extents[axis] // size)
        if lanes:
            return self.let(f"{acc}.sum({axis})", axes, dtype, bound * size)
        return self.let(f"{acc} - {other}" if kind == "pair" else acc, axes, dtype, 2 * bound)

    def step(self, kind, acc, other, depth):
        """Writes a walk's body, and gives the most that it adds to the carried value."""
        axes, axis = acc.axes, list(self.sizes)[-1]
        if kind == "pair":
            self.pool += [acc, acc._replace(text=other)]
        if not self.plan and axis not in axes:
            self.plan = [self.pick("reduce", "reduce", "dot", "binary")]
        x = self.cast(self.tile(axes, depth), acc.dtype, 2**11 if axis in axes else 2**17)
        if kind == "pair":
            self.line(f"{acc.text}, {other} = {other}, ({acc.text} * 2 + {x.text}) % 17")
        elif kind == "max":
            self.line(f"{acc.text} = ct.maximum({acc.text}, {x.text})")
        elif kind == "scaled":
            sign = self.tile(self.some(axes), 1)
            self.line(f"{acc.text} = {acc.text} * ct.where({sign.text} > 0, -1, 1) + {x.text}")
        else:
            self.line(f"{acc.text} += {x.text}")
        return max(x.bound, 16)

    def maybe_store(self):
        axes = (*self.blocks, *(axis for axis in "KS" if axis in self.sizes))
        if self.twist(0.15) and self.count(axes) <= self.largest:
            self.store(axes, 1)

    def store(self, axes, depth):
        access = self.pick(*["write"] * 5, "update", "accumulate", "accumulate")
        if access == "accumulate" and not self.plan:
            axes = self.some(axes) or axes
        x = self.tile(axes if self.plan or access != "write" or self.chance(0.85) else self.some(axes), depth)
        dtype = self.pick(x.dtype, *TYPES) if access == "write" else self.pick("float32", "int32")
        x = self.cast(x, x.dtype, EXACT.get(dtype, WIDEST) if access == "write" else 255)
        dims, region = list(axes), self.region
        if access == "write" and self.chance(0.08):
            dims[0] = self.name("V")
            self.extents[dims[0]] = self.extents[axes[0]] + 2
            region += f".at({{{dims[0]}: {region}.index({axes[0]}) * 2 - 3}})"
        operand = self.operand(access, dims, dtype)
        operand.op = self.accumulation(dtype) if access == "accumulate" else "add"
        self.line(f"{operand.name}[{region}] {'=' if access == 'write' or operand.op != 'add' else '+='} {x.text}")

    def kernel(self):
        self.blocks = self.pick(("M", "N"), ("M", "N"), ("M", "N"), ("M",), ("M",), ("B", "M"), ("B", "M", "N"))
        while not self.sizes or self.count(self.blocks) > self.largest:
            self.sizes = {axis: self.pick(*self.tiles[axis]) for axis in ("D", "E", *self.blocks)}
        self.extents = {axis: self.sizes[axis] for axis in "DE"}
        for axis in self.blocks:
            self.new_extent(axis, self.sizes[axis])
        tiles = ", ".join(f"{axis}: {self.sizes[axis]}" for axis in self.blocks)
        with self.suite(f"for block in ct.blocks({{{tiles}}}):"):
            for number in range(self.pick(1, 1, 2, 2, 3)):
                axes, whole = self.blocks, self.derive("E") if self.chance(0.2) else "E"
                wanted = self.chance(0.8 if "N" not in axes else 0.2)
                if wanted and self.count([*axes, whole]) <= self.largest:
                    axes += (whole,)
                self.plan = list(self.pick(*PLANS)) if self.matrix and not number else []
                self.store(axes, self.pick(1, 2) if self.matrix and number else self.pick(2, 3, 3, 4))


def generate(seed):
    generator = Generator(seed)
    generator.kernel()
    bound = {dim for operand in generator.operands for dim in operand.dims}
    for axis in sorted(generator.extents.keys() - bound):
        generator.operand("read", [axis], "int8")  # never loaded: it gives the axis its extent
    axes = list(generator.extents | generator.derived)
    schedule = random_schedule(generator.random, generator.blocks)
    return Case(seed, axes, generator.extents, generator.operands, generator.scalars, generator.lines, schedule)
