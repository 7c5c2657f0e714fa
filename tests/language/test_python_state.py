"""Python state is carried as Python would carry it, or is refused, and the tracer leaves all other state alone."""

# ruff: noqa: B023 (these functions are called at once)

import bdb
import functools
import gc
import io
import pdb
import signal
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import cutile as ct

B, K = ct.axes("B K")

PRELUDE = """
import argparse, array, collections, contextlib, contextvars, copy, dataclasses, decimal, enum, fractions, functools
import heapq, io, itertools, json, logging, math, operator, os, pathlib, queue, random, re, sys, threading, types
import warnings, weakref
import numpy as np

class Plain:
    n = 0

class Slotted:
    __slots__ = ("n",)

class Hidden:
    _n = 0
    n = property(lambda self: self._n, lambda self, n: setattr(self, "_n", n))

class Stored:
    def __init__(self): self.values = {}
    def __get__(self, owner, kind): return self.values.get(id(owner), 0)
    def __set__(self, owner, value): self.values[id(owner)] = value

class Forwarding:
    def __init__(self): vars(self)["entries"] = {"n": 0}
    def __getattr__(self, name): return self.entries[name]
    def __setattr__(self, name, value): self.entries[name] = value

class Dotted(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__

class Keyed:
    __getitem__, __setitem__ = object.__getattribute__, object.__setattr__

@dataclasses.dataclass
class Record:
    n: int = 0

def made(kind, **attributes):
    thing = kind()
    for name, value in attributes.items(): setattr(thing, name, value)
    return thing

def counter():
    n = 0
    def bump(by):
        nonlocal n
        n += by
        return n
    return bump
"""

# What makes `s`, a statement for each step, in which `x` is the step's number, and an expression for afterwards.
CARRIED = [
    *(
        (f"s = {thing}", "s.n += 1; t += x * s.n", "s.n")
        for thing in (
            *("made(Plain, n=0)", "made(Slotted, n=0)", "made(Hidden, n=0)", "Forwarding()", "Record()"),
            *("types.SimpleNamespace(n=0)", "argparse.Namespace(n=0)", "type('C', (), {'n': 0})"),
            *("made(Exception, n=0)", "made(lambda: lambda: 0, n=0)", "made(threading.local, n=0)"),
            *("made(type('C', (), {'n': Stored()}), n=0)", "Dotted(n=0)"),
        )
    ),
    *(
        (f"s = {thing}", "s[0] += x; t += s[0]", "s[0]")
        for thing in (
            *("[0]", "{0: 0}", "collections.deque([0])", "collections.OrderedDict({0: 0})", "[0] * 2000"),
            *("collections.defaultdict(int, {0: 0})", "collections.Counter({0: 0})", "collections.UserDict({0: 0})"),
            *("collections.UserList([0])", "collections.ChainMap({0: 0})", "dict.fromkeys(range(2000), 0)"),
        )
    ),
    ("s = Record()", "setattr(s, 'n', getattr(s, 'n') + x)", "s.n"),
    ("s = made(Keyed, n=0)", "s['n'] += x", "s.n"),
    ("s = {'a': 0, 'b': 1}", "s['b'] = s.pop('b') + x", "[*s.values()][1]"),
    ("s = Record()", "vars(s)['n'] += 1; s.n *= 2", "s.n"),
    ("s = Record()", "object.__setattr__(s, 'n', s.n + 1)", "s.n"),
    ("s = Record()", "s.__dict__.update(n=s.n + x)", "s.n"),
    ("s = Record((0, 1))", "s.n = (s.n[1], s.n[0] + x)", "s.n[0]"),
    ("s = [Record()]", "for each in s: each.n += x", "s[0].n"),
    ("s = {'a': {'b': [0]}}", "s.get('a')['b'][-1] += 1; s['a']['b'][0] *= 2", "s['a']['b'][0]"),
    ("s = [0]", "operator.setitem(s, 0, s[0] + 1)", "sum(s)"),
    ("s = [1, 2]", "s[:] = s[1], s[0] + x", "s[0]"),
    ("s = [1, 2, 3]", "s.reverse(); t += s[0]", "s[0]"),
    ("s = collections.deque([1, 2, 3])", "s.rotate(); t += s[0] * x", "s[0]"),
    ("s = counter()", "t += s(x)", "s(0)"),
    ("s = functools.partial(counter(), 1)", "s()", "s()"),
    ("s = functools.partial(lambda c: c.__setitem__(0, c[0] + 1) or c[0], [0])", "s()", "s()"),
    ("s = contextvars.ContextVar('s'); s.set(0)", "s.set(s.get() + 1)", "s.get()"),
    ("globals()['n'] = 0", "globals()['n'] += 1", "n"),
    ("globals()['n'] = 0", "exec('n += 1', globals())", "n"),
    ("s = {Plain(): 0}; [*s][0].n = 0", "[*s][0].n += 1", "[*s][0].n"),
    ("s = {made(Plain, n=0)}", "[*s][0].n += 1", "[*s][0].n"),
    ("v = [0]; s = argparse.Namespace(v=v)", "s.v[0] += x; v[0] += 1", "v[0]"),
    ("s = functools.cache(Record)", "s().n += 1", "s().n"),
    ("s = type('C', (), {'__call__': lambda self, f=counter(): f(1)})()", "s()", "s()"),
    # These keep no state, or none that shows.
    ("s = np.arange(4)", "t += x * int(s[2] + s.sum() + np.max(s))", "0"),
    ("s = 0", "t += x * int(np.finfo(np.float16).bits + np.isclose(1, 1))", "int(np.finfo(np.float16).bits)"),
    ("s = functools.cache(lambda n: np.arange(n))", "t += x * int(s(4)[3])", "int(s(4)[2])"),
    ("s = functools.singledispatch(lambda v: 2)", "t += x * s(1)", "s(1)"),
    ("s = 0", "t += x * int(re.sub('only-here', '', '3'))", "int(re.sub('only-here', '', '3'))"),
    ("s = 0", "t += x * int(os.environ.get('CUTILE_UNSET', 3)) * json.loads('[2]')[0]", "0"),
    ("s = pathlib.Path('a/b')", "t += x * len(str(s))", "0"),
    ("s = threading.Lock()", "with s: t += x", "0"),
    ("s = io.StringIO('3')", "s.seek(0); t += x * int(s.read())", "0"),
    ("s = random.Random()", "s.seed(1); t += x * s.randrange(9)", "0"),
    ("s = 0", "t += x * int(np.random.default_rng(0).integers(9))", "0"),
    ("s = [2, 3]", "for i, n in enumerate(sorted(s)): t += x * i * n", "0"),
    ("s = Record(2)", "t += x * len(f'{s}')", "0"),
    ("s = Record(2)", "t += x * copy.deepcopy(s).n", "0"),
    ("s = 0", "import colorsys; t += x * int(colorsys.ONE_THIRD * 3)", "0"),
    ("s = logging.getLogger('test')", "s.warning('%s', x); print(x); sys.stderr.write('.'); t += x", "0"),
    ("s = 0", "u = {1}; u.add(2); v = np.zeros(2); v[0] = len(u); t += x * int(v[0])", "0"),
]

# Only for state from outside the kernel.
CARRIED_OUTSIDE = [
    ("s = {'a': 0, 'b': 1}", "s['a'] = s.pop('a') + x", "s['a']"),
    ("s = Record(); r = weakref.ref(s)", "r().n += 1", "s.n"),
    ("s = types.ModuleType('m'); s.n = 0", "s.n += 1", "s.n"),
    ("s = type('C', (), {'p': functools.cached_property(lambda _: 3)})()", "t += x * s.p", "s.p"),
    ("c = {}\ndef s(k):\n if k not in c: c[k] = k + 1\n return c[k]", "t += x * s(2)", "s(2)"),
    ("c = None\ndef s():\n global c\n if c is None: c = [3]\n return c", "t += x * s()[0]", "s()[0]"),
]

REFUSED = [
    ("s = itertools.count()", "next(s)", "next(s)"),
    ("s = iter([1, 1, 1, 2, 2, 2, 2])", "t += x * next(s)", "0"),
    ("s = (n // 3 for n in range(9))", "t += x * next(s)", "0"),
    ("s = itertools.cycle([1, 1, 1, 2]).__next__", "t += x * s()", "0"),
    ("s = functools.partial(next, iter([1, 1, 1, 2, 2, 2, 2]))", "t += x * s()", "0"),
    ("s = iter([1, 1, 1, 2, 2, 2, 2])", "for n, _ in zip(s, [0]): t += x * n", "0"),
    ("s = io.StringIO('1112222')", "t += x * int(s.read(1))", "0"),
    ("s = io.StringIO()", "s.write('a')", "len(s.getvalue())"),
    ("s = random.Random(0)", "t += x * (s.random() < 0.99)", "0"),
    ("s = np.random.default_rng(0)", "t += x * int(s.random() < 0.99)", "0"),
    ("s = 0", "t += x * (random.random() < 0.999)", "0"),
    ("s = 0", "t += x * (os.urandom(1) > b'')", "0"),
    ("s = []", "s.append(1)", "len(s)"),
    ("s = []", "heapq.heappush(s, 1)", "len(s)"),
    ("s = []", "list(map(s.append, [1]))", "len(s)"),
    ("s = [1] * 9", "t += s.pop()", "0"),
    ("s = set()", "s.add(1)", "len(s)"),
    ("s = set()", "t += 1 in s; s.add(1)", "0"),
    ("s = {}", "s['ran'] = 1", "len(s)"),
    ("s = {}", "s['ran'] = 1", "int('ran' in s)"),
    ("s = {}", "s[len(s)] = 1", "0"),
    ("s = {}", "t += s.setdefault('a', x)", "0"),
    ("s = {'a': 1}", "t += s.pop('a', 0)", "0"),
    ("s = collections.defaultdict(int)", "s['a'] += 1", "s['a']"),
    ("s = collections.defaultdict(int)", "s['a']", "len(s)"),
    ("s = Record(slice(0, 1))", "s.n = slice(0, s.n.stop + 1)", "s.n.stop"),
    ("s = queue.Queue()", "s.put(1)", "s.qsize()"),
    ("s = queue.SimpleQueue()", "s.put(1)", "s.qsize()"),
    ("s = Plain()", "s.n += 1", "s.n"),
    ("s = Record('a')", "s.n += 'a'", "len(s.n)"),
    ("s = Record('a')", "s.n = 'bb'", "len(s.n)"),
    ("s = Record(True)", "t += x * s.n; s.n = False", "0"),
    ("c = {}; s = lambda n: (v := c.get(0, 0), n and c.update({0: v + n}))[0]", "s(1)", "s(0)"),
    ("s = io.StringIO('12')", "s.seek(1)", "int(s.read())"),
    ("s = Record(None)", "s.n = 1", "int(s.n is None)"),
    ("s = Record(decimal.Decimal(0))", "s.n += 1; t += x * (s.n > 3)", "0"),
    ("s = Record(fractions.Fraction(0))", "s.n += 1; t += x * (s.n > 3)", "0"),
    ("s = bytearray(1)", "s[0] += 1", "s[0]"),
    ("s = array.array('i', [0])", "s[0] += 1", "s[0]"),
    ("s = np.zeros(1, int)", "s[0] += 1", "int(s[0])"),
    ("s = np.zeros(1, int)", "np.add(s, 1, s)", "int(s[0])"),
    ("s = np.zeros(1, int)", "np.copyto(s[:1], 1)", "int(s[0])"),
    ("s = np.zeros(1, int)", "s.flat[0] += 1", "int(s[0])"),
    ("s = np.zeros(2**18, int)", "v = s[:1]; v += 1", "int(s[0])"),
    ("s = np.zeros(2**18, int)", "np.add(s, 1, out=s)", "int(s[0])"),
    ("s = Record()", "t += x * {0: 5}.get(s.n, 1); s.n += 1", "0"),
    ("s = Record()", "t += x * (s.n % 2 in {0}); s.n += 1", "0"),
    ("s = Record()", "t += x * {'w0': 5}.get(f'w{s.n}', 1); s.n += 1", "0"),
    ("s = Record()", "t += x * {'w0': 5}.get('w%s' % (s.n + 1), 1); s.n += 1", "0"),
    ("s = Record()", "t += x * len('{}'.format(s.n)); s.n += 1", "0"),
    ("s = Record()", "t += x * [1, 2, 3, 4, 5][s.n]; s.n += 1", "0"),
    ("s = Record()", "t += x * int(np.arange(5)[s.n]); s.n += 1", "0"),
    ("s = Record()", "t += x * (type(s.n) is int); s.n += 1", "0"),
    ("s = Record()", "s.n = x if isinstance(s.n, int) else s.n * x", "s.n"),
    ("s = Record()", "s.n += 1", "len(str(s.n))"),
    ("s = Record()", "s.n += 1", "{2: 1}.get(s.n, 0)"),
    ("s = Record(); f = functools.cache(lambda n: n)", "t += f(s.n); s.n += 1", "0"),
]
REFUSED_OUTSIDE = [
    ("s = dict(a=1, b=2, c=3)", "k = next(iter(s)); s[k] = s.pop(k)", "next(iter(s.values()))"),
    ("s = collections.Counter(a=1)", "s.update('a')", "s['a']"),
    ("c = None\ndef s():\n global c\n if c is None: c = [0]\n return c", "s()[0] += 1", "s()[0]"),
]

PROGRAM = """
def program(steps, load, when):
    {}
    t = 0
    for step in steps():
        x = load(step)
        {}
    return t * 1000 + {}
"""


def program_of(setup, statement, result, where):
    """Each has state of its own. The source of none is in a file."""
    scope = {}
    if where == "in a branch":
        statement = f"@when(x > 2)\n        def _():\n            nonlocal t\n            {statement}"
    outside, inside = ("", setup) if where == "in the kernel" else (setup, "")
    exec(PRELUDE + outside + PROGRAM.format(inside, statement, result), scope)
    return scope["program"]


def kernel_of(program, blocks=1):
    @ct.kernel(data=ct.read(K), out=ct.write(B))
    def kernel(data, out):
        for block in ct.blocks({B: 1} if blocks > 1 else {}):
            out[block] = program(lambda: block.walk({K: 1}), lambda step: data[step].sum(K), ct.when)

    return kernel


def traced(program, xs=(3, 1, 4), blocks=1):
    kernel_of(program, blocks)(np.array(xs, np.int32), out := np.zeros(blocks, np.int32))
    return int(out[-1])


def plain(program, xs=(3, 1, 4)):
    return program(lambda: xs, int, lambda condition: lambda body: body() if condition else None)


def cases(anywhere, outside):
    return [
        pytest.param((*case, where), id=f"{where}: {'; '.join(case)}")
        for where, table in [("outside", anywhere + outside), ("in the kernel", anywhere)]
        for case in table
    ]


@pytest.mark.parametrize("case", cases(CARRIED, CARRIED_OUTSIDE))
def test_is_carried(case):
    for xs in ([3, 1, 4, 1, 5], []):
        blocks = 2 if case[-1] == "in the kernel" else 1  # which must then pass nothing on
        assert traced(program_of(*case), xs, blocks) == plain(program_of(*case), xs)


@pytest.mark.parametrize("case", cases(REFUSED, REFUSED_OUTSIDE))
def test_is_refused(case):
    plain(program_of(*case))  # which shows that the program itself is sound
    with pytest.raises(ct.TileError):
        traced(program_of(*case))


@pytest.mark.parametrize("case", CARRIED + CARRIED_OUTSIDE + REFUSED + REFUSED_OUTSIDE, ids="; ".join)
def test_a_branch_agrees_with_python_or_is_refused(case):
    try:
        result = traced(program_of(*case, "in a branch"), [1, 3, 4, 1, 5])
    except ct.TileError:
        assert case not in CARRIED
    else:
        assert result == plain(program_of(*case, "in a branch"), [1, 3, 4, 1, 5])


def test_an_iterator_around_a_walk_in_a_generator_is_refused():
    def program(steps, load, when):
        def numbers():
            for step in steps():
                yield load(step)

        total = 0
        for x, weight in zip(numbers(), [1, 1, 1, 1, 1, 2], strict=False):
            total += x * weight
        return total

    with pytest.raises(ct.TileError, match="changes a zip"):
        traced(program)


def test_an_iterator_may_serve_one_block_but_not_several():
    numbers = iter(range(1, 9))

    @ct.kernel(out=ct.write(K))
    def fill(out):
        for block in ct.blocks({K: 4}):
            out[block] = next(numbers)

    for expected in (1, 2):
        fill(out := np.zeros(4, np.int32))
        assert (out == expected).all()
    with pytest.raises(ct.TileError, match="changes numbers"):
        fill(np.zeros(5, np.int32))


def test_a_refusal_cannot_be_caught_and_leaves_no_tile_behind():
    state = types.SimpleNamespace(count=0, name="a")

    def program(steps, load, when):
        for _ in steps():
            state.count += 1
            state.name = "b"
        try:
            return len(state.name)
        except Exception:
            return 0

    with pytest.raises(ct.TileError, match=r"state\.name is set in the walk") as caught:
        traced(program)
    assert caught.value.location.line == program.__code__.co_firstlineno + 5
    assert (state.count, state.name) == (0, "b")


def in_another_thread(function):
    """Native code that runs `function` in a second thread and waits for it, of which the tracer sees only a lock."""
    asked, done = threading.Lock(), threading.Lock()
    asked.acquire(), done.acquire()

    def serve():
        while asked.acquire():
            function()
            done.release()

    threading.Thread(target=serve, daemon=True).start()
    return lambda: (asked.release(), done.acquire())


def test_what_another_thread_changes_is_left_alone():
    server, table, log, requests = types.SimpleNamespace(eps=2, requests=0), {"eps": 3, "requests": 0}, [], 0

    def count():
        nonlocal requests
        requests, server.requests, table["requests"] = requests + 1, server.requests + 1, table["requests"] + 1
        log.append(0)

    def program(steps, load, when):
        total, same, items = 0, server, table
        server.requests = server.requests  # the kernel assigns it, but not in the walk
        for step in steps():
            interrupt()
            total += load(step) * same.eps * items["eps"] * (requests >= 0) * (min(items.values()) >= 0)

            @when(total > 0)
            def _():
                interrupt()

        return total

    interrupt = in_another_thread(count)
    assert traced(program) == 48
    assert [(type(x), x) for x in (requests, server.requests, table["requests"])] == [(int, len(log))] * 3


def test_a_shared_cell_loses_no_update():
    count, made, stop = 0, [0], threading.Event()

    def increment():
        nonlocal count
        while not stop.is_set():
            count += 1
            made[0] += 1

    def program(steps, load, when):
        total = 0
        for step in steps():
            total += load(step) * (count >= 0)
        return total

    interval, thread = sys.getswitchinterval(), threading.Thread(target=increment)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        assert [traced(program) for _ in range(10)] == [8] * 10
    finally:
        stop.set(), thread.join(), sys.setswitchinterval(interval)
    assert count == made[0]


def test_two_threads_trace_the_same_code_at_once():
    barrier, results = threading.Barrier(2, timeout=60), {}

    def run(weight):
        state, meet = types.SimpleNamespace(total=0), in_another_thread(barrier.wait)

        def program(steps, load, when):
            meet()
            for step in steps():
                state.total += load(step) * weight
            return state.total

        results[weight] = traced(program)

    threads = [threading.Thread(target=run, args=(weight,)) for weight in (1, 2)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert results == {1: 8, 2: 16}


def test_finalisers_and_signal_handlers_are_not_the_kernels():
    events = types.SimpleNamespace(freed=0, collections=0, signals=0)

    class Cycle:
        def __init__(self):
            self.this = self
            weakref.finalize(self, on_collection, "", {})

        def __del__(self):
            events.freed += 1

    def handler(number, frame):
        events.signals += 1

    def on_collection(phase, info):
        events.collections += 1

    def program(steps, load, when):
        total = 0
        for step in steps():
            gc.collect(), signal.raise_signal(signal.SIGUSR1)
            total += load(step)
        return total

    previous = signal.signal(signal.SIGUSR1, handler)
    gc.callbacks.append(on_collection)
    gc.disable()
    Cycle()
    try:
        assert traced(program) == 8
    finally:
        gc.enable()
        gc.callbacks.remove(on_collection)
        signal.signal(signal.SIGUSR1, previous)
    assert all(type(count) is int and count > 0 for count in vars(events).values())


class Untouchable:
    def __getattribute__(self, name):
        raise AssertionError(f"the tracer asked for {name}")


def test_what_the_kernel_does_not_touch_is_not_looked_at():
    class Key:
        shown = 0

        def __repr__(self):
            Key.shown += 1
            return "key"

    config = types.SimpleNamespace(eps=2, vocabulary={Key(): Untouchable() for _ in range(9)} | {"pad": 3})
    configs = [config]

    def program(steps, load, when):
        total, (same,), vocabulary = 0, configs, config.vocabulary
        for step in steps():
            total += load(step) * same.eps * vocabulary["pad"] * len(vocabulary) * isinstance(same, object)
        return total

    assert traced(program) == 480
    assert Key.shown == 0


def counting():
    state = types.SimpleNamespace(count=0)

    def program(steps, load, when, pause=lambda: None):
        for _ in steps():
            pause()
            state.count += 1
        return state.count

    return program


@pytest.fixture
def no_trace_function():
    previous = sys.gettrace()
    sys.settrace(None)
    yield
    sys.settrace(previous)


def test_a_trace_function_keeps_its_events(no_trace_function):
    program, lines = counting(), set()

    def tool(frame, event, argument):
        if frame.f_code is program.__code__:
            assert event != "opcode"
            lines.add(frame.f_lineno - program.__code__.co_firstlineno)
            return tool

    sys.settrace(tool)
    assert traced(program) == 3
    assert sys.gettrace() is tool
    assert lines == {0, 1, 2, 3, 4}


@pytest.mark.skipif(sys.version_info < (3, 12), reason="sys.monitoring came in Python 3.12")
@pytest.mark.parametrize("late", [False, True])
def test_a_monitoring_tool_hides_nothing(late):
    """This one reports each line once, as a coverage tool does. It joins before the trace, or in the middle of it."""
    scope, api, lines = {"count": 0}, sys.monitoring, set()
    exec("def program(steps, join):\n global count\n join()\n for _ in steps():\n  count += 1\n return count", scope)
    join = functools.partial(api.set_local_events, 2, scope["program"].__code__, api.events.LINE)
    api.use_tool_id(2, "test")
    try:
        api.register_callback(2, api.events.LINE, lambda code, line: lines.add(line) or api.DISABLE)
        late or join()
        assert traced(lambda steps, load, when: scope["program"](steps, join)) == 3
        assert {4, 5, 6} <= lines
    finally:
        api.free_tool_id(2)


def debugger(*commands):
    output = io.StringIO()
    return pdb.Pdb(stdin=io.StringIO("\n".join(commands) + "\n"), stdout=output, nosigint=True, readrc=False), output


def test_a_breakpoint_in_a_walk(no_trace_function, monkeypatch):
    (tool, output), program = debugger(*["p 6 * 7", "next", "next", "continue"] * 9), counting()
    monkeypatch.setattr(sys, "breakpointhook", tool.set_trace)
    assert traced(lambda *given: program(*given, pause=breakpoint)) == 3
    assert "42" in output.getvalue()
    assert sys.gettrace() is None


def test_a_call_at_a_debuggers_prompt(no_trace_function):
    tool, output = debugger("p traced(counting()) * 14", "continue")
    tool.set_trace()
    assert "42" in output.getvalue()


def test_leaving_a_debugger_ends_the_trace(no_trace_function, monkeypatch):
    class Quitting(bdb.Bdb):
        def user_line(self, frame):
            self.set_quit()

    program = counting()
    monkeypatch.setattr(sys, "breakpointhook", Quitting().set_trace)
    with pytest.raises(bdb.BdbQuit):
        traced(lambda *given: program(*given, pause=breakpoint))
    assert traced(counting()) == 3


def test_a_kernel_that_runs_another():
    scale = [1]

    def inner(steps, load, when):
        return scale[0]

    kernel, out = kernel_of(lambda *given: run()), np.zeros(1, np.int32)

    def run():
        table(np.zeros(1, np.int32), result := np.zeros(1, np.int32))
        return int(result[0])

    table = kernel_of(inner)
    for scale[0] in (1, 2):
        kernel(np.zeros(1, np.int32), out)
        assert out == scale[0]
