"""A small network in `gb.*`, which a pool trains without a framework, and ways to disturb it."""

import functools
from contextlib import ExitStack

import numpy as np

import glovebox as gb
from glovebox.client.workspace import working
from glovebox.host import runtime_of
from glovebox.training.batches import Batches, Dataset
from glovebox.training.epochs import Observer, WindowSteps, reserve_memory, run_epoch
from glovebox.training.parallel.costs import always_split
from glovebox.training.parallel.loops import split_loops
from glovebox.training.parallel.windows import SplitWindowSteps
from glovebox.training.state import State
from glovebox.training.steps import Step
from glovebox.training.variables import ArrayVariable, VariableTape


def columns(rows, width=5):
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, width)).astype("f4")
    return {"x": x, "y": np.sin(x[:, 0]) + x[:, 1]}


class Stride(Observer):
    """Round trips of so many steps. `after` gets the number of steps so far."""

    def __init__(self, steps, after=lambda done: None):
        self._steps, self._after = steps, after

    def stride(self):
        return self._steps

    def after(self, steps, outputs):
        self._after(steps.stop)


class Network:
    """A step has one exchange, or three if the hidden layer is `centred` over the batch."""

    def __init__(self, box, width=5, hidden=4, centred=False):
        self.runtime, self._centred = runtime_of(box), centred
        self.state, random = State(self.runtime.session), np.random.default_rng(1)
        self.variables = [
            ArrayVariable("w", random.normal(0, 0.3, shape).astype("f4"))
            for shape in ((width, hidden), (hidden,))
        ]

    def step(self, data, size):
        x, y = batch = data.placeholders(size)
        tape = VariableTape.for_step(ArrayVariable("seed", np.zeros(2, "i8")))
        first, second = map(tape.read, self.variables)
        hidden = x @ first
        if self._centred:
            hidden = hidden - hidden.mean(0) / 2
        loss = gb.mean(gb.square(gb.tanh(hidden) @ second - y))
        for weight, gradient in zip(
            self.variables, tape.gradients(loss, self.variables), strict=True
        ):
            tape.write(weight, tape.read(weight) - 0.05 * gradient)
        return Step(self.state, tape, batch)

    def fit(self, x, y, size, epochs=1, shuffle=False, observer=None, steps=None):
        np.random.seed(0)
        data, loops = Dataset(self.runtime, (x, y)), split_loops(self.runtime)
        batches = Batches(data, size, steps, shuffle)
        step_for = functools.cache(functools.partial(self.step, data))
        windows = functools.partial(SplitWindowSteps, loops) if loops else WindowSteps
        with working(self.runtime.session), always_split(), ExitStack() as cleanup:
            if loops:
                cleanup.callback(loops.replicas.clear)
            reserve_memory([(batches, step_for(batches.size))])
            for _ in range(epochs):
                run_epoch(batches, step_for, observer, windows)
        return self

    def weights(self):
        """As one vector. The grant must be open."""
        values = self.runtime.session.download(self.state.handles(self.variables))
        return np.concatenate([value.ravel() for value in values])


def trained(box, table, size, centred=False, **options):
    network = Network(box, table["x"].shape[1], centred=centred)
    return network.fit(table["x"], table["y"], size, **options).weights()


def replica_bytes(seat):
    """A job: the bytes of each value in the member's replicas. The grant must be open."""
    replicas = [own for name, own in seat.state.items() if name.startswith("replica")]
    handles = [handle for replica in replicas for handle in replica.values.values()]
    return [value.tobytes() for value in seat.session.download(handles)] if handles else []
