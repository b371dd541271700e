"""Errors that name the op, and the line of the user's code that led to it."""

import os
import sys
import sysconfig
import traceback
from pathlib import Path
from typing import Any

import torch

from glovebox.errors import Error
from glovebox.torch import internals

_LIBRARIES = (
    *(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1])),
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib")),
    "<frozen",
)


def located(error: Error, op: Any) -> Error:
    """The error again, of the same class, with the op before it and the user's line after it."""
    message = f"{op}: {error}"
    if node := internals.backward_node():
        message += (
            f"\nIt arose in the gradient of an earlier op, in {node}. To see that op's line, run "
            "the step under torch.autograd.detect_anomaly(check_nan=False)"
        )
    for frame in reversed(traceback.extract_stack(sys._getframe())):
        if not frame.filename.startswith(_LIBRARIES):
            message += f'\nCalled from "{frame.filename}", line {frame.lineno}: {frame.line}'
            break
    error.args = (message,)
    return error
