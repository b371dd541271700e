"""The options that say how a table is read."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import combinations
from typing import Any, Literal

from glovebox.errors import TableError
from glovebox.owner.reading.source import format_names
from glovebox.sealed.header import Column

# The options that name columns, and what each makes of them.
_COLUMN_OPTIONS = {
    "categorical": "category",
    "numeric": "number",
    "id": "id",
    "text": "text",
    "drop": "dropped",
}


@dataclass(frozen=True)
class ReadingOptions:
    """One field for each reading flag of `glovebox seal`. None leaves the choice to the reader."""

    sheet: str | None = None
    separator: str | None = None
    encoding: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    skip_footer: int | None = None
    quoting: Literal["standard", "backslash", "none"] | None = None
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    missing: Sequence[str] = ()
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    id: Sequence[str] = ()
    text: Sequence[str] = ()
    drop: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("missing", *_COLUMN_OPTIONS):
            given = getattr(self, name)
            values = [given] if isinstance(given, str | int | float) else given
            object.__setattr__(self, name, tuple(map(str, values)))
        if self.separator in ("tab", "\\t"):
            object.__setattr__(self, "separator", "\t")
        mark = self.separator
        if mark is not None and (len(mark) != 1 or not mark.isascii() or mark in '"\r\n\0'):
            raise TableError("--separator takes one ASCII character, such as ';', or the word tab.")
        if self.skip_rows is not None and self.skip_rows < 0:
            raise TableError("--skip-rows takes a number of lines, 0 or more.")
        if self.skip_footer is not None and self.skip_footer < 0:
            raise TableError("--skip-footer takes a number of lines, 0 or more.")
        if self.quoting not in (None, "standard", "backslash", "none"):
            raise TableError("--quoting takes standard, backslash or none.")
        if self.decimal not in (None, ".", ","):
            raise TableError("--decimal takes '.' or ','.")
        if self.date_order not in (None, "dmy", "mdy", "ymd"):
            raise TableError("--date-order takes dmy, mdy or ymd.")
        for first, second in combinations(_COLUMN_OPTIONS, 2):
            if both := set(getattr(self, first)) & set(getattr(self, second)):
                raise TableError(
                    f"{format_names(sorted(both))} cannot be both --{first} and --{second}."
                )
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise TableError(
                f"{self.encoding!r} is not a text encoding. Try --encoding cp1252 or utf-16."
            ) from None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "ReadingOptions":
        """The options that are among a command's arguments."""
        return cls(**{f.name: arguments[f.name] for f in fields(cls) if f.name in arguments})

    def kinds(self, names: Sequence[str], like: Mapping[str, Column]) -> dict[str, str]:
        """The kind of each column that is not left to inference, or "dropped"."""
        chosen = {
            name: kind for option, kind in _COLUMN_OPTIONS.items() for name in getattr(self, option)
        }
        if unknown := sorted(set(chosen).difference(names)):
            raise TableError(
                f"There is no column {format_names(unknown)}. It has {format_names(names)}."
            )
        return {name: column.kind for name, column in like.items()} | chosen

    def refuse_text_options(self) -> None:
        """Raise TableError if an option is set that a table with its own types would ignore."""
        for field in fields(self):
            applies = field.name in ("categorical", "id", "text", "drop")
            if not applies and getattr(self, field.name) != field.default:
                raise TableError(
                    f"--{field.name.replace('_', '-')} is for text files or workbooks, and this "
                    "table has types of its own. Leave the option out."
                )
