"""Enclaves as PyTorch devices, and the ways between Secrets and tensors."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from glovebox.client.runtime import Runtime
from glovebox.core.secret import Secret, node_of
from glovebox.errors import EnclaveError, ShapeError, UnsupportedError
from glovebox.host import Enclave, runtime_of
from glovebox.torch import internals
from glovebox.torch.autograd_internals import PythonGuard, wrap_engine
from glovebox.torch.dispatch import dispatch, register_kernels
from glovebox.torch.fast_paths import avoid_fast_paths
from glovebox.torch.graph import GRAPHS, LazyGraph
from glovebox.torch.huggingface import adapt_libraries
from glovebox.torch.moving import convert_module
from glovebox.torch.plain_files import guard_torch_save
from glovebox.torch.provenance import source_of
from glovebox.torch.reading import secret_of
from glovebox.torch.tensors import SecretTensor, tensor_of

_MOST_DEVICES = 127  # PyTorch keeps a device's index in one byte.


def device(box: Enclave) -> torch.device:
    """The PyTorch device whose tensors live in this enclave.

    The first call registers Glovebox as this process's accelerator. The device keeps the enclave
    running until `box.close()`.
    """
    if not isinstance(box, Enclave):
        raise ShapeError(f"device takes a gb.Enclave, not {type(box).__name__}")
    return graph_for(runtime_of(box)).device


def tensor(secret: Secret) -> torch.Tensor:
    """A Secret as a tensor on its enclave's device. Writing to it leaves the Secret alone."""
    if not isinstance(secret, Secret):
        raise ShapeError(
            f"tensor takes a Secret, such as table.features([...]), not {type(secret).__name__}. "
            "For plain values, use torch.as_tensor(values).to(device)"
        )
    node = node_of(secret)
    if node.runtime is None:
        raise ShapeError("this Secret belongs to no enclave; pass it through box.encrypt first")
    if node.row_mask is not None:
        raise UnsupportedError(
            "a tensor cannot have a secret number of rows, and this value has a filtered table's. "
            "Take batches of it with gb.torch.DataLoader, or reduce it first, as with gb.mean"
        )
    graph = graph_for(node.runtime)
    graph.before_input(0 if node.streamed else node.type.nbytes)
    return tensor_of(graph, secret, source=source_of([secret]))


def secret(tensor: torch.Tensor) -> Secret:
    """A tensor's present value as a Secret, for `box.export` or the functions in `gb`."""
    if not isinstance(tensor, SecretTensor):
        raise ShapeError(
            "secret takes a tensor on an enclave's device. For plain values, use box.encrypt"
        )
    tensor.store.fill()
    tensor.store.graph.cut()
    return secret_of(tensor)


def graph_for(runtime: Runtime) -> LazyGraph:
    _register()
    if found := next((graph for graph in GRAPHS if graph.runtime is runtime), None):
        found.require_open()
        return found
    if runtime.closed:
        raise EnclaveError("this enclave has been closed; start or connect to another")
    index = len(GRAPHS)
    if index == _MOST_DEVICES:
        index = next((i for i, graph in enumerate(GRAPHS) if graph.runtime.closed), -1)
    if index < 0:
        raise EnclaveError(f"PyTorch has room for {_MOST_DEVICES} open enclaves; close some")
    GRAPHS[index : index + 1] = [LazyGraph(runtime, torch.device(internals.DEVICE_TYPE, index))]
    return GRAPHS[index]


@functools.cache
def _register() -> Any:
    """Returns the libraries of kernels, which must stay alive."""
    if internals.backend_is_taken():
        raise UnsupportedError(
            "another package has taken PyTorch's one slot for a custom device. Use Glovebox in a "
            "process that does not import it"
        )
    internals.register_backend(internals.BackendModule(lambda: len(GRAPHS)), PythonGuard())
    wrap_engine(_cut_graphs_of)
    SecretTensor.__torch_dispatch__ = staticmethod(dispatch)
    internals.wrap_module_conversion(convert_module)
    register_optimizer_step_post_hook(_after_step)
    avoid_fast_paths()
    guard_torch_save()
    adapt_libraries()
    # Without this, torch.load(map_location=device) would ask for memory that the device lacks.
    torch.serialization.register_package(0, lambda storage: None, _loaded_on_cpu)
    return register_kernels()


def _loaded_on_cpu(storage: Any, location: str) -> Any:
    return storage if location.startswith(internals.DEVICE_TYPE) else None


def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for weight in weights:
        if isinstance(grad := weight.grad, SecretTensor) and grad.store.source is not None:
            grad.store.source.teach(weight)
    _cut_graphs_of(weights)


def _cut_graphs_of(tensors: Iterable[Any]) -> None:
    for graph in dict.fromkeys(x.store.graph for x in tensors if isinstance(x, SecretTensor)):
        graph.cut()
