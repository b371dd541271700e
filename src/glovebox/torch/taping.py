"""Records a model on placeholders, with its tensors' storages as the variables of `training/`."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from glovebox.client.session import Handle
from glovebox.core.secret import Secret, constant
from glovebox.core.types import Array, TensorType
from glovebox.torch.capturing.queues import drain_all
from glovebox.torch.graph import LazyGraph, SecretStorage
from glovebox.torch.recording import Rehearsal, draw, recording
from glovebox.torch.tensors import tensor_of
from glovebox.torch.values import LazyValue
from glovebox.training.variables import Variable, VariableTape


@dataclass(frozen=True)
class StorageVariable:
    storage: SecretStorage
    name = "a tensor"

    @property
    def type(self) -> TensorType:
        return self.storage.type

    def read(self) -> Array:
        """For the checks on made-up rows. Zeros stand in for a value that is not free to read."""
        (handle,) = DeviceValues(self.storage.graph).handles([self])
        if not handle.free:
            return np.zeros(*self.type)
        return self.storage.graph.runtime.session.download([handle])[0]

    def assign(self, value: Array) -> None:
        self.storage.replace(self.storage.graph.upload(value))


class DeviceValues:
    """Gets and sets the values of StorageVariables, which never leave the enclave."""

    def __init__(self, graph: LazyGraph) -> None:
        self._graph = graph

    def handles(self, variables: Sequence[Variable]) -> list[Handle]:
        storages = list(map(_storage, variables))
        for storage in storages:
            storage.fill()
        self._graph.cut()
        return self._graph.runtime.handles([storage.secret for storage in storages])

    def advance(self, values: Mapping[Variable, Handle]) -> None:
        for variable, handle in values.items():
            _storage(variable).secret = self._graph.runtime.stored(handle)


def _storage(variable: Variable) -> SecretStorage:
    assert isinstance(variable, StorageVariable)
    return variable.storage


def new_seed(graph: LazyGraph) -> Variable:
    """For `VariableTape.for_step`. It is drawn from PyTorch's generator, which stays as it was."""
    with torch.random.fork_rng([]):
        return StorageVariable(tensor_of(graph, constant(draw())).store)


class _Taping(Rehearsal):
    def __init__(self, tape: VariableTape) -> None:
        super().__init__()
        self._tape = tape
        self.given: dict[SecretStorage, LazyValue] = {}

    def touch(self, storage: Any) -> None:
        super().touch(storage)
        if storage in self.before and storage not in self.given:
            self.given[storage] = LazyValue.of(self._tape.read(StorageVariable(storage)))
            storage.replace(self.given[storage])

    def seed(self, drawn: Array) -> Secret:
        return self._tape.next_seed()


@contextmanager
def taping(graph: LazyGraph, tape: VariableTape) -> Iterator[None]:
    """The block reads and writes older tensors on the tape, and leaves the tensors as they were."""
    drain_all(graph)
    recorder = _Taping(tape)
    with torch.random.fork_rng([]), recording(recorder):
        yield
        for storage, value in recorder.given.items():
            if storage.value is not value:
                tape.write(StorageVariable(storage), storage.secret)


@contextmanager
def attributes_kept(model: torch.nn.Module) -> Iterator[None]:
    """Put back what the block assigns to the model's layers, such as a cache or `training`."""
    tables = [vars(layer) for layer in model.modules()]
    tables += [value for own in tables for value in own.values() if isinstance(value, dict)]
    before = list(map(copy.copy, tables))
    try:
        yield
    finally:
        for table, old in zip(tables, before, strict=True):
            table.clear()
            table.update(old)
