"""Whether a row's numbers are the sums or the means of the rows above it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from glovebox.owner.reading.numbers import NumberFormat

_FORMATS = NumberFormat(".", ", '", bare=False), NumberFormat(",", ". '", bare=False)
# With fewer rows than this, only a labelled or unlabelled sum is more than chance.
_ENOUGH_ROWS = 5


class Totals(NamedTuple):
    """Of a row's numbers: how many are below a column that varies, and how many of those are its
    sum or its mean. `large` counts those that reach the sum of a column without negative numbers.
    """

    columns: int
    sums: int
    means: int
    large: int


def compare_with_above(cells: Sequence[str], above: Sequence[list[str]]) -> Iterator[Totals]:
    """The row's standing under each decimal mark."""
    for format in _FORMATS:
        own = _numbers(cells[: len(above[0])], format)
        places = np.flatnonzero(np.isfinite(own))
        texts = [row[place] for place in places for row in above]
        terms = _numbers(texts, format).reshape(len(places), len(above))
        known = np.isfinite(terms)
        terms, counts, own = np.where(known, terms, 0), known.sum(axis=1), own[places]
        with np.errstate(all="ignore"):
            sums = terms.sum(axis=1)
            means = sums / counts
            used = np.count_nonzero(terms, axis=1) > 2
            # A row that repeats a constant, such as the year, says nothing either way.
            used &= (known & (terms != own[:, None])).any(axis=1)
            is_sum = _equal(own, sums) & (sums != 0)
            is_mean = np.any([_equal(own, means.round(digits)) for digits in range(1, 10)], axis=0)
        is_mean &= counts >= _ENOUGH_ROWS
        is_large = (own >= sums) & (terms >= 0).all(axis=1)
        yield Totals(*(int((used & mask).sum()) for mask in (used, is_sum, is_mean, is_large)))


def has_a_sum(cells: Sequence[str], above: Sequence[list[str]]) -> bool:
    return any(found.sums for found in compare_with_above(cells, above))


def is_summary(cells: Sequence[str], above: Sequence[list[str]], is_whole: bool) -> bool:
    """For a row with a label such as All or Mean. `is_whole` says that `above` has every row."""
    return any(
        (found.sums or 2 * found.means > found.columns) if is_whole else found.large
        for found in compare_with_above(cells, above)
    )


def has_only_sums(cells: Sequence[str], above: Sequence[list[str]]) -> bool:
    """For a row with any label: whether it has several numbers, and each is a sum."""
    return len(above) >= _ENOUGH_ROWS and any(
        found.sums == found.columns > 1 for found in compare_with_above(cells, above)
    )


def _numbers(texts: Sequence[str], format: NumberFormat) -> np.ndarray:
    if not texts:
        return np.zeros(0)
    return format.convert(pa.array(texts, pa.string()), ("",)).values


def _equal(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray(np.isclose(first, second, rtol=1e-12, atol=0))
