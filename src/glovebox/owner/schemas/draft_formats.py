"""A column's inferred format, restated so that other tools that read a draft understand it."""

from dataclasses import replace
from itertools import product

import numpy as np
import pyarrow as pa

from glovebox.owner.reading.cell_table import CellTable
from glovebox.owner.reading.column_format import ColumnFormat
from glovebox.owner.reading.text import TextSource
from glovebox.owner.reading.times import TimeFormat

_ORDERS = {"dmy": "%d/%m/%Y", "mdy": "%m/%d/%Y", "ymd": "%Y/%m/%d"}
_NAMED = ("%d %b %Y", "%d-%b-%Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%d%b%Y", "%Y-%m")
_CLOCKS = ("%H:%M:%S", "%H:%M", "%I:%M:%S %p", "%I:%M %p", "%H:%M:%S.%f")


def standard_formats(cells: CellTable, table: TextSource) -> dict[str, ColumnFormat]:
    """Each column's format. Times get ISO 8601 or one strptime pattern, if that reads all alike."""
    formats = dict(table.formats)
    candidates = {
        name: _candidates(format.values)
        for name, format in formats.items()
        if isinstance(format.values, TimeFormat)
    }
    places = {name: place for place, name in enumerate(cells.names)}
    for batch in cells.batches([places[name] for name in candidates]) if candidates else ():
        for name, texts in zip(list(candidates), batch.columns, strict=True):
            candidates[name] = _agreeing(candidates[name], formats[name], texts.unique())
    for name, left in candidates.items():
        formats[name] = replace(formats[name], values=left[0]) if left else formats[name]
    return formats


def _candidates(format: TimeFormat) -> list[TimeFormat]:
    numeric = [_ORDERS[format.order or "ymd"].replace("/", mark) for mark in "/.-"]
    dates = [*numeric, *_NAMED]
    dates += [date.replace("%Y", "%y") for date in dates]
    patterns = {
        "date": dates,
        "datetime": [" ".join(pair) for pair in product(dates, _CLOCKS) if "%d" in pair[0]],
        "time": list(_CLOCKS),
    }
    return [TimeFormat(format.temporal, p) for p in ("default", *patterns.get(format.temporal, ()))]


def _agreeing(
    candidates: list[TimeFormat], inferred: ColumnFormat, texts: pa.Array
) -> list[TimeFormat]:
    assert inferred.values is not None
    found = inferred.values.convert(texts, inferred.missing)
    texts, values = texts.filter(~found.missing), found.values[~found.missing]
    for count in (1, len(texts)):  # One cell rules out most.
        candidates = [
            candidate
            for candidate in candidates
            if np.array_equal(candidate.convert(texts[:count], ()).values, values[:count])
        ]
    return candidates
