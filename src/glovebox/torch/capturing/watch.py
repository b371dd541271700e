"""Tells, in a few microseconds, whether some Python state is still as it was."""

import functools
import itertools
import operator
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch

from glovebox.core.types import Array
from glovebox.torch.capturing.internals import version_of
from glovebox.torch.tensors import SecretTensor

# The immutable types, whose values count rather than their identities.
PLAIN = (
    *(bool, int, float, complex, str, bytes, range, type(None), np.number, np.bool_),
    *(torch.dtype, torch.device),
)
# An array up to this size is compared byte for byte.
_COMPARED_BYTES = 1 << 16


class Watch:
    """Each thing that is added has a label, by which the user knows it. Then call `remember`."""

    def __init__(self) -> None:
        # Containers. Most are a module's dicts of hooks, and empty.
        self._empty: list[Collection[Any]] = []
        self._filled: list[Collection[Any]] = []
        # Single entries of dicts, and attributes of objects.
        self._mappings: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._holders: list[object] = []
        self._names: list[str] = []
        self._arrays: list[Any] = []
        # The same things again, each with its label and a slower way to read it.
        self._readers: list[tuple[str, Callable[[], object]]] = []
        self._suspect = 0

    def add_container(self, label: str, container: Collection[Any], labels: list[str]) -> None:
        """`labels` has one for each item."""
        if labels:
            self._filled.append(container.values() if isinstance(container, dict) else container)
        else:
            self._empty.append(container)
        if isinstance(container, dict):
            for own, key in zip(labels, container, strict=True):
                self._readers.append((own, functools.partial(container.get, key)))
        self._readers.append((label, functools.partial(tuple, container)))

    def add_entry(self, label: str, mapping: dict[str, Any], key: str) -> None:
        self._mappings.append(mapping)
        self._keys.append(key)
        self._readers.append((label, functools.partial(mapping.get, key)))

    def add_attribute(self, label: str, holder: object, name: str) -> None:
        self._holders.append(holder)
        self._names.append(name)
        self._readers.append((label, functools.partial(getattr, holder, name, None)))

    def add_tensor(self, label: str, tensor: torch.Tensor) -> None:
        """Of one on a device, only which memory it is counts. Its values are the step's input."""
        if not isinstance(tensor, SecretTensor):
            return self.add_array(label, tensor)
        for name in ("store", "geometry", "requires_grad"):
            self.add_attribute(label, tensor, name)

    def add_array(self, label: str, array: Array | torch.Tensor) -> None:
        self._arrays.append(array)
        self._readers.append((label, functools.partial(_digest, array)))

    def remember(self) -> None:
        self._values = [read() for _, read in self._readers]
        self._objects, self._summary = self._glance()

    def holds(self) -> bool:
        objects, summary = self._glance()
        if summary == self._summary and all(map(operator.is_, objects, self._objects)):
            return True
        # What has changed once is likely to be changed still.
        if self._differs(self._suspect) or self.changed() is not None:
            return False
        self._objects, self._summary = objects, summary  # Values were replaced by equal ones.
        return True

    def changed(self) -> str | None:
        """The label of something that differs from what was remembered."""
        place = next(filter(self._differs, range(len(self._readers))), None)
        self._suspect = place or 0
        return None if place is None else self._readers[place][0]

    def _differs(self, place: int) -> bool:
        return not _same(self._readers[place][1](), self._values[place])

    def _glance(self) -> tuple[list[object], list[object]]:
        """Objects that must be the same ones, and facts that must be equal."""
        objects: list[object] = functools.reduce(operator.iadd, self._filled, [])
        objects += map(dict.get, self._mappings, self._keys)
        objects += map(getattr, self._holders, self._names, itertools.repeat(None))
        sizes = map(len, self._filled)
        return objects, [any(self._empty), len(objects), *sizes, *map(_digest, self._arrays)]


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, PLAIN) and bool(exactly(a) == exactly(b))


def exactly(plain: object) -> object:
    """Equal only for values that act alike, which 0.0 and -0.0 do not."""
    return float(plain).hex() if isinstance(plain, float | np.floating) else plain


def _digest(array: Any) -> tuple[object, ...]:
    if isinstance(array, np.ndarray):
        return array.shape, array.tobytes() if array.nbytes <= _COMPARED_BYTES else None
    if isinstance(array, SecretTensor) or not array.is_cpu or array.layout != torch.strided:
        return (array.device,)
    small = array.nbytes <= _COMPARED_BYTES
    values = array.detach().reshape(-1).contiguous().view(torch.uint8) if small else None
    return version_of(array), array.data_ptr(), values is not None and values.numpy().tobytes()
