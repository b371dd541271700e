"""Reading and writing sealed files on disk. The enclave does not import this module."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from glovebox.errors import Error
from glovebox.sealed.description import file_kind, with_description
from glovebox.sealed.header import PREAMBLE_SIZE, Header, header_size, parse_header
from glovebox.sealed.ledger import LEDGER_PREFIX
from glovebox.sealed.owner_key import KEY_PREFIX, OwnerKey, parse_owner_key
from glovebox.sealed.temp_files import link_unnamed, open_unnamed, removing

StrPath = str | os.PathLike[str]

_WRITE_BACK_SIZE = 4 << 20
_MAX_KEY_FILE_SIZE = 4096


def read_header(stream: BinaryIO) -> Header:
    """Read a header, not yet authenticated, and leave a buffered stream just after it."""
    preamble = stream.read(PREAMBLE_SIZE)
    rest = stream.read(header_size(preamble) - PREAMBLE_SIZE)
    return with_description(parse_header(preamble + rest))


def read_owner_key(path: StrPath) -> OwnerKey:
    """Read a key file. Errors name the path."""
    with open(path, "rb") as stream:
        data = stream.read(_MAX_KEY_FILE_SIZE)
    try:
        return parse_owner_key(data)
    except Error as error:
        raise type(error)(f"{os.fspath(path)}: {error}") from None


@contextmanager
def atomic_write(
    path: StrPath,
    *,
    private: bool = False,
    overwrite: bool = True,
    ledger: bool = False,
    kind: str = "",
) -> Iterator[BinaryIO]:
    """Write a file that appears whole, once the block ends without an exception, or not at all.

    `private` gives it mode 0600 from the start. Raises FileExistsError rather than replace:

    - an owner key, or anything but a regular file;
    - a ledger, unless `ledger` says that this is its next version;
    - a sealed file of another `kind`;
    - any file at all, unless `overwrite`.

    Where the system allows, the temporary file is unnamed, so nothing is left however the process
    ends. Elsewhere, and briefly while it replaces a file, it has a hidden name. If the process is
    killed then, the file is removed only if it is `private`.
    """
    _check_replaceable(Path(path), overwrite, ledger, kind)
    target = Path(os.path.realpath(path))
    temp = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.part")
    mode = 0o600 if private else 0o666
    guards, named = ExitStack(), False

    def create(name: StrPath, flags: int) -> int:
        nonlocal named
        if (unnamed := open_unnamed(target.parent, mode)) is not None:
            return unnamed
        named = True
        guards.enter_context(removing(temp, secret=private))
        return os.open(name, flags, mode)

    try:
        with guards, open(temp, "xb", opener=create) as stream:
            yield stream
            _sync(stream)
            if not named and not link_unnamed(stream.fileno(), target):
                # A link cannot replace a file. That needs a rename, and so a name to rename from.
                named = True
                guards.enter_context(removing(temp, secret=private))
                if not link_unnamed(stream.fileno(), temp):
                    _copy(stream.fileno(), temp, mode)
            stream.close()
            if named:
                (os.replace if overwrite else _move_without_replacing)(temp, target)
        _sync_folder(target.parent)
    except OSError as error:
        if error.errno and error.filename in (None, temp, str(temp)):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise


def write_with_writeback(stream: BinaryIO, pieces: Iterable[bytes]) -> None:
    """Start writing each part to disk while the next is made, so that the final sync is short."""
    started = written = 0
    for piece in pieces:
        written += stream.write(piece)
        if written - started >= _WRITE_BACK_SIZE and hasattr(os, "posix_fadvise"):
            with suppress(OSError):
                # On Linux this starts the writing, and the pages stay cached as they are dirty.
                os.posix_fadvise(stream.fileno(), started, 0, os.POSIX_FADV_DONTNEED)
            started = written


def _check_replaceable(path: Path, overwrite: bool, ledger: bool, kind: str) -> None:
    if not path.exists():
        return
    if not path.is_file():
        reason = "It is not a regular file"
    elif _starts_with(path, KEY_PREFIX):
        reason = "It is an owner key, and a key is never overwritten"
    elif not ledger and _starts_with(path, LEDGER_PREFIX):
        reason = "It is a ledger of grants, and a ledger is never overwritten"
    elif (found := _sealed_kind(path)) not in (None, kind):
        reason = f"It is a sealed {found}, which only another {found} may replace"
    elif not overwrite:
        reason = "It already exists"
    else:
        return
    raise FileExistsError(errno.EEXIST, reason, str(path))


def _sealed_kind(path: Path) -> str | None:
    with path.open("rb") as stream, suppress(Error):
        return file_kind(read_header(stream))
    return None


def _starts_with(path: Path, prefix: bytes) -> bool:
    with path.open("rb") as stream:
        return stream.read(_MAX_KEY_FILE_SIZE).lstrip().startswith(prefix)


def _sync(stream: BinaryIO) -> None:
    stream.flush()
    os.fsync(stream.fileno())


def _copy(descriptor: int, path: Path, mode: int) -> None:
    with (
        open(descriptor, "rb", closefd=False) as source,
        open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as copy,
    ):
        source.seek(0)
        shutil.copyfileobj(source, copy)
        _sync(copy)


def _sync_folder(folder: Path) -> None:
    """Make a new name survive a power cut, on the systems that can sync a folder."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _move_without_replacing(temp: Path, target: Path) -> None:
    try:
        os.link(temp, target)
    except FileExistsError:
        raise
    except OSError:
        # FAT drives and some network shares have no hard links: claim the name, then fill it.
        target.touch(mode=0o600, exist_ok=False)
        os.replace(temp, target)
