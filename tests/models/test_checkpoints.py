"""Checkpoints, and training under a byte budget."""

import errno
import os
import signal
import subprocess
import sys
import threading

import keras
import numpy as np
import pytest
from keras import callbacks, layers
from support import ROOT, Served
from twins import assert_close, compiled, mlp, rows

import glovebox as gb

X, Y = rows(24, 4), rows(24, 1, seed=2)
FIT = {"batch_size": 8, "shuffle": False, "verbose": 0}


def model():
    stack = lambda: [layers.Dense(5), layers.BatchNormalization(), layers.Dropout(0.3), mlp()]  # noqa: E731
    return compiled(lambda: keras.Sequential(stack()), keras.optimizers.Adam, metrics=["mae"])


FIRST_HOST = """
import sys; sys.path[:0] = sys.argv[4:]
import glovebox as gb
from test_checkpoints import FIT, model
with gb.Enclave() as box:
    table, net = box.load(sys.argv[1], key=sys.argv[2]), gb.keras.SecretModel(model(), box)
    net.fit(table["x"], table["y"], **FIT)
    net.save(sys.argv[3])
"""


def test_three_steps_a_restart_of_both_sides_and_three_more_equal_six(owner, remote, served):
    sealed, saved = owner.seal({"x": X, "y": Y}), owner.path()
    paths = [sealed, owner.key, saved, ROOT / "tests", ROOT / "tests" / "models"]
    subprocess.run([sys.executable, "-c", FIRST_HOST, *paths], check=True)

    table = remote.load(sealed, grant=owner.grant(sealed, served, open=True))
    resumed, straight = (gb.keras.SecretModel(model(), remote) for _ in range(2))
    resumed.restore(saved)
    resumed.fit(table["x"], table["y"], **FIT)
    straight.fit(table["x"], table["y"], epochs=2, **FIT)
    assert int(resumed.to_keras().optimizer.iterations) == 6
    assert_close(resumed.to_keras().get_weights(), straight.to_keras().get_weights(), 0)


@pytest.fixture
def trained(owner, remote, served):
    table, net = owner.lend({"x": X, "y": Y}, remote, served), gb.keras.SecretModel(model(), remote)
    net.fit(table["x"], table["y"], **FIT)
    net.save(saved := owner.path())
    return net, table, saved


def scores(net, owner):
    net._box.export({"scores": net.predict(X, verbose=0)}, path := owner.path())
    return owner.open(path)["scores"]


def test_labels_survive_a_checkpoint(trained, remote, owner):
    net, _, saved = trained
    (second := model()).build((None, 4))
    (restored := gb.keras.SecretModel(second, remote)).restore(saved)
    assert int(second.optimizer.iterations) == 3
    for attempt in (restored.to_keras, lambda: remote.decrypt(restored.predict(X, verbose=0))):
        with pytest.raises(gb.PolicyError):
            attempt()
    np.testing.assert_array_equal(scores(restored, owner), scores(net, owner))


def test_a_checkpoint_of_another_model_changes_nothing(trained, remote):
    (other := compiled(mlp, keras.optimizers.Adam)).build((None, 4))
    net = gb.keras.SecretModel(other, remote)
    with pytest.raises(gb.ShapeError, match=r"has float32\[4, 5\], and the model float32\[4, 6\]"):
        net.restore(trained[2])
    assert_close(remote.decrypt(net.predict(X, verbose=0)), other(X).numpy())


def test_a_full_disk_leaves_the_last_checkpoint(trained, owner, monkeypatch):
    net, table, saved = trained
    before, files = scores(net, owner), set(saved.parent.iterdir())
    net.fit(table["x"], table["y"], **FIT)

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match=f"space.*{saved.name}"):
        patch.setattr(os, "fsync", full) or net.save(saved)
    assert set(saved.parent.iterdir()) == files
    net.restore(saved)
    np.testing.assert_array_equal(scores(net, owner), before)


@pytest.mark.parametrize("mishap", ["killed", "paused", "ctrl-c"])
def test_the_last_checkpoint_restores_after_training_is_cut_off(
    owner, remote, served, ctrl_c, mishap
):
    sealed, saved = owner.seal({"x": X, "y": Y}), owner.path()
    with Served() as server, server.connect(timeout=2) as box:
        table = box.load(sealed, grant=owner.grant(sealed, server))
        net = gb.keras.SecretModel(model(), box)
        net.fit(table["x"], table["y"], **FIT)
        net.save(saved)
        expected = scores(net, owner)
        if mishap == "ctrl-c":
            ctrl_c(after=0.3)
        else:
            sent = signal.SIGKILL if mishap == "killed" else signal.SIGSTOP
            threading.Timer(0.3, server.process.send_signal, [sent]).start()
        with pytest.raises(KeyboardInterrupt if mishap == "ctrl-c" else gb.EnclaveError):
            net.fit(table["x"], table["y"], epochs=10**9, **FIT)
    remote.load(sealed, grant=owner.grant(sealed, served))
    (net := gb.keras.SecretModel(model(), remote)).restore(saved)
    np.testing.assert_array_equal(scores(net, owner), expected)


def test_fit_spends_a_budget_only_when_asked_and_only_on_epochs(owner, remote, served):
    table = owner.lend({"x": X, "y": Y}, remote, served, reveal_bytes=50)
    data, options = (table["x"], table["y"]), {**FIT, "epochs": 2, "validation_split": 0.25}
    net = gb.keras.SecretModel(model(), remote)
    watching = callbacks.Callback()
    watching.monitor = "loss"
    with pytest.raises(gb.PolicyError, match=r"Callback would need.*reveal_logs"):
        net.fit(*data, callbacks=[watching], **options)
    with pytest.raises(gb.PolicyError, match=r"take 64 bytes.* 50 left"):
        net.fit(*data, reveal_logs=True, **{**options, "epochs": 4})
    assert net.fit(*data, **options).history == {}
    with pytest.raises(gb.PolicyError):
        net.fit(*data, **FIT).model.get_weights()
    assert table.budget.reveal_bytes == 50

    net, plain = gb.keras.SecretModel(model(), remote), model()
    stopping = [callbacks.EarlyStopping(patience=5)]
    found = net.fit(*data, reveal_logs=True, callbacks=stopping, **{**options, "verbose": 1})
    assert_close(found.history, plain.fit(X, Y, **options).history)
    assert table.budget.reveal_bytes == 50 - 32
    assert_close(net.evaluate(*data), plain.evaluate(X, Y, verbose=0))
    assert table.budget.reveal_bytes == 10


def test_another_optimizers_state_is_refused_though_its_shapes_fit(trained, remote):
    (other := model()).compile(keras.optimizers.Adamax(), "mse")
    other.build((None, 4))
    with pytest.raises(gb.ShapeError, match="optimizer Adam, not of optimizer Adamax"):
        gb.keras.SecretModel(other, remote).restore(trained[2])


def test_a_sealed_file_is_replaced_only_by_its_own_kind(trained, remote, served, owner):
    net, table, saved = trained
    sealed = owner.seal({"x": X})
    before = [path.read_bytes() for path in (saved, sealed)]
    where = {"enclave": served.address, "trust_key": served.fingerprint}
    for slip in (
        lambda: net.save(sealed),
        lambda: remote.export({"x": table["x"]}, sealed),
        lambda: gb.owner.seal({"x": X}, owner.key, saved),
        lambda: gb.owner.grant(sealed, owner.key, saved, **where),
    ):
        with pytest.raises(FileExistsError, match="It is a sealed"):
            slip()
    assert [path.read_bytes() for path in (saved, sealed)] == before
    net.save(saved)
    assert saved.read_bytes() != before[0]


def test_a_checkpoint_moves_a_model_to_a_newer_grant(owner, remote, served):
    table = remote.load(sealed := owner.seal({"x": X, "y": Y}), grant=owner.grant(sealed, served))
    (net := gb.keras.SecretModel(model(), remote)).fit(table["x"], table["y"], **FIT)
    table = remote.load(sealed, grant=owner.grant(sealed, served, reveal_bytes=8))
    with pytest.raises(gb.PolicyError, match="save and restore"):
        net.evaluate(table["x"], table["y"], verbose=0)
    net.save(saved := owner.path())
    net.restore(saved)
    assert len(net.evaluate(table["x"], table["y"], verbose=0)) == 2


def test_a_name_in_the_style_of_keras_is_warned_of(owner, box, tmp_path):
    table, model = owner.lend({"x": X}, box), keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    net = gb.keras.SecretModel(model, box)
    net.fit(table["x"], table["x"][:, :1], verbose=0)
    with pytest.warns(UserWarning, match=r"call to_keras\(\)\.save"):
        net.save(tmp_path / "net.keras")
    net.restore(tmp_path / "net.keras")


def test_a_checkpoint_waits_for_a_layer_that_only_train_step_builds(box, owner, tmp_path):
    class Centre(keras.Model):
        def __init__(self):
            super().__init__()
            self.scale = keras.layers.Normalization()
            self.total = self.add_weight((2,), "zeros", trainable=False)

        def train_step(self, x):
            self.total.assign_add(keras.ops.sum(self.scale(x) ** 2, axis=0))
            return {}

    x = owner.lend({"x": np.arange(16.0).reshape(8, 2)}, box)["x"]
    first, second = Centre(), Centre()
    for model in first, second:
        model.compile()
    (net := gb.keras.SecretModel(first, box)).adapt(first.scale, x)
    net.fit(x, verbose=0)
    net.save(tmp_path / "net")
    (net := gb.keras.SecretModel(second, box)).restore(tmp_path / "net")
    net.fit(x, verbose=0)
    np.testing.assert_allclose(net.to_keras().total.numpy(), [16, 16], rtol=1e-5)
