"""What a model may not do: by the default policy, or for want of an op."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers
from support import count_crossings
from twins import assert_close, compiled, mlp, rows

import glovebox as gb

X, Y = rows(24, 4), rows(24, 1, seed=2)


@pytest.fixture
def hidden(owner, remote, served):
    table = owner.lend({"x": X, "y": Y}, remote, served)
    return table["x"], table["y"]


def test_under_the_default_policy_only_the_owner_sees_results(hidden, remote, owner, capsys):
    plain, model = compiled(mlp), compiled(mlp)
    model.build((None, 4))
    untrained, net, logged = model.get_weights(), gb.keras.SecretModel(model, remote), []
    options = {"batch_size": 8, "epochs": 2, "shuffle": False, "validation_split": 0.25}

    def schedule():
        return callbacks.LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch))

    listener = callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: logged.append(logs))
    history = net.fit(*hidden, callbacks=[listener, schedule()], **options)
    assert history.history == {}
    assert logged == [{}] * 6
    assert "loss" not in capsys.readouterr().out

    own_rows = net.predict(X, verbose=0)
    loss = net.evaluate(*hidden, verbose=0, decrypt=False)
    for attempt in (
        net.to_keras,
        lambda: net.evaluate(*hidden, verbose=0),
        lambda: net.evaluate(X, Y, verbose=0),
        lambda: remote.decrypt(own_rows),
        lambda: remote.decrypt(loss),
        lambda: history.model.get_weights(),
    ):
        with pytest.raises(gb.PolicyError):
            attempt()
    assert_close(model.get_weights(), untrained, 0)

    remote.export({"scores": own_rows, "loss": loss}, path := owner.path())
    plain.fit(X, Y, verbose=0, callbacks=[schedule()], **options)
    expected = {"scores": plain(X).numpy(), "loss": plain.evaluate(X, Y, verbose=0)}
    assert_close(owner.open(path), expected)


def test_a_model_that_was_only_evaluated_on_a_table_stays_free(hidden, remote):
    net = gb.keras.SecretModel(model := compiled(mlp), remote)
    net.evaluate(*hidden, verbose=0, decrypt=False)
    assert_close(net.evaluate(X, Y, verbose=0), model.evaluate(X, Y, verbose=0))
    assert list(net.fit(X, Y, verbose=0).history) == ["loss"]
    assert net.to_keras() is model


def test_a_callback_that_needs_hidden_values_is_refused_before_training(hidden, remote):
    net = gb.keras.SecretModel(compiled(mlp), remote)
    with pytest.raises(gb.PolicyError, match="EarlyStopping and TerminateOnNaN"):
        net.fit(*hidden, callbacks=[callbacks.EarlyStopping("loss"), callbacks.TerminateOnNaN()])
    assert int(net.to_keras().optimizer.iterations) == 0


def test_everything_unsupported_is_listed_by_name_before_the_first_step(box, monkeypatch):
    class Ranked(keras.metrics.Mean):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(tf.unique(y_pred[:, 0])[0])

    def build():
        return keras.Sequential(
            [
                layers.Dense(4, name="odd"),
                layers.Lambda(lambda x: tf.math.lgamma(x), name="odd_1"),
                layers.Dense(4, name="fine"),
                keras.Sequential([layers.Lambda(lambda x: tf.math.digamma(x), name="nested")]),
                layers.Dense(1, dtype="mixed_float16", name="half"),
            ]
        )

    loss = lambda truth, x: tf.math.bessel_i0e(x - truth)  # noqa: E731
    net = gb.keras.SecretModel(compiled(build, loss=loss, metrics=[Ranked(name="ranked")]), box)
    data = box.encrypt(X), box.encrypt(Y)
    requests = count_crossings(box, monkeypatch)
    with pytest.raises(gb.UnsupportedError) as caught:
        net.fit(*data)
    lines = dict(line.strip().split(": ", 1) for line in str(caught.value).splitlines()[1:-1])
    assert "float16" in lines.pop("layer 'half' (Dense)")
    assert lines == {
        "layer 'odd_1' (Lambda)": "TensorFlow op Lgamma",
        "layer 'nested' (Lambda)": "TensorFlow op Digamma",
        "the loss": "TensorFlow op BesselI0e",
        "metric 'ranked' (Ranked)": "TensorFlow op Unique",
    }
    assert requests == []


class OnlyInValidation(layers.Layer):
    def call(self, x, training=False):
        return x if training else tf.math.lgamma(x)


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return {}


def filtered(x):
    return x * tf.reduce_sum(tf.boolean_mask(x, x > 0))


def looping(x):
    return tf.while_loop(lambda v: tf.reduce_sum(v) < 9, lambda v: [v + 1], [x])[0]


def in_python(x):
    return tf.ensure_shape(tf.numpy_function(np.abs, [x], x.dtype), x.shape)


@pytest.mark.parametrize(
    ("layer", "complaint"),
    [
        (lambda: OnlyInValidation(name="it"), "Lgamma"),
        (lambda: layers.Lambda(filtered, name="it"), "Where"),
        (lambda: layers.Lambda(looping, name="it"), "loop whose length depends on data"),
        (lambda: layers.Lambda(in_python, name="it"), "PyFunc"),
    ],
)
def test_what_cannot_be_a_static_program_is_named(box, layer, complaint):
    net = gb.keras.SecretModel(compiled(lambda: keras.Sequential([layer(), mlp()])), box)
    with pytest.raises(gb.UnsupportedError, match=f"layer 'it' .*{complaint}"):
        net.fit(X, Y, validation_split=0.5)
    assert int(net.to_keras().optimizer.iterations) == 0


def test_a_custom_train_step_is_refused_and_not_ignored(box):
    with pytest.raises(gb.UnsupportedError, match="train_step"):
        gb.keras.SecretModel(compiled(lambda: OwnStep([layers.Dense(1)])), box).fit(X, Y)


def test_an_embedding_too_small_for_its_column_is_refused(owner, box):
    table = owner.lend({"job": np.resize(list("abcde"), 24), "y": Y}, box).split(0.8)[0]

    def fit(size):
        model = compiled(lambda: keras.Sequential([layers.Embedding(size, 1, name="jobs")]))
        return gb.keras.SecretModel(model, box).fit(table["job"], table["y"], verbose=0)

    assert fit(5).history["loss"]
    with pytest.raises(gb.ShapeError, match=r"jobs.*5 categories is looked up in only 4 rows"):
        fit(4)


def test_several_columns_plain_ids_and_labels_are_checked_too(owner, box):
    columns = {"few": np.resize(list("ab"), 24), "many": np.resize(list("abcde"), 24)}
    table = owner.lend(columns, box).split(0.8)[0]
    both, y = table[["few", "many"]], Y[:19]

    def fit(x, y, *stack, loss="mse"):
        model = compiled(lambda: keras.Sequential([*stack, layers.Dense(2)]), loss=loss)
        return gb.keras.SecretModel(model, box).fit(x, y, verbose=0).history

    assert fit(both, y, layers.Lambda(lambda x: x[:, 0]), layers.Embedding(2, 1))
    assert fit(table[["few", "many"]].T[0], y, layers.Embedding(2, 1))
    for ids in (both, np.arange(19) % 5):
        with pytest.raises(gb.ShapeError, match="5 categories is looked up in only 4 rows"):
            fit(ids, y, layers.Embedding(4, 1), layers.Flatten())
    with pytest.raises(gb.ShapeError, match="5 categories is looked up in only 2 classes"):
        fit(X[:19], table["many"], loss="sparse_categorical_crossentropy")
