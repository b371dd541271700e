"""What trees take as rows, labels and weights, and what they refuse."""

import numpy as np
import pandas as pd
import pytest
from support import Owner
from texts import like_bert, saved

import glovebox as gb
from glovebox.errors import ShapeError, TableError, UnsupportedError
from glovebox.trees.classes import read_classes
from glovebox.trees.inputs import find_faults, read_examples, read_features

NAN = np.nan
FRAME = pd.DataFrame(
    {
        "who": list("abcdef"),
        "x": np.arange(6.0),
        "flag": [True, False, True, True, False, False],
        "binary": [0, 1, 1, 0, 1, 0],
        "gappy": [0, 1, NAN, 0, 1, NAN],
        "three": [0, 1, 2, 0, 1, 2],
        "stars": [1, 2, 3, 3, 2, 1],
        "secret": ["no", "yes", None, "no", "yes", "yes"],
        "public": ["no", "yes", None, "no", "yes", "yes"],
        "same": ["one"] * 6,
        "day": np.arange(6).astype("M8[D]"),
    }
)


@pytest.fixture(scope="module")
def holder(tmp_path_factory):
    return Owner(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="module")
def sealed(holder):
    return holder.seal(FRAME, id="who", publish=["public"], range={"stars": (1, 3), "x": (0, 999)})


@pytest.fixture(scope="module")
def table(box, holder, sealed):
    return box.load(sealed, key=holder.key)


def examples_of(table, y, weights=None, n_classes=None, classify=True):
    classes = read_classes(y, n_classes) if classify else None
    return read_examples(read_features(table.filter(["day"])), y, weights, classes)


@pytest.mark.parametrize(
    ("label", "n_classes", "count", "expected"),
    [
        ("flag", None, 2, [1, 0, 1, 1, 0, 0]),
        ("binary", None, 2, [0, 1, 1, 0, 1, 0]),
        ("gappy", None, 2, [0, 1, NAN, 0, 1, NAN]),
        ("three", 3, 3, [0, 1, 2, 0, 1, 2]),
        ("stars", None, 3, [0, 1, 2, 2, 1, 0]),
        ("stars", 3, 3, [0, 1, 2, 2, 1, 0]),
        ("stars", [3, 2, 1], 3, [2, 1, 0, 0, 1, 2]),
        ("public", None, 2, [0, 1, NAN, 0, 1, 1]),
        ("secret", 2, 2, [0, 1, NAN, 0, 1, 1]),
        ("secret", ["yes", "no"], 2, [1, 0, NAN, 1, 0, 0]),
        ("same", None, 2, [0] * 6),
    ],
)
def test_labels_become_class_numbers_and_back(box, table, label, n_classes, count, expected):
    examples = examples_of(table, table[label], n_classes=n_classes)
    assert examples.classes.count == count
    assert examples.weights is None
    assert find_faults(examples) is None
    np.testing.assert_array_equal(box.decrypt(examples.targets), np.float32(expected))
    numbers = box.encrypt(np.nan_to_num(expected, nan=-1).astype(np.int32))
    back = box.decrypt(table.assign(back=examples.classes.labels(numbers)))
    assert back["back"].dropna().tolist() == FRAME[label].dropna().tolist()
    assert back["back"].isna().tolist() == FRAME[label].isna().tolist()


def test_the_gaps_among_secret_names_are_a_class_that_no_row_has(box, table):
    examples = examples_of(table, table["secret"])
    targets = box.decrypt(examples.targets)
    assert examples.classes.count == 3
    assert np.isnan(targets).tolist() == FRAME["secret"].isna().tolist()
    assert len(np.unique(targets[~np.isnan(targets)])) == 2


@pytest.mark.parametrize(
    ("y", "count", "expected"),
    [
        ([-1, 1, 1, 5, -1, 1], 3, [0, 1, 1, 2, 0, 1]),
        (np.ones((6, 1)), 2, [1] * 6),
        (np.array([[3], [4]] * 3), 2, [0, 1] * 3),
        (["b", "a", None, "b", "a", "a"], 2, [1, 0, NAN, 1, 0, 0]),
        (pd.Series([7, 7, None, 8, 8, 7], dtype="category"), 2, [0, 0, NAN, 1, 1, 0]),
        (pd.Series([True, None] * 3, dtype="boolean"), 2, [1, NAN] * 3),
    ],
)
def test_plain_labels_have_the_classes_that_they_hold(box, table, y, count, expected):
    examples = examples_of(table, y)
    assert examples.classes.count == count
    np.testing.assert_array_equal(box.decrypt(examples.targets), expected)


def test_another_table_s_labels_are_matched_by_name(box, holder, table):
    other = holder.lend({"day": [1, 2, 3], "secret": ["yes", "maybe", "no"]}, box)
    classes = read_classes(table["secret"], 2)
    np.testing.assert_array_equal(box.decrypt(classes.numbers(other["secret"])), [1, NAN, 0])
    with pytest.raises(ShapeError, match="labels of one kind"):
        classes.numbers(other["day"])


def test_the_classes_of_two_tables_count_once_if_their_number_is_given(box, holder):
    parts = [holder.lend({"day": [1, 2], "y": y}, box) for y in (["a", "b"], ["c", "b"])]
    both = gb.concat(parts)
    examples = examples_of(both, both["y"], n_classes=3)
    assert box.decrypt(examples.targets).tolist() == [0, 1, 2, 1]
    assert find_faults(examples_of(both, both["y"], n_classes=4)) is None
    with pytest.raises(ShapeError, match="none of the model's classes"):
        find_faults(examples_of(both, both["y"], n_classes=2))


@pytest.mark.parametrize(
    ("label", "weights", "classify", "cause"),
    [
        (lambda t: t["three"], None, True, "none of the model's classes"),
        (lambda t: t["three"] / 4 * (t["three"] == 2), None, True, "none of the model's classes"),
        (lambda t: 1 / (t["three"] - 2), None, False, "infinite"),
        (lambda t: t["flag"], [1, 1, -1, 1, 1, -1], True, "negative"),
        (lambda t: t["flag"], [1, 1, np.inf, 1, 1, np.inf], False, "infinite weight"),
    ],
)
def test_a_label_or_weight_that_cannot_be_right_is_a_fault_unless_it_is_dropped(
    box, table, label, weights, classify, cause
):
    examples = examples_of(table, label(table), weights, classify=classify)
    assert np.isnan(box.decrypt(examples.targets)).tolist() == [False, False, True] * 2
    with pytest.raises(ShapeError, match=cause):
        find_faults(examples)
    kept = table[table["three"] < 2]
    assert find_faults(examples_of(kept, label(kept), weights, classify=classify)) is None


def test_under_a_closed_grant_a_fault_is_a_secret_that_makes_predictions_gaps(
    holder, sealed, served, remote
):
    table = remote.load(sealed, grant=holder.grant(sealed, served))
    rows, found = table.filter(["x"]), {}
    for label in ("binary", "three"):
        model = gb.trees.BoostingClassifier(n_estimators=1, max_depth=1).fit(rows, table[label])
        found[label] = model.predict_proba(rows)
    remote.export(found, path := holder.path())
    opened = holder.open(path)
    np.testing.assert_allclose(opened["binary"], 0.5)
    assert np.isnan(opened["three"]).all()


def test_masks_gaps_and_weights_are_honoured_together(box, table):
    wide = table[table["x"] > 0]
    narrow = wide[wide["x"] < 5]
    weights = wide["x"] * np.array([1, 0.5, 1, NAN, 1, 1])
    examples = examples_of(table, narrow["gappy"], weights, classify=False)
    np.testing.assert_array_equal(box.decrypt(examples.targets), [NAN, 1, NAN, NAN, 1, NAN])
    assert box.decrypt(examples.weights).tolist() == [0, 0.5, 0, 0, 4, 0]


def test_rows_that_do_not_pair_up_are_refused(table):
    first, second = table.split(0.5, seed=0)
    with pytest.raises(TableError, match="y has 6 rows, and X has 3"):
        examples_of(first, table["flag"])
    with pytest.raises(TableError, match="y comes from another table"):
        examples_of(first, second["flag"])
    with pytest.raises(TableError, match="sample_weight comes from another table"):
        examples_of(table, table["flag"], table.sort_values("stars")["x"])
    with pytest.raises(UnsupportedError, match="filtered differently"):
        examples_of(table[table["flag"]], table[~table["flag"]]["binary"])
    with pytest.warns(UserWarning, match="different rows of the table"):
        read_examples(read_features(table[["x"]][:3]), table["stars"][::2], None, None)


@pytest.mark.parametrize("label", ["flag", "secret"])
def test_a_label_that_was_left_among_the_columns_gets_a_warning(table, label):
    rows = table[table["x"] > 0].drop(columns=["who"])
    with pytest.warns(UserWarning, match=f"X holds the label, '{label}'"):
        read_examples(read_features(rows), rows[label], None, read_classes(rows[label], None))


@pytest.mark.parametrize(
    ("label", "n_classes", "cause"),
    [
        (lambda t: "flag", None, "not its name"),
        (lambda t: None, None, "y is needed"),
        (lambda t: t, None, "one column"),
        (lambda t: t["who"], None, "ids or text"),
        (lambda t: t[["x", "stars"]], None, "one value for each row"),
        (lambda t: t["day"], None, "holds times"),
        (lambda t: t["x"], None, "BoostingRegressor"),
        (lambda t: np.linspace(0, 1, 6), None, "BoostingRegressor"),
        (lambda t: t["flag"], 3, "holds booleans"),
        (lambda t: t["three"], 1, "from 2 to 256"),
        (lambda t: t["three"], 2.5, "from 2 to 256"),
        (lambda t: t["three"], [1, 1], "each once"),
        (lambda t: t["three"], ["a", "b"], "must list numbers"),
        (lambda t: t["three"], [0, 0.5], "cannot have all"),
        (lambda t: t["public"], 3, "y has 2 categories"),
        (lambda t: t["public"], ["no", "Yes"], "'Yes', which is no category"),
    ],
)
def test_labels_that_give_no_classes_are_refused(table, label, n_classes, cause):
    with pytest.raises(ShapeError, match=cause):
        read_classes(label(table), n_classes)


def test_a_regressor_s_labels_and_all_weights_are_numbers(table):
    with pytest.raises(ShapeError, match="Use BoostingClassifier"):
        examples_of(table, table["secret"], classify=False)
    with pytest.raises(ShapeError, match="sample_weight holds categories"):
        examples_of(table, table["flag"], table["secret"])


def test_columns_are_found_by_name(box, table):
    rows = table.assign(pair=np.arange(12).reshape(6, 2))
    names = read_features(rows.loc[:, ["stars", "pair", "x"]]).names
    assert names == ("stars", "pair[0]", "pair[1]", "x")
    found = box.decrypt(list(read_features(rows, names).parts))
    expected = [FRAME["stars"], np.arange(12).reshape(6, 2), FRAME["x"]]
    np.testing.assert_array_equal(np.column_stack(found), np.column_stack(expected))
    with pytest.raises(TableError, match="these rows lack: 'pair', 'x'"):
        read_features(table.drop(columns=["x"]), names)
    with pytest.raises(TableError, match="'pair' has another number of values"):
        read_features(rows.assign(pair=np.zeros((6, 3))), names)
    with pytest.raises(TableError, match="finds its columns by name"):
        read_features(table[["x", "stars", "three", "binary"]], names)


def test_text_is_refused(box, owner, tmp_path):
    tokenizer = saved(like_bert(), tmp_path)
    path = owner.seal({"note": ["good", "the"]}, text=["note"], tokenizer=tokenizer, max_tokens=4)
    with pytest.raises(TableError, match=r"'note' holds text.*drop\(columns=\['note'\]\)"):
        read_features(box.load(path, key=owner.key))


def test_rows_that_trees_cannot_take_are_refused(table):
    runtime = read_features(table["x"]).runtime
    with pytest.raises(TableError, match=r"'who' holds ids.*drop\(columns=\['who'\]\)"):
        read_features(table)
    with pytest.raises(ShapeError, match="these rows are plain"):
        read_features(np.zeros((3, 2)))
    for x, cause in [
        (np.zeros((0, 2)), "at least one row"),
        (1.5, "at least one row"),
        ({}, "no columns"),
        ({"a": [1, 2], "b": [1]}, "'b' has 1 rows"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns of one name"),
        ([[1, "a"]], "give a DataFrame"),
    ]:
        with pytest.raises(ShapeError, match=cause):
            read_features(x, None, runtime)
