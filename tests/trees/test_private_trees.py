"""`fit(privacy=)`. Its audit is in tests/stats/test_statistics_audit.py.

The noise cannot be seeded. At LARGE it is the least that the enclave adds: in a fit of 16 rounds, a
sum's deviation is under 2.5 rows' worth. Every bound here is then over 7 deviations away.
"""

import re

import numpy as np
import pandas as pd
import pytest
from declared_table import field
from pool_stand_in import ThreadPool
from support import ROOT, Owner, Served, record_requests, source_of

import glovebox as gb
from glovebox.ops.masks import unmasked
from glovebox.training.measurements import PrivateCall
from glovebox.trees import BoostingClassifier, BoostingRegressor
from glovebox.trees.private.objectives import SquaredObjective
from glovebox.trees.private.smoothing import NoisyHistogram, smoothed_steps

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LARGE = gb.Privacy(64, 1e-6)
ROWS, JOBS, GRADES = 6000, ["nurse", "clerk", "welder", "pilot"], ["low", "mid", "high"]
FEATURES, START = ["age", "kg", "job", "coin"], 1_700_000_000
FIELDS = [
    field("age", "integer", True, (0, 100)),
    field("kg", "number", bounds=(30, 130)),
    field("job", "string", categories=JOBS),
    field("coin", "boolean", True),
    field("sick", "boolean", True),
    field("grade", "string", categories=GRADES),
    field("pay", "number", bounds=(0, 10_000)),
    field("weight", "number", bounds=(0, 9)),
    field("stamp", "integer", True, (START, START + 100)),
    field("who", "integer", True),
]


def made_up():
    """The labels follow from the columns, gaps included. `coin` says nothing."""
    random = np.random.default_rng(0)
    age, coin = random.integers(0, 4, ROWS) * 20 + 10, random.random(ROWS) < 0.5
    kg = pd.Series(random.choice([50.5, 90.5, np.nan], ROWS))
    job = pd.Series(random.choice(JOBS[:3], ROWS)).mask(random.random(ROWS) < 0.2)
    cells = {"age": age, "kg": kg, "job": job, "coin": coin}
    cells["sick"] = (age > 40) * 1 + kg.isna() + (job == "clerk") >= 2
    cells["grade"] = np.select([age < 20, age < 60], GRADES[:2], GRADES[2])
    cells["pay"] = 100 + age + 50 * job.isna() + 40 * (age > 40) * (kg > 70)
    cells |= {"weight": 1 + 8.0 * coin, "stamp": START + age, "who": np.arange(ROWS) // 4}
    return pd.DataFrame(cells)


FRAME = made_up()


@pytest.fixture(scope="module")
def sealed(tmp_path_factory):
    owner = Owner(tmp_path_factory.mktemp("private_trees"))
    return owner, owner.seal(FRAME, schema={"fields": FIELDS})


@pytest.fixture(scope="module")
def lend(sealed, served):
    """The enclave, and a function that loads the table under a new grant."""
    owner, path = sealed
    with served.connect() as box:

        def load(path=path, **policy):
            policy = {"epsilon": 1e4, "delta": 0.1, "again": True} | policy
            return box.load(path, grant=owner.grant(path, served, **policy))

        yield box, load


@pytest.fixture(scope="module")
def table(lend):
    return lend[1]()


@pytest.fixture(scope="module")
def predict(lend):
    """On plain rows, which no grant restricts."""

    def predicted(model, rows=FRAME):
        own = model.predict_proba if isinstance(model, BoostingClassifier) else model.predict
        return lend[0].decrypt(own(rows))

    return predicted


def fit(estimator, table, label, columns=FEATURES, rounds=16, settings=None, **arguments):
    y = table[label] if isinstance(label, str) else label
    model = estimator(n_estimators=rounds, random_state=0, **(settings or {}))
    return model.fit(table.loc[:, columns], y, **({"privacy": LARGE} | arguments))


def test_a_fit_is_one_debit_and_its_model_goes_home_for_nothing(lend, predict, sealed, tmp_path):
    xgboost = pytest.importorskip("xgboost")
    box, table = lend[0], lend[1](epsilon=64, delta=1e-6)
    model = fit(BoostingClassifier, table, "sick")
    assert (table.budget.epsilon, table.budget.delta, table.budget.reveal_bytes) == (0, 0, 0)
    chances = predict(model)[:, 1]
    assert ((chances > 0.5) == FRAME["sick"]).all()

    importances = box.decrypt(model.feature_importances_)
    assert importances[:3].min() > 0.1 > importances[3]
    rows = FRAME[FEATURES].assign(job=pd.Categorical(FRAME["job"], JOBS))
    theirs = model.to_xgboost().predict(xgboost.DMatrix(rows, enable_categorical=True))
    np.testing.assert_allclose(theirs, chances, atol=1e-5)

    model.save(tmp_path / "trees.sealed")
    restored = BoostingClassifier().restore(tmp_path / "trees.sealed", box)
    np.testing.assert_array_equal(predict(restored)[:, 1], chances)
    restored.to_xgboost()
    model.export_scorer(table.loc[:, FEATURES], tmp_path / "scorer.sealed")
    scores = gb.owner.score(tmp_path / "scorer.sealed", FRAME[:50], sealed[0].key)
    np.testing.assert_allclose(scores["score"][:, 1], chances[:50], atol=1e-6)
    with pytest.raises(gb.PolicyError):
        box.decrypt(model.predict(table))
    with pytest.raises(gb.PolicyError, match="epsilon"):
        fit(BoostingClassifier, table, "sick")


def test_several_classes(table, predict):
    model = fit(BoostingClassifier, table, "grade", ["age", "coin"], 8)
    assert (model.classes_[predict(model).argmax(axis=1)] == FRAME["grade"]).all()


def test_a_regressor_finds_an_interaction_in_a_range_that_is_far_too_wide(table, predict):
    model = fit(BoostingRegressor, table, "pay", FEATURES[:3], 24)
    # No sum of single columns' effects comes nearer than 9.4.
    assert np.sqrt(np.mean((predict(model) - FRAME["pay"]) ** 2)) < 6


def test_a_regressor_ends_by_correcting_its_mean(table, predict, monkeypatch):
    start = SquaredObjective.start
    monkeypatch.setattr(SquaredObjective, "start", lambda *x: start(*x)._replace(base=np.ones(1)))
    no_trees = {"settings": {"reg_alpha": 1e9}, "ranges": {"pay": (0, 400)}}
    model = fit(BoostingRegressor, table, "pay", ["coin"], 1, **no_trees)
    np.testing.assert_allclose(predict(model), FRAME["pay"].mean(), atol=2)


@pytest.mark.parametrize("label", ["sick", "grade", "pay"])
def test_no_row_is_clipped_and_the_shares_are_spent(box, sealed, monkeypatch, label):
    owner, path = sealed
    table, measure, shares, reach = box.load(path, key=owner.key), PrivateCall.measure, [], []

    def watched(call, sums, share=1, norm=1):
        parts = box.decrypt([unmasked(x) for one in sums for x in (one.values, one.keys)])
        pairs = zip(parts[::2], parts[1::2], strict=True)
        squares = sum(
            np.where(keys >= 0, (x.reshape(ROWS, -1) ** 2).sum(1), 0) for x, keys in pairs
        )
        shares.append(share)
        reach.append(np.sqrt(squares.max()) / norm)
        return measure(call, sums, share, norm)

    monkeypatch.setattr(PrivateCall, "measure", watched)
    estimator = BoostingRegressor if label == "pay" else BoostingClassifier
    ranges = {"pay": (150, 160)} if label == "pay" else None
    fit(
        estimator,
        table,
        label,
        rounds=4,
        sample_weight=table["weight"] * 2 - 1,
        ranges={"sample_weight": (0, 9), **(ranges or {})},
    )
    assert 0.999 < max(reach) < 1 + 1e-6
    assert 0.999 < sum(shares) <= 1


def test_the_rounds_repeat_a_few_programs(lend, table, monkeypatch):
    requests = record_requests(lend[0], monkeypatch)
    fit(BoostingClassifier, table, "sick", rounds=24)
    programs = [repr(request["define"]) for request in requests if request["type"] == "measure"]
    assert len(programs) == 3 + 24
    assert len(set(programs)) <= 3 + 4


def chance_of(label, table, predict, **arguments):
    """The mean prediction of a model that has only a constant column to go by."""
    rows = table.assign(one=table["age"] >= 0)
    return predict(fit(BoostingClassifier, rows, label, ["one"], 4, **arguments), {"one": [True]})[
        0, 1
    ]


def test_filters_and_weights_say_which_rows_count(table, predict):
    coin, old = FRAME["coin"], FRAME["age"] > 40
    kept = table[table["age"] > 40]
    assert chance_of("sick", kept, predict) == pytest.approx(FRAME["sick"][old].mean(), abs=0.02)
    weighted = np.average(coin, weights=FRAME["weight"])
    for weights in table["weight"], FRAME["weight"].to_numpy():
        found = chance_of("coin", table, predict, sample_weight=weights)
        assert found == pytest.approx(weighted, abs=0.02)


def test_a_split_and_a_cap_on_a_persons_rows_leave_rows_out(lend, table):
    box, load = lend
    for half in table.split(0.5, seed=0)[0], load(person="who", max_rows=2):
        model = fit(BoostingClassifier, half, "coin", ["age"], 1)
        # Each row that counts has a hessian of a quarter.
        assert box.decrypt(model._model.forest.covers).sum() == pytest.approx(ROWS / 8, abs=20)


def test_many_bins_in_the_top_byte_of_a_word(table, predict):
    arguments = {"settings": {"max_bins": 256}, "ranges": {"who": (0, 1500)}}
    columns = ["coin", "age", "job", "who"]
    model = fit(BoostingClassifier, table, table["who"] > 1400, columns, 2, **arguments)
    assert model._model.bins.count > 130
    chances = predict(model)[:, 1]
    assert chances[FRAME["who"] > 1430].min() > 0.5 > chances[FRAME["who"] < 1370].max()


def test_matrices_take_their_ranges_from_the_schema_or_the_call(table, predict):
    old, plain = table["age"] > 40, FRAME[["age", "kg"]].to_numpy()
    for x, ranges, scale in (
        (table[["age", "kg"]], None, 1),
        (table[["age", "kg"]] * 2, (0, 300), 2),
    ):
        model = BoostingClassifier(n_estimators=4).fit(x, old, privacy=LARGE, ranges=ranges)
        assert (predict(model, plain * scale).argmax(axis=1) == (FRAME["age"] > 40)).all()


def test_plain_labels_need_no_range(table, predict):
    model = fit(BoostingRegressor, table, FRAME["age"].to_numpy(), ["age"], 8)
    np.testing.assert_allclose(predict(model), FRAME["age"], atol=2)


def test_numbers_that_float32_cannot_tell_apart(table, predict):
    model = fit(BoostingClassifier, table, table["age"] > 40, ["stamp"], 2)
    assert (predict(model).argmax(axis=1) == (FRAME["age"] > 40)).all()


def test_a_streamed_table_in_a_small_enclave(owner):
    x = np.random.default_rng(0).normal(size=(24_000, 48)).astype(np.float32)
    with Served("--memory", "16M") as server, server.connect() as box:
        table = owner.lend({"x": x}, box, server, epsilon=64, delta=1e-6)
        given = table["x"][:, :2], table["x"][:, 0] > 0
        with pytest.raises(gb.ShapeError, match="needs an enclave of about"):
            BoostingClassifier().fit(*given, privacy=LARGE, ranges=(-8, 8))
        model = BoostingClassifier(n_estimators=3).fit(*given, privacy=LARGE, ranges=(-8, 8))
        assert not source_of(table).whole
        found = box.decrypt(model.predict(x[:, :2]))
    assert (found == (x[:, 0] > 0))[abs(x[:, 0]) > 0.5].all()


def test_a_pool(sealed):
    owner, path = sealed
    with ThreadPool(2) as pool:
        table = pool.load(path, key=owner.key)
        model = fit(BoostingClassifier, table, table["age"] > 40, ["age"], 2)
        assert (pool.decrypt(model.predict(table)) == (FRAME["age"] > 40)).all()


def test_the_parameters_bound_the_trees(lend, table, predict):
    def forest(**settings):
        model = fit(BoostingClassifier, table, "sick", rounds=2, settings=settings)
        return model._model.forest._make(lend[0].decrypt(list(model._model.forest)))

    assert not forest(gamma=1e6).sets.any()
    assert not forest(min_child_weight=ROWS).sets.any()
    assert not forest(reg_alpha=1e6).leaves.any()
    assert 0 < abs(forest(reg_lambda=1e9).leaves).max() < 1e-4
    small = forest(max_depth=1, max_bins=3, learning_rate=1e-4)
    assert small.leaves.shape == (2, 2)
    assert 0 < abs(small.leaves).max() <= 3e-3
    assert forest(max_depth=12).leaves.shape == (2, 256)


def test_a_table_with_nothing_to_learn(table, predict):
    none = table[table["age"] > 200]
    with pytest.warns(UserWarning, match="Too few rows count"):
        assert (predict(fit(BoostingClassifier, none, "grade")) == np.float32(1 / 3)).all()
    with pytest.warns(UserWarning, match="Too few rows count"):
        model = fit(BoostingRegressor, table, table["pay"] * np.nan, ranges={"y": (0, 8)})
    assert (predict(model) == 4).all()
    assert chance_of(table["age"] >= 0, table, predict) > 0.99


def test_labels_that_are_no_class_get_a_warning(table):
    with pytest.warns(UserWarning, match=r"About [56],\d\d\d rows are left out.*n_classes"):
        fit(BoostingClassifier, table, table["who"] // 100, ["coin"], 1)


def test_an_enclave_that_stops_leaves_the_trees_so_far(table, predict, monkeypatch):
    measure, calls = PrivateCall.measure, iter(range(4))

    def failing(*arguments):
        if next(calls, None) is None:
            raise gb.EnclaveError("out of memory")
        return measure(*arguments)

    monkeypatch.setattr(PrivateCall, "measure", failing)
    with pytest.warns(UserWarning, match="stopped after 1 of 16 rounds"):
        model = fit(BoostingClassifier, table, table["age"] > 40, ["age"])
    assert (predict(model).argmax(axis=1) == (FRAME["age"] > 40)).all()


def sick(table, **arguments):
    return fit(BoostingClassifier, table, "sick", **arguments)


def matrix(x, table, **arguments):
    return BoostingClassifier().fit(x, table["sick"], privacy=LARGE, **arguments)


MIXES = "takes one row at a time"
REFUSALS = [
    (lambda t: sick(t, columns=["age", "who"]), r"none for 'who'.*ask the owner"),
    (lambda t: fit(BoostingRegressor, t, "who"), r"ranges=\{'who'"),
    (lambda t: fit(BoostingRegressor, t, t["pay"] * 2), r"ranges=\{'y'"),
    (lambda t: fit(BoostingRegressor, t, "pay", ranges={"pay": (0, 1e30)}), "too wide"),
    (lambda t: sick(t, ranges={"age": (0, 1e300)}), "too wide"),
    (lambda t: sick(t, sample_weight=t["pay"] * 2), r"ranges=\{'sample_weight'"),
    (lambda t: sick(t, ranges={"agee": (0, 1)}), "did you mean 'age'"),
    (lambda t: sick(t, categories={"age": [10, 30]}), "thresholds"),
    (lambda t: sick(t, categories={"job": ["actor"]}), "no category 'actor'"),
    (lambda t: sick(t, settings={"subsample": 0.5}), "subsample"),
    (lambda t: sick(t, settings={"learning_rate": 2}), "at most 1"),
    (lambda t: sick(t, rounds=1001), "at most 1,000"),
    (lambda t: sick(t, eval_set=(t, t["sick"])), "eval_set"),
    (lambda t: sick(t, privacy=gb.Privacy(1e5, 1e-6)), "epsilon"),
    (lambda t: matrix(t[["age", "who"]], t), "range for the matrix"),
    (lambda t: matrix(t["age"][:, None] * np.ones(501), t), "at most 500 columns"),
    (lambda t: matrix(t.features(["age"]), t, ranges=(-3, 3)), MIXES),
    (lambda t: fit(BoostingClassifier, t, t["age"] > t["age"].mean()), MIXES),
    (lambda t: sick(t, sample_weight=t["age"] > t["age"].mean()), MIXES),
    (lambda t: sick(t[t["age"] > t["age"].mean()]), MIXES),
    (lambda t: sick(t.sort_values("age")), MIXES),
]


@pytest.mark.parametrize(("call", "message"), REFUSALS)
def test_a_refusal_spends_nothing(table, call, message):
    before = table.budget
    with pytest.raises(gb.Error, match=message):
        call(table)
    assert table.budget == before


def test_categories_that_were_not_declared(lend, sealed, predict):
    frame = FRAME[["job", "grade", "coin"]].assign(hidden=FRAME["grade"])
    table = lend[1](sealed[0].seal(frame, publish=["job", "grade"]))
    before = table.budget
    for label, column, message in [
        ("coin", "hidden", "names of 'hidden' are secret"),
        ("hidden", "coin", "names of 'hidden' are secret"),
        ("coin", "job", r"taken from its cells.*categories="),
        ("grade", "coin", r"taken from its cells.*n_classes="),
    ]:
        with pytest.raises(gb.TableError, match=message):
            fit(BoostingClassifier, table, label, [column])
    assert table.budget == before
    listed = {"settings": {"n_classes": JOBS[:2]}, "categories": {"grade": GRADES[:2]}}
    model = fit(BoostingClassifier, table[table["job"] != "welder"], "job", ["grade"], 1, **listed)
    assert list(model.classes_) == JOBS[:2]


@pytest.mark.parametrize("is_ordered", [False, True])
def test_smoothing_keeps_a_clear_step_and_drops_noise(is_ordered):
    noise, hessians = np.random.default_rng(0).normal(size=(2, 20, 1)), np.full((2, 20, 1), 100.0)
    true = np.where(np.arange(20) < 10, -1.0, 1.0)[:, None]

    def steps(residuals, deviation):
        found = NoisyHistogram(residuals + deviation * noise, hessians, deviation, deviation / 3)
        return smoothed_steps(found, is_ordered, 0)

    assert abs(steps(true * hessians, 0.1) - true).max() < 0.01
    assert steps(0, 50).std() < 0.2 * (50 * noise / hessians).std()


def test_the_guide_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guide = (ROOT / "docs/trees-private.md").read_text()
    exec("".join(re.findall(r"```python\n(.*?)```", guide, re.DOTALL)), names := {})
    # It is about 0.88, and always to say no gives 0.68.
    assert names["accuracy"].iloc[0, 0] > 0.8
