"""Mock rows seal to the real table's public columns, so the same code runs on both."""

import csv
import datetime as dt
import shlex
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support import ROOT
from texts import like_bert, saved

import glovebox as gb
from glovebox.cli.main import main
from glovebox.owner.mocking.cells import as_frame, as_stored
from glovebox.owner.schemas.from_header import table_header
from glovebox.sealed.header import Column

FIXTURES = ROOT / "tests" / "sealed" / "fixtures"
REQUIRED = {"required": True}
SCHEMA = {
    "fields": [
        {"name": "who", "type": "string", "glovebox:role": "id", "constraints": {"maxLength": 8}},
        {"name": "age", "type": "integer", "constraints": {"minimum": 18, "maximum": 90}},
        {"name": "kids", "type": "integer", "constraints": {"enum": [0, 3, 1, 2], **REQUIRED}},
        {"name": "rate", "type": "number", "constraints": {"minimum": -0.5, "maximum": 0.25}},
        {"name": "job", "type": "string", "categories": ["nurse", "=1+1", "NA", ' a, "b"', "-x"]},
        {"name": "zone", "type": "integer", "categories": [10, 2], "constraints": REQUIRED},
        {"name": "smokes", "type": "boolean"},
        {"name": "+ill", "type": "boolean", "constraints": REQUIRED},
        {
            "name": "born",
            "type": "date",
            "format": "%d/%m/%Y",
            "constraints": {"minimum": "01/01/1930", "maximum": "31/12/2005", **REQUIRED},
        },
        {"name": "seen", "type": "datetime"},
        {"name": "woke", "type": "time"},
        {"name": "lag", "type": "duration", "constraints": {"minimum": "-P2D", "maximum": "P2D"}},
    ]
}
ROWS = """who,age,kids,rate,job,zone,smokes,+ill,born,seen,woke,lag
a,30,1,0.1,nurse,10,true,true,02/03/1990,2020-01-01T10:00:00,07:00:00,PT1H
b,,0,-0.2,,2,,false,04/05/1970,,,
c,70,2,0.2,NA,2,false,false,04/05/1950,2021-01-01T11:00:00,08:30:00,PT2H
"""
TYPED = {
    "id": ["x" * 60, "y", "z"],
    "small": np.array([1, 2, 3], "i4"),
    "single": np.array([1, 2, 3], "f4"),
    "flag": [True, False, True],
    "secret": ["Zanzibar", "Yukon", ""],
    "shown": ["b", "", "a"],
    "empty": ["", "", ""],
    "day": [dt.date(2020, 1, 1), None, dt.date(2020, 1, 2)],
    "moment": np.array([0, 1, 2], "M8[s]"),
    "clock": [dt.time(1), dt.time(2), dt.time(3)],
    "span": np.array([0, 1, 2], "m8[s]"),
}
ARRAYS = {"image": np.ones((3, 2, 4), "f4"), "one": np.ones((3, 1), "i4"), "y": [0, 1, 1]}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """A folder of sealed tables. Their key is gone."""
    folder = tmp_path_factory.mktemp("real")
    key, tokenizer = folder / "key", saved(like_bert(), folder)
    (folder / "rows.csv").write_text(ROWS)
    (folder / "bare.csv").write_text("1,2.5,a\n2,3.5,b\n3,4.5,a\n")
    gb.owner.keygen(key)
    sealing = {
        "declared": (folder / "rows.csv", {"schema": SCHEMA}),
        "typed": (
            TYPED,
            {"id": "id", "publish": ["shown", "empty"], "range": {"single": (0, 0.1)}},
        ),
        "arrays": (ARRAYS, {}),
        "headless": (folder / "bare.csv", {"header": False}),
        "lone": ({"=x": [1.5, 2.5]}, {}),
        "text": (
            {"note": ["good film", ""], "y": [0, 1]},
            {"text": "note", "tokenizer": tokenizer, "max_tokens": 6},
        ),
    }
    for name, (source, options) in sealing.items():
        gb.owner.seal(source, key, folder / f"{name}.sealed", **options)
    for version in ("v1", "v1_adapted", "v2", "v4"):
        shutil.copy(FIXTURES / version / "table.sealed", folder / f"{version}.sealed")
    key.unlink()
    return folder


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def mocked(sealed, **options):
    gb.owner.mock(sealed, "mock.sealed", **options)
    return gb.owner.open("mock.sealed", "mock.key")


def tokenizer_of(real, name):
    paths = {"text": real / "tokenizer.json", "v4": FIXTURES / "v4" / "tokenizer.json"}
    return paths.get(name)


@pytest.mark.parametrize("options", [{"rows": 1}, {"rows": 200, "gaps": 0.2}], ids=["1", "200"])
@pytest.mark.parametrize(
    "name",
    ["declared", "typed", "arrays", "headless", "lone", "text", "v1", "v1_adapted", "v2", "v4"],
)
def test_every_output_seals_to_the_same_columns_and_the_same_values(real, name, options):
    sealed = real / f"{name}.sealed"
    columns, direct = table_header(sealed).columns, mocked(sealed, **options)
    assert table_header("mock.sealed").columns == columns
    has_arrays = any(column.kind == "number" and column.shape for column in columns)
    # In a text file, a row with no value at all is a blank line.
    may_be_blank = len(columns) <= 3 and "gaps" in options and name != "headless"
    for plain in ["mock.parquet", *["mock.csv"] * (not has_arrays and not may_be_blank)]:
        gb.owner.mock(sealed, plain, **options)
        report = gb.owner.seal(
            plain, "mock.key", "again.sealed", schema=sealed, tokenizer=tokenizer_of(real, name)
        )
        assert table_header("again.sealed").columns == columns
        assert report.rows == options["rows"]
        assert not [note for note in report.notes if " lacks " not in note and "cut" not in note]
        again = gb.owner.open("again.sealed", "mock.key")
        for column in columns:
            if column.kind != "text":
                np.testing.assert_array_equal(again[column.name], direct[column.name], column.name)


def test_the_owners_own_schema_takes_the_mock_rows_too(real):
    direct = mocked(real / "declared.sealed", rows=50, gaps=0.1)
    gb.owner.mock(real / "declared.sealed", "mock.csv", rows=50, gaps=0.1)
    report = gb.owner.seal("mock.csv", "mock.key", "again.sealed", schema=SCHEMA)
    assert report.schema == table_header(real / "declared.sealed").columns
    np.testing.assert_equal(gb.owner.open("again.sealed", "mock.key"), direct)


def test_no_cell_is_a_formula(real):
    gb.owner.mock(real / "declared.sealed", "mock.csv", rows=50)
    with open("mock.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert "'+ill" in rows[0]
    assert {row["job"] for row in rows} == {"nurse", "'=1+1", "NA", ' a, "b"', "'-x"}


def test_values_are_plausible(real):
    rows = mocked(real / "declared.sealed", rows=2000)
    assert set(rows["age"]) == set(range(18, 91))
    assert set(rows["kids"]) == {0, 1, 2, 3}
    assert set(rows["smokes"]) == set(rows["+ill"]) == {0, 1}
    assert -0.5 <= rows["rate"].min() < -0.49 < 0.24 < rows["rate"].max() <= 0.25
    years = rows["born"].astype("M8[s]").astype("M8[Y]").astype(int) + 1970
    assert (years.min(), years.max(), set(rows["born"] % 86400)) == (1930, 2005, {0})
    assert 0 <= rows["woke"].min() < rows["woke"].max() < 86400
    assert sorted(rows["who"]) == sorted(f"id{n}" for n in range(1, 2001))
    assert "" not in rows["job"]
    assert abs(np.corrcoef(rows["age"], rows["rate"])[0, 1]) < 0.1


def test_gaps_are_where_a_column_can_hold_them(real):
    rows = pd.DataFrame(mocked(real / "declared.sealed", rows=2000, gaps=0.25))
    shares = (rows.isna() | (rows == "")).mean()
    required = ["kids", "zone", "+ill", "born"]
    assert not shares[required].any()
    assert shares.drop(required).between(0.2, 0.3).all()


def test_every_category_has_a_row_if_there_is_room(real):
    rows = mocked(real / "typed.sealed")
    assert sorted(rows["secret"]) == ["category_1", "category_2", "category_3"]
    assert sorted(rows["shown"]) == ["", "a", "b"]
    assert rows["single"].astype(float).max() <= 0.1


def test_tokens_lie_between_the_special_ones(real):
    tokens = mocked(real / "text.sealed", rows=1000)["note"]
    tokenizer = table_header(real / "text.sealed").columns[0].tokenizer
    lengths = (tokens != -1).sum(1)
    assert set(lengths) == {3, 4, 5, 6}
    assert {(row[0], row[n - 1]) for row, n in zip(tokens, lengths, strict=True)} == {
        tokenizer.empty
    }
    assert tokens.max() == tokenizer.vocab_size - 1


def test_the_rows_follow_from_the_header_and_the_seed(real, tmp_path):
    (tmp_path / "header").write_bytes(table_header(real / "declared.sealed").raw)
    first = mocked(real / "declared.sealed", rows=20)
    np.testing.assert_equal(mocked("header", rows=20), first)
    assert (mocked("header", rows=20, seed=1)["rate"] != first["rate"]).all()


def test_rows_in_several_parts_do_not_repeat_and_their_statistics_are_sealed(real, box):
    rows = mocked(real / "lone.sealed", rows=70_000, range={"=x": (5, 6)})["=x"]
    assert 5 <= rows.min() < rows.max() <= 6
    assert abs(np.corrcoef(rows[:30_000], rows[32_768:62_768])[0, 1]) < 0.05
    features = box.decrypt(box.load("mock.sealed", key="mock.key").features(["=x"]))
    np.testing.assert_allclose(features[:, 0], (rows - rows.mean()) / rows.std(), atol=1e-5)


def analysis(box, table, other):
    adults = table[(table["age"] >= 21) & (table["job"] != "=1+1") & (table["born"] < "2000-01-01")]
    both = table.merge(other.loc[:, ["id", "secret"]], left_on="who", right_on="id", how="inner")
    columns = ["age", "job", "zone", "kids", "smokes", "+ill"]
    return box.decrypt(
        {
            "features": table.features(columns, ranges="schema", categorical=["kids"]),
            "groups": adults.groupby("zone").agg(age=("age", "mean")),
            "matches": both["zone"].count(),
            "named": (other["secret"] == "Yukon").sum(),
            "rows": table,
        }
    )


def test_the_same_code_runs_on_real_and_on_mock_tables(box, tmp_path):
    (tmp_path / "rows.csv").write_text(ROWS)
    gb.owner.keygen("real.key")
    gb.owner.seal("rows.csv", "real.key", "real0.sealed", schema=SCHEMA)
    gb.owner.seal(TYPED | {"id": ["c", "b", "a"]}, "real.key", "real1.sealed", id="id")
    found = {}
    for n in "01":
        gb.owner.mock(f"real{n}.sealed", f"mock{n}.sealed")
    for kind in ("real", "mock"):
        tables = [box.load(f"{kind}{n}.sealed", key=f"{kind}.key") for n in "01"]
        found[kind] = analysis(box, *tables)
    real, mock = found.values()
    assert real["features"].shape == mock["features"].shape == (3, 15)
    assert real["matches"] == mock["matches"] == 3
    assert (real["named"], mock["named"]) == (1, 0)
    assert real["rows"].dtypes.equals(mock["rows"].dtypes)
    assert real["groups"].columns.equals(mock["groups"].columns)


def test_a_frame_of_codes_and_numbers_seals_with_the_header(real):
    header = table_header(real / "declared.sealed")
    columns = header.columns[1:]
    given = {
        "age": [17, np.nan],
        "kids": [1.6, 9],
        "rate": [0.1, 1],
        "job": [1, 5],
        "zone": [1, 0],
        "smokes": [1, np.nan],
        "+ill": [0.2, 0.9],
        "born": [90_000, -1e12],
        "seen": [1.5, np.nan],
        "woke": [3600, 1e6],
        "lag": [-60, np.nan],
    }
    frame = as_frame(columns, [np.array(values) for values in given.values()])
    gb.owner.keygen("mine.key")
    report = gb.owner.seal(frame, "mine.key", "out", schema=real / "declared.sealed", drop="who")
    assert report.schema == columns
    expected = given | {"age": [18, np.nan], "kids": [2, 3], "rate": [0.1, 0.25], "+ill": [0, 1]}
    expected |= {"job": ["=1+1", ""], "zone": ["2", "10"], "woke": [3600, 86399]}
    expected["born"] = [86400, header.columns[8].range[0]]
    found = gb.owner.open("out", "mine.key")
    np.testing.assert_equal({name: found[name].tolist() for name in found}, expected)


@pytest.mark.filterwarnings("ignore:Texts and arrays are not learned", "ignore:.* mostly noise")
@pytest.mark.parametrize("name", ["declared", "arrays"])
def test_a_decrypted_table_and_synthetic_rows_seal_with_the_header(real, box, name):
    sealed = real / f"{name}.sealed"
    rows = mocked(sealed, rows=30, gaps=0.1)
    table = box.load("mock.sealed", key="mock.key")
    gb.owner.seal(box.decrypt(table), "mock.key", "again", schema=sealed)
    np.testing.assert_equal(gb.owner.open("again", "mock.key"), rows)

    lacking = {"declared": {"seen": (0, 1e9), "woke": (0, 86399)}, "arrays": {"y": (0, 100)}}
    fake = table.synthesize(privacy=gb.Privacy(1, 1e-6), rows=30, ranges=lacking[name])
    report = gb.owner.seal(fake, "mock.key", "fake", schema=sealed)
    assert report.schema == table_header(sealed).columns
    assert not [note for note in report.notes if " lacks " not in note]


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "float64"])
def test_a_range_beyond_the_dtype_does_not_overflow(dtype):
    column = Column("x", "number", dtype, range=(-1e308, 1e308))
    low, high = as_stored(column, np.array([-np.inf, np.inf]))
    assert -np.inf < low < -2e9 < 2e9 < high < np.inf
    assert as_stored(replace(column, range=None), np.array([7.0])) == 7


def test_a_second_table_is_sealed_like_the_first_mock_one(real):
    sealed = real / "typed.sealed"
    gb.owner.mock(sealed, "train.sealed")
    gb.owner.mock(sealed, "test.parquet", seed=1)
    report = gb.owner.seal("test.parquet", "mock.key", "test", schema=sealed, like="train.sealed")
    assert report.schema == table_header(sealed).columns
    assert not [note for note in report.notes if " lacks " not in note]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"secret": ["Yukon"] * 3}, "names are secret .* category_1 to category_3.* --like"),
        ({"shown": ["A", "B", "a"]}, "Spell them as the table given to --schema does"),
        ({"small": [1, 2, 2**31]}, "'small': 1 cell.* int32 in the table given to --schema"),
        ({"small": [1, 2, None]}, "holds no gap there"),
        ({"clock": np.array([86400, -1, 1], "m8[s]")}, "'clock': 2 cells"),
    ],
)
def test_rows_that_do_not_fit_the_header_are_refused(real, changes, message):
    gb.owner.keygen("mine.key")
    rows = TYPED | {"secret": ["category_1"] * 3} | changes
    with pytest.raises(gb.TableError, match=message):
        gb.owner.seal(rows, "mine.key", "out", schema=real / "typed.sealed")


def test_a_tokenizer_is_never_fetched_on_a_headers_word(real):
    gb.owner.keygen("mine.key")
    with pytest.raises(gb.TableError, match=r"given to --schema .* nothing is fetched"):
        gb.owner.seal({"note": ["a"], "y": [1]}, "mine.key", "out", schema=real / "text.sealed")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("v1/result.sealed -o out.csv", "a sealed result, not a table"),
        ("v1/checkpoint.sealed -o out.csv", "a sealed checkpoint, not a table"),
        ("scorer1/scorer.sealed -o out.csv", "a sealed scorer, not a table"),
        ("v1/owner.key -o out.csv", "not a sealed file"),
        ("short -o out.csv", "its header says"),
        ("shorter -o out.csv", "cut short within its header"),
        ("absent -o out.csv", "Check the path"),
        ("table -o out.txt", "End the output's name in .sealed"),
        ("table -o out.csv", "'image', 'one' has an array in each row"),
        ("table -o out.parquet --key k", "need no --key"),
        ("table -o out.sealed --key k", "k: No such file"),
        ("table -o absent/out.sealed", "Check the path"),
        ("table -o out.sealed --rows 0", "--rows takes a whole number from 1 to 100,000,000"),
        ("table -o out.sealed --rows 1000000000000", "--rows takes"),
        ("table -o out.sealed --seed -1", "--seed takes"),
        ("table -o out.sealed --gaps 5", "--gaps takes a share"),
        ("table -o out.sealed --gaps nan", "--gaps takes a share"),
        ("table -o out.sealed --range z 0 1", "--range names 'z'"),
        ("table -o out.sealed --range y 1 0", "the lower first"),
        ("other.sealed -o other.sealed", "also an input"),
        ("table -o other.sealed", "mock rows never replace one"),
        ("table -o key.parquet", "a key is never overwritten"),
    ],
)
def test_refusals_name_the_cause_and_change_nothing(real, tmp_path, capsys, arguments, message):
    data = (real / "arrays.sealed").read_bytes()
    files = {"table": data, "other.sealed": data, "short": data[:-1], "shorter": data[:40]}
    files["key.parquet"] = (FIXTURES / "v1" / "owner.key").read_bytes()
    for name, contents in files.items():
        (tmp_path / name).write_bytes(contents)
    source, *flags = arguments.split()
    assert main(["mock", str(FIXTURES / source) if "/" in source else source, *flags]) == 1
    assert message in capsys.readouterr().err
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_a_mock_key_does_not_let_a_real_table_be_replaced(real):
    gb.owner.mock(real / "typed.sealed", "mock.sealed")
    shutil.copy(real / "lone.sealed", "lone.sealed")
    with pytest.raises(FileExistsError, match="under another key"):
        gb.owner.mock(real / "typed.sealed", "lone.sealed")


def test_the_printed_next_steps_work(real, capsys, box):
    shutil.copy(real / "typed.sealed", "my table.sealed")
    assert main(["mock", "my table.sealed", "-o", "mock.csv"]) == 0
    printed = capsys.readouterr().out
    assert "names of 'secret' are secret" in printed
    assert "No range is public for 'small', 'day'," in printed
    commands = [line for line in printed.splitlines() if line.startswith("  glovebox ")]
    assert [main(shlex.split(command)[1:]) for command in commands] == [0, 0]
    assert table_header("mock.sealed").columns == table_header("my table.sealed").columns

    assert main(["mock", "my table.sealed", "-o", "mock.sealed", "--rows", "7"]) == 0
    assert "gb.Enclave().load('mock.sealed', key='mock.key')" in capsys.readouterr().out
    assert len(box.load("mock.sealed", key="mock.key")) == 7
