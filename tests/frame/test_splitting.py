"""Stratified and grouped splits, and the one scale that the parts of a table share."""

import numpy as np
import pandas as pd
import pytest
import scorers
from described import numbers, write
from tables import opened, sealed, visits

import glovebox as gb
from glovebox.core.secret import node_of
from glovebox.rows.one_row import OneRow
from glovebox.training.encodings import TrainedOn

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FRAME = visits(200)
ADULTS = FRAME[FRAME["age"] >= 18]


@pytest.fixture
def table(owner, box):
    return box.load(sealed(owner, FRAME), key=owner.key)


@pytest.fixture
def adults(table):
    return table[table["age"] >= 18]


def rows(box, parts):
    return [found.tolist() for found in box.decrypt([part["row"] for part in parts])]


@pytest.mark.parametrize("options", [{}, {"stratify": "ward"}, {"groups": "who"}], ids=str)
def test_the_parts_divide_the_kept_rows_by_the_seed(adults, box, options):
    first, second = rows(box, adults.split(0.7, seed=0, **options))
    assert sorted(first + second) == ADULTS["row"].tolist()
    assert [first, second] == rows(box, adults.split(0.7, seed=0, **options))
    assert first != rows(box, adults.split(0.7, seed=1, **options))[0]


@pytest.mark.parametrize("by", ["sick", "who", "kg", ["ward", "sick"]], ids=str)
def test_each_class_is_divided_in_proportion(adults, box, by):
    parts = adults.split(0.7, seed=0, stratify=by)
    assert list(map(len, parts)) == [len(FRAME)] * 2
    first, _ = rows(box, parts)
    classes = ADULTS.assign(first=ADULTS["row"].isin(first)).groupby(by, dropna=False)["first"]
    assert len(first) == round(0.7 * len(ADULTS))
    assert (abs(classes.sum() - 0.7 * classes.size()) < 1).all()


@pytest.mark.parametrize("by", ["who", "kg", ["ward", "sick"]], ids=str)
def test_a_group_stays_together(adults, box, by):
    first, _ = rows(box, adults.split(0.7, seed=0, groups=by))
    groups = ADULTS.assign(first=ADULTS["row"].isin(first)).groupby(by, dropna=False)["first"]
    assert (groups.nunique() == 1).all()
    assert abs(len(first) - 0.7 * len(ADULTS)) <= groups.size().max() / 2


def test_a_split_takes_a_column_or_an_array_in_place_of_a_name(adults, box):
    keys = "ward", adults["ward"], FRAME["ward"].fillna("")
    by_name, *others = (rows(box, adults.split(0.5, 0, stratify=key)) for key in keys)
    assert others[0] == by_name
    assert ADULTS["ward"].loc[others[1][0]].value_counts().tolist() == pytest.approx(
        (ADULTS["ward"].value_counts() / 2).tolist(), abs=1
    )


def test_neither_part_is_empty_and_a_groups_size_does_not_sway_its_turn(owner, box):
    table = owner.lend({"g": np.repeat([0, 1], [19, 1]), "row": np.arange(20)}, box)
    sizes = [len(rows(box, table.split(0.9, seed, groups="g"))[0]) for seed in range(12)]
    assert set(sizes) == {1, 19}
    assert 3 <= sizes.count(1) <= 9


def test_a_streamed_table_has_the_same_parts(cramped, small, box):
    random, count = np.random.default_rng(0), 14_000
    columns = {"g": random.integers(0, 999, count), "row": np.arange(count)}
    path = cramped.owner.seal(columns | {"x": np.zeros((count, 8))})
    streamed, whole = cramped.load(small, path), box.load(path, key=cramped.owner.key)
    assert node_of(streamed["g"]).streamed
    for options in {"stratify": "g"}, {"groups": "g"}:
        found = opened(cramped.owner, small, streamed.split(0.8, 0, **options)[1].filter(["row"]))
        assert found["row"].tolist() == rows(box, whole.split(0.8, 0, **options))[1]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"stratify": "sick", "groups": "who"}, "not both"),
        ({"stratify": FRAME["sick"][:9]}, "has 9 rows"),
        ({"groups": "Who"}, "did you mean 'who'"),
    ],
)
def test_mistakes_are_named(table, options, complaint):
    with pytest.raises(gb.TableError, match=complaint):
        table.split(0.5, **options)


def standardised(column, over):
    return ((column - over.mean()) / over.std(ddof=0)).fillna(0)


def test_a_sealed_column_keeps_the_sealed_scale(adults, box):
    part = adults.rename(columns={"kg": "mass"}).sort_values("row", ascending=False)
    expected = standardised(ADULTS["kg"], FRAME["kg"])[::-1]
    np.testing.assert_allclose(box.decrypt(part.features(["mass"]))[:, 0], expected, 1e-5)


@pytest.mark.parametrize("options", [{}, {"stratify": "sick"}], ids=str)
def test_a_new_column_is_scaled_by_the_rows_that_were_kept_when_it_was_made(adults, box, options):
    # It is huge or infinite in dropped rows.
    table = adults.assign(new=adults["kg"] / gb.clip(adults["age"] - 17, 1e-300)).fillna({"kg": 0})
    new = pd.DataFrame({"new": ADULTS["kg"] / (ADULTS["age"] - 17), "kg": ADULTS["kg"].fillna(0)})
    for part in (*table.split(0.5, seed=0, **options), table[table["sick"]]):
        x, own = box.decrypt([part.features(["new", "kg"]), part["row"]])
        np.testing.assert_allclose(x, standardised(new, new).loc[own], 1e-5)


def test_a_model_warns_of_parts_that_were_scaled_apart(table):
    def with_ratio(t):
        return t.assign(ratio=t["kg"] / t["age"])

    trained = TrainedOn()
    trained.add([with_ratio(table).split(0.5, seed=0)[0].features(["ratio", "kg"])])
    trained.check([with_ratio(table).split(0.5, seed=0)[1].features(["ratio", "kg"])])
    for other in with_ratio(table.split(0.5, seed=0)[1]), with_ratio(table).fillna({"kg": 0}):
        with pytest.warns(UserWarning, match="before you split"):
            trained.check([other.features(["ratio", "kg"])])


def test_a_model_warns_of_sorted_columns_in_another_order(table):
    trained, ordered = TrainedOn(), table.sort_values("row")
    trained.add([ordered.features(["age", "kg"])])
    trained.check([table.features(["age", "kg"])])
    with pytest.warns(UserWarning, match="'kg' stands where 'age' stood"):
        trained.check([ordered.features(["kg", "age"])])


def derived(t):
    t = t.assign(month=t["seen"].dt.month, band=gb.cut(t["age"], [0, 40, 90]), twice=2 * t["age"])
    return t.fillna({"kg": 70}).rename(columns={"kg": "mass"})


def test_columns_from_one_row_suit_a_private_run(table, box):
    ranges = {"mass": (0, 200), "twice": (0, 200)}
    x = derived(table).features(["month", "band", "mass", "twice"], ranges, ["month"])
    assert OneRow(box._runtime, [x]).values[0].shape == (1, 12 + 2 + 2)
    with pytest.raises(gb.PolicyError, match="ranges"):
        OneRow(box._runtime, [derived(table).features(["twice"])])


def test_a_scorer_scales_new_rows_as_the_parts_were(adults, owner, box):
    table = derived(adults).fillna({"ward": "unknown"})
    train, _ = table.split(0.7, seed=0, stratify="sick")
    names = ["month", "band", "mass", "twice", "ward"]
    scorer = scorers.export(
        box, train.features(names), owner.path(), lambda x: x @ np.arange(x.shape[1])
    )
    gb.owner.score(scorer, ADULTS, owner.key, output := owner.path().with_suffix(".csv"))
    x = box.decrypt(table.features(names))
    np.testing.assert_allclose(pd.read_csv(output)["score"], x @ np.arange(x.shape[1]), 1e-5, 1e-5)


def test_joined_columns_keep_their_ranges_and_are_scaled_by_the_matched_rows(owner, box):
    left = write(owner, k=numbers([1, 2, 3, 4]), x=numbers([1, 2, 3, 90], range=(0, 99)))
    right = write(
        owner, k=numbers([3, 1, 2]), x=numbers([7, 5, 9], range=(5, 9)), b=numbers([True] * 3)
    )
    left, right = (box.load(path, key=owner.key) for path in (left, right))
    schema = left.merge(right, "left", "k").schema
    assert [column.range for column in schema.values()] == [None, (0, 99), (5, 9), (0, 1)]
    expected = pd.DataFrame({"x_x": [1, 2, 3], "x_y": [5, 9, 7]})
    found = box.decrypt(left.merge(right, on="k").features(["x_x", "x_y"]))
    np.testing.assert_allclose(found, standardised(expected, expected), atol=1e-6)
    with pytest.raises(gb.TableError, match="not a DataFrame"):
        left.merge(expected)


def test_a_declared_range_lasts_while_the_values_may_lie_in_it(owner, box):
    table = box.load(write(owner, x=numbers([1, np.nan, 3], range=(0, 9))), key=owner.key)
    kept = [table.rename(columns=str.upper), table.sort_values("x"), table.fillna(9)]
    kept.append(table.assign(y=table["x"]).drop(columns="x"))
    assert [column.range for t in kept for column in t.schema.values()] == [(0, 9)] * 4
    lost = [table.fillna(-1), table.assign(x=table["x"] * 2)]
    assert [t.schema["x"].range for t in lost] == [None, None]
