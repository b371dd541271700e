"""Calls of a recorded step that wait on the host, to run as one loop in the enclave.

While they wait, the step's state and their results are `pending`. So whatever uses one of those
runs the calls first.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from glovebox.client.session import Handle
from glovebox.core.secret import Secret, constant, type_of
from glovebox.core.types import Array
from glovebox.ops.shape import stack
from glovebox.primitives.index import gather
from glovebox.torch.capturing.arguments import BatchValue
from glovebox.torch.capturing.pooled import PooledCalls, pooled_calls
from glovebox.torch.columns import BatchColumn
from glovebox.torch.graph import LazyGraph, SecretStorage
from glovebox.torch.values import Form, LazyValue
from glovebox.training.lazy_batches import stack_batches
from glovebox.training.loop import Loop
from glovebox.training.recorded import StepGraph

# With more, the host and the enclave would wait longer for each other at the ends of an epoch.
_MOST_CALLS = 64
_WAITING = weakref.WeakSet["CallQueue"]()


def drain_all(graph: LazyGraph) -> None:
    for queue in list(_WAITING):
        if queue.graph is graph:
            queue.drain()


class _RoundTrip:
    """The calls that run together, and then what they returned."""

    def __init__(self, origins: list[object], limit: int) -> None:
        self.origins, self.limit = origins, limit
        self.batches: list[list[BatchValue]] = []
        self.settings: list[list[Any]] = []
        # Once they have been sent: what waits for the new state and the outputs.
        self.finish: Callable[[], tuple[list[Handle], list[Handle]]] | None = None
        self.outputs: list[Handle] | None = None


class CallQueue:
    """`carried` and `fixed` are the storages behind those parts of the step.

    While the enclave runs one round trip's calls, the host gathers those of the next. After a
    failure, or Ctrl-C, the calls are still waiting.
    """

    def __init__(
        self,
        graph: LazyGraph,
        step: StepGraph,
        carried: Sequence[SecretStorage],
        fixed: Sequence[SecretStorage],
    ) -> None:
        self.graph, self.step = graph, step
        self._carried, self._stores = carried, [*carried, *fixed]
        self._trips: list[_RoundTrip] = []
        # The storages' values before the first of the trips, for as long as they are pending.
        self._state: list[Handle] | None = None

    @functools.cached_property
    def _loop(self) -> Loop:
        return self.step.loop(self.graph.runtime.session)

    @functools.cached_property
    def _pooled(self) -> PooledCalls | None:
        return pooled_calls(self.graph.runtime, self.step, self._loop)

    def make_room(self, batch: list[BatchValue]) -> None:
        """Do all that could fail, before a call with this batch is added."""
        origins: list[object] = [
            (value.batch.window, value.index) if type(value) is BatchColumn else type(value)
            for value in batch
        ]
        if not self._trips:
            self._hold_state()
        elif origins == (last := self._trips[-1]).origins and len(last.batches) < last.limit:
            return
        else:
            self._send_all()
        self._trips.append(_RoundTrip(origins, self._limit(batch)))

    def add(self, batch: list[BatchValue], settings: list[Any]) -> Callable[..., None]:
        """Gives a function that takes an output's number and a storage, and fills the storage."""
        trip = self._trips[-1]
        trip.settings.append(settings)
        trip.batches.append(batch)
        return functools.partial(self._fill_output, trip, len(trip.batches) - 1)

    def drain(self, _: object = None) -> None:
        while self._trips:
            self._complete_first()
        if self._state is not None:
            for store, handle in zip(self._carried, self._state, strict=False):
                store.value, store.streamed = LazyValue(None, 0, Form(), handle.type), False
                store.value.handle = handle
            for store in self._stores:
                store.pending = None
            self._state = None

    def _hold_state(self) -> None:
        self.drain()
        for store in self._stores:
            store.fill()
        self.graph.cut()
        self._state = self.graph.runtime.handles([store.secret for store in self._stores])
        _WAITING.add(self)
        for store in self._stores:
            store.pending = self.drain

    def _send_all(self) -> None:
        while len(self._trips) > 1:
            self._complete_first()
        self.graph.cut()
        self._send(self._trips[0])

    def _send(self, trip: _RoundTrip) -> None:
        assert self._state is not None
        trip.limit = 0
        if trip.finish is None and trip.batches and self._pooled:
            settings = self._settings(trip.settings)
            if found := self._pooled.run(self._state, trip.batches, self._stacked, settings):
                trip.finish = lambda: found
        if trip.finish is None and trip.batches:
            count = len(self._carried)
            scanned = [*self._stacked(trip.batches), *self._settings(trip.settings)]
            inputs = [*self._state[:count], *scanned, *self._state[count:]]
            trip.finish = self._loop.start(len(trip.batches), inputs)

    def _complete_first(self) -> None:
        self._send(trip := self._trips[0])
        if trip.finish is not None:
            assert self._state is not None
            carried, trip.outputs = trip.finish()
            self._state[: len(carried)] = carried
        del self._trips[0]
        trip.origins, trip.batches, trip.settings, trip.finish = [], [], [], None

    def _limit(self, batch: list[BatchValue]) -> int:
        """The batches and the outputs of a round trip must fit in a chunk."""
        size = sum(type_of(x).nbytes for x in (*self.step.batch, *self.step.outputs))
        if self._pooled and (limit := self._pooled.limit(batch, _MOST_CALLS)):
            return limit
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
