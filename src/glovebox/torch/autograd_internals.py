"""Makes PyTorch's autograd safe on a device that is written in Python.

Autograd asks the device's guard for its type from C++ that may not throw, so any Python exception
there would abort the process. There are two: one on its way out of a gradient, and Ctrl-C.
"""

# The `signal` module's wrappers would cost more than the rest of an op.
import _signal as signal  # type: ignore[import-not-found]
import ctypes
import functools
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from glovebox.client import interrupts

_TYPE = torch._C._autograd.DeviceType.PrivateUse1
# ctypes raises the interpreter's pending exception, if there is one, after any call of its API.
_raise_pending = ctypes.pythonapi.PyErr_Occurred


class _AutogradState(threading.local):
    # How many backward passes are inside each other, and the exception that is leaving one.
    depth = 0
    error: BaseException | None = None
    # Whether C++ has looked the guard's method up, and has yet to call it.
    asking = False


_state = _AutogradState()


def _look_up_type(guard: object) -> Callable[[], Any]:
    try:
        if _state.depth:
            _raise_pending()
    except BaseException as error:
        _state.error = error
    _state.asking = True
    # Checked each time, as a notebook puts the default back before each cell.
    is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if is_default and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, _on_ctrl_c)
    return _give_type


def _give_type() -> Any:
    _state.asking = False
    return _TYPE


def _on_ctrl_c(number: int, frame: FrameType | None) -> None:
    if _state.asking or (frame and frame.f_code in (_look_up_type.__code__, _give_type.__code__)):
        interrupts.reraise_later()
    else:
        raise KeyboardInterrupt


class PythonGuard(torch._C._acc.DeviceGuard):  # type: ignore[misc]
    type_ = property(_look_up_type)


def wrap_engine(afterwards: Callable[[Any], None]) -> None:
    """Guard every backward pass. `afterwards` gets the roots of each outermost one."""
    original = torch.autograd._engine_run_backward

    @functools.wraps(original)
    def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        depth = _state.depth
        # The engine has no worker for this device. On the caller's thread, errors show their line.
        with torch.autograd.set_multithreading_enabled(False):
            try:
                _state.depth = depth + 1
                result = original(roots, *args, **kwargs)
            except SystemError as missing:  # The engine found that its exception had been taken.
                raise _state.error or missing from None
            finally:
                _state.depth, _state.error = depth, None
        if not depth:
            afterwards(roots)
        return result

    torch.autograd._engine_run_backward = run_backward
