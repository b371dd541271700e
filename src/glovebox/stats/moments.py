"""Counts, sums, means and variances by group, which share the sums that they have in common.

A column's range is mapped to z in [-1, 1], so that the noise follows half its width, wherever it
lies. A variance also takes 2 z**2 - 1, which fills [-1, 1] too.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from glovebox.core.secret import Secret
from glovebox.core.types import FLOAT32, FLOAT64, INT32, Array
from glovebox.frame.domains import Range
from glovebox.frame.measures import Statistic
from glovebox.frame.relation import Relation
from glovebox.ops.elementwise import isnan
from glovebox.ops.gaps import isna, may_have_gaps
from glovebox.ops.select import where
from glovebox.stats import intervals
from glovebox.stats.groups import GroupCounts, Groups
from glovebox.stats.intervals import Estimate, Gaussian
from glovebox.stats.spending import Estimator, OneRound, Predicted, SumPlan
from glovebox.training.measurements import KeyedSum, Noisy

COUNTS = ("size", "count")
OF_VALUES = ("sum", "mean", "std", "var")
# The mean of z**2 over an even spread. A count's error enters a mean's times z.
_MEAN_SQUARE = 1 / 3


class ValueSums(OneRound):
    """The sum in each group of values in [-1, 1]. `importance` is as for GroupCounts."""

    def __init__(self, wanted: KeyedSum, typical_value: float) -> None:
        self._sum, self.importance, self.is_predicted = wanted, 0.0, False
        self._typical = np.full(wanted.size, typical_value * len(wanted.values) / wanted.size)

    @property
    def weight(self) -> float:
        return math.sqrt(self.importance)

    def parts(self, share_per_weight: float) -> list[SumPlan]:
        share = share_per_weight * self.weight
        return [SumPlan(self._sum, share, self._typical)] if self.measured is None else []

    def record(self, found: Sequence[Noisy]) -> None:
        self.measured = Gaussian(found[0].values, found[0].deviation ** 2)
        self.is_predicted = isinstance(found[0], Predicted)


class FreeCount(OneRound):
    """The public `total`, less the rows that add nothing to any of the `sums`.

    Such a row can use the share that those sums have paid for, so this count costs nothing.
    """

    weight = 0.0

    def __init__(self, present: Secret, total: int, sums: Sequence[ValueSums]) -> None:
        self._present, self._total, self._sums = present, total, sums

    def parts(self, share_per_weight: float) -> list[SumPlan]:
        if self.measured is not None:
            return []
        share = share_per_weight * sum(own.weight for own in self._sums)
        return [
            SumPlan(KeyedSum((~self._present).astype(FLOAT32)), share, np.zeros(1), is_free=True)
        ]

    def record(self, found: Sequence[Noisy]) -> None:
        self.measured = Gaussian(self._total - found[0].values, found[0].deviation ** 2)


class NoisyMoments:
    """The `wanted` statistics of the kept rows, in `groups` or else over all of them."""

    def __init__(
        self,
        rows: Relation,
        groups: Groups | None,
        wanted: Sequence[tuple[str, Statistic]],
        ranges: Mapping[str, Range],
        total: int | None,
    ) -> None:
        self._rows, self._groups, self._ranges = rows, groups, ranges
        # By column and power of z.
        self._sums: dict[tuple[str, int], ValueSums] = {}
        # By `_counted`.
        self._importances: dict[str | None, float] = {}
        for name, statistic in dict.fromkeys(wanted):
            self._ask(name, statistic)
        self._counts = {name: self._count(name, total) for name in self._importances}

    @property
    def estimators(self) -> list[Estimator]:
        return [*self._counts.values(), *self._sums.values()]

    def estimate(self, name: str, statistic: Statistic) -> Estimate:
        counts = self._counts.get(self._counted(name, statistic))
        # Only the sum of a range that is centred on 0 has no count.
        count = Gaussian(np.zeros(1), 0) if counts is None else counts.found
        if statistic.name in COUNTS:
            return count.estimate()
        bounds, sums = self._ranges[name], self._sums[name, 1].found
        middle, radius = _middle_and_radius(bounds)
        if statistic.name == "sum":
            noise = radius**2 * sums.variance + middle**2 * count.variance
            return Gaussian(radius * sums.values + middle * count.values, noise).estimate()
        if statistic.name == "mean":
            mean = intervals.ratio(sums, count, (-1, 1)).scaled(radius, middle)
            return Estimate(*(np.clip(x, bounds.low, bounds.high) for x in mean))
        squares = self._sums[name, 2].found
        if self._sums[name, 2].is_predicted:
            error = radius**2 * _greatest_variance_error(sums, squares, count, statistic.ddof)
            # Two roots are no further apart than the root of their squares' difference.
            error = error if statistic.name == "var" else np.sqrt(error)
            return Estimate(np.zeros_like(error), -error, error)
        spread = intervals.variance(sums, squares, count, statistic.ddof).scaled(radius**2)
        return spread if statistic.name == "var" else Estimate(*map(np.sqrt, spread))

    def _ask(self, name: str, statistic: Statistic) -> None:
        """Add the squared slope of the figure, on its own scale, to each sum that it rests on."""
        if statistic.name in COUNTS:
            on_count = 1.0
        elif statistic.name == "sum":
            middle, radius = _middle_and_radius(self._ranges[name])
            centred = abs(middle) / (abs(middle) + radius) if radius else 0.5
            on_count = centred**2
            self._value_sums(name, 1).importance += (1 - centred) ** 2
        else:
            on_count = _MEAN_SQUARE
            for power in (1,) if statistic.name == "mean" else (1, 2):
                self._value_sums(name, power).importance += 1
        if on_count:
            counted = self._counted(name, statistic)
            self._importances[counted] = self._importances.get(counted, 0) + on_count

    def _counted(self, name: str, statistic: Statistic | None = None) -> str | None:
        """Whose count the statistic needs. Columns without gaps share that of the rows, None."""
        is_size = statistic is not None and statistic.name == "size"
        return name if may_have_gaps(self._rows.columns[name]) and not is_size else None

    def _present(self, counted: str | None) -> Secret | None:
        """The kept rows that have a value. None stands for all."""
        mask = self._rows.mask
        if counted is None:
            return mask
        has_value: Secret = ~isna(self._rows.columns[counted])
        return has_value if mask is None else mask & has_value

    def _value_sums(self, name: str, power: int) -> ValueSums:
        if (name, power) not in self._sums:
            middle, radius = _middle_and_radius(self._ranges[name])
            z = (self._ranges[name].values - middle) * (1 / (radius or 1))
            values, typical = (z, 0.0) if power == 1 else (2 * z * z - 1, 2 * _MEAN_SQUARE - 1)
            if (present := self._present(self._counted(name))) is not None:
                values = where(present, values, 0)
            groups = self._groups
            wanted = (
                KeyedSum(values) if groups is None else KeyedSum(values, groups.codes, groups.size)
            )
            self._sums[name, power] = ValueSums(wanted, typical)
        return self._sums[name, power]

    def _count(self, counted: str | None, total: int | None) -> GroupCounts | FreeCount:
        present = self._present(counted)
        sums = [own for (name, _), own in self._sums.items() if self._counted(name) == counted]
        if self._groups is None and present is not None and total is not None and sums:
            return FreeCount(present, total, sums)
        groups = self._groups or _one_group(self._rows)
        return GroupCounts(groups.only(present), total, self._importances[counted])


def _greatest_variance_error(
    sums: Gaussian, squares: Gaussian, count: Gaussian, ddof: int
) -> Array:
    """That of rows which all lie at one end of the range. An even spread would have far less."""
    crowded = [own._replace(values=count.values) for own in (sums, squares)]
    return intervals.variance(crowded[0], crowded[1], count, ddof).high


def _middle_and_radius(bounds: Range) -> tuple[float, float]:
    return bounds.low / 2 + bounds.high / 2, bounds.high / 2 - bounds.low / 2


def _one_group(rows: Relation) -> Groups:
    """Its codes are all 0. They come from a column, since that tells the enclave whose rows."""
    column = min(rows.columns.values(), key=lambda own: own.size)
    first = column.reshape(rows.rows, -1)[:, 0].astype(FLOAT64)
    return Groups(isnan(first).astype(INT32) * 0, 1, complete=True)
