"""Rows that do not fit here: fetched from sealed blocks, spooled to the host, or exported in parts.

The host keeps the blocks and chooses the rows, both of which are public. Whatever it can get wrong
is refused before `void_grants_on_error`, so that a bad block or request voids no grant.
"""

import os
from collections.abc import Callable, Iterable
from types import NoneType

import numpy as np

from glovebox.core.program import decode_type
from glovebox.core.types import INT64, Array, TensorType, check_shape, named_dtype, require
from glovebox.enclave import policy
from glovebox.enclave.policy import PUBLIC, Label, void_grants_on_error
from glovebox.enclave.store import Store, Stream, Value
from glovebox.errors import IntegrityError, PolicyError
from glovebox.sealed import ArraySpec, Column, Header, OwnerKey, TableKey, TableWriter
from glovebox.sealed.records import RecordCipher, encode_array
from glovebox.sealed.result import begin_result
from glovebox.sealed.table import BLOCK_SIZE, view_block
from glovebox.wire import codec
from glovebox.wire.codec import Message, field, items

# Roughly what is kept for each byte of a header, and for each array that is being exported.
_BYTES_PER_HEADER_BYTE = 16
_BYTES_PER_ARRAY = 4096


class Source(Stream):
    """Opens the blocks of one sealed table, in any order. A block is valid only in its place."""

    def __init__(self, header: Header, key: TableKey, label: Label, store: Store) -> None:
        self._lease = store.lease(_BYTES_PER_HEADER_BYTE * len(header.raw))
        self.header, self.label = header, label
        self.cipher = RecordCipher(header, key.key)


class Spool(Source):
    """A table that the enclave writes, under a key that never leaves. Its label only grows."""

    def __init__(self, types: list[TensorType], rows: int, block_size: int, store: Store) -> None:
        key = OwnerKey(os.urandom(32)).new_table_key()
        columns = [Column(str(i), "number", t.dtype.name, t.shape) for i, t in enumerate(types)]
        self.writer = TableWriter(key, columns, rows, (), block_size)
        super().__init__(self.writer.header, key, PUBLIC, store)
        self._block = store.lease(self.header.record_size(1))


class Fetch(Stream):
    """Chosen rows of some columns, on their way in. None is usable until all have come."""

    def __init__(self, source: Source, places: tuple[int, ...], rows: int, store: Store) -> None:
        self.source, self.places, self.label = source, places, source.label
        columns = [source.header.columns[place] for place in places]
        types = [TensorType((rows, *c.shape), named_dtype(c.dtype)) for c in columns]
        for type in types:
            check_shape(type.shape)
        self._block = store.lease(2 * source.header.record_size(1))
        self.leases = [store.lease(type.nbytes) for type in types]
        self.arrays = [np.empty(*type) for type in types]
        self.done, self.rows = 0, rows
        # Whether these are a table's rows, each in its own place.
        self.as_sealed = rows == source.header.rows and not isinstance(source, Spool)

    def take(self, block: int, pick: Array | None, data: memoryview) -> memoryview:
        """Add the rows `pick`, or all, of the block that `data` starts with. Returns the rest."""
        header, cipher = self.source.header, self.source.cipher
        require(0 <= block < header.blocks, "the table has no such block")
        count = header.record_size(1 + block) // header.row_size
        if pick is not None:
            require(pick.dtype == INT64 and pick.ndim == 1 and len(pick), "malformed rows")
            require(pick.min() >= 0 and pick.max() < count, "the block has no such row")
            count = len(pick)
        require(self.done + count <= self.rows, "these are more rows than were announced")
        self.as_sealed &= pick is None and self.done == block * header.block_rows
        size = cipher.sealed_size(1 + block)
        parts = view_block(cipher.open(1 + block, data[:size]), header, self.places)
        self.label = self.source.label  # A spool's may have grown since this fetch began.
        with void_grants_on_error(self.label):
            for array, part in zip(self.arrays, parts, strict=True):
                if pick is None:
                    array[self.done : self.done + count] = part
                else:
                    part.take(pick, 0, array[self.done : self.done + count], "clip")
        self.done += count
        return data[size:]


class Export(Stream):
    """A result file that is written in parts. Its key is fixed first, and so is its label."""

    def __init__(self, specs: list[ArraySpec], label: Label, store: Store) -> None:
        self._lease = store.lease(sum(_BYTES_PER_ARRAY + 8 * len(spec.name) for spec in specs))
        self.label = label
        self.header, self.sealers = begin_result(specs, [account.grant.table for account in label])


def _fetch(store: Store, request: Message) -> Message:
    source = store.get_stream(field(request, "source", int), Source)
    places = items(request, "columns", int)
    require(all(0 <= place < len(source.header.columns) for place in places), "no such column")
    policy.require_live(source.label)
    fetch = Fetch(source, places, field(request, "rows", int), store)
    store.put_stream(field(request, "id", int), fetch)
    return {}


def _fetch_data(store: Store, request: Message) -> Message:
    """Some blocks of a fetch. With its last row, the columns become values under `ids`."""
    fetch = store.get_stream(id := field(request, "id", int), Fetch)
    store.drop(id)  # A refusal ends it.
    ids, data = items(request, "ids", int), codec.blob(request, "data")
    blocks, picks = items(request, "blocks", int), items(request, "picks", np.ndarray, NoneType)
    require(len(blocks) == len(picks) and len(ids) == len(fetch.arrays), "malformed fetch")
    for block, pick in zip(blocks, picks, strict=True):
        data = fetch.take(block, pick, data)
    if data:
        raise IntegrityError("There are bytes after the last block.")
    if fetch.done < fetch.rows:
        store.put_stream(id, fetch)
    else:
        for id, array, lease in zip(ids, fetch.arrays, fetch.leases, strict=True):
            store.put(id, Value(array, fetch.label, lease, fetch.as_sealed))
    return {"free": policy.is_free(fetch.label)}


def _spool(store: Store, request: Message) -> Message:
    """Start a spool of so many rows, each of `types`."""
    types, rows = _types(request), field(request, "rows", int)
    block_size = field(request, "block_size", int)
    require(types and all(type.size for type in types) and rows > 0, "a spool cannot be empty")
    require(0 < block_size <= BLOCK_SIZE, "malformed block size")
    spool = Spool(types, rows, block_size, store)
    store.put_stream(field(request, "id", int), spool)
    return {"data": _joined(spool.writer.start())}


def _spool_data(store: Store, request: Message) -> Message:
    """Add rows to a spool, one value for each column. The reply has the blocks that they fill."""
    spool = store.get_stream(field(request, "id", int), Spool)
    values = [store.get(id) for id in items(request, "ids", int)]
    rows = len(values[0].array) if values and values[0].array.ndim else 0
    expected = [(c.dtype, (rows, *c.shape)) for c in spool.header.columns]
    found = [(value.array.dtype.name, value.array.shape) for value in values]
    require(found == expected and rows <= spool.writer.rows_left, "these rows do not fit the spool")
    blocks = rows // spool.header.block_rows + 2
    size = min(blocks, spool.header.blocks) * spool.cipher.sealed_size(1)
    codec.check_size(0, size, codec.CAPS)
    store.borrow(2 * size + _BYTES_PER_ARRAY // 32 * blocks)
    label = policy.join([spool.label, *(value.label for value in values)])
    with void_grants_on_error(label):
        spool.label = label
        data = _joined(spool.writer.write([value.array for value in values]))
    return {"data": data, "free": policy.is_free(label)}


def _export_start(store: Store, request: Message) -> Message:
    """Start a result, under the keys of all the tables that the values `under` depend on."""
    names, types = items(request, "names", str), _types(request)
    require(len(set(names)) == len(names) == len(types), "each value needs a name of its own")
    specs = [ArraySpec(n, t.dtype.name, t.shape) for n, t in zip(names, types, strict=True)]
    label = policy.join(map(store.label, items(request, "under", int)))
    policy.require_live(label)
    export = Export(specs, label, store)
    store.put_stream(field(request, "id", int), export)
    return {"header": export.header.raw}


def _export_data(store: Store, request: Message) -> Message:
    """Seal elements `start` to `stop` of a value, as the next ones of one of a result's arrays."""
    export = store.get_stream(field(request, "id", int), Export)
    place, id, start, stop = (field(request, n, int) for n in ("array", "value", "start", "stop"))
    value = store.get(id)
    require(0 <= place < len(export.sealers), "the result has no such array")
    require(0 <= start <= stop <= value.array.size, "the value has no such elements")
    size, sealer = (stop - start) * value.array.itemsize, export.sealers[place]
    fits = value.array.dtype.name == export.header.arrays[place].dtype and size <= sealer.left
    require(fits, "these elements do not fit the result")
    if not value.label <= export.label:
        raise PolicyError("this value depends on a table that the result is not sealed under")
    codec.check_size(0, size + size // 64 + codec.CAPS.map, codec.CAPS)
    store.borrow(2 * size)
    with void_grants_on_error(export.label):
        data = _joined(sealer.write(encode_array(value.array.reshape(-1)[start:stop])))
    return {"data": data}


def _types(request: Message) -> list[TensorType]:
    types = list(map(decode_type, field(request, "types", tuple)))
    for type in types:
        check_shape(type.shape)
    return types


def _joined(pieces: Iterable[bytes]) -> Array:
    return np.frombuffer(b"".join(pieces), np.uint8)


HANDLERS: dict[str, Callable[[Store, Message], Message]] = {
    "fetch": _fetch,
    "fetch_data": _fetch_data,
    "spool": _spool,
    "spool_data": _spool_data,
    "export_start": _export_start,
    "export_data": _export_data,
}
