"""A warm call sees every change to what its kernel reads, and retraces for nothing else."""

import argparse
import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import io
import itertools
import logging
import math
import operator
import os
import random
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import cutile as ct

(M,) = ct.axes("M")


class Slotted:
    __slots__ = ("value",)


class Base:
    value = 1

    def method(self):
        return self.value

    @property
    def computed(self):
        return self.value * 1.0

    @classmethod
    def of_class(cls):
        return cls.value

    def __call__(self):
        return self.value


class Derived(Base):
    pass


class Forwarding:
    def __init__(self):
        self.entries = {"value": 1}

    def __getattr__(self, name):
        return self.entries[name]


class Zeros(types.SimpleNamespace):
    def __getattr__(self, name):
        return 0


@dataclasses.dataclass
class Record:
    value: int = 1


class Mode(enum.Enum):
    ONE = 1
    TWO = 2


LIBRARIES = {
    **{module.__name__: module for module in (collections, dataclasses, enum, functools, math, operator, os, types)},
    **{module.__name__: module for module in (argparse, contextlib, contextvars, copy, io, itertools, logging, sys)},
    **{module.__name__: module for module in (threading, weakref)},
    **{kind.__name__: kind for kind in (Slotted, Base, Derived, Forwarding, Record, Mode, Zeros)},
    "ct": ct,
    "np": np,
    "M": M,
    "random": random,
    "__name__": "user",
}

KERNEL = """
@ct.kernel(y=ct.write(M))
def fill(y):
    value = float({})
    for block in ct.blocks({{M: 4}}):
        y[block] = ct.full(block.shape(M), value, ct.float32)
"""

# The set-up, an expression that gives 1, and a statement after which it gives 2.
CHANGES = [
    ("x = 1", "x", "x = 2"),
    ("x = 0.0", "1.5 - math.copysign(0.5, x)", "x = -0.0"),
    ("x = 1", "len(str(x)) ** 0.5", "x = True"),
    ("", "abs(1)", "abs = lambda x: 2"),
    ("def f(): return 1", "f()", "def f(): return 2"),
    ("def f(): return 1", "f()", "f.__code__ = (lambda: 2).__code__"),
    ("def f(): return g()\ndef g(): return x\nx = 1", "f()", "x = 2"),
    ("def f(n=1): return n", "f()", "f.__defaults__ = (2,)"),
    ("def f(*, n=1): return n", "f()", "f.__kwdefaults__['n'] = 2"),
    ("def f(n=[1]): return n[0]", "f()", "f.__defaults__[0][0] = 2"),
    ("def f(n): return f(n - 1) if n else x\nx = 1", "f(3)", "x = 2"),
    ("f = (lambda x: lambda: x)(1)", "f()", "f.__closure__[0].cell_contents = 2"),
    ("x = 1", "[x for _ in 'a'][0]", "x = 2"),
    ("x = 1", "(lambda: x)()", "x = 2"),
    ("x = [1]", "x[0]", "x[0] = 2"),
    ("x = [1]", "sum(x)", "x.append(1)"),
    ("x = ({'a': [1]},)", "x[0]['a'][0]", "x[0]['a'][0] = 2"),
    ("x = {}", "x.get('a', 1)", "x['a'] = 2"),
    ("x = {1: 0, 2: 0}", "list(x)[0]", "x[1] = x.pop(1)"),
    ("x = {1}", "max(x)", "x.add(2)"),
    ("x = collections.deque([1, 2])", "x[0]", "x.rotate()"),
    ("x = collections.namedtuple('P', 'a')([1])", "tuple(x)[0][0]", "x.a[0] = 2"),
    ("x = types.SimpleNamespace(a=Record())", "x.a.value", "x.a.value = 2"),
    ("x = types.SimpleNamespace(a=Record())", "x.a.value", "x.a = Record(2)"),
    ("x = types.SimpleNamespace()", "getattr(x, 'a', 1)", "x.a = 2"),
    ("x = Record()", "dataclasses.asdict(x)['value']", "x.value = 2"),
    ("x = Record(); f = lambda r: r.value", "f(x)", "x.__dict__ = {'value': 2}"),
    ("x = Slotted(); x.value = 1; f = lambda r: r.value", "f(x)", "x.value = 2"),
    ("class C(dict): __getattr__ = dict.get\nx = C(a=1)", "x.a", "x['a'] = 2"),
    ("x = Derived()", "x.method()", "x.value = 2"),
    ("x = Derived()", "x.computed", "x.value = 2"),
    ("class C(Base): pass\nx = C()", "x()", "C.value = 2"),
    ("class C(Base): pass\nx = C()", "x()", "C.__call__ = lambda self: 2"),
    ("class B(Base): pass\nclass C(B): pass", "C.of_class()", "B.value = 2"),
    ("class C(Base): pass\nclass D(Base): value = 2\nx = C()", "x()", "x.__class__ = D"),
    ("x = Forwarding()", "x.value", "x.entries['value'] = 2"),
    ("x = Mode.ONE", "1 if x is Mode.ONE else 2", "x = Mode.TWO"),
    ("x = types.ModuleType('config'); x.a = 1", "x.a", "x.a = 2"),
    ("x = types.ModuleType('config'); x.a = 1", "vars(x)['a']", "x.a = 2"),
    ("x = [1]; f = functools.partial(sum, x)", "f()", "x[0] = 2"),
    ("x = np.ones(4)", "x[2]", "x[2] = 2"),
    ("x = np.ones(4)", "np.max(x)", "x += 1"),
    ("x = np.ones(4)", "x.T[0]", "x += 1"),
    ("x = np.float32(1)", "x", "x = np.float32(2)"),
    ("x = ct.float16", "x.size // 2", "x = ct.float32"),
    ("x = np.ones((1, 2**18))", "x.shape[0]", "x = x.reshape(2, -1)"),
    ("class E(enum.Enum):\n A = 0\n def f(self): return x\nx = 1; e = [E.A]", "e[0].f()", "x = 2"),
    ("class E(enum.Enum):\n A = 0\n @staticmethod\n def f(): return x\nx = 1", "E.A.f()", "x = 2"),
    ("class E(enum.Enum):\n A = [1]", "E.A.value[0]", "E.A.value[0] = 2"),
    ("x = 1", "globals()['x']", "x = 2"),
    ("x = 1", "eval('x')", "x = 2"),
    ("x = np.ones(2**18)", "x[0]", "x[0] = 2"),
    ("x = np.ones((2**10, 2**10))", "x[3][:2].mean()", "x[3, 1] = 3"),
    ("x = np.ones(4)", "x[[1, 2]][0]", "x[1] = 2"),
    ("x = np.ones(4)", "x.flat[1]", "x[1] = 2"),
    ("x = np.ones(2)", "len(x) // 2", "x.resize(4, refcheck=False)"),
    ("x = [[1] for _ in range(5000)]; f = lambda: x[-1][0]", "f()", "x[-1][0] = 2"),
    ("x = [1] * 5000", "x[-1]", "x.append(2)"),
    ("x = [1] * 5000", "x[2:4][1]", "x[3] = 2"),
    ("x = dict.fromkeys(range(5000), 1)", "x.get(7)", "x[7] = 2"),
    ("x = dict.fromkeys(range(5000), 1)", "len(x) - 4999", "x[-1] = 1"),
    ("x = set(range(5000))", "1 + (-1 in x)", "x.add(-1)"),
    ("x = {'a': 1, 'large': [[]] * 5000}", "dict(x)['a']", "x['a'] = 2"),
    ("x = []", "2 if x else 1", "x.append(0)"),
    ("x = [[1]]", "np.array(x).sum()", "x[0][0] = 2"),
    ("x = [[1]]", "max(row for row in x)[0]", "x[0][0] = 2"),
    ("x = [[1]]", "sum(map(sum, x))", "x[0][0] = 2"),
    ("x = [[1]]", "np.array([row for row in x])[0, 0]", "x[0][0] = 2"),
    ("x = {'a': [1]}", "sum(map(sum, x.values()))", "x['a'][0] = 2"),
    ("x = [Record()]", "[r.value for r in x][0]", "x[0].value = 2"),
    ("x = [Record()]", "sorted(x, key=lambda r: r.value)[0].value", "x[0].value = 2"),
    ("d = {'a': 1}; x = d.values()", "sum(x)", "d['a'] = 2"),
    ("d = {'a': 1}; x = types.MappingProxyType(d)", "x['a']", "d['a'] = 2"),
    ("d = {'a': 1}; f = d.get", "f('a')", "d['a'] = 2"),
    ("d = {'a': 1}", "list(map(d.get, 'a'))[0]", "d['a'] = 2"),
    ("x = {'a': 1}; f = lambda a: a", "f(**x)", "x['a'] = 2"),
    ("x = [1]; f = lambda a: a", "f(*x)", "x[0] = 2"),
    ("x = [1]\ndef f():\n (a,) = x\n return a", "f()", "x[0] = 2"),
    ("x = collections.ChainMap({}, {'a': 1})", "x['a']", "x.maps[0]['a'] = 2"),
    ("x = collections.OrderedDict({1: 0, 2: 0})", "next(iter(x))", "x.move_to_end(1)"),
    ("x = collections.Counter()", "x['a'] + 1", "x.update('a')"),
    ("x = argparse.Namespace(a=1)", "x.a", "x.a = 2"),
    ("x = threading.local(); x.a = 1", "x.a", "x.a = 2"),
    ("x = contextvars.ContextVar('x')", "x.get(1)", "x.set(2)"),
    ("x = Record()", "getattr(x, 'val' + 'ue')", "x.value = 2"),
    ("x = copy.copy(Record())", "copy.copy(x).value", "x.value = 2"),
    ("x = Record()", "dataclasses.replace(x).value", "x.value = 2"),
    ("x = Record()", "1 if x == Record(1) else 2", "x.value = 2"),
    ("x = types.SimpleNamespace(a=1)", "str(x)[-2]", "x.a = 2"),
    ("x = types.SimpleNamespace(a=1)", "len(vars(x))", "x.b = 2"),
    ("x = Record()\ndef f():\n match x:\n  case Record(v): return v", "f()", "x.value = 2"),
    ("x = {'a': 1}\ndef f():\n match x:\n  case {'a': v}: return v", "f()", "x['a'] = 2"),
    ("class C: value = 1", "C().value", "C.value = 2"),
    ("class C: value = 1", "vars(C)['value']", "C.value = 2"),
    ("class C:\n def __init__(self, n=1): self.n = n", "C().n", "C.__init__.__defaults__ = (2,)"),
    ("class C: pass\nx = C()", "1 if x else 2", "C.__bool__ = lambda self: False"),
    ("class C:\n def __len__(self): return 1\nx = C()", "len(x)", "C.__len__ = lambda self: 2"),
    ("class C:\n def __array__(self, *a, **k): return x\nx = np.ones(1)", "np.asarray(C())[0]", "x += 1"),
    ("class B(Base): pass\nclass C(B):\n def f(self): return super().value", "C().f()", "B.value = 2"),
    ("class D:\n n = 1\n def __get__(self, *a): return self.n\nclass C: v = D()", "C().v", "D.n = 2"),
    ("class C: p = property(lambda self: 1)\nx = C()", "x.p", "C.p.fget.__code__ = (lambda self: 2).__code__"),
    ("class C: p = functools.cached_property(lambda self: n)\nx = C(); n = 1", "x.p", "n = 2; del x.p"),
    ("f = functools.cache(lambda: x); x = 1", "f()", "x = 2; f.cache_clear()"),
    ("f = functools.cache(lambda k: x); x = 1; f(k=0)", "f(k=0)", "x = 2; f.cache_clear()"),
    ("f = functools.cache(Record)", "f().value", "f().value = 2"),
    ("f = functools.partial(lambda n: n, n=1)", "f()", "f.keywords['n'] = 2"),
    ("def f(): yield x\nx = 1", "next(f())", "x = 2"),
    ("@contextlib.contextmanager\ndef c(): yield x\ndef f():\n with c() as v: return v\nx = 1", "f()", "x = 2"),
    ("def f():\n try: return x\n except NameError: return 1", "f()", "x = 2"),
    ("def f():\n class C: v = x\n return C.v\nx = 1", "f()", "x = 2"),
    ("def f(): return " + " + ".join(f"x.a{i}" for i in range(300)) + "\nx = Zeros(a0=1)", "f()", "x.a299 = 1"),
    ("os.environ['CUTILE_TEST'] = '1'", "os.getenv('CUTILE_TEST')", "os.environ['CUTILE_TEST'] = '2'"),
    ("os.environ.pop('CUTILE_TEST')", "os.environ.get('CUTILE_TEST', 1)", "os.environ['CUTILE_TEST'] = '2'"),
    ("def f():\n import settings\n return settings.x", "f()", "settings.x = 2"),
    ("def f():\n from settings import x\n return x", "f()", "settings.x = 2"),
    ("def f():\n from settings import x\n return x", "f()", "sys.modules['settings'] = types.SimpleNamespace(x=2)"),
    ("x = np.finfo(np.float32).bits // 32", "np.finfo(np.float32).bits // 32 * x", "x = 2"),
]

# The same for what cannot be watched, so is traced at every call.
UNWATCHABLE = [
    ("x = iter([1, 1, 1, 2])", "next(x)", ""),
    ("x = (n for n in [1, 1, 1, 2])", "next(x)", ""),
    ("x = itertools.count()", "next(x) // 3 + 1", ""),
    ("x = bytearray([1])", "x[0]", "x[0] = 2"),
    ("x = np.ones(2**18)", "x.max()", "x[0] = 2"),
    ("x = [1] * 5000", "max(x)", "x[0] = 2"),
    ("x = tuple([1] for _ in range(5000))", "np.max(x)", "x[-1][0] = 2"),
    ("x = random.Random(1)", "1 + (x.getstate() != random.Random(1).getstate())", "x.seed(2)"),
    ("x = np.zeros(1, 'f4,f4')[0]", "x[0] + 1", "x[0] = 1"),
    ("x = Record()", "operator.attrgetter('value')(x)", "x.value = 2"),
    ("x = [Record()]", "max(map(operator.attrgetter('value'), x))", "x[0].value = 2"),
    ("class C(Base): a = property(operator.attrgetter('value'))\nx = C()", "x.a", "x.value = 2"),
    ("class C(Base): __getitem__ = object.__getattribute__\nx = C()", "x['value']", "C.value = 2"),
    ("x = Record()", "f'{x}'[-2]", "x.value = 2"),
    ("x = Derived()", "'{0.value}'.format(x)", "x.value = 2"),
    ("r = Record(); x = weakref.ref(r)", "x().value", "r.value = 2"),
    ("x = io.StringIO('1')", "x.getvalue()", "x.write('2')"),
    ("file.write_text('1')", "file.read_text()", "file.write_text('2')"),
    ("file.write_text('1')", "np.genfromtxt(file)", "file.write_text('2')"),
    ("file.write_text('1')", "np.fromfile(str(file), sep=' ')[0]", "file.write_text('2')"),
    ("", "1 + os.path.exists(file)", "file.touch()"),
    ("x = logging.getLogger('test'); x.setLevel(50)", "1 + x.isEnabledFor(10)", "x.setLevel(10)"),
    ("def f():\n try: import later\n except ImportError: return 1\n return 2", "f()", "sys.modules['later'] = os"),
    ("calls = []", "1 + (len(calls) > 2) + (calls.append(0) or 0)", ""),
    ("n = 0\ndef f():\n global n\n n += 1\n return 1 + (n > 3)", "f()", ""),
]


@pytest.fixture
def traces(caplog, monkeypatch):
    monkeypatch.setenv("CUTILE_TEST", "")
    caplog.set_level(logging.INFO, "cutile")
    return caplog


def filled(kernel, place, **constants):
    y = np.zeros(4, np.float32)
    kernel(place(y), **constants)
    return y[0]


@pytest.fixture
def scope(monkeypatch, tmp_path):
    settings = types.ModuleType("settings")
    settings.x = 1
    monkeypatch.setitem(sys.modules, "settings", settings)
    monkeypatch.setitem(sys.modules, "later", None)
    return dict(LIBRARIES, settings=settings, file=tmp_path / "value")


@pytest.mark.parametrize(("setup", "expression", "change"), CHANGES + UNWATCHABLE, ids=lambda text: text[:60])
def test_a_change_is_seen(setup, expression, change, pretend, traces, scope):
    exec(setup + KERNEL.format(expression), scope)
    assert [filled(scope["fill"], place) for place in (pretend.array, pretend.array, np.asarray)] == [1, 1, 1]
    assert len(traces.messages) == (1 if (setup, expression, change) in CHANGES else 3), traces.messages
    exec(change, scope)
    assert filled(scope["fill"], pretend.array) == 2


def test_what_the_kernel_does_not_read_may_change(pretend, traces):
    scope = dict(LIBRARIES)
    exec("model = types.SimpleNamespace(eps=1.0, steps=0, data=iter([]))" + KERNEL.format("model.eps"), scope)
    for _ in range(3):
        assert filled(scope["fill"], pretend.array) == 1
        exec("model.steps += 1; model.eps = float('1'); other = []", scope)
    assert len(traces.messages) == 1


def test_a_closure_a_default_and_a_spec(pretend, traces):
    level, step = 1, 1

    @ct.kernel(x=lambda: ct.read(step * M + 1), y=ct.write(M))
    def gather(x, y, *, shift=0):
        for block in ct.blocks({M: 4}):
            y[block] = x[block] * level + shift

    def result():
        y = np.zeros(3, np.int32)
        gather(pretend.array(np.arange(-1, 8, dtype=np.int32)), pretend.array(y))
        return y.tolist()

    assert result() == [0, 1, 2]
    level = 3
    assert result() == [0, 3, 6]
    gather.function.__kwdefaults__ = {"shift": 1}
    assert result() == [1, 4, 7]
    step = 2
    assert result() == [1, 7, 13]
    assert [message.removeprefix("retracing gather: ") for message in traces.messages[1:]] == [
        "level changed",
        "the default of shift changed",
        "step changed",
    ]


def make_apply():
    @ct.kernel(y=ct.write(M))
    def apply(y, *, read, source):
        for block in ct.blocks({M: 4}):
            y[block] = ct.full(block.shape(M), float(read(source)), ct.float32)

    return apply


def test_constants_that_are_equal_but_differ(pretend):
    kernel, sources = make_apply(), (1, 1.0, True, 0.0, -0.0, (1,), (True,), [1], {"a": 1}, {"a": 1.0}, "1", None)
    for source in sources * 2:
        expected = sum(repr(source).encode())
        assert filled(kernel, pretend.array, read=lambda x: sum(repr(x).encode()), source=source) == expected
    assert len(pretend.loaded) == len(sources)


def test_constants_that_change_in_place(pretend):
    kernel, items, record = make_apply(), [1], Record()
    for value in (1, 2, 3):
        items[0] = record.value = value
        assert filled(kernel, pretend.array, read=sum, source=items) == value
        assert filled(kernel, pretend.array, read=operator.attrgetter("value"), source=record) == value
        assert filled(kernel, pretend.array, read=lambda x: x.value, source=record) == value
        assert filled(kernel, pretend.array, read=lambda x: x.value, source=Record(value)) == value
        assert filled(kernel, pretend.array, read=lambda _, n=value: n, source=None) == value


def test_a_large_constant_is_watched_only_where_it_is_read(pretend, traces):
    kernel, table = make_apply(), dict.fromkeys(range(5000), 1)

    def read(source):
        return source["table"][7]

    for key, expected in [(0, 1), (1, 1), (7, 2)]:
        table[key] = 2
        assert filled(kernel, pretend.array, read=read, source={"table": table}) == expected
    assert traces.messages[1:] == ["retracing apply: source['table'][7] changed"]


def test_each_trace_has_its_own_guard(pretend):
    scales = {ct.float32: 1, ct.int32: 1}

    @ct.kernel(y=ct.write(M))
    def fill(y):
        for block in ct.blocks({M: 4}):
            y[block] = scales[y.dtype]

    for scale in (1, 2):
        for dtype in scales:
            scales[dtype] = scale
            fill(pretend.array(y := np.zeros(4, dtype.numpy)))
            assert (y == scale).all()


def test_a_procedural_operand_and_a_merge(pretend):
    offset, weights = [0], {"first": 1}

    def merge(a, b):
        return {"total": a.total * weights["first"] + b.total}

    @ct.kernel(x=ct.procedural(lambda i: i + offset[0], M), given=ct.read(M), y=ct.write())
    def total(x, given, y):
        for block in ct.blocks({}):
            total = 0.0
            for step in block.walk({M: 4}, merge=merge):
                total += x[step].sum(M)
            y[block] = total

    arrays = np.zeros(4, np.float32), np.zeros((), np.float32)
    for offset[0] in (0, 1):
        total(*map(pretend.array, arrays))
        assert arrays[1] == 6 + 4 * offset[0]
    before, weights["first"] = str(total.trace(*arrays)), 3
    assert str(total.trace(*arrays)) != before


def test_a_changed_global_on_each_backend(backend):
    scope = dict(LIBRARIES, x=1)
    exec(KERNEL.format("x"), scope)
    y = backend.array(np.zeros(4, np.float32))
    for scope["x"] in (1, 2, 1):
        scope["fill"](y)
        assert (backend.numpy(y) == scope["x"]).all()


def test_a_loop_does_not_look_inside_a_kernel_that_it_can_reach():
    """A kernel's tables change as it is used, and hold none of the user's values."""
    (M,) = ct.axes("M")

    @ct.kernel(y=ct.write(M))
    def other(y):
        for block in ct.blocks({M: 8}):
            y[block] = ct.full(block.shape(M), 0, ct.int32)

    @ct.kernel(y=ct.write(M))
    def fill(y):
        for block in ct.blocks({M: 8}):
            other.with_schedule(ct.Schedule(blocks=2))
            y[block] = ct.full(block.shape(M), len(other.parameters), ct.int32)

    fill(y := np.zeros(8, np.int32))
    assert (y == 1).all()
