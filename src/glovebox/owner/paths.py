"""File handling that the owner's commands have in common."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from glovebox.errors import Error
from glovebox.sealed.files import StrPath, read_header
from glovebox.sealed.header import Header


def refuse_overwriting(output: StrPath, *inputs: object) -> None:
    """Raise FileExistsError if `output` is, by any name, one of the inputs that are paths."""
    paths = [path for path in inputs if isinstance(path, str | os.PathLike)]
    for path in filter(os.path.exists, paths):
        if os.path.exists(output) and os.path.samefile(output, path):
            raise FileExistsError(errno.EEXIST, "It is also an input", os.fspath(output))


@contextmanager
def errors_with_path(path: StrPath) -> Iterator[None]:
    """Put the path in front of any Glovebox error's message."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{os.fspath(path)}: {error}") from None


@contextmanager
def sealed_file(path: StrPath) -> Iterator[tuple[Header, BinaryIO]]:
    """A sealed file's header, not yet authenticated, and the stream after it."""
    with errors_with_path(path), open(path, "rb") as stream:
        yield read_header(stream), stream


def read_pieces(stream: BinaryIO) -> Iterator[bytes]:
    """The rest of a stream, 1 MiB at a time."""
    while piece := stream.read(1 << 20):
        yield piece
