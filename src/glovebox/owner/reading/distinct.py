"""The distinct texts of a column, of which there may be millions."""

import numpy as np
import pyarrow as pa

from glovebox.owner.reading.shapes import bytes_of

_FEW_TEXTS = 1 << 16
_MAX_PARTS = 1 << 10
# A hash table takes several times the memory of its texts, so many are hashed a bucket at a time.
_BUCKETS = 16


class DistinctTexts:
    """Gathers a column's texts, batch by batch."""

    def __init__(self) -> None:
        self._parts: list[pa.Array] = []
        self._count = self._merged = 0

    def add(self, texts: pa.Array) -> None:
        """Add texts that differ from each other."""
        self._parts.append(texts)
        self._count += len(texts)
        if self._count > 4 * self._merged + _FEW_TEXTS or len(self._parts) > _MAX_PARTS:
            self.array()

    def array(self) -> pa.Array:
        """Each text that was added, once."""
        if len(self._parts) > 1 and self._count > _FEW_TEXTS:
            self._parts = _distinct_by_bucket(self._parts)
            pa.default_memory_pool().release_unused()
            self._parts = [pa.concat_arrays(self._parts)]
            pa.default_memory_pool().release_unused()
        elif len(self._parts) > 1:
            self._parts = [pa.chunked_array(self._parts).unique()]
        self._count = self._merged = len(self._parts[0])
        return self._parts[0]


def _distinct_by_bucket(parts: list[pa.Array]) -> list[pa.Array]:
    buckets = [_byte_sums(part) % _BUCKETS for part in parts]
    return [
        pa.chunked_array(
            [part.filter(own == bucket) for part, own in zip(parts, buckets, strict=True)]
        ).unique()
        for bucket in range(_BUCKETS)
    ]


def _byte_sums(texts: pa.Array) -> np.ndarray:
    offsets, data = bytes_of(texts)
    sums, filled = np.zeros(len(texts), np.uint8), offsets[1:] > offsets[:-1]
    sums[filled] = np.add.reduceat(data, offsets[:-1][filled], dtype=np.uint8)
    return sums
