"""Refusing strptime patterns that would read wrong times, most often for a slip of one letter."""

import re

from glovebox.owner.reading.dates import compile_strptime

_DATE_PARTS = {"year", "month", "day", "day_of_year", "weekday"}
_CLOCK_PARTS = {"hours", "minutes", "seconds", "fraction"}
# Each part means nothing without the next larger one.
_NEEDS = (
    ("day", "month", "it has a day but no month, which is %m"),
    ("minutes", "hours", "it has minutes but no hours, which are %H"),
    ("seconds", "minutes", "it has seconds but no minutes, which are %M"),
    ("fraction", "seconds", "it has a fraction but no seconds, which are %S"),
    ("half", "hours", "it has %p but no hours, which are %I"),
)
_SLIPS = (
    ("%[dYy][-/. ]?%-?M|%M[-/. ]?%-?[dYy]", "%M is minutes, and the month is %m"),
    ("%-?[HI][:.h]?%-?m|%m[:.]%S", "%m is the month, and minutes are %M"),
    ("%h[:.]%[Mm]", "%h is a month's name, and hours are %H"),
    ("%D[-/.]|[-/.]%D", "%D is a whole date, and the day is %d"),
    (":%s", "seconds are %S"),
)


def check_pattern(pattern: str, temporal: str) -> None:
    """Raise ValueError, with the likely slip, unless the pattern makes sense for the type."""
    try:
        _check_parts(pattern, temporal)
    except ValueError as error:
        slip = next((f": {slip}" for sign, slip in _SLIPS if re.search(sign, pattern)), "")
        raise ValueError(f"{error}{slip}") from None


def _check_parts(pattern: str, temporal: str) -> None:
    groups = compile_strptime(pattern)[0].groupindex
    parts = {"month" if name == "month_name" else name for name in groups}
    has_day = bool(parts & {"day", "day_of_year"})
    if temporal == "duration":
        if parts & {*_DATE_PARTS, "half", "offset", "zone"}:
            raise ValueError("a duration can have only %H, %M, %S and %f")
        if {"hours", "seconds"} <= parts and "minutes" not in parts:
            raise ValueError("it has hours and seconds but no minutes, which are %M")
        return
    if temporal != "time" and "year" not in parts:
        raise ValueError("it has no year")
    # Some databases export a time of day behind a whole date that means nothing.
    if temporal == "time" and parts & _DATE_PARTS and not (has_day and "year" in parts):
        raise ValueError("it has part of a date, but the type is time")
    for part, needed, problem in _NEEDS:
        if part in parts and needed not in parts:
            lap = temporal == "time" and needed == "hours"
            raise ValueError(problem + (" (a length of time has the type duration)" if lap else ""))
    if temporal == "time" and "hours" not in parts:
        raise ValueError("it has no hours, but the type is time")
    if temporal != "time" and parts & _CLOCK_PARTS and not has_day:
        raise ValueError("it has a time of day but no day, which is %d")
    if {"day_of_year", "month"} <= parts:
        raise ValueError("it has a month beside %j, the day of the year (that of the month is %d)")
    if re.search("%-?[HI]:%-?m|%-?m:%S", pattern):
        raise ValueError("it has a month within its time of day")
    if re.search("%-?I", pattern) and "half" not in parts:
        raise ValueError("%I needs %p, to tell morning from afternoon")
