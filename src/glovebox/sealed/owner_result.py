"""Opening a result. The enclave seals results, in `glovebox.sealed.arrays`, and opens none."""

from collections.abc import Sequence

import numpy as np

from glovebox.sealed.arrays import ArrayReader, file_key
from glovebox.sealed.header import Header
from glovebox.sealed.keys import TableKey


class ResultReader(ArrayReader):
    """Decrypts the bytes after a result's header. Raises IntegrityError, and then stays failed."""

    def __init__(self, header: Header, tables: Sequence[TableKey]) -> None:
        super().__init__(header, file_key("result", header, tables))

    def finish(self) -> dict[str, np.ndarray]:
        """The arrays, if the whole file has been fed."""
        return self.arrays()
