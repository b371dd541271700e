"""SecretModel: Keras's fit, evaluate and predict, run by the enclave."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

import keras

from glovebox.client.workspace import working
from glovebox.core.secret import Secret, node_of, with_gradient
from glovebox.core.types import require
from glovebox.errors import ShapeError, UnsupportedError
from glovebox.host import Enclave, StrPath, runtime_of
from glovebox.keras import adapting, internals, scoring, slips, weights
from glovebox.keras.adapting_lookups import LOOKUPS, adapt_lookups
from glovebox.keras.callbacks import BatchHooks, Callbacks, listed
from glovebox.keras.checkpoint import named_variables
from glovebox.keras.data import as_batches, as_secrets, require_all_steps, split_off
from glovebox.keras.fitting import Fit
from glovebox.keras.requirements import is_built, require_compiled
from glovebox.keras.runner import Runner
from glovebox.keras.state import fetch
from glovebox.ops.axes import as_int
from glovebox.training import checkpoint
from glovebox.training.batches import Batches, Dataset
from glovebox.training.epochs import Predictions
from glovebox.training.private import Privacy, require_clip_norm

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
        self._runner = Runner(model, self._runtime)
        self._state, self._steps = self._runner.state, self._runner.steps
        self._sealed_history: Callable[[], dict[str, Secret]] | None = None

    def __repr__(self) -> str:
        return f"SecretModel({self._model.name!r})"

    @property
    def sealed_history(self) -> dict[str, Secret]:
        """The last `fit`'s logs as Secrets, under any grant, for `Enclave.export`.

        Each has a row for each `epoch`, which counts from 0. A figure that an epoch lacks is NaN.
        With EarlyStopping, `after_stop` marks the epochs that were undone, and `best` the best.
        """
        if self._sealed_history is None:
            raise ShapeError("there is no history yet; call fit first")
        return self._sealed_history()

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
        Where they are hidden, EarlyStopping, ReduceLROnPlateau and TerminateOnNaN act inside the
        enclave: every epoch runs, and the model ends as it would in Keras.
        Raises UnsupportedError before the first step, listing every part that cannot run.

        With `privacy` the enclave trains by DP-SGD, and the weights may leave it. It samples each
        batch itself, `batch_size` rows on average. All epochs are paid for before the first step.
        """
        require_compiled(self._model, "fit", y, private=privacy is not None)
        require(
            isinstance(validation_freq, list)
            or (isinstance(validation_freq, int) and validation_freq > 0),
            "validation_freq must be a positive integer or a list of epochs",
        )
        require(
            privacy is None or isinstance(privacy, Privacy),
            "privacy must be gb.Privacy(epsilon, delta, clip_norm)",
        )
        if privacy is not None:
            require_clip_norm(privacy)
        epochs, initial_epoch = as_int(epochs, "epochs"), as_int(initial_epoch, "initial_epoch")
        training, held_out = as_secrets(self._model, x, y, sample_weight, class_weight), None
        if validation_data is not None:
            require(
                isinstance(validation_data, list | tuple) and 1 <= len(validation_data) <= 3,
                "validation_data must be (x, y) or (x, y, sample_weight)",
            )
            held_out = as_secrets(self._model, *[*validation_data, None, None][:3])
        elif validation_split:
            training, held_out = split_off(self._runtime, training, validation_split, bool(privacy))
            # As in Keras, class weights are for the training rows alone.
            held_out = held_out if class_weight is None else held_out[:2]
        data = Dataset(self._runtime, training, reused=epochs > 1 and not privacy)
        require_all_steps(data, None if privacy else steps_per_epoch, "steps_per_epoch")
        passes = {"train": (batches := as_batches(data, batch_size, steps_per_epoch, shuffle))}
        if privacy:
            batches.sizes = [1]
        if held_out is not None:
            data = Dataset(self._runtime, held_out, reused=epochs > 1)
            passes["test"] = as_batches(data, validation_batch_size or batch_size, validation_steps)
        for each in passes.values():
            slips.check_targets(self._model, each.data)
        span = range(internals.resumed_epoch(self._model) or initial_epoch, epochs)
        fit = Fit(
            self._runner, passes, span, validation_freq, callbacks, verbose, reveal_logs, privacy
        )
        fit.begin()
        self._sealed_history = fit.sealed_history
        try:
            fit.run()
        finally:  # Let go of the fit, and so of what it holds in the enclave.
            self._sealed_history = fit.sealed_history().copy
        return fit.history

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
        require_compiled(self._model, "evaluate", y)
        data = Dataset(self._runtime, as_secrets(self._model, x, y, sample_weight))
        batches = as_batches(data, batch_size, steps)
        slips.check_targets(self._model, data)
        hooks = self._start("test", batches, callbacks, verbose, reveals=int(decrypt))
        secrets, logs = self._runner.test(batches, hooks)
        if not decrypt:
            logs = secrets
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
        require_all_steps(data, steps, "steps")
        batches = as_batches(data, batch_size, steps, in_place=True)
        hooks = self._start("predict", batches, callbacks, verbose)
        predictions = Predictions(batches)
        pack = self._steps.batch_step("predict", data, batches.size).pack

        def keep(steps: int, outputs: list[Secret]) -> dict[str, Any]:
            predictions.add(steps, outputs)
            return {"outputs": pack(outputs)}

        hooks.begin("predict")
        self._runner.run("predict", batches, BatchHooks(hooks, "predict", dict, keep))
        hooks.call("on_predict_end")
        sources = tuple(Secret(node) for node in map(node_of, data.secrets) if not node.foreign)
        return pack([with_gradient(y, _no_gradient, sources) for y in predictions.finish()])

    @_in_workspace
    def adapt(self, layer: Any, x: Any) -> None:
        """As `layer.adapt(x)`. What the layer learns from Secrets stays in the enclave."""
        require(
            self._runner.restored is None or isinstance(layer, LOOKUPS),
            "the restored checkpoint waits for the model to be built, and would then replace what "
            "adapt learns. Call predict or evaluate first, or adapt before you restore",
        )
        adapt = adapt_lookups if isinstance(layer, LOOKUPS) else adapting.adapt
        adapt(self._runtime, self._state, layer, x)

    @_in_workspace
    def export_scorer(self, x: Any, path: StrPath) -> None:
        """Seal the model for the owner, who runs it on new rows with `glovebox score`.

        `x` is the model's input, as `predict` takes it. The scorer holds how `x` is computed from
        its table's columns, and none of the rows.
        """
        data = Dataset(self._runtime, as_secrets(self._model, x, None, None)).unfiltered()
        scoring.require_stateless(self._model)
        self._start("predict", as_batches(data, 2, None))
        scoring.export_scorer(self._model, self._state, self._steps, data, path)

    def get_weights(self) -> list[Secret]:
        """As `keras.Model.get_weights`, but each weight is a Secret. It spends no budget."""
        self._require_restored()
        self._runner.push()
        return weights.get_weights(self._runtime, self._state, self._model)

    def set_weights(self, values: Sequence[Any]) -> None:
        """As `keras.Model.set_weights`, in the enclave, from Secrets or plain arrays."""
        self._require_restored()
        self._runner.push()
        weights.set_weights(self._runtime, self._state, self._model, values)

    def to_keras(self) -> Any:
        """Copy the enclave's weights and optimizer state into the wrapped model, and return it.

        Raises PolicyError, and changes nothing, if a grant does not let the weights out.
        """
        self._require_restored()
        self._runner.rates.push()
        fetch(self._state, self._model)
        return self._model

    def save(self, path: StrPath) -> None:
        """Write the weights, seeds and optimizer state, sealed under their tables' keys."""
        require(is_built(self._model), "the model is not built yet, so there is nothing to save")
        if os.fspath(path).endswith((".keras", ".h5")):
            warnings.warn(
                "SecretModel.save writes a sealed checkpoint, which SecretModel.restore reads and "
                "Keras cannot. For a file in Keras's format, call to_keras().save(path).",
                stacklevel=2,
            )
        named = named_variables(self._model)
        self._runner.push()
        checkpoint.save(self._state, named, path)

    def restore(self, path: StrPath) -> None:
        """Continue from what `save` wrote. The tables that it depends on must be loaded first.

        Changes nothing if it raises. A model that is not built yet takes the values on first use.
        """
        self._runner.restored = checkpoint.Checkpoint(self._runtime.session, path)
        if is_built(self._model):
            self._runner.take_restored()

    def _require_restored(self) -> None:
        waiting = self._runner.restored is not None
        require(not waiting, "the model is not built yet; call predict or evaluate first")

    def _start(
        self, kind: str, batches: Batches, callbacks: Any = None, verbose: Any = 0, reveals: int = 0
    ) -> Callbacks:
        """Make every check that can refuse one pass. It will decrypt its logs `reveals` times."""
        runner, passes = self._runner, {kind: batches}
        visibility = runner.start(passes, runner.prepare(passes), {kind: reveals})
        return runner.callbacks(
            listed(callbacks), visibility, verbose, epochs=1, steps=batches.steps
        )


def _no_gradient(*_: Secret) -> NoReturn:
    raise UnsupportedError("predict has no gradient; use gb.tensorflow.function(model)(x)")
