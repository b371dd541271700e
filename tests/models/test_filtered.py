"""Models on a filtered table, against Keras on its kept rows. The dropped rows hold NaN."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, metrics, ops, optimizers, regularizers
from own_steps import Adversarial, Variational
from streamed import LABEL
from streamed import X as STREAMED
from twins import assert_close, classes, compiled, mlp, rows

import glovebox as gb
from glovebox.core import tree
from glovebox.core.secret import node_of
from glovebox.ops.masks import masked
from glovebox.training.filtered import zero_unless

KEEP = np.isin(np.arange(25), [1, 2, 4, 7, 8, 11, 12, 15, 19, 20, 24])
X, Y, LABELS, WEIGHTS = rows(25, 4), rows(25, 1, seed=2), classes(25), abs(rows(25, seed=3))


def filtered(box, data, keep=KEEP):
    mask = box.encrypt(keep)

    def hidden(array):
        array = array.copy()
        array[~keep] = np.nan if array.dtype.kind == "f" else -7
        return masked(box.encrypt(array), mask)

    return tree.map_leaves(lambda v: hidden(v) if isinstance(v, np.ndarray) else v, data)


def kept(data):
    return tree.map_leaves(lambda v: v[KEEP] if isinstance(v, np.ndarray) else v, data)


def train_both(box, make, batch_size=8, shuffle=False, **data):
    options = {"batch_size": batch_size, "epochs": 2, "shuffle": shuffle, "verbose": 0}
    plain = make()
    expected = plain.fit(**kept(data), **options)
    net = gb.keras.SecretModel(make(), box)
    assert_close(net.fit(**filtered(box, data), **options).history, expected.history)
    assert_close(net.to_keras().get_weights(), plain.get_weights())
    return net, plain


class Centred(layers.Layer):
    def call(self, x):
        self.add_loss(ops.sum(x * x) / ops.cast(ops.shape(x)[0], "float32") + ops.max(x))
        return x - ops.sum(x, 0) / ops.sum(ops.ones_like(x), 0)


def classifier():
    return compiled(
        lambda: keras.Sequential(
            [
                layers.Dense(6, use_bias=False, activity_regularizer=regularizers.L2(0.1)),
                layers.BatchNormalization(momentum=0.5),
                layers.Dropout(0.2),
                layers.Dense(1, "sigmoid"),
            ]
        ),
        lambda: optimizers.AdamW(optimizers.schedules.ExponentialDecay(0.05, 1, 0.8), 0.1),
        "binary_crossentropy",
        metrics=lambda: ["accuracy", metrics.AUC(name="auc"), metrics.Precision(name="precision")],
    )


def test_it_trains_evaluates_and_predicts_as_keras_does_on_the_kept_rows(box):
    net, plain = train_both(
        box, classifier, x=X, y=LABELS, class_weight={1: 2.0}, validation_data=(-X, LABELS)
    )
    assert int(net.to_keras().optimizer.iterations) == int(plain.optimizer.iterations) == 4
    found = net.evaluate(*filtered(box, (X, LABELS)), 8, 0)
    assert_close(found, plain.evaluate(X[KEEP], LABELS[KEEP], 8, 0))
    scores = net.predict(filtered(box, X), 8, 0)
    expected = plain.predict(X[KEEP], verbose=0)
    assert_close(box.decrypt([scores, scores.mean()]), [expected, expected.mean()])

    before = [variable.numpy() for variable in (*plain.weights, *plain.optimizer.variables)]
    nothing = filtered(box, (X, LABELS), KEEP & False)
    assert np.isnan(net.fit(*nothing, 8, verbose=0).history["loss"]).all()
    assert np.isnan(net.evaluate(*nothing, 8, 0)).all()
    model = net.to_keras()
    assert_close([v.numpy() for v in (*model.weights, *model.optimizer.variables)], before)


def test_one_shuffled_batch_with_weights_and_a_layer_that_mixes_rows(box):
    build = lambda: keras.Sequential([layers.Dense(3, "tanh"), Centred(), layers.Dense(1)])  # noqa: E731
    make = lambda: compiled(build, weighted_metrics=["mae"])  # noqa: E731
    train_both(box, make, 25, True, x=X, y=Y, sample_weight=WEIGHTS, validation_split=0.3)


def test_a_padded_sequence_of_ids(box):
    def make():
        return compiled(
            lambda: keras.Sequential(parts_of()),
            lambda: optimizers.Adagrad(0.1),
            "sparse_categorical_crossentropy",
            metrics=lambda: ["accuracy", metrics.SparseTopKCategoricalAccuracy(2)],
        )

    def parts_of():
        return [layers.Embedding(9, 3, mask_zero=True), layers.GRU(3), layers.Dense(3, "softmax")]

    train_both(box, make, 25, x=np.sort(classes(25, 9, 4))[:, ::-1], y=classes(25, 3))


@pytest.mark.parametrize("model", [Variational, Adversarial])
def test_a_models_own_step(box, model):
    def make():
        keras.utils.set_random_seed(0)
        made = model()
        made.compile(*[optimizers.SGD(0.1) for _ in range(1 + (model is Adversarial))])
        return made

    train_both(box, make, 25, x=X)


def test_shuffling_fills_as_many_batches_as_the_kept_rows_do(box):
    net = gb.keras.SecretModel(compiled(mlp, lambda: optimizers.SGD(0.0)), box)
    losses = net.fit(*filtered(box, (X, Y)), 5, epochs=3, verbose=0).history["loss"]
    model = net.to_keras()
    assert int(model.optimizer.iterations) == 3 * 3
    assert_close(losses, [np.mean((model(X[KEEP]) - Y[KEEP]) ** 2)] * 3)


def test_early_stopping_under_the_default_grant(owner, remote, served):
    def fit(model, x, y):
        stop = keras.callbacks.EarlyStopping(patience=1, mode="max", restore_best_weights=True)
        options = {"validation_data": (x, y), "shuffle": False}
        return model.fit(x, y, 5, 4, 0, [stop], **options)

    table = owner.lend({"x": X, "y": Y, "keep": KEEP}, remote, served)
    plain = compiled(mlp)
    assert len(fit(plain, X[KEEP], Y[KEEP]).epoch) < 4
    net = gb.keras.SecretModel(compiled(mlp), remote)
    fit(net, *[masked(table[name], table["keep"]) for name in "xy"])
    remote.export(
        {"y": net.predict(masked(table["x"], table["keep"]), 25, 0)}, path := owner.path()
    )
    assert_close(owner.open(path)["y"], plain.predict(X[KEEP], verbose=0))


def test_adapting_sees_the_kept_rows(box):
    layer = layers.Normalization()
    net = gb.keras.SecretModel(keras.Sequential([keras.Input((4,)), layer]), box)
    x = masked(box.encrypt(X), box.encrypt(KEEP))
    net.adapt(layer, x)
    assert_close(
        box.decrypt(net.predict(x, verbose=0)), (X - X[KEEP].mean(0))[KEEP] / X[KEEP].std(0)
    )


def test_a_dilated_convolution_and_a_normalised_cell(box):
    class Cell(layers.Layer):
        state_size = 2

        def call(self, x, states):
            new = ops.tanh(x + states[0] - ops.mean(x, 0))
            return new, [new]

    model = keras.Sequential([layers.Conv1D(2, 2, dilation_rate=2), layers.RNN(Cell())])
    x = rows(25, 5, 1)
    expected = model(x[KEEP]).numpy()
    assert_close(
        box.decrypt(gb.keras.SecretModel(model, box).predict(filtered(box, x), 25, 0)), expected
    )


def test_what_depends_on_the_rows_places_is_refused(box):
    x, y = filtered(box, (X, Y))
    rolled = lambda: keras.Sequential([layers.Lambda(lambda x: ops.roll(x, 1, 0)), mlp()])  # noqa: E731
    with pytest.raises(gb.UnsupportedError, match=r"(?s)lambda.*filtered table.*sample_weight"):
        gb.keras.SecretModel(compiled(rolled), box).fit(x, y, verbose=0)
    stateful = lambda: keras.Sequential([layers.SimpleRNN(1, stateful=True)])  # noqa: E731
    with pytest.raises(gb.UnsupportedError, match="stateful=False"):
        gb.keras.SecretModel(compiled(stateful), box).predict(x[..., None], 5, 0)
    net = gb.keras.SecretModel(compiled(mlp), box)
    with pytest.raises(gb.UnsupportedError, match="Leave it out"):
        net.fit(x, y, steps_per_epoch=2)
    with pytest.raises(gb.UnsupportedError, match="filtered differently"):
        net.fit(x, filtered(box, Y, ~KEEP))


def test_tensorflow_code_counts_the_kept_rows(box):
    def code(x):
        count = tf.cast(tf.shape(x)[0], x.dtype)
        whole = tf.reduce_mean(tf.cast(x * 9, tf.int32), 0)
        pairs = tf.math.unsorted_segment_sum(tf.transpose(x), [0, 1, 0, 1], 2)
        return [
            tf.reduce_mean(pairs),
            tf.nn.softmax(x, 0),
            count,
            tf.size(x),
            tf.reduce_sum(tf.ones(tf.shape(x))),
            whole,
        ]

    found = box.decrypt(gb.tensorflow.function(code)(filtered(box, X)))
    assert_close(found, [y.numpy() for y in code(X[KEEP])])
    for picking in (lambda x: x[:3], lambda x: tf.range(tf.shape(x)[0])):
        with pytest.raises(gb.UnsupportedError, match="filtered table"):
            gb.tensorflow.function(picking)(filtered(box, X))
    with pytest.raises(gb.UnsupportedError, match=r"gb\.mean"):
        box.decrypt(filtered(box, X) * tf.constant(2.0))


def test_a_private_run_learns_nothing_from_dropped_rows(owner, remote, served):
    x, keep = rows(4000, 2), classes(4000).astype(bool)
    columns = {"x": x, "y": np.where(keep, x[:, 0], -x[:, 0] + x[:, 1]), "keep": keep}
    table = owner.lend(columns, remote, served, epsilon=8, delta=1e-5)
    x, y = (table[table["keep"]][name] for name in "xy")
    build = lambda: keras.Sequential([layers.Dense(1)])  # noqa: E731
    net = gb.keras.SecretModel(compiled(build, lambda: optimizers.SGD(0.3)), remote)
    privacy = gb.Privacy(8, 1e-5, 1)
    for mixed in (
        table[table["y"] > table["y"].mean()],
        table.sort_values("y"),
        table.split(0.5, stratify="keep")[0],
    ):
        with pytest.raises(gb.PolicyError, match="mixes the rows"):
            net.fit(mixed["x"], mixed["y"], privacy=privacy)
    net.fit(x, y, 400, 8, 0, validation_split=0.1, privacy=privacy)
    np.testing.assert_allclose(net.to_keras().get_weights()[0].ravel(), [1, 0], atol=0.05)


def test_one_rows_gradient_is_zeroed_without_losing_its_factors(box):
    table, w = box.encrypt(rows(5, 3)), box.encrypt(rows(3, 2))
    gradients = gb.grad((table[box.encrypt([4])] @ w).sum() + (X[:1, :3] @ w).sum(), [table, w])
    for gradient, keep in itertools.product(gradients, (True, False)):
        zeroed = zero_unless(gradient, box.encrypt(keep))
        assert node_of(zeroed).op == node_of(gradient).op
        assert_close(box.decrypt(zeroed), keep * box.decrypt(gradient))


def test_a_table_with_named_columns(owner, box):
    columns = {"job": np.array(["a", "b", "c"])[classes(25, 3)], "pay": Y[:, 0], "keep": KEEP}
    table = box.load(owner.seal(columns, publish=["job"]), key=owner.key)
    table = table[table["keep"]]

    def build():
        job = keras.Input((1,), dtype="string", name="job")
        hot = layers.StringLookup(vocabulary=["c", "a"], output_mode="one_hot")(job)
        return keras.Model({"job": job}, layers.Dense(1)(layers.BatchNormalization()(hot)))

    plain, net = compiled(build), gb.keras.SecretModel(compiled(build), box)
    plain.fit({"job": tf.constant(columns["job"][KEEP, None])}, Y[KEEP], 25, verbose=0)
    net.fit(table, table["pay"], 25, verbose=0)
    assert_close(net.to_keras().get_weights(), plain.get_weights())


def test_a_scorer_scores_every_new_row(owner, box):
    table = owner.lend({"x": X, "keep": KEEP}, box)
    x = masked(table["x"], table["keep"])
    model = compiled(mlp)
    gb.keras.SecretModel(model, box).export_scorer(x - x.mean(0), path := owner.path())
    found = gb.owner.score(path, {"x": X}, owner.key)
    assert_close(found["score"].reshape(-1, 1), model(X - X[KEEP].mean(0)).numpy())


def test_it_streams(cramped, small):
    table, keep = cramped.load(small, open=True), LABEL == 1
    x = table[table["label"] == 1]["x"][:, :12]
    plain = compiled(mlp, run_eagerly=False)
    plain.fit(STREAMED[keep, :12], STREAMED[keep, 0], 250, shuffle=False, verbose=0)
    net = gb.keras.SecretModel(compiled(mlp), small)
    net.fit(x, x[:, 0], 250, shuffle=False, verbose=0)
    assert_close(net.to_keras().get_weights(), plain.get_weights())
    net.fit(x, x[:, 0], 250, verbose=0)
    assert int(net.to_keras().optimizer.iterations) == 2 * int(plain.optimizer.iterations)
