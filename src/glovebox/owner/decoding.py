"""Turns decrypted numbers back into the ids, category names and times that they stand for."""

import io
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from glovebox.owner.chunked_reader import LazyArray
from glovebox.owner.ids import decode_ids
from glovebox.owner.kept_rows import KeptRows
from glovebox.owner.legends import ResultNames
from glovebox.sealed.description import LEGEND, MASK, Codes, result_contents
from glovebox.sealed.fields import malformed
from glovebox.sealed.files import read_header
from glovebox.sealed.header import MAC_SIZE, MAX_BODY_SIZE, PREAMBLE_SIZE, Header, authenticate
from glovebox.sealed.owner_key import OwnerKey
from glovebox.sealed.owner_table import CategoryNames, decode_names, decode_reading
from glovebox.sealed.reading import DEFAULT_READING, Reading
from glovebox.sealed.records import RecordCipher
from glovebox.sealed.table import UNSEEN

UNSEEN_NAME = "(unseen)"
# Beyond this many seconds, about 285,000 years, int64 microseconds would overflow.
_MAX_SECONDS = 9e12


def decode_table(
    header: Header, arrays: Mapping[str, LazyArray], names: CategoryNames
) -> dict[str, LazyArray]:
    return {
        column.name: _decoded(arrays[column.name], "id" if column.kind == "id" else column.temporal)
        if own is None
        else _named(arrays[column.name], _texts(own))
        for column, own in zip(header.columns, names, strict=True)
    }


def decode_result(header: Header, arrays: Mapping[str, LazyArray]) -> dict[str, LazyArray]:
    """The arrays of a result or checkpoint, without its legends, masks and dropped rows."""
    contents = result_contents(header)
    carried = ResultNames(contents, list(arrays.values()))
    texts = _texts(carried.names)
    masks = (x for x, content in zip(arrays.values(), contents, strict=True) if content == MASK)
    kept = {mask.shape: KeptRows(mask) for mask in masks}
    arrays = {n: kept[x.shape[:1]].of(x) if x.shape[:1] in kept else x for n, x in arrays.items()}
    return {
        name: _named(carried.renumbered(array, content), texts)
        if isinstance(content, Codes)
        else _decoded(array, content)
        for (name, array), content in zip(arrays.items(), contents, strict=True)
        if content not in (LEGEND, MASK)
    }


def legend_header(legend: memoryview, result: Header, owner: OwnerKey) -> Header:
    """The header that a scorer's copy of a table starts with.

    Its table's own key authenticates it.
    """
    header = read_header(io.BytesIO(legend[: PREAMBLE_SIZE + MAX_BODY_SIZE + MAC_SIZE]))
    # Otherwise the owner might pass on names from a table that this analyst was never granted.
    if header.kind != "table" or header.tables[0] not in result.tables:
        raise malformed("legend")
    authenticate(header, owner.table_key(header.tables[0]).key)
    return header


def legend_names(
    legend: memoryview, header: Header, columns: Collection[int], owner: OwnerKey
) -> dict[int, tuple[str, ...]]:
    """The names of some columns. The table's own key authenticates them, so no host chose them."""
    plain = _names_record(legend, header, owner)
    names = {at: own for at, own in enumerate(decode_names(plain, header, columns)) if own}
    if len(names) < len(columns):
        raise malformed("legend")
    return names


def legend_reading(legend: memoryview, header: Header, owner: OwnerKey) -> Reading:
    """How the table's cells were read. A legend that ends with its header does not say."""
    if len(legend) - len(header.raw) < header.record_size(0):
        return DEFAULT_READING
    return decode_reading(_names_record(legend, header, owner), header)


def _names_record(legend: memoryview, header: Header, owner: OwnerKey) -> bytes:
    cipher = RecordCipher(header, owner.table_key(header.tables[0]).key)
    return cipher.open(0, legend[len(header.raw) :][: cipher.sealed_size(0)])


def _texts(names: Sequence[str]) -> np.ndarray:
    """Counted from the end, -1 is an unseen name and -2 a missing one."""
    return np.array([*names, "", UNSEEN_NAME], object)


def _named(codes: LazyArray, texts: np.ndarray) -> LazyArray:
    def read(start: int, stop: int) -> np.ndarray:
        found = codes.read(start, stop)
        return texts.take(np.where((found >= UNSEEN) & (found < len(texts) - 2), found, -2))

    return LazyArray(codes.shape, texts.dtype, read)


def _decoded(array: LazyArray, content: str | None) -> LazyArray:
    if content is None:
        return array
    if content == "id":
        *shape, width = array.shape
        return LazyArray(
            tuple(shape),
            np.dtype(object),
            lambda start, stop: decode_ids(
                array.read(start * width, stop * width).reshape(-1, width)
            ),
        )
    return replace(
        array,
        dtype=_time_dtype(array.dtype, content),
        read=lambda start, stop: decode_times(array.read(start, stop), content),
        is_time_of_day=content == "time",
    )


def _time_dtype(stored: np.dtype, kind: str) -> np.dtype:
    unit = "D" if kind == "date" else "us" if stored.kind == "f" else "s"
    return np.dtype(f"{'M' if kind.startswith('date') else 'm'}8[{unit}]")


def decode_times(seconds: np.ndarray, kind: str) -> np.ndarray:
    """NaT where a number is missing, or too large to be a time."""
    values, dtype = seconds.astype(np.float64), _time_dtype(seconds.dtype, kind)
    known = np.abs(values) < _MAX_SECONDS
    fraction, whole = np.modf(np.where(known, values, 0))
    ticks = whole.astype(np.int64) * 10**6 + np.rint(fraction * 10**6).astype(np.int64)
    times: np.ndarray = ticks.view(f"{dtype.kind}8[us]").astype(dtype)
    times[~known] = "NaT"
    return times
