"""Infers the type of a text column, from every one of its cells."""

from collections.abc import Collection

import numpy as np

from glovebox.owner.reading.cells import CellType, Spelling, spell_shapes
from glovebox.owner.reading.column_format import ColumnFormat
from glovebox.owner.reading.column_profile import ColumnProfile
from glovebox.owner.reading.date_inference import DateColumn, is_plausible
from glovebox.owner.reading.dates import DateForm
from glovebox.owner.reading.number_inference import WHOLES, FileMarks, NumberColumn
from glovebox.owner.reading.numbers import NumberFormat
from glovebox.owner.reading.options import ReadingOptions
from glovebox.owner.reading.shapes import CellShapes
from glovebox.owner.reading.source import format_flag
from glovebox.owner.reading.values import BooleanFormat

_WORDS = {CellType.HEX, CellType.WORD, CellType.BOOLEAN}
# A whole number right before one of these is an amount, if all in its column have the same.
_UNIT_LETTERS = set("gmlhkVW")

# A column with at most _FEW_WORDS distinct words and over _MANY_VALUES distinct values holds
# values, even if most cells are words: those are taken for placeholders of missing values.
_FEW_WORDS = 3
_MANY_VALUES = 10


class TypeInference:
    """Sorts a column's spellings into values and words, and decides what the column holds."""

    def __init__(self, profile: ColumnProfile, options: ReadingOptions) -> None:
        self.profile, self._options = profile, options
        self._confirmed = profile.name in options.numeric
        self._present = [s for s in profile.counts if s.type != CellType.MISSING]
        self._units = {s.number.unit for s in self._present if s.number}
        self._has_amounts = any(
            s.number and s.number.unit and s.number.known_unit and not s.number.like_code
            for s in self._present
        )
        self._values = set(filter(self._is_value, self._present))
        self._words = set(self._present) - self._values
        self._numbers = NumberColumn(profile, self._values, self._confirmed)

    @property
    def needs_texts(self) -> bool:
        """Whether `infer` must see the column's distinct texts."""
        if self.profile.kind is not None or not self._values:
            return False
        return self._is_wordy() if self._words else self._numbers.needs_texts

    def proven_marks(self) -> set[str]:
        """The decimal marks that this column proves the file to use."""
        if self._words or (self.profile.kind is None and self._numbers.as_text()):
            return set()
        return self._numbers.proven_marks()

    def infer(self, marks: FileMarks) -> ColumnFormat:
        """How to read the column, or TableError."""
        profile, present = self.profile, self._present
        has_gaps = len(present) < len(profile.counts)
        if profile.kind == "category":
            return ColumnFormat("text")
        if profile.kind == "text":
            return ColumnFormat("free text")
        if profile.kind == "id":
            return ColumnFormat("ids", "int64", max_bytes=profile.max_bytes)
        if not present:
            return ColumnFormat("numbers", "float64", NumberFormat(), note="has no values")
        if all(spelling.type == CellType.BOOLEAN for spelling in present):
            words = sorted({"true", "false", *(spelling.word for spelling in present)})
            true, false = (tuple(w for w in words if w[0].lower() == start) for start in "tf")
            dtype = "float64" if has_gaps else "bool"
            return ColumnFormat("booleans", dtype, BooleanFormat(true, false))
        if profile.kind is None and (column_format := self._as_text()):
            return column_format
        dates = {spelling for spelling in self._values if spelling.date}
        if profile.count(dates) > profile.count(self._values - dates):
            self._refuse_all_but(dates, "is not a date, unlike others in its column")
            column = DateColumn(profile, dates, self._confirmed)
            return column.infer(self._options.date_order, has_gaps)
        numbers = {spelling for spelling in self._values if spelling.number}
        self._refuse_all_but(numbers, "is not a number, but its column holds numbers")
        return self._numbers.infer(marks, has_gaps)

    def _is_value(self, spelling: Spelling) -> bool:
        if spelling.type not in _WORDS:
            return True
        forced = self.profile.kind == "number"
        if spelling.date:
            return forced or is_plausible(spelling.date, self.profile)
        if (number := spelling.number) is None:
            return False
        if number.known_unit and (self._has_amounts or not number.like_code):
            return True
        # Otherwise a slip such as 12O would be a number.
        alike = len(self._units) == 1 and all(other.number for other in self._present)
        return alike and (forced or (number.unit in _UNIT_LETTERS and number.type != CellType.ID))

    def _is_wordy(self) -> bool:
        """Whether most cells would be words if each were taken alone."""
        words = [spelling for spelling in self._present if spelling.type in _WORDS]
        return 2 * self.profile.count(words) > self.profile.count(self._present)

    def _as_text(self) -> ColumnFormat | None:
        profile, types = self.profile, {spelling.type for spelling in self._present}
        if not self._words:
            is_numbers = all(spelling.number for spelling in self._values)
            return self._numbers.as_text() if is_numbers else None
        # Hashes have one length, and some of them happen to have no letter.
        is_hex = CellType.HEX in types and types <= WHOLES | {CellType.HEX, CellType.REAL}
        if is_hex and len(profile.lengths) == 1:
            return ColumnFormat("text")
        if not self._is_wordy() or (self._values and self._has_placeholders()):
            return None
        return ColumnFormat("text", note=self._text_note())

    def _has_placeholders(self) -> bool:
        assert self.profile.texts
        shapes = CellShapes(self.profile.texts.array(), self.profile.missing)
        spellings, codes = spell_shapes(shapes)
        counts = np.bincount(codes.take(shapes.indices), minlength=len(spellings))
        words, values = (
            sum(count for s, count in zip(spellings, counts.tolist(), strict=True) if s in group)
            for group in (self._words, self._values)
        )
        return words <= _FEW_WORDS and values > _MANY_VALUES

    def _text_note(self) -> str:
        forms = {spelling.date and spelling.date.form for spelling in self._present}
        flag = format_flag("numeric", self.profile.name)
        for form, what in ((DateForm.CLOCK, "times of day"), (DateForm.NUMBERED_MONTH, "months")):
            if forms == {form}:
                return f"holds categories; if these are {what}, {flag} reads them as seconds"
        if self.profile.count(self._values) > self.profile.count(self._words):
            line = self.profile.first_line(self._words)
            return f"has mostly amounts or dates, but not on line {line}, so it holds categories"
        return ""

    def _refuse_all_but(self, allowed: Collection[Spelling], problem: str) -> None:
        if others := [spelling for spelling in self._present if spelling not in allowed]:
            count = self.profile.count(others)
            raise self.profile.error(
                others,
                f"{problem} ({count:,} such {'cell' if count == 1 else 'cells'})",
                "Correct it, delete the line if it has units, totals or a second header, pass "
                "--missing TEXT if its text means no value",
            )
