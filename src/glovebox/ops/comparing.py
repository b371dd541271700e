"""Compares ids by their hashes, and categories by their names where those are public."""

import difflib
from contextlib import suppress
from typing import Any

import numpy as np

from glovebox.core import tree
from glovebox.core.secret import Secret, constant, node_of, snapshot
from glovebox.core.types import INT32, require
from glovebox.errors import ShapeError
from glovebox.ops.encodings import Encoding, calling_modules, warn, warn_of_mixing
from glovebox.ops.meaning import check_mixing, has_kind, meaning_of
from glovebox.primitives.index import gather
from glovebox.sealed.description import HASH_WORDS, NO_CODE, hash_id
from glovebox.sealed.table import UNSEEN

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
# What lies between a user's comparison and this module. Ops such as one_hot compare codes too.
_OPERATOR_MODULES = {
    __name__,
    "glovebox.core.function",
    "glovebox.core.secret",
    "glovebox.ops.elementwise",
}


def compare(name: str, a: Any, b: Any) -> Secret | None:
    """The ufunc `name` of two operands, or None if it can be applied to their numbers."""
    if name not in ("equal", "not_equal"):
        require(
            not has_kind(a, "id") and not has_kind(b, "id"),
            "ids can only be compared with == and !=. For arithmetic or order, the owner seals "
            "the column without --id",
        )
    elif (same := _equal(a, b)) is not None:
        return same if name == "equal" else ~same
    first, second = meaning_of(a), meaning_of(b)
    if first and second and first.kind == second.kind == "category" and name in _COMPARISONS:
        pair = first.encodings[0], second.encodings[0]
        warn_of_mixing([] if pair[0].matches(pair[1]) else [pair])
    elif first and second:
        check_mixing([a, b])
    elif name in _COMPARISONS and (meaning := first or second) and meaning.kind == "category":
        _check_numbers(meaning.encodings[0], b if first else a, name not in ("equal", "not_equal"))
    return None


def _check_numbers(encoding: Encoding, other: Any, ordering: bool) -> None:
    """Warn if plain numbers that a user compares with codes seem to be meant as names."""
    if any(isinstance(leaf, Secret) for leaf in tree.leaves(other)):
        return
    if not _OPERATOR_MODULES.issuperset(calling_modules()):
        return
    numbers, count = np.unique(snapshot(other)).astype(float), encoding.categories
    if count > 1 and np.array_equal(np.ravel(other), np.arange(count)):
        return  # Every code in turn, as for a one-hot.
    start = f"{encoding.column!r} holds categories, so a number is compared with their codes"
    end = "To compare codes with no warning, add 0 to the column first."
    given = set(numbers.tolist())
    for code, name in enumerate(encoding.public or ()):
        with suppress(ValueError):
            if float(name) in given and float(name) != code:
                warn(
                    f"{start}, and the name {name!r} has code {code}. Compare with the name as "
                    f"text: == {name!r}. {end}"
                )
                return
    if ordering:  # A bound may lie between two codes, or just past the last.
        valid = (numbers >= UNSEEN) & (numbers <= count)
    else:
        valid = (numbers >= UNSEEN) & (numbers < count) & (numbers == np.floor(numbers))
    if not valid.all():
        remedy = (
            f"Compare with a name as text, as in == {encoding.public[0]!r}."
            if encoding.public
            else "To compare with a name, ask the owner to seal with --publish or --schema."
        )
        warn(f"{start}, 0 to {count - 1}, and {numbers[~valid][0]:.15g} is none. {remedy} {end}")


def _equal(a: Any, b: Any) -> Secret | None:
    if has_kind(a, "id") or has_kind(b, "id"):
        return _equal_ids(a, b) if has_kind(a, "id") else _equal_ids(b, a)
    if has_kind(a, "category") or has_kind(b, "category"):
        return _equal_categories(a, b) if has_kind(a, "category") else _equal_categories(b, a)
    return None


def _equal_ids(ids: Secret, other: Any) -> Secret:
    """Without the ids' last axis. A missing id equals the text "", but no other missing id."""
    hashes = _hashes(other)
    same: Secret = (_hashes(ids) == hashes).sum(-1) == HASH_WORDS
    return same & ((hashes != 0).sum(-1) > 0) if isinstance(other, Secret) else same


def _hashes(ids: Any) -> Secret:
    if has_kind(ids, "id"):
        words: Secret = ids[..., :HASH_WORDS]
        return words
    plain = np.array(None if isinstance(ids, Secret) else ids, object)
    require(
        all(isinstance(id, str | int | np.integer) and type(id) is not bool for id in plain.flat),
        "ids can be compared only with other ids, or with plain text or whole numbers. The owner "
        "seals both columns with --id",
    )
    data = b"".join(hash_id(str(id).strip().encode(errors="surrogatepass")) for id in plain.flat)
    return constant(np.frombuffer(data, "<i8").reshape(*plain.shape, HASH_WORDS))


def _equal_categories(codes: Secret, other: Any) -> Secret | None:
    own: Encoding = node_of(codes).meaning.encodings[0]
    if isinstance(other, str):
        wanted = constant(_code(own, other), INT32)
    elif has_kind(other, "category"):
        theirs: Encoding = node_of(other).meaning.encodings[0]
        if own.matches(theirs) or own.public is None or theirs.public is None:
            return None
        code_of = {name: code for code, name in enumerate(own.public)}
        # The first entry is for the code of an unseen name, -1.
        lookup = [NO_CODE, *(code_of.get(name, NO_CODE) for name in theirs.public)]
        wanted = gather(constant(lookup, INT32), other + 1)
    else:
        return None
    same: Secret = codes == wanted
    return same


def _code(encoding: Encoding, name: str) -> int:
    if encoding.public is None:
        raise ShapeError(
            f"the category names of {encoding.column!r} are secret. Compare with a code, or ask "
            "the owner to seal with --publish or --schema"
        )
    if name not in encoding.public:
        close = difflib.get_close_matches(name, encoding.public, 1)
        hint = f"did you mean {close[0]!r}?" if close else "table.schema has its names"
        raise ShapeError(f"{encoding.column!r} has no category {name!r}; {hint}")
    return encoding.public.index(name)
