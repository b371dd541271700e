"""One sheet of an xlsx workbook, converted to CSV text so that its types are inferred alike."""

import csv
import datetime
import io
import re
import warnings
import zipfile
import zlib
from array import array
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal
from xml.etree import ElementTree

import msgpack
import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.utils.escape import unescape

from glovebox.errors import TableError
from glovebox.owner import progress
from glovebox.owner.reading import limits
from glovebox.owner.reading.cells import MISSING, PADDING, suggests_decimal_comma
from glovebox.owner.reading.options import ReadingOptions
from glovebox.owner.reading.source import format_names

_PIECE_ROWS = 2048
_MAX_ROWS = 1 << 20  # as many as a sheet has
_ZERO_PADDED = re.compile("00+")
_STRICT_NAMESPACE = "{http://purl.oclc.org/ooxml/"
# XML cannot hold control characters, so a carriage return is saved as _x000D_. Other such codes
# are left: openpyxl has already made a cell's literal "_x0020_" look like one.
_ESCAPED_CONTROL = re.compile("_x00[01][0-9A-Fa-f]_")

# The rows in which a column has times of day, or durations, by the column's index and that kind.
_TimeRows = dict[tuple[int, Literal["time", "duration"]], "array[int]"]


def workbook_lines(path: Path, options: ReadingOptions) -> tuple["SheetLines", ReadingOptions, str]:
    """The sheet that `options` names, or else the only one with anything in it.

    Returns its lines, and the options and the decimal mark with which to read them.
    """
    for name in ("separator", "encoding", "quoting"):
        if getattr(options, name) is not None:
            raise TableError(f"--{name} is for text files, not workbooks. Leave the option out.")
    with _sanitized_errors():
        limits.check_archive(path)
        _refuse_strict(path)
    with (
        _sanitized_errors(),
        _open_workbook(path, data_only=True) as values,
        _open_workbook(path, data_only=False) as formulas,
    ):
        name = _choose_sheet(formulas, options.sheet)
        times: _TimeRows = defaultdict(lambda: array("i"))
        sheet = SheetLines(_text_rows(values[name], formulas[name], options, times), times)
    return sheet, replace(options, separator=",", quoting="standard"), "."


def _refuse_strict(path: Path) -> None:
    with zipfile.ZipFile(path) as archive, archive.open("xl/workbook.xml") as stream:
        _, root = next(ElementTree.iterparse(stream, ["start"]))
    # openpyxl finds no sheets in this variant of the format.
    if root.tag.startswith(_STRICT_NAMESPACE):
        raise TableError(
            "This workbook was saved as Strict Open XML, which Glovebox does not read. Save it as "
            "an ordinary Excel Workbook (xlsx), or as CSV."
        )


@contextmanager
def _sanitized_errors() -> Iterator[None]:
    """Hide openpyxl's warnings and errors: they may quote cells, and can be of any class."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            yield
        except (TableError, MemoryError):
            raise
        except Exception:
            raise TableError(
                "The workbook is damaged or cannot be read. Open it in a spreadsheet, and save it "
                "again as xlsx or CSV."
            ) from None


@contextmanager
def _open_workbook(path: Path, *, data_only: bool) -> Iterator[Any]:
    # Given a path rather than a stream, openpyxl would judge the file by its suffix.
    with path.open("rb") as stream:
        book = openpyxl.load_workbook(stream, read_only=True, data_only=data_only, keep_links=False)
        with closing(book):
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some programs understate them, which would drop cells
            yield book


def _choose_sheet(book: Any, wanted: str | None) -> str:
    names: list[str] = [sheet.title for sheet in book.worksheets]
    if wanted is not None:
        if wanted not in names:
            raise TableError(
                f"There is no sheet {wanted!r}. The workbook has {format_names(names)}."
            )
        return wanted
    filled = [
        name
        for name in names
        if any(value not in (None, "") for row in _rows(book[name]) for value in _values(row))
    ]
    if not filled:
        raise TableError("Every sheet is empty. Check that the export finished.")
    if len(filled) > 1:
        raise TableError(
            f"The workbook has several sheets with data: {format_names(filled)}. "
            "Pass --sheet with the name of one."
        )
    return filled[0]


def _rows(sheet: Any) -> Iterator[Any]:
    """Every row from the first, blank ones included."""
    for number, row in enumerate(sheet.iter_rows(), 1):
        if number > _MAX_ROWS:
            raise TableError(f"A sheet has over {_MAX_ROWS:,} rows. Save the table as CSV.")
        yield row


def _values(row: Any) -> Iterator[Any]:
    return (cell.value for cell in row)


def _text_rows(
    values: Any, formulas: Any, options: ReadingOptions, times: _TimeRows
) -> Iterator[list[str]]:
    """Each row's texts. Those of times and durations are seconds, so they are listed in `times`."""
    # A formula that was never calculated looks like a formatted blank. Only a second pass, over
    # the formulas, tells them apart. That pass advances only as far as there are such cells.
    formula_rows = enumerate(_rows(formulas), 1)
    for number, row in enumerate(_rows(values), 1):
        if number <= (options.skip_rows or 0):
            yield []
            continue
        if blanks := [index for index, cell in enumerate(row) if _may_be_uncalculated(cell)]:
            written = next(cells for at, cells in formula_rows if at == number)
            for index in blanks:
                if written[index].data_type == "f":
                    raise TableError(
                        f"Cell {written[index].coordinate} has a formula with no saved value. "
                        "Open the workbook in a spreadsheet, and save it again."
                    )
        for index, value in enumerate(_values(row)):
            if isinstance(value, datetime.time | datetime.timedelta):
                times[index, "time" if isinstance(value, datetime.time) else "duration"].append(
                    number
                )
        yield [_cell_text(cell, options) for cell in row]


def _may_be_uncalculated(cell: Any) -> bool:
    # A formula whose result is the empty text has the type "str".
    return cell is not EMPTY_CELL and cell.value is None and cell.data_type != "str"


def _cell_text(cell: Any, options: ReadingOptions) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        text = _ESCAPED_CONTROL.sub(lambda code: unescape(code[0]), value)
        # A line end inside a cell is "\n", as in a text file.
        return _checked_text(cell, re.sub("\r+\n?", "\n", text).strip(PADDING), options)
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, datetime.date):
        return value.isoformat().removesuffix("T00:00:00")
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if isinstance(value, float) and not (value.is_integer() and abs(value) < 1e15):
        return repr(value).replace(".", options.decimal or ".")
    # A postcode is often stored as a number, whose leading zeros come only from its format.
    digits = len(cell.number_format) if _ZERO_PADDED.fullmatch(cell.number_format) else 0
    return str(int(value)).zfill(digits)


def _checked_text(cell: Any, text: str, options: ReadingOptions) -> str:
    if cell.data_type == "e" and text not in (*MISSING, *options.missing):
        raise TableError(
            f"Cell {cell.coordinate} holds a spreadsheet error. Correct it, or pass --missing "
            "with the error's text if it means no value."
        )
    # Numeric cells are written with the decimal mark of the text cells, so it must be known first.
    if options.decimal is None and suggests_decimal_comma(text) and text not in options.missing:
        raise TableError(
            f"Cell {cell.coordinate} is a number stored as text, whose decimal mark could be a "
            "comma. Pass --decimal . or --decimal , to name the mark."
        )
    return text


class SheetLines:
    """A sheet as lines of CSV, one for each row, without the blank columns on either side.

    Parsing a sheet is slow and a temporary file would leave plaintext on disk, so the rows are
    kept compressed in memory, where they take less room than the workbook's file.
    """

    def __init__(self, rows: Iterator[list[str]], times: _TimeRows) -> None:
        self._times = times
        self._pieces: list[bytes] = []
        columns: set[int] = set()
        count = 0
        while piece := list(islice(rows, _PIECE_ROWS)):
            columns.update(index for row in piece for index, text in enumerate(row) if text)
            self._pieces.append(zlib.compress(msgpack.packb(piece), 1))
            count += len(piece)
            progress.report("Reading the workbook", count)
        self._start, self._stop = min(columns, default=0), max(columns, default=0) + 1

    def pieces(self) -> Generator[list[str], None, None]:
        for piece in self._pieces:
            yield [self._line(row) for row in msgpack.unpackb(zlib.decompress(piece))]

    def count_times(self, column: int, kind: Literal["time", "duration"], lines: range) -> int:
        """How many of a column's cells on these lines the sheet stores as that kind."""
        return sum(row in lines for row in self._times.get((self._start + column, kind), ()))

    def _line(self, row: list[str]) -> str:
        if not any(row):
            return "\n"
        line = io.StringIO()
        csv.writer(line).writerow((row + [""] * (self._stop - len(row)))[self._start : self._stop])
        return line.getvalue().removesuffix("\r\n") + "\n"
