"""Device arrays, other libraries' arrays, streams and threads."""

import copy
import gc
import subprocess
import sys
import threading
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest

import cutile as ct
from cutile.grammar.dtypes import DTYPES
from cutile.runtime import arrays, driver
from cutile.runtime.arrays import describe, dlpack, empty_like, restride, to_numpy
from tests.support import ROOT
from tests.support.tracebacks import assert_only_the_users_frames

M, N = ct.axes("M N")


def make_double():
    @ct.kernel(x=ct.read(M, N), y=ct.write(M, N))
    def double(x, y):
        for block in ct.blocks({M: 16, N: 64}):
            y[block] = x[block] * 2

    return double


double = make_double()


def numbers(rows=24, columns=40, dtype=np.float32):
    return (np.arange(rows * columns) % 251).reshape(rows, columns).astype(dtype)


class Foreign:
    """An array of a library that offers only DLPack."""

    def __init__(self, array):
        self.array, self.streams = array, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, stream=None, max_version=None):
        self.streams.append(stream)
        return self.array.__dlpack__(max_version=max_version)


class Unversioned(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


VIEWS = {
    "whole": lambda a: a,
    "transposed": lambda a: a.T,
    "shifted": lambda a: a[:, 1:],
    "stepped": lambda a: a[::3, ::2],
    "reversed": lambda a: a[::-1, ::-1],
    "a row": lambda a: a[np.int64(2)],
    "a new axis": lambda a: a[None, ..., 5],
    "no dimensions": lambda a: a[3, 4, ...],
    "empty": lambda a: a[5:5],
    "reshaped": lambda a: a.reshape(4, -1, 8).transpose(2, 0, 1).swapaxes(1, 2).mT,
}


@pytest.mark.gpu
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_on_the_device_are_numpy_s(view):
    host = numbers(dtype=np.float16)
    expected = view(host)
    for found in (ct.to_device(expected), view(ct.to_device(host))):
        assert (found.shape, found.dtype, found.strides) == (expected.shape, expected.dtype, expected.strides)
        assert found.address % 16 == expected.ctypes.data % 16
        np.testing.assert_array_equal(found.numpy(), expected, strict=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_every_type_goes_there_and_back(dtype):
    host = np.broadcast_to(numbers(1, 7, dtype.numpy), (3, 7))
    array = ct.to_device(host)
    assert (array.strides, array.numpy().tobytes()) == (host.strides, host.tobytes())
    assert str(array.tensor.dtype) == dtype.long_name
    assert describe(Foreign(array)) == describe(Unversioned(array)) == array.info


@pytest.mark.gpu
def test_base_holds_the_bytes_between_the_rows():
    host = numbers(4, 8)
    assert ct.to_device(host)[1:, :3].base.view(np.float32).numpy().tolist() == host.ravel().tolist()
    assert ct.to_device(host[:, :3]).base.view(ct.float32).numpy().tolist() == host.ravel()[:27].tolist()


@pytest.mark.gpu
def test_memory_lives_as_long_as_a_view_or_a_capsule():
    array = ct.to_device(numbers())
    memory, view, capsule, duplicate = weakref.ref(array.owner), array[2:], array.__dlpack__(), copy.deepcopy(array)
    assert view.tensor is not None and duplicate.address != array.address
    del array, view
    assert memory() is not None
    del capsule
    assert memory() is None


def test_what_would_read_gpu_memory_on_the_cpu_is_refused(pretend):
    array = pretend.array(numbers())
    for index in ([0, 1], np.array([0]), True, (0, 1.5)):
        with pytest.raises(IndexError):
            array[index]
    with pytest.raises(ValueError, match="copy"):
        array.T.reshape(-1)
    with pytest.raises(TypeError, match=r"\.numpy\(\)"):
        np.asarray(array)
    assert repr(array.info.shadow()) == "Shadow(shape=(24, 40), strides=(160, 4))"


def test_helpers_keep_the_kind_of_array(backend):
    x = backend.array(numbers().T)
    info = describe(x)
    assert (info.dtype, info.shape, info.strides) == (ct.float32, (40, 24), (1, 40))
    made = empty_like(x, (2, 3), ct.bfloat16)
    assert type(made) is type(x) and describe(made)[:3] == (ct.bfloat16, (2, 3), (3, 1))
    assert describe(empty_like(x))[:3] == (ct.float32, (40, 24), (24, 1))
    assert backend.numpy(restride(x, (2, 3), (0, 40))).tolist() == [[0, 40, 80]] * 2


@pytest.mark.parametrize("kind", [Foreign, Unversioned])
def test_any_array_with_dlpack(backend, kind):
    y = backend.array(np.zeros((24, 40), np.float32))
    double(kind(backend.array(numbers())), kind(y))
    assert (backend.numpy(y) == 2 * numbers()).all()


def test_dlpack_s_read_only_flag_is_honoured():
    y = numbers()
    y.flags.writeable = False
    with pytest.raises(ct.TileError, match="y is read-only"):
        double(numbers(), Foreign(y))


def test_the_stream_is_read_at_each_launch(pretend):
    import tvm_ffi

    kernel, x, y = make_double(), pretend.array(numbers()), pretend.array(numbers())
    borrowed = Foreign(x)
    kernel(borrowed, y)
    with tvm_ffi.use_raw_stream(tvm_ffi.device(*x.__dlpack_device__()), 0x50):
        kernel(x, y)
        kernel(borrowed, y)
        thread = threading.Thread(target=kernel, args=(x, y))
        thread.start()
        thread.join()
    kernel(x, y)
    assert pretend.launches == [0, 0x50, 0x50, 0, 0]
    assert borrowed.streams == [1, 0x50]


def test_a_borrowed_array_is_held_until_its_kernel_has_finished(pretend, monkeypatch):
    """Its library may otherwise hand the memory out again, on a stream that does not wait for ours."""
    x, y = pretend.array(numbers()), pretend.array(numbers())
    monkeypatch.setattr(arrays, "_in_use", deque())
    monkeypatch.setattr(driver, "has_happened", lambda event: False)
    lent = [Foreign(x), Foreign(x.reshape(2, 12, 40))]
    double(lent[0], y)
    ct.ops.softmax(lent[1])  # which passes the kernel a view of it
    held, lent = [weakref.ref(array) for array in lent], None
    double(Foreign(x), y)
    gc.collect()
    assert all(array() for array in held)
    monkeypatch.setattr(driver, "has_happened", lambda event: True)
    double(Foreign(x), y)
    gc.collect()
    assert not any(array() for array in held)


@pytest.mark.gpu
@pytest.mark.faults_gpu
@pytest.mark.parametrize("imports", ["", "import cutlass.cutlass_dsl.tvm_ffi_provider"])
def test_a_fault_in_a_launch_is_one_error_whether_or_not_the_dsl_is_loaded(imports):
    if imports and not find_spec("cutlass"):
        pytest.skip("the DSL is not installed")
    script = f"""
import numpy as np, cutile as ct
from tests.runtime.test_arrays import double, numbers
x = ct.to_device(numbers())
double(x, x)
{imports}
wild = ct.DeviceArray(x.info._replace(address=4096), None)
for _ in range(1000):  # a real driver reports the fault at a later launch
    double(wild, wild)
"""
    double(x := ct.to_device(numbers()), x)  # so that the script finds it in the cache
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert "DriverError: launching double failed with CUDA_ERROR_" in done.stderr
    assert "Dialect" not in done.stderr and "fix: set CUDA_LAUNCH_BLOCKING=1" in done.stderr


@pytest.mark.gpu
def test_calls_from_many_threads_on_their_own_streams():
    import tvm_ffi

    kernel = make_double()

    def work(shift):
        with driver.on(0):
            stream = driver.call("cuStreamCreate", 1)
        x, y = ct.to_device(numbers() + shift), ct.to_device(numbers())
        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), int(stream)):
            for _ in range(5):
                kernel(x, y)
        return (y.numpy() == 2 * (numbers() + shift)).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


@pytest.mark.gpu
def test_a_warm_call_keeps_no_array_alive():
    x, y = ct.to_device(numbers()), ct.to_device(numbers())
    double(x, y)
    memory = weakref.ref(x.owner)
    del x
    gc.collect()
    assert memory() is None


def test_no_driver(monkeypatch):
    def missing(name):
        raise OSError(name)

    monkeypatch.setattr(driver.ctypes, "CDLL", missing)
    monkeypatch.setattr(driver, "_bindings", driver._bindings.__wrapped__)
    monkeypatch.setattr(driver, "gpu", driver.gpu.__wrapped__)
    with pytest.raises(ct.TileError, match=r"no NVIDIA driver(.|\n)*simulator") as refusal:
        ct.to_device(numbers())
    assert_only_the_users_frames(refusal, __file__)


def test_a_gpu_that_is_not_hopper(pretend, monkeypatch):
    monkeypatch.setattr(driver, "gpu", lambda ordinal: driver.Gpu("A100", (8, 0), 108, None))
    with pytest.raises(ct.TileError, match=r"GPU 64 \(A100\) has compute capability 8.0"):
        make_double()(pretend.array(numbers()), pretend.array(numbers()))
    assert pretend.loaded == []


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cuda_torch(torch):
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    return torch


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "int8"])
@pytest.mark.torch
def test_cpu_tensors_run_in_the_simulator(torch, name):
    x = torch.arange(24).reshape(4, 6).remainder(8).to(getattr(torch, name)).T
    y = empty_like(x)
    double(torch.nn.Parameter(x, requires_grad=x.is_floating_point()), y)
    assert isinstance(y, torch.Tensor) and y.float().equal(2 * x.float())
    assert describe(x) == dlpack.borrow(x)[0]
    assert to_numpy(y).dtype.name == name


@pytest.mark.torch
def test_tensors_without_plain_memory_are_refused(torch):
    x, y = torch.ones(4, 4), torch.ones(4, 4)
    double(x, y)
    for odd in (x.to_sparse(), x.to("meta"), torch.ones(4, 4, dtype=torch.cfloat).conj().imag, x.to(torch.cfloat)):
        with pytest.raises(ct.TileError, match=r"x: (a tensor is|cutile has no)"):
            double(odd, y)


@pytest.mark.gpu
@pytest.mark.torch
def test_pytorch_s_current_stream(cuda_torch):
    torch = cuda_torch
    x, y = torch.zeros(24, 40, device="cuda"), torch.zeros(24, 40, device="cuda")
    double(x, y)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x.fill_(3)
        double(x, y)
        assert y.eq(6).all()


@pytest.mark.gpu
@pytest.mark.torch
def test_graph_capture_of_a_first_call(request):
    double.trace(numbers(300), numbers(300)).compile()  # into the cache, even where PyTorch has no GPU
    torch = request.getfixturevalue("cuda_torch")
    x, y, graph = torch.zeros(300, 40, device="cuda"), torch.zeros(300, 40, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        make_double()(x, y)
    x.fill_(4)
    graph.replay()
    assert y.eq(8).all()


@pytest.mark.gpu
@pytest.mark.torch
def test_tensors_on_each_device_and_shared_with_pytorch(cuda_torch):
    torch = cuda_torch
    for device in range(torch.cuda.device_count()):
        x, y = ct.to_device(numbers(), device), torch.zeros(24, 40, device=f"cuda:{device}")
        double(x, y)
        assert y.equal(2 * torch.from_dlpack(x))
    assert torch.cuda.current_device() == 0
