"""SecretModel: Keras's fit, evaluate and predict, run by the enclave."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

import keras

from glovebox.client.workspace import working
from glovebox.core import tree
from glovebox.core.secret import Secret, node_of, with_gradient
from glovebox.core.types import require
from glovebox.errors import PolicyError, UnsupportedError
from glovebox.host import Enclave, StrPath, runtime_of
from glovebox.keras import adapting, internals, scoring
from glovebox.keras.adapting_lookups import LOOKUPS, adapt_lookups
from glovebox.keras.callbacks import BatchHooks, Callbacks, CallbackVisibility
from glovebox.keras.checkpoint import named_variables, restore
from glovebox.keras.data import as_batches, as_secrets, split_off
from glovebox.keras.requirements import overrides
from glovebox.keras.state import begin_training, fetch, push, state_for, weights_of
from glovebox.keras.steps import Steps
from glovebox.ops.axes import as_int
from glovebox.rows.one_row import OneRow
from glovebox.tensorflow.derived import require_adapted
from glovebox.training import checkpoint
from glovebox.training.batches import Batches, Dataset
from glovebox.training.dp_sgd import PrivateTraining
from glovebox.training.epochs import Predictions, reserve_memory, run_epoch
from glovebox.training.private import Privacy
from glovebox.wire.codec import NoRoomError

P = ParamSpec("P")
T = TypeVar("T")


def _in_workspace(
    method: Callable[Concatenate["SecretModel", P], T],
) -> Callable[Concatenate["SecretModel", P], T]:
    @functools.wraps(method)
    def wrapped(self: "SecretModel", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with working(self._runtime.session):
            return method(self, *args, **kwargs)

    return wrapped


class SecretModel:
    """A compiled Keras model whose steps run in `box`, on Secrets or plain arrays.

    Weights, optimizer state and metrics move to the enclave on first use and stay there. The
    wrapped model's own variables are left alone until `to_keras`, or until a callback reads them.
    """

    def __init__(self, model: Any, box: Enclave) -> None:
        require(isinstance(model, keras.Model), "SecretModel takes a keras.Model, then an Enclave")
        require(isinstance(box, Enclave), "SecretModel takes a keras.Model, then an Enclave")
        if keras.config.backend() != "tensorflow":
            raise UnsupportedError("Keras must use TensorFlow; set KERAS_BACKEND=tensorflow")
        self._model, self._box, self._runtime = model, box, runtime_of(box)
        self._state = state_for(self._runtime.session, model)
        # A checkpoint that waits for a model that is not built yet.
        self._restored: checkpoint.Checkpoint | None = None
        self._steps = Steps(model, self._state)

    def __repr__(self) -> str:
        return f"SecretModel({self._model.name!r})"

    @_in_workspace
    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: Any = True,
        class_weight: Any = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | list[int] = 1,
        *,
        reveal_logs: bool = False,
        privacy: Privacy | None = None,
    ) -> Any:
        """As `keras.Model.fit`. The History and the logs are empty where the grant hides them.

        Under a byte budget they are empty too, unless `reveal_logs` spends it on each epoch's.
        Raises UnsupportedError before the first step, listing every part that cannot run.

        With `privacy` the enclave trains by DP-SGD, and the weights may leave it. It samples each
        batch itself, `batch_size` rows on average. All epochs are paid for before the first step.
        """
        self._require_compiled("fit", y)
        require(self._model.optimizer is not None, "fit needs a model compiled with an optimizer")
        require(
            isinstance(validation_freq, list)
            or (isinstance(validation_freq, int) and validation_freq > 0),
            "validation_freq must be a positive integer or a list of epochs",
        )
        require(
            privacy is None or isinstance(privacy, Privacy),
            "privacy must be gb.Privacy(epsilon, delta, clip_norm)",
        )
        training, held_out = as_secrets(self._model, x, y, sample_weight, class_weight), None
        if validation_data is not None:
            require(
                isinstance(validation_data, list | tuple) and 1 <= len(validation_data) <= 3,
                "validation_data must be (x, y) or (x, y, sample_weight)",
            )
            held_out = as_secrets(self._model, *[*validation_data, None, None][:3])
        elif validation_split:
            training, held_out = split_off(training, validation_split)
            # As in Keras, class weights are for the training rows alone.
            held_out = held_out if class_weight is None else held_out[:2]
        data = Dataset(self._runtime, training, reused=epochs > 1 and not privacy)
        passes = {"train": (batches := as_batches(data, batch_size, steps_per_epoch, shuffle))}
        if privacy:
            epochs, initial_epoch = as_int(epochs, "epochs"), as_int(initial_epoch, "initial_epoch")
            batches.sizes = [1]
        if held_out is not None:
            data = Dataset(self._runtime, held_out, reused=epochs > 1)
            passes["test"] = as_batches(data, validation_batch_size or batch_size, validation_steps)
        first = internals.resumed_epoch(self._model) or initial_epoch
        reveals = 0
        if reveal_logs:
            checked = (
                internals.should_validate(self._model, e, validation_freq)
                for e in range(first, epochs)
            )
            reveals = max(epochs - first, 0) + (sum(checked) if "test" in passes else 0)
        hooks = self._start(
            passes, callbacks, verbose, reveals, bool(privacy), epochs=epochs, add_history=True
        )
        history, private = self._model.history, None
        if privacy and epochs > first:
            private = self._prepare_private(batches)

        begin_training(self._state, self._model)
        hooks.begin("train")
        if privacy and private:
            private.begin(privacy, epochs - first)
        logs = None
        for epoch in range(first, epochs):
            self._steps.action("reset_metrics").run()
            hooks.call("on_epoch_begin", epoch)
            if private:
                private.run_epoch(BatchHooks(hooks, "train", self._logs))
            else:
                self._run("train", batches, BatchHooks(hooks, "train", self._logs))
            logs = self._logs() if hooks.visibility.totals else {}
            if "test" in passes and internals.should_validate(self._model, epoch, validation_freq):
                try:
                    validated = self._test(passes["test"], hooks)
                except NoRoomError as error:
                    if not private:
                        raise
                    # The budget is spent, so the run must go on.
                    warnings.warn(f"Validation is left out: {error}", stacklevel=3)
                    validated, passes = {}, {"train": passes["train"]}
                logs.update({f"val_{name}": value for name, value in validated.items()})
            hooks.call("on_epoch_end", epoch, logs)
            if hooks.stopped("train"):
                break
        if epochs > 0:
            self._steps.action("finalize").run()
        hooks.call("on_train_end", logs)
        return history

    @_in_workspace
    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Any = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
        *,
        decrypt: bool = True,
    ) -> Any:
        """As `keras.Model.evaluate`. Under a byte budget, the metrics spend it.

        With `decrypt=False` they are Secrets, which `Enclave.export` can seal for the owner.
        """
        self._require_compiled("evaluate", y)
        data = Dataset(self._runtime, as_secrets(self._model, x, y, sample_weight))
        batches = as_batches(data, batch_size, steps)
        hooks = self._start({"test": batches}, callbacks, verbose, int(decrypt), epochs=1)
        logs = self._test(batches, hooks)
        if not decrypt:
            logs = self._secret_logs()
        return logs if return_dict else internals.metrics_in_order(self._model, logs)

    @_in_workspace
    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        """As `keras.Model.predict`, but each output is a Secret."""
        data = Dataset(self._runtime, as_secrets(self._model, x, None, None))
        batches = as_batches(data, batch_size, steps)
        hooks = self._start({"predict": batches}, callbacks, verbose, 0, epochs=1)
        predictions = Predictions(batches)
        pack = self._steps.batch_step("predict", data, batches.size).pack

        def keep(steps: int, outputs: list[Secret]) -> dict[str, Any]:
            predictions.add(steps, outputs)
            return {"outputs": pack(outputs)}

        hooks.begin("predict")
        self._run("predict", batches, BatchHooks(hooks, "predict", self._logs, keep))
        hooks.call("on_predict_end")
        sources = tuple(Secret(node) for node in map(node_of, data.secrets) if not node.foreign)
        return pack([with_gradient(y, _no_gradient, sources) for y in predictions.finish()])

    @_in_workspace
    def adapt(self, layer: Any, x: Any) -> None:
        """As `layer.adapt(x)`. What the layer learns from Secrets stays in the enclave."""
        adapt = adapt_lookups if isinstance(layer, LOOKUPS) else adapting.adapt
        adapt(self._runtime, self._state, layer, x)

    @_in_workspace
    def export_scorer(self, x: Any, path: StrPath) -> None:
        """Seal the model for the owner, who runs it on new rows with `glovebox score`.

        `x` is the model's input, as `predict` takes it. The scorer holds how `x` is computed from
        its table's columns, and none of the rows.
        """
        data = Dataset(self._runtime, as_secrets(self._model, x, None, None))
        self._start({"predict": as_batches(data, None, None)}, None, 0, 0, epochs=1)
        scoring.export_scorer(self._runtime, self._model, self._state, self._steps, data, path)

    def to_keras(self) -> Any:
        """Copy the enclave's weights and optimizer state into the wrapped model, and return it.

        Raises PolicyError, and changes nothing, if a grant does not let the weights out.
        """
        require(
            self._restored is None, "the model is not built yet; call predict or evaluate first"
        )
        fetch(self._state, self._model)
        return self._model

    def save(self, path: StrPath) -> None:
        """Write the weights, seeds and optimizer state, sealed under their tables' keys."""
        require(self._model.built, "the model is not built yet, so there is nothing to save")
        if os.fspath(path).endswith((".keras", ".h5")):
            warnings.warn(
                "SecretModel.save writes a sealed checkpoint, which SecretModel.restore reads and "
                "Keras cannot. For a file in Keras's format, call to_keras().save(path).",
                stacklevel=2,
            )
        named = named_variables(self._model)
        push(self._state, self._model)
        checkpoint.save(self._state, named, path)

    def restore(self, path: StrPath) -> None:
        """Continue from what `save` wrote. The tables that it depends on must be loaded first.

        Changes nothing if it raises. A model that is not built yet takes the values on first use.
        """
        self._restored = checkpoint.Checkpoint(self._runtime.session, path)
        if self._model.built:
            self._take_restored()

    def _require_compiled(self, action: str, y: Any) -> None:
        require(self._model.compiled, f"call model.compile(...) before {action}")
        needs_y = self._model.loss is not None and not overrides(self._model, "compute_loss")
        require(y is not None or not needs_y, "y is missing, and the model's loss needs targets")

    def _start(
        self,
        passes: dict[str, Batches],
        callbacks: Any,
        verbose: Any,
        reveals: int,
        private: bool = False,
        **params: Any,
    ) -> Callbacks:
        """Make every check that can refuse a call. It will decrypt its logs `reveals` times."""
        self._steps.prepare(*[(kind, b.data, b.sizes) for kind, b in passes.items()])
        steps = [
            (b, self._steps.batch_step(kind, b.data, b.sizes[0])) for kind, b in passes.items()
        ]
        reserve_memory(steps, private)
        push(self._state, self._model)
        if self._restored is not None:
            self._take_restored()
        trained_on = self._state.trained_on.copy()
        for kind, batches in passes.items():
            trained_on.check(batches.data.secrets)
            if kind == "train":
                trained_on.add(batches.data.secrets)
        handles = [handle for batches in passes.values() for handle in batches.data.feed.handles]
        require_adapted(self._model)
        handles += self._state.handles(weights_of(self._model))
        hidden = [handle for handle in handles if not handle.free]
        if hidden and reveals:
            cost = reveals * self._steps.action("get_metrics_result").output_bytes
            left = self._runtime.session.budget(hidden)
            if left.bytes is not None and cost > left.bytes:
                raise _metrics_refused(cost, left.bytes, left.kind, fitting="train" in passes)
        self._state.trained_on = trained_on
        params["steps"] = next(iter(passes.values())).steps
        visibility = CallbackVisibility(
            not hidden or reveals > 0, weights=not hidden or private, everything=not hidden
        )
        return Callbacks(callbacks, self._model, self._state, visibility, verbose, **params)

    def _prepare_private(self, batches: Batches) -> PrivateTraining:
        row = OneRow(self._runtime, batches.data.secrets)
        step = self._steps.per_example_step(batches.data)
        between = map(self._steps.action, ("reset_metrics", "get_metrics_result", "finalize"))
        return PrivateTraining(self._state, batches, row, step, between)

    def _take_restored(self) -> None:
        saved, self._restored = self._restored, None
        assert saved is not None
        restore(self._model, self._state, saved)

    def _test(self, batches: Batches, hooks: Callbacks) -> dict[str, Any]:
        hooks.begin("test")
        self._steps.action("reset_metrics").run()
        batches.restart()
        self._run("test", batches, BatchHooks(hooks, "test", self._logs))
        logs = self._logs() if hooks.visibility.totals else {}
        hooks.call("on_test_end", logs)
        return logs

    def _run(self, kind: str, batches: Batches, hooks: BatchHooks) -> None:
        run_epoch(batches, functools.partial(self._steps.batch_step, kind, batches.data), hooks)

    def _secret_logs(self) -> dict[str, Any]:
        step = self._steps.action("get_metrics_result")
        logs: dict[str, Any] = step.pack([self._runtime.stored(handle)[0] for handle in step.run()])
        return logs

    def _logs(self) -> dict[str, Any]:
        values = self._box.decrypt(self._secret_logs())
        logs: dict[str, Any] = tree.map_leaves(lambda v: v if v.ndim else float(v), values)
        return logs


def _metrics_refused(cost: int, left: int, grant: str, fitting: bool) -> PolicyError:
    if grant == "void":
        return PolicyError("the table's grant is void; ask the owner for a new one")
    cause = {
        "bytes": f"these figures take {cost:,} bytes, and the table's grant has {left:,} left",
        "private": "a loss or a metric is computed from the rows without noise, and the table's "
        "grant lets back only models that were trained with privacy=",
        "default": "a loss or a metric depends on the rows, and the table's grant lets nothing "
        "back to the host",
    }[grant]
    instead = "Ask for fewer epochs' logs" if left else "Leave out reveal_logs"
    return PolicyError(
        f"{cause}. {f'{instead}, or seal' if fitting else 'Seal'} the figures for the owner: pass "
        "decrypt=False and return_dict=True to evaluate, and the result to box.export. If you have "
        "since got a wider grant, the model is still under the one that it was trained with: load "
        "the table with the new grant, then save and restore the model"
    )


def _no_gradient(*_: Secret) -> NoReturn:
    raise UnsupportedError("predict has no gradient; use gb.tensorflow.function(model)(x)")
