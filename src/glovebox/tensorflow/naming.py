"""Finds the layer, loss or metric that an unsupported op came from."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from glovebox.errors import UnsupportedError
from glovebox.tensorflow.derived import following_variables
from glovebox.tensorflow.internals import all_layers
from glovebox.tensorflow.lookup_layers import on_codes
from glovebox.tensorflow.patching import patched
from glovebox.tensorflow.precision import in_float32
from glovebox.tensorflow.recurrent import as_scans
from glovebox.tensorflow.replay import Problem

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
        self._titles: list[str] = []

    def scope(self, title: str) -> Any:
        """A TensorFlow name scope whose ops are reported under `title`."""
        if title not in self._titles:
            self._titles.append(title)
        return tf.name_scope(f"glovebox.{self._titles.index(title)}.")

    @contextlib.contextmanager
    def marking(self, model: Any) -> Iterator[None]:
        """While tracing `model`: put each layer and metric in a scope of its own."""
        parts = [("layer", layer, "call") for layer in all_layers(model)]
        for group in model.metrics:
            parts += [("metric", m, "update_state") for m in getattr(group, "metrics", [group])]
        with contextlib.ExitStack() as stack:
            for adjust in (in_float32, following_variables, on_codes, as_scans):
                stack.enter_context(adjust(model))
            for kind, part, method in parts:
                title = f"{kind} {part.name!r} ({type(part).__name__})"
                scoped = self._in_scope(title, getattr(part, method))
                stack.enter_context(patched(part, method, scoped))
                if getattr(part, "use_cudnn", False):
                    # On a host with a GPU, a recurrent layer would be traced as one opaque op.
                    stack.enter_context(patched(part, "use_cudnn", False))
            yield

    def _in_scope(self, title: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def scoped(*args: Any, **kwargs: Any) -> Any:
            with self.scope(title):
                return method(*args, **kwargs)

        return scoped

    def refuse(self, problems: Sequence[Problem]) -> None:
        """Raise one error that lists every problem, if there are any."""
        reasons: dict[str, dict[str, None]] = {}
        for scope, reason in problems:
            numbers = re.findall(r"glovebox\.([0-9]+)\.", scope)
            title = self._titles[int(numbers[-1])] if numbers else self._whole
            reasons.setdefault(title, {})[_CTC if _CTC_SCOPE.search(scope) else reason] = None
        if reasons:
            lines = [f"  {title}: {'; '.join(found)}" for title, found in reasons.items()]
            raise UnsupportedError(
                f"the enclave cannot run these parts of {self._whole}:\n" + "\n".join(lines) + "\n"
                "Replace them, or write them with the ops listed in docs/tensorflow-ops.md."
            )
