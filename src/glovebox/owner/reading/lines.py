"""From a file's bytes to lines of text: compression, encodings and line ends."""

import codecs
import gzip
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np

from glovebox.errors import TableError
from glovebox.owner.reading import limits
from glovebox.owner.reading.source import changed_while_reading
from glovebox.sealed.grant import GRANT_PREFIX
from glovebox.sealed.header import MAGIC
from glovebox.sealed.owner_key import KEY_PREFIX
from glovebox.sealed.pool_grant import POOL_GRANT_PREFIX

# Whole lines of valid UTF-8, each ending in "\n", a few megabytes at a time.
Pieces = Generator[bytes, None, None]

NEWLINE = ord("\n")
# What a line can have and still hold no cell.
BLANK = b' \t\n\0,;|"'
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
    (POOL_GRANT_PREFIX, "a grant"),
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

    def pieces(self) -> Pieces:
        with closing(_read_pieces(self._path, self._encoding)) as pieces:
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


def pieces_of_rows(batches: Iterable[list[str]]) -> Pieces:
    """A sheet's rows, each given as CSV. A line end within a cell becomes "\\r".

    No text file's piece has that character, and so the lines keep the numbers of the sheet's rows.
    """
    rows = (row[:-1].replace("\n", "\r").encode() + b"\n" for batch in batches for row in batch)
    piece = bytearray()
    for line, row in enumerate(rows, 1):
        if len(row) > limits.MAX_LINE_BYTES + 1:
            raise limits.line_too_long(line)
        piece += row
        if len(piece) >= _PIECE_SIZE:
            yield bytes(piece)
            piece.clear()
    if piece:
        yield bytes(piece)


def count_lines(text: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == NEWLINE))


def without_first_lines(pieces: Iterable[bytes], count: int) -> Iterator[bytes]:
    for piece in pieces:
        if count:
            skipped = min(count, count_lines(piece))
            piece, count = piece.split(b"\n", skipped)[-1], count - skipped
        if piece:
            yield piece


def without_last_lines(pieces: Iterable[bytes], count: int) -> Iterator[bytes]:
    """Leave out `count` lines, counted back from the last one that is not blank."""
    if not count:
        yield from pieces
        return
    held: list[bytes] = []
    for piece in pieces:
        held.append(piece)
        if not piece.strip(BLANK):
            continue
        text = b"".join(held)
        kept = text.rstrip(BLANK).rsplit(b"\n", count)
        stop = len(kept[0]) + 1 if len(kept) > count else 0
        held = [text[stop:]]
        if stop:
            yield text[:stop]


def _read_pieces(path: Path, encoding: str | None) -> Pieces:
    given, count, rest = encoding, 0, b""

    def next_line() -> int:
        """Only a message needs it, so the pieces so far are read again to count their lines."""
        with closing(_read_pieces(path, given)) as pieces:
            return 1 + sum(map(count_lines, islice(pieces, count)))

    try:
        with path.open("rb") as file:
            packed = file.peek(2).startswith(b"\x1f\x8b")
            stream = cast(BinaryIO, gzip.GzipFile(fileobj=file)) if packed else file
            encoding = _encoding(stream.read(4096), given)
            stream.seek(0)
            for chunk in _utf8_chunks(stream, encoding):
                if b"\r" in chunk or rest.endswith(b"\r"):
                    chunk, rest = _with_plain_line_ends(rest + chunk), b""
                first, stop = chunk.find(b"\n"), chunk.rfind(b"\n") + 1
                if len(rest) + (first if stop else len(chunk)) > limits.MAX_LINE_BYTES:
                    raise limits.line_too_long(next_line())
                if not stop:
                    rest += chunk
                    continue
                piece, rest = b"".join([rest, memoryview(chunk)[:stop]]), chunk[stop:]
                if packed and stream.tell() - len(rest) > limits.MAX_PACKING_RATIO * file.tell():
                    _check_gzip(path)
                    packed = False
                yield _checked(piece, next_line, encoding)
                count += 1
            if rest:
                yield _checked(rest.removesuffix(b"\r") + b"\n", next_line, encoding)
    except UnicodeError:
        raise _not_decodable(f"Line {next_line()} or a later one", encoding) from None
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise TableError("The gzip file is damaged or cut short. Get a fresh copy.") from None


def _utf8_chunks(stream: BinaryIO, encoding: str) -> Iterator[bytes]:
    """The text as UTF-8. Bytes that are invalid in the file's encoding stay invalid."""
    name = codecs.lookup(encoding).name
    if name in ("utf-8", "utf-8-sig"):
        if stream.read(3) != codecs.BOM_UTF8:
            stream.seek(0)
        while chunk := stream.read(_PIECE_SIZE):
            yield chunk
        return
    decoder = codecs.getincrementaldecoder(name)("surrogateescape")
    while chunk := stream.read(_PIECE_SIZE):
        yield decoder.decode(chunk).encode(errors="surrogatepass")
    yield decoder.decode(b"", True).encode(errors="surrogatepass")


def _with_plain_line_ends(text: bytes) -> bytes:
    """A last "\\r" stays, since the next chunk may start with its "\\n"."""
    codes = np.frombuffer(text, np.uint8)
    lone = ((codes[:-1] == ord("\r")) & (codes[1:] != NEWLINE)).any()
    last = b"\r" if text.endswith(b"\r") else b""
    text = text.removesuffix(last)
    if lone:
        return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") + last
    return text.replace(b"\r", b"") + last


def _checked(piece: bytes, first_line: Callable[[], int], encoding: str) -> bytes:
    if not piece.isascii():
        try:
            piece.decode()
        except UnicodeDecodeError as error:
            line = first_line() + piece.count(b"\n", 0, error.start)
            raise _not_decodable(f"Line {line}", encoding) from None
    return piece


def _check_gzip(path: Path) -> None:
    """Measure the contents without parsing them, so that a refusal comes quickly."""
    packed = path.stat().st_size
    with gzip.open(path) as stream:
        while stream.read(1 << 22):
            limits.check_unpacked(stream.tell(), packed, "If you trust it, unpack it first.")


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
