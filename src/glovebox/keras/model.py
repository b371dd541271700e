"""SecretModel: Keras's fit, evaluate and predict, run by the enclave."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

import keras

from glovebox.client.session import Handle, Sizes
from glovebox.client.workspace import reserve, working
from glovebox.core import tree
from glovebox.core.secret import Secret, node_of, with_gradient
from glovebox.core.types import TensorType, as_int, require
from glovebox.errors import PolicyError, UnsupportedError
from glovebox.host import Enclave, StrPath, runtime_of
from glovebox.keras import checkpoint
from glovebox.keras.callbacks import Callbacks, CallbackVisibility
from glovebox.keras.data import Batches, Data, as_secrets, split_off
from glovebox.keras.private import PrivateTraining
from glovebox.keras.state import State, refs
from glovebox.keras.steps import Step, Steps, overrides
from glovebox.rows.collect import Collector
from glovebox.rows.feed import Feed
from glovebox.training import checkpoint as files
from glovebox.training.private import Privacy, private_bytes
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
        self._state = State(self._runtime.session)
        # A checkpoint that waits for a model that is not built yet.
        self._restored: dict[str, Handle] | None = None
        # Weights that were trained privately have no label. This gives their checkpoint a key.
        self._private_label: Handle | None = None
        self._steps = Steps(model, self._runtime.session, self._state)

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
        training, held_out = as_secrets(x, y, sample_weight, class_weight), None
        if validation_data is not None:
            require(
                isinstance(validation_data, list | tuple) and 1 <= len(validation_data) <= 3,
                "validation_data must be (x, y) or (x, y, sample_weight)",
            )
            held_out = as_secrets(*[*validation_data, None, None][:3])
        elif validation_split:
            training, held_out = split_off(training, validation_split)
            # As in Keras, class weights are for the training rows alone.
            held_out = held_out if class_weight is None else held_out[:2]
        data = Data(self._runtime, training, reused=epochs > 1 and not privacy)
        passes = {"train": (data, batches := Batches(data, batch_size, steps_per_epoch, shuffle))}
        if privacy:
            epochs, initial_epoch = as_int(epochs, "epochs"), as_int(initial_epoch, "initial_epoch")
            batches.sizes = [1]
        if held_out is not None:
            data, size = (
                Data(self._runtime, held_out, epochs > 1),
                validation_batch_size or batch_size,
            )
            passes["test"] = data, Batches(data, size, validation_steps, False)
        first = self._model._initial_epoch or initial_epoch
        reveals = 0
        if reveal_logs:
            checked = (self._model._should_eval(e, validation_freq) for e in range(first, epochs))
            reveals = max(epochs - first, 0) + (sum(checked) if "test" in passes else 0)
        hooks = self._start(
            passes, callbacks, verbose, reveals, bool(privacy), epochs=epochs, add_history=True
        )
        history, private = self._model.history, None
        if privacy and epochs > first:
            private = PrivateTraining(
                self._runtime, self._model, self._steps, self._state, passes["train"][0]
            )

        hooks.begin("train")
        if privacy and private:
            label = private.label()
            private.begin(privacy, batches, epochs - first)
            self._private_label = label
        logs = None
        for epoch in range(first, epochs):
            self._steps.action("reset_metrics").run()
            hooks.call("on_epoch_begin", epoch)
            if private:
                self._run_privately(private, batches.steps, hooks)
            else:
                self._run("train", *passes["train"], hooks)
            logs = self._logs() if hooks.visibility.totals else {}
            if "test" in passes and self._model._should_eval(epoch, validation_freq):
                try:
                    validated = self._test(*passes["test"], hooks)
                except NoRoomError as error:
                    if not private:
                        raise
                    # The budget is spent, so the run must go on.
                    warnings.warn(f"Validation is left out: {error}", stacklevel=2)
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
        """As `keras.Model.evaluate`. Under a byte budget, the figures spend it.

        With `decrypt=False` they are Secrets, which `Enclave.export` can seal for the owner.
        """
        self._require_compiled("evaluate", y)
        data = Data(self._runtime, as_secrets(x, y, sample_weight))
        batches = Batches(data, batch_size, steps, False)
        hooks = self._start({"test": (data, batches)}, callbacks, verbose, int(decrypt), epochs=1)
        logs = self._test(data, batches, hooks)
        if not decrypt:
            logs = self._secret_logs()
        return logs if return_dict else self._model._flatten_metrics_in_order(logs)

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
        data = Data(self._runtime, as_secrets(x, None, None))
        batches = Batches(data, batch_size, steps, False)
        hooks = self._start({"predict": (data, batches)}, callbacks, verbose, 0, epochs=1)
        collectors: list[Collector] = []

        def keep(parts: list[Secret], steps: int) -> None:
            room = data.feed.sizes.resident // (2 * len(parts) or 1)
            for part in parts[len(collectors) :]:
                rows = len(part) // steps * min(batches.steps, -(-data.rows // batches.size))
                most = TensorType((rows, *part.shape[1:]), part.dtype)
                collectors.append(Collector(self._runtime, most, room))
            for collector, part in zip(collectors, parts, strict=True):
                collector.add(part)

        hooks.begin("predict")
        step = self._run("predict", data, batches, hooks, keep)
        hooks.call("on_predict_end")
        outputs = [collector.finish() for collector in collectors]
        sources = tuple(
            Secret(node_of(secret)) for secret in data.secrets if not node_of(secret).foreign
        )
        return step.pack([with_gradient(output, _no_gradient, sources) for output in outputs])

    def to_keras(self) -> Any:
        """Copy the enclave's weights and optimizer state into the wrapped model, and return it.

        Raises PolicyError, and changes nothing, if a grant does not let the weights out.
        """
        require(
            self._restored is None, "the model is not built yet; call predict or evaluate first"
        )
        self._state.pull(refs(self._model.weights))
        return self._model

    def save(self, path: StrPath) -> None:
        """Write the weights, seeds and optimizer state, sealed under their tables' keys."""
        require(self._model.built, "the model is not built yet, so there is nothing to save")
        named = checkpoint.variables(self._model)
        self._state.push(refs(self._model.weights))
        values = dict(zip(named, self._state.handles(list(named.values())), strict=True))
        if self._private_label is not None:
            values[checkpoint.LABEL] = self._private_label
        files.save(self._runtime.session, values, path)

    def restore(self, path: StrPath) -> None:
        """Continue from what `save` wrote. The tables that it depends on must be loaded first.

        Changes nothing if it raises. A model that is not built yet takes the values on first use.
        """
        self._restored = files.restore(self._runtime.session, path)
        if self._model.built:
            self._take_restored()

    def _require_compiled(self, action: str, y: Any) -> None:
        require(self._model.compiled, f"call model.compile(...) before {action}")
        needs_y = self._model.loss is not None and not overrides(self._model, "compute_loss")
        require(y is not None or not needs_y, "y is missing, and the model's loss needs targets")

    def _start(
        self,
        passes: dict[str, tuple[Data, Batches]],
        callbacks: Any,
        verbose: Any,
        reveals: int,
        private: bool = False,
        **params: Any,
    ) -> Callbacks:
        """All that can refuse a call, before its first step. It will show logs `reveals` times."""
        self._steps.prepare(*[(kind, data, plan.sizes) for kind, (data, plan) in passes.items()])
        self._reserve(passes, private)
        weights = refs(self._model.weights)
        self._state.push(weights)
        if self._restored is not None:
            self._take_restored()
        handles = [h for data, _ in passes.values() for h in data.feed.handles]
        hidden = [handle for handle in [*handles, *self._state.handles(weights)] if not handle.free]
        if hidden and reveals:
            cost = reveals * self._steps.action("get_metrics_result").collected_bytes
            left, kind = self._runtime.session.bytes_left(hidden)
            if left is not None and cost > left:
                raise _metrics_refused(cost, left, kind, fitting="train" in passes)
        params["steps"] = next(iter(passes.values()))[1].steps
        visibility = CallbackVisibility(
            not hidden or reveals > 0, weights=not hidden or private, everything=not hidden
        )
        return Callbacks(callbacks, self._model, self._state, visibility, verbose, **params)

    def _reserve(self, passes: dict[str, tuple[Data, Batches]], private: bool) -> None:
        steps = [
            self._steps.batch_step(kind, data, batches.sizes[0])
            for kind, (data, batches) in passes.items()
        ]
        model = max(step.variable_bytes + step.footprint for step in steps)

        def need(sizes: Sizes) -> int:
            each = [data.working_bytes(sizes) for data, _ in passes.values()]
            if private:  # A run keeps its memory while the model is validated.
                return model + private_bytes(passes["train"][0].plan, sizes) + sum(each[1:])
            return model + max(each)

        reserve(self._runtime.session, need)

    def _take_restored(self) -> None:
        saved, self._restored = self._restored, None
        assert saved is not None
        values = checkpoint.match(self._model, saved)
        self._private_label = saved.get(checkpoint.LABEL)
        self._state.push(())
        self._state.handles(list(values))
        self._state.advance(list(values), list(values.values()))
        self._state.pull()  # So that the learning rate can be read, and set, on the host.

    def _test(self, data: Data, batches: Batches, hooks: Callbacks) -> dict[str, Any]:
        hooks.begin("test")
        self._steps.action("reset_metrics").run()
        batches.restart()
        self._run("test", data, batches, hooks)
        logs = self._logs() if hooks.visibility.totals else {}
        hooks.call("on_test_end", logs)
        return logs

    def _run(
        self,
        kind: str,
        data: Data,
        batches: Batches,
        hooks: Callbacks,
        keep: Callable[[list[Secret], int], None] | None = None,
    ) -> Step:
        """One epoch. `keep` gets each crossing's outputs and steps. Returns the last step run."""
        watched, done, feed = hooks.watch_batches(kind), 0, data.feed
        for positions in batches.epoch():
            rows, start = len(positions), 0
            window = feed.open(positions)
            while start < rows:
                size = min(batches.size, rows - start)
                step = self._steps.batch_step(kind, data, size)
                stride = self._stride(step, feed, size, watched)
                steps = max(1, min(stride, (rows - start) // size))
                hooks.call(f"on_{kind}_batch_begin", done)
                outputs = list(map(self._rows, step.run(window.take(start, (steps, size)))))
                start, done = start + steps * size, done + steps
                if keep:
                    keep(outputs, steps)
                    logs = {"outputs": step.pack(outputs)}
                else:
                    logs = self._logs() if hooks.want_logs(kind) else {}
                hooks.call(f"on_{kind}_batch_end", done - 1, logs)
                if hooks.stopped(kind):
                    return step
            del window  # Two are never in the enclave at once.
        return step

    def _run_privately(self, private: PrivateTraining, steps: int, hooks: Callbacks) -> None:
        """One epoch."""
        stride = private.steps_per_crossing
        if hooks.watch_batches("train"):
            stride = getattr(self._model, "steps_per_execution", 1)
        for done in range(0, steps, stride):
            hooks.call("on_train_batch_begin", done)
            private.advance(taken := min(stride, steps - done))
            logs = self._logs() if hooks.want_logs("train") else {}
            hooks.call("on_train_batch_end", done + taken - 1, logs)
            if hooks.stopped("train"):
                return

    def _stride(self, step: Step, feed: Feed, size: int, watched: bool) -> int:
        """How many steps, with batches of that size, go into one crossing."""
        wanted = getattr(self._model, "steps_per_execution", 1)
        outputs = feed.sizes.chunk // (2 * step.collected_bytes or 1)
        batches = feed.chunk_rows // size
        return wanted if watched else min(step.steps_per_crossing, batches, outputs)

    def _rows(self, collected: Handle) -> Secret:
        """[steps, batch, ...] as [rows, ...]."""
        steps, *shape = collected.type.shape
        return self._runtime.stored(collected).reshape(steps * (shape or [1])[0], *shape[1:])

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
        "decrypt=False and return_dict=True to evaluate, and the result to box.export. A model "
        "stays under the grant that it was trained with; to move it to a newer one, load that, "
        "then save and restore"
    )


def _no_gradient(*_: Secret) -> NoReturn:
    raise UnsupportedError("predict has no gradient; use gb.tensorflow.function(model)(x)")
