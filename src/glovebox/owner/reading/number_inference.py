"""Infers the format of a column of numbers: its marks, its unit and its dtype."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from glovebox.owner.reading.cells import CellType, NumberSpelling, Spelling
from glovebox.owner.reading.column_format import ColumnFormat
from glovebox.owner.reading.column_profile import ColumnProfile
from glovebox.owner.reading.numbers import APOSTROPHES, SPACES, NumberFormat
from glovebox.owner.reading.source import format_flag
from glovebox.owner.reading.units import PERIODS, canonical_unit, is_currency

WHOLES = {CellType.WHOLE, CellType.LONG, CellType.ID}
_MARKS = {".": CellType.POINT, ",": CellType.COMMA}
# Where these are the currency, a comma before three digits is a thousands mark.
_POINT_CURRENCIES = {"$", "US$", "\xa3", "\xa5", "\u20b9"}
_FEW_TERMS = 12


@dataclass(frozen=True)
class FileMarks:
    """What the file shows of its decimal mark. `given` is --decimal, and `separator` the file's.

    `proven` has the marks that its columns of numbers use, or that the source fixes.
    """

    given: str | None
    proven: frozenset[str]
    separator: str | None


class NumberColumn:
    """A column whose every value is a number. `confirmed` says that --numeric names it."""

    def __init__(self, profile: ColumnProfile, values: Collection[Spelling], confirmed: bool):
        self._profile, self._confirmed = profile, confirmed
        self._numbers: Mapping[Spelling, NumberSpelling] = {s: s.number for s in values if s.number}
        self._flag = format_flag("numeric", profile.name)
        # The spellings under each unit, the one that comes first in the file first.
        self._units: dict[str, list[Spelling]] = {}
        for spelling in sorted(self._numbers, key=profile.first_lines.__getitem__):
            if unit := self._numbers[spelling].unit:
                self._units.setdefault(canonical_unit(unit), []).append(spelling)

    def proven_marks(self) -> set[str]:
        return {mark for mark, cell_type in _MARKS.items() if self._of_type(cell_type)}

    def as_text(self) -> ColumnFormat | None:
        """The format of a column whose numbers are plainly codes or labels."""
        numbers = self._numbers.values()
        if self._has_mixed_periods and self._profile.texts:
            # A few recurring terms, such as 6 months and 1 year, are choices from a list.
            terms = len(self._profile.texts.array())
            if terms <= min(_FEW_TERMS, self._profile.counts.total() // 2):
                note = "has a few periods in several units, so it holds categories"
                return ColumnFormat("text", note=note)
        if self._units or any(number.accounting for number in numbers):
            return None
        if self._of_type(CellType.ID) and {number.type for number in numbers} <= WHOLES:
            example = "007 or 12e3"
        elif self._is_padded() and self._could_be_codes() and len(self._whole_widths()) == 1:
            example = "008.45"
        else:
            return None
        note = f"has codes like {example}, so it holds categories; {self._flag} overrides"
        return ColumnFormat("text", note=note)

    @property
    def needs_texts(self) -> bool:
        return self._has_mixed_periods or self._may_merge_codes

    @property
    def _has_mixed_periods(self) -> bool:
        return len(self._units) > 1 and set(self._units) <= set(PERIODS)

    @cached_property
    def _may_merge_codes(self) -> bool:
        """Whether the column could have both 345.1 and 345.10."""
        lengths = self._decimals(self._numbers) - {0}
        return self._profile.has_trailing_zero and len(lengths) > 1 and self._could_be_codes()

    def infer(self, marks: FileMarks, has_gaps: bool) -> ColumnFormat:
        profile, numbers = self._profile, self._numbers.values()
        unit = self._unit()
        whole = all(n.type in WHOLES and not re.search("[eE]", n.digits) for n in numbers)
        dtype = "int64" if whole and not has_gaps and not profile.exceeds_int64 else "float64"
        notes = []
        if dtype == "float64" and profile.exceeds_float64:
            if profile.kind == "number":
                notes.append("whole numbers above 2^53, which were rounded")
            elif whole:
                note = "has numbers too long to keep, so it holds categories"
                return ColumnFormat("text", note=note)
            else:
                raise profile.error(
                    self._of_type(CellType.LONG, CellType.ID),
                    "starts the whole numbers that are too long to keep beside fractions",
                    f"Pass {self._flag} to round them",
                )
        decimal = self._decimal(marks)
        if profile.kind is None:
            self._refuse_codes(marks, decimal)
        written = set("".join(number.digits for number in numbers))
        if decimal == "," and written & {",", "."} and not marks.given:
            notes.append("decimal commas")
        kinds_of_mark = ({",", "."} - {decimal}, SPACES, APOSTROPHES)
        group = "".join(min(kind) for kind in kinds_of_mark if written.intersection(kind))
        bare = not any(number.unit or number.accounting for number in numbers)
        values = NumberFormat(decimal, group, bare, unit, whole=dtype == "int64")
        note = "; ".join(f"has {note}" for note in [*notes, *self._notes(unit)])
        return ColumnFormat("numbers", dtype, values, note=note)

    def _notes(self, unit: str | None) -> list[str]:
        numbers = self._numbers.values()
        as_codes = f"({format_flag('categorical', self._profile.name)} keeps them as codes)"
        inferred = self._profile.kind is None
        notes = {
            f"amounts in {unit}, read as written but without the unit": unit,
            "amounts in brackets or with a trailing minus, read as negative": any(
                number.accounting for number in numbers
            ),
            "dashes for amounts, read as 0": any(not number.digits for number in numbers),
            "lone dashes, read as missing rather than 0": (
                Spelling(CellType.MISSING, word="-") in self._profile.counts
                and (is_currency(unit or "") or any(number.accounting for number in numbers))
            ),
            "exponents written with D, as in Fortran": any(
                "d" in number.digits.lower() for number in numbers
            ),
            f"numbers with leading zeros {as_codes}": inferred and self._is_padded(),
            f"numbers with and without trailing zeros {as_codes}": inferred
            and self._may_merge_codes,
        }
        return [note for note, applies in notes.items() if applies]

    def _unit(self) -> str | None:
        if not self._units:
            return None
        first, *others = self._units.values()
        profile, unit = self._profile, self._numbers[first[0]].unit
        line = profile.first_line(first)
        if others:
            raise profile.error(
                others[0],
                f"has another unit or currency than line {line}",
                "Convert the column to one unit",
            )
        if self._confirmed:
            return unit
        if not all(self._numbers[spelling].known_unit for spelling in first):
            raise profile.error(
                first,
                "is a number with letters that are not a known unit",
                f"Pass {self._flag} to read the numbers without them",
            )
        # Accountants write the currency on some rows only. 0.12 beside 12% is another matter.
        bare = [
            s for s, number in self._numbers.items() if not number.unit and number.digits != "0"
        ]
        if bare and not is_currency(unit):
            raise profile.error(
                bare,
                f"has no unit, unlike line {line}",
                f"Pass {self._flag} if all the numbers are in that unit",
            )
        return unit

    def _decimal(self, marks: FileMarks) -> str:
        profile = self._profile
        points, commas = (profile.count(self._of_type(_MARKS[mark])) for mark in ".,")
        if marks.given or points or commas:
            decimal = marks.given or ("." if points >= commas else ",")
            if others := self._of_type(_MARKS["," if decimal == "." else "."]):
                raise profile.error(
                    others,
                    f"is not a number with {decimal!r} as its decimal mark",
                    "Use one mark throughout, check --decimal",
                )
            return decimal
        unclear = self._of_type(CellType.POINT_OR_GROUP, CellType.COMMA_OR_GROUP)
        if not unclear:
            return "."
        if len(marks.proven) == 1:
            return next(iter(marks.proven))
        if not marks.proven:
            units = set(self._units)
            if not self._of_type(CellType.COMMA_OR_GROUP):
                # A spreadsheet that writes 1234 as 1.234 does not separate cells with commas.
                if marks.separator in (",", " ") and not any(map(is_currency, units)):
                    return "."
            elif not self._of_type(CellType.POINT_OR_GROUP) and units & _POINT_CURRENCIES:
                return "."
        raise profile.error(
            unclear,
            "has a mark before three digits, which could be decimals or thousands",
            "Pass --decimal . or --decimal , to name the file's decimal mark",
        )

    def _refuse_codes(self, marks: FileMarks, decimal: str) -> None:
        """Ask about cells that are as likely to be lists, labels or codes as numbers."""
        profile, numbers = self._profile, self._numbers
        remedy = f"Pass {self._flag} if these are numbers"
        if all(n.accounting and n.type in WHOLES and not n.unit for n in numbers.values()):
            problem = "is in brackets or ends in a dash, as all in its column: a label, or negative"
            raise profile.error(numbers, problem, remedy)
        if self._could_be_lists(marks):
            problem = "could be a list of answers, or a number with a decimal comma"
            raise profile.error(self._of_type(CellType.COMMA), problem, remedy)
        if self._may_merge_codes and profile.texts and _merges_codes(profile.texts.array()):
            raise profile.error(
                [spelling for spelling, number in numbers.items() if number.decimals],
                "starts a column of what look like codes, of which some differ only in a last 0",
                remedy,
            )

    def _could_be_lists(self, marks: FileMarks) -> bool:
        """Whether the cells are like 1 and 1,3, in a file that speaks against a decimal comma."""
        pairs = self._of_type(CellType.COMMA)
        if marks.given or not pairs or not self._all_match("[1-9][0-9]?(,[1-9][0-9]?)?"):
            return False
        if marks.separator != ",":
            return "." in marks.proven and bool(self._of_type(CellType.WHOLE))
        uneven = self._profile.has_trailing_zero and len(self._decimals(pairs)) > 1
        return "." in marks.proven or uneven

    def _all_match(self, pattern: str) -> bool:
        """Whether every number is bare, unsigned and of this form."""
        return all(
            not (number.unit or number.signed) and re.fullmatch(pattern, number.digits)
            for number in self._numbers.values()
        )

    def _of_type(self, *cell_types: CellType) -> list[Spelling]:
        return [spelling for spelling, n in self._numbers.items() if n.type in cell_types]

    def _decimals(self, spellings: Iterable[Spelling]) -> set[int]:
        return {self._numbers[spelling].decimals for spelling in spellings}

    def _is_padded(self) -> bool:
        return any(number.padded for number in self._numbers.values())

    def _whole_widths(self) -> set[int]:
        return {len(number.digits.partition(".")[0]) for number in self._numbers.values()}

    def _could_be_codes(self) -> bool:
        """Whether the numbers are bare and short, and vary in their decimals, as 345.1 and 345."""
        varied = len(self._decimals(self._numbers)) > 1
        return varied and self._all_match("[0-9]+([.][0-9]{1,3})?")


def _merges_codes(texts: pa.Array) -> bool:
    """Whether two texts have one value, in a column of padded codes, diagnoses or versions."""
    if len(texts) > 1 << 17:
        return False
    codes = [text for text in texts.to_pylist() if re.fullmatch("[0-9]+([.][0-9]+)?", text)]
    forms = "[0-9]{3}([.][0-9]{1,2})?", "[0-9]{1,2}([.]1?[0-9]|[.]2[0-4])?"
    alike = any(all(re.fullmatch(form, code) for code in codes) for form in forms)
    padded = any(re.match("0[0-9]", code) for code in codes)
    return (alike or padded) and len(set(map(float, codes))) < len(codes)
