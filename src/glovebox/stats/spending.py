"""Divides one call's budget among its estimators, and takes their measurements in rounds."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from glovebox.core.types import Array
from glovebox.frame.budget import budget_of
from glovebox.frame.relation import Relation
from glovebox.stats.intervals import Gaussian
from glovebox.training.measurements import KeyedSum, Noisy, PrivateCall, deviation
from glovebox.training.private import Privacy

# A scale with so few bits keeps the enclave's float32 sums of small whole numbers exact.
_SCALE_BITS = 12
# Rounding must not carry the sum of the shares past 1.
_USABLE = 1 - 1e-9


class SumPlan(NamedTuple):
    """One sum of a measurement. No row adds more than `norm` to it, in the L2 norm.

    `typical` is what it would be if the rows were spread evenly. A part `is_free` if other parts
    have paid for its `share`, and no row adds both to it and to them.
    """

    sum: KeyedSum
    share: float
    typical: Array
    norm: float = 1.0
    is_free: bool = False


class Predicted(Noisy):
    """A dry run's answer: a part's typical sums, and the noise that they would get."""


class Estimator(Protocol):
    @property
    def weight(self) -> float:
        """Its claim on the budget. Shares in proportion to it give the least squared error."""

    def parts(self, share_per_weight: float) -> list[SumPlan]:
        """What to measure in the next round, or nothing once it is done."""

    def record(self, found: Sequence[Noisy]) -> None:
        """Take the noisy sums of those parts."""


class OneRound:
    """The base of the estimators that are done once they have `measured` one sum."""

    measured: Gaussian | None = None

    @property
    def found(self) -> Gaussian:
        assert self.measured is not None
        return self.measured


class Spending:
    """One call on `rows`. A dry run spends nothing, and answers with each part's typical sums."""

    def __init__(self, rows: Relation, privacy: Privacy, dry_run: bool) -> None:
        self._runtime, self._privacy, self.dry_run = rows.runtime, privacy, dry_run
        budget = budget_of(rows)
        # The noise in a sum of norm 1 that had the whole budget.
        self.deviation = deviation(privacy, 1, 1, budget.max_rows)
        # How many rows are measured, dropped ones included. Under a cap on a person's rows, that
        # is secret.
        self.total = rows.rows if budget.person is None else None

    def run(self, estimators: Sequence[Estimator]) -> None:
        if self.dry_run:
            return run_rounds(estimators, self._predicted)
        with PrivateCall(self._runtime, self._privacy) as call:
            run_rounds(estimators, lambda parts: _measured(call, parts))

    def _predicted(self, parts: Sequence[SumPlan]) -> list[Noisy]:
        return [Predicted(p.typical, self.deviation * p.norm / math.sqrt(p.share)) for p in parts]


def run_rounds(
    estimators: Sequence[Estimator], measure: Callable[[Sequence[SumPlan]], list[Noisy]]
) -> None:
    """Each round is one pass over the rows, for all the estimators that are not yet done."""
    share_per_weight = _USABLE / (sum(one.weight for one in estimators) or 1)
    while any(wanted := [one.parts(share_per_weight) for one in estimators]):
        found = iter(measure([part for parts in wanted for part in parts]))
        for one, parts in zip(estimators, wanted, strict=True):
            if parts:
                one.record([next(found) for _ in parts])


def _measured(call: PrivateCall, parts: Sequence[SumPlan]) -> list[Noisy]:
    """The parts are scaled so that a row's whole vector has norm 1 at most, and is not clipped."""
    share = sum(part.share for part in parts if not part.is_free)
    scales = [
        rounded_down(math.sqrt(part.share / share) / part.norm, _SCALE_BITS) for part in parts
    ]
    pairs = zip(parts, scales, strict=True)
    sums = [part.sum._replace(values=part.sum.values * scale) for part, scale in pairs]
    return [
        Noisy(noisy.values / scale, noisy.deviation / scale)
        for noisy, scale in zip(call.measure(sums, share), scales, strict=True)
    ]


def rounded_down(number: float, bits: int) -> float:
    """To so many significant bits."""
    fraction, exponent = math.frexp(number)
    return math.ldexp(math.floor(fraction * 2**bits), exponent - bits)
