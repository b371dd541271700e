"""The code of docs/choosing.md runs under the default grant, and picks the best model."""

import re

import keras
import numpy as np
from support import ROOT
from twins import assert_close, rows

import glovebox as gb


def make_model(width, rate):
    layers = [keras.Input((3,)), keras.layers.Dense(width, "tanh"), keras.layers.Dense(1)]
    (model := keras.Sequential(layers)).compile(keras.optimizers.SGD(rate), "mse")
    return model


def test_the_guide_picks_the_models_that_learn(owner, remote, served, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keras.utils.set_random_seed(0)
    plain = rows(96, 3)
    table = owner.lend({"x": plain, "y": plain.sum(1, keepdims=True) / 2}, remote, served)
    names = {"box": remote, "gb": gb, "keras": keras, "np": np, "make_model": make_model}
    names.update(x=table["x"][:64], y=table["y"][:64], x_val=table["x"][64:], y_val=table["y"][64:])
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/choosing.md").read_text(), re.S):
        exec(code, names)

    history = owner.open("history.sealed")
    assert list(history) == ["epoch", "loss", "val_loss", "learning_rate", "after_stop", "best"]
    assert history["best"].sum() == 1
    winners = {"best": names["nets"][1], "joined": gb.keras.SecretModel(names["models"][1], remote)}
    for name, winner in winners.items():
        remote.export({"score": winner.predict(names["x_val"], verbose=0)[:, 0]}, "own.sealed")
        found = owner.open(f"{name}.sealed")
        assert found["winner"] == 1
        assert_close(found["score"], owner.open("own.sealed")["score"], 1e-6)
        names[name].export_scorer(names["x_val"], "scorer.sealed")
        (scores,) = gb.owner.score("scorer.sealed", {"x": plain[64:]}, owner.key).values()
        assert_close(scores.ravel(), found["score"], 1e-5)
        assert np.mean((found["score"] - plain[64:].sum(1) / 2) ** 2) < 0.1
    found = owner.open("trees.sealed")
    remote.export({"score": names["candidates"][1].predict(names["x_val"])}, "own.sealed")
    assert found["winner"] == 1
    assert_close(found["score"], owner.open("own.sealed")["score"], 1e-6)
