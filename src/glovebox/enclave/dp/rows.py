"""Brings each sampled batch's rows to the mechanism, a microbatch at a time.

Under a guarded label, which rows were sampled is as secret as they are. An oblivious gather passes
over the whole table, so one fetches the rows of many steps. When that happens depends on the
number of steps taken alone.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np

from glovebox.core.types import INT64, Array, TensorType
from glovebox.enclave.dp.per_example import PerExampleProgram
from glovebox.enclave.dp.programs import plan_features
from glovebox.enclave.dp.sampling import Sampler
from glovebox.enclave.store import Store
from glovebox.primitives.index import gather

_ROWS_AT_ONCE = 2048
# The indices to draw at once, at least, and the sampler's bytes for each.
_MIN_SLOTS, _BYTES_PER_SLOT = 1 << 14, 64
# About the cost, as `Op.cost` counts, of each byte of a row in an oblivious gather.
_COST_PER_BYTE = 8


class RowSource:
    """Gives the `values` of the per-example program for the `rows` of `columns`.

    Those are its columns or, if `limit` bytes can cache them, its features: what no step changes.
    """

    def __init__(
        self,
        example: PerExampleProgram,
        rows: Array,
        columns: Sequence[Array],
        guarded: bool,
        reused: bool,
        limit: int,
    ) -> None:
        self._rows, self._columns, self._guarded, self._limit = rows, columns, guarded, limit
        self.values: Sequence[int] = example.row[1:]
        features, cost = example.features
        stored, cached = _record(example, self.values), _record(example, features)
        extra = guarded * _COST_PER_BYTE * (cached.itemsize - stored.itemsize)
        self._record, self._features = stored, None
        if reused and 0 < len(rows) * cached.itemsize <= limit and extra <= cost:
            step = plan_features(example, min(len(rows), _ROWS_AT_ONCE), guarded)
            if step.bytes <= limit:
                self.values, self._record, self._features = features, cached, step
        # One gather of whole records costs far less than one for each column.
        fits = 0 < len(rows) * self._record.itemsize <= limit
        self._packs = fits and (guarded or self._features is not None)
        self._lookup = gather.constant_time(guarded, guarded)

    def reserve(
        self, rate: float, steps: int, slots: int, size: int, store: Store, numbers: Array | None
    ) -> None:
        """Take memory for batches of `slots` rows, in microbatches of `size`. Sets `scratch`."""
        rows, record = len(self._rows), self._record
        # Up to a few times the table's length, more rows at once make each one cheaper.
        room = max(self._limit // (record.itemsize + _BYTES_PER_SLOT), rows // 16)
        wanted = min(room, max(_MIN_SLOTS, 4 * rows * self._guarded))
        steps = min(steps, max(1, wanted // slots))
        ahead = min(steps * slots, max(1, self._guarded * wanted // size) * size)
        own = [] if numbers is None else [numbers[self._rows]]
        self._sampler = Sampler(rows, rate, steps, slots, self._guarded, *own)
        self._size, self._slots, self._stop = size, slots, store.stop
        held = (self._packs * rows + ahead) * record.itemsize + 8 * (steps * slots + ahead)
        self._lease = store.lease(held + sum(x.nbytes for x in own))
        self._table = np.zeros(self._packs * rows, record)
        self._indices, self._places = np.empty(steps * slots, INT64), np.empty(ahead, INT64)
        if self._packs:
            self._lookups = [(_words(self._table), _words(fetched := np.empty(ahead, record)))]
            self._fetched = [fetched[str(place)] for place in range(len(self.values))]
        else:
            self._fetched = [np.empty((ahead, *x.shape[1:]), x.dtype) for x in self._columns]
            self._lookups = [(self._rows, self._places)]
            self._lookups += zip(self._columns, self._fetched, strict=True)
        # The next batch's place in `_indices`, and that of the rows in `_fetched`.
        self._next, self._held = len(self._indices), -1
        types = [[TensorType(x.shape, x.dtype) for x in pair] for pair in self._lookups]
        ids = [TensorType((count,), INT64) for count in (ahead, steps * slots % ahead)]
        work = [self._lookup.scratch(out, table, x) for table, out in types for x in ids]
        copied = self._packs * min(rows, _ROWS_AT_ONCE) * record.itemsize
        work.append(2 * (self._features.bytes if self._features else copied))
        self.scratch = max(self._sampler.bytes, *work)

    def prepare(self, constants: Sequence[Array]) -> None:
        """Read the rows into the table of records, if there is to be one."""
        if not self._packs:
            return
        frame = self._features.begin(self._stop, constants) if self._features else None
        for start in range(0, len(self._rows), _ROWS_AT_ONCE):
            rows = self._rows[start : start + _ROWS_AT_ONCE]
            found: Iterable[Array] = (column[rows] for column in self._columns)
            if frame:
                indices = np.arange(start, start + len(rows))
                for slot, x in zip(frame.slots, chain(found, [indices]), strict=True):
                    slot[: len(rows)], slot[len(rows) :] = x.reshape(len(rows), -1), 0
                frame.step()
                found = frame.outputs
            for place, x in enumerate(found):
                field = self._table[str(place)][start : start + len(rows)]
                field[...] = x[: len(rows)].reshape(field.shape)
        self._packs = False

    def batch(self) -> Iterator[list[Array]]:
        """A fresh batch, as each microbatch's indices and values. It may be left unfinished."""
        if self._next == len(self._indices):
            self._indices[...] = self._sampler.draw(self._stop).ravel()
            self._next, self._held = 0, -1
        self._next += self._slots
        for start in range(self._next - self._slots, self._next, self._size):
            place = start % len(self._places)
            if self._held != start - place:
                self._fetch(self._indices[start - place :][: len(self._places)])
                self._held = start - place
            values = [x[place : place + self._size] for x in self._fetched]
            yield [self._indices[start : start + self._size], *values]

    def _fetch(self, indices: Array) -> None:
        for table, out in self._lookups:
            self._lookup.kernel(table, indices, out=out[: len(indices)])
            if out is self._places:
                indices = out[: len(indices)]


def _record(example: PerExampleProgram, values: Sequence[int]) -> np.dtype:
    """Holds these values of one row, and an empty field that pads it to whole words."""
    types = [example.types[value] for value in values]
    fields = [(str(place), type.dtype, (type.size,)) for place, type in enumerate(types)]
    widest_first = sorted(fields, key=lambda field: -field[1].itemsize)
    return np.dtype([("word", np.int32, (0,)), *widest_first], align=True)


def _words(records: Array) -> Array:
    return records.view(np.int32).reshape(len(records), records.itemsize // 4)
