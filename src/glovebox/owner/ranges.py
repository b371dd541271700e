"""`--range`: a column's public bounds."""

import math
from typing import Any

import pyarrow as pa

from glovebox.errors import TableError
from glovebox.owner.reading.numbers import NumberFormat
from glovebox.owner.reading.source import Field
from glovebox.owner.reading.times import TimeFormat


def parse_range(field: Field, pair: Any) -> tuple[float, float]:
    """Bounds that are numbers or times, or their text, as the column holds them."""
    if field.kind != "number":
        raise TableError(f"--range is for numbers and times, and {field.name!r} holds neither.")
    is_pair = not isinstance(pair, str) and hasattr(pair, "__len__") and len(pair) == 2
    low, high = (_bound(field, str(given).strip()) for given in pair) if is_pair else (0.0, 0.0)
    if not 0 < high - low < math.inf:
        example = {"time": "08:00:00 18:00:00", "date": "1900-01-01 2030-01-01"}
        what = "times" if field.temporal else "numbers"
        raise TableError(
            f"The range of {field.name!r} must be two finite {what}, the lower first, as in "
            f"{example.get((field.temporal or '')[:4], '0 120')}."
        )
    return low, high


def _bound(field: Field, text: str) -> float:
    # A bare number is refused for dates: 2020 would be seconds, and was meant as a year.
    is_date = field.temporal in ("date", "datetime")
    formats: list[NumberFormat | TimeFormat] = [] if is_date else [NumberFormat()]
    if field.temporal:
        formats.append(TimeFormat("datetime" if is_date else field.temporal))
    for format in formats:
        if math.isfinite(value := format.convert(pa.array([text]), ()).values[0].item()):
            return int(value) if value.is_integer() and abs(value) < 2**63 else float(value)
    return math.nan
