"""`seal --schema`: what a Table Schema can say, and what the owner is told."""

import datetime
import json
import re
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from support import ROOT

import glovebox as gb
from glovebox.cli.main import main
from glovebox.errors import TableError
from glovebox.owner.schemas import spool
from glovebox.sealed.files import read_header, read_owner_key
from glovebox.sealed.header import Column
from glovebox.sealed.owner_table import OwnerTableReader

NAN = np.nan
REQUIRED = {"constraints": {"required": True}}
DAY = 86_400


@pytest.fixture(autouse=True)
def _folder_with_a_key(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gb.owner.keygen("key")


def stored(path="table"):
    with open(path, "rb") as stream:
        header = read_header(stream)
        reader = OwnerTableReader(header, read_owner_key("key").table_key(header.tables[0]))
        columns = map(np.concatenate, zip(*reader.feed(stream.read()), strict=True))
    return dict(zip((column.name for column in header.columns), columns, strict=True))


def seal(source, schema, **options):
    if isinstance(source, str):
        Path("t.csv").write_text(source, encoding="utf-8")
        source = Path("t.csv")
    schema = {"fields": schema} if isinstance(schema, list) else schema
    return gb.owner.seal(source, "key", "table", schema=schema, **options)


def seal_cells(field, cells, **options):
    text = "n|x\n" + "".join(f"{n}|{cell}\n" for n, cell in enumerate(cells))
    return seal(text, [{"name": "n", "type": "integer"}, {"name": "x", **field}], **options)


@pytest.mark.parametrize(
    ("field", "cells", "expected"),
    [
        ({"type": "integer"}, ["7", "", "-3.0", "007"], [7, NAN, -3, 7]),
        ({"type": "integer", **REQUIRED}, [2**53 + 1, -1], [2**53 + 1, -1]),
        ({"type": "integer", "groupChar": "."}, ["1.234", "5"], [1234.0, 5]),
        ({"type": "number"}, ["1.234", "NaN", "-INF", "1E3"], [1.234, NAN, -np.inf, 1000]),
        ({"type": "number", "decimalChar": ",", "groupChar": "."}, ["1.234", "0,5"], [1234, 0.5]),
        ({"type": "number", "groupChar": " "}, ["1 234.5"], [1234.5]),
        ({"type": "number", "bareNumber": False}, ["95%", "\u20ac9.5", "EUR 3"], [95, 9.5, 3]),
        ({"type": "number", "missingValues": ["-99"]}, ["-99", "-9"], [NAN, -9]),
        ({"type": "number", "missingValues": [{"value": "x", "label": "y"}]}, ["x", 1], [NAN, 1]),
        ({"type": "boolean"}, ["true", "0", ""], [1, 0, NAN]),
        ({"type": "boolean", "trueValues": ["ja"], **REQUIRED}, ["ja", "false"], [True, False]),
        ({"type": "year"}, ["2024"], [2024.0]),
        ({"type": "yearmonth", **REQUIRED}, ["1970-02", "1970-01-01"], [31 * DAY, 0]),
        ({"type": "date", **REQUIRED}, ["1970-01-02", "1970-01-03 00:00:00"], [DAY, 2 * DAY]),
        ({"type": "date", "format": "%m/%d/%Y"}, ["01/02/1970", "1970-01-03"], [DAY, 2.0 * DAY]),
        ({"type": "date", "format": "fmt:%d.%m.%y"}, ["02.01.70"], [1.0 * DAY]),
        (
            {"type": "date", "format": "%Y-%d-%m"},
            ["1970-02-01"] * 2 + ["1970-01-13"],
            [DAY, DAY, NAN],
        ),
        ({"type": "date", "format": "any"}, ["2 Jan 1970"] * 2 + ["13/01/1970"], [DAY, DAY, NAN]),
        ({"type": "datetime"}, ["1970-01-01T02:00:00.5+01:00"], [3600.5]),
        ({"type": "time"}, ["01:00:30"], [3630.0]),
        ({"type": "duration"}, ["P1DT1H", "PT1M", "P1M"], [DAY + 3600, 60, NAN]),
    ],
)
def test_types_and_formats(field, cells, expected):
    column = seal_cells(field, cells).schema[1]
    np.testing.assert_array_equal(stored()["x"], np.array(expected), strict=True)
    temporal = field["type"].replace("yearmonth", "date")
    assert column.temporal == (temporal if temporal in "datetime duration" else None)
    assert column.declared


@pytest.mark.parametrize(
    "spelling",
    [
        {"type": "string", "categories": ["low", "caf\xe9", "high"]},
        {"type": "string", "constraints": {"enum": ["low", "caf\xe9", "high"]}},
        {"categories": [{"value": name, "label": "?"} for name in ("low", "caf\xe9", "high")]},
    ],
)
def test_codes_are_places_in_the_list_and_the_missing_one_is_last(spelling):
    report = seal_cells(spelling, ["high", " low ", "", "cafe\u0301", "other"])
    names = ("low", "caf\xe9", "high", "")
    assert report.schema[1] == Column("x", "category", "int32", (), 4, names, declared=True)
    assert stored()["x"].tolist() == [2, 0, 3, 1, -1]
    assert "Column 'x' lacks 1 of its 5 values." in report.notes


def test_a_required_category_has_no_missing_code():
    report = seal_cells({"type": "integer", "categories": [20, 10], **REQUIRED}, [10, "020", ""])
    assert report.schema[1].category_names == ("20", "10")
    assert stored()["x"].tolist() == [1, 0, -1]
    assert "is required, but 1 cell, in line 4, had no value" in report.notes[0]


def test_two_owners_with_one_schema_get_equal_codes():
    fields = [{"name": "job", "categories": ["a", "b", "c"]}, {"name": "n", "type": "integer"}]
    first = seal("job,n\nc,1\nb,2\n", fields).schema, stored()["job"].tolist()
    Path("key").unlink()
    gb.owner.keygen("key")
    second = seal(pd.DataFrame({"n": [0.0, None], "job": ["c ", "b"]}), fields).schema
    assert first == (second, stored()["job"].tolist())


def test_strings_without_categories_are_not_declared():
    report = seal_cells({"type": "string", "missingValues": ["?"]}, ["b", "?", "a", "NA"])
    assert report.schema[1] == Column("x", "category", "int32", (), 4)
    assert gb.owner.open("table", "key")["x"].tolist() == ["b", "", "a", "NA"]
    assert "lists no categories for 'x'" in report.notes[0]


@pytest.mark.parametrize(
    ("field", "options"),
    [
        ({"type": "string"}, {"id": "x"}),
        ({"type": "integer", "glovebox:role": "id"}, {}),
        ({"type": "string", "format": "uuid"}, {}),
        ({"type": "string", "constraints": {"unique": True}}, {}),
    ],
)
def test_ids(field, options):
    column = seal_cells(field, ["007", "", "C30"], **options).schema[1]
    assert column == Column("x", "id", "int64", (8,), declared=True)
    assert gb.owner.open("table", "key")["x"].tolist() == ["007", "", "C30"]


def test_an_id_longer_than_its_field_allows_is_counted():
    field = {"glovebox:role": "id", "constraints": {"maxLength": 8}}
    report = seal_cells(field, ["12345678", "123456789", "123456780"])
    assert report.schema[1].shape == (3,)
    assert "ids of over 8 bytes: 2" in report.notes[0]
    assert len(np.unique(stored()["x"], axis=0)) == 3


@pytest.mark.parametrize(
    ("field", "cells", "bounds", "outside"),
    [
        ({"minimum": 0, "maximum": 9.5}, [0, 10, -1, ""], (0, 9.5), "2 cells, from line 3"),
        ({"exclusiveMinimum": "0", "maximum": "5"}, [1, 0], (0, 5), "1 cell, in line 3"),
        ({"enum": [2, 8, 4]}, [2, 3, ""], (2, 8), "1 cell, in line 3"),
        ({"minimum": 0}, [-1], None, "1 cell, in line 2"),
    ],
)
def test_values_beyond_the_limits_are_kept_and_counted(field, cells, bounds, outside):
    report = seal_cells({"type": "number", "constraints": field}, cells)
    assert report.schema[1].range == bounds
    assert f"'x': {outside}, broke its limits" in " ".join(report.notes)
    np.testing.assert_array_equal(stored()["x"], [NAN if cell == "" else cell for cell in cells])


def test_the_range_of_dates_is_in_seconds_and_a_flag_overrides_it():
    limits = {"minimum": "02/01/1970", "maximum": "1970-01-05"}
    field = {"type": "date", "format": "%d/%m/%Y", "constraints": limits}
    assert seal_cells(field, ["03/01/1970"]).schema[1].range == (DAY, 4 * DAY)
    given = {"x": ("1970-01-01", datetime.date(1970, 1, 9))}
    assert seal_cells(field, ["03/01/1970"], range=given).schema[1].range == (0, 8 * DAY)


MISFITS = [
    ({"type": "number"}, "1", "12,75", 'decimal mark is ","'),
    ({"type": "number"}, "1", "1,275.5", 'groupChar to ","'),
    ({"type": "number"}, "1", "1,275", "groupChar or as its decimalChar"),
    ({"type": "number"}, "1", "$1275", "bareNumber"),
    ({"type": "number"}, "1", "N/A", "look like gaps"),
    ({"type": "number"}, "1", "secret", "Check its type"),
    ({"type": "number", "glovebox:unit": "kg"}, "1 kg", "1275 lb", "unit is not"),
    ({"type": "integer"}, "1", "12.75", "make its type number"),
    ({"type": "integer"}, "1", str(2**53 + 1), "must be required"),
    ({"type": "boolean"}, "1", "oui", "trueValues"),
    ({"type": "date"}, "2024-01-02", "2024-01-02T10:30:00", "make its type datetime"),
    ({"type": "date"}, "2024-01-02", "01/02/2024", "day or the month first"),
    ({"type": "date"}, "2024-01-02", "2024-02-30", "that the times exist"),
    ({"type": "date", "format": "%d/%m/%Y"}, "01/02/2024", "01/31/2024", "have the month first"),
    ({"categories": ["nurse"]}, "nurse", "NURSE", "capitals"),
    ({"categories": ["nurse"]}, "nurse", "nurse.", "full stop"),
    ({"categories": ["a nurse"]}, "a nurse", "a\xa0nurse", "no-break"),
    ({"categories": ["a\u202fnurse"]}, "a\u202fnurse", "a nurse", "no-break"),
    ({"categories": ["nurse"]}, "nurse", "actor", "Add their names"),
]


@pytest.mark.parametrize(("field", "good", "bad", "cause"), MISFITS)
def test_misfits_are_counted_with_their_cause_and_refused_if_they_are_most(field, good, bad, cause):
    (note, *_) = seal_cells(field, [good, bad, good, bad]).notes
    assert note.startswith("Column 'x': 2 cells, from line 3, did not fit")
    assert cause in note
    assert bad not in note
    np.testing.assert_array_equal(stored()["x"][1::2], -1 if "categories" in field else NAN)
    before = Path("table").read_bytes()
    with pytest.raises(TableError, match=f"2 cells, from line 2.*most of its values.*{cause}"):
        seal_cells(field, [bad, good, "", "", bad])
    assert Path("table").read_bytes() == before


AMOUNT = {"type": "number", "bareNumber": False}
ANY_DATE = {"type": "date", "format": "any", "glovebox:dateOrder": "dmy"}
YEARS = ["01/02/29", "01/02/30", "31/12/68", "01/01/69", "", "31/02/55"]


@pytest.mark.parametrize(
    ("field", "cells", "note"),
    [
        ({"type": "date", "format": "%d/%m/%y"}, YEARS, "2 cells, from line 3, had a two-digit"),
        (ANY_DATE, [*YEARS, "1 Feb 55", "01/02/2055"], "3 cells, from line 3, had a two-digit"),
        (ANY_DATE, ["01/02/2055", "01/02/24"], None),
        (AMOUNT, ["$900K", "$1.5M", "\u20ac5"], "2 cells, from line 3, had another.*glovebox:unit"),
        (AMOUNT, ["", "10 CR", "10 DR"], "1 cell, in line 4, had another unit.* than line 3"),
        (AMOUNT, ["0", "0.15", "12%"], "1 cell, in line 3, had no unit, unlike line 4"),
        (AMOUNT, ["$5", "6", "($7)"], None),
        (AMOUNT, ["5 kg", "6 Kgs"], None),
        (
            {"type": "integer", "missingValues": ["-999", "0"]},
            ["-999", "-999.0", "5", "", "-999.00"],
            "2 cells, from line 3, had the value of the missing text '-999' in.*missingValues",
        ),
        (
            {"type": "datetime", "missingValues": ["1900-01-01"]},
            ["1900-01-01", "1900-01-01 00:00:00"],
            "1 cell, in line 3, had the value of the missing text",
        ),
        ({"type": "number", "missingValues": ["-999"]}, ["-999", "-999.5"], None),
    ],
)
def test_cells_that_fit_but_may_mean_something_else_are_counted(field, cells, note):
    found = [text for text in seal_cells(field, cells).notes if " had " in text]
    assert [bool(re.match(f"Column 'x': {note}", text)) for text in found] == [True] * bool(note)


@pytest.mark.parametrize(("cell", "problem"), [("", "had no value"), ("1.5", "did not fit")])
def test_a_required_integer_cannot_hold_a_gap(cell, problem):
    with pytest.raises(TableError, match=f"1 cell, in line 4, {problem}.*take required out"):
        seal_cells({"type": "integer", **REQUIRED}, [1, 2, cell])


def test_what_is_not_acted_on_is_named():
    fields = [
        {"name": "a", "type": "string", "format": "email", "constraints": {"pattern": ".*"}},
        {
            "name": "b",
            "type": "integer",
            "title": "B",
            "maximun": 5,
            "constraints": {"unique": True},
        },
    ]
    note = seal("a,b\nx,1\n", {"fields": fields, "primaryKey": "b", "foreignKeys": []}).notes[0]
    for part in ("'foreignKeys'", "'primaryKey'", "'pattern' of 'a'", "'format' of 'a'"):
        assert part in note
    assert "'unique' of 'b'; 'maximun' of 'b'" in note
    assert "title" not in note
    assert stored()["b"].dtype == np.int64


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ({"type": "float"}, "type is 'float', but must be one of"),
        ({"type": "geopoint"}, "geopoint cannot be sealed.*--drop x"),
        ({"type": "array", "glovebox:shape": [0]}, "sizes of 1 or more"),
        ({"categories": "a,b"}, "categories must be a list"),
        ({"categories": []}, "empty"),
        ({"categories": ["a", "a"]}, "'a' twice"),
        ({"categories": [["a"]]}, "texts in quotes"),
        ({"type": "integer", "categories": ["a"]}, "whole numbers"),
        ({"categories": ["NA"], "missingValues": ["NA"]}, "both a category and a missing value"),
        ({"type": "number", "decimalChar": ",", "groupChar": ","}, "differ from the decimal mark"),
        ({"type": "number", "bareNumber": "no"}, "true or false"),
        ({"type": "number", "constraints": {"minimum": 2, "maximum": 1}}, "above its maximum"),
        ({"type": "number", "constraints": {"minimum": "low"}}, "'low', is not a finite number"),
        ({"type": "number", "constraints": {"minimum": 10**400}}, "not a finite number"),
        ({"type": "date", "constraints": {"minimum": 1990}}, "not a finite date"),
        ({"type": "date", "format": "DD/MM/YYYY"}, "such as %Y"),
        ({"type": "date", "format": "%d/%M/%Y"}, "no month.*%M is minutes"),
        ({"type": "date", "format": "%Y-%M"}, "no hours.*%M is minutes"),
        ({"type": "date", "format": "%Y-%d"}, "a day but no month"),
        ({"type": "date", "format": "%Y-%m-%j"}, "the day of the year"),
        ({"type": "date", "format": "%D/%m/%Y"}, "twice.*the day is %d"),
        ({"type": "datetime", "format": "%d/%M/%Y %H:%M"}, "twice.*%M is minutes"),
        ({"type": "datetime", "format": "%Y-%M-%d %H:%m"}, "month within its time"),
        ({"type": "datetime", "format": "%Y-%m %H:%M"}, "no day"),
        ({"type": "time", "format": "%H:%m"}, "part of a date.*minutes are %M"),
        ({"type": "time", "format": "%h:%M"}, "hours are %H"),
        ({"type": "time", "format": "%M:%S"}, "no hours.*duration"),
        ({"type": "time", "format": "%H:%S"}, "no minutes"),
        ({"type": "duration", "format": "%d %H:%M"}, "only %H, %M, %S and %f"),
        ({"type": "boolean", "trueValues": ["0"]}, "both true and false"),
        ({"glovebox:role": "key"}, "id, text, drop"),
    ],
)
def test_a_faulty_field_is_refused_by_name(field, message):
    with pytest.raises(TableError, match=f"Field 'x': .*{message}"):
        seal_cells(field, ["1"])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"fields": [\n{"name": "x"},]}', "Line 2, character 15"),
        (b"fields:\n- name: x", "YAML"),
        (b'{"fields": [{"name": "\xe9"}]}', "UTF-8"),
        (b"[" * 100_000, "not JSON"),
        (b'{"fields": [{"name": "x", "categories": ["\\ud800"]}]}', "not JSON in UTF-8"),
        (b"[]", "must be an object"),
        (b'{"properties": {}}', "no Table Schema"),
        (b'{"fields": []}', "no fields"),
        (b'{"fields": [{"type": "string"}]}', "Field 1: it has no name"),
        (b'{"fields": [{"name": "x", "name": "y"}]}', "'name' twice"),
        (b'{"fields": [{"name": "x"}, {"name": "x"}]}', "More than one"),
        (b'{"fields": [{"name": "x"}], "primaryKey": ["y"]}', "primaryKey"),
        (b'{"resources": [{}, {}]}', "2 resources"),
        (b'{"schema": "other.json"}', "'other.json'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_file_is_refused(data, message):
    Path("s.json").write_bytes(data)
    with pytest.raises(TableError, match=f"^s.json: .*{message}"):
        seal("x\n1\n", "s.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_within_a_package_as_editors_save_it(encoding):
    resource = {
        "dialect": {"header": True},
        "schema": {"fields": [{"name": "\xe9", "type": "year"}]},
    }
    Path("s.json").write_text(json.dumps({"resources": [resource]}, ensure_ascii=False), encoding)
    assert "dialect went unused" in seal("\xe9\n2024\n", "s.json").notes[0]
    assert stored()["\xe9"].tolist() == [2024]


A_B = [{"name": "a", "type": "integer"}, {"name": "b", "type": "integer"}]


@pytest.mark.parametrize(
    ("text", "match", "options", "expected"),
    [
        ("b,a\n2,1\n", "exact", {}, {"a": [1], "b": [2]}),
        ("B,A\n2,1\n", "exact", {}, {"a": [1], "b": [2]}),
        ("Sales\nfor 2024\nB,A\n2,1\n", "exact", {}, {"a": [1], "b": [2]}),
        ("A,a,b\n0,1,2\n", "subset", {}, {"a": [1], "b": [2]}),
        ("1,2\n3,4\n", "exact", {}, {"a": [1, 3], "b": [2, 4]}),
        ("x,y\n1,2\n", "exact", {"skip_rows": 1, "header": False}, {"a": [1], "b": [2]}),
        ("a,c,b\n1,x,2\n", "subset", {}, {"a": [1], "b": [2]}),
        ("a,c,b\n1,x,2\n", "exact", {"drop": ["c", "a"]}, {"b": [2]}),
        ("b\n2\n", "superset", {}, {"b": [2]}),
        ("b\n2\n", "exact", {"drop": ["a"]}, {"b": [2]}),
        ("a,b,\n1,2,\n", "exact", {}, {"a": [1], "b": [2]}),
    ],
)
def test_columns_are_matched_by_name_or_else_by_position(text, match, options, expected):
    seal(text, {"fields": A_B, "fieldsMatch": match}, **options)
    assert [(name, x.tolist()) for name, x in stored().items()] == list(expected.items())


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("a,b,c\n1,2,3\n", {}, "no field for 'c'.*--drop c"),
        ("a,c\n1,2\n", {"header": True}, "lacks the schema's 'b', but has 'c'"),
        ("1,2,3\n4,5,6\n", {"header": False}, "3 columns|3 fields"),
        ("a,b\n1,2\n", {"drop": ["z"]}, "no column 'z'"),
        ("a,b\n1,2\n", {"id": ["z"]}, "no field 'z'"),
        ("a,b\n1,2\n", {"drop": ["a", "b"]}, "No column is left"),
        ("a,b\n1,2\n", {"categorical": ["a"]}, "--categorical a contradicts"),
        ({"a": [], "b": []}, {}, "no rows"),
        ({"a": np.ones((1, 2)), "b": [1]}, {}, "shape"),
        ({"a": [datetime.date.today()], "b": [1]}, {}, "1 cell, in row 1, did not fit"),
        ({"a": [1], "b": [1]}, {"separator": ";"}, "--separator is for text"),
    ],
)
def test_a_table_at_odds_with_its_schema_is_refused(source, options, message):
    with pytest.raises(TableError, match=message):
        seal(source, A_B, **options)


def test_flags_fill_in_what_the_schema_leaves_open():
    fields = [{"name": "x", "type": "number"}, {"name": "d", "type": "date"}]
    seal("x;d\n1,5;02/01/1970\n-9;-9\n", fields, decimal=",", date_order="dmy", missing=["-9"])
    np.testing.assert_array_equal(list(stored().values()), [[1.5, NAN], [DAY, NAN]])


@pytest.mark.parametrize("form", ["csv", "xlsx", "frame", "parquet"])
def test_every_form_of_a_table_seals_alike(form):
    fields = [
        {"name": "id", "glovebox:role": "id"},
        {"name": "pay", "type": "number", "decimalChar": ",", "missingValues": ["-99"]},
        {"name": "ill", "type": "boolean"},
        {"name": "born", "type": "date", "format": "%d.%m.%Y"},
        {"name": "wakes", "type": "time"},
        {"name": "zone", "type": "integer", "categories": [7, 5]},
        {"name": "kg", "type": "integer"},
    ]
    names = [field["name"] for field in fields]
    rows = [
        [30, 1.5, True, datetime.date(1970, 1, 2), datetime.time(1, 0), 5, "70"],
        [None, -99, None, None, None, None, "80"],
    ]
    source = frame = pd.DataFrame(rows, columns=names)
    if form == "csv":
        source = ";".join(names) + "\n30;1,5;true;02.01.1970;01:00:00;5;70\n;-99;;;;;80\n"
    elif form == "xlsx":
        book = openpyxl.Workbook()
        for row in [names, *rows]:
            book.active.append(row)
        book.save(source := Path("t.xlsx"))
    elif form == "parquet":
        frame.to_parquet(source := Path("t.parquet"))
    assert not any("fit" in note for note in seal(source, fields).notes)
    expected = [[1.5, NAN], [1, NAN], [DAY, NAN], [3600, NAN], [1, 2], [70, 80]]
    np.testing.assert_array_equal([stored()[name] for name in names[1:]], expected)
    assert gb.owner.open("table", "key")["id"].tolist() == ["30", ""]


def test_a_gap_in_a_frame_does_not_respell_long_whole_numbers():
    seal(pd.DataFrame({"x": [10**12, None, 0.5]}), [{"name": "x", "categories": [10**12, "0.5"]}])
    assert stored()["x"].tolist() == [0, 2, 1]


def test_names_match_with_or_without_padding_and_are_sealed_as_declared():
    fields = [{"name": " a", "type": "integer"}, {"name": "e\u0301", "type": "integer"}]
    for source in ("\xe9,a\n2,1\n", {"a ": [1], "\xe9": [2]}):
        seal(source, fields)
        assert stored() == {" a": 1, "e\u0301": 2}


@pytest.mark.parametrize(
    ("field", "values", "message"),
    [
        ({"type": "array", "glovebox:shape": [2]}, ["1 2"], "holds text"),
        (
            {"type": "array", "glovebox:shape": [1], "glovebox:dtype": "int32"},
            [[0.5]],
            "did not fit",
        ),
        ({"glovebox:role": "id"}, np.ones((1, 2)), "cannot hold categories or ids"),
        ({"type": "yearmonth"}, [np.inf], "did not fit"),
        ({"type": "duration"}, [datetime.time(1)], "did not fit"),
    ],
)
def test_typed_values_of_another_kind_are_refused(field, values, message):
    with pytest.raises(TableError, match=message):
        seal({"x": values}, [{"name": "x", **field}])


def test_a_sheet_has_one_decimal_mark():
    pd.DataFrame({"a": ["1,5"], "b": ["1,234"]}).to_excel("t.xlsx", index=False)
    fields = [{"name": "a", "decimalChar": ","}, {"name": "b", "groupChar": ","}]
    with pytest.raises(TableError, match="groupChar of 'b'"):
        seal(Path("t.xlsx"), [{"type": "number", **field} for field in fields])


def test_like_adds_its_statistics_and_needs_the_same_categories():
    fields = [{"name": "k", "categories": ["b", "a"]}, {"name": "y", "type": "number"}]
    fields.append({"name": "x", "type": "number", "constraints": {"minimum": 0, "maximum": 9}})
    first = seal("k,y,x\na,0,1\nb,1,3\n", fields).schema
    Path("table").rename("first")
    assert seal("x,k\n5,a\n", fields, like="first").schema == first[::2]
    second = gb.owner.seal("t.csv", "key", "table", like="first").schema
    assert (second[0].category_names, second[1].range) == (("b", "a", ""), (0, 9))
    assert not any(column.declared for column in second)
    assert stored()["k"].tolist() == [1]
    with pytest.raises(TableError, match="other categories"):
        seal("k\na\n", [{"name": "k", "categories": ["a", "b"]}], like="first")


def test_rows_wait_on_disk_only_as_ciphertext(tmp_path, monkeypatch):
    def named_file(dir):
        return open(dir / "spool", "w+b")

    monkeypatch.setattr(spool, "_HELD_BYTES", 1 << 20)
    monkeypatch.setattr(spool.tempfile, "TemporaryFile", named_file)
    numbers = np.arange(300_000)
    frame = pd.DataFrame({"n": numbers, "k": [f"scurvy{n % 7}" for n in numbers], "b": numbers > 9})
    frame["id"] = frame["k"] + "x"
    frame.to_parquet("t.parquet")
    fields = [{"name": "n", "type": "integer", **REQUIRED}, {"name": "k"}, {"name": "id"}]
    seal(Path("t.parquet"), [*fields, {"name": "b", "type": "boolean", **REQUIRED}], id=["id"])
    found = gb.owner.open("table", "key")
    assert all(found[name].tolist() == frame[name].tolist() for name in frame)
    waiting = (tmp_path / "spool").read_bytes()
    assert len(waiting) > 1 << 20
    assert b"scurvy" not in waiting
    assert numbers[-4:].tobytes() not in waiting


def test_the_commands(capsys):
    def run(command, status=0):
        assert main(command.split()) == status
        return capsys.readouterr().out

    Path("t.csv").write_text("name,age,job\nAda,34,baker\nBo,41,smith\nCy,,baker\n")
    out = run("schema t.csv -o s.json --drop name")
    assert "34 to 41" in out
    assert "categories of 'job' were taken from the data" in out
    out = run("seal t.csv --key key -o table --schema s.json --range age -5 120")
    assert "baker, smith" in out
    assert "'age' lacks 1 of its 3 values" in out
    assert list(stored()) == ["age", "job"]
    run("seal t.csv --key key -o s.json --schema s.json", 1)
    run("schema t.csv -o t.csv", 1)


def test_the_example_of_the_manual():
    (example,) = re.findall(r"```json\n(.*?)```", (ROOT / "docs/schemas.md").read_text(), re.DOTALL)
    report = seal("patient,name,age,job,admitted\nC1,Ada,,nurse,02/01/1970\n", json.loads(example))
    assert [column.declared for column in report.schema] == [True] * 4
    assert (stored()["job"], stored()["admitted"]) == (2, DAY)


def test_a_header_in_other_capitals_is_found_above_words():
    fields = [{"name": "job", "categories": ["nurse"]}, {"name": "town", "categories": ["Ely"]}]
    assert seal("Town,JOB\nEly,nurse\n", fields).rows == 1


@pytest.mark.parametrize(
    ("field", "column"), [("age", "Age (years)"), ("birth_year", "Birth Year"), ("salary", "salry")]
)
def test_a_column_that_is_spelled_nearly_like_a_field_is_named(field, column):
    fields, text = [*A_B, {"name": field, "type": "integer"}], f"a,b,c,{column}\n1,2,3,4\n"
    message = f"lacks the schema's {field!r}, but has {column!r}. If they are one column"
    with pytest.raises(TableError, match=re.escape(message)):
        seal(text, fields)
    assert message in " ".join(seal(text, {"fields": fields, "fieldsMatch": "partial"}).notes)


@pytest.mark.parametrize(
    ("field", "hint"),
    [
        ({"type": "integer", "minimum": 0}, """in the field's "constraints": {"minimum": ...}"""),
        ({"type": "integer", "required": True}, '"constraints": {"required": ...}'),
        ({"constraints": {"categories": ["1"]}}, 'outside "constraints"'),
        ({"type": "number", "categories": [1]}, "for the types string and integer"),
        ({"constraints": {"maximum": 5}}, "for numbers and times"),
    ],
)
def test_a_misplaced_property_is_shown_its_place(field, hint):
    assert hint in seal_cells(field, ["1"]).notes[0]


def test_a_constraint_beside_the_fields_is_shown_its_place():
    note = seal("a,b\n1,2\n", {"fields": A_B, "required": ["a"]}).notes[0]
    assert """'required' (it belongs in a field's "constraints")""" in note
