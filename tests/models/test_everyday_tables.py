"""Everyday models of tables, with their code unchanged, end with plain Keras's weights.

Each trains under the default grant, and its owner opens the checkpoint.
"""

import re

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers
from support import ROOT, people, run_script
from twins import compiled

import glovebox as gb

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RANDOM, ROWS = np.random.default_rng(0), 100
FIT = {"batch_size": 32, "epochs": 2, "shuffle": False, "verbose": 0}


@pytest.fixture
def lend(owner, remote, served):
    def load(frame, **options):
        sealed = owner.seal(frame, **options)
        return remote.load(sealed, grant=owner.grant(sealed, served))

    return load


def assert_trained_alike(owner, net, plain, untrained):
    net.save(path := owner.path())
    arrays, metrics = owner.open(path), set(map(id, plain.metrics_variables))
    variables = [v for v in plain.variables if id(v) not in metrics]
    for place, variable in enumerate(variables):
        np.testing.assert_allclose(arrays[f"model/{place}"], variable.numpy(), 1e-6, 1e-4)
    for variable, first in zip(plain.trainable_weights, untrained, strict=True):
        assert np.abs(variable.numpy() - first).max() > 1e-3


def first_weights(model):
    return [variable.numpy() for variable in model.trainable_weights]


def adam():
    return keras.optimizers.Adam(0.01)


def test_a_table_with_lookups_and_normalisation(owner, remote, lend):
    frame = pd.DataFrame(
        {
            "species": RANDOM.choice(["oak", "ash", "birch", "yew"], ROWS),
            "soil": RANDOM.choice([10, 20, 35, 99], ROWS),
            "plot": RANDOM.integers(10**11, size=ROWS),
            "girth": RANDOM.gamma(8, 20, ROWS),
            "sick": RANDOM.integers(2, size=ROWS),
        }
    )

    def build():
        dtypes = {"species": "string", "soil": "int64", "plot": "int64", "girth": "float32"}
        x = {name: keras.Input((1,), dtype=dtype, name=name) for name, dtype in dtypes.items()}
        species = layers.StringLookup(vocabulary=["yew", "oak", "ash"])(x["species"])
        features = [
            layers.CategoryEncoding(4, "one_hot")(species),
            layers.IntegerLookup(vocabulary=[10, 20, 35], output_mode="multi_hot")(x["soil"]),
            layers.Hashing(8, output_mode="one_hot")(x["plot"]),
            layers.HashedCrossing(6, "one_hot")((x["species"], x["soil"])),
            layers.Normalization(name="scale")(x["girth"]),
        ]
        hidden = layers.Dropout(0.2)(layers.Dense(8, "relu")(layers.concatenate(features)))
        return keras.Model(x, layers.Dense(1, "sigmoid")(hidden))

    plain = compiled(build, adam, "binary_crossentropy")
    untrained = first_weights(plain)
    plain.get_layer("scale").adapt(frame[["girth"]].to_numpy())
    columns = {name: frame[name].to_numpy() for name in plain.input}
    plain.fit(columns, frame["sick"], **FIT)

    table = lend(frame, publish=["species"])
    net = gb.keras.SecretModel(model := compiled(build, adam, "binary_crossentropy"), remote)
    net.adapt(model.get_layer("scale"), table[["girth"]])
    net.fit(table, table["sick"], **FIT)
    assert_trained_alike(owner, net, plain, untrained)


def test_imbalanced_classes_with_class_weight(owner, remote, lend):
    names = ["amount", "hour", "distance"]
    frame = pd.DataFrame(RANDOM.gamma(2, [40, 6, 3], (ROWS, 3)), columns=names)
    frame["fraud"] = (np.arange(ROWS) % 16 == 3).astype(int)
    options = {**FIT, "class_weight": {0: 0.53, 1: 7.1}, "validation_split": 0.2}

    def new_model():
        start = keras.initializers.Constant(-2.5)
        return compiled(
            lambda: keras.Sequential(
                [
                    keras.Input((3,)),
                    layers.Normalization(),
                    layers.Dense(8, "relu"),
                    layers.Dense(1, "sigmoid", bias_initializer=start),
                ]
            ),
            adam,
            "binary_crossentropy",
            metrics=lambda: [keras.metrics.Recall(), keras.metrics.AUC(curve="PR")],
        )

    untrained = first_weights(plain := new_model())
    plain.layers[0].adapt(frame[names].to_numpy())
    plain.fit(frame[names].to_numpy(), frame["fraud"].to_numpy(), **options)

    table, net = lend(frame), gb.keras.SecretModel(model := new_model(), remote)
    net.adapt(model.layers[0], table[names])
    net.fit(table[names], table["fraud"], **options)
    assert_trained_alike(owner, net, plain, untrained)


READERS = [f"reader {number}" for number in range(12)]
BOOKS = (9_780_000_000_000 + RANDOM.choice(10**9, 40, replace=False)).tolist()


class Recommender(keras.Model):
    def __init__(self):
        super().__init__()
        self.reader, self.book = (
            keras.Sequential([lookup, layers.Embedding(lookup.vocabulary_size(), 4)])
            for lookup in (
                layers.StringLookup(vocabulary=READERS),
                layers.IntegerLookup(vocabulary=BOOKS[:35]),
            )
        )

    def call(self, x):
        return 3 + keras.ops.sum(self.reader(x["reader"]) * self.book(x["book"]), axis=-1)


def test_a_recommender_with_two_embeddings(owner, remote, lend):
    frame = pd.DataFrame(
        {
            "reader": RANDOM.choice(READERS, ROWS),
            "book": RANDOM.choice(BOOKS, ROWS),
            "stars": RANDOM.integers(1, 6, ROWS).astype(float),
        }
    )
    columns = {name: frame[name].to_numpy() for name in ("reader", "book")}

    def new_model():
        model = compiled(Recommender, lambda: keras.optimizers.SGD(2.0))
        model({name: keras.ops.convert_to_tensor(x[:1]) for name, x in columns.items()})
        return model

    untrained = first_weights(plain := new_model())
    plain.fit(columns, frame["stars"], **FIT)

    table, net = lend(frame, publish=["reader"]), gb.keras.SecretModel(new_model(), remote)
    net.fit(table, table["stars"], **FIT)
    assert_trained_alike(owner, net, plain, untrained)


def test_the_examples_of_the_guide_run(remote, lend):
    page = (ROOT / "docs" / "keras-preprocessing.md").read_text()
    table = lend(people(), publish=["job"])
    on_tables = [code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "table" in code]
    assert on_tables
    for code in on_tables:
        exec(code, names := {"box": remote, "gb": gb, "keras": keras, "table": table})
        scores = gb.keras.SecretModel(names["model"], remote).predict(table, verbose=0)
        assert scores.shape == (len(table), 1)


def test_the_example_learns_from_raw_columns():
    keras.utils.set_random_seed(0)
    assert run_script(ROOT / "examples" / "raw_columns.py")["main"]() > 0.85
