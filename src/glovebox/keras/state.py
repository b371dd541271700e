"""A Keras model's variables, as `training` takes them."""

import weakref
from collections.abc import Iterable
from typing import Any

from glovebox.client.session import Session
from glovebox.errors import PolicyError
from glovebox.keras.optimizers import optimizers_of
from glovebox.ops.encodings import warn
from glovebox.tensorflow import derived
from glovebox.tensorflow.trained import IGNORED
from glovebox.tensorflow.variables import TensorFlowVariable
from glovebox.training.host_values import host_value
from glovebox.training.state import State
from glovebox.training.variables import Variable

# The State through which each model was last trained.
_TRAINERS = weakref.WeakKeyDictionary[Any, weakref.ref[State]]()


def as_variables(variables: Iterable[Any]) -> list[Variable]:
    """Takes Keras's variables or TensorFlow's."""
    return list(map(TensorFlowVariable, variables))


def weights_of(model: Any) -> list[Variable]:
    """Its weights, and what else its layers have learnt from data."""
    return as_variables([*model.weights, *derived.boundaries(model).values()])


def state_for(session: Session, model: Any) -> State:
    """The state of a new wrapper around `model`."""
    derived.follow(model)
    return State(session)


def push(state: State, model: Any) -> None:
    """Send to the enclave what was assigned on the host. Warn if that conflicts with training."""
    weights, optimizers = weights_of(model), _optimizer_variables(model)
    for weight in weights:
        host_value(weight).is_weight = True
    state.use([*weights, *optimizers, *as_variables(model.variables)])
    new, state.new = state.new, False
    conflicts = state.push(overwrite=new)
    if not conflicts.isdisjoint(weights):
        warn(_DISCARDED if new else IGNORED)
    trainable = as_variables(model.trainable_weights) if new else []
    if trainable and not any(map(state.holds, trainable)):
        # A new wrapper that starts from the host's weights takes its seeds and moments too.
        state.forget({*optimizers, *as_variables(model.variables)}.difference(weights))


def begin_training(state: State, model: Any) -> None:
    """Warn if a new wrapper continues another's training, since it may be meant to start again."""
    earlier, _TRAINERS[model] = _TRAINERS.get(model), weakref.ref(state)
    trained = any(map(state.is_ahead, as_variables(model.trainable_weights)))
    if trained and earlier is not None and earlier() is not state:
        warn(
            "This model was trained through another SecretModel, and fit continues from those "
            "weights. To start again, make the model anew, or give it its first weights with "
            "set_weights."
        )


def after_restore(model: Any) -> None:
    _TRAINERS.pop(model, None)
    for weight in weights_of(model):
        host_value(weight).is_weight = True
    derived.refresh(model)


def fetch(state: State, model: Any) -> None:
    """Copy the weights to the host, and the optimizer's state if the grants cover that too."""
    push(state, model)
    weights, optimizers = weights_of(model), _optimizer_variables(model)
    try:
        state.pull([*weights, *optimizers])
    except PolicyError:
        # A count of steps would be wrong without the moments that go with it.
        state.pull(weights, leave=set(optimizers))
        warn(
            "The grant covers the weights but not the optimizer's state, which stays in the "
            "enclave. Compile the model with a new optimizer before training it on the host."
        )
    derived.refresh(model)


def _optimizer_variables(model: Any) -> list[Variable]:
    return as_variables(v for each in optimizers_of(model).values() for v in each.variables)


_DISCARDED = (
    "The model's weights were changed on the host, starting from values that are from before the "
    "enclave trained them. This new SecretModel starts from the host's, and that training is lost."
)
