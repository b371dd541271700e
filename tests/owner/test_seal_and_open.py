import csv
import datetime
import struct
import subprocess
import sys
import zipfile
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from whole_files import seal_arrays

from glovebox import owner
from glovebox.errors import IntegrityError, TableError, UnsupportedError
from glovebox.owner import categories
from glovebox.owner.reading import typed
from glovebox.owner.statistics import Moments
from glovebox.sealed.files import read_header, read_owner_key
from glovebox.sealed.header import Column
from glovebox.sealed.owner_table import OwnerTableReader

NAN = np.nan


@pytest.fixture(autouse=True)
def _folder_with_a_key(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    owner.keygen("key")


def round_trip(source, **options):
    owner.seal(source, "key", "table", **options)
    return owner.open("table", "key")


def as_the_enclave_reads(path):
    with open(path, "rb") as stream:
        header = read_header(stream)
        reader = OwnerTableReader(header, read_owner_key("key").table_key(header.tables[0]))
        (block,) = reader.feed(stream.read())
    reader.finish()
    return reader, block


def write_result(tmp_path, arrays):
    table = read_owner_key("key").new_table_key()
    (tmp_path / "result").write_bytes(b"".join(seal_arrays("result", arrays, [table])))


def test_a_sealed_file_holds_no_plaintext(tmp_path):
    (tmp_path / "t.csv").write_text("illness,pay,id\n" + "scurvy,1234.5678,987654321\n" * 500)
    report = owner.seal("t.csv", key="key", output="table")
    data = (tmp_path / "table").read_bytes()
    numbers = [struct.pack(f"{end}d", 1234.5678) for end in "<>"]
    numbers += [struct.pack(f"{end}i", 987654321) for end in "<>"]
    for secret in [b"scurvy", b"1234.5678", b"987654321", *numbers, bytes(16)]:
        assert secret not in data
    assert b"illness" in data
    assert report.rows == 500
    assert report.schema[0] == Column("illness", "category", "int32", (), 1, None)


def test_categories_are_sorted_with_the_missing_one_first_and_public_on_request():
    report = owner.seal({"c": ["b", None, "a", "B", ""]}, "key", "table", publish_categories=True)
    assert report.schema[0].category_names == ("", "B", "a", "b")
    assert as_the_enclave_reads("table")[1][0].tolist() == [3, 0, 2, 1, 0]


@pytest.mark.parametrize(
    ("given", "sealed"),
    [
        ("bool", "bool"),
        ("uint8", "int32"),
        ("int16", "int32"),
        ("uint32", "int64"),
        ("uint64", "int64"),
        (">i8", "int64"),
        ("float16", "float32"),
        ("float32", "float32"),
        ("longdouble", "float64"),
    ],
)
def test_arrays_keep_their_shape_and_values(given, sealed):
    images = np.arange(24).reshape(4, 3, 2).astype(given)
    np.testing.assert_array_equal(
        round_trip({"x": images})["x"], images.astype(sealed), strict=True
    )


@pytest.mark.parametrize("form", ["pandas", "pyarrow", "parquet"])
def test_typed_tables(form, monkeypatch):
    monkeypatch.setattr(typed, "_BATCH_BYTES", 1)
    frame = pd.DataFrame(
        {
            "id": [2**53 + 1, 0, 1],
            "count": pd.array([1, None, 3], "Int16"),
            "ratio": np.array([0.5, NAN, 2], np.float32),
            "zip": ["007", None, "NA"],
            "grade": pd.Categorical([20, 10, 20]),
            "when": pd.to_datetime(["1970-01-02", "1970-01-01", "1969-12-31"], utc=True),
            "day": [datetime.date(1970, 1, 2), None, datetime.date(1970, 1, 1)],
            "price": [Decimal("1.10"), Decimal("2.00"), None],
            "point": [[1, 2], [3, 4], [5, 6]],
        },
        index=[7, 3, 9],
    )
    frame.to_parquet("t.parquet")
    source = {"pandas": frame, "pyarrow": pa.Table.from_pandas(frame), "parquet": "t.parquet"}[form]
    expected = {
        "id": np.array([2**53 + 1, 0, 1]),
        "count": np.array([1, NAN, 3]),
        "ratio": np.array([0.5, NAN, 2], np.float32),
        "zip": np.array(["007", "", "NA"], object),
        "grade": np.array(["20", "10", "20"], object),
        "when": np.array([86400, 0, -86400]),
        "day": np.array([86400, NAN, 0]),
        "price": np.array([1.1, 2, NAN]),
        "point": np.array([[1, 2], [3, 4], [5, 6]]),
    }
    found = round_trip(source, categorical=["grade"] if form == "parquet" else [])
    assert list(found) == list(expected)
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, strict=True)


def test_a_named_index_and_a_mask_are_kept():
    frame = pd.DataFrame({"id": [5, 6], 0: [1.0, 2.0]}).set_index("id")
    assert {n: a.tolist() for n, a in round_trip(frame).items()} == {"id": [5, 6], "0": [1, 2]}
    masked = np.ma.array([1, 2], mask=[False, True])
    np.testing.assert_array_equal(round_trip({"x": masked})["x"], [1, NAN])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"x": np.array([2**63], np.uint64)}, "exactly"),
        ({"x": [2**53 + 1, None]}, "exactly"),
        ({"x": [2**53 + 1, 0.5]}, "Column 'x'"),
        ({"x": [Decimal("0.12345678901234567891")]}, "exactly"),
        ({"x": [1, "two"]}, "Column 'x'"),
        ({"x": [[1], [2, 3]]}, "different lengths"),
        ({"x": np.ones((2, 0))}, "empty"),
        ({"x": np.ones(2, complex)}, "Column 'x'"),
        ({"x": [b"raw"]}, "binary"),
        ({"x": 5}, "each row"),
        ({"x": "text"}, "each row"),
        ({"x": [1], "y": [1, 2]}, "same length"),
        ({"x": []}, "no rows"),
        ({}, "one column"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), "More than one"),
        (np.ones((2, 2)), "dict of arrays"),
    ],
)
def test_what_cannot_be_kept_exactly_is_refused(source, message):
    with pytest.raises(TableError, match=message):
        round_trip(source)


def test_text_options_are_not_silently_ignored():
    with pytest.raises(TableError, match="--missing is for text files"):
        round_trip({"x": [1, -999]}, missing=["-999"])


def test_a_damaged_parquet_file(tmp_path):
    pq.write_table(pa.table({"x": [1, 2]}), "t.parquet")
    (tmp_path / "t.parquet").write_bytes((tmp_path / "t.parquet").read_bytes()[:-20])
    with pytest.raises(TableError, match="Parquet"):
        round_trip("t.parquet")


def test_statistics_cover_the_finite_values():
    table = {"x": [1, NAN, 3, np.inf], "none": [NAN] * 4, "c": list("abab"), "m": np.eye(4)}
    owner.seal(table, "key", "table")
    expected = [[2, 1], [0, 0], [0, 0], [0.25, np.eye(4).std()]]
    np.testing.assert_allclose(as_the_enclave_reads("table")[0].statistics, expected)


@pytest.mark.parametrize(
    ("batches", "mean", "std"),
    [
        ([[1.7e308], [-1.7e308]], 0, 1.7e308),
        ([[1.7e308, -1.7e308]] * 3, 0, 1.7e308),
        ([[1e-300, 3e-300]], 2e-300, 1e-300),
        ([[1e15 + 1], [1e15 + 3], [1e15 + 1, 1e15 + 3]], 1e15 + 2, 1),
        ([[0.1] * 7, [0.1] * 70_001], 0.1, 0),
        ([[0.0, 0.0]], 0, 0),
    ],
    ids=["huge apart", "huge together", "tiny", "offset", "constant", "zeros"],
)
def test_statistics_are_stable(batches, mean, std):
    moments = Moments()
    for batch in batches:
        moments.add(np.array(batch))
    assert (moments.mean, moments.std) == pytest.approx((mean, std), rel=1e-12, abs=0)


def test_like_reuses_categories_statistics_order_and_types(tmp_path):
    owner.seal({"zip": ["007", "10", "x"], "pay": [0.5, 1.5, 2.5], "y": [0, 1, 0]}, "key", "first")
    (tmp_path / "t.csv").write_text("pay,zip\n100,10\n200,11\n")
    report = owner.seal("t.csv", "key", "second", like="first")
    first, _ = as_the_enclave_reads("first")
    second, (codes, pay) = as_the_enclave_reads("second")
    assert codes.tolist() == [1, -1]
    assert pay.dtype == np.float64
    assert second.category_names == first.category_names[:2]
    np.testing.assert_array_equal(second.statistics, first.statistics[:2])
    assert "no 'y'" in report.notes[0]
    assert "1 of 2 rows get code -1" in report.notes[1]
    assert owner.open("second", "key")["zip"].tolist() == ["10", "(unseen)"]


@pytest.mark.parametrize(
    ("second", "message"),
    [({"x": ["a"]}, "agree"), ({"z": [1]}, "no column 'z'"), ({"x": [2**53 + 1]}, "round")],
)
def test_like_refuses_a_table_that_is_not(second, message):
    owner.seal({"x": [0.5]}, "key", "first")
    with pytest.raises(TableError, match=message):
        round_trip(second, like="first")


def test_a_wrong_key_or_a_cut_file_writes_nothing(tmp_path):
    owner.seal({"x": [1, 2]}, "key", "table")
    owner.keygen("other")
    (tmp_path / "cut").write_bytes((tmp_path / "table").read_bytes()[:-1])
    for path, key in (("table", "other"), ("cut", "key")):
        with pytest.raises(IntegrityError, match=f"^{path}: "):
            owner.open(path, key, "out.csv")
    assert {path.name for path in tmp_path.iterdir()} == {"key", "other", "table", "cut"}


def test_csv_keeps_formulas_as_text(tmp_path):
    cells = ["=1+1", "@SUM(A1)", "-2+3", " +A1", "-5", "a=b"]
    owner.seal({"=name;=x": cells, "n": [-1.5] * 6}, "key", "table")
    assert owner.open("table", "key", "out.csv")["=name;=x"].tolist() == cells
    with open("out.csv", newline="") as stream:
        texts, numbers = zip(*csv.reader(stream), strict=True)
    assert texts == ("'=name;'=x", "'=1+1", "'@SUM(A1)", "'-2+3", "' +A1", "-5", "a=b")
    assert numbers[1] == "-1.5"
    assert (tmp_path / "out.csv").stat().st_mode & 0o777 == 0o600


def test_results_as_csv(tmp_path):
    score = np.array([[0.1], [NAN]], np.float32)
    write_result(tmp_path, {"score": score, "p": np.array([[1, 2], [3, 2**62 + 1]])})
    owner.open("result", "key", "out.CSV")
    assert (tmp_path / "out.CSV").read_text() == f"score,p[0],p[1]\n0.1,1,2\n,3,{2**62 + 1}\n"


def test_results_that_are_no_table_go_to_npz(tmp_path):
    write_result(tmp_path, {"file": np.array(0.5), "../w": np.ones((2, 3, 4))})
    for output in ("out.csv", "out.parquet", "out.xlsx"):
        with pytest.raises(UnsupportedError, match=r"\.npz"):
            owner.open("result", "key", output)
    owner.open("result", "key", "out.npz")
    with np.load("out.npz") as arrays, zipfile.ZipFile("out.npz") as archive:
        assert (arrays["file"], arrays["..%2Fw"].shape) == (0.5, (2, 3, 4))
        assert not any("/" in name for name in archive.namelist())


def test_parquet_output_seals_again_to_the_same_table():
    table = {"image": np.arange(24, dtype=np.float32).reshape(2, 3, 4), "label": ["=a", ""]}
    owner.seal(table, "key", "first")
    owner.open("first", "key", "out.parquet")
    found = round_trip("out.parquet")
    np.testing.assert_array_equal(found["image"], table["image"], strict=True)
    assert found["label"].tolist() == table["label"]


@pytest.mark.parametrize("form", ["csv", "frame"])
def test_drop_id_publish_and_range(form):
    frame = pd.DataFrame(
        {"name": list("abc"), "who": ["C0030", None, "007"], "age": [5, None, 130]}
    )
    frame = frame.assign(job=["x", "y", None], town=list("ppq"))
    frame.to_csv("t.csv", index=False)
    options = {"drop": ["name"], "id": ["who"], "publish": ["job"], "range": {"age": (0, 120)}}
    report = owner.seal(frame if form == "frame" else "t.csv", "key", "table", **options)
    assert report.schema == (
        Column("who", "id", "int64", (8,)),
        Column("age", "number", "float64", range=(0, 120)),
        Column("job", "category", "int32", (), 3, ("", "x", "y")),
        Column("town", "category", "int32", (), 2),
    )
    assert report.notes == (
        "Column 'age' has values outside its range: 1. They are sealed as they are.",
        *(f"Column {name!r} lacks 1 of its 3 values." for name in ("who", "age", "job")),
    )
    found = owner.open("table", "key")
    assert found["who"].tolist() == ["C0030", "", "007"]
    np.testing.assert_array_equal(found["age"], [5, NAN, 130])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"publish": ["n"]}, "'n' has none"),
        ({"publish": ["k"], "drop": ["k"]}, "--publish names 'k'"),
        ({"range": {"z": (0, 1)}}, "--range names 'z'"),
        ({"range": {"k": (0, 1)}}, "holds neither"),
        *(
            ({"range": {"n": pair}}, "two finite numbers")
            for pair in [(1, 1), (0, np.inf), "01", 5]
        ),
        ({"range": {"day": (1990, 2020)}}, "two finite times"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(options, message):
    with pytest.raises(TableError, match=message):
        round_trip({"n": [1], "k": ["a"], "day": [datetime.date(2000, 1, 1)]}, **options)


def test_long_ids_are_kept_whole_and_like_keeps_a_column_as_ids():
    owner.seal({"who": ["a"]}, "key", "first", id=["who"])
    ids = ["\xe9" * 50, "b"]
    assert round_trip({"who": ids}, like="first")["who"].tolist() == ids


def test_distinct_ids_take_no_more_memory_than_repeated_ones():
    code = "import sys, glovebox as gb; gb.owner.seal(sys.argv[1], 'key', 'table', id=['who'])"
    code += "; import resource; print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
    peaks = []
    for distinct in (3, 1_000_000):
        with open("t.csv", "w") as stream:
            stream.writelines(["who,n\n", *(f"person{n % distinct:07},1\n" for n in range(10**6))])
        peaks.append(int(subprocess.check_output([sys.executable, "-c", code, "t.csv"])))
    assert peaks[1] < 1.1 * peaks[0]


def test_an_ordered_categorical_keeps_its_codes():
    risk = pd.Categorical(["high", "low", None], ["low", "mid", "high"], ordered=True)
    assert round_trip(pd.DataFrame({"risk": risk}))["risk"].tolist() == ["high", "low", ""]
    assert as_the_enclave_reads("table")[1][0].tolist() == [2, 0, 3]


@pytest.mark.parametrize("searched", [False, True])
def test_codes_are_places_in_the_sorted_names(monkeypatch, searched):
    monkeypatch.setattr(typed, "_BATCH_BYTES", 500)
    if searched:
        monkeypatch.setattr(categories, "_MAX_HASHED", 1)
    letters = np.random.default_rng(0).choice(["", "a", "Z", "\uff5e", "\U0001f600"], (999, 4))
    cells = list(map("".join, letters))
    owner.seal({"k": cells}, "key", "table")
    reader, (codes,) = as_the_enclave_reads("table")
    assert reader.category_names == (names := tuple(sorted(set(cells))),)
    assert codes.tolist() == list(map(names.index, cells))


@pytest.mark.parametrize("rows", [10, 100_000])
def test_a_column_that_varies_only_by_rounding_is_constant(box, rows):
    x, exact = np.r_[0.1 + 0.2, np.full(rows - 1, 0.3)], np.resize([10**15 + 1, 10**15 + 3], rows)
    owner.seal({"x": x, "exact": exact, "time": 1.7e9 + np.resize([0, 0.01], rows)}, "key", "first")
    owner.seal({"x": [0.31]}, "key", "second", like="first")
    first, second = (box.load(path, key="key") for path in ("first", "second"))
    features = box.decrypt(first.features(list(first)))
    np.testing.assert_allclose(features[:2], [[0, -1, -1], [0, 1, 1]], rtol=1e-3)
    assert box.decrypt(second.features(["x"])).tolist() == [[0]]
