"""Gives values a short lineage: a sealed copy of them, which the driver keeps."""

from collections.abc import Sequence

from glovebox.core.lower import encode
from glovebox.core.program import Program
from glovebox.core.types import TensorType, named_dtype
from glovebox.errors import UnsupportedError
from glovebox.pooling.journal import Journal, ValueLineage
from glovebox.pooling.mirror import Mirror, own_ids
from glovebox.pooling.tables import SharedTable
from glovebox.sealed.header import Header, byte_size, parse_header
from glovebox.wire import requests as wire

# The most values in one checkpoint.
_BATCH = 256
# A saved value needs nothing, and requests from before it was saved may need it.
_FIRST = -1


def save(journal: Journal, mirror: Mirror, ids: Sequence[int]) -> None:
    """Values of different grants go apart, so that each comes back under its own."""
    groups: dict[frozenset[SharedTable], list[int]] = {}
    for id in dict.fromkeys(ids):
        groups.setdefault(journal.lineages[id].tables, []).append(id)
    for tables, group in groups.items():
        for start in range(0, len(group), _BATCH):
            own = group[start : start + _BATCH]
            try:
                lineage = _sealed(mirror, own, tables)
            except UnsupportedError:
                lineage = _plain(mirror, own)
            journal.adopt(lineage, own)


def types_of(mirror: Mirror, ids: Sequence[int]) -> list[TensorType]:
    """Raises UnsupportedError if none of the values depends on a table."""
    stream = next(own_ids)
    try:
        arrays = _start(mirror, stream, ids).arrays
    finally:
        mirror.free([stream])
    return [TensorType(array.shape, named_dtype(array.dtype)) for array in arrays]


def _start(mirror: Mirror, stream: int, ids: Sequence[int]) -> Header:
    names = [str(place) for place in range(len(ids))]
    return parse_header(mirror.call(wire.ExportRequest(stream, names, ids)).header)


def _sealed(mirror: Mirror, ids: list[int], tables: frozenset[SharedTable]) -> ValueLineage:
    stream = next(own_ids)
    try:
        header = _start(mirror, stream, ids)
        messages = [wire.RestoreRequest(header.raw, ids).to_message()]
        for place, (id, array) in enumerate(zip(ids, header.arrays, strict=True)):
            itemsize = named_dtype(array.dtype).itemsize
            size, step = byte_size(array) // itemsize, mirror.piece // itemsize
            for start in range(0, max(size, 1), step):
                request = wire.ExportDataRequest(stream, place, id, start, min(start + step, size))
                if len(data := mirror.call(request).data):
                    messages.append(wire.LoadDataRequest(data).to_message())
    finally:
        mirror.free([stream])
    messages.append(wire.LoadDataRequest(b"").to_message())
    used = frozenset(table for table in tables if table.header.tables[0] in header.tables)
    return ValueLineage("restore", messages, ids, tables=used, serial=_FIRST)


def _plain(mirror: Mirror, ids: list[int]) -> ValueLineage:
    """Values that depend on no table have no key to be sealed under, and cost nothing to read."""
    arrays = mirror.call(wire.ReadRequest(ids)).values
    types = tuple(TensorType(array.shape, array.dtype) for array in arrays)
    program = encode(Program(types, (), tuple(range(len(types)))))
    upload = wire.RunRequest(0, arrays, ids, None, program)
    return ValueLineage("run", [upload.to_message()], ids, serial=_FIRST)
