"""Keras's callbacks, for a model whose variables are in the enclave."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras

from glovebox.client.runtime import Runtime
from glovebox.core.secret import Secret
from glovebox.errors import PolicyError
from glovebox.keras import internals
from glovebox.keras.state import as_variables
from glovebox.keras.weights import get_weights, set_weights
from glovebox.training.epochs import Observer
from glovebox.training.state import State

# The model's attributes that a callback may read under any grant.
_PASSIVE = {
    "built",
    "history",
    "metrics_names",
    "name",
    "steps_per_execution",
    internals.INITIAL_EPOCH,
}
_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}
_NEED_WEIGHTS = (
    keras.callbacks.BackupAndRestore,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.SwapEMAWeights,
)
_CHOOSING = (
    keras.callbacks.EarlyStopping,
    keras.callbacks.ReduceLROnPlateau,
    keras.callbacks.TerminateOnNaN,
)


class CallbackVisibility(NamedTuple):
    """What the grants let callbacks see: each pass's total metrics, the weights, or all."""

    totals: bool
    weights: bool
    everything: bool
    # Whether the learning rates are known, and whether the training is differentially private.
    rates: bool
    private: bool


class Builtin(keras.callbacks.Callback):  # type: ignore[misc]
    """A callback of Glovebox's own, which keeps the host's variables current by itself."""


class ModelView:
    """What a callback gets as `self.model`. Looking at the weights fetches them first."""

    def __init__(self, model: Any, state: State) -> None:
        vars(self).update(_model=model, _state=state)

    def keeping_secrets(self, runtime: Runtime) -> "ModelView":
        """For EarlyStopping: `get_weights` gives Secrets, and `set_weights` takes them back."""
        model, state = self._model, self._state

        def put_back(weights: Sequence[Any]) -> None:
            set_weights(runtime, state, model, weights)

        view = ModelView(model, state)
        vars(view).update(
            get_weights=lambda: get_weights(runtime, state, model), set_weights=put_back
        )
        return view

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._model, name)
        # A learning rate can be read, unless it is secret.
        if name in ("metrics", "optimizer") or isinstance(value, keras.optimizers.Optimizer):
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
        given: list[Any],
        model: ModelView,
        state: State,
        push: Callable[[], None],
        visibility: CallbackVisibility,
        verbose: Any,
        **params: Any,
    ) -> None:
        _require_visibility(given, visibility)
        self._model, self._state, self._push, self.visibility = model, state, push, visibility
        self._own = [c for c in given if type(c) is not keras.callbacks.ProgbarLogger]
        self._all = keras.callbacks.CallbackList(
            given,
            add_history=params.pop("add_history", False),
            add_progbar=verbose != 0,
            model=model,
            verbose=verbose,
            **params,
        )
        self._has_bar = verbose not in (0, 2)

    def call(self, hook: str, *args: Any) -> None:
        """Run a hook with the host's variables current, and send back whatever it assigned."""
        overriding = [c for c in self._overriding(hook) if not isinstance(c, Builtin)]
        # Keras's own callbacks look through `self.model`. Others may hold the model itself.
        if any(map(_runs_users_code, overriding)):
            self._state.pull()
        getattr(self._all, hook)(*args)
        if overriding:
            self._push()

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


def listed(callbacks: Any) -> list[Any]:
    """What `fit` and its like take as `callbacks`, as a flat list."""
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return list(callbacks.callbacks)
    return list(keras.tree.flatten(callbacks)) if callbacks else []


def overridden_methods(callback: Any, base: type) -> list[str]:
    return [
        name
        for name, method in inspect.getmembers(base, inspect.isfunction)
        if not name.startswith("__")
        and getattr(getattr(callback, name), "__func__", None) is not method
    ]


def _needs_hidden(callback: Any, visibility: CallbackVisibility) -> bool:
    watches = getattr(callback, "monitor", None) and getattr(callback, "save_best_only", True)
    restores = getattr(callback, "restore_best_weights", False)
    fetches = isinstance(callback, _NEED_WEIGHTS) or (
        restores and not isinstance(callback, keras.callbacks.EarlyStopping)
    )
    return bool(
        (watches and not visibility.totals)
        or (fetches and not visibility.weights)
        or (isinstance(callback, keras.callbacks.TerminateOnNaN) and not visibility.everything)
        or (isinstance(callback, keras.callbacks.ReduceLROnPlateau) and not visibility.rates)
    )


def _remedy(callback: Any, visibility: CallbackVisibility) -> str:
    reveal = "under a byte budget, pass reveal_logs=True to fit"
    if isinstance(callback, keras.callbacks.ReduceLROnPlateau) and not visibility.rates:
        reveal = "assign a number to the learning rate, which is secret, and use reveal_logs=True"
    if isinstance(callback, keras.callbacks.TerminateOnNaN):
        reveal = "look for NaN in net.sealed_history"
    if visibility.private and (isinstance(callback, _CHOOSING) or not visibility.totals):
        return (
            "With privacy=, a choice by hidden figures would make the private weights hidden "
            f"again. Leave the callback out and fix the epochs and rates ahead, or {reveal}"
        )
    if getattr(callback, "save_best_only", False):
        return (
            "To keep the best epoch, use EarlyStopping(restore_best_weights=True), with a "
            "patience as large as epochs if it should never stop, and call net.save after fit"
        )
    if isinstance(callback, _NEED_WEIGHTS):
        return "Leave the callback out. net.save writes a sealed checkpoint, from a callback too"
    for base in _CHOOSING:
        if isinstance(callback, base) and (methods := overridden_methods(callback, base)):
            return (
                f"Keras's own {base.__name__} can act inside the enclave, but this one overrides "
                f"{', '.join(methods)}. Use Keras's, with your code in another callback, "
                f"or {reveal}"
            )
    if getattr(callback, "raise_error", False):
        return "An error would reveal the loss. Leave out raise_error"
    return f"Leave the callback out, or {reveal}"


def _require_visibility(callbacks: list[Any], visibility: CallbackVisibility) -> None:
    refused: dict[str, list[str]] = {}
    for callback in callbacks:
        if _needs_hidden(callback, visibility):
            refused.setdefault(_remedy(callback, visibility), []).append(type(callback).__name__)
    if refused:
        raise PolicyError(
            ".\n".join(
                f"{' and '.join(names)} would need the loss, the metrics or the weights, which the "
                f"table's grant hides. {remedy}"
                for remedy, names in refused.items()
            )
        )
