"""Takes in a sealed table, piece by piece."""

import numpy as np

from glovebox.core.types import FLOAT64, TensorType, check_shape, named_dtype
from glovebox.enclave.policy import Account
from glovebox.enclave.store import Store, Value
from glovebox.errors import EnclaveError
from glovebox.sealed import Header, TableReader


class Upload:
    """A table on its way in. Nothing of it is usable until all of it has been authenticated.

    `ids` name its columns, and last its statistics.
    """

    def __init__(
        self, header: Header, account: Account, ids: tuple[int, ...], store: Store
    ) -> None:
        self._reader = TableReader(header, account.grant.table)
        types = [TensorType((header.rows, *c.shape), named_dtype(c.dtype)) for c in header.columns]
        types.append(TensorType((len(header.columns), 2), FLOAT64))
        if len(ids) != len(types):
            raise EnclaveError(f"malformed message: this table needs {len(types)} ids")
        for type in types:
            check_shape(type.shape)
        # The reader holds the names and one block while it works.
        self._scratch = store.reserve(2 * (header.names_size + header.record_size(1)))
        leases = [store.reserve(type.nbytes) for type in types]
        label = frozenset([account])
        self._values = [
            Value(np.empty(*type), label, lease) for type, lease in zip(types, leases, strict=True)
        ]
        self._ids, self._store, self._rows = ids, store, 0

    def feed(self, data: bytes) -> None:
        for block in self._reader.feed(data):
            for value, part in zip(self._values[:-1], block, strict=True):
                value.array[self._rows : self._rows + len(part)] = part
            self._rows += len(block[0])

    def finish(self) -> None:
        self._reader.finish()
        self._values[-1].array[...] = self._reader.statistics
        for id, value in zip(self._ids, self._values, strict=True):
            self._store.put(id, value)
