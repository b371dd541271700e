"""The C++ core, which is missing where Glovebox was installed without a compiler."""

import functools
import importlib
from typing import Any


@functools.cache
def module() -> Any:
    try:
        return importlib.import_module("glovebox._native")
    except ImportError:
        return None


def kernels() -> Any:
    """The kernels for this processor's best instruction set, or None."""
    return module() and module().targets[0]
