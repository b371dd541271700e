"""What private statistics spend under a real grant, and what they refuse before they spend."""

import numpy as np
import pytest
from declared_table import FIELDS, ROWS, as_measured, field, seal_declared, staff
from pool_stand_in import ThreadPool, grant_to
from support import Owner

import glovebox as gb

P = gb.Privacy(0.5, 1e-7)


@pytest.fixture(scope="module")
def lend(served, tmp_path_factory):
    owner = Owner(tmp_path_factory.mktemp("spending"))
    with served.connect() as box:

        def lend(frame, fields=FIELDS, seal=None, **policy):
            declared = seal is None
            sealed = seal_declared(owner, frame, fields) if declared else owner.seal(frame, **seal)
            grant = owner.grant(sealed, served, epsilon=64, delta=1e-5, **policy)
            return box.load(sealed, grant=grant)

        yield lend


@pytest.fixture(scope="module")
def table(lend):
    return lend(staff())


CALLS = {
    "describe": lambda t, **o: t.drop(columns="row").describe(**o),
    "value_counts": lambda t, **o: t[t["job"] != "clerk"].value_counts("sick", sort=False, **o),
    "histogram": lambda t, **o: t.histogram(["age", "job"], **o),
    "quantile": lambda t, **o: t.quantile("pay", [0.2, 0.8], **o),
    "groupby": lambda t, **o: t.groupby("job").agg(n=("kg", "count"), kg=("kg", "mean"), **o),
}


def test_a_histogram_divides_its_budget_for_the_least_squared_error(table):
    """Alone, each column has a sum of squared errors. At best, the square roots of those add up."""

    def root(bins):
        errors = table.histogram(list(bins), bins=bins, privacy=P, dry_run=True)
        return np.linalg.norm(errors["count_error"])

    apart = root({"age": 2}) + root({"pay": 60})
    assert root({"age": 2, "pay": 60}) == pytest.approx(apart, rel=1e-3)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_call_is_debited_once_and_a_dry_run_never(table, call):
    before = table.budget
    errors = call(table, privacy=P, dry_run=True)
    assert table.budget == before
    found = call(table, privacy=P)
    assert table.budget.epsilon == before.epsilon - P.epsilon
    assert table.budget.delta == pytest.approx(before.delta - P.delta)
    assert errors.index.equals(found.index)
    assert list(errors) == [f"{name}_error" for name in list(found)[::3]]


@pytest.mark.parametrize("call", ["value_counts", "histogram"])
def test_the_predicted_error_of_a_count_is_its_margin(table, call):
    errors, found = (CALLS[call](table, privacy=P, dry_run=dry) for dry in (True, False))
    margins = found["count_high"] - found["count"]
    np.testing.assert_allclose(errors["count_error"], margins, rtol=1e-3)


@pytest.mark.parametrize("how", ["std", "var"])
def test_the_predicted_error_of_a_spread_holds_where_values_crowd(table, how):
    """Ages lie within the first hundredth of this range."""
    ask = getattr(table["age"], how)
    error = ask(privacy=P, ranges=(0, 10_000), dry_run=True).loc[how, "age_error"]
    found = ask(privacy=P, ranges=(0, 10_000)).loc[how]
    power = 2 if how == "std" else 1
    # The variance's interval spans from half a margin to two, wherever its noise falls.
    width = found["age_high"] ** power - found["age_low"] ** power
    assert 0.45 < width / error**power < 2.1


def test_a_quantile_finds_a_tie_at_the_top_of_the_range(table):
    """Most values are clipped to the top. No other bin is within 50 deviations of the median."""
    found = table["kg"].median(privacy=gb.Privacy(8, 1e-7), ranges=(0, 31.3))
    assert found["kg"].item() == 31.3


def test_statistics_and_synthetic_rows_on_a_pool(owner):
    frame, sharp = staff(), gb.Privacy(30, 1e-6)
    sealed = seal_declared(owner, frame)
    with ThreadPool(2) as pool:
        table = pool.load(sealed, grant=grant_to(pool, owner, sealed, epsilon=128, delta=1e-5))
        before = table.budget.epsilon
        count = table[table["sick"]].count(privacy=sharp)["count"].item()
        fake = table.loc[:, ["sick", "job"]].synthesize(privacy=sharp)
        assert table.budget.epsilon == before - 60
    assert count == pytest.approx(frame["sick"].sum(), abs=2)  # Over 8 deviations.
    assert fake["sick"].mean() == pytest.approx(frame["sick"].mean(), abs=0.05)  # Over 6.


REFUSED = [
    (lambda t: t.value_counts("pay", privacy=P, ranges={"pay": (0, 1)}), r"\[False, True\]"),
    (lambda t: t.describe(privacy=P), "none for 'row'.*ask the owner"),
    (lambda t: (t["age"] * 2).mean(privacy=P), "none for 'value'"),
    (lambda t: t.histogram("row", privacy=P), "none for 'row'"),
    (lambda t: t["age"].mean(privacy=P, ranges=(5, 1)), "must be finite"),
    (lambda t: t.quantile("age", privacy=P, ranges={"agee": (0, 1)}), "did you mean 'age'"),
    (lambda t: t.quantile("age", privacy=P, ranges=(0, 1)), "a dict by column"),
    (lambda t: t.value_counts("pay", privacy=P), "possible values of 'pay'.*gb.cut"),
    (lambda t: t.value_counts("row", privacy=P), "possible values of 'row'"),
    (lambda t: t["row"].value_counts(privacy=P, ranges=(0, 1e6)), "1 to 65,536 whole numbers"),
    (lambda t: t["job"].value_counts(privacy=P, categories=["nurs"]), "no category 'nurs'"),
    (lambda t: t["age"].value_counts(privacy=P, categories=[1, 1.0]), "twice"),
    (lambda t: t["age"].value_counts(privacy=P, categories=["a"]), "must be numbers"),
    (lambda t: t.value_counts(["age", "row"], privacy=P, ranges={"row": (0, 999)}), "101,000"),
    (lambda t: t["job"].describe(privacy=P), "use value_counts"),
    (lambda t: t.mean(privacy=P), "'job' has no mean"),
    (lambda t: t["day"].sum(privacy=P), "'day' has no sum"),
    (lambda t: t["age"].max(privacy=P), "no private max: one row decides"),
    (lambda t: t.quantile("age", 0, privacy=P), "no private min"),
    (lambda t: t.groupby("job")["age"].nunique(privacy=P), "no private nunique"),
    (lambda t: t.groupby("job")["age"].median(privacy=P), "no private quantiles by group"),
    (lambda t: t.groupby("job")["age"].quantile(privacy=P), "does not take privacy="),
    (lambda t: t.groupby("job").describe(privacy=P), "Use agg"),
    (lambda t: t.groupby("job")["age"].sum(min_count=1, privacy=P), "min_count"),
    (lambda t: t.groupby("job", observed=True).size(privacy=P), "observed=True"),
    (lambda t: t.groupby(gb.cut(t["age"], 3)).size(privacy=P), "one row at a time"),
    (lambda t: t[t["age"] > t["age"].mean()].count(privacy=P), "one row at a time"),
    (lambda t: t.sort_values("age")["age"].mean(privacy=P, ranges=(0, 9)), "a sort"),
    (lambda t: t.assign(age_low=t["age"]).quantile(["age", "age_low"], privacy=P), "two columns"),
    (lambda t: t.corr(privacy=P), "does not take privacy="),
    (lambda t: t["job"].nunique(privacy=P), "does not take privacy="),
    (lambda t: t.histogram("age"), "needs privacy="),
    (lambda t: t.histogram("age", 0, privacy=P), "1 to 1,000 bins"),
    (lambda t: t.histogram("age", [3, 2], privacy=P), "must rise"),
    (lambda t: t.histogram("job", 3, privacy=P, range=(0, 1)), "not take range=.*ranges="),
    (lambda t: t.describe(privacy=0.5), "gb.Privacy"),
    (lambda t: t.describe(dry_run=True), "only with privacy="),
    (lambda t: t["age"].mean(privacy=gb.Privacy(100, 1e-7)), "epsilon"),
]


@pytest.mark.parametrize(("call", "message"), REFUSED)
def test_a_refusal_spends_nothing(table, call, message):
    before = table.budget
    with pytest.raises(gb.Error, match=message):
        call(table)
    assert table.budget == before


def test_categories_from_the_cells_are_refused(lend):
    frame = staff()[["age", "job"]]
    secret = lend(frame, seal={})
    with pytest.raises(gb.TableError, match=r"names of 'job' are secret.*--schema"):
        secret.value_counts("job", privacy=P, categories={"job": ["nurse"]})
    with pytest.raises(gb.TableError, match="none for 'age'"):
        secret.describe(privacy=P)
    with pytest.raises(gb.PolicyError, match="--schema"):
        secret[secret["job"] == "nurse"].count(privacy=P)
    published = lend(frame, seal={"publish": ["job"]}).rename(columns={"job": "work"})
    with pytest.raises(gb.TableError, match=r"taken from its cells.*categories="):
        published.value_counts("work", privacy=P)
    assert secret.budget.epsilon == published.budget.epsilon == 64
    found = published["work"].value_counts(privacy=gb.Privacy(30, 1e-6), categories=["nurse"])
    assert found.loc["nurse", "count"] == pytest.approx((frame["job"] == "nurse").sum(), abs=2)


def test_with_a_person_as_the_unit_the_figures_are_of_the_capped_rows(lend, table):
    frame = {"who": np.arange(ROWS) % 500, "x": np.full(ROWS, 7.0)}
    fields = [field("who", "integer", True), field("x", "number", True, (0, 10))]
    visits = lend(frame, fields, person="who", max_rows=3)
    found = visits.loc[:, ["x"]].agg(["count", "mean"], privacy=gb.Privacy(30, 1e-6))["x"]
    assert found["count"] == pytest.approx(1500, abs=8)  # Over 8 deviations.
    assert found["mean"] == pytest.approx(7, abs=0.04)
    errors, found = (visits.count(privacy=P, dry_run=dry).loc["count"] for dry in (True, False))
    assert errors["count_error"] == pytest.approx(found["count_high"] - found["count"], rel=1e-3)
    # A row that is the unit has a third of the norm, and half of that about a public row count.
    by_row = table[table["sick"]].count(privacy=P, dry_run=True).loc["count", "count_error"]
    assert errors["count_error"] == pytest.approx(6 * by_row)


def test_a_streamed_table(cramped, small):
    frame = staff(120_000)
    sealed = seal_declared(cramped.owner, frame)
    assert sealed.stat().st_size > 4 << 20
    table, frame = cramped.load(small, sealed, epsilon=60, delta=1e-5), as_measured(frame)
    found = table[table["sick"]]["pay"].describe([0.5], privacy=gb.Privacy(30, 1e-6))["pay"]
    expected = frame["pay"][frame["sick"]].describe([0.5])[found.index]
    assert np.all(abs(found - expected) < [4, 0.02, 0.04, 0.2])
    found = table.groupby("job").size(privacy=gb.Privacy(30, 1e-6))["size"]
    np.testing.assert_allclose(found, frame.groupby("job", observed=False).size(), atol=2)


def test_without_privacy_the_keywords_are_names_of_results(box, owner):
    table = owner.lend({"sick": [True, False], "x": [1, 2]}, box)
    assert table.groupby("sick").agg(ranges=("x", "sum")).columns == ["sick", "ranges"]
    assert box.decrypt(table["x"].sum(privacy=None)) == 3
