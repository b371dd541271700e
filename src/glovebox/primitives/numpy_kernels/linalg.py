"""Gives the matrix ops LAPACK for large matrices. An enclave with the C++ core does without it.

Without the core they use LAPACK at every size, and say so on their first use.
"""

import functools
import logging
from typing import Any

from glovebox.core import native
from glovebox.errors import UnsupportedError
from glovebox.primitives import factorizations
from glovebox.primitives.numpy_kernels import lapack

# From here LAPACK has nearly caught up, and it can put many threads to work on one matrix.
LAPACK_SIZE = 768


@functools.cache
def _no_core() -> None:
    if not lapack.is_available():
        raise UnsupportedError("gb.linalg needs Glovebox's C++ core or LAPACK")
    logging.getLogger("glovebox").warning(
        "Glovebox was built without its C++ core, so gb.linalg is slow on small matrices. "
        "Install a C++17 compiler, and then Glovebox again."
    )


def _lapack_for(n: int) -> Any:
    wanted = n >= LAPACK_SIZE or factorizations.core_kernels() is None
    return lapack if wanted and lapack.is_available() else None


factorizations.lapack_for = _lapack_for
if native.module() is None:
    factorizations.core_kernels = _no_core
