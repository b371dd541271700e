"""What one row adds to a private fit's sums, for each loss, and how large that can be.

Weights are scaled to at most 1 here. No row passes the stated norms, so the enclave's clipping
changes nothing, and the noise is as small as the terms allow.
"""

import math
from typing import NamedTuple

import numpy as np

from glovebox.core.secret import Secret, constant
from glovebox.core.types import FLOAT32, FLOAT64, INT32, Array
from glovebox.nn.activations import sigmoid, softmax
from glovebox.ops.elementwise import clip, isnan
from glovebox.ops.select import where
from glovebox.ops.shape import broadcast_to
from glovebox.rows.records import plain
from glovebox.training.measurements import KeyedSum, Noisy, PrivateCall
from glovebox.trees.inputs import Examples

# The weight of a row whose residual is cut off, in the count of such rows.
_CUT_WEIGHT = 0.3
# The bound on residuals moves until so many deviations of a round's noise are cut off, in rows.
_CUT_ROWS = 4
# A mean residual is told from noise if it is above so many deviations.
_CLEAR = 2


class CountedRows:
    """The rows that count. `targets` and `weights` are float32 [rows, 1], the latter in [0, 1]."""

    def __init__(self, examples: Examples, heaviest: float) -> None:
        self._counts, self.targets = ~isnan(examples.targets), examples.targets[:, None]
        # The labels may be plain, and every measurement must read the sealed table.
        for part in examples.features.parts:
            cell = plain(part).reshape(len(part), -1)[:, 0]
            self._counts &= (cell >= 0) | ~(cell >= 0)
        if examples.weights is None:
            self.weights = broadcast_to(np.float32(1), self.targets.shape)
        else:
            self.weights = clip(examples.weights / heaviest, 0, 1)[:, None]

    def only(self, keys: Secret | int) -> Secret:
        """The keys, and one that is out of range for each row that does not count."""
        return where(self._counts, keys, constant(-1, INT32)).astype(INT32)

    def sum(self, values: Secret, keys: Secret | int = 0, size: int = 1) -> KeyedSum:
        return KeyedSum(values * self.weights, self.only(keys), size)


class BaseScore(NamedTuple):
    """The best constant margins, and the rows' total weight with the deviation of its noise."""

    base: Array
    total: float
    deviation: float


class RowTerms(NamedTuple):
    """Each is [rows, outputs]. `extra` is summed over all rows, for the objective's `record`."""

    residuals: Secret
    hessians: Secret
    extra: Secret | None = None


class LogObjective:
    """The log loss. A hessian is largest where a residual is not, so it needs no more noise."""

    # Of the margins, for a step of 1, and the longest step.
    unit, longest = 1.0, 3.0
    dispersion, extra_norm, closing_share = 0.3, 0.0, 0.0

    def __init__(self, rows: CountedRows, classes: int) -> None:
        self._rows, self._classes = rows, classes
        self.outputs = 1 if classes == 2 else classes
        # The hessians' weights are about the largest for which these norms hold.
        self.hessian_weight, self.norm = (3.3, 1.0) if classes == 2 else (2.0, math.sqrt(2))
        # Each class takes its step as if the others stood still, which overshoots.
        self.damping = 1.0 if classes == 2 else (classes - 1) / classes
        self.neutral = np.zeros(self.outputs)

    def start(self, call: PrivateCall, share: float) -> BaseScore:
        numbers = self._rows.targets[:, 0].astype(INT32)
        ones = constant(1, FLOAT32)
        (found,) = call.measure([self._rows.sum(ones, numbers, self._classes)], share)
        logs = np.log(np.maximum(found.values[:, 0], found.deviation))
        base = np.diff(logs) if self.outputs == 1 else logs - logs.mean()
        return BaseScore(base, found.values.sum(), found.deviation * math.sqrt(self._classes))

    def terms(self, margins: Secret) -> RowTerms:
        chances = sigmoid(margins) if self.outputs == 1 else softmax(margins)
        classes = np.arange(self._classes, dtype=FLOAT32)[-self.outputs :]
        return RowTerms((self._rows.targets == classes) - chances, chances * (1 - chances))


class SquaredObjective:
    """The squared error. Residuals are cut off at `unit`, which follows their tail as they shrink.

    So the noise is scaled to the errors that the model makes, and not to the label's whole range.
    """

    outputs, longest, damping = 1, 1.0, 1.0
    hessian_weight, norm = 0.35, math.hypot(1, 0.35)
    dispersion, extra_norm, closing_share = 0.03, _CUT_WEIGHT, 0.02

    def __init__(self, rows: CountedRows, low: float, high: float) -> None:
        self._rows, self._low, self._high = rows, low, high
        self._labels = clip(rows.targets, low, high)
        self._width = high - low or 1.0
        self.neutral = np.array([low / 2 + high / 2])
        self.unit, self._rounds = self._width / 2, 0

    def start(self, call: PrivateCall, share: float) -> BaseScore:
        centred = (self._labels.astype(FLOAT64) - self.neutral[0]) / (self._width / 2)
        sums = [self._rows.sum(centred), self._rows.sum(constant(1, FLOAT32))]
        labels, weights = call.measure(sums, share, math.sqrt(2))
        total = weights.values.item()
        mean = np.clip(labels.values.item() / max(total, weights.deviation), -1, 1)
        return BaseScore(self.neutral + mean * self._width / 2, total, weights.deviation)

    def terms(self, margins: Secret) -> RowTerms:
        residuals = (self._labels - margins) / constant([self.unit], FLOAT32)
        is_cut = (abs(residuals) > 1).astype(FLOAT32)
        ones = broadcast_to(np.float32(1), residuals.shape)
        return RowTerms(clip(residuals, -1, 1), ones, is_cut * _CUT_WEIGHT)

    def record(self, extra: Noisy) -> None:
        """Move the bound, in ever smaller steps, by the noisy count of the rows that passed it."""
        self._rounds += 1
        excess = extra.values.item() / (_CUT_WEIGHT * _CUT_ROWS * extra.deviation) - 1
        self.unit *= math.exp(np.clip(excess, -1.5, 1.5) * 0.6 / math.sqrt(self._rounds))
        self.unit = min(self.unit, self._width)

    def closing_shift(self, call: PrivateCall, margins: Secret, total: float) -> float:
        """What cutting off has left in the mean residual, as it does where labels are skewed."""
        residuals = clip((self._labels - margins) / self._width, -1, 1)
        (found,) = call.measure([self._rows.sum(residuals)], self.closing_share)
        left, noise = found.values.item(), _CLEAR * found.deviation
        return float(left * (1 - noise**2 / max(left**2, noise**2)) / total * self._width)


Objective = LogObjective | SquaredObjective
