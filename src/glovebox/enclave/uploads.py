"""The requests that upload a sealed table, its category names or a checkpoint, piece by piece."""

from collections.abc import Mapping, Sequence

import numpy as np

from glovebox.core.types import FLOAT64, INT32, Array, TensorType, require
from glovebox.enclave.dp import persons
from glovebox.enclave.policy import Account, Label, is_free, require_live
from glovebox.enclave.state import SessionState
from glovebox.enclave.store import Store, Value
from glovebox.enclave.streams import BlockSource, checked_types
from glovebox.errors import EnclaveError, PolicyError
from glovebox.sealed.arrays import file_key
from glovebox.sealed.checkpoint import tables_of_arrays
from glovebox.sealed.grant import open_grant
from glovebox.sealed.header import Header, byte_size, parse_header
from glovebox.sealed.keys import TableKey
from glovebox.sealed.records import CHUNK_SIZE, RecordCipher, RecordReader, decode_array
from glovebox.sealed.table import check_key, decode_statistics, view_block
from glovebox.wire import codec
from glovebox.wire import requests as wire


class TableUpload:
    """A table on its way in. No value of it is usable until all of it has been authenticated.

    A streamed table's rows are not kept: one id, for its `BlockSource`, stands in place of the
    columns'. That is usable at once, since it authenticates each block that it is given.
    """

    def __init__(
        self, header: Header, account: Account, ids: Sequence[int], store: Store, streamed: bool
    ) -> None:
        self._header, self._reader = header, RecordReader(header, account.grant.table.key, first=1)
        types = checked_types([(c.dtype, (header.rows, *c.shape)) for c in header.columns])
        types.append(TensorType((len(header.columns), 2), FLOAT64))
        if len(ids) != (wanted := 2 if streamed else len(types)):
            raise EnclaveError(f"malformed message: this table needs {wanted} ids")
        self._scratch = store.lease(2 * header.record_size(1))  # The reader holds one block.
        label = frozenset([account])
        types = types[-1:] if streamed else types
        leases = [store.lease(type.nbytes) for type in types]
        self._values = [
            Value(np.empty(*type), label, lease) for type, lease in zip(types, leases, strict=True)
        ]
        self._ids, self._store, self._rows = ids, store, 0
        if streamed:
            store.put_stream(ids[0], BlockSource(header, account.grant.table, label, store))

    def feed(self, data: memoryview) -> None:
        self._reader.feed(data, self._accept)

    def _accept(self, index: int, plain: bytes) -> None:
        """A host can seal a table of its own, so authentic plaintext is still checked."""
        if index < self._header.records - 1:
            self._take(view_block(plain, self._header, range(len(self._header.columns))))
        else:
            self._values[-1].array[...] = decode_statistics(plain)

    def _take(self, block: list[Array]) -> None:
        for value, part in zip(self._values[:-1], block, strict=False):
            value.array[self._rows : self._rows + len(part)] = part
        self._rows += len(block[0])

    def finish(self) -> list[Label]:
        self._reader.finish()
        for id, value in zip(self._ids[-len(self._values) :], self._values, strict=True):
            as_column = value._replace(is_column=True, first_row=0)
            self._store.put(id, value if value is self._values[-1] else as_column)
        return [self._values[-1].label] * len(self._ids)


class CheckpointUpload:
    """A checkpoint on its way in. Each of its values gets back the label that it was saved with."""

    def __init__(
        self, header: Header, loaded: Mapping[TableKey, Account], ids: Sequence[int], store: Store
    ) -> None:
        accounts = {key: account for key, account in loaded.items() if key.id in header.tables}
        if {key.id for key in accounts} != set(header.tables):
            raise PolicyError(
                "a checkpoint needs a live grant for each table that it was trained on; "
                "load those tables in this Enclave first"
            )
        require_live(frozenset(accounts.values()))
        self._reader = RecordReader(header, file_key("checkpoint", header, list(accounts)))
        sources = tables_of_arrays(header, list(accounts))
        self._labels = [frozenset(accounts[table] for table in own) for own in sources]
        if len(ids) != len(header.arrays):
            raise EnclaveError(f"malformed message: this checkpoint needs {len(header.arrays)} ids")
        sizes = list(map(byte_size, header.arrays))
        self._leases = list(map(store.lease, sizes))
        self._scratch = store.lease(max(sizes))
        self._ids, self._store, self._specs = ids, store, header.arrays
        self._values: list[Value] = []

    def feed(self, data: memoryview) -> None:
        self._reader.feed(data, self._accept)

    def _accept(self, index: int, plain: bytes) -> None:
        array = decode_array(plain, self._specs[index].dtype, self._specs[index].shape)
        self._values.append(Value(array, self._labels[index], self._leases[index]))

    def finish(self) -> list[Label]:
        self._reader.finish()
        for id, value in zip(self._ids, self._values, strict=True):
            self._store.put(id, value)
        return self._labels


def load(state: SessionState, request: wire.LoadRequest) -> wire.EmptyReply:
    state.upload = None
    header, account = _granted(state, request.header, request.grant)
    persons.load(state.store, account, codec.raw(request.persons), header.rows)
    state.upload = TableUpload(header, account, request.ids, state.store, request.streamed)
    state.tables[account.grant.table] = account
    return wire.EmptyReply()


def names(state: SessionState, request: wire.NamesRequest) -> wire.ValuesReply:
    """The chunk is not parsed, as the time for that would depend on the names. Programs read it."""
    header, account = _granted(state, request.header, request.grant)
    data = codec.raw(request.data)
    require(0 <= request.chunk * CHUNK_SIZE < header.names_size, "the names have no such chunk")
    label, lease = frozenset([account]), state.store.lease(len(data))
    plain = RecordCipher(header, account.grant.table.key).open_chunk(0, request.chunk, data)
    state.store.put(request.id, Value(np.frombuffer(plain, INT32, len(plain) // 4), label, lease))
    return wire.ValuesReply([is_free(label)])


def _granted(state: SessionState, raw: bytes, sealed_grant: bytes) -> tuple[Header, Account]:
    grant, header = open_grant(sealed_grant, state.enclave.grant_key), parse_header(raw)
    account = state.enclave.accounts.find(grant)
    require_live(frozenset([account]))
    check_key(header, grant.table)
    return header, account


def restore(state: SessionState, request: wire.RestoreRequest) -> wire.EmptyReply:
    state.upload = None
    header = parse_header(request.header)
    state.upload = CheckpointUpload(header, state.tables, request.ids, state.store)
    return wire.EmptyReply()


def load_data(state: SessionState, request: wire.LoadDataRequest) -> wire.ValuesReply:
    upload, state.upload = state.upload, None  # A refusal ends it.
    if upload is None:
        raise EnclaveError("no table or checkpoint is being loaded")
    if data := codec.raw(request.data):
        upload.feed(data)
        state.upload = upload
        return wire.ValuesReply()
    return wire.ValuesReply(list(map(is_free, upload.finish())))
