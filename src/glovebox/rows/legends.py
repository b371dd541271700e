"""The category names that a result carries, so that it opens without its tables' files or keys.

A legend is int32 words: the text of names, and then where each name starts and stops in it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.client.session import Handle
from glovebox.core.secret import Secret, constant
from glovebox.core.types import INT32
from glovebox.ops.categories import codes_in, names_of
from glovebox.ops.elementwise import maximum
from glovebox.ops.encodings import warn
from glovebox.ops.names import CategorySet
from glovebox.ops.select import astype, where
from glovebox.ops.shape import broadcast_to, concatenate
from glovebox.primitives.index import scatter_add
from glovebox.rows.aggregate import Aggregate, aggregate
from glovebox.rows.sealed_names import BYTE_PLACES, NamesRecord, SealedNames
from glovebox.sealed.description import Codes, NameList
from glovebox.sealed.names import WORD_SIZE, names_before

# Choosing among a column's names takes time for each name and each batch of the text.
MAX_CHOSEN = 1 << 16
# How many times more memory a word takes while it is blanked than while it is only read.
_WORK = 4


@dataclass
class _Legend:
    """`lists` are public names, or columns of `record`, by the word at which their spans start."""

    record: NamesRecord | None
    size: int
    text: bytes = b""
    lists: dict[int, CategorySet] = field(default_factory=dict)


class Legends:
    """One for each table with secret names, and one for each list of public names.

    They become a result's arrays from the index `first` on.
    """

    def __init__(self, runtime: Runtime, first: int) -> None:
        self._runtime, self._first = runtime, first
        self._legends: dict[object, _Legend] = {}
        # The columns that hold codes of each list, with the code of its first name there.
        self._users: dict[CategorySet, list[tuple[Secret, int]]] = {}

    def add(self, column: Secret) -> Codes:
        """The column has no mask: its dropped rows are gaps already."""
        lists, offset = [], 0
        for names in names_of(column).parts():
            lists.append(self._place(names))
            self._users.setdefault(names, []).append((column, offset))
            offset += names.count
        return Codes(lists)

    @property
    def sizes(self) -> list[int]:
        return [legend.size for legend in self._legends.values()]

    @property
    def labels(self) -> list[Handle]:
        """A value of each table whose names are secret."""
        return [legend.record.label for legend in self._legends.values() if legend.record]

    def write(
        self, write: Callable[[int, Handle], None], only_used: bool, joint: bool = True
    ) -> None:
        """Another owner may open a `joint` file, so it gets no secret names of other columns.

        With `only_used`, nor does it get those that no row holds.
        """
        for index, legend in enumerate(self._legends.values(), self._first):
            for words in self._words(legend, only_used and joint, joint):
                write(index, *self._runtime.handles([words]))

    def _place(self, names: CategorySet) -> NameList:
        if isinstance(names, SealedNames):
            key: object = names.record
            new = _Legend(names.record, text_size(names.record))
        else:
            key, text = names.public, b"".join(_texts(names))
            text += bytes(-len(text) % WORD_SIZE)
            new = _Legend(None, len(text) // WORD_SIZE, text)
        legend = self._legends.setdefault(key, new)
        same = (at for at, own in legend.lists.items() if own is names or not legend.record)
        if (start := next(same, None)) is None:
            start, legend.size = legend.size, legend.size + 2 * names.count
            legend.lists[start] = names
        return NameList(self._first + list(self._legends).index(key), start, names.count)

    def _words(self, legend: _Legend, only_used: bool, joint: bool) -> Iterator[Secret]:
        if legend.record is None:
            (names,) = legend.lists.values()
            ends = np.cumsum([0, *map(len, _texts(names))])
            words = np.append(np.frombuffer(legend.text, "<i4"), np.stack([ends[:-1], ends[1:]], 1))
            step = self._runtime.session.sizes.piece // WORD_SIZE
            yield from (constant(words[at : at + step], INT32) for at in range(0, len(words), step))
            return
        columns = [names for names in legend.lists.values() if isinstance(names, SealedNames)]
        chosen = {names: self._used_spans(names) if only_used else None for names in columns}
        if joint:
            ranges = [span for names in columns for span in chosen[names] or [_whole_span(names)]]
            yield from _blanked_text(legend.record, ranges)
        else:
            yield from _text(legend.record)
        for names in columns:
            yield from (spans.astype(INT32) for spans in chosen[names] or _spans(names))

    def _used_spans(self, names: SealedNames) -> list[Secret] | None:
        if names.count > MAX_CHOSEN:
            warn(
                f"This result depends on several tables, and holds all {names.count:,} category "
                f"names of {names.encoding.column!r}, even those of no row in it. If the tables "
                "have different owners, ask for that column to be sealed with --id."
            )
            return None
        rows = reduce(maximum, [self._tally(*user, names.count) for user in self._users[names]])
        (used,), found, done = self._runtime.materialize([rows > 0]), [], 0
        for spans in _spans(names):
            kept = where(used[done : done + len(spans), None], spans, 0)
            found += self._runtime.materialize([kept])
            done += len(spans)
        return found

    def _tally(self, column: Secret, offset: int, count: int) -> Secret:
        """int32 [count]: 1 for each code from `offset` on that a row holds."""
        codes = codes_in(column) - offset

        def partial(ids: Secret) -> Secret:
            zeros, one = broadcast_to(constant(0, INT32), count), constant(1, INT32)
            return astype(scatter_add(zeros, ids, broadcast_to(one, ids.shape)) > 0, INT32)

        if not codes.ndim or not codes.size:
            return partial(codes)
        tally: Aggregate[Secret] = Aggregate([codes], partial, maximum, lambda x: x)
        found: Secret = aggregate(self._runtime, [tally])[0]
        return found


def text_size(record: NamesRecord) -> int:
    """The words between the names' lengths and their keys."""
    return record.text_words - names_before(record.header)


def reading_words(record: NamesRecord) -> Iterator[Secret]:
    """Those words with every name blanked, which leaves how the table's cells were read."""
    count = names_before(record.header)
    start = record.text_offset(count) - WORD_SIZE * count
    stop = constant([[WORD_SIZE * text_size(record)]])
    return _blanked_text(record, [concatenate([start.reshape(1, 1), stop], 1)])


def _texts(names: CategorySet) -> list[bytes]:
    return [name.encode(errors="replace") for name in names.public or ()]


def _text_offset(names: SealedNames, index: int) -> Secret:
    record = names.record
    return record.text_offset(names.first + index) - WORD_SIZE * names_before(record.header)


def _spans(names: SealedNames) -> Iterator[Secret]:
    """int64 [few, 2] at a time: the bytes at which each name starts and stops in the legend."""
    offset = _text_offset(names, 0)
    for lengths in names.record.batches(names.first, names.count, work=_WORK):
        stops = offset + lengths.cumsum(0)
        spans = concatenate([stops - lengths, stops], 1)
        spans, offset = names.record.runtime.materialize([spans, stops[-1, 0]])
        yield spans


def _whole_span(names: SealedNames) -> Secret:
    return concatenate([_text_offset(names, at).reshape(1, 1) for at in (0, names.count)], 1)


def _text(record: NamesRecord, work: int = 1) -> Iterator[Secret]:
    first = names_before(record.header)
    return record.batches(first, record.text_words - first, work=work)


def _blanked_text(record: NamesRecord, ranges: Sequence[Secret]) -> Iterator[Secret]:
    """The record's text, with zeros for each byte that is in none of the [start, stop] `ranges`."""
    done = 0
    for words in _text(record, _WORK):
        steps = broadcast_to(constant(0, INT32), WORD_SIZE * len(words))
        for spans in ranges:
            signs = broadcast_to(constant([1, -1], INT32), spans.shape)
            steps = scatter_add(steps, maximum(spans - done, 0), signs)
            (steps,) = record.runtime.materialize([steps])
        kept = (steps.cumsum() > 0).reshape(-1, WORD_SIZE)
        yield words & where(kept, 255 * BYTE_PLACES, 0).sum(-1, keepdims=True).astype(INT32)
        done += WORD_SIZE * len(words)
