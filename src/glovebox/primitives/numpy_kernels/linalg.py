"""Without the C++ core the matrix ops use LAPACK at every size, and say so on their first use."""

import functools
import logging

from glovebox.core import native
from glovebox.errors import UnsupportedError
from glovebox.primitives import factorizations, lapack


@functools.cache
def _no_core() -> None:
    if not lapack.is_available():
        raise UnsupportedError("gb.linalg needs Glovebox's C++ core or LAPACK")
    logging.getLogger("glovebox").warning(
        "Glovebox was built without its C++ core, so gb.linalg is slow on small matrices. "
        "Install a C++17 compiler, and then Glovebox again."
    )


if native.module() is None:
    factorizations.core_kernels = _no_core
