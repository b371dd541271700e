"""How columns reach a model that Glovebox calls itself, for a scorer or a private run."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from glovebox.core.secret import Secret
from glovebox.core.types import require
from glovebox.torch.columns import as_columns
from glovebox.torch.graph import LazyGraph
from glovebox.torch.tensors import tensor_of
from glovebox.training.batches import Dataset


def require_module(model: object, usage: str) -> None:
    require(
        isinstance(model, torch.nn.Module),
        f"the model must be an nn.Module, not a {type(model).__name__}: call {usage}",
    )


def dataset_of(data: Any) -> Dataset:
    """A list of columns and dicts of them, in the dtypes that a DataLoader would give."""
    return Dataset(*as_columns(data if isinstance(data, list | tuple) else [data]))


def batch_of(graph: LazyGraph, data: Dataset, batch: Sequence[Secret]) -> list[Any]:
    tensors: list[Any] = data.pack([tensor_of(graph, secret) for secret in batch])
    return tensors


def call(model: torch.nn.Module, inputs: Sequence[Any]) -> Any:
    """A dict at the end holds keyword arguments."""
    if isinstance(inputs[-1], Mapping):
        return model(*inputs[:-1], **inputs[-1])
    return model(*inputs)
