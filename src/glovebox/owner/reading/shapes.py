"""The shapes of a column's cells, through which whole columns are parsed.

A cell's shape is its text with every digit written as 1, except a 0 that starts a run of digits
and the power in a unit such as m2: `$1,098.50` has the shape `$1,011.11`. A column of numbers or
dates has few shapes. So a pattern is matched in Python once for each shape, and NumPy applies what
it found to every cell.
"""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Where something lies in a shape, in bytes.
Span = tuple[int, int]
NO_SPAN = (0, 0)

_ZERO, _ONE = np.uint8(ord("0")), np.uint8(ord("1"))


def to_mask(condition: pa.Array) -> np.ndarray:
    """A pyarrow array of booleans, as NumPy's."""
    return np.asarray(condition.to_numpy(zero_copy_only=False))


def is_in(cells: pa.Array, texts: Collection[str]) -> np.ndarray:
    return to_mask(pc.is_in(cells, pa.array(list(texts), pa.string())))


def bytes_of(cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The offsets, from 0, and the bytes of an array of strings without nulls, not copied."""
    _, offsets, data = cells.buffers()
    ends = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset)
    text = np.frombuffer(data or b"", np.uint8)[ends[0] : ends[-1]]
    return (ends - ends[0] if ends[0] else ends), text


def strings_from(offsets: np.ndarray, data: np.ndarray, valid: Any = None) -> pa.Array:
    """The inverse of `bytes_of`. Strings that are not `valid` are null."""
    bitmap = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
    buffers = [bitmap, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.string(), len(offsets) - 1, buffers)


def byte_span(shape: str, span: Span) -> Span:
    """The bytes of a span of characters. A group that did not match has none."""
    if span[0] == span[1]:
        return NO_SPAN
    return len(shape[: span[0]].encode()), len(shape[: span[1]].encode())


def has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


class CellShapes:
    """`distinct` has a column's shapes, and `indices` says which one each cell has.

    A cell is missing if and only if its shape is in `missing`.
    """

    def __init__(self, cells: pa.Array, missing: Collection[str]) -> None:
        self.missing = {text for text in missing if not has_digit(text)}
        # A shape does not tell -999 from -123, so such cells get a shape that no trimmed cell has.
        if with_digits := set(missing) - self.missing:
            cells = pc.if_else(is_in(cells, with_digits), " ", cells)
            self.missing.add(" ")
        self.offsets, self.data = bytes_of(cells)
        is_digit = self.data - _ZERO < 10
        shown = (self.data == _ZERO) & ~self._follows(is_digit)
        if (is_m := self.data == ord("m")).any():
            shown |= self._follows(is_m)
        shaped = self.data - (self.data - _ONE) * (is_digit & ~shown).view(np.uint8)
        encoded = strings_from(self.offsets, shaped).dictionary_encode()
        self.distinct: pa.Array = encoded.dictionary
        self._indices: pa.Array = encoded.indices

    @cached_property
    def indices(self) -> np.ndarray:
        return np.asarray(self._indices.to_numpy(), np.intp)

    def spread(self, by_shape: Sequence[Any] | np.ndarray, dtype: Any = bool) -> np.ndarray:
        """For each cell, its shape's value."""
        values = np.asarray(by_shape, dtype)
        if len(values) and (values == values[0]).all():
            return np.full(len(self._indices), values[0])
        return values.take(self.indices)

    def integers(self, spans: Sequence[Span] | np.ndarray) -> np.ndarray:
        """For each cell, the number of at most 18 digits in its shape's span, or else 0."""
        table = np.asarray(spans).reshape(-1, 2)
        widths = table[:, 1] - table[:, 0]
        widest = int(widths.max(initial=0))
        values: np.ndarray = np.zeros(len(self._indices), np.int32 if widest < 10 else np.int64)
        if not widest:
            return values
        if (table == table[0]).all() and self._common_length:
            for position in range(*table[0]):
                values *= 10
                values += self.data[position :: self._common_length] - _ZERO
            return values
        stops = self.offsets[:-1] + self.spread(table[:, 1], np.intp)
        width = self.spread(widths, np.uint8)
        for back in range(widest, 0, -1):
            values *= 10
            values += (self.data.take(stops - back, mode="clip") - _ZERO) * (width >= back)
        return values

    def select(self, masks: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
        """The offsets and the bytes of the cells, without each byte whose shape's mask is 0."""
        _, keep = bytes_of(pa.array(masks, pa.binary()).take(self._indices))
        offsets = np.zeros(len(self._indices) + 1, np.int32)
        np.cumsum(self.spread([mask.count(1) for mask in masks], np.int32), out=offsets[1:])
        return offsets, self.data.compress(keep.view(bool))

    def _follows(self, chosen: np.ndarray) -> np.ndarray:
        """Which bytes come right after a chosen byte of the same cell."""
        follows = np.empty(len(chosen) + 1, bool)
        follows[1:] = chosen
        follows[self.offsets] = False
        return follows[:-1]

    @cached_property
    def _common_length(self) -> int:
        lengths = np.diff(bytes_of(self.distinct)[0])
        return int(lengths[0]) if (lengths == lengths[0]).all() else 0
