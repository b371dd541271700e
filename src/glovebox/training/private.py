"""The host's end of a private run. The enclave checks all of this again, and trusts none of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from glovebox.client.session import Handle, Session
from glovebox.core.lower import encode, lower
from glovebox.core.secret import Secret, type_of
from glovebox.core.types import require
from glovebox.errors import ShapeError
from glovebox.rows.one_row import OneRow
from glovebox.rows.row_rules import as_array
from glovebox.training.loop import steps_per_round_trip
from glovebox.wire.requests import PrivateRequest, PrivateStepsRequest


class ParameterError(ShapeError):
    """A privacy parameter is out of range. Callers catch it as a ShapeError or a ValueError."""


@dataclass(frozen=True)
class Privacy:
    """What one call may spend. Only training needs `clip_norm`, for each row's gradient."""

    epsilon: float
    delta: float
    clip_norm: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name == "clip_norm" and value is None:
                continue
            is_number = isinstance(value, Real) and not isinstance(value, bool)
            if not is_number:
                raise ParameterError(f"{name} must be a plain number, not {type(value).__name__}")
            if name != "delta" and not 0 < value < math.inf:
                raise ParameterError(f"{name} must be above 0 and finite, not {value}")
        if not 0 < self.delta < 1:
            raise ParameterError(
                f"delta must be above 0, since the noise is Gaussian, and below 1, not "
                f"{self.delta}. Choose one far below 1 / the row count, such as 1e-6"
            )


def require_clip_norm(privacy: Privacy) -> None:
    require(
        privacy.clip_norm is not None,
        "private training clips each row's gradient, so it needs a clip_norm, as in "
        f"gb.Privacy({privacy.epsilon:g}, {privacy.delta:g}, clip_norm=1.0). Nothing was spent",
    )


class PrivateRun:
    """Making one spends all of `privacy`. It then takes `steps` steps, over any number of calls.

    `states` pairs each placeholder with its next value, which may depend on no row. `gradients`
    pairs a placeholder for each noisy mean with the row's gradient. `metrics` are added up over
    the rows without noise, and keep the table's label. Before it debits, the enclave reserves the
    run's memory, and `spare` bytes for what the caller computes between its steps.
    """

    def __init__(
        self,
        session: Session,
        row: OneRow,
        states: Sequence[tuple[Secret, Secret]],
        gradients: Sequence[tuple[Secret, Secret]],
        metrics: Sequence[Secret],
        initial: Sequence[Handle],
        privacy: Privacy,
        rate: float,
        steps: int,
        spare: int = 0,
    ) -> None:
        require_clip_norm(privacy)
        pairs = [*states, *gradients]
        first = [*(old for old, _ in pairs), *row.inputs]
        program, sources = lower([*(new for _, new in pairs), *metrics], first)
        self._session, self._handle = session, Handle(session)
        self._types = [type_of(y) for y in (*(new for _, new in states), *metrics)]
        self.steps_per_round_trip = steps_per_round_trip(program, rate * row.rows / 4)
        request = PrivateRequest(
            id=self._handle.id,
            define=encode(program),
            states=len(states),
            gradients=len(gradients),
            columns=[handle.id for handle in row.columns],
            rows=np.ascontiguousarray(as_array(row.table.rows)),
            state=[handle.id for handle in initial],
            constants=[s.id if isinstance(s, Handle) else s for s in sources[len(first) :]],
            epsilon=shortest_decimal(privacy.epsilon),
            delta=shortest_decimal(privacy.delta),
            clip_norm=shortest_decimal(privacy.clip_norm),
            rate=float(rate),
            steps=int(steps),
            spare=spare,
        )
        # The noise multiplier: the noise's standard deviation over the clipping norm.
        self.noise = session.call(request).noise

    def advance(self, steps: int, state: Sequence[Handle]) -> tuple[list[Handle], list[Handle]]:
        """The state after so many steps, and each metric's sum over their rows."""
        kept = [Handle(self._session, type) for type in self._types]
        old, new = [handle.id for handle in state], [handle.id for handle in kept]
        reply = self._session.call(PrivateStepsRequest(self._handle.id, steps, old, new))
        for handle, free in zip(kept, reply.free, strict=True):
            handle.free = free
        return kept[: len(state)], kept[len(state) :]

    def close(self) -> None:
        """Give the run's memory back, though a traceback may still refer to this object."""
        del self._handle


def shortest_decimal(number: Any) -> float:
    """Widened as it is, a float32's 0.1 would be a little more than a budget of 0.1."""
    return float(str(number)) if isinstance(number, np.floating) else float(number)
