"""Made-up codes and numbers as a column would hold them, and as the cells of a DataFrame."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from glovebox.owner.decoding import decode_times
from glovebox.owner.schemas.from_header import category_names
from glovebox.sealed.header import Column

DAY = 86_400
_LARGEST = float(np.finfo(np.float64).max)


def as_stored(
    column: Column, numbers: np.ndarray, bounds: tuple[float, float] | None = None
) -> np.ndarray:
    """The nearest values that a number column can hold within `bounds`, by default its range.

    Integers and booleans are rounded, and dates fall on midnight. NaN stays a gap, in a float.
    """
    dtype = np.dtype(column.dtype)
    low, high = bounds or column.range or (-_LARGEST, _LARGEST)
    least, most = _limits(dtype)
    low, high = min(max(low, least), most), max(min(high, most), least)
    if column.temporal == "time":
        low, high = max(low, 0), min(high, DAY - 1)
    if dtype.kind != "f" and np.isnan(numbers).any():
        raise ValueError(f"column {column.name!r} is {dtype}, which cannot hold a gap")
    if dtype.kind != "f" or column.temporal == "date":
        step = DAY if column.temporal == "date" else 1
        first, last = math.ceil(low / step), math.floor(high / step)
        whole: np.ndarray = np.clip(np.rint(numbers / step), float(first), float(last)) * step
        return whole.astype(dtype)
    # Rounding to float32 must not take a bound outside the range.
    inner_low, inner_high = dtype.type(low), dtype.type(high)
    if float(inner_low) < low:
        inner_low = np.nextafter(inner_low, dtype.type(np.inf))
    if float(inner_high) > high:
        inner_high = np.nextafter(inner_high, dtype.type(-np.inf))
    stored: np.ndarray = np.clip(numbers, float(inner_low), float(inner_high)).astype(dtype)
    return stored


def _limits(dtype: np.dtype) -> tuple[float, float]:
    """The extremes of a dtype that a float64 holds exactly."""
    if dtype.kind == "b":
        return 0, 1
    if dtype.kind == "f":
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    least = float(np.iinfo(dtype).min)
    return least, math.floor(math.nextafter(-least, 0))


def as_frame(columns: Sequence[Column], values: Sequence[np.ndarray]) -> Any:
    """A DataFrame like the one that decrypting a table gives, which seals with its header.

    Each of `values` has one entry a row: a category's code, or a number, which for a time is in
    seconds. Numbers go through `as_stored`. The category of gaps becomes NaN.
    """
    import pandas

    return pandas.DataFrame({c.name: _cells(c, v) for c, v in zip(columns, values, strict=True)})


def _cells(column: Column, values: np.ndarray) -> np.ndarray:
    if column.kind == "category":
        return np.array([name or np.nan for name in category_names(column)], object).take(values)
    stored = as_stored(column, np.asarray(values, np.float64))
    return decode_times(stored, column.temporal) if column.temporal else stored
