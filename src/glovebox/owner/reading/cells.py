"""Tells how each cell is written. Patterns are valid for both RE2 and Python."""

import enum
import re
import unicodedata
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from glovebox.owner.reading import dates, units
from glovebox.owner.reading.dates import DateForm, DateSpelling
from glovebox.owner.reading.numbers import APOSTROPHES, DASHES, SPACES, split_number
from glovebox.owner.reading.shapes import CellShapes, is_in
from glovebox.owner.reading.shapes import to_mask as to_mask

# Spaces of every width, NULs from fixed-width exports, and byte-order marks from joined files.
PADDING = " \t\n\r\v\f\0\xa0\u2002\u2003\u2007\u2009\u200b\u202f\u3000\ufeff"

MISSING = ("", "?", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "NaN", "nan", "\\N")
# The extra spellings count only in a column of numbers, since they can be real categories:
# Namibia, no garage, a grade.
MISSING_NUMBER = (*MISSING, "NA", "na", "NAN", "-nan", "NaT", "Null", "None", "-", "--", ".")


class CellType(enum.IntEnum):
    """What a cell is, taken alone. A number has the first type whose pattern matches it."""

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
    DATE = enum.auto()  # 2024-01-31, 31 Jan 2024 or 01/02/24
    DECORATED = enum.auto()  # $12, 12%, (12), 12- or 1.5 kg
    # The rest of the column may show that one of these is a value too, such as 50 kg or Jan-20.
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


_NUMBER_PATTERNS = {
    CellType.WHOLE: f"{_SIGN}(0|[1-9][0-9]{{0,14}})",
    CellType.LONG: f"{_SIGN}[1-9][0-9]*",
    CellType.ID: f"{_SIGN}0[0-9]+|[0-9]{{2,}}[eE][0-9]+|[0-9][eE][0-9]{{3,}}",
    CellType.POINT_OR_GROUP: f"{_SIGN}[1-9][0-9]{{0,2}}[.][0-9]{{3}}",
    CellType.COMMA_OR_GROUP: f"{_SIGN}[1-9][0-9]{{0,2}},[0-9]{{3}}",
    CellType.REAL: f"{_SIGN}([0-9]+{_EXPONENT}|{_SPACED}|(?i:inf|infinity))",
    CellType.POINT: _decimal("[.]", ","),
    CellType.COMMA: _decimal(",", "[.]"),
}
_NUMBER = re.compile(
    "|".join(f"(?P<{t.name}>{pattern})" for t, pattern in _NUMBER_PATTERNS.items())
)
_BOOLEAN = "(?i:true|false)"
_DECORATED = (
    f"{_SIGN}{_CURRENCY} ?{_SIGN}{_AMOUNT}|{_SIGN}{_AMOUNT}[ \xa0]?({_CURRENCY}|%)"
    f"|[(]{_CURRENCY}?{_AMOUNT}[)]|{_AMOUNT}-"
    f"|{_SIGN}[0-9]+[.,][0-9]+ ?[a-zA-Z\xb0\xb5]{{1,3}}"
)
_HEX = "[0-9a-f]{6,}|[0-9A-F]{6,}"

# Each of these matches every shape that is more than a word or a hash. The first compiles faster.
_FRAME = f"[(){SPACES}+{DASHES}]*"
_FILTERS = (
    f"[0-9]|^.{{0,9}}$|[{DASHES}]",
    f"^(?:{_FRAME}(?:{units.BEFORE})?{_FRAME}"
    f"(?:[0-9.,{SPACES}{APOSTROPHES}]*(?:[eEdD][+-]?[0-9]+)?|(?i:inf|infinity))"
    f"{_FRAME}(?:{units.AFTER})?{_FRAME}|{_BOOLEAN}|{_DECORATED}|{dates.ANY_DATE})$",
)
# Python is faster than compiling a filter for this many bytes of shapes, since it remembers them.
_FEW_BYTES = 1 << 12


class NumberSpelling(NamedTuple):
    """How a number is written. `type` is that of its digits alone."""

    type: CellType
    unit: str
    known_unit: bool
    # Like 3m or USD-12, which are amounts only beside clearer ones.
    like_code: bool
    accounting: bool
    signed: bool
    # With digits as 1, a 0 that starts a run of them, and no run longer than four.
    digits: str
    # How many of those follow the last point or comma, in a number that has no unit or exponent.
    decimals: int
    padded: bool


class Spelling(NamedTuple):
    """What inference needs to know of a cell. `word` is the text of a boolean or a missing one."""

    type: CellType
    number: NumberSpelling | None = None
    date: DateSpelling | None = None
    word: str = ""

    @property
    def is_likely_value(self) -> bool:
        """Whether a column of such cells would hold numbers or dates."""
        if self.date:
            return self.date.form not in (DateForm.NUMBERED_MONTH, DateForm.CLOCK)
        return bool(self.number and not self.number.like_code)


def suggests_decimal_comma(text: str) -> bool:
    """Whether the text is a number or an amount whose decimal mark is, or could be, a comma."""
    parts = split_number(text) if re.search("[0-9][.,]|,[0-9]", text) else None
    if parts is None or not units.is_known(parts.before, parts.after):
        return False
    cell_type = CellType.COMMA if "," in parts.digits else CellType.POINT_OR_GROUP
    return re.fullmatch(_NUMBER_PATTERNS[cell_type], parts.digits) is not None


def trim(cells: pa.Array) -> pa.Array:
    return pc.utf8_trim(cells, PADDING)


def with_plain_spaces(texts: pa.Array) -> pa.Array:
    """The texts as they look: with ordinary spaces, and without those that have no width."""
    visible = pc.replace_substring_regex(texts, "[\xad\u200b\u2060\ufeff]", "")
    return trim(pc.replace_substring_regex(visible, "[\xa0\u2000-\u200a\u202f\u205f\u3000]", " "))


def classify_cells(cells: pa.Array, missing: Collection[str]) -> np.ndarray:
    """The CellType of each trimmed cell."""
    shapes = CellShapes(cells, missing)
    spellings, codes = spell_shapes(shapes)
    return shapes.spread(np.array([spelling.type for spelling in spellings])[codes], np.int8)


def likely_values(cells: Sequence[str]) -> np.ndarray:
    """Which cells are numbers or dates, with those like `50 kg` that are words if taken alone."""
    shapes = CellShapes(pa.array(cells, pa.string()), ())
    spellings, codes = spell_shapes(shapes)
    return shapes.spread(np.array([spelling.is_likely_value for spelling in spellings])[codes])


def spell_shapes(shapes: CellShapes, any_unit: bool = False) -> tuple[list[Spelling], np.ndarray]:
    """Some spellings, and the index of each distinct shape's. Not all of them need occur."""
    texts, left = shapes.distinct, np.arange(len(shapes.distinct))
    for pattern in () if any_unit else _FILTERS:
        if texts.nbytes > _FEW_BYTES:
            kept = to_mask(pc.match_substring_regex(texts, pattern)) | is_in(texts, shapes.missing)
            texts, left = texts.filter(kept), left[kept]
    codes = np.zeros(len(shapes.distinct), np.intp)
    if len(left) < len(codes):
        codes[to_mask(pc.match_substring_regex(shapes.distinct, f"^(?:{_HEX})$"))] = 1
    found = {Spelling(CellType.WORD): 0, Spelling(CellType.HEX): 1}
    spellings = (
        Spelling(CellType.MISSING, word=text) if text in shapes.missing else _spell(text, any_unit)
        for text in texts.to_pylist()
    )
    codes[left] = [found.setdefault(spelling, len(found)) for spelling in spellings]
    return list(found), codes


@lru_cache(1 << 14)
def _spell(shape: str, any_unit: bool) -> Spelling:
    if cell_type := _number_type(shape):
        return Spelling(cell_type, _spell_number(shape))
    if re.fullmatch(_BOOLEAN, shape):
        return Spelling(CellType.BOOLEAN, word=shape)
    cell_type = CellType.HEX if re.fullmatch(_HEX, shape) else CellType.WORD
    if date := dates.spell_date(shape):
        has_day = date.form in (DateForm.FULL, DateForm.UNORDERED)
        is_date = has_day and cell_type == CellType.WORD and not date.like_code
        return Spelling(CellType.DATE if is_date else cell_type, date=date)
    number = _spell_number(shape)
    if re.fullmatch(_DECORATED, shape):
        return Spelling(CellType.DECORATED, number)
    return Spelling(cell_type, number if number and (number.known_unit or any_unit) else None)


def _number_type(shape: str) -> CellType | None:
    match = _NUMBER.fullmatch(shape)
    return CellType[match.lastgroup] if match and match.lastgroup else None


def _spell_number(shape: str) -> NumberSpelling | None:
    if (parts := split_number(shape)) is None:
        return None
    digits = parts.digits or "0"
    # 12D3 is a code, and 1.2D3 is Fortran.
    cell_type = _number_type(re.sub("[dD]", "e", digits) if "." in digits else digits)
    if cell_type is None:
        return None
    tight = digits.isdigit() and not set(shape) & set(SPACES)
    lettered = parts.before.isalpha() or (len(parts.after) == 1 and parts.after.isalpha())
    short = re.sub("([0-9]{4})[0-9]+", "\\1", parts.digits)
    fraction = None if parts.unit else re.search("[.,]([0-9]+)$", short)
    return NumberSpelling(
        cell_type,
        parts.unit,
        units.is_known(parts.before, parts.after),
        bool(parts.unit) and (cell_type == CellType.ID or (tight and lettered)),
        parts.accounting,
        bool(parts.sign),
        short,
        len(fraction[1]) if fraction else 0,
        padded=bool(re.match("0[0-9]", short)),
    )


def has_two_letter_codes(texts: pa.Array) -> bool:
    """Whether "NA" is a code among these texts, such as Namibia's, rather than a missing value."""
    pairs = texts.filter(pc.equal(pc.binary_length(texts), 2)).unique().to_pylist()
    return any(re.fullmatch("[A-Z]{2}", pair) for pair in set(pairs) - {"NA"})


def composed(texts: pa.Array) -> pa.Array:
    """The texts in Unicode's normal form C. pyarrow's function for it only decomposes."""
    chosen = pc.invert(pc.string_is_ascii(texts))
    if not pc.any(chosen).as_py():
        return texts
    normal = [unicodedata.normalize("NFC", text) for text in texts.filter(chosen).to_pylist()]
    return pc.replace_with_mask(texts, chosen, pa.array(normal, texts.type))


def canonical_categories(
    texts: pa.Array, missing: Collection[str], known: Sequence[str] | pa.Array | None
) -> pa.Array:
    """The category name of each trimmed text: "" if it means missing, or else its NFC form."""
    names = known if isinstance(known, pa.Array) else pa.array(known or (), texts.type)
    keeps_na = has_two_letter_codes(texts) if known is None else is_in(names, ["NA"]).any()
    absent = is_in(texts, [*MISSING, *missing, *([] if keeps_na else ["NA"])])
    canonical = pc.if_else(absent, pa.scalar("", texts.type), composed(texts))
    if known is None:
        return canonical
    # The table given to --like may be a typed one, such as Parquet, which keeps texts like "N/A"
    # as categories. Those stay as they are here too.
    kept = to_mask(pc.is_in(texts, names.cast(texts.type))) & ~is_in(texts, missing)
    return pc.if_else(kept, texts, canonical)
