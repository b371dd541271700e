"""Lets a capture, a scorer or a private run watch the ops on the device.

While a recorder is set, no graph is cut, and each op's rule is applied to Secrets at once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from glovebox.core.secret import Secret, constant
from glovebox.core.types import Array
from glovebox.errors import UnsupportedError


class Recorder:
    """Subclasses override the hooks that they need. A storage is a `SecretStorage`."""

    def touch(self, storage: Any) -> None:
        """Called before each read and each write of a storage."""

    def made(self, storage: Any) -> None:
        """Called for each new storage."""

    def seed(self, drawn: Array) -> Secret:
        """The seed of one random op, given two integers from PyTorch's generator."""
        return constant(drawn)

    def reads_value(self) -> None:
        """Called before a value that depends on more than the host's constants is read."""
        raise UnsupportedError(
            "a tensor has no value while its computation is being recorded, so this code cannot "
            "read one with item(), bool() or the like. Choose with torch.where, and read results "
            "outside the recorded function"
        )

    def finish(self) -> None:
        """Called when the recording ends, even by an error."""


class Rehearsal(Recorder):
    """A recording that changes nothing, and so may run on placeholders.

    Afterwards each older storage has its old value again, and the new ones have none.
    """

    def __init__(self) -> None:
        # The value that each older storage had, in the order in which they were first used.
        self.before: dict[Any, Any] = {}
        self._made: set[Any] = set()

    def touch(self, storage: Any) -> None:
        if storage not in self._made and storage not in self.before:
            storage.fill()
            self.before[storage] = storage.value

    def made(self, storage: Any) -> None:
        self._made.add(storage)

    def written(self) -> list[Any]:
        """The older storages that have another value by now."""
        return [storage for storage, value in self.before.items() if storage.value is not value]

    def finish(self) -> None:
        for storage, value in self.before.items():
            storage.value = value
        for storage in self._made:
            storage.value, storage.pending = None, _refuse_use


def _refuse_use(storage: Any) -> None:
    raise UnsupportedError(
        "this tensor was made while a model was being recorded, and has no value. Compute it again"
    )


class _Current:
    """One for all threads."""

    recorder: Recorder | None = None


current = _Current()


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    outer, current.recorder = current.recorder, recorder
    try:
        yield
    finally:
        current.recorder = outer
        recorder.finish()


def draw(generator: Any = None) -> Array:
    """Two integers from PyTorch's CPU generator, so that `manual_seed` and `checkpoint` work."""
    drawn: Array = torch.randint(2**62, (2,), generator=generator, device="cpu").numpy()
    return drawn
