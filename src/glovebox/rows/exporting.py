"""Writes a sealed result. The enclave seals it in parts, and the host writes each at its offset."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import BinaryIO, NamedTuple

import numpy as np

from glovebox.client import caveats
from glovebox.client.runtime import Runtime
from glovebox.client.session import Handle, Session
from glovebox.client.transfer import sealed_pieces
from glovebox.core.secret import Secret, constant, node_of, type_of
from glovebox.core.types import INT64
from glovebox.ops.meaning import meaning_of
from glovebox.ops.select import where
from glovebox.ops.tokens import empty_text
from glovebox.rows.feed import Feed
from glovebox.rows.kept import with_stored_masks
from glovebox.rows.legends import Legends
from glovebox.rows.rowwise import RowWise
from glovebox.rows.sharding.mapping import members_can_read, note_unsharded_rows, sharded_chunks
from glovebox.sealed.description import DUPLICATES, LEGEND, NO_CODE, Content, describe_result
from glovebox.sealed.header import ArraySpec, parse_header
from glovebox.sealed.offsets import array_offsets
from glovebox.wire.requests import ExportStartRequest

_FROM_LEAD = "an export of rows that the lead holds, such as predictions,"


class _ExportPass(NamedTuple):
    """The values at these `places`, in chunks. The `labels` have all their tables and caveats."""

    places: list[int]
    labels: list[Handle]
    chunks: Iterator[list[Handle]]


class ResultFile:
    """A result with these arrays, sealed under the tables of the handles in `under`."""

    def __init__(
        self,
        session: Session,
        file: BinaryIO,
        specs: Sequence[ArraySpec],
        under: Sequence[Handle],
        description: bytes,
    ) -> None:
        self._session, self._file, self._handle = session, file, Handle(session)
        names, types = [spec.name for spec in specs], [(spec.dtype, spec.shape) for spec in specs]
        ids = [handle.id for handle in under]
        request = ExportStartRequest(self._handle.id, names, types, ids, description)
        self.header = parse_header(session.call(request).header)
        file.write(self.header.raw)
        self._offsets = array_offsets(self.header)

    def write(self, place: int, value: Handle) -> None:
        """Append a value's elements to the array at `place`."""
        self._file.seek(self._offsets[place])
        for piece in sealed_pieces(self._session, self._handle, place, value):
            self._offsets[place] += self._file.write(piece)

    def write_bytes(self, place: int, data: bytes) -> None:
        """Fill an array whose spec is from `words_for`."""
        step = self._session.sizes.piece // INT64.itemsize * INT64.itemsize
        for done in range(0, max(len(data), 1), step):
            piece = data[done : done + step]
            words = np.frombuffer(piece + bytes(-len(piece) % INT64.itemsize), "<i8")
            self.write(place, *self._session.upload([words.astype(INT64, copy=False)]))


def words_for(name: str, data: bytes) -> ArraySpec:
    """An array that holds the host's own bytes, padded with zeros."""
    return ArraySpec(name, INT64.name, (-(-len(data) // INT64.itemsize),))


def export(runtime: Runtime, values: Mapping[str, Secret], file: BinaryIO) -> None:
    values = with_stored_masks(values)
    legends = Legends(runtime, len(values))
    with ExitStack() as cleanup:
        result = _write_values(runtime, values, legends, file, cleanup)
    legends.write(result.write, only_used=True, joint=len(result.header.tables) > 1)


def _write_values(
    runtime: Runtime,
    values: Mapping[str, Secret],
    legends: Legends,
    file: BinaryIO,
    cleanup: ExitStack,
) -> ResultFile:
    """Start the file, and write all but its legends."""
    session = runtime.session
    contents = [_content(secret, legends) for secret in values.values()]
    secrets = list(map(_with_gaps_marked, values.values()))
    passes = _passes(runtime, secrets, cleanup)
    rest = sorted(set(range(len(secrets))).difference(*[own.places for own in passes]))
    whole = runtime.handles([secrets[place] for place in rest])

    specs = [ArraySpec(n, x.dtype.name, x.shape) for n, x in zip(values, secrets, strict=True)]
    for size in legends.sizes:
        specs.append(ArraySpec(_unused_name(f"{LEGEND} {len(specs)}", values), "int32", (size,)))
        contents.append(LEGEND)
    under = [*whole, *legends.labels, *(handle for own in passes for handle in own.labels)]
    counts = dict(enumerate(caveats.union(handle.caveats for handle in under), len(specs)))
    for place, caveat in counts.items():
        name = _unused_name(f"{DUPLICATES} {place}: {caveat.subject}", values)
        specs.append(ArraySpec(name, INT64.name, ()))
        contents.append(DUPLICATES)
    result = ResultFile(session, file, specs, under, describe_result(contents))
    for place, caveat in counts.items():
        result.write(place, caveat.count)
    for place, handle in zip(rest, whole, strict=True):
        result.write(place, handle)
    for own in passes:
        for chunk in own.chunks:
            for place, handle in zip(own.places, chunk, strict=True):
                result.write(place, handle)
    return result


def _passes(runtime: Runtime, secrets: list[Secret], cleanup: ExitStack) -> list[_ExportPass]:
    """Large values with one number of rows are computed together, in one pass.

    On a pool, those that need rows of the lead's go apart, so that the others can be sharded.
    """
    groups: dict[tuple[int, bool], list[int]] = {}
    for place, secret in enumerate(secrets):
        if secret.ndim and secret.size and node_of(secret).handle() is None:
            groups.setdefault((len(secret), members_can_read(runtime, secret)), []).append(place)
    passes = []
    for (_, readable), places in groups.items():
        own = [secrets[place] for place in places]
        if readable and (chunks := sharded_chunks(runtime, RowWise(own), "an export")):
            first = next(cleanup.enter_context(closing(chunks)))
            passes.append(_ExportPass(places, first, itertools.chain([first], chunks)))
        elif sum(type_of(secret).nbytes for secret in own) > runtime.session.sizes.chunk:
            if not readable:
                note_unsharded_rows(runtime, _FROM_LEAD, len(own[0]))
            feed = Feed(runtime, RowWise(own))
            passes.append(_ExportPass(places, feed.handles, _in_order(feed)))
    return passes


def _in_order(feed: Feed) -> Iterator[list[Handle]]:
    """A generator, so that scattered rows are regrouped only when their turn comes."""
    yield from feed.chunks(feed.in_order())


def _content(secret: Secret, legends: Legends) -> Content:
    meaning = meaning_of(secret)
    if meaning is None or meaning.kind in ("features", "text"):
        return None
    return legends.add(secret) if meaning.kind == "category" else meaning.kind


def _with_gaps_marked(secret: Secret) -> Secret:
    """The zero that a lookup reads out of range would open as the first category, or as 1970."""
    if (meaning := meaning_of(secret)) is None or meaning.found is None:
        return secret
    if meaning.kind == "text":
        gap = empty_text(secret)
    elif meaning.kind == "category":
        gap = constant(NO_CODE, secret.dtype)
    else:
        gap = constant(np.nan if secret.dtype.kind == "f" else np.iinfo(INT64).min)
    return where(Secret(meaning.found), secret, gap)


def _unused_name(name: str, taken: Mapping[str, Secret]) -> str:
    while name in taken:
        name += "_"
    return name
