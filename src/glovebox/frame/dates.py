"""A column's `dt`: the fields of its times, in UTC and the Gregorian calendar."""

from collections.abc import Callable
from typing import NoReturn

import numpy as np

from glovebox.core.column_methods import column_method
from glovebox.core.graph import ancestors
from glovebox.core.secret import Secret, node_of
from glovebox.core.types import INT64, require
from glovebox.ops.elementwise import floor
from glovebox.ops.gaps import with_misses_as_gaps
from glovebox.ops.masks import mask_of, masked, unmasked
from glovebox.ops.meaning import Meaning, with_meaning
from glovebox.ops.origins import Origin, with_origin
from glovebox.ops.select import where
from glovebox.ops.times import time_kind
from glovebox.rows.row_rules import operands
from glovebox.sealed.description import TEMPORAL

_DAY = 86400
# The days in 400 years, and those from 1 March of year 0 to 1 January 1970.
_CYCLE, _TO_1970 = 146097, 719468
_DATES = ("date", "datetime")
_CLOCKS = (*_DATES, "time")


def _since_march(seconds: Secret) -> tuple[Secret, Secret]:
    """The year that began on the last 1 March, and the days since. Leap days then come last."""
    quarter_days = 4 * (seconds // _DAY + _TO_1970) + 3
    century, in_century = quarter_days // _CYCLE, quarter_days % _CYCLE | 3
    return 100 * century + in_century // 1461, in_century % 1461 // 4


def _year(seconds: Secret) -> Secret:
    year, days = _since_march(seconds)
    return year + (days >= 306)


def _month(seconds: Secret) -> Secret:
    # From March on, every five months have 153 days.
    return ((5 * _since_march(seconds)[1] + 2) // 153 + 2) % 12 + 1


def _day(seconds: Secret) -> Secret:
    return (5 * _since_march(seconds)[1] + 2) % 153 // 5 + 1


def _day_of_year(seconds: Secret) -> Secret:
    year, days = _since_march(seconds)
    is_leap = (year % 4 == 0) & ((year % 100 != 0) | (year % 400 == 0))
    return where(days >= 306, days - 305, days + 60 + is_leap)


def _field(compute: Callable[[Secret], Secret], kinds: tuple[str, ...], *bounds: int) -> property:
    return property(lambda self: self._from_seconds(compute, kinds, bounds))


class TimeFields:
    """Each field is int64, or float64 if the column may have gaps."""

    def __init__(self, column: Secret) -> None:
        self._column = column

    year = _field(_year, _DATES)
    quarter = _field(lambda s: (_month(s) + 2) // 3, _DATES, 1, 4)
    month = _field(_month, _DATES, 1, 12)
    day = _field(_day, _DATES, 1, 31)
    dayofyear = day_of_year = _field(_day_of_year, _DATES, 1, 366)
    weekday = dayofweek = day_of_week = _field(lambda s: (s // _DAY + 3) % 7, _DATES, 0, 6)
    hour = _field(lambda s: s // 3600 % 24, _CLOCKS, 0, 23)
    minute = _field(lambda s: s // 60 % 60, _CLOCKS, 0, 59)
    second = _field(lambda s: s % 60, _CLOCKS, 0, 59)
    days = _field(lambda s: s // _DAY, ("duration",))

    @property
    def date(self) -> Secret:
        return with_meaning(self._from_seconds(lambda s: s - s % _DAY, _DATES), Meaning("date"))

    def total_seconds(self) -> Secret:
        return masked(self._times(("duration",)) + 0.0, mask_of(self._column))

    def __getattr__(self, name: str) -> NoReturn:
        fields = ", ".join(field for field in vars(TimeFields) if not field.startswith("_"))
        raise AttributeError(f"a column's dt has no {name!r}. It has {fields}")

    def _times(self, kinds: tuple[str, ...]) -> Secret:
        """Arithmetic on times gives plain seconds, which may stand for any kind."""
        if kind := time_kind(self._column):
            require(kind in kinds, f"this field of dt is for a {kinds[0]}, not a {kind}")
        else:
            sources = ancestors([node_of(self._column)], operands)
            require(
                node_of(self._column).meaning is None
                and any(node.meaning and node.meaning.kind in TEMPORAL for node in sources),
                "dt needs a column of dates or times, and table.schema shows this one to be none. "
                "Ask the owner to declare its type and format with --schema",
            )
        return with_misses_as_gaps(unmasked(self._column))

    def _from_seconds(
        self,
        compute: Callable[[Secret], Secret],
        kinds: tuple[str, ...],
        bounds: tuple[int, ...] = (),
    ) -> Secret:
        times = self._times(kinds)
        if times.dtype.kind == "f":
            found = where(abs(times) < 2.0**63, compute(floor(times).astype(INT64)), np.nan)
        else:
            found = compute(times.astype(INT64))
        if bounds:
            found = with_origin(found, Origin(range=(min(bounds), max(bounds))))
        return masked(found, mask_of(self._column))


@column_method
def dt(column: Secret) -> TimeFields:
    return TimeFields(column)
