"""Keras's own optimizers, schedules, losses and metrics, replayed."""

import keras
import numpy as np
import pytest
from keras import layers, losses, metrics, optimizers
from keras.optimizers import schedules
from twins import assert_close, classes, compiled, mlp, rows, train_both

import glovebox as gb

X, Y = rows(24, 4), rows(24, 1, seed=2)
LABELS = classes(24, 3)
ONE_HOT = np.eye(3, dtype=np.float32)[LABELS]
WEIGHTS = np.linspace(0.5, 2, 24)


def names(module, base, *left_out):
    found = [n for n, c in vars(module).items() if isinstance(c, type) and issubclass(c, base)]
    return sorted(set(found) - {base.__name__, *left_out})


OPTIMIZERS = {
    name: lambda name=name: getattr(optimizers, name)(1.0 if name == "Adadelta" else 0.02)
    for name in names(optimizers, optimizers.Optimizer, "LossScaleOptimizer", "MultiOptimizer")
} | {
    "nesterov": lambda: optimizers.SGD(0.05, momentum=0.9, nesterov=True, weight_decay=0.1),
    "amsgrad": lambda: optimizers.Adam(0.01, amsgrad=True, clipnorm=0.1),
    "centered": lambda: optimizers.RMSprop(0.01, centered=True, momentum=0.5, clipvalue=0.1),
    "global_clipnorm": lambda: optimizers.SGD(0.5, global_clipnorm=0.1),
    "ema": lambda: optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=4),
    "accumulation": lambda: optimizers.Adam(0.01, gradient_accumulation_steps=2),
    "loss scaling": lambda: optimizers.LossScaleOptimizer(optimizers.SGD(), dynamic_growth_steps=2),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_optimizer(box, optimizer):
    train_both(box, mlp, X, Y, compile={"optimizer": optimizer}, epochs=2)


@pytest.mark.parametrize(
    "schedule",
    [
        schedules.CosineDecay(0.01, 4, warmup_target=0.2, warmup_steps=2),
        schedules.CosineDecayRestarts(0.1, 2),
        schedules.ExponentialDecay(0.1, 2, 0.5, staircase=True),
        schedules.InverseTimeDecay(0.1, 2, 0.5),
        schedules.PiecewiseConstantDecay([1, 3], [0.1, 0.01, 0.2]),
        schedules.PolynomialDecay(0.1, 4, power=2, cycle=True),
    ],
    ids=lambda schedule: type(schedule).__name__,
)
def test_schedule(box, schedule):
    train_both(box, mlp, X, Y, compile={"optimizer": lambda: optimizers.SGD(schedule)}, epochs=2)


def targets(name):
    sparse = "Sparse" in name or name in ("Circle", "CategoricalGeneralizedCrossEntropy")
    return LABELS if sparse else ONE_HOT


@pytest.mark.parametrize("name", names(losses, losses.Loss, "CTC"))
def test_loss(box, name):
    activation = "sigmoid" if "Binary" in name else "softmax"
    # Percentage errors against a target of zero are in the millions.
    y, rate = (ONE_HOT + 1, 0.001) if "Percentage" in name else (targets(name), 0.2)
    options = {"loss": getattr(losses, name)(), "optimizer": lambda: optimizers.SGD(rate)}
    weights = None if name in ("Dice", "Tversky") else WEIGHTS
    train_both(box, lambda: mlp(3, activation), X, y, compile=options, sample_weight=weights)


def make_metric(name):
    if "At" in name:
        return getattr(metrics, name)(0.5)
    if "TopK" in name:
        return getattr(metrics, name)(2)
    arguments = {"IoU": (2, [1]), "MeanIoU": (2,), "OneHotIoU": (3, [0, 2]), "OneHotMeanIoU": (3,)}
    return getattr(metrics, name)(*arguments.get(name, ()))


ABSTRACT = "Mean", "Sum", "MeanMetricWrapper"
METRICS = names(metrics, metrics.Metric, *ABSTRACT)


@pytest.mark.filterwarnings("ignore:You are passing weight")
@pytest.mark.parametrize("sparse", [False, True])
def test_every_metric(box, sparse):
    def chosen():
        plain = [make_metric(name) for name in METRICS if ("Sparse" in name) == sparse]
        variants = [
            metrics.AUC(curve="PR", name="pr"),
            metrics.AUC(multi_label=True, num_labels=3, name="multi"),
            metrics.AUC(thresholds=[0.2, 0.3, 0.7], name="uneven"),
            metrics.Precision(top_k=2, name="top"),
            metrics.Recall(class_id=1, thresholds=[0.2, 0.4], name="one_class"),
            metrics.F1Score("weighted", threshold=0.3, name="weighted_f1"),
        ]
        return plain + variants * (not sparse)

    loss = "sparse_categorical_crossentropy" if sparse else "categorical_crossentropy"
    y = LABELS if sparse else ONE_HOT
    plain, model = (
        compiled(lambda: mlp(3, "softmax"), loss=loss, metrics=chosen) for _ in range(2)
    )
    options = {"batch_size": 12, "verbose": 0, "return_dict": True}
    found = gb.keras.SecretModel(model, box).evaluate(X, y, **options)
    assert len(found) == len(chosen()) + 1
    assert_close(found, plain.evaluate(X, y, **options), 1e-5)


def embedding_model():
    return keras.Sequential([layers.Embedding(50, 3), layers.Flatten(), layers.Dense(1)])


def ops_on_the_whole_table(net):
    (step,) = [kept.step for key, kept in net._steps._cache.items() if key[0][0] == "train"]
    program = step.loop.program
    types = gb.core.program.check(program)[len(program.inputs) :]
    pairs = zip(program.instructions, types, strict=True)
    return [op.name for (op, _), type in pairs if type.size == 150]


def test_sgd_updates_only_the_rows_that_were_looked_up(box):
    net, _ = train_both(box, embedding_model, classes(24, 5, 2), Y)
    assert ops_on_the_whole_table(net) == ["scatter_add"]


@pytest.mark.parametrize("name", ["Adam", "Adagrad"])
def test_repeated_ids_are_summed_first(box, name):
    """So an embedding trains exactly like a dense layer on one-hot rows."""
    ids = classes(24, 5, 2)
    optimizer = lambda: getattr(optimizers, name)(0.05)  # noqa: E731
    model = compiled(embedding_model, optimizer)
    model.build((None, 2))
    dense = [keras.Input((2, 50)), layers.Dense(3, use_bias=False), *embedding_model().layers[1:]]
    plain = compiled(lambda: keras.Sequential(dense), optimizer)
    plain.set_weights(model.get_weights())
    plain.fit(np.eye(50)[ids], Y, batch_size=8, shuffle=False, verbose=0)
    net = gb.keras.SecretModel(model, box)
    net.fit(ids, Y, batch_size=8, shuffle=False, verbose=0)
    assert_close(net.to_keras().get_weights(), plain.get_weights())
    if name == "Adagrad":
        assert ops_on_the_whole_table(net) == ["scatter_add", "scatter_add"]
