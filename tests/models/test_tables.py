"""A model on a table that was filtered, derived and split, against Keras on pandas's rows."""

import keras
import numpy as np
import pytest
from tables import sealed, visits
from twins import assert_close, compiled

import glovebox as gb

FRAME = visits()


def prepared(t):
    t = t[t["age"] >= 18].dropna(subset=["seen"]).fillna({"kg": 70})
    return t.assign(month=t["seen"].dt.month / 12).rename(columns={"kg": "mass"})


def named_model():
    inputs = {name: keras.Input((1,), name=name) for name in ("mass", "month")}
    joined = keras.layers.BatchNormalization()(keras.layers.Concatenate()(list(inputs.values())))
    return keras.Model(inputs, keras.layers.Dense(1)(joined))


def test_a_stratified_part_is_a_models_x(owner, box):
    table = prepared(box.load(sealed(owner, FRAME), key=owner.key))
    train, test = table.split(0.7, seed=0, stratify="sick")
    frames = [prepared(FRAME).loc[box.decrypt(part["row"])] for part in (train, test)]
    fitted, held = (({n: f[n].to_numpy() for n in ("mass", "month")}, f["sick"]) for f in frames)
    options = {"batch_size": 8, "shuffle": False, "verbose": 0}
    plain, net = compiled(named_model), gb.keras.SecretModel(compiled(named_model), box)
    expected = plain.fit(*fitted, validation_data=held, **options)
    found = net.fit(train, train["sick"], validation_data=(test, test["sick"]), **options)
    assert_close(found.history, expected.history)
    scored = test.assign(score=net.predict(test, verbose=0)[:, 0])
    np.testing.assert_allclose(box.decrypt(scored)["score"], plain(held[0])[:, 0], 1e-4, 1e-4)


def test_a_private_run_takes_new_columns_but_no_split_that_mixes_rows(owner, served, remote):
    path = sealed(owner, FRAME, publish="ward")
    table = remote.load(path, grant=owner.grant(path, served, epsilon=2, delta=1e-4))
    table = prepared(table).assign(band=gb.cut(table["age"], [0, 40, 90]))
    net = gb.keras.SecretModel(compiled(lambda: keras.Sequential([keras.layers.Dense(1)])), remote)

    def fit(part):
        x = part.features(["mass", "band", "ward"], {"mass": (0, 150)})
        net.fit(x, part["sick"], 8, verbose=0, privacy=gb.Privacy(1, 1e-5, 1))

    with pytest.raises(gb.PolicyError, match="one row at a time"):
        fit(table.split(0.8, seed=0, stratify="sick")[0])
    fit(table.split(0.8, seed=0)[0])
    assert "Budget: epsilon 1, delta 9e-05." in repr(table)
    assert np.isfinite(net.to_keras().get_weights()[0]).all()
