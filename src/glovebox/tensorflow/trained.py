"""The value that an enclave has for a variable, for use outside a model's own steps."""

from collections.abc import Sequence

import tensorflow as tf

from glovebox.client.runtime import Runtime
from glovebox.core.secret import Secret
from glovebox.errors import UnsupportedError
from glovebox.ops.encodings import warn
from glovebox.tensorflow import internals
from glovebox.training.encodings import TrainedOn
from glovebox.training.host_values import host_value
from glovebox.training.state import State, warn_if_trained_elsewhere
from glovebox.training.variables import Variable

IGNORED = (
    "The model's weights were changed on the host, starting from values that are from before the "
    "enclave trained them. The enclave keeps its own. To change trained weights, call to_keras "
    "first; to start from the host's, assign them again without reading them."
)


def trained_values(
    variables: Sequence[Variable], runtime: Runtime | None, inputs: Sequence[Secret] = ()
) -> dict[Variable, Secret]:
    """The variables that are newer in the enclave than on the host, with their values there.

    Without a `runtime`, the enclave is the one that trained them. Warns if `inputs` are not
    encoded as the rows that the variables were trained on.
    """
    if (runtime := runtime or _trainer(variables)) is None:
        warn_if_trained_elsewhere(variables)
        TrainedOn.union(host_value(variable).trained_on for variable in variables).check(inputs)
        return {}
    state = State(runtime.session)
    state.use(variables)
    if any(host_value(variable).is_weight for variable in state.push()):
        warn(IGNORED)
    state.trained_on.check(inputs)
    if not tf.executing_eagerly() or internals.could_possibly_record():
        # TensorFlow is about to train these on the host, or to read them in a graph's later runs.
        with tf.init_scope():
            state.pull()
    ahead = list(filter(state.is_ahead, variables))
    if ahead and not tf.executing_eagerly():
        raise UnsupportedError(
            "a tf.function reads its variables on the host, and the grant keeps these trained "
            "weights in the enclave. Make this call outside tf.function, or call to_keras first"
        )
    return dict(zip(ahead, map(runtime.stored, state.handles(ahead)), strict=True))


def _trainer(variables: Sequence[Variable]) -> Runtime | None:
    """The open enclave that has newer values than the host, if there is just one."""
    sessions = {
        session
        for variable in variables
        if (host := host_value(variable)).outdated
        for session in host.sessions
        if State(session).is_ahead(variable)
    }
    found = [runtime for s in sessions if (runtime := s.runtime()) and not runtime.closed]
    return found[0] if len(found) == 1 else None
