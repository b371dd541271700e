import datetime
import re
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest

from glovebox import owner
from glovebox.errors import TableError

ROWS = [["age", "pay", "job"], [34, 1.234, "baker"], [41, 2.125, "smith, tin"], [29, 3, "baker"]]
EXPECTED = {"age": [34, 41, 29], "pay": [1.234, 2.125, 3], "job": ["baker", "smith, tin", "baker"]}


@pytest.fixture(autouse=True)
def key(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    owner.keygen("key")


def save(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save("book")
    return book


def edit_xml(pattern, replacement, name="xl/worksheets/sheet2.xml"):
    with zipfile.ZipFile("book") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members[name], count = re.subn(pattern, replacement, members[name])
    assert count == 1
    with zipfile.ZipFile("book", "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def read(**options):
    owner.seal("book", "key", "sealed", **options)
    return {name: array.tolist() for name, array in owner.open("sealed", "key").items()}


@pytest.mark.parametrize(
    "rows",
    [
        ROWS,
        [["Staff"], [], *ROWS],
        [[], *([None, None, *row, " "] for row in ROWS)],
        [*ROWS[:2], [], *ROWS[2:], [""]],
        [[f" {cell} " for cell in ROWS[0]], ["34", *ROWS[1][1:]], *ROWS[2:]],
    ],
    ids=["clean", "title", "margins", "blank rows", "numbers as text"],
)
def test_layouts_give_the_clean_table(rows):
    save(staff=rows)
    assert read() == EXPECTED


def test_understated_dimensions_drop_nothing():
    save(staff=ROWS)
    edit_xml(b'ref="A1:C4"', b'ref="A1:A1"')
    assert read() == EXPECTED


def test_typed_cells():
    day, moment = datetime.date(1970, 1, 2), datetime.datetime(1970, 1, 1, 0, 1, 0, 500_000)
    rows = [
        ["when", "time", "ok", "zip", "gap", "note", "size"],
        [day, datetime.time(1, 30), True, 501, "#N/A", 'two\n"lines"', 1e-7],
        [moment, datetime.timedelta(hours=25), False, 90210, 2, "one", 2.5e20],
    ]
    book = save(staff=rows)
    book["staff"]["D2"].number_format = "00000"
    book.save("book")
    expected = {
        "when": [86400, 60.5],
        "time": [5400, 90000],
        "ok": [True, False],
        "zip": ["00501", "90210"],
        "gap": [np.nan, 2],
        "note": ['two\n"lines"', "one"],
        "size": [1e-7, 2.5e20],
    }
    np.testing.assert_equal(read(), expected)


@pytest.mark.parametrize(
    ("text", "mark", "value"),
    [
        ("1,5", ",", 1.5),
        ("1,234", ",", 1.234),
        ("1,234", ".", 1234),
        ("1.234", ",", 1234),
        ("€1.234", ",", 1234),
        ("137,25 €", ",", 137.25),
    ],
)
def test_a_decimal_mark_in_text_does_not_change_stored_numbers(text, mark, value):
    save(staff=[["pay"], [2.125], [text]])
    with pytest.raises(TableError, match=r"Cell A3 .*--decimal"):
        read()
    assert read(decimal=mark) == {"pay": [2.125, value]}


def test_several_sheets_need_a_choice():
    save(notes=[["Read me"]], staff=ROWS)
    with pytest.raises(TableError, match=r"data: 'notes', 'staff'\. Pass --sheet"):
        read()
    with pytest.raises(TableError, match="no sheet 'stuff'"):
        read(sheet="stuff")
    assert read(sheet="staff") == EXPECTED


def test_a_formula_needs_its_saved_value():
    save(staff=[*ROWS[:3], ["=A2-5", *ROWS[3][1:]]])
    with pytest.raises(TableError, match="Cell A4 has a formula with no saved value"):
        read()
    edit_xml(b"</f><v ?(/>|></v>)", b"</f><v>29</v>")
    assert read() == EXPECTED
    edit_xml(b'<c r="A4"><f>A2-5</f><v>29</v>', b'<c r="A4" t="str"><f>""</f><v/>')
    assert np.isnan(read()["age"][2])


def test_an_error_is_named_by_its_cell():
    save(staff=[*ROWS, [50, "#DIV/0!", "baker"]])
    with pytest.raises(TableError, match="Cell B5 holds a spreadsheet error"):
        read()
    assert np.isnan(read(missing=["#DIV/0!"])["pay"][3])


def test_a_line_in_a_message_is_the_row_of_the_sheet():
    rows = [["n", "note"], [], *([n, "a\nb"] for n in range(2100)), ["twelve", "c"]]
    save(staff=rows)
    with pytest.raises(TableError, match=f"Line {len(rows)}, column 'n'"):
        read()


def test_what_cannot_be_read_is_refused():
    save(staff=[])
    with pytest.raises(TableError, match="Every sheet is empty"):
        read()
    save(staff=ROWS)
    with pytest.raises(TableError, match="--separator is for text files"):
        read(separator=";")
    edit_xml(b"<v>41</v>", b"<v>private</v>")
    with pytest.raises(TableError, match="damaged") as caught:
        read()
    assert "private" not in str(caught.value)
    Path("book").write_bytes(Path("book").read_bytes()[:-40])
    with pytest.raises(TableError, match="damaged"):
        read()


def test_escaped_control_characters_are_read_as_a_spreadsheet_shows_them():
    notes = ["yes_x000D_", "yes", "a_x000D_\nb", "a\nb", "Unit_x005F_x0020_price"]
    save(data=[["answer", "n"], *([note, n] for n, note in enumerate(notes))])
    assert read()["answer"][:4] == ["yes", "yes", "a\nb", "a\nb"]
    assert read()["answer"][4].endswith("x0020_price")


def test_a_strict_workbook_is_named_as_such():
    save(data=ROWS)
    edit_xml(
        rb'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"',
        b'xmlns="http://purl.oclc.org/ooxml/spreadsheetml/main"',
        "xl/workbook.xml",
    )
    with pytest.raises(TableError, match=r"Strict Open XML.*Save it as"):
        read()


def test_a_workbook_that_unpacks_past_the_limit_is_refused():
    save(table=ROWS)
    with (
        zipfile.ZipFile("book", "a", zipfile.ZIP_DEFLATED) as archive,
        archive.open("xl/padding.xml", "w") as member,
    ):
        for _ in range(257):
            member.write(b" " * 2**20)
    with pytest.raises(TableError, match="unpacks to more than 256 MiB"):
        read()


def test_times_and_durations_are_marked_and_drafted_as_such():
    eight, late = datetime.time(8), datetime.time(17, 30, 0, 500_000)
    rows = [
        [None, "starts", "ends", "lasted", "mixed"],
        [None, eight, late, datetime.timedelta(hours=25), eight],
        [None, datetime.time(0), None, datetime.timedelta(minutes=1), 5],
    ]
    save(shifts=rows)
    draft = owner.schema("book", "draft").schema
    assert [field["type"] for field in draft["fields"]] == ["time", "time", "duration", "integer"]
    for schema in None, draft:
        columns = owner.seal("book", "key", "sealed", schema=schema).schema
        assert [column.temporal for column in columns] == ["time", "time", "duration", None]
        opened = owner.open("sealed", "key")
        seconds = [opened[name] for name in rows[0][1:4]]
        np.testing.assert_equal(seconds, [[28800, 0], [63000.5, np.nan], [90000, 60]])
