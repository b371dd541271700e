"""A model's weights as Secrets, in the order of Keras's `get_weights`."""

from collections.abc import Sequence
from typing import Any

from glovebox.client.runtime import Runtime
from glovebox.core.secret import Secret, as_secret
from glovebox.core.types import require
from glovebox.keras.state import as_variables
from glovebox.ops.select import astype
from glovebox.tensorflow import derived
from glovebox.training.state import State


def get_weights(runtime: Runtime, state: State, model: Any) -> list[Secret]:
    return list(map(runtime.stored, state.handles(as_variables(model.weights))))


def set_weights(runtime: Runtime, state: State, model: Any, weights: Sequence[Any]) -> None:
    """Takes Secrets or plain arrays. Changes nothing if it raises."""
    variables = as_variables(model.weights)
    require(isinstance(weights, list | tuple), "set_weights takes a list, as get_weights gives")
    require(
        len(weights) == len(variables),
        f"set_weights got {len(weights)} weights, and the model has {len(variables)}"
        + ("" if variables else ". Build the model first, or start it with keras.Input"),
    )
    values = [astype(as_secret(w), v.type.dtype) for w, v in zip(weights, variables, strict=True)]
    for place, (value, weight) in enumerate(zip(values, model.weights, strict=True)):
        require(
            value.shape == tuple(weight.shape),
            f"weight {place} ({weight.path}) has shape {tuple(weight.shape)}, not {value.shape}",
        )
    state.advance(variables, runtime.handles(values))
    state.pull()
    derived.refresh(model)
