"""Rows in public groups, and the noisy count of each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from glovebox.core.secret import Secret
from glovebox.core.types import FLOAT32, INT32
from glovebox.errors import TableError
from glovebox.frame.domains import MAX_LEVELS, NO_LEVEL, Levels
from glovebox.ops.select import where
from glovebox.ops.shape import broadcast_to
from glovebox.stats.intervals import Gaussian
from glovebox.stats.spending import OneRound, SumPlan
from glovebox.training.measurements import KeyedSum, Noisy

# With more slots than this, centring a row's one-hot vector saves under 3% of the error.
_MOST_CENTRED = 16


@dataclass(frozen=True, eq=False)
class Groups:
    """Each row's group, from 0 to `size`, or NO_LEVEL. If `complete`, every row is in one."""

    codes: Secret
    size: int
    complete: bool

    @classmethod
    def of(cls, keys: Sequence[Levels]) -> "Groups":
        """Every combination of the keys' labels, with the last key changing fastest."""
        size = math.prod(len(key.labels) for key in keys)
        if size > MAX_LEVELS:
            raise TableError(
                f"these keys make {size:,} groups, and the limit is {MAX_LEVELS:,}. Use fewer "
                "keys, or list fewer values in categories="
            )
        codes = keys[0].codes
        for key in keys[1:]:
            is_labelled = (codes >= 0) & (key.codes >= 0)
            codes = where(is_labelled, codes * len(key.labels) + key.codes, NO_LEVEL)
        return cls(codes, size, all(key.complete for key in keys))

    def only(self, kept: Secret | None) -> "Groups":
        if kept is None:
            return self
        return replace(self, codes=where(kept, self.codes, NO_LEVEL), complete=False)


def with_gap_level(key: Levels) -> Levels:
    """With a last label, NaN, for the rows that have none."""
    if key.complete:
        return key
    codes = where(key.codes >= 0, key.codes, len(key.labels))
    return Levels(codes, [*key.labels, np.nan], complete=True)


def counting(codes: Secret, size: int) -> KeyedSum:
    return KeyedSum(broadcast_to(np.float32(1), codes.shape), codes, size)


class GroupCounts(OneRound):
    """The rows in each group. `importance` weighs its squared error against those of others.

    If the `total` of all rows is public, those in no group get a slot too. The slots must then add
    up to the total, so a row's one-hot vector can be centred, and the noise in their sum removed.
    """

    def __init__(self, groups: Groups, total: int | None, importance: float = 0) -> None:
        self._groups, self._total, self.importance = groups, total, importance
        self._slots = groups.size + (total is not None and not groups.complete)
        self._is_centred = total is not None and self._slots <= _MOST_CENTRED
        if total is not None and self._slots == 1:
            self.measured = Gaussian(np.array([float(total)]), 0)

    @property
    def weight(self) -> float:
        is_public = self._total is not None and self._slots == 1
        return 0 if is_public else math.sqrt(self.importance)

    @property
    def summed_variance(self) -> float:
        """Of all its counts, in units of a plain count's with the same share."""
        kept = 1 if self._total is None else 1 - 1 / self._slots
        return self._groups.size * kept * (kept if self._is_centred else 1)

    def parts(self, share_per_weight: float) -> list[SumPlan]:
        if self.measured is not None:
            return []
        groups, slots, share = self._groups, self._slots, share_per_weight * self.weight
        codes, typical = groups.codes, np.zeros(slots)
        typical[: groups.size] = len(codes) / groups.size
        if slots > groups.size:
            codes = where(codes >= 0, codes, groups.size)
        if not self._is_centred:
            return [SumPlan(counting(codes, slots), share, typical)]
        is_own = codes[:, None] == np.arange(slots, dtype=INT32)
        centred = KeyedSum(is_own.astype(FLOAT32) * slots - 1)
        return [
            SumPlan(centred, share, typical * slots - len(codes), math.sqrt(slots * (slots - 1)))
        ]

    def record(self, found: Sequence[Noisy]) -> None:
        (noisy,), slots = found, self._slots
        scale = slots if self._is_centred else 1
        counts, variance = noisy.values.ravel() / scale, (noisy.deviation / scale) ** 2
        if self._total is None:
            self.measured = Gaussian(counts, variance)
        else:
            counts = (counts - counts.mean() + self._total / slots)[: self._groups.size]
            self.measured = Gaussian(counts, variance - variance / slots, -variance / slots)
