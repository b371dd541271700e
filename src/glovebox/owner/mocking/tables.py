"""`mock`: made-up rows for a sealed table, as a plain file or sealed under the analyst's key."""

import errno
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from glovebox.errors import IntegrityError, TableError, UnsupportedError
from glovebox.owner import progress
from glovebox.owner.chunked_reader import LazyArray
from glovebox.owner.decoding import decode_table
from glovebox.owner.encoders import NumberEncoder
from glovebox.owner.keys import keygen
from glovebox.owner.mocking.values import MockColumn
from glovebox.owner.paths import errors_with_path, refuse_overwriting
from glovebox.owner.ranges import parse_range
from glovebox.owner.reading.source import Field, format_names
from glovebox.owner.schemas.from_header import category_names, table_header
from glovebox.owner.writing import writer_for
from glovebox.sealed.files import (
    StrPath,
    atomic_write,
    read_header,
    read_owner_key,
    write_with_writeback,
)
from glovebox.sealed.header import Column, Header, authenticate
from glovebox.sealed.keys import TableKey
from glovebox.sealed.lineage import new_table_id
from glovebox.sealed.owner_key import OwnerKey
from glovebox.sealed.owner_table import OwnerTableWriter

KEY_NAME = "mock.key"
# The rows take at most this much when sealed: unless a count is given, and whatever is given.
_DEFAULT_BYTES, _MAX_BYTES = 1 << 26, 1 << 34
_MAX_ROWS = 100_000_000
_PART_BYTES, _MAX_PART_ROWS = 1 << 22, 1 << 15


@dataclass(frozen=True)
class MockReport:
    """What `mock` wrote. `key` opens a sealed output, and `notes` say what had to be guessed."""

    rows: int
    schema: tuple[Column, ...]
    key: Path | None
    notes: tuple[str, ...]


def mock(
    sealed: StrPath,
    output: StrPath,
    *,
    rows: int | None = None,
    seed: int = 0,
    range: Mapping[str, tuple[Any, Any]] | None = None,
    gaps: float = 0.0,
    key: StrPath | None = None,
) -> MockReport:
    """Make up rows for a sealed table, from its public header. It takes no grant, nor its key.

    An `output` that ends in .sealed is a table with the same public columns. It is sealed under
    `key`, by default a mock.key beside it, which is made if need be. One that ends in .csv or
    .parquet has plain rows, which `seal` takes with `schema=sealed`.

    There are as many `rows` as the table has, up to 64 MiB of them. `range` maps column names to
    the (low, high) to draw from. `gaps` is the share of cells to leave empty, where they can be.
    """
    suffix = Path(output).suffix.lower()
    _check_options(suffix, seed, gaps, key)
    refuse_overwriting(output, sealed, key)
    with errors_with_path(sealed):
        header = table_header(sealed)
    count, bounds = _row_count(header, rows), _given_bounds(header.columns, range or {})
    part_rows = max(1, min(_PART_BYTES // header.row_size, _MAX_PART_ROWS))
    columns = [
        MockColumn(column, count, part_rows, int(seed), float(gaps), bounds.get(column.name))
        for column in header.columns
    ]
    if suffix == ".sealed":
        key_path = Path(output).with_name(KEY_NAME) if key is None else Path(key)
        _write_sealed(columns, count, part_rows, output, key_path, make_key=key is None)
    else:
        key_path = None
        _write_plain(header, columns, output)
    notes = list(_notes(header.columns, bounds))
    if rows is None and count < header.rows:
        notes.append(f"The table has {header.rows:,} rows. For as many, pass --rows {header.rows}.")
    return MockReport(count, header.columns, key_path, tuple(notes))


def _check_options(suffix: str, seed: Any, gaps: Any, key: StrPath | None) -> None:
    if suffix not in (".sealed", ".csv", ".parquet"):
        raise UnsupportedError(
            "End the output's name in .sealed for a table to load, or in .csv or .parquet for "
            "plain rows."
        )
    if key is not None and suffix != ".sealed":
        raise TableError("Plain rows need no --key. Leave it out, or end the output in .sealed.")
    if not isinstance(seed, Integral) or int(seed) < 0:
        raise TableError("--seed takes a whole number, 0 or more.")
    if not isinstance(gaps, Real) or not 0 <= float(gaps) < 1:
        raise TableError("--gaps takes a share of the cells, from 0 to below 1, such as 0.05.")


def _row_count(header: Header, rows: Any) -> int:
    if rows is None:
        return max(1, min(header.rows, _DEFAULT_BYTES // header.row_size))
    most = min(_MAX_ROWS, _MAX_BYTES // header.row_size)
    if isinstance(rows, bool) or not isinstance(rows, Integral) or not 1 <= int(rows) <= most:
        raise TableError(f"--rows takes a whole number from 1 to {most:,}, for this table.")
    return int(rows)


def _given_bounds(columns: Sequence[Column], given: Any) -> dict[str, tuple[float, float]]:
    if not isinstance(given, Mapping):
        raise TypeError('range must map columns to bounds, as in {"age": (0, 120)}')
    fields = {c.name: Field(0, c.name, c.kind, temporal=c.temporal) for c in columns}
    if unknown := [name for name in given if name not in fields]:
        raise TableError(
            f"--range names {format_names(unknown)}, but the columns are "
            f"{format_names(list(fields))}."
        )
    return {name: parse_range(fields[name], pair) for name, pair in given.items()}


def _write_plain(header: Header, columns: Sequence[MockColumn], output: StrPath) -> None:
    is_csv = Path(output).suffix.lower() == ".csv"
    if is_csv and (wide := [c.name for c in header.columns if c.kind == "number" and c.shape]):
        raise UnsupportedError(
            f"{format_names(wide)} has an array in each row, which cannot be sealed from a CSV "
            "file. End the output's name in .sealed or .parquet."
        )
    names = tuple(category_names(column) or None for column in header.columns)
    arrays = decode_table(header, {own.column.name: own.stored() for own in columns}, names)
    for own in columns:
        name = own.column.name
        if own.column.kind == "text":
            arrays[name] = own.sentences()
        elif is_csv and own.column.declared and arrays[name].dtype == np.float64:
            arrays[name] = _without_needless_points(arrays[name])
    with atomic_write(output) as file:
        writer_for(output)(arrays, file)


def _without_needless_points(numbers: LazyArray) -> LazyArray:
    """As text, with 1 for 1.0, which is how a schema's integers and booleans are written."""

    def read(start: int, stop: int) -> np.ndarray:
        values = numbers.read(start, stop)
        texts = [text.removesuffix(".0") for text in values.astype(str).tolist()]
        return np.where(np.isnan(values), "", texts)

    return replace(numbers, dtype=np.dtype(str), read=read)


def _write_sealed(
    columns: Sequence[MockColumn],
    rows: int,
    part_rows: int,
    output: StrPath,
    key: Path,
    make_key: bool,
) -> None:
    is_new = make_key and not key.exists()
    with atomic_write(output, kind="table") as stream:
        _refuse_others_table(output, None if is_new else read_owner_key(key))
        if is_new:
            keygen(key)
        owner = read_owner_key(key)
        table_key = owner.table_key(new_table_id(owner))
        write_with_writeback(stream, _encrypt(columns, rows, part_rows, table_key))


def _refuse_others_table(output: StrPath, owner: OwnerKey | None) -> None:
    """A slip of the hand must not put mock rows in a real table's place."""
    try:
        with open(output, "rb") as stream:
            header = read_header(stream)
    except (FileNotFoundError, IntegrityError):
        return
    if owner:
        with suppress(IntegrityError):
            authenticate(header, owner.table_key(header.tables[0]).key)
            return
    reason = "It is a sealed table under another key, and mock rows never replace one"
    raise FileExistsError(errno.EEXIST, reason, os.fspath(output))


def _encrypt(
    columns: Sequence[MockColumn], rows: int, part_rows: int, key: TableKey
) -> Iterator[bytes]:
    public, arrays = [own.column for own in columns], [own.stored() for own in columns]
    writer = OwnerTableWriter(key, public, rows, [category_names(c) or None for c in public])
    encoders = {c.name: NumberEncoder(c, count_outside=False) for c in public if c.kind == "number"}
    yield from writer.start()
    for start in range(0, rows, part_rows):
        batch = [array.rows(start, start + part_rows) for array in arrays]
        for column, values in zip(public, batch, strict=True):
            if column.name in encoders:
                encoders[column.name].encode(values)
        yield from writer.write(batch)
        progress.report("Sealing", start + len(batch[0]), rows)
    statistics = [encoders[c.name].statistics() if c.name in encoders else (0, 0) for c in public]
    yield from writer.finish(np.array(statistics))


def _notes(columns: Sequence[Column], bounds: Mapping[str, Any]) -> Iterator[str]:
    numbers = [c for c in columns if c.kind == "number" and c.dtype != "bool"]
    if names := [c.name for c in numbers if not c.range and c.name not in bounds]:
        yield (
            f"No range is public for {format_names(names)}, so one is made up: 0 to 100, or 2015 "
            "to 2024 for dates. To choose it, pass --range COLUMN LOW HIGH."
        )
    if names := [c.name for c in columns if c.categories and not c.category_names]:
        yield (
            f"The category names of {format_names(names)} are secret, so they are category_1, "
            "category_2 and so on here. A comparison with a real name matches no mock row."
        )
