"""The enclave's copies of a model's variables, and how they are kept in step with the host's."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from glovebox.client.session import Handle, Session
from glovebox.core.secret import snapshot
from glovebox.core.types import Array
from glovebox.ops.select import bits


@dataclass
class _Copy:
    handle: Handle
    # The host's value when it was last looked at, and whether the enclave has moved on since.
    seen: Array
    ahead: bool = False


def refs(variables: Iterable[Any]) -> list[Any]:
    """The keys of Keras's or TensorFlow's variables."""
    return [(v if isinstance(v, tf.Variable) else v.value).ref() for v in variables]


def _host_value(ref: Any) -> Array:
    return snapshot(ref.deref().numpy())


class State:
    """A variable goes to the enclave when a step first uses it, and stays there."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._copies: dict[Any, _Copy] = {}

    def handles(self, keys: Sequence[Any]) -> list[Handle]:
        if missing := [ref for ref in keys if ref not in self._copies]:
            values = list(map(_host_value, missing))
            copies = map(_Copy, self._session.upload(values), values)
            self._copies.update(zip(missing, copies, strict=True))
        return [self._copies[ref].handle for ref in keys]

    def advance(self, keys: Sequence[Any], handles: Sequence[Handle]) -> None:
        # One update of the dict, so that Ctrl-C cannot leave half of a step applied.
        self._copies.update(
            {
                ref: _Copy(handle, self._copies[ref].seen, ahead=True)
                for ref, handle in zip(keys, handles, strict=True)
            }
        )

    def push(self, weights: Iterable[Any]) -> None:
        """Take over what was assigned on the host, unless that would discard training."""
        ignored = set()
        for ref, copy in list(self._copies.items()):
            if np.array_equal(bits(np.asarray(ref.deref().value())), bits(copy.seen)):
                continue
            if copy.ahead:
                copy.seen = _host_value(ref)
                ignored.add(ref)
            else:
                del self._copies[ref]
        if not ignored.isdisjoint(weights):
            warnings.warn(
                "The Keras model's weights were changed on the host after the enclave had trained "
                "them. The enclave keeps its own; make a new SecretModel to start from the host's.",
                stacklevel=4,
            )

    def pull(self, needed: Iterable[Any] = ()) -> None:
        """Assign to the host's variables all that is free and all that is `needed`, or nothing."""
        wanted = dict.fromkeys([*needed, *(r for r, c in self._copies.items() if c.handle.free)])
        behind = [ref for ref in wanted if ref in self._copies and self._copies[ref].ahead]
        if behind:
            values = self._session.download(self.handles(behind))
            for ref, value in zip(behind, values, strict=True):
                ref.deref().assign(value)
                # A copy: TensorFlow may adopt the array's memory, and later write to it.
                self._copies[ref] = _Copy(self._copies[ref].handle, value.copy())
