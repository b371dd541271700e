"""Brings tensors' values to the host, if the grants allow it."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from glovebox.core.graph import Constant, ancestors
from glovebox.core.lower import interpret, lower
from glovebox.core.secret import Secret, node_of
from glovebox.core.types import Array
from glovebox.errors import PolicyError
from glovebox.torch import views
from glovebox.torch.geometry import like
from glovebox.torch.graph import LazyGraph
from glovebox.torch.recording import current

_REMEDY = (
    "PyTorch asked for the value of a tensor on the enclave, as item(), print, `if`, tolist(), "
    "cpu() and torch.save do. So do LBFGS, Adafactor, ReduceLROnPlateau, torch.distributions "
    'without validate_args=False, and more: see "Reading a value" in docs/pytorch.md. To choose by '
    "a value, use torch.where. To keep a model, use gb.torch.save. To give the owner a loss or "
    'predictions, use box.export({"name": gb.torch.secret(tensor)}, path). The refusal'
)


class _Together(threading.local):
    """The tensors that are asked for along with the first of them, and then their values."""

    wanted: Sequence[Any] = ()
    found: dict[int, Array] | None = None


_together = _Together()


def secret_of(tensor: Any) -> Secret:
    """A device tensor's present value. Nothing is computed."""
    return views.read(tensor.store.secret, tensor.store.geometry, tensor.geometry)


def assign(tensor: Any, secret: Secret) -> None:
    """Write into a device tensor, unseen by autograd."""
    store = tensor.store
    store.secret = views.write(store.secret, store.geometry, tensor.geometry, secret)


@contextmanager
def read_together(tensors: Sequence[Any]) -> Iterator[None]:
    """If the block reads one of these, it gets all or none, so a refusal spends no budget."""
    outer = _together.wanted, _together.found
    _together.wanted, _together.found = tensors, None
    try:
        yield
    finally:
        _together.wanted, _together.found = outer


def to_host(tensor: Any) -> torch.Tensor:
    """A CPU tensor with the same values. Raises PolicyError unless the grants allow it."""
    if _together.found is None and any(tensor is other for other in _together.wanted):
        own = [other for other in _together.wanted if other.device == tensor.device]
        _together.found = dict(zip(map(id, own), _arrays(own), strict=True))
    array = (_together.found or {}).get(id(tensor))
    values = torch.from_numpy(
        np.require(_arrays([tensor])[0] if array is None else array, None, "W")
    )
    shape, strides, _, dtype = like(tensor.geometry, tensor.dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu").copy_(values)


def is_free(tensor: Any) -> bool:
    """Whether reading it spends no budget, and cannot be refused."""
    store = tensor.store
    if current.recorder is not None or store.graph.runtime.closed:
        return False
    store.fill()
    store.graph.cut()
    return store.value.handle is not None and bool(store.value.handle.free)


def _arrays(tensors: Sequence[Any]) -> list[Array]:
    graph: LazyGraph = tensors[0].store.graph
    runtime = graph.runtime
    if current.recorder is not None:
        if (known := _from_constants(list(map(secret_of, tensors)))) is not None:
            return known
        current.recorder.reads_value()
    for tensor in tensors:
        tensor.store.fill()
    graph.cut()
    secrets = list(map(secret_of, tensors))
    handles = [node_of(secret).handle() for secret in secrets]
    try:
        return runtime.session.download(handles) if all(handles) else runtime.values(secrets)
    except PolicyError as error:
        raise PolicyError(f"{_REMEDY}: {error}") from None


def _from_constants(secrets: list[Secret]) -> list[Array] | None:
    """The values, if they depend only on what the host has."""
    nodes = ancestors(map(node_of, secrets), lambda node: node.inputs)
    if not all(isinstance(n.op, Constant) and n.runtime is None for n in nodes if not n.inputs):
        return None
    return interpret(*lower(secrets))
