"""Columns as records: an int32 matrix [words, rows], which is what the enclave sorts."""

import math
from collections.abc import Sequence

import numpy as np

from glovebox.core.secret import Secret, constant, type_of, with_gradient
from glovebox.core.types import BOOL, INT32, INT64, TensorType
from glovebox.ops.meaning import has_kind, with_meaning
from glovebox.ops.select import where
from glovebox.ops.shape import broadcast_to, concatenate
from glovebox.primitives.select import Bitcast
from glovebox.sealed.description import HASH_WORDS

LARGEST = 2**31 - 1
# Row numbers share a word with a flag.
MAX_ROWS = 2**30 - 1
_SIDE = 1024


def plain(column: Secret) -> Secret:
    """The column's numbers, without their meaning."""
    return with_meaning(with_gradient(column, None), None)


def key_parts(key: Secret) -> list[Secret]:
    """A key as columns of one number each, the most significant first. An id gives its hash."""
    flat = plain(key).reshape(len(key), -1)
    return [flat[:, i] for i in range(HASH_WORDS if has_kind(key, "id") else flat.shape[1])]


def ordinal(part: Secret, descending: bool = False) -> Secret:
    """Integers in the order of a column's numbers, and equal where those are. NaN is last."""
    if part.dtype.kind != "f":
        return ~part if descending else part
    bits = _as_integers(part)
    top = int(np.iinfo(bits.dtype).max)
    ranks = where(part == 0, 0, where(bits < 0, bits ^ top, bits))
    return where(part != part, top, ~ranks if descending else ranks)


def row_numbers(first: int, count: int) -> Secret:
    """int32 [count], from two short arrays, so that few bytes are sent."""
    tops = constant(np.arange(first, first + count, _SIDE)[:, None], INT32)
    numbers: Secret = (tops + constant(np.arange(_SIDE), INT32)).reshape(-1)[:count]
    return numbers


def count_words(columns: Sequence[Secret]) -> int:
    return sum(_words(type_of(column)) for column in columns)


def pack(columns: Sequence[Secret]) -> Secret:
    """Columns without meanings, as records. An integer's words sort as it does."""
    planes = []
    for column in columns:
        bits = _as_integers(column.reshape(len(column), -1).T)
        if bits.dtype == INT64:
            planes += [(bits // 2**32).astype(INT32), bits.astype(INT32) ^ ~LARGEST]
        else:
            planes.append(bits.astype(INT32))
    return concatenate(planes)


def unpack(records: Secret, like: Sequence[Secret]) -> list[Secret]:
    """The columns that were packed, which had the dtypes and the rows' shapes of `like`."""
    columns, first = [], 0
    for type in map(type_of, like):
        bits = records[first : (first := first + _words(type))]
        if type.dtype.itemsize == 8:
            high, low = bits[: len(bits) // 2].astype(INT64), bits[len(bits) // 2 :].astype(INT64)
            bits = high * 2**32 + (low + 2**31)
        if type.dtype.kind == "f":
            bits = Bitcast(type.dtype.name)(bits)
        values = bits != 0 if type.dtype == BOOL else bits
        columns.append(values.T.reshape(records.shape[1], *type.shape[1:]))
    return columns


def widened(records: Secret, words: int) -> Secret:
    """With zeros for the words that they lack."""
    own, rows = records.shape
    return records if own == words else concatenate([records, _filled(0, words - own, rows)])


def lengthened(records: Secret, rows: int) -> Secret:
    """With records that sort last for the rows that they lack."""
    words, own = records.shape
    return (
        records if own == rows else concatenate([records, _filled(LARGEST, words, rows - own)], 1)
    )


def _filled(word: int, *shape: int) -> Secret:
    return broadcast_to(constant(word, INT32), shape)


def _words(type: TensorType) -> int:
    return math.prod(type.shape[1:]) * (2 if type.dtype.itemsize == 8 else 1)


def _as_integers(x: Secret) -> Secret:
    return Bitcast(f"int{8 * x.dtype.itemsize}")(x) if x.dtype.kind == "f" else x
