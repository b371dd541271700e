"""Finds the layer, loss or metric that an unsupported op came from."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from glovebox.tensorflow import remedies
from glovebox.tensorflow.derived import following_variables
from glovebox.tensorflow.image_layers import refusing_augmentation
from glovebox.tensorflow.internals import all_layers
from glovebox.tensorflow.lookup_layers import on_codes
from glovebox.tensorflow.patching import patched
from glovebox.tensorflow.precision import in_float32
from glovebox.tensorflow.refusals import Finding, Part, blaming, part_of, refusal
from glovebox.tensorflow.replay import Problem
from glovebox.tensorflow.source_lines import innermost

# TensorFlow's name scope for the loss. The ops that it is made of would tell a user nothing.
_CTC_SCOPE = re.compile(r"(^|/)ctc_loss_dense(_[0-9]+)?/")
_CTC = (
    "the CTC loss, whose loops TensorFlow keeps in a form that cannot be replayed (with a label "
    "for each time step, use sparse_categorical_crossentropy)"
)


class Names:
    """Numbered name scopes that map ops back to the parts of `whole`, a model or a function.

    Keras's own scopes are ambiguous: TensorFlow renames a second "dense" to "dense_1".
    """

    def __init__(self, whole: str) -> None:
        self._whole = whole
        self._parts: list[Part] = []
        self._numbers: dict[tuple[str, int], int] = {}

    @contextlib.contextmanager
    def scope(self, title: str, layer: Any = None) -> Iterator[None]:
        """A TensorFlow name scope whose ops and errors are reported under `title`."""
        number = self._numbers.setdefault((title, id(layer)), len(self._parts))
        if number == len(self._parts):
            self._parts.append(Part(title, layer))
        with tf.name_scope(f"glovebox.{number}."), blaming(self._parts[number]):
            yield

    @contextlib.contextmanager
    def marking(self, model: Any) -> Iterator[None]:
        """While tracing `model`: make its layers fit to replay, and name them."""
        with contextlib.ExitStack() as stack:
            adjustments = in_float32, following_variables, on_codes, refusing_augmentation
            for adjust in (*adjustments, self.naming):
                stack.enter_context(adjust(model))
            yield

    @contextlib.contextmanager
    def naming(self, model: Any) -> Iterator[None]:
        """Put each layer, metric and op of a Functional model in a scope of its own."""
        parts = [("layer", layer, "call") for layer in all_layers(model)]
        graphs = [layer for _, layer, _ in parts if isinstance(layer, keras.Function)]
        for operation in (operation for graph in graphs for operation in graph.operations):
            parts += [("op", operation, "call")] * (not isinstance(operation, keras.Layer))
        for group in model.metrics:
            parts += [("metric", m, "update_state") for m in getattr(group, "metrics", [group])]
        with contextlib.ExitStack() as stack:
            for kind, part, method in parts:
                scoped = self._in_scope(part_of(kind, part), getattr(part, method))
                stack.enter_context(patched(part, method, scoped))
                if getattr(part, "use_cudnn", False):
                    # On a host with a GPU, a recurrent layer would be traced as one opaque op.
                    stack.enter_context(patched(part, "use_cudnn", False))
            yield

    def _in_scope(self, part: Part, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def scoped(*args: Any, **kwargs: Any) -> Any:
            with self.scope(*part):
                return method(*args, **kwargs)

        return scoped

    def refuse(self, problems: Sequence[Problem]) -> None:
        """Raise one error that lists every problem, if there are any."""
        if problems:
            # A loop's body gives the same problem in each turn.
            raise refusal(self._whole, map(self._finding, dict.fromkeys(problems)))

    def _finding(self, problem: Problem) -> Finding:
        numbers = re.findall(r"glovebox\.([0-9]+)\.", problem.scope)
        part = self._parts[int(numbers[-1])] if numbers else Part(self._whole)
        traced = _after("trace.py", [] if problem.op is None else list(problem.op.traceback))
        lines = innermost(_after("naming.py", traced)), innermost(traced)
        if _CTC_SCOPE.search(problem.scope):
            return Finding(part, _CTC, None, *lines)
        functions = {frame.name for frame in traced}
        remedy = remedies.for_problem(problem.reason, type(part.layer).__name__, functions)
        return Finding(part, problem.reason, remedy, *lines)


def _after(module: str, frames: list[Any]) -> list[Any]:
    """The frames within the last call from that module of this package."""
    file = os.path.join(os.path.dirname(__file__), module)
    calls = [position for position, frame in enumerate(frames) if frame.filename == file]
    return frames[calls[-1] + 1 :] if calls else frames
