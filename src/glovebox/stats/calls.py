"""What a Table's methods do with `privacy=`. Each refuses what it can before it spends."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from glovebox.core.secret import Secret
from glovebox.core.types import Array
from glovebox.errors import TableError, UnsupportedError
from glovebox.frame.binning import plain_edges
from glovebox.frame.domains import MAX_COMPARISONS, NO_LEVEL, Domains, Levels, public_names
from glovebox.frame.facts import derived_facts
from glovebox.frame.group_keys import Keys
from glovebox.frame.measures import Statistic, description
from glovebox.frame.options import require_choice
from glovebox.frame.relation import Relation
from glovebox.frame.summaries import described_columns, row_labels
from glovebox.ops.select import where
from glovebox.sealed.header import Column
from glovebox.stats.frames import FrameLayout, bins_index, import_pandas, labels_index
from glovebox.stats.groups import GroupCounts, Groups, with_gap_level
from glovebox.stats.intervals import Estimate, proportions
from glovebox.stats.moments import COUNTS, OF_VALUES, NoisyMoments
from glovebox.stats.quantiles import QuantileSearch
from glovebox.stats.spending import Spending
from glovebox.training.private import Privacy

_QUANTILES = ("median", "quantile")
_EXTREMES = "one row decides it. Ask for a quantile near that end, such as 0.01 or 0.99"
_REASONS = {
    "min": _EXTREMES,
    "max": _EXTREMES,
    "first": "it is one row's value. Ask for the mean",
    "last": "it is one row's value. Ask for the mean",
    "nunique": "it is no sum over rows. Use value_counts, and see which counts are above 0",
}


class PrivateStatistics:
    """One call on the kept `rows`. `keys` are what it groups by, if anything."""

    def __init__(
        self,
        rows: Relation,
        schema: Mapping[str, Column],
        keys: Keys | None,
        privacy: Privacy,
        ranges: Any = None,
        categories: Any = None,
        dry_run: bool = False,
    ) -> None:
        if not isinstance(privacy, Privacy):
            raise TableError(
                f"privacy must be a gb.Privacy(epsilon, delta), not a {type(privacy).__name__}"
            )
        require_choice("dry_run", dry_run, True, False)
        self._rows, self._schema, self._dry_run = rows, schema, dry_run
        # A key that is a Secret may have the name of the column that it was made from.
        own = {} if keys is None else keys.columns
        others = {name: key for name, key in own.items() if rows.columns.get(name) is not key}
        described = {name: derived_facts(name, key, None).schema for name, key in others.items()}
        with_keys = replace(rows, columns={**rows.columns, **others})
        self._key_domains = Domains(with_keys, {**schema, **described}, ranges, categories)
        self._domains = self._key_domains.of(rows, schema)
        self._keys, self._spending = keys, Spending(rows, privacy, dry_run)

    def describe(self, percentiles: Any, include: Any) -> Any:
        if not (names := described_columns(self._rows, include)):
            raise TableError(
                "a private describe takes columns of numbers or times, and there are none. For "
                "categories and booleans, use value_counts or histogram"
            )
        statistics = [one for one in description(percentiles) if one.name not in ("min", "max")]
        return self.summary(names, statistics)

    def summary(self, names: Sequence[str], statistics: Sequence[Statistic]) -> Any:
        """A row for each statistic, and figures for each column."""
        layout = FrameLayout(import_pandas().Index(row_labels(statistics)), names, self._dry_run)
        found = iter(self._estimates([(name, s) for name in names for s in statistics], None))
        figures = {name: _joined([next(found) for _ in statistics]) for name in names}
        kinds = {name: [self._kind(name, one) for one in statistics] for name in names}
        return layout.frame(figures, kinds)

    def one_row(self, outputs: Sequence[tuple[str, str, Statistic]], label: Any) -> Any:
        """A figure for each output: its name, and the column and the statistic behind it."""
        return self._named(outputs, import_pandas().Index([label]), None)

    def with_counts(self, wanted: Mapping[str, Statistic | None]) -> Any:
        """A row for each column's statistic, or if it has none, for each of its values' counts."""
        single = [(name, own) for name, own in wanted.items() if own is not None]
        keys = {name: self._domains.levels(name) for name, own in wanted.items() if own is None}
        labels = {name: [own.name] for name, own in single} | {n: keys[n].labels for n in keys}
        pairs = [(name, label) for name in wanted for label in labels[name]]
        index = import_pandas().MultiIndex.from_tuples(pairs, names=["column", "figure"])
        layout, counts = FrameLayout(index, ["value"], self._dry_run), self._counts(keys)
        estimates = self._estimates(single, None, counts)
        found = {name: own for (name, _), own in zip(single, estimates, strict=True)}
        found |= {name: own.found.estimate() for name, own in zip(keys, counts, strict=True)}
        kinds = {name: self._kind(name, own) for name, own in single}
        return layout.frame(
            {"value": _joined([found[name] for name in wanted])},
            {"value": [kinds.get(name) for name, _ in pairs]},
        )

    def by_group(self, outputs: Sequence[tuple[str, str, Statistic]]) -> Any:
        if any(statistic.name in _QUANTILES for *_, statistic in outputs):
            raise UnsupportedError(
                "there are no private quantiles by group. Filter the table to one group and call "
                "its quantile, or count by the group and by gb.cut of the column"
            )
        groups, index = self._groups()
        return self._named(outputs, index, groups)

    def value_counts(self, normalize: bool, sort: bool, ascending: bool) -> Any:
        name = "proportion" if normalize else "count"
        groups, index = self._groups()
        layout = FrameLayout(index, [name], self._dry_run)
        counts = GroupCounts(groups.only(self._rows.mask), self._spending.total, 1)
        self._spending.run([counts])
        found = proportions(counts.found) if normalize else counts.found.estimate()
        frame = layout.frame({name: found})
        if not sort or self._dry_run:
            return frame
        order = counts.found.values if ascending else -counts.found.values
        return frame.iloc[np.argsort(order, kind="stable")]

    def histogram(self, names: Sequence[str], bins: Any, is_alone: bool) -> Any:
        """Each column's own counts, end to end. `bins` may be a dict by column."""
        pandas, domains = import_pandas(), self._domains
        given = bins if isinstance(bins, Mapping) else {}
        chosen = {self._rows.known(name): own for name, own in given.items()}
        default = 10 if isinstance(bins, Mapping) else bins
        numbers = {n: chosen.get(n, default) for n in names if not domains.is_categorical(n)}
        domains.ranges([name for name, own in numbers.items() if isinstance(own, Integral)])
        keys = {n: self._bins(n, numbers[n]) if n in numbers else domains.levels(n) for n in names}
        if is_alone:
            index = labels_index({name: key.labels for name, key in keys.items()})
        else:
            pairs = [(name, label) for name, key in keys.items() for label in key.labels]
            index = pandas.MultiIndex.from_tuples(pairs, names=["column", "bin"])
        layout = FrameLayout(index, ["count"], self._dry_run)
        self._spending.run(counts := self._counts(keys))
        return layout.frame({"count": _joined([own.found.estimate() for own in counts])})

    def _counts(self, keys: Mapping[str, Levels]) -> list[GroupCounts]:
        mask, total = self._rows.mask, self._spending.total
        counts = [GroupCounts(Groups.of([key]).only(mask), total) for key in keys.values()]
        for own in counts:  # Every count matters alike, so a column with more gets a larger share.
            own.importance = own.summed_variance
        return counts

    def _bins(self, name: str, bins: Any) -> Levels:
        """Equal bins over the range, which take the values beyond it too, or else given edges."""
        if isinstance(bins, Integral):
            if isinstance(bins, bool) or not 0 < int(bins) <= MAX_COMPARISONS:
                raise TableError(f"there can be 1 to {MAX_COMPARISONS:,} bins, not {bins}")
            column = self._domains.ranges([name])[name]
            edges: Array = np.linspace(column.low, column.high, int(bins) + 1)
            index = bins_index(edges, column.temporal)
            return Levels(column.bin_codes(edges), index, complete=not column.has_gaps)
        if isinstance(bins, Secret):
            raise TableError("the edges of a private histogram must be plain numbers")
        edges, _ = plain_edges(self._rows.columns[name], bins, "raise")
        column = self._domains.between(name, float(edges[0]), float(edges[-1]))
        # A value that was clipped lies outside the edges.
        is_inside = column.values == self._domains.between(name, -np.inf, np.inf).values
        codes = where(is_inside, column.bin_codes(edges), NO_LEVEL)
        return Levels(codes, bins_index(edges, column.temporal))

    def _groups(self) -> tuple[Groups, Any]:
        assert self._keys is not None
        if self._keys.observed:
            raise UnsupportedError(
                "which groups have rows is secret, so privacy= cannot take observed=True. Leave "
                "it out, and drop the groups whose counts are near 0 from the result"
            )
        keys = {name: self._key_domains.levels(name) for name in self._keys.columns}
        if not self._keys.dropna:
            keys = {name: with_gap_level(key) for name, key in keys.items()}
        groups = Groups.of(list(keys.values()))
        return groups, labels_index({name: key.labels for name, key in keys.items()})

    def _named(
        self, outputs: Sequence[tuple[str, str, Statistic]], index: Any, groups: Groups | None
    ) -> Any:
        names = [new for new, *_ in outputs]
        layout = FrameLayout(index, names, self._dry_run)
        found = self._estimates([(name, statistic) for _, name, statistic in outputs], groups)
        kinds = {new: [self._kind(name, statistic)] for new, name, statistic in outputs}
        return layout.frame(dict(zip(names, found, strict=True)), kinds)

    def _estimates(
        self,
        wanted: Sequence[tuple[str, Statistic]],
        groups: Groups | None,
        counts: Sequence[GroupCounts] = (),
    ) -> list[Estimate]:
        """Any `counts` are measured in the same call, with half of its budget."""
        rows, spending = self._rows, self._spending
        for name, statistic in wanted:
            self._require_possible(name, statistic)
        ranges = self._domains.ranges(name for name, own in wanted if own.name not in COUNTS)
        qs: dict[str, list[float]] = {}
        for name, statistic in wanted:
            if statistic.name in _QUANTILES and statistic.q not in qs.setdefault(name, []):
                qs[name].append(statistic.q)
        searches = {n: QuantileSearch(ranges[n], rows.mask, qs[n], spending.deviation) for n in qs}
        sums = [(name, own) for name, own in wanted if own.name not in _QUANTILES]
        moments = NoisyMoments(rows, groups, sums, ranges, spending.total)
        estimators = [*moments.estimators, *searches.values()]
        _weigh_together(counts, sum(own.weight for own in estimators))
        spending.run([*estimators, *counts])
        return [
            searches[name].estimate(own.q)
            if own.name in _QUANTILES
            else moments.estimate(name, own)
            for name, own in wanted
        ]

    def _require_possible(self, name: str, statistic: Statistic) -> None:
        how, column = statistic.name, self._rows.columns[name]
        if how == "quantile" and statistic.q in (0, 1):
            how = "max" if statistic.q else "min"
        if how not in (*COUNTS, *OF_VALUES, *_QUANTILES):
            raise UnsupportedError(f"there is no private {how}: {_REASONS[how]}")
        if statistic.min_count > 0:
            raise UnsupportedError("the exact count is secret, so privacy= cannot take min_count")
        if not statistic.suits(column):
            raise TableError(
                f"{name!r} has no {how}. Choose the columns that do, or pass numeric_only=True"
            )
        if how == "count" and self._schema[name].kind == "category":
            public_names(name, column)  # Or which code is a gap is secret.

    def _kind(self, name: str, statistic: Statistic) -> str | None:
        temporal = self._schema[name].temporal
        if temporal is None or statistic.name in COUNTS:
            return None
        return "duration" if statistic.name == "std" else temporal


def _weigh_together(counts: Sequence[GroupCounts], weight: float) -> None:
    """Make their weights add up to this one, in the same proportions."""
    if weight and (before := sum(own.weight for own in counts)):
        for own in counts:
            own.importance *= (weight / before) ** 2


def _joined(estimates: Sequence[Estimate]) -> Estimate:
    return Estimate(*map(np.concatenate, zip(*estimates, strict=True)))
