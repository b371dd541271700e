"""The ops that the enclave runs, each a class with all its rules. Importing registers them all.

The enclave trusts this package, so it imports nothing that only the host needs. The functions
composed of these ops are in `ops`, `nn` and `linalg`.
"""

from glovebox.core import native
from glovebox.primitives import (  # noqa: F401
    activations,
    elementwise,
    factorizations,
    index,
    order,
    patches,
    product,
    random,
    reduce,
    select,
    shape,
    special,
    trees,
)

if native.module() is None:
    from glovebox.primitives import numpy_kernels  # noqa: F401
