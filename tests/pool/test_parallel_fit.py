"""Keras's fit on a pool gives one enclave's weights and History."""

import keras
import numpy as np
import pytest
from keras import layers
from pool_stand_in import grant_to
from twins import assert_close, compiled, mlp

import glovebox as gb
from glovebox.training.parallel import jobs
from glovebox.training.parallel.costs import always_split

# Two epochs of ten steps, in batches of 8. The last of each has 3 rows.
ROWS, RANDOM = 75, np.random.default_rng(0)
COLUMNS = {
    "x": RANDOM.normal(size=(ROWS, 4)).astype("f4"),
    "ids": RANDOM.integers(0, 200, (ROWS, 3)),
    "age": RANDOM.normal(40, 10, ROWS),
    "job": RANDOM.choice(["nurse", "clerk", "welder"], ROWS),
    "weight": RANDOM.uniform(0, 2, ROWS),
    "label": RANDOM.integers(0, 3, ROWS),
}


@pytest.fixture
def steps(threads, monkeypatch):
    """Grows by one for each step that the second member has ended."""
    ended = []

    def note(rank, job, result):
        if rank == 1 and job is jobs.run_stage and result is None:
            ended.append(job)
        return result

    monkeypatch.setattr(threads.threads, "after", note)
    monkeypatch.setattr(threads.team, "_noted", set())
    return ended


@pytest.fixture
def fit_both(box, threads, owner):
    """`fit(net, table)` on one enclave and on the pool."""

    def fit_both(build, fit, **compile):
        found = []
        for side in box, threads:
            net = gb.keras.SecretModel(compiled(build, **compile), side)
            with always_split():
                history = fit(net, owner.lend(COLUMNS, side)).history
            found.append([history, net.to_keras().get_weights()])
        assert_close(found[1], found[0], 1e-5)

    return fit_both


def fit(net, x, y, **options):
    return net.fit(x, y, **{"batch_size": 8, "epochs": 2, "verbose": 0, **options})


def test_normalisation_dropout_regularisers_clipping_metrics_and_callbacks(fit_both, steps):
    def build():
        dense = layers.Dense(6, use_bias=False, kernel_regularizer="l2", activity_regularizer="l1")
        hidden = [dense, layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.3)]
        return keras.Sequential([*hidden, layers.Dense(3, "softmax")])

    def with_callbacks(net, table):
        x, y, seen = table.features(["age", "job"]), table["label"], []
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch: 0.02 / (1 + epoch)),
            keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(logs)),
        ]
        options = {"validation_data": (x[:8], y[:8]), "class_weight": {0: 1, 1: 3, 2: 0.5}}
        history = fit(net, x, y, callbacks=callbacks, **options)
        history.history["batches"] = seen
        return history

    fit_both(
        build,
        with_callbacks,
        optimizer=lambda: keras.optimizers.Adam(global_clipnorm=0.5),
        loss="sparse_categorical_crossentropy",
        weighted_metrics=["accuracy"],
    )
    assert len(steps) == 20


def test_a_filtered_table_with_sample_weights_and_a_loss_of_the_whole_batch(fit_both, steps):
    def filtered(net, table):
        kept = table[table["age"] > 38]
        return fit(net, kept["x"], kept["label"] > 0, sample_weight=kept["weight"])

    loss = keras.losses.BinaryCrossentropy(reduction="mean_with_sample_weight")
    fit_both(lambda: mlp(1, "sigmoid"), filtered, loss=loss, metrics=lambda: [keras.metrics.AUC()])
    assert len(steps) == 20


def test_a_sparse_embedding_a_recurrent_layer_and_a_last_batch_of_one_row(fit_both, steps, caplog):
    def build():
        return keras.Sequential([layers.Embedding(200, 3), layers.GRU(3), layers.Dense(1)])

    def with_an_array(net, table):
        return fit(net, table["ids"][:73], COLUMNS["weight"][:73])

    fit_both(build, with_an_array, optimizer=lambda: keras.optimizers.Adagrad(0.1))
    assert len(steps) == 18
    assert "a step on 1 row, which would gain nothing from a split, is not sharded" in caplog.text


def test_a_small_step_runs_on_the_lead_and_a_large_one_is_split(threads, owner, steps, caplog):
    """Under the default grant. Of the large batch, the lead takes the short rest."""
    sealed = owner.seal({"x": RANDOM.normal(size=(16_384 + 5, 8)).astype("f4")})
    roster, grant = owner.path(), owner.path()
    gb.owner.grant(sealed, owner.key, grant, trust_key=threads.write_roster(roster), roster=roster)
    x = threads.load(sealed, grant=grant)["x"]
    model = compiled(lambda: keras.Sequential([layers.Dense(n, "tanh") for n in (512, 512, 8)]))
    net = gb.keras.SecretModel(model, threads)
    fit(net, x, x, batch_size=16_384, epochs=1)
    assert len(steps) == 1
    assert "a step on 5 rows, which would gain nothing from a split, is not sharded" in caplog.text
    with pytest.raises(gb.PolicyError):
        net.to_keras()


def test_training_is_charged_to_the_grant_of_its_own_table(threads, owner, steps, caplog):
    sealed = owner.seal(COLUMNS)
    grants = (grant_to(threads, owner, sealed, reveal_bytes=80, again=True) for _ in range(2))
    table, later = (threads.load(sealed, grant=grant) for grant in grants)
    model = keras.Sequential([layers.Dense(1)])
    model.compile("sgd", "mse")
    net = gb.keras.SecretModel(model, threads)
    with always_split():
        fit(net, table["x"], table["weight"], batch_size=25, epochs=1)
    threads.decrypt(net.get_weights()[0])
    assert (table.budget.reveal_bytes, later.budget.reveal_bytes) == (80 - 4 * 4, 80)
    assert "training on a table that has since been loaded again" in caplog.text
