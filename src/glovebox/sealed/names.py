"""The layout of a table's names record, and the order of category names. See docs/formats.md."""

import re
from collections.abc import Sequence
from itertools import pairwise

from glovebox.sealed.header import BYTES_PER_NAME, Header

NAMES_BASE_SIZE = 4096
# The record is read as int32 words.
WORD_SIZE = 4
# A name's key is four words of hash, and one of rank.
KEY_WORDS = 5
KEY_SIZE = KEY_WORDS * WORD_SIZE
# The bit of a rank that says that the column's names have an order of their own.
ORDERED = 1 << 31
# A column whose names all match this is ordered by value.
NUMBER = r"-?[0-9]{1,20}(\.[0-9]{1,20})?"


def names_before(header: Header, column: int | None = None) -> int:
    """How many category names the columns before this one have, or all columns."""
    return sum(other.categories or 0 for other in header.columns[:column])


def keys_start(header: Header) -> int:
    """Where the keys start in the record. If it has none, as in format 1, that is its end."""
    count = names_before(header)
    start = header.names_size - KEY_SIZE * count
    has_keys = header.version > 1 and start % (NAMES_BASE_SIZE + BYTES_PER_NAME * count) == 0
    return start if has_keys else header.names_size


def is_ordered(names: Sequence[str]) -> bool:
    """Whether the names have an order of their own, rather than that of their text."""
    return any(first > second for first, second in pairwise(filter(None, names)))


def ranks_of(names: Sequence[str]) -> list[int]:
    """Each name's place in sort order. That is its code, unless the names are unordered numbers."""
    ranks = list(range(len(names)))
    if not is_ordered(names) and all(re.fullmatch(NUMBER, name) for name in names if name):
        for rank, code in enumerate(sorted(ranks, key=lambda code: float(names[code] or "inf"))):
            ranks[code] = rank
    return ranks
