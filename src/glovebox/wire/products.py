"""What follows a worker's welcome: the link's key, and one kind of request and reply."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, TypeAlias

import numpy as np

from glovebox.wire.records import Record

# Some shares of a matrix, each a seed or an array; their shape; and whether they are transposed.
Operand: TypeAlias = tuple[Sequence[bytes | np.ndarray], Sequence[int], bool]


class LinkKey(Record):
    key: bytes  # For `bulk.py`. A weak one gives away only what its worker could give away.


class ProductRequest(Record):
    _: KW_ONLY
    name: bytes | None  # If `right` is a plain matrix, the name to cache it under.
    flipped: bool  # Whether to answer with the product's transpose.
    right: Operand | None = None  # None if the worker has it cached.
    left: Operand


class ProductReply(Record):
    product: Any  # Checked by the caller, as a wrong type is a wrong answer and earns a ban.
    held: Sequence[bytes]  # The names of the matrices that the worker has cached.
