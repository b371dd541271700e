"""How columns were turned into numbers, and the warning for mixing two ways that differ.

All of this comes from public headers and from the analyst's own calls.
"""

import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from glovebox.sealed.description import encoding_ids
from glovebox.sealed.header import Header
from glovebox.sealed.text import TextColumn


@dataclass(frozen=True)
class Encoding:
    """One column as codes or tokens, scaled by its table's statistics, or mapped from a range.

    A "derived" column has no sealed statistics, and is scaled by those of some rows.
    """

    kind: Literal["categories", "statistics", "range", "derived", "tokens"]
    column: str
    # Tables that share one of these have the same categories and statistics.
    origins: frozenset[bytes]
    # The category names or the range, if they are public. If derived, a digest of its expression.
    # For tokens, the tokenizer.
    public: tuple[Any, ...] | None = field(default=None, hash=False)
    # Whether the table's format shows what it was sealed like.
    shows_like: bool = True
    categories: int = 0

    def related(self, other: "Encoding") -> bool:
        return not self.origins.isdisjoint(other.origins)

    def matches(self, other: "Encoding") -> bool:
        """Whether equal numbers are known to stand for equal cells."""
        if self.kind != other.kind:
            return False
        if self.public is not None and other.public is not None:
            return self.public == other.public
        return self.column == other.column and self.related(other)


def sealed_encodings(header: Header) -> list[Encoding]:
    """For each column of a table: its tokens or categories, or else its statistics."""
    origins = frozenset(encoding_ids(header))
    return [
        Encoding("tokens", column.name, origins, (column.tokenizer,))
        if isinstance(column, TextColumn)
        else Encoding(
            "categories" if column.categories else "statistics",
            column.name,
            origins,
            column.category_names,
            header.version > 1,
            column.categories or 0,
        )
        for column in header.columns
    ]


def clashes(
    first: Iterable[Encoding], second: Iterable[Encoding]
) -> Iterator[tuple[Encoding, Encoding]]:
    """The pairs that encode a column of one name differently, for tables that were sealed apart."""
    by_name: dict[str, list[Encoding]] = {}
    for encoding in first:
        by_name.setdefault(encoding.column, []).append(encoding)
    for encoding in second:
        others = [
            other for other in by_name.get(encoding.column, ()) if other.kind == encoding.kind
        ]
        if others and not any(o.matches(encoding) or o.related(encoding) for o in others):
            yield others[0], encoding


def warn_of_mixing(pairs: Iterable[tuple[Encoding, Encoding]], consequence: str = "") -> None:
    """One warning for all these pairs of encodings that differ, at the user's own line."""
    if not (pairs := list(pairs)):
        return
    sentences = [consequence] if consequence else []
    for kind, (fault, remedy) in _ADVICE.items():
        own = [pair for pair in pairs if kind == _fault(*pair)]
        if names := list(dict.fromkeys(e.column for pair in own for e in pair)):
            shown = ", ".join(map(repr, names[:6])) + ", ..." * (len(names) > 6)
            sentences += [fault.format(shown), remedy]
    if not all(encoding.shows_like for pair in pairs for encoding in pair):
        sentences.append("A table of format 1 does not show whether it was sealed --like another.")
    warn(" ".join(sentences))


def _fault(first: Encoding, second: Encoding) -> str:
    """The key in _ADVICE for two that differ."""
    if {first.kind, second.kind} == {"statistics", "derived"}:
        return "derived"
    return first.kind if first.kind == second.kind else "range"


def warn(message: str) -> None:
    """A UserWarning at the user's own line."""
    warnings.warn(message, stacklevel=len(calling_modules(("glovebox.", "torch."))) + 1)


def calling_modules(packages: tuple[str, ...] = ("glovebox.",)) -> list[str]:
    """For each frame in those packages from the caller out to the user's code, its module."""
    modules, frame = [], sys._getframe(1)
    while frame.f_back and (name := frame.f_globals.get("__name__", "")).startswith(packages):
        modules.append(name)
        frame = frame.f_back
    return modules


_ADVICE = {
    "categories": (
        "The categories of {} were numbered separately, so one code may stand for two names.",
        "Ask the owner to declare the same categories with --schema, or to seal one table --like "
        "the other.",
    ),
    "statistics": (
        "The numbers of {} are not scaled alike, as each table has its own mean and deviation.",
        'Ask the owner to seal one table --like the other, or use features(ranges="schema") on '
        "tables that share a --schema.",
    ),
    "derived": (
        "The numbers of {} are not scaled alike, as each table that assigns, fills or joins a "
        "column scales it by its own rows.",
        "Make the column once, before you split the table or after gb.concat, or give features "
        "its range.",
    ),
    "tokens": (
        "The texts of {} went through different tokenizers, so one id stands for two tokens.",
        "Ask the owner to seal both with one --tokenizer.",
    ),
    "range": (
        "The values of {} are encoded in two ways, or from two ranges.",
        "Give features the same arguments each time, on tables that share a --schema.",
    ),
}
