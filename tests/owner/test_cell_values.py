"""How the cells of a text file become numbers, dates and categories."""

import math
from datetime import UTC, datetime

import numpy as np
import pytest

from glovebox.errors import TableError
from glovebox.owner.reading import read_table
from glovebox.owner.reading.numbers import NumberFormat
from glovebox.owner.reading.options import ReadingOptions
from glovebox.owner.reading.times import TimeFormat

NAN = math.nan


def column(cells, separator="\t"):
    return f"x{separator}n\n" + "".join(f"{cell}{separator}{i}\n" for i, cell in enumerate(cells))


@pytest.mark.parametrize(
    "cells",
    [
        ["02134", "10001", "94103"],
        ["287130e0", "12345678", "55667788"],
        ["287130e0", "12345678", "55667788", "68fd1e64"],
        [str(2**64 + 1), str(2**64 + 2)],
        [str(2**53 + 1), ""],
        ["NA", "ZA", "US"],
        ["None", "-", "Brick"],
        ["yes", "no", "no"],
        ["a", "b", "3"],
        ["008.45", "345.1", "345.10"],
        ["01.1", "01.11", "10"],
        ["10A", "3B", "12A"],
        ["10A", "12A", "14A"],
        ["10g", "10h", "9m"],
        ["1st", "2nd", "3rd"],
        ["A1", "A2", "A3"],
        ["4K", "8K"],
        ["1980s", "1990s"],
        ["12D3", "14D5"],
        ["CAD-101", "CAD-102"],
        ["SET-01", "SET-02"],
        ["MAR-7001", "MAR-7002"],
        ["DEC0001", "MAR0002"],
        ["12-34-56", "40-47-84"],
        ["1.2.3", "1.10.12"],
        ["2019-20", "2020-21"],
        ["2023-01", "2023-02"],
        ["08:15", "17:30"],
        ["<5", "5-10", ">10"],
        ["12 Main", "14 Main"],
        ["6 months", "1 year"] * 3,
        ["< 1 year", "1 year", "2 years", "3 years", "10+ years"],
    ],
    ids=str,
)
def test_text_that_only_looks_like_something_else_is_kept(read, cells):
    assert read(column(cells))["x"].tolist() == cells


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        ([2**63 - 1, -(2**63)], {}, [2**63 - 1, -(2**63)]),
        (["1", "NA", "3"], {}, [1, NAN, 3]),
        (["", ""], {}, [NAN, NAN]),
        (["inf", "-Infinity", ".5", "5.", "1e5"], {}, [math.inf, -math.inf, 0.5, 5, 1e5]),
        (["0.1234567890123456789"], {}, [0.1234567890123456789]),
        (["TRUE", "false"], {}, [True, False]),
        (["TRUE", ""], {}, [1, NAN]),
        (["1.234", "2"], {"decimal": "."}, [1.234, 2]),
        (["1.234", "2,5"], {}, [1234, 2.5]),
        (["1,234", "2"], {"decimal": "."}, [1234.0, 2]),
        (["1,234", "2"], {"decimal": ","}, [1.234, 2]),
        (["08", "09", "10"], {"numeric": ["x"]}, [8, 9, 10]),
        (["-999", "5"], {"missing": ["-999"]}, [NAN, 5]),
        (
            ["1970-01-02", "1970/2/1", "3 Jan 1970", "January 1, 1970"],
            {},
            [86400, 2678400, 172800, 0],
        ),
        (["1970-01-01T01:00:00.5+01:00", "1970-01-01 12:01 AM"], {}, [0.5, 60]),
        (["13/01/1970", "01/02/1970"], {}, [12 * 86400, 31 * 86400]),
        (["01/13/1970", "01/02/1970"], {}, [12 * 86400, 86400]),
        (["01.02.1970"], {"date_order": "mdy"}, [86400]),
    ],
    ids=str,
)
def test_numbers(read, cells, options, expected):
    np.testing.assert_array_equal(read(column(cells), **options)["x"], expected, strict=True)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (column(["5", "1,234"]), "Line 3.*--decimal"),
        (column(["5", "1.234"], ";"), "Line 3.*--decimal"),
        (column(["01/02/2024"]), "Line 2.*--date-order"),
        (column(["2024-02-28", "2024-02-30"]), "Line 3.*calendar"),
        (column(["2024-02-28", "soon", "2024-02-29"]), "Line 3.*not a date"),
        (column(["5 kg", "6 lb"]), "Line 3.*unit"),
        (column([*range(20), *["unknown"] * 50]), "Line 22.*--missing"),
        (column(["2020", "2O21", "2022"]), "Line 3.*--categorical x"),
    ],
    ids=lambda value: value[:24],
)
def test_unclear_columns_are_refused_unless_kept_as_text(read, contents, message):
    with pytest.raises(TableError, match=message):
        read(contents)
    assert read(contents, categorical=["x"])["x"].dtype == object


@pytest.mark.parametrize(
    ("cells", "expected", "note"),
    [
        (["$1,098.00", "$5", "-$0.25", "7"], [1098, 5, -0.25, 7], "in $"),
        (["$1,098", "$12"], [1098.0, 12], "in $"),
        (["£12.50", ""], [12.5, NAN], "in £"),
        (["137,25 €", "1 137,25\xa0€", "10,- €"], [137.25, 1137.25, 10], "in €"),
        (["R$ 1.234,50", "R$ 3"], [1234.5, 3], "in R$"),
        (["CHF 10.50", "CHF 1'200.00", "CHF-3"], [10.5, 1200, -3], "in CHF"),
        (["12 USD", "5 USD"], [12, 5], "in USD"),
        ([" $-  ", "$(1,098.00)", " $ 2.00 "], [0.0, -1098, 2], "read as 0"),
        (["(12)", "7", "-"], [-12, 7, NAN], "missing rather than 0"),
        (["(12)", "7", "3-"], [-12, 7, -3], "negative"),
        (["12%", "0", "-3.5 %"], [12, 0, -3.5], "in %"),
        (["50 kg", "61KG", "NA"], [50, 61, NAN], "in kg"),
        (["500g", "250g"], [500, 250], "in g"),
        (["1.5m", "2m"], [1.5, 2], "in m"),
        (["45 m2", "120 m²"], [45, 120], "in m2"),
        (["-4 °C", "21.5°C"], [-4, 21.5], "in °C"),
        (["1 year", "34 years"], [1, 34], "in year"),
        (["1.25D-02", "-3.0d+01", "2.0"], [0.0125, -30, 2], "Fortran"),
        (["008.45", "012.30"], [8.45, 12.3], "leading zeros"),
        (["00", "1.5", "12.25"], [0, 1.5, 12.25], "leading zeros"),
        (["1.5", "1.50", "2.75"], [1.5, 1.5, 2.75], "trailing zeros"),
    ],
    ids=str,
)
def test_amounts_are_numbers_with_a_note(read, cells, expected, note):
    np.testing.assert_array_equal(read(column(cells))["x"], expected, strict=True)
    assert note in read.notes


def source(tmp_path, contents, **options):
    (tmp_path / "cells.tsv").write_text(contents, "utf-8")
    return read_table(tmp_path / "cells.tsv", ReadingOptions(**options), {})


def values_of(table):
    return [value for (batch,) in table.read(table.fields[:1]) for value in batch.tolist()]


def seconds(texts):
    return [datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp() for text in texts]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["13.02.24", "14.02.24"], ["2024-02-13", "2024-02-14"]),
        (["3/6/23", "12/25/99"], ["2023-03-06", "1999-12-25"]),
        (["99-12-31", "00-01-01"], ["1999-12-31", "2000-01-01"]),
        (["6-Mar-23", "25-DEC-85"], ["2023-03-06", "1985-12-25"]),
        (["01mar2021", "01dec2021", "02FEB21"], ["2021-03-01", "2021-12-01", "2021-02-02"]),
        (["01dec2021", "01feb2021"], ["2021-12-01", "2021-02-01"]),
        (["Jan-20", "Feb-20"], ["2020-01-01", "2020-02-01"]),
        (["January 2020", "Sept 1999"], ["2020-01-01", "1999-09-01"]),
        (["Wednesday, March 01, 2023", "Mar. 2nd, 2023"], ["2023-03-01", "2023-03-02"]),
        (["1. März 2023", "2 août 2023"], ["2023-03-01", "2023-08-02"]),
        (["3 de enero de 2023", "2023年1月4日"], ["2023-01-03", "2023-01-04"]),
        (["2023-01-01 08:15:00 EST"], ["2023-01-01 13:15"]),
        (
            ["2023-01-01 08:15 CST", "2023-07-01 08:15 CDT"],
            ["2023-01-01 14:15", "2023-07-01 13:15"],
        ),
        (["2023-01-01 08:15:00 GMT+2"], ["2023-01-01 06:15"]),
        (["2023-01-01 08:15 UTC-05:30"], ["2023-01-01 13:45"]),
        (["2023-07-01 08:15 America/New_York"], ["2023-07-01 12:15"]),
        (["2023-07-01T08:15+02:00[Europe/Paris]"], ["2023-07-01 06:15"]),
        (["Wed Mar  1 08:15:00 PST 2023"], ["2023-03-01 16:15"]),
        (["Wed, 01 Mar 2023 08:15:00 +0100"], ["2023-03-01 07:15"]),
        (["Wed Mar 01 2023 08:15:00 GMT+0200 (Eastern European Time)"], ["2023-03-01 06:15"]),
        (
            ["01MAR2021:08:15:00", "01/Mar/2021:09:00:00 +0000"],
            ["2021-03-01 08:15", "2021-03-01 09"],
        ),
        (["01-MAR-23 08.15.00.500000 PM"], ["2023-03-01 20:15:00.5"]),
        (["Mar 1, 2023, 8:15\u202fPM"], ["2023-03-01 20:15"]),
        (["2024-01-31 24:00", "2024-12-31T24:00:00"], ["2024-02-01", "2025-01-01"]),
    ],
    ids=str,
)
def test_dates(tmp_path, cells, expected):
    table = source(tmp_path, column(cells))
    assert values_of(table) == seconds(expected)
    assert table.fields[0].temporal == ("datetime" if ":" in "".join(cells + expected) else "date")


@pytest.mark.parametrize(
    ("cells", "message", "options", "expected"),
    [
        (["1.234", "9.872", "12.340"], "--decimal ,", {"decimal": ","}, [1234, 9872, 12340]),
        (["12%", "15"], "no unit.*--numeric x", {"numeric": "x"}, [12, 15]),
        (
            ["1.5 xy", "2.0 xy", "2.5 xy"],
            "not a known unit.*--numeric x",
            {"numeric": "x"},
            [1.5, 2, 2.5],
        ),
        (["(1)", "(2)"], "brackets.*--numeric x", {"numeric": "x"}, [-1, -2]),
        (["345.1", "345.10", "401"], "codes.*--numeric x", {"numeric": "x"}, [345.1, 345.1, 401]),
        (["3.1", "3.9", "3.10"], "codes.*--numeric x", {"numeric": "x"}, [3.1, 3.9, 3.1]),
        (["3/6/23"], "--date-order mdy", {"date_order": "mdy"}, seconds(["2023-03-06"])),
        (
            ["1.2.24", "13.2.24"],
            "--date-order",
            {"date_order": "dmy"},
            seconds(["2024-02-01", "2024-02-13"]),
        ),
        (
            ["23/03/06", "23/03/07"],
            "--date-order ymd",
            {"date_order": "ymd"},
            seconds(["2023-03-06", "2023-03-07"]),
        ),
        (["6-Mar-45"], "century.*--numeric x", {"numeric": "x"}, seconds(["2045-03-06"])),
        (
            ["Jan-05", "Jan-06"],
            "year or a day.*--numeric x",
            {"numeric": "x"},
            seconds(["2005-01-01", "2006-01-01"]),
        ),
        (
            ["2023-01-01 08:00 IST"],
            "zone.*--numeric x",
            {"numeric": "x"},
            seconds(["2023-01-01 02:30"]),
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_the_flag_that_a_question_names_settles_it(tmp_path, cells, message, options, expected):
    with pytest.raises(TableError, match=f"column 'x'.*{message}"):
        source(tmp_path, column(cells))
    assert values_of(source(tmp_path, column(cells), **options)) == expected
    assert values_of(source(tmp_path, column(cells), categorical="x")) == cells


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["$5", "€6"], "Line 3.*another unit or currency than line 2"),
        (["1 kg", "500g"], "Line 3.*another unit"),
        (["5 min", "2 hours"], "Line 3.*another unit"),
        (["$1.5M", "$200K"], "Line 3.*another unit"),
        (["10", "11", "12O"], "Line 4.*not a number"),
        ([*(f"{n} kg" for n in range(20)), "unknown"], "Line 22.*--missing"),
        (["2023-01-01 08:00 XYZ"], "Line 2.*time zone"),
        (["2023-01-01 08:00 Eastern Standard Time"], "Line 2.*time zone"),
    ],
    ids=str,
)
@pytest.mark.parametrize("numeric", [(), "x"])
def test_what_no_flag_can_make_numbers_is_refused(read, cells, message, numeric):
    with pytest.raises(TableError, match=message):
        read(column(cells), numeric=numeric)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [(["08:15", "1:30 pm"], [29700, 48600]), (["1970-01", "1970-02"], [0, 31 * 86400])],
)
def test_times_of_day_and_numbered_months_are_values_on_request(tmp_path, cells, expected):
    assert "--numeric x" in source(tmp_path, column(cells)).notes[0]
    assert values_of(source(tmp_path, column(cells), numeric="x")) == expected


@pytest.mark.parametrize("separator", ["\t", "|", ";"])
def test_a_point_before_three_digits_follows_the_other_columns(read, separator):
    contents = "a;b\n1.234;{}\n12.340;7\n".replace(";", separator)
    assert read(contents.format("2,5"))["a"].tolist() == [1234, 12340]
    assert read(contents.format("2.5"))["a"].tolist() == [1.234, 12.34]
    with pytest.raises(TableError, match=r"column 'a'.*--decimal"):
        read(contents.format("2"))


def test_a_point_before_three_digits_is_decimal_between_commas(read):
    assert read("a,b\n1.234,2\n12.340,7\n")["a"].tolist() == [1.234, 12.34]


def test_lists_of_answers_are_not_taken_for_decimal_commas(read):
    contents = 'answer,height\n1,1.52\n"1,3",1.6\n"1,10",1.75\n'
    for unclear in contents, contents.replace("1.", "1"):
        with pytest.raises(
            TableError, match=r"Line 3, column 'answer'.*list.*--categorical answer"
        ):
            read(unclear)
    assert read(contents, categorical="answer")["answer"].tolist() == ["1", "1,3", "1,10"]
    assert read(contents, numeric="answer")["answer"].tolist() == [1, 1.3, 1.1]
    assert read(contents.replace("1,3", "0,3"))["answer"].tolist() == [1, 0.3, 1.1]
    assert read("a;b\n1,5;2.5\n2,25;3.5\n")["a"].tolist() == [1.5, 2.25]


def test_a_dropped_column_has_no_say(read):
    found = read("a;b;c\n1,5;5 kg;1.5\n2,5;6 lb;1.234\n", drop=["a", "b"])
    assert {name: values.tolist() for name, values in found.items()} == {"c": [1.5, 1.234]}
    with pytest.raises(TableError, match="leaves no column"):
        read("a,b,\n1,2,\n", drop=["a", "b"])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["007", "NA", "7", "null", "Zoë"], ["007", "", "7", "", "Zoë"]),
        (["NA", "ZA"], ["NA", "ZA"]),
    ],
)
def test_ids_keep_their_text(tmp_path, cells, expected):
    table = source(tmp_path, column(cells), id="x")
    assert (table.fields[0].kind, values_of(table)) == ("id", expected)


@pytest.mark.parametrize(
    ("cells", "values", "missing"),
    [
        (["1.234,5 €", "-", "2 €"], NumberFormat(",", ".", False, "€"), ("-",)),
        (["1", "2"], NumberFormat(whole=True), ()),
        (["2024-01-31", "NA"], TimeFormat("date"), ("NA",)),
        (["31/01/2024 9:00", "1/2/2024 10:30"], TimeFormat("datetime", "%d/%m/%Y %H:%M"), ()),
        (["31/01/2024", "1 Feb 2024"], TimeFormat("date", "any", "dmy"), ()),
        (["a", "?", "NA"], None, ("?", "NA")),
    ],
)
def test_the_inferred_format_is_the_narrowest(tmp_path, cells, values, missing):
    found = source(tmp_path, column(cells)).formats["x"]
    assert (found.values, found.missing) == (values, missing)


def test_long_columns_with_many_shapes_and_late_surprises(tmp_path):
    rows = range(150_000)
    letters = str.maketrans("0123456789", "ghijklmnop")
    expected = {
        "late": [str(row % 1000) for row in rows[:-1]] + ["007"],
        "word": [f"{str(row).translate(letters)}-{row}" for row in rows],
        "hash": [f"{row * 2654435761 % 2**32:08x}" for row in rows],
        "kg": [row * 37 for row in rows],
        "when": [row * 86_461 for row in rows],
    }
    written = expected | {
        "kg": [f"{value} kg" for value in expected["kg"]],
        "when": [
            f"{datetime.fromtimestamp(value, UTC):%a %d %B %Y %X}" for value in expected["when"]
        ],
    }
    lines = [written, *zip(*written.values(), strict=True)]
    table = source(tmp_path, "".join(",".join(line) + "\n" for line in lines))
    columns = zip(*table.read(table.fields), strict=True)
    for field, batches in zip(table.fields, columns, strict=True):
        assert [value for batch in batches for value in batch.tolist()] == expected[field.name]
        if field.kind == "category":
            assert sorted(table.distinct(field).tolist()) == sorted(set(expected[field.name]))


def test_amounts_tell_a_header_from_a_row(read):
    assert read("name,weight\nAnn,50 kg\nBob,60 kg\n")["weight"].tolist() == [50, 60]
    assert list(read("1 year,Jan-20\n1.5,2\n2.5,3\n")) == ["1 year", "Jan-20"]
    with pytest.raises(TableError, match="--no-header"):
        read("Ann,70 kg\n" + "Bob,50 kg\nCy,60 kg\n" * 50)


@pytest.mark.parametrize(
    ("cells", "missing"),
    [(["1.5", "-999.0"], "-999"), (["1,5", "-999,00"], "-999"), (["1", "-999"], "-999.0")],
)
def test_another_spelling_of_a_missing_number_is_counted(read, cells, missing):
    assert read(column([*cells, missing]), missing=[missing])["x"][1] == -999
    assert f"1 cell, in line 3, had the value of the missing text '{missing}'" in read.notes
    assert "pass --missing" in read.notes
    assert np.isnan(read(column(cells), missing=[missing, cells[1]])["x"][1])
    assert "spelling" not in read.notes


@pytest.mark.parametrize(
    ("cells", "count"),
    [
        (["New York", "New\xa0York", "Ely"], 1),
        (["S\xe3o\u202fPaulo", "S\xe3o\xa0Paulo", "Ely", "E\u200bly"], 2),
        (["New\xa0York", "S\xe3o Paulo"], 0),
    ],
)
def test_categories_that_differ_only_in_their_kind_of_space_get_a_note(read, cells, count):
    assert read(column(cells))["x"].tolist() == cells
    assert (f"no-break or invisible space: {count}." if count else "") in read.notes
    assert ("no-break" in read.notes) == bool(count)


@pytest.mark.parametrize(
    ("name", "cells", "noted"),
    [
        ("born", ["29814", "34555"], True),
        ("StartDate", ["45322.5", "45323.25"], True),
        ("pay", ["29814", "34555"], False),
        ("born", ["1981", "1994"], False),
        ("date", ["20240131", "20240229"], False),
    ],
)
def test_what_may_be_a_spreadsheets_dates_gets_a_note(read, name, cells, noted):
    found = read(f"job,{name}\n" + "".join(f"clerk,{cell}\n" for cell in cells))
    assert found[name].tolist() == list(map(float, cells))
    assert ("count of days" in read.notes) == noted
