"""Numbers written as text, with their marks, signs and units."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from glovebox.owner.reading.shapes import (
    NO_SPAN,
    CellShapes,
    Span,
    byte_span,
    bytes_of,
    has_digit,
    is_in,
    strings_from,
    to_mask,
)
from glovebox.owner.reading.units import canonical_unit, is_currency
from glovebox.owner.reading.values import Converted

SPACES = " \xa0\u2009\u202f"
APOSTROPHES = "'\u2019"
DASHES = "\u2212\u2013\u2014-"

_GAP = f"[{SPACES}]*"
# The point of "Rs.100" is no decimal mark, and the dash of "10.-" is no sign.
_PARTS = re.compile(
    f"(?P<left>[^0-9]*?)"
    f"(?P<digits>(?:[0-9]+(?:[.,_{SPACES}{APOSTROPHES}][0-9]+)*[.,]?|(?<![^\\W\\d])[.,][0-9]+)"
    f"(?:[eEdD][+-]?[0-9]+)?|(?i:inf(?:inity)?)$)"
    f"(?:(?<=[0-9][.,])[{DASHES}]{{1,2}})?(?P<right>(?:[^0-9]+(?:(?<=m)[23])?[)]?)?)"
)
_LETTER = "(?:[^\\W\\d_]|[$%/\xa2-\xa5\xb0\u0e3f\u2030\u20a0-\u20c0\u2103\u2109\uffe5])"
_UNIT = f"{_LETTER}+(?:[.]? {_LETTER}+)?[.23]?"
_LEFT = re.compile(f"([(+{DASHES}]?){_GAP}({_UNIT})?{_GAP}([(+{DASHES}]?){_GAP}")
_RIGHT = re.compile(f"{_GAP}([){DASHES}]?){_GAP}({_UNIT})?{_GAP}([){DASHES}]?)")
_NIL = re.compile(f"({_UNIT})?{_GAP}[{DASHES}]{_GAP}({_UNIT})?")
_LONGEST_AMOUNT = 100
_PLAIN = re.compile(f"([+\u2212-]?)([.,]?[0-9][0-9.,_{SPACES}{APOSTROPHES}eE+-]*)")

# Turns what is kept of a cell into what pyarrow parses.
_TO_PYARROW = np.frombuffer(bytes.maketrans(b",dD", b".ee"), np.uint8)


class NumberParts(NamedTuple):
    """A shape, taken apart. `digits` has any marks and exponent; it is empty in `$-`, which is 0.

    `before` and `after` are the currency or unit. `accounting` is set for `(12)` and `12-`.
    """

    start: int
    digits: str
    sign: str
    before: str = ""
    after: str = ""
    accounting: bool = False

    @property
    def unit(self) -> str:
        return f"{self.before} {self.after}".strip()


def split_number(shape: str) -> NumberParts | None:
    """The parts of a shape that could be a number, with either decimal mark and any unit."""
    if len(shape) > _LONGEST_AMOUNT:
        plain = _PLAIN.fullmatch(shape)
        return plain and NumberParts(plain.start(2), plain[2], _ascii_sign(plain[1]))
    if (nil := _NIL.fullmatch(shape)) and is_currency("".join(nil.groups(""))):
        return NumberParts(0, "", "", nil[1] or "", nil[2] or "")
    parts = _PARTS.fullmatch(shape)
    left = parts and _LEFT.fullmatch(parts["left"])
    right = parts and _RIGHT.fullmatch(parts["right"])
    if not (parts and left and right):
        return None
    # The dash of "10 Fr.-" is no sign either.
    last = right[3].strip(DASHES) if (right[2] or "").endswith(".") else right[3]
    leading, trailing = _ascii_sign(left[1] + left[3]), _ascii_sign(right[1] + last)
    if (leading, trailing) not in (("", ""), ("+", ""), ("-", ""), ("(", ")"), ("", "-")):
        return None
    before, after, digits = left[2] or "", right[2] or "", parts["digits"]
    if digits.isalpha() and (before or leading == "("):
        return None
    sign = "-" if trailing else leading
    return NumberParts(parts.start("digits"), digits, sign, before, after, bool(trailing))


def _ascii_sign(text: str) -> str:
    return re.sub(f"[{DASHES}]", "-", text)


def digits_pattern(decimal: str, group: str) -> str:
    """Matches the `digits` of a finite number. Its groups are the whole part and the fraction."""
    wholes = ["[0-9]+"]
    for marks in (",", ".", "_", SPACES + APOSTROPHES):
        if set(marks) & set(group):
            inner = "{2,3}" if marks == "," else "{3}"  # India writes 1,23,456
            wholes.append(f"[1-9][0-9]{{0,2}}(?:[{marks}][0-9]{inner})*[{marks}][0-9]{{3}}")
    return f"({'|'.join(wholes)})?(?:[{decimal}]([0-9]*))?(?:[eEdD][+-]?[0-9]+)?"


def exceeds(digits: pa.Array, limit: int) -> np.ndarray:
    """Which strings of digits are above the limit."""
    digits, bound = pc.ascii_ltrim(digits, "0"), str(limit)
    lengths = pc.binary_length(digits).to_numpy()
    return np.where(lengths == len(bound), to_mask(pc.greater(digits, bound)), lengths > len(bound))


class _NumberLayout(NamedTuple):
    """How to read the cells of one shape. `keep` has a 1 for each byte of the magnitude."""

    keep: bytes
    negative: bool
    # Whether pyarrow parses the cell as it is.
    plain: bool
    infinite: bool
    # The digits that must be 0 in a whole number.
    fraction: Span


@dataclass(frozen=True)
class NumberFormat:
    """Numbers as float64, or as int64 if they are `whole`.

    Each character of `group` may stand between thousands. Unless they are `bare`, numbers may have
    a currency or a unit, which must be `unit` if that is given, and an accountant's signs.
    """

    decimal: str = "."
    group: str = ""
    bare: bool = True
    unit: str | None = None
    whole: bool = False

    def __post_init__(self) -> None:
        if self.decimal not in (".", ","):
            raise ValueError("the decimal mark must be a point or a comma")
        if not set(self.group) <= set(f".,_{SPACES}{APOSTROPHES}") - {self.decimal}:
            raise ValueError(
                "the mark between thousands must be a point, a comma, a space, an apostrophe or an "
                "underscore, and differ from the decimal mark"
            )

    def convert(self, cells: pa.Array, missing: Collection[str]) -> Converted:
        converted = self._convert_plain(cells, missing)
        return converted or self._convert_shapes(CellShapes(cells, missing))

    def _convert_plain(self, cells: pa.Array, missing: Collection[str]) -> Converted | None:
        """The short way, for cells of digits, points and minus signs. pyarrow reads those alike."""
        offsets, data = bytes_of(cells)
        if len(data) and (data.min() < ord("-") or data.max() > ord("9")):
            return None
        if (self.whole or self.decimal != ".") and (data == ord(".")).any():
            return None
        absent = (offsets[1:] == offsets[:-1]) & ("" in missing)
        if with_digits := list(filter(has_digit, missing)):
            absent |= is_in(cells, with_digits)
        with suppress(pa.ArrowInvalid):
            values = self._parse(offsets, data, ~absent)
            if self.whole or not np.isinf(values).any():
                return Converted(values, absent, np.zeros(len(cells), bool))
        return None

    def _convert_shapes(self, shapes: CellShapes) -> Converted:
        texts = shapes.distinct.to_pylist()
        absent = [text in shapes.missing or self._is_nan(text) for text in texts]
        found = [None if gap else _layout(t, self) for t, gap in zip(texts, absent, strict=True)]
        layouts = [
            layout or _NumberLayout(bytes(len(text.encode())), False, True, False, NO_SPAN)
            for text, layout in zip(texts, found, strict=True)
        ]
        missing, fits = shapes.spread(absent), shapes.spread([bool(layout) for layout in found])
        if all(layout.plain for layout in layouts):
            values = self._parse(shapes.offsets, shapes.data, fits)
        else:
            values = self._parse_magnitudes(shapes, layouts, fits)
        if not self.whole and (infinite := np.isinf(values)).any():
            fits &= ~infinite | shapes.spread([layout.infinite for layout in layouts])
        if not fits.all():
            values = np.where(fits, values, 0 if self.whole else np.nan)
        return Converted(values, missing, ~fits & ~missing)

    def _parse_magnitudes(
        self, shapes: CellShapes, layouts: list[_NumberLayout], fits: np.ndarray
    ) -> np.ndarray:
        """The values of cells with marks, units or many digits. Clears `fits` where int64 fails."""
        offsets, data = shapes.select([layout.keep for layout in layouts])
        negative = shapes.spread([layout.negative for layout in layouts])
        written = offsets[1:] > offsets[:-1]
        if not self.whole:
            values = _filled(strings_from(offsets, _TO_PYARROW.take(data), written), "float64", 0)
            return np.where(negative, -values, values)
        fits &= shapes.integers([layout.fraction for layout in layouts]) == 0
        if any(layout.keep.count(1) > 18 for layout in layouts):
            digits = strings_from(offsets, data)
            fits &= ~np.where(negative, exceeds(digits, 2**63), exceeds(digits, 2**63 - 1))
        values = _filled(strings_from(offsets, data, written & fits), "uint64", 0)
        return np.where(negative, -values, values).view(np.int64)

    def _parse(self, offsets: np.ndarray, data: np.ndarray, valid: np.ndarray) -> np.ndarray:
        cells = strings_from(offsets, data, None if valid.all() else valid)
        return _filled(cells, "int64", 0) if self.whole else _filled(cells, "float64", np.nan)

    def _is_nan(self, text: str) -> bool:
        return not self.whole and text.lower() == "nan"


def _filled(cells: pa.Array, dtype: str, gap: float) -> np.ndarray:
    numbers = cells.cast(dtype)
    return np.asarray((numbers.fill_null(gap) if numbers.null_count else numbers).to_numpy())


@lru_cache(1 << 12)
def _layout(shape: str, form: NumberFormat) -> _NumberLayout | None:
    parts = split_number(shape)
    if parts is None or (form.bare and (parts.unit or parts.accounting)):
        return None
    if parts.unit and form.unit and canonical_unit(parts.unit) != canonical_unit(form.unit):
        return None
    infinite, fraction = parts.digits.isalpha(), NO_SPAN
    match = re.fullmatch(digits_pattern(form.decimal, form.group), parts.digits)
    if not (match or infinite):
        return None
    kept = parts.digits
    if form.whole:
        if not match or re.search("[eEdD]", kept) or len(match[2] or "") > 18:
            return None
        start, stop = match.span(2)
        kept, fraction = match[1] or "", byte_span(shape, (parts.start + start, parts.start + stop))
    marks = set(f".,_{SPACES}{APOSTROPHES}") - {form.decimal}
    flags = [False] * parts.start + [character not in marks for character in kept]
    flags += [False] * (len(shape) - len(flags))
    keep = b"".join(bytes([f]) * len(c.encode()) for c, f in zip(shape, flags, strict=True))
    plain = "-?[0-9]{1,18}" if form.whole else "-?[0-9.]+(?:[eE][+-]?[0-9]+)?"
    is_plain = bool(re.fullmatch(plain, shape)) and (form.decimal == "." or "." not in shape)
    return _NumberLayout(keep, parts.sign == "-", is_plain, infinite, fraction)
