"""scikit-learn's conventions, predictions as Secrets, and tables with nothing to learn."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn import base, metrics
from sklearn.utils.validation import check_is_fitted
from streamed import LABEL, X
from support import Owner, record_requests
from tree_tables import FEATURES, estimator, fitted, opened, scores, workers

import glovebox as gb

FRAME = workers()
both = pytest.mark.parametrize("kind", [gb.trees.BoostingClassifier, gb.trees.BoostingRegressor])


@pytest.fixture(scope="module")
def owner(tmp_path_factory):
    return Owner(tmp_path_factory.mktemp("trees"))


@pytest.fixture(scope="module")
def table(box, owner):
    return owner.lend(FRAME, box)


@pytest.fixture(scope="module")
def graded(table):
    return fitted(table, "grade")


@both
def test_parameters_are_stored_as_given(kind):
    given = {name: object() for name in kind().get_params()}
    assert kind(**given).get_params() == given
    model = kind(max_depth=-1)
    assert model.set_params(gamma=2) is model
    assert repr(base.clone(model)) == f"{kind.__name__}(max_depth=-1, gamma=2)"
    with pytest.raises(ValueError, match="no parameter 'max_bin'; did you mean 'max_bins'"):
        model.set_params(gamma=3, max_bin=8)
    assert model.gamma == 2
    assert base.is_classifier(model) != base.is_regressor(model)
    assert base.is_classifier(model) == (kind is gb.trees.BoostingClassifier)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"max_depth": 13}, "max_depth must be a whole number from 1 to 12"),
        ({"max_depth": None}, "max_depth must be a whole number"),
        ({"n_estimators": 2.0}, "n_estimators must be a whole number"),
        ({"n_estimators": 100_000, "max_depth": 12}, "Lower max_depth or n_estimators"),
        ({"max_bins": 257}, "from 3 to 256"),
        ({"learning_rate": 0}, "learning_rate must be above 0"),
        ({"learning_rate": "0.1"}, "plain, finite number"),
        ({"reg_lambda": np.nan}, "plain, finite number"),
        ({"gamma": -1}, "gamma must be 0 or more"),
        ({"subsample": 1.5}, "at most 1"),
        ({"random_state": -1}, "random_state"),
        ({"verbose": "yes"}, "verbose"),
    ],
)
def test_a_bad_parameter_is_refused_before_any_request(
    box, table, monkeypatch, parameters, message
):
    requests = record_requests(box, monkeypatch)
    with pytest.raises(gb.ShapeError, match=message):
        fitted(table, "pay", **parameters)
    assert not requests


def test_bad_arguments_leave_an_earlier_fit_as_it_was(box, table):
    model, x, y = fitted(table, "pay"), table.loc[:, ["age"]], table["pay"]
    before = box.decrypt(model.predict(table))
    for arguments, message in [
        ({"eval_set": [(x, y), (x, y)]}, "one set of rows"),
        ({"eval_set": x}, "one set of rows"),
        ({"eval_set": (x, y), "privacy": gb.Privacy(1, 1e-6)}, "takes no eval_set"),
        ({"privacy": 1.0}, "must be a gb.Privacy"),
        ({"categories": {}}, "is for a fit with privacy"),
    ]:
        with pytest.raises(gb.ShapeError, match=message):
            model.fit(x, y, **arguments)
    np.testing.assert_array_equal(box.decrypt(model.predict(table)), before)


def test_a_clone_is_not_fitted(table, graded):
    check_is_fitted(graded)
    model = base.clone(graded)
    assert not hasattr(model, "classes_")
    for call in (model.to_xgboost, lambda: model.predict(table), lambda: model.save("unused")):
        with pytest.raises(gb.Error, match="not fitted yet"):
            call()
    with pytest.raises(ValueError, match="not fitted yet"):
        check_is_fitted(model)


def test_a_fitted_model_is_copied_and_not_pickled(box, table, graded):
    np.testing.assert_equal(
        *box.decrypt([m.predict(table) for m in (copy.deepcopy(graded), graded)])
    )
    with pytest.raises(gb.UnsupportedError, match="Use save"):
        pickle.dumps(graded)


def test_fitted_attributes(box, table, graded):
    assert list(graded.classes_) == ["low", "mid", "top"]
    assert (graded.n_features_in_, list(graded.feature_names_in_)) == (4, FEATURES)
    assert not hasattr(graded, "best_iteration_")
    on_matrix = estimator("leaves").fit(table[["hours", "age"]], table["age"] > 40)
    assert on_matrix.classes_.tolist() == [False, True]
    assert not hasattr(on_matrix, "feature_names_in_")
    importances = box.decrypt(on_matrix.feature_importances_)
    assert importances[1] > 0.95
    assert importances.sum() == pytest.approx(1)


def test_secret_classes_and_predictions_open_as_names(remote, served, owner):
    table = owner.lend(FRAME, remote, served)
    model, kept = fitted(table, "grade"), table[table["age"] > 40]
    for secret in (model.feature_importances_, model.predict(table)):
        with pytest.raises(gb.PolicyError):
            remote.decrypt(secret)
    values = {"all": model.predict(table), "chances": model.predict_proba(table)}
    found = opened(remote, owner, classes=model.classes_, **values)
    assert list(found["classes"]) == ["low", "mid", "top"]
    assert list(found["all"]) == list(found["classes"][found["chances"].argmax(1)])
    assert (found["all"] == FRAME["grade"]).mean() > 0.85
    remote.export(kept.assign(guess=model.predict(kept)), path := owner.path())
    assert list(owner.open(path)["guess"]) == list(found["all"][FRAME["age"] > 40])


def test_scores_are_scikit_learns(box, owner, table, graded):
    """Rows without a label do not count, and a label that the model lacks is a miss."""
    frame = workers(seed=1).assign(weight=np.random.default_rng(0).random(400))
    frame.loc[:49, ["grade", "pay"]] = None
    frame.loc[50:99, "grade"] = "boss"
    other = owner.lend(frame, box)
    kept, rows = other[other["age"] > 30], frame[(frame["age"] > 30) & frame["pay"].notna()]
    for model, label, metric in [
        (graded, "grade", metrics.accuracy_score),
        (fitted(table, "pay"), "pay", metrics.r2_score),
    ]:
        guesses = opened(box, owner, y=model.predict(other))["y"][rows.index]
        for ours, theirs in [(None, None), (kept["weight"], rows["weight"])]:
            expected = metric(rows[label], guesses, sample_weight=theirs)
            found = box.decrypt(model.score(kept, kept[label], ours))
            assert found == pytest.approx(expected, abs=1e-6)


def test_plain_rows_get_the_tables_predictions(box, table, graded):
    found = box.decrypt([graded.predict_proba(x) for x in (table, FRAME.iloc[::-1, ::-1])])
    np.testing.assert_array_equal(found[0], found[1][::-1])


def test_a_model_of_a_matrix_warns_that_it_ignores_a_frames_names(table):
    model = estimator("pay").fit(table[["age", "hours"]], table["pay"])
    with pytest.warns(UserWarning, match="taken by position"):
        model.predict(FRAME[["hours", "age"]])


def test_the_best_round_is_kept(box, table):
    train, held = table.split(0.5, seed=0)
    noise = gb.where(held["age"] % 3 == 0, 14 - held["pay"], held["pay"])
    model = estimator("pay").fit(train.loc[:, FEATURES], train["pay"], eval_set=[(held, noise)])
    error = ((model.predict(held) - noise) ** 2).mean()
    losses, best, error = box.decrypt([model.validation_loss_, model.best_iteration_, error])
    assert best == losses.argmin() < 7
    assert error == pytest.approx(losses[best], rel=1e-5)


def test_predictions_stream_and_resident_rows_go_in_chunks(cramped, small):
    """Neither table's leaves, one for each row and tree, would fit in the enclave at once."""
    streamed = cramped.load(small, open=True)
    model = estimator("pay", n_estimators=60, max_depth=1, max_bins=4)
    model.fit(streamed["x"][::40, :2], streamed["label"][::40])
    found = cramped.exported(small, y=model.predict(streamed["x"][:, :2]))["y"]
    resident = small.decrypt(model.predict(small.encrypt(X[:, :2])))
    np.testing.assert_array_equal(found, resident)
    np.testing.assert_array_equal(found[::40], small.decrypt(model.predict(X[::40, :2])))
    score = small.decrypt(model.score(streamed["x"][:, :2], streamed["label"]))
    assert score == pytest.approx(metrics.r2_score(LABEL, found), abs=1e-6)


@pytest.mark.parametrize(
    ("verbose", "terminal", "shown"),
    [("auto", True, True), ("auto", False, False), (True, False, True), (0, True, False)],
)
def test_progress_shows_only_rounds(table, capsys, monkeypatch, verbose, terminal, shown):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    fitted(table, "pay", n_estimators=1, max_depth=1, verbose=verbose)
    lines = [line.strip() for line in capsys.readouterr().err.split("\r") if line.strip()]
    assert lines == ["Boosting: 0% of 1 round", "Boosting: 100% of 1 round"] * shown


@pytest.fixture(scope="module")
def barren(served, owner):
    """Under the default grant, with the enclave that holds it."""
    frame = FRAME.assign(same=7, empty=np.nan, one="yes", none=pd.Series([np.nan] * 400))
    with served.connect() as box:
        yield box, owner.lend(frame, box, served)


def test_a_constant_column_is_never_split_on(barren, owner):
    box, table = barren
    model = estimator("pay").fit(table.loc[:, ["same", "empty", "age"]], table["pay"])
    assert opened(box, owner, x=model.feature_importances_)["x"].tolist() == [0, 0, 1]


def test_one_class_is_always_predicted(barren, owner):
    box, table = barren
    rich = table[table["grade"] == "top"]
    for rows, label, name in [
        (table, "one", "yes"),
        (rich, "leaves", "yes"),
        (rich, "grade", "top"),
    ]:
        model = estimator("leaves").fit(rows.loc[:, FEATURES], rows[label])
        found = opened(box, owner, y=model.predict(table), p=model.predict_proba(table))
        assert set(found["y"]) == {name}
        assert found["p"].max(1).min() > 0.999999


@pytest.mark.parametrize("label", ["pay", "leaves", "grade"])
@pytest.mark.parametrize("cause", ["no label", "no row"])
def test_without_rows_nothing_is_learnt(barren, owner, label, cause):
    box, table = barren
    rows = table[table["age"] > 99] if cause == "no row" else table
    y = rows[label if cause == "no row" else "none"]
    model = estimator(label, **({"n_classes": 3} if label == "grade" else {}))
    model.fit(rows.loc[:, FEATURES], y, eval_set=(rows, y))
    found = opened(
        box,
        owner,
        scores=scores(model, table),
        y=model.predict(table),
        importances=model.feature_importances_,
        score=model.score(rows, y),
        losses=model.validation_loss_,
        best=model.best_iteration_,
    )
    np.testing.assert_allclose(found["scores"], {"pay": 0, "leaves": 1 / 2, "grade": 1 / 3}[label])
    assert set(found["y"]) in ({0}, {FRAME[label].min()})
    assert not found["importances"].any()
    assert np.isnan([found["score"], *found["losses"]]).all()
    assert found["best"] == 7


@pytest.mark.parametrize("fault", ["label", "weight"])
def test_a_fault_gives_nan_and_no_error(barren, owner, fault):
    """Neither -1 nor False would do for a prediction, as both are labels here."""
    box, table = barren
    y, weights = gb.where(table["night"], 1, -1), None
    if fault == "weight":
        y, weights = table["night"], table["age"] - 20
    x = table.loc[:, ["age", "hours"]]
    model = estimator("leaves").fit(x, y, weights, eval_set=(x, y))
    model.save(path := owner.path())
    found = opened(
        box,
        owner,
        y=model.predict(x),
        restored=estimator("leaves").restore(path, box).predict(x),
        p=model.predict_proba(x),
        score=model.score(x, y),
        losses=model.validation_loss_,
        importances=model.feature_importances_,
    )
    assert [name for name, values in found.items() if not np.isnan(values).all()] == []


def test_predictions_are_floats_only_where_a_fault_was_possible(box, table):
    x, old = table.loc[:, ["age"]], table["age"] > 40
    for y, weights, dtype in [
        (old, None, bool),
        (old, table["age"], float),
        (old * 1, None, float),
    ]:
        model = estimator("leaves", max_bins=64).fit(x, y, weights)
        found = box.decrypt(model.predict(x))
        assert (found.dtype, model.classes_.dtype) == (dtype, y.dtype)
        np.testing.assert_array_equal(found, FRAME["age"] > 40)


def test_formatting_a_score_says_how_to_get_its_value(table, graded):
    score = graded.score(table, table["grade"])
    assert f"{score}" == repr(score)
    with pytest.raises(TypeError, match="no value to format"):
        f"{score:.1%}"


def test_trees_need_no_other_library():
    code = """
import sys
class Absent:
    def find_spec(self, name, *_):
        if name in "tensorflow keras torch sklearn pandas xgboost scipy".split():
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Absent())
import numpy as np
import glovebox as gb
box = gb.Enclave()
x = box.encrypt(np.arange(20.0)[:, None])
model = gb.trees.BoostingClassifier(n_estimators=2, max_depth=1).fit(x, x[:, 0] > 9)
print(box.decrypt(model.score(x, x[:, 0] > 9)))
try:
    model.to_xgboost()
except gb.UnsupportedError as error:
    print(error)
"""
    score, error = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert float(score) == 1
    assert "glovebox-ml[xgboost]" in error
