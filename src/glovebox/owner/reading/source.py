"""The interface between the table readers and `seal`, and helpers for their messages."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
import pyarrow as pa

from glovebox.errors import TableError

# float64 represents every whole number up to this one exactly.
MAX_EXACT_FLOAT = 2**53


@dataclass(frozen=True)
class Field:
    """A column, and its index in the source. `unnamed` says that its name was generated.

    `temporal` says what a number of seconds stands for. `order` has a category column's names if
    the source orders them.
    """

    index: int
    name: str
    kind: Literal["number", "category", "id", "text"]
    dtype: str = "int32"
    shape: tuple[int, ...] = ()
    unnamed: bool = False
    temporal: Literal["date", "datetime", "time", "duration"] | None = None
    order: tuple[str, ...] | None = None


class TableSource(Protocol):
    """A table whose types and length are known, and which can be read again and again."""

    fields: list[Field]
    rows: int
    notes: list[str]

    def read(self, fields: Sequence[Field]) -> Iterator[list[Any]]:
        """Batches of rows: per field, an ndarray of numbers or a pyarrow array of strings."""

    def distinct(self, field: Field) -> pa.Array:
        """Each text of a category column, once and in any order."""

    def category_names_of(
        self, texts: pa.Array, known: Sequence[str] | pa.Array | None
    ) -> pa.Array:
        """The category that each of a column's texts stands for. A missing one is ""."""


def fits_float64_exactly(whole: np.ndarray) -> bool:
    """Whether float64 keeps every digit of these integers."""
    return not whole.size or max(int(whole.max()), -int(whole.min())) <= MAX_EXACT_FLOAT


def changed_while_reading() -> TableError:
    return TableError("The table changed while it was being read. Try again.")


def format_names(names: Sequence[str]) -> str:
    """A few column names, for a message."""
    rest = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(map(repr, names[:8])) + rest


def format_flag(option: str, name: str) -> str:
    """An option that takes a column, as one would type it."""
    return f"--{option}{'=' if name.startswith('-') else ' '}{shlex.quote(name)}"
