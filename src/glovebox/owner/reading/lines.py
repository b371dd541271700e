"""From a file's bytes to lines of text: compression, encodings and line ends."""

import codecs
import gzip
import io
import zlib
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import BinaryIO, cast

from glovebox.errors import TableError
from glovebox.owner.reading.source import changed_while_reading
from glovebox.sealed.grant import GRANT_PREFIX
from glovebox.sealed.header import MAGIC
from glovebox.sealed.owner_key import KEY_PREFIX

_PIECE_SIZE = 1 << 22

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_OTHER_FORMATS = (
    (MAGIC, "already sealed"),
    (KEY_PREFIX, "a key"),
    (GRANT_PREFIX, "a grant"),
    (b"PK\x03\x04", "a zip archive, or a workbook that is damaged or not xlsx"),
    (b"\xd0\xcf\x11\xe0", "an xls workbook, or one with a password"),
    (b"\xfd7zXZ\0", "compressed with xz"),
    (b"BZh91AY", "compressed with bzip2"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"PAR1\x15", "a compressed Parquet file"),
    (b"ARROW1\0", "an Arrow file"),
    (b"%PDF-", "a PDF document"),
    (b'{"', "JSON"),
    (b"[{", "JSON"),
    (b"[\n", "JSON"),
    (b"{\n", "JSON"),
    (b"<?xml", "XML"),
)


class TextFile:
    """A text file that is read again at each pass, and must not change in between."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path, self._encoding = path, encoding
        self._version = self._current_version()

    def pieces(self) -> Generator[list[str], None, None]:
        with closing(read_pieces(self._path, self._encoding)) as pieces:
            for piece in pieces:
                self._check_unchanged()
                yield piece
        self._check_unchanged()

    def _check_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise changed_while_reading()

    def _current_version(self) -> tuple[int, int, int]:
        status = self._path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns


def read_pieces(path: Path, encoding: str | None) -> Generator[list[str], None, None]:
    """The file's lines, a few megabytes at a time. Every line end becomes "\\n"."""
    line = 1
    try:
        with _open_bytes(path) as stream:
            encoding = _encoding(stream.read(4096), encoding)
            stream.seek(0)
            # Bad bytes become lone surrogates, which tells us their line.
            text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
            while lines := text.readlines(_PIECE_SIZE):
                joined = "".join(lines)
                try:
                    joined.encode()
                except UnicodeEncodeError as error:
                    line += joined.count("\n", 0, error.start)
                    raise _not_decodable(f"Line {line}", encoding) from None
                line += len(lines)
                yield lines
    except UnicodeError:
        raise _not_decodable(f"Line {line} or a later one", encoding) from None
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise TableError("The gzip file is damaged or cut short. Get a fresh copy.") from None


def _open_bytes(path: Path) -> BinaryIO:
    with path.open("rb") as stream:
        compressed = stream.read(2) == b"\x1f\x8b"
    return cast(BinaryIO, gzip.open(path)) if compressed else path.open("rb")


def _encoding(start: bytes, given: str | None) -> str:
    for magic, what in _OTHER_FORMATS:
        if start.startswith(magic):
            raise TableError(f"This file is {what}. Give a table saved as CSV, xlsx or Parquet.")
    for mark, encoding in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return encoding
    if given:
        return given
    # In UTF-16, each separator and line end has a zero byte, always on the same side.
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) // 8 and min(even, odd) * 8 < max(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    if start[257:262] == b"ustar":
        raise TableError("This file is a tar archive. Unpack it, and give one table.")
    return "utf-8"


def _not_decodable(where: str, encoding: str | None) -> TableError:
    return TableError(
        f"{where} is not valid {encoding} text. Name the file's encoding, as in "
        "--encoding cp1252 (Windows, Western Europe), or save it as UTF-8."
    )
