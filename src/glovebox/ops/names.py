"""The names behind a column's codes: public ones, or a union in which some are secret.

`rows/sealed_names.py` has the secret names of one column. Each kind answers with Secrets, so the
host needs to know only how many names there are.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, reduce
from itertools import accumulate

import numpy as np

from glovebox.core.secret import Secret, constant
from glovebox.core.types import FLOAT64, INT32, INT64, Array
from glovebox.ops.deferred import once
from glovebox.ops.encodings import Encoding
from glovebox.ops.select import where
from glovebox.ops.shape import concatenate
from glovebox.primitives.index import gather, scatter_add
from glovebox.primitives.order import Argsort
from glovebox.sealed.description import HASH_WORDS, hash_id
from glovebox.sealed.names import is_ordered, ranks_of

# The code of a name that is not among the names. No row holds it.
ABSENT = -3
# Secret names from several tables are ordered by their first bytes, of which 7 fit a positive word.
_WORD_BYTES = 7
_COMPARED_BYTES = 9 * _WORD_BYTES


class CategorySet(ABC):
    """A name for each code from 0 to `count`. The missing category's is empty."""

    # False if `hashes` raises UnsupportedError, as it does for the secret names of format 1.
    has_keys = True

    def __init__(self, encoding: Encoding) -> None:
        self.encoding, self.count = encoding, encoding.categories
        self.public: tuple[str, ...] | None = encoding.public

    @abstractmethod
    def codes_of(self, names: Sequence[str]) -> Secret:
        """int32 [names]: the code of each, or ABSENT."""

    @cached_property
    def missing(self) -> Secret:
        """The code of the missing category, or ABSENT."""
        return self.codes_of([""])[0]

    @abstractmethod
    def hashes(self) -> Secret:
        """int64 [count, HASH_WORDS], as an id of the same text has them."""

    @abstractmethod
    def ranks(self) -> Secret | None:
        """int32 [count]: each name's place in sort order. None if that is known to be its code."""

    @abstractmethod
    def ordered(self) -> Secret:
        """Whether the names have an order of their own, rather than that of text or numbers."""

    @abstractmethod
    def starts(self, size: int) -> Secret:
        """int32 [count, size]: each name's first bytes, padded with zeros."""

    @abstractmethod
    def plain(self) -> tuple[str, ...] | None:
        """The names, if they are public or their grants are open."""

    def in_use(self) -> Secret | None:
        """bool [count]: False for a code whose name an earlier code has. None if there is none."""
        return None

    def parts(self) -> list["CategorySet"]:
        """Public lists and sealed columns whose names, end to end, are these."""
        return [self]


class PublicNames(CategorySet):
    public: tuple[str, ...]

    @classmethod
    def of(cls, names: Sequence[str], column: str) -> "PublicNames":
        """Names that the host made."""
        return cls(Encoding("categories", column, frozenset(), tuple(names), True, len(names)))

    @cached_property
    def _codes(self) -> dict[str, int]:
        return {name: code for code, name in enumerate(self.public)}

    def codes_of(self, names: Sequence[str]) -> Secret:
        return constant([self._codes.get(name, ABSENT) for name in names], INT32)

    def hashes(self) -> Secret:
        return constant(hashes_of(self.public))

    def ranks(self) -> Secret | None:
        ranks = ranks_of(self.public)
        return None if ranks == list(range(self.count)) else constant(ranks, INT32)

    def ordered(self) -> Secret:
        return constant(is_ordered(self.public))

    def starts(self, size: int) -> Secret:
        return constant(starts_of(self.public, size))

    def plain(self) -> tuple[str, ...]:
        return self.public


class NamesUnion(CategorySet):
    """The codes of each of the `members` in turn. A name that several have takes its first code.

    How many names they share is secret, so the later codes of such a name stay, unused.
    """

    def __init__(self, members: Sequence[CategorySet]) -> None:
        self.members = members
        *self._offsets, count = accumulate((member.count for member in members), initial=0)
        encodings = [member.encoding for member in members]
        # The same members give the same numbering, so their unions count as encoded alike.
        facts = repr([e.public or (e.column, sorted(e.origins)) for e in encodings])
        origins = frozenset([hashlib.sha256(facts.encode()).digest()])
        super().__init__(Encoding("categories", encodings[0].column, origins, None, True, count))
        self._first_codes = once(_first_equal(self.hashes()))

    def renumbering(self, member: int) -> Secret:
        """int32: for each code of that member, the code of its name here."""
        start = self._offsets[member]
        return self._first_codes[start : start + self.members[member].count]

    def codes_of(self, names: Sequence[str]) -> Secret:
        found = constant(ABSENT, INT32)
        for member, offset in reversed(list(zip(self.members, self._offsets, strict=True))):
            own = member.codes_of(names)
            found = where(own >= 0, own + offset, found)
        return once(found)

    def hashes(self) -> Secret:
        return concatenate([member.hashes() for member in self.members])

    def ranks(self) -> Secret:
        return self._ranks

    @cached_property
    def _ranks(self) -> Secret:
        """If any member is ordered, each keeps its order, and new names come after earlier ones."""
        pairs = zip(self.members, self._offsets, strict=True)
        in_turn = concatenate([all_ranks(member) + offset for member, offset in pairs])
        text = self.starts(_COMPARED_BYTES).astype(INT64)
        weights = 256 ** np.arange(_WORD_BYTES)[::-1]
        words = (text.reshape(self.count, -1, _WORD_BYTES) * weights).sum(-1)
        order = _sorting([_values_if_numbers(text), *words.T, in_turn])
        return once(where(self.ordered(), in_turn, Argsort(0)(order).astype(INT32)))

    def ordered(self) -> Secret:
        return reduce(lambda a, b: a | b, [member.ordered() for member in self.members])

    def starts(self, size: int) -> Secret:
        return concatenate([member.starts(size) for member in self.members])

    def plain(self) -> tuple[str, ...] | None:
        found = [member.plain() for member in self.members]
        return None if None in found else tuple(name for own in found for name in own or ())

    def in_use(self) -> Secret:
        used: Secret = self._first_codes == counting(self.count)
        return used

    def parts(self) -> list[CategorySet]:
        return [part for member in self.members for part in member.parts()]


def union(members: Sequence[CategorySet]) -> tuple[CategorySet, list[Secret | None]]:
    """One numbering of all these names, and each member's new codes, or None if it keeps its own.

    Raises UnsupportedError if it needs the keys of a table that has none.
    """
    distinct: list[CategorySet] = []
    places = []
    for member in members:
        alike = (at for at, own in enumerate(distinct) if own.encoding.matches(member.encoding))
        places.append(next(alike, len(distinct)))
        if places[-1] == len(distinct):
            distinct.append(member)
    if len(distinct) == 1:
        return distinct[0], [None] * len(members)
    if not all(member.public for member in distinct):
        both = NamesUnion(distinct)
        return both, [both.renumbering(place) if place else None for place in places]
    lists = [member.public or () for member in members]
    names, first = list(dict.fromkeys(name for own in lists for name in own)), members[0]
    if len(names) > first.count:
        names = names if any(map(is_ordered, lists)) else sorted(names)
        first = PublicNames.of(names, first.encoding.column)
    return first, [
        None if own == tuple(names[: len(own)]) else first.codes_of(own) for own in lists
    ]


def all_ranks(names: CategorySet) -> Secret:
    ranks = names.ranks()
    return counting(names.count) if ranks is None else ranks


def counting(count: int) -> Secret:
    return constant(np.arange(count), INT32)


def hashes_of(names: Sequence[str]) -> Array:
    data = b"".join(hash_id(name.encode(errors="surrogatepass")) for name in names)
    return np.frombuffer(data, "<i8").reshape(len(names), HASH_WORDS)


def starts_of(names: Sequence[str], size: int) -> Array:
    texts = np.array([name.encode(errors="surrogatepass") for name in names], f"S{size}")
    return texts.view(np.uint8).reshape(len(names), size).astype(INT32)


def _sorting(keys: Sequence[Secret]) -> Secret:
    """The indices that sort by the first key, then by the second, and so on. It is stable."""
    order = Argsort(0)(keys[-1])
    for key in reversed(keys[:-1]):
        order = gather(order, Argsort(0)(gather(key, order)))
    return order


def _first_equal(hashes: Secret) -> Secret:
    """int32: for each row, the first row that equals it."""
    order = _sorting(list(hashes.T))
    rows, codes = gather(hashes, order), order.astype(INT32)
    is_first = concatenate([constant([True]), (rows[1:] != rows[:-1]).sum(-1) > 0])
    group, zeros = is_first.cumsum() - 1, constant(np.zeros(len(order), INT32))
    firsts = scatter_add(zeros, group, where(is_first, codes, 0))
    return scatter_add(zeros, order, gather(firsts, group))


def _values_if_numbers(text: Secret) -> Secret:
    """float64: the names' values, if each is a number as in `sealed/names.py`. Otherwise zeros."""
    is_digit, is_point = (text >= ord("0")) & (text <= ord("9")), text == ord(".")
    is_minus = (text == ord("-")) & (np.arange(text.shape[1]) == 0)
    points, digits = is_point.cumsum(-1), is_digit.cumsum(-1)
    whole = (is_digit & (points == 0)).sum(-1)
    others = ((text != 0) & ~is_digit & ~is_point & ~is_minus).sum(-1)
    fraction = digits[:, -1] - whole
    valid = (others == 0) & (whole > 0) & (points[:, -1] == (fraction > 0))
    terms = (text - ord("0")) * 10.0 ** (whole[:, None] - digits).astype(FLOAT64)
    values = where(is_digit, terms, 0).sum(-1) * where(is_minus[:, 0], -1, 1)
    return where((~valid & (text[:, 0] != 0)).sum() == 0, values, 0)
