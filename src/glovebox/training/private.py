"""The host's end of a private run. The enclave checks all of this again, and trusts none of it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from glovebox.client.runtime import Runtime, is_streamed
from glovebox.client.session import Handle, Session, Sizes
from glovebox.core import program as programs
from glovebox.core.lower import lower
from glovebox.core.secret import Secret, constant, node_of, placeholder, type_of
from glovebox.core.types import INT64, TensorType, require
from glovebox.errors import PolicyError, UnsupportedError
from glovebox.ops.index import gather
from glovebox.rows.row_rules import as_array
from glovebox.rows.rowwise import RowWise
from glovebox.training.loop import steps_per_crossing
from glovebox.wire.codec import NoRoomError


@dataclass(frozen=True)
class Privacy:
    """What one call of `fit` may spend. Each row's gradient is cut down to `clip_norm`."""

    epsilon: float
    delta: float
    clip_norm: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_number = isinstance(value, Real) and not isinstance(value, bool)
            require(is_number, f"{name} must be a plain number, not {type(value).__name__}")
            require(0 < value < math.inf, f"{name} must be above 0 and finite, not {value}")
        require(self.delta < 1, "delta must be below 1, and should be far below 1 / the row count")


class OneRow:
    """`values` are Secrets for one row, as functions of the placeholders in `inputs`."""

    def __init__(self, runtime: Runtime, secrets: Sequence[Secret]) -> None:
        plan = RowWise(secrets, through_computed=True)
        try:
            self.table = plan.of_one_table()
        except UnsupportedError as error:
            raise PolicyError(f"a private run takes one row at a time, but {error}") from None
        self.rows, place = plan.rows, placeholder(TensorType((1,), INT64))
        self.inputs, leaves = [place], []
        for (value, selection), column in zip(plan.leaves, self.table.columns, strict=True):
            if column is None:
                own = gather(constant(as_array(selection.rows)), place)
                leaves.append(gather(_evaluated(runtime, value), own))
            else:
                type = self.table.source.type(column, 1)
                leaves.append(placeholder(type, node_of(value).op.categories))
                self.inputs.append(leaves[-1])
        self.values = plan.record(1, leaves, [_evaluated(runtime, value) for value in plan.shared])

    @functools.cached_property
    def columns(self) -> list[Handle]:
        """The whole columns in the enclave."""
        try:
            found: list[Handle] = self.table.source.resident(
                [column for column in self.table.columns if column is not None]
            )
        except NoRoomError as error:
            raise NoRoomError(
                "a private run needs its columns whole in the enclave, as the host would see which "
                f"rows it fetched. Use fewer columns, or raise `serve --memory`. In detail: {error}"
            ) from None
        return found


def private_bytes(plan: RowWise, sizes: Sizes) -> int:
    """About what a private run on `plan` takes beside its model: whole columns, and batches."""
    leaves = [node_of(leaf.value) for leaf in plan.leaves]
    missing = sum(node.type.nbytes for node in leaves if is_streamed(node))
    return (
        missing
        + min(2 * sizes.piece, missing)
        + min(sizes.resident, 4 * plan.rows * plan.row_bytes)
    )


def _evaluated(runtime: Runtime, value: Secret) -> Secret:
    """A framework's tensor cannot stand in a program."""
    return runtime.stored(*runtime.handles([value])) if node_of(value).foreign else value


class PrivateRun:
    """Making one spends all of `privacy`. It then takes `steps` steps, over any number of calls.

    `states` pairs each placeholder with its next value, which may depend on no row. `gradients`
    pairs a placeholder for each noisy mean with the row's gradient. The enclave reserves the run's
    memory before it debits, and `spare` bytes for what the caller computes between its steps.
    """

    def __init__(
        self,
        session: Session,
        row: OneRow,
        states: Sequence[tuple[Secret, Secret]],
        gradients: Sequence[tuple[Secret, Secret]],
        figures: Sequence[Secret],
        initial: Sequence[Handle],
        privacy: Privacy,
        rate: float,
        steps: int,
        spare: int = 0,
    ) -> None:
        pairs = [*states, *gradients]
        first = [*(old for old, _ in pairs), *row.inputs]
        program, sources = lower([*(new for _, new in pairs), *figures], first)
        self._session, self._handle = session, Handle(session)
        self._types = [type_of(y) for y in (*(new for _, new in states), *figures)]
        self.steps_per_crossing = steps_per_crossing(program, rate * row.rows / 4)
        request = {
            "type": "private",
            "id": self._handle.id,
            "define": programs.encode(program),
            "states": len(states),
            "gradients": len(gradients),
            "columns": [handle.id for handle in row.columns],
            "rows": np.ascontiguousarray(as_array(row.table.rows)),
            "state": [handle.id for handle in initial],
            "constants": [s.id if isinstance(s, Handle) else s for s in sources[len(first) :]],
            **{name: _as_written(value) for name, value in vars(privacy).items()},
            "rate": float(rate),
            "steps": int(steps),
            "spare": spare,
        }
        # The deviation of the noise, in multiples of the clipping norm.
        self.noise: float = session.request(request)["noise"]

    def advance(self, steps: int, state: Sequence[Handle]) -> tuple[list[Handle], list[Handle]]:
        """The state after so many steps, and each figure's sum over their rows."""
        kept = [Handle(self._session, type) for type in self._types]
        ids = {"state": [h.id for h in state], "keep": [h.id for h in kept]}
        request = {"type": "private_steps", "id": self._handle.id, "steps": steps, **ids}
        for handle, free in zip(kept, self._session.request(request)["free"], strict=True):
            handle.free = free
        return kept[: len(state)], kept[len(state) :]


def _as_written(number: Any) -> float:
    """A float32's 0.1 would otherwise be a little more than a budget of 0.1."""
    return float(str(number)) if isinstance(number, np.floating) else float(number)
