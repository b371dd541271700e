"""What the text of one cell can mean. Patterns are valid for both RE2 and Python."""

import enum
import re
import unicodedata
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from glovebox.owner.reading import dates

# Spaces of every width, NULs from fixed-width exports, and byte-order marks from joined files.
PADDING = " \t\n\r\v\f\0\xa0\u2002\u2003\u2007\u2009\u200b\u202f\u3000\ufeff"

MISSING = ("", "?", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "NaN", "nan", "\\N")
# These can be real categories: Namibia, no garage, a grade.
MISSING_NUMBER = (*MISSING, "NA", "na", "NAN", "-nan", "NaT", "Null", "None", "-", "--", ".")


class Form(enum.IntEnum):
    """How a cell is written. A cell has the first form that fits it."""

    MISSING = enum.auto()
    WHOLE = enum.auto()  # -12, of at most 15 digits
    LONG = enum.auto()  # a whole number with more
    ID = enum.auto()  # 007 or 287130e0
    POINT_OR_GROUP = enum.auto()  # 1.234
    COMMA_OR_GROUP = enum.auto()  # 1,234
    REAL = enum.auto()  # 1e-3, inf or 1 234: the same with either decimal mark
    POINT = enum.auto()  # 1.5 or 1,234.5
    COMMA = enum.auto()  # 1,5 or 1.234,5
    BOOLEAN = enum.auto()
    DATE = enum.auto()  # 2024-01-31 or 31 Jan 2024
    SHORT_DATE = enum.auto()  # 01/02/2024
    ADORNED = enum.auto()  # $12, 12%, (12), 12-, 1.5 kg or 01/02/24
    HEX = enum.auto()
    WORD = enum.auto()


_GROUP_SPACE = "[ \xa0\u2009\u202f'\u2019]"
_SIGN = "[+\u2212-]?"
_EXPONENT = "([eE][+-]?[0-9]+)?"
_SPACED = f"[1-9][0-9]{{0,2}}({_GROUP_SPACE}[0-9]{{3}})+"
_AMOUNT = "[0-9][0-9.,]*"
_CURRENCY = "[$\u20ac\xa3\xa5\u20b9]"


def _decimal(mark: str, group: str) -> str:
    inner = "{2,3}" if group == "," else "{3}"  # India writes 1,23,456
    grouped = f"[1-9][0-9]{{0,2}}({group}[0-9]{inner})*{group}[0-9]{{3}}"
    whole = f"([0-9]+|{grouped}|{_SPACED})"
    return f"{_SIGN}({whole}({mark}[0-9]*)?|{mark}[0-9]+){_EXPONENT}"


_PATTERNS = {
    Form.WHOLE: f"{_SIGN}(0|[1-9][0-9]{{0,14}})",
    Form.LONG: f"{_SIGN}[1-9][0-9]*",
    Form.ID: f"{_SIGN}0[0-9]+|[0-9]{{2,}}[eE][0-9]+|[0-9][eE][0-9]{{3,}}",
    Form.POINT_OR_GROUP: f"{_SIGN}[1-9][0-9]{{0,2}}[.][0-9]{{3}}",
    Form.COMMA_OR_GROUP: f"{_SIGN}[1-9][0-9]{{0,2}},[0-9]{{3}}",
    Form.REAL: f"{_SIGN}([0-9]+{_EXPONENT}|{_SPACED}|(?i:inf|infinity))",
    Form.POINT: _decimal("[.]", ","),
    Form.COMMA: _decimal(",", "[.]"),
    Form.BOOLEAN: "(?i:true|false)",
    Form.DATE: dates.PLAIN,
    Form.SHORT_DATE: dates.SHORT,
    Form.ADORNED: (
        f"{_SIGN}{_CURRENCY} ?{_SIGN}{_AMOUNT}|{_SIGN}{_AMOUNT}[ \xa0]?({_CURRENCY}|%)"
        f"|[(]{_CURRENCY}?{_AMOUNT}[)]|{_AMOUNT}-|{dates.NO_CENTURY}"
        f"|{_SIGN}[0-9]+[.,][0-9]+ ?[a-zA-Z\xb0\xb5]{{1,3}}"
    ),
    Form.HEX: "[0-9a-f]{6,}|[0-9A-F]{6,}",
}


def suggests_decimal_comma(text: str) -> bool:
    """Whether the text is a number in a file whose decimal mark is, or could be, a comma."""
    form = Form.COMMA if "," in text else Form.POINT_OR_GROUP
    return re.fullmatch(_PATTERNS[form], text) is not None


def trim(cells: pa.Array) -> pa.Array:
    return pc.utf8_trim(cells, PADDING)


def mask(condition: pa.Array) -> np.ndarray:
    """A pyarrow array of booleans, as NumPy's."""
    return np.asarray(condition.to_numpy(zero_copy_only=False))


def among(cells: pa.Array, texts: Collection[str]) -> np.ndarray:
    return mask(pc.is_in(cells, pa.array(list(texts), pa.string())))


def forms_of(cells: pa.Array, missing: Collection[str]) -> np.ndarray:
    """The Form of each trimmed cell."""
    forms = np.where(among(cells, missing), Form.MISSING, Form.WORD).astype(np.int8)
    left = np.flatnonzero(forms == Form.WORD)
    for form, pattern in _PATTERNS.items():
        if not len(left):
            break
        fits = mask(pc.match_substring_regex(cells.take(left), f"^(?:{pattern})$"))
        forms[left[fits]] = form
        left = left[~fits]
    return forms


def plain_numbers(cells: pa.Array, decimal: str) -> Any:
    """Numbers respelled as pyarrow parses them: ASCII signs, a point, and no grouping."""
    if pc.any(pc.match_substring_regex(cells, "[^0-9.-]" if decimal == "." else "[^0-9-]")).as_py():
        group = "," if decimal == "." else "[.]"
        cells = pc.replace_substring_regex(cells, f"^[+]|{group}|{_GROUP_SPACE}", "")
        cells = pc.replace_substring(pc.replace_substring(cells, "\u2212", "-"), ",", ".")
    return cells


def category_spellings(
    texts: set[str], missing: Collection[str], known: tuple[str, ...] | None
) -> dict[str, str]:
    """The category that each trimmed text stands for."""
    absent = {*MISSING, *missing}
    if known is None:
        among_codes = any(re.fullmatch("[A-Z]{2}", text) for text in texts - {"NA"})
    else:
        among_codes = "NA" in known
    if not among_codes:
        absent.add("NA")
    # A table with types of its own keeps every spelling, and may have been given to --like.
    kept = set(known or ()).difference(missing)
    return {
        text: text if text in kept else "" if text in absent else unicodedata.normalize("NFC", text)
        for text in texts
    }
