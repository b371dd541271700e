"""Each column's bins, and rows as packed bin numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from glovebox.core.secret import Secret, constant
from glovebox.core.types import BOOL, FLOAT32, FLOAT64, INT32, Array
from glovebox.errors import ShapeError, TableError
from glovebox.frame.features import public_ranges
from glovebox.ops.categories import codes_in, has_name, names_of
from glovebox.ops.elementwise import isnan
from glovebox.ops.meaning import has_kind
from glovebox.ops.names import CategorySet, counting
from glovebox.ops.select import where
from glovebox.ops.shape import broadcast_to, concatenate
from glovebox.primitives.index import gather, scatter_add
from glovebox.rows.records import plain
from glovebox.training.encodings import TrainedOn
from glovebox.trees.columns import looked_up, numbers_as_names
from glovebox.trees.edges import (
    as_float32,
    even_edges,
    find_origins,
    most_frequent,
    quantile_edges,
)
from glovebox.trees.inputs import Examples, Features
from glovebox.trees.sample import SAMPLE_ROWS, sorted_samples, spread_rows

# The bin of NaN, and of a category that is missing, rare, or unknown to the fit.
GAP = 0
_COLUMNS_PER_WORD = 4


class CategoryBins(NamedTuple):
    names: CategorySet
    # int32 [names.count]: the bin of each code.
    bins: Secret


@dataclass(frozen=True, eq=False)
class Bins:
    """All that a checkpoint and `to_xgboost` know of the columns."""

    # For each column, with GAP.
    count: int
    # float32 [columns, count - 2], ascending, and infinite if unused. A number's bin is 1 + how
    # many edges are at most it, so bin b and those above hold x >= edges[b - 2].
    edges: Secret
    # By the column's place.
    categories: Mapping[int, CategoryBins]
    # float64 [columns], or None for zeros. What meets the edges is float32(number - origin). An
    # origin is 0 unless float32 is too coarse for the column, as for the timestamps of one day.
    origins: Secret | None = None
    # For a matrix, which does not say what its columns hold.
    trained_on: TrainedOn | None = None

    @property
    def categorical(self) -> Array:
        """bool [columns]."""
        return np.isin(np.arange(len(self.edges)), list(self.categories))

    def sizes(self, features: Features) -> tuple[int, ...]:
        """For each of the columns that the bins were found for, how many bins it can use."""
        sizes = [3 if x.dtype == BOOL else self.count for x in features.parts]
        found = [size for size, own in zip(sizes, features.places, strict=True) for _ in own]
        for place, (names, _) in self.categories.items():
            found[place] = min(self.count, names.count + 1)
        return tuple(found)

    def apply(self, features: Features) -> Secret:
        """int32 [rows, words], row by row. Column c is byte c % 4 of word c // 4."""
        if features.width != len(self.edges):
            raise ShapeError(
                f"the model was fitted on {len(self.edges):,} columns, and these rows have "
                f"{features.width:,}"
            )
        if self.trained_on is not None:
            self.trained_on.check([_as_matrix(features)])
        # Columns lie along the first axis here, so that each is compared with one edge at a time.
        numbers, coded = list[Secret](), dict[int, Secret]()
        for part, places in zip(features.parts, features.places, strict=True):
            title = repr(features.names[places[0]]) if features.names else "X"
            if self.categories.keys().isdisjoint(places):
                numbers.append(self._numbers(part, places, title))
            else:
                coded.update(zip(places, self._category_bins(part, places, title), strict=True))
        return _packed(self._in_order(self._number_bins(numbers) if numbers else None, coded))

    def _numbers(self, part: Secret, places: range, title: str) -> Secret:
        if has_kind(part, "category"):
            raise TableError(
                f"{title} holds categories, and the model was fitted on numbers or times there. "
                "Convert a plain column, or ask the owner to seal both tables with one --schema"
            )
        origins = None if self.origins is None else self.origins[places.start : places.stop, None]
        return as_float32(plain(part).reshape(len(part), -1).T, origins)

    def _number_bins(self, numbers: Sequence[Secret]) -> Secret:
        values = concatenate(numbers)
        edges = gather(self.edges, constant(np.flatnonzero(~self.categorical)))
        bins = (~isnan(values)).astype(INT32)
        for place in range(self.count - 2):
            bins = bins + (values >= edges[:, place : place + 1]).astype(INT32)
        return bins

    def _category_bins(self, part: Secret, places: range, title: str) -> list[Secret]:
        named = part if has_kind(part, "category") else numbers_as_names(part, title)
        if named is None or not all(place in self.categories for place in places):
            raise TableError(
                f"{title} holds numbers, and the model was fitted on categories there. Give it a "
                "table that was sealed with the same --schema or --categorical, or a DataFrame"
            )
        columns = named.reshape(len(named), -1)
        found = [self.categories[place] for place in places]
        return [looked_up(bins, names, columns[:, at]) for at, (names, bins) in enumerate(found)]

    def _in_order(self, numbers: Secret | None, coded: Mapping[int, Secret]) -> Secret:
        """[columns, rows], from the bins of all numbers and those of each category column."""
        runs, done = list[Secret](), 0
        for is_coded, run in groupby(range(len(self.edges)), coded.__contains__):
            places = list(run)
            if is_coded or numbers is None:
                runs += [coded[place][None] for place in places]
            else:
                runs.append(numbers[done : (done := done + len(places))])
        return concatenate(runs)


def _packed(bins: Secret) -> Secret:
    columns, rows = bins.shape
    spare = broadcast_to(constant(GAP, INT32), (-columns % _COLUMNS_PER_WORD, rows))
    grouped = concatenate([bins, spare]).reshape(-1, _COLUMNS_PER_WORD, rows)
    words = grouped[:, 0]
    for byte in range(1, _COLUMNS_PER_WORD):
        words = words | grouped[:, byte] * 256**byte
    return words.T


def find_bins(examples: Examples, max_bins: int, ranges: Any = None) -> Bins:
    """From a secret sample of the rows that count, but even for the columns that have `ranges`.

    `ranges` is None, "schema", or a dict of (low, high) by name.
    """
    features, bins = examples.features, max_bins - 1
    bounds = public_ranges(features.schema, ranges, ())
    edges, origins = np.full((features.width, bins - 1), np.inf, FLOAT32), np.zeros(features.width)
    numbers, crowded, categories = dict[range, Secret](), dict[range, Secret](), {}
    for part, places, column in zip(features.parts, features.places, features.schema, strict=True):
        if has_kind(part, "category") and names_of(part).count <= bins:
            categories.update(dict.fromkeys(places, _bin_for_each(names_of(part))))
        elif has_kind(part, "category"):
            crowded[places] = part
        elif column.name in bounds or part.dtype == BOOL:
            low, high = (0, 1) if part.dtype == BOOL else bounds[column.name]
            origins[places], edges[places] = even_edges(low, high, bins, part.dtype.kind != "f")
        else:
            numbers[places] = part

    found = _from_sample(examples, list(numbers.values()), list(crowded.values()), bins)
    names = {place: names_of(part) for places, part in crowded.items() for place in places}
    for (place, own), codes in zip(names.items(), found.codes, strict=True):
        zeros = constant(np.zeros(own.count, INT32))
        categories[place] = CategoryBins(own, scatter_add(zeros, codes, counting(bins) + 1))

    sampled = [place for places in numbers for place in places]
    tables = [own.bins for own in categories.values()]
    all_edges, all_origins, *tables = features.runtime.materialize(
        [
            _replaced(edges, sampled, found.edges),
            _replaced(origins, sampled, found.origins),
            *tables,
        ]
    )
    pairs = zip(categories.items(), tables, strict=True)
    categories = {place: own._replace(bins=table) for (place, own), table in pairs}
    may_shift = origins.any() or any(_is_wide(part) for part in numbers.values())
    return Bins(
        max_bins,
        all_edges,
        dict(sorted(categories.items())),
        all_origins if may_shift else None,
        encodings_of(features),
    )


class _Sampled(NamedTuple):
    """The `edges` and `origins` of some columns at a time, and each category column's `codes`."""

    edges: list[Secret]
    origins: list[Secret]
    codes: list[Secret]


def _from_sample(
    examples: Examples, numbers: list[Secret], categories: list[Secret], bins: int
) -> _Sampled:
    runtime, rows = examples.features.runtime, examples.features.rows
    dtype = FLOAT64 if categories or any(map(_is_wide, numbers)) else FLOAT32
    parts = [plain(part).astype(dtype) for part in numbers]
    parts += [where(has_name(x), codes_in(x).astype(dtype), np.nan) for x in categories]
    parts = [part.reshape(rows, -1) for part in parts]
    keep = ~isnan(examples.targets)
    if rows > SAMPLE_ROWS and examples.features.mask is None and examples.weights is None:
        # The host can choose the rows, which saves a pass. Few may have labels, so all count.
        chosen = spread_rows(rows)
        parts, keep = [gather(part, chosen) for part in parts], broadcast_to(True, chosen.shape)
    found, numbers_left = _Sampled([], [], []), sum(part.size // rows for part in numbers)
    for sample in sorted_samples(runtime, parts, keep):
        own, codes = sample[:numbers_left], sample[numbers_left:]
        numbers_left -= len(own)
        if len(own):
            origins = find_origins(own, bins)
            edges = quantile_edges(as_float32(own, origins), bins)
            edges, origins = runtime.materialize([edges, origins[:, 0]])
            found.edges.append(edges)
            found.origins.append(origins)
        if len(codes):
            found.codes.extend(runtime.materialize([most_frequent(codes, bins)])[0])
    return found


def _is_wide(part: Secret) -> bool:
    """Whether float32 may not hold its numbers."""
    return part.dtype != FLOAT32


def _bin_for_each(names: CategorySet) -> CategoryBins:
    codes = counting(names.count)
    return CategoryBins(names, where(codes == names.missing, GAP, codes + 1))


def _replaced(public: Array, places: list[int], parts: list[Secret]) -> Secret:
    """The rows of `public`, with those of `parts` in turn at these places."""
    sources = np.arange(len(public))
    sources[places] = len(public) + np.arange(len(places))
    return gather(concatenate([constant(public), *parts]), constant(sources))


def _as_matrix(features: Features) -> Secret:
    """The columns side by side, for their order and their encodings."""
    return concatenate([part.reshape(features.rows, -1) for part in features.parts], axis=1)


def encodings_of(features: Features) -> TrainedOn | None:
    if features.names is not None or has_kind(features.parts[0], "category"):
        return None
    trained_on = TrainedOn()
    trained_on.add([_as_matrix(features)])
    return trained_on
