"""The statistics of a whole table and of a column, against pandas."""

import numpy as np
import pandas as pd
import pytest
from summarised import assert_same_summary, wards
from support import Owner
from tables import opened, sealed

import glovebox as gb
from glovebox.core.secret import node_of

WHOLE = wards()
FRAME = WHOLE[WHOLE.age > 20]
NUMBERS = ["age", "kg", "sick", "row"]


@pytest.fixture(scope="module")
def whole(box, tmp_path_factory):
    owner = Owner(tmp_path_factory.mktemp("summaries"))
    return box.load(sealed(owner, WHOLE), key=owner.key)


@pytest.fixture(scope="module")
def table(whole):
    return whole[whole["age"] > 20]


@pytest.mark.parametrize(
    ("how", "names"),
    [
        ("sum", [*NUMBERS, "big", "stay"]),
        ("var", NUMBERS),
        *[(how, [*NUMBERS, "seen", "stay"]) for how in ("mean", "median", "std")],
        *[(how, [*NUMBERS, "seen", "bed", "who"]) for how in ("min", "max", "nunique")],
    ],
)
def test_a_statistic_is_one_row(box, table, how, names):
    found = box.decrypt(getattr(table.loc[:, names], how)())
    expected = {name: [getattr(FRAME[name].dropna(), how)()] for name in names}
    assert_same_summary(found, pd.DataFrame(expected, [how]))


def test_agg(box, whole, table):
    hows = ["min", "count", "mean"]
    found = table.loc[:, ["age", "kg"]].agg(hows)
    assert_same_summary(box.decrypt(found), FRAME[["age", "kg"]].agg(hows))
    found = box.decrypt(whole.agg({"big": "max", "seen": "count"}))
    assert found.iloc[0].tolist() == [WHOLE.big.max(), WHOLE.seen.count()]


def test_describe(box, table):
    found = table.describe([0.9, 0.025, 0.5], include="number")
    expected = FRAME.drop(columns="stay").describe([0.9, 0.025, 0.5], include="number")
    assert_same_summary(box.decrypt(found).drop(columns="big"), expected.drop(columns="big"), 1e-6)
    assert_same_summary(box.decrypt(table["kg"].describe()), FRAME.kg.describe())
    assert_same_summary(box.decrypt(table["kg"].describe([])), FRAME.kg.describe([]))


def test_describe_keeps_dates_and_has_no_count_for_them(box, table):
    expected = FRAME[["seen", "kg"]].describe()
    expected["seen"] = pd.to_datetime(expected.seen.mask(expected.index == "count"))
    found = table.loc[:, ["seen", "kg"]].describe()
    assert_same_summary(box.decrypt(found), expected)


def test_describe_of_labels(box, table):
    names = ["who", "ward", "sick"]
    expected = FRAME[names].describe().drop("top").astype(int)
    assert_same_summary(box.decrypt(table.loc[:, names].describe()), expected)


@pytest.mark.parametrize("how", ["linear", "lower", "higher", "midpoint", "nearest"])
def test_quantiles(box, table, how):
    names, q = ["age", "kg", "seen"], [0, 0.1, 0.5, 0.75, 1]
    found = table.loc[:, names].quantile(q, interpolation=how)
    assert_same_summary(box.decrypt(found), FRAME[names].quantile(q, interpolation=how))


def test_spellings_of_quantile(box, table):
    assert_same_summary(box.decrypt(table.quantile("kg", 0.3)), FRAME[["kg"]].quantile([0.3]))
    found = table.loc[:, ["kg", "ward"]].quantile(q=0.3, numeric_only=True)
    assert_same_summary(box.decrypt(found), FRAME[["kg"]].quantile([0.3]))
    kg = table["kg"]
    found = box.decrypt([kg.median(), kg.quantile(0.3), kg.nunique(), kg.corr(table["age"])])
    kg = FRAME.kg
    np.testing.assert_allclose(
        found, [kg.median(), kg.quantile(0.3), kg.nunique(), kg.corr(FRAME.age)]
    )


def test_no_kept_row_gives_gaps(box, whole):
    none, names = whole[whole["age"] < 0], ["age", "kg"]
    empty = WHOLE[names][:0]
    assert_same_summary(box.decrypt(none.loc[:, names].describe()), empty.describe())
    assert_same_summary(box.decrypt(none.loc[:, names].corr()), empty.corr())
    assert box.decrypt(none["who"].value_counts()).empty


@pytest.mark.parametrize("name", ["ward", "who", "kg", "sick"])
@pytest.mark.parametrize(
    "options", [{}, {"normalize": True, "ascending": True, "dropna": False}], ids=str
)
def test_value_counts(box, table, name, options):
    # Values with equal counts are in their own order.
    expected = FRAME[name].value_counts(**options).sort_index()
    expected = expected.sort_values(ascending=bool(options), kind="stable")
    assert_same_summary(box.decrypt(table[name].value_counts(**options)), expected)


def test_value_counts_of_several_columns(box, table):
    found = box.decrypt(table.value_counts(["ward", "sick"], sort=False))
    assert_same_summary(found, FRAME.value_counts(["ward", "sick"]).sort_index())


def test_each_pair_has_its_own_rows(owner, box):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(2, 40))
    rows = np.arange(40)
    frame = pd.DataFrame(
        {
            "outlier": np.where(rows == 0, 1e15, x),
            "gappy": np.where(rows < 9, np.nan, x + y),
            "infinite": np.where(rows % 7 == 0, np.inf, y),
            "flat": np.where(rows < 9, y, 0.1),
            "rare": np.where(rows == 1, 1, np.nan),
        }
    )
    table = box.load(owner.seal(frame), key=owner.key)
    for options in {}, {"min_periods": 32}:
        assert_same_summary(box.decrypt(table.corr(**options)), frame.corr(**options))
    assert_same_summary(box.decrypt(table.cov()), frame.cov())


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda t: t.mean(), gb.TableError, "'who' holds ids.*numeric_only"),
        (lambda t: t.corr(), gb.TableError, "'who' is not a column of numbers"),
        (lambda t: t.corr("spearman"), gb.UnsupportedError, "pearson"),
        (lambda t: t.sum(1), gb.UnsupportedError, "axis="),
        (lambda t: t.describe(include="all"), gb.UnsupportedError, "value_counts"),
        (lambda t: t.quantile("kg", t["kg"].mean()), gb.TableError, "plain number"),
        (lambda t: t.loc[:, ["seen"]].agg(["min", "count"]), gb.TableError, "different kinds"),
        (lambda t: t.loc[:, ["ward"]].mean(numeric_only=True), gb.TableError, "no column of"),
        (lambda t: t["kg"].value_counts(bins=3), gb.UnsupportedError, "gb.cut"),
        (lambda t: t[["age", "kg"]].median(), gb.ShapeError, "one column"),
    ],
)
def test_refusals(table, call, error, text):
    with pytest.raises(error, match=text):
        call(table)


def test_a_streamed_table_under_the_default_grant(cramped, small):
    frame = wards(14_000)
    table, names = cramped.load(small, sealed(cramped.owner, frame)), ["kg", "level"]
    assert node_of(table["kg"]).streamed
    kept, frame = table[table["age"] > 20].loc[:, names], frame[frame.age > 20][names]
    for how in "describe", "corr":
        found = opened(cramped.owner, small, getattr(kept, how)())
        found = found.set_index(found.columns[0]).rename_axis(None)
        assert_same_summary(found, getattr(frame, how)(), 1e-4)
