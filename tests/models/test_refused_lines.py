"""A refusal names the user's layer and line, and a remedy that fits, before the first step."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import record_requests
from twins import assert_close, compiled, mlp, rows

import glovebox as gb

X, Y = rows(12, 4), rows(12, 1, seed=2)


class Own(layers.Layer):
    def __init__(self, function):
        super().__init__(name="it")
        self.function = function

    def call(self, x):
        return self.function(x)


def refusal(box, monkeypatch, model, **options):
    x, y = box.encrypt(X), box.encrypt(Y)
    requests = record_requests(box, monkeypatch)
    with pytest.raises(gb.UnsupportedError) as caught:
        gb.keras.SecretModel(model, box).fit(x, y, batch_size=8, verbose=0, **options)
    assert requests == []
    return str(caught.value)


def place(function):
    return f"{__file__}:{function.__code__.co_firstlineno}: "


CAUSES = [
    (lambda x: x * tf.reduce_sum(x[x > 0]), "tf.where(mask, x, 0)"),
    (lambda x: x * tf.cast(tf.where(x > 0)[0, 0], x.dtype), "three-argument"),
    (lambda x: x * tf.unique(x[0]).y[0], "tf.one_hot"),
    (lambda x: tf.reshape(tf.py_function(abs, [x], x.dtype), tf.shape(x)), "runs no Python"),
    (lambda x: tf.while_loop(lambda v: v[0, 0] < 9, lambda v: [v + 1], [x])[0], "fixed number"),
    (lambda x: tf.cast(tf.cast(x, tf.float16), x.dtype), "Leave out the cast"),
    (lambda x: tf.random.shuffle(x), "tf.argsort"),
    (lambda x: tf.math.lgamma(x), "docs/tensorflow-ops.md"),
    (lambda x: x / x.numpy().max(), "Keep it a tensor"),
    (lambda x: x / np.abs(x), "Keep it a tensor"),
    (lambda x: x / float(x[0, 0]), "Keep it a tensor"),
    (lambda x: x if x[0, 0] > 0 else -x, "keras.ops.cond"),
]


@pytest.mark.filterwarnings("ignore:Layer .* looks like it has unbuilt state")
@pytest.mark.parametrize(("function", "remedy"), CAUSES)
def test_each_cause_has_its_line_and_its_remedy(box, monkeypatch, function, remedy):
    model = compiled(lambda: keras.Sequential([Own(function), layers.Reshape([4]), mlp()]))
    _, title, line, *remedies = refusal(box, monkeypatch, model).splitlines()
    assert title.startswith("  layer 'it' (Own): ")
    assert line.startswith(f"    at {place(function)}(lambda x: ")
    assert [remedy in text for text in remedies] == [True]


def test_python_in_a_lambda_a_loss_a_step_and_a_wrapped_function(box, monkeypatch):
    plain = lambda x: x / x.numpy().max()  # noqa: E731

    class Stepping(keras.Sequential):
        def train_step(self, data):
            return {"size": plain(data[0])}

    for title, model in {
        "layer 'it' (Lambda)": compiled(
            lambda: keras.Sequential([layers.Lambda(plain, name="it")])
        ),
        "the loss": compiled(mlp, loss=lambda truth, x: plain(x - truth)),
        "train_step": compiled(lambda: Stepping([layers.Dense(1)])),
    }.items():
        message = refusal(box, monkeypatch, model)
        assert f"  {title}: a tensor's value read in Python" in message
        assert place(plain) in message
    with pytest.raises(gb.UnsupportedError, match="the function: a tensor's value") as caught:
        gb.tensorflow.function(plain)(box.encrypt(X))
    assert place(plain) in str(caught.value)


def test_a_layer_of_keras_s_is_found_where_it_was_created(box, monkeypatch):
    named = lambda: layers.Activation(tf.math.lgamma, name="gamma")  # noqa: E731
    other = lambda: layers.Activation("relu", name="fine")  # noqa: E731
    text = lambda: layers.TextVectorization(vocabulary=["a"], output_mode="count")  # noqa: E731
    model = compiled(lambda: keras.Sequential([other(), named(), mlp()]))
    assert f"Lgamma\n    created at {place(named)}" in refusal(box, monkeypatch, model)
    message = refusal(box, monkeypatch, compiled(lambda: keras.Sequential([text(), mlp()])))
    assert f"created at {place(text)}" in message
    assert "seal token ids" in message


def test_an_op_of_a_functional_model_is_found_where_it_was_called(box, monkeypatch):
    applied = lambda x: keras.Model(x, keras.ops.arctan(mlp()(x)))  # noqa: E731
    message = refusal(box, monkeypatch, compiled(lambda: applied(keras.Input((4,)))))
    assert f"op 'arctan' (Arctan): TensorFlow op Atan\n    created at {place(applied)}" in message


def test_the_remedies_run(box):
    def remedied(x):
        u = keras.random.uniform(x.shape, seed=1)
        return [
            tf.gather(x, tf.argsort(keras.random.uniform([12], seed=2))),
            drawn := tf.argmax(x - tf.math.log(-tf.math.log(u)), -1),
            tf.reduce_sum(tf.one_hot(drawn, 4), 0),
            tf.math.unsorted_segment_sum(x, drawn, 4),
            tf.where(tf.sequence_mask(drawn, 4), x, 0),
        ]

    found = box.decrypt(gb.tensorflow.function(remedied)(box.encrypt(X)))
    assert_close(list(map(np.asarray, found)), [y.numpy() for y in remedied(X)])


def test_a_short_last_batch_is_checked_first_even_after_full_ones_have_run(box, monkeypatch):
    short = lambda x: x if x.shape[0] == 8 else tf.math.lgamma(x)  # noqa: E731
    model = compiled(lambda: keras.Sequential([keras.Input((4,)), Own(short), mlp()]))
    net = gb.keras.SecretModel(model, box)
    net.fit(X[:8], Y[:8], batch_size=8, verbose=0)
    for options in ({"x": X, "y": Y}, {"x": X[:8], "y": Y[:8], "validation_data": (X, Y)}):
        with pytest.raises(gb.UnsupportedError, match="Lgamma"):
            net.fit(**options, batch_size=8, verbose=0)
    assert int(net.to_keras().optimizer.iterations) == 1


def test_a_metric_s_reset_is_checked_first(box, monkeypatch):
    class Fading(keras.metrics.MeanSquaredError):
        def reset_state(self):
            self.total.assign(tf.math.lgamma(self.total))

    message = refusal(box, monkeypatch, compiled(mlp, metrics=[Fading()]))
    assert "self.total.assign(tf.math.lgamma(self.total))" in message
