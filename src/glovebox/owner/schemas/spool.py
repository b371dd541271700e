"""Where converted rows wait until they have been counted, since a sealed file starts with that."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_HELD_BYTES = 1 << 25


class BatchSpool:
    """Batches of columns, each a NumPy or an Arrow array. The first few stay in memory.

    The others go to a temporary file in `folder`, under a key that only this object ever has.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._room = folder, _HELD_BYTES
        self._held: list[Sequence[Any]] = []
        self._file: BinaryIO | None = None
        self._cipher = AESGCM(AESGCM.generate_key(256))
        # The offset of each array in the file, which is also its nonce, and then the file's end.
        self._offsets: list[int] = [0]
        self._layouts: list[tuple[np.dtype, tuple[int, ...]] | None] = []

    def add(self, batch: Sequence[Any]) -> None:
        self._room -= sum(array.nbytes for array in batch)
        if self._room >= 0:
            self._held.append(batch)
            return
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            self._layouts = [
                (a.dtype, a.shape[1:]) if isinstance(a, np.ndarray) else None for a in batch
            ]
        for array in batch:
            offset = self._offsets[-1]
            sealed = self._cipher.encrypt(_nonce(offset), _to_bytes(array), None)
            self._offsets.append(offset + self._file.write(sealed))

    def read(self, indices: Sequence[int]) -> Iterator[list[Any]]:
        for batch in self._held:
            yield [batch[index] for index in indices]
        for first in range(0, len(self._offsets) - 1, len(self._layouts) or 1):
            yield [self._read(first + index, self._layouts[index]) for index in indices]

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _read(self, number: int, layout: tuple[np.dtype, tuple[int, ...]] | None) -> Any:
        assert self._file is not None
        start, end = self._offsets[number : number + 2]
        self._file.seek(start)
        plain = self._cipher.decrypt(_nonce(start), self._file.read(end - start), None)
        if layout is None:
            return pa.ipc.open_stream(plain).read_next_batch().column(0)
        return np.frombuffer(plain, layout[0]).reshape(-1, *layout[1])


def _nonce(offset: int) -> bytes:
    return offset.to_bytes(12, "little")


def _to_bytes(array: Any) -> memoryview:
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    batch, sink = pa.record_batch([array], ["cells"]), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return memoryview(sink.getvalue()).cast("B")
