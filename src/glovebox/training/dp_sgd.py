"""Trains a model's variables by DP-SGD. The enclave samples the batches."""

import logging
from collections.abc import Collection, Iterable, Mapping

from glovebox.client.runtime import Runtime
from glovebox.client.session import Handle
from glovebox.errors import PolicyError
from glovebox.rows.one_row import OneRow
from glovebox.training.batches import Batches
from glovebox.training.epochs import Observer
from glovebox.training.filtered import zero_unless
from glovebox.training.per_example import PerExampleStep
from glovebox.training.private import Privacy, PrivateRun
from glovebox.training.state import State
from glovebox.training.steps import Step
from glovebox.training.variables import Variable


def start_run(
    step: PerExampleStep,
    row: OneRow,
    batches: Batches,
    values: Mapping[Variable, Handle],
    privacy: Privacy,
    epochs: int,
    spare: int,
    fixed: Collection[Variable] = (),
) -> PrivateRun:
    """Spend the budget. The run's state is the step's variables, but for those that stay `fixed`.

    Fixed ones are never copied, and what depends only on them and on the row may be cached.
    """
    data = batches.data
    constants = {variable: data.runtime.stored(values[variable]) for variable in fixed}
    new, gradients, increments = step.on(row.values[: len(data.secrets)], constants)
    if data.mask is not None:
        keep = row.values[-1].reshape(())
        gradients = [zero_unless(gradient, keep) for gradient in gradients]
        increments = [zero_unless(increment, keep) for increment in increments]
    carried = [place for place, variable in enumerate(step.variables) if variable not in constants]
    _tell_of_persons(data.runtime, row)
    return PrivateRun(
        data.runtime.session,
        row,
        [(step.old[place], new[place]) for place in carried],
        list(zip(step.means, gradients, strict=True)),
        increments,
        [values[step.variables[place]] for place in carried],
        privacy,
        batches.size / row.rows,
        batches.steps * epochs,
        spare,
    )


def _tell_of_persons(runtime: Runtime, row: OneRow) -> None:
    person, _ = runtime.session.budget(row.columns).unit
    if person:
        logging.getLogger("glovebox").warning(
            "Glovebox: the grant protects persons, so a step takes at most one row for each %r. "
            "With m rows a person, batches and gradients are about m times smaller. Adam makes up "
            "for the scale; with SGD, multiply the learning rate by m. See docs/persons.md.",
            person,
        )


def table_label(runtime: Runtime, row: OneRow) -> Handle:
    """A zero with the table's label, to seal weights under that have lost theirs."""
    return runtime.handles([runtime.stored(row.columns[0])[:0].sum()])[0]


class PrivateTraining:
    """Making one only prepares. `begin` spends the budget.

    `batches` gives the expected batch size and the steps of an epoch. `between` are the steps that
    the caller runs between epochs and after them. They must not fail for lack of memory once the
    budget is spent, so the run reserves theirs too, and the `kept_bytes` that they leave behind.
    """

    def __init__(
        self,
        state: State,
        batches: Batches,
        row: OneRow,
        step: PerExampleStep,
        between: Iterable[Step] = (),
        kept_bytes: int = 0,
    ) -> None:
        if layers := state.secret_statistics(step.variables):
            raise PolicyError(
                f"a private run starts from public values, but {' and '.join(layers)} learnt "
                "statistics from a sealed table, without noise. Adapt on public rows, as in "
                "net.adapt(layer, array); give Normalization a public mean and variance, or "
                'Discretization public bin_boundaries; or use table.features(ranges="schema")'
            )
        self._state, self._batches, self._row, self._step = state, batches, row, step
        self._runtime = batches.data.runtime
        self._spare = sum(3 * other.variable_bytes + 2 * other.loop.footprint for other in between)
        self._spare += kept_bytes

    def begin(self, privacy: Privacy, epochs: int) -> None:
        step, label = self._step, table_label(self._runtime, self._row)
        state = dict(zip(step.variables, self._state.handles(step.variables), strict=True))
        self._run = start_run(step, self._row, self._batches, state, privacy, epochs, self._spare)
        self._state.set_private_label(step.written, label)

    def run_epoch(self, observer: Observer | None = None) -> None:
        observer = observer or Observer()
        total, stride = self._batches.steps, observer.stride() or self._run.steps_per_round_trip
        for first in range(0, total, stride):
            steps = range(first, min(first + stride, total))
            observer.before(first)
            self._advance(len(steps))
            if observer.after(steps, []):
                return

    def _advance(self, steps: int) -> None:
        runtime, state, step = self._runtime, self._state, self._step
        new, sums = self._run.advance(steps, state.handles(step.variables))
        moved = {v: h for v, h in zip(step.variables, new, strict=True) if v in step.written}
        state.advance(list(moved), list(moved.values()))
        pairs = zip(state.handles(step.metrics), sums, strict=True)
        totals = [runtime.stored(old) + runtime.stored(more) for old, more in pairs]
        state.advance(step.metrics, runtime.handles(totals))
