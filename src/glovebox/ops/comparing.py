"""Compares ids by their hashes, and categories by their names."""

import difflib
from contextlib import suppress
from operator import ge, gt, le, lt
from typing import Any

import numpy as np

from glovebox.core import tree
from glovebox.core.secret import Secret, constant, snapshot
from glovebox.core.types import require
from glovebox.errors import ShapeError
from glovebox.ops.categories import (
    as_name,
    codes_in,
    has_name,
    is_missing,
    name_key,
    names_of,
    order_key,
    unified,
    with_name,
)
from glovebox.ops.encodings import Encoding, calling_modules, warn, warn_of_mixing
from glovebox.ops.meaning import check_mixing, has_kind, meaning_of
from glovebox.sealed.description import HASH_WORDS, hash_id
from glovebox.sealed.names import is_ordered
from glovebox.sealed.table import UNSEEN

_ORDERINGS = {"less": lt, "less_equal": le, "greater": gt, "greater_equal": ge}
_COMPARISONS = ("equal", "not_equal", *_ORDERINGS)
# What lies between a user's comparison and this module. Ops such as one_hot compare codes too.
_OPERATOR_MODULES = {
    __name__,
    "glovebox.core.function",
    "glovebox.core.secret",
    "glovebox.frame.series",
    "glovebox.ops.elementwise",
}


def compare(name: str, a: Any, b: Any) -> Secret | None:
    """The ufunc `name` of two operands, or None if it can be applied to their numbers."""
    require(
        not any(has_kind(x, "text") and isinstance(y, str) for x, y in ((a, b), (b, a))),
        "this column of text holds tokens, so it cannot be compared with a string. For empty "
        "texts, use its isna()",
    )
    if name not in ("equal", "not_equal"):
        require(
            not has_kind(a, "id") and not has_kind(b, "id"),
            "ids can only be compared with == and !=. For arithmetic or order, the owner seals "
            "the column without --id",
        )
        if name in _ORDERINGS and _by_name(a, b):
            return _in_order(name, a, b)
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
    elif name in _COMPARISONS and (meaning := first or second) and meaning.kind.startswith("date"):
        _check_seconds(b if first else a)
    return None


def _check_seconds(other: Any) -> None:
    """Warn if a number that a user compares with dates looks like 2024 or 20240131."""
    is_year = type(other) is int and (1800 <= other < 2200 or 1800_00_00 <= other < 2200_00_00)
    if is_year and _OPERATOR_MODULES.issuperset(calling_modules()):
        warn(
            f"The column holds dates, so {other} counts as seconds since 1970. Compare it with "
            'text, as in "2024-01-31", or compare its dt.year.'
        )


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
    if isinstance(other, bool | np.bool_):
        warn(
            f'{start}, and {other} is code {int(other)}. Compare with a name, as in == "yes". {end}'
        )
        return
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
        example = encoding.public[0] if encoding.public else f"{numbers[~valid][0]:.15g}"
        remedy = f"Compare with a name as text, as in == {example!r}."
        warn(f"{start}, 0 to {count - 1}, and {numbers[~valid][0]:.15g} is none. {remedy} {end}")


def _equal(a: Any, b: Any) -> Secret | None:
    if has_kind(a, "id") or has_kind(b, "id"):
        return _equal_ids(a, b) if has_kind(a, "id") else _equal_ids(b, a)
    if _by_name(a, b):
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
    if has_kind(ids, "category"):
        return name_key(ids)
    plain = np.array(None if isinstance(ids, Secret) else ids, object)
    require(
        all(isinstance(id, str | int | np.integer) and type(id) is not bool for id in plain.flat),
        "ids can be compared only with other ids, categories, or plain text or whole numbers. "
        "The owner seals both columns with --id",
    )
    data = b"".join(hash_id(str(id).strip().encode(errors="surrogatepass")) for id in plain.flat)
    return constant(np.frombuffer(data, "<i8").reshape(*plain.shape, HASH_WORDS))


def _by_name(a: Any, b: Any) -> bool:
    """Whether one is categories, and the other is text or categories whose names can be matched."""
    if has_kind(a, "category") and has_kind(b, "category"):
        own, theirs = names_of(a), names_of(b)
        return own.encoding.matches(theirs.encoding) or (own.has_keys and theirs.has_keys)
    return (has_kind(a, "category") and _is_text(b)) or (has_kind(b, "category") and _is_text(a))


def _is_text(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "UO" and _is_text(value.tolist())
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_text, value))
    return isinstance(value, str)


def _equal_categories(column: Secret, other: Any) -> Secret:
    """A gap equals the text "", but no other gap. An unseen name equals nothing."""
    if isinstance(other, Secret):
        column, other = unified([column, other])
        alike: Secret = (codes_in(column) == codes_in(other)) & has_name(column)
        return alike
    names, given = names_of(column), np.array(other, object)
    texts = list(map(as_name, given.flat))
    for text in filter(None, texts):
        _require_known(names.encoding, text)
    same: Secret = codes_in(column) == names.codes_of(texts).reshape(given.shape)
    if "" in texts:
        same = same | (is_missing(column) & (given == ""))
    return same


def _in_order(name: str, a: Any, b: Any) -> Secret:
    """False beside a gap or an unseen name, and for a name that an ordered column lacks."""
    known: Any = True
    if isinstance(a, Secret) and isinstance(b, Secret):
        a, b = unified([a, b])
    else:
        column, text = (a, b) if isinstance(a, Secret) else (b, a)
        require(isinstance(text, str), "categories are compared in order with one name at a time")
        names = names_of(column)
        if names.public and is_ordered(names.public):
            _require_known(names.encoding, text)
        known = ~names.ordered() | (names.codes_of([text])[0] >= 0)
        a, b = with_name(column, text)[:: 1 if column is a else -1]
    holds: Secret = _ORDERINGS[name](order_key(a), order_key(b)) & has_name(a) & has_name(b) & known
    return holds


def _require_known(encoding: Encoding, name: str) -> None:
    """A name that is absent is an error only if the names are public."""
    if encoding.public and name not in encoding.public:
        close = difflib.get_close_matches(name, encoding.public, 1)
        hint = f"did you mean {close[0]!r}?" if close else "table.schema has its names"
        raise ShapeError(f"{encoding.column!r} has no category {name!r}; {hint}")
