"""Missing values, for every kind of column. A gap is NaN, an id of zeros, or a missing name."""

import numpy as np

from glovebox.core.secret import Secret, constant
from glovebox.ops.categories import is_missing, missing_code
from glovebox.ops.elementwise import isnan
from glovebox.ops.meaning import has_kind, meaning_of, with_meaning
from glovebox.ops.operands import floating
from glovebox.ops.select import where
from glovebox.ops.shape import broadcast_to
from glovebox.primitives.select import Where
from glovebox.sealed.description import HASH_WORDS


def isna(column: Secret) -> Secret:
    """Which values are missing. An id's last axis is dropped."""
    if has_kind(column, "id"):
        return (column[..., :HASH_WORDS] != 0).sum(-1) == 0
    if has_kind(column, "category"):
        return is_missing(column)
    return isnan(column) if column.dtype.kind == "f" else broadcast_to(False, column.shape)


def with_gaps(column: Secret, present: Secret) -> Secret:
    """The column, missing in the rows that are not `present`. Whole numbers become float64."""
    present = present.reshape(len(present), *[1] * (column.ndim - 1))
    if has_kind(column, "id"):
        return where(present, column, 0)
    if has_kind(column, "category"):
        return where(present, column, missing_code(column))
    meaning, values = meaning_of(column), floating(column)
    return with_meaning(Where()(present, values, constant(np.nan, values.dtype)), meaning)
