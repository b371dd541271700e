"""What a reader gives to `seal`."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from glovebox.errors import TableError

# Every whole number up to here has a float64 of its own.
MAX_EXACT_FLOAT = 2**53


@dataclass(frozen=True)
class Field:
    """A column, and its place in the source. `unnamed` says that its name was made up."""

    index: int
    name: str
    kind: Literal["number", "category"]
    dtype: str = "int32"
    shape: tuple[int, ...] = ()
    unnamed: bool = False


class Source(Protocol):
    """A table whose types and length are known, and which can be read again and again."""

    fields: list[Field]
    rows: int
    notes: list[str]

    def read(self, fields: Sequence[Field]) -> Iterator[list[Any]]:
        """Batches of rows: per field, an ndarray of numbers or a pyarrow array of strings."""

    def spellings(self, texts: set[str], known: tuple[str, ...] | None) -> dict[str, str]:
        """The category that each of a column's texts stands for. A missing one is ""."""


def exact_floats(whole: np.ndarray) -> bool:
    """Whether float64 keeps every digit of these integers."""
    return not whole.size or max(int(whole.max()), -int(whole.min())) <= MAX_EXACT_FLOAT


def changed_while_reading() -> TableError:
    return TableError("The table changed while it was being read. Seal it again.")


def listing(names: Sequence[str]) -> str:
    """A few column names, for a message."""
    rest = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(map(repr, names[:8])) + rest


def flag(option: str, name: str) -> str:
    """An option that takes a column, as one would type it."""
    return f"--{option}{'=' if name.startswith('-') else ' '}{shlex.quote(name)}"
