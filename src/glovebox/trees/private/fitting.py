"""A private fit. It checks all that it can, and only then spends."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from glovebox.core.types import FLOAT32, INT32, require
from glovebox.errors import Error, TableError, UnsupportedError
from glovebox.frame.domains import Range
from glovebox.ops.encodings import warn
from glovebox.training.measurements import PrivateCall
from glovebox.training.private import Privacy
from glovebox.training.private_bins import USABLE, CellCounts, Tally, count_rows
from glovebox.trees.bins import Bins
from glovebox.trees.classes import Classes
from glovebox.trees.forest import Forest
from glovebox.trees.inputs import Examples, Features, read_examples, read_features, runtime_among
from glovebox.trees.private.binning import (
    CountedCategory,
    CountedColumn,
    CountedNumber,
    public_bins,
)
from glovebox.trees.private.domains import FitDomains, read_domains
from glovebox.trees.private.objectives import (
    CountedRows,
    LogObjective,
    Objective,
    SquaredObjective,
)
from glovebox.trees.private.rounds import PlainForest, PrivateRounds, enclave_bytes
from glovebox.trees.private.schedule import ColumnSchedule
from glovebox.trees.settings import Settings

# Each round walks all the trees before it.
MAX_ROUNDS = 1000
# Of the budget: for the columns' bins, for the base score, and for rows with a faulty label.
_BINS_SHARE, _START_SHARE, _FAULTS_SHARE = 0.08, 0.01, 0.004
# Noise passes so many standard deviations once in a billion counts.
_CERTAIN = 6
# With fewer rows than so many deviations of a round's noise, a fit gets a warning.
_NOISY = 25


def fit_private(
    settings: Settings,
    x: Any,
    y: Any,
    sample_weight: Any,
    classes: Classes | None,
    privacy: Privacy,
    ranges: Any,
    categories: Any,
    progress: Callable[[int], None],
) -> tuple[Bins, Forest]:
    """Both hold only public values. `progress` is told how many rounds are done."""
    features = read_features(x, runtime=runtime_among(x, y, sample_weight))
    examples = read_examples(features, y, sample_weight, classes)
    domains = read_domains(examples, y, sample_weight, ranges, categories)
    fit = _PrivateBoosting(settings, examples, domains)
    with PrivateCall(features.runtime, privacy) as call:
        return fit.run(call, progress)


class _PrivateBoosting:
    """Making one spends nothing, and refuses what cannot be honoured."""

    def __init__(self, settings: Settings, examples: Examples, domains: FitDomains) -> None:
        self._settings, self._examples, self._heaviest = settings, examples, domains.heaviest
        self._rows = CountedRows(examples, domains.heaviest)
        self._objective = _objective_of(self._rows, examples.classes, domains)
        self._columns: list[CountedColumn] = [
            CountedNumber(own) if isinstance(own, Range) else CountedCategory(own)
            for own in domains.columns
        ]
        _check_settings(settings, self._objective.outputs, examples.features)
        others = _BINS_SHARE + _START_SHARE + _FAULTS_SHARE * len(examples.faults)
        left = USABLE - others - self._objective.closing_share
        self._round_share = left / settings.n_estimators

    def run(self, call: PrivateCall, progress: Callable[[int], None]) -> tuple[Bins, Forest]:
        settings, objective, features = self._settings, self._objective, self._examples.features
        # The first measurement reads every column, so that the enclave refuses before it debits.
        noise = self._count_columns(call, with_faults=True) / math.sqrt(self._round_share)
        if any(isinstance(column, CountedNumber) for column in self._columns):
            self._count_columns(call, with_faults=False)
        bins, sizes = public_bins(features, self._columns, settings.max_bins, noise)
        start = objective.start(call, _START_SHARE)
        if start.total < _CERTAIN * start.deviation:
            warn(
                "Too few rows count to be told from the noise, so the trees are empty, and "
                "predict the same for every row. Check the filter and the labels, or spend a "
                "larger epsilon."
            )
            return bins, PlainForest(settings, bins.count, objective.neutral).as_forest()
        if start.total < _NOISY * noise:
            warn(
                f"About {start.total:,.0f} rows count, and the noise in each sum is that of "
                f"{noise:,.0f}, so the trees will learn little. Spend a larger epsilon, or use "
                "fewer columns and rounds."
            )

        forest, binned = PlainForest(settings, bins.count, start.base), bins.apply(features)
        schedule = ColumnSchedule(settings, len(sizes), start.total / noise)
        rounds = PrivateRounds(
            settings, self._rows, objective, forest, schedule, binned, bins, sizes, self._heaviest
        )
        try:
            while forest.rounds < settings.n_estimators:
                rounds.advance(call, self._round_share)
                progress(forest.rounds)
            if isinstance(objective, SquaredObjective):
                forest.base += objective.closing_shift(call, forest.margins(binned), start.total)
        except Error as error:
            if not forest.rounds:
                raise
            warn(
                f"The enclave stopped after {forest.rounds} of {settings.n_estimators} rounds, so "
                f"the model has fewer trees than the budget paid for. In detail: {error}"
            )
        return bins, forest.as_forest()

    def _count_columns(self, call: PrivateCall, with_faults: bool) -> float:
        """Returns the deviation that a count with the whole budget would have."""
        share = _BINS_SHARE / len(self._columns)
        wanted = {column: own for column in self._columns if (own := column.tally(share))}
        tallies = [own._replace(keys=self._rows.only(own.keys)) for own in wanted.values()]
        faults = self._examples.faults if with_faults else {}
        tallies += [Tally(rows.astype(INT32) - 1, 1, _FAULTS_SHARE) for rows in faults.values()]
        found = count_rows(call, None, tallies)
        for column, counts in zip(wanted, found, strict=False):
            column.record(counts)
        _warn_of_faults(list(faults), found[len(wanted) :])
        return found[0].deviation * math.sqrt(tallies[0].share)


def _objective_of(rows: CountedRows, classes: Classes | None, domains: FitDomains) -> Objective:
    if classes is not None:
        return LogObjective(rows, classes.count)
    assert domains.label is not None
    if max(map(abs, domains.label)) > math.sqrt(np.finfo(FLOAT32).max) / 2**20:
        raise TableError(
            f"the label's range, {domains.label[0]:g} to {domains.label[1]:g}, is too wide for "
            "float32 trees. Give a narrower one in ranges=, or scale the label"
        )
    return SquaredObjective(rows, *domains.label)


def _check_settings(settings: Settings, outputs: int, features: Features) -> None:
    if settings.subsample < 1:
        raise UnsupportedError(
            "with privacy=, each round counts every row, and fewer rows would get the same noise. "
            "Leave subsample at 1"
        )
    require(
        settings.learning_rate <= 1,
        f"with privacy=, learning_rate must be at most 1, not {settings.learning_rate}",
    )
    require(
        settings.n_estimators <= MAX_ROUNDS,
        f"with privacy=, n_estimators must be at most {MAX_ROUNDS:,}, not "
        f"{settings.n_estimators:,}. The rounds share one budget, so more of them are no better",
    )
    size, limit = enclave_bytes(settings, features, outputs), features.runtime.session.sizes.limit
    require(
        size <= limit / 2,
        f"this private fit needs an enclave of about {math.ceil(2 * size / 2**20):,} MiB, and this "
        f"one has {limit // 2**20:,}. Raise `serve --memory`, or use fewer columns, or lower "
        "n_estimators, max_depth or max_bins",
    )


def _warn_of_faults(causes: Sequence[str], found: Sequence[CellCounts]) -> None:
    for cause, (counts, deviation) in zip(causes, found, strict=True):
        if counts[0] > _CERTAIN * deviation:
            warn(f"About {counts[0]:,.0f} rows are left out, since {cause}.")
