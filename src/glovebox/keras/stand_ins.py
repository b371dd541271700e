"""Stand-ins for Keras's callbacks that choose by figures or rates that the host cannot see.

Each takes its callback's place in the list, so that it acts in the same order.
"""

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import keras
import numpy as np

from glovebox.client import interrupts
from glovebox.client.runtime import Runtime
from glovebox.core import tree
from glovebox.core.secret import NotPlainError, Secret, constant, placeholder
from glovebox.core.types import TensorType, require
from glovebox.errors import PolicyError, ShapeError
from glovebox.keras.callback_internals import maximizes
from glovebox.keras.callbacks import Builtin, overridden_methods
from glovebox.keras.learning_rates import LearningRates
from glovebox.ops.elementwise import isfinite
from glovebox.ops.select import astype, where
from glovebox.training.choosing import (
    Objective,
    Patience,
    PatienceProgress,
    Plateau,
    PlateauProgress,
)
from glovebox.training.snapshots import HiddenStop, Snapshot
from glovebox.training.state import State
from glovebox.training.variables import Variable

T = TypeVar("T")

# A schedule is tried on a secret rate for at most so many epochs before the first step.
_CHECKED_EPOCHS = 1000


@dataclass
class FitContext:
    """What the stand-ins of one `fit` share."""

    runtime: Runtime
    state: State
    rates: LearningRates
    # The model's weights, and all the variables that a stop has to rewind.
    weights: list[Variable]
    variables: list[Variable]
    stop: HiddenStop
    # Sends what other callbacks have assigned on the host.
    push: Callable[[], None]
    # The training metrics so far in this epoch.
    metrics: Callable[[], dict[str, Secret]]
    # The logs of the epoch that is ending.
    figures: dict[str, Secret] = field(default_factory=dict)

    def computed(self, secrets: T) -> T:
        """Nested Secrets without their history, which would grow with each epoch."""
        found: T = tree.rebuild(secrets, self.runtime.materialize(tree.leaves(secrets)))
        return found

    def put_back(self, snapshot: Snapshot, condition: Secret) -> None:
        with interrupts.deferred():
            snapshot.put_back(condition)
            self.rates.mark()


class StandIn(Builtin):
    def __init__(self, callback: Any, context: FitContext) -> None:
        super().__init__()
        self.callback, self.context = callback, context

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self.callback.set_model(model)

    def set_params(self, params: Any) -> None:
        super().set_params(params)
        self.callback.set_params(params)

    def prepare(self, figures: dict[str, TensorType]) -> None:
        """Refuse what cannot work. Takes the types of the logs so far, and adds those it logs."""


class _Monitoring(StandIn):
    """Its callback's attributes become Secrets, with the values that they have at the stop."""

    def __init__(self, callback: Any, context: FitContext) -> None:
        super().__init__(callback, context)
        self._attributes: dict[str, Secret] = {}

    def _objective(self, figures: Mapping[str, TensorType]) -> Objective:
        name, monitor = type(self.callback).__name__, self.callback.monitor
        if monitor not in figures:
            lacks_data = f"{monitor}".removeprefix("val_") in figures
            raise ShapeError(
                f"{name} monitors {monitor!r}, which this fit does not log. "
                f"{'Pass validation_data or validation_split, or m' if lacks_data else 'M'}"
                f"onitor one of {', '.join(figures)}"
            )
        require(
            figures[monitor].size == 1,
            f"{name} monitors {monitor!r}, which has shape {figures[monitor].shape}. Monitor a "
            "single number, such as the metric's average",
        )
        return Objective(maximizes(self.callback), abs(float(self.callback.min_delta)))

    def _figure(self) -> Secret | None:
        """None in an epoch without validation."""
        figure = self.context.figures.get(self.callback.monitor)
        return None if figure is None else astype(figure.reshape(()), np.float64)

    def _start(self, *counts: str) -> None:
        self.callback.on_train_begin()
        self._show({"best": constant(np.nan, np.dtype(np.float64))})
        self._show({name: constant(np.int64(0)) for name in counts})

    def _until_stop(self, **values: Secret) -> dict[str, Secret]:
        stopped = self.context.stop.stopped
        return {name: where(stopped, self._attributes[name], new) for name, new in values.items()}

    def _show(self, attributes: dict[str, Secret]) -> None:
        self._attributes.update(attributes)
        vars(self.callback).update(attributes)


class HiddenEarlyStopping(_Monitoring):
    def __init__(self, callback: Any, context: FitContext) -> None:
        super().__init__(callback, context)
        self._progress: PatienceProgress | None = None
        self._best = Snapshot(context.runtime, context.state, context.weights)
        # Whether it saw an epoch before another callback stopped the training.
        self.has_best = constant(False)

    def prepare(self, figures: dict[str, TensorType]) -> None:
        baseline = None if self.callback.baseline is None else float(self.callback.baseline)
        self._rule = Patience(self._objective(figures), float(self.callback.patience), baseline)

    def on_train_begin(self, logs: Any = None) -> None:
        self._start("wait", "best_epoch", "stopped_epoch")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if (figure := self._figure()) is None or epoch < self.callback.start_from_epoch:
            return
        context, new = self.context, self._rule.update(self._progress, epoch, figure)
        attributes = self._until_stop(
            best=new.best,
            wait=new.wait,
            best_epoch=new.best_round,
            stopped_epoch=where(new.stop, np.int64(epoch), 0),
        )
        running = ~context.stop.stopped
        new, attributes, has_best = context.computed((new, attributes, self.has_best | running))
        context.push()
        with interrupts.deferred():
            if self.callback.restore_best_weights:
                self._best.take(new.improved & running)
            self._progress, self.has_best = new, has_best
            self._show(attributes)
            context.stop.request(new.stop)

    def on_train_end(self, logs: Any = None) -> None:
        self.context.push()
        self.context.put_back(self._best, self.has_best)


class HiddenPlateau(_Monitoring):
    def __init__(self, callback: Any, context: FitContext) -> None:
        super().__init__(callback, context)
        self._progress: PlateauProgress | None = None

    def prepare(self, figures: dict[str, TensorType]) -> None:
        callback, rates = self.callback, self.context.rates
        require(
            bool(rates.optimizers),
            f"{type(callback).__name__} sets the rate of model.optimizer, and this model has none. "
            "Pass its optimizer to compile, or leave the callback out",
        )
        require(
            len(rates.variables) == len(rates.optimizers),
            f"{type(callback).__name__} cannot set a learning rate that follows a schedule. Give "
            "the optimizer a number as its learning_rate, or leave the callback out",
        )
        figures.update({name: variable.type for name, variable in rates.variables.items()})
        self._rule = Plateau(
            self._objective(figures),
            float(callback.patience),
            float(callback.factor),
            int(np.ceil(callback.cooldown)),
            float(callback.min_lr),
        )

    def on_train_begin(self, logs: Any = None) -> None:
        self._start("wait", "cooldown_counter")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        context = self.context
        context.push()
        context.figures.update(old_rates := context.rates.read())
        if (figure := self._figure()) is None:
            return
        new, rates = self._rule.update(self._progress, figure, list(old_rates.values()))
        attributes = self._until_stop(best=new.best, wait=new.wait, cooldown_counter=new.cooldown)
        self._progress, rates, attributes = context.computed((new, rates, attributes))
        context.rates.write(rates)
        self._show(attributes)


class HiddenScheduler(StandIn):
    """Gives the schedule a Secret while the rate is secret, and logs the rate."""

    def prepare(self, figures: dict[str, TensorType]) -> None:
        variables = self.context.rates.variables
        figures.update({name: variable.type for name, variable in variables.items()})

    def require_secret_rates(self, epochs: Iterable[int], hidden: bool, plateau: bool) -> None:
        """`hidden` says that the rate is secret now, and `plateau` that each epoch makes it so."""
        rate = placeholder(TensorType((), np.dtype(np.float64)))
        for epoch in itertools.islice(epochs, _CHECKED_EPOCHS):
            hidden = (hidden and isinstance(self._scheduled(epoch, rate), Secret)) or plateau

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.context.push()
        if not self.context.rates.hidden():
            self.callback.on_epoch_begin(epoch, logs)
            self.context.state.push()
            return
        rates = self.context.rates.read().values()
        new = [astype(self._scheduled(epoch, astype(r, np.float64)), r.dtype) for r in rates]
        self.context.rates.write([rate.reshape(()) for rate in new])

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.context.push()
        self.context.figures.update(self.context.rates.read())
        if not self.context.rates.hidden():
            self.callback.on_epoch_end(epoch, logs)

    def _scheduled(self, epoch: int, rate: Secret) -> Any:
        schedule = self.callback.schedule
        try:
            inspect.signature(schedule).bind(epoch, rate)
        except TypeError:
            new = schedule(epoch)
        else:
            try:
                new = schedule(epoch, rate)
            except (NotPlainError, TypeError, ValueError) as error:
                raise PolicyError(
                    "LearningRateScheduler's schedule needs the learning rate as a plain number, "
                    "but a callback that chooses by hidden figures makes it a Secret. Compute the "
                    "new rate from the epoch alone, or by arithmetic on the rate, with gb.maximum "
                    "and gb.where in place of max and if, and without float()"
                ) from error
        require(
            isinstance(new, Secret | float | np.floating),
            f"LearningRateScheduler's schedule must return a float, not {type(new).__name__}",
        )
        return new if isinstance(new, Secret) else np.float64(new)


class HiddenTerminateOnNaN(StandIn):
    """Undoes the steps after a loss that is not finite. As in Keras, that epoch is then ended."""

    def __init__(self, callback: Any, context: FitContext) -> None:
        super().__init__(callback, context)
        self._halt: HiddenStop | None = None

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        context = self.context
        if (loss := context.metrics().get("loss")) is None:
            return
        context.push()
        self._halt = self._halt or HiddenStop(context.runtime, context.state, context.variables)
        self._halt.request(~isfinite(loss))
        self._halt.end_round(batch)

    def end_steps(self) -> Secret | None:
        """Call after an epoch's last step. Gives whether this epoch should be the last."""
        halt, self._halt = self._halt, None
        if halt is None:
            return None
        with interrupts.deferred():
            halt.rewind()
            self.context.rates.mark()
        return halt.stopped

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not np.isfinite(logs.get("loss", 0.0)):  # The logs are revealed, so it can really stop.
            self.model.stop_training = True


_STAND_INS: dict[Any, type[StandIn]] = {
    keras.callbacks.EarlyStopping: HiddenEarlyStopping,
    keras.callbacks.ReduceLROnPlateau: HiddenPlateau,
    keras.callbacks.LearningRateScheduler: HiddenScheduler,
    keras.callbacks.TerminateOnNaN: HiddenTerminateOnNaN,
}


def stand_in_class(callback: Any) -> type[StandIn] | None:
    """None unless the callback is one of Keras's four, with none of its methods replaced."""
    for base, stand_in in _STAND_INS.items():
        if isinstance(callback, base) and not overridden_methods(callback, base):
            return stand_in
    return None
