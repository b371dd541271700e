"""An LRU cache of the plain operands of one connection: none is prepared or sent twice.

Only values without a label come here, so whether one is found says nothing about any table.
"""

import contextlib
import hashlib
import weakref
from typing import Any

import numpy as np

from glovebox.core.types import Array
from glovebox.enclave.memory import Lease, Memory
from glovebox.enclave.shares.arithmetic import Scales
from glovebox.enclave.shares.passes import is_transposed
from glovebox.wire.codec import NoRoomError

MAX_WEIGHTS = 256


class WeightCache:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._names: dict[object, tuple[weakref.ref[Array], bytes]] = {}
        self._scales: dict[bytes, tuple[Scales, Lease]] = {}

    def name(self, x: Array, source: Array | None) -> bytes:
        """A hash of `x`. A view of a `source` that never changes is hashed only once."""
        view = x.ctypes.data, x.shape, x.strides
        if source is not None and view in self._names and self._names[view][0]() is source:
            return self._names[view][1]
        digest = hashlib.sha256(repr((x.shape, is_transposed(x))).encode())
        digest.update(np.ascontiguousarray(x.T if is_transposed(x) else x).data)
        if source is not None:
            _put(self._names, view, (weakref.ref(source), digest.digest()))
        return digest.digest()

    def find(self, name: bytes) -> Scales | None:
        if name not in self._scales:
            return None
        _put(self._scales, name, self._scales[name])
        return self._scales[name][0]

    def keep(self, name: bytes, scales: Scales) -> None:
        with contextlib.suppress(NoRoomError):
            lease = Lease(self._memory, sum(x.nbytes for x in scales if isinstance(x, np.ndarray)))
            _put(self._scales, name, (scales, lease))

    def forget(self) -> None:
        self._scales.clear()


def _put(cache: dict[Any, Any], key: object, value: object) -> None:
    cache.pop(key, None)
    cache[key] = value
    if len(cache) > MAX_WEIGHTS:
        del cache[next(iter(cache))]
