"""Which columns each round of a private fit measures."""

import math
from collections.abc import Collection

import numpy as np

from glovebox.trees.settings import Settings

# The survey, in which every column is measured once, takes at most this part of the rounds.
_SURVEY = 0.25
# A round compares one column for so much clarity, since each adds to the noise of all.
_CLARITY_PER_COLUMN, _MOST_COMPARED = 2000, 4
# The part of the turns that all columns share evenly, whatever they have gained.
_EVEN = 0.3
# How much of a column's earlier gains is remembered at its next turn.
_MEMORY = 0.7
# In turns. It varies the order, so that each column meets stems of many others.
_JITTER = 1.5


class ColumnSchedule:
    """After the survey, columns take turns, and those that have gained more get more of them.

    `clarity` is the number of rows over the deviation of a round's noise.
    """

    def __init__(self, settings: Settings, columns: int, clarity: float) -> None:
        self._random = np.random.default_rng(settings.random_state)
        most = math.ceil(settings.colsample_bytree * columns)
        compared = int(np.clip(clarity / _CLARITY_PER_COLUMN, 1, _MOST_COMPARED))
        surveyed = math.ceil(columns / (_SURVEY * settings.n_estimators))
        self._compared, self._surveyed = min(most, compared), min(most, max(compared, surveyed))
        self._unseen: list[int] = self._random.permutation(columns).tolist()
        self._gains, self._turns_due = np.zeros((2, columns))

    @property
    def is_surveying(self) -> bool:
        return bool(self._unseen)

    def next_columns(self, used: Collection[int]) -> list[int]:
        """At least one column must not be `used`."""
        if self._unseen:
            chosen, self._unseen = self._unseen[: self._surveyed], self._unseen[self._surveyed :]
            return chosen
        claims = np.sqrt(self._gains) + np.finfo(float).tiny
        self._turns_due += (1 - _EVEN) * claims / claims.sum() + _EVEN / len(claims)
        order = np.argsort(-self._turns_due - _JITTER * self._random.random(len(claims)))
        chosen = [column for column in order.tolist() if column not in used][: self._compared]
        self._turns_due[chosen] -= 1 / len(chosen)
        return chosen

    def record(self, column: int, gain: float) -> None:
        self._gains[column] = _MEMORY * self._gains[column] + gain
