"""Keras's callbacks, for a model whose variables are in the enclave."""

from typing import Any

import keras

from glovebox.errors import PolicyError
from glovebox.keras.state import State, refs

_PASSIVE = {"built", "history", "metrics_names", "name", "_initial_epoch"}
_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}
_NEED_VALUES = (
    keras.callbacks.BackupAndRestore,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.SwapEMAWeights,
    keras.callbacks.TerminateOnNaN,
)


class ModelView:
    """What a callback gets as `self.model`. Looking at the weights fetches them first."""

    def __init__(self, model: Any, state: State) -> None:
        vars(self).update(_model=model, _state=state, _exposed=False)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._model, name)
        if name == "optimizer":
            self._state.pull(if_free=self._settings())
        elif name == "metrics":
            self._state.pull(if_free=refs(self._model.metrics_variables))
        elif name not in _PASSIVE and name not in _FLAGS.values():
            self._state.pull(refs(self._model.weights))
            vars(self)["_exposed"] = True
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__("__call__")(*args, **kwargs)

    def _settings(self) -> list[Any]:
        """The optimizer's scalars, such as its learning rate and its step count."""
        variables = getattr(getattr(self._model, "optimizer", None), "variables", [])
        return refs(variable for variable in variables if variable.ndim == 0)

    def _push_changes(self) -> None:
        self._state.push(None if self._exposed else self._settings())
        vars(self)["_exposed"] = False


class Callbacks:
    """The callbacks of one call. `visible` says whether they may be given logs."""

    def __init__(
        self, given: Any, model: Any, state: State, visible: bool, verbose: Any, **params: Any
    ) -> None:
        ready = isinstance(given, keras.callbacks.CallbackList)
        self._own = keras.tree.flatten(given.callbacks if ready else given) if given else []
        if not visible:
            _refuse_blind(self._own)
        self._model, self._view = model, ModelView(model, state)
        self.visible = visible
        self.all = keras.callbacks.CallbackList(
            self._own,
            add_history=params.pop("add_history", False),
            add_progbar=verbose != 0,
            model=self._view,
            verbose=verbose,
            **params,
        )
        self._has_bar = verbose not in (0, 2)

    def push_changes(self) -> None:
        """Send the enclave whatever the callbacks have assigned."""
        self._view._push_changes()

    def watch_batches(self, kind: str) -> bool:
        """Whether some callback acts around each batch, so that steps cannot run many at a time."""
        hooks = [f"on_{kind}_batch_begin", f"on_{kind}_batch_end"]
        hooks += ["on_batch_begin", "on_batch_end"] * (kind == "train")
        return any(
            getattr(getattr(callback, hook), "__func__", None)
            is not getattr(keras.callbacks.Callback, hook)
            for callback in self._own
            if type(callback) is not keras.callbacks.ProgbarLogger
            for hook in hooks
        )

    def want_logs(self, kind: str) -> bool:
        return self.visible and (self._has_bar or self.watch_batches(kind))

    def begin(self, kind: str) -> None:
        setattr(self._model, _FLAGS[kind], False)
        getattr(self.all, f"on_{kind}_begin")()

    def stopped(self, kind: str) -> bool:
        return bool(getattr(self._model, _FLAGS[kind]))


def _refuse_blind(callbacks: list[Any]) -> None:
    blind = [
        type(callback).__name__
        for callback in callbacks
        if isinstance(callback, _NEED_VALUES) or getattr(callback, "monitor", None)
    ]
    if blind:
        raise PolicyError(
            f"{' and '.join(blind)} would need the loss, the metrics or the weights, which the "
            "table's grant hides. Leave the callback out, or ask the owner for a wider grant"
        )
