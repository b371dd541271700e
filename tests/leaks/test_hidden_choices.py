"""One `fit` with callbacks that choose looks the same to the host, wherever it stops."""

import contextlib

import keras
import numpy as np
from keras import callbacks
from leaks.planted import around
from leaks.sight import difference
from leaks.watching import watching
from support import Served
from twins import compiled, rows

import glovebox as gb
from glovebox.training.snapshots import HiddenStop

X, EPOCHS = rows(24, 3), 8
Y = X.sum(1, keepdims=True)
TRAINING = np.arange(24)[:, None] < 18
TARGETS = {
    "late": np.where(TRAINING, Y, 0.6 * Y),
    "early": np.where(TRAINING, Y, -Y),
    "at a NaN": np.where(np.arange(24)[:, None] == 7, np.nan, Y),
}


@contextlib.contextmanager
def world(owner, server, targets, errors=(), **policy):
    """The transcript of the fit, and a function that tells, as the owner, how many epochs count."""
    with server.connect() as box:
        table = owner.lend({"x": X, "y": TARGETS[targets]}, box, server, **policy)
        layers = lambda: [keras.Input((3,)), keras.layers.Dropout(0.1), keras.layers.Dense(1)]  # noqa: E731
        model = compiled(lambda: keras.Sequential(layers()), lambda: keras.optimizers.SGD(0.05))
        model.set_weights([0 * weight for weight in model.get_weights()])
        net = gb.keras.SecretModel(model, box)
        choosing = [
            callbacks.ReduceLROnPlateau(patience=1),
            callbacks.EarlyStopping(patience=2, restore_best_weights=True),
            callbacks.LearningRateScheduler(lambda epoch, rate: 0.95 * rate),
            callbacks.TerminateOnNaN(),
        ]
        with watching(box) as transcript, contextlib.suppress(*errors):
            net.fit(table["x"], table["y"], 6, EPOCHS, 0, choosing, validation_split=0.25)
            net.predict(table["x"], verbose=0)

        def epochs():
            box.export(net.sealed_history, path := owner.path())
            return int((~owner.open(path)["after_stop"]).sum())

        yield transcript, epochs


def transcripts(owner, server, **options):
    for targets in "late", "early":
        with world(owner, server, targets, **options) as (transcript, _):
            yield transcript


def test_fits_that_stop_at_different_epochs_have_one_transcript(owner, served):
    found = {}
    for targets in TARGETS:
        with world(owner, served, targets) as (transcript, epochs):
            found[epochs()] = transcript
    assert len(found) == len(TARGETS)
    assert max(found) < EPOCHS
    first, *others = found.values()
    assert sum(seen.deed == "run" for seen in first) > 10 * EPOCHS
    for other in others:
        assert not difference(first, other, 0)


def test_a_select_that_fails_on_a_worse_epoch_tells_the_worlds_apart(owner):
    fault = around(
        "enclave.executor:Frame.run",
        "flags = [x for x in args[0]._inputs if x.dtype == bool]",
        "weights = [x for x in args[0]._inputs if x.shape == (3, 1)]",
        "assert not (weights and len(flags) > 1 and not any(flags))",
        "return real(*args)",
    )
    command = "-c", f"{fault}\nfrom glovebox.cli.main import main\nmain(['serve'])"
    with Served(command=command) as server:
        assert difference(*transcripts(owner, server, errors=[gb.EnclaveError]), 0)


def test_a_host_that_peeks_at_the_stop_tells_the_worlds_apart(owner, served, monkeypatch):
    def end_round(self, round, real=HiddenStop.end_round):
        real(self, round)
        self._runtime.values([self.stopped])

    monkeypatch.setattr(HiddenStop, "end_round", end_round)
    assert "to run" in difference(*transcripts(owner, served, reveal_bytes=100), 0)
