import numpy as np
import pytest
from described import declared, numbers, write
from support import people

import glovebox as gb
from glovebox.rows.one_row import OneRow

PEOPLE = people()
JOBS = np.unique(PEOPLE["job"], return_inverse=True)[1]


@pytest.fixture
def table(owner, box):
    return owner.lend(PEOPLE, box)


def test_the_public_facts(table):
    assert len(table) == 40
    assert list(table) == list(table.schema) == list(PEOPLE)
    assert "job" in table
    job = table.schema["job"]
    assert (job.kind, job.categories, job.category_names) == ("category", 3, None)
    assert repr(table).startswith("Table(40 rows, 4 columns)\n")
    assert repr(table["hours"]) == "Secret(shape=(40,), dtype=float64)"


def test_columns(table, box):
    jobs, pair = box.decrypt([table["job"], table[["age", "hours"]]])
    np.testing.assert_array_equal(jobs, JOBS.astype(np.int32), strict=True)
    np.testing.assert_array_equal(pair, np.stack([PEOPLE["age"], PEOPLE["hours"]], 1))


def test_a_table_of_many_blocks_and_pieces(owner, box):
    images = np.random.default_rng(0).random((3000, 28, 28), np.float32)
    table = owner.lend({"image": images}, box)
    np.testing.assert_array_equal(box.decrypt(table["image"]), images, strict=True)
    assert table.features(["image"]).shape == (3000, 784)


def test_features_are_standardised_filled_and_one_hot(owner, box):
    gappy = np.array([1e9 + 1, np.nan, 1e9 + 5, np.inf])
    columns = {"gappy": gappy, "flat": np.full(4, 7), "kind": np.array(["b", "a", "b", "c"])}
    found = box.decrypt(owner.lend(columns, box).features(["kind", "gappy", "flat"]))
    expected = [[0, 1, 0, -1, 0], [1, 0, 0, 0, 0], [0, 1, 0, 1, 0], [0, 0, 1, 0, 0]]
    np.testing.assert_array_equal(found, np.float32(expected), strict=True)


def test_public_ranges_take_the_place_of_statistics(owner, box):
    table = owner.lend({"age": np.array([-5, 25, np.nan, 300])}, box)
    found = table.features(["age"], ranges={"age": (0, 100)})
    assert box.decrypt(found).tolist() == [[0], [0.25], [0.5], [1]]


@pytest.fixture
def with_schema(owner, box):
    path = write(
        owner,
        age=numbers([-5, 25, np.nan, 300], range=(0, 100)),
        zone=numbers([2, 0, 4, 3], range=(2, 4)),
        size=declared(["small", "large", "huge"], ["large", "small", "small", "large"]),
        fixed=numbers([1, 7, 7, 9], range=(7, 7)),
        flag=numbers([True, False, True, True]),
        pay=numbers([1, 2, 2.5, np.nan]),
    )
    return box.load(path, key=owner.key)


def test_what_the_owner_declared_is_public(with_schema):
    facts = {name: (c.range, c.category_names) for name, c in with_schema.schema.items()}
    assert facts["age"] == ((0, 100), None)
    assert facts["size"] == (None, ("small", "large", "huge"))
    assert facts["pay"] == (None, None)


def test_declared_ranges_take_the_place_of_statistics(with_schema, box):
    found = with_schema.features(["age", "zone", "size", "fixed", "flag"], "schema", ["zone"])
    expected = [
        [0, *(1, 0, 0), *(0, 1, 0), 0, 1],
        [0.25, *(0, 0, 0), *(1, 0, 0), 0, 0],
        [0.5, *(0, 0, 1), *(1, 0, 0), 0, 1],
        [1, *(0, 1, 0), *(0, 1, 0), 0, 1],
    ]
    np.testing.assert_array_equal(box.decrypt(found), np.float32(expected), strict=True)


def test_categorical_takes_a_given_range_and_leaves_the_other_columns(with_schema, box):
    found = with_schema.features(["pay", "size", "zone"], {"pay": (1, 2)}, ["pay", "size"])
    zone = np.array([2, 0, 4, 3])
    np.testing.assert_array_equal(box.decrypt(found[:, :2]), [[1, 0], [0, 1], [0, 0], [0, 0]])
    np.testing.assert_allclose(box.decrypt(found[:, 5]), (zone - 2.25) / zone.std(), rtol=1e-6)


def test_declared_features_depend_on_one_row_as_a_private_run_needs(with_schema, box):
    x = with_schema.features(["age", "zone", "size"], "schema", ["zone"])
    assert OneRow(box._runtime, [x]).values[0].shape == (1, 7)


def test_a_column_that_varies_only_by_rounding_is_constant(owner, box):
    first = write(owner, x=numbers([0.3] * 100 + [0.1 + 0.2]))
    for path in first, owner.seal({"x": [0.31]}, like=first):
        assert not box.decrypt(box.load(path, key=owner.key).features(["x"])).any()


def test_a_second_file_is_scaled_like_the_first(owner, box):
    first = owner.seal({"x": np.array([1.0, 3.0]), "k": np.array(["a", "b"])})
    second = owner.seal({"x": np.array([5.0, 2.0]), "k": np.array(["b", "new"])}, like=first)
    features = box.load(second, key=owner.key).features(["x", "k"])
    assert box.decrypt(features).tolist() == [[3, 0, 1], [0, 0, 0]]


def test_split_is_a_seeded_partition_that_keeps_rows_whole(table, box):
    def rows(part):
        return [tuple(row) for row in box.decrypt(part[["hours", "age", "job"]])]

    train, test = table.split(0.8, seed=0)
    assert (len(train), len(test)) == (32, 8)
    assert sorted(rows(train) + rows(test)) == sorted(rows(table))
    assert rows(train) == rows(table.split(0.8, seed=0)[0]) != rows(table.split(0.8, seed=1)[0])
    left, right = train.split(0.5, seed=0)
    assert sorted(rows(left) + rows(right)) == sorted(rows(train))


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda t: t["Age"], "did you mean 'age'"),
        (lambda t: t[["age", "zzz"]], "no column 'zzz'"),
        (lambda t: t[[]], "at least one"),
        (lambda t: t[0], "index a column"),
        (lambda t: t[:5], "index a column"),
        (lambda t: t[t["age"]], "index a column"),
        (lambda t: t.split(80), "between 0 and 1"),
        (lambda t: t.split(0.001), "one part empty"),
        (lambda t: t.features(["age"], ranges={"age": (5, 5)}), "finite"),
        (lambda t: t.features(["age"], ranges={"age": 100}), "finite"),
        (lambda t: t.features(["job"], ranges={"job": (0, 1)}), "not a number"),
        (lambda t: t.features(["age"], ranges={"hours": (0, 1)}), "among the columns"),
        (lambda t: t.features(["age", "job", "hours"], "schema"), "'age', 'hours'.*--range"),
        (lambda t: t.features(["age"], ranges="declared"), 'must be "schema"'),
        (lambda t: t.features(["age"], categorical=["age"]), "no range for 'age'"),
        (lambda t: t.features(["age"], categorical="rich"), "not among the columns"),
        (lambda t: t.features(["age"], {"age": (0, 1e9)}, ["age"]), "65,536 whole numbers"),
    ],
)
def test_mistakes_are_named(table, mistake, complaint):
    with pytest.raises(gb.TableError, match=complaint):
        mistake(table)


def test_load_names_what_is_wrong(owner, box, table):
    with pytest.raises(gb.PolicyError, match="either grant="):
        box.load(owner.seal(PEOPLE))
    (text := owner.path()).write_text("age,job\n1,nurse\n2,clerk\n")
    with pytest.raises(gb.IntegrityError, match="not a sealed file"):
        box.load(text, key=owner.key)
    box.export({"age": table["age"]}, result := owner.path())
    with pytest.raises(gb.TableError, match="not a table"):
        box.load(result, key=owner.key)


def test_like_sees_through_a_final_full_stop_and_warns_of_a_column_that_never_matches(owner, box):
    first = owner.seal({"pay": np.array(["high", "low"]), "job": np.array(["a", "b"])})
    columns = {"pay": np.array(["low.", "high."]), "job": np.array(["A.", "b."])}
    report = gb.owner.seal(columns, owner.key, second := owner.path(), like=first)
    assert box.decrypt(box.load(second, key=owner.key)[["pay", "job"]]).tolist() == [
        [1, -1],
        [0, -1],
    ]
    assert ["full stop" in report.notes[0], report.notes[1].startswith("WARNING")] == [True, True]
