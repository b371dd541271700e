"""The epochs of one `fit`."""

import numbers
import warnings
from typing import Any

import numpy as np

from glovebox.client import interrupts
from glovebox.core.secret import Secret, constant
from glovebox.core.types import TensorType
from glovebox.errors import Error
from glovebox.keras import internals, slips
from glovebox.keras.callbacks import Builtin, listed
from glovebox.keras.choosing import Choices, flattened
from glovebox.keras.runner import Runner
from glovebox.keras.state import begin_training
from glovebox.rows.one_row import OneRow
from glovebox.training.batches import Batches
from glovebox.training.dp_sgd import PrivateTraining
from glovebox.training.history import SecretHistory
from glovebox.training.parallel.loops import split_loops
from glovebox.training.private import Privacy
from glovebox.wire.codec import NoRoomError


class Fit:
    """Making one checks the model, the grants and the callbacks. Then `begin` it, and `run` it.

    `passes` has the batches to "train" on, and perhaps those to "test" on.
    """

    def __init__(
        self,
        runner: Runner,
        passes: dict[str, Batches],
        epochs: range,
        validation_freq: int | list[int],
        callbacks: Any,
        verbose: Any,
        reveal_logs: bool,
        privacy: Privacy | None,
    ) -> None:
        self._runner, self._passes, self._epochs = runner, dict(passes), epochs
        self._frequency, self._privacy = validation_freq, privacy
        steps = runner.prepare(passes)
        self._choices = choices = Choices(runner, steps, listed(callbacks))
        figures = self._figure_types()
        reveals = {}
        if reveal_logs:
            reveals = {"train": len(epochs), "test": sum(map(self._validates, epochs))}
        kept = choices.copied_bytes() + SecretHistory.bytes_for(len(epochs), len(figures))
        visibility = runner.start(passes, steps, reveals, bool(privacy), kept)
        runner.rates.require_known()
        slips.check_adapted(runner.model)
        choices.substitute(visibility)
        self._hooks = runner.callbacks(
            [*choices.callbacks, _LogReader(choices.context.figures)],
            visibility,
            verbose,
            epochs=epochs.stop,
            steps=passes["train"].steps,
            add_history=True,
        )
        choices.prepare(figures, epochs)
        self.history = runner.model.history
        if not visibility.totals:
            self.history.history = slips.HiddenHistory(self.history.history)
        self._figures, self._finalized = SecretHistory(runner.runtime), False
        self._private = self._prepare_private() if privacy and epochs else None
        self._loops = split_loops(runner.runtime)

    def begin(self) -> None:
        """A private run spends its budget here, or is refused."""
        begin_training(self._runner.state, self._runner.model)
        self._hooks.begin("train")
        if self._privacy and self._private:
            self._private.begin(self._privacy, len(self._epochs))

    def run(self) -> None:
        hooks, logs, epoch = self._hooks, None, self._epochs.start
        try:
            for epoch in self._epochs:
                logs = self._run_epoch(epoch)
                if hooks.stopped("train"):
                    break
            with interrupts.deferred():
                self._choices.rewind()
                self._finalize()
            hooks.call("on_train_end", logs)
        except BaseException as error:
            self._abandon(epoch, error)
            raise
        finally:
            if self._loops is not None:
                self._loops.replicas.clear()

    def sealed_history(self) -> dict[str, Secret]:
        """Of the epochs so far."""
        figures, first = self._figures.columns(), self._epochs.start
        epochs = constant(np.arange(first, first + len(self._figures)))

        def unused(name: str) -> str:
            return unused(f"{name}_") if name in figures else name

        marks = {unused(name): column for name, column in self._choices.columns(epochs).items()}
        return {unused("epoch"): epochs, **figures, **marks}

    def _run_epoch(self, epoch: int) -> dict[str, Any]:
        runner, hooks, figures = self._runner, self._hooks, self._choices.context.figures
        runner.steps.action("reset_metrics").run()
        hooks.call("on_epoch_begin", epoch)
        if self._private:
            self._private.run_epoch(runner.batch_hooks("train", hooks))
        else:
            runner.train(self._passes["train"], runner.batch_hooks("train", hooks), self._loops)
        self._choices.end_steps()
        secrets = self._passes["train"].data.unless_empty(runner.secret_logs("train"))
        logs = runner.revealed(secrets) if hooks.visibility.totals else {}
        if self._validates(epoch):
            held_out, shown = self._validate()
            secrets.update(_prefixed(held_out))
            logs.update(_prefixed(shown))
        figures.clear()
        figures.update(flattened(secrets))
        hooks.call("on_epoch_end", epoch, logs)
        with interrupts.deferred():
            self._figures.add(figures)
            self._choices.end_epoch(epoch)
        try:
            self._figures.compact()
        except NoRoomError:
            if not self._private:  # Its budget is spent, so a private run must go on.
                raise
        return logs

    def _validates(self, epoch: int) -> bool:
        model = self._runner.model
        return "test" in self._passes and internals.should_validate(model, epoch, self._frequency)

    def _validate(self) -> tuple[dict[str, Any], dict[str, Any]]:
        try:
            return self._runner.test(self._passes["test"], self._hooks)
        except NoRoomError as error:
            if not self._private:
                raise
            # The budget is spent, so the run must go on.
            warnings.warn(f"Validation is left out: {error}", stacklevel=6)
            del self._passes["test"]
            return {}, {}

    def _finalize(self) -> None:
        """At most once, or averaged weights would replace the best ones."""
        if self._epochs.stop > 0 and not self._finalized:
            self._runner.steps.action("finalize").run()
            self._finalized = True

    def _abandon(self, epoch: int, cause: BaseException) -> None:
        try:
            self._choices.abandon(epoch, self._finalize)
        except (Error, KeyboardInterrupt) as error:
            cause.add_note(
                f"The epochs after an early stop, if there was one, were not undone: {error!r}"
            )

    def _figure_types(self) -> dict[str, TensorType]:
        types = {kind: self._runner.logs_step(kind).output_types for kind in self._passes}
        return flattened(types["train"] | _prefixed(types.get("test", {})))

    def _prepare_private(self) -> PrivateTraining:
        runner, batches = self._runner, self._passes["train"]
        row = OneRow(runner.runtime, batches.data.inputs)
        step = runner.steps.per_example_step(batches.data)
        between = [*map(runner.steps.action, ("reset_metrics", "finalize"))]
        between.append(runner.logs_step("train"))
        spare = SecretHistory.bytes_for(len(self._epochs), len(self._figure_types()))
        return PrivateTraining(runner.state, batches, row, step, between, spare)


class _LogReader(Builtin):
    """Comes last, and takes the numbers that callbacks have added to an epoch's logs."""

    def __init__(self, figures: dict[str, Secret]) -> None:
        super().__init__()
        self._figures = figures

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for name, value in logs.items():
            if isinstance(value, numbers.Real) and name not in self._figures:
                rate = name.startswith("learning_rate")
                self._figures[name] = constant(value, np.dtype(np.float32 if rate else np.float64))


def _prefixed(logs: dict[str, Any]) -> dict[str, Any]:
    return {f"val_{name}": value for name, value in logs.items()}
