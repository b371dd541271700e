"""Models with their own train_step train as they do in plain Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from own_steps import Adversarial, Distiller, Penalised, Variational, stack
from sklearn.datasets import load_digits
from support import ROOT, record_requests, run_script
from twins import assert_close, classes, rows

import glovebox as gb

X, Y = rows(20, 4), rows(20, 1, seed=2)
FIT = {"batch_size": 8, "shuffle": False, "verbose": 0}


def made(build, eager=True):
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    model = build()
    model.run_eagerly = eager  # For a few small steps, plain Keras is quicker without tracing.
    return model


def train_both(box, build, *data, **fit):
    fit = {**FIT, "epochs": 2, **fit}
    expected = (plain := made(build)).fit(*data, **fit).history
    net = gb.keras.SecretModel(model := made(build), box)
    assert_close(net.fit(*map(box.encrypt, data), **fit).history, expected)
    untrained = model.get_weights()
    for ours, theirs in zip(net.to_keras().get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4, equal_nan=False)
    moved = [np.abs(a - b).max() for a, b in zip(untrained, model.get_weights(), strict=True)]
    assert max(moved) > 5e-3 or "callbacks" in fit  # A callback fetches the weights earlier.
    return net, plain


def test_a_variational_autoencoder(box):
    net, plain = train_both(box, Variational, X, validation_split=0.2)
    assert_close(net.evaluate(X[:8], verbose=0), plain.evaluate(X[:8], verbose=0))


def test_a_variational_autoencoder_under_the_default_grant(owner, remote, served):
    x = owner.lend({"x": X[:16]}, remote, served)["x"]
    net = gb.keras.SecretModel(model := made(Variational), remote)
    assert net.fit(x, epochs=2, **FIT).history == {}
    with pytest.raises(gb.PolicyError):
        net.to_keras()
    logs = net.evaluate(x, verbose=0, decrypt=False, return_dict=True)
    codes = gb.keras.SecretModel(model.encoder, remote).predict(x, verbose=0)[0]
    remote.export({**logs, "codes": codes}, path := owner.path())

    (plain := made(Variational)).fit(X[:16], epochs=2, **FIT)
    expected = plain.evaluate(X[:16], verbose=0, return_dict=True)
    assert_close(owner.open(path), {**expected, "codes": plain.encoder(X[:16])[0].numpy()})


def test_early_stopping_watches_a_hidden_log_that_is_no_metric(owner, remote, served):
    def fit(model, x, y):
        stop = keras.callbacks.EarlyStopping("last", 0.03, mode="min", restore_best_weights=True)
        return model.fit(x, y, epochs=8, callbacks=[stop], **FIT).history

    expected = fit(plain := made(lambda: Stepping(ordinary)), X, Y)["last"]
    assert 1 < len(expected) < 8
    table = owner.lend({"x": X, "y": Y}, remote, served)
    net = gb.keras.SecretModel(made(lambda: Stepping(ordinary)), remote)
    assert fit(net, table["x"], table["y"]) == {}
    results = {"last": net.sealed_history["last"], "kernel": net.get_weights()[0]}
    remote.export(results, path := owner.path())
    assert_close(list(owner.open(path)["last"][: len(expected)]), expected)
    assert_close(owner.open(path)["kernel"], plain.get_weights()[0])


def test_a_gan(box):
    net, _ = train_both(box, Adversarial, X)
    assert not net.to_keras().optimizer.built


def test_a_gan_with_a_gradient_penalty(box):
    train_both(box, lambda: with_sgd(Penalised()), X[:16])


def with_sgd(gan):
    gan.compile(keras.optimizers.SGD(0.02), keras.optimizers.SGD(0.05))
    return gan


@pytest.mark.parametrize(
    "weights", [{"class_weight": {0: 3.0, 1: 0.5, 2: 1.0}}, {"sample_weight": np.abs(Y[:16, 0])}]
)
def test_a_distiller_with_weighted_rows(box, weights):
    x, y = X[:16], classes(16, 3)
    net, plain = train_both(box, Distiller, x, y, validation_data=(x[:8], y[:8]), **weights)
    assert len(net.to_keras().optimizer.variables) == len(plain.optimizer.variables)


@pytest.mark.parametrize(("build", "y"), [(Adversarial, None), (Distiller, classes(16, 3))])
def test_a_checkpoint_holds_every_optimizer(owner, box, build, y):
    x, path = owner.lend({"x": X[:16]}, box)["x"], owner.path()
    first = gb.keras.SecretModel(made(build), box)
    first.fit(x, y, **FIT)
    first.save(path)
    first.fit(x, y, **FIT)
    second = gb.keras.SecretModel(made(build), box)
    second.restore(path)
    second.fit(x, y, **FIT)
    assert_close(second.to_keras().get_weights(), first.to_keras().get_weights(), 1e-6)


class Stepping(keras.Model):
    """Runs `step(self, data)` as its train_step."""

    def __init__(self, step, body=None, optimizer=None):
        super().__init__()
        self.step, self.body = step, body or stack(4, 5, 1)
        self.compile(optimizer or keras.optimizers.SGD(0.1), "mse")

    def call(self, x):
        return self.body(x)

    def train_step(self, data):
        return self.step(self, data)

    def descend(self, tape, loss):
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)


def ordinary(model, data):
    with tf.GradientTape() as tape:
        loss = model.compute_loss(y=data[1], y_pred=model(data[0]))
    model.descend(tape, loss)
    return {"last": loss}


def test_a_step_that_calls_the_standard_one(box):
    def step(model, data):
        x, y = data
        return {**keras.Model.train_step(model, (2 * x, y)), "nested": {"size": tf.size(y)}}

    train_both(box, lambda: Stepping(step), X, Y)


def test_a_target_from_outside_the_tape_gets_no_gradient(box):
    def step(model, data):
        target = data[1] + 0.9 * model(data[0][::-1])
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(data[0]) - target) ** 2)
        model.descend(tape, loss)
        return {"last": loss}

    train_both(box, lambda: Stepping(step), X[:16], Y[:16])


def test_a_decorated_step_has_autograph_and_still_serves_plain_keras(box):
    class Alternating(Stepping):
        @tf.function
        def train_step(self, data):
            self.turn.assign_add(1)
            loss = 0.0
            if self.turn % 2 == 1:
                for _ in tf.range(2):
                    loss = ordinary(self, data)["last"]
            return {"last": loss}

    def build():
        model = Alternating(None)
        vars(model)["turn"] = tf.Variable(0)
        model(X), model.optimizer.build(model.trainable_weights)
        return model

    net, plain = train_both(box, build, X[:16], Y[:16])
    model = net.to_keras()
    for each in (model, plain):
        each.train_step((tf.constant(X[:8]), tf.constant(Y[:8])))
    assert_close(model.get_weights(), plain.get_weights())


@pytest.mark.parametrize("optimizer", [keras.optimizers.SGD, keras.optimizers.Adagrad])
def test_an_embedding_under_a_recurrent_layer_is_updated_by_rows(box, optimizer, monkeypatch):
    def build():
        stack = [keras.Input((3,), dtype="int32"), layers.Embedding(999, 2), layers.GRU(1)]
        return Stepping(ordinary, keras.Sequential(stack), optimizer(0.5))

    found, real = [], gb.tensorflow.replay.rows_of
    monkeypatch.setattr(
        gb.tensorflow.replay, "rows_of", lambda *a: found.append(real(*a)) or found[-1]
    )
    train_both(box, build, np.arange(48, dtype=np.int32).reshape(16, 3), Y[:16], epochs=1)
    assert [sparse.values.shape for sparse in found] == [(24, 2)]


def test_a_weight_without_a_gradient_is_left_alone(box):
    def build():
        model = Stepping(ordinary, optimizer=keras.optimizers.AdamW(0.01, weight_decay=0.5))
        model.unused = stack(2, 2)
        return model

    with pytest.warns(UserWarning, match="Gradients do not exist"):
        train_both(box, build, X[:16], Y[:16])


def test_logs_are_those_of_keras_for_each_batch_and_each_pass(box):
    class Logging(Stepping):
        def test_step(self, data):
            return {"errors": self(data[0]) - data[1], "rows": data[1].shape[0], "loss": 1.0}

    seen = []
    listener = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(logs))
    net, plain = train_both(box, lambda: Logging(ordinary), X, Y, epochs=1, callbacks=[listener])
    assert_close(seen[3:], seen[:3])
    for options in ({}, {"return_dict": True}):
        found, expected = (m.evaluate(X, Y, 8, verbose=0, **options) for m in (net, plain))
        assert_close(found, keras.tree.map_structure(np.asarray, expected))


def test_a_log_that_keras_would_replace_by_an_idle_metric_gets_a_warning(box):
    def build():
        return Stepping(lambda model, data: {"loss": ordinary(model, data)["last"]})

    with pytest.warns(UserWarning, match="train_step never updates the metric 'loss'"):
        train_both(box, build, X[:8], Y[:8])


def test_what_an_own_step_cannot_do_is_refused_before_any_request(box, monkeypatch):
    x, y = box.encrypt(X), box.encrypt(Y)
    requests = record_requests(box, monkeypatch)
    with pytest.raises(gb.UnsupportedError, match=r"overrides train_step.*privacy=.*compute_loss"):
        gb.keras.SecretModel(Stepping(ordinary), box).fit(x, y, privacy=gb.Privacy(1, 1e-5, 1))
    with pytest.raises(gb.UnsupportedError, match="returns NoneType, but must return a dict"):
        gb.keras.SecretModel(Stepping(lambda *_: None), box).fit(x, y)
    assert requests == []


def test_the_example_of_a_variational_autoencoder_learns():
    losses = run_script(ROOT / "examples" / "digits_vae.py")["main"]()
    mean = (load_digits().data.mean(0) / 16).clip(1e-9)
    without_a_code = -np.sum(mean * np.log(mean) + (1 - mean) * np.log1p(-mean))
    assert losses[-1] < without_a_code - 1
