"""Runs programs through the planner in this process, on memory that shows every mistake."""

import contextlib
import ctypes
import mmap
from unittest import mock

import numpy as np

from glovebox import _native
from glovebox.core import native, tree
from glovebox.core.lower import lower
from glovebox.core.program import check
from glovebox.core.secret import placeholder
from glovebox.core.types import TensorType
from glovebox.enclave import executor, planner
from glovebox.primitives import compiled
from glovebox.primitives.numpy_kernels import uncompiled

TARGETS = {target.__name__.split(".")[-1]: target for target in _native.targets}
_protect = ctypes.CDLL(None).mprotect


def fenced(size, poison=0xFF):
    """Bytes that end at a page which cannot be touched, so that an overrun is a crash."""
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.uint8)
    assert _protect(ctypes.c_void_p(memory.ctypes.data + pages), mmap.PAGESIZE, 0) == 0
    start = (pages - size) // 8 * 8
    memory[:pages] = poison
    return memory[start : start + size]


def fenced_copy(array):
    copy = np.ndarray(array.shape, array.dtype, fenced(array.nbytes))
    copy[...] = array
    copy.flags.writeable = False
    return copy


def record(function, arrays):
    """The program of a function of Secrets, and all its inputs."""
    inputs = [placeholder(TensorType(x.shape, x.dtype)) for x in arrays]
    program, sources = lower(tree.leaves(function(*inputs)), inputs)
    return program, [fenced_copy(x) for x in (*arrays, *sources[len(arrays) :])]


@contextlib.contextmanager
def machine(target=_native.targets[0], threads=2, poison=0xFF):
    """With no target, as if the C++ core had not been built."""
    with (
        mock.patch.object(native, "kernels", return_value=target),
        mock.patch.object(compiled, "kernels", target or uncompiled),
        mock.patch.object(planner, "thread_count", return_value=threads),
        mock.patch.object(planner, "_SHORT_PROGRAM", -1),
        mock.patch.object(executor, "allocate", lambda size: fenced(size, poison)),
    ):
        yield


def plan(program, owned=0, guarded=False):
    """`guarded` is True for every input, or else the inputs to guard."""
    inputs = range(len(program.inputs)) if guarded is True else guarded or ()
    return planner.plan(program, check(program), owned, guarded=inputs)


def run(program, inputs, loop=None, guarded=False, **setting):
    with machine(**setting):
        planned = plan(program, loop.carried + loop.scanned if loop else 0, guarded)
        frame = executor.Frame(planned, inputs)
        return frame.run_loop(loop) if loop else frame.run()


def compute(function, *arrays, **setting):
    return run(*record(function, arrays), **setting)
