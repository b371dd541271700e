"""Each operation is typed once, and run by pandas and by Glovebox."""

import datetime as dt
import re
import warnings

import numpy as np
import pandas as pd
import pytest
from support import ROOT, Owner
from tables import assert_same, opened, sealed, visits

import glovebox as gb
from glovebox.core.secret import node_of

FRAME = visits()
ODD = np.arange(len(FRAME)) % 2 == 1


def library(t):
    return pd if isinstance(t, pd.DataFrame) else gb


def adults(t):
    return t[t["age"] >= 18]


def by(t, *args, **options):
    return t.sort_values(*args, kind="stable", **options)


def fields(t):
    names = [
        "year",
        "quarter",
        "month",
        "day",
        "day_of_year",
        "day_of_week",
        "hour",
        "minute",
        "second",
    ]
    return t.assign(**{name: getattr(t["seen"].dt, name) for name in names})


CASES = {
    "a filter": adults,
    "chained filters": lambda t: adults(t).loc[lambda u: u["kg"] < 80][lambda u: ~u["sick"]],
    "a filter that keeps nothing": lambda t: t[t["age"] > 200],
    "a plain array": lambda t: t[ODD],
    "a plain list": lambda t: t.loc[ODD.tolist(), ["row", "who"]],
    "a nullable Series": lambda t: t[pd.Series(ODD, dtype="boolean").mask(FRAME["sick"])],
    "a name": lambda t: adults(t)[lambda u: (u["ward"] == "east") | (u["ward"] != "north")],
    "names in order": lambda t: adults(t)[lambda u: u["ward"].between("f", "south")],
    "between": lambda t: t.assign(
        **{w: t["kg"].between(70, 80, w) for w in ("both", "neither", "left", "right")},
        then=t["seen"].between("1980-01-01", pd.Timestamp("2001-02-03")),
    ),
    "isin": lambda t: adults(t).assign(
        numbers=lambda u: u["age"].isin([*range(20, 60), 2.5, 1e300, np.nan]),
        floats=lambda u: u["kg"].isin({75, 76.0, np.nan}),
        names=lambda u: u["ward"].isin(["east", "west"]),
        gaps=lambda u: u["ward"].isin(["north", np.nan]),
        ids=lambda u: u["who"].isin(FRAME["who"][:25]),
        times=lambda u: u["seen"].isin(FRAME["seen"][:25]),
        flags=lambda u: u["sick"].isin([True]),
        nothing=lambda u: u["age"].isin([]),
    ),
    "isin a column": lambda t: adults(t).assign(
        **{n: lambda u, n=n: u[n].isin(t[t["sick"]][n]) for n in ("who", "ward", "kg", "age")},
        mixed=lambda u: u["age"].isin(t["kg"]),
    ),
    "isna": lambda t: adults(t).isna(),
    "notna": lambda t: t[t["who"].notna() & t["ward"].notnull() & ~t["seen"].isna()].notna(),
    "dropna": lambda t: t.dropna(),
    "dropna of some": lambda t: adults(t).dropna(subset=["kg", "ward"], how="all"),
    "dropna by count": lambda t: t.dropna(thresh=6).dropna(subset="age"),
    "fillna": lambda t: t.fillna(
        {"kg": -1, "ward": "unknown", "who": "nobody at all, by a long name", "age": 0}
    ).fillna({"seen": pd.Timestamp("2020-02-29 12:00")}),
    "fillna by a known name": lambda t: t.assign(ward=t["ward"].fillna("east")),
    "fillna by Secrets": lambda t: adults(t).fillna({"kg": adults(t)["kg"].dropna().mean()}),
    "fillna by a summary": lambda t: t.fillna(t.median(numeric_only=True)),
    "fillna by a column": lambda t: t.fillna({"kg": adults(t)["age"]}).assign(
        kg2=t["kg"].fillna(t["age"]), ward=t["ward"].fillna(t.assign(x="x")["x"])
    ),
    "where and mask": lambda t: adults(t).assign(
        **{f"{n}2": lambda u, n=n: u[n].where(u["sick"]) for n in ("who", "seen", "ward", "age")},
        who=lambda u: u["who"].mask(u["sick"], "a name that is longer than any other id"),
        seen=lambda u: u["seen"].where(u["kg"] > 70, pd.Timestamp("2024-01-01")),
        ward=lambda u: u["ward"].where(u["ward"] != "east", "other"),
        age=lambda u: u["age"].mask(lambda x: x > 65, u["kg"]),
    ),
    "where with text": lambda t: adults(t).assign(
        band=lambda u: np.where(u["age"] > 50, "old", "young"),
        one=lambda u: np.where(u["sick"], "ill", u["ward"]),
        two=lambda u: np.where(u["sick"], u["ward"], "well"),
        gap=lambda u: np.where(u["sick"], None, "well"),
        both=lambda u: u["ward"].where(u["sick"], u["band"]),
    ),
    "round and abs": lambda t: t.assign(
        a=(t["kg"] / 7).round(2), b=t["age"].round(-1), c=t["age"].round(), d=(t["kg"] - 75).abs()
    ),
    "assign one output": lambda t: (
        adults(t)
        .assign(p=lambda u: np.asarray(u[["kg"]]) if library(u) is pd else u[["kg"]])
        .assign(error=lambda u: u["p"] - u["age"])
        .sort_values("p", kind="stable")
    ),
    "fillna by one value": lambda t: t.loc[:, ["kg", "age"]].fillna(0),
    "assign": lambda t: adults(t).assign(
        kg=lambda u: u["kg"] * 2,
        more=lambda u: u["kg"] + u["age"],
        most=lambda u: u["age"].max(),
        count=lambda u: u["kg"].count(),
        one=1,
        site="text",
        day=pd.Timestamp("2024-02-29 01:02:03"),
        gap=np.nan,
    ),
    "assign arrays": lambda t: t.assign(
        odd=ODD, **{f"{name}2": FRAME[name] for name in FRAME}, wait=FRAME["seen"].diff()
    ),
    "assign from a narrower filter": lambda t: t.assign(
        **{name: adults(t)[name] for name in ("who", "seen", "ward", "age", "kg")}
    ),
    "drop": lambda t: t.drop(columns="kg").drop(["age"], axis=1).drop(columns="x", errors="ignore"),
    "rename": lambda t: t.rename(columns={"kg": "age", "age": "kg", "x": "y"}).rename(
        str.upper, axis=1
    ),
    "choosing": lambda t: t.filter(regex="^[sw]").filter(like="e").filter(["seen"]),
    "a slice of names": lambda t: t.loc[t["sick"], "seen":"kg"].loc[:, "ward":],
    "dates": lambda t: fields(adults(t)),
    "differences of dates": lambda t: t.assign(
        days=(t["seen"] - pd.Timestamp("2000-01-01 06:00")).dt.days,
        seconds=(t["seen"] - pd.Timestamp("2000-01-01")).dt.total_seconds(),
        next=(t["seen"] + dt.timedelta(days=45)).dt.month,
    ),
    "cut": lambda t: t.assign(
        a=library(t).cut(t["age"], [10, 18, 65]),
        b=library(t).cut(t["kg"], [-np.inf, 70, 75.5, 80], right=False),
        c=library(t).cut(t["kg"], [70, 75, 80], labels=False, include_lowest=True),
        d=library(t).cut(
            t["age"], [0, 9, 9, 30, 60], labels=[*"xyx"], ordered=False, duplicates="drop"
        ),
    ),
    "equal bins": lambda t: adults(t).assign(
        a=lambda u: library(u).cut(u["kg"], 4, labels=False),
        b=lambda u: library(u).cut(u["age"], 3, labels=["c", "b", "a"], right=False),
        c=lambda u: library(u).cut(u["age"] * 0 + 7, 3, labels=False),
    ),
    "qcut": lambda t: adults(t).assign(
        a=lambda u: library(u).qcut(u["kg"], 4, labels=False),
        b=lambda u: library(u).qcut(u["row"], [0.1, 0.35, 0.9], labels=["low", "high"]),
        c=lambda u: library(u).qcut(u["row"], 7, labels=False),
    ),
    "sort by numbers": lambda t: by(adults(t), ["sick", "kg"], ascending=[False, True]),
    "sort with gaps first": lambda t: by(t, ["ward", "kg"], ascending=False, na_position="first"),
    "sort by a name": lambda t: by(t, "ward", ascending=False),
    "sort by an id": lambda t: by(t, ["who", "seen"]),
    "sort by bins": lambda t: by(t.assign(a=library(t).cut(t["age"], [5, 9, 10, 100])), "a"),
    "head": lambda t: by(t.head(40)[lambda u: u["sick"]], "age").head(7),
    "head of few": lambda t: t[t["row"] > 56].head(),
    "duplicates": lambda t: adults(t).drop_duplicates("who"),
    "last duplicates": lambda t: t.drop_duplicates(["ward", "sick"], keep="last"),
    "all duplicates": lambda t: adults(t).drop_duplicates(subset=["kg"], keep=False),
    "whole duplicates": lambda t: t.loc[:, ["ward", "sick"]].assign(again=lambda u: u.duplicated()),
}


@pytest.fixture(scope="module")
def holder(tmp_path_factory):
    return Owner(tmp_path_factory.mktemp("operations"))


@pytest.fixture(scope="module")
def path(holder):
    return sealed(holder, FRAME)


@pytest.fixture
def table(holder, path, box):
    return box.load(path, key=holder.key)


@pytest.mark.parametrize("case", CASES)
def test_the_owner_opens_what_pandas_gives(holder, path, served, remote, case):
    """Under the default grant, with secret names."""
    table = remote.load(path, grant=holder.grant(path, served))
    assert_same(opened(holder, remote, CASES[case](table)), CASES[case](FRAME))


@pytest.mark.parametrize(
    "case", ["a filter that keeps nothing", "assign arrays", "fillna", "cut", "sort by an id"]
)
def test_decrypt_gives_what_pandas_gives(table, box, case):
    assert_same(box.decrypt(CASES[case](table)), CASES[case](FRAME))


def test_a_streamed_table_gives_what_pandas_gives(cramped, small):
    def chain(t):
        t = adults(t).dropna(subset="who").fillna({"ward": "unknown", "kg": 70})
        t = t.assign(year=t["seen"].dt.year, band=library(t).qcut(t["row"], 3, labels=[*"abc"]))
        t = t.drop(columns=["seen", "age", "sick", "row"])
        return by(t[t["ward"].isin(["east", "unknown"])], ["kg", "ward"]).drop_duplicates("who")

    frame = visits(14_000)
    table = cramped.load(small, sealed(cramped.owner, frame))
    assert node_of(table["age"]).streamed
    assert_same(opened(cramped.owner, small, chain(table)), chain(frame))


def test_dates_are_exact_far_from_1970(owner, box):
    edges = [
        f"{year:04}-{day}" for year in (1, 1600, 1900, 2000, 2100) for day in ("03-01", "01-01")
    ]
    midnights = np.array(edges, "M8[s]").astype(np.int64)
    seconds = [
        *midnights,
        *(midnights - 1),
        *np.random.default_rng(0).integers(-(2**45), 2**45, 999),
    ]
    times = np.array([*seconds, *range(-86400 * 800, 86400 * 800, 86399)], "M8[s]")
    table = owner.lend({"row": np.arange(len(times))}, box).assign(seen=times)
    found = box.decrypt(fields(table).drop(columns="seen"))
    years, months, days, hours = (times.astype(f"M8[{unit}]") for unit in "YMDh")
    assert found["year"].tolist() == (years.astype(int) + 1970).tolist()
    assert found["month"].tolist() == ((months - years).astype(int) + 1).tolist()
    assert found["day"].tolist() == ((days - months).astype(int) + 1).tolist()
    assert found["day_of_year"].tolist() == ((days - years).astype(int) + 1).tolist()
    assert found["hour"].tolist() == (hours - days).astype(int).tolist()
    assert ((found["day_of_week"] < 5) == np.is_busday(days)).all()


def test_plain_times_become_columns_of_times(table, box):
    table = table.assign(day=dt.date(2024, 2, 29), clock=dt.time(9, 30), date=table["seen"].dt.date)
    assert [table.schema[n].temporal for n in ("day", "clock", "date")] == ["date", "time", "date"]
    found = box.decrypt(table.assign(minute=table["clock"].dt.minute))
    assert found.loc[0, ["day", "minute"]].tolist() == [pd.Timestamp("2024-02-29"), 30]
    assert_same(found[["date"]], FRAME["seen"].dt.normalize().to_frame("date"))


def test_one_value_fills_the_columns_of_its_kind(table, box):
    expected = FRAME.fillna({"kg": 0, "ward": "none"})
    assert_same(box.decrypt(table.fillna(0).fillna("none")), expected)


def test_bins_have_readable_names_and_edges_that_can_be_used_again(table, box):
    quartile, edges = gb.qcut(table["kg"], 4, retbins=True)
    binned = table.assign(
        a=gb.cut(table["age"], [0, 18, 65], include_lowest=True),
        b=gb.cut(table["age"], 2),
        c=quartile,
        d=gb.cut(table["seen"], ["1970-01-01", "2000-01-01"], right=False),
    )
    assert [binned.schema[name].category_names for name in "abcd"] == [
        ("[0, 18]", "(18, 65]"),
        ("1 of 2", "2 of 2"),
        ("[0%, 25%]", "(25%, 50%]", "(50%, 75%]", "(75%, 100%]"),
        ("[1970-01-01, 2000-01-01)",),
    ]
    numbers, expected = pd.qcut(FRAME["kg"], 4, labels=False, retbins=True)
    again = gb.cut(table["kg"], edges, labels=False, include_lowest=True)
    np.testing.assert_allclose(box.decrypt(edges), expected)
    np.testing.assert_array_equal(box.decrypt(again), numbers)
    in_range = FRAME["seen"].between("1970-01-01", "2000-01-01")
    np.testing.assert_array_equal(box.decrypt(binned["d"].notna()), in_range)


def test_equal_quantiles_leave_a_bin_empty(owner, box):
    table = owner.lend({"x": np.array([0, 0, 0, 0, 0, 0, 1, 2, 3.0])}, box)
    assert box.decrypt(gb.qcut(table["x"], 4, labels=False)).tolist() == [0] * 6 + [2, 3, 3]


def test_a_filter_keeps_the_length_and_counts_in_secret(table, box):
    some = adults(table)
    assert (len(some), some.columns) == (len(FRAME), list(FRAME))
    found = box.decrypt([table.count(), some.count(), some[["age", "row"]].sum(0)])
    expected = [len(FRAME), len(adults(FRAME)), adults(FRAME)[["age", "row"]].sum()]
    np.testing.assert_equal(found, list(map(np.asarray, expected)))


def test_a_condition_may_come_from_a_wider_filter_or_from_a_model(table, box):
    scores = box.compute(table.features(["age", "row"]) @ np.float32([0, 1]))
    found = adults(table)[table["sick"]].assign(s=scores)[lambda t: t["s"] > 0]
    expected = FRAME.query("age >= 18 and sick and row >= 30")
    assert_same(box.decrypt(found.drop(columns="s")), expected)


def test_the_rows_of_another_table_are_refused(table, holder, box):
    other = box.load(sealed(holder, FRAME), key=holder.key)
    ordered, (first, second) = table.sort_values("age"), table.split(0.5, seed=0)
    pairs = [(table, other), (table, ordered), (ordered, table), (first, second)]
    for own, theirs in pairs:
        for condition in theirs["sick"], theirs["who"].isna() & own["sick"], theirs.duplicated():
            with pytest.raises(gb.TableError, match="comes from another table"):
                own[condition]
        with pytest.raises(gb.TableError, match="'x' comes from another table"):
            own.assign(x=theirs.features(["age", "ward"])[:, 0])
        assert len(own[own["age"] > theirs["age"].mean()]) == len(own)


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda t: t[t["age"]], "one boolean for each row"),
        (lambda t: t[ODD[:5]], "has 5 rows, and the table has 60"),
        (lambda t: t[adults(t)["sick"]], "filtered further"),
        (lambda t: t.loc[3], "rows have no labels"),
        (lambda t: t.loc[:, ["age", "age"]], "two columns named 'age'"),
        (lambda t: t.filter(t["sick"]), r"table\[condition\]"),
        (lambda t: t.filter(like="zzz"), "no column's name matches"),
        (lambda t: t.__setitem__("x", 1), "assign"),
        (lambda t: t.loc.__setitem__((ODD, "age"), 1), "gb.where"),
        (lambda t: t.assign(x=[1, 2]), "'x' has 2 rows"),
        (lambda t: t.assign(x=object()), "'x' cannot be a column"),
        (lambda t: t.assign(x=t), "'x' is a table"),
        (lambda t: t.drop("age"), r"drop\(columns="),
        (lambda t: t.drop(index=[0]), "filter them"),
        (lambda t: t.drop(columns="Age"), "did you mean 'age'"),
        (lambda t: t.drop(columns=t.columns), "at least one column"),
        (lambda t: t.drop(columns="age", inplace=True), r"table = table.drop\("),
        (lambda t: t.rename(columns={"age": "kg"}), "two columns named 'kg'"),
        (lambda t: t.rename(columns={"age": 1}), "name is text"),
        (lambda t: t.rename(columns={"x": "y"}, errors="raise"), "no column 'x'"),
        (lambda t: t.dropna(axis=1), "rows only"),
        (lambda t: t.dropna(how="some"), "'any' or 'all'"),
        (lambda t: t.dropna(thresh=8), "every row"),
        (lambda t: t.fillna({"Kg": 0}), "did you mean 'kg'"),
        (lambda t: t.fillna({"kg": "heavy"}), "cannot fill 'kg'.*holds numbers"),
        (lambda t: t.fillna({"kg": t["ward"]}), "holds categories"),
        (lambda t: t.fillna([0]), "one value, or a dict"),
        (lambda t: t["kg"].fillna(0, limit=1), "does not take limit"),
        (lambda t: t["ward"].isin("east"), "in a list"),
        (lambda t: t["age"].isin(["18"]), "holds numbers"),
        (lambda t: t["age"].between(1, 2, True), "inclusive must be"),
        (lambda t: t["age"].dt.year, "column of dates"),
        (lambda t: t["seen"].dt.days, "for a duration"),
        (lambda t: gb.cut(t["ward"], 2), "column of numbers"),
        (lambda t: gb.cut(t["age"], [5, 1]), "must rise"),
        (lambda t: gb.cut(t["age"], [1, 1, 5]), "given twice"),
        (lambda t: gb.cut(t["age"], [1, 5], labels=["a", "b"]), "one for each bin"),
        (lambda t: gb.cut(t["age"], 0), "1 to 1,000 bins"),
        (lambda t: gb.qcut(t["age"], [0, 50]), "between 0 and 1"),
        (lambda t: t.sort_values("age", ascending=[True, False]), "one for each"),
        (lambda t: t.sort_values("age", key=abs), "Assign the key"),
        (lambda t: t.drop_duplicates(keep=True), "keep must be"),
        (lambda t: t.head(-1), "positive"),
        (lambda t: t.fillna({"kg": t["kg"].mean()}), r"dropna\(\).mean"),
        (lambda t: adults(t).fillna(adults(t)["kg"].max()), r"dropna\(\).max"),
        (lambda t: adults(t)["kg"].fillna(t["kg"].mean()), r"dropna\(\).mean"),
        (lambda t: t["who"].max(), "ids have no arithmetic"),
        (lambda t: adults(t)["who"].mean(), "ids have no arithmetic"),
        (lambda t: t["age"].where(t["age"], 0), "boolean"),
        (lambda t: t["age"].where(t[["sick"]], 0), "has shape"),
        (lambda t: t["age"].where(t["sick"], t["ward"]), "own kind"),
        (lambda t: gb.where(t["sick"], "ill", 0), "not with numbers"),
        (lambda t: gb.where(t["sick"], 0, "well"), "not with numbers"),
        (lambda t: gb.where(t["sick"], "ill", t["age"]), "holds numbers"),
        (lambda t: t["ward"].round(), "numbers"),
        (lambda t: t["age"][t["sick"]], "filter the table"),
        (lambda t: t["seen"] - t["seen"][0] > pd.Timedelta(days=3), "plain seconds"),
        (lambda t: t.groupby("ward").size() > 3, "take a column"),
        (lambda t: t["age"].sum() / t.groupby("ward").size(), "take a column"),
        (lambda t: pd.DataFrame(t), "box.decrypt"),
    ],
)
def test_mistakes_are_named(table, mistake, complaint):
    with pytest.raises(gb.Error, match=complaint):
        mistake(table)


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda t: t.age, r"table\['age'\]"),
        (lambda t: t.apply, "assign"),
        (lambda t: t.ewm, "docs/tables.md"),
        (lambda t: t["ward"].str, "isin"),
        (lambda t: t[["ward", "age"]].groupby, "table.loc"),
        (lambda t: t["seen"].dt.week, "It has year, quarter"),
    ],
)
def test_what_pandas_has_beyond_this_is_named(table, mistake, remedy):
    with pytest.raises(AttributeError, match=remedy):
        mistake(table)


@pytest.mark.parametrize(
    ("slip", "warning"),
    [
        (lambda t: t["seen"] > 2024, "seconds since 1970"),
        (lambda t: t["seen"].between(20240101, "2025-01-01"), "seconds since 1970"),
        (lambda t: gb.equal(t["ward"], True), "True is code 1"),
        (lambda t: t["ward"].dropna().mean(), "adds up their codes"),
        (lambda t: gb.sum(t["ward"]), "adds up their codes"),
    ],
)
def test_a_number_that_was_meant_otherwise_warns(table, slip, warning):
    with pytest.warns(UserWarning, match=warning):
        slip(table)


def test_two_columns_of_one_table_are_chosen_by_name_or_warn(owner, box):
    table = owner.lend({"home": ["a", "b", "c"], "work": ["x", "a", "x"], "n": [0, 1, 2]}, box)
    with pytest.warns(UserWarning, match="mixes their codes"):
        gb.where(table["n"] > 1, table["home"], table["work"])
    table = table.assign(at=table["home"].where(table["n"] > 1, table["work"]))
    assert box.decrypt(table)["at"].tolist() == ["x", "a", "c"]


@pytest.mark.filterwarnings("error")
def test_a_refused_decrypt_does_not_warn_of_codes(holder, path, served, remote):
    with pytest.raises(gb.PolicyError):
        remote.decrypt(remote.load(path, grant=holder.grant(path, served)))


def test_the_guide_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page, names = (ROOT / "docs" / "tables.md").read_text(), {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert [capsys.readouterr().out] == re.findall(r"```text\n(.*?)```", page, re.DOTALL)
    frame = names["visits"]
    grown = frame.query("18 <= age <= 65 and ward != 'surgery'")
    assert (names["kept"], names["mean_kg"]) == pytest.approx(
        grown["kg"].agg(["count", "mean"]).tolist()
    )
    assert_same(names["frame"], by(grown, "kg", ascending=False).head(10))
    latest = by(frame, "seen", ascending=False).drop_duplicates("patient")
    assert list(gb.owner.open("latest.sealed", "owner.key")["patient"]) == list(latest["patient"])


def test_a_filter_warns_of_a_statistic_that_a_gap_makes_nan(box, table):
    kg, weighed = table["kg"], table.dropna(subset=["kg"])
    with pytest.warns(UserWarning, match=r"mean\(\) of 'kg' is NaN"):
        assert box.decrypt(table[kg > kg.mean()].count()) == 0
    with warnings.catch_warnings(action="error"):
        heavy = table[kg > kg.dropna().mean()], weighed[weighed["kg"] > weighed["kg"].mean()]
    expected = (FRAME["kg"] > FRAME["kg"].mean()).sum()
    assert box.decrypt([part.count() for part in heavy]) == [expected] * 2
