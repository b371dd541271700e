"""Encodes the columns that a scorer reads, as `seal --like` its table would."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from glovebox.errors import TableError
from glovebox.owner.categories import Codebook
from glovebox.owner.encoders import CodeEncoder, ColumnEncoder, IdEncoder
from glovebox.owner.public_columns import codebook_for
from glovebox.owner.reading.source import Field, TableSource, format_flag
from glovebox.owner.reading.text import TextSource
from glovebox.owner.reading.typed import TypedSource
from glovebox.owner.schema_template import contents
from glovebox.owner.schemas.conversion import blank_missing, is_spelled, tidied
from glovebox.owner.schemas.source import DeclaredSource
from glovebox.owner.scoring.loading import Scorer
from glovebox.owner.tokenizer import LoadedTokenizer, matching_tokenizer
from glovebox.owner.tokenizing import TextEncoder
from glovebox.sealed.files import StrPath
from glovebox.sealed.table import UNSEEN
from glovebox.sealed.text import TextColumn


class ColumnInput:
    """One column for the program, with a count of the cells that the model has no value for.

    `widens` says that the column had whole numbers or booleans, and now needs float64. Unless it is
    `confirmed`, a column is refused if it has numbers in place of times, or the reverse.
    """

    def __init__(
        self,
        table: TableSource | DeclaredSource,
        scorer: Scorer,
        field: Field,
        confirmed: bool,
        tokenizer: LoadedTokenizer | None,
    ) -> None:
        self._confirmed = confirmed
        self.field, self._column = field, scorer.template.columns[field.name]
        column, self._rows = self._column, table.rows
        if field.kind != column.kind or (field.kind == "number" and field.shape != column.shape):
            raise TableError(
                f"Column {field.name!r} holds {contents(field)}, but {contents(column)} in the "
                "model's table. Make them agree."
            )
        is_whole = column.kind == "number" and not column.dtype.startswith("float")
        self.widens = is_whole and not np.can_cast(field.dtype, column.dtype)
        now, then = _times(field.temporal), _times(column.temporal)
        # Format 1 does not say which columns are times.
        differs = scorer.table.version > 1 and now != then
        self._mismatch = differs * f"{field.name!r} holds {now}, but {then} in the model's table."
        # `--missing` reads text, so a table with its own types would pass such cells as values.
        is_typed = isinstance(table, TypedSource) and not field.temporal
        self._gap_texts = scorer.template.reading.missing if is_typed else ()
        self._gaps = self._unseen = self._infinities = 0
        self._encoder: ColumnEncoder | Codebook | None = None
        known = scorer.template.category_names.get(field.name)
        declared = table.declared[field.name].names if isinstance(table, DeclaredSource) else None
        if column.kind == "id":
            self._encoder = IdEncoder(column)
        elif column.kind == "text":
            assert tokenizer is not None
            self._encoder = TextEncoder(column, tokenizer)
        elif declared and declared != known:
            raise TableError(
                f"The schema gives column {field.name!r} other categories than the model's table "
                "has. Pass the schema that it was sealed with, or list none for that column."
            )
        elif declared:
            self._encoder = CodeEncoder(column, declared)
        elif known:
            self._encoder = codebook_for(table, field, known)

    def encode(self, cells: Any) -> np.ndarray:
        if self._encoder is None:
            gaps = int(np.count_nonzero(np.isnan(cells)))
            if self._mismatch and not self._confirmed and gaps < cells.size:
                raise TableError(
                    f"Column {self._mismatch} A spreadsheet may have lost their format. Write "
                    f"them alike, or pass {format_flag('numeric', self.field.name)} if the numbers "
                    "are seconds."
                )
            for text in self._gap_texts:
                if is_spelled(np.asarray(cells), [text]).any():
                    raise TableError(
                        f"Column {self.field.name!r} has the number {text}, which meant a gap in "
                        "the model's table. Replace it with NaN, or score a text file."
                    )
            self._gaps += gaps
            self._infinities += int(np.count_nonzero(np.isinf(cells)))
            return np.asarray(cells)
        if self._column.kind == "text":
            cells, _ = blank_missing(cells, [tidied(text) for text in self._gap_texts])
        values = self._encoder.encode(cells)
        self._gaps = self._encoder.gaps
        if self._column.categories:
            self._unseen += int(np.count_nonzero(values == UNSEEN))
        return values

    def notes(self) -> Iterator[str]:
        """Once all the rows have been encoded."""
        column, name, rows = self._column, self._column.name, self._rows
        if getattr(self._encoder, "dropped_full_stops", False):
            yield f"Column {name!r}: the full stop after each value was dropped, to match."
        if isinstance(self._encoder, TextEncoder):
            yield from self._encoder.notes(rows)
        if self._unseen:
            warning = "WARNING: " * (self._unseen == rows > 1)
            yield (
                f"{warning}Column {name!r}: {self._unseen:,} of {rows:,} rows have a category that "
                "the model's table lacks. They were scored with the code -1: trees take that as a "
                "gap, a one-hot encoding as no category, and an embedding as its last row."
            )
        cells = rows * (math.prod(column.shape) if column.kind == "number" else 1)
        if self._gaps:
            yield f"Column {name!r} lacks {self._gaps:,} of its {cells:,} values."
        if self._infinities:
            yield f"Column {name!r} is infinite in {self._infinities:,} of its {cells:,} values."
        if self._mismatch and self._gaps < cells:
            yield f"WARNING: column {self._mismatch} The model takes times as numbers of seconds."


def scorer_tokenizer(scorer: Scorer, given: StrPath | None) -> LoadedTokenizer | None:
    """The tokenizer of the text columns that the scorer reads, if it reads any."""
    for column in scorer.columns:
        if isinstance(column, TextColumn):
            table = "the model's table"
            return matching_tokenizer(column.tokenizer, given, table, scorer.is_authentic)
    if given is not None:
        raise TableError("This scorer reads no column of text. Leave --tokenizer out.")
    return None


def column_inputs(
    table: TableSource | DeclaredSource,
    scorer: Scorer,
    numeric: Collection[str],
    tokenizer: LoadedTokenizer | None,
) -> list[ColumnInput]:
    """`numeric` names the columns of a text file whose numbers the owner has confirmed."""
    fields, is_text = {field.name: field for field in table.fields}, isinstance(table, TextSource)
    return [
        ColumnInput(
            table, scorer, fields[column.name], not is_text or column.name in numeric, tokenizer
        )
        for column in scorer.columns
    ]


def _times(temporal: str | None) -> str:
    return {None: "plain numbers", "time": "times of day", "duration": "durations"}.get(
        temporal, "dates"
    )
