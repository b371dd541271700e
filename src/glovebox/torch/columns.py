"""A model's data: what the user may give for it, and a batch's columns as tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from glovebox.client.runtime import Runtime
from glovebox.client.session import Handle
from glovebox.core import tree
from glovebox.core.graph import Node, Stored
from glovebox.core.secret import Secret, constant, node_of
from glovebox.core.types import INT64, require
from glovebox.errors import UnsupportedError
from glovebox.ops.meaning import has_kind
from glovebox.torch.dtypes import enclave_dtype
from glovebox.torch.graph import SecretStorage
from glovebox.torch.reading import secret_of
from glovebox.torch.tensors import SecretTensor
from glovebox.torch.translation import plain_array
from glovebox.torch.values import LazyValue
from glovebox.training.lazy_batches import LazyBatch


def as_columns(data: Any) -> tuple[Runtime, Any]:
    """The data's enclave, and the data as Secrets with one number of rows, nested as it was.

    Tensors keep their dtypes. Other floats get PyTorch's default dtype, and integers are int64.
    """
    if isinstance(data, torch.utils.data.TensorDataset):
        data = list(data.tensors)
    columns = _convert(data)
    secrets = tree.leaves(columns)
    shapes = [secret.shape for secret in secrets]
    require(
        shapes and all(shape and shape[0] == shapes[0][0] for shape in shapes),
        f"the data needs columns with one number of rows, but their shapes are {shapes}",
    )
    require(shapes[0][0], "the data has no rows")
    runtime = next(filter(None, (node_of(secret).runtime for secret in secrets)), None)
    if runtime is None:
        raise UnsupportedError(
            "none of this data is in an enclave. Take columns from a table that box.load gave, "
            "or pass plain arrays through box.encrypt"
        )
    return runtime, columns


def _convert(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _convert(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_convert, value))
    if isinstance(value, SecretTensor):
        value.store.fill()
        value.store.graph.cut()
        return secret_of(value)
    if isinstance(value, torch.Tensor):
        return constant(plain_array(value))
    if not isinstance(value, Secret | np.ndarray):
        raise UnsupportedError(
            f"found {type(value).__name__} in the data. Pass columns, such as "
            '[table.features([...]), table["label"]]: Secrets, tensors or arrays, in a list or a '
            "dict. Transform them before that, or transform each batch in the loop"
        )
    secret = value if isinstance(value, Secret) else constant(value)
    if secret.dtype.kind == "f":
        return secret.astype(enclave_dtype(torch.get_default_dtype()))
    refused_later = has_kind(secret, "id") or has_kind(secret, "text")
    return secret if refused_later or secret.dtype.kind == "b" else secret.astype(INT64)


def stored_column(runtime: Runtime, handle: Handle, categories: tuple[int, int]) -> Secret:
    """A Secret without a history, which still says how many categories its codes stand for."""
    return Secret(Node(Stored(handle, categories), (), handle.type, runtime))


class BatchColumn:
    """What is `pending` for a batch's tensor, until something other than a capture uses it."""

    __slots__ = ("batch", "categories", "index")

    def __init__(self, batch: LazyBatch, index: int, categories: tuple[int, int]) -> None:
        self.batch, self.index, self.categories = batch, index, categories

    def __call__(self, store: SecretStorage) -> None:
        graph, handle = store.graph, self.batch.columns()[self.index]
        graph.before_input(handle.type.nbytes)
        store.value = LazyValue.of(stored_column(graph.runtime, handle, self.categories))
        store.value.handle, store.pending = handle, None
