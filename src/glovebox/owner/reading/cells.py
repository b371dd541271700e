"""Classifies and normalizes the text of cells. Patterns are valid for both RE2 and Python."""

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
# The extra spellings count only in a column of numbers, since they can be real categories:
# Namibia, no garage, a grade.
MISSING_NUMBER = (*MISSING, "NA", "na", "NAN", "-nan", "NaT", "Null", "None", "-", "--", ".")


class CellType(enum.IntEnum):
    """How a cell is written. A cell has the first type whose pattern matches it."""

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
    DECORATED = enum.auto()  # $12, 12%, (12), 12-, 1.5 kg or 01/02/24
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
    CellType.WHOLE: f"{_SIGN}(0|[1-9][0-9]{{0,14}})",
    CellType.LONG: f"{_SIGN}[1-9][0-9]*",
    CellType.ID: f"{_SIGN}0[0-9]+|[0-9]{{2,}}[eE][0-9]+|[0-9][eE][0-9]{{3,}}",
    CellType.POINT_OR_GROUP: f"{_SIGN}[1-9][0-9]{{0,2}}[.][0-9]{{3}}",
    CellType.COMMA_OR_GROUP: f"{_SIGN}[1-9][0-9]{{0,2}},[0-9]{{3}}",
    CellType.REAL: f"{_SIGN}([0-9]+{_EXPONENT}|{_SPACED}|(?i:inf|infinity))",
    CellType.POINT: _decimal("[.]", ","),
    CellType.COMMA: _decimal(",", "[.]"),
    CellType.BOOLEAN: "(?i:true|false)",
    CellType.DATE: dates.PLAIN,
    CellType.SHORT_DATE: dates.SHORT,
    CellType.DECORATED: (
        f"{_SIGN}{_CURRENCY} ?{_SIGN}{_AMOUNT}|{_SIGN}{_AMOUNT}[ \xa0]?({_CURRENCY}|%)"
        f"|[(]{_CURRENCY}?{_AMOUNT}[)]|{_AMOUNT}-|{dates.NO_CENTURY}"
        f"|{_SIGN}[0-9]+[.,][0-9]+ ?[a-zA-Z\xb0\xb5]{{1,3}}"
    ),
    CellType.HEX: "[0-9a-f]{6,}|[0-9A-F]{6,}",
}


def suggests_decimal_comma(text: str) -> bool:
    """Whether the text is a number in a file whose decimal mark is, or could be, a comma."""
    cell_type = CellType.COMMA if "," in text else CellType.POINT_OR_GROUP
    return re.fullmatch(_PATTERNS[cell_type], text) is not None


def trim(cells: pa.Array) -> pa.Array:
    return pc.utf8_trim(cells, PADDING)


def to_mask(condition: pa.Array) -> np.ndarray:
    """A pyarrow array of booleans, as NumPy's."""
    return np.asarray(condition.to_numpy(zero_copy_only=False))


def is_in(cells: pa.Array, texts: Collection[str]) -> np.ndarray:
    return to_mask(pc.is_in(cells, pa.array(list(texts), pa.string())))


def classify_cells(cells: pa.Array, missing: Collection[str]) -> np.ndarray:
    """The CellType of each trimmed cell."""
    cell_types = np.where(is_in(cells, missing), CellType.MISSING, CellType.WORD).astype(np.int8)
    left = np.flatnonzero(cell_types == CellType.WORD)
    for cell_type, pattern in _PATTERNS.items():
        if not len(left):
            break
        fits = to_mask(pc.match_substring_regex(cells.take(left), f"^(?:{pattern})$"))
        cell_types[left[fits]] = cell_type
        left = left[~fits]
    return cell_types


def normalize_numbers(cells: pa.Array, decimal: str) -> Any:
    """Numbers rewritten as pyarrow parses them: ASCII signs, a point, and no grouping."""
    if pc.any(pc.match_substring_regex(cells, "[^0-9.-]" if decimal == "." else "[^0-9-]")).as_py():
        group = "," if decimal == "." else "[.]"
        cells = pc.replace_substring_regex(cells, f"^[+]|{group}|{_GROUP_SPACE}", "")
        cells = pc.replace_substring(pc.replace_substring(cells, "\u2212", "-"), ",", ".")
    return cells


def canonical_categories(
    texts: set[str], missing: Collection[str], known: tuple[str, ...] | None
) -> dict[str, str]:
    """The category name of each trimmed text: "" if it means missing, or else its NFC form."""
    absent = {*MISSING, *missing}
    # "NA" is a real category in a column of two-letter codes, and missing in any other.
    if known is None:
        among_codes = any(re.fullmatch("[A-Z]{2}", text) for text in texts - {"NA"})
    else:
        among_codes = "NA" in known
    if not among_codes:
        absent.add("NA")
    # The table given to --like may be a typed one, such as Parquet, which keeps texts like "N/A"
    # as categories. Those stay as they are here too.
    kept = set(known or ()).difference(missing)
    return {
        text: text if text in kept else "" if text in absent else unicodedata.normalize("NFC", text)
        for text in texts
    }
