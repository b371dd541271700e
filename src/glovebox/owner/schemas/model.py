"""What a schema declares, in the terms of a sealed table."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from glovebox.owner.reading.numbers import NumberFormat
from glovebox.owner.reading.times import TimeFormat
from glovebox.owner.reading.values import BooleanFormat
from glovebox.sealed.header import Column

# Properties of our own. The standard lets a field have any, and asks for a prefix.
ROLE = "glovebox:role"
UNIT = "glovebox:unit"
DATE_ORDER = "glovebox:dateOrder"
SHAPE = "glovebox:shape"
DTYPE = "glovebox:dtype"
FROM_DATA = "glovebox:fromData"

# How much of an id's text is kept, unless its field has a maxLength. A UUID fits.
ID_BYTES = 48
MAX_ID_BYTES = ID_BYTES << 5

ValueFormat = NumberFormat | BooleanFormat | TimeFormat


def id_bytes_for(longest: int) -> int:
    """Room for ids of this many bytes. It is public, so it grows only by doubling."""
    return min(ID_BYTES << (max(longest - 1, 0) // ID_BYTES).bit_length(), MAX_ID_BYTES)


@dataclass(frozen=True)
class Limits:
    """The values that a column should hold. Others are counted, and sealed as they are."""

    low: float = -math.inf
    high: float = math.inf
    excluded: tuple[float, ...] = ()
    allowed: tuple[float, ...] | None = None

    @property
    def range(self) -> tuple[float, float] | None:
        return (self.low, self.high) if -math.inf < self.low and self.high < math.inf else None

    def outside(self, values: np.ndarray) -> np.ndarray:
        mask: np.ndarray = (values < self.low) | (values > self.high)
        for bound in self.excluded:
            mask |= values == bound
        if self.allowed is not None:
            mask |= ~np.isin(values, self.allowed) & ~np.isnan(values)
        return mask


@dataclass(frozen=True)
class DeclaredField:
    """One field of a schema. `type` is the standard's. `kind`, `dtype` and `shape` are as sealed.

    `format` reads the cells of numbers, and of categories that are integers. A category column
    without `categories` takes them from the cells. `max_bytes` is for ids. If the schema is a
    sealed table's header, `column` is the one to reproduce.
    """

    name: str
    type: str
    missing: tuple[str, ...]
    required: bool
    kind: Literal["number", "category", "id", "text", "dropped"] = "number"
    dtype: str = "float64"
    shape: tuple[int, ...] = ()
    format: ValueFormat | None = None
    categories: tuple[str, ...] | None = None
    limits: Limits | None = None
    max_bytes: int | None = None
    column: Column | None = None

    @property
    def temporal(self) -> Literal["date", "datetime", "time", "duration"] | None:
        return self.format.temporal if isinstance(self.format, TimeFormat) else None

    @property
    def names(self) -> tuple[str, ...] | None:
        """The declared categories by code. The missing one is last, so that it moves no other."""
        if self.categories is None or self.required:
            return self.categories
        return (*self.categories, "")


@dataclass(frozen=True)
class DeclaredSchema:
    """`notes` name what the schema asks for and Glovebox does not do.

    A table may have columns that are not among the `fields` if `allows_extra`, and may lack some
    if `allows_absent`.
    """

    fields: tuple[DeclaredField, ...]
    allows_extra: bool
    allows_absent: bool
    notes: tuple[str, ...]
