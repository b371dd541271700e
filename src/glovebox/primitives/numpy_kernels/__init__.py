"""The NumPy kernels of ops that always run as steps of the C++ core, where that is present.

An enclave with the core never loads this package. One without it does, and so does the host, which
interprets programs on plain values. Importing it gives each of those ops its `kernel`.
"""

from glovebox.primitives import compiled
from glovebox.primitives.numpy_kernels import elementwise, linalg, random, special, uncompiled  # noqa: F401

compiled.kernels = compiled.kernels or uncompiled
