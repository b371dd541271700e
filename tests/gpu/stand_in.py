"""A stand-in for the parts of CuPy that glovebox.linalg.gpu calls, in host memory.

Kernels are the real source, built by g++. cuBLAS and cuSOLVER are LAPACK behind their raw pointers
and column-major layouts. Streams only record what was asked of them.
"""

import contextlib
import ctypes
import functools
import subprocess
import types
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import scipy.linalg

HERE = Path(__file__).parent
GUARD = 64  # Bytes after each allocation, which no kernel may write.
NUMPY_NAMES = (
    "abs arange ascontiguousarray broadcast_to exp full isfinite log tril triu where zeros"
)


class Array(np.ndarray):
    device = SimpleNamespace(id=0)

    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)

    def __dlpack_device__(self):
        return 2, self.device.id

    def __bool__(self):
        raise AssertionError("the host waited for the device")

    def get(self):
        return np.array(self)


def asarray(values):
    return np.asarray(values).view(Array)


def empty(current, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    if current.allocator:
        address, owner = current.allocator(size)
        array = at(address, dtype, *np.atleast_1d(shape).astype(int)).view(Array)
        array.owner, array.guard = owner, at(address + size, np.uint8, GUARD)
        return array
    array = np.full(size + GUARD, 0x5A, np.uint8)[:size].view(dtype).reshape(shape).view(Array)
    array.guard = at(array.data.ptr + size, np.uint8, GUARD) if size else None
    return array


def on_device(function):
    def call(*args, **kwargs):
        with np.errstate(all="ignore"):
            return asarray(function(*args, **kwargs))

    return call


def at(address, dtype, *shape):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(int(address)), dtype).reshape(shape)


def matrices(pointers, count, dtype, rows, columns, leading):
    assert 0 < count <= 65_535
    assert leading >= rows
    return [at(p, dtype, columns, leading).T[:rows] for p in at(pointers, np.uintp, count)]


def getrf(dtype, handle, n, a, lda, pivots, status, count):
    factor = scipy.linalg.get_lapack_funcs("getrf", dtype=dtype)
    pivots, status = at(pivots, np.int32, count, n), at(status, np.int32, count)
    for i, matrix in enumerate(matrices(a, count, dtype, n, n, lda)):
        assert np.isfinite(matrix).all()
        matrix[:], swaps, status[i] = factor(matrix)
        pivots[i] = swaps + 1


def getri(dtype, handle, n, a, lda, pivots, c, ldc, status, count):
    invert = scipy.linalg.get_lapack_funcs("getri", dtype=dtype)
    pivots, status = at(pivots, np.int32, count, n), at(status, np.int32, count)
    inverses = matrices(c, count, dtype, n, n, ldc)
    for i, lu in enumerate(matrices(a, count, dtype, n, n, lda)):
        inverses[i][:], status[i] = invert(lu, pivots[i] - 1)


def getrs(dtype, handle, trans, n, k, a, lda, pivots, b, ldb, status, count):
    solve = scipy.linalg.get_lapack_funcs("getrs", dtype=dtype)
    pivots, sides = at(pivots, np.int32, count, n), matrices(b, count, dtype, n, k, ldb)
    for i, lu in enumerate(matrices(a, count, dtype, n, n, lda)):
        sides[i][:], _ = solve(lu, pivots[i] - 1, sides[i], trans=trans)


def trsm(dtype, handle, side, fill, trans, unit, n, k, alpha, a, lda, b, ldb, count):
    solve = scipy.linalg.get_blas_funcs("trsm", dtype=dtype)
    modes = {"side": side, "lower": fill == 0, "trans_a": trans, "diag": unit}
    sides = matrices(b, count, dtype, n, k, ldb)
    for i, triangle in enumerate(matrices(a, count, dtype, n, n, lda)):
        sides[i][:] = solve(at(alpha, dtype, 1)[0], triangle, sides[i], **modes)


def potrf(dtype, handle, fill, n, a, lda, status, count):
    factor = scipy.linalg.get_lapack_funcs("potrf", dtype=dtype)
    status, other = at(status, np.int32, count), np.tri(n, k=-1, dtype=bool)
    for i, matrix in enumerate(matrices(a, count, dtype, n, n, lda)):
        matrix[:], status[i] = factor(matrix, lower=fill == 0)
        matrix[other.T if fill == 0 else other] = 7  # Workspace.


def library(*routines, **constants):
    typed = {
        f"{letter}{routine.__name__}Batched": functools.partial(routine, dtype)
        for routine in routines
        for letter, dtype in (("s", np.float32), ("d", np.float64))
    }
    return SimpleNamespace(**typed, **constants)


class Compiler:
    """Builds each kernel once, against one copy of the block scheduler."""

    def __init__(self, folder):
        self.folder, self.kernels = folder, {}
        # Fortified longjmp refuses to change stacks, and so does a shadow stack.
        flags = ["-O2", "-U_FORTIFY_SOURCE", "-fcf-protection=none", HERE / "host_blocks.cpp"]
        self.blocks = self.build("blocks.so", flags)

    def build(self, name, arguments, source=None):
        command = ["g++", "-shared", "-fPIC", "-o", self.folder / name, *arguments]
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(str(self.folder / name))

    def kernel(self, source, name, options):
        if (key := (source, options)) not in self.kernels:
            flags = ["-O1", "-fno-strict-aliasing", "-nostdinc", "-include", HERE / "host_cuda.h"]
            inputs = ["-xc++", "-", "-xnone", self.folder / "blocks.so"]
            self.kernels[key] = self.build(
                f"{len(self.kernels)}.so", [*flags, *options, *inputs], source
            )
        return getattr(self.kernels[key], name)


def make(compiler):
    """The module. `cupy.launches` lists (kernel, device, stream)."""
    cupy = types.ModuleType("cupy")
    current = cupy.current = SimpleNamespace(device=0, stream=0, allocator=None)
    cupy.launches, cupy.events = [], []

    class Scope(contextlib.AbstractContextManager):
        def __init__(self, field, value):
            self.field, self.value = field, value

        def __enter__(self):
            self.before = getattr(current, self.field)
            setattr(current, self.field, self.value)

        def __exit__(self, *error):
            setattr(current, self.field, self.before)

    class Event:
        def __init__(self, disable_timing):
            self.done = False

        def record(self):
            cupy.events.append(self)

    class RawKernel:
        def __init__(self, code, name, options):
            self.name, self.function = name, compiler.kernel(code, name, options)

        def __call__(self, grid, block, args, shared_mem):
            arrays = [x for x in args if isinstance(x, Array)]
            assert all(isinstance(x, Array | np.int32 | np.int64 | np.uintp) for x in args)
            assert shared_mem <= 48 * 1024  # More is only given on request.
            assert all(x.flags.c_contiguous for x in arrays)
            cupy.launches.append((self.name, current.device, current.stream))
            words = (ctypes.c_long * 8)(*(x.data.ptr if isinstance(x, Array) else x for x in args))
            outcome = compiler.blocks.launch(self.function, *grid, *block, shared_mem, words)
            assert outcome == 0, ["", "threads diverged", "shared memory overrun"][outcome]
            assert all((x.guard == 0x5A).all() for x in arrays[1:])

    for name in NUMPY_NAMES.split():
        setattr(cupy, name, on_device(getattr(np, name)))
    cupy.ndarray, cupy.asarray, cupy.RawKernel = Array, asarray, RawKernel
    cupy.empty = functools.partial(empty, current)
    cupy.from_dlpack = lambda x: x.__dlpack__(stream=current.stream or 1)
    constants = {"OP_N": 0, "OP_T": 1, "SIDE_LEFT": 0, "DIAG_NON_UNIT": 0}
    constants |= {"FILL_MODE_LOWER": 0, "FILL_MODE_UPPER": 1}
    cupy.cuda = SimpleNamespace(
        cublas=library(
            getrf, getri, getrs, trsm, **{f"CUBLAS_{k}": v for k, v in constants.items()}
        ),
        cusolver=library(potrf),
        device=SimpleNamespace(get_cublas_handle=object, get_cusolver_handle=object),
        Device=functools.partial(Scope, "device"),
        Event=Event,
        using_allocator=functools.partial(Scope, "allocator"),
        UnownedMemory=lambda address, size, owner, device: (address, owner),
        MemoryPointer=lambda memory, offset: memory,
        Stream=SimpleNamespace(
            null=Scope("stream", 0),
            from_external=lambda stream: Scope("stream", stream.__cuda_stream__()[1]),
        ),
    )
    return cupy
