"""`glovebox schema`, and schemas that the frictionless package checks or writes."""

import datetime
import json
import shutil
from pathlib import Path

import frictionless
import numpy as np
import openpyxl
import pandas as pd
import pytest
from support import ROOT

import glovebox as gb

TABLES = ROOT.parent / "shared" / "data" / "tables"
NAMES = ["adult.data", "adult.test", "bank.csv", "criteo_10k.tsv", "criteo_2k.csv"]

# Columns that other tools can read too, given the draft.
STANDARD = {
    "whole": ["1", "-20", "300"],
    "long": [str(2**62 + 1), "5", "-7"],
    "gaps": ["1", "-", "NA"],
    "blank": ["", "", ""],
    "real": ["0.25", "1e-3", "?"],
    "thousands": ["1,234.5", "12", "1,000,000"],
    "commas": ["1.234,5", "0,25", ""],
    "money": ["$1,098.00", "$3.50", "$12.00"],
    "flag": ["true", "FALSE", ""],
    "zip": ["007", "10", "N/A"],
    "land": ["NA", "DE", ""],
    "job": ["caf\xe9", "=nurse", "NA"],
    "iso": ["2024-01-31", "1999-12-01", ""],
    "british": ["31/01/2024", "01/02/1950", "5/6/2007"],
    "american": ["01/31/2024 10:30", "01/02/2024 00:00", ""],
    "named": ["31 Jan 2024", "1 Feb 2024", "2 Mar 2024"],
    "instant": ["2024-01-31T09:30:00.25Z", "2024-01-31T09:30:00Z", ""],
}
OTHERS = {
    "mixed": ["31/01/2024", "2024-02-01", "3 Mar 2024"],
    "accounts": ["$(1,098.00)", " $-  ", "$5.00"],
    "weights": ["50 kg", "61.5 kg", "70 kg"],
    "shouts": ["tRUE", "false", "False"],
    "spaced": ["1 234", "12 000", "5"],
    "far": ["0001-01-01", "9999-12-31", "1970-01-01"],
    "huge": ["1e308", "-1e308", "inf"],
    "accents": ["cafe\u0301", "caf\xe9", "tea"],
}


@pytest.fixture(autouse=True)
def _folder_with_a_key(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gb.owner.keygen("key")


def opened(source, **options):
    opened.notes = gb.owner.seal(source, "key", "table", **options).notes
    return gb.owner.open("table", "key")


def check_draft(source, layout=(), **options):
    """A draft is valid, and seals its own table as no schema does, with no complaint."""
    report = gb.owner.schema(source, "s.json", **dict(layout), **options)
    assert json.loads(Path("s.json").read_bytes()) == report.schema
    assert frictionless.Schema.validate_descriptor("s.json").valid
    expected = opened(source, **dict(layout), **options)
    found = opened(source, schema="s.json", **dict(layout))
    assert list(found) == list(expected)
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], name)
    assert not [
        n for n in opened.notes if "did not fit" in n or "limits" in n or "Not checked" in n
    ]
    return report


def write(columns):
    pd.DataFrame({"n": [1, 2, 3], **columns}).to_csv("t.csv", index=False)
    return "t.csv"


@pytest.mark.parametrize("name", [*STANDARD, *OTHERS])
def test_a_draft_seals_its_own_file_to_the_same_values(name):
    check_draft(write({name: (STANDARD | OTHERS)[name]}), {"header": True})


@pytest.mark.parametrize("name", STANDARD)
def test_frictionless_finds_the_file_true_to_its_draft(name):
    gb.owner.schema(write({name: STANDARD[name]}), "s.json", header=True)
    report = frictionless.Resource("t.csv", schema="s.json", encoding="utf-8").validate()
    assert report.flatten(["note"]) == []


def test_a_draft_keeps_what_the_flags_settled():
    text = (
        "who;name;x;day;k;code\nNA;a;1.234;01/02/2024;1;007\n" + "x" * 60 + ";b;-9;03/04/2024;2;8\n"
    )
    Path("t.csv").write_text(text)
    flags = {"id": ["who"], "drop": ["name"], "categorical": ["k"], "numeric": ["code"]}
    check_draft("t.csv", decimal=",", date_order="mdy", missing=["-9"], **flags)


@pytest.mark.parametrize("form", ["frame", "parquet", "xlsx"])
def test_drafts_of_typed_tables(form):
    frame = pd.DataFrame(
        {
            "count": pd.array([1, None, 3], "Int16"),
            "ratio": np.array([0.1, np.nan, 0.7], np.float32),
            "flag": [True, False, True],
            "zip": ["007", None, "NA"],
            "risk": pd.Categorical(["high", "low", None], ["low", "mid", "high"], True),
            "day": [datetime.date(1970, 1, 2), None, datetime.date(1969, 1, 1)],
            "when": pd.to_datetime(["2024-01-31 09:30", "2024-02-01 10:00", None]),
            "wakes": [datetime.time(7, 30), None, datetime.time(8)],
        }
    )
    if form == "xlsx":
        frame.to_excel("t.xlsx", index=False)
        assert openpyxl.load_workbook("t.xlsx").active["F2"].is_date
        check_draft("t.xlsx")
        return
    frame = frame.assign(point=[[1, 2], [3, 4], [5, 6]], spaced=[" a", "a", "N/A"], raw=[b""] * 3)
    frame[" lasted "] = pd.to_timedelta([1.5, None, 90], "s")
    frame.to_parquet("t.parquet")
    fields = check_draft(frame if form == "frame" else "t.parquet", drop=["raw"]).schema["fields"]
    assert fields[4]["categories"] == ["low", "mid", "high"]


def test_a_draft_says_what_it_took_from_the_data(tmp_path):
    table = {"age": [17, 90, *[40] * 28], "job": ["actor", *["clerk"] * 29]}
    table |= {"name": [f"person {n}" for n in range(30)], "share": np.linspace(0.013, 0.57, 30)}
    report = gb.owner.schema(table, "s.json")
    age, job, name, share = report.schema["fields"]
    assert age["constraints"] == {"minimum": 10, "maximum": 90}
    assert share["constraints"] == {"minimum": 0, "maximum": 0.6}
    assert (age["glovebox:fromData"], job["glovebox:fromData"]) == (
        "minimum, maximum",
        "categories",
    )
    assert name == {"name": "name", "type": "string"}
    notes = " ".join(report.notes)
    assert "categories of 'job' were taken" in notes
    assert "'job' has categories that occur in fewer than 5 rows: 1" in notes
    assert "ranges of 'age', 'share' were taken" in notes
    assert "No categories are listed for 'name'" in notes
    assert (tmp_path / "s.json").stat().st_mode & 0o777 == 0o600
    opened(table, schema="s.json")
    assert "of 'age', 'job', 'share' as taken from the data" in opened.notes[0]
    listed = gb.owner.schema(table, "s.json", categorical=["name"]).schema["fields"][2]
    assert listed["categories"] == sorted(table["name"])


def generated(name):
    """A table with the layout and the kinds of cells of the public one of that name."""
    random = np.random.default_rng(0)
    counts = pd.DataFrame(random.integers(0, 4, (300, 6)) ** 5).add_prefix("n")
    if name.startswith("criteo"):
        hashes = random.choice([f"{n:08x}" for n in random.integers(2**31, 2**32, 30)], (300, 4))
        frame = counts.astype("Int64").join(pd.DataFrame(hashes).add_prefix("h"))
        frame = frame.mask(random.random(frame.shape) < 0.2)
        if name.endswith("csv"):
            return frame.astype({"n1": float}).to_csv(index=False)
        return frame.to_csv(index=False, sep="\t", header=False)
    frame = counts.assign(job=random.choice(["clerk", "?", "self-employed"], 300), pay=">50K")
    if name == "bank.csv":
        return frame.to_csv(index=False, sep=";", quoting=2)
    rows = frame.to_csv(index=False, header=False).replace(",", ", ")
    return rows + "\n" if name == "adult.data" else "|A title\n" + rows.replace("\n", ".\n")


@pytest.fixture(params=[(name, real) for real in (False, True) for name in NAMES], ids=str)
def table(request):
    name, real = request.param
    if not real:
        Path(name).write_text(generated(name))
    elif TABLES.exists():
        shutil.copyfile(TABLES / name, name)
    else:
        pytest.skip("needs the public tables beside the repository")
    return name


def test_drafts_of_whole_tables(table):
    check_draft(table)


@pytest.mark.parametrize("told", [True, False], ids=["told of the header", "guessing"])
def test_schemas_that_frictionless_infers_seal_their_tables(table, told):
    has_header = table.endswith(".csv")
    dialect = frictionless.Dialect(header=has_header, comment_char="|") if told else None
    dialect = dialect or frictionless.Dialect()
    format = "tsv" if table.endswith("tsv") else "csv"
    frictionless.Resource.describe(table, format=format, dialect=dialect).schema.to_json("s.json")
    expected, found = opened(table), opened(table, schema="s.json")
    # Left to guess, it takes the first row for the names.
    lost = int(not told and not has_header)
    assert any("look like a row of data" in note for note in opened.notes) == bool(lost)
    for ours, theirs in zip(expected.values(), found.values(), strict=True):
        theirs = np.where(theirs == "?", "", theirs) if theirs.dtype == object else theirs
        np.testing.assert_array_equal(theirs, ours[lost:])
