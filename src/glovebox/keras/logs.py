"""The logs that a model's own train_step or test_step returns."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from glovebox.client.session import Handle
from glovebox.core import tree
from glovebox.core.secret import Secret, type_of
from glovebox.errors import UnsupportedError
from glovebox.keras.state import as_variables
from glovebox.tensorflow.source_lines import depth_of_user
from glovebox.training.state import State
from glovebox.training.steps import RunLoop, Step
from glovebox.training.variables import ArrayVariable, VariableTape


def flat_logs(logs: Any, step: str) -> dict[str, Any]:
    """As Keras shows them: nested dicts are merged."""
    if not isinstance(logs, Mapping):
        raise UnsupportedError(
            f"{step} returns {type(logs).__name__}, but must return a dict of names to values, "
            'such as {"loss": loss}'
        )
    found: dict[str, Any] = {}
    for name, value in logs.items():
        found.update(flat_logs(value, step) if isinstance(value, Mapping) else {name: value})
    return found


def warn_of_idle_metrics(model: Any, step: str, names: set[str], tape: VariableTape) -> None:
    """For logs whose `names` are those of the model's metrics, and so are replaced by theirs."""
    for metric in model.metrics:
        if metric.name in names and tape.written.keys().isdisjoint(as_variables(metric.variables)):
            warnings.warn(
                f"{step} never updates the metric {metric.name!r}. As in Keras, the History and "
                f"evaluate give that metric's result, and not what {step} returns under its name. "
                "Update the metric, or return the value under another name.",
                stacklevel=depth_of_user(),
            )


class ReturnedLogs:
    """Variables in which a step, recorded on `tape`, leaves the logs of its latest batch."""

    def __init__(self, state: State, tape: VariableTape, logs: dict[str, Any]) -> None:
        reading = VariableTape.for_step(ArrayVariable("seed", np.zeros(2, np.int64)))

        def keep(value: Secret | None) -> Secret | None:
            if value is None:
                return None
            variable = ArrayVariable("log", np.zeros(value.shape, type_of(value).dtype))
            tape.write(variable, value)
            return reading.read(variable)

        self.names = set(logs)
        self.reader = Step(state, reading, outputs=tree.map_leaves(keep, logs))


class LoggingStep(Step):
    """A step that tells `ran` of each run, since each batch size has logs of its own."""

    def __init__(
        self, state: State, tape: VariableTape, batch: Sequence[Secret], ran: Callable[[], None]
    ) -> None:
        super().__init__(state, tape, batch)
        self._ran = ran

    def run_with(self, run_loop: RunLoop) -> list[Handle]:
        outputs = super().run_with(run_loop)
        self._ran()
        return outputs
