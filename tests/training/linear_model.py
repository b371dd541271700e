"""The least that a front end can be: a linear model in `gb.*`, on `training/` alone.

Run as a script with a check's name and a folder, so that the process holds nothing else.
"""

import functools
import sys
from pathlib import Path

import numpy as np
import pytest
from support import Owner, Served

import glovebox as gb
from glovebox.client.workspace import working
from glovebox.core.secret import node_of
from glovebox.host import runtime_of
from glovebox.rows.one_row import OneRow
from glovebox.training import checkpoint, scorer
from glovebox.training.batches import Batches, Dataset
from glovebox.training.dp_sgd import PrivateTraining
from glovebox.training.epochs import Observer, Predictions, reserve_memory, run_epoch
from glovebox.training.per_example import PerExampleStep
from glovebox.training.state import State
from glovebox.training.steps import Step
from glovebox.training.variables import ArrayVariable, VariableTape

MEMORY, ROWS, WIDTH, BATCH, RATE = 8 << 20, 30_011, 80, 100, 0.05
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(ROWS, WIDTH)).astype("f4")
TRUTH = np.append([1.0, -0.5, 0.25], np.zeros(WIDTH - 3))
Y = (X @ TRUTH + 0.5 + RANDOM.normal(0, 0.1, ROWS)).astype("f4")
# A private run needs its columns whole in the enclave, so it gets a narrow one.
COLUMNS = {"x": X, "narrow": X[:, :3], "y": Y}


class Linear:
    """Least squares by SGD. Its metric is the sum of the squared errors."""

    def __init__(self, box, width):
        self.runtime = runtime_of(box)
        self.state = State(self.runtime.session)
        self.w, self.b, self.error = (
            ArrayVariable(name, np.zeros(shape, "f4"))
            for name, shape in (("w", width), ("b", ()), ("error", ()))
        )
        self.weights, self.metrics = [self.w, self.b], [self.error]
        self.named = {weight.name: weight for weight in self.weights}
        self.seed = ArrayVariable("seed", np.zeros(2, "i8"))

    def forward(self, x):
        tape = VariableTape.for_step(self.seed)
        return gb.matmul(x, tape.read(self.w)) + tape.read(self.b), tape

    def loss(self, data, batch):
        x, y = data.pack(batch)
        predicted, tape = self.forward(x)
        errors = gb.square(predicted - y)
        tape.write(self.error, tape.read(self.error) + gb.sum(errors))
        return gb.mean(errors), tape

    def update(self, gradients, tape):
        for weight, gradient in zip(self.weights, gradients, strict=True):
            tape.write(weight, tape.read(weight) - RATE * gradient)

    def fit(self, x, y):
        data = Dataset(self.runtime, (x, y))
        batches = Batches(data, BATCH)

        @functools.cache
        def step_for(size):
            loss, tape = self.loss(data, batch := data.placeholders(size))
            self.update(tape.gradients(loss, self.weights), tape)
            return Step(self.state, tape, batch)

        with working(self.runtime.session):
            reserve_memory([(batches, step_for(BATCH))])
            run_epoch(batches, step_for)

    def fit_private(self, x, y, privacy):
        data = Dataset(self.runtime, (x, y))
        row, step = OneRow(self.runtime, data.secrets), PerExampleStep(self, data)
        training = PrivateTraining(self.state, Batches(data, BATCH), row, step)
        training.begin(privacy, epochs=1)
        training.run_epoch()

    def predict(self, x):
        data = Dataset(self.runtime, [x])
        predictions = Predictions(batches := Batches(data, 1000))

        def step_for(size):
            predicted, tape = self.forward(*(batch := data.placeholders(size)))
            return Step(self.state, tape, batch, predicted)

        class Keep(Observer):
            def after(self, steps, outputs):
                predictions.add(len(steps), outputs)

        run_epoch(batches, step_for, Keep())
        return predictions.finish()[0]

    def export_scorer(self, x, path):
        def forward(batch):
            predicted, tape = self.forward(*batch)
            return {"score": predicted}, tape

        scorer.export_scorer(self.state, Dataset(self.runtime, [x]), forward, path)


def numpy_sgd(epochs):
    """The weights, the bias and the sum of the squared errors."""
    w, b, total = np.zeros(WIDTH), 0.0, 0.0
    for start in [*range(0, ROWS, BATCH)] * epochs:
        x, y = X[start : start + BATCH], Y[start : start + BATCH]
        errors = x @ w + b - y
        w, b = w - RATE * 2 * x.T @ errors / len(x), b - RATE * 2 * errors.mean()
        total += errors @ errors
    return w, b, total


def streamed(served, owner, sealed):
    with served.connect() as box:
        table = box.load(sealed, grant=owner.grant(sealed, served, open=True))
        model = Linear(box, WIDTH)
        model.fit(table["x"], table["y"])
        assert node_of(table["x"]).streamed
        model.state.pull()
        model.export_scorer(table["x"], exported := owner.path())
    w, b, _ = numpy_sgd(1)
    scores = gb.owner.score(exported, {"x": X[::-1]}, owner.key)
    np.testing.assert_allclose(scores["score"], X[::-1] @ w + b, 0, 1e-4)
    for ours, theirs in zip((model.w, model.b, model.error), numpy_sgd(1), strict=True):
        np.testing.assert_allclose(ours.value, theirs, 1e-4, 1e-5)


def checkpointed(served, owner, sealed):
    grant, saved = owner.grant(sealed, served), owner.path()
    with served.connect() as box:
        table, model = box.load(sealed, grant=grant), Linear(box, WIDTH)
        model.fit(table["x"], table["y"])
        checkpoint.save(model.state, model.named, saved)
    with served.connect() as box:
        table, model = box.load(sealed, grant=grant), Linear(box, WIDTH)
        with pytest.raises(gb.ShapeError, match="does not fit: for variable w"):
            checkpoint.Checkpoint(model.state.session, saved).restore(
                model.state, Linear(box, 3).named
            )
        checkpoint.Checkpoint(model.state.session, saved).restore(model.state, model.named)
        with pytest.raises(gb.PolicyError):
            model.state.pull(model.weights)
        box.export({"scores": model.predict(table["x"])}, first := owner.path())
        model.fit(table["x"], table["y"])
        box.export({"scores": model.predict(table["x"])}, second := owner.path())
    for epochs, result in enumerate((first, second), 1):
        w, b, _ = numpy_sgd(epochs)
        np.testing.assert_allclose(owner.open(result)["scores"], X @ w + b, 0, 1e-4)


def private(served, owner, sealed):
    grant, saved = owner.grant(sealed, served, epsilon=3, delta=1e-5), owner.path()
    with served.connect() as box:
        table, model = box.load(sealed, grant=grant), Linear(box, 3)
        model.fit_private(table["narrow"], table["y"], gb.Privacy(2, 1e-6, clip_norm=1))
        assert table.budget.epsilon == pytest.approx(1)
        with pytest.raises(gb.PolicyError):  # The metric has no noise.
            model.state.pull(model.metrics)
        model.state.pull(model.weights)
        np.testing.assert_allclose([*model.w.value, model.b.value], [*TRUTH[:3], 0.5], 0, 0.05)

        # These weights have no label, and so no key of their own to be sealed under.
        model.export_scorer(table["narrow"], exported := owner.path())
        scores = gb.owner.score(exported, {"narrow": X[:9, :3]}, owner.key)["score"]
        np.testing.assert_allclose(scores, X[:9, :3] @ model.w.value + model.b.value, 0, 1e-5)

        checkpoint.save(model.state, model.named, saved)
        twin = Linear(box, 3)
        checkpoint.Checkpoint(twin.state.session, saved).restore(twin.state, twin.named)
        assert twin.w.value.tolist() == model.w.value.tolist()
        with pytest.raises(gb.PolicyError, match="Nothing was spent"):
            twin.fit_private(table["narrow"], table["y"], gb.Privacy(2, 1e-6, clip_norm=1))


if __name__ == "__main__":
    check, folder = sys.argv[1:]
    owner = Owner(Path(folder))
    sealed = owner.seal(COLUMNS)
    assert sealed.stat().st_size > MEMORY
    with Served("--memory", str(MEMORY)) as served:
        globals()[check](served, owner, sealed)
    print("frameworks:", sorted({"keras", "tensorflow", "torch"} & set(sys.modules)))
