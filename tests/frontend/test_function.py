"""gb.tensorflow.function gives the values and gradients that TensorFlow itself gives."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import record_requests
from twins import assert_close, rows

import glovebox as gb
from glovebox.tensorflow.rules import RULES

X = tf.constant(rows(4, 6))
IDS = tf.constant([2, 0, 2, 1])
IMAGE = tf.constant(rows(2, 7, 6, 4))


def compare(box, function, *inputs, variables=(), **options):
    floats = [x for x in inputs if x.dtype.is_floating]

    def secretly(*tensors, **options):
        return box.decrypt(gb.tensorflow.function(function)(*map(box.encrypt, tensors), **options))

    def run(version):
        with tf.GradientTape() as tape:
            tape.watch(floats)
            outputs = tf.nest.flatten(version(*inputs, **options))
            weighted = [y * rows(1, *y.shape)[0] for y in outputs if y.dtype.is_floating]
        sources = [*floats, *(variables() if variables else ())]
        gradients = (
            tape.gradient(weighted, sources, unconnected_gradients="zero") if weighted else []
        )
        return [tf.convert_to_tensor(t).numpy() for t in (*outputs, *gradients)]

    expected, found = run(function), run(secretly)
    assert [x.dtype for x in found] == [x.dtype for x in expected]
    assert_close(*[[x.astype(float) for x in side] for side in (found, expected)], 3e-5)


def branching(x):
    if tf.reduce_sum(x) > 100:
        return tf.sqrt(x - 100)  # Its NaN must stay out of the gradient.
    return x * 2


def scanning(x):
    total, states = x[0], tf.TensorArray(x.dtype, 5, element_shape=[6])
    for step in tf.range(4):
        total = tf.nn.silu(total) + x[step]
        states = states.write(step, total)
    return states.stack(), states.size(), states.read(1)


@tf.custom_gradient
def reversed_gradient(x, scale):
    return x * 1.0, lambda g: (-g * scale, None)


def activated(x):
    names = ("relu", "elu", "leaky_relu", "softplus", "sigmoid", "tanh")
    y = sum(getattr(tf.nn, name)(tf.nn.bias_add(x, tf.reduce_sum(x, 0))) for name in names)
    return y * sum(f(x * x + 1) for f in (tf.sqrt, tf.math.rsqrt, tf.math.reciprocal))


def with_a_tape(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = activated(x)
    return tape.gradient(y, x) / 10


def asserting(x):
    tf.debugging.assert_less(x, 100.0)
    return tf.debugging.check_numerics(tf.ensure_shape(x, [4, 6]), "x")


m, raw = tf.math, tf.raw_ops
FUNCTIONS = {
    "trigonometry": lambda x: [
        f(x / 3) for f in (tf.sin, tf.cos, tf.tan, tf.sinh, tf.cosh, tf.tanh)
    ],
    "rounding": lambda x: [f(x * 3) for f in (tf.round, m.rint, m.ceil, tf.floor, tf.sign)],
    "roots and logs": lambda x: [f(tf.abs(x)) for f in (tf.sqrt, m.rsqrt, m.log, m.log1p)],
    "more": lambda x: [f(x) for f in (tf.exp, m.expm1, m.erf, m.erfc, m.reciprocal, tf.nn.l2_loss)],
    "activations": lambda x: [
        getattr(tf.nn, name)(x * 4)
        for name in [
            "relu",
            "relu6",
            "elu",
            "selu",
            "gelu",
            "leaky_relu",
            "softplus",
            "softsign",
            "softmax",
            "log_softmax",
        ]
    ],
    "guards against zero": lambda x: [
        *(f(tf.nn.relu(x), x * x) for f in (m.xdivy, m.xlogy, m.xlog1py)),
        *(tf.stop_gradient(f(x * 0, x * 0)) for f in (m.xdivy, m.xlogy)),
        m.divide_no_nan(x, tf.nn.relu(x)),
        m.multiply_no_nan(x, tf.nn.relu(x)),
    ],
    "pairs": lambda x: [
        *(f(x, x[0]) for f in (m.squared_difference, tf.maximum, tf.minimum, m.floormod)),
        tf.add_n([x, -x * x, x / 3]),
        tf.abs(x) ** x - 1,
        raw.Add(x=x, y=x),
        tf.clip_by_value(x, -0.5, 0.5),
    ],
    "integers": lambda x: [
        f(tf.cast(x * 9, tf.int32), 4)
        for f in (
            *(m.floordiv, m.floormod, lambda a, b: raw.Div(x=a, y=b)),
            *(tf.bitwise.bitwise_and, tf.bitwise.bitwise_or, tf.bitwise.bitwise_xor),
            lambda a, b: tf.bitwise.invert(a) + tf.bitcast(x, tf.int32) // 2**20,
            lambda a, b: tf.reduce_mean(a, 0) + tf.reduce_sum(a),
            lambda a, b: raw.ClipByValue(t=a, clip_value_min=0, clip_value_max=b),
        )
    ],
    "logic": lambda x: [
        (x > 0) & (x <= 1) | ~(x >= -1) ^ (x < x[0]),
        tf.equal(x, x[0]) != m.is_finite(1 / tf.nn.relu(x)),
        m.is_nan(tf.sqrt(x)) | m.is_inf(x),
        tf.reduce_any(x > 1, 0),
        tf.reduce_all(x < 1, 1),
        tf.where(x > 0, x, 2.0),
        tf.compat.v1.where(x[:, 0] > 0, x, -x),
    ],
    "reductions": lambda x: [
        f(x, axis, keepdims=axis == 0)
        for f in (tf.reduce_max, tf.reduce_min, tf.reduce_prod, m.reduce_std, m.reduce_logsumexp)
        for axis in (0, -1, None)
    ],
    "scans": lambda x: [
        f(x, 1, exclusive, reverse)
        for f in (tf.cumsum, m.cumprod)
        for exclusive in (False, True)
        for reverse in (False, True)
    ],
    "order": lambda x: [
        *m.top_k(tf.round(x), 3),
        *m.top_k(x, 2),
        tf.sort(x, 0),
        tf.argmax(x, 1),
        tf.argmin(x, 0, tf.int32),
        m.in_top_k(IDS, x, 2),
        raw.Bucketize(input=x, boundaries=[-1.0, 0.0, 0.5]),
    ],
    "products": lambda x: [
        tf.matmul(x, x, transpose_b=True),
        tf.matmul(x[None], tf.stack([x, x * x]), transpose_a=True),
        raw.BatchMatMul(x=x[None], y=x[None], adj_y=True),
        raw.BatchMatMulV3(x=x[None], y=x[None], Tout=x.dtype, adj_y=True),
        tf.einsum("ij,kj,k->i", x, x, x[:, 0]),
        tf.nn.bias_add(x, x[0]),
        tf.nn.bias_add(x[None], x[:, 0], "NCHW"),
    ],
    "shapes": lambda x: [
        tf.squeeze(tf.expand_dims(x, 1)),
        tf.reshape(tf.transpose(x), [tf.shape(x)[1], -1, 2]),
        tf.concat(tf.unstack(x, axis=1), 0),
        *tf.split(x, 2),
        *tf.split(x, [1, -1, 2], 1),
        tf.tile(x, [2, 1]),
        tf.broadcast_to(x[0], [2, 6]) + tf.fill([2, 6], x[1, 1]),
        tf.roll(tf.reverse(x, [0]), 2, 1),
        raw.ZerosLike(x=x) + raw.OnesLike(x=x) + raw.Snapshot(input=tf.stop_gradient(x)) * x,
        [raw.Size(input=x), raw.Rank(input=x), raw.Shape(input=x), *raw.ShapeN(input=[x])],
    ],
    "padding": lambda x: [
        *(tf.pad(x, [[1, 2], [3, 0]], mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")),
        tf.pad(x, [[1, 0], [0, 1]], constant_values=3.0),
    ],
    "slices": lambda x: [
        x[1:, None, ::-2],
        x[..., -1],
        x[tf.argmax(x[0, :4])],
        tf.slice(x, [1, 2], [-1, 3]),
    ],
    "lookups": lambda x: [
        tf.gather(x, IDS, axis=1),
        tf.gather(x, tf.argsort(x)[:, :2], batch_dims=1),
        tf.gather(tf.reshape(x, [4, 2, 3]), tf.stack([IDS, IDS], 1), axis=2, batch_dims=1),
        tf.gather_nd(x, tf.stack([IDS, tf.argmax(x, 1, tf.int32)], 1)),
        tf.one_hot(tf.argmax(x, 1), 6, 2.0, -1.0, axis=0),
    ],
    "scatters": lambda x: [
        tf.scatter_nd(IDS[:, None], x, [3, 6]),
        tf.tensor_scatter_nd_add(x, [[0, 1], [0, 1]], x[3, :2]),
        tf.tensor_scatter_nd_update(x, [[2], [0]], x[:2] ** 2),
        m.unsorted_segment_sum(x, IDS - 1, 3),
        raw.DenseBincount(input=tf.argmax(x, 1, tf.int32), size=6, weights=tf.zeros(0)),
    ],
    "matrices": lambda x: [tf.linalg.band_part(x, 1, 2), tf.linalg.diag_part(x), tf.linalg.diag(x)],
    "cross-entropy": lambda x: [
        tf.nn.softmax_cross_entropy_with_logits(tf.nn.sigmoid(x[::-1]), x),
        tf.nn.sparse_softmax_cross_entropy_with_logits(IDS, x),
        tf.nn.sigmoid_cross_entropy_with_logits(tf.sigmoid(x[::-1]), x),
    ],
    "seeded noise": lambda x: [
        x * tf.random.stateless_normal(x.shape, [1, 2]),
        x * tf.random.stateless_uniform(x.shape, tf.cast(x[0, :2] * 99, tf.int32)),
    ],
    "a branch on data": branching,
    "a loop": scanning,
    "a tape inside": with_a_tape,
    "tf.gradients inside": tf.function(lambda x: tf.gradients(activated(x), x)[0] / 10),
    "map_fn": lambda x: tf.map_fn(tf.cumsum, x),
    "a nested tf.function": lambda x: tf.function(tf.nn.silu)(x),
    "a custom gradient": lambda x: reversed_gradient(x, tf.abs(x)) ** 2,
    "assertions": asserting,
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_tensorflow_functions(box, function):
    compare(box, function, X)


LAYERS = {
    "Conv1D": lambda: layers.Conv1D(3, 3, strides=2, padding="same"),
    "Conv1D causal": lambda: layers.Conv1D(3, 2, dilation_rate=3, padding="causal"),
    "Conv1DTranspose": lambda: layers.Conv1DTranspose(2, 3, strides=2),
    "DepthwiseConv1D": lambda: layers.DepthwiseConv1D(3, strides=2),
    "SeparableConv1D": lambda: layers.SeparableConv1D(3, 2, depth_multiplier=2),
    "MaxPooling1D": lambda: layers.MaxPooling1D(3, 2, "same"),
    "AveragePooling1D": lambda: layers.AveragePooling1D(2),
    "Conv2D": lambda: layers.Conv2D(3, (3, 2), strides=(2, 1), padding="same"),
    "Conv2D dilated": lambda: layers.Conv2D(3, 2, dilation_rate=(3, 2), padding="same"),
    "Conv2D grouped": lambda: layers.Conv2D(6, 2, groups=2),
    "Conv2D channels first": lambda: layers.Conv2D(3, 2, data_format="channels_first"),
    "Conv2DTranspose": lambda: layers.Conv2DTranspose(2, 3, strides=2, padding="same"),
    "DepthwiseConv2D": lambda: layers.DepthwiseConv2D(3, 2, "same", depth_multiplier=2),
    "DepthwiseConv2D dilated": lambda: layers.DepthwiseConv2D(2, dilation_rate=2),
    "SeparableConv2D": lambda: layers.SeparableConv2D(3, 3, padding="same"),
    "MaxPooling2D": lambda: layers.MaxPooling2D(),
    "AveragePooling2D": lambda: layers.AveragePooling2D(3, 2, "same"),
    "GlobalMaxPooling2D": layers.GlobalMaxPooling2D,
    "GlobalAveragePooling2D": layers.GlobalAveragePooling2D,
    "UpSampling2D": layers.UpSampling2D,
    "UpSampling2D bilinear": lambda: layers.UpSampling2D((2, 3), interpolation="bilinear"),
    "Resizing 2D bicubic": lambda: layers.Resizing(5, 9, "bicubic"),
    "Resizing 2D nearest": lambda: layers.Resizing(5, 9, "nearest"),
    "Conv3D": lambda: layers.Conv3D(2, 2),
    "Conv3DTranspose": lambda: layers.Conv3DTranspose(2, 2, strides=2),
    "MaxPooling3D": layers.MaxPooling3D,
    "AveragePooling3D": lambda: layers.AveragePooling3D(2),
    "BatchNormalization": layers.BatchNormalization,
    "LayerNormalization": lambda: layers.LayerNormalization(axis=(1, 2)),
    "GroupNormalization": lambda: layers.GroupNormalization(2),
    "RMSNormalization": layers.RMSNormalization,
    "UnitNormalization": layers.UnitNormalization,
    "Normalization": lambda: layers.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 1]),
    "SimpleRNN": lambda: layers.SimpleRNN(3, go_backwards=True),
    "LSTM": lambda: layers.LSTM(3, return_sequences=True, return_state=True),
    "GRU": lambda: layers.GRU(3, reset_after=False),
    "Bidirectional": lambda: layers.Bidirectional(layers.GRU(2, return_sequences=True)),
    "ConvLSTM 2D input": lambda: layers.ConvLSTM1D(2, 2),
    "TimeDistributed": lambda: layers.TimeDistributed(layers.Dense(2)),
    "EinsumDense": lambda: layers.EinsumDense("abc,cde->abde", (7, 2, 3), bias_axes="de"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_keras_layers(box, name):
    keras.utils.set_random_seed(0)
    layer = LAYERS[name]()
    x = IMAGE if "2D" in name else IMAGE[..., None] if "3D" in name else IMAGE[:, :, 0]
    compare(box, layer, x, variables=lambda: layer.trainable_weights)


def test_attention_with_masks_and_scores(box):
    attention, x = layers.MultiHeadAttention(2, 3), IMAGE[:, :, 0]
    allowed = tf.constant(rows(2, 7, 7) > -1)

    def attend(query, value, mask, causal):
        options = {"use_causal_mask": causal, "return_attention_scores": causal}
        return attention(query, value, attention_mask=mask, **options)

    for causal in (False, True):
        weights = lambda: attention.trainable_weights  # noqa: E731
        compare(box, attend, x, x[::-1], allowed, variables=weights, causal=causal)


def test_closed_over_variables_and_tensors_get_gradients_and_are_read_each_time(box):
    table, closed = tf.Variable(rows(3, 6)), X * 2
    function = gb.tensorflow.function(lambda ids: tf.gather(table, ids) * closed)
    for _ in range(2):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(closed)
            sides = box.decrypt(function(box.encrypt(IDS))), tf.gather(table, IDS) * closed
        gradients = [
            list(map(tf.convert_to_tensor, tape.gradient(y, [table, closed]))) for y in sides
        ]
        assert_close(*zip(sides, gradients, strict=True))
        table.assign(table * 2)


def test_it_traces_once_for_each_signature(box):
    traced = []

    @gb.tensorflow.function
    def scaled(x, by=1):
        traced.append(by)
        return {"y": x * by, "nothing": None}

    x = box.encrypt(np.ones(2))
    results = [scaled(x, by=2), scaled(x + 1, by=2), scaled(x, by=3), scaled(x[:1], by=3)]
    assert [box.decrypt(result)["y"].sum() for result in results] == [4, 8, 6, 3]
    assert traced == [2, 3, 3]


@pytest.mark.parametrize("graph", [False, True])
def test_training_mode_updates_statistics_and_seeds_as_keras_does(box, graph):
    def build():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([layers.BatchNormalization(momentum=0.5), layers.Dropout(0.5)])
        model.build((None, 6))
        return model

    plain, wrapped = build(), gb.tensorflow.function(model := build())

    def ours(x):
        return box.decrypt(wrapped(box.encrypt(x), training=True))

    if graph:
        ours = tf.function(ours, input_signature=[tf.TensorSpec([None, 6])])
    for x in (X, X[:3] * 2):
        assert_close(ours(x), plain(x, training=True))
        assert_close(model.get_weights(), plain.get_weights())


def test_advancing_a_seed_takes_no_round_trip(box, monkeypatch):
    dropout, x = gb.tensorflow.function(layers.Dropout(0.5)), box.encrypt(np.ones(99, np.float32))
    requests = record_requests(box, monkeypatch)
    first, second = dropout(x, training=True), dropout(x, training=True)
    assert requests == []
    assert box.decrypt(gb.any(first != second))


def test_stateful_random_ops_differ_between_ops_and_between_calls(box):
    def noise(x):
        whole = tf.random.uniform(x.shape, 3, 6, tf.int32)
        return (
            x + tf.random.uniform(x.shape),
            x + tf.random.uniform(x.shape),
            tf.random.normal(x.shape),
            whole,
        )

    function, x = gb.tensorflow.function(noise), box.encrypt(np.zeros(20_000, np.float32))
    (a, b, normal, whole), (again, *_) = box.decrypt([function(x), function(x)])
    assert np.abs(np.corrcoef([a, b, normal, again]) - np.eye(4)).max() < 0.05
    assert (a.mean(), normal.std()) == pytest.approx((0.5, 1), abs=0.03)
    assert np.bincount(whole) / 20_000 == pytest.approx([0, 0, 0, 1 / 3, 1 / 3, 1 / 3], abs=0.03)


def test_a_tables_statistics_cannot_reach_plain_variables(owner, remote, served):
    table = owner.lend({"x": X.numpy()}, remote, served)
    normalise = gb.tensorflow.function(layer := layers.BatchNormalization())
    assert normalise(table["x"]).shape == (4, 6)
    with pytest.raises(gb.PolicyError, match="training=False"):
        normalise(table["x"], training=True)
    assert not layer.moving_mean.numpy().any()


def test_all_that_is_unsupported_is_listed_at_once(box):
    with pytest.raises(gb.UnsupportedError, match=r"Lgamma; TensorFlow op Digamma"):
        gb.tensorflow.function(lambda x: m.digamma(m.lgamma(x)))(box.encrypt(X))


def test_the_rules_name_real_ops():
    assert not [name for name in RULES if not hasattr(tf.raw_ops, name)]
