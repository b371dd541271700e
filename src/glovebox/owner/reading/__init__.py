"""Reading tables as people save them.

Nobody downstream can look at the data, so nobody would notice a misread. Ambiguous input therefore
raises a TableError that gives the line, the cause and the option that resolves it.
"""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from glovebox.errors import TableError
from glovebox.owner.reading.lines import TextFile
from glovebox.owner.reading.options import ReadingOptions
from glovebox.owner.reading.source import TableSource
from glovebox.owner.reading.text import TextSource
from glovebox.owner.reading.typed import from_memory, from_parquet
from glovebox.sealed.header import Column


def read_table(source: Any, options: ReadingOptions, like: Mapping[str, Column]) -> TableSource:
    """Infer the types of a file or an in-memory table. Columns named in `like` keep their kind."""
    if not isinstance(source, str | os.PathLike):
        return from_memory(source, options, like)
    path = Path(source)
    if path.exists() and not path.is_file():
        raise TableError("This is not a regular file. Give the path of one saved table.")
    with path.open("rb") as stream:
        # A text file may start with these letters, but it has no control character after them.
        start = stream.read(5)
    if start[:4] == b"PAR1" and start[4:] in (b"", b"\x15", b"\0"):
        return from_parquet(path, options, like)
    if start[:4] == b"PK\x03\x04" and _is_workbook(path):
        # Importing openpyxl takes longer than sealing a small table.
        from glovebox.owner.reading.workbook import from_workbook

        return from_workbook(path, options, like)
    if options.sheet is not None:
        raise TableError("--sheet is for xlsx workbooks, and this is none. Leave the option out.")
    return TextSource(TextFile(path, options.encoding).pieces, options, like)


def _is_workbook(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "xl/workbook.xml" in archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return False
