"""Turns decrypted numbers back into the ids, category names and times that they stand for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from glovebox.owner.chunked_reader import LazyArray
from glovebox.owner.ids import decode_ids
from glovebox.owner.kept_rows import KeptRows
from glovebox.owner.legends import ResultNames
from glovebox.sealed.description import DUPLICATES, LEGEND, MASK, Codes, result_contents
from glovebox.sealed.header import Header
from glovebox.sealed.owner_table import CategoryNames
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
    """The arrays of a result or checkpoint, without its legends, masks, counts and dropped rows."""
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
        if content not in (LEGEND, MASK, DUPLICATES)
    }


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
