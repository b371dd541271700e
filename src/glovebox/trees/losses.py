"""What boosting minimises. All values here are floats, and targets are [rows].

A row's prediction follows from a `base` [outputs] plus its `margins` [rows, outputs]. The two are
kept apart, as float32 would lose small leaves beside a large base, and boosting would repeat them.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from glovebox.core.secret import Secret, constant
from glovebox.core.types import FLOAT32
from glovebox.nn.activations import log_softmax, sigmoid, softmax, softplus
from glovebox.ops.elementwise import clip, log, maximum, square
from glovebox.ops.select import where

# A class that no row has starts at this probability, so that its margin is finite.
_LEAST_SHARE = 1e-7
# A row that the model is sure of still counts as a row, and a leaf of such rows stays finite.
_LEAST_HESSIAN = 1e-16


class Loss(Protocol):
    @property
    def outputs(self) -> int: ...

    def wanted(self, targets: Secret) -> Secret:
        """[rows, outputs]: the prediction that would make each row's loss least."""

    def base(self, means: Secret) -> Secret:
        """The best base, from the means of `wanted`. Those are NaN without rows."""

    def derivatives(self, base: Secret, margins: Secret, targets: Secret) -> tuple[Secret, Secret]:
        """The gradients and the hessians, which broadcast to the margins' shape."""

    def values(self, base: Secret, margins: Secret, targets: Secret) -> Secret:
        """[rows]: each row's loss."""


@dataclass(frozen=True)
class SquaredLoss:
    """The derivatives are those of half of it, as in XGBoost and LightGBM."""

    outputs: int = 1

    def wanted(self, targets: Secret) -> Secret:
        return targets[:, None]

    def base(self, means: Secret) -> Secret:
        return where(means == means, means, 0)

    def derivatives(self, base: Secret, margins: Secret, targets: Secret) -> tuple[Secret, Secret]:
        return base - self.wanted(targets) + margins, constant(1, FLOAT32)

    def values(self, base: Secret, margins: Secret, targets: Secret) -> Secret:
        return square(base - targets + margins[:, 0])


@dataclass(frozen=True)
class LogisticLoss:
    """For two classes. The margin is the log-odds of the second."""

    outputs: int = 1

    def wanted(self, targets: Secret) -> Secret:
        return targets[:, None]

    def base(self, means: Secret) -> Secret:
        share = clip(where(means == means, means, 0.5), _LEAST_SHARE, 1 - _LEAST_SHARE)
        return log(share / (1 - share))

    def derivatives(self, base: Secret, margins: Secret, targets: Secret) -> tuple[Secret, Secret]:
        # The chance of the wrong class keeps its digits, where 1 minus the other would not.
        sign = 1 - 2 * self.wanted(targets)
        wrong = sigmoid(sign * (base + margins))
        return sign * wrong, maximum(wrong * (1 - wrong), _LEAST_HESSIAN)

    def values(self, base: Secret, margins: Secret, targets: Secret) -> Secret:
        return softplus((1 - 2 * targets) * (base + margins[:, 0]))


@dataclass(frozen=True)
class SoftmaxLoss:
    """For more classes, with a margin for each."""

    outputs: int

    def wanted(self, targets: Secret) -> Secret:
        return self._hits(targets).astype(FLOAT32)

    def base(self, means: Secret) -> Secret:
        return log(maximum(where(means == means, means, 1 / self.outputs), _LEAST_SHARE))

    def derivatives(self, base: Secret, margins: Secret, targets: Secret) -> tuple[Secret, Secret]:
        chances = softmax(base + margins)
        # Friedman's factor: one margin is redundant, so the diagonal alone would step too far.
        hessians = self.outputs / (self.outputs - 1) * chances * (1 - chances)
        return chances - self.wanted(targets), maximum(hessians, _LEAST_HESSIAN)

    def values(self, base: Secret, margins: Secret, targets: Secret) -> Secret:
        losses: Secret = where(self._hits(targets), -log_softmax(base + margins), 0).sum(1)
        return losses

    def _hits(self, targets: Secret) -> Secret:
        hits: Secret = targets[:, None] == np.arange(self.outputs, dtype=FLOAT32)
        return hits


def loss_for(classes: int | None) -> Loss:
    """A regressor has no classes."""
    if classes is None:
        return SquaredLoss()
    return LogisticLoss() if classes <= 2 else SoftmaxLoss(classes)
