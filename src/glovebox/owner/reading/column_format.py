"""What was inferred of a text column."""

from dataclasses import dataclass
from typing import Literal

from glovebox.owner.reading.numbers import NumberFormat
from glovebox.owner.reading.times import TimeFormat
from glovebox.owner.reading.values import BooleanFormat


@dataclass(frozen=True)
class ColumnFormat:
    """How to read a column's cells. `note` tells the owner of a choice that could surprise.

    `missing` has the texts in the column that stand for no value, and `max_bytes` the length of
    its longest id.
    """

    holds: Literal["text", "free text", "ids", "numbers", "booleans", "dates"]
    dtype: str = "int32"
    values: NumberFormat | BooleanFormat | TimeFormat | None = None
    missing: tuple[str, ...] = ()
    note: str = ""
    max_bytes: int = 0
