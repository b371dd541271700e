"""`grant --person`: finds whose each row is, and chooses the rows that count."""

import functools
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from glovebox.errors import TableError, UnsupportedError
from glovebox.owner.paths import read_pieces
from glovebox.owner.reading.source import format_flag, format_names
from glovebox.sealed.description import HASH_WORDS
from glovebox.sealed.header import Column, Header
from glovebox.sealed.keys import TableKey
from glovebox.sealed.owner_table import OwnerTableReader
from glovebox.sealed.person_grant import MAX_TABLE_ROWS
from glovebox.sealed.table import UNSEEN

LEFT_OUT = -1


@dataclass(frozen=True)
class RowChoice:
    """`numbers` is int32 [rows]: the number of a chosen row's person, or else LEFT_OUT."""

    numbers: np.ndarray
    persons: int
    most_rows: int  # Of any one person, before the choice.
    rows_over_limit: int
    rows_without_person: int


def choose_rows(
    header: Header, stream: BinaryIO, table: TableKey, person: str, max_rows: int
) -> RowChoice:
    """At most `max_rows` rows of each person, at random. `stream` is just after the header."""
    reader, index = OwnerTableReader(header, table), _column_index(header, person)
    # Each row gets a random place. The sort is stable, so it puts a person's rows in random order.
    places = np.arange(header.rows, dtype=np.int32)
    np.random.default_rng().shuffle(places)
    keys, known = _read_keys(reader, stream, index, places)
    if not known.any():
        raise TableError(
            f"Column {person!r} names no person in any row, so no row would count. Give --person "
            "another column."
        )
    order = np.lexsort(keys).astype(np.int32)
    order = order[known[order]]
    is_first = np.zeros(len(order), bool)
    is_first[0] = True
    for word in keys:
        ordered = word[order]
        is_first[1:] |= ordered[1:] != ordered[:-1]
    del keys, word, ordered
    numbers = np.cumsum(is_first, dtype=np.int32) - 1
    starts = np.flatnonzero(is_first).astype(np.int32)
    ranks = np.arange(len(order), dtype=np.int32) - starts[numbers]
    over_limit = ranks >= max_rows
    by_place = np.full(header.rows, LEFT_OUT, np.int32)
    by_place[order] = np.where(over_limit, LEFT_OUT, numbers)
    return RowChoice(
        numbers=by_place[places],
        persons=len(starts),
        most_rows=int(ranks.max()) + 1,
        rows_over_limit=int(over_limit.sum()),
        rows_without_person=header.rows - len(order),
    )


def _column_index(header: Header, person: str) -> int:
    names = [column.name for column in header.columns]
    if person not in names:
        raise TableError(
            f"--person names {person!r}, but the table's columns are {format_names(names)}. If it "
            f"was dropped, seal the table again with {format_flag('id', person)}."
        )
    if held := _unfit_contents(header.columns[names.index(person)]):
        raise TableError(
            f"Column {person!r} holds {held}, so it cannot say whose a row is. Give --person a "
            "column of ids, categories or whole numbers."
        )
    if header.rows > MAX_TABLE_ROWS:
        raise UnsupportedError(
            f"--person takes a table of at most {MAX_TABLE_ROWS:,} rows. Seal it in parts, with "
            "all of a person's rows in one."
        )
    return names.index(person)


def _unfit_contents(column: Column) -> str | None:
    if column.kind == "text":
        return "text for a language model"
    if column.temporal:
        return f"{column.temporal}s"
    if column.kind == "number" and column.shape:
        return "arrays"
    return "only true and false" if column.dtype == "bool" else None


def _read_keys(
    reader: OwnerTableReader, stream: BinaryIO, index: int, places: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """At each row's place: int64 words that are equal for one person, and whether it has one."""
    column, done = reader.header.columns[index], 0
    keys = np.empty((HASH_WORDS if column.kind == "id" else 1, len(places)), np.int64)
    known = np.empty(len(places), bool)

    @functools.cache
    def codes_of_nobody() -> list[int]:
        """The reader has the names by its first block. The missing category's is empty."""
        names = reader.category_names[index] or ()
        return [UNSEEN, names.index("")] if "" in names else [UNSEEN]

    def take(block: list[np.ndarray]) -> None:
        nonlocal done
        cells = block[index]
        own = places[done : done + len(cells)]
        done += len(cells)
        if column.kind == "id":
            hashes = cells[:, :HASH_WORDS]
            keys[:, own], known[own] = hashes.T, hashes.any(1)
        elif column.kind == "category":
            keys[0, own], known[own] = cells, ~np.isin(cells, codes_of_nobody())
        else:
            keys[0, own], known[own] = _whole_numbers(cells, column.name), ~np.isnan(cells)

    for piece in read_pieces(stream):
        reader.visit(piece, take)
    reader.finish()
    return keys, known


def _whole_numbers(cells: np.ndarray, name: str) -> np.ndarray:
    """A column of whole numbers is sealed as floats if it has a gap. A gap gives 0."""
    if cells.dtype.kind != "f":
        return cells
    cells = np.where(np.isnan(cells), 0, cells)
    if (cells != np.rint(cells)).any():
        problem = "fractions"
    elif (np.abs(cells) >= 2.0 ** (np.finfo(cells.dtype).nmant + 1)).any():
        problem = f"numbers too large for {cells.dtype.name} to tell apart"
    else:
        return cells.astype(np.int64)
    raise TableError(
        f"Column {name!r} holds {problem}, so it cannot say whose a row is. Give --person another "
        f"column, or seal the table again with {format_flag('id', name)}."
    )
