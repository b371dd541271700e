"""What a model may not do: by the default policy, or for want of an op."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers
from support import record_requests
from twins import assert_close, classes, compiled, mlp, rows, train_both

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
    with pytest.raises(gb.PolicyError, match="ModelCheckpoint and SwapEMAWeights"):
        net.fit(
            *hidden, callbacks=[callbacks.ModelCheckpoint("m.keras"), callbacks.SwapEMAWeights()]
        )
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
                layers.Lambda(lambda x: x[:, :1], dtype="float16", name="half"),
            ]
        )

    loss = lambda truth, x: tf.math.bessel_i0e(x - truth)  # noqa: E731
    net = gb.keras.SecretModel(compiled(build, loss=loss, metrics=[Ranked(name="ranked")]), box)
    data = box.encrypt(X), box.encrypt(Y)
    requests = record_requests(box, monkeypatch)
    with pytest.raises(gb.UnsupportedError) as caught:
        net.fit(*data)
    lines = dict(re.findall(r"^  (\w.*?): (.*)", str(caught.value), re.MULTILINE))
    assert "float16" in lines.pop("layer 'half' (Lambda)")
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


class Autoencoder(keras.Model):
    """A variational one, without a way to run it."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(4), mlp(4)
        self.encoder.build((None, 4))
        self.decoder.build((None, 2))
        self.seeds = keras.random.SeedGenerator(0)

    def forward(self, x):
        mean, log_var = tf.split(self.encoder(x), 2, axis=1)
        z = mean + tf.exp(log_var / 2) * keras.random.normal(tf.shape(mean), seed=self.seeds)
        return self.decoder(z), (mean**2 + tf.exp(log_var) - log_var - 1) / 2

    def loss_of(self, x, outputs):
        return tf.reduce_mean((x - outputs[0]) ** 2) + tf.reduce_mean(outputs[1])


class WithTrainStep(Autoencoder):
    def train_step(self, x):
        with tf.GradientTape() as tape:
            loss = self.loss_of(x, self.forward(x))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


class WithCall(Autoencoder):
    def call(self, x):
        return self.forward(x)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return self.loss_of(x, y_pred)


@pytest.mark.parametrize(("loss", "y"), [(None, None), (None, X), ("mse", X)])
def test_a_model_with_only_a_train_step_is_told_what_else_to_define(box, loss, y):
    net = gb.keras.SecretModel(compiled(WithTrainStep, loss=loss), box)
    with pytest.raises(gb.UnsupportedError, match=r"overrides train_step.*call.*compute_loss"):
        net.fit(X, y, privacy=gb.Privacy(1, 1e-5, 1))
    with pytest.raises(gb.UnsupportedError, match="WithTrainStep has no call method, which eval"):
        net.evaluate(X, y)
    with pytest.raises(gb.UnsupportedError, match=r"no call method, which predict.*its parts"):
        net.predict(X)


def test_call_and_compute_loss_train_as_the_train_step_would(box):
    options = {"batch_size": 8, "shuffle": False, "verbose": 0}
    plain = compiled(WithTrainStep, loss=None)
    plain.fit(X, **options)
    net = gb.keras.SecretModel(compiled(WithCall, loss=None), box)
    net.fit(X, **options)
    assert_close(net.to_keras().get_weights(), plain.get_weights())
    codes = gb.keras.SecretModel(plain.encoder, box).predict(X, verbose=0)
    assert_close(box.decrypt(codes), plain.encoder(X).numpy())


def test_a_model_with_its_own_steps_needs_no_call(box):
    class OwnSteps(WithTrainStep):
        def __init__(self):
            super().__init__()
            self.size = keras.metrics.Mean(name="size")

        @property
        def metrics(self):
            return [self.size]

        def test_step(self, data):
            self.size.update_state(self.predict_step(data) ** 2)
            return {"size": self.size.result()}

        def predict_step(self, data):
            return self.encoder(keras.utils.unpack_x_y_sample_weight(data)[0])

    net = gb.keras.SecretModel(model := compiled(OwnSteps, loss=None), box)
    codes = model.encoder(X).numpy()
    assert_close(box.decrypt(net.predict(X, verbose=0)), codes)
    assert_close(net.evaluate(X, verbose=0), np.mean(codes**2))


def test_a_forward_pass_in_dunder_call_needs_no_call(box):
    class Direct(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(1)
            self.dense.build((None, 4))
            self.built = True

        def __call__(self, x, training=None):
            return self.dense(x)

    train_both(box, Direct, X, Y)


def test_the_ctc_loss_is_named(box):
    x, labels = rows(8, 6, 3), classes(8, 4, 6) + 1
    net = gb.keras.SecretModel(compiled(lambda: mlp(5, "softmax"), loss="ctc"), box)
    for run in (net.fit, net.evaluate):
        with pytest.raises(gb.UnsupportedError, match=r"the loss: the CTC loss, [^;]*$"):
            run(x, labels[:, :2])
    with pytest.raises(gb.UnsupportedError, match=r"CTC loss.*sparse_categorical_crossentropy"):
        gb.tensorflow.function(keras.losses.ctc)(labels[:, :2], box.encrypt(x))
    sizes = np.full((2, 8), [[2], [6]], np.int32)
    renamed = gb.tensorflow.function(
        lambda x: tf.nn.ctc_loss(labels[:, :2], x, *sizes, logits_time_major=False, name="own")
    )
    with pytest.raises(gb.UnsupportedError, match="as in the CTC loss"):
        renamed(box.encrypt(x))
    remedy = {"loss": "sparse_categorical_crossentropy", "optimizer": keras.optimizers.Adam}
    train_both(box, lambda: mlp(5, "softmax"), x, labels, compile=remedy, epochs=2)


def built_normalization():
    layer = layers.Normalization()
    layer.build((None, 4))
    return layer


ADAPTABLE = {
    "Normalization": layers.Normalization,
    "built": built_normalization,
    "Discretization": lambda: layers.Discretization(num_bins=3),
    "IntegerLookup": layers.IntegerLookup,
    "StringLookup": layers.StringLookup,
    "TextVectorization": layers.TextVectorization,
    "FeatureSpace": lambda: keras.utils.FeatureSpace({"x": "float_normalized"}),
}


@pytest.mark.parametrize("layer", ADAPTABLE.values(), ids=ADAPTABLE)
def test_adapt_says_what_to_use_instead(owner, box, layer):
    table = owner.lend({"x": X, "job": np.resize(list("abc"), 24)}, box)
    for data in (table["x"], table["job"], table["x"].sum(), table):
        with pytest.raises(gb.UnsupportedError, match=r"adapt reads plain.*table\.features"):
            layer().adapt(data)


def test_adapt_refuses_secrets_in_batches_and_dicts_but_not_their_decrypted_values(box):
    x = box.encrypt(X)
    for name, data in (("built", [x, x]), ("Discretization", [x]), ("FeatureSpace", {"x": x})):
        with pytest.raises(gb.UnsupportedError, match="adapt reads plain"):
            ADAPTABLE[name]().adapt(data)

    def batches():
        for batch in x.reshape(2, 12, 4):
            yield box.decrypt(batch)

    (layer := layers.Normalization()).adapt(batches())
    assert_close(layer.mean.numpy()[0], X.mean(0))


def test_public_statistics_take_the_place_of_adapt_once_the_model_is_built(box):
    def build(*first):
        scaled = layers.Normalization(mean=[0, 1, 2, 3], variance=[4, 3, 2, 1])
        return keras.Sequential([*first, scaled, layers.Discretization([-1, 0]), layers.Dense(1)])

    with pytest.raises(gb.UnsupportedError, match=r"normalization.*left over.*keras\.Input"):
        gb.keras.SecretModel(compiled(build), box).fit(X, Y)
    train_both(box, lambda: build(keras.Input((4,))), X, Y)

    class Scaled(keras.Model):
        def __init__(self, shape=None):
            super().__init__()
            self.scale, self.rest = layers.Normalization(mean=1, variance=2), mlp()
            if shape:
                self.scale.build(shape)

        def call(self, x):
            return self.rest(self.scale(x))

    with pytest.raises(gb.UnsupportedError, match=r"normalization.*left over.*layer's build"):
        gb.keras.SecretModel(compiled(Scaled), box).fit(X, Y)
    train_both(box, lambda: Scaled((None, 4)), X, Y)


def test_a_model_s_data_and_outputs_leave_one_axis_for_the_steps(box):
    def net(*axes):
        model = compiled(lambda: keras.Sequential([layers.Flatten(), mlp(), layers.Reshape(axes)]))
        return gb.keras.SecretModel(model, box)

    def shaped(x, rank):
        return x.reshape(24, *[1] * (rank - 2), -1)

    flat = net(1)
    for run in (flat.fit, flat.evaluate, lambda x, _: flat.predict(x)):
        with pytest.raises(gb.ShapeError, match="data can have at most 31 axes, not 32"):
            run(shaped(X, 32), Y)
    with pytest.raises(gb.ShapeError, match="outputs can have at most 31 axes, not 32"):
        net(*[1] * 31).predict(X)
    found = box.decrypt(net(*[1] * 30).predict(shaped(X, 31), verbose=0))
    assert_close(found, shaped(box.decrypt(net(1).predict(X, verbose=0)), 31))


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
