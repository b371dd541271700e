"""Makes PyTorch's autograd engine safe on a device that is written in Python.

The engine asks the device's guard for its type from C++ that may not throw. It does so even while
a Python exception is on its way out of a gradient. Any error there would abort the process.
"""

import ctypes
import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any

import torch

from glovebox.client import interrupts

_TYPE = torch._C._autograd.DeviceType.PrivateUse1
# Runs no bytecode, so Ctrl-C cannot strike inside it.
_type_at_once = itertools.repeat(_TYPE).__next__
# ctypes raises the interpreter's pending exception, if there is one, after any call of its API.
_raise_pending = ctypes.pythonapi.PyErr_Occurred


class _Passes(threading.local):
    depth = 0
    error: BaseException | None = None


_passes = _Passes()
# One entry for each backward pass that is running, on any thread.
_running: list[None] = []


def _type_despite_error() -> Any:
    try:
        _raise_pending()
    except BaseException as error:
        _passes.error = error
    return _TYPE


class PythonGuard(torch._C._acc.DeviceGuard):  # type: ignore[misc]
    type_: Any = staticmethod(_type_at_once)


def wrap_engine(afterwards: Callable[[Any], None]) -> None:
    """Guard every backward pass. `afterwards` gets the roots of each outermost one."""
    original = torch.autograd._engine_run_backward

    @functools.wraps(original)
    def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        # The engine has no worker for this device. On the caller's thread, errors show their line.
        with interrupts.deferred(), torch.autograd.set_multithreading_enabled(False):
            _running.append(None)
            _passes.depth += 1
            PythonGuard.type_ = staticmethod(_type_despite_error)
            try:
                result = original(roots, *args, **kwargs)
            except SystemError as missing:  # The engine found that its exception had been taken.
                raise _passes.error or missing from None
            finally:
                _passes.depth, _passes.error = _passes.depth - 1, None
                _running.pop()
                if not _running:
                    PythonGuard.type_ = staticmethod(_type_at_once)
        if not _passes.depth:
            afterwards(roots)
        return result

    torch.autograd._engine_run_backward = run_backward
