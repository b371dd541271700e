"""`fit_private`: DP-SGD for a PyTorch model, on the enclave's one mechanism."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import torch

from glovebox.client import interrupts
from glovebox.client.session import Handle
from glovebox.core.secret import Secret
from glovebox.core.types import require
from glovebox.errors import PolicyError
from glovebox.ops.shape import stack
from glovebox.rows.one_row import OneRow
from glovebox.torch.devices import graph_for
from glovebox.torch.model_inputs import dataset_of, require_module
from glovebox.torch.private_model import MIXING_REMEDY, PrivateModel
from glovebox.torch.private_updates import update_for
from glovebox.torch.provenance import source_of
from glovebox.torch.taping import DeviceValues
from glovebox.training.batches import Batches
from glovebox.training.dp_sgd import start_run, table_label
from glovebox.training.per_example import PerExampleStep
from glovebox.training.private import Privacy, PrivateRun, require_clip_norm

# The enclave's memory for adding up the losses: at all, and for each epoch.
_LOSS_BYTES, _BYTES_PER_EPOCH = 1 << 16, 1 << 13


def fit_private(
    model: torch.nn.Module,
    loss_fn: Callable[..., torch.Tensor],
    optimizer: torch.optim.Optimizer,
    data: Any,
    *,
    batch_size: int,
    epochs: int = 1,
    privacy: Privacy,
) -> Secret:
    """Train with differential privacy, so that `model.cpu()` is allowed under an epsilon grant.

    With `data` as `[x, y]`, each row's loss is `loss_fn(model(x), y)`. Further entries before `y`
    are further arguments, and a dict is keyword arguments. Without `y` it is `loss_fn(model(x))`.

    All of `privacy` is spent before the first step, and a refusal spends nothing. After Ctrl-C, the
    model and the optimizer keep the steps that were taken. Returns each epoch's mean loss, which
    has no noise and so stays secret.
    """
    require_module(model, "fit_private(model, loss_fn, optimizer, [x, y], ...)")
    require(callable(loss_fn), "loss_fn must be a function, such as nn.CrossEntropyLoss()")
    require(isinstance(optimizer, torch.optim.Optimizer), "optimizer must be a PyTorch optimizer")
    require(isinstance(privacy, Privacy), "privacy must be a gb.Privacy(epsilon, delta, clip_norm)")
    require_clip_norm(privacy)
    for name, count in ("batch_size", batch_size), ("epochs", epochs):
        is_count = isinstance(count, Integral) and not isinstance(count, bool) and count > 0
        require(is_count, f"{name} must be a whole number above 0, not {count!r}")
    fit = _PrivateFit(model, loss_fn, optimizer, Batches(dataset_of(data), int(batch_size)))
    return fit.run(privacy, int(epochs))


class _PrivateFit:
    """Making one checks and records the model. `run` spends the budget."""

    def __init__(self, model: Any, loss_fn: Any, optimizer: Any, batches: Batches) -> None:
        self._batches, self._runtime = batches, batches.data.runtime
        graph = graph_for(self._runtime)
        self._row, self._values = OneRow(self._runtime, batches.data.inputs), DeviceValues(graph)
        self._update = update_for(optimizer, graph)
        trainable = PrivateModel(model, loss_fn, self._update, graph)
        self._step = step = PerExampleStep(trainable, batches.data, MIXING_REMEDY)
        self._carried = [variable for variable in step.variables if variable in step.written]
        self._weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        self._done = 0

    def run(self, privacy: Privacy, epochs: int) -> Secret:
        label = table_label(self._runtime, self._row)
        run = self._start(privacy, epochs)
        self._runtime.session.private_label = label
        if source := source_of(self._batches.data.secrets):
            for weight in filter(lambda weight: weight.requires_grad, self._weights):
                source.teach(weight)
        try:
            return stack([self._epoch(run) for _ in range(epochs)])
        except BaseException as error:
            error.add_note(
                f"The run's budget is spent. The model and the optimizer keep its first "
                f"{self._done:,} of {self._batches.steps * epochs:,} steps."
            )
            raise
        finally:
            run.close()

    def _start(self, privacy: Privacy, epochs: int) -> PrivateRun:
        step = self._step
        values = dict(zip(step.variables, self._values.handles(step.variables), strict=True))
        _require_public(list(values.values()))
        tried, spare = self._update.rehearse(step.written)
        _require_public(list(tried.values()))
        spare += _LOSS_BYTES + _BYTES_PER_EPOCH * epochs
        fixed = [variable for variable in step.variables if variable not in step.written]
        return start_run(
            step, self._row, self._batches, values | tried, privacy, epochs, spare, fixed
        )

    def _epoch(self, run: PrivateRun) -> Secret:
        """Its mean loss."""
        runtime, steps = self._runtime, self._batches.steps
        stride = min(self._update.most_steps, run.steps_per_round_trip)
        totals: list[Any] = [0, 0]
        for first in range(0, steps, stride):
            sums = map(runtime.stored, self._advance(run, min(stride, steps - first)))
            totals = runtime.materialize([a + b for a, b in zip(totals, sums, strict=True)])
        mean: Secret = totals[0] / totals[1]
        return mean

    def _advance(self, run: PrivateRun, steps: int) -> list[Handle]:
        """Steps that the enclave has taken cannot be taken again, so Ctrl-C waits for them."""
        with interrupts.deferred():
            new, sums = run.advance(steps, self._values.handles(self._carried))
            self._update.apply(dict(zip(self._carried, new, strict=True)), steps)
            self._done += steps
        return sums


def _require_public(handles: Sequence[Handle]) -> None:
    if not all(handle.free for handle in handles):
        raise PolicyError(
            "a private run starts from public values, but this model or its optimizer has a tensor "
            "that depends on a sealed table, as weights do after an ordinary training step. "
            "Nothing was spent. Make a new model and optimizer, or load weights that are public or "
            "were trained only by fit_private"
        )
