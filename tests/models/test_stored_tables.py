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
