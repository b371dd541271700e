"""Keras's callbacks, for a model whose variables are in the enclave."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from glovebox.core.secret import Secret
from glovebox.errors import PolicyError
from glovebox.keras import internals
from glovebox.keras.state import as_variables, push
from glovebox.training.epochs import Observer
from glovebox.training.state import State

# The model's attributes that a callback may read under any grant.
_PASSIVE = {"built", "history", "metrics_names", "name", internals.INITIAL_EPOCH}
_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}
_NEED_WEIGHTS = (
    keras.callbacks.BackupAndRestore,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.SwapEMAWeights,
)


class CallbackVisibility(NamedTuple):
    """What the grants let callbacks see: each pass's total metrics, the weights, or all."""

    totals: bool
    weights: bool
    everything: bool


class ModelView:
    """What a callback gets as `self.model`. Looking at the weights fetches them first."""

    def __init__(self, model: Any, state: State) -> None:
        vars(self).update(_model=model, _state=state)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._model, name)
        if name in ("metrics", "optimizer"):  # The learning rate can be read under any grant.
            self._state.pull()
        elif name not in _PASSIVE and name not in _STOP_FLAGS.values():
            # Only to_keras may spend a budget on the weights.
            weights = as_variables(self._model.weights)
            if not all(handle.free for handle in self._state.handles(weights)):
                raise PolicyError(f"the table's grant hides the model's {name} from callbacks")
            self._state.pull()
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__("__call__")(*args, **kwargs)


class Callbacks:
    """The callbacks of one call."""

    def __init__(
        self,
        given: Any,
        model: Any,
        state: State,
        visibility: CallbackVisibility,
        verbose: Any,
        **params: Any,
    ) -> None:
        ready = isinstance(given, keras.callbacks.CallbackList)
        own = keras.tree.flatten(given.callbacks if ready else given) if given else []
        _require_visibility(own, visibility)
        self._model, self._state, self.visibility = model, state, visibility
        self._own = [c for c in own if type(c) is not keras.callbacks.ProgbarLogger]
        self._all = keras.callbacks.CallbackList(
            own,
            add_history=params.pop("add_history", False),
            add_progbar=verbose != 0,
            model=ModelView(model, state),
            verbose=verbose,
            **params,
        )
        self._has_bar = verbose not in (0, 2)

    def call(self, hook: str, *args: Any) -> None:
        """Run a hook with the host's variables current, and send back whatever it assigned."""
        overriding = self._overriding(hook)
        # Keras's own callbacks look through `self.model`. Others may hold the model itself.
        if any(map(_runs_users_code, overriding)):
            self._state.pull()
        getattr(self._all, hook)(*args)
        if overriding:
            push(self._state, self._model)

    @property
    def steps_per_execution(self) -> int:
        return int(getattr(self._model, "steps_per_execution", 1))

    def watch_batches(self, kind: str) -> bool:
        """Whether some callback acts around each batch, so that steps cannot run many at a time."""
        return any(self._overriding(f"on_{kind}_batch_{end}") for end in ("begin", "end"))

    def want_logs(self, kind: str) -> bool:
        return self.visibility.everything and (self._has_bar or self.watch_batches(kind))

    def begin(self, kind: str) -> None:
        setattr(self._model, _STOP_FLAGS[kind], False)
        self.call(f"on_{kind}_begin")

    def stopped(self, kind: str) -> bool:
        return bool(getattr(self._model, _STOP_FLAGS[kind]))

    def _overriding(self, hook: str) -> list[Any]:
        """The callbacks that do something in this hook."""
        names = {hook, hook.replace("on_train_batch", "on_batch")}
        return [
            callback
            for callback in self._own
            if any(
                getattr(getattr(callback, name), "__func__", None)
                is not getattr(keras.callbacks.Callback, name)
                for name in names
            )
        ]


class BatchHooks(Observer):
    """Calls the batch hooks of one kind around each round trip of an epoch.

    `metrics` fetches the logs. For predict, `keep` takes the outputs and gives the logs instead.
    """

    def __init__(
        self,
        callbacks: Callbacks,
        kind: str,
        metrics: Callable[[], dict[str, Any]],
        keep: Callable[[int, list[Secret]], dict[str, Any]] | None = None,
    ) -> None:
        self._callbacks, self._kind, self._metrics, self._keep = callbacks, kind, metrics, keep
        self._watched = callbacks.watch_batches(kind)

    def stride(self) -> int | None:
        return self._callbacks.steps_per_execution if self._watched else None

    def before(self, first: int) -> None:
        self._callbacks.call(f"on_{self._kind}_batch_begin", first)

    def after(self, steps: range, outputs: list[Secret]) -> bool:
        if self._keep:
            logs = self._keep(len(steps), outputs)
        else:
            logs = self._metrics() if self._callbacks.want_logs(self._kind) else {}
        self._callbacks.call(f"on_{self._kind}_batch_end", steps[-1], logs)
        return self._callbacks.stopped(self._kind)


def _runs_users_code(callback: Any) -> bool:
    lambdas = isinstance(callback, keras.callbacks.LambdaCallback)
    return lambdas or not type(callback).__module__.startswith("keras.")


def _needs_hidden(callback: Any, visibility: CallbackVisibility) -> bool:
    watches = getattr(callback, "monitor", None) and getattr(callback, "save_best_only", True)
    fetches = isinstance(callback, _NEED_WEIGHTS) or getattr(
        callback, "restore_best_weights", False
    )
    return bool(
        (watches and not visibility.totals)
        or (fetches and not visibility.weights)
        or (isinstance(callback, keras.callbacks.TerminateOnNaN) and not visibility.everything)
    )


def _require_visibility(callbacks: list[Any], visibility: CallbackVisibility) -> None:
    refused = [
        type(callback).__name__ for callback in callbacks if _needs_hidden(callback, visibility)
    ]
    if refused:
        raise PolicyError(
            f"{' and '.join(refused)} would need the loss, the metrics or the weights, which the "
            "table's grant hides. Leave the callback out. Under a byte budget, "
            "fit(reveal_logs=True) lets a callback watch each epoch's figures, but not fetch "
            "weights, as restore_best_weights does"
        )
