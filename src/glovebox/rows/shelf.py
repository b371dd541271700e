"""Where a sort's records wait between passes: in spare memory, and beyond that in a spool."""

import itertools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from glovebox.core.secret import Secret, type_of
from glovebox.core.types import INT32, TensorType
from glovebox.rows.blocks import Job
from glovebox.rows.source import Spool
from glovebox.sealed.table import BLOCK_SIZE

# A piece's number in memory, or its rows in the spool.
Piece: TypeAlias = int | range


class Shelf:
    """Keeps pieces of `length` records, a power of two, that have up to `words` words in all."""

    def __init__(self, job: Job, words: int, length: int) -> None:
        self._job, self._length = job, length
        # Each row of the spool is a block of its own, so it can be read as soon as it is written.
        self._row = TensorType((min(length, BLOCK_SIZE // INT32.itemsize),), INT32)
        self._rows = words * length // self._row.size
        self._kept, self._numbers = dict[int, Secret](), itertools.count()
        self._spool: Spool | None = None
        job.shelves.add(self)

    def put(self, pieces: Secret) -> list[Piece]:
        """`pieces` is [count, words, ...]. All stay in memory, or all go in one request."""
        job, runtime = self._job, self._job.runtime
        if (size := type_of(pieces).nbytes) <= job.spare:
            job.spare -= size
            each = runtime.materialize([piece.reshape(-1, self._length) for piece in pieces])
            kept = dict(zip(self._numbers, each, strict=False))
            self._kept.update(kept)
            return list(kept)
        if self._spool is None:
            self._spool = Spool(runtime.session, [self._row], self._rows, self._row.nbytes)
        start = self._spool.rows
        self._spool.append(runtime.handles([pieces.reshape(-1, self._row.size)]))
        step = (self._spool.rows - start) // len(pieces)
        return [range(at, at + step) for at in range(start, self._spool.rows, step)]

    def take(self, pieces: Sequence[Piece]) -> list[Secret]:
        """The records of some pieces, in any order. They are asked for once, as they were put."""
        found = [self._kept.pop(piece) for piece in pieces if isinstance(piece, int)]
        self._job.spare += sum(type_of(records).nbytes for records in found)
        if spilled := [piece for piece in pieces if isinstance(piece, range)]:
            assert self._spool is not None
            (handle,) = self._spool.fetch([0], np.concatenate(spilled))
            rows = self._job.runtime.stored(handle)
            ends = itertools.pairwise(itertools.accumulate(map(len, spilled), initial=0))
            found += [rows[start:stop].reshape(-1, self._length) for start, stop in ends]
        return found

    def discard(self) -> None:
        self._kept.clear()
        if self._spool is not None:
            self._spool.discard()
            self._spool = None
