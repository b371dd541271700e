"""The ops that cross between the host and the enclave. Each read asks the policy."""

from collections.abc import Sequence
from typing import Any

import torch

from glovebox.core.secret import constant
from glovebox.errors import EnclaveError, UnsupportedError
from glovebox.torch.applying import Handler, rule_handler
from glovebox.torch.geometry import dense
from glovebox.torch.graph import LazyGraph, SecretStorage, graph_of
from glovebox.torch.internals import DEVICE_TYPE
from glovebox.torch.reading import to_host
from glovebox.torch.recording import current
from glovebox.torch.rules.registry import RULES, aten, overload
from glovebox.torch.tensors import SecretTensor, tensor_of, view_of
from glovebox.torch.translation import plain_array

_TO_COPY = overload("_to_copy")
_convert = rule_handler(_TO_COPY, RULES[_TO_COPY], in_place=False)
_copy_within = rule_handler(aten.copy_.default, RULES[aten.copy_.default], in_place=True)


def _upload(graph: LazyGraph, plain: torch.Tensor) -> SecretTensor:
    array, geometry = plain_array(plain), dense(plain.shape, plain.dtype)
    if current.recorder is not None:
        return tensor_of(graph, constant(array), geometry)
    return view_of(SecretStorage(graph, geometry, graph.upload(array)), geometry)


def _copy(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    target, source = args[:2]
    if not isinstance(target, SecretTensor):
        return target.copy_(to_host(source))
    if torch.nn.parameter.is_lazy(source):
        raise UnsupportedError(
            "a lazy layer has no weights yet. Call the model once on the CPU, with made-up rows, "
            "before it goes to the device"
        )
    store = target.store
    if isinstance(source, torch.Tensor) and not isinstance(source, SecretTensor):
        source = _upload(store.graph, source.to(target.dtype))
    if isinstance(source, SecretTensor):
        store.source = source.store.source or store.source
        store.learnt = source.store.learnt or store.learnt
    whole = target.geometry == store.geometry
    if whole and isinstance(source, SecretTensor) and source.store.graph is store.graph:
        own = source.store.geometry
        if source.geometry == own and (own.shape, own.dtype) == (target.shape, target.dtype):
            store.prepare()
            source.store.prepare()
            store.replace(source.store.value)
            return target
    return _copy_within((target, source), {})


def _to_copy(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    (tensor,), device = args, kwargs.get("device")
    if device is None or (device.type == DEVICE_TYPE and graph_of(device) is tensor.store.graph):
        return _convert(args, kwargs)
    if device.type == DEVICE_TYPE:
        raise EnclaveError(
            f"a tensor cannot move from {tensor.device} to {device}, which is another enclave. Go "
            "through .cpu() if the grant allows it, or use gb.torch.save and gb.torch.load"
        )
    plain = (
        torch.empty(tensor.shape, dtype=tensor.dtype) if device.type == "meta" else to_host(tensor)
    )
    return _TO_COPY(plain, **kwargs)


def _item(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return to_host(args[0]).item()


def _equal(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    a, b = args
    return a.shape == b.shape and bool((a == b).all())


TRANSFERS: dict[Any, Handler] = {
    _TO_COPY: _to_copy,
    aten.copy_.default: _copy,
    overload("_copy_from"): lambda args, kwargs: _copy((args[1], args[0]), {}),
    overload("_local_scalar_dense"): _item,
    aten.equal.default: _equal,
}
