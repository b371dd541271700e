"""Turns a model's training, test and prediction steps into loops for the enclave."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import keras
import numpy as np

from glovebox.core.autodiff import full
from glovebox.core.secret import Secret
from glovebox.core.types import Array, TensorType
from glovebox.errors import UnsupportedError
from glovebox.keras import internals
from glovebox.keras.logs import LoggingStep, ReturnedLogs, flat_logs, warn_of_idle_metrics
from glovebox.keras.optimizers import marking_optimizers
from glovebox.keras.requirements import (
    has_forward_pass,
    overrides,
    require_standard_step,
    require_step,
    require_unscaled_loss,
)
from glovebox.keras.state import as_variables
from glovebox.keras.training import apply_gradients, loss_function
from glovebox.tensorflow import derived
from glovebox.tensorflow.lookup_layers import on_codes, vocabularies
from glovebox.tensorflow.naming import Names
from glovebox.tensorflow.refusals import Part, blaming, refusing_layers, refusing_python
from glovebox.tensorflow.replay import Problem
from glovebox.tensorflow.row_counts import traced_type
from glovebox.tensorflow.trace import Trace, refusing_left_overs
from glovebox.training.batches import Dataset
from glovebox.training.filtered import row_outputs, skip_if_empty
from glovebox.training.per_example import PerExampleStep
from glovebox.training.state import State
from glovebox.training.steps import Step, require_spare_axis
from glovebox.training.variables import ArrayVariable, Variable, VariableTape

_CACHED = 32
_WHOLE, _LOSS = "the model", "the loss"

T = TypeVar("T")


@dataclass
class _BatchStep:
    step: Step
    # For each input, the numbers of categories that the model's lookups are known to have room for.
    categories: Array
    logs: ReturnedLogs | None = None


class Steps:
    """Traces and compiles steps when they are first needed, and keeps the recent ones.

    It is also the model as a `training.steps.Trainable`.
    """

    def __init__(self, model: Any, state: State) -> None:
        self._model, self._state = model, state
        self._names = Names(_WHOLE)
        self._version: object = None
        self._cache: dict[object, Any] = {}
        self._seed = ArrayVariable("seed", np.random.randint(2**31, size=2, dtype=np.int64))
        # For "train" and "test", if the step is the model's own: those of the latest batch.
        self._logs: dict[str, ReturnedLogs] = {}
        self._built: set[str] = set()
        self._is_widened = False

    @property
    def weights(self) -> list[Variable]:
        return as_variables(self._model.trainable_weights)

    @property
    def metrics(self) -> list[Variable]:
        return as_variables(self._model.metrics_variables)

    def prepare(self, *needs: tuple[str, Dataset, Sequence[int]]) -> None:
        """Compile each kind of step for its batches' sizes, or list all that is unsupported."""
        model, problems = self._model, list[Problem]()
        for kind, data, sizes in needs:
            require_step(model, kind)
            require_spare_axis(data.secrets, "data")
            with self._explaining(), refusing_left_overs():
                self._build(kind, data, sizes[0])
        # Compiling the model again, or freezing a layer, outdates every trace.
        layers = [(id(layer), layer.trainable) for layer in internals.all_layers(model)]
        tables = vocabularies(internals.all_layers(model))
        weights = list(map(id, model.trainable_weights)), derived.version(model), tables
        version = (internals.loss_tracker(model), getattr(model, "optimizer", None))
        if self._version != (*version, layers, weights):
            self._version, self._cache = (*version, layers, weights), {}
        for kind, data, sizes in needs:
            self._logs.pop(kind, None)
            for size in sizes:
                if (made := self._batch_step(kind, data, size, problems)) and made.logs:
                    self._logs.setdefault(kind, made.logs)
        kinds = {kind for kind, _, _ in needs}
        if kinds - {"predict"}:
            self._action("get_metrics_result", problems)
            self._action("reset_metrics", problems)
        if "train" in kinds:
            self._action("finalize", problems)
        self._names.refuse(problems)

    def batch_step(self, kind: str, data: Dataset, size: int) -> Step:
        return self._checked(lambda problems: self._batch_step(kind, data, size, problems)).step

    def action(self, name: str) -> Step:
        """A step without data: reset_metrics, get_metrics_result or finalize."""
        return self._checked(lambda problems: self._action(name, problems))

    def logs(self, kind: str, batch: bool = False) -> Step:
        """A step without data: the logs of a "train" or "test" pass, or of its latest batch.

        As in Keras, a pass has the metrics' results, unless its step returns other names.
        """
        metrics, returned = self.action("get_metrics_result"), self._logs.get(kind)
        if returned is None or (not batch and returned.names == self._metric_names()):
            return metrics
        return returned.reader

    def per_example_step(self, data: Dataset) -> PerExampleStep:
        require_standard_step(self._model)
        require_unscaled_loss(self._model)
        data = data.unfiltered()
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

    def _checked(self, make: Callable[[list[Problem]], T | None]) -> T:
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

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        with refusing_layers(_WHOLE, internals.all_layers(self._model)), refusing_python(_WHOLE):
            yield

    def _trace(self, key: object, function: Any, types: Sequence[TensorType]) -> Trace:
        trace: Trace = self._cached(("trace", key), lambda: self._new_trace(function, types))
        return trace

    def _new_trace(self, function: Any, types: Sequence[TensorType]) -> Trace:
        model, names = self._model, self._names
        with self._explaining(), names.marking(model), marking_optimizers(model, names):
            trace = Trace(function, types, _WHOLE, noted=self._is_widened)
        self._is_widened |= trace.is_widened
        return trace

    def _build(self, kind: str, data: Dataset, size: int) -> None:
        model = self._model
        if not has_forward_pass(model) or (kind != "predict" and overrides(model, "train_step")):
            # Only the step knows what it gives each part, and which weights each optimizer gets.
            parts = internals.all_layers(model)[not has_forward_pass(model) :]
            if kind not in self._built and not all(part.built for part in parts):
                self._new_trace(self._batch_function(kind, data), data.batch_types(size))
                self._built.add(kind)
            return
        types = data.batch_types(size)
        batch = data.pack(keras.KerasTensor(type.shape, type.dtype.name) for type in types)
        with on_codes(model), self._names.naming(model), blaming(Part(_LOSS)):
            if kind != "predict":
                internals.build_symbolically(model, batch)
            elif not model.built:
                model(batch[0])

    def _batch_function(self, kind: str, data: Dataset) -> Callable[..., Any]:
        model, name = self._model, f"{kind}_step"
        is_own = overrides(model, name)
        run = getattr(model, name) if is_own or kind != "train" else loss_function(model)

        def function(*tensors: Any) -> Any:
            with self._names.scope(name if is_own else _LOSS):
                outputs = run(keras.utils.pack_x_y_sample_weight(*data.pack(tensors)))
            return flat_logs(outputs, name) if is_own and kind != "predict" else outputs

        return function

    def _batch_trace(self, kind: str, data: Dataset, size: int) -> Trace:
        types = tuple(map(traced_type, data.step_inputs(size)[1]))
        key = kind, data.signature(1), types
        return self._trace(key, self._batch_function(kind, data), types)

    def _batch_step(
        self, kind: str, data: Dataset, size: int, problems: list[Problem]
    ) -> _BatchStep | None:
        has_logs = kind != "predict" and overrides(self._model, f"{kind}_step")

        def replay() -> tuple[list[Secret], VariableTape, Any]:
            trace = self._batch_trace(kind, data, size)
            batch, seen = data.step_inputs(size)
            tape = VariableTape.for_step(self._seed)
            return batch, tape, trace.replay(seen, tape, problems)

        def make() -> _BatchStep | None:
            batch, tape, outputs = replay()
            if kind == "train" and not has_logs:
                self._update(outputs, tape, problems)
            if len(problems) > known:
                return None
            logs = ReturnedLogs(self._state, tape, outputs) if has_logs else None
            if data.mask is not None:
                skip_if_empty(tape, batch[-1])
                outputs = row_outputs(outputs, size) if kind == "predict" else outputs
            if logs is None:
                collected = outputs if kind == "predict" else None
                return _BatchStep(Step(self._state, tape, batch, collected), counts)
            if kind not in self._logs and logs.names == self._metric_names():
                warn_of_idle_metrics(self._model, f"{kind}_step", logs.names, tape)
            step = LoggingStep(self._state, tape, batch, lambda: self._logs.update({kind: logs}))
            return _BatchStep(step, counts, logs)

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
        return cached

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
        apply_gradients(self._model, gradients, tape, problems, self._trace)

    def _metric_names(self) -> set[str]:
        return set(self._action_trace("get_metrics_result").structure)

    def _action_trace(self, name: str) -> Trace:
        model = self._model

        def function() -> Any:
            if name != "finalize":
                with self._names.scope("the metrics"):
                    return getattr(model, name)()
            if (optimizer := getattr(model, "optimizer", None)) is not None:
                optimizer.finalize_variable_values(model.trainable_weights)
            return None

        return self._trace(self._action_key(name), function, [])

    def _action_key(self, name: str) -> object:
        """A metric may make its variables when a step first updates it."""
        return name, len(self._model.metrics_variables)

    def _action(self, name: str, problems: list[Problem]) -> Step | None:
        def make() -> Step | None:
            tape, known = VariableTape.for_step(self._seed), len(problems)
            outputs = self._action_trace(name).replay([], tape, problems)
            if len(problems) > known:
                return None
            return Step(self._state, tape, outputs=outputs)

        step: Step | None = self._cached(self._action_key(name), make)
        return step


def _key(kind: str, data: Dataset, size: int) -> object:
    return (kind, data.signature(size)), "step"
