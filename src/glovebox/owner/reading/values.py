"""What a format makes of a column of cells, and the format of booleans."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from glovebox.owner.reading.shapes import is_in


class Converted(NamedTuple):
    """A value for each cell, which depends on that cell alone, and two masks.

    Where a cell is missing or does not fit the format, its value is NaN, or 0 in another dtype.
    """

    values: np.ndarray
    missing: np.ndarray
    misfits: np.ndarray


@dataclass(frozen=True)
class BooleanFormat:
    true: tuple[str, ...] = ("true", "True", "TRUE", "1")
    false: tuple[str, ...] = ("false", "False", "FALSE", "0")

    def convert(self, cells: pa.Array, missing: Collection[str]) -> Converted:
        encoded = cells.dictionary_encode()
        texts, indices = encoded.dictionary, encoded.indices.to_numpy().astype(np.intp)
        absent, true = is_in(texts, missing), is_in(texts, self.true)
        misfits = ~(absent | true | is_in(texts, self.false))
        return Converted(*(mask.take(indices) for mask in (true & ~absent, absent, misfits)))
