"""Remembers the plain operands of one connection, so that none is prepared or sent twice.

Only values without a label come here, so whether one is found says nothing about any table.
"""

import contextlib
import hashlib
import weakref
from typing import TypeVar

import numpy as np

from glovebox.core.types import Array
from glovebox.enclave.memory import Lease, Memory
from glovebox.enclave.shares.arithmetic import Scales, is_transposed
from glovebox.wire.codec import NoRoomError

MOST_WEIGHTS = 256

K = TypeVar("K")
V = TypeVar("V")


class Weights:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._names: dict[object, tuple[weakref.ref[Array], bytes]] = {}
        self._scales: dict[bytes, tuple[Scales, Lease]] = {}

    def name(self, x: Array, source: Array | None) -> bytes:
        """A hash of `x`. A view of a `source` that never changes is hashed only once."""
        place = x.ctypes.data, x.shape, x.strides
        if source is not None and place in self._names and self._names[place][0]() is source:
            return self._names[place][1]
        digest = hashlib.sha256(repr((x.shape, is_transposed(x))).encode())
        digest.update(np.ascontiguousarray(x.T if is_transposed(x) else x).data)
        if source is not None:
            _put(self._names, place, (weakref.ref(source), digest.digest()))
        return digest.digest()

    def find(self, name: bytes) -> Scales | None:
        if name not in self._scales:
            return None
        _put(self._scales, name, self._scales[name])
        return self._scales[name][0]

    def keep(self, name: bytes, scales: Scales) -> None:
        with contextlib.suppress(NoRoomError):
            lease = Lease(self._memory, sum(array.nbytes for array in scales if array is not None))
            _put(self._scales, name, (scales, lease))

    def forget(self) -> None:
        self._scales.clear()


def _put(recent: dict[K, V], key: K, value: V) -> None:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > MOST_WEIGHTS:
        del recent[next(iter(recent))]
