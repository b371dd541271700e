"""Spends one call's budget on a table's marginals, and draws rows from the model that they give."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from glovebox.core.secret import Secret
from glovebox.errors import Error, TableError
from glovebox.frame.relation import Relation
from glovebox.ops.encodings import warn
from glovebox.stats.synthesis.columns import BinLimits, ModelledCategory, ModelledNumber, draw_cells
from glovebox.stats.synthesis.fitting import Marginal
from glovebox.stats.synthesis.graphical_model import Clique
from glovebox.stats.synthesis.selection import MarginalSelector, typical_share
from glovebox.training.measurements import PrivateCall
from glovebox.training.private_bins import CellBins, Tally, count_rows, divided

# Of the budget, for counting each column on its own.
_COLUMNS_SHARE = 0.22
# In standard deviations of a measured marginal.
_SMALLEST_BIN = 5
_MAX_NUMBER_BINS, _MAX_CATEGORY_BINS = 24, 512
_MAX_SURVEY_CELLS = 250_000
# Generously, what the enclave needs for each cell of the survey, and for each of its marginals.
_CELL_BYTES, _MARGINAL_BYTES = 256, 64 << 10


class Synthesizer:
    """`deviation` is that of a count with the whole budget. `total` is the row count, if public.

    Making one spends nothing, and raises TableError if the enclave is too small.
    """

    def __init__(
        self,
        rows: Relation,
        columns: Mapping[str, ModelledCategory | ModelledNumber],
        deviation: float,
        total: int | None,
        random: np.random.Generator,
    ) -> None:
        self._rows, self._deviation, self._total, self._random = rows, deviation, total, random
        self._names, self._columns = list(columns), list(columns.values())
        own_share = _COLUMNS_SHARE if len(columns) > 1 else 1
        self._shares = divided(own_share, [column.cells for column in self._columns])
        # Of a count that had all the budget that is left for the rounds.
        self._rest = deviation / math.sqrt(1 - _COLUMNS_SHARE)
        self._category_bins = self._most_category_bins()
        self._bins: list[CellBins] = []
        self._binned: list[Secret] = []
        self.has_model = False

    def deviations(self) -> dict[str, tuple[float, float]]:
        """By column: of the noise in its own counts, and about that in a chosen marginal's."""
        own = [share * c.counted_part for share, c in zip(self._shares, self._columns, strict=True)]
        paired = self._pair_deviation(self._rows.rows) if len(own) > 1 else math.nan
        return {
            name: (self._deviation / math.sqrt(share), paired)
            for name, share in zip(self._names, own, strict=True)
        }

    @property
    def total(self) -> int:
        """How many rows are measured: the public number, or else an estimate from the counts."""
        if self._total is not None:
            return self._total
        counts = [column.counts for column in self._columns if column.counts]
        weights = [1 / (len(values) * deviation**2) for values, deviation in counts]
        estimate = np.average([values.sum() for values, _ in counts], weights=weights)
        return int(np.clip(np.rint(estimate), 0, self._rows.rows))

    def learn(self, call: PrivateCall, label: str | None) -> None:
        """The first measurement reads every column. After it, any early end leaves a model."""
        self._count_columns(call)
        try:
            self._count_columns(call)
            self._start(call, label)
            self._selector.run()
        except Error as error:
            _warn_of_early_end(error)
        finally:
            if not self.has_model:
                self._start(call, label)

    def sample(self, rows: int) -> dict[str, Any]:
        drawn = self._selector.model.sample(rows, self._random)
        parts = zip(self._names, self._columns, self._bins, drawn, strict=True)
        return {
            name: column.made_up(draw_cells(bins, own, self._random), self._random)
            for name, column, bins, own in parts
        }

    def _pair_deviation(self, total: int) -> float:
        return self._rest / math.sqrt(typical_share(len(self._columns), self._rest / total))

    def _most_category_bins(self) -> int:
        """As many as keep the survey of all pairs quick, and within the enclave's memory."""
        limit, count = self._rows.runtime.session.sizes.limit, len(self._columns)
        room = (limit / 2 - _MARGINAL_BYTES * math.comb(count, 2)) / _CELL_BYTES
        for most in range(_MAX_CATEGORY_BINS, 1, -1):
            sizes = [
                min(most, c.cells if isinstance(c, ModelledCategory) else _MAX_NUMBER_BINS) + 1
                for c in self._columns
            ]
            if (sum(sizes) ** 2 - sum(np.square(sizes))) / 2 <= min(room, _MAX_SURVEY_CELLS):
                return most
        raise TableError(
            f"the enclave has too little memory to count all pairs of {count} columns. Drop some "
            "columns, or raise `serve --memory`"
        )

    def _count_columns(self, call: PrivateCall) -> None:
        wanted = [c.tallies(share) for c, share in zip(self._columns, self._shares, strict=True)]
        if any(wanted):
            found = iter(count_rows(call, self._rows.mask, list(itertools.chain(*wanted))))
            for column, tallies in zip(self._columns, wanted, strict=True):
                if tallies:
                    column.record([next(found) for _ in tallies])

    def _start(self, call: PrivateCall, label: str | None) -> None:
        """Bin the columns, and make a model in which they are independent."""
        total = max(1, self.total)
        deviation = self._pair_deviation(total)
        # Finer bins lose less of a number's relations, but add noise.
        wanted = round(1.2 * math.cbrt(total / deviation))
        numbers = min(max(2, wanted), _MAX_NUMBER_BINS, self._category_bins)
        limits = BinLimits(numbers, self._category_bins, _SMALLEST_BIN * deviation)
        known, self._bins, self._binned = [], [], []
        for place, column in enumerate(self._columns):
            assert column.counts is not None
            self._bins.append(bins := column.bins(limits))
            self._binned.append(column.binned(bins))
            variance = (column.counts.deviation / total) ** 2 * len(bins.of_cell) / len(bins)
            known.append(Marginal((place,), bins.shares, variance))
        self._selector = MarginalSelector(
            known,
            None if label is None else self._names.index(label),
            lambda cliques, share: self._marginals(call, cliques, share, total),
            self._rest / total,
            self._random,
        )
        self.has_model = True

    def _marginals(
        self, call: PrivateCall, cliques: Sequence[Clique], share: float, total: int
    ) -> list[Marginal]:
        shapes = [[len(self._bins[column]) for column in clique] for clique in cliques]
        sizes, tallies = list(map(math.prod, shapes)), []
        shares = divided(share * (1 - _COLUMNS_SHARE), sizes)
        for (first, *others), size, own in zip(cliques, sizes, shares, strict=True):
            keys = self._binned[first]
            for column in others:
                keys = keys * len(self._bins[column]) + self._binned[column]
            tallies.append(Tally(keys, size, own))
        found = zip(cliques, shapes, count_rows(call, self._rows.mask, tallies), strict=True)
        return [
            Marginal(clique, values.reshape(shape) / total, (deviation / total) ** 2)
            for clique, shape, (values, deviation) in found
        ]


def _warn_of_early_end(error: Error) -> None:
    warn(
        "The enclave stopped before all marginals were measured, so these rows keep fewer of the "
        f"relations between columns than the budget paid for. In detail: {error}"
    )
