"""`net.adapt`, and what layers derive from their variables."""

import keras
import numpy as np
import pytest
from keras import layers
from streamed import X as STREAMED
from twins import assert_close, compiled, rows

import glovebox as gb
from glovebox.host import runtime_of
from glovebox.rows.moments import mean_and_variance
from glovebox.rows.quantiles import bin_boundaries

X, Y = 50 + 10 * rows(24, 3), rows(24, 1, seed=2)
FIT = {"batch_size": 10, "shuffle": False, "verbose": 0}
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Features(keras.Model):
    """Not built until its first use."""

    def __init__(self):
        super().__init__()
        self.scale, self.bins = layers.Normalization(), layers.Discretization(num_bins=4)
        self.head = layers.Dense(1)

    def call(self, x):
        bins = keras.ops.cast(self.bins(x), "float32")
        return self.head(keras.ops.concatenate([self.scale(x), bins], -1))


def adapted(box, x):
    net = gb.keras.SecretModel(model := compiled(Features), box)
    for layer in (model.scale, model.bins):
        net.adapt(layer, x)
    return net, model


def alone(box, layer):
    return gb.keras.SecretModel(keras.Sequential([layer]), box)


def quantiles(x, bins):
    return np.nanquantile(x, np.arange(1, bins) / bins, method="interpolated_inverted_cdf")


@pytest.fixture(scope="module")
def plain():
    twin = compiled(Features)
    twin.scale.adapt(X)
    twin.bins.adapt(X)
    twin.fit(X, Y, **FIT)
    return twin


@pytest.mark.parametrize(
    "options",
    [{}, {"axis": None}, {"axis": 1}, {"axis": (2, 1)}, {"axis": 0}, {"invert": True}],
    ids=str,
)
def test_normalization_learns_what_keras_learns(box, options):
    x, (ours, twin) = X.reshape(12, 2, 3), (layers.Normalization(**options) for _ in range(2))
    twin.adapt(x)
    (net := alone(box, ours)).adapt(ours, box.encrypt(x))
    assert_close(box.decrypt(net.predict(x, verbose=0)), twin(x).numpy())
    assert_close(net.to_keras()(x).numpy(), twin(x).numpy())


@pytest.mark.parametrize("mode", ["int", "one_hot", "multi_hot", "count"])
def test_discretization_encodes_as_keras_does(box, mode):
    ours, twin = (layers.Discretization(num_bins=5, output_mode=mode) for _ in range(2))
    twin.adapt(X)  # Keras's boundaries are exact for so few values.
    (net := alone(box, ours)).adapt(ours, box.encrypt(X))
    x = np.append(X, np.float32([[np.nan, np.inf, -np.inf]]), 0)
    assert_close(box.decrypt(net.predict(x, verbose=0)), twin(x).numpy(), 0)
    net.to_keras()
    assert_close(np.array(ours.get_config()["bin_boundaries"]), np.array(twin.bin_boundaries))


@pytest.mark.parametrize(
    "x",
    [
        np.where(rows(500) > 1, np.nan, rows(500, seed=1)),
        np.repeat([-3, 0, 0, 0, 7], 5),
        np.float32([-3e38, -1e-30, 1e-30, 2, 3e38, np.nan]),
        np.float32([4.5]),
    ],
    ids=["gaps", "ties", "extremes", "one"],
)
def test_boundaries_are_exact_quantiles(box, x):
    found = box.decrypt(bin_boundaries(runtime_of(box), box.encrypt(x), 7))
    np.testing.assert_allclose(found, quantiles(x.astype(float), 7), rtol=1e-6)


def test_large_means_and_gaps_cost_no_precision(box):
    x = rows(300, 3) + np.array([1e9, 0, np.nan])
    x[::7, :2] = np.nan
    mean, variance = box.decrypt(mean_and_variance(runtime_of(box), box.encrypt(x), (0,)))
    np.testing.assert_allclose(mean, [*np.nanmean(x[:, :2], 0), np.nan], rtol=1e-12)
    np.testing.assert_allclose(variance, [*np.nanvar(x[:, :2], 0), np.nan], rtol=1e-7)


def test_a_streamed_table_under_the_default_grant(cramped, small):
    x, scale, bins = (
        cramped.load(small)["x"],
        layers.Normalization(),
        layers.Discretization(num_bins=3),
    )
    net = gb.keras.SecretModel(keras.Sequential([keras.Input((48,)), scale, bins]), small)
    net.adapt(scale, x + 1000)
    net.adapt(bins, x[:, :7])
    net.save(path := cramped.owner.path())
    saved = cramped.owner.open(path)
    assert_close(saved["model/0"], (STREAMED + 1000).mean(0, float), 1e-6)
    assert_close(saved["model/1"], (STREAMED + 1000).var(0, float), 1e-6)
    assert_close(saved["boundaries/0"], quantiles(STREAMED[:, :7], 3), 1e-6)


def test_secret_statistics_train_and_come_back_from_a_checkpoint(owner, remote, served, plain):
    sealed = owner.seal({"x": X, "y": Y})
    table = remote.load(sealed, grant=owner.grant(sealed, served))
    net, model = adapted(remote, table["x"])
    with pytest.raises(gb.PolicyError):
        remote.decrypt(net.predict(X, verbose=0))
    net.fit(table["x"], table["y"], **FIT)
    net.save(saved := owner.path())
    assert model.bins.bin_boundaries is None
    with pytest.warns(UserWarning, match="from before the enclave trained"):
        model.scale(X)

    remote.load(sealed, grant=owner.grant(sealed, served, open=True))
    (fresh := gb.keras.SecretModel(compiled(Features), remote)).restore(saved)
    with pytest.raises(gb.ShapeError, match="adapt before you restore"):
        fresh.adapt(layers.Normalization(), X)
    other, _ = adapted(remote, -X)
    other.predict(X, verbose=0)
    other.restore(saved)
    for restored in (fresh, other):
        assert_close(remote.decrypt(restored.predict(X, verbose=0)), plain(X).numpy())
        assert_close(restored.to_keras()(X).numpy(), plain(X).numpy())


def test_a_checkpoint_without_boundaries_leaves_the_layers_own(owner, box):
    def build(bins):
        return compiled(lambda: keras.Sequential([keras.Input((3,)), bins, layers.Dense(1)]))

    table, bins = owner.lend({"x": X, "y": Y}, box), layers.Discretization(num_bins=4)
    bins.adapt(X)
    net = gb.keras.SecretModel(build(layers.Discretization(list(bins.bin_boundaries))), box)
    net.fit(table["x"], table["y"], **FIT)
    net.save(saved := owner.path())
    (restored := gb.keras.SecretModel(build(bins), box)).restore(saved)
    assert_close(*(box.decrypt(n.predict(X, verbose=0)) for n in (restored, net)), 0)


def test_traces_follow_each_later_adapt(box):
    net, model = adapted(box, X)
    twin, closure = compiled(Features), gb.tensorflow.function(lambda x: model(x))
    whole = gb.tensorflow.function(model)
    # From one row, Keras makes fewer boundaries.
    for x, secret in ((X, False), (X + 9, True), (X - 9, False), (X[:1], False), (2 * X, True)):
        for name in ("scale", "bins"):
            getattr(twin, name).adapt(x)
            if secret:
                net.adapt(getattr(model, name), box.encrypt(x))
            else:
                getattr(model, name).adapt(x)
        found = box.decrypt([net.predict(X, verbose=0), closure(X), whole(X)])
        twin(X)
        twin.head.set_weights(model.head.get_weights())
        assert_close(list(map(np.asarray, found)), [twin(X).numpy()] * 3)


def test_callbacks_and_the_models_own_graphs_get_the_statistics(box, plain):
    net, model = adapted(box, box.encrypt(X))
    seen = []
    look = keras.callbacks.LambdaCallback(on_train_end=lambda _: seen.append(model(X).numpy()))
    net.fit(X, Y, callbacks=[look], **FIT)
    assert_close(seen, [plain(X).numpy()])
    model.run_eagerly = False
    model.predict(X, verbose=0)
    net.adapt(model.scale, box.encrypt(2 * X))
    assert_close(net.to_keras().predict(X, verbose=0), box.decrypt(net.predict(X, verbose=0)))


def test_a_fetched_model_is_an_ordinary_keras_model(box, tmp_path):
    space = keras.utils.FeatureSpace(
        {"a": "float_normalized", "b": keras.utils.FeatureSpace.float_discretized(4)}
    )
    columns = {"a": X[:, 0], "b": X[:, 1]}
    alone(box, space).adapt(space, {name: box.encrypt(x) for name, x in columns.items()})
    model = keras.Model(space.get_inputs(), layers.Dense(1)(space.get_encoded_features()))
    model.compile("sgd", "mse")
    (net := gb.keras.SecretModel(model, box)).fit(columns, Y, **FIT)
    expected = box.decrypt(net.predict(columns, verbose=0))
    net.to_keras().save(path := tmp_path / "model.keras")
    assert_close(space.preprocessors["a"].mean.numpy().item(), X[:, 0].mean())
    assert_close(np.array(space.preprocessors["b"].bin_boundaries), quantiles(X[:, 1], 4))
    for own in (model, keras.models.load_model(path)):
        assert_close(own.predict(columns, verbose=0), expected)


class Shift(layers.Layer):
    def __init__(self, convert=lambda total: total):
        super().__init__()
        self.total, self.convert = self.add_weight((), "ones", trainable=False), convert
        self.finalize_state()

    def finalize_state(self):
        self.half = self.convert(self.total) / 2

    def call(self, x):
        return x - self.half


def test_a_users_finalize_state_is_followed_or_warned_of(owner, box):
    def wrap(layer):
        return gb.keras.SecretModel(
            compiled(lambda: keras.Sequential([keras.Input((3,)), layer, layers.Dense(1)])), box
        )

    net, table = wrap(first := Shift()), owner.lend({"x": X / 100, "y": Y}, box)
    first.total.assign(8.0)
    net.fit(table["x"], table["y"], **FIT)
    net.save(saved := owner.path())
    (restored := wrap(second := Shift())).restore(saved)
    assert second.half == 4
    assert_close(box.decrypt(restored.predict(X, verbose=0)), net.to_keras()(X).numpy())
    with pytest.warns(UserWarning, match="finalize_state does not follow"):
        wrap(Shift(float)).restore(saved)


def test_a_private_run_takes_public_statistics_only(owner, remote, served):
    table = owner.lend({"x": X, "y": Y}, remote, served, epsilon=1, delta=1e-5)
    net, model = adapted(remote, table["x"])
    options = {"privacy": gb.Privacy(1, 1e-5, 1), **FIT}
    with pytest.raises(gb.PolicyError, match=r"\(Normalization\).*Adapt on public rows"):
        net.fit(table["x"], table["y"], **options)
    for layer in (model.scale, model.bins):
        net.adapt(layer, X + 1)
    net.fit(table["x"], table["y"], **options)
    assert_close(net.to_keras().scale.mean.numpy()[0], X.mean(0) + 1)


def test_what_cannot_be_adapted_is_refused(owner, box):
    x, table = box.encrypt(X), owner.lend({"x": X}, box)
    net = alone(box, layers.Discretization(num_bins=3))
    (built := layers.Normalization()).build((None, 5))
    for layer, data, complaint in [
        (layers.Dense(1), x, "has an adapt method"),
        (layers.Normalization(), table, "gb.stack"),
        (layers.Normalization(), x[:0], "needs rows"),
        (layers.Normalization(), x[:, 0], "axis=None"),
        (layers.Normalization(axis=2), x, "lacks"),
        (layers.Normalization(mean=0, variance=1), x, "without them"),
        (built, x, r"built for shape \(None, 5\)"),
        (layers.Discretization([0.0]), x, "num_bins instead"),
    ]:
        with pytest.raises(gb.ShapeError, match=complaint):
            net.adapt(layer, data)
    with pytest.raises(gb.UnsupportedError, match=r"no boundaries yet.*net\.adapt"):
        net.predict(x)
