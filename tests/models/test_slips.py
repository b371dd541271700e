"""Newcomers' slips get a warning, since a hidden loss would not show them."""

import keras
import numpy as np
import pytest
from keras import layers
from support import people

import glovebox as gb

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def table(owner, remote, served):
    columns = people()
    return owner.lend({**columns, "old": columns["age"] > 40}, remote, served)


def wrap(box, *first, loss="mse"):
    model = keras.Sequential([keras.Input((2,)), *first, layers.Dense(1, "sigmoid")])
    model.compile("sgd", loss)
    return gb.keras.SecretModel(model, box)


def test_targets_of_other_rows_are_pointed_out(table, remote):
    net, columns, (train, test) = wrap(remote), ["age", "hours"], table.split(0.5, seed=0)
    x, again = train.features(columns), table.split(0.5, seed=0)[0]
    for y in test["old"], table["old"][:20], table.split(0.5, seed=1)[0]["old"]:
        with pytest.warns(UserWarning, match="different rows"):
            net.fit(x, y, verbose=0)
    with pytest.warns(UserWarning, match="different rows"):
        net.evaluate(x, test["old"], verbose=0, decrypt=False)
    with pytest.warns(UserWarning, match="different rows"):
        net.fit(x, train["old"], validation_data=(x, test["old"]), verbose=0)
    whole, starts = table.features(columns), np.random.RandomState(0).permutation(38)[:20]
    windows = gb.sliding_window_view(table["hours"], 2)
    net.fit(x, again["old"], verbose=0)
    net.fit(whole[:20], table["old"][1:21], verbose=0)
    net.fit(windows[starts], table["hours"][starts + 2], verbose=0)


@pytest.mark.parametrize("loss", ["binary_crossentropy", keras.losses.BinaryCrossentropy()])
def test_a_binary_loss_on_three_categories_is_pointed_out(table, remote, loss):
    net, x = wrap(remote, loss=loss), table.features(["age", "hours"])
    with pytest.warns(UserWarning, match="codes of 3 categories"):
        net.fit(x, table["job"], verbose=0)
    net.fit(x, table["job"] == 1, verbose=0)


def test_a_normalization_that_was_never_adapted_is_pointed_out(table, remote, tmp_path):
    net, x = wrap(remote, scale := layers.Normalization()), table[["age", "hours"]]
    with pytest.warns(UserWarning, match="has not been adapted"):
        net.fit(x, table["old"], verbose=0)
    net.adapt(scale, x)
    net.fit(x, table["old"], verbose=0)
    net.save(tmp_path / "net")
    (later := wrap(remote, layers.Normalization())).restore(tmp_path / "net")
    later.fit(x, table["old"], verbose=0)
    (public := layers.Normalization()).adapt(np.eye(2))
    wrap(remote, public, layers.Normalization(mean=0, variance=1)).fit(x, table["old"], verbose=0)


def test_a_hidden_history_says_where_the_figures_are(table, remote):
    history = wrap(remote).fit(table[["age", "hours"]], table["old"], verbose=0).history
    assert history == {}
    with pytest.raises(KeyError, match="sealed_history"):
        history["loss"]


def test_raw_columns_in_place_of_features_are_pointed_out(table, remote, tmp_path):
    raw, scaled = table[["age", "hours"]], table.features(["age", "hours"])
    for x, other, said in (scaled, raw, "as they are"), (raw, scaled, "from table.features"):
        (net := wrap(remote)).fit(x, table["old"], verbose=0)
        net.predict(x[:5], verbose=0)
        with pytest.warns(UserWarning, match=f"now gets them {said}"):
            net.export_scorer(other, tmp_path / "scorer")
