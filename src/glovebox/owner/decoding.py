"""Turns decrypted numbers back into the ids, category names and times that they stand for."""

import io
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from glovebox.owner.chunked_reader import LazyArray
from glovebox.owner.ids import decode_ids
from glovebox.sealed.description import LEGEND, Codes, result_contents
from glovebox.sealed.fields import malformed
from glovebox.sealed.files import read_header
from glovebox.sealed.header import MAC_SIZE, MAX_BODY_SIZE, PREAMBLE_SIZE, Header, authenticate
from glovebox.sealed.owner_key import OwnerKey
from glovebox.sealed.owner_table import CategoryNames, decode_names, decode_reading
from glovebox.sealed.reading import DEFAULT_READING, Reading
from glovebox.sealed.records import RecordCipher, encode_array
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
        else _named(arrays[column.name], own)
        for column, own in zip(header.columns, names, strict=True)
    }


def decode_result(
    header: Header, arrays: Mapping[str, LazyArray], owner: OwnerKey
) -> dict[str, LazyArray]:
    """The arrays of a result or checkpoint, without its legends."""
    contents, listed = result_contents(header), list(arrays.values())
    wanted: dict[int, set[int]] = {}
    for content in contents:
        if isinstance(content, Codes):
            wanted.setdefault(content.legend, set()).add(content.column)
    names = {at: _legend(listed[at], columns, header, owner) for at, columns in wanted.items()}
    return {
        name: _named(array, names[content.legend][content.column])
        if isinstance(content, Codes)
        else _decoded(array, content)
        for (name, array), content in zip(arrays.items(), contents, strict=True)
        if content != LEGEND
    }


def legend_header(legend: memoryview, result: Header, owner: OwnerKey) -> Header:
    """The header that a legend starts with. Its table's own key authenticates it."""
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


def _legend(
    array: LazyArray, columns: Collection[int], result: Header, owner: OwnerKey
) -> dict[int, tuple[str, ...]]:
    data = encode_array(array.read(0, array.shape[0]))
    return legend_names(data, legend_header(data, result, owner), columns, owner)


def _named(codes: LazyArray, names: tuple[str, ...]) -> LazyArray:
    # Counted from the end, -1 is an unseen name and -2 a missing one.
    texts = np.array([*names, "", UNSEEN_NAME], object)

    def read(start: int, stop: int) -> np.ndarray:
        found = codes.read(start, stop)
        return texts.take(np.where((found >= UNSEEN) & (found < len(names)), found, -2))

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
    unit = "D" if content == "date" else "us" if array.dtype.kind == "f" else "s"
    dtype = np.dtype(f"{'M' if content.startswith('date') else 'm'}8[{unit}]")
    return replace(
        array,
        dtype=dtype,
        read=lambda start, stop: _times(array.read(start, stop), dtype),
        is_time_of_day=content == "time",
    )


def _times(seconds: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """NaT where a number is missing, or too large to be a time."""
    values = seconds.astype(np.float64)
    known = np.abs(values) < _MAX_SECONDS
    fraction, whole = np.modf(np.where(known, values, 0))
    ticks = whole.astype(np.int64) * 10**6 + np.rint(fraction * 10**6).astype(np.int64)
    times: np.ndarray = ticks.view(f"{dtype.kind}8[us]").astype(dtype)
    times[~known] = "NaT"
    return times
