"""Rows in a temporary file that any member of a pool can open, so that they outlast the lead."""

import bisect
import os
from collections.abc import Sequence
from typing import NamedTuple

from glovebox.client import caveats
from glovebox.client.messages import addressed, opened
from glovebox.client.parcels import Parcel
from glovebox.client.runtime import Runtime
from glovebox.client.session import Handle
from glovebox.client.team import Team
from glovebox.core.secret import Secret, constant
from glovebox.core.types import TensorType
from glovebox.ops.shape import concatenate
from glovebox.primitives.index import gather
from glovebox.rows.row_rules import Rows
from glovebox.rows.source import Source, read_spans, temporary_file, write_all
from glovebox.sealed.header import Column, Header

_OUTCOME = "A temporary file has changed, so compute those rows again"
# The most bytes of rows in one parcel. A fetch opens whole parcels.
_BLOCK_BYTES = 1 << 20


class _ParcelPlace(NamedTuple):
    """A parcel's first row, and the offset and size of its header and of its values."""

    start: int
    header: tuple[int, int]
    values: tuple[int, int]


class ParcelSpool(Source):
    """Stands where a Spool of one column stands. Its blocks are parcels, and may be short."""

    is_spool = True

    def __init__(self, runtime: Runtime, team: Team, row: TensorType, rows: int) -> None:
        self._runtime, self._team, self._id = runtime, team, os.urandom(16)
        self._output, self._blocks = temporary_file(), list[_ParcelPlace]()
        self._caveats: tuple[caveats.Caveat, ...] = ()
        self._label: Parcel | None = None
        size = max(1, min(_BLOCK_BYTES, runtime.session.sizes.piece // 2) // row.nbytes)
        column = Column("0", "number", row.dtype.name, row.shape)
        header = Header(self._id + bytes(64), "table", (self._id,), rows, (column,), size)
        super().__init__(runtime.session, header, "a temporary file", self._output)
        self.rows = 0

    @property
    def handle(self) -> Handle:
        """Opened anew, as the rows are, so both have the grants that were loaded last."""
        assert self._label is not None
        return self._open("label", self._label)

    @handle.setter
    def handle(self, _: Handle) -> None:
        """The enclave has no reader of these rows."""

    def append(self, columns: Sequence[Handle]) -> None:
        (column,) = columns
        self._caveats = caveats.union([self._caveats, column.caveats])
        rows, size = self._runtime.stored(column), self.header.block_rows
        parts = [rows[start : start + size] for start in range(0, len(rows), size)]
        label, *blocks = self._runtime.handles([rows[:0], *parts])
        self._label = self._seal("label", label)
        for block in blocks:
            parcel, start = self._seal(f"row {self.rows}", block), self._output.tell()
            write_all(self._output, parcel.raw_header)
            for piece in parcel.pieces:
                write_all(self._output, piece.data)
            header = start, len(parcel.raw_header)
            self._blocks.append(_ParcelPlace(self.rows, header, (sum(header), parcel.nbytes)))
            self.rows += block.type.shape[0]

    def finish(self) -> None:
        """Rows can be read as soon as they are appended."""

    def fetch(self, columns: Sequence[int], rows: Rows) -> list[Handle]:
        runtime, parts, done = self._runtime, list[Secret](), 0
        while done < len(rows):
            place = bisect.bisect(self._blocks, rows[done], key=lambda block: block.start) - 1
            block = self._blocks[place]
            header, values = (read_spans(self._output, [span]) for span in block[1:])
            opened_rows = self._open(f"row {block.start}", Parcel(header.tobytes(), [values]))
            stored = runtime.stored(opened_rows)
            own = rows[done : bisect.bisect_left(rows, block.start + len(stored))]
            if isinstance(own, range):
                part = stored[own.start - block.start : own.stop - block.start : own.step]
            else:
                part = gather(stored, constant(own - block.start))
            parts += runtime.materialize([part])
            done += len(own)
        return runtime.handles([concatenate(parts)]) * len(columns)

    def _seal(self, what: str, value: Handle) -> Parcel:
        return self._team.seal(self._runtime, addressed(self._purpose(what), [value]))

    def _open(self, what: str, parcel: Parcel) -> Handle:
        (value,) = opened(self.session, self._purpose(what), parcel, _OUTCOME)
        value.caveats = self._caveats
        return value

    def _purpose(self, what: str) -> str:
        return f"spool {self._id.hex()}, {what}"
