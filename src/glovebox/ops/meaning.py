"""What a Secret's numbers stand for: ids, categories, times or text.

A column has a meaning, and keeps it through the ops that only move its values. Any other op gives
plain numbers. The host alone tracks this, and no privacy rests on it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from glovebox.core.graph import Alias, Constant, Node
from glovebox.core.op import Op
from glovebox.core.secret import Secret, constant, node_of
from glovebox.errors import TableError
from glovebox.ops.encodings import Encoding, clashes, warn, warn_of_mixing
from glovebox.primitives.index import Gather
from glovebox.primitives.select import Cast, Where
from glovebox.primitives.shape import Broadcast, Concatenate, Transpose
from glovebox.sealed.description import TEMPORAL
from glovebox.sealed.table import UNSEEN
from glovebox.sealed.text import NO_TOKEN


@dataclass(frozen=True, eq=False)
class Meaning:
    """`kind` is "id", "category", "text", one of TEMPORAL, or "features" for a model's input.

    An id or a text takes the whole last axis. Categories, text and features have `encodings`.
    """

    kind: str
    encodings: tuple[Encoding, ...] = ()
    # For categories, their `CategorySet`: see `ops.names`.
    names: Any = None
    # False where a lookup was out of range. It read a zero there, which is no category or time.
    found: Node | None = None

    def after(self, node: Node) -> "Meaning | None":
        """The meaning of a new node whose first input has this one."""
        op, (source, *rest) = node.op, node.inputs
        if isinstance(op, Alias):
            return self
        if isinstance(op, Cast):
            return as_features(self)
        if not isinstance(op, Op) or not op.rearranges:
            return None
        if self.kind == "id":  # Zeros are a missing id.
            return self if _keeps_last_axis(node) else None
        if self.kind == "text" and not _keeps_last_axis(node):
            return as_features(self)
        if self.kind == "features" or (self.found is None and not _may_miss(node)):
            return self
        return replace(self, found=node_of(op(_found(source), *map(Secret, rest))))


def meaning_of(value: object) -> Meaning | None:
    return node_of(value).meaning if isinstance(value, Secret) else None


def has_kind(value: object, kind: str) -> bool:
    return (meaning := meaning_of(value)) is not None and meaning.kind == kind


def takes_last_axis(value: object) -> bool:
    """Whether each cell is a whole vector, as an id or a text is."""
    return has_kind(value, "id") or has_kind(value, "text")


def with_meaning(value: Secret, meaning: Meaning | None) -> Secret:
    """`value`, which must have just been recorded."""
    node_of(value).meaning = meaning
    return value


def as_features(*meanings: Meaning | None) -> Meaning | None:
    """For numbers that are no longer codes, but still depend on how their columns were encoded."""
    encodings = dict.fromkeys(e for meaning in meanings if meaning for e in meaning.encodings)
    return Meaning("features", tuple(encodings)) if encodings else None


def same_width(values: list[Any]) -> list[Any]:
    """The values. If all are ids, or all are text, the narrower are padded to match the widest."""
    if not any(all(has_kind(value, kind) for value in values) for kind in ("id", "text")):
        return values
    width = max(cells.shape[-1] for cells in values)

    def padded(cells: Secret) -> Secret:
        meaning, join = node_of(cells).meaning, Concatenate(cells.ndim - 1)
        rest = Broadcast((*cells.shape[:-1], width - cells.shape[-1]))
        if meaning.found:
            found = Broadcast((*cells.shape[:-1], width))(Secret(meaning.found)[..., :1])
            meaning = replace(meaning, found=node_of(found))
        filler = constant(NO_TOKEN if meaning.kind == "text" else 0, cells.dtype)
        return with_meaning(join(cells, rest(filler)), meaning)

    return [cells if cells.shape[-1] == width else padded(cells) for cells in values]


def concatenated(parts: Sequence[Any], result: Secret) -> Secret:
    """`result`, a concatenation, with the meaning that its `parts` share."""
    meanings, op = list(map(meaning_of, parts)), node_of(result).op
    if not any(meanings):
        return result
    if op.axis == 0 or all(has_kind(part, "category") for part in parts):
        check_mixing(parts, any_columns=op.axis == 0)
    meaning = _shared(meanings)
    if meaning and meaning.kind in ("id", "text") and op.axis == result.ndim - 1:
        meaning = None
    if meaning and any(own and own.found for own in meanings):
        found = Concatenate(op.axis)(*[_found(node_of(part)) for part in parts])
        meaning = replace(meaning, found=node_of(found))
    return with_meaning(result, meaning or as_features(*meanings))


def chosen(condition: Secret, x: Any, y: Any, result: Secret) -> Secret:
    """`result`, where(condition, x, y), with the meaning that x and y share. One may be a gap."""
    if not (first := meaning_of(x) or meaning_of(y)):
        return result
    check_mixing([x, y], any_columns=True)
    if has_kind(x, "category") and has_kind(y, "category"):
        own, theirs = (node_of(side).meaning.encodings[0] for side in (x, y))
        if own.related(theirs) and not own.matches(theirs):
            warn(
                f"{own.column!r} and {theirs.column!r} number their categories separately, so "
                "gb.where mixes their codes. To choose by name, write x.where(condition, y)."
            )
    sides = [side for side in (x, y) if not _is_gap(side, first.kind)]
    meanings = list(map(meaning_of, sides))
    meaning = _shared(meanings)
    if meaning and meaning.kind in ("id", "text") and condition.shape[-1:] not in ((), (1,)):
        meaning = None
    if meaning and any(own and own.found for own in meanings):
        masks = [_found(node_of(side)) if meaning_of(side) else constant(True) for side in (x, y)]
        meaning = replace(meaning, found=node_of(Where()(condition, *masks)))
    return with_meaning(result, meaning or as_features(*meanings))


def check_mixing(values: Iterable[Any], any_columns: bool = False) -> None:
    """Warn if these encode a column differently, as tables that were sealed apart do.

    With `any_columns`, codes from such tables clash whatever their columns are called. Texts of
    different tokenizers raise TableError.
    """
    meanings = [meaning for meaning in map(meaning_of, values) if meaning and meaning.encodings]
    if len(meanings) < 2:
        return
    texts = {m.encodings[0].public: m.encodings[0] for m in meanings if m.kind == "text"}
    if len(texts) > 1:
        ways = " and ".join(f"{e.column!r} by {public[0]}" for public, e in texts.items() if public)
        raise TableError(
            f"these texts were tokenized differently, so their ids cannot be mixed: {ways}. Ask "
            "for both to be sealed with one --tokenizer"
        )
    first, *others = meanings
    pairs = [pair for other in others for pair in clashes(first.encodings, other.encodings)]
    if any_columns and all(meaning.kind == "category" for meaning in meanings):
        own, theirs = first.encodings[0], (other.encodings[0] for other in others)
        pairs += [(own, e) for e in theirs if not own.matches(e) and not own.related(e)]
    warn_of_mixing(pairs)


def _shared(meanings: Sequence[Meaning | None]) -> Meaning | None:
    """The one kind of id, category or time that all of these are."""
    known = [meaning for meaning in meanings if meaning]
    kinds = {meaning.kind for meaning in known}
    if len(known) < len(meanings) or "features" in kinds:
        return None
    if kinds == {"date", "datetime"}:
        return Meaning("datetime")
    first = known[0]
    if len(kinds) > 1 or not all(
        m.encodings[0].matches(first.encodings[0]) for m in known if m.encodings
    ):
        return None
    return first


def _is_gap(value: Any, kind: str) -> bool:
    """Whether this is the plain number that stands for no value of that kind."""
    if kind in TEMPORAL:
        return isinstance(value, float) and bool(np.isnan(value))
    return type(value) is int and value == {"id": 0, "category": UNSEEN}.get(kind)


def _keeps_last_axis(node: Node) -> bool:
    op, before, after = node.op, node.inputs[0].type.shape, node.type.shape
    if isinstance(op, Transpose):
        return op.axes[-1] == len(before) - 1
    if isinstance(op, Gather):
        return len(before) > 1
    return after[-1:] == before[-1:] and getattr(op, "steps", (1,))[-1] == 1


def _may_miss(node: Node) -> bool:
    """Whether this is a lookup whose indices the host does not know to be in range."""
    if not isinstance(node.op, Gather):
        return False
    table, ids = node.inputs
    if not isinstance(ids.op, Constant):
        return True
    return bool(
        ids.op.value.min(initial=0) < 0 or ids.op.value.max(initial=0) >= table.type.shape[0]
    )


def _found(node: Node) -> Secret:
    found = node.meaning.found
    return Secret(found) if found else Broadcast(node.type.shape)(constant(True))
