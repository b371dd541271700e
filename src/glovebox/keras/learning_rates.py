"""Learning rates that a hidden choice has made secret, and the NaN that the host shows for them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from glovebox.client import interrupts
from glovebox.client.runtime import Runtime
from glovebox.core.secret import Secret
from glovebox.core.types import require
from glovebox.errors import PolicyError
from glovebox.keras.callback_internals import learning_rate_variable
from glovebox.keras.state import as_variables
from glovebox.ops.encodings import warn
from glovebox.training.encodings import TrainedOn
from glovebox.training.host_values import host_value
from glovebox.training.state import State
from glovebox.training.variables import Variable

_SECRET = "It read as NaN, since a callback that chose by hidden figures had made it secret"
_REMEDY = "Assign a number that does not depend on it, or let a LearningRateScheduler compute it"


class LearningRates:
    """The rates of the optimizer that the model is compiled with."""

    def __init__(self, runtime: Runtime, model: Any, state: State) -> None:
        self._runtime, self._model, self._state = runtime, model, state

    @property
    def optimizers(self) -> dict[str, Any]:
        """By the name under which Keras logs each one's rate."""
        if (optimizer := getattr(self._model, "optimizer", None)) is None:
            return {}
        if hasattr(optimizer, "optimizers"):
            return {f"learning_rate_{inner.name}": inner for inner in optimizer.optimizers}
        return {"learning_rate": optimizer}

    @property
    def variables(self) -> dict[str, Variable]:
        """Named as `optimizers` are. A rate that follows a schedule has no variable."""
        found = {name: learning_rate_variable(o) for name, o in self.optimizers.items()}
        return {name: as_variables([v])[0] for name, v in found.items() if v is not None}

    def hidden(self) -> list[Variable]:
        ahead = list(filter(self._state.is_ahead, self.variables.values()))
        return [v for v, h in zip(ahead, self._state.handles(ahead), strict=True) if not h.free]

    def read(self) -> dict[str, Secret]:
        variables = self.variables
        handles = self._state.handles(list(variables.values()))
        return dict(zip(variables, map(self._runtime.stored, handles), strict=True))

    def write(self, rates: Sequence[Secret]) -> None:
        """One for each of `variables`."""
        handles = self._runtime.handles(rates)
        with interrupts.deferred():
            self._state.advance(list(self.variables.values()), handles)
            self.mark()

    def mark(self) -> None:
        """Call whenever a rate may have changed in the enclave, to bring the host up to date."""
        self._state.pull()
        hidden = self.hidden()
        for variable in hidden:
            variable.assign(np.full((), np.nan, variable.type.dtype))
        self._state.replace(hidden, self._state.handles(hidden), TrainedOn())

    def push(self) -> None:
        """A number that was assigned on the host replaces a secret rate, which is public again."""
        for variable in self.hidden():
            host = host_value(variable)
            if not np.isnan(variable.read()):
                if host.rewritten:
                    warn(f"The learning rate was read and then set. {_SECRET}. {_REMEDY}.")
                self._state.forget([variable])
            elif host.rewritten or not host.outdated:
                self.mark()
                raise PolicyError(
                    f"a new learning rate was computed from the old one, and is ignored. "
                    f"{_SECRET}. {_REMEDY}"
                )

    def require_known(self) -> None:
        hidden = self.hidden()
        require(
            not any(np.isnan(v.read()) for v in self.variables.values() if v not in hidden),
            "the learning rate is NaN, as it is on the host once a callback has chosen by hidden "
            "figures. Assign a number to model.optimizer.learning_rate, "
            "compile the model again, or restore a checkpoint",
        )
