"""Dtypes, devices, streams and lifetimes, with stand-ins for CuPy, PyTorch and JAX."""

import subprocess
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from glovebox.errors import ShapeError, UnsupportedError
from glovebox.linalg import gpu

A, INVERSE = np.array([[2.0, 1], [4, 3]]), np.array([[1.5, -0.5], [-2, 1]])


class Foreign:
    """An array that offers DLPack and nothing else."""

    def __init__(self, array, device=0):
        self.array, self.device, self.streams = array, device, []

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, stream):
        self.streams.append(stream)
        self.exported = weakref.ref(view := self.array.view())
        return view


class Tensor(Foreign):
    requires_grad, tangent, copied = False, None, False

    def __init__(self, array, device=0):
        super().__init__(array, SimpleNamespace(index=device))
        self.nbytes = array.nbytes

    def __dlpack_device__(self):
        return 2, self.device.index

    def data_ptr(self):
        return self.array.data.ptr

    def view(self, how):
        return Tensor(self.array.reshape(how) if isinstance(how, tuple) else self.array.view(how))

    def detach(self):
        return self

    resolve_neg = detach

    def clone(self):
        copy = Tensor(self.array.copy())
        copy.copied = True
        return copy


class Lazy(Foreign):
    ready = False

    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=Lazy)

    def is_ready(self):
        return Lazy.ready

    def copy(self):
        copy = Lazy(self.array.copy())
        copy.source = weakref.ref(self)
        return copy

    def any(self):
        return Lazy(None)


@pytest.fixture
def torch(cupy, monkeypatch):
    def empty(size, dtype, device):
        return Tensor(cupy.full(size + 64, 0x5A, dtype)[:size], device.index)

    module = SimpleNamespace(Tensor=Tensor, from_dlpack=Tensor, is_grad_enabled=lambda: True)
    module.empty, module.uint8, module.float32, module.float64 = empty, "u1", "f4", "f8"
    module.autograd = SimpleNamespace(forward_ad=SimpleNamespace(unpack_dual=lambda x: x))
    module.cuda = SimpleNamespace(
        current_stream=lambda gpu: SimpleNamespace(cuda_stream=70 * gpu.index)
    )
    monkeypatch.setitem(sys.modules, "torch", module)
    return module


def test_only_cuda_arrays_are_owned():
    assert gpu.owns(Foreign(A))
    assert not any(map(gpu.owns, (A, [[1.0]], 1.0, None, Foreign)))


def test_importing_does_not_import_cupy(tmp_path):
    (tmp_path / "cupy.py").touch()
    code = "import sys, glovebox.linalg.gpu; print('cupy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).strip() == b"False"


def test_a_missing_cupy_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(UnsupportedError, match=r"glovebox-ml\[cuda\]"):
        gpu.inv(Foreign(A))


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        ("f2", "f2", "f4"),
        ("f2", "f4", "f4"),
        ("f4", "f8", "f8"),
        ("i1", "f4", "f8"),
        ("u8", "?", "f8"),
    ],
)
def test_dtypes(run, a, b, result):
    found = run("solve", A.astype(a), np.eye(2, dtype=b))
    np.testing.assert_array_equal(found, INVERSE.astype(result), strict=True)


def test_complex_numbers_are_refused(run):
    with pytest.raises(ShapeError, match="complex128"):
        run("inv", A.astype(complex))


def test_operands_share_a_device_and_a_library(cupy):
    a = cupy.asarray(A)
    with pytest.raises(ShapeError, match=r"GPUs \[0, 1\]"):
        gpu.solve(Foreign(a), Foreign(a, device=1))
    with pytest.raises(ShapeError, match="different libraries"):
        gpu.solve(a, Foreign(a))


def test_cupy_arrays_use_the_current_stream(cupy):
    cupy.current.stream = 5
    gpu.inv(cupy.asarray(A))
    assert cupy.launches == [("invert_in_warp", 0, 5)]


@pytest.mark.parametrize(("device", "stream"), [(0, 0), (1, 70)])
def test_tensors_use_their_device_and_pytorchs_stream(cupy, torch, device, stream):
    cupy.current.stream = 5
    found = gpu.inv(Tensor(cupy.asarray(A), device))
    assert isinstance(found, Tensor)
    np.testing.assert_array_equal(found.array.get(), INVERSE)
    assert cupy.launches == [("invert_in_warp", device, stream)]
    assert (cupy.current.device, cupy.current.stream) == (0, 5)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_results_are_made_in_pytorchs_memory_or_copied_into_it(cupy, torch, dtype):
    a = Tensor(cupy.asarray(A.astype(dtype)))
    logdet, inverse = gpu.logdet_inverse(a)
    assert (logdet.copied, inverse.copied, cupy.current.allocator) == (False, False, None)
    np.testing.assert_array_equal(inverse.array.get(), INVERSE.astype(dtype), strict=True)
    assert gpu.solve(a, a).copied  # The stand-in allocates that result by itself.


@pytest.mark.parametrize("mark", ["requires_grad", "tangent"])
def test_a_gradient_is_never_dropped(cupy, torch, mark):
    a, b = Tensor(cupy.asarray(A)), Tensor(cupy.asarray(A))
    setattr(b, mark, True)
    with pytest.raises(UnsupportedError, match="detach"):
        gpu.solve(a, b)


def test_no_gradient_is_needed_under_no_grad(cupy, torch):
    a = Tensor(cupy.asarray(A))
    a.requires_grad, torch.is_grad_enabled = True, lambda: False
    assert gpu.det(a).array.get() == 2


def test_a_foreign_operand_lives_until_the_stream_is_done_with_it(cupy):
    cupy.current.stream = 5
    a = Foreign(cupy.asarray(A))
    assert isinstance(gpu.inv(a), cupy.ndarray)
    assert a.streams == [5]
    gpu.inv(a.array)
    assert a.exported() is not None
    cupy.events[0].done = True
    gpu.inv(a.array)
    assert a.exported() is None


def test_a_result_lives_until_an_asynchronous_library_has_copied_it(cupy, monkeypatch):
    found = gpu.inv(Lazy(cupy.asarray(A)))
    np.testing.assert_array_equal(found.array.get(), INVERSE)
    gpu.inv(found.array)
    assert found.source() is not None
    monkeypatch.setattr(Lazy, "ready", True)
    gpu.inv(found.array)
    assert found.source() is None
