"""Plain dates, times and durations as the seconds that a column of them holds."""

import datetime as dt
import re
from typing import Any

import numpy as np

from glovebox.errors import ShapeError
from glovebox.ops.meaning import meaning_of
from glovebox.sealed.description import TEMPORAL

_SECOND = np.timedelta64(1, "s")
_CLOCK = re.compile(r"(-?)([0-9]+):([0-5][0-9])(?::([0-5][0-9](?:\.[0-9]+)?))?")
_DATES = 'a date: write "2024-01-31" or "2024-01-31 09:30:00", or give a datetime or datetime64'
_EXPECTED = {
    "date": _DATES,
    "datetime": _DATES,
    "time": 'a time of day: write "09:30:00", or give a datetime.time with no zone',
    "duration": 'a duration: write "36:00:00", or give a timedelta',
}


def in_units_of(column: Any, value: Any, name: str) -> Any:
    """`value` as the other operand of the ufunc `name`: seconds, if it and `column` are times."""
    if (kind := time_kind(column)) is None or not is_time(value):
        return value
    if name == "add" or (name == "subtract" and _is_duration(np.asarray(value))):
        return seconds(value, "duration")
    return seconds(value, kind)


def time_kind(value: Any) -> str | None:
    """Which of TEMPORAL a Secret holds, if any."""
    meaning = meaning_of(value)
    return meaning.kind if meaning and meaning.kind in TEMPORAL else None


def is_time(value: Any) -> bool:
    """Whether this is text, a date, a time or a duration, or an array of them."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(is_time, value))
    if isinstance(value, np.ndarray | np.generic):
        kind = value.dtype.kind
        return kind in "MmU" or (kind == "O" and is_time(np.ravel(value).tolist()))
    return isinstance(value, str | dt.date | dt.time | dt.timedelta)


def seconds(value: Any, kind: str) -> np.ndarray:
    """Times of this kind as float64, where NaT is NaN. A date with no zone is in UTC."""
    given = np.asarray(value)
    if given.dtype.kind == "M" and kind.startswith("date"):
        # Microseconds would overflow for the farthest dates, which only a coarser unit can hold.
        epoch = np.datetime64(0, "s" if np.can_cast(given.dtype, "M8[s]") else "us")
        return np.asarray((given.astype(epoch.dtype) - epoch) / _SECOND)
    found = np.empty(given.shape)
    for place, item in enumerate(given.flat):
        try:
            found.flat[place] = _since_1970(item) if kind.startswith("date") else _span(item, kind)
        except ValueError:
            raise ShapeError(f"{str(item)!r} is not {_EXPECTED[kind]}") from None
    return found


def _is_duration(values: np.ndarray) -> bool:
    return all(isinstance(item, dt.timedelta | np.timedelta64) for item in values.flat)


def _since_1970(value: Any) -> float:
    if isinstance(value, str):
        value = dt.datetime.fromisoformat(value.strip())
    if not isinstance(value, dt.date | np.datetime64):
        raise ValueError
    if value != value:
        return np.nan
    offset = dt.timedelta()
    if isinstance(value, dt.datetime):
        value, offset = value.replace(tzinfo=None), value.utcoffset() or offset
    elapsed = np.asarray(np.datetime64(value, "us")).astype(np.int64).item()
    return (dt.timedelta(microseconds=elapsed) - offset).total_seconds()


def _span(value: Any, kind: str) -> float:
    if kind == "time" and isinstance(value, dt.time):
        value = value.isoformat()
    if isinstance(value, str) and (clock := _CLOCK.fullmatch(value.strip())):
        sign, hours, minutes, rest = clock.groups("0")
        return (int(hours) * 3600 + int(minutes) * 60 + float(rest)) * (-1 if sign else 1)
    if isinstance(value, dt.timedelta):
        return value.total_seconds()
    # Years and months have no fixed length.
    if isinstance(value, np.timedelta64) and np.datetime_data(value.dtype)[0] not in ("Y", "M"):
        return float(value / _SECOND)
    raise ValueError
