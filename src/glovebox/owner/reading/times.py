"""Dates, times and durations written as text. They become seconds, for dates since 1970 in UTC."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from glovebox.owner.reading import dates
from glovebox.owner.reading.calendar_names import MONTHS, ZONES
from glovebox.owner.reading.dates import DateForm
from glovebox.owner.reading.pattern_checks import check_pattern
from glovebox.owner.reading.shapes import NO_SPAN, CellShapes, Span, byte_span
from glovebox.owner.reading.values import Converted

Temporal = Literal["date", "datetime", "time", "duration"]

# As in strptime, a year of two digits is the one that ends in them from this year on.
FIRST_YEAR = 1969
# Spreadsheets put these years in the 1900s, and strptime in the 2000s.
UNCLEAR_YEARS = range(30, FIRST_YEAR % 100)

_DAY = 86_400
_LAST_YEAR = 9999
_FRACTION_DIGITS = 15
_PARTS = {"d": "day", "m": "month", "y": "year"}


@dataclass(frozen=True)
class TimeFormat:
    """`pattern` is "default" for ISO 8601, "any" for every known spelling, or one for strptime.

    Under "any", `order` says how to read 01/02/2024. Without it, no such date fits.
    """

    temporal: Temporal
    pattern: str = "default"
    order: str | None = None

    def __post_init__(self) -> None:
        if self.pattern not in ("default", "any"):
            check_pattern(self.pattern, self.temporal)

    def convert(self, cells: pa.Array, missing: Collection[str]) -> Converted:
        if not len(cells):
            return Converted(np.zeros(0), np.zeros(0, bool), np.zeros(0, bool))
        shapes = CellShapes(cells, missing)
        texts = shapes.distinct.to_pylist()
        absent = shapes.spread([text in shapes.missing for text in texts])
        layouts = [None if text in shapes.missing else time_layout(text, self) for text in texts]
        parts = _TimeParts(shapes, layouts)
        seconds = parts.seconds(self.temporal)
        return Converted(np.where(parts.fits, seconds, np.nan), absent, ~parts.fits & ~absent)


@dataclass(frozen=True)
class TimeLayout:
    """Where the cells of one shape have their numbers, and what its words say."""

    spans: dict[str, Span] = field(default_factory=dict)
    # Numbers that a strptime pattern spells out.
    constants: dict[str, int] = field(default_factory=dict)
    month: int = 1
    half: str = ""
    negative: bool = False
    offset_sign: int = 1
    zone_seconds: int = 0
    region: str = ""

    def width(self, part: str) -> int:
        start, stop = self.spans.get(part, NO_SPAN)
        return stop - start


@lru_cache(1 << 14)
def time_layout(shape: str, form: TimeFormat) -> TimeLayout | None:
    """How the format reads the cells of this shape, or None if they do not fit."""
    match, constants = _match(shape, form)
    if match is None:
        return None
    found = {name: text for name, text in match.groupdict().items() if text}
    spans = {n: byte_span(shape, match.span(n)) for n, text in found.items() if text.isdigit()}
    if "first" in spans:
        if form.order is None:
            return None
        for letter, name in zip(form.order, ("first", "second", "third"), strict=True):
            if len(found[name]) not in ((2, 4) if letter == "y" else (1, 2)):
                return None
            spans[_PARTS[letter]] = spans.pop(name)
    if "fraction" in spans:
        start, stop = spans["fraction"]
        spans["fraction"] = start, min(stop, start + _FRACTION_DIGITS)
    zone = "UTC" if "offset" in found else found.get("zone", "UTC")
    month = MONTHS.get(found.get("month_name", "jan").lower())
    if not spans or month is None or not ("/" in zone or zone.upper() in ZONES):
        return None
    return TimeLayout(
        spans,
        constants,
        month,
        half=found.get("half", "")[:1].lower(),
        negative="negative" in found,
        offset_sign=1 if found.get("offset_sign", "+") == "+" else -1,
        zone_seconds=int(3600 * ZONES.get(zone.upper(), 0)),
        region=zone if "/" in zone else "",
    )


def _match(shape: str, form: TimeFormat) -> tuple[re.Match[str] | None, dict[str, int]]:
    if form.pattern not in ("default", "any"):
        pattern, constants = dates.compile_strptime(form.pattern)
        return pattern.fullmatch(shape), constants
    if form.pattern == "default" or form.temporal == "duration":
        matches = (re.fullmatch(pattern, shape) for pattern in dates.ISO[form.temporal])
        return next(filter(None, matches), None), {}
    found = dates.match_date(shape)
    if found is None or (found.form == DateForm.CLOCK) != (form.temporal == "time"):
        return None, {}
    if form.temporal == "date" and found.match.groupdict().get("hours"):
        return None, {}
    return found.match, {}


class _TimeParts:
    """The numbers in a column of cells. `fits` is cleared for a cell when one is out of range."""

    def __init__(self, shapes: CellShapes, layouts: list[TimeLayout | None]) -> None:
        self._shapes = shapes
        self.fits = shapes.spread([layout is not None for layout in layouts])
        # A cell that does not fit may give any number, so it borrows a layout.
        common = next(filter(None, layouts), TimeLayout())
        self._layouts = [layout or common for layout in layouts]
        for part, value in common.constants.items():
            self._number(part, value, value)

    def seconds(self, temporal: Temporal) -> np.ndarray:
        if temporal == "duration":
            return self._duration()
        whole = np.zeros(len(self.fits), np.int64) if temporal == "time" else self._days() * _DAY
        if not any(map(self._has, ("hours", "minutes", "seconds", "fraction"))):
            return self._in_utc(whole) if temporal == "datetime" else whole
        fraction = self._fraction()
        clock = self._clock(fraction)
        if temporal == "date":
            return whole
        if temporal == "time":
            self.fits &= self._shapes.spread([not layout.region for layout in self._layouts])
            utc = self._in_utc(clock)
            return np.where(utc == clock, clock, utc % _DAY) + fraction
        return np.asarray(self._in_utc(whole + clock) + fraction)

    def _has(self, part: str) -> bool:
        return any(part in layout.spans for layout in self._layouts)

    def _number(self, part: str, lowest: int = 0, highest: int | None = None) -> np.ndarray:
        values = self._shapes.integers([each.spans.get(part, NO_SPAN) for each in self._layouts])
        if lowest:
            values += self._shapes.spread(
                [self._default(layout, part) for layout in self._layouts], np.int32
            )
        if highest is not None and (values.min() < lowest or values.max() > highest):
            self.fits &= (lowest <= values) & (values <= highest)
            return np.asarray(values.clip(lowest, highest))
        return values

    @staticmethod
    def _default(layout: TimeLayout, part: str) -> int:
        return 0 if part in layout.spans else layout.month if part == "month" else 1

    def _days(self) -> np.ndarray:
        year = self._number("year")
        if any(short := [layout.width("year") == 2 for layout in self._layouts]):
            in_full = FIRST_YEAR + (year - FIRST_YEAR) % 100
            year = np.where(self._shapes.spread(short), in_full, year)
        self.fits &= year > 0
        months = 12 * year.clip(0, _LAST_YEAR).astype(np.intp) + self._number("month", 1, 12) - 1
        by_year = self._has("day_of_year")
        day = self._number("day_of_year", 1, 366) if by_year else self._number("day", 1, 31)
        days = _month_starts().take(months) + day - 1
        self.fits &= days < _month_starts().take(months + (12 if by_year else 1), mode="clip")
        return np.asarray(days)

    def _clock(self, fraction: np.ndarray | float) -> np.ndarray:
        hours = self._number("hours", 0, 24)
        if any(halves := [layout.half for layout in self._layouts]):
            has_half = self._shapes.spread(list(map(bool, halves)))
            self.fits &= ~has_half | (hours <= 12)
            afternoon = self._shapes.spread([12 * (half == "p") for half in halves], np.int32)
            hours = np.where(has_half, hours % 12 + afternoon, hours)
        clock = 3600 * hours + 60 * self._number("minutes", 0, 59) + self._number("seconds", 0, 59)
        # 24:00 is the end of the day.
        self.fits &= (clock < _DAY) | ((clock == _DAY) & (fraction == 0))
        return np.asarray(clock)

    def _fraction(self) -> np.ndarray | float:
        if not self._has("fraction"):
            return 0.0
        scales = [10.0 ** layout.width("fraction") for layout in self._layouts]
        return np.asarray(self._number("fraction") / self._shapes.spread(scales, np.float64))

    def _in_utc(self, local: np.ndarray) -> np.ndarray:
        layouts, spread = self._layouts, self._shapes.spread
        utc = local - spread([layout.zone_seconds for layout in layouts], np.int32)
        if self._has("offset_hours"):
            minutes = 60 * self._number("offset_hours", 0, 23) + self._number(
                "offset_minutes", 0, 59
            )
            utc -= minutes * spread([60 * layout.offset_sign for layout in layouts], np.int32)
        for region in {layout.region for layout in layouts} - {""}:
            rows = np.flatnonzero(
                spread([layout.region == region for layout in layouts]) & self.fits
            )
            utc[rows], self.fits[rows] = _from_region(local[rows], region)
        return np.asarray(utc)

    def _duration(self) -> np.ndarray:
        lengths = {"weeks": 7 * _DAY, "days": _DAY, "hours": 3600, "minutes": 60, "seconds": 1}
        whole = sum(self._number(part).astype(np.int64) * size for part, size in lengths.items())
        signs = [-1 if layout.negative else 1 for layout in self._layouts]
        return np.asarray((whole + self._fraction()) * self._shapes.spread(signs, np.int8))


@cache
def _month_starts() -> np.ndarray:
    """The first day of each month from the year 0 on, in days since 1970."""
    months = np.arange(12 * (_LAST_YEAR + 1) + 1) - 12 * 1970
    return months.astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)


def _from_region(local: np.ndarray, region: str) -> tuple[np.ndarray, np.ndarray]:
    """Local times in UTC, and whether each occurred exactly once there, as clocks were changed."""
    times = pa.array(local.astype("datetime64[s]"))
    try:
        earliest, latest = (
            pc.assume_timezone(times, region, ambiguous=side, nonexistent=side).cast(pa.int64())
            for side in ("earliest", "latest")
        )
    except pa.ArrowException:
        return local, np.zeros(len(local), bool)
    return earliest.to_numpy(), earliest.to_numpy() == latest.to_numpy()
