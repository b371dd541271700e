"""fit, evaluate and predict give what plain Keras gives."""

import keras
import numpy as np
import pytest
from keras import layers
from support import record_requests
from twins import assert_close, classes, compiled, mlp, rows, train_both

import glovebox as gb
from glovebox.cli.deep_crossing import deep_crossing

X, Y = rows(24, 4), rows(24, 1, seed=2)


@pytest.mark.parametrize("optimizer", [keras.optimizers.SGD, keras.optimizers.Adam])
def test_twenty_steps_on_a_sealed_table_give_plain_keras_weights(owner, box, optimizer):
    x, y = rows(640, 12), classes(640)
    table = owner.lend({"x": x, "y": y}, box)

    def build():
        hidden = [layers.Dense(64, "relu"), layers.Dense(32, "relu"), layers.Dense(1, "sigmoid")]
        return keras.Sequential([keras.Input((12,)), *hidden])

    plain, model = (
        compiled(build, optimizer, "binary_crossentropy", run_eagerly=False) for _ in range(2)
    )
    plain.fit(x, y, shuffle=False, verbose=0)
    net = gb.keras.SecretModel(model, box)
    net.fit(table["x"], table["y"], shuffle=False, verbose=0)
    assert np.abs(model.get_weights()[0] - plain.get_weights()[0]).max() > 1e-3
    assert int(net.to_keras().optimizer.iterations) == 20
    for ours, theirs in zip(model.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


def test_deep_crossing(box):
    x = [classes(160, 5), classes(160, 30, seed=3), rows(160, 3)]
    options = {"loss": "binary_crossentropy", "metrics": ["accuracy", "auc"], "run_eagerly": False}
    train_both(box, lambda: deep_crossing([5, 30], 3), x, classes(160, seed=4), compile=options)


def test_a_short_last_batch_and_a_single_row(box):
    net, plain = train_both(box, mlp, X[:5], Y[:5], batch_size=2)
    assert int(net.to_keras().optimizer.iterations) == 3
    for x in (X[:1], X[:11]):
        predicted = net.predict(box.encrypt(x), batch_size=4, verbose=0)
        assert isinstance(predicted, gb.Secret)
        assert_close(box.decrypt(predicted), plain(x).numpy())


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.embed = layers.Embedding(6, 3)
        self.hidden, self.out = layers.Dense(5, "relu"), layers.Dense(1)
        self.drop = layers.Dropout(0.3)

    def call(self, inputs, training=False):
        joined = keras.ops.concatenate([self.embed(inputs["id"]), inputs["x"]], -1)
        return self.out(self.drop(self.hidden(joined), training=training))


def test_a_subclassed_model_with_a_dict_of_inputs(box):
    x = {"x": X, "id": classes(24, 6)}
    net, plain = train_both(box, Subclassed, x, Y, epochs=2)
    assert_close(box.decrypt(net.predict(x, verbose=0)), plain(x).numpy())


def test_merging_and_reshaping_layers(box):
    def build():
        left, right = keras.Input((4,)), keras.Input((2,), dtype="int32")
        shared = layers.Embedding(5, 4)
        a = layers.RepeatVector(2)(layers.Dense(4)(left))
        b = layers.Add()([shared(right), shared(4 - right)])
        merges = [layers.Subtract, layers.Multiply, layers.Average, layers.Maximum, layers.Minimum]
        merged = layers.Concatenate(1)([merge()([a, b]) for merge in merges])
        shaped = layers.Permute((2, 1))(layers.Reshape((5, -1))(merged))
        shaped = layers.UpSampling1D(2)(layers.ZeroPadding1D(1)(layers.Cropping1D(1)(shaped)))
        dots = layers.Flatten()(layers.Dot(2, normalize=True)([a, b]))
        joined = layers.Concatenate()([layers.Flatten()(shaped), dots])
        return keras.Model([left, right], layers.Dense(1)(joined))

    train_both(box, build, [X, classes(24, 5, 2)], Y)


def test_every_activation(box):
    names = sorted(set(dir(keras.activations)) - {"get", "serialize", "deserialize", "threshold"})
    names = [name for name in names if not name.startswith("_")]
    assert len(names) > 25

    def build():
        x = keras.Input((4,))
        parts = [layers.Lambda(keras.activations.get(name))(layers.Dense(2)(x)) for name in names]
        others = [layers.PReLU(), layers.LeakyReLU(), layers.ELU(0.5), layers.ReLU(1, 0.1, 0.2)]
        parts += [layer(layers.Dense(2)(x)) for layer in others]
        return keras.Model(x, layers.Dense(1)(layers.Concatenate()(parts)))

    train_both(box, build, X, Y)


def test_batch_normalization_and_seeded_noise_match_in_training_and_after(box):
    def build():
        noise = [layers.Dropout(0.4), layers.GaussianNoise(0.3), layers.AlphaDropout(0.1)]
        return keras.Sequential([layers.Dense(7), layers.BatchNormalization(), *noise, mlp()])

    net, plain = train_both(box, build, X, Y, epochs=3, batch_size=10)
    assert_close(net.evaluate(X, Y, verbose=0), plain.evaluate(X, Y, verbose=0))


FIT_OPTIONS = {
    "validation_data": {"validation_data": (X[:7], Y[:7]), "validation_batch_size": 3},
    "weighted validation": {"validation_data": (X, Y, np.arange(24.0)), "validation_steps": 2},
    "validation_split": {"validation_split": 0.3, "validation_freq": 2},
    "validation at some epochs": {"validation_split": 0.3, "validation_freq": [1, 3]},
    "sample_weight": {"sample_weight": np.linspace(0, 2, 24), "validation_split": 0.25},
    "steps_per_epoch": {"steps_per_epoch": 2, "batch_size": 6},
    "steps_per_epoch alone": {"steps_per_epoch": 5, "batch_size": None},
    "initial_epoch": {"initial_epoch": 2},
    "one batch": {"batch_size": 1000},
}


@pytest.mark.parametrize("options", FIT_OPTIONS.values(), ids=FIT_OPTIONS)
def test_fit_arguments(box, options):
    metrics = {"metrics": ["mae"], "weighted_metrics": ["mse"]}
    train_both(box, mlp, X, Y, compile=metrics, epochs=4, **options)


@pytest.mark.parametrize("one_hot", [False, True])
def test_class_weight(box, one_hot):
    y = np.eye(3)[classes(24, 3)] if one_hot else classes(24, 3)
    loss = "categorical_crossentropy" if one_hot else "sparse_categorical_crossentropy"
    options = {"class_weight": {0: 3.0, 2: 0.1}, "validation_split": 0.25}
    train_both(box, lambda: mlp(3, "softmax"), X, y, compile={"loss": loss}, **options)


def test_evaluate_has_keras_forms(box):
    net, plain = train_both(box, mlp, X, Y, compile={"metrics": ["mse", "mae"]})
    for options in ({}, {"return_dict": True}, {"steps": 2, "batch_size": 5}):
        options = {"verbose": 0, "sample_weight": np.arange(24.0), **options}
        expected = plain.evaluate(X, Y, **options)
        assert_close(net.evaluate(X, Y, **options), expected)
        hidden = net.evaluate(X, Y, decrypt=False, **options)
        assert all(isinstance(leaf, gb.Secret) for leaf in keras.tree.flatten(hidden))
        assert_close(box.decrypt(hidden), expected)
    assert type(net.evaluate(X, Y, verbose=0)[0]) is float


def test_shuffling_uses_every_row_once_in_a_new_seeded_order(box):
    class Recorder(keras.Model):
        """Adds each row's step number to that row's place in `seen`."""

        def __init__(self):
            super().__init__()
            self.weight = self.add_weight((), "ones")
            self.step = self.add_weight((), "zeros", trainable=False)
            self.seen = self.add_weight((10,), "zeros", trainable=False)

        def call(self, x):
            self.step.assign_add(1.0)
            self.seen.assign_add(keras.ops.sum(x, 0) * self.step)
            return x * self.weight

    def orders():
        net, seen = gb.keras.SecretModel(compiled(Recorder), box), [np.zeros(10)]
        for _ in range(2):
            net.fit(np.eye(10), np.eye(10), batch_size=4, verbose=0)
            seen.append(net.to_keras().seen.numpy())
        return (np.diff(seen, axis=0) - [[0], [3]]).tolist()

    first, second = orders()
    assert sorted(first) == sorted(second) == [1] * 4 + [2] * 4 + [3] * 2
    assert first != second
    assert sorted(first) != first
    assert orders() == [first, second]


def test_training_goes_on_across_calls_and_the_weights_stay_in_the_enclave(box, monkeypatch):
    plain, model = (compiled(mlp, keras.optimizers.Adam) for _ in range(2))
    plain.fit(X, Y, batch_size=2, epochs=2, shuffle=False, verbose=0)
    net, data = gb.keras.SecretModel(model, box), (box.encrypt(X), box.encrypt(Y))
    net.fit(*data, batch_size=2, shuffle=False, verbose=0)
    requests = record_requests(box, monkeypatch)
    net.fit(*data, batch_size=2, shuffle=False, verbose=0)
    runs = [request for request in requests if request["type"] not in ("reserve", "read")]
    assert [r["loop"][0] for r in runs if r["loop"] and r["loop"][0] > 1] == [12]
    sent = [x for r in runs for x in r["inputs"] if isinstance(x, np.ndarray)]
    assert not [array for array in sent if array.shape == (4, 6)]
    assert_close(net.to_keras().get_weights(), plain.get_weights())
    assert_close(*[[v.numpy() for v in m.optimizer.variables] for m in (model, plain)])


def test_changes_on_the_host_between_calls_are_followed(box):
    def story(net, model):
        net.fit(X, Y, shuffle=False, verbose=0)
        model.optimizer.learning_rate = 0.5
        net.fit(X, Y, shuffle=False, verbose=0)
        model.layers[0].trainable = False
        model.compile(keras.optimizers.Adam(0.1), "mae", metrics=["mse"])
        return net.fit(X, Y, shuffle=False, verbose=0, epochs=2).history

    plain, model = compiled(mlp), compiled(mlp)
    net = gb.keras.SecretModel(model, box)
    assert_close(story(net, model), story(plain, plain))
    assert_close(net.to_keras().get_weights(), plain.get_weights())
    model.set_weights([np.zeros_like(weight) for weight in model.get_weights()])
    assert not box.decrypt(net.predict(X, verbose=0)).any()


def test_training_the_wrapped_model_on_the_host_does_not_discard_the_enclaves_work(box):
    net = gb.keras.SecretModel(model := compiled(mlp), box)
    net.fit(X, Y, verbose=0)
    before = net.evaluate(X, Y, verbose=0)
    with pytest.warns(UserWarning, match="from before the enclave trained"):
        model.fit(X, -Y, verbose=0)
    with pytest.warns(UserWarning, match="enclave keeps its own") as warned:
        assert net.evaluate(X, Y, verbose=0) == before
    assert __file__ in [warning.filename for warning in warned]


def test_predict_needs_no_compile_and_says_that_it_has_no_gradient(box):
    x, model = box.encrypt(X), mlp(2)
    predicted = gb.keras.SecretModel(model, box).predict(x, verbose=0)
    assert_close(box.decrypt(predicted), model(X).numpy())
    with pytest.raises(gb.UnsupportedError, match="no gradient"):
        gb.grad(gb.sum(predicted), x)


def test_a_float64_model(box):
    def build():
        return keras.Sequential([layers.Dense(1, dtype="float64")])

    net, _ = train_both(box, build, X, Y, tolerance=1e-6)
    assert net.predict(X, verbose=0).dtype == np.float64


def test_cross_entropy_keeps_its_stable_form(box):
    def build():
        weights = keras.initializers.Constant(1000.0)
        return keras.Sequential([layers.Dense(1, "sigmoid", kernel_initializer=weights)])

    net = gb.keras.SecretModel(compiled(build, loss="binary_crossentropy"), box)
    assert net.evaluate(np.array([[-10.0]]), np.array([1]), verbose=0) == 1e4


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda net: net.fit(X, Y[:5]), "one number of rows"),
        (lambda net: net.fit(X[:0], Y[:0]), "no rows"),
        (lambda net: net.fit(y=Y), "x is missing"),
        (lambda net: net.fit(X), "y is missing"),
        (lambda net: net.fit(X, Y, batch_size=0), "at least 1"),
        (lambda net: net.fit(X, Y, validation_split=1.0), "one part empty"),
        (lambda net: net.fit(X, Y, validation_data=X), r"must be \(x, y\)"),
        (lambda net: net.fit(X, Y, validation_split=0.5, validation_freq=0), "validation_freq"),
        (lambda net: net.fit(X, Y, class_weight={"yes": 2}), "category's code"),
        (lambda net: net.fit(X, Y, class_weight={0: 2}, sample_weight=Y), "not both"),
        (lambda net: net.fit(iter([X]), Y), "Pass Secrets or arrays"),
        (lambda net: gb.keras.SecretModel(mlp(), net._box).fit(X, Y), r"model\.compile"),
        (lambda net: gb.keras.SecretModel(net._box, mlp()), r"takes a keras\.Model"),
    ],
)
def test_mistakes_are_named(box, call, complaint):
    with pytest.raises(gb.Error, match=complaint):
        call(gb.keras.SecretModel(compiled(mlp), box))
