"""A captured call's arguments: the tensors that are its batch, and a key for all the rest."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch

from glovebox.core.secret import Secret
from glovebox.core.types import Array
from glovebox.ops.codes import categories
from glovebox.torch.capturing.watch import PLAIN, exactly
from glovebox.torch.columns import BatchColumn
from glovebox.torch.reading import secret_of
from glovebox.torch.tensors import SecretTensor
from glovebox.torch.translation import plain_array

# A tensor's value at the time of a call.
BatchValue: TypeAlias = BatchColumn | Secret | Array


class Arguments:
    """Calls with equal keys differ only in the `values` of their `tensors`.

    Any other object, and a tensor that needs a gradient, counts by its identity.
    """

    __slots__ = ("args", "key", "kwargs", "objects", "tensors", "values")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.key: list[object] = [torch.is_grad_enabled(), torch.get_default_dtype(), *kwargs]
        self.tensors: list[torch.Tensor] = []
        self.values: list[BatchValue] = []
        self.objects: list[object] = []
        self._add(args)
        if kwargs:
            self._add(kwargs.values())

    def shared(self) -> list[torch.Tensor]:
        """The tensors whose memory is also another's, as in `step(x, x)`."""
        places = [
            x.store if isinstance(x, SecretTensor) else x.untyped_storage() for x in self.tensors
        ]
        return [x for x, place in zip(self.tensors, places, strict=True) if places.count(place) > 1]

    def _add(self, items: Iterable[Any]) -> None:
        key = self.key
        for item in items:
            kind = type(item)
            if kind is SecretTensor and not item.requires_grad:
                value, geometry = item.store.pending, item.geometry
                if type(value) is BatchColumn and geometry is item.store.geometry:
                    key += item.store.graph, geometry.shape, geometry.dtype, value.categories
                else:
                    value = secret_of(item)
                    key += item.store.graph, geometry.shape, geometry.dtype, categories(value)
                key.append(item.store.source)
                self.tensors.append(item)
                self.values.append(value)
            elif _is_batch(item):
                key += torch.Tensor, item.shape, item.dtype
                self.tensors.append(item)
                self.values.append(plain_array(item).copy())
            elif isinstance(item, PLAIN):
                key += kind, exactly(item)
            elif _is_container(item):
                key += kind, len(item), *(item if kind is dict else ())
                self._add(item.values() if kind is dict else item)
            else:
                key += object, id(item)
                self.objects.append(item)


class StandIns:
    """The `args` and `kwargs` of a call that is recorded, with a `stand_in` for each tensor."""

    def __init__(
        self, arguments: Arguments, stand_in: Callable[[torch.Tensor], SecretTensor]
    ) -> None:
        self._stand_in = stand_in
        # Each argument that was copied, with the copy and what that held at first.
        self._tensors: list[tuple[torch.Tensor, SecretTensor, object]] = []
        self._containers: list[tuple[Any, Any, list[object]]] = []
        self.args, self.kwargs = self._copy((arguments.args, arguments.kwargs))

    def _copy(self, item: Any) -> Any:
        if _is_batch(item):
            tensor = self._stand_in(item)
            self._tensors.append((item, tensor, tensor.store.value))
            return tensor
        if not _is_container(item):
            return item
        if isinstance(item, dict):
            copy = {name: self._copy(part) for name, part in item.items()}
        else:
            copy = getattr(type(item), "_make", type(item))(map(self._copy, item))
        self._containers.append((item, copy, _parts(copy)))
        return copy

    def pass_on_changes(self, refuse: Callable[[str], None]) -> None:
        """Do to the real arguments what the call has done to these."""
        for given, tensor, value in self._tensors:
            if tensor.store.value is not value:
                refuse("it writes to a tensor that is an argument")
                with torch.no_grad():
                    given.copy_(tensor)
        real = {id(copy): given for given, copy, _ in (*self._tensors, *self._containers)}
        for given, copy, before in self._containers:
            if list(map(id, before)) != list(map(id, _parts(copy))):
                refuse("it changes a list or a dict that is an argument")
                given.clear()
                if isinstance(given, dict):
                    given.update({name: real.get(id(x), x) for name, x in copy.items()})
                else:
                    given.extend(real.get(id(x), x) for x in copy)


def _parts(container: Any) -> list[object]:
    return list(container.values() if isinstance(container, dict) else container)


def _is_batch(item: Any) -> bool:
    return type(item) in (SecretTensor, torch.Tensor) and not item.requires_grad


def _is_container(item: object) -> bool:
    """Those that count by their contents. Any other counts by its identity, and is watched."""
    if type(item) in (list, dict):
        return _has_batch(item)
    return type(item) is tuple or (isinstance(item, tuple) and hasattr(item, "_make"))


def _has_batch(container: Any) -> bool:
    return any(_is_batch(x) or (_is_container(x) and _has_batch(x)) for x in _parts(container))
