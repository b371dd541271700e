"""Runs a step over every batch of an epoch, many steps to a round trip."""

import functools
from collections.abc import Callable, Sequence

from glovebox.client.runtime import Runtime
from glovebox.client.session import Handle, Sizes
from glovebox.client.workspace import reserve
from glovebox.core.secret import Secret
from glovebox.core.types import Array, TensorType
from glovebox.ops.masks import masked
from glovebox.rows.collect import Collector
from glovebox.rows.feed import Feed, Window
from glovebox.rows.one_row import whole_column_bytes
from glovebox.rows.sharding.passes import sharding_team
from glovebox.training.batches import Batches
from glovebox.training.steps import Step


class Observer:
    """Is told of each round trip of an epoch. Steps are counted from 0 in each epoch."""

    def stride(self) -> int | None:
        """How many steps a round trip must have, or None to let their cost decide."""
        return None

    def before(self, first: int) -> None:
        """The round trip that starts with this step is next."""

    def after(self, steps: range, outputs: list[Secret]) -> bool:
        """These steps have run, and gave these rows of each output. True ends the epoch."""
        return False


def reserve_memory(
    passes: Sequence[tuple[Batches, Step]], private: bool = False, kept_bytes: int = 0
) -> None:
    """Reserve what a call needs for the largest of its passes, such as training and validation.

    With `private` the first pass is a private run, which keeps its memory during the others.
    `kept_bytes` stay in the enclave throughout, as copies of the best weights do.
    """
    model = kept_bytes + max(step.variable_bytes + step.loop.footprint for _, step in passes)
    first = passes[0][0].data

    def need(sizes: Sizes) -> int:
        each = [batches.data.working_bytes(sizes) for batches, _ in passes]
        if private:
            return model + whole_column_bytes(first.plan, sizes) + sum(each[1:])
        return model + max(each)

    reserve(first.runtime.session, need)


class WindowSteps:
    """Runs the round trips of one window, which is in the enclave while this object lives."""

    def __init__(self, batches: Batches, positions: Array) -> None:
        self._feed, self.positions = batches.feed, positions

    @functools.cached_property
    def window(self) -> Window:
        return self._feed.open(self.positions)

    def stride(self, step: Step, size: int) -> int:
        return steps_that_fit(step, self._feed, size, step.loop.steps_per_round_trip)

    def run(self, step: Step, start: int, steps: int, size: int) -> list[Handle]:
        return step.run(self.window.take(start, (steps, size)))


def run_epoch(
    batches: Batches,
    step_for: Callable[[int], Step],
    observer: Observer | None = None,
    open_window: Callable[[Batches, Array], WindowSteps] = WindowSteps,
) -> None:
    """`step_for` gives the step for a batch size."""
    observer = observer or Observer()
    done, runtime = 0, batches.data.runtime
    for positions in batches.epoch():
        rows, start = len(positions), 0
        window = open_window(batches, positions)
        while start < rows:
            size = min(batches.size, rows - start)
            step = step_for(size)
            stride = observer.stride() or window.stride(step, size)
            steps = max(1, min(stride, (rows - start) // size))
            observer.before(done)
            outputs = [as_rows(runtime, y) for y in window.run(step, start, steps, size)]
            start, done = start + steps * size, done + steps
            if observer.after(range(done - steps, done), outputs):
                return
        del window  # Two are never in the enclave at once.


def steps_that_fit(step: Step, feed: Feed, size: int, wanted: int) -> int:
    """How many steps go into one round trip: their batches and outputs must fit in a chunk."""
    outputs = feed.sizes.chunk // (2 * step.output_bytes or 1)
    return min(wanted, feed.chunk_rows // size, outputs)


def as_rows(runtime: Runtime, collected: Handle) -> Secret:
    """[steps, batch, ...] as [rows, ...]."""
    steps, *shape = collected.type.shape
    return runtime.stored(collected).reshape(steps * (shape or [1])[0], *shape[1:])


class Predictions:
    """Joins the outputs of an epoch's round trips. Large ones are sealed and kept on the host."""

    def __init__(self, batches: Batches) -> None:
        self._data, self._collectors = batches.data, list[Collector]()
        self._steps = min(batches.steps, -(-batches.data.rows // batches.size))

    def add(self, steps: int, outputs: list[Secret]) -> None:
        self._collectors = self._collectors or self._collectors_for(steps, outputs)
        for collector, y in zip(self._collectors, outputs, strict=True):
            collector.add(y)

    def finish(self) -> list[Secret]:
        return [masked(collector.finish(), self._data.mask) for collector in self._collectors]

    def _collectors_for(self, steps: int, outputs: list[Secret]) -> list[Collector]:
        runtime = self._data.runtime
        room = self._data.feed.sizes.resident // (2 * len(outputs) or 1)
        most = [TensorType((len(y) // steps * self._steps, *y.shape[1:]), y.dtype) for y in outputs]
        # A pool's driver keeps a shard's whole parcel for as long as the lead keeps any part of it.
        if sharding_team(runtime) and any(own.nbytes > room for own in most):
            room = 0
        return [Collector(runtime, own, room) for own in most]
