"""Opens a scorer. The host may have written anything in it, so every part is checked."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

import glovebox.primitives  # noqa: F401 (It registers every op that a program may name.)
from glovebox.core.row_program import RowProgram
from glovebox.core.types import TensorType, named_dtype
from glovebox.owner.chunked_reader import lazy_arrays
from glovebox.owner.keyring import FileKeys
from glovebox.owner.schema_template import SchemaTemplate
from glovebox.owner.scoring.table_copy import (
    carried_names,
    carried_reading,
    sealed_names,
    table_header,
)
from glovebox.sealed.fields import malformed
from glovebox.sealed.header import Column, Header, byte_size
from glovebox.sealed.records import decode_array, encode_array
from glovebox.sealed.scorer import PARTS, require_small, scorer_description


@dataclass(frozen=True)
class Scorer:
    """The program takes a cell of each of the `columns`, and then the `fixed` values.

    `table` is the header of the table that it was exported from. That table's key has authenticated
    the header and the names in `template`, except in a joint scorer, whose reader may lack it.
    `is_authentic` says whether it has.
    """

    table: Header
    template: SchemaTemplate
    columns: tuple[Column, ...]
    outputs: tuple[str, ...]
    row: RowProgram
    fixed: list[np.ndarray]
    is_authentic: bool


def read_scorer(header: Header, stream: BinaryIO, keys: FileKeys) -> Scorer:
    """Raises IntegrityError or UnsupportedError. Sizes are checked before anything is decrypted."""
    description = scorer_description(header)
    require_small(description, sum(map(byte_size, header.arrays)))
    arrays = list(lazy_arrays(header, stream, keys.file).values())
    copy, code, constants = arrays[: len(PARTS)]
    row = RowProgram.decode(bytes(encode_array(code.whole())[: description.program_size]))

    start = encode_array(copy.whole())
    table = table_header(start, header, keys)
    places = {column.name: place for place, column in enumerate(table.columns)}
    if not places.keys() >= set(description.columns):
        raise malformed("columns")
    columns = {name: table.columns[places[name]] for name in description.columns}
    named = {places[name]: name for name, column in columns.items() if column.categories}
    if header.tags:
        lists = dict(zip([places[name] for name in columns], description.names, strict=True))
        names, reading = carried_names(lists, table, arrays), carried_reading(arrays[-1])
    else:
        names, reading = sealed_names(start, table, named, keys)
    known: dict[str, tuple[str, ...] | None]
    known = {named[place]: own for place, own in names.items()}
    template = SchemaTemplate(columns, known, {}, reading=reading)

    weights, program = [arrays[at] for at in description.weights(header)], row.program
    types = [TensorType((1, *c.shape), named_dtype(c.dtype)) for c in columns.values()]
    types += [TensorType(weight.shape, weight.dtype) for weight in weights]
    if list(program.inputs[: len(types)]) != types:
        raise malformed("program inputs")
    if len(program.outputs) != len(description.outputs):
        raise malformed("program outputs")
    own = _constants(encode_array(constants.whole()), program.inputs[len(types) :])
    fixed = [*(weight.whole() for weight in weights), *own]
    read, is_authentic = tuple(columns.values()), table.tables[0] in keys.tables
    return Scorer(table, template, read, description.outputs, row, fixed, is_authentic)


def _constants(data: memoryview, types: Sequence[TensorType]) -> list[np.ndarray]:
    if not 0 <= len(data) - sum(type.nbytes for type in types) < 8:
        raise malformed("constants")
    stream = io.BytesIO(data)
    return [decode_array(stream.read(t.nbytes), t.dtype.name, t.shape) for t in types]
