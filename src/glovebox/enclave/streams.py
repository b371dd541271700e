"""Out-of-core rows: fetched from sealed blocks, spooled to the host, or exported in parts.

The host keeps the blocks and chooses the rows, both of which are public. Whatever it can get wrong
is refused before `void_grants_on_error`, so that a bad block or request voids no grant.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from glovebox.core.types import INT64, Array, TensorType, check_shape, named_dtype, require
from glovebox.enclave import policy
from glovebox.enclave.policy import PUBLIC, Label
from glovebox.enclave.state import SessionState
from glovebox.enclave.store import Store, Stream, Value
from glovebox.errors import IntegrityError, PolicyError
from glovebox.sealed.arrays import begin_arrays
from glovebox.sealed.checkpoint import begin_checkpoint
from glovebox.sealed.header import ArraySpec, Column, Header, byte_size
from glovebox.sealed.keys import TableKey
from glovebox.sealed.records import RecordCipher, RecordSealer, encode_array
from glovebox.sealed.table import BLOCK_SIZE, TableWriter, view_block
from glovebox.wire import codec
from glovebox.wire import requests as wire

# Roughly what is kept for each byte of a header, and for each array that is being exported.
_BYTES_PER_HEADER_BYTE = 16
_BYTES_PER_ARRAY = 4096


class BlockSource(Stream):
    """Decrypts one sealed table's blocks, in any order. A block is valid only at its index."""

    noun = "source"

    def __init__(self, header: Header, key: TableKey, label: Label, store: Store) -> None:
        self._lease = store.lease(_BYTES_PER_HEADER_BYTE * len(header.raw))
        self.header, self.label = header, label
        self.cipher = RecordCipher(header, key.key)


class SpoolWriter(BlockSource):
    """A table that the enclave writes, under a key that never leaves. Its label only grows."""

    noun = "spool"

    def __init__(self, types: list[TensorType], rows: int, block_size: int, store: Store) -> None:
        key = TableKey.generate()
        columns = [Column(str(i), "number", t.dtype.name, t.shape) for i, t in enumerate(types)]
        self.writer = TableWriter(key, columns, rows, block_size)
        super().__init__(self.writer.header, key, PUBLIC, store)
        self._block = store.lease(self.header.record_size(1))


class Fetch(Stream):
    """Chosen rows of some columns, on their way in. None is usable until all have come."""

    noun = "fetch"

    def __init__(self, source: BlockSource, wanted: Sequence[int], rows: int, store: Store) -> None:
        self.source, self.wanted, self.label = source, wanted, source.label
        columns = [source.header.columns[index] for index in wanted]
        types = checked_types([(c.dtype, (rows, *c.shape)) for c in columns])
        self._block = store.lease(2 * source.header.record_size(1))
        self.leases = [store.lease(type.nbytes) for type in types]
        self.arrays = [np.empty(*type) for type in types]
        self.done, self.rows = 0, rows
        # Whether these are a table's rows from `first` on, in their stored order and with no gap.
        self.as_sealed, self.first = not isinstance(source, SpoolWriter), 0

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
        self.first = self.first if self.done else block * header.block_rows
        self.as_sealed &= pick is None and self.first + self.done == block * header.block_rows
        size = cipher.sealed_size(1 + block)
        parts = view_block(cipher.open(1 + block, data[:size]), header, self.wanted)
        self.label = self.source.label  # A spool's may have grown since this fetch began.
        with policy.void_grants_on_error(self.label):
            for array, part in zip(self.arrays, parts, strict=True):
                if pick is None:
                    array[self.done : self.done + count] = part
                else:
                    part.take(pick, 0, array[self.done : self.done + count], "clip")
        self.done += count
        return data[size:]


class Export(Stream):
    """A file that is written in parts. Its key is fixed first, and so is each array's label."""

    noun = "export"

    def __init__(
        self, header: Header, cipher: RecordCipher, labels: Sequence[Label], store: Store
    ) -> None:
        self._lease = store.lease(_BYTES_PER_ARRAY * len(labels) + 8 * len(header.raw))
        self.header, self.labels, self.label = header, labels, policy.join(labels)
        policy.require_live(self.label)
        self.sealers = [RecordSealer(cipher, i, byte_size(a)) for i, a in enumerate(header.arrays)]


def fetch(state: SessionState, request: wire.FetchRequest) -> wire.EmptyReply:
    source = state.store.get_stream(request.source, BlockSource)
    require(all(0 <= c < len(source.header.columns) for c in request.columns), "no such column")
    policy.require_live(source.label)
    state.store.put_stream(request.id, Fetch(source, request.columns, request.rows, state.store))
    return wire.EmptyReply()


def fetch_data(state: SessionState, request: wire.FetchDataRequest) -> wire.ValuesReply:
    fetch, data = state.store.get_stream(request.id, Fetch), codec.raw(request.data)
    state.store.drop(request.id)  # A refusal ends it.
    fits = len(request.blocks) == len(request.picks) and len(request.ids) == len(fetch.arrays)
    require(fits, "malformed fetch")
    for block, pick in zip(request.blocks, request.picks, strict=True):
        data = fetch.take(block, pick, data)
    if data:
        raise IntegrityError("There are bytes after the last block.")
    if fetch.done < fetch.rows:
        state.store.put_stream(request.id, fetch)
    else:
        whole = fetch.as_sealed and fetch.rows == fetch.source.header.rows
        first = fetch.first if fetch.as_sealed else None
        for id, array, lease in zip(request.ids, fetch.arrays, fetch.leases, strict=True):
            state.store.put(id, Value(array, fetch.label, lease, whole, first))
    return wire.ValuesReply([policy.is_free(fetch.label)])


def spool(state: SessionState, request: wire.SpoolRequest) -> wire.DataReply:
    types, rows = checked_types(request.types), request.rows
    require(types and all(type.size for type in types) and rows > 0, "a spool cannot be empty")
    require(0 < request.block_size <= BLOCK_SIZE, "malformed block size")
    spool = SpoolWriter(types, rows, request.block_size, state.store)
    state.store.put_stream(request.id, spool)
    return wire.DataReply(_joined(spool.writer.start()))


def spool_data(state: SessionState, request: wire.SpoolDataRequest) -> wire.SpoolDataReply:
    spool = state.store.get_stream(request.id, SpoolWriter)
    values = list(map(state.store.get, request.ids))
    rows = len(values[0].array) if values and values[0].array.ndim else 0
    expected = [(c.dtype, (rows, *c.shape)) for c in spool.header.columns]
    found = [(value.array.dtype.name, value.array.shape) for value in values]
    require(found == expected and rows <= spool.writer.rows_left, "these rows do not fit the spool")
    blocks = rows // spool.header.block_rows + 2
    size = min(blocks, spool.header.blocks) * spool.cipher.sealed_size(1)
    codec.check_size(0, size, codec.CAPS)
    state.store.borrow(2 * size + _BYTES_PER_ARRAY // 32 * blocks)
    label = policy.join([spool.label, *(value.label for value in values)])
    with policy.void_grants_on_error(label):
        spool.label = label
        data = _joined(spool.writer.write([value.array for value in values]))
    return wire.SpoolDataReply(data, policy.is_free(label))


def export(state: SessionState, request: wire.ExportRequest) -> wire.ExportStartReply:
    values = list(map(state.store.get, request.ids))
    specs = _specs(request.names, [TensorType(v.array.shape, v.array.dtype) for v in values], state)
    labels = [value.label for value in values]
    header, cipher = begin_checkpoint(specs, [[a.grant.table for a in own] for own in labels])
    state.store.put_stream(request.id, Export(header, cipher, labels, state.store))
    return wire.ExportStartReply(header.raw)


def export_start(state: SessionState, request: wire.ExportStartRequest) -> wire.ExportStartReply:
    specs = _specs(request.names, checked_types(request.types), state)
    label = policy.join(map(state.store.label, request.under))
    fields = {"description": request.description} if request.description else {}
    header, cipher = begin_arrays("result", specs, [a.grant.table for a in label], **fields)
    state.store.put_stream(request.id, Export(header, cipher, [label] * len(specs), state.store))
    return wire.ExportStartReply(header.raw)


def _specs(names: Sequence[str], types: list[TensorType], state: SessionState) -> list[ArraySpec]:
    require(len(set(names)) == len(names) == len(types), "each value needs a name of its own")
    state.store.borrow(sum(_BYTES_PER_ARRAY + 8 * len(name) for name in names))
    return [ArraySpec(name, t.dtype.name, t.shape) for name, t in zip(names, types, strict=True)]


def export_data(state: SessionState, request: wire.ExportDataRequest) -> wire.DataReply:
    export, value = state.store.get_stream(request.id, Export), state.store.get(request.value)
    index, start, stop = request.array, request.start, request.stop
    require(0 <= index < len(export.sealers), "the result has no such array")
    require(0 <= start <= stop <= value.array.size, "the value has no such elements")
    size, sealer = (stop - start) * value.array.itemsize, export.sealers[index]
    fits = value.array.dtype.name == export.header.arrays[index].dtype and size <= sealer.left
    require(fits, "these elements do not fit the result")
    if not value.label <= export.labels[index]:
        raise PolicyError("this value depends on a table that the result is not sealed under")
    codec.check_size(0, size + size // 64 + codec.CAPS.map, codec.CAPS)
    state.store.borrow(2 * size)
    with policy.void_grants_on_error(export.label):
        elements = encode_array(value.array.reshape(-1)[start:stop])
        return wire.DataReply(_joined(sealer.write(elements)))


def checked_types(described: wire.TensorTypes) -> list[TensorType]:
    types = [TensorType(tuple(shape), named_dtype(name)) for name, shape in described]
    for type in types:
        check_shape(type.shape)
    return types


def _joined(pieces: Iterable[bytes]) -> Array:
    return np.frombuffer(b"".join(pieces), np.uint8)
