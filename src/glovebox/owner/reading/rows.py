"""From pieces of text to columns of cells, each row with its line number."""

import codecs
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from glovebox.errors import TableError
from glovebox.owner.reading import limits
from glovebox.owner.reading.cells import PADDING, to_mask, trim
from glovebox.owner.reading.lines import NEWLINE
from glovebox.owner.reading.quoting import (
    QuotedText,
    TextDialect,
    find_quotes,
    quote_error,
    quoting_advice,
    with_plain_escapes,
    without_ranges,
)
from glovebox.owner.reading.sample import format_field_count, sample_rows

# A batch has a fixed cost for each column, so a wide table's batches hold more pieces.
_COLUMNS_PER_PIECE = 500
_MAX_PIECES = 16
# How many pieces are being split while the caller works on a batch.
_PIECES_AHEAD = 3

_ASCII_PADDING = "".join(filter(str.isascii, PADDING))
# In UTF-8, the bytes with which padding can start, and those with which it can end.
_STARTS_PADDING = np.isin(np.arange(256), [space.encode()[0] for space in PADDING])
_ENDS_PADDING = np.isin(np.arange(256), [space.encode()[-1] for space in PADDING])


@dataclass(frozen=True)
class CellBatch:
    """Trimmed cells, by column. `dropped` counts the rows that had nothing but dashes."""

    columns: list[pa.Array]
    lines: np.ndarray
    dropped: int


@dataclass(frozen=True)
class RowBlock:
    """Whole rows with well-formed quotes, blank ones included.

    Row i is `text[starts[i] : starts[i + 1]]`, and is on the lines from `lines[i]` up to
    `lines[i + 1]`. The text may go on after the last row.
    """

    quoted: QuotedText
    starts: np.ndarray
    lines: np.ndarray

    def __len__(self) -> int:
        return len(self.starts) - 1

    def text(self, start: int, stop: int) -> bytes:
        return self.quoted.text[self.starts[start] : self.starts[stop]]


def read_blocks(
    pieces: Iterable[bytes], line: int, dialect: TextDialect, width: int
) -> Iterator[tuple[RowBlock, bool]]:
    """Each block, and whether it is the last. Raises TableError on a quote that does not close."""
    rest = b""
    for group, is_last in _groups(pieces, _pieces_per_block(width)):
        quoted = find_quotes(b"".join([rest, *group] if rest else group), dialect)
        group.clear()
        text, (line_ends, outside) = quoted.text, quoted.find(NEWLINE)
        row_ends = np.flatnonzero(outside)
        starts = np.concatenate([[0], line_ends[row_ends] + 1])
        lines = np.concatenate([[0], row_ends + 1]) + line
        rest, fault = text[starts[-1] :], quoted.fault
        if fault is None and rest and is_last:
            fault = int(quoted.opens[-1])
        sizes = np.diff(starts, append=len(text))
        if fault is None and sizes.max() > limits.MAX_LINE_BYTES + 1:
            raise TableError(
                f"Line {lines[sizes.argmax()]} starts a row that is longer than the limit of "
                f"{limits.MAX_LINE_BYTES >> 20} MiB, as when a quote does not close. Correct it, "
                "or pass --quoting none if quotes in this file are ordinary text."
            )
        if fault is not None:
            row = starts.searchsorted(fault, "right") - 1
            raise quote_error(lines[row], text[starts[row] :], dialect)
        line = int(lines[-1])
        yield RowBlock(quoted, starts, lines), is_last


def split_blocks(
    blocks: Iterator[RowBlock], dialect: TextDialect, width: int
) -> Generator[CellBatch, None, None]:
    """A batch for each block, split ahead in threads. Raises TableError on a ragged row."""
    ahead = _PIECES_AHEAD // _pieces_per_block(width)
    pending: deque[Future[CellBatch]] = deque()
    with ThreadPoolExecutor(2) as pool:
        while True:
            try:
                block = next(blocks, None)
            except TableError:
                for earlier in pending:  # Report the first fault in the file.
                    earlier.result()
                raise
            if block is None:
                break
            pending.append(pool.submit(_split, block, dialect, width))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _pieces_per_block(width: int) -> int:
    return min(max(width // _COLUMNS_PER_PIECE, 1), _MAX_PIECES)


def _groups(pieces: Iterable[bytes], size: int) -> Iterator[tuple[list[bytes], bool]]:
    """Runs of `size` pieces, and whether each is the last.

    The last pieces may be short. They join the run before them, so a footer is in one block.
    """
    held: list[bytes] = []
    for piece in pieces:
        held.append(piece)
        if len(held) > size and 2 * sum(map(len, held[size:])) > len(held[size - 1]):
            group, held = held[:size], held[size:]
            yield group, False
    if held:
        yield held, True


def _split(block: RowBlock, dialect: TextDialect, width: int) -> CellBatch:
    text, kept = block.text(0, len(block)), np.diff(block.starts) > 1
    columns = None
    with suppress(pa.ArrowInvalid):  # Its message quotes cells, so it must not be chained.
        columns = _parse(text, dialect, width) if kept.any() else []
    if columns is None:
        ragged = _blank_ragged_rows(block, dialect, width)
        kept[ragged] = False
        text = without_ranges(text, block.starts[ragged], block.starts[ragged + 1])
        columns = _parse(text, dialect, width) if kept.any() else []
    lines = block.lines[:-1][kept]
    if columns and len(columns[0]) != len(lines):
        raise AssertionError("pyarrow found other rows than read_blocks did")
    return _without_empty_rows([_trimmed(column) for column in columns], lines)


def _parse(text: bytes, dialect: TextDialect, width: int) -> list[pa.Array]:
    escaped = dialect.quoting == "backslash" and b"\\" in text
    if escaped:
        text = with_plain_escapes(text)
    if text.startswith(codecs.BOM_UTF8):
        text = b"\n" + text  # pyarrow would drop the mark, and see a line that starts otherwise.
    # pyarrow's vectorised scan can miss a separator after a NUL. Valid UTF-8 has no byte 0xFF.
    stand_ins = {b"\xff": b"\0"} if b"\0" in text else {}
    if stand_ins:
        text = text.replace(b"\0", b"\xff")
    if b"\r" in text:
        stand_ins[b"\r"] = b"\n"
    names = list(map(str, range(width)))
    table = pyarrow.csv.read_csv(
        pa.BufferReader(text),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.separator,
            quote_char=dialect.quoting != "none" and '"',
            escape_char=escaped and "\\",
            newlines_in_values=True,
        ),
        pyarrow.csv.ConvertOptions(
            check_utf8=False, column_types=dict.fromkeys(names, pa.string())
        ),
    )
    columns = [
        column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        for column in table.columns
    ]
    for stand_in, meant in stand_ins.items():
        columns = [pc.replace_substring(column, stand_in, meant) for column in columns]
    return columns


def _blank_ragged_rows(block: RowBlock, dialect: TextDialect, width: int) -> np.ndarray:
    """The rows that have another number of fields. Raises TableError unless all are blank."""
    separators, outside = block.quoted.find(ord(dialect.separator))
    counts = np.diff(separators[outside].searchsorted(block.starts)) + 1
    ragged = np.flatnonzero((counts != width) & (np.diff(block.starts) > 1))
    blank: set[bytes] = set()
    for row in ragged.tolist():
        text = block.text(row, row + 1)
        if text not in blank and sample_rows(text, 1, dialect):
            raise ragged_error(block.lines[row], text, counts[row], dialect, width)
        blank.add(text)
    return ragged


def ragged_error(
    line: int, text: bytes, count: int, dialect: TextDialect, width: int
) -> TableError:
    """For the row in `text`, which has `count` fields."""
    message = (
        f"Line {line} has {format_field_count(count)}, but the table has {width}. Correct or "
        f"delete that line, putting quotes around any field that contains {dialect.separator!r}, "
        "or pass --separator."
    )
    unquoted = text[: text.find(b"\n")].count(dialect.separator.encode()) + 1
    if dialect.quoting == "none" and b'"' in text:
        message += " With --quoting none, quotes do not hold a field together."
    elif dialect.quoting == "standard" and (unquoted == width or b'\\"' in text):
        message += " " + quoting_advice(text, dialect)
    return TableError(message)


def _trimmed(cells: pa.Array) -> pa.Array:
    """Trimming costs as much as splitting, so look first whether any cell needs it."""
    _, offsets, data = cells.buffers()
    edges = np.frombuffer(offsets, np.int32, len(cells) + 1)
    if not edges[-1]:
        return cells
    codes = np.frombuffer(data, np.uint8, edges[-1])
    lowest = codes.view(np.int8).min()  # negative unless all are ASCII
    if lowest > ord(" "):
        return cells
    first, last = codes.take(edges[:-1], mode="clip"), codes.take(edges[1:] - 1, mode="clip")
    if not (_STARTS_PADDING.take(first).any() or _ENDS_PADDING.take(last).any()):
        return cells
    return trim(cells) if lowest < 0 else pc.ascii_trim(cells, _ASCII_PADDING)


def _without_empty_rows(columns: list[pa.Array], lines: np.ndarray) -> CellBatch:
    # In a single column, an empty cell on a line that is not blank is a missing value.
    empty = np.arange(len(lines) if len(columns) > 1 else 0)
    for column in columns:
        if not len(empty):
            break
        cells = column if len(empty) == len(column) else column.take(empty)
        empty = empty[to_mask(pc.equal(pc.ascii_ltrim(cells, "-"), ""))]
    if not len(empty):
        return CellBatch(columns, lines, 0)
    kept = np.ones(len(lines), bool)
    kept[empty] = False
    mask = pa.array(kept)
    return CellBatch([column.filter(mask) for column in columns], lines[kept], len(empty))
