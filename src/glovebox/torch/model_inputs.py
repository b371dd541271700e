"""How columns reach a model that Glovebox calls itself, for a scorer or a private run."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from glovebox.core import tree
from glovebox.core.secret import Secret
from glovebox.core.types import require
from glovebox.torch.columns import as_columns
from glovebox.torch.graph import LazyGraph
from glovebox.torch.provenance import source_of
from glovebox.torch.tensors import SecretTensor, tensor_of
from glovebox.training.batches import Dataset


def require_module(model: object, usage: str) -> None:
    require(
        isinstance(model, torch.nn.Module),
        f"the model must be an nn.Module, not a {type(model).__name__}: call {usage}",
    )


def dataset_of(data: Any) -> Dataset:
    """A list of columns and dicts of them, in the dtypes that a DataLoader would give."""
    require(
        not any(isinstance(column, SecretTensor) for column in tree.leaves(data)),
        "this needs to know how each row is made of a table's cells, which a tensor does not "
        "show. Pass the Secrets themselves, such as table.features([...])",
    )
    return Dataset(*as_columns(data if isinstance(data, list | tuple) else [data]))


def batch_of(graph: LazyGraph, data: Dataset, batch: Sequence[Secret]) -> list[Any]:
    source = source_of(data.secrets)
    tensors: list[Any] = data.pack([tensor_of(graph, secret, source=source) for secret in batch])
    return tensors


def call(model: torch.nn.Module, inputs: Sequence[Any]) -> Any:
    """A dict at the end holds keyword arguments."""
    if isinstance(inputs[-1], Mapping):
        return model(*inputs[:-1], **inputs[-1])
    return model(*inputs)
