"""Comments, row names, quotes and footers, the limits, and layouts under a schema's names."""

import csv
import gzip
import io
import random
import zipfile

import numpy as np
import openpyxl
import pytest

from glovebox.errors import TableError
from glovebox.owner.reading import limits, lines
from glovebox.owner.reading.cell_table import open_cells
from glovebox.owner.reading.options import ReadingOptions

NAMES = ["shop", "town", "sales"]
ROWS = [[f"shop {n}", ["Ayr", "Ely"][n % 2], str(100 + n)] for n in range(30)]


def joined(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows)


TABLE = joined([NAMES, *ROWS])


@pytest.fixture
def cells(tmp_path):
    """The names and then the rows that are found in a file with these contents."""

    def cells(contents, expected=None, **options):
        path = tmp_path / "table"
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        table = open_cells(path, ReadingOptions(**options), expected)
        rows, cells.lines = [], []
        for batch in table.batches(range(len(table.names))):
            rows += map(list, zip(*(column.tolist() for column in batch.columns), strict=True))
            cells.lines += batch.lines.tolist()
        cells.notes = " ".join(table.notes)
        return [table.names, *rows]

    return cells


def workbook(rows):
    book, stream = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    book.save(stream)
    return stream.getvalue()


# NumPy's comments

VALUES = np.array([[1.5, -20.0], [2.5, np.nan], [3.5, 40.25]])


def savetxt(values=VALUES, **options):
    np.savetxt(stream := io.StringIO(), values, **options)
    return stream.getvalue()


@pytest.mark.parametrize(
    "options",
    [
        {"header": "depth load"},
        {"header": "depth load", "fmt": "%10.3f"},
        {"header": "depth load", "delimiter": ","},
        {"header": "depth, load"},
        {"header": "depth,load", "delimiter": ","},
        {"header": "depth\tload", "delimiter": "\t"},
        {"header": "Run 5, second probe\n\ndepth load"},
    ],
    ids=str,
)
def test_savetxt_names_its_columns_in_a_comment(read, cells, options):
    found = read(savetxt(**options))
    assert list(found) == ["depth", "load"]
    np.testing.assert_array_equal(np.column_stack(list(found.values())), VALUES)
    assert cells(savetxt(**options), ["load", "depth"]) == cells(savetxt(**options))


def test_other_comments_are_titles(cells):
    text = savetxt(header="Readings of the second probe", fmt="%g")
    with pytest.raises(TableError, match="Line 2 could be column names"):
        cells(text)
    with pytest.raises(TableError, match=r"Line 1 is a comment .* --no-header"):
        cells(text, header=True)
    assert cells(text, header=False)[1] == ["1.5", "-20"]
    assert cells(text, ["column_1", "column_2"])[1] == ["1.5", "-20"]
    assert cells("# The second probe\ndepth load\n1 2\n3 4\n")[0] == ["depth", "load"]
    assert cells(savetxt(header="depth (m)  load (kN)"))[0] == ["depth (m)", "load (kN)"]
    assert cells(savetxt(VALUES[:, 0], header="depth"))[0] == ["depth"]


def test_a_count_is_not_split_into_names(cells):
    assert cells("# of rooms\n1;\n2;\n")[0][0] == "# of rooms"


def test_numbers_in_a_comment_are_not_made_public(cells):
    with pytest.raises(TableError, match="Line 1 could be column names"):
        cells("# 0.5 10\n1.5 20\n2.5 30\n")


@pytest.mark.parametrize("header", ["#,price", "# of rooms,price", "#id,price", "# price"])
def test_a_name_may_start_with_a_hash(cells, header):
    separator = "," if "," in header else " "
    assert cells(header + "\n" + joined(["12", "34"], separator))[0] == header.split(separator)


# R's row names

R_ROWS = [["1", "a b", "2.5"], ["2", "c", "NA"], ["3", "d", "4"]]
R_TEXT = '"kind" "size"\n"1" "a b" 2.5\n"2" "c" NA\n"3" "d" 4\n'


@pytest.mark.parametrize(
    "text",
    [
        R_TEXT,
        "Sizes\n" + R_TEXT.replace('" ', '"\t'),
        R_TEXT.replace('" ', '",'),
        *(joined([["kind", "size"], *R_ROWS], separator) for separator in "\t;,"),
    ],
)
def test_row_names_become_a_column(cells, text):
    expected = [["column_1", "kind", "size"], *R_ROWS]
    assert cells(text) == expected
    assert "row names" in cells.notes
    assert cells(text, expected[0]) == expected
    assert cells(text, ["kind", "size"], drop=["column_1"]) == expected
    with pytest.raises(TableError, match="--drop column_1"):
        cells(text, ["kind", "size"])


def test_row_names_without_quotes_or_above_one_column(cells):
    assert cells("a b\nTP53 1 2\nMYC 3 NA\n")[2] == ["MYC", "3", "NA"]
    assert cells('"a" "b"\n"1" "x, y" 2,5\n"2" "z, w" 4,5\n')[1] == ["1", "x, y", "2,5"]
    assert cells('"x"\n"1" 5\n"2" 6\n') == [["column_1", "x"], ["1", "5"], ["2", "6"]]


@pytest.mark.parametrize(
    "text",
    [
        "name,pay\nAnn,12,5\nBob,13,75\n",
        "id,pay\n1,1,200.50\n2,3,400.00\n",
        "name,age\nLee, Ann,34\nRay, Bob,41\n",
        "kind\tsize\na\tb\t1\na\tc\t2\n",
        "Sizes\n1,5\n2,6\n",
    ],
)
def test_a_short_header_is_otherwise_refused(cells, text):
    with pytest.raises(TableError, match=r"Line 1 has \d field"):
        cells(text, header=True)


# Quotes


def with_cells(changes, column=0):
    rows = [list(row) for row in ROWS]
    for index, text in changes.items():
        rows[index][column] = text
    return [NAMES, *rows]


@pytest.mark.parametrize("expected", [None, NAMES])
@pytest.mark.parametrize("separator", "\t,")
@pytest.mark.parametrize("column", [0, 1])
@pytest.mark.parametrize(
    "changes",
    [
        {3: '"Live at', 13: 'mix 12"'},
        {3: '"Live at', 4: 'mix 12"', 20: '"', 22: '"'},
        {3: '"Harbour" lights'},
        {3: '"Live at'},
        {0: '"Live at'},
    ],
    ids=str,
)
def test_stray_quotes_are_asked_about(cells, changes, column, separator, expected):
    rows = with_cells(changes, column)
    with pytest.raises(TableError, match=rf"Line {min(changes) + 2} has a quote.* --quoting none"):
        cells(joined(rows, separator), expected)
    assert cells(joined(rows, separator), expected, quoting="none") == rows


def test_stray_quotes_in_two_columns_name_the_flag(cells):
    rows = with_cells({3: '"Live at'})
    rows[9][1] = 'mix 12"'
    with pytest.raises(TableError, match=r"Line 5 has a quote.* --quoting none"):
        cells(joined(rows, "\t"))
    with pytest.raises(TableError, match=r"Line 5 has 2 fields.* --quoting none"):
        cells(joined(rows, "\t"), quoting="standard")


def test_stray_quotes_in_a_single_column(cells):
    with pytest.raises(TableError, match="Line 3 has a quote that closes on line 6"):
        cells('title\na\n"Live at\nb\nc\nmix 12"\n', header=True)
    assert cells('title\na\n"two\nlines"\n', header=True)[2] == ["two\nlines"]


def test_standard_quoting_keeps_such_lines_as_one_row(cells):
    text = joined(with_cells({3: '"Live at', 13: 'mix 12"'}), "\t")
    assert len(cells(text, quoting="standard")) == 1 + 20


@pytest.mark.parametrize(
    "text",
    [
        'id,address\n1,"4 Mill Lane\nAyr, KA7"\n2,none\n3,none\n',
        'who,letter\nAnn,"Thanks\n\nYours, Ann"\nBob,none\n',
        "who,address\n" + 'Ann,"4 Mill Lane\nAyr, KA7"\n' * 3,
        'who,address\nAnn,"4 Mill Lane\nAyr, KA7"\nBob,"The Mill\nEly"\n',
    ],
)
def test_addresses_on_two_lines_are_not_stray_quotes(cells, text):
    assert cells(text, header=True) == list(csv.reader(io.StringIO(text)))


def test_quotes_escaped_with_backslashes(cells):
    written = [r'"say \"hi\", twice"', r'"12\""', r'"C:\temp\\"', r"\N", r"5\" disk", '"a""b"']
    meant = ['say "hi", twice', '12"', "C:\\temp\\", r"\N", '5" disk', 'a"b']
    text = joined(with_cells(dict(enumerate(written))))
    with pytest.raises(TableError, match=r"Line 2 has a quote.* --quoting backslash"):
        cells(text)
    assert cells(text, quoting="backslash") == with_cells(dict(enumerate(meant)))


@pytest.mark.parametrize("seed", range(20))
def test_cells_and_lines_match_the_csv_module(cells, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(lines, "_PIECE_SIZE", draw.choice([5, 50, 5000]))
    separator, end = draw.choice(",;\t "), draw.choice(["\n", "\r\n", "\r"])
    texts = ["é", "long\0enough-to-be-scanned-in-words", '5"', '""', '"a""b"', '"c,;\t d"']
    texts += ['"e\n\nf"', '  "g"', '"""h"""', "\xa0i", '\ufeff"j']
    rows = [[*draw.choices(texts, k=2), str(n)] for n in range(60)]
    text = joined([NAMES, *rows], separator).replace("7\n", "7\n\n")
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    stripped = (line.lstrip(" ") for line in io.StringIO(text))
    reader = csv.reader(stripped, reader.dialect)
    records = [([c.strip("\xa0\ufeff") for c in row], reader.line_num) for row in reader]
    found = cells(text.replace("\n", end), separator=separator, quoting="standard", header=True)
    assert found == [row for row, _ in records if row]
    assert cells.lines == [records[n][1] + 1 for n, (row, _) in enumerate(records[1:]) if row]


def test_a_last_cell_on_two_lines_is_sampled_whole(cells):
    text = joined([NAMES]) + joined([*ROWS, *ROWS]).replace("\n", ",\n") + '"a\nb",Ayr,1,'
    assert cells(text)[-1] == ["a\nb", "Ayr", "1", ""]


def test_the_first_ragged_row_is_the_one_reported(cells, monkeypatch):
    monkeypatch.setattr(lines, "_PIECE_SIZE", 100)
    with pytest.raises(TableError, match="Line 32 has 2 fields"):
        cells(TABLE + ("a,1\n" + joined(ROWS[:5])) * 20)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_bad_byte_in_a_later_piece_is_named_by_its_line(cells, monkeypatch, end):
    monkeypatch.setattr(lines, "_PIECE_SIZE", 7)
    text = (TABLE + joined(ROWS) + "café,Ayr,1\n").replace("\n", end)
    with pytest.raises(TableError, match="Line 62 is not valid utf-8"):
        cells(text.encode("cp1252"))


# Footers

FOOTERS = [
    "Total,,3435\nNote: without returns,,\n",
    "Total,,3435\n\n,,\nProvisional,,\nSource:,head office,\n,,\n\n",
    ",Grand total,3435\nAverage,,114.5\nMax,,129\n",
    "Total sales,,3435\n",
    "Average,,114.5\n",
    ",,3435\n",
    "Note: without returns,,\n",
    "\nSource: head office\n",
    "Total,,3435\nNote: without returns, gifts, or tax\n",
    "Total,,3435\nFigures are without returns, gifts, fees, or tax\n",
    "These figures are provisional until May,,\n",
    "* without returns,,\n",
    "(30 rows)\n",
    "# end\n",
    "Total,,3435\nChecked,yes,\nPrepared by,Ann,\n",
    "\nConfidential,,\n",
    "\nPrepared by,Ann,\nChecked,yes,\n",
]


@pytest.mark.parametrize("footer", FOOTERS)
@pytest.mark.parametrize("expected", [None, NAMES])
def test_a_footer_is_refused_with_its_length(cells, footer, expected):
    line, count = 32 + footer.startswith("\n"), len(footer.strip("\n").rstrip(",\n").split("\n"))
    with pytest.raises(TableError, match=rf"Line {line}\b.* --skip-footer {count}\."):
        cells(TABLE + footer, expected)
    assert cells(TABLE + footer, expected, skip_footer=count) == [NAMES, *ROWS]
    assert "Skipped the footer below line" in cells.notes


def test_a_footer_in_a_workbook(cells):
    book = workbook([NAMES, *ROWS, ["Total", None, 3435], [], ["Note: without\nreturns"]])
    with pytest.raises(TableError, match=r"Line 32 is labelled as a total.* --skip-footer 3\."):
        cells(book)
    assert cells(book, skip_footer=3) == [NAMES, *ROWS]


@pytest.mark.parametrize("size", range(300, 620, 40))
def test_a_footer_is_found_wherever_a_piece_ends(cells, monkeypatch, size):
    monkeypatch.setattr(lines, "_PIECE_SIZE", size)
    text = TABLE + joined(ROWS) + "Total,,6870\n\nNote: without returns,,\n\n"
    for given in None, 1, 2:
        with pytest.raises(TableError, match=r"Line 62\b.* --skip-footer 3\."):
            cells(text, skip_footer=given)
    assert cells(text, skip_footer=3) == [NAMES, *ROWS, *ROWS]


def test_a_skipped_footer_is_not_parsed_and_zero_keeps_every_row(cells):
    assert cells(TABLE + '"Sales" are net\n"\nof tax\n', skip_footer=3) == [NAMES, *ROWS]
    assert cells(TABLE + "Total,Ayr,5\n", skip_footer=0)[-1] == ["Total", "Ayr", "5"]
    for count in 30, 99:
        with pytest.raises(TableError, match=r"no rows.*--skip-footer"):
            cells(TABLE, header=True, skip_footer=count)


@pytest.mark.parametrize(
    "last", ["Corner shop,,", "Max,,7", "Total Recall,Ayr,7", "Average,Ayr,", ",Ely,7", "#4,,"]
)
def test_a_last_row_with_gaps_is_a_row(cells, last):
    assert cells(f"{TABLE}{last}\n")[-1] == last.split(",")


def sales(rows=12):
    return "item,qty,price\n" + "".join(f"item {n},{n},{n - 0.5}\n" for n in range(1, rows + 1))


@pytest.mark.parametrize(
    "last",
    [
        "Total 2023,78,72",
        "Totals (12),78,$72.00",
        "All,78,72",
        "All,78,6",
        "Mean,6.5,6",
        "Yhteens\xe4,78,72",
        "All,78,72\nMean,6.5,6",
    ],
)
@pytest.mark.parametrize("expected", [None, ["item", "qty", "price"]])
def test_a_full_row_of_sums_or_means_is_refused(cells, last, expected):
    count = len(last.splitlines())
    with pytest.raises(TableError, match=rf"Line 14\b.* totals or averages.*-footer {count}\."):
        cells(f"{sales()}{last}\n", expected)
    assert len(cells(f"{sales()}{last}\n", expected, skip_footer=0)) == 13 + count


@pytest.mark.parametrize(
    "last", ["Total Recall,7,3", "All,7,6", "bulk,78,5", "plain,6.5,6", "item 3,78,72"]
)
def test_a_last_row_that_adds_up_by_chance_is_a_row(cells, last):
    assert cells(f"{sales()}{last}\n")[-1] == last.split(",")
    assert not cells.notes


def test_a_summary_of_more_rows_than_are_in_view(cells):
    with pytest.raises(TableError, match=r"Line 502, the last, looks like a row of totals"):
        cells(sales(500) + "All,125250,125000\n")
    assert len(cells(sales(500) + "Mean,250.5,250\n")) == 502
    assert "Line 502, the last, is labelled like a total or an average" in cells.notes


def test_a_gap_that_other_rows_have_marks_no_footer(cells):
    text = joined([["size", "kind"], *([str(n or ""), "a"] for n in range(9))]) + "\n,b\n"
    assert cells(text)[-1] == ["", "b"]


def test_a_label_that_other_rows_have_is_data(cells):
    assert len(cells(joined(with_cells({4: "Total", 29: "Total"})))) == 31


def test_subtotals_within_the_table_get_a_note(cells):
    assert len(cells(TABLE + "Subtotal,,3435\n" + joined(ROWS))) == 62
    assert "Line 32 is labelled as a total, and was kept" in cells.notes


# Limits


def test_a_line_may_be_as_long_as_the_limit(cells):
    long = "x" * (limits.MAX_LINE_BYTES - 4)
    assert cells(f'a,n\n"{long}",1\ny,2\n')[1] == [long, "1"]
    with pytest.raises(TableError, match="Line 2 is longer than the limit of 16 MiB"):
        cells(f'a,n\n"{long}x",1\ny,2\n')


def test_an_endless_line_is_refused_before_its_end(cells):
    # The file is damaged further on, which a reader that went there would report.
    packed = gzip.compress(b"a,b\n") + gzip.compress(b"x" * (1 << 24)) * 64 + b"damage"
    with pytest.raises(TableError, match="Line 2 is longer than the limit"):
        cells(packed)


def test_an_open_quote_is_refused_at_the_limit(cells, monkeypatch):
    monkeypatch.setattr(lines, "_PIECE_SIZE", 100)
    monkeypatch.setattr(limits, "MAX_LINE_BYTES", 300)
    with pytest.raises(TableError, match=r"Line 32 starts a row that is longer.* --quoting none"):
        cells(TABLE + '"' + joined(ROWS) * 5)


def test_too_many_columns_are_refused(cells):
    with pytest.raises(TableError, match="65,537 columns, and the limit is 65,536"):
        cells("1," * limits.MAX_COLUMNS + "1\n")


def test_what_unpacks_too_far_is_refused(cells, tmp_path, monkeypatch):
    zeros = b"0,0\n" * (1 << 20)
    with pytest.raises(TableError, match=r"unpacks to more than 256 MiB .* unpack it first"):
        cells(gzip.compress(b"a,b\n") + gzip.compress(zeros) * 65)
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 100)
    assert len(cells(gzip.compress(TABLE.encode()))) == 31
    with zipfile.ZipFile(tmp_path / "book", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/workbook.xml", zeros)
    with pytest.raises(TableError, match="200 times its size"):
        limits.check_archive(tmp_path / "book")


def test_a_wide_table_has_as_few_batches_as_a_narrow_one(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "_PIECE_SIZE", 20_000)
    counts = []
    for width in 500, 5000:
        (tmp_path / "wide").write_text(joined([["1"] * width] * 100))
        table = open_cells(tmp_path / "wide", ReadingOptions(header=False))
        counts.append(sum(1 for _ in table.batches([0])))
    assert 1 < counts[1] <= counts[0]


# A schema's names


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        TABLE.replace(",", ";"),
        "Each shop and town by sales\nExported,today\n\n" + TABLE,
        TABLE.replace("\n", ",\n"),
        joined([NAMES]) + joined(ROWS).replace("\n", ",\n"),
    ],
)
def test_a_schema_finds_its_header(cells, text):
    assert cells(text, NAMES[::-1]) == [NAMES, *ROWS]


def test_a_schema_settles_a_header_that_looks_like_data(cells):
    assert cells("2019,2020\n1,2\n", ["2019", "2020"]) == [["2019", "2020"], ["1", "2"]]
    assert cells("1,,1\n5,6,7\n", ["1", "field2", "12"])[0] == ["1", "field2", "12"]


def test_a_schema_takes_a_file_without_a_header_by_position(cells):
    generated = ["column_1", "column_2", "column_3"]
    assert cells("Sales\n" + joined(ROWS), generated) == [generated, *ROWS]
    assert cells(joined([["Ann", "flu"], ["Bob", "gout"]]), generated[:2])[1] == ["Ann", "flu"]
    with pytest.raises(TableError, match=r"Line 1 does not have the schema's .* --no-header"):
        cells("Ann,flu\nBob,gout\n", ["name", "illness"])


@pytest.mark.parametrize(
    ("text", "expected", "message"),
    [
        ("1,5;2\n3,5;4\n5,5;6\n7,8\n", ["column_1", "column_2"], "--separator"),
        (joined([ROWS[0], NAMES, *ROWS]), NAMES, "Line 1 could be a row.* --skip-rows 1"),
        ("a,b\n" + "1,2,\n" * 600 + "1,2,3\n", ["a", "b"], "Line 602 has a value in column 3"),
    ],
    ids=["separator", "row above the header", "value after the last name"],
)
def test_a_schema_refuses_what_one_row_could_decide(cells, text, expected, message):
    with pytest.raises(TableError, match=message):
        cells(text, expected)


@pytest.mark.parametrize("seed", range(10))
def test_under_a_schema_one_row_does_not_change_the_others(cells, seed):
    draw, compared = random.Random(seed), 0
    texts = ["1", "2.5", "", "a", "b;c", "d e", "Total", "shop", "x|y", '"p,q"', "NA"]
    for _ in range(30):
        expected = draw.choice([NAMES, ["column_1", "column_2", "column_3"]])
        head, end = joined([NAMES] * (expected is NAMES)), draw.choice([[], [""]])
        rows = [[*draw.choices(texts, k=2), str(n), *end] for n in range(draw.randint(3, 6))]
        index = draw.choice([0, 0, len(rows) - 1])
        other = [*rows[:index], draw.choices(texts, k=3 + len(end)), *rows[index + 1 :]]
        found = []
        try:
            for table in rows, other:
                by_line = zip(cells(head + joined(table), expected)[1:], cells.lines, strict=True)
                found.append({n: row[:3] for row, n in by_line if n != index + 1 + bool(head)})
        except TableError:
            continue
        assert found[0] == found[1]
        assert len(found[0]) == len(rows) - 1
        compared += 1
    assert compared > 10
