"""Scoring a table."""

import io
import logging
import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from glovebox.core.program import check
from glovebox.core.row_program import is_random
from glovebox.core.types import TensorType
from glovebox.errors import TableError
from glovebox.owner import progress
from glovebox.owner.chunked_reader import LazyArray
from glovebox.owner.keyring import Keyring, Paths
from glovebox.owner.paths import errors_with_path, refuse_overwriting, sealed_file
from glovebox.owner.reading.options import ReadingOptions
from glovebox.owner.reading.source import changed_while_reading, format_names
from glovebox.owner.reading_alike import ReadingAlike
from glovebox.owner.schemas.spool import BatchSpool
from glovebox.owner.scoring.encoding import column_inputs, scorer_tokenizer
from glovebox.owner.scoring.loading import Scorer, read_scorer
from glovebox.owner.scoring.spooled import spooled
from glovebox.owner.scoring.tables import NewTable
from glovebox.owner.scoring.widening import widened
from glovebox.owner.tokenizer import LoadedTokenizer, tokenizer_file
from glovebox.owner.tokenizing import in_small_batches
from glovebox.owner.writing import writer_for
from glovebox.sealed.files import StrPath, atomic_write

if TYPE_CHECKING:
    from glovebox.owner.scoring.running import BatchRunner


class Scores(Mapping[str, np.ndarray]):
    """The ids and the scores, by name. `notes` say what the model could not use, and more.

    Large arrays wait in an encrypted temporary file, and each is read when it is asked for.
    """

    def __init__(self, folder: Path) -> None:
        self.rows, self.notes = 0, list[str]()
        self.arrays: dict[str, LazyArray] = {}
        self._folder = folder

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name].whole()

    def __contains__(self, name: object) -> bool:
        return name in self.arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)

    def __repr__(self) -> str:
        return f"Scores({self.rows} rows of {format_names(list(self))})"

    def new_spool(self) -> BatchSpool:
        spool = BatchSpool(self._folder)
        weakref.finalize(self, spool.close)
        return spool

    def add(self, name: str, array: LazyArray) -> str:
        """The name that the array gets. The host chose it, so it may be that of a column of ids."""
        while name in self.arrays:
            name += "_"
        self.arrays[name] = array
        return name


def score(
    scorer: StrPath,
    source: Any,
    key: Paths = None,
    output: StrPath | None = None,
    *,
    approval: Paths = None,
    schema: StrPath | Mapping[str, Any] | None = None,
    sheet: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
    skip_rows: int | None = None,
    skip_footer: int | None = None,
    quoting: Literal["standard", "backslash", "none"] | None = None,
    decimal: Literal[".", ","] | None = None,
    date_order: Literal["dmy", "mdy", "ymd"] | None = None,
    missing: Sequence[str] = (),
    categorical: Sequence[str] = (),
    numeric: Sequence[str] = (),
    id: Sequence[str] = (),
    drop: Sequence[str] = (),
    tokenizer: StrPath | None = None,
) -> Mapping[str, np.ndarray]:
    """Run a sealed scorer on a table, and return its ids and scores by name.

    `source` is anything that `seal` takes, and the options say how it is read, as they do there.
    Columns are matched by name. `id` names more columns to keep beside the scores. Unseen
    categories, gaps and NaN scores are counted in logged warnings. `key` and `approval` are as for
    `open`. Text is tokenized as it was at sealing, so `tokenizer` is needed only if that one came
    from a file, or if you lack the key of the model's table.

    With `output`, also write them, readable by the owner alone, to a .csv, .parquet or .npz file.
    Raises IntegrityError, UnsupportedError or TableError, and then writes nothing.
    """
    options = ReadingOptions.among(locals())
    scores = score_table(scorer, source, Keyring(key, approval), output, schema, options, tokenizer)
    for note in scores.notes:
        logging.getLogger("glovebox").warning("Glovebox: %s", note)
    return scores


def score_table(
    path: StrPath,
    source: Any,
    keyring: Keyring,
    output: StrPath | None,
    schema: StrPath | Mapping[str, Any] | None,
    options: ReadingOptions,
    tokenizer: StrPath | None = None,
) -> Scores:
    # Imported here, so that the owner's other commands load none of the enclave's code.
    from glovebox.owner.scoring.running import BatchRunner

    if output is not None:
        refuse_overwriting(output, path, source, schema, tokenizer_file(tokenizer), *keyring.paths)
        write = writer_for(output)
    with sealed_file(path) as (header, stream):
        scorer = read_scorer(header, stream, keyring.unlock(header))
        runner = BatchRunner(scorer.row.program, len(scorer.columns), scorer.fixed)
    loaded = scorer_tokenizer(scorer, tokenizer)
    if output is None:
        return _scores(scorer, runner, loaded, source, schema, options, Path(tempfile.gettempdir()))
    # A format that cannot hold these outputs says so now, and not after all the work.
    types = zip(scorer.outputs, _row_types(scorer), strict=True)
    write({n: LazyArray.of(np.empty((0, *t.shape), t.dtype)) for n, t in types}, io.BytesIO())
    with atomic_write(output, private=True) as file:
        folder = Path(os.path.realpath(output)).parent
        scores = _scores(scorer, runner, loaded, source, schema, options, folder)
        write(scores.arrays, file)
    return scores


def _scores(
    scorer: Scorer,
    runner: "BatchRunner",
    tokenizer: LoadedTokenizer | None,
    source: Any,
    schema: StrPath | Mapping[str, Any] | None,
    options: ReadingOptions,
    folder: Path,
) -> Scores:
    scores = Scores(folder)
    alike = ReadingAlike(options, scorer.template.reading, "the model's table", source, schema)
    if alike.lacks_schema:
        raise TableError(
            "The model's table was sealed with a schema that gives formats or missingValues. Pass "
            "it with --schema, so that these cells are read alike."
        )
    with (
        errors_with_path(source) if isinstance(source, str | os.PathLike) else nullcontext(),
        alike.named_in_errors(),
        closing(BatchSpool(folder)) as cells,
    ):
        table = NewTable(source, scorer, schema, alike.options, cells)
        scores.rows = table.source.rows
        _add_row_names(scores, table)
        notes = list(_add_outputs(scores, table, scorer, runner, tokenizer))
    scores.notes += [*alike.notes, *table.source.notes, *table.notes, *notes]
    if is_random(scorer.row.program):
        scores.notes.append("The model draws random numbers, so equal rows get different scores.")
    return scores


def _add_row_names(scores: Scores, table: NewTable) -> None:
    if not (names := ["line"] if table.has_lines else table.ids):
        return
    spool, rows = scores.new_spool(), 0
    for batch in table.row_names():
        spool.add(batch)
        progress.report("Reading the ids", rows := rows + len(batch[0]), scores.rows)
    if rows != scores.rows:
        raise changed_while_reading()
    dtype = np.dtype(np.int64 if table.has_lines else object)
    for index, name in enumerate(names):
        scores.add(name, spooled(spool, index, (rows,), dtype))


def _add_outputs(
    scores: Scores,
    table: NewTable,
    scorer: Scorer,
    runner: "BatchRunner",
    tokenizer: LoadedTokenizer | None,
) -> Iterator[str]:
    """Score every row, and then yield the notes."""
    inputs = column_inputs(table.source, scorer, table.options.numeric, tokenizer)
    if wide := {place for place, column in enumerate(inputs) if column.widens}:
        program, constants = widened(scorer.row, wide)
        runner = type(runner)(program, len(inputs), [*scorer.fixed, *constants])
    spool, rows, undefined = scores.new_spool(), 0, np.zeros((len(scorer.outputs), 2), np.int64)
    batches = table.source.read([column.field for column in inputs])
    for batch in in_small_batches(batches, scorer.columns):
        for outputs in runner.scores([c.encode(x) for c, x in zip(inputs, batch, strict=True)]):
            spool.add(outputs)
            for counts, y in zip(undefined, outputs, strict=True):
                counts += [
                    test(y).reshape(len(y), -1).any(1).sum() for test in (np.isnan, np.isinf)
                ]
            progress.report("Scoring", rows := rows + len(outputs[0]), scores.rows)
    if rows != scores.rows:
        raise changed_while_reading()
    for column in inputs:
        yield from column.notes()
    for index, (name, (shape, dtype)) in enumerate(
        zip(scorer.outputs, _row_types(scorer), strict=True)
    ):
        name = scores.add(name, spooled(spool, index, (rows, *shape), dtype))
        for count, word in zip(undefined[index], ("NaN", "infinite"), strict=True):
            if count:
                yield f"WARNING: {name!r} is {word} in {count:,} of {rows:,} rows."


def _row_types(scorer: Scorer) -> list[TensorType]:
    """Each output's type for one row. A vector of one entry is a plain column."""
    types = check(scorer.row.program)
    outputs = [types[output] for output in scorer.row.program.outputs]
    return [TensorType(y.shape[1:] if y.size > 1 else (), y.dtype) for y in outputs]
