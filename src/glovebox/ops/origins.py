"""What is public of the columns that a Secret's values were moved from: names, or a range.

A model's lookups need it, to read a category by its name and not by its code.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from glovebox.core.graph import Alias, Node, Placeholder, Stored, Streamed, ancestors
from glovebox.core.secret import Secret, constant, node_of, record, type_of
from glovebox.core.types import BOOL, INT32, Array, TensorType
from glovebox.errors import UnsupportedError
from glovebox.ops.mask_rules import masked_like
from glovebox.primitives.index import gather
from glovebox.primitives.select import Where
from glovebox.primitives.shape import Concatenate
from glovebox.sealed.table import UNSEEN


class ColumnError(UnsupportedError):
    """What is public of a column does not allow this. The message is whole, with its remedy."""


@dataclass(frozen=True)
class Origin:
    """Category codes, with their `names` if those are public; or else numbers.

    Numbers may have a declared `range`, or be known to be among some `values`.
    """

    column: str = field(default="", compare=False, repr=False)
    is_codes: bool = False
    names: tuple[str, ...] | None = None
    range: tuple[float, float] | None = None
    values: tuple[int, ...] | None = None

    @property
    def title(self) -> str:
        return f"the column {self.column!r}" if self.column else "its input"

    def public_names(self) -> tuple[str, ...]:
        if self.names is None:
            raise ColumnError(
                f"the category names of {self.title} are secret. Ask the owner to seal the table "
                "with --publish or --schema, or give the column's codes straight to an Embedding"
            )
        return self.names


@dataclass(eq=False, slots=True)
class _ColumnPlaceholder(Placeholder):
    origins: tuple[Origin, ...] = ()


@dataclass(eq=False, slots=True)
class _Declared(Alias):
    origins: tuple[Origin, ...] = ()
    categories: tuple[int, int] = (0, 0)  # See `ops.codes`.


class _ByName(Alias):
    """Codes that are about to be translated, so that their numbering no longer matters."""


def column_placeholder(
    type: TensorType, categories: tuple[int, int], sources: tuple[Origin, ...]
) -> Secret:
    return record(_ColumnPlaceholder(categories, sources), (), type)


def with_origin(value: Secret, origin: Origin, count: int = 0) -> Secret:
    """`value`, known to come from `origin`. A table that it indexes needs `count` rows."""
    return record(_Declared(None, (origin,), (count, count)), (value,), type_of(value))


def origins(value: Secret) -> tuple[Origin, ...]:
    """The distinct origins of its elements. That of a computed number says nothing."""
    nodes = ancestors([node_of(value)], _moved_from)
    return tuple(dict.fromkeys(o for node in nodes if not _moved_from(node) for o in _own(node)))


def _moved_from(node: Node) -> Sequence[Node]:
    op = node.op
    if isinstance(op, _Declared) or node.type.dtype == BOOL or _is_category(node):
        return ()
    if isinstance(op, Concatenate | Where):
        return node.inputs[isinstance(op, Where) :]
    return node.inputs[:1] if isinstance(op, Alias) or getattr(op, "rearranges", False) else ()


def _is_category(node: Node) -> bool:
    return node.meaning is not None and node.meaning.kind == "category"


def _own(node: Node) -> tuple[Origin, ...]:
    op = node.op
    if isinstance(op, _Declared | _ColumnPlaceholder):
        return op.origins
    if _is_category(node):
        encoding = node.meaning.encodings[0]
        return (Origin(encoding.column, True, encoding.public),)
    name, bounds = "", None
    if isinstance(op, Stored | Streamed) and op.source and op.column is not None:
        column = op.source.header.columns[op.column]
        name, bounds = column.name, column.range
    return (Origin(name, range=(0, 1) if node.type.dtype == BOOL else bounds),)


def encode_names(texts: Array, column: str) -> Secret:
    """Plain text as category codes."""
    names, codes = np.unique(texts, return_inverse=True)
    origin = Origin(column, True, tuple(names.tolist()))
    return with_origin(constant(codes.reshape(texts.shape), INT32), origin)


def by_name(value: Secret) -> tuple[Secret, Origin]:
    """Category codes in one numbering, and its public names. Raises ColumnError if there are none.

    Columns that were numbered apart, and then joined, are numbered anew.
    """
    found = origins(value)
    shown = " and ".join(dict.fromkeys(origin.title for origin in found[:3]))
    mixed = ColumnError(
        f"one tensor joins {shown}, so their categories cannot be read by name. Give the model "
        "each column as an input of its own"
    )
    if not all(origin.is_codes for origin in found):
        raise mixed
    names = tuple(dict.fromkeys(name for origin in found for name in origin.public_names()))
    if len(found) == 1:
        return _read_by_name(value), found[0]
    code_of = {name: code for code, name in enumerate(names)}

    def renumbered(node: Node) -> Secret:
        own, *others = _own(node)
        if others:
            raise mixed
        table = constant([UNSEEN, *map(code_of.get, own.public_names())], node.type.dtype)
        return gather(table, _read_by_name(Secret(node)) + 1)

    codes = with_sources(value, lambda node: not _moved_from(node), renumbered)
    return codes.astype(INT32), Origin(found[0].column, True, names)


def with_sources(
    value: Secret, is_source: Callable[[Node], bool], replace: Callable[[Node], Secret]
) -> Secret:
    """`value`, with its elements moved in the same way from what `replace` makes of some nodes."""
    new: dict[Node, Secret] = {}
    for node in ancestors([node_of(value)], lambda n: () if is_source(n) else _moved_from(n)):
        if is_source(node):
            new[node] = replace(node)
        elif any(part in new for part in _moved_from(node)):
            parts = [new.get(part, Secret(part)) for part in node.inputs]
            is_alias = isinstance(node.op, Alias)
            new[node] = masked_like(parts[0], node) if is_alias else node.op(*parts)
    return new.get(node_of(value), value)


def _read_by_name(codes: Secret) -> Secret:
    return record(_ByName(None), (codes,), type_of(codes)).astype(INT32)


def numbering_matters(inputs: Sequence[Secret], outputs: Iterable[Secret]) -> list[bool]:
    """For each input, False if it holds categories that the outputs read only by name, or never."""
    codes = [any(origin.is_codes for origin in origins(value)) for value in inputs]
    roots = [node_of(value) for value in outputs] if any(codes) else []
    used = set(ancestors(roots, lambda node: () if isinstance(node.op, _ByName) else node.inputs))
    return [not coded or node_of(x) in used for x, coded in zip(inputs, codes, strict=True)]
