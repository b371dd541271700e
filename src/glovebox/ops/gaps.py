"""Missing values, for every kind of column.

A gap is NaN, an id of zeros, a missing name or an empty text. These functions take
columns that carry no mask.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from glovebox.core.secret import Secret, constant
from glovebox.ops.categories import is_missing, missing_code
from glovebox.ops.elementwise import isnan
from glovebox.ops.meaning import has_kind, meaning_of, takes_last_axis, with_meaning
from glovebox.ops.operands import floating
from glovebox.ops.select import where
from glovebox.ops.shape import broadcast_to
from glovebox.ops.tokens import empty_text, is_empty
from glovebox.primitives.select import Where
from glovebox.sealed.description import HASH_WORDS


def may_have_gaps(column: Secret) -> bool:
    """False for whole numbers and booleans."""
    return column.dtype.kind == "f" or takes_last_axis(column) or has_kind(column, "category")


def isna(column: Secret) -> Secret:
    """Which values are missing. The last axis of ids or texts is dropped."""
    if has_kind(column, "id"):
        missing: Secret = (column[..., :HASH_WORDS] != 0).sum(-1) == 0
        return missing
    if has_kind(column, "category"):
        return is_missing(column)
    column = with_misses_as_gaps(column)
    if has_kind(column, "text"):
        return is_empty(column)
    return isnan(column) if column.dtype.kind == "f" else broadcast_to(False, column.shape)


def is_plain_gap(value: Any) -> bool:
    """Whether this is None, NaN, or the NaT or NA of NumPy or pandas."""
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def with_gaps(column: Secret, present: Secret) -> Secret:
    """The column, missing in the rows that are not `present`. Whole numbers become float64."""
    present = present.reshape(len(present), *[1] * (column.ndim - 1))
    if has_kind(column, "id"):
        return where(present, column, 0)
    return _only_where(present, with_misses_as_gaps(column))


def with_misses_as_gaps(column: Secret) -> Secret:
    """A category, time or token that a lookup did not find is a zero. This makes it a gap."""
    meaning = meaning_of(column)
    return _only_where(Secret(meaning.found), column) if meaning and meaning.found else column


def _only_where(present: Secret, column: Secret) -> Secret:
    meaning = meaning_of(column)
    if has_kind(column, "category"):
        found = Where()(present, column, missing_code(column))
    elif has_kind(column, "text"):
        found = Where()(present, column, empty_text(column))
    else:
        values = floating(column)
        found = Where()(present, values, constant(np.nan, values.dtype))
    return with_meaning(found, meaning and replace(meaning, found=None))
