"""`save` and `load`: what people give `torch.save`, in a sealed checkpoint.

Each tensor is an array of the checkpoint, named by its keys. One more array holds the rest as JSON.
"""

import os
import zipfile
from typing import Any

import numpy as np
import torch

from glovebox.client.session import Handle
from glovebox.core.secret import Secret
from glovebox.core.types import INT64, Array
from glovebox.errors import EnclaveError, IntegrityError, ShapeError, UnsupportedError
from glovebox.sealed.files import StrPath
from glovebox.sealed.header import DTYPES
from glovebox.torch.geometry import dense
from glovebox.torch.graph import LazyGraph, graph_of
from glovebox.torch.internals import DEVICE_TYPE
from glovebox.torch.reading import secret_of
from glovebox.torch.tensors import SecretTensor, tensor_of
from glovebox.training import nested
from glovebox.training.checkpoint import read_checkpoint, write_checkpoint
from glovebox.training.encodings import TrainedOn

# The first line of the structure.
_VERSION = b"torch 1"
_STRUCTURE, _LABEL = "(structure)", "(label)"
_DTYPES = {str(x): x for x in vars(torch).values() if isinstance(x, torch.dtype)}


def save(state: Any, path: StrPath) -> None:
    """Seal tensors and plain values, nested in dicts, lists and tuples, for `load` and the owner.

    The file is sealed under the keys of the tables that the tensors depend on. It appears whole or
    not at all, so an earlier one survives a failure.
    """
    _require_path(path)
    contents = _Contents()
    text = _VERSION + b"\n" + nested.dumps(state, contents.describe)
    if contents.graph is None:
        raise UnsupportedError(
            "this state has no tensor on an enclave's device, and so no key to be sealed under. "
            "Use torch.save for it, or save it together with the model on the device"
        )
    contents.arrays[_STRUCTURE] = np.frombuffer(text + b" " * (-len(text) % INT64.itemsize), "<i8")
    session, handles = contents.graph.runtime.session, contents.handles(contents.graph)
    try:
        write_checkpoint(session, handles, path)
    except UnsupportedError as error:
        if "no sealed table" not in str(error):
            raise
        if session.private_label is None:
            raise UnsupportedError(
                "no tensor in this state has been trained on a sealed table yet, so there is no "
                "key to seal it under. Save it after the first step, or use torch.save"
            ) from None
        write_checkpoint(session, {**handles, _LABEL: session.private_label}, path)


def load(path: StrPath, device: torch.device | str) -> Any:
    """What `save` was given. Tensors are as secret as they were, and CPU tensors are on the CPU.

    The device's enclave must have loaded the tables that they depend on, under any live grants.
    """
    _require_path(path)
    if not isinstance(device, torch.device | str):
        raise ShapeError(
            f"load takes a device, such as gb.torch.device(box), not {type(device).__name__}"
        )
    graph = graph_of(device)
    graph.require_open()
    session = graph.runtime.session
    try:
        header, handles = read_checkpoint(session, path)
    except IntegrityError as error:
        if zipfile.is_zipfile(path):
            error.args = (
                f"{os.fspath(path)} is not sealed. If torch.save wrote it, use torch.load",
            )
        raise
    if _STRUCTURE not in handles:
        raise IntegrityError(
            f"gb.torch.save did not write {os.fspath(path)}. If it is a Keras model's checkpoint, "
            "use gb.keras.SecretModel.restore"
        )
    version, text = session.download([handles[_STRUCTURE]])[0].tobytes().split(b"\n", 1)
    if version != _VERSION:
        raise UnsupportedError(f"a later Glovebox wrote {os.fspath(path)}. Upgrade glovebox-ml")
    session.private_label = session.private_label or handles.get(_LABEL)
    tables = [session.tables[id] for id in header.tables if id in session.tables]
    return nested.loads(text, _Restorer(graph, handles, TrainedOn.tables(tables)).restore)


def _require_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise ShapeError(
            f"a checkpoint needs a file's path, not a {type(path).__name__}: call "
            "gb.torch.save(state, path) and gb.torch.load(path, device)"
        )


class _Contents:
    """Collects the arrays of a state by name: device tensors, and plain arrays."""

    def __init__(self) -> None:
        self.arrays: dict[str, SecretTensor | Array] = {}
        self.graph: LazyGraph | None = None
        # The first name of each tensor's memory, which tied weights share.
        self._first_names: dict[object, str] = {}

    def describe(self, value: Any, at: nested.Location) -> Any:
        if isinstance(value, torch.Tensor):
            return self._tensor(value, at)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            array = np.asarray(value)
            if array.dtype.name not in DTYPES:
                array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return {"kind": kind, "name": self._add(array, at), "dtype": value.dtype.name}
        if isinstance(value, torch.Size):
            return {"kind": "size", "value": list(value)}
        if isinstance(value, torch.dtype | torch.device):
            return {"kind": type(value).__name__, "value": str(value)}
        if isinstance(value, Secret):
            raise UnsupportedError(
                f"cannot save {nested.shown(at)}, a Secret. Pass it through gb.torch.tensor"
            )
        return None

    def handles(self, graph: LazyGraph) -> dict[str, Handle]:
        """The arrays in the enclave. What is there already is not copied."""
        tensors = {name: x for name, x in self.arrays.items() if isinstance(x, SecretTensor)}
        plain = {name: x for name, x in self.arrays.items() if isinstance(x, np.ndarray)}
        for tensor in tensors.values():
            tensor.store.fill()
        graph.cut()
        found = graph.runtime.handles(list(map(secret_of, tensors.values())))
        found += graph.runtime.session.upload([np.require(x, None, "C") for x in plain.values()])
        return dict(zip([*tensors, *plain], found, strict=True))

    def _tensor(self, tensor: torch.Tensor, at: nested.Location) -> dict[str, Any]:
        place: object
        if isinstance(tensor, SecretTensor):
            self.graph = self.graph or tensor.store.graph
            if tensor.store.graph is not self.graph:
                raise EnclaveError(
                    f"cannot save {nested.shown(at)}: it is on {tensor.device}, and other tensors "
                    f"on {self.graph.device}. Save each enclave's tensors in a file of their own"
                )
            name, place = self._add(tensor, at), (tensor.store, tensor.geometry)
        else:
            name = self._add(_widened(tensor, at), at)
            place = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        return {
            "kind": "tensor" if isinstance(tensor, SecretTensor) else "cpu",
            "name": self._first_names.setdefault((place, tensor.requires_grad), name),
            "dtype": str(tensor.dtype),
            "parameter": isinstance(tensor, torch.nn.Parameter),
            "requires_grad": tensor.requires_grad,
        }

    def _add(self, array: SecretTensor | Array, at: nested.Location) -> str:
        name = "/".join(map(str, at)) or "tensor"
        while name in self.arrays or name in (_STRUCTURE, _LABEL):
            name += "_"
        self.arrays[name] = array
        return name


def _widened(tensor: torch.Tensor, at: nested.Location) -> Array:
    """A plain tensor's values, in a dtype that a sealed file has and that loses nothing."""
    if (
        tensor.is_complex()
        or tensor.is_quantized
        or tensor.is_meta
        or tensor.layout != torch.strided
    ):
        raise UnsupportedError(
            f"cannot save {nested.shown(at)}: a checkpoint holds no complex, quantized, sparse or "
            "meta tensors. Save a dense tensor of real numbers"
        )
    if str(tensor.dtype).removeprefix("torch.") not in DTYPES:
        tensor = tensor.float() if tensor.is_floating_point() else tensor.long()
    array: Array = tensor.numpy(force=True)
    return array


class _Restorer:
    def __init__(self, graph: LazyGraph, handles: dict[str, Handle], learnt: TrainedOn) -> None:
        self._graph, self._handles, self._learnt = graph, handles, frozenset([learnt])
        self._tensors: dict[tuple[str, bool], torch.Tensor] = {}

    def restore(self, leaf: dict[str, Any]) -> Any:
        match leaf["kind"]:
            case "size":
                return torch.Size(leaf["value"])
            case "dtype":
                return _DTYPES[leaf["value"]]
            case "device":
                is_enclave = leaf["value"].partition(":")[0] == DEVICE_TYPE
                return self._graph.device if is_enclave else torch.device(leaf["value"])
            case "array":
                return self._plain(leaf).astype(leaf["dtype"])
            case "scalar":
                return self._plain(leaf).astype(leaf["dtype"])[()]
        key = leaf["name"], leaf["parameter"]
        if key not in self._tensors:
            self._tensors[key] = self._tensor(leaf)
        return self._tensors[key]

    def _plain(self, leaf: dict[str, Any]) -> Array:
        return self._graph.runtime.session.download([self._handles[leaf["name"]]])[0]

    def _tensor(self, leaf: dict[str, Any]) -> torch.Tensor:
        dtype = _DTYPES[leaf["dtype"]]
        if leaf["kind"] == "cpu":
            tensor = torch.tensor(self._plain(leaf), device="cpu").to(dtype)
        else:
            secret = self._graph.runtime.stored(self._handles[leaf["name"]])
            tensor = tensor_of(self._graph, secret, dense(secret.shape, dtype))
            tensor.store.learnt = self._learnt
        if leaf["parameter"]:
            return torch.nn.Parameter(tensor, leaf["requires_grad"])
        return tensor.requires_grad_(leaf["requires_grad"])
