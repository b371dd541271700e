"""Answers the marker ops of a traced GradientTape with our own autodiff."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from glovebox.core.autodiff import full
from glovebox.core.secret import Secret, as_secret, type_of, with_gradient
from glovebox.tensorflow.gradient_paths import GradientCall
from glovebox.tensorflow.variables import TensorFlowVariable
from glovebox.training.variables import Variable, VariableTape


class TapeGradients:
    """For one replay of a graph.

    Each source and each cut gets a node of its own, as a rule may give one Secret to two tensors.
    A cut's node passes gradients on, except while the call that it belongs to is answered.
    """

    def __init__(self, calls: dict[Any, GradientCall]) -> None:
        self.calls = calls
        sources = (source for call in self.calls.values() for source in call.sources)
        self._sources = {source.ref() for source in sources if not isinstance(source, tf.Variable)}
        self._cuts = {cut for call in self.calls.values() for cut in call.paths.cuts}
        self._closed: set[Any] = set()

    def separate(self, tensors: Iterable[Any], values: dict[Any, Any]) -> None:
        """Call it with the refs of tensors that have got their values, before any op uses them."""
        for tensor in tensors if self.calls else ():
            if tensor in self._sources and isinstance(values[tensor], np.ndarray):
                values[tensor] = as_secret(values[tensor])
            if tensor in self._sources or tensor in self._cuts:
                values[tensor] = self._gated(tensor, values[tensor])

    def answer(self, op: Any, values: dict[Any, Any], variables: VariableTape) -> list[Secret]:
        call = self.calls[op]
        targets, cotangents = (
            [as_secret(values[tensor.ref()]) for tensor in tensors]
            for tensors in (call.targets, call.cotangents)
        )
        sources: list[Any] = [
            TensorFlowVariable(s) if isinstance(s, tf.Variable) else values[s.ref()]
            for s in call.sources
        ]
        self._closed = call.paths.cuts
        try:
            found = variables.pull_back(targets, cotangents, sources)
        finally:
            self._closed = set()
        return [_zeros(s) if g is None else g for s, g in zip(sources, found, strict=True)]

    def _gated(self, tensor: Any, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(self._gated(tensor, item) for item in value)
        if not isinstance(value, Secret):
            return value
        return with_gradient(value, lambda g, _: [None if tensor in self._closed else g], (value,))


def _zeros(source: Secret | Variable) -> Secret:
    return full(type_of(source) if isinstance(source, Secret) else source.type, 0)
