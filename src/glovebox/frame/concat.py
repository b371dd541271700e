"""`gb.concat`: the rows of several tables, one after another, with columns matched by name."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.core.secret import Secret, constant, node_of, type_of
from glovebox.core.types import FLOAT64
from glovebox.errors import TableError
from glovebox.frame.options import refuse_options, require_choice
from glovebox.frame.relation import Relation
from glovebox.frame.table import Table, relation_of, table_of
from glovebox.ops.categories import as_category, codes_in, missing_code, names_of, unified
from glovebox.ops.gaps import with_misses_as_gaps
from glovebox.ops.meaning import (
    Meaning,
    as_features,
    check_mixing,
    has_kind,
    meaning_of,
    same_width,
    takes_last_axis,
    with_meaning,
)
from glovebox.ops.select import where
from glovebox.ops.shape import broadcast_to, concatenate
from glovebox.ops.times import time_kind
from glovebox.ops.tokens import empty_text
from glovebox.rows.blocks import job, read_blocks
from glovebox.rows.collect import collect_columns
from glovebox.rows.records import plain

_KINDS = {
    "id": "ids",
    "text": "text",
    "category": "categories",
    "time": "times of day",
    "duration": "durations",
}


def concat(
    objs: Iterable[Table], *, join: str = "outer", ignore_index: bool = False, **options: Any
) -> Table:
    """The rows of these tables in turn. Columns are matched by name, and so are categories.

    A column that a table lacks has gaps in that table's rows. `join="inner"` leaves it out.
    """
    if options.pop("axis", 0) not in (0, "index", "rows"):
        raise TableError("concat joins rows. To put columns side by side, use merge or assign")
    refuse_options("concat", options)
    require_choice("join", join, "outer", "inner")
    is_list = isinstance(objs, Iterable) and not isinstance(objs, Table | Secret | Mapping)
    tables = list(objs) if is_list else []
    if not tables or not all(isinstance(table, Table) for table in tables):
        raise TableError(
            "concat takes a list of tables, as in gb.concat([north, south]). For Secrets, use "
            "gb.concatenate"
        )
    relations = list(map(relation_of, tables))
    names = list(dict.fromkeys(name for relation in relations for name in relation.columns))
    if join == "inner":
        names = [name for name in names if all(name in r.columns for r in relations)]
    if not names:
        raise TableError("these tables have no column in common. Rename columns to match")
    return table_of(_stacked(relations, names, keep_index=not ignore_index), like=tables)


def _stacked(relations: Sequence[Relation], names: Sequence[str], keep_index: bool) -> Relation:
    runtime, index = relations[0].runtime, relations[0].index
    runtime.require_own([secret for relation in relations for secret in relation.secrets])
    parts, meanings = map(list, zip(*[_aligned(name, relations) for name in names], strict=True))
    masks = [_all(True, r) if r.mask is None else r.mask for r in relations]
    is_masked = any(relation.mask is not None for relation in relations)
    joined = _end_to_end(runtime, [*parts, masks] if is_masked else parts)
    columns = {
        name: as_category(values, own.names)
        if own and own.kind == "category"
        else with_meaning(values, own)
        for name, values, own in zip(names, joined, meanings, strict=False)
    }
    keep_index &= all(relation.index == index for relation in relations)
    return Relation(
        runtime, columns, joined[-1] if is_masked else None, index if keep_index else ()
    )


def _aligned(name: str, relations: Sequence[Relation]) -> tuple[list[Secret], Meaning | None]:
    """Each table's part of a column, as plain numbers of one type, and what they stand for."""
    found = [relation.columns[name] for relation in relations if name in relation.columns]
    if len(kinds := list(dict.fromkeys(map(_contents, found)))) > 1:
        raise TableError(
            f"column {name!r} holds {kinds[0]} in one table and {kinds[1]} in another. Drop or "
            "rename it, or ask the owners to seal it alike, as one --schema does"
        )
    meanings, has_gaps = list(map(meaning_of, found)), len(found) < len(relations)
    if has_kind(found[0], "category"):
        found = unified(found)
        names = names_of(found[0])
        meaning: Meaning | None = Meaning("category", (names.encoding,), names)
        found, gap = list(map(codes_in, found)), codes_in(missing_code(found[0]))
    elif has_kind(found[0], "id"):
        found, meaning, gap = list(map(_plain, same_width(found))), Meaning("id"), constant(0)
    elif has_kind(found[0], "text"):
        check_mixing(found)
        found = same_width(list(map(with_misses_as_gaps, found)))
        found, meaning, gap = list(map(plain, found)), meaning_of(found[0]), empty_text(found[0])
    else:
        check_mixing(found)
        times = set(map(time_kind, found))
        kind = "datetime" if len(times) > 1 else times.pop()
        meaning = Meaning(kind) if kind else as_features(*meanings)
        found = list(map(_plain, found))
        dtype = np.result_type(*[column.dtype for column in found])
        dtype = FLOAT64 if has_gaps and dtype.kind != "f" else dtype
        found = [column.astype(dtype) for column in found]
        gap = constant(np.nan if has_gaps else 0, dtype)
    own, shape = iter(found), found[0].shape[1:]
    return [next(own) if name in r.columns else _all(gap, r, shape) for r in relations], meaning


def _contents(column: Secret) -> str:
    """In words. Columns can be joined if these are the same."""
    meaning = meaning_of(column)
    kind = meaning.kind if meaning else ""
    words = _KINDS.get(kind, "dates" if kind.startswith("date") else "numbers")
    return (
        words
        if takes_last_axis(column) or column.ndim == 1
        else f"{words} of shape {column.shape[1:]}"
    )


def _plain(column: Secret) -> Secret:
    """Without its meaning. A time that a lookup did not find becomes a gap."""
    meaning, values = meaning_of(column), plain(column)
    return where(Secret(meaning.found), values, np.nan) if meaning and meaning.found else values


def _all(value: Any, relation: Relation, shape: tuple[int, ...] = ()) -> Secret:
    return broadcast_to(value, (relation.rows, *shape))


def _end_to_end(runtime: Runtime, columns: Sequence[Sequence[Secret]]) -> list[Secret]:
    """Each column from its parts. Large ones are written to a spool, a chunk at a time."""
    parts = [part for column in columns for part in column]
    size, rows = sum(type_of(part).nbytes for part in parts), sum(map(len, columns[0]))
    if 2 * size <= runtime.session.sizes.resident and not any(node_of(x).streamed for x in parts):
        return [concatenate(column) for column in columns]
    tables = list(zip(*columns, strict=True))
    with job(runtime, size) as work:
        most = work.block_rows(size // rows)
        blocks = chain.from_iterable(read_blocks(runtime, table, most) for table in tables)
        return collect_columns(runtime, tables[0], rows, blocks)
