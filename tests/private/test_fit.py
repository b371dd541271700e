"""fit(privacy=...), as an analyst meets it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.callbacks import ModelCheckpoint
from support import Served, people, record_requests
from twins import assert_close, compiled, mlp

import glovebox as gb

PRIVACY = gb.Privacy(epsilon=1.0, delta=1e-5, clip_norm=1.0)
RANGES = {"age": (18, 90), "hours": (0, 80)}
COLUMNS = ["age", "hours", "job"]


def census(rows=4000):
    columns = people(rows)
    return columns | {"rich": ((columns["age"] > 60) | (columns["job"] == "welder")).astype(int)}


def classifier(*middle, **options):
    build = lambda: keras.Sequential([layers.Dense(8, "relu"), *middle, layers.Dense(1, "sigmoid")])  # noqa: E731
    return compiled(build, lambda: keras.optimizers.Adam(0.03), "binary_crossentropy", **options)


@pytest.fixture
def table(owner, remote, served):
    return owner.lend(census(), remote, served, epsilon=1, delta=1e-5)


def fit(net, table, privacy=PRIVACY, x=None, **options):
    x = table.features(COLUMNS, RANGES) if x is None else x
    return net.fit(
        x, table["rich"], **{"batch_size": 200, "verbose": 0, **options}, privacy=privacy
    )


def test_the_analyst_takes_home_a_model_that_has_learned(table, remote):
    train, test = table.split(0.9, seed=0)
    net = gb.keras.SecretModel(classifier(layers.Dropout(0.1), metrics=["accuracy"]), remote)
    held_out = test.features(COLUMNS, RANGES), test["rich"]
    history = fit(net, train, epochs=15, validation_data=held_out, class_weight={1: 1.1})
    assert (history.history, table.budget.epsilon, table.budget.delta) == ({}, 0, 0)

    plain = census()
    jobs = np.eye(3)[np.unique(plain["job"], return_inverse=True)[1]]
    x = np.column_stack([(plain["age"] - 18) / 72, plain["hours"] / 80, jobs])
    assert np.mean((np.ravel(net.to_keras()(x)) > 0.5) == plain["rich"]) > 0.85
    with pytest.raises(gb.PolicyError):
        net.evaluate(*held_out, verbose=0)
    with pytest.raises(gb.PolicyError, match="Nothing was spent"):
        fit(net, train)


def test_five_runs_of_a_fifth_spend_the_budget_and_no_more(table, remote):
    net, fifth = gb.keras.SecretModel(classifier(), remote), gb.Privacy(1 / 5, 1e-5 / 5, 1)
    for _ in range(5):
        fit(net, table, fifth)
    assert 0 <= table.budget.epsilon < 1e-12
    assert 0 <= table.budget.delta < 1e-17
    with pytest.raises(gb.PolicyError, match="Nothing was spent"):
        fit(net, table, fifth)


REFUSALS = {
    "x - mean(x)": (lambda t, x: {"x": x - gb.mean(x, 0)}, "sum mixes the rows.*own columns"),
    "one row added to all": (lambda t, x: {"x": x + x[0]}, "mixes the rows"),
    "shifted rows": (lambda t, x: {"x": x[::-1]}, "several stored rows"),
    "features without ranges": (lambda t, x: {"x": t.features(COLUMNS)}, "public `ranges`"),
    "too much": (lambda t, x: {"privacy": gb.Privacy(2, 1e-5, 1)}, "has 1.0 and 1e-05 left"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_data_that_is_not_one_row_at_a_time_is_refused(table, remote, name):
    change, complaint = REFUSALS[name]
    with pytest.raises(gb.PolicyError, match=complaint):
        fit(
            gb.keras.SecretModel(classifier(), remote),
            table,
            **change(table, table.features(COLUMNS, RANGES)),
        )
    assert table.budget.epsilon == 1


class CentredInTraining(layers.Layer):
    def call(self, x, training=False):
        return tf.nn.dropout(x - tf.reduce_mean(x, 0), 0.1) if training else x


class Spread(layers.Layer):
    def call(self, x):
        self.add_loss(keras.ops.sum(keras.ops.var(x, 0)))
        return x


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"loss": "dice"}, gb.PolicyError),
        ({"loss": keras.losses.Huber(reduction="mean_with_sample_weight")}, gb.PolicyError),
        ({"metrics": [lambda y, p: keras.ops.max(p)]}, gb.UnsupportedError),
    ],
)
def test_a_loss_or_metric_of_a_whole_batch_is_refused(table, remote, options, error):
    last = lambda: layers.Dense(1, "sigmoid", kernel_initializer="zeros")  # noqa: E731
    model = compiled(lambda: keras.Sequential([last()]), **options)
    with pytest.raises(error, match=r"other rows of its batch|not a sum over rows"):
        fit(gb.keras.SecretModel(model, remote), table, class_weight={0: 0.1})
    assert table.budget.epsilon == 1


def test_a_masked_sequence_is_not_taken_for_mixing(owner, box):
    words = np.random.default_rng(0).integers(4, size=(30, 5))
    parts = lambda: [layers.Embedding(4, 3, mask_zero=True), layers.Dense(4, "softmax")]  # noqa: E731
    model = compiled(lambda: keras.Sequential(parts()), loss="sparse_categorical_crossentropy")
    x = owner.lend({"x": words}, box)["x"]
    history = gb.keras.SecretModel(model, box).fit(x, x, 30, verbose=0, privacy=PRIVACY)
    assert history.history["loss"] == pytest.approx([np.log(4)], abs=0.1)


def test_what_could_end_a_run_early_is_found_before_it_is_paid_for(table, remote):
    with pytest.raises(gb.ShapeError, match="epochs must be a plain integer"):
        fit(gb.keras.SecretModel(classifier(), remote), table, epochs=1.5)
    assert table.budget.epsilon == 1


def test_validation_without_room_does_not_end_the_run(owner):
    with Served("--memory", "12M") as served, served.connect() as box:
        table = owner.lend(census(20_000), box, served, epsilon=1, delta=1e-5)
        net = gb.keras.SecretModel(classifier(layers.Dense(400, name="wide")), box)
        options = {"validation_split": 0.5, "validation_batch_size": 10_000, "steps_per_epoch": 2}
        with pytest.warns(UserWarning, match="Validation is left out") as warned:
            fit(net, table, epochs=3, **options)
        assert __file__ in [warning.filename for warning in warned]
        assert net.to_keras().optimizer.iterations == 6


def test_keras_can_save_the_weights_after_each_epoch(table, remote, tmp_path):
    path, net = tmp_path / "net.weights.h5", gb.keras.SecretModel(classifier(), remote)
    with pytest.raises(gb.PolicyError, match="ModelCheckpoint"):
        fit(net, table, callbacks=[ModelCheckpoint(path, "loss", 0, True, True)])
    fit(net, table, epochs=2, callbacks=[ModelCheckpoint(path, save_weights_only=True)])
    saved = classifier()
    saved.build((1, 5))
    saved.optimizer.build(saved.trainable_weights)
    saved.load_weights(path)
    assert_close(saved.get_weights(), net.to_keras().get_weights(), 0)


def test_a_row_cannot_be_repeated(table, remote):
    net, rows = gb.keras.SecretModel(classifier(), remote), [0, 1, 2, 0]
    with pytest.raises(gb.PolicyError, match="copied into others"):
        net.fit(table.features(COLUMNS, RANGES)[rows], table["rich"][rows], privacy=PRIVACY)


@pytest.mark.parametrize(
    ("layer", "complaint"),
    [
        (layers.BatchNormalization, "BatchNormalization.*LayerNormalization"),
        (lambda: layers.Lambda(lambda x: x - keras.ops.mean(x, 0)), "other rows of its batch"),
        (lambda: CentredInTraining(), "other rows of its batch"),
        (lambda: Spread(), "other rows of its batch"),
    ],
)
def test_a_layer_that_mixes_rows_is_refused(table, remote, layer, complaint):
    with pytest.raises(gb.PolicyError, match=complaint):
        fit(gb.keras.SecretModel(classifier(layer()), remote), table)
    net = gb.keras.SecretModel(classifier(layers.BatchNormalization(trainable=False)), remote)
    fit(net, table)
    net.to_keras()


def test_a_fit_without_a_clip_norm_spends_nothing(table, remote):
    with pytest.raises(gb.ShapeError, match="needs a clip_norm"):
        fit(gb.keras.SecretModel(classifier(), remote), table, gb.Privacy(1, 1e-5))
    assert table.budget.epsilon == 1


def test_weights_that_saw_the_table_without_privacy_stay_inside(table, remote):
    net, half = gb.keras.SecretModel(classifier(), remote), gb.Privacy(0.5, 5e-6, 1)
    fit(net, table, half)
    fit(net, table, None)
    with pytest.raises(gb.PolicyError, match="starts from public values"):
        fit(net, table, half)
    with pytest.raises(gb.PolicyError, match=r"privacy=gb\.Privacy"):
        net.to_keras()
    assert table.budget.epsilon == 0.5


def test_a_checkpoint_carries_on_and_repeats_no_noise(table, remote, tmp_path):
    net, third = gb.keras.SecretModel(classifier(), remote), gb.Privacy(0.3, 3e-6, 1)
    fit(net, table, third)
    net.save(path := tmp_path / "net.sealed")
    results = []
    for _ in range(2):
        again = gb.keras.SecretModel(classifier(), remote)
        again.predict(table.features(COLUMNS, RANGES)[:1], verbose=0)
        again.restore(path)
        assert_close(again.to_keras().get_weights(), net.to_keras().get_weights(), 0)
        again.save(tmp_path / "again.sealed")
        fit(again, table, third)
        results.append(again.to_keras().get_weights()[0])
        assert again.to_keras().optimizer.iterations == 40
    assert np.abs(results[0] - results[1]).max() > 0.01


def test_under_an_open_grant_logs_are_those_of_the_sampled_rows(owner, box):
    """With a rate of 1 and no learning, they are Keras's own. Plain arrays go with their rows."""
    columns, options = census(50), {"metrics": lambda: ["accuracy", keras.metrics.AUC(name="auc")]}
    table, weights = owner.lend(columns, box), np.linspace(0.5, 2, 50)
    x = box.decrypt(table.features(COLUMNS, RANGES))
    model, plain = (
        compiled(
            lambda: mlp(1, "sigmoid"),
            lambda: keras.optimizers.SGD(0.0),
            "binary_crossentropy",
            **options,
        )
        for _ in range(2)
    )
    for built in (model, plain):
        built.build(x.shape)
    plain.set_weights(model.get_weights())
    shared = {
        "batch_size": 50,
        "epochs": 2,
        "verbose": 0,
        "sample_weight": weights,
        "validation_split": 0.2,
    }
    expected = plain.fit(x, columns["rich"], **shared).history
    assert_close(fit(gb.keras.SecretModel(model, box), table, **shared).history, expected)
    assert table.budget.open


def test_callbacks_steer_a_run_and_stopping_early_refunds_nothing(table, remote, monkeypatch):
    model, seen = classifier(), []

    def stop(batch, logs):
        seen.append((batch, logs))
        model.stop_training = len(seen) == 5

    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.0 if epoch else 0.1),
        keras.callbacks.LambdaCallback(on_train_batch_end=stop),
    ]
    net, requests = gb.keras.SecretModel(model, remote), record_requests(remote, monkeypatch)
    fit(net, table, epochs=9, initial_epoch=0, steps_per_epoch=3, callbacks=callbacks)
    assert seen == [(batch, {}) for batch in (0, 1, 2, 0, 1)]
    (request,) = [request for request in requests if request["type"] == "private"]
    assert (request["steps"], request["rate"], table.budget.epsilon) == (27, 0.05, 0)
    assert (net.to_keras().optimizer.iterations, model.optimizer.learning_rate) == (5, 0)


@pytest.mark.parametrize("terms", [(0, 1e-5, 1), (1, 0), (1, 1), (1, 1e-5, np.nan), ("1", 1e-5)])
def test_bad_terms_are_refused_at_once(terms):
    with pytest.raises(gb.ShapeError, match="must be") as refusal:
        gb.Privacy(*terms)
    assert refusal.typename == "ParameterError"


CAUSES = {
    "without noise.*only models that were trained with privacy=": {"epsilon": 1, "delta": 1e-5},
    "lets nothing back": {},
    "take 4 bytes, and the table's grant has 2 left": {"reveal_bytes": 2},
}


@pytest.mark.parametrize("cause", CAUSES)
def test_evaluate_names_the_grant_that_refuses_it_and_a_way_that_works(
    owner, remote, served, cause
):
    table = owner.lend(census(200), remote, served, **CAUSES[cause])
    net = gb.keras.SecretModel(classifier(), remote)
    data = table.features(COLUMNS, RANGES), table["rich"]
    with pytest.raises(gb.PolicyError, match=f"{cause}.*decrypt=False.*box.export"):
        net.evaluate(*data, verbose=0)
    logs = net.evaluate(*data, verbose=0, decrypt=False, return_dict=True)
    remote.export(logs, path := owner.path())
    assert 0.1 < owner.open(path)["loss"] < 2
