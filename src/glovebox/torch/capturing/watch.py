"""Tells, in a few microseconds, whether some Python state is still as it was."""

import itertools
import operator
from collections.abc import Collection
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
        self._sized: list[Collection[Any]] = []
        self._filled: list[Collection[Any]] = []
        self._mappings: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._holders: list[object] = []
        self._names: list[str] = []
        self._arrays: list[Any] = []
        self._labels: dict[str, list[str]] = {
            kind: [] for kind in ("sizes", "contents", "entries", "attributes", "arrays")
        }

    def add_contents(self, label: str, contents: Collection[Any], labels: list[str]) -> None:
        """`contents` is a container, or a live view of one."""
        self._sized.append(contents)
        self._labels["sizes"].append(label)
        if labels:
            self._filled.append(contents)
            self._labels["contents"] += labels

    def add_entry(self, label: str, mapping: dict[str, Any], key: str) -> None:
        self._mappings.append(mapping)
        self._keys.append(key)
        self._labels["entries"].append(label)

    def add_attribute(self, label: str, holder: object, name: str) -> None:
        self._holders.append(holder)
        self._names.append(name)
        self._labels["attributes"].append(label)

    def add_tensor(self, label: str, tensor: torch.Tensor) -> None:
        """Of one on a device, only which memory it is counts. Its values are the step's input."""
        if not isinstance(tensor, SecretTensor):
            return self.add_array(label, tensor)
        for name in ("store", "geometry", "requires_grad"):
            self.add_attribute(label, tensor, name)

    def add_array(self, label: str, array: Array | torch.Tensor) -> None:
        self._arrays.append(array)
        self._labels["arrays"].append(label)

    def remember(self) -> None:
        self._sizes, self._objects = list(map(len, self._sized)), self._look()
        self._digests = list(map(_digest, self._arrays))

    def holds(self) -> bool:
        unchanged = (
            list(map(len, self._sized)) == self._sizes
            and all(map(operator.is_, self._look(), self._objects))
            and list(map(_digest, self._arrays)) == self._digests
        )
        if not unchanged and self.changed() is None:
            self.remember()  # Some values were replaced by equal ones.
            return True
        return unchanged

    def changed(self) -> str | None:
        """The label of something that differs from what was remembered."""
        labels = self._labels
        objects = labels["contents"] + labels["entries"] + labels["attributes"]
        comparisons = itertools.chain(
            zip(labels["sizes"], map(len, self._sized), self._sizes, strict=True),
            zip(objects, self._look(), self._objects, strict=True),
            zip(labels["arrays"], map(_digest, self._arrays), self._digests, strict=True),
        )
        return next((label for label, now, then in comparisons if not _same(now, then)), None)

    def _look(self) -> list[object]:
        return [
            *itertools.chain.from_iterable(self._filled),
            *map(dict.get, self._mappings, self._keys),
            *map(getattr, self._holders, self._names, itertools.repeat(None)),
        ]


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, PLAIN) and bool(a == b)


def _digest(array: Any) -> tuple[object, ...]:
    if isinstance(array, np.ndarray):
        return array.shape, array.tobytes() if array.nbytes <= _COMPARED_BYTES else None
    if isinstance(array, SecretTensor) or not array.is_cpu or array.layout != torch.strided:
        return (array.device,)
    small = array.nbytes <= _COMPARED_BYTES
    values = array.detach().reshape(-1).contiguous().view(torch.uint8) if small else None
    return version_of(array), array.data_ptr(), values is not None and values.numpy().tobytes()
