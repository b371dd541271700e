"""The README's example runs, as do those of the other pages and of examples/."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn import datasets
from sklearn.mixture import GaussianMixture
from support import ROOT, run_script

import glovebox as gb


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readme_example_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keras.utils.set_random_seed(0)
    (example,) = examples("README.md")
    exec(example, names := {})
    assert names["trees_accuracy"] > 0.9
    assert names["net_accuracy"] > 0.9


def test_generated_pages_are_current():
    for name, page in run_script(ROOT / "docs" / "generate.py")["PAGES"].items():
        assert (ROOT / "docs" / name).read_text() == page(), "run python docs/generate.py"


def test_the_digits_example_learns():
    assert run_script(ROOT / "examples" / "digits_cnn.py")["main"]() > 0.95


def test_the_examples_of_the_tensorflow_page_run(box):
    names = {"box": box, "gb": gb, "keras": keras, "np": np, "tf": tf}
    for example in examples("docs/tensorflow.md"):
        exec(example, names)
    assert names["gradient"].shape == (3, 2)
    first, *_, last = names["history"].history["loss"]
    assert last < first


def test_the_example_of_the_owners_guide_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = examples("docs/owner.md")
    exec(example, names := {})
    assert names["report"].rows == 3
    assert list(names["arrays"]["label"]) == ["cat", "dog", "cat"]


def test_the_secrets_example_of_the_analysts_guide_runs(box):
    (example,) = [code for code in examples("docs/analyst.md") if "gb.grad" in code]
    exec(example, names := {"box": box, "gb": gb, "np": np})
    y = 1 / (1 + np.exp(-4))
    np.testing.assert_allclose(box.decrypt(names["dx"]), np.full((4, 3), 2 * y * y * (1 - y)))


def test_the_checkpoint_examples_of_the_keras_guide_give_back_the_model(box, tmp_path, monkeypatch):
    def make_model():
        layers = [
            keras.layers.Dense(4),
            keras.layers.Dropout(0.1),
            keras.layers.BatchNormalization(),
        ]
        model = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(1)])
        model.compile("adam", "mse", metrics=["mae"])
        return model

    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).normal(size=(32, 3)).astype("f4")
    gb.owner.keygen("owner.key")
    gb.owner.seal({"x": x, "y": x.sum(1)}, "owner.key", "table.sealed")
    table = box.load("table.sealed", key="owner.key")
    net = gb.keras.SecretModel(make_model(), box)
    net.fit(table["x"], table["y"], epochs=3, verbose=0)
    trained = net.to_keras()(x)

    names = {"box": box, "gb": gb, "make_model": make_model, "net": net}
    restoring, opening = [code for code in examples("docs/keras.md") if "net.sealed" in code]
    exec(restoring + opening, names)
    assert names["net"] is not net
    np.testing.assert_array_equal(names["net"].to_keras()(x), trained)
    np.testing.assert_array_equal(names["model"](x), trained)


def test_the_examples_of_the_linear_algebra_page_run():
    names = {"gb": gb, "np": np}
    for example in examples("docs/linalg.md"):
        exec(example, names)
    logs = np.log(names["eigenvalues"].astype(float)).sum(1) / 2
    assert np.median(np.abs(logs - names["logdet"][:100])) < 1e-3


def test_the_mixture_example_reaches_scikit_learns_likelihood():
    flowers = datasets.load_iris().data
    expected = GaussianMixture(3, tol=1e-8, random_state=0).fit(flowers).score(flowers)
    found = run_script(ROOT / "examples" / "gaussian_mixture.py")["main"]()
    assert found == pytest.approx(expected, abs=1e-3)


def test_the_regression_example_equals_least_squares():
    x, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    solver = np.linalg.pinv(x := np.column_stack([np.ones(len(x)), x[:, :4]]))
    variance = np.sum((y - x @ solver @ y) ** 2) / (len(x) - 5)
    found = run_script(ROOT / "examples" / "regression.py")["main"]()
    np.testing.assert_allclose(found, [solver @ y, np.sqrt(variance * (solver**2).sum(1))], 1e-8)
