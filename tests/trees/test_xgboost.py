"""`to_xgboost` against the installed XGBoost, and the guide, which ends with it."""

import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xgboost
from declared_table import seal_declared, staff
from support import ROOT, Owner
from tree_tables import FEATURES, LABELS, estimator, fitted, opened, scores, workers

import glovebox as gb
from glovebox.core.secret import constant
from glovebox.trees.forest import Forest

FRAME = workers()
each_label = pytest.mark.parametrize("label", LABELS)


@pytest.fixture(scope="module")
def owner(tmp_path_factory):
    return Owner(tmp_path_factory.mktemp("trees"))


@pytest.fixture(scope="module")
def table(box, owner):
    return owner.lend(FRAME, box)


def by_name(frame, columns=FEATURES):
    rows = frame[columns].astype({"job": "category"} if "job" in columns else {})
    return xgboost.DMatrix(rows, enable_categorical=True, nthread=1)


def assert_agrees(booster, rows, expected):
    booster.set_param("nthread", 1)
    is_binary = expected.shape[1:] == (2,)
    found = booster.predict(rows)
    np.testing.assert_allclose(found, expected[:, 1] if is_binary else expected, 1e-6, 1e-5)
    parts = booster.predict(rows, pred_contribs=True)
    np.testing.assert_allclose(parts.sum(-1), booster.predict(rows, output_margin=True), 1e-5, 1e-4)


@each_label
def test_xgboost_predicts_the_same_by_name_and_by_code(box, table, tmp_path, label):
    model = fitted(table, label, max_depth=4)
    model.to_xgboost().save_model(tmp_path / "trees.ubj")
    booster = xgboost.Booster(model_file=tmp_path / "trees.ubj")
    # Its categories are fewer than the table's, so pandas numbers them otherwise.
    other = workers(seed=1, jobs=["nurse", "pilot", "Cook"])
    for frame in (FRAME, other):
        assert_agrees(booster, by_name(frame), box.decrypt(scores(model, frame)))
    codes = xgboost.DMatrix(box.decrypt(table[FEATURES]), feature_names=FEATURES)
    assert_agrees(booster, codes, box.decrypt(scores(model, table)))
    gains = pd.Series(booster.get_score(importance_type="total_gain")).reindex(FEATURES).fillna(0)
    np.testing.assert_allclose(gains / gains.sum(), box.decrypt(model.feature_importances_), 1e-4)


def test_large_predictions_round_alike(box, table):
    model = estimator("pay", n_estimators=30).fit(table.loc[:, FEATURES], 1e4 * table["pay"])
    found = model.to_xgboost().predict(by_name(FRAME))
    np.testing.assert_allclose(found, box.decrypt(model.predict(table)), 0, 1e-5)


def test_covers_and_the_base_score_give_shap_values_their_mean(table):
    booster = fitted(table, "pay", reg_lambda=0).to_xgboost()
    assert set(booster.trees_to_dataframe().query("Node == 0")["Cover"]) == {len(FRAME)}
    parameters = json.loads(booster.save_config())["learner"]["learner_model_param"]
    assert json.loads(parameters["base_score"]) == pytest.approx([FRAME["pay"].mean()])
    bias = booster.predict(by_name(FRAME), pred_contribs=True)[:, -1]
    np.testing.assert_allclose(bias, FRAME["pay"].mean(), 1e-5)


@each_label
def test_every_form_of_node_converts(box, table, label):
    """Random trees: idle nodes above splits, gaps alone on a side, unused edges, empty leaves."""
    model, random = fitted(table, label, n_estimators=1), np.random.default_rng(0)
    outputs = model._model.forest.outputs
    shape = 30 * outputs, 15
    columns = random.integers(0, 4, shape)
    above = 2**16 - 2 ** random.integers(1, 17, shape)
    sets = np.where(columns == 2, random.integers(0, 2**16, shape), above)
    sets = np.where(random.random(shape) < 0.1, 0, sets) | random.integers(0, 2, shape)
    sets[random.random(shape) < 0.2] = 0
    leaves, covers = random.normal(0, 0.3, (2, shape[0], 16)).astype("f4")
    base = np.full(outputs, 6, "f4")
    arrays = columns.astype("i4"), sets[..., None].astype("i4"), leaves, leaves[:, 1:], covers, base
    model._fitted = replace(model._model, forest=Forest(*map(constant, arrays)))
    frame = FRAME.mask(random.random(FRAME.shape) < 0.1).astype({"night": float})
    assert_agrees(model.to_xgboost(), by_name(frame), box.decrypt(scores(model, frame)))


def test_idle_nodes_and_rounds_after_the_best_are_left_out(table):
    x, y = table.loc[:, FEATURES], table["night"] * 1.0
    model = estimator("pay", gamma=0.01).fit(x, y, eval_set=(x, 1 - y))
    assert model.to_xgboost().trees_to_dataframe()["Feature"].tolist() == ["night", "Leaf", "Leaf"]


@each_label
def test_a_model_that_learnt_nothing_or_one_class_converts(box, table, label):
    for rows in (table[table["age"] > 99], table[table["grade"] == "top"]):
        model = fitted(rows, label)
        assert_agrees(model.to_xgboost(), by_name(FRAME), box.decrypt(scores(model, table)))


def test_joined_tables_and_rare_categories(box, owner, table):
    second = workers(seed=1, jobs=["nurse", "actor", "zoo keeper"])
    both = gb.concat([table, owner.lend(second, box)])
    model = fitted(both, "pay", max_bins=6)
    rows = by_name(pd.concat([FRAME, second]))
    assert_agrees(model.to_xgboost(), rows, box.decrypt(model.predict(both)))


def test_inputs_that_xgboost_takes_otherwise_get_a_warning(box, owner):
    columns = {"x": FRAME[["age", "hours"]].to_numpy(), "x(0)": FRAME["age"] + 1.7e9}
    table = owner.lend(columns | {"job": FRAME["job"].replace("nurse", "infirmière")}, box)
    model = estimator("pay").fit(table, FRAME["pay"])
    with pytest.warns(UserWarning, match="Subtract these|not ASCII") as caught:
        booster = model.to_xgboost()
    assert len(caught) == 2
    assert booster.feature_names == ["x(0)_", "x(1)", "x(0)", "job"]
    cells = np.column_stack(box.decrypt([table[name] for name in table]))
    cells[:, 2] -= json.loads(booster.attr("origins"))["x(0)"]
    rows = xgboost.DMatrix(cells, feature_names=booster.feature_names)
    assert_agrees(booster, rows, box.decrypt(model.predict(table)))


def test_a_refusal_spends_nothing_and_a_budget_pays_once(remote, served, owner):
    table = owner.lend(FRAME, remote, served, reveal_bytes=3000)
    with pytest.raises(gb.PolicyError, match="nothing was spent"):
        fitted(table, "pay", n_estimators=20).to_xgboost()
    assert table.budget.reveal_bytes == 3000
    model = fitted(table, "pay")
    with pytest.warns(UserWarning, match=r"names of \['job'\] stay secret"):
        booster = model.to_xgboost()
    trees, edges, origins, codes, base = 8 * (3 * 7 + 2 * 8) * 4, 4 * 14 * 4, 4 * 8, 7 * 4, 4
    assert 3000 - table.budget.reveal_bytes == trees + edges + origins + codes + base
    found = opened(remote, owner, job=table["job"] + 0, y=model.predict(table))
    assert_agrees(booster, by_name(FRAME.assign(job=found["job"].astype("i8"))), found["y"])
    with pytest.raises(xgboost.core.XGBoostError):
        booster.predict(by_name(FRAME))


def test_private_trees_are_free_also_after_a_checkpoint(remote, served, owner):
    frame, columns = staff(), ["age", "pay", "job"]
    sealed = seal_declared(owner, frame)
    table = remote.load(sealed, grant=owner.grant(sealed, served, epsilon=50, delta=1e-5))
    model = estimator("leaves", n_estimators=4, random_state=0)
    model.fit(table.loc[:, columns], table["age"] > 40, privacy=gb.Privacy(50, 1e-5))
    model.save(checkpoint := owner.path())
    model.export_scorer(table, scorer := owner.path())
    expected = opened(remote, owner, p=model.predict_proba(table))["p"]
    assert expected[:, 1].std() > 0.05
    np.testing.assert_allclose(
        gb.owner.score(scorer, frame, key=owner.key)["score"], expected, 1e-5
    )
    rows = by_name(frame.assign(job=frame["job"].replace("actor", None)), columns)
    for trees in (model, estimator("leaves").restore(checkpoint, remote)):
        assert_agrees(trees.to_xgboost(), rows, expected)
        assert remote.decrypt(trees.feature_importances_).shape == (3,)


def test_the_guide_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = (ROOT / "docs" / "trees.md").read_text(), {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    with names["box"] as box:
        ours = box.decrypt(names["again"].predict_proba(names["table"]))
    assert names["results"]["accuracy"] > 0.85
    assert names["scores"].argmax(1).tolist() == [1, 0]
    np.testing.assert_allclose(names["chances"], ours[:, 1], atol=1e-5)


def test_a_name_that_the_table_lacks_is_a_gap(box, table):
    """Names that sort before, between and after the table's, and next to one of them."""
    unknown = ["?", "actor", "Cooj", "nurs", "nursd", "nurses", "plumber", "zookeeper"]
    frame, model = workers(seed=3, jobs=[*unknown, "nurse", "baker"]), fitted(table, "pay")
    found = model.to_xgboost().predict(by_name(frame))
    np.testing.assert_allclose(found, box.decrypt(model.predict(frame)), rtol=1e-5)
