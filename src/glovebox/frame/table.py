"""A sealed table as the host sees it: a public schema, and columns that are Secrets."""

import copy
import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from types import MappingProxyType
from typing import Any, Literal

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.core.registry import opaque
from glovebox.core.secret import Secret, constant, node_of, refuse_adapt
from glovebox.errors import TableError
from glovebox.frame.features import one_hot_between, public_ranges, scaled_between, standardised
from glovebox.ops.encodings import sealed_encodings
from glovebox.ops.index import one_hot
from glovebox.ops.meaning import Meaning, with_meaning
from glovebox.ops.shape import concatenate, stack
from glovebox.primitives.index import gather
from glovebox.rows.source import Source
from glovebox.sealed.header import Column


@dataclass(frozen=True)
class Budget:
    """What a table's grant still lets back to the host. Anything, or so many more bytes.

    `epsilon` and `delta` are what private runs can still spend. An open grant needs none.
    """

    open: bool
    reveal_bytes: int
    epsilon: float = 0.0
    delta: float = 0.0


@opaque
class Table:
    """Made by `Enclave.load`. Iterating gives the column names; `len` gives the rows."""

    def __init__(
        self, runtime: Runtime, source: Source, columns: Sequence[Secret], statistics: Secret
    ) -> None:
        self._runtime, self._source = runtime, source
        self._schema = {column.name: column for column in source.header.columns}
        self._columns = dict(zip(self._schema, columns, strict=True))
        self._places = {name: place for place, name in enumerate(self._schema)}
        self._statistics, self._encodings = statistics, sealed_encodings(source.header)
        # The stored rows of a part, as a constant that the host knows.
        self._rows: Secret | None = None
        self._length = len(columns[0])

    @property
    def schema(self) -> Mapping[str, Column]:
        """By name, all that is public of each column, such as its `kind`, `dtype` and `range`."""
        return MappingProxyType(self._schema)

    @property
    def budget(self) -> Budget:
        left = self._runtime.session.budget([node_of(self._statistics).handle()])
        return Budget(left.bytes is None, left.bytes or 0, *left.privacy)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[str]:
        refuse_adapt()
        return iter(self._schema)

    def __repr__(self) -> str:
        refuse_adapt()  # Keras would put this in an error that names another cause.
        return f"Table({len(self)} rows, {len(self._schema)} columns)"

    def __getitem__(self, names: str | Iterable[str]) -> Secret:
        """One column as [rows], or several as [rows, columns] in their common dtype."""
        if isinstance(names, str):
            column = self._columns[self._known(names)]
            return column if self._rows is None else gather(column, self._rows)
        several = self._several(names)
        if len({self._schema[name].kind == "id" for name in several}) > 1:
            raise TableError('ids cannot share a matrix with numbers. Take them alone: table["id"]')
        return stack([self[name] for name in several], axis=1)

    def split(self, fraction: float, seed: int | None = None) -> tuple["Table", "Table"]:
        """Shuffle the rows, and cut them after `fraction` of them. A seed gives the same parts."""
        if not isinstance(fraction, Real) or not 0 < fraction < 1:
            raise TableError(f"the fraction must lie between 0 and 1, not {fraction!r}")
        cut = round(len(self) * fraction)
        if cut in (0, len(self)):
            raise TableError(f"splitting {len(self)} rows at {fraction} leaves one part empty")
        # RandomState, because NumPy never changes its stream.
        order = np.random.RandomState(seed).permutation(len(self))
        return self._subset(order[:cut]), self._subset(order[cut:])

    def features(
        self,
        columns: Iterable[str],
        ranges: Mapping[str, tuple[Any, Any]] | Literal["schema"] | None = None,
        categorical: Iterable[str] = (),
    ) -> Secret:
        """A float32 matrix: numbers standardised, gaps filled and categories one-hot.

        A number is scaled by the mean and deviation that were sealed with the whole table, and a
        gap becomes 0, the mean. One with a public (low, high) in `ranges` is instead clipped and
        scaled to [0, 1], and a gap becomes 0.5. "schema" takes every range that the owner declared.
        The bounds of a column of times may be times, as in ("2024-01-01", "2025-01-01").

        A column in `categorical` is one-hot over the whole numbers in its given or declared range.
        Any other value gives zeros.
        """
        names = self._several(columns)
        levels = {
            self._known(c) for c in ([categorical] if type(categorical) is str else categorical)
        }
        bounds = public_ranges(
            [self._schema[name] for name in names],
            {self._known(c): r for c, r in ranges.items()}
            if isinstance(ranges, Mapping)
            else ranges,
            levels,
        )
        return concatenate([self._feature(c, bounds.get(c), c in levels) for c in names], axis=1)

    def _feature(self, name: str, bounds: tuple[float, float] | None, is_code: bool) -> Secret:
        if categories := self._schema[name].categories:
            return one_hot(self[name], categories)
        place = self._places[name]
        values, encoding = self[name].reshape(len(self), -1), self._encodings[place]
        if bounds is None:
            found = standardised(values, *self._statistics[place])
        else:
            found = (one_hot_between if is_code else scaled_between)(values, *bounds)
            encoding = replace(encoding, kind="range", public=(*bounds, is_code))
        return with_meaning(found, Meaning("features", (encoding,)))

    def _subset(self, rows: np.ndarray) -> "Table":
        part = copy.copy(self)
        if self._rows is not None:
            rows = node_of(self._rows).op.value[rows]
        streamed = node_of(next(iter(self._columns.values()))).streamed
        part._rows = constant(rows) if streamed else self._runtime.upload(rows)
        part._length = len(rows)
        return part

    def _several(self, names: Any) -> list[str]:
        if isinstance(names, Secret) or not isinstance(names, Iterable):
            raise TableError(
                'a table is indexed by column names. For rows, index a column: table["age"][:10]'
            )
        found = [self._known(name) for name in ([names] if isinstance(names, str) else names)]
        if not found:
            raise TableError("name at least one column")
        return found

    def _known(self, name: Any) -> str:
        if not isinstance(name, str) or name not in self._schema:
            close = difflib.get_close_matches(str(name), self._schema, 1)
            names = list(self._schema)
            shown = ", ".join(names if len(names) <= 12 else [*names[:9], "...", *names[-2:]])
            hint = f"did you mean {close[0]!r}?" if close else f"it has {shown}"
            raise TableError(f"the table has no column {name!r}; {hint}")
        return name
