"""Text for the terminal."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from glovebox.sealed.header import Column

_NAMES_SHOWN = 5


def printable(text: str) -> str:
    """Text from a file, with control characters escaped so that it cannot drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def aligned(rows: Sequence[tuple[str, str]]) -> str:
    """Indented lines, each a name and its description."""
    shown = [(printable(name), printable(text)) for name, text in rows]
    width = min(40, max(len(name) for name, _ in shown))
    return "\n".join(f"  {name:<{width}}  {text}" for name, text in shown)


def format_schema(columns: Sequence["Column"]) -> str:
    """One line for each column."""
    return aligned([(column.name, _describe(column)) for column in columns])


def _bound(value: float, temporal: str | None) -> object:
    """One end of a range: a number, or the time that so many seconds stand for."""
    with suppress(OverflowError):
        if temporal in ("date", "datetime"):
            moment = datetime(1970, 1, 1) + timedelta(seconds=value)
            return moment if temporal == "datetime" or value % 86400 else moment.date()
        if temporal:
            return f"{'-' * (value < 0)}{timedelta(seconds=abs(value))}"
    return value


def _describe(column: "Column") -> str:
    from glovebox.sealed.text import TextColumn

    if isinstance(column, TextColumn):
        own = column.tokenizer
        return (
            f"text, as {column.shape[0]:,} tokens of {own}, with a vocabulary of "
            f"{own.vocab_size:,} and pad id {own.pad_id}"
        )
    if column.kind == "id":
        return "id"
    if column.categories is None:
        text = f"{column.dtype} {list(column.shape)}" if column.shape else column.dtype
        text = f"{column.temporal}, as {text} seconds" if column.temporal else text
        bounds = [_bound(value, column.temporal) for value in column.range or ()]
        return text + (", from {} to {}".format(*bounds) if bounds else "")
    text = counted(column.categories, "category", "categories")
    if names := column.category_names:
        text += ": " + ", ".join(name or "(missing)" for name in names[:_NAMES_SHOWN])
        text += ", ..." if len(names) > _NAMES_SHOWN else ""
    return text
