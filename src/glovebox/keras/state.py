"""A Keras model's variables, as `training` takes them."""

import warnings
from collections.abc import Iterable
from typing import Any

from glovebox.client.session import Session
from glovebox.tensorflow.variables import TensorFlowVariable
from glovebox.training.encodings import PLAIN_MODELS
from glovebox.training.state import State
from glovebox.training.variables import Variable


def as_variables(variables: Iterable[Any]) -> list[Variable]:
    """Takes Keras's variables or TensorFlow's."""
    return list(map(TensorFlowVariable, variables))


def state_for(session: Session, model: Any) -> State:
    """The state of a new wrapper around `model`."""
    state = State(session)
    state.trained_on = PLAIN_MODELS.get(model, state.trained_on).copy()
    return state


def push(state: State, model: Any) -> None:
    """Send to the enclave what was assigned on the host. Warn of weights that it will not take."""
    ignored = state.push()
    if ignored and not ignored.isdisjoint(as_variables(model.weights)):
        warnings.warn(
            "The Keras model's weights were changed on the host after the enclave had trained "
            "them. The enclave keeps its own; make a new SecretModel to start from the host's.",
            stacklevel=5,
        )
