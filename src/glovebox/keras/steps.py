"""Turns a model's training, test and prediction steps into loops for the enclave."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from glovebox.client.session import Handle, Session
from glovebox.core import tree
from glovebox.core.secret import Secret, node_of, placeholder, type_of
from glovebox.core.types import TensorType
from glovebox.errors import UnsupportedError
from glovebox.keras.data import Data
from glovebox.keras.requirements import has_forward_pass, require_spare_axis, require_step
from glovebox.keras.requirements import overrides as overrides
from glovebox.keras.state import State
from glovebox.keras.training import apply_gradients, gradients_of, loss_function
from glovebox.tensorflow.naming import Names
from glovebox.tensorflow.replay import Problem
from glovebox.tensorflow.trace import Trace, refusing_left_overs
from glovebox.tensorflow.variables import Variables, tensor_type
from glovebox.training.loop import Loop

_CACHED = 32


class Step:
    """A compiled step. It advances `state`, and collects the tensors of `structure`.

    It takes batches that are ready, so it depends neither on where they come from nor on how many
    rows there are.
    """

    def __init__(
        self,
        session: Session,
        state: State,
        variables: Variables,
        outputs: Any,
        batch: Sequence[Secret] = (),
    ) -> None:
        self._state = state
        self._written = list(variables.written)
        self._read = [ref for ref in variables.versions if ref not in variables.written]
        self.structure = tree.map_leaves(lambda leaf: leaf is not None, outputs)
        # The numbers of categories that its lookups are known to have room for.
        self.categories = np.array([node_of(part).op.categories for part in batch])
        self._collected = [leaf for leaf in tree.leaves(outputs) if leaf is not None]
        require_spare_axis(self._collected, "outputs")
        self._loop = Loop(
            session,
            carried=[(variables.versions[ref][0], new) for ref, new in variables.written.items()],
            scanned=batch,
            fixed=[variables.versions[ref][0] for ref in self._read],
            collected=self._collected,
        )
        self.steps_per_crossing = self._loop.steps_per_crossing
        # Its variables may not be in the enclave yet.
        inputs = sum(type_of(versions[0]).nbytes for versions in variables.versions.values())
        self.variable_bytes, self.footprint = inputs, self._loop.footprint
        self.collected_bytes = sum(type_of(y).nbytes for y in self._collected)

    def run(self, batches: Sequence[Handle] = ()) -> list[Handle]:
        """One step for each entry of the `batches`, or just one, in one crossing."""
        held = self._state.handles(self._written + self._read)
        inputs = [*held[: len(self._written)], *batches, *held[len(self._written) :]]
        new, collected = self._loop.run(batches[0].type.shape[0] if batches else 1, inputs)
        self._state.advance(self._written, new)
        return collected

    def pack(self, values: Sequence[Any]) -> Any:
        remaining = iter(values)
        return tree.map_leaves(lambda given: next(remaining) if given else None, self.structure)


class Steps:
    """Traces and compiles steps when they are first needed, and keeps the recent ones."""

    def __init__(self, model: Any, session: Session, state: State) -> None:
        self._model, self._session, self._state = model, session, state
        self._names = Names("the model")
        self._version: object = None
        self._cache: dict[object, Any] = {}
        self._seed = tf.Variable(np.random.randint(2**31, size=2), dtype=tf.int64, trainable=False)

    def prepare(self, *needs: tuple[str, Data, Sequence[int]]) -> None:
        """Compile each kind of step for its batches, or list all that is unsupported.

        Once a full batch has run, a short one of a new size is left until it is reached.
        """
        model, problems = self._model, list[Problem]()
        for kind, data, sizes in needs:
            require_step(model, kind)
            require_spare_axis(data.secrets, "data")
            with refusing_left_overs():
                self._build(kind, data, sizes[0])
        # Compiling the model again, or freezing a layer, outdates every trace.
        layers = [(id(layer), layer.trainable) for layer in model._flatten_layers()]
        weights = list(map(id, model.trainable_weights))
        version = (getattr(model, "_loss_tracker", None), getattr(model, "optimizer", None))
        if self._version != (*version, layers, weights):
            self._version, self._cache = (*version, layers, weights), {}
        for kind, data, sizes in needs:
            known = _key(kind, data, sizes[0]) in self._cache
            for size in sizes[:1] if known else sizes:
                self._batch_step(kind, data, size, problems)
            if kind != "predict":
                self._action("get_metrics_result", problems)
        self._names.refuse(problems)

    def batch_step(self, kind: str, data: Data, size: int) -> Step:
        return self._checked(lambda problems: self._batch_step(kind, data, size, problems))

    def action(self, name: str) -> Step:
        """A step without data: reset_metrics, get_metrics_result or finalize."""
        return self._checked(lambda problems: self._action(name, problems))

    def loss(self, data: Data, batch: Sequence[Secret]) -> tuple[Secret, Variables]:
        """The first half of a training step, for a caller that makes the gradients itself."""
        variables, problems = self._variables(), list[Problem]()
        loss = self._batch_trace("train", data, len(batch[0])).replay(batch, variables, problems)
        self._names.refuse(problems)
        return loss, variables

    def update(self, gradients: list[Any], variables: Variables) -> None:
        """The second half."""
        problems: list[Problem] = []
        self._apply(gradients, variables, problems)
        self._names.refuse(problems)

    def _checked(self, make: Callable[[list[Problem]], Step | None]) -> Step:
        problems: list[Problem] = []
        step = make(problems)
        self._names.refuse(problems)
        assert step is not None
        return step

    def cached(self, key: object, make: Callable[[], Any]) -> Any:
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

        trace: Trace = self.cached(("trace", key), make)
        return trace

    def _build(self, kind: str, data: Data, size: int) -> None:
        if not has_forward_pass(self._model):
            return  # Its own step builds the parts that it uses, while it is traced.
        types = data.batch_types(size)
        batch = data.pack(keras.KerasTensor(type.shape, type.dtype.name) for type in types)
        if kind != "predict":
            self._model._symbolic_build(data_batch=batch)
        elif not self._model.built:
            self._model(batch[0])

    def _variables(self) -> Variables:
        def seed() -> Secret:
            if self._seed.ref() not in variables.written:
                variables.write(self._seed, variables.first(self._seed) + np.array([1, 0]))
            return variables.first(self._seed)

        variables = Variables(lambda variable: placeholder(tensor_type(variable)), seed)
        return variables

    def _batch_trace(self, kind: str, data: Data, size: int) -> Trace:
        model = self._model
        run = {"test": model.test_step, "predict": model.predict_step}.get(kind)

        def function(*tensors: Any) -> Any:
            with self._names.scope("the loss"):
                return (run or loss_function(model))(data.pack(tensors))

        return self._trace((kind, data.signature(size)), function, data.batch_types(size))

    def _batch_step(self, kind: str, data: Data, size: int, problems: list[Problem]) -> Step | None:
        model = self._model

        def replay() -> tuple[list[Secret], Variables, Any]:
            trace = self._batch_trace(kind, data, size)
            batch = list(map(placeholder, data.batch_types(size), data.categories))
            variables = self._variables()
            return batch, variables, trace.replay(batch, variables, problems)

        def returned() -> set[str]:
            return set(self._batch_trace(kind, data, size).structure)

        def make() -> Step | None:
            batch, variables, outputs = replay()
            if kind == "train":
                self._update(outputs, variables, problems)
            own_test = kind == "test" and overrides(model, "test_step")
            if own_test and returned() != set(model.get_metrics_result()):
                problems.append(Problem("", "a test_step that returns other than its metrics"))
            if len(problems) > known:
                return None
            collected = outputs if kind == "predict" else None
            return Step(self._session, self._state, variables, collected, batch)

        known, counts = len(problems), np.array(data.categories)
        step: Step | None = self.cached(_key(kind, data, size), make)
        if step is not None and (counts > step.categories).any():
            # A replay checks the model's lookups against more categories. The program is the same.
            replay()
            if len(problems) > known:
                return None
            step.categories = counts
        return step

    def _update(self, loss: Secret | None, variables: Variables, problems: list[Problem]) -> None:
        if not self._model.trainable_weights:
            warnings.warn("The model does not have any trainable weights.", stacklevel=2)
            return
        try:
            gradients = gradients_of(loss, self._model.trainable_weights, variables)
        except UnsupportedError as error:
            problems.append(Problem("", str(error)))
            return
        self._apply(gradients, variables, problems)

    def _apply(self, gradients: list[Any], variables: Variables, problems: list[Problem]) -> None:
        def trace(key: object, function: Callable[..., None], types: list[TensorType]) -> Trace:
            def scoped(*tensors: Any) -> None:
                with self._names.scope(f"optimizer {type(self._model.optimizer).__name__}"):
                    function(*tensors)

            return self._trace(key, scoped, types)

        apply_gradients(self._model, gradients, variables, problems, trace)

    def _action(self, name: str, problems: list[Problem]) -> Step | None:
        model = self._model

        def function() -> Any:
            if name == "finalize":
                return model.optimizer.finalize_variable_values(model.trainable_weights)
            with self._names.scope("the metrics"):
                return getattr(model, name)()

        def make() -> Step | None:
            variables, known = self._variables(), len(problems)
            outputs = self._trace(name, function, []).replay([], variables, problems)
            if len(problems) > known:
                return None
            return Step(self._session, self._state, variables, outputs)

        step: Step | None = self.cached(name, make)
        return step


def _key(kind: str, data: Data, size: int) -> object:
    return (kind, data.signature(size)), "step"
