"""fit, evaluate and predict on a table that the enclave cannot hold, against plain Keras."""

import keras
import numpy as np
import pytest
from streamed import CLASSES, COLUMNS, LABEL, MEMORY, ROWS, TOWN, WIDTH, X, split_rows
from support import record_requests

import glovebox as gb
from glovebox.keras import steps
from glovebox.rows.feed import Window

QUIET = {"batch_size": 500, "verbose": 0}


@pytest.fixture
def table(cramped, small):
    return cramped.load(small, open=True)


def linear(width=WIDTH, outputs=CLASSES, rate=0.1):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((width,)), keras.layers.Dense(outputs, "softmax")])
    model.compile(keras.optimizers.SGD(rate), "sparse_categorical_crossentropy")
    return model


def close(found, expected):
    for ours, theirs in zip(*map(keras.tree.flatten, (found, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5)


@pytest.fixture
def batches(monkeypatch):
    """Each batch of the last tensor of the data, as the enclave computed it."""
    seen, take = [], Window.take

    def watched(window, start, shape):
        handles = take(window, start, shape)
        seen.extend(window._feed._session.download(handles[-1:])[0])
        return handles

    monkeypatch.setattr(Window, "take", watched)
    return seen


def test_a_sorted_file_is_mixed_and_learnt_as_well_as_a_resident_one(
    table, small, owner, box, batches
):
    losses = []
    for enclave, rows in (box, owner.lend(COLUMNS, box)), (small, table):
        batches.clear()
        net = gb.keras.SecretModel(model := linear(), enclave)
        net.fit(rows["x"], rows["label"], batch_size=100, verbose=0)
        assert len(batches) == ROWS // 100
        shares = np.array([np.bincount(batch, minlength=CLASSES) for batch in batches]) / 100
        assert shares.min() > 0.05
        assert shares.std() < 0.055  # A perfect shuffle has 0.043.
        net.to_keras()
        losses.append(-np.log(np.asarray(model(X))[np.arange(ROWS), LABEL]).mean())
    assert losses[1] < 1.02 * losses[0] < 0.5


def test_every_row_comes_once_with_its_own_label_and_weight(cramped, table, small, batches):
    twin = cramped.load(small, cramped.owner.seal({"x": X[::-1]}), open=True)
    rows, _ = split_rows(0.9, 0)
    part = table.split(0.9, seed=0)[0]
    net = gb.keras.SecretModel(linear(rate=0.0), small)
    own = part["row"] + abs(part["x"] - X[rows]).sum(1)
    joined = own + abs(part["x"] - twin["x"][::-1][rows]).sum(1)
    for weights, options in [
        (own, {"steps_per_epoch": 11, "epochs": 4}),
        (own, {"shuffle": "batch"}),
        (joined, {}),
    ]:
        batches.clear()
        net.fit(part["x"], part["label"], sample_weight=weights, **options, **QUIET)
        np.testing.assert_array_equal(np.sort(np.concatenate(batches)), np.sort(rows))


@pytest.mark.parametrize("case", ["split", "arrays"])
def test_in_order_it_trains_as_keras_does(table, small, case):
    if case == "split":
        (train, test), (first, second) = table.split(0.8, seed=1), split_rows(0.8, 1)
        scaled = (X - X.mean(dtype=float)) / X.std(dtype=float)
        x = np.hstack([scaled, np.eye(100)[TOWN]]).astype(np.float32)
        options = {"class_weight": {0: 1.0, 1: 3.0, 2: 0.5, 3: 1.0}}
        ours, held_out = ((t.features(["x", "town"]), t["label"]) for t in (train, test))
        theirs, plain_held_out = ((x[rows], LABEL[rows]) for rows in (first, second))
    else:
        extra = np.random.default_rng(0).random((ROWS, 50), np.float32)
        options = {"validation_split": 0.25, "sample_weight": extra[:, 0]}
        ours = gb.concatenate([table["x"] - table["x"].mean(0), extra], 1), LABEL
        theirs = np.hstack([X - X.mean(0, float), extra]).astype(np.float32), LABEL
        held_out = plain_held_out = None
    options.update(shuffle=False, epochs=2, **QUIET)
    plain, net = linear(ours[0].shape[1]), gb.keras.SecretModel(linear(ours[0].shape[1]), small)
    close(
        net.fit(*ours, validation_data=held_out, **options).history,
        plain.fit(*theirs, validation_data=plain_held_out, **options).history,
    )
    close(net.to_keras().get_weights(), plain.get_weights())
    close(net.evaluate(*ours, steps=7, **QUIET), plain.evaluate(*theirs, steps=7, **QUIET))


def test_predictions_larger_than_the_enclave_stay_hidden_and_are_exported(cramped, small):
    table, (rows, _) = cramped.load(small), split_rows(0.97, 2)
    net = gb.keras.SecretModel(model := linear(outputs=60), small)
    x = table.split(0.97, seed=2)[0]["x"]
    scores, expected = net.predict(x, batch_size=200, verbose=0), np.asarray(model(X[rows]))
    assert 4 * scores.size > MEMORY
    with pytest.raises(gb.PolicyError):
        small.decrypt(scores[:1])
    with pytest.raises(gb.UnsupportedError, match="no gradient"):
        gb.grad(scores.sum(), [x])

    class Stop(keras.callbacks.Callback):
        def on_predict_batch_end(self, batch, logs=None):
            self.model.stop_predicting = batch == 2

    few = net.predict(x, batch_size=200, verbose=0, callbacks=[Stop()])
    found = cramped.exported(small, all=scores, best=scores.max(1), mean=scores.mean(0), few=few)
    close(list(found.values()), [expected, expected.max(1), expected.mean(0), expected[:600]])
    second = gb.keras.SecretModel(linear(60), small)
    assert second.fit(scores, LABEL[rows], **QUIET).history == {}


def test_features_of_a_resident_table_are_never_whole(cramped, small):
    table = cramped.owner.lend({"town": COLUMNS["town"]}, small, cramped, open=True)
    x = table.features(["town"])
    assert not x._node.streamed
    assert 4 * x.size > MEMORY
    net = gb.keras.SecretModel(linear(100), small)
    net.fit(x, LABEL, epochs=2, **QUIET)
    close(small.decrypt(net.predict(x, **QUIET)), net.to_keras()(np.eye(100)[TOWN]))


def test_other_rows_need_no_new_trace_or_step(table, small, monkeypatch):
    net = gb.keras.SecretModel(model := linear(), small)
    net.fit(X[:1000], LABEL[:1000], **QUIET)
    net.predict(X[:1077], **QUIET)
    monkeypatch.setattr(steps, "Trace", None)
    requests = record_requests(small, monkeypatch)
    net.fit(table["x"], table["label"], **QUIET)
    net.fit(table["x"][:1500] * 2, table["label"][:1500], **QUIET)
    net.to_keras()
    for rows in 77, 2077, 3000:
        close(small.decrypt(net.predict(table["x"][:rows], **QUIET)), model(X[:rows]))
    assert not [request for request in requests if request.get("loop") and "define" in request]


def test_a_cached_step_still_refuses_too_many_categories(box):
    net = gb.keras.SecretModel(linear(), box)
    net.fit(X[:8], np.arange(8) % CLASSES, **QUIET)
    with pytest.raises(gb.Error, match="8 categories"):
        net.fit(X[:8], np.arange(8), **QUIET)


def test_a_model_that_mixes_its_batch_is_not_given_a_filled_one(box):
    model = keras.Sequential([keras.layers.Lambda(lambda x: x - keras.ops.mean(x, 0))])
    found = gb.keras.SecretModel(model, box).predict(X[:11], batch_size=4, verbose=0)
    close(box.decrypt(found), np.vstack([part - part.mean(0) for part in np.split(X[:11], [4, 8])]))


def test_a_short_batch_is_predicted_at_its_own_size(box):
    share = keras.layers.Lambda(lambda x: x / keras.ops.cast(keras.ops.shape(x)[0], "float32"))
    net = gb.keras.SecretModel(keras.Sequential([keras.Input((1,)), share]), box)
    for rows, expected in (35, [1 / 32] * 32 + [1 / 3] * 3), (2, [1 / 2] * 2):
        close(box.decrypt(net.predict(np.ones((rows, 1)), verbose=0))[:, 0], np.array(expected))
