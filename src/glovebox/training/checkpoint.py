"""Saves values of the enclave to a sealed file, and brings them back with their labels."""

import os
from collections.abc import Mapping

from glovebox.client.session import Handle, Session
from glovebox.client.transfer import carry
from glovebox.core.types import TensorType, named_dtype
from glovebox.errors import IntegrityError
from glovebox.sealed.files import StrPath, atomic_write, read_header


def save(session: Session, values: Mapping[str, Handle], path: StrPath) -> None:
    """An earlier file at `path` stays whole unless the new one is."""
    request = {"names": list(values), "ids": [handle.id for handle in values.values()]}
    with atomic_write(path, kind="checkpoint") as file:
        file.write(session.request({"type": "export", "checkpoint": True, **request})["file"])


def restore(session: Session, path: StrPath) -> dict[str, Handle]:
    try:
        with open(path, "rb") as stream:
            header = read_header(stream)
            if header.kind != "checkpoint":
                raise IntegrityError(f"This file is a sealed {header.kind}, not a checkpoint.")
            types = [TensorType(array.shape, named_dtype(array.dtype)) for array in header.arrays]
            handles = [Handle(session, type) for type in types]
            carry(session, stream, handles, type="restore", header=header.raw)
    except IntegrityError as error:
        raise IntegrityError(f"cannot restore {os.fspath(path)}: {error}") from None
    return {array.name: handle for array, handle in zip(header.arrays, handles, strict=True)}
