"""Sealed rows that the host keeps in a file, and sends to the enclave when they are needed."""

import io
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO

import numpy as np

from glovebox.client import caveats
from glovebox.client.session import Handle, Session
from glovebox.client.workspace import room_to_cache
from glovebox.core.program import Instruction, Program
from glovebox.core.types import Array, TensorType, named_dtype
from glovebox.errors import IntegrityError
from glovebox.primitives.shape import Broadcast
from glovebox.rows.row_rules import Rows, as_array
from glovebox.rows.sealed_names import NamesRecord
from glovebox.sealed.files import read_header
from glovebox.sealed.header import Header
from glovebox.sealed.offsets import block_span
from glovebox.sealed.table import BLOCK_SIZE
from glovebox.wire.requests import FetchDataRequest, FetchRequest, SpoolDataRequest, SpoolRequest


class Source:
    """The columns of one table. Without a `file`, they are all in the enclave from the start."""

    # Whether these are rows that the enclave computed, and not an owner's table.
    is_spool = False

    def __init__(
        self, session: Session, header: Header, name: str, file: IO[bytes] | None = None
    ) -> None:
        self.session, self.header, self.rows = session, header, header.rows
        self._name, self._file = name, file
        # Only a table that was loaded has one.
        self.names: NamesRecord | None = None
        # The enclave's reader of this table, which has its key and its label.
        self.handle = Handle(session)
        self.whole = weakref.WeakValueDictionary[int, Handle]()
        if file is not None:
            weakref.finalize(self, file.close)

    def type(self, column: int, rows: int | None = None) -> TensorType:
        spec = self.header.columns[column]
        return TensorType(
            (self.rows if rows is None else rows, *spec.shape), named_dtype(spec.dtype)
        )

    def resident(self, columns: Sequence[int]) -> list[Handle]:
        """Whole columns in the enclave. They stay while they are held, or while they are cached."""
        found = {column: self.whole.get(column) for column in columns}
        if missing := [column for column, handle in found.items() if handle is None]:
            size = sum(self.type(column).nbytes for column in missing)
            with room_to_cache(self.session, size) as cache:
                handles = self.fetch(missing, range(self.rows))
            self.whole.update(zip(missing, handles, strict=True))
            if cache:
                self.session.column_cache.setdefault(self, []).extend(handles)
        return [self.whole[column] for column in columns]

    def fetch(self, columns: Sequence[int], rows: Rows) -> list[Handle]:
        """Some columns' `rows`, which must not descend, as values in the enclave."""
        session, fetch = self.session, Handle(self.session)
        handles = [Handle(session, self.type(column, len(rows))) for column in columns]
        session.call(FetchRequest(fetch.id, self.handle.id, list(columns), len(rows)))
        ids = [handle.id for handle in handles]
        try:
            for piece in self._pieces(rows):
                blocks, picks = list(piece), list(piece.values())
                request = FetchDataRequest(fetch.id, ids, blocks, picks, self._read(blocks))
                (free,) = session.call(request).free
        except IntegrityError as error:
            raise IntegrityError(f"{self._name} has changed since it was read: {error}") from None
        for handle in handles:
            handle.free, handle.caveats = free, self.handle.caveats
        return handles

    def _pieces(self, rows: Rows) -> Iterator[dict[int, Array | None]]:
        """For each request: its blocks, with the rows that are wanted of each, or None for all."""
        size, piece = self.header.block_rows, dict[int, Array | None]()
        most = max(1, self.session.sizes.piece // (size * (self.header.row_size + 8)))
        if not isinstance(rows, range) or rows.step != 1:
            rows = as_array(rows)
        done = 0
        while done < len(rows):
            block = int(rows[done]) // size
            stored = range(block * size, min((block + 1) * size, self.header.rows))
            if isinstance(rows, range):
                own: Rows = rows[done : stored.stop - rows.start]
                whole = own == stored
            else:
                own = rows[done : rows.searchsorted(stored.stop)]
                whole = len(own) == len(stored) and np.array_equal(own, as_array(stored))
            piece[block] = None if whole else as_array(own) - stored.start
            done += len(own)
            if len(piece) == most or done == len(rows):
                yield piece
                piece = {}

    def _read(self, blocks: list[int]) -> Array:
        assert self._file is not None
        return read_spans(self._file, [block_span(self.header, block) for block in blocks])


class Spool(Source):
    """Up to `rows` rows that the enclave seals, with their label, for a temporary file.

    Only the connection that wrote them can read them back, and the file has no name.
    """

    is_spool = True

    def __init__(
        self, session: Session, types: Sequence[TensorType], rows: int, block_size: int = BLOCK_SIZE
    ) -> None:
        handle = Handle(session)
        named = [(type.dtype.name, type.shape) for type in types]
        data = session.call(SpoolRequest(handle.id, rows, named, block_size)).data
        self._output = temporary_file()
        super().__init__(
            session, read_header(io.BytesIO(data.data)), "a temporary file", self._output
        )
        self.handle, self.rows = handle, 0
        write_all(self._output, data.data)

    def append(self, columns: Sequence[Handle]) -> None:
        reply = self.session.call(SpoolDataRequest(self.handle.id, [h.id for h in columns]))
        write_all(self._output, reply.data.data)
        self.handle.free = reply.free
        self.handle.caveats = caveats.union(h.caveats for h in (self.handle, *columns))
        self.rows += columns[0].type.shape[0]

    def finish(self) -> None:
        """Make the rows so far readable. If they stop short, zeros fill up their last block."""
        rows = self.rows
        if gap := min(-rows % self.header.block_rows, self.header.rows - rows):
            types = [self.type(column, gap) for column in range(len(self.header.columns))]
            program = Program(
                tuple(TensorType((), type.dtype) for type in types),
                tuple(Instruction(Broadcast(t.shape), (i,)) for i, t in enumerate(types)),
                tuple(range(len(types), 2 * len(types))),
            )
            self.append(self.session.run(program, [np.zeros((), t.dtype) for t in types], types))
        self.rows = rows

    def discard(self) -> None:
        """Remove the file now, though a traceback may still refer to this object."""
        self._output.close()


def temporary_file() -> IO[bytes]:
    with _in_temporary_folder():
        # Without a buffer, so that a full disk is met in `write_all` and never on closing.
        return tempfile.TemporaryFile(buffering=0)


def write_all(file: IO[bytes], data: bytes | memoryview) -> None:
    """To a temporary file."""
    rest = memoryview(data)
    with _in_temporary_folder():
        while rest:
            rest = rest[file.write(rest) :]


def read_spans(file: IO[bytes], spans: Sequence[tuple[int, int]]) -> Array:
    """The bytes at these offsets and sizes, one after another."""
    data, done = np.empty(sum(size for _, size in spans), np.uint8), 0
    for offset, size in spans:
        if os.preadv(file.fileno(), [data[done : done + size].data], offset) < size:
            raise IntegrityError("The file is cut short. Copy it again, and load it.")
        done += size
    return data


@contextmanager
def _in_temporary_folder() -> Iterator[None]:
    """The file has no name, so an error would be blamed on the one that the user is writing."""
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"{error.strerror}. Sealed rows are kept in the temporary folder meanwhile; make room "
            "there, or name another folder in tempfile.tempdir, or in TMPDIR before Python starts",
            tempfile.tempdir,
        ) from None
