"""Secrets as a function of one stored row, and the chunks of the table that hold those rows."""

from collections.abc import Sequence

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.client.session import Handle
from glovebox.core.graph import Constant, Stored, Streamed, ancestors
from glovebox.core.secret import Secret, constant, node_of, placeholder, type_of
from glovebox.core.types import INT64, Array, TensorType
from glovebox.errors import PolicyError
from glovebox.rows.one_row import stored_rows_of, without_foreign
from glovebox.rows.row_rules import Rows, as_array, operands
from glovebox.rows.rowwise import RowWise
from glovebox.rows.source import Source

_WORK = "a private statistic"


class StoredChunks:
    """`values` are the Secrets for one row, as functions of the placeholders in `inputs`.

    The inputs are the row's index, its cell of each column, and its entry of each plain array.
    Chunks are runs of stored rows. If the Secrets have only some, `wanted` says if this is one.
    """

    source: Source

    def __init__(self, runtime: Runtime, secrets: Sequence[Secret]) -> None:
        runtime.require_own(secrets)
        self._session = runtime.session
        # Each input after the index: a column's number, or a public entry for every stored row.
        self._columns: dict[int, Secret] = {}
        self._public: list[tuple[Array, Secret]] = []
        self._rows: Rows = range(0)
        if len(secrets[0]):
            self.values = self._record(runtime, RowWise(secrets, through_computed=True))
        else:
            self.source = _source_of(secrets)
            self._columns[0] = placeholder(self.source.type(0, 1))
            self.values = [constant(np.zeros((1, *x.shape[1:]), x.dtype)) for x in secrets]
        self._chosen = self._choose()
        self.wanted = None if self._chosen is None else self._add_public(self._chosen)
        cells = [*self._columns.values(), *(cell for _, cell in self._public)]
        self.inputs = [placeholder(TensorType((1,), INT64)), *cells]

        sizes, block = self._session.sizes, self.source.header.block_rows
        row_bytes = max(1, sum(type_of(cell).nbytes for cell in cells))
        # Held, so that a lack of memory cannot evict them once the budget is spent.
        self._held = [self.source.whole.get(column) for column in self._columns]
        in_enclave = all(self._held)
        self._whole = in_enclave or self.source.rows * row_bytes <= sizes.window
        # The most rows in a chunk, and about the bytes that bringing one to the enclave takes.
        self.rows = self.source.rows
        if not self._whole:
            self.rows = min(self.rows, max(1, sizes.window // (row_bytes * block)) * block)
        self.bytes = self.rows * sum(type_of(cell).nbytes for _, cell in self._public)
        if not in_enclave:
            record = self.source.header.record_size(1)
            pieces = min(max(sizes.piece, record), self.source.rows * self.source.header.row_size)
            self.bytes = self.rows * row_bytes + 2 * pieces + 3 * record

    @property
    def starts(self) -> list[int]:
        """The first stored row of each chunk, of which there is at least one."""
        starts, chosen = range(0, self.source.rows, max(1, self.rows)), self._chosen
        return [s for s in starts if chosen is None or chosen[s : s + self.rows].any()] or [0]

    def chunk(self, start: int) -> list[Handle | Array]:
        """A value for each input but the index."""
        columns, rows = list(self._columns), range(start, min(start + self.rows, self.source.rows))
        stored = self.source.resident(columns) if self._whole else self.source.fetch(columns, rows)
        return [*stored, *(array[rows.start : rows.stop] for array, _ in self._public)]

    def _record(self, runtime: Runtime, plan: RowWise) -> list[Secret]:
        table, leaves = stored_rows_of(plan, _WORK), []
        self.source, self._rows = table.source, table.rows
        for (value, selection), column in zip(plan.leaves, table.columns, strict=True):
            op = node_of(value).op
            if column is None:
                (plain,) = [op.value] if isinstance(op, Constant) else runtime.values([value])
                spread = np.zeros((self.source.rows, *plain.shape[1:]), plain.dtype)
                spread[as_array(table.rows)] = plain[as_array(selection.rows)]
                leaves.append(self._add_public(spread))
            else:
                cell = placeholder(self.source.type(column, 1), op.categories)
                leaves.append(self._columns.setdefault(column, cell))
        return plan.record(1, leaves, [without_foreign(runtime, value) for value in plan.shared])

    def _add_public(self, array: Array) -> Secret:
        cell = placeholder(TensorType((1, *array.shape[1:]), array.dtype))
        self._public.append((array, cell))
        return cell

    def _choose(self) -> Array | None:
        """bool [stored rows]: those that the Secrets have. None if that is all."""
        if isinstance(self._rows, range) and len(self._rows) == self.source.rows:
            return None
        chosen = np.zeros(self.source.rows, bool)
        chosen[as_array(self._rows)] = True
        if np.count_nonzero(chosen) < len(self._rows):
            raise PolicyError(
                f"{_WORK} counts each row once, but one row is copied into others. Take each row "
                "at most once"
            )
        return chosen


def _source_of(secrets: Sequence[Secret]) -> Source:
    ops = [node.op for node in ancestors(map(node_of, secrets), operands)]
    sources: set[Source | None] = {op.source for op in ops if isinstance(op, Stored | Streamed)}
    if len(sources) != 1 or (source := sources.pop()) is None or source.is_spool:
        raise PolicyError(f"{_WORK} needs rows of one sealed table. Seal the columns together")
    return source
