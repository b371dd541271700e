"""`Table.merge` against pandas, resident and streamed, and what the owner hears of duplicates."""

import numpy as np
import pandas as pd
import pytest
from tables import assert_same, opened, sealed, visits

import glovebox as gb

pytestmark = pytest.mark.filterwarnings("ignore:.*merge on")

LEFT = visits(80)
RIGHT = visits(30, seed=1).replace({"ward": {"east": "west"}})
RIGHT.loc[:9, "seen"] = LEFT["seen"][:10]


def merged(left, right, **options):
    """pandas's answer, where a missing key matches nothing and the first of equal keys counts."""
    keys = options.get("right_on") or options["on"]
    found = left.merge(right.dropna(subset=keys).drop_duplicates(keys), **options)
    return found.astype({name: float for name in found if name.startswith("sick")})


@pytest.fixture(scope="module")
def tables(cramped, served):
    with served.connect() as box:
        paths = (sealed(cramped.owner, frame) for frame in (LEFT, RIGHT))
        yield box, *(box.load(path, grant=cramped.owner.grant(path, served)) for path in paths)


@pytest.mark.parametrize(
    "options",
    [
        {"on": "who"},
        {"on": "who", "how": "left", "indicator": True},
        {"on": "ward", "how": "left", "suffixes": (None, "_right")},
        {"on": "seen", "indicator": "source"},
        {"on": ["ward", "sick", "who"], "how": "left"},
        {"on": "kg", "how": "left_anti"},
        {"left_on": "age", "right_on": "kg", "how": "left"},
    ],
    ids=str,
)
def test_it_gives_pandass_answer_under_the_default_grant(cramped, tables, options):
    box, left, right = tables
    joined = left.merge(right, **options)
    assert len(joined) == len(LEFT)
    expected = merged(LEFT, RIGHT, **options)
    assert len(expected)
    assert_same(opened(cramped.owner, box, joined), expected)


def test_dropped_rows_never_match_and_a_join_can_be_joined(cramped, tables):
    box, *ours = tables

    def chain(left, right, merge):
        both = merge(left[left["age"] > 20], right[~right["sick"]], on="who", how="left")
        return merge(right[right["age"] < 70], both, left_on="row", right_on="row_y")

    found = chain(*ours, lambda left, right, **options: left.merge(right, **options))
    assert_same(opened(cramped.owner, box, found), chain(LEFT, RIGHT, merged))


def test_an_id_matches_a_category_with_its_text(box, owner):
    left = box.load(sealed(owner, LEFT), key=owner.key)
    right = box.load(owner.seal(RIGHT[["who", "row"]]), key=owner.key)
    expected = merged(LEFT, RIGHT[["who", "row"]], on="who")
    assert_same(opened(owner, box, left.merge(right, on="who")), expected)


def test_whole_numbers_that_floats_confuse_stay_apart(box, owner):
    left = owner.lend({"key": np.array([2**53, 2**53 + 1, 0, 3, 2**63 - 1])}, box)
    right = owner.lend({"key": np.array([2.0**53, -0.0, 3.5, 2.0**63]), "x": np.arange(4)}, box)
    found = box.decrypt(left.merge(right, how="left")["x"])
    np.testing.assert_array_equal(found, [0, np.nan, 1, np.nan, np.nan])


def test_the_owner_hears_of_duplicates_in_all_that_depends_on_them(cramped, tables, caplog):
    box, left, right = tables
    joined = left.merge(right, on="who", validate="one_to_one")
    found = cramped.exported(box, mean=gb.mean(joined.sort_values("age_y")["age_x"]))
    assert list(found) == ["mean"]
    ours, theirs = (frame["who"].dropna().duplicated().sum() for frame in (LEFT, RIGHT))
    assert f"in its left table, {ours} rows repeat a key" in caplog.text
    assert f"right table of a merge on 'who', {theirs} rows repeat a key" in caplog.text
    caplog.clear()
    apart, _ = box.compute([gb.mean(left["age"]), gb.mean(joined["age_y"])])
    cramped.exported(box, mean=apart)
    cramped.exported(box, mean=gb.mean(left.merge(right, on="row")["age_y"]))
    assert not caplog.text


def test_an_analyst_who_may_see_the_count_is_warned(box, owner):
    table = owner.lend({"key": np.array([1, 1, 2])}, box)
    with pytest.warns(UserWarning, match="merge on 'key', 1 row repeats a key"):
        table.merge(table)


def test_tables_larger_than_the_enclave_are_joined(cramped, small, caplog):
    random, rows = np.random.default_rng(0), 45_000
    frames = [
        pd.DataFrame({"key": random.integers(0, rows, rows), name: random.normal(size=rows)})
        for name in "xy"
    ]
    padding = {"padding": np.zeros((rows, 2))}  # So that the tables are streamed.
    left, right = (
        cramped.load(small, cramped.owner.seal({n: frame[n].values for n in frame} | padding))
        for frame in frames
    )
    joined = left.drop(columns="padding").merge(right.drop(columns="padding"), how="left")
    assert_same(opened(cramped.owner, small, joined), merged(*frames, on="key", how="left"))
    assert f"{frames[1]['key'].duplicated().sum():,} rows repeat" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on": "who", "how": "outer"}, "keeps the left table's length"),
        ({"on": "who", "how": "lift"}, "how must be"),
        ({"on": "who", "validate": "one_to_many"}, "groupby"),
        ({"on": "who", "sort": True}, "sort_values"),
        ({"on": "who", "suffixes": ("", "")}, "two columns called 'seen'"),
        ({"on": "who", "indicator": "who"}, "two columns called 'who'"),
        ({"on": "whom"}, "on the left of the merge.*did you mean 'who'"),
        ({"left_on": "who"}, "both `left_on` and `right_on`"),
        ({"left_on": ["who", "age"], "right_on": "who"}, "left_on names 2"),
        ({"left_on": "who", "right_on": "age"}, "holds ids.*holds numbers.*--id"),
        ({"left_on": "seen", "right_on": "age"}, "holds dates.*holds numbers"),
    ],
)
def test_a_refusal_names_its_remedy(tables, options, message):
    _, left, right = tables
    with pytest.raises(gb.Error, match=message):
        left.merge(right, **options)
