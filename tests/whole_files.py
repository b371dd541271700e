"""Results and checkpoints that are sealed here and at once, as the enclave does it in parts."""

from itertools import chain

import numpy as np

from glovebox.sealed.arrays import begin_arrays
from glovebox.sealed.checkpoint import begin_checkpoint
from glovebox.sealed.header import ArraySpec
from glovebox.sealed.records import encode_array


def seal_arrays(kind, arrays, tables, **fields):
    return _pieces(arrays, *begin_arrays(kind, _specs(arrays), tables, **fields))


def seal_checkpoint(arrays, tables):
    return _pieces(arrays, *begin_checkpoint(_specs(arrays), [tables[name] for name in arrays]))


def _specs(arrays):
    return [ArraySpec(name, np.asarray(x).dtype.name, np.shape(x)) for name, x in arrays.items()]


def _pieces(arrays, header, cipher):
    records = (cipher.seal(i, encode_array(np.asarray(x))) for i, x in enumerate(arrays.values()))
    return chain([header.raw], chain.from_iterable(records))
