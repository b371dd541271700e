"""Opening a result. The enclave seals results, in `glovebox.sealed.arrays`, and opens none."""

from collections.abc import Sequence

import numpy as np

from glovebox.sealed.arrays import file_key
from glovebox.sealed.header import Header
from glovebox.sealed.keys import TableKey
from glovebox.sealed.records import RecordReader, decode_array


class ArrayReader:
    """Decrypts the bytes after the header. Raises IntegrityError, and then stays failed."""

    def __init__(self, header: Header, key: bytes) -> None:
        self.header, self._records = header, RecordReader(header, key)
        self._arrays: dict[str, np.ndarray] = {}

    def feed(self, data: bytes | memoryview) -> None:
        """Take the next bytes, in pieces of any size."""
        self._records.feed(data, self._accept)

    def arrays(self) -> dict[str, np.ndarray]:
        """The arrays by name. Raises IntegrityError unless the whole file has been fed."""
        self._records.finish()
        return self._arrays

    def _accept(self, index: int, plain: bytes) -> None:
        spec = self.header.arrays[index]
        self._arrays[spec.name] = decode_array(plain, spec.dtype, spec.shape)


class ResultReader(ArrayReader):
    """Decrypts the bytes after a result's header. Raises IntegrityError, and then stays failed."""

    def __init__(self, header: Header, tables: Sequence[TableKey]) -> None:
        super().__init__(header, file_key("result", header, tables))

    def finish(self) -> dict[str, np.ndarray]:
        """The arrays, if the whole file has been fed."""
        return self.arrays()
