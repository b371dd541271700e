import gzip
import math
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from glovebox.errors import TableError
from glovebox.owner.reading import lines, text

NAN = math.nan
CLEAN = "name,age,pay,town\nZoë,34,1200.5,Köln\nBob,41,,New York\nCy,-29,0.25,Köln\nDi,55,-87.75,\n"
HEAD, BODY = CLEAN.split("\n", 1)
QUOTED = "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines())
EXPECTED = {
    "name": np.array(["Zoë", "Bob", "Cy", "Di"], object),
    "age": np.array([34, 41, -29, 55]),
    "pay": np.array([1200.5, NAN, 0.25, -87.75]),
    "town": np.array(["Köln", "New York", "Köln", ""], object),
}


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, strict=True)


SAME = {
    "clean": CLEAN,
    "gzip": gzip.compress(CLEAN.encode()),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-be"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip("\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands": CLEAN.replace("1200.5", '"1,200.5"'),
    "European thousands": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "spaced thousands": CLEAN.replace("1200", "1\xa0200"),
    "signs": CLEAN.replace("-", "\u2212").replace("34", "+34"),
    "exponent": CLEAN.replace("0.25", "2.5E-1"),
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "quoted": QUOTED,
    "space before quotes": QUOTED.replace(",", ", "),
    "padded": CLEAN.replace(",", " ,\xa0 "),
    "title": "Staff list\n\n" + CLEAN,
    "padded title": "Staff list,,,\n,,,\n" + CLEAN,
    "export details": "Exported,2024-01-31\nBy,Ann\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n  \n,,,\n"),
    "dashes below the header": f"{HEAD}\n,-,---,\n{BODY}",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator below the header": HEAD + "\n" + BODY.replace("\n", ",\n"),
    "trailing separator in the header": f"{HEAD},\n{BODY}",
    **{
        f"missing as {word}": CLEAN.replace(",,", f",{word},").replace(",\n", f",{word}\n")
        for word in ("NA", "N/A", "null", "NaN", "?", "#N/A", "\\N")
    },
}


@pytest.mark.parametrize("variant", SAME)
def test_other_spellings_give_the_clean_result(read, variant):
    assert_same(read(SAME[variant]), EXPECTED)


@pytest.mark.parametrize(
    ("contents", "message", "options"),
    [
        (CLEAN.encode("cp1252"), "Line 2 .* --encoding cp1252", {"encoding": "cp1252"}),
        (
            CLEAN.replace(",,", ",secret,"),
            "Line 3, column 'pay'.* --missing",
            {"missing": "secret"},
        ),
        ("a,b,c,d\n" + CLEAN, "Line 2, column 'b'", {"skip_rows": 1}),
    ],
    ids=["encoding", "stray word", "two headers"],
)
def test_a_refusal_is_settled_by_an_option(read, contents, message, options):
    with pytest.raises(TableError, match=message) as caught:
        read(contents)
    assert "secret" not in str(caught.value)
    assert_same(read(contents, **options), EXPECTED)


REFUSED = {
    "empty": ("", "no rows"),
    "header alone": (HEAD, "Line 1 is the only row"),
    "short row": (CLEAN + "Ed,3\n", "Line 6 has 2 fields"),
    "long row": (CLEAN.replace("1200.5", "1,200.5"), "Line 2 has 5 fields"),
    "short first row of data": ("Al,3\n" + BODY, "Line 1 has 2 fields"),
    "unclosed quote": (CLEAN.replace("New York", '"New York'), "Line 3 has a quote"),
    "line after a quoted break": (CLEAN.replace("Bob", '"B\nob"') + "\nx\n", "Line 8 has 1 field,"),
    "same name twice": (CLEAN.replace("pay", "age"), "Line 1 gives columns 2 and 3"),
    "joined files": (CLEAN + CLEAN, "Line 6 repeats the header"),
    "units": (f"{HEAD}\n,years,EUR,\n{BODY}", "Line 2, column 'age'.*Also unclear: 'pay'"),
    "totals": (CLEAN + "Total,101,1113,\n", "Line 6, the last"),
    "percentage": (CLEAN.replace("0.25", "25%"), "Line 2, column 'pay'.*no unit, unlike line 4"),
    "two decimal marks": (CLEAN.replace("0.25", '"0,25"'), "Line 4, column 'pay'.*--decimal"),
    "overflow": (CLEAN.replace("0.25", "1.0e999"), "Line 4, column 'pay'.*too large"),
    "long among fractions": (CLEAN.replace("0.25", str(2**53 + 1)), "Line 4.*--numeric pay"),
    "workbook": (b"PK\x03\x04" + bytes(99), "workbook"),
    "cut gzip": (gzip.compress(CLEAN.encode())[:-9], "gzip"),
    "two separators": ("1,a|b\n2,c|d\n", "--separator"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_faults_are_named_and_nothing_is_written(read, tmp_path, fault):
    contents, message = REFUSED[fault]
    with pytest.raises(TableError, match=message):
        read(contents)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["key", "table.csv"]


def column(cells, separator="\t"):
    return f"x{separator}n\n" + "".join(f"{cell}{separator}{i}\n" for i, cell in enumerate(cells))


def test_a_first_row_of_data_is_not_made_public(read):
    found = read(BODY)
    assert list(found) == ["column_1", "column_2", "column_3", "column_4"]
    assert found["column_2"].tolist() == [34, 41, -29, 55]
    assert "Line 1 is data" in read.notes


@pytest.mark.parametrize(
    "contents",
    [
        "Ann,flu\nBob,gout\nCy,mumps\n",
        "Ann,unknown,Ayr\nBob,41,Ayr\nCy,29,Ely\n",
        "Ann,NA\nBob,41\nCy,29\n",
        "land,2019,2020\nPeru,1,2\nChad,3,4\n",
        "0,1\n5,6\n7,8\n",
        "Ann\nBob\nCy\n",
    ],
)
def test_an_unclear_first_row_needs_an_answer(read, contents):
    with pytest.raises(TableError, match=r"Line 1 .*--header.*--no-header"):
        read(contents)
    first = contents.split("\n")[0].split(",")
    assert list(read(contents, header=True)) == first
    assert len(read(contents, header=False, missing="unknown")["column_1"]) == 3


def test_a_damaged_header_is_not_replaced_by_a_row(read):
    with pytest.raises(TableError, match="Line 1 has 1 field"):
        read(HEAD.replace(",", " ") + "\n" + BODY, header=True)


def test_a_header_above_repetitive_text_is_recognised(read):
    assert list(read("cap,smell\n" + "flat,none\nbell,foul\n" * 50)) == ["cap", "smell"]


def test_a_column_without_a_name_gets_one(read):
    assert list(read(",a,b\n0,x,5\n1,y,6\n")) == ["column_1", "a", "b"]


def test_numbers_aligned_with_spaces(read):
    assert read("  a   b\n  1 2.5\n 10   3 \n")["b"].tolist() == [2.5, 3]


def test_quoted_text_survives_across_pieces(read, monkeypatch):
    monkeypatch.setattr(lines, "_PIECE_SIZE", 40)
    cells = ["a\n" * 30 + "b", "c,d", 'say "e"', "plain"] * 4
    contents = column(['"' + cell.replace('"', '""') + '"' for cell in cells], ",")
    assert read(contents)["x"].tolist() == cells


def test_the_last_piece_has_a_say_in_the_type(read, monkeypatch):
    monkeypatch.setattr(lines, "_PIECE_SIZE", 400)
    assert read(column([*range(300), 0.5]))["x"].tolist() == [*range(300), 0.5]
    with pytest.raises(TableError, match="Line 302"):
        read(column([*range(300), "oops"]))


def test_a_file_that_changes_between_passes_is_refused(read, tmp_path, monkeypatch):
    original = text.TextSource.read

    def grow_then_read(self, fields):
        (tmp_path / "table.csv").write_text(CLEAN.replace("41", "410"), "utf-8")
        return original(self, fields)

    monkeypatch.setattr(text.TextSource, "read", grow_then_read)
    with pytest.raises(TableError, match="changed"):
        read(CLEAN)


@pytest.mark.parametrize(
    "options",
    [{"separator": "::"}, {"encoding": "hex"}, {"skip_rows": -1}, {"categorical": ["nope"]}],
    ids=str,
)
def test_bad_options_are_refused(read, options):
    with pytest.raises(TableError):
        read(CLEAN, **options)


ADULT = "ncncncccccnnncc"
CRITEO = "n" * 14 + "c" * 26


@pytest.mark.parametrize(
    ("name", "rows", "kinds", "first"),
    [
        ("adult.data", 32_561, ADULT, "column_1"),
        ("adult.test", 16_281, ADULT, "column_1"),
        ("bank.csv", 4_521, "nccccncccncnnnncc", "age"),
        ("criteo_2k.csv", 1_960, CRITEO, "label"),
        ("criteo_10k.tsv", 10_000, CRITEO, "column_1"),
    ],
)
def test_public_tables(read, name, rows, kinds, first):
    path = Path(__file__).parents[3] / "shared" / "data" / "tables" / name
    if not path.exists():
        pytest.skip("the public tables are not beside this checkout")
    found = read(path.read_bytes())
    assert next(iter(found)) == first
    assert len(found[first]) == rows
    assert "".join("c" if array.dtype == object else "n" for array in found.values()) == kinds
