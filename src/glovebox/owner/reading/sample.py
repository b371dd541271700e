"""A few rows as lists of cells, read leniently, from which to judge a file's layout."""

import csv
import io
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa

from glovebox.owner.reading import limits
from glovebox.owner.reading.cells import PADDING, CellType, classify_cells
from glovebox.owner.reading.quoting import TextDialect, with_plain_escapes


@dataclass(frozen=True)
class SampleRow:
    line: int
    last_line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


def sample_rows(
    text: bytes, first_line: int, dialect: TextDialect, limit: int | None = 500
) -> list[SampleRow]:
    """Those of the first `limit` rows that are not blank. Faults are left to the full pass."""
    escaped = dialect.quoting == "backslash"
    lines = (line.decode() for line in io.BytesIO(with_plain_escapes(text) if escaped else text))
    reader = csv.reader(
        (line.strip(" \n") + "\n" for line in lines) if dialect.separator == " " else lines,
        delimiter=dialect.separator,
        skipinitialspace=True,
        escapechar="\\" if escaped else None,
        quoting=csv.QUOTE_NONE if dialect.quoting == "none" else csv.QUOTE_MINIMAL,
    )
    rows, line = [], first_line
    usual_limit = csv.field_size_limit(max(csv.field_size_limit(), 2 * len(text)))
    try:
        for record in islice(reader, limit):
            too_wide = len(record) > limits.MAX_COLUMNS
            cells = record if too_wide else [cell.strip(PADDING) for cell in record]
            if any(cells):
                rows.append(SampleRow(line, first_line + reader.line_num - 1, cells))
            if too_wide:
                break
            line = first_line + reader.line_num
    except csv.Error:  # A sheet's line break, which is "\r" here, tried outside its quotes.
        pass
    finally:
        csv.field_size_limit(usual_limit)
    return rows


def modal_width(rows: Sequence[SampleRow]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width))


def classify(cells: Sequence[str], missing: Collection[str]) -> np.ndarray:
    return classify_cells(pa.array(cells, pa.string()), missing)


def are_numbers(rows: Sequence[SampleRow], missing: Collection[str]) -> bool:
    """Whether each cell is missing, or a number whose decimal mark could be a point."""
    # The first rows usually settle it.
    return all(
        (classify([cell for row in part for cell in row.cells], missing) <= CellType.POINT).all()
        for part in (rows[:2], rows[2:])
    )


def format_field_count(count: int) -> str:
    return "1 field" if count == 1 else f"{count} fields"
