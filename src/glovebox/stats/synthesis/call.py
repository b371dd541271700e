"""`Table.synthesize`: checks all that it can, and only then spends."""

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from glovebox.errors import TableError
from glovebox.frame.domains import Domains
from glovebox.frame.options import refuse_options, require_choice
from glovebox.frame.table import Table, relation_of
from glovebox.ops.encodings import warn
from glovebox.owner.ids import decode_ids
from glovebox.owner.mocking.values import MockColumn
from glovebox.sealed.header import Column
from glovebox.stats.frames import import_pandas
from glovebox.stats.spending import Spending
from glovebox.stats.synthesis.columns import ModelledCategory, ModelledNumber
from glovebox.stats.synthesis.synthesizer import Synthesizer
from glovebox.training.measurements import PrivateCall
from glovebox.training.private import Privacy

MAX_COLUMNS = 50
_MAX_DEFAULT_ROWS, _MAX_VALUES = 1_000_000, 200_000_000
_NOISY = 10  # A table with fewer rows than this many errors of a count gets a warning.
_HALF_WIDTH = 1.96  # Of a 95% interval, in standard deviations.


def synthesize(
    table: Table,
    *,
    privacy: Privacy,
    label: str | None = None,
    rows: int | None = None,
    seed: int | None = None,
    ranges: Any = None,
    categories: Any = None,
    dry_run: bool = False,
    **options: Any,
) -> Any:
    """docs/synthetic.md describes the arguments."""
    refuse_options("synthesize", options)
    if not isinstance(privacy, Privacy):
        raise TableError(
            f"privacy must be a gb.Privacy(epsilon, delta), not a {type(privacy).__name__}"
        )
    require_choice("dry_run", dry_run, True, False)
    _require_whole("rows", rows, 1)
    _require_whole("seed", seed, 0)
    pandas, relation, schema = import_pandas(), relation_of(table), table.schema
    if label is not None and not _is_modelled(schema[relation.known(label)]):
        raise TableError(f"the label must hold categories, booleans or numbers, unlike {label!r}")
    columns = _modelled(schema, Domains(relation, schema, ranges, categories))
    most_rows = _most_rows(table, rows)

    spending, random = Spending(relation, privacy, dry_run), np.random.default_rng(seed)
    total = spending.total if relation.mask is None else None
    synthesizer = Synthesizer(relation, columns, spending.deviation, total, random)
    names = ["count_error", "pair_count_error"]
    errors = pandas.DataFrame.from_dict(synthesizer.deviations(), "index", columns=names)
    errors *= _HALF_WIDTH
    if dry_run:
        return errors

    if (error := errors["count_error"].min()) > len(table) / _NOISY:
        warn(
            f"Counts may be off by {error:,.0f} or more, and the table's length is {len(table):,}, "
            "so the synthetic rows will be mostly noise. Spend a larger epsilon, or use fewer "
            "columns."
        )
    others = _stand_ins([schema[name] for name in schema if name not in columns], most_rows, random)

    def drawn() -> Any:
        count = most_rows if rows else min(most_rows, synthesizer.total)
        cells = synthesizer.sample(count) | {name: own[:count] for name, own in others.items()}
        return pandas.DataFrame({name: cells[name] for name in schema})

    try:
        with PrivateCall(relation.runtime, privacy) as call:
            synthesizer.learn(call, label)
        return drawn()
    except KeyboardInterrupt as interrupt:
        # To return the rows would let a script that was told to stop go on spending.
        if synthesizer.has_model:
            vars(interrupt)["rows"] = drawn()
            interrupt.add_note(
                "The budget is spent. Synthetic rows from what had been measured are in this "
                "exception's `rows`. At a prompt or in a notebook, that is sys.last_value.rows"
            )
        raise


def _require_whole(argument: str, value: Any, least: int) -> None:
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    if value is not None and not (is_whole and value >= least):
        raise TableError(f"{argument} must be a whole number from {least} up, not {value!r}")


def _is_modelled(column: Column) -> bool:
    return column.kind in ("number", "category") and not column.shape


def _modelled(
    schema: Mapping[str, Column], domains: Domains
) -> dict[str, ModelledCategory | ModelledNumber]:
    names = [name for name, column in schema.items() if _is_modelled(column)]
    if not names:
        raise TableError(
            "synthesize needs a column of numbers, times, booleans or categories, and there is "
            "none. For made-up ids, texts and arrays alone, `glovebox mock` needs no budget"
        )
    if len(names) > MAX_COLUMNS:
        raise TableError(
            f"synthesize counts every pair of columns, and takes at most {MAX_COLUMNS} columns, "
            f"not {len(names):,}. Choose those that matter, as in table.loc[:, [...]]"
        )
    ranges = domains.ranges(name for name in names if not domains.is_categorical(name))
    return {
        name: ModelledNumber(schema[name], ranges[name])
        if name in ranges
        else ModelledCategory(schema[name], domains.levels(name))
        for name in names
    }


def _most_rows(table: Table, rows: int | None) -> int:
    if not len(table):
        raise TableError("the table has no rows to learn from. `glovebox mock` makes some up")
    most = int(rows or min(len(table), _MAX_DEFAULT_ROWS))
    width = sum(math.prod(column.shape) for column in table.schema.values())
    if most * width > _MAX_VALUES:
        raise TableError(
            f"{most:,} rows would hold {most * width:,} values, and the limit is {_MAX_VALUES:,}. "
            f"Pass rows={_MAX_VALUES // width} or fewer"
        )
    return most


def _stand_ins(columns: list[Column], rows: int, random: np.random.Generator) -> dict[str, Any]:
    """Mock ids, texts and arrays, so that code which reads those columns still runs."""
    if noise := [repr(column.name) for column in columns if column.kind != "id"]:
        warn(
            f"Texts and arrays are not learned, so the cells of {', '.join(noise)} are random, as "
            "in mock rows. Do not tune on them."
        )
    cells: dict[str, Any] = {}
    for column in columns:
        mock = MockColumn(column, rows, rows, int(random.integers(2**32)), 0, None)
        if column.kind == "id":
            cells[column.name] = decode_ids(mock.stored().whole())
        elif column.kind == "text":
            cells[column.name] = mock.sentences().whole()
        else:
            cells[column.name] = import_pandas().Series(list(mock.stored().whole()), dtype=object)
    return cells
