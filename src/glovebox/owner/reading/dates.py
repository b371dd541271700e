"""Dates and times written as text. They become seconds since 1970, in UTC."""

import re
from datetime import UTC, datetime, timedelta

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = (
    "(?i:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_YEAR_FIRST = "([0-9]{4})[-/.]([0-9]{1,2})[-/.]([0-9]{1,2})"
_DAY_THEN_NAME = f"([0-9]{{1,2}})[- ]({_MONTH})[- ]([0-9]{{4}})"
_NAME_THEN_DAY = f"({_MONTH}) ([0-9]{{1,2}}),? ([0-9]{{4}})"
_YEAR_LAST = "([0-9]{1,2})[-/.]([0-9]{1,2})[-/.]([0-9]{4})"
_TIME = (
    "(?:(?:T|,? )([0-9]{1,2}):([0-9]{2})(?::([0-9]{2})([.,][0-9]+)?)?"
    " ?([AaPp][Mm])? ?(?:Z|UTC|([+-])([0-9]{2}):?([0-9]{2})?)?)?"
)

PLAIN = f"(?:{_YEAR_FIRST}|{_DAY_THEN_NAME}|{_NAME_THEN_DAY}){_TIME}"
SHORT = _YEAR_LAST + _TIME
NO_CENTURY = f"(?:[0-9]{{1,2}}/[0-9]{{1,2}}/|[0-9]{{1,2}}-{_MONTH}-)[0-9]{{2}}{_TIME}"
FRACTION = ":[0-9]{2}[.,][0-9]"

# Only a number above 12 tells a day from a month.
DAY_FIRST = "^(1[3-9]|[23][0-9])[-/.]"
MONTH_FIRST = "^[0-9]{1,2}[-/.](1[3-9]|[23][0-9])[-/.]"

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_FORMATS = [
    (re.compile(pattern + _TIME), order)
    for pattern, order in (
        (_YEAR_FIRST, "ymd"),
        (_YEAR_LAST, None),
        (_DAY_THEN_NAME, "dmy"),
        (_NAME_THEN_DAY, "mdy"),
    )
]


def seconds(text: str, order: str) -> float:
    """The time that `text` gives, or NaN if it is not a valid date. `order` is for 01/02/2024."""
    for pattern, fixed_order in _FORMATS:
        if match := pattern.fullmatch(text):
            try:
                return _seconds(match, fixed_order or order)
            except (ValueError, OverflowError):
                break
    return float("nan")


def _seconds(match: re.Match[str], order: str) -> float:
    year, month, day = (match[1 + order.index(letter)] for letter in "ymd")
    hour, minute, second, fraction, am_pm, sign, zone_hours, zone_minutes = match.groups("")[3:]
    hours = int(hour or 0)
    if am_pm:
        if hours > 12:
            raise ValueError("no such hour")
        hours = hours % 12 + 12 * (am_pm.lower() == "pm")
    months = int(month) if month.isdigit() else 1 + _MONTHS.index(month[:3].lower())
    local = datetime(int(year), months, int(day), hours, int(minute or 0), int(second or 0), 0, UTC)
    utc_offset = timedelta(hours=int(zone_hours or 0), minutes=int(zone_minutes or 0))
    elapsed = local - _EPOCH - (-utc_offset if sign == "-" else utc_offset)
    return elapsed.total_seconds() + float(fraction.replace(",", ".") or 0)
