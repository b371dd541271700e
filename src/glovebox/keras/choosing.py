"""The choices that one `fit` leaves to the enclave: when to stop, what to keep, and the rates."""

import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from glovebox.client import interrupts
from glovebox.core.secret import Secret, constant
from glovebox.core.types import TensorType
from glovebox.keras.callbacks import CallbackVisibility
from glovebox.keras.runner import Runner
from glovebox.keras.stand_ins import (
    FitContext,
    HiddenEarlyStopping,
    HiddenPlateau,
    HiddenScheduler,
    HiddenTerminateOnNaN,
    StandIn,
    stand_in_class,
)
from glovebox.keras.state import as_variables
from glovebox.ops.select import where
from glovebox.training.snapshots import HiddenStop, Snapshot
from glovebox.training.steps import Step
from glovebox.training.variables import Variable
from glovebox.wire.codec import NoRoomError


class Choices:
    """Holds the `callbacks` of a fit, with a stand-in for each that must act in the enclave."""

    def __init__(self, runner: Runner, steps: Sequence[Step], callbacks: list[Any]) -> None:
        self._runner, self._steps, self.callbacks = runner, steps, callbacks
        self._written = dict.fromkeys(v for step in steps for v in step.written)
        weights = as_variables(runner.model.weights)
        rewound = dict.fromkeys([*self._written, *weights, *runner.rates.variables.values()])
        self._settings = list({v: None for step in steps for v in step.read if v not in rewound})
        self._first_settings: list[int] | None = None
        self._logs_shown = True
        # A push reads every variable, and only another callback can have assigned to one.
        others = not all(map(stand_in_class, callbacks))
        self.context = FitContext(
            runner.runtime,
            runner.state,
            runner.rates,
            weights,
            list(rewound),
            HiddenStop(runner.runtime, runner.state, rewound),
            runner.push if others else lambda: None,
            lambda: flattened(runner.secret_logs("train", batch=True)),
        )

    def copied_bytes(self) -> int:
        """The size of the copies of variables that the stand-ins keep, if the logs are hidden."""
        stops = [c for c in self._originals if stand_in_class(c) is HiddenEarlyStopping]
        halts = [c for c in self._originals if stand_in_class(c) is HiddenTerminateOnNaN]
        best = _size([v for v in self.context.weights if v in self._written])
        wholes = bool(stops or halts) + len(halts)
        return wholes * _size(list(self._written)) + best * sum(
            bool(callback.restore_best_weights) for callback in stops
        )

    def substitute(self, visibility: CallbackVisibility) -> None:
        self._logs_shown = visibility.totals
        blind = not visibility.totals or not visibility.rates

        def replaced(callback: Any) -> Any:
            stand_in = stand_in_class(callback)
            needed = {
                HiddenEarlyStopping: not visibility.totals and not visibility.private,
                HiddenPlateau: blind and not visibility.private,
                HiddenScheduler: blind,
                HiddenTerminateOnNaN: not visibility.everything
                and not visibility.private
                and not getattr(callback, "raise_error", False),
            }
            return stand_in(callback, self.context) if stand_in and needed[stand_in] else callback

        self.callbacks = list(map(replaced, self.callbacks))

    def prepare(self, figures: dict[str, TensorType], epochs: range) -> None:
        """Make every check that can refuse. The callbacks must have their model."""
        for stand_in in self._of(StandIn):
            stand_in.prepare(figures)
        hidden, plateau = bool(self.context.rates.hidden()), bool(self._of(HiddenPlateau))
        for scheduler in self._of(HiddenScheduler):
            scheduler.require_secret_rates(epochs, hidden, plateau)
        if self._of(HiddenEarlyStopping, HiddenTerminateOnNaN):
            self._require_room()
        if choosers := self._of(HiddenEarlyStopping, HiddenPlateau):
            names = " and ".join(dict.fromkeys(type(c.callback).__name__ for c in choosers))
            logging.getLogger("glovebox").warning(
                "Glovebox: the choices of %s stay in the enclave. All %d epochs run, and the model "
                "ends as it would in Keras. On the host, a learning rate that depends on them "
                "reads as NaN, and the optimizer's other variables are out of date. To show the "
                "owner what happened, pass net.sealed_history to box.export.",
                names,
                len(epochs),
            )

    def end_steps(self) -> None:
        """Call after an epoch's last training step."""
        for stand_in in self._of(HiddenTerminateOnNaN):
            if (halted := stand_in.end_steps()) is not None and not self._logs_shown:
                self.context.stop.request(halted)

    def end_epoch(self, epoch: int) -> None:
        """Call after the callbacks, as those behind the one that stops still act in its epoch."""
        self.context.stop.end_round(epoch)
        if self._first_settings is None and self._may_stop:
            self._first_settings = self._setting_ids()

    def rewind(self) -> None:
        """Undo the epochs after the stop."""
        if not self._may_stop:
            return
        with interrupts.deferred():
            self.context.stop.rewind()
            self.context.rates.mark()
        if self._first_settings is not None:
            ids = zip(self._settings, self._first_settings, self._setting_ids(), strict=True)
            if changed := [variable.name for variable, old, new in ids if old != new]:
                warnings.warn(
                    f"A callback assigned to {', '.join(changed)} in every epoch that ran, and the "
                    "last value stays, even if the training stopped earlier in the enclave.",
                    stacklevel=5,
                )

    def abandon(self, epoch: int, finalize: Callable[[], object]) -> None:
        """After an exception. If Keras would have stopped before it, end as Keras would have."""
        if not self._may_stop:
            return
        context = self.context
        with interrupts.deferred():
            self.end_steps()
            context.stop.end_round(epoch)
            interrupted = Snapshot(context.runtime, context.state, context.variables)
            interrupted.take()
            context.stop.rewind()
            finalize()
            for stand_in in self._of(HiddenEarlyStopping):
                stand_in.on_train_end()
            context.put_back(interrupted, ~context.stop.stopped)

    def columns(self, epochs: Secret) -> dict[str, Secret]:
        """Which of these epochs came after the stop, and which was best, where that applies."""
        stop, found = self.context.stop, {}
        watching = [c for c in self.callbacks if _is_early_stopping(c)]
        if watching or self._of(HiddenTerminateOnNaN):
            found["after_stop"] = stop.stopped & (epochs > stop.last_round)
        if watching:
            # The last callback to restore its weights decides. If none does, the first one.
            restoring = [c for c in watching if _original(c).restore_best_weights]
            best = constant(np.int64(-1))
            for callback in [*reversed(watching), *restoring]:
                if isinstance(callback, HiddenEarlyStopping):
                    best = where(callback.has_best, callback.callback.best_epoch, best)
                elif getattr(callback, "best", None) is not None:
                    best = constant(np.int64(getattr(callback, "best_epoch", -1)))
            found["best"] = epochs == best
        return found

    @property
    def _originals(self) -> list[Any]:
        return list(map(_original, self.callbacks))

    @property
    def _may_stop(self) -> bool:
        return not self._logs_shown and bool(self._of(HiddenEarlyStopping, HiddenTerminateOnNaN))

    def _of(self, *classes: type) -> list[Any]:
        return [callback for callback in self.callbacks if isinstance(callback, classes)]

    def _setting_ids(self) -> list[int]:
        return [handle.id for handle in self.context.state.handles(self._settings)]

    def _require_room(self) -> None:
        """The copies are first made in the second epoch, which would be late to fail."""
        limit, copies = self._runner.runtime.session.sizes.limit, self.copied_bytes()
        model = max(step.variable_bytes for step in self._steps) + _size(list(self._written))
        if model + copies > limit:
            raise NoRoomError(
                f"stopping inside the enclave keeps {copies:,} bytes of copies of the model's "
                f"variables, beside at least {model:,} for training, and the enclave has "
                f"{limit:,}. Raise `serve --memory`, or leave out restore_best_weights or the "
                "callback that stops"
            )


def flattened(logs: dict[str, Any]) -> dict[str, Any]:
    """Nested logs as callbacks get them: flat, and in the order of their names."""
    flat: dict[str, Any] = {}
    for name, value in sorted(logs.items()):
        if value is not None:
            flat.update(flattened(value) if isinstance(value, dict) else {name: value})
    return flat


def _original(callback: Any) -> Any:
    return callback.callback if isinstance(callback, StandIn) else callback


def _is_early_stopping(callback: Any) -> bool:
    return isinstance(_original(callback), keras.callbacks.EarlyStopping)


def _size(variables: Sequence[Variable]) -> int:
    return sum(variable.type.nbytes for variable in variables)
