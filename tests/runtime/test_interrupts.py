"""Ctrl-C and forks, at the worst moments of a compile. Each test runs in a process of its own."""

import importlib.util
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("cutlass"), reason="the CuTe DSL is not installed")

PRELUDE = """
import os, signal, sys, threading, time, traceback, warnings
sys.modules["torch"] = None  # which is slow to import
import numpy as np, cutile as ct
signal.signal(signal.SIGINT, signal.default_int_handler)
(M,) = ct.axes("M")

@ct.kernel(x=ct.update(M))
def shift(x, *, by):
    for block in ct.blocks({M: 128}):
        x[block] = x[block] + by

def traced(by):
    return shift.trace(np.ones(8, np.float32), by=by)

def build(by):
    assert traced(by).compile().resources.registers

def on_import(module, action):
    class Finder:
        def find_spec(self, name, *rest):
            if name == module:
                sys.meta_path.remove(self)
                action()
    sys.meta_path.insert(0, Finder())

def before(owner, name, action):
    real = getattr(owner, name)
    def once(*args):
        setattr(owner, name, real)
        action()
        return real(*args)
    setattr(owner, name, once)

def interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    time.sleep(0.1)

def is_interrupted(work, *args):
    try:
        work(*args)
    except KeyboardInterrupt:
        return True
    return False

def fork(work, *args):
    if child := os.fork():
        return child
    signal.alarm(100)
    try:
        work(*args)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)

def succeeds(child):
    return os.waitpid(child, 0)[1] == 0

reached = threading.Event()
def linger():
    reached.set()
    time.sleep(0.3)
"""
IMPORTS = ["cutile.runtime.cache", "cutile.lowering.emit.values", "cutlass.cute.nvgpu"]


def run(script, statuses=(0,)):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    ended = subprocess.run(command, cwd=ROOT, timeout=200, capture_output=True, text=True)
    assert ended.returncode in statuses, ended.stderr
    return ended.stderr


def test_ctrl_c_during_each_import(empty_cache):
    run(f"""
        for module in {IMPORTS}:
            on_import(module, interrupt)
            assert is_interrupted(build, 1)
        build(1)
    """)


def test_ctrl_c_throughout_a_compile(empty_cache):
    run("""
        build(1)
        start, filters = time.time(), list(warnings.filters)
        build(2)
        span, interrupted = time.time() - start, 0
        signal.signal(signal.SIGALRM, signal.default_int_handler)

        def build_until(delay, by):
            signal.setitimer(signal.ITIMER_REAL, delay)
            build(by)
            signal.setitimer(signal.ITIMER_REAL, 0)

        for by, delay in enumerate(np.geomspace(span / 100, span, 12), 3):
            interrupted += is_interrupted(build_until, delay, by)
            with warnings.catch_warnings():
                build(by)
        assert interrupted and warnings.filters == filters
    """)


def test_a_program_that_ctrl_c_ends_leaves_no_temporary_file(empty_cache, tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    statuses = (-signal.SIGINT, 1)  # Python forgets to die by the signal if any thread has called `exec` since
    said = run("on_import('cutlass.cute.nvgpu', interrupt); build(1)", statuses)
    assert said.endswith("KeyboardInterrupt\n") and not list(folder.glob("cutile-*"))


def test_a_compile_at_exit(empty_cache):
    assert run("import atexit; build(1); atexit.register(build, 2)") == ""
    assert len(list(empty_cache.glob("*.so"))) == 2


@pytest.mark.parametrize("moment", [*IMPORTS, "compile"])
def test_a_child_that_is_forked_while_a_thread_compiles_can_compile(moment, empty_cache):
    said = run(f"""
        warnings.simplefilter("ignore", DeprecationWarning)
        if {moment!r} == "compile":
            from cutile.runtime.cache import compiler
            before(compiler, "_export", linger)
        on_import({moment!r}, linger)
        (thread := threading.Thread(target=build, args=(1,))).start()
        reached.wait()
        child = fork(lambda: [build(by) for by in (1, 2)])
        thread.join()
        assert succeeds(child)
        build(3)
    """)
    assert not said


def test_a_child_holds_none_of_its_parent_s_locks_even_if_that_is_killed(empty_cache):
    run("""
        from cutile.tuning import records

        def take_a_turn():
            with records.turn():
                pass

        read, write = os.pipe()

        def fork_and_die():
            with records.turn():
                fork(lambda: os.close(write) or os.read(read, 1))
                os.kill(os.getpid(), signal.SIGKILL)

        assert not succeeds(fork(fork_and_die))
        take_a_turn()

        def hold():
            with records.turn():
                linger()

        threading.Thread(target=hold).start()
        reached.wait()
        assert succeeds(fork(take_a_turn))
    """)


def test_threads_take_turns_at_a_lock_and_ctrl_c_ends_a_wait_for_one(empty_cache):
    run("""
        from cutile.tuning import records
        done, order = threading.Event(), []

        def take_a_turn(name, then=done.wait):
            with records.turn():
                reached.set()
                then()
                order.append(name)

        threading.Thread(target=take_a_turn, args=("holder",)).start()
        reached.wait()
        assert is_interrupted(lambda: threading.Timer(0.1, interrupt).start() or take_a_turn("interrupted", int))
        threading.Timer(0.1, done.set).start()
        take_a_turn("last", int)
        assert order == ["holder", "last"]
    """)


def test_ctrl_c_or_an_idle_child_does_not_stall_the_workers_of_a_tuning(empty_cache):
    run("""
        from cutile.runtime.cache import workers
        os.sched_getaffinity = lambda process: {0, 1}
        jobs = [("shift", traced(by).emit()) for by in range(1, 5)]
        read, write = os.pipe()
        before(workers, "_start", interrupt)
        assert is_interrupted(list, workers.compile_all(jobs[:2]))
        for _ in workers.compile_all(jobs):
            fork(lambda: os.close(write) or os.read(read, 1))
    """)
