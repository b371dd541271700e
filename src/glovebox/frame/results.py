"""What `decrypt` and `compute` ask for in place of a Table, and what they make of the answer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from glovebox.core.secret import Secret
from glovebox.core.types import Array
from glovebox.errors import UnsupportedError
from glovebox.frame.budget import budget_of
from glovebox.frame.relation import Relation
from glovebox.frame.table import Table, relation_of, with_values
from glovebox.ops.categories import codes_in, is_missing, plain_names
from glovebox.ops.encodings import warn
from glovebox.ops.gaps import with_misses_as_gaps
from glovebox.ops.masks import masked
from glovebox.ops.meaning import has_kind
from glovebox.ops.select import where
from glovebox.ops.times import time_kind
from glovebox.owner.decoding import UNSEEN_NAME, decode_times
from glovebox.owner.ids import decode_ids
from glovebox.rows.segments import compact
from glovebox.sealed.description import NO_CODE


class ComputeRequest:
    def __init__(self, table: Table) -> None:
        self._table, self.secrets = table, relation_of(table).secrets

    def result(self, held: Sequence[Secret]) -> Table:
        return with_values(self._table, held)


class FrameRequest:
    """The `secrets` to decrypt for a DataFrame. Without pandas, nothing is paid for."""

    def __init__(self, table: Table) -> None:
        try:
            import pandas
        except ImportError:
            raise UnsupportedError(
                "a table is decrypted as a DataFrame, which needs pandas: pip install pandas. For "
                'arrays, decrypt its columns, as in box.decrypt(table["age"])'
            ) from None
        relation = relation_of(table)
        self._pandas, self._relation = pandas, relation
        columns, budget = relation.columns, budget_of(relation)
        self._names = {n: plain_names(x) for n, x in columns.items() if has_kind(x, "category")}
        secret = [repr(name) for name, names in self._names.items() if names is None]
        if secret and (budget.open or budget.reveal_bytes):  # Or there will be no DataFrame.
            warn(
                f"The category names of {', '.join(secret)} are secret, so the DataFrame has their "
                "codes. Export the table for the owner, who sees the names, or ask for it to be "
                "sealed with --publish or --schema."
            )
        paid = replace(relation, columns={n: _with_plain_gaps(x) for n, x in columns.items()})
        if paid.mask is not None and budget.reveal_bytes:
            paid = _kept_rows(paid)
        self.secrets = {name: masked(column, paid.mask) for name, column in paid.columns.items()}

    def result(self, arrays: Mapping[str, Array]) -> Any:
        columns = {name: self._column(name, np.asarray(array)) for name, array in arrays.items()}
        frame, index = self._pandas.DataFrame(columns), self._relation.index
        if not index:
            return frame
        return frame.set_index(list(index)).rename_axis([name or None for name in index])

    def _column(self, name: str, array: Array) -> Any:
        column = self._relation.columns[name]
        if kind := time_kind(column):
            array = decode_times(array, kind)
        elif has_kind(column, "id"):
            array = _with_nans(decode_ids(array))
        elif (names := self._names.get(name)) is not None:
            # Counted from the end, -1 is an unseen name and -2 a missing one.
            array = _with_nans(np.array([*names, "", UNSEEN_NAME], object)).take(array)
        elif name in self._names and array.ndim == 1:
            return self._pandas.arrays.IntegerArray(array, array == NO_CODE)
        return array if array.ndim == 1 else self._pandas.Series(list(array), dtype=object)


def _kept_rows(relation: Relation) -> Relation:
    """Pays for the number of kept rows, so that the dropped ones need not be paid for."""
    assert relation.mask is not None
    (count,) = relation.runtime.values([relation.mask.sum()])
    columns = list(relation.columns.values())
    if 0 < count < relation.rows:
        columns = compact(relation.runtime, relation.mask, columns)
    return replace(relation, mask=None).with_secrets([x[: int(count)] for x in columns])


def _with_plain_gaps(column: Secret) -> Secret:
    """Which code stands for a gap may be secret."""
    if has_kind(column, "category"):
        return where(is_missing(column), NO_CODE, codes_in(column))
    return with_misses_as_gaps(column)


def _with_nans(texts: Array) -> Array:
    return np.where(texts == "", np.array(np.nan, object), texts)
