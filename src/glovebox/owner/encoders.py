"""From a table's batches to the arrays that are sealed: one encoder for each column."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from glovebox.errors import TableError
from glovebox.owner.categories import Codebook, lookalike_notes
from glovebox.owner.ids import encode_ids
from glovebox.owner.reading.source import fits_float64_exactly, format_flag
from glovebox.owner.statistics import Moments
from glovebox.sealed.description import HASH_WORDS
from glovebox.sealed.header import Column
from glovebox.sealed.table import UNSEEN


class ColumnEncoder(Protocol):
    """`column` and the category `names` are known before the first batch, the rest after all."""

    column: Column
    names: pa.Array | None

    def encode(self, values: Any) -> np.ndarray: ...

    @property
    def gaps(self) -> int: ...

    def statistics(self) -> tuple[float, float]:
        """The mean and the deviation."""
        return 0.0, 0.0

    def notes(self, rows: int) -> Iterator[str]:
        """What else the owner should know of the column."""
        yield from ()


class NumberEncoder(ColumnEncoder):
    """`count_outside` asks for a count of the values outside the column's range."""

    def __init__(self, column: Column, count_outside: bool) -> None:
        self.column, self.names = column, None
        self._range = column.range if count_outside else None
        self._moments, self._gaps, self._outside = Moments(), 0, 0

    def encode(self, values: np.ndarray) -> np.ndarray:
        column, finite = self.column, self._moments.count
        widens = values.dtype == np.int64 and column.dtype == "float64"
        if widens and not fits_float64_exactly(values):
            raise TableError(
                f"Column {column.name!r} is float64 in the table given to --like, which would "
                "round its whole numbers above 2^53. Seal both tables with --categorical for that "
                "column."
            )
        self._moments.add(values)
        if self._moments.count - finite < values.size:
            self._gaps += int(np.count_nonzero(np.isnan(values)))
        if self._range:
            low, high = self._range
            self._outside += int(np.count_nonzero((values < low) | (values > high)))
        return values.astype(column.dtype, copy=False)

    @property
    def gaps(self) -> int:
        return self._gaps

    def statistics(self) -> tuple[float, float]:
        rounding = self.column.dtype.startswith("float") and self._moments.varies_by_rounding
        return self._moments.mean, 0.0 if rounding else self._moments.std

    def notes(self, rows: int) -> Iterator[str]:
        if self._outside:
            yield (
                f"Column {self.column.name!r} has values outside its range: {self._outside:,}. "
                "They are sealed as they are."
            )


class CategoryEncoder(ColumnEncoder):
    def __init__(self, column: Column, codebook: Codebook) -> None:
        self.column, self.names, self._codebook = column, codebook.names, codebook

    def encode(self, values: pa.Array) -> np.ndarray:
        return self._codebook.encode(values)

    @property
    def gaps(self) -> int:
        return self._codebook.gaps

    def notes(self, rows: int) -> Iterator[str]:
        name, codebook = self.column.name, self._codebook
        if codebook.dropped_full_stops:
            yield f"Column {name!r}: the full stop after each value was dropped, to match --like."
        elif codebook.unseen_cells == rows:
            yield (
                f"WARNING: no value of column {name!r} occurs in the table given to --like, so all "
                "get code -1 and a model can use none. Check that both files spell them alike."
            )
        elif codebook.unseen_cells:
            yield (
                f"Column {name!r}: {codebook.unseen_cells:,} of {rows:,} rows get code -1, for "
                f"categories ({len(codebook.unseen):,}) that the table given to --like lacks."
            )
        elif 2 * len(codebook.names) > rows > 20 and _are_sentences(codebook.names):
            yield (
                f"Column {name!r} looks like free text, and is sealed as categories, whose words "
                f"no model can read. For that, pass {format_flag('text', name)} with --tokenizer "
                "and --max-tokens. Otherwise consider --drop for it."
            )
        elif len(codebook.names) == rows > 20:
            yield (
                f"Column {name!r} differs in every row, as ids and free text do. Consider --id, "
                "--text or --drop for it."
            )
        names, unseen = codebook.names, codebook.unseen
        yield from lookalike_notes(
            name, pa.concat_arrays([names, unseen]) if len(unseen) else names
        )


def _are_sentences(names: pa.Array) -> bool:
    sample = names.take(np.linspace(0, len(names) - 1, 100).astype(np.int64))
    return bool(pc.mean(pc.count_substring(sample, " ")).as_py() >= 3)


class CodeEncoder(ColumnEncoder):
    """For categories that a schema declares, whose cells are codes already."""

    def __init__(self, column: Column, names: tuple[str, ...]) -> None:
        self.column, self.names = column, pa.array(names, pa.string())
        self._gap_code, self._gaps = names.index("") if "" in names else None, 0

    def encode(self, values: np.ndarray) -> np.ndarray:
        if self._gap_code is not None:
            self._gaps += int(np.count_nonzero(values == self._gap_code))
        return values.astype(np.int32, copy=False)

    @property
    def gaps(self) -> int:
        return self._gaps

    def notes(self, rows: int) -> Iterator[str]:
        return lookalike_notes(self.column.name, self.names)


class ReorderingEncoder(CodeEncoder):
    """For cells that are codes of the names in another `order`."""

    def __init__(self, column: Column, names: tuple[str, ...], order: tuple[str, ...]) -> None:
        super().__init__(column, names)
        codes = {name: code for code, name in enumerate(names)}
        self._codes = np.array([*(codes[name] for name in order), UNSEEN], np.int32)

    def encode(self, values: np.ndarray) -> np.ndarray:
        return super().encode(self._codes.take(values))


class IdEncoder(ColumnEncoder):
    def __init__(self, column: Column) -> None:
        self.column, self.names = column, None
        self._max_bytes = 8 * (column.shape[0] - HASH_WORDS)
        self._gaps = self._cut = 0

    def encode(self, values: pa.Array) -> np.ndarray:
        lengths = pc.binary_length(values).fill_null(0).to_numpy()
        self._gaps += int(np.count_nonzero(lengths == 0))
        self._cut += int(np.count_nonzero(lengths > self._max_bytes))
        return encode_ids(values, self.column)

    @property
    def gaps(self) -> int:
        return self._gaps

    def notes(self, rows: int) -> Iterator[str]:
        if self._cut:
            yield (
                f"Column {self.column.name!r} has ids of over {self._max_bytes} bytes: "
                f"{self._cut:,}. They are compared whole, but will open cut short. To keep them, "
                "give the column a larger maxLength in a schema."
            )
