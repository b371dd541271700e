"""A table's secret category names, which the enclave reads from its names record on demand."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.client.session import Handle
from glovebox.core.secret import Secret, constant
from glovebox.core.types import BOOL, INT32, INT64, DType, Shape, TensorType
from glovebox.errors import IntegrityError, UnsupportedError
from glovebox.ops.deferred import deferred
from glovebox.ops.encodings import Encoding
from glovebox.ops.names import ABSENT, CategorySet, counting, hashes_of, starts_of
from glovebox.ops.select import where
from glovebox.ops.shape import concatenate
from glovebox.primitives.index import gather
from glovebox.sealed.description import HASH_WORDS
from glovebox.sealed.header import Header
from glovebox.sealed.names import KEY_WORDS, ORDERED, WORD_SIZE, keys_start, names_before
from glovebox.sealed.records import CHUNK_SIZE, TAG_SIZE
from glovebox.wire.requests import NamesRequest

_CHUNK_WORDS = CHUNK_SIZE // WORD_SIZE
# About what the work on one word of a batch takes in the enclave.
_BYTES_PER_WORD = 32
# Dividing a word by these shifts each of its bytes to the lowest place.
BYTE_PLACES = 256 ** np.arange(WORD_SIZE, dtype=INT32)


class NamesRecord:
    """The record as int32 words in the enclave, with the table's label.

    `legend` is the table's file up to its first row. `label` is any value with the table's label.
    Without one, the record's first word serves.
    """

    def __init__(
        self, runtime: Runtime, header: Header, grant: bytes, legend: bytes, label: Handle | None
    ) -> None:
        self.runtime, self.header, self.legend = runtime, header, legend
        self._grant = grant
        # The words before the keys: the names' lengths, their text, and padding.
        self.text_words = keys_start(header) // WORD_SIZE
        self.has_keys = self.text_words < header.names_size // WORD_SIZE
        self.label = label or runtime.handles([self.words(0, 1)])[0]

    def check(self) -> None:
        """Have the enclave authenticate the names. The keys wait until they are needed."""
        for index in range(max(1, -(-self.text_words // _CHUNK_WORDS))):
            self._chunk(index)

    def batches(self, start: int, rows: int, width: int = 1, work: int = 1) -> Iterator[Secret]:
        """So many rows of `width` words from word `start` on, as [few, width] at a time.

        Batches are smaller by the factor `work`.
        """
        room = min(self.runtime.session.sizes.chunk // _BYTES_PER_WORD // work, _CHUNK_WORDS)
        step, held = max(1, room // width), dict[int, Secret]()
        for done in range(0, rows, step):
            count = min(step, rows - done) * width
            yield self._words(start + done * width, count, held).reshape(-1, width)

    def words(self, start: int, count: int) -> Secret:
        return self._words(start, count, {})

    def text_offset(self, name: int) -> Secret:
        """int64: the byte at which the name with this index starts."""
        offset = constant(WORD_SIZE * names_before(self.header))
        for lengths in self.batches(0, name):
            (offset,) = self.runtime.materialize([offset + lengths.sum()])
        return offset

    def _words(self, start: int, count: int, held: dict[int, Secret]) -> Secret:
        """`held` keeps the last chunk for the next call. Two are never in the enclave at once."""
        parts, stop = [], start + count
        for at in range(start - start % _CHUNK_WORDS, stop, _CHUNK_WORDS):
            if at not in held:
                held.clear()
                held[at] = self._chunk(at // _CHUNK_WORDS)
            # Unlike a slice, this is the same program wherever it starts.
            places = np.arange(max(start - at, 0), min(stop - at, _CHUNK_WORDS), dtype=INT32)
            parts += self.runtime.materialize([gather(held[at], constant(places))])
        return concatenate(parts)

    def _chunk(self, index: int) -> Secret:
        session, raw = self.runtime.session, self.header.raw
        size = min(CHUNK_SIZE, self.header.names_size - index * CHUNK_SIZE)
        start = len(raw) + index * (CHUNK_SIZE + TAG_SIZE)
        if start + size + TAG_SIZE > len(self.legend):
            raise IntegrityError("The file is cut short in its category names. Copy it again.")
        data = np.frombuffer(self.legend, np.uint8, size + TAG_SIZE, start)
        handle = Handle(session, TensorType((size // WORD_SIZE,), INT32))
        (handle.free,) = session.call(NamesRequest(handle.id, raw, self._grant, index, data)).free
        return self.runtime.stored(handle)


class SealedNames(CategorySet):
    """The unpublished names of one column. The enclave is asked nothing until a program runs."""

    def __init__(self, encoding: Encoding, record: NamesRecord, first: int) -> None:
        super().__init__(encoding)
        # The index of its first name among those of all columns.
        self.record, self.first = record, first
        self.has_keys = record.has_keys

    @cached_property
    def missing(self) -> Secret:
        record, first, count = self.record, self.first, self.count
        return _search(record, 1, lambda: (x == 0 for x in record.batches(first, count)))[0]

    def codes_of(self, names: Sequence[str]) -> Secret:
        if not self.has_keys:
            size = 1 + max(len(name.encode(errors="surrogatepass")) for name in names)
            same = (self.starts(size)[:, None] == starts_of(names, size)).sum(-1) == size
            return _search(self.record, len(names), lambda: iter([same]))
        wanted, batches = hashes_of(names).view("<i4"), self._key_batches(len(names))
        size = wanted.shape[1]
        return _search(
            self.record,
            len(names),
            lambda: ((keys[:, None, :size] == wanted).sum(-1) == size for keys in batches()),
        )

    def hashes(self) -> Secret:
        if not self.has_keys:
            raise UnsupportedError(
                f"the secret category names of {self.encoding.column!r} cannot be matched with "
                "other names, as an earlier Glovebox sealed the table. Ask the owner to seal it "
                "again"
            )
        return self._from_keys(_joined_halves, (self.count, HASH_WORDS), INT64)

    def ranks(self) -> Secret | None:
        return self._ranks if self.has_keys else None

    @cached_property
    def _ranks(self) -> Secret:
        return self._from_keys(lambda keys: keys[:, -1] & (ORDERED - 1), (self.count,), INT32)

    def ordered(self) -> Secret:
        if not self.has_keys:
            return constant(False)
        batches = self._key_batches()
        return deferred(
            self.record.runtime, TensorType((), BOOL), lambda: next(batches())[0, -1] < 0
        )

    def starts(self, size: int) -> Secret:
        record, first, count = self.record, self.first, self.count

        def make() -> Secret:
            lengths = record.words(first, count)[:, None]
            offsets = record.text_offset(first) + lengths.cumsum(0) - lengths
            places = offsets // WORD_SIZE + np.arange(size // WORD_SIZE + 2)
            words = gather(record.words(0, record.text_words), places)
            text = ((words[..., None] // BYTE_PLACES) & 255).reshape(count, -1)
            aligned = text[:, :size]
            for shift in range(1, WORD_SIZE):
                aligned = where(offsets % WORD_SIZE == shift, text[:, shift:][:, :size], aligned)
            return where(np.arange(size) < lengths, aligned, 0)

        return deferred(record.runtime, TensorType((count, size), INT32), make)

    def plain(self) -> tuple[str, ...] | None:
        record, values = self.record, self.record.runtime.values
        if not record.label.free:
            return None
        lengths = np.concatenate([values([x])[0] for x in record.batches(self.first, self.count)])
        first, start = divmod(int(values([record.text_offset(self.first)])[0]), WORD_SIZE)
        ends = [start, *(start + lengths.cumsum(dtype=INT64)).tolist()]
        batches = record.batches(first, -(-ends[-1] // WORD_SIZE))
        text = b"".join(values([words])[0].astype("<i4").tobytes() for words in batches)
        return tuple(text[a:b].decode(errors="replace") for a, b in pairwise(ends))

    def _key_batches(self, work: int = 1) -> Callable[[], Iterator[Secret]]:
        start = self.record.text_words + KEY_WORDS * self.first
        return partial(self.record.batches, start, self.count, KEY_WORDS, work)

    def _from_keys(self, part: Callable[[Secret], Secret], shape: Shape, dtype: DType) -> Secret:
        runtime, batches = self.record.runtime, self._key_batches()
        return deferred(
            runtime,
            TensorType(shape, dtype),
            lambda: concatenate([runtime.materialize([part(keys)])[0] for keys in batches()]),
        )


def _search(record: NamesRecord, count: int, hits: Callable[[], Iterator[Secret]]) -> Secret:
    """int32 [count]: for each column of the batches of `hits`, its one true row, or ABSENT."""

    def make() -> Secret:
        found, done = constant(np.full(count, ABSENT, INT32)), 0
        for batch in hits():
            row = where(batch, counting(len(batch))[:, None], -1).max(0)
            (found,) = record.runtime.materialize([where(row >= 0, row + done, found)])
            done += len(batch)
        return found

    return deferred(record.runtime, TensorType((count,), INT32), make)


def _joined_halves(keys: Secret) -> Secret:
    halves = keys[:, : 2 * HASH_WORDS].astype(INT64)
    return halves[:, 1::2] * 2**32 + (halves[:, ::2] & (2**32 - 1))
