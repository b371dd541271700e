"""The committed tables of each format load, train and give results with names."""

import keras
import numpy as np
import pytest
from support import ROOT

import glovebox as gb


@pytest.mark.parametrize(("version", "ages"), [("v1", [34, 41, 29]), ("v2", [34, 41, np.nan])])
def test_a_stored_table_trains_as_its_plain_rows_do(box, tmp_path, version, ages):
    folder = ROOT / "tests" / "sealed" / "fixtures" / version
    table = box.load(folder / "table.sealed", key=folder / "owner.key")
    scaled = np.nan_to_num((ages - np.nanmean(ages)) / np.nanstd(ages))
    x, y = np.column_stack([scaled, np.eye(3)[[2, 0, 1]]]), np.array([1.0, 0.0, 2.0])
    plain, model = (
        keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, kernel_initializer="ones")])
        for _ in range(2)
    )
    for each in plain, model:
        each.compile("sgd", "mse")
    plain.fit(x, y, epochs=3, verbose=0)
    net, features = gb.keras.SecretModel(model, box), table.features(["age", "town"])
    net.fit(features, y, epochs=3, verbose=0)

    box.export({"town": table["town"], "y": net.predict(features, verbose=0)}, tmp_path / "result")
    opened = gb.owner.open(tmp_path / "result", folder / "owner.key")
    assert opened["town"].tolist() == ["Köln", "", "Ayr"]
    np.testing.assert_allclose(opened["y"], plain(x), rtol=1e-5, atol=1e-6)


def test_a_checkpoint_of_version_0_1_restores_adapted_layers(box):
    """That version adapted on plain rows, and saved the statistics but not the boundaries."""
    folder = ROOT / "tests" / "sealed" / "fixtures" / "v1_adapted"
    table = box.load(folder / "table.sealed", key=folder / "owner.key")
    x, layers = keras.Input((2,)), keras.layers
    bins = layers.Discretization(num_bins=4)
    bins.adapt(box.decrypt(table["x"]))
    parts = [layers.Normalization()(x), layers.Flatten()(layers.Embedding(4, 2)(bins(x)))]
    model = keras.Model(x, layers.Dense(1)(layers.Concatenate()(parts)))
    model.compile("adam", "mse")
    (net := gb.keras.SecretModel(model, box)).restore(folder / "checkpoint.sealed")

    # What that version gave after it had saved.
    scores = box.decrypt(net.predict(table["x"], verbose=0))[:4, 0]
    np.testing.assert_allclose(scores, [1.5554739, 1.7460886, 0.8360224, 1.1503022], rtol=1e-5)
    history = net.fit(table["x"], table["y"], epochs=2, shuffle=False, verbose=0).history
    np.testing.assert_allclose(history["loss"], [3.4556012, 2.2173326], rtol=1e-5)
