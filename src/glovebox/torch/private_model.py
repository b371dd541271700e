"""A PyTorch model and its loss for one row. PyTorch's own autograd gives the row's gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from glovebox.core.secret import Secret
from glovebox.core.types import FLOAT64, require
from glovebox.errors import PolicyError, UnsupportedError
from glovebox.torch.graph import LazyGraph
from glovebox.torch.model_inputs import batch_of, call
from glovebox.torch.private_updates import Update
from glovebox.torch.reading import secret_of
from glovebox.torch.taping import StorageVariable, attributes_kept, new_seed, taping
from glovebox.torch.tensors import SecretTensor
from glovebox.training.batches import Dataset
from glovebox.training.factors import factored
from glovebox.training.variables import ArrayVariable, Variable, VariableTape

MIXING_REMEDY = (
    "Leave out x - x.mean(0) and other ops along the batch axis, mixup, and losses of a whole "
    "batch, such as a contrastive one. Give recurrent and attention layers batch_first=True. A "
    'loss with class weights needs reduction="sum", as its mean divides by the batch\'s weights'
)
_BATCH_NORMS = (
    *(torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d),
    torch.nn.SyncBatchNorm,
)


class _AutogradTape(VariableTape):
    found: list[Secret | None]

    def gradients(self, loss: Secret, weights: Sequence[Variable]) -> list[Secret | None]:
        return self.found


class PrivateModel:
    """A `Trainable`. Its metrics are the sum of the rows' losses, and their number."""

    def __init__(
        self, model: torch.nn.Module, loss_fn: Callable[..., Any], update: Update, graph: LazyGraph
    ) -> None:
        _require_no_batch_statistics(model)
        self._model, self._loss_fn, self._graph = model, loss_fn, graph
        self._seed = new_seed(graph)
        self._tensors, self.update = update.weights, update.record
        self.weights: list[Variable] = [StorageVariable(weight.store) for weight in update.weights]
        self.metrics: list[Variable] = [ArrayVariable(n, np.zeros(())) for n in ("loss", "rows")]

    def loss(self, data: Dataset, batch: Sequence[Secret]) -> tuple[Secret, VariableTape]:
        tape, rows = _AutogradTape.for_step(self._seed), len(batch[0])
        with attributes_kept(self._model), torch.enable_grad(), taping(self._graph, tape):
            buffers = dict(self._model.named_buffers())
            loss = self._mean_loss(batch_of(self._graph, data, batch), rows)
            _require_same_buffers(buffers, self._model)
            if rows == 1:
                tape.found = self._gradients(loss)
            value = secret_of(loss)
        if not tape.written.keys().isdisjoint(self.weights):
            raise UnsupportedError(
                "this model changes its weights in its forward pass, as an Embedding with max_norm "
                "does. A private run changes them only by the optimizer, so leave that out"
            )
        for metric, more in zip(self.metrics, (value.astype(FLOAT64), 1.0), strict=True):
            tape.write(metric, tape.read(metric) + more)
        return value, tape

    def _mean_loss(self, batch: list[Any], rows: int) -> torch.Tensor:
        inputs, targets = (batch[:-1], batch[-1:]) if len(batch) > 1 else (batch, [])
        try:
            loss = self._loss_fn(call(self._model, inputs), *targets)
        except Exception as error:
            if rows == 1:  # Two rows have been tried already.
                error.add_note(
                    "fit_private gives the model one row at a time, in a batch of 1. If the code "
                    "has squeeze(), name the axis, as in squeeze(-1)."
                )
            raise
        require(
            isinstance(loss, SecretTensor) and loss.requires_grad and loss.numel() in (1, rows),
            "loss_fn must return a tensor that depends on the weights, with one number in all or "
            "one for each row",
        )
        return loss.mean() if loss.ndim else loss

    def _gradients(self, loss: torch.Tensor) -> list[Secret | None]:
        with torch.autograd.set_multithreading_enabled(False):
            found = torch.autograd.grad(loss, self._tensors, allow_unused=True)
        return [None if gradient is None else factored(secret_of(gradient)) for gradient in found]


def _require_no_batch_statistics(model: torch.nn.Module) -> None:
    for name, layer in model.named_modules():
        learns = layer.training and getattr(layer, "track_running_stats", False)
        if learns or (isinstance(layer, _BATCH_NORMS) and layer.running_mean is None):
            raise PolicyError(
                f"a private run takes one row at a time, but the layer {name!r} "
                f"({type(layer).__name__}) takes statistics of its batches. Nothing was spent. Use "
                "nn.GroupNorm or nn.LayerNorm, or call eval() on a layer that has public statistics"
            )


def _require_same_buffers(before: dict[str, torch.Tensor], model: torch.nn.Module) -> None:
    """A buffer of a new shape is a cache, which each row can compute again."""
    for name, buffer in model.named_buffers():
        if before.get(name, buffer) is not buffer and before[name].shape == buffer.shape:
            raise UnsupportedError(
                f"this model assigns a new tensor to its buffer {name!r} in each forward pass, "
                "which a private run would lose. Change the buffer in place, or leave it fixed"
            )
