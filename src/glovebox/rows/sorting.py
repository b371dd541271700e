"""A stable, oblivious sort of columns by several keys."""

from collections.abc import Sequence

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.core.secret import Secret
from glovebox.ops.meaning import has_kind
from glovebox.primitives.order import Sort
from glovebox.sealed.description import HASH_WORDS


def key_parts(key: Secret) -> list[Secret]:
    """A key as columns of one number each, the most significant first."""
    if has_kind(key, "id"):
        return [key[:, word] for word in range(HASH_WORDS)]
    flat = key.reshape(len(key), -1)
    return [flat[:, place] for place in range(flat.shape[1])]


def sort_rows(
    runtime: Runtime,
    keys: Sequence[Secret],
    columns: Sequence[Secret],
    descending: bool | Sequence[bool] = False,
) -> list[Secret]:
    """`columns`, in the order of `keys`, of which the first counts most. NaN is always last."""
    pairs = zip(keys, np.broadcast_to(descending, len(keys)), strict=True)
    parts = [
        (-part if part.dtype.kind == "f" else ~part) if down else part
        for key, down in pairs
        for part in key_parts(key)
    ]
    moved = list(columns)
    while parts:
        last = parts.pop()
        parts, moved = ([Sort(0)(x, last) for x in group] for group in (parts, moved))
    return moved
