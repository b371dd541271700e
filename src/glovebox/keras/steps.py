"""Turns a model's training, test and prediction steps into loops for the enclave."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from glovebox.core.autodiff import full
from glovebox.core.secret import Secret
from glovebox.core.types import Array, TensorType
from glovebox.errors import UnsupportedError
from glovebox.keras import internals
from glovebox.keras.requirements import (
    has_forward_pass,
    overrides,
    require_step,
    require_unscaled_loss,
)
from glovebox.keras.state import as_variables
from glovebox.keras.training import apply_gradients, loss_function
from glovebox.tensorflow import derived
from glovebox.tensorflow.lookup_layers import on_codes, vocabularies
from glovebox.tensorflow.naming import Names
from glovebox.tensorflow.replay import Problem
from glovebox.tensorflow.trace import Trace, refusing_left_overs
from glovebox.training.batches import Dataset
from glovebox.training.per_example import PerExampleStep
from glovebox.training.state import State
from glovebox.training.steps import Step, require_spare_axis
from glovebox.training.variables import ArrayVariable, Variable, VariableTape

_CACHED = 32


@dataclass
class _BatchStep:
    step: Step
    # For each input, the numbers of categories that the model's lookups are known to have room for.
    categories: Array


class Steps:
    """Traces and compiles steps when they are first needed, and keeps the recent ones.

    It is also the model as a `training.steps.Trainable`.
    """

    def __init__(self, model: Any, state: State) -> None:
        self._model, self._state = model, state
        self._names = Names("the model")
        self._version: object = None
        self._cache: dict[object, Any] = {}
        self._seed = ArrayVariable("seed", np.random.randint(2**31, size=2, dtype=np.int64))

    @property
    def weights(self) -> list[Variable]:
        return as_variables(self._model.trainable_weights)

    @property
    def metrics(self) -> list[Variable]:
        return as_variables(self._model.metrics_variables)

    def prepare(self, *needs: tuple[str, Dataset, Sequence[int]]) -> None:
        """Compile each kind of step for its batches, or list all that is unsupported.

        Once a full batch has run, a short one of a new size is left until it is reached.
        """
        model, problems = self._model, list[Problem]()
        for kind, data, sizes in needs:
            require_step(model, kind)
            require_spare_axis(data.secrets, "data")
            with refusing_left_overs(), on_codes(model):
                self._build(kind, data, sizes[0])
        # Compiling the model again, or freezing a layer, outdates every trace.
        layers = [(id(layer), layer.trainable) for layer in internals.all_layers(model)]
        tables = vocabularies(internals.all_layers(model))
        weights = list(map(id, model.trainable_weights)), derived.version(model), tables
        version = (internals.loss_tracker(model), getattr(model, "optimizer", None))
        if self._version != (*version, layers, weights):
            self._version, self._cache = (*version, layers, weights), {}
        for kind, data, sizes in needs:
            known = _key(kind, data, sizes[0]) in self._cache
            for size in sizes[:1] if known else sizes:
                self._batch_step(kind, data, size, problems)
            if kind != "predict":
                self._action("get_metrics_result", problems)
        self._names.refuse(problems)

    def batch_step(self, kind: str, data: Dataset, size: int) -> Step:
        return self._checked(lambda problems: self._batch_step(kind, data, size, problems))

    def action(self, name: str) -> Step:
        """A step without data: reset_metrics, get_metrics_result or finalize."""
        return self._checked(lambda problems: self._action(name, problems))

    def per_example_step(self, data: Dataset) -> PerExampleStep:
        require_unscaled_loss(self._model)
        key = "private", data.signature(1), data.categories
        step: PerExampleStep = self._cached(key, lambda: PerExampleStep(self, data))
        return step

    def loss(self, data: Dataset, batch: Sequence[Secret]) -> tuple[Secret, VariableTape]:
        """The first half of a training step, for a caller that makes the gradients itself."""
        tape, problems = VariableTape.for_step(self._seed), list[Problem]()
        loss = self._batch_trace("train", data, len(batch[0])).replay(batch, tape, problems)
        self._names.refuse(problems)
        return loss, tape

    def forward(self, data: Dataset, batch: Sequence[Secret]) -> tuple[Any, VariableTape]:
        """What `predict` gives for a batch, for a caller that runs it elsewhere."""
        tape, problems = VariableTape.for_step(self._seed), list[Problem]()
        outputs = self._batch_trace("predict", data, len(batch[0])).replay(batch, tape, problems)
        self._names.refuse(problems)
        return outputs, tape

    def update(self, gradients: Sequence[Secret | None], tape: VariableTape) -> None:
        """The second half."""
        problems: list[Problem] = []
        self._apply(gradients, tape, problems)
        self._names.refuse(problems)

    def _checked(self, make: Callable[[list[Problem]], Step | None]) -> Step:
        problems: list[Problem] = []
        step = make(problems)
        self._names.refuse(problems)
        assert step is not None
        return step

    def _cached(self, key: object, make: Callable[[], Any]) -> Any:
        """What `make` gives, kept until the model changes."""
        if (found := self._cache.pop(key, None) or make()) is not None:
            self._cache[key] = found
            if len(self._cache) > _CACHED:
                del self._cache[next(iter(self._cache))]
        return found

    def _trace(self, key: object, function: Any, types: Sequence[TensorType]) -> Trace:
        def make() -> Trace:
            with self._names.marking(self._model):
                return Trace(function, types)

        trace: Trace = self._cached(("trace", key), make)
        return trace

    def _build(self, kind: str, data: Dataset, size: int) -> None:
        if not has_forward_pass(self._model):
            return  # Its own step builds the parts that it uses, while it is traced.
        types = data.batch_types(size)
        batch = data.pack(keras.KerasTensor(type.shape, type.dtype.name) for type in types)
        if kind != "predict":
            internals.build_symbolically(self._model, batch)
        elif not self._model.built:
            self._model(batch[0])

    def _batch_trace(self, kind: str, data: Dataset, size: int) -> Trace:
        model = self._model
        run = {"test": model.test_step, "predict": model.predict_step}.get(kind)

        def function(*tensors: Any) -> Any:
            with self._names.scope("the loss"):
                return (run or loss_function(model))(data.pack(tensors))

        return self._trace((kind, data.signature(size)), function, data.batch_types(size))

    def _batch_step(
        self, kind: str, data: Dataset, size: int, problems: list[Problem]
    ) -> Step | None:
        model = self._model

        def replay() -> tuple[list[Secret], VariableTape, Any]:
            trace = self._batch_trace(kind, data, size)
            batch = data.placeholders(size)
            tape = VariableTape.for_step(self._seed)
            return batch, tape, trace.replay(batch, tape, problems)

        def returned() -> set[str]:
            return set(self._batch_trace(kind, data, size).structure)

        def make() -> _BatchStep | None:
            batch, tape, outputs = replay()
            if kind == "train":
                self._update(outputs, tape, problems)
            own_test = kind == "test" and overrides(model, "test_step")
            if own_test and returned() != set(model.get_metrics_result()):
                problems.append(Problem("", "a test_step that returns other than its metrics"))
            if len(problems) > known:
                return None
            collected = outputs if kind == "predict" else None
            return _BatchStep(Step(self._state, tape, batch, collected), counts)

        known, counts = len(problems), np.array(data.categories)
        cached: _BatchStep | None = self._cached(_key(kind, data, size), make)
        if cached is None:
            return None
        if (counts > cached.categories).any():
            # A replay checks the model's lookups against more categories. The program is the same.
            replay()
            if len(problems) > known:
                return None
            cached.categories = counts
        return cached.step

    def _update(self, loss: Secret | None, tape: VariableTape, problems: list[Problem]) -> None:
        if not self._model.trainable_weights:
            warnings.warn("The model does not have any trainable weights.", stacklevel=2)
            return
        try:
            if loss is None:  # The forward pass has problems. On zeros the optimizer shows its own.
                gradients: Sequence[Secret | None] = [full(w.type, 0) for w in self.weights]
            else:
                gradients = tape.gradients(loss, self.weights)
        except UnsupportedError as error:
            problems.append(Problem("", str(error)))
            return
        self._apply(gradients, tape, problems)

    def _apply(
        self, gradients: Sequence[Secret | None], tape: VariableTape, problems: list[Problem]
    ) -> None:
        def trace(key: object, function: Callable[..., None], types: list[TensorType]) -> Trace:
            def scoped(*tensors: Any) -> None:
                with self._names.scope(f"optimizer {type(self._model.optimizer).__name__}"):
                    function(*tensors)

            return self._trace(key, scoped, types)

        apply_gradients(self._model, gradients, tape, problems, trace)

    def _action(self, name: str, problems: list[Problem]) -> Step | None:
        model = self._model

        def function() -> Any:
            if name == "finalize":
                return model.optimizer.finalize_variable_values(model.trainable_weights)
            with self._names.scope("the metrics"):
                return getattr(model, name)()

        def make() -> Step | None:
            tape, known = VariableTape.for_step(self._seed), len(problems)
            outputs = self._trace(name, function, []).replay([], tape, problems)
            if len(problems) > known:
                return None
            return Step(self._state, tape, outputs=outputs)

        step: Step | None = self._cached(name, make)
        return step


def _key(kind: str, data: Dataset, size: int) -> object:
    return (kind, data.signature(size)), "step"
