"""The ways to write a date or a time, as patterns for shapes. RE2 and Python both take them.

The name of a group says what it holds. `first`, `second` and `third` are a day, a month and a year
in an order that the cell does not give.
"""

import enum
import re
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import NamedTuple

from glovebox.owner.reading.calendar_names import MONTHS, WEEKDAYS
from glovebox.owner.reading.shapes import NO_SPAN, Span, byte_span


class DateForm(enum.Enum):
    FULL = enum.auto()  # 2024-01-31 or 31 Jan 24
    UNORDERED = enum.auto()  # 01/02/2024 or 01.02.24
    NAMED_MONTH = enum.auto()  # Jan-24 or January 2024
    NUMBERED_MONTH = enum.auto()  # 2024-01 or 01/2024
    CLOCK = enum.auto()  # 08:15


def _digits(name: str, count: str = "1,2") -> str:
    return f"(?P<{name}>[0-9]{{{count}}})"


def _words(name: str, words: Iterable[str]) -> str:
    return f"(?P<{name}>(?i:{'|'.join(sorted(words, key=len, reverse=True))}))"


_YEAR, _MONTH, _DAY = _digits("year", "4"), _digits("month"), _digits("day")
_ANY_YEAR = "(?P<year>[0-9]{4}|[0-9]{2})"
_NTH_DAY = f"{_DAY}(?i:st|nd|rd|th|er)?"
_MONTH_NAME = _words("month_name", MONTHS)
_WEEKDAY_NAME = _words("weekday", WEEKDAYS)
_WEEKDAY = f"(?:{_WEEKDAY_NAME}[.]?,? +)?"
_HALF = "(?P<half>[AaPp][.]? ?[Mm][.]?)"
_FRACTION = "(?:[.,](?P<fraction>[0-9]+))?"
_SECONDS = _digits("seconds", "2") + _FRACTION
_MINUTES = _digits("minutes", "2")
_CLOCK = f"{_digits('hours')}:{_MINUTES}(?::{_SECONDS})?[ \xa0\u202f]?{_HALF}?"
_DOTTED_CLOCK = f"{_digits('hours', '2')}[.]{_MINUTES}[.]{_SECONDS} ?{_HALF}?"
_OFFSET = (
    f"(?P<offset>(?P<offset_sign>[+\u2212-]){_digits('offset_hours')}"
    f"(?::?{_digits('offset_minutes', '2')})?:?)"
)
_REGION = "[A-Z][A-Za-z]+(?:/[A-Z][A-Za-z_-]+){1,2}"
_ZONE_NAME = f"(?P<zone>[Zz]|[A-Z]{{2,5}}|{_REGION}|(?:[A-Z][a-z]+ )+Time)"
# Go, Java and JavaScript add the zone's name to an offset.
_REMARK = f"(?: [A-Z]{{2,5}}| [(][A-Za-z ]+[)]|\\[(?:{_REGION}|UTC)\\])?"
_ZONE = f"(?: ?(?:(?:UTC|GMT) ?)?{_OFFSET}{_REMARK}| ?{_ZONE_NAME})?"
_JOIN = "(?:[T:]|,? +| at | - )"
_TIME = f"(?:{_JOIN}{_CLOCK}{_ZONE})?"
_PADDED_DATE = f"{_YEAR}-{_digits('month', '2')}-{_digits('day', '2')}"
_DAY_THEN_NAME = (
    f"{_NTH_DAY}(?:[-/]|[.]? ?| of | de ){_MONTH_NAME}[.]?(?:[-/]|,? ?| de ){_ANY_YEAR}"
)
_UNORDERED = f"{_digits('first')}[-/.]{_digits('second')}[-/.](?P<third>[0-9]{{4}}|[0-9]{{2}})"
_BASIC = (
    f"{_YEAR}{_digits('month', '2')}{_digits('day', '2')}"
    f"T{_digits('hours', '2')}{_MINUTES}{_SECONDS}{_ZONE}"
)

_FORMS = (
    (DateForm.FULL, f"{_WEEKDAY}{_YEAR}[-/.]{_MONTH}[-/.]{_DAY}{_TIME}"),
    (DateForm.UNORDERED, f"{_WEEKDAY}{_UNORDERED}{_TIME}"),
    (
        DateForm.UNORDERED,
        f"{_digits('first')}[.] {_digits('second')}[.] (?P<third>[0-9]{{4}}){_TIME}",
    ),
    (DateForm.FULL, f"{_WEEKDAY}{_DAY_THEN_NAME}{_TIME}"),
    (DateForm.FULL, f"{_WEEKDAY}{_MONTH_NAME}[.]?[-/ ] ?{_NTH_DAY}(?:[-/,]|,? ){_ANY_YEAR}{_TIME}"),
    (DateForm.FULL, f"{_YEAR}[-/ ]{_MONTH_NAME}[-/ ]{_DAY}{_TIME}"),
    (DateForm.FULL, f"{_YEAR}[年년] ?{_MONTH}[月월] ?{_DAY}[日일]{_TIME}"),
    # C's ctime, Oracle's timestamps and ISO 8601's basic format.
    (DateForm.FULL, f"{_WEEKDAY}{_MONTH_NAME} +{_DAY} {_CLOCK}{_ZONE} {_YEAR}"),
    (DateForm.FULL, f"{_DAY}-{_MONTH_NAME}-{_ANY_YEAR} {_DOTTED_CLOCK}{_ZONE}"),
    (DateForm.FULL, _BASIC),
    (DateForm.NAMED_MONTH, f"{_MONTH_NAME}[.]?(?:[-/]| ?'){_digits('year', '2')}"),
    (DateForm.NAMED_MONTH, f"{_MONTH_NAME}[.]?(?:[-/]|,? ?){_YEAR}"),
    (DateForm.NAMED_MONTH, f"{_YEAR}[-/ ]{_MONTH_NAME}"),
    (DateForm.NUMBERED_MONTH, f"{_YEAR}[-/]{_digits('month', '2')}"),
    (DateForm.NUMBERED_MONTH, f"{_MONTH}[-/]{_YEAR}"),
    (DateForm.CLOCK, _CLOCK + _ZONE),
)
ANY_DATE = re.sub("[?]P<[a-z_]+>", "?:", "|".join(pattern for _, pattern in _FORMS))

_ISO_CLOCK = f"{_digits('hours', '2')}:{_MINUTES}(?::{_SECONDS})?(?: ?{_OFFSET}|(?P<zone>Z))?"
ISO = {
    "date": (_PADDED_DATE,),
    "datetime": (f"{_PADDED_DATE}(?:[T ]{_ISO_CLOCK})?", _BASIC),
    "time": (_ISO_CLOCK,),
    # Years and months have no fixed length. The second is how spreadsheets and Python write one.
    # `open` and `mock` put an apostrophe before its minus, lest it pass for a formula.
    "duration": (
        f"(?P<negative>-)?P(?:{_digits('weeks', '1,9')}W)?(?:{_digits('days', '1,9')}D)?"
        f"(?:T(?:{_digits('hours', '1,9')}H)?(?:{_digits('minutes', '1,12')}M)?"
        f"(?:{_digits('seconds', '1,12')}{_FRACTION}S)?)?",
        f"(?:(?P<negative>'?-)|{_digits('days', '1,9')} days?,? )?"
        f"{_digits('hours', '1,9')}:{_MINUTES}:{_SECONDS}",
    ),
}

_DIRECTIVES = {
    "Y": _YEAR,
    "y": _digits("year", "2"),
    "m": _MONTH,
    "d": _DAY,
    "e": " ?" + _DAY,
    "j": _digits("day_of_year", "1,3"),
    "H": _digits("hours"),
    "I": _digits("hours"),
    "M": _digits("minutes"),
    "S": _digits("seconds"),
    "f": "(?P<fraction>[0-9]+)",
    "p": _HALF,
    "z": f"(?:{_OFFSET}|(?P<zulu>Z))",
    "Z": _ZONE_NAME,
    **dict.fromkeys("bBh", _MONTH_NAME),
    **dict.fromkeys("aA", _WEEKDAY_NAME),
    "%": "%",
}
_SHORTHANDS = {"%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%R": "%H:%M", "%D": "%m/%d/%y"}


class DateMatch(NamedTuple):
    form: DateForm
    match: re.Match[str]


class DateSpelling(NamedTuple):
    """How a date is written. `pattern` is for strptime, with {first}, {second} and {third} in it.

    `spans` locate the first two numbers of an unordered date, and a year that could be in doubt.
    `like_code` is set for 13.02.24, which a version or a sort code resembles.
    """

    form: DateForm
    shape: str
    pattern: str
    spans: tuple[Span, Span, Span]
    short_year: bool
    has_time: bool
    has_fraction: bool
    month_name: str
    zone: str
    like_code: bool


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern)


def match_date(shape: str) -> DateMatch | None:
    """The first of the known spellings that the shape has."""
    for form, pattern in _FORMS:
        if match := _compiled(pattern).fullmatch(shape):
            # In 9:00-5:00, the second time is no offset.
            hours = match.groupdict().get("offset_hours")
            if hours and len(hours) == 1 and not re.search("[+]|UTC|GMT", shape):
                return None
            return DateMatch(form, match)
    return None


@lru_cache(1 << 8)
def compile_strptime(pattern: str) -> tuple[re.Pattern[str], dict[str, int]]:
    """A regular expression for the shapes of a strptime pattern, or ValueError.

    Digits that the pattern spells out are matched by groups, whose values are returned too.
    """
    expanded = re.sub("%.", lambda code: _SHORTHANDS.get(code[0], code[0]), pattern)
    tokens = re.findall("%[-#]?.?|[0-9]{1,9}| +|.", expanded, re.DOTALL)
    pieces, constants = [], dict[str, int]()
    numeric = [bool(re.fullmatch("%[YymdjHIMS]|[0-9]+", token)) for token in ("", *tokens, "")]
    for index, token in enumerate(tokens):
        if token.startswith("%"):
            if len(token) == 1 or token[-1] not in _DIRECTIVES:
                raise ValueError(f"{token} is not a directive that Glovebox reads")
            piece = _DIRECTIVES[token[-1]]
            # Nothing else tells where one of two adjacent numbers ends.
            if numeric[index] or numeric[index + 2]:
                piece = piece.replace("{1,", "{") if numeric[index + 1] else piece
        elif numeric[index + 1]:
            constants[name := f"constant{index}"] = int(token)
            piece = _digits(name, str(len(token)))
        else:
            piece = "[ \xa0\u202f]+" if token.startswith(" ") else f"(?i:{re.escape(token)})"
        pieces.append(piece)
    try:
        compiled = re.compile("".join(pieces))
    except re.error:
        raise ValueError("it gives one part of a date twice") from None
    if not set(compiled.groupindex) - set(constants):
        raise ValueError("it has no directive, such as %Y")
    return compiled, constants


def spell_date(shape: str) -> DateSpelling | None:
    if (dated := match_date(shape)) is None:
        return None
    form, match = dated
    found = {name: text for name, text in match.groupdict().items() if text}
    year = "third" if form == DateForm.UNORDERED else "year"
    short_year = len(found.get(year, "")) == 2
    has_time = "hours" in found
    first, second, last = (
        byte_span(shape, match.span(name)) if name in found else NO_SPAN
        for name in ("first", "second", year)
    )
    unordered_code = form == DateForm.UNORDERED and short_year and not has_time and "/" not in shape
    return DateSpelling(
        form,
        shape,
        _strptime_pattern(match, found),
        (first, second, last if short_year or form == DateForm.NAMED_MONTH else NO_SPAN),
        short_year,
        has_time,
        "fraction" in found,
        found.get("month_name", "").lower(),
        found.get("zone", ""),
        like_code=unordered_code,
    )


def _strptime_pattern(match: re.Match[str], found: dict[str, str]) -> str:
    directives = {
        **{name: f"{{{name}}}" for name in ("first", "second", "third")},
        "year": "%Y" if len(found.get("year", "")) == 4 else "%y",
        "month": "%m",
        "month_name": "%b" if len(found.get("month_name", "")) == 3 else "%B",
        "weekday": "%a" if len(found.get("weekday", "")) == 3 else "%A",
        "day": "%d",
        "hours": "%I" if "half" in found else "%H",
        "minutes": "%M",
        "seconds": "%S",
        "fraction": "%f",
        "half": "%p",
        "offset": "%z",
        "zone": "%z" if found.get("zone") == "Z" else "%Z",
    }
    pattern = match.string
    for name in sorted(found.keys() & directives, key=match.start, reverse=True):
        pattern = pattern[: match.start(name)] + directives[name] + pattern[match.end(name) :]
    return re.sub(" +", " ", pattern)
