"""Results and checkpoints that are sealed or opened here, without an enclave."""

from itertools import chain

import numpy as np

from glovebox.sealed.arrays import begin_arrays, file_key
from glovebox.sealed.checkpoint import begin_checkpoint, tables_of_arrays
from glovebox.sealed.header import ArraySpec
from glovebox.sealed.owner_result import ArrayReader
from glovebox.sealed.records import encode_array


class CheckpointReader(ArrayReader):
    def __init__(self, header, tables):
        super().__init__(header, file_key("checkpoint", header, tables))
        self._tables = tables_of_arrays(header, tables)

    def finish(self):
        """By name, each array with the tables that it depends on."""
        found = zip(self.arrays().items(), self._tables, strict=True)
        return {name: (array, tables) for (name, array), tables in found}


def seal_arrays(kind, arrays, tables, **fields):
    return _pieces(arrays, *begin_arrays(kind, _specs(arrays), tables, **fields))


def seal_checkpoint(arrays, tables):
    return _pieces(arrays, *begin_checkpoint(_specs(arrays), [tables[name] for name in arrays]))


def _specs(arrays):
    return [ArraySpec(name, np.asarray(x).dtype.name, np.shape(x)) for name, x in arrays.items()]


def _pieces(arrays, header, cipher):
    records = (cipher.seal(i, encode_array(np.asarray(x))) for i, x in enumerate(arrays.values()))
    return chain([header.raw], chain.from_iterable(records))
