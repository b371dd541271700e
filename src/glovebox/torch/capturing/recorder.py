"""Sees what one real call does on the device, and writes that as a step over placeholders.

Each value that a later call would have otherwise, such as a weight, is given a node of its own
when the call first uses it. Afterwards, placeholders take the places of those nodes.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from glovebox.core.secret import Secret, node_of, placeholder, type_of, with_gradient
from glovebox.core.types import FLOAT64, INT64, Array, TensorType
from glovebox.ops.codes import categories
from glovebox.torch.capturing.queues import CallQueue
from glovebox.torch.columns import stored_column
from glovebox.torch.dtypes import enclave_dtype
from glovebox.torch.geometry import dense
from glovebox.torch.graph import LazyGraph, SecretStorage
from glovebox.torch.reading import secret_of
from glovebox.torch.recording import Recorder, current
from glovebox.torch.tensors import SecretTensor, tensor_of
from glovebox.torch.translation import plain_array
from glovebox.torch.values import LazyValue
from glovebox.training.recorded import StepGraph, substitute


class StepRecorder(Recorder):
    """`refuse` is told of whatever a replay could not repeat."""

    def __init__(self, graph: LazyGraph, refuse: Callable[[str], None]) -> None:
        self._graph, self._refuse, self._session = graph, refuse, graph.runtime.session
        self._made: set[int] = set()
        # Each older storage that was used: its value before, and the one that stands for it.
        self._state: dict[SecretStorage, tuple[LazyValue, LazyValue, Secret]] = {}
        self._batch: list[Secret] = []
        self._scalars: dict[tuple[int, torch.dtype], Secret] = {}
        self._seeds: dict[bytes, Secret] = {}
        self._gradients: list[tuple[SecretStorage, Secret]] = []
        self._requests = self._session.requests

    @property
    def seeds(self) -> list[bytes]:
        """Without repeats, which come of `torch.utils.checkpoint`."""
        return list(self._seeds)

    @property
    def ran_backward(self) -> bool:
        return bool(self._gradients)

    def used(self, store: SecretStorage) -> bool:
        return store in self._state

    def made(self, storage: SecretStorage) -> None:
        self._made.add(id(storage))

    def touch(self, storage: SecretStorage) -> None:
        if id(storage) in self._made or storage in self._state:
            return
        if storage.graph is not self._graph:
            return self._refuse("it uses tensors of two enclaves")
        current.recorder = None
        try:
            secret = storage.secret
        finally:
            current.recorder = self
        stand_in = self._stand_in(secret)
        self._state[storage] = storage.value, (value := LazyValue.of(stand_in)), stand_in
        storage.value = value

    def reads_value(self) -> None:
        self._refuse("it reads a tensor's value, as item(), print and `if` do")

    def seed(self, drawn: Array) -> Secret:
        if drawn.tobytes() not in self._seeds:
            self._seeds[drawn.tobytes()] = self._stand_in(drawn)
        return self._seeds[drawn.tobytes()]

    def batch(self, given: torch.Tensor) -> SecretTensor:
        """What the call is to get for a tensor among its arguments."""
        value = secret_of(given) if isinstance(given, SecretTensor) else plain_array(given)
        self._batch.append(self._stand_in(value))
        tensor = tensor_of(self._graph, self._batch[-1], dense(given.shape, given.dtype))
        if isinstance(given, SecretTensor):
            tensor.store.source = given.store.source
        self.made(tensor.store)
        return tensor

    def scalar(self, index: int, value: float, dtype: torch.dtype) -> SecretTensor:
        if (index, dtype) not in self._scalars:
            self._scalars[index, dtype] = self._stand_in(np.array(value, enclave_dtype(dtype)))
        return tensor_of(self._graph, self._scalars[index, dtype])

    def gradient(self, weight: SecretTensor) -> None:
        """A hook for when a weight's gradient has been accumulated."""
        weight.store.prepare()
        store = weight.grad.store
        store.secret = with_gradient(store.secret, None)
        self._gradients.append((weight.store, store.secret))

    def finish(self) -> None:
        if self._session.requests != self._requests:
            self._refuse("it calls on the enclave itself, as box.decrypt and gb.torch.save do")
        for store, (before, stand_in, _) in self._state.items():
            if store.value is stand_in:
                store.value = before
            elif store.type != stand_in.type:
                self._refuse("it resizes a tensor")

    def queue(self, outputs: Sequence[Secret], kept: Sequence[SecretStorage]) -> CallQueue:
        """A queue for the recorded step. The new storages in `kept` become part of its state."""
        inputs = {store: _like(own) for store, (_, _, own) in self._state.items()}
        new = {node_of(own): inputs[store] for store, (_, _, own) in self._state.items()}
        fixed = [store for store, (before, _, _) in self._state.items() if store.value is before]
        inputs |= {store: placeholder(store.type) for store in kept if id(store) in self._made}
        carried = [store for store in inputs if store not in set(fixed)]
        batch = list(map(_like, self._batch))
        new.update(zip(map(node_of, self._batch), batch, strict=True))

        settings = []
        if self._scalars:
            count = 1 + max(index for index, _ in self._scalars)
            settings.append(scalars := placeholder(TensorType((count,), FLOAT64)))
            for (index, _), own in self._scalars.items():
                new[node_of(own)] = scalars.astype(own.dtype)[index]
        if self._seeds:
            settings.append(seeds := placeholder(TensorType((len(self._seeds), 2), INT64)))
            new.update({node_of(own): seeds[i] for i, own in enumerate(self._seeds.values())})

        gradients = [gradient for _, gradient in self._gradients]
        found = iter(substitute([*(store.secret for store in carried), *gradients, *outputs], new))
        step = StepGraph(
            batch,
            settings,
            carried=[(inputs[store], next(found)) for store in carried],
            fixed=[inputs[store] for store in fixed],
            gradients=[(inputs[store], next(found)) for store, _ in self._gradients],
            outputs=list(found),
        )
        return CallQueue(self._graph, step, carried, fixed)

    def _stand_in(self, value: Secret | Array) -> Secret:
        """The same value in a new node, behind which no rule can look."""
        runtime, before = self._graph.runtime, self._session.requests
        if isinstance(value, Secret):
            found = stored_column(runtime, runtime.handles([value])[0], categories(value))
        else:
            found = runtime.stored(self._session.upload([value])[0])
        self._requests += self._session.requests - before
        return found


def _like(secret: Secret) -> Secret:
    return placeholder(type_of(secret))
