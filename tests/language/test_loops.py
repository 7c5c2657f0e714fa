"""A traced loop gives what Python would, or is refused. Each program here runs both ways, for 0 to 3 trips."""

# ruff: noqa: B023 (a function under ct.when runs at once)

import collections
import dataclasses
import functools
import itertools
import random
import types

import numpy as np
import pytest

import cutile as ct

K, R = ct.axes("K R")
Pair = collections.namedtuple("Pair", "low high")
GLOBAL = None


def traced(program, xs):
    """Runs `program(steps, a, b)`, where `steps()` is a walk and `steps.x(step)` loads a step's number."""

    @ct.kernel(data=ct.read(K), seeds=ct.read(R), out=ct.write())
    def kernel(data, seeds, out):
        for block in ct.blocks({}):
            steps = Source(lambda: block.walk({K: 1}), lambda step: data[step], run_when=ct.when)
            out[block] = program(steps, seeds[block.at({R: 0})], seeds[block.at({R: 1})])

    out = np.zeros((), np.int32)
    kernel(np.array(xs, np.int32), np.array([2, 3], np.int32), out)
    return int(out)


def plain(program, xs):
    def when(condition):
        return lambda body: body() if condition else None

    with np.errstate(over="ignore"):
        return int(program(Source(lambda: xs, np.int32, run_when=when), np.int32(2), np.int32(3)))


class Source:
    def __init__(self, steps, x, run_when):
        self.steps, self.x, self.when = steps, x, run_when

    def __call__(self):
        return self.steps()


CARRIED, REFUSED = [], []


def carried(program):
    CARRIED.append(pytest.param(program, id=program.__name__))


def refused(message):
    return lambda program: REFUSED.append(pytest.param(program, message, id=program.__name__))


@carried
def swap(steps, a, b):
    for _ in steps():
        a, b = b, a
    return 10 * a + b


@carried
def two_names_for_one_tile(steps, a, b):
    b = c = a
    for step in steps():
        a, b = b + steps.x(step), a * c
    return a + 100 * b + 10000 * c


@carried
def delay_line(steps, a, b):
    c = a + b
    for step in steps():
        a, b, c = steps.x(step), a, b
    return a + 100 * b + 10000 * c


@carried
def python_numbers(steps, a, b):
    total, count, previous = 0, 1, 0
    for step in steps():
        previous = total
        total += steps.x(step) * count
        count += 2
        a = 7
    return total + 100 * count + 1000 * previous + 100000 * a


@carried
def containers_changed_in_place(steps, a, b):
    items, table, space, queue = [a, a], {"b": b}, types.SimpleNamespace(v=[b]), collections.deque([a, b])
    alias = items
    for step in steps():
        items[0] += table["b"]
        table["b"] = alias[0] * steps.x(step)
        space.v[0] -= items[1] + queue[0]
        queue.rotate()
    return items[0] + 7 * table["b"] + 11 * space.v[0] + 13 * queue[0]


@carried
def containers_rebuilt(steps, a, b):
    items, pair, nested = [a, b], Pair(a, b), {"t": (a, (b, 1))}
    for step in steps():
        x = steps.x(step)
        items = [item * 2 + x for item in reversed(items)]
        pair = Pair(pair.high + x, pair.low)
        nested = {"t": (nested["t"][1][0], (nested["t"][0] + x, 1))}
    return items[0] + 5 * items[1] + 17 * pair.low + 19 * pair.high + 23 * nested["t"][0]


@carried
def lists_swapped(steps, a, b):
    this, that = [a], [b]
    for step in steps():
        that[0] = this[0] * 2 + steps.x(step)
        this, that = that, this
    return this[0] + 1000 * that[0]


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    value: object


@carried
def frozen_record(steps, a, b):
    state = Record(a)
    for step in steps():
        state = Record(state.value * b + steps.x(step))
    return state.value


@carried
def cell_set_by_a_helper(steps, a, b):
    def add(x):
        nonlocal a
        a = a * 2 + x

    for step in steps():
        add(steps.x(step))
    return a


@carried
def cell_of_a_finished_function(steps, a, b):
    def counter(total):
        def add(x):
            nonlocal total
            total = total * 2 + x
            return total

        return add

    add = counter(a)
    for step in steps():
        b += add(steps.x(step))
    return add(b)


@carried
def global_and_class_attribute(steps, a, b):
    global GLOBAL

    class Holder:
        value = b

    GLOBAL = a
    for step in steps():
        GLOBAL, Holder.value = Holder.value + steps.x(step), GLOBAL * 2
    return GLOBAL + 100 * Holder.value


@carried
def loop_in_a_helper(steps, a, b):
    def fold(total, combine):
        for step in steps():
            total = combine(total, steps.x(step))
        return total

    def combine(total, x):
        nonlocal b
        b += 1
        return total * b + x

    return sum([fold(seed, combine) for seed in (a, b)]) + b


@carried
def loop_in_a_generator(steps, a, b):
    def running(total):
        for step in steps():
            total += steps.x(step)
            yield total

    def delegating():
        yield from running(b)

    for _ in range(20):  # enough for the interpreter to specialise the inner loop
        for total in delegating():
            a = a * 2 + total
    return a


@carried
def nested_and_consecutive(steps, a, b):
    for step in steps():
        x = steps.x(step)
        for inner in steps():
            a, b = b + x, a + steps.x(inner)
    for step in steps():
        x = steps.x(step)
        a = a * 2 + x
    return a + 1000 * b


@carried
def python_control_flow(steps, a, b):
    name = "unused"
    for step in steps():
        for name in ("skip", "add"):
            if name == "skip":
                continue
            a += steps.x(step)
        continue
    else:
        a += b
    return a


@carried
def branches(steps, a, b):
    items, count = [a], 0
    for step in steps():

        @steps.when(steps.x(step) > 5)
        def _():
            nonlocal a, b, count
            a, b = b * 2, a
            items[0] += a
            count += 1

    return a + 10 * b + 100 * items[0] + 10000 * count


@carried
def tile_in_a_partial(steps, a, b):
    hidden = functools.partial(lambda x: x, x=a)
    for _ in steps():
        b += hidden()
        hidden.keywords["x"] = b
    return b


@refused("left early")
def break_(steps, a, b):
    for step in steps():
        a += steps.x(step)
        break
    return b


@refused("left early")
def return_(steps, a, b):
    for _ in steps():
        return a


@refused("enumerate, zip")
def enumerate_(steps, a, b):
    for i, _ in enumerate(steps()):
        a += i
    return a


@refused("enumerate, zip")
def zip_(steps, a, b):
    for _ in zip(steps(), range(2), strict=False):
        a += b
    return a


@refused("comprehensions")
def comprehension(steps, a, b):
    return len([1 for _ in steps()])


@refused("comprehensions")
def generator_expression(steps, a, b):
    return sum(steps.x(step) for step in steps())


@refused("a second step would differ")
def enumerate_of_a_generator(steps, a, b):
    def generator():
        yield from steps()

    for i, _ in enumerate(generator()):
        a += i
    return a


@refused("items is resized")
def append(steps, a, b):
    items = []
    for _ in steps():
        items.append(a)
    return len(items)


@refused("x is set in the walk")
def first_bound_in_the_loop(steps, a, b):
    for step in steps():
        x = steps.x(step)
    return x + 1


@refused("name is set in the walk")
def changed_string(steps, a, b):
    name = "a"
    for _ in steps():
        name = "b"
    return {"a": a, "b": b}[name]


@refused("changes best")
def none_as_a_first_value(steps, a, b):
    best = None
    for step in steps():
        best = steps.x(step) if best is None else best + steps.x(step)
        a += best
    return a


@refused("changes first")
def flag(steps, a, b):
    first = True
    for _ in steps():
        a = a + 1 if first else a * 2
        first = False
    return a


@refused("a second step would differ")
def hidden_counter(steps, a, b):
    counter = itertools.count()
    for _ in steps():
        a += next(counter)
    return a


@refused("a is i32 before this walk, and f32 after")
def integer_becomes_float(steps, a, b):
    for _ in steps():
        a = a / 2
    return a


@pytest.mark.parametrize("program", CARRIED)
def test_carries_as_python_does(program):
    for trips in range(4):
        xs = [7, 4, 9][:trips]
        assert traced(program, xs) == plain(program, xs)


@pytest.mark.parametrize(("program", "message"), REFUSED)
def test_refuses_at_the_users_line(program, message):
    with pytest.raises(ct.TileError, match=message) as caught:
        traced(program, [7, 4])
    assert caught.value.location.file == __file__
    assert 0 < caught.value.location.line - program.__code__.co_firstlineno < 8


PLACES = ["a", "b", "n", "items[0]", "items[1]", "table['k']", "space.v", "alias[0]"]
STATEMENTS = [
    "{0} = {1}",
    "{0} = {1} * 3 + {2}",
    "{0} += {x}",
    "{0}, {1} = {1}, {0}",
    "{0} = 4",
    "{0} = pair[0] - pair[1]",
    "pair = ({0}, pair[0])",
    "bump({0})",
    "fresh = {0} + {x}; {1} = fresh",
    "items.reverse()",
    "items = [{0}, {1}]",
    "alias, items = items, alias",
    "table = {{'k': {0}}}",
    "space = types.SimpleNamespace(v={0})",
]


def random_body(rng, depth, x):
    lines = []
    for _ in range(rng.randint(1, 4)):
        choice = rng.random()
        if depth < 2 and choice < 0.2:
            lines.append(f"for step{depth} in steps():")
            lines += ["    " + line for line in random_body(rng, depth + 1, f"steps.x(step{depth})")]
        elif depth < 2 and choice < 0.3:
            lines += [f"@steps.when({x} > 5)", "def _():", "    nonlocal a, b, n, items, alias, table, space, pair"]
            lines += ["    " + line for line in random_body(rng, 2, x)]
        else:
            lines.append(rng.choice(STATEMENTS).format(*rng.choices(PLACES, k=3), x=x))
    return lines


def random_program(rng):
    lines = [
        "n, items, table, space, pair = 1, [a, b], {'k': a}, types.SimpleNamespace(v=b), (b, a)",
        f"alias = {rng.choice(['items', '[b, a]'])}",
        "def bump(x):",
        "    nonlocal b",
        "    b = b * 2 + x",
        "for step in steps():",
        *("    " + line for line in random_body(rng, 0, "steps.x(step)")),
        "return pair[0] + " + " + ".join(f"{place} * {7**i}" for i, place in enumerate(PLACES)),
    ]
    source = "def program(steps, a, b):\n" + "\n".join("    " + line for line in lines)
    namespace = {"types": types}
    exec(source, namespace)
    return namespace["program"], source


def test_random_programs_agree_with_python_or_are_refused():
    rng, agreed = random.Random(0), 0
    for _ in range(100):
        program, source = random_program(rng)
        try:
            results = [traced(program, [7, 4, 9][:trips]) for trips in range(4)]
        except ct.TileError:
            assert "alias = items" in source, source  # rebinding one of two names for a list is the only excuse
            continue
        assert results == [np.int64(plain(program, [7, 4, 9][:trips])).astype(np.int32) for trips in range(4)], source
        agreed += 1
    assert agreed > 70


def test_only_what_changes_is_carried_and_keeps_its_name():
    @ct.kernel(x=ct.read(K), out=ct.write())
    def kernel(x, out, scale):
        for block in ct.blocks({}):
            total, same = 0.0, scale * 2
            for step in block.walk({K: 4}):
                total += x[step].sum(K) * same
                same = same
            out[block] = total

    (line,) = [line for line in str(kernel.trace(np.ones(6, "f"), np.ones((), "f"), 1.0)).split("\n") if "walk" in line]
    assert line.strip().startswith("total = tile.walk (block, ")


def test_a_carried_value_grows_to_the_shape_and_float_type_that_it_gets():
    @ct.kernel(x=ct.read(R, K), out=ct.write())
    def kernel(x, out):
        for block in ct.blocks({}):
            rows = block.within(R, 0, 2)
            total = ct.full({}, 1, ct.bfloat16)
            for step in rows.walk({K: 2}):
                total = total + x[step].sum(K)
            out[block] = total.min(R)

    out = np.zeros((), "f")
    kernel(np.array([[1000, 1, 1], [2000, 1, 1], [0, 0, 0]], "f"), out)
    assert out == 1003


SLOW, FAST = Record(1), Record(2)


def test_rebinding_a_name_leaves_shared_objects_alone():
    def program(steps, a, b):
        settings = SLOW
        for _ in steps():
            settings = FAST
            a *= settings.value
        return a

    assert traced(program, [0, 0]) == 8
    assert (SLOW.value, FAST.value) == (1, 2)


def test_carried_lanes_have_no_absolute_index():
    @ct.kernel(x=ct.read(K), out=ct.write())
    def kernel(x, out):
        for block in ct.blocks({}):
            best = ct.zeros({K: 4})
            for step in block.walk({K: 4}):
                best = ct.maximum(best, x[step])
                out[block] = best.argmax(K)

    with pytest.raises(ct.TileError, match="no one absolute index"):
        kernel(np.ones(8, "f"), np.zeros((), np.int32))


def test_blocks_pass_nothing_on():
    @ct.kernel(out=ct.write(K))
    def kernel(out, scale):
        for block in ct.blocks({K: 4}):
            scale = scale * 2
            out[block] = scale

    with pytest.raises(ct.TileError, match="scale is read and rebound"):
        kernel(np.zeros(8, "f"), 1.0)
