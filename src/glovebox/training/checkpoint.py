"""Saves a model's variables to a sealed file, and brings them back with their labels."""

import os
from collections.abc import Iterable, Mapping

from glovebox.client.session import Handle, Session
from glovebox.client.transfer import sealed_pieces, send_file
from glovebox.core.types import TensorType, named_dtype
from glovebox.errors import IntegrityError, ShapeError
from glovebox.sealed.description import file_kind
from glovebox.sealed.files import StrPath, atomic_write, read_header, write_with_writeback
from glovebox.sealed.header import Header
from glovebox.training.encodings import TrainedOn
from glovebox.training.state import State
from glovebox.training.variables import Variable
from glovebox.wire.requests import ExportRequest, RestoreRequest

# The name in the file of a private run's label.
_LABEL = "label"


def save(state: State, variables: Mapping[str, Variable], path: StrPath) -> None:
    """An earlier file at `path` stays whole unless the new one is."""
    values = dict(zip(variables, state.handles(list(variables.values())), strict=True))
    if (label := state.private_label(variables.values())) is not None:
        values[_LABEL] = label
    write_checkpoint(state.session, values, path)


def write_checkpoint(session: Session, values: Mapping[str, Handle], path: StrPath) -> None:
    """Seal the values a piece at a time, so that a model of any size takes little memory."""
    stream, ids = Handle(session), [handle.id for handle in values.values()]
    with atomic_write(path, kind="checkpoint") as file:
        file.write(session.call(ExportRequest(stream.id, list(values), ids)).header)
        for place, value in enumerate(values.values()):
            write_with_writeback(file, sealed_pieces(session, stream, place, value))


def read_checkpoint(session: Session, path: StrPath) -> tuple[Header, dict[str, Handle]]:
    """The values get their labels back. The tables that they depend on must be loaded."""
    try:
        with open(path, "rb") as stream:
            header = read_header(stream)
            if header.kind != "checkpoint":
                raise IntegrityError(
                    f"This file is a sealed {file_kind(header)}, not a checkpoint."
                )
            types = [TensorType(a.shape, named_dtype(a.dtype)) for a in header.arrays]
            handles = [Handle(session, type) for type in types]
            start = RestoreRequest(header.raw, [handle.id for handle in handles])
            send_file(session, start, stream, handles)
    except IntegrityError as error:
        raise IntegrityError(f"cannot restore {os.fspath(path)}: {error}") from None
    return header, {a.name: handle for a, handle in zip(header.arrays, handles, strict=True)}


class Checkpoint:
    """A saved model's `values`, in the enclave."""

    def __init__(self, session: Session, path: StrPath) -> None:
        header, self.values = read_checkpoint(session, path)
        self._private_label = self.values.pop(_LABEL, None)
        self._tables = [session.tables[id] for id in header.tables if id in session.tables]

    def restore(
        self, state: State, variables: Mapping[str, Variable], unused: Iterable[str] = ()
    ) -> None:
        """Give each variable its saved value. Every saved name needs a variable, but the `unused`.

        Changes nothing if it raises.
        """
        left_out = set(unused)
        for name in [*variables, *(name for name in self.values if name not in left_out)]:
            wanted = variables[name].type if name in variables else "nothing"
            found = self.values[name].type if name in self.values else "nothing"
            if wanted != found:
                raise ShapeError(
                    f"the checkpoint does not fit: for variable {name} it has {found}, and the "
                    f"model {wanted}. Build and compile the model as it was when it was saved"
                )
        values = {variable: self.values[name] for name, variable in variables.items()}
        trained_on = TrainedOn.tables(self._tables)
        state.replace(list(values), list(values.values()), trained_on, self._private_label)
        state.push()
        state.pull()  # So that the learning rate can be read, and set, on the host.
