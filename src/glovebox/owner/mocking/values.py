"""Draws the values of one mock column, a part of its rows at a time."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import pyarrow as pa

from glovebox.owner.chunked_reader import LazyArray
from glovebox.owner.ids import encode_ids
from glovebox.owner.mocking.cells import DAY, as_stored
from glovebox.sealed.header import Column
from glovebox.sealed.text import NO_TOKEN, TextColumn

_YEARS_2015_TO_2024 = 16_436 * DAY, 20_088 * DAY
# For a column that has no public range, by its kind of time.
_DEFAULT_BOUNDS: dict[str | None, tuple[float, float]] = {
    None: (0, 100),
    "date": _YEARS_2015_TO_2024,
    "datetime": _YEARS_2015_TO_2024,
    "time": (0, DAY - 1),
    "duration": (0, DAY - 1),
}
_SIGNIFICANT_DIGITS = 4
_VOCABULARY = (
    "the a one this new old good bad long short day week note report order price service room "
    "people work water and but with for was is came went asked said very not again"
)
_MAX_WORDS = 60


class MockColumn:
    """The values follow from the arguments, in whatever order they are read.

    `bounds` replace the column's range. `gaps` is the share of its cells to leave empty, if it can
    hold a gap. `part_rows` rows are drawn at a time.
    """

    def __init__(
        self,
        column: Column,
        rows: int,
        part_rows: int,
        seed: int,
        gaps: float,
        bounds: tuple[float, float] | None,
    ) -> None:
        self.column, self._rows, self._part_rows, self._gaps = column, rows, part_rows, gaps
        self._seed = [seed, len(column.name), *column.name.encode()]
        usual = (0, 1) if column.dtype == "bool" else _DEFAULT_BOUNDS[column.temporal]
        self._bounds = bounds or column.range or usual

    def stored(self) -> LazyArray:
        """The column as it is sealed."""
        draws = {
            "number": self._numbers,
            "category": self._codes,
            "id": self._ids,
            "text": self._tokens,
        }
        return self._lazily(draws[self.column.kind], self.column.shape, self.column.dtype)

    def sentences(self) -> LazyArray:
        """A text column's cells. Tokens cannot be turned into words without the tokenizer."""
        return self._lazily(self._sentences, (), "object")

    def _lazily(
        self,
        draw: Callable[[np.random.Generator, np.ndarray], np.ndarray],
        shape: tuple[int, ...],
        dtype: str,
    ) -> LazyArray:
        """`draw` gives the values for some row numbers. Those are shuffled within each part."""

        @lru_cache(2)
        def part(index: int) -> np.ndarray:
            rng, start = np.random.default_rng([index, *self._seed]), index * self._part_rows
            rows = start + rng.permutation(min(self._part_rows, self._rows - start))
            return draw(rng, rows).reshape(-1)

        size = self._part_rows * math.prod(shape)
        return LazyArray.in_parts((self._rows, *shape), np.dtype(dtype), part, size)

    def _is_gap(self, rng: np.random.Generator, shape: int | tuple[int, ...]) -> np.ndarray:
        return rng.random(shape) < self._gaps

    def _numbers(self, rng: np.random.Generator, rows: np.ndarray) -> np.ndarray:
        column, shape = self.column, (len(rows), *self.column.shape)
        if steps := self._whole_steps():
            first, last, step = steps
            values = (step * rng.integers(first, last, shape, endpoint=True)).astype(column.dtype)
        else:
            (low, high), share = self._bounds, rng.random(shape)
            numbers = low * (1 - share) + high * share
            if 1e-15 < high - low < 1e15:
                digits = _SIGNIFICANT_DIGITS - math.ceil(math.log10(high - low))
                numbers = numbers.round(max(digits, 1))
            values = as_stored(column, numbers, self._bounds)
        if values.dtype.kind == "f":
            values[self._is_gap(rng, shape)] = np.nan
        return values

    def _whole_steps(self) -> tuple[int, int, int] | None:
        """For a column that gets whole numbers: its first and last multiple, and of what."""
        column, (low, high) = self.column, self._bounds
        dtype, step = np.dtype(column.dtype), DAY if column.temporal == "date" else 1
        if dtype.kind == "f":
            # A schema's integers and booleans are float64 unless they are required. The header
            # does not tell them from its numbers, and whole numbers suit all three.
            may_be_whole = column.declared and dtype == np.float64 and not column.shape
            if not column.temporal and not (may_be_whole and low % 1 == high % 1 == 0):
                return None
            most = 2**53
        else:
            most = 1 if dtype.kind == "b" else int(np.iinfo(dtype).max)
        if column.temporal == "time":
            low, high = max(low, 0), min(high, DAY - 1)
        least = 0 if dtype.kind == "b" else -most
        first, last = -(-max(math.ceil(low), least) // step), min(math.floor(high), most) // step
        return (first, last, step) if first <= last else None

    def _codes(self, rng: np.random.Generator, rows: np.ndarray) -> np.ndarray:
        """Each category has a row, as far as the rows go."""
        count, names = self.column.categories or 0, self.column.category_names or ()
        if "" in names and count > 1:
            gap = names.index("")
            codes = rng.integers(count - 1, size=len(rows))
            codes = np.where(self._is_gap(rng, len(rows)), gap, codes + (codes >= gap))
            if not self._gaps and self.column.declared:
                # A schema's code for gaps does not say that there are any.
                return np.where(rows < count - 1, rows + (rows >= gap), codes).astype(np.int32)
        else:
            codes = rng.integers(count, size=len(rows))
        return np.where(rows < count, rows, codes).astype(np.int32)

    def _ids(self, rng: np.random.Generator, rows: np.ndarray) -> np.ndarray:
        """Every id column counts from 1, so that any two can be joined."""
        texts = [f"id{row + 1}" for row in rows.tolist()]
        return encode_ids(pa.array(texts, mask=self._is_gap(rng, len(rows))), self.column)

    def _tokens(self, rng: np.random.Generator, rows: np.ndarray) -> np.ndarray:
        """Any tokens, between the special ones. The header does not say which ones come last."""
        assert isinstance(self.column, TextColumn)
        tokenizer, (width,) = self.column.tokenizer, self.column.shape
        special, opening = tokenizer.empty, (len(tokenizer.empty) + 1) // 2
        lengths = rng.integers(len(special) + 1, width, len(rows), endpoint=True)
        lengths[self._is_gap(rng, len(rows))] = len(special)
        tokens = rng.integers(tokenizer.vocab_size, size=(len(rows), width), dtype=np.int32)
        tokens[:, :opening] = special[:opening]
        for back, token in enumerate(reversed(special[opening:]), 1):
            tokens[np.arange(len(rows)), lengths - back] = token
        tokens[np.arange(width) >= lengths[:, None]] = NO_TOKEN
        return tokens

    def _sentences(self, rng: np.random.Generator, rows: np.ndarray) -> np.ndarray:
        longest = max(1, min(self.column.shape[0] // 2, _MAX_WORDS))
        lengths = rng.integers(1, longest, len(rows), endpoint=True)
        lengths[self._is_gap(rng, len(rows))] = 0
        words = rng.choice(np.array(_VOCABULARY.split(), object), (len(rows), longest))
        texts = [" ".join(row[:length]) for row, length in zip(words, lengths, strict=True)]
        return np.array(texts, object)
