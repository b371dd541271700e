"""An estimator's parameters, checked. Everything here is public."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from glovebox.core.types import require

MAX_DEPTH = 12
MAX_BINS = 256
MAX_ROUNDS = 100_000


@dataclass(frozen=True)
class Settings:
    """docs/trees.md describes each. Making one raises ShapeError for a value out of its range."""

    n_estimators: int = 100
    max_depth: int = 6
    learning_rate: float = 0.1
    # For each column, with the bin for gaps.
    max_bins: int = 64
    reg_lambda: float = 1.0
    reg_alpha: float = 0.0
    gamma: float = 0.0
    min_child_weight: float = 1.0
    subsample: float = 1.0
    colsample_bytree: float = 1.0
    random_state: int | None = None

    def __post_init__(self) -> None:
        require_whole("n_estimators", self.n_estimators, 1, MAX_ROUNDS)
        require_whole("max_depth", self.max_depth, 1, MAX_DEPTH)
        require_whole("max_bins", self.max_bins, 3, MAX_BINS)
        if self.random_state is not None:
            require_whole("random_state", self.random_state, 0, 2**32 - 1)
        for name in ("reg_lambda", "reg_alpha", "gamma", "min_child_weight"):
            value = _number(name, getattr(self, name))
            require(value >= 0, f"{name} must be 0 or more, not {value}")
        rate = _number("learning_rate", self.learning_rate)
        require(rate > 0, f"learning_rate must be above 0, not {rate}")
        for name in ("subsample", "colsample_bytree"):
            value = _number(name, getattr(self, name))
            require(0 < value <= 1, f"{name} must be above 0 and at most 1, not {value}")
        # NumPy's numbers, as a grid search gives, would overflow or fail to go into a request.
        for name, given in list(vars(self).items()):
            if given is not None:
                plain = int(given) if isinstance(given, Integral) else float(given)
                object.__setattr__(self, name, plain)


def require_whole(name: str, value: object, low: int, high: int) -> None:
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    require(
        is_whole and low <= int(value) <= high,  # type: ignore[call-overload]
        f"{name} must be a whole number from {low:,} to {high:,}, not {value!r}",
    )


def _number(name: str, value: object) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    require(is_number, f"{name} must be a plain, finite number, not {value!r}")
    return float(value)  # type: ignore[arg-type]
