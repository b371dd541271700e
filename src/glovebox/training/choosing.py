"""Early stopping and learning rate decay as arithmetic on Secrets, for any framework.

A round is an epoch, or a round of boosting. Each rule maps its progress so far and a round's figure
to new progress by selects, so the host sends the same requests whatever the rule decides.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from glovebox.core.secret import Secret, as_secret, constant
from glovebox.ops.elementwise import maximum
from glovebox.ops.select import astype, where


@dataclass(frozen=True)
class Objective:
    """Which way a figure should go, and by more than how much for that to count."""

    maximize: bool = False
    min_delta: float = 0.0

    def improves(self, figure: Secret, reference: Secret | float | None) -> Secret:
        """Compared in float32. Any figure improves on None. Otherwise NaN on either side is no."""
        if reference is None:
            return constant(True)
        sign = 1.0 if self.maximize else -1.0
        reduced = astype(sign * astype(figure, np.float64) - self.min_delta, np.float32)
        better: Secret = reduced > sign * astype(as_secret(reference), np.float32)
        return better


class PatienceProgress(NamedTuple):
    best: Secret
    best_round: Secret
    # Rounds since the last one that beat both the best figure and the baseline.
    wait: Secret
    # Whether the latest round was the best so far, and whether it should be the last.
    improved: Secret
    stop: Secret


@dataclass(frozen=True)
class Patience:
    """Stops after `patience` rounds without a figure that beats the best and the `baseline`."""

    objective: Objective
    patience: float
    baseline: float | None = None

    def update(self, old: PatienceProgress | None, round: int, figure: Secret) -> PatienceProgress:
        improved = self.objective.improves(figure, old.best if old else None)
        counts = improved & self.objective.improves(figure, self.baseline)
        wait = where(counts, _count(0), old.wait + 1 if old else _count(1))
        return PatienceProgress(
            best=where(improved, figure, old.best) if old else figure,
            best_round=where(improved, _count(round), old.best_round) if old else _count(round),
            wait=wait,
            improved=improved,
            stop=~improved & (wait >= self.patience),
        )


class PlateauProgress(NamedTuple):
    best: Secret
    wait: Secret
    # Rounds that are still to pass before a lack of improvement counts again.
    cooldown: Secret


@dataclass(frozen=True)
class Plateau:
    """Multiplies learning rates by `factor` after `patience` rounds without improvement."""

    objective: Objective
    patience: float
    factor: float
    cooldown: int = 0
    min_rate: float = 0.0

    def update(
        self, old: PlateauProgress | None, figure: Secret, rates: list[Secret]
    ) -> tuple[PlateauProgress, list[Secret]]:
        """The new progress, and the rates for the next round."""
        if old is None:
            return PlateauProgress(figure, _count(0), _count(0)), rates
        improved = self.objective.improves(figure, old.best)
        cooldown = maximum(old.cooldown - 1, 0)
        stalled = ~improved & (cooldown == 0)
        # A cooldown starts with a wait of 0, which therefore stays 0 until it is over.
        wait = where(stalled, old.wait + 1, 0)
        due, reduced, new_rates = stalled & (wait >= self.patience), constant(False), []
        for rate in rates:
            falls = due & (rate > np.float32(self.min_rate))
            lower = maximum(astype(rate, np.float64) * self.factor, self.min_rate)
            new_rates.append(where(falls, astype(lower, rate.dtype), rate))
            reduced = reduced | falls
        progress = PlateauProgress(
            best=where(improved, figure, old.best),
            wait=where(reduced, 0, wait),
            cooldown=where(reduced, _count(self.cooldown), cooldown),
        )
        return progress, new_rates


def _count(number: int) -> Secret:
    return constant(np.int64(number))
