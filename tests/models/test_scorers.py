"""`glovebox score` gives the enclave's scores, where no framework can be imported."""

import json
import subprocess
import sys

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers
from support import Owner, people

import glovebox as gb

# Runs each command in its first argument.
WITHOUT_FRAMEWORKS = """
import json, sys
sys.modules |= dict.fromkeys(["keras", "tensorflow", "torch", "jax", *sys.argv[2:]])
from glovebox.cli.main import main
sys.exit(any([main(command) for command in json.loads(sys.argv[1])]))
"""
JOBS = ["clerk", "nurse", "welder"]


def rows(count, seed):
    random = np.random.default_rng(seed)
    return {
        "person": [f"P{seed}-{row}" for row in range(count)],
        **people(count, seed),
        "rooms": random.integers(1, 5, count),
        "image": random.normal(size=(count, 6, 6)).astype("f4"),
        "series": random.normal(size=(count, 5, 2)).astype("f4"),
    }


def mlp():
    hidden = [layers.Dense(8, "relu"), layers.BatchNormalization(), layers.Dropout(0.5)]
    model = keras.Sequential([keras.Input((5,)), *hidden, layers.Dense(1, "sigmoid")])
    return model, lambda table: table.features(["age", "hours", "job"])


def embeddings():
    job, rooms = (keras.Input((), dtype="int32") for _ in range(2))
    both = [layers.Embedding(3, 4)(job), layers.Embedding(5, 4)(rooms)]
    return keras.Model([job, rooms], layers.Dot(1)(both)), lambda t: [t["job"], t["rooms"]]


def cnn():
    blocks = [layers.Conv2D(3, 3, padding="same", activation="relu"), layers.MaxPooling2D()]
    model = keras.Sequential([keras.Input((6, 6, 1)), *blocks, layers.Flatten(), layers.Dense(1)])
    return model, lambda table: table["image"][..., None] / 2


def lstm():
    model = keras.Sequential([keras.Input((5, 2)), layers.LSTM(4), layers.Dense(1)])
    return model, lambda table: table["series"]


def lookups():
    dtypes = {"hours": "float32", "age": "float32", "rooms": "int64", "job": "string"}
    inputs = {name: keras.Input((1,), dtype=dtype, name=name) for name, dtype in dtypes.items()}
    parts = [
        layers.Normalization(name="hours_scaled")(inputs["hours"]),
        layers.Discretization([30.0, 60.0], output_mode="one_hot")(inputs["age"]),
        layers.IntegerLookup(vocabulary=[1, 2, 3], output_mode="one_hot")(inputs["rooms"]),
        layers.StringLookup(vocabulary=JOBS[::-1], output_mode="one_hot")(inputs["job"]),
    ]
    return keras.Model(inputs, layers.Dense(1)(layers.Concatenate()(parts))), lambda table: table


MODELS = {make.__name__: make for make in (mlp, embeddings, cnn, lstm, lookups)}


@pytest.fixture(scope="module")
def exported(served, tmp_path_factory):
    """The folder, and the enclave's scores for the new rows, by model. The grant is the default."""
    keras.utils.set_random_seed(0)
    folder = tmp_path_factory.mktemp("scorers")
    owner, new = Owner(folder), rows(12, seed=1)
    del new["rich"]
    new["job"] = ["actor", *new["job"][1:]]
    new["age"], new["rooms"] = ([*new[name][:-1], None] for name in ("age", "rooms"))
    sealed = owner.seal(rows(32, seed=0), id=["person"], publish=["job"])
    alike = owner.seal(new, like=sealed, publish=["job"])
    frame = pd.DataFrame({name: list(new[name]) for name in reversed(new)})
    for name in "image", "series":
        frame[name] = new[name].tolist()
    frame.to_parquet(folder / "new.parquet")
    frame.drop(columns=["image", "series"]).to_csv(folder / "new.csv", index=False)
    with served.connect() as box:
        train, test = (box.load(path, grant=owner.grant(path, served)) for path in (sealed, alike))
        predicted = {}
        for name, make in MODELS.items():
            model, x = make()
            model.compile(keras.optimizers.SGD(0.1), "mse")
            net = gb.keras.SecretModel(model, box)
            if name == "lookups":
                net.adapt(model.get_layer("hours_scaled"), train["hours"][:, None])
            net.fit(x(train), train["rich"], epochs=2, verbose=0)
            net.export_scorer(x(train), folder / f"{name}.sealed")
            predicted[name] = net.predict(x(test), verbose=0)[:, 0]
        box.export(predicted, result := owner.path())
    return owner, folder, owner.open(result)


@pytest.mark.parametrize("absent", [[], ["glovebox._native"]], ids=["core", "no core"])
def test_the_owner_gets_the_enclaves_scores_without_tensorflow(exported, absent):
    owner, folder, expected = exported
    tables = {name: "new.parquet" if name in ("cnn", "lstm") else "new.csv" for name in MODELS}
    commands = [
        ["score", f"{name}.sealed", table, "--key", str(owner.key), "-o", f"{name}.csv"]
        for name, table in tables.items()
    ]
    arguments = [sys.executable, "-c", WITHOUT_FRAMEWORKS, json.dumps(commands), *absent]
    done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("1 of 12 rows have a category that the model's table lacks") == 3
    for name in MODELS:
        found = pd.read_csv(folder / f"{name}.csv")
        assert list(found) == ["person", "score"]
        assert list(found["person"]) == [f"P1-{row}" for row in range(12)]
        assert np.ptp(expected[name]) > 1e-3
        np.testing.assert_allclose(found["score"], expected[name], 0, 1e-5, err_msg=name)


class Calls(keras.Model):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)


def two_heads():
    x = keras.Input((2,))
    return keras.Model(x, [layers.Dense(1, name="risk")(x), layers.Dense(3, name="kind")(x)])


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (two_heads, {"risk": (), "kind": (3,)}),
        (lambda: Calls(lambda x: (x, x[:, 0])), {"score_0": (2,), "score_1": ()}),
        (lambda: Calls(lambda x: {"a": x, "b": [x[:, :1]]}), {"a": (2,), "b_0": ()}),
        (lambda: Calls(lambda x: keras.ops.squeeze(x[:, :1])), {"score": ()}),
    ],
)
def test_outputs_are_named_as_the_model_names_them(box, owner, make, shapes):
    x = owner.lend(people(), box).features(["age", "hours"])
    net = gb.keras.SecretModel(make(), box)
    net.export_scorer(x, path := owner.path())
    scores = gb.owner.score(path, people(), owner.key)
    assert {name: scores[name].shape[1:] for name in scores} == shapes
    predicted = keras.tree.flatten(box.decrypt(net.predict(x, batch_size=40, verbose=0)))
    for name, values in zip(shapes, predicted, strict=True):
        np.testing.assert_allclose(scores[name].ravel(), values.ravel(), 0, 1e-5)


def test_a_model_that_needs_other_rows_is_refused(box, owner):
    x = owner.lend(people(), box).features(["age", "hours"])
    norm = layers.BatchNormalization()
    norm.build((None, 2))
    with pytest.raises(gb.UnsupportedError, match="training=True"):
        gb.keras.SecretModel(Calls(lambda x: norm(x, training=True)), box).export_scorer(
            x, owner.path()
        )
    for size in 1, 8:
        rnn = layers.SimpleRNN(2, stateful=True)
        stateful = keras.Sequential([keras.Input(batch_shape=(size, 2, 1)), rnn])
        with pytest.raises(gb.UnsupportedError, match="stateful"):
            gb.keras.SecretModel(stateful, box).export_scorer(x[..., None], owner.path())


@pytest.mark.parametrize("dtype", ["int64", "int32", "float32"])
def test_a_missing_whole_number_is_not_scored_as_zero(box, owner, dtype):
    calls = keras.Input((1,), dtype=dtype, name="calls")
    index = layers.IntegerLookup(vocabulary=[0, 1, 2])(calls)
    rows = layers.Embedding(3, 1, embeddings_initializer="ones")(calls)
    net = gb.keras.SecretModel(keras.Model(calls, {"index": index, "row": rows[:, 0]}), box)
    sealed, new = owner.seal({"calls": [0, 1, 2]}), {"calls": [0, None, 2]}
    net.export_scorer(box.load(sealed, key=owner.key), scorer := owner.path())
    scores = gb.owner.score(scorer, new, owner.key)
    alike = box.load(owner.seal(new, like=sealed), key=owner.key)
    in_enclave = box.decrypt(net.predict(alike, verbose=0))
    for name, expected in {"index": [1, 0, 3], "row": [1, 0, 1]}.items():
        assert list(scores[name]) == list(in_enclave[name].ravel()) == expected
