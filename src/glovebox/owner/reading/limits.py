"""The limits on what is read, which stop a damaged or hostile file before it fills the memory."""

import zipfile
from pathlib import Path

from glovebox.errors import TableError

MAX_LINE_BYTES = 16 << 20
MAX_COLUMNS = 1 << 16
# A packed file may unpack to this size, or to this multiple of its own if that is more.
MAX_UNPACKED_BYTES = 256 << 20
MAX_PACKING_RATIO = 200


def line_too_long(line: int) -> TableError:
    return TableError(
        f"Line {line} is longer than the limit of {MAX_LINE_BYTES >> 20} MiB. Check that the file "
        "is a table with one row on each line."
    )


def check_columns(count: int) -> None:
    if count > MAX_COLUMNS:
        raise TableError(
            f"The table has {count:,} columns, and the limit is {MAX_COLUMNS:,}. Check that its "
            "rows are on separate lines, or seal a matrix as one array with glovebox.owner.seal."
        )


def check_unpacked(unpacked: int, packed: int, remedy: str) -> None:
    """Refuse a file of `packed` bytes that holds `unpacked` or more. `remedy` is a sentence."""
    if unpacked > max(MAX_UNPACKED_BYTES, MAX_PACKING_RATIO * packed):
        raise TableError(
            f"This file unpacks to more than {MAX_UNPACKED_BYTES >> 20} MiB and more than "
            f"{MAX_PACKING_RATIO} times its size, which is the limit. {remedy}"
        )


def check_archive(path: Path) -> None:
    """Refuse a zip archive by the sizes that it declares, past which `zipfile` does not read."""
    with zipfile.ZipFile(path) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
    check_unpacked(unpacked, path.stat().st_size, "If you trust it, save the table as CSV.")
