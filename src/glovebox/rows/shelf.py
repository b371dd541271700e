"""Where a sort's records wait between passes: in spare memory, and beyond that in a spool."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from glovebox.core.secret import Secret
from glovebox.core.types import INT32, TensorType
from glovebox.rows.blocks import Job
from glovebox.rows.source import Spool
from glovebox.sealed.table import BLOCK_SIZE


class Piece(NamedTuple):
    """`place` is its number in memory, or its rows in the spool."""

    shelf: "Shelf"
    place: int | range

    def take(self) -> Secret:
        """Its records. They can be taken once."""
        return self.shelf.take(self.place)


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

    def put(self, pieces: Sequence[Secret]) -> list[Piece]:
        values = self._job.runtime.materialize([x.reshape(-1, self._row.size) for x in pieces])
        return [Piece(self, self._place(rows)) for rows in values]

    def take(self, place: int | range) -> Secret:
        if isinstance(place, range):
            assert self._spool is not None
            rows = self._job.runtime.stored(*self._spool.fetch([0], place))
        else:
            rows = self._kept.pop(place)
            self._job.spare += len(rows) * self._row.nbytes
        return rows.reshape(-1, self._length)

    def discard(self) -> None:
        self._kept.clear()
        if self._spool is not None:
            self._spool.discard()
            self._spool = None

    def _place(self, rows: Secret) -> int | range:
        job = self._job
        if (size := len(rows) * self._row.nbytes) <= job.spare:
            job.spare -= size
            self._kept[number := next(self._numbers)] = rows
            return number
        if self._spool is None:
            self._spool = Spool(job.runtime.session, [self._row], self._rows, self._row.nbytes)
        self._spool.append(job.runtime.handles([rows]))
        return range(self._spool.rows - len(rows), self._spool.rows)
