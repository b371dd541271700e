"""Calls of a recorded step that wait on the host, to run as one loop in the enclave.

While they wait, the step's state and their results are `pending`. So whatever uses one of those
runs the calls first.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from glovebox.client.session import Handle
from glovebox.core.secret import Secret, constant, type_of
from glovebox.core.types import Array
from glovebox.ops.shape import stack
from glovebox.primitives.index import gather
from glovebox.torch.capturing.arguments import BatchValue
from glovebox.torch.columns import BatchColumn
from glovebox.torch.graph import LazyGraph, SecretStorage
from glovebox.torch.values import Form, LazyValue
from glovebox.training.lazy_batches import stack_batches
from glovebox.training.loop import Loop
from glovebox.training.recorded import StepGraph

_MOST_CALLS = 512
_WAITING = weakref.WeakSet["CallQueue"]()


def drain_all(graph: LazyGraph) -> None:
    for queue in list(_WAITING):
        if queue.graph is graph:
            queue.drain()


class _RoundTrip:
    """The calls that run together, and then what they returned."""

    def __init__(self, origins: list[object], state: list[Handle], limit: int) -> None:
        self.origins, self.state, self.limit = origins, state, limit
        self.batches: list[list[BatchValue]] = []
        self.settings: list[list[Any]] = []
        self.outputs: list[Handle] | None = None


class CallQueue:
    """`carried` and `fixed` are the storages behind those parts of the step."""

    def __init__(
        self,
        graph: LazyGraph,
        step: StepGraph,
        carried: Sequence[SecretStorage],
        fixed: Sequence[SecretStorage],
    ) -> None:
        self.graph, self.step = graph, step
        self._carried, self._state = carried, [*carried, *fixed]
        self._trip: _RoundTrip | None = None

    @functools.cached_property
    def _loop(self) -> Loop:
        return self.step.loop(self.graph.runtime.session)

    def make_room(self, batch: list[BatchValue]) -> None:
        """Do all that could fail, before a call with this batch is added."""
        origins: list[object] = [
            (value.batch.window, value.index) if type(value) is BatchColumn else type(value)
            for value in batch
        ]
        trip = self._trip
        if trip is None or origins != trip.origins or len(trip.batches) == trip.limit:
            self.drain()
            self._start(origins, batch)

    def add(self, batch: list[BatchValue], settings: list[Any]) -> "functools.partial[None]":
        """Gives a function that takes an output's number and a storage, and fills the storage."""
        trip = self._trip
        assert trip is not None
        trip.settings.append(settings)
        trip.batches.append(batch)
        return functools.partial(self._fill_output, trip, len(trip.batches) - 1)

    def drain(self, _: object = None) -> None:
        """After a failure, or Ctrl-C, the calls are still waiting."""
        if (trip := self._trip) is None:
            return
        if trip.outputs is None and trip.batches:
            count, steps = len(self._carried), len(trip.batches)
            scanned = [*self._stacked(trip.batches), *self._settings(trip.settings)]
            inputs = [*trip.state[:count], *scanned, *trip.state[count:]]
            trip.state, trip.outputs = self._loop.run(steps, inputs)
        if trip.outputs is not None:
            for store, handle in zip(self._carried, trip.state, strict=True):
                store.value, store.streamed = LazyValue(None, 0, Form(), handle.type), False
                store.value.handle = handle
        for store in self._state:
            store.pending = None
        self._trip, trip.origins, trip.state, trip.batches, trip.settings = None, [], [], [], []

    def _start(self, origins: list[object], batch: list[BatchValue]) -> None:
        for store in self._state:
            store.fill()
        self.graph.cut()
        state = self.graph.runtime.handles([store.secret for store in self._state])
        self._trip = _RoundTrip(origins, state, self._limit(batch))
        _WAITING.add(self)
        for store in self._state:
            store.pending = self.drain

    def _limit(self, batch: list[BatchValue]) -> int:
        """The batches and the outputs of one round trip must fit in a chunk."""
        size = sum(type_of(x).nbytes for x in (*self.step.batch, *self.step.outputs))
        limits = [_MOST_CALLS, self._loop.steps_per_round_trip]
        limits.append(self.graph.runtime.session.sizes.chunk // max(size, 1))
        columns = [value for value in batch if isinstance(value, BatchColumn)]
        limits += [column.batch.feed.chunk_rows // column.batch.size for column in columns]
        return max(1, min(limits))

    def _stacked(self, batches: list[list[BatchValue]]) -> list[Handle | Array]:
        runtime, found = self.graph.runtime, list[Any]()
        taken: dict[object, list[Handle]] = {}
        for values in zip(*batches, strict=True):
            if isinstance(first := values[0], BatchColumn):
                if (rows := tuple(value.batch for value in values)) not in taken:
                    taken[rows] = stack_batches(runtime, rows)
                found.append(taken[rows][first.index])
            else:
                found.append(stack(values) if isinstance(first, Secret) else np.stack(values))
        handles = iter(runtime.handles([x for x in found if isinstance(x, Secret)]))
        return [next(handles) if isinstance(x, Secret) else x for x in found]

    def _settings(self, settings: list[list[Any]]) -> list[Array]:
        pairs = zip(zip(*settings, strict=True), self.step.settings, strict=True)
        return [np.array(values, like.dtype) for values, like in pairs]

    def _fill_output(self, trip: _RoundTrip, step: int, index: int, store: SecretStorage) -> None:
        if trip.outputs is None:
            self.drain()
        assert trip.outputs is not None
        outputs = self.graph.runtime.stored(trip.outputs[index])
        store.pending = None
        store.replace(LazyValue.of(gather(outputs, constant(step))))
