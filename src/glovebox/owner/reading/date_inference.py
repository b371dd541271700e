"""Infers the format of a column of dates: the order of its numbers, its century and its zones."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from glovebox.owner.reading.calendar_names import AMBIGUOUS_ZONES, ENGLISH_MONTHS, MONTHS, ZONES
from glovebox.owner.reading.cells import Spelling
from glovebox.owner.reading.column_format import ColumnFormat
from glovebox.owner.reading.column_profile import ColumnProfile
from glovebox.owner.reading.dates import DateForm, DateSpelling
from glovebox.owner.reading.source import format_flag
from glovebox.owner.reading.times import (
    FIRST_YEAR,
    UNCLEAR_YEARS,
    Temporal,
    TimeFormat,
    time_layout,
)

_LIKELY_YEARS = range(1800, 2200)
_LIMITS = {"d": range(1, 32), "m": range(1, 13), "y": range(100)}


def is_plausible(date: DateSpelling, profile: ColumnProfile) -> bool:
    """Whether a cell that could be a code is a date, judging by the others in its column."""
    if date.form == DateForm.NAMED_MONTH:
        # SET-01 and OUT-2041 start with months, in Portuguese.
        names = {s.date.month_name for s in profile.counts if s.date}
        years = profile.date_numbers[2]
        likely = date.short_year or any(year in _LIKELY_YEARS for year in years)
        likely &= all(year < 100 or year in _LIKELY_YEARS for year in years)
        return likely and (len(names) > 2 or not names.isdisjoint(ENGLISH_MONTHS))
    if date.form == DateForm.UNORDERED:
        return any(_is_valid(order, profile) for order in ("dmy", "mdy", "ymd"))
    return date.form == DateForm.FULL


def _is_valid(order: str, profile: ColumnProfile) -> bool:
    return all(
        number in _LIMITS[letter]
        for letter, numbers in zip(order, profile.date_numbers, strict=True)
        for number in numbers
    )


class DateColumn:
    """A column whose every value is a date. `confirmed` says that --numeric names it."""

    def __init__(self, profile: ColumnProfile, values: Collection[Spelling], confirmed: bool):
        self._profile, self._confirmed = profile, confirmed
        self._dates: Mapping[Spelling, DateSpelling] = {s: s.date for s in values if s.date}
        self._flag = format_flag("numeric", profile.name)

    def infer(self, given_order: str | None, has_gaps: bool) -> ColumnFormat:
        dates = self._dates.values()
        order = self._order(given_order)
        temporal: Temporal = "datetime" if any(date.has_time for date in dates) else "date"
        notes = ["has dates, read as seconds since 1970 (UTC)"]
        if clocks := self._of_form(DateForm.CLOCK):
            if len(clocks) < len(dates):
                raise self._profile.error(clocks, "has a time but no date", "Correct it")
            temporal, notes = "time", ["has times of day, read as seconds since midnight"]
        if self._of_form(DateForm.NAMED_MONTH, DateForm.NUMBERED_MONTH):
            self._refuse_days_without_years()
            notes.append("a month and year stand for the first day of that month")
        notes += [*self._century_notes(order), *self._zone_notes()]
        dtype = "float64" if has_gaps or any(date.has_fraction for date in dates) else "int64"
        return ColumnFormat("dates", dtype, self._format(temporal, order), note="; ".join(notes))

    def _of_form(self, *forms: DateForm) -> list[Spelling]:
        return [spelling for spelling, date in self._dates.items() if date.form in forms]

    def _order(self, given: str | None) -> str | None:
        if not (unordered := self._of_form(DateForm.UNORDERED)):
            return None
        dates = [self._dates[spelling] for spelling in unordered]
        padded = all(stop - start == 2 for date in dates for start, stop in date.spans[:2])
        year_may_lead = all(d.short_year and d.spans[0][1] - d.spans[0][0] == 2 for d in dates)
        if given and (given != "ymd" or year_may_lead):
            return given
        first, second, third = self._profile.date_numbers
        # Only a number above 12 tells a day from a month.
        orders = [
            order
            for order, days in (("dmy", first), ("mdy", second))
            if any(12 < day < 40 for day in days)
        ]
        # A column has more days than years, which rules out 2013-02-24 for 13.02.24 and 14.02.24.
        if year_may_lead and _is_valid("ymd", self._profile):
            if max(first) > 31:
                orders = ["ymd"]
            elif len(first) <= len(third):
                orders.append("ymd")
        like_versions = not padded and all(date.like_code for date in dates)
        if len(orders) == 1 and (orders != ["ymd"] or max(first) > 31) and not like_versions:
            return orders[0]
        flags = "--date-order dmy or --date-order mdy"
        problem = "is a date in a column that could have the day or the month first"
        if year_may_lead:
            flags = "--date-order dmy, --date-order mdy or --date-order ymd"
            problem = "is a date in a column that could have the day, the month or the year first"
        elif like_versions:
            problem = "could be a date with a two-digit year, or a code"
        raise self._profile.error(unordered, problem, f"Pass {flags}")

    def _refuse_days_without_years(self) -> None:
        """Jan-20 is a month, unless the numbers vary as days would."""
        short = [s for s in self._of_form(DateForm.NAMED_MONTH) if self._dates[s].short_year]
        numbers = self._profile.date_numbers[2]
        months = {MONTHS.get(self._dates[spelling].month_name) for spelling in short}
        could_be_days = all(number in _LIMITS["d"] for number in numbers)
        if short and could_be_days and len(months) <= len(numbers) and not self._confirmed:
            raise self._profile.error(
                short,
                "has a month and two digits, which could be a year or a day",
                f"Pass {self._flag} if they are years, add the year if they are days",
            )

    def _century_notes(self, order: str | None) -> list[str]:
        if not (short := [spelling for spelling, date in self._dates.items() if date.short_year]):
            return []
        years = self._profile.date_numbers[0 if order == "ymd" else 2]
        if not self._confirmed and not years.isdisjoint(UNCLEAR_YEARS):
            low, high = UNCLEAR_YEARS[0], UNCLEAR_YEARS[-1]
            raise self._profile.error(
                short,
                f"starts the two-digit years, of which {low} to {high} could be in either century",
                f"Save years with four digits, pass {self._flag} if those are 20{low} to 20{high}",
            )
        return [f"two-digit years are read as {FIRST_YEAR} to {FIRST_YEAR + 99}"]

    def _zone_notes(self) -> list[str]:
        zones = {spelling: date.zone.upper() for spelling, date in self._dates.items() if date.zone}
        names = {zone for zone in zones.values() if "/" not in zone}
        for name in sorted(names):
            cells = [spelling for spelling, zone in zones.items() if zone == name]
            remedy = "Write the zone as an offset, such as +02:00"
            if name not in ZONES:
                raise self._profile.error(cells, "has a time zone that is not a known one", remedy)
            settled = name not in AMBIGUOUS_ZONES or AMBIGUOUS_ZONES[name] in names
            if not settled and not self._confirmed:
                raise self._profile.error(
                    cells,
                    "has a time zone whose name is used in several parts of the world",
                    f"{remedy}, pass {self._flag} if it is UTC{ZONES[name]:+g}",
                )
        return [f"{name} is UTC{ZONES[name]:+g}" for name in sorted(names) if ZONES[name]]

    def _format(self, temporal: Temporal, order: str | None) -> TimeFormat:
        """The narrowest format that reads every cell as the one for any spelling does."""
        general, dates = TimeFormat(temporal, "any", order), self._dates.values()
        candidates = [TimeFormat(temporal)]
        with suppress(ValueError):
            candidates.append(TimeFormat(temporal, _pattern(next(iter(dates)), order)))
        for candidate in candidates:
            layouts = (
                (time_layout(d.shape, candidate), time_layout(d.shape, general)) for d in dates
            )
            if all(narrow == wide for narrow, wide in layouts):
                return candidate
        return general


def _pattern(date: DateSpelling, order: str | None) -> str:
    directives = {"d": "%d", "m": "%m", "y": "%y" if date.short_year else "%Y"}
    first, second, third = (directives[letter] for letter in order or "dmy")
    return date.pattern.format(first=first, second=second, third=third)
