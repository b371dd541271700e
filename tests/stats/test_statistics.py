"""Private statistics against pandas, on a real enclave.

A figure may be 4 half-widths from the truth, which is 7.8 deviations: a chance of 1e-14 each.
"""

import numpy as np
import pandas as pd
import pytest
from declared_table import JOBS, ROWS, as_measured, field, seal_declared, staff
from support import Owner

import glovebox as gb
from glovebox.stats import spending

SHARP = gb.Privacy(30, 1e-6)
ONE = gb.Privacy(1, 1e-6)
FRAME = as_measured(staff())


@pytest.fixture(scope="module")
def table(box, tmp_path_factory):
    owner = Owner(tmp_path_factory.mktemp("statistics"))
    return box.load(seal_declared(owner, staff()), key=owner.key)


@pytest.fixture(autouse=True)
def _no_row_is_clipped(box, monkeypatch):
    """Every call uses all its budget, and no row's vector is longer than the norm."""
    shares, measure = [], spending.PrivateCall.measure

    def checked(call, sums, share):
        squares = 0
        for values, keys, size in sums:
            own = (values.astype(float) ** 2).reshape(len(values), -1).sum(1)
            squares += own if keys is None else gb.where((keys >= 0) & (keys < size), own, 0)
        assert box.decrypt(squares.max()) <= 1 + 1e-6
        shares.append(share)
        return measure(call, sums, share)

    monkeypatch.setattr(spending.PrivateCall, "measure", checked)
    yield
    assert sum(shares) == pytest.approx(round(sum(shares)), abs=1e-6)


def assert_near(found, name, expected, most):
    """`most` bounds the half-width, so that a wide interval cannot pass."""
    value, low, high = (found[name + end].to_numpy(float) for end in ("", "_low", "_high"))
    expected = np.asarray(expected, float)
    known, margin = ~np.isnan(expected), np.maximum(value - low, high - value)
    assert np.all((low <= value) & (value <= high) & (margin <= most), where=known), margin
    assert np.all(abs(value - expected) <= 4 * margin + 1e-9, where=known)


def assert_quantiles(found, name, values, qs, ranks=30):
    """The whole interval is within so many rows of each quantile: over 10 deviations."""
    values = pd.Series(values).dropna()
    qs, slack = np.array(qs), ranks / len(values)
    least, most = values.quantile(qs - slack).to_numpy(), values.quantile(qs + slack).to_numpy()
    for end in "", "_low", "_high":
        ends = found[name + end].to_numpy()
        assert np.all((least - 0.01 <= ends) & (ends <= most + 0.01))


@pytest.mark.parametrize("filtered", [False, True])
def test_describe(table, filtered):
    names = ["age", "pay", "kg"]
    rows, frame = (table[table["sick"]], FRAME[FRAME["sick"]]) if filtered else (table, FRAME)
    found = rows.drop(columns=["day", "row"]).describe(privacy=SHARP)
    assert list(found.index) == ["count", "mean", "std", "25%", "50%", "75%"]
    assert list(found) == [name + end for name in names for end in ("", "_low", "_high")]
    for name in names:
        assert_near(found[:3], name, frame[name].describe()[:3], [3, 0.3, 0.8])
        assert_quantiles(found[3:], name, frame[name], [0.25, 0.5, 0.75], ranks=100)


def test_a_public_count_is_exact_and_takes_no_budget(table):
    assert table.count(privacy=ONE).loc["count"].tolist() == [ROWS] * 3
    alone = table["age"].mean(privacy=ONE, dry_run=True)
    both = table.loc[:, ["age"]].agg(["count", "mean"], privacy=ONE, dry_run=True)
    assert both["age_error"].tolist() == [0, alone.loc["mean", "age_error"]]
    # The analytic Gaussian mechanism has a deviation of 4.225 here.
    assert both.loc["mean", "age_error"] == pytest.approx(1.96 * 4.225 * 50 / ROWS, rel=0.01)


def test_statistics_of_whole_tables_and_columns(table):
    old, frame = table[table["age"] > 40], FRAME[FRAME["age"] > 40]
    assert_near(old.count(privacy=SHARP), "count", [len(frame)], 0.3)
    assert_near(old["job"].count(privacy=SHARP), "job", [staff()["job"][frame.index].count()], 0.3)
    for how, most in {"sum": 80, "mean": 0.03, "std": 0.1, "var": 8}.items():
        assert_near(getattr(old["pay"], how)(privacy=SHARP), "pay", [frame["pay"].agg(how)], most)
    found = old.agg({"kg": "mean", "sick": "sum"}, privacy=SHARP)
    assert_near(found, "kg", [frame["kg"].mean()], 0.03)
    assert_near(found, "sick", [frame["sick"].sum()], 1)
    assert_quantiles(old["kg"].median(privacy=SHARP), "kg", frame["kg"], [0.5])


def test_derived_columns_take_their_ranges_from_the_call(table):
    table = table.assign(excess=table["kg"] - table["age"], wild=1 / (table["age"] - 30))
    ranges = {"excess": (-20, 20), "wild": (-1, 3)}
    found = table.loc[:, list(ranges)].sum(privacy=SHARP, ranges=ranges)
    assert_near(found, "excess", [(FRAME["kg"] - FRAME["age"]).clip(-20, 20).sum()], 20)
    assert_near(found, "wild", [(1 / (FRAME["age"] - 30)).clip(-1, 3).sum()], 3)
    found = table["age"].mean(privacy=SHARP, ranges=(30, 40))
    assert_near(found, "age", [FRAME["age"].clip(30, 40).mean()], 0.001)


def test_a_column_has_the_name_that_its_table_gave_it(table):
    named = table.assign(months=table["age"] * 12).rename(columns={"kg": "mass"})
    with pytest.raises(gb.TableError, match="none for 'months'"):
        named["months"].mean(privacy=ONE)
    for name in "months", "mass":
        found = named[named["sick"]][name].mean(privacy=ONE, ranges={name: (0, 1200)})
        assert list(found) == [name, f"{name}_low", f"{name}_high"]


def test_ids_cannot_be_counted(box, owner):
    people = box.load(owner.seal({"who": ["a", "b"]}, id=["who"]), key=owner.key)
    with pytest.raises(gb.TableError, match="cannot count or group by them"):
        people["who"].value_counts(privacy=ONE)


def test_a_split_counts_its_own_rows(box, table):
    part, _ = table.split(0.25, seed=0)
    frame = FRAME.iloc[box.decrypt(part["row"])]
    found = part.groupby("sick").agg(n=("pay", "size"), pay=("pay", "mean"), privacy=SHARP)
    assert_near(found, "n", frame.groupby("sick").size(), 1)
    assert_near(found, "pay", frame.groupby("sick")["pay"].mean(), 0.5)


def test_value_counts(table):
    expected = FRAME["job"].value_counts()
    found = table.value_counts("job", privacy=SHARP)
    assert (list(found.index), found.index.name) == (JOBS, "job")
    assert_near(found, "count", expected, 0.5)
    found = table["job"].value_counts(normalize=True, ascending=True, privacy=SHARP)
    assert_near(found, "proportion", expected[::-1] / expected.sum(), 0.001)
    found = table.value_counts("job", dropna=False, sort=False, privacy=SHARP)
    assert pd.isna(found.index[-1])
    assert_near(found, "count", [*expected, FRAME["job"].isna().sum()], 0.5)
    found = table["job"].value_counts(sort=False, privacy=SHARP, categories=["welder", "nurse"])
    assert_near(found, "count", expected[["welder", "nurse"]], 0.5)


def test_numbers_as_keys(table):
    found = table.value_counts("age", sort=False, privacy=SHARP, ranges={"age": (20, 50)})
    assert list(found.index) == list(range(20, 51))
    assert_near(found, "count", FRAME["age"].value_counts()[found.index], 0.5)
    found = table.value_counts("age", sort=False, privacy=SHARP, categories={"age": [40, 30]})
    assert_near(found, "count", FRAME["age"].value_counts()[[40, 30]], 0.5)
    found = table.groupby(table["day"].dt.month).size(privacy=SHARP)
    assert_near(found, "size", FRAME.groupby(FRAME["day"].dt.month).size(), 0.5)


def test_histogram(table):
    found = table.histogram("age", privacy=SHARP)
    assert found.index.equals(pd.interval_range(0.0, 100.0, 10, closed="left"))
    assert_near(found, "count", np.histogram(FRAME["age"], 10, (0, 100))[0], 0.5)
    found = table[table["sick"]].histogram("pay", bins=25, privacy=SHARP)
    assert_near(found, "count", np.histogram(FRAME["pay"][FRAME["sick"]], 25, (0, 200))[0], 0.5)
    for edges in [10, 500, 3000], [100, 200, np.inf]:
        found = table.histogram("row", bins=edges, privacy=SHARP)
        assert_near(found, "count", np.histogram(FRAME["row"], edges)[0], 0.5)


def test_a_histogram_of_several_columns(table):
    found = table.histogram(["job", "sick", "age"], bins={"age": 4}, privacy=SHARP)
    assert_near(found.loc["job"], "count", FRAME["job"].value_counts()[JOBS], 1)
    assert_near(found.loc["sick"], "count", FRAME["sick"].value_counts().sort_index(), 1)
    assert_near(found.loc["age"], "count", np.histogram(FRAME["age"], 4, (0, 100))[0], 1)


def test_statistics_and_value_counts_in_one_call(table):
    asked = {"job": "value_counts", "pay": "mean", "sick": "value_counts", "age": "median"}
    found = table[table["age"] > 25].agg(asked, privacy=SHARP)
    frame = FRAME[FRAME["age"] > 25]
    assert list(found.index.unique("column")) == list(asked)
    assert list(found.columns) == ["value", "value_low", "value_high"]
    assert_near(found.loc["job"], "value", frame["job"].value_counts()[JOBS], 2)
    assert_near(found.loc["sick"], "value", frame["sick"].value_counts().sort_index(), 2)
    assert_near(found.loc["pay"], "value", [frame["pay"].mean()], 1)
    assert abs(found.loc[("age", "median"), "value"] - frame["age"].median()) <= 2


def test_value_counts_beside_statistics_take_half_the_budget(table):
    def error(asked, column):
        found = table.agg(asked, privacy=gb.Privacy(1, 1e-6), dry_run=True)
        return found.loc[column, "value_error"].to_numpy()

    counts = {"job": "value_counts", "sick": "value_counts"}
    alone = table.agg({"age": "sum"}, privacy=gb.Privacy(1, 1e-6), dry_run=True)["age_error"]
    np.testing.assert_allclose(error(counts | {"age": "sum"}, "age"), 2**0.5 * alone)
    np.testing.assert_allclose(error(counts | {"age": "sum"}, "job"), 2**0.5 * error(counts, "job"))


def test_quantiles(table):
    qs = [0.9, 0.1, 0.5]
    found = table.quantile(["kg", "age"], qs, privacy=SHARP)
    assert list(found.index) == qs
    for name in "kg", "age":
        assert_quantiles(found, name, FRAME[name], qs, ranks=70)
    assert (found["age"] % 1 == 0).all()
    found = table[table["sick"]]["pay"].quantile(0.3, privacy=SHARP)
    assert_quantiles(found, "pay", FRAME["pay"][FRAME["sick"]], [0.3])


def test_a_value_that_many_rows_share_is_found_exactly(table):
    table = table.assign(price=gb.where(table["age"] < 60, 19.99, table["pay"] + 20))
    found = table.quantile("price", 0.5, privacy=SHARP, ranges={"price": (0, 500)}).loc[0.5]
    assert found["price"] == 19.99
    assert 19.98 < found["price_low"] <= 19.99 < found["price_high"] < 20


def test_groups(table):
    wanted = {how: ("pay", how) for how in ("size", "count", "sum", "mean", "std")}
    rows, frame = table[table["age"] > 25], FRAME[FRAME["age"] > 25]
    found = rows.groupby(["job", "sick"]).agg(**wanted, privacy=SHARP)
    expected = frame.groupby(["job", "sick"], observed=False).agg(**wanted)
    assert list(found.index) == list(expected.index)
    assert found.index.names == ["job", "sick"]
    for name, most in zip(wanted, [2, 2, 200, 2, 4], strict=True):
        assert_near(found, name, expected[name], most)


def test_the_shortcuts_of_groups_with_a_binned_key(table):
    edges = [0, 30, 50, 100]
    groups = table.groupby(gb.cut(table["age"], edges))[["kg", "sick"]]
    expected = FRAME.groupby(pd.cut(FRAME["age"], edges))[["kg", "sick"]]
    for how, most in {"count": 1, "sum": 120, "mean": 0.1}.items():
        found = getattr(groups, how)(privacy=SHARP)
        assert list(found.index) == ["(0, 30]", "(30, 50]", "(50, 100]"]
        for name in "kg", "sick":
            assert_near(found, name, expected.agg(how)[name], most)
    found = table.groupby("sick", as_index=False)["age"].agg(["mean"], privacy=SHARP)
    assert list(found) == ["sick", "mean", "mean_low", "mean_high"]


def test_a_key_may_have_the_name_of_a_measured_column(table):
    found = table.groupby(table["job"].fillna("clerk")).agg(n=("job", "count"), privacy=SHARP)
    known = staff()["job"].value_counts()
    assert_near(found, "n", known.reindex(found.index, fill_value=0), 0.5)


def test_times(table):
    day, days = pd.Timedelta(days=1), FRAME["day"]
    found = table["day"].describe(privacy=SHARP)["day"]
    assert found["count"] == pytest.approx(days.count(), abs=5)
    assert abs(found["mean"] - days.mean()) < day
    assert abs(found["std"] - days.std()) < 2 * day
    assert abs(found["50%"] - days.median()) < 10 * day
    assert found["50%"] == found["50%"].normalize()
    edges = ["2020-01-01", "2021-01-01", "2022-01-01"]
    found = table.histogram("day", bins=edges, privacy=SHARP)
    assert found.index[1].left == pd.Timestamp("2021-01-01")
    assert_near(found, "count", days.dt.year.value_counts().sort_index(), 0.5)
    assert table["day"].mean(privacy=ONE, dry_run=True).loc["mean", "day_error"] < 2 * day


def test_a_range_of_one_value(box, owner):
    fields = [field("x", "number", bounds=(5, 5))]
    table = box.load(seal_declared(owner, {"x": np.full(500, 5.0)}, fields), key=owner.key)
    found = table.describe(privacy=SHARP)
    assert found["x"][1:].tolist() == [5, 0, 5, 5, 5]


def test_intervals_and_predictions_hold_over_many_groups(box, owner):
    """95% of 4,000 has a deviation of 0.35%, and 2.1% is 6 of those: a chance below 2e-8 each."""
    groups, each = 4000, 20
    x = np.repeat(np.arange(each) + 0.5, groups) / 2
    frame = pd.DataFrame({"key": np.arange(len(x)) % groups, "x": x})
    fields = [field("key", "integer", True, (0, groups - 1)), field("x", "number", bounds=(0, 10))]
    table = box.load(seal_declared(owner, frame, fields), key=owner.key)
    wanted = {how: ("x", how) for how in ("count", "sum", "mean", "std")}
    found = table.groupby("key").agg(**wanted, privacy=gb.Privacy(100, 1e-6))
    errors = table.groupby("key").agg(**wanted, privacy=gb.Privacy(100, 1e-6), dry_run=True)
    for name, true in frame.groupby("key").agg(**wanted).items():
        held = (found[f"{name}_low"] <= true) & (true <= found[f"{name}_high"])
        assert held.mean() == pytest.approx(0.95, abs=0.021)
        within = abs(found[name] - true) <= errors[f"{name}_error"]
        assert within.mean() == pytest.approx(1 if name == "std" else 0.95, abs=0.021)
    # That of `std` is for the worst values. Then some 2% of the groups exceed it, on one side.
    crowded = table.assign(x=table["x"] * 0 + 10).groupby("key")
    asked = {"std": ("x", "std"), "privacy": gb.Privacy(100, 1e-6), "ranges": {"x": (0, 10)}}
    found, errors = (crowded.agg(**asked, dry_run=dry) for dry in (False, True))
    assert 0.003 < np.mean(found["std"] > errors["std_error"]) < 0.05  # Over 7 deviations.


def test_results_plot(table):
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots(2)
    found = table.histogram("age", privacy=ONE)
    bars = found.plot.bar(y="count", ax=axes[0]).patches
    assert [bar.get_height() for bar in bars] == [*found["count"]]
    assert len(found.plot(ax=axes[1]).lines) == 3
