"""A PyTorch model's forward pass, as a scorer for the owner."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from glovebox.core import tree
from glovebox.core.secret import Secret
from glovebox.errors import ShapeError
from glovebox.sealed.files import StrPath
from glovebox.torch.devices import graph_for
from glovebox.torch.model_inputs import batch_of, call, dataset_of, require_module
from glovebox.torch.reading import secret_of
from glovebox.torch.taping import DeviceValues, attributes_kept, new_seed, taping
from glovebox.torch.tensors import SecretTensor
from glovebox.training import scorer
from glovebox.training.variables import VariableTape


def export_scorer(model: torch.nn.Module, x: Any, path: StrPath) -> None:
    """Seal the model, in eval mode, with the way from a table's columns to `x`, for the owner.

    `x` is a Secret, a list of the model's arguments, or a dict of its keyword arguments. None of
    its rows go into the file. The owner runs it with `glovebox score`, and needs no PyTorch.
    """
    require_module(model, "export_scorer(model, x, path)")
    data = dataset_of(x).unfiltered()
    graph = graph_for(data.runtime)
    if any(not isinstance(weight, SecretTensor) for weight in model.parameters()):
        model = copy.deepcopy(model).to(graph.device)
    seed = new_seed(graph)

    def forward(batch: Sequence[Secret]) -> tuple[dict[str, Secret], VariableTape]:
        tape = VariableTape.for_step(seed)
        with attributes_kept(model), torch.no_grad(), taping(graph, tape):
            outputs = call(model.eval(), batch_of(graph, data, batch))
            if isinstance(outputs, list | tuple) and len(outputs) == 1:
                (outputs,) = outputs
            named = scorer.named_outputs(tree.map_leaves(_secret_or_none, outputs))
        if not named:
            raise ShapeError(
                "a scorer needs a model that returns tensors, alone or in a tuple or dict"
            )
        return named, tape

    scorer.export_scorer(DeviceValues(graph), data, forward, path)


def _secret_or_none(output: Any) -> Secret | None:
    """Others, such as a decoder's cache, are no scores."""
    return secret_of(output) if isinstance(output, SecretTensor) else None
