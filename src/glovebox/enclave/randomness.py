"""The enclave's cryptographic generator. No host seeds it, and its state is never stored."""

import os

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import DTypeLike

from glovebox.core.types import Array

_ZEROS = memoryview(bytes(1 << 20))
# Some versions of the library want room for a block more than they write.
_SPARE = 16


class Generator:
    """AES-256 in counter mode. Without a `key`, it takes a fresh one from the system."""

    def __init__(self, key: bytes | None = None) -> None:
        cipher = Cipher(algorithms.AES256(key or os.urandom(32)), modes.CTR(bytes(16)))
        self._stream = cipher.encryptor()

    def integers(self, count: int, dtype: DTypeLike) -> Array:
        """Uniform over all values of an integer dtype."""
        size = count * np.dtype(dtype).itemsize
        memory = np.empty(size + _SPARE, np.uint8)
        for start in range(0, size, len(_ZEROS)):
            self._stream.update_into(_ZEROS[: size - start], memory.data[start:])
        return memory[:size].view(dtype)
