"""The ops that make or change a view. They compute nothing: PyTorch works out the new strides."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from glovebox.core.autodiff import full
from glovebox.core.types import TensorType
from glovebox.errors import UnsupportedError
from glovebox.ops.shape import concatenate
from glovebox.torch import views
from glovebox.torch.applying import Handler
from glovebox.torch.geometry import Geometry, dense, geometry_of, like, on_meta
from glovebox.torch.rules.registry import aten
from glovebox.torch.tensors import SecretTensor, rebind, view_like
from glovebox.torch.values import LazyValue


def view_handler(op: Any, in_place: bool = False) -> Handler:
    @functools.lru_cache(4096)
    def viewed(geometry: Geometry, size: int, args: tuple[Any, ...], kwargs: Any) -> Any:
        found = op(on_meta(geometry), *args, **dict(kwargs))
        if isinstance(found, torch.Tensor):
            return _checked(found, geometry, size)
        return [_checked(part, geometry, size) for part in found]

    def apply(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tensor, store = args[0], args[0].store
        rest = tuple([tuple(arg) if type(arg) is list else arg for arg in args[1:]])
        found = viewed(tensor.geometry, store.geometry.size, rest, tuple(kwargs.items()))
        if type(found) is list:
            return [view_like(tensor, store, geometry) for geometry in found]
        return rebind(tensor, store, found) if in_place else view_like(tensor, store, found)

    return apply


def _checked(view: torch.Tensor, source: Geometry, size: int) -> Geometry:
    geometry = geometry_of(view)
    if view.dtype != source.dtype or view.is_neg():
        raise UnsupportedError(
            f"the enclave cannot view {source.dtype} as {view.dtype}. Convert with .to(dtype)"
        )
    if geometry.span > size:
        raise RuntimeError(f"the view is out of bounds for a storage of {size} elements")
    return geometry


def alias(args: Sequence[Any], kwargs: dict[str, Any]) -> SecretTensor:
    return view_like(args[0], args[0].store, args[0].geometry)


def resize(tensor: SecretTensor, shape: Sequence[int], memory_format: Any = None) -> SecretTensor:
    """As `resize_`: the storage grows if it must, and its new elements are zeros."""
    if tuple(shape) == tensor.geometry.shape and memory_format is None:
        return tensor
    geometry = like(dense(shape, tensor.dtype), tensor.dtype, memory_format)
    geometry, store = geometry._replace(offset=tensor.geometry.offset), tensor.store
    if (extra := geometry.span - store.geometry.size) > 0:
        if store.geometry.size:
            old = views.read(
                store.secret, store.geometry, dense([store.geometry.size], tensor.dtype)
            )
            grown = concatenate([old, full(TensorType((extra,), old.dtype), 0)])
            store.geometry = dense(grown.shape, tensor.dtype)
            store.replace(LazyValue.of(grown))
        else:
            store = tensor.new_empty(geometry.shape if not geometry.offset else geometry.span).store
    return rebind(tensor, store, geometry)


def _set(tensor: SecretTensor, source: Any = None, *place: Any) -> SecretTensor:
    source = tensor.new_empty(0) if source is None else source
    if not isinstance(source, SecretTensor) or source.dtype != tensor.dtype:
        raise UnsupportedError(
            "set_ takes a tensor of the same dtype on the device, and no storage"
        )
    return rebind(tensor, source.store, source.geometry)


def _is_set_to(a: Any, b: Any) -> bool:
    same = isinstance(a, SecretTensor) and isinstance(b, SecretTensor) and a.store is b.store
    return same and a.geometry == b.geometry


def _plainly(function: Any) -> Handler:
    return lambda args, kwargs: function(*args, **kwargs)


ALIASING: dict[Any, Handler] = {
    aten.alias.default: alias,
    aten.detach.default: alias,
    aten.lift_fresh.default: lambda args, kwargs: args[0],
    aten.is_set_to.default: _plainly(_is_set_to),
    aten.is_same_size.default: _plainly(lambda a, b: a.shape == b.shape),
    aten.resize_.default: _plainly(resize),
    aten.resize_as_.default: _plainly(
        lambda x, other, **options: resize(x, other.shape, **options)
    ),
    **{getattr(aten.set_, name): _plainly(_set) for name in aten.set_.overloads()},
}
