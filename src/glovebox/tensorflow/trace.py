"""A Python function traced into a TensorFlow graph, ready to be replayed."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from glovebox.core.secret import Secret, as_secret
from glovebox.core.types import TensorType
from glovebox.errors import UnsupportedError
from glovebox.tensorflow import precision
from glovebox.tensorflow.gradient_tape import marking_gradients
from glovebox.tensorflow.inlining import inlining_functions
from glovebox.tensorflow.internals import InaccessibleTensorError
from glovebox.tensorflow.refusals import refusing_python
from glovebox.tensorflow.replay import Problem, Replay
from glovebox.tensorflow.row_counts import as_operand
from glovebox.tensorflow.source_lines import depth_of_user
from glovebox.training.variables import VariableTape


class Trace:
    """`function` takes one tensor for each of `types`, and returns any structure of tensors.

    Errors call it `whole`. A mixed-precision policy gets a warning, unless it has been `noted`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        types: Sequence[TensorType],
        whole: str = "the function",
        noted: bool = False,
    ) -> None:
        specs = [tf.TensorSpec(type.shape, type.dtype) for type in types]
        with (
            refusing_python(whole),
            refusing_left_overs(),
            marking_gradients(),
            inlining_functions(),
            precision.widening_policies() as policies,
        ):
            self._concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
        self.is_widened = bool(policies)
        if self.is_widened and not noted:
            warnings.warn(precision.NOTE, stacklevel=depth_of_user())
        self.graph = self._concrete.graph
        self.structure = self.graph.structured_outputs
        by_handle = {id(variable.handle): variable for variable in self.graph.variables}
        # What the function uses from outside: variables, and tensors that it closed over.
        self.captures = [
            by_handle.get(id(tensor), tensor) for tensor in self.graph.external_captures
        ]

    def replay(
        self,
        inputs: Sequence[Secret],
        variables: VariableTape,
        problems: list[Problem],
        captures: Sequence[Any] | None = None,
    ) -> Any:
        """The outputs as Secrets, in their structure. None if the replay added to `problems`."""
        problems_before = len(problems)
        captured = list(map(static_value, self.captures)) if captures is None else captures
        outputs = Replay(variables, problems).graph(self.graph, [*inputs, *captured])
        if len(problems) > problems_before:
            return None
        secrets = map(as_secret, map(as_operand, outputs))
        return tf.nest.map_structure(lambda t: t if t is None else next(secrets), self.structure)


def static_value(capture: Any) -> Any:
    """A capture as a replay takes it: a constant becomes an array, and a variable stays."""
    if isinstance(capture, tf.Variable) or capture.dtype in (tf.resource, tf.variant):
        return capture
    if tf.is_symbolic_tensor(capture):
        raise _out_of_scope_error(repr(capture.name))
    return np.asarray(capture.numpy())


@contextlib.contextmanager
def refusing_left_overs() -> Iterator[None]:
    """Explain TensorFlow's error for a tensor that is used outside the trace that made it."""
    try:
        yield
    except InaccessibleTensorError as error:
        named = re.search(r"tf\.Tensor ('[^']*')", str(error))
        raise _out_of_scope_error(named[1] if named else "of a layer") from error


def _out_of_scope_error(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"the tensor {name} is left over from another trace, and has no value. That happens when "
        "a layer that keeps tensors, such as Normalization, is built on first use. Make the model "
        "again, and start it with keras.Input(shape) or call that layer's build(shape) first"
    )
