"""`groupby`, against pandas."""

import numpy as np
import pandas as pd
import pytest
from summarised import assert_same_summary, wards, with_categories
from support import Owner, record_requests
from tables import opened, sealed

import glovebox as gb
from glovebox.frame import group_keys

FRAME = wards()
NUMBERS = ["count", "sum", "mean", "min", "max", "std", "var", "median", "first", "last", "nunique"]
ALL = {
    **{f"{column}_{how}": (column, how) for column in ("kg", "age") for how in NUMBERS},
    **{f"seen_{how}": ("seen", how) for how in ("count", "mean", "min", "max", "median", "std")},
    **{f"who_{how}": ("who", how) for how in ("count", "first", "nunique")},
    "rows": ("kg", "size"),
    "big": ("big", "sum"),
    "stay_sum": ("stay", "sum"),
}
FEW = {"n": ("kg", "count"), "mean": ("kg", "mean"), "top": ("row", "max")}


@pytest.fixture(scope="module")
def table(box, tmp_path_factory):
    owner = Owner(tmp_path_factory.mktemp("groups"))
    return box.load(sealed(owner, FRAME, publish="bed"), key=owner.key)


def lent(owner, box, frame, **options):
    return box.load(owner.seal(frame, **options), key=owner.key)


@pytest.mark.parametrize("by", ["ward", "bed", ["ward", "sick"]], ids=str)
def test_every_category_is_a_group(box, table, by):
    found = table[(table["age"] > 30) & (table["ward"] != "east")].groupby(by).agg(**ALL)
    frame = with_categories(FRAME)[(FRAME.age > 30) & (FRAME.ward != "east")]
    expected = frame.groupby(by, observed=False).agg(**ALL)
    assert (expected.rows == 0).any()
    assert_same_summary(box.decrypt(found), expected)


@pytest.mark.parametrize("by", ["who", "kg", ["ward", "who"]], ids=str)
def test_other_keys_are_sorted(box, table, by):
    found = table[table["age"] > 10].groupby(by).agg(**ALL)
    assert len(found) == len(table)
    assert_same_summary(box.decrypt(found), FRAME[FRAME.age > 10].groupby(by).agg(**ALL))


@pytest.mark.parametrize("by", ["ward", "who", "seen", ["sick", "ward"], ["ward", "kg"]], ids=str)
@pytest.mark.parametrize(
    "options",
    [{"dropna": False}, {"sort": False}, {"as_index": False, "sort": False, "dropna": False}],
    ids=str,
)
def test_options(box, table, by, options):
    found = table[table["row"] >= 35].groupby(by, observed=True, **options).agg(**FEW)
    expected = FRAME[FRAME.row >= 35].groupby(by, **options).agg(**FEW)
    found = box.decrypt(found)
    assert found.top.dtype == np.int64
    assert_same_summary(found, expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda g: g["kg"].mean(),
        lambda g: g.kg.std(ddof=0),
        lambda g: g[["kg", "age"]].var(),
        lambda g: g[["sick", "stay"]].mean(),
        lambda g: g[["sick", "bed", "seen"]].max(),
        lambda g: g[["bed", "sick"]].last(),
        lambda g: g.count(),
        lambda g: g.median(numeric_only=True),
        lambda g: g["kg"].sum(min_count=16),
        lambda g: g["kg"].nunique(dropna=False),
        lambda g: g["bed"].nunique(),
        lambda g: g["kg"].agg(["min", "size"]),
        lambda g: g["kg"].agg(low="min", mean=np.mean),
        lambda g: g[["kg", "age"]].agg("sum"),
        lambda g: g.agg({"kg": "mean", "age": "max"}),
        lambda g: g.agg(n=pd.NamedAgg("kg", "count")),
        lambda g: g["kg"].describe(),
        *[
            lambda g, how=how, q=q: g["age"].quantile(q, interpolation=how)
            for how in ("linear", "lower", "higher", "midpoint", "nearest")
            for q in (0.5, 0.75)
        ],
    ],
)
def test_spellings(box, table, call):
    assert_same_summary(box.decrypt(call(table.groupby("ward"))), call(FRAME.groupby("ward")))


def test_two_levels_of_names_are_joined(box, table):
    ours, theirs = table.groupby("ward"), FRAME.groupby("ward")
    wanted = {"kg": ["min", "max"], "age": "mean"}
    expected = theirs.agg(wanted).set_axis(["kg_min", "kg_max", "age_mean"], axis=1)
    assert_same_summary(box.decrypt(ours.agg(wanted)), expected)
    expected = theirs.kg.quantile([0.1, 0.9]).unstack().set_axis(["10%", "90%"], axis=1)
    assert_same_summary(box.decrypt(ours["kg"].quantile([0.1, 0.9])), expected)
    assert_same_summary(box.decrypt(ours.size()), theirs.size().rename("size"))
    assert_same_summary(box.decrypt(ours["ward"].count()), theirs.size().rename("count"))


def test_a_key_may_be_a_secret(box, table):
    found = table.groupby([table["ward"], table["age"] > 40])["kg"].mean()
    expected = FRAME.groupby(["ward", (FRAME.age > 40).rename("key_2")]).kg.mean()
    assert_same_summary(box.decrypt(found), expected)
    with pytest.raises(gb.TableError, match="do not pair up"):
        table.sort_values("age").groupby(table["ward"])


def test_a_result_can_be_merged_back_and_grouped_again(box, table):
    means = table.groupby("who").agg(usual=("kg", "mean"))
    found = table.merge(means, on="who").groupby("ward")["usual"].max()
    expected = FRAME.assign(usual=FRAME.groupby("who").kg.transform("mean"))
    assert_same_summary(box.decrypt(found), expected.groupby("ward").usual.max())


def test_two_tables_secret_names_are_grouped_by_name(owner, box, table):
    other = FRAME.assign(ward=FRAME.ward.replace("east", "west"))
    pooled = gb.concat([table, box.load(sealed(owner, other), key=owner.key)])
    expected = pd.concat([FRAME, other]).groupby("ward", dropna=False).agg(**FEW)
    assert_same_summary(box.decrypt(pooled.groupby("ward", dropna=False).agg(**FEW)), expected)


def test_published_names_give_exactly_their_rows(table):
    assert len(table.groupby("bed").size()) == 53
    assert "at most" not in repr(table.groupby(["bed", "sick"]).size())


def test_too_many_combinations_are_sorted(box, table, monkeypatch):
    monkeypatch.setattr(group_keys, "MANY_GROUPS", 100)
    found = table.groupby(["bed", "ward"]).agg(**FEW)
    assert_same_summary(box.decrypt(found), FRAME.groupby(["bed", "ward"]).agg(**FEW))
    assert len(box.decrypt(table.groupby(["bed", "ward"], observed=False).size())) == 53 * 3


@pytest.mark.parametrize("by", ["name", "many", "number"])
def test_one_groups_values_never_touch_another(owner, box, by):
    x = np.array([1, 2, np.inf, 5, np.nan, np.nan, -np.inf, np.inf, 0.1, 0.1, 0.1, 1e300, np.inf])
    number = np.array([0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 4, 0, 4, *range(5, 60)])
    frame = pd.DataFrame({"x": np.resize(x, len(number)), "number": number})
    frame = frame.assign(many=[f"g{n:02}" for n in number], keep=frame.index < 11)
    frame = frame.assign(name=frame.many.where(number < 5, "g00"))
    table, wanted = lent(owner, box, frame), ["sum", "mean", "min", "max", "var", "median"]
    found = box.decrypt(table[table["keep"]].groupby(by, observed=True)["x"].agg(wanted))
    assert_same_summary(found, frame[frame.keep].groupby(by).x.agg(wanted))
    assert found["var"].iloc[4] == 0


@pytest.mark.parametrize("by", ["ward", "who"])
def test_a_large_mean_costs_no_precision(box, table, by):
    found = box.decrypt(table.groupby(by)["level"].var())
    assert_same_summary(found, (FRAME.level - 1e9).groupby(FRAME[by]).var(), 1e-12)


def test_unseen_names_are_one_group(owner, box):
    first = owner.seal({"job": np.array(["cook", "nurse"]), "pay": np.ones(2)})
    later = {"job": np.array(["cook", "vet", "pilot", "cook"]), "pay": np.arange(4.0)}
    table = box.load(owner.seal(later, like=first), key=owner.key)
    found = box.decrypt(table.groupby("job")["pay"].sum())
    assert found.pay.to_dict() == {"cook": 3, "nurse": 0, "(unseen)": 3}


def test_the_owner_gets_names_and_dates_under_the_default_grant(owner, remote, served):
    frame = FRAME.assign(day=FRAME.seen.dt.date)
    path = sealed(owner, frame)
    table = remote.load(path, grant=owner.grant(path, served))
    wanted = {"from": ("day", "min"), "kg": ("kg", "std"), "mid": ("age", "median")}
    for by in "ward", "who":
        summary = table.groupby(by).agg(**wanted)
        with pytest.raises(gb.PolicyError):
            remote.decrypt(summary["kg"])
        found = opened(owner, remote, summary).set_index(by)
        expected = frame.assign(day=frame.seen.dt.normalize()).groupby(by).agg(**wanted)
        assert summary.schema["from"].temporal == "date"
        assert_same_summary(found, expected)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda t: t.groupby("wrad"), gb.TableError, "did you mean 'ward'"),
        (lambda t: t.groupby([]), gb.TableError, "at least one"),
        (lambda t: t.groupby(["ward", "ward"]), gb.TableError, "twice"),
        (lambda t: t.groupby(len), gb.TableError, "Assign the key"),
        (lambda t: t.groupby("who", observed=False), gb.TableError, "every possible key"),
        (lambda t: t.groupby("ward", level=0), gb.UnsupportedError, "level="),
        (lambda t: t.groupby("ward").mean(), gb.TableError, "'who' holds ids.*numeric_only"),
        (lambda t: t.groupby("ward")["seen"].sum(), gb.TableError, "times, so it has no sum"),
        (lambda t: t.groupby("ward")["kg"].sum(skipna=False), gb.UnsupportedError, "always"),
        (lambda t: t.groupby("ward")["kg"].quantile(50), gb.TableError, "from 0 to 1"),
        (lambda t: t.groupby("ward")["kg"].agg(lambda x: 0), gb.UnsupportedError, "Give a name"),
        (lambda t: t.groupby("ward").agg(n="count"), gb.TableError, "a column and a statistic"),
        (lambda t: t.groupby("ward").agg(ward=("kg", "max")), gb.TableError, "two columns"),
        (lambda t: t.groupby("ward").agg(), gb.TableError, "agg takes"),
        (lambda t: t.groupby("ward").transform, AttributeError, "merge the result back"),
        (lambda t: list(t.groupby("ward")), TypeError, "cannot be listed"),
    ],
)
def test_refusals(table, call, error, text):
    with pytest.raises(error, match=text):
        call(table)


@pytest.fixture(scope="module")
def large(cramped):
    frame = wards(14_000)
    return frame, sealed(cramped.owner, frame)


def test_categories_stream_in_one_pass(cramped, small, large, monkeypatch):
    frame, table = with_categories(large[0]), cramped.load(small, large[1])
    hows = "count", "sum", "mean", "min", "max", "std"
    wanted = {**{how: ("kg", how) for how in hows}, "level": ("level", "var")}
    requests = record_requests(small, monkeypatch)
    for by in "ward", "bed":
        requests.clear()
        found = table[table["age"] > 30].groupby(by).agg(**wanted)
        assert sum(r["rows"] for r in requests if r["type"] == "fetch") == len(frame)
        expected = frame[frame.age > 30].groupby(by).agg(**wanted)
        assert_same_summary(opened(cramped.owner, small, found).set_index(by), expected, 1e-6)


@pytest.mark.parametrize("by", ["bed", "who"])
def test_sorts_stream(cramped, small, large, by):
    frame, table = large[0], cramped.load(small, large[1])
    wanted = {how: ("kg", how) for how in ("mean", "std", "median", "nunique")}
    found = opened(cramped.owner, small, table[table["age"] > 30].groupby(by).agg(**wanted))
    assert_same_summary(found.set_index(by), frame[frame.age > 30].groupby(by).agg(**wanted))


def test_a_pass_in_chunks_finds_the_gaps_of_names_and_ids(cramped, small, large):
    frame, table = with_categories(large[0]), cramped.load(small, large[1])
    wanted = {
        f"{how} of {name}": (name, how) for name in ("ward", "who") for how in ("count", "first")
    }
    found = opened(cramped.owner, small, table.groupby("bed").agg(**wanted))
    assert_same_summary(found.set_index("bed"), frame.groupby("bed").agg(**wanted))
