"""Counting the cells that do not fit their field, and saying why, without quoting any."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from glovebox.owner.reading.cells import MISSING_NUMBER, with_plain_spaces
from glovebox.owner.reading.numbers import NumberFormat
from glovebox.owner.reading.shapes import is_in, to_mask
from glovebox.owner.reading.times import TimeFormat
from glovebox.owner.schemas import model
from glovebox.owner.schemas.model import DeclaredField
from glovebox.sealed.header import Column

SAMPLE_SIZE = 200


def explain(field: DeclaredField, sample: list[str]) -> str:
    """The likeliest cause of these misfits, with its remedy. Typed values give no sample."""
    if field.column:
        return _unlike_sealed(field.column)
    cells = pa.array(sample, pa.string())
    found = [(int(fits.sum()), cause) for fits, cause in _causes(field, cells)] if sample else []
    count, cause = max(found, key=lambda pair: pair[0], default=(0, ""))
    if 2 * count > len(sample):
        return cause
    if field.categories is not None:
        return "Add their names to its categories, or to missingValues if they mean no value."
    if field.type == "boolean":
        return "Check its type, and list its words in trueValues and falseValues."
    if field.temporal:
        return "Check its type and format, and that the times exist."
    if field.type == "integer":
        return "Check its type: a fraction needs number, and above 2^53 it must be required."
    return "Check its type, or list their text in missingValues if it means no value."


def _unlike_sealed(column: Column) -> str:
    """A sealed table has no field to edit."""
    table = "the table given to --schema"
    if column.categories and not column.category_names:
        return (
            f"Its names are secret in {table}, so only those of mock rows fit: category_1 to "
            f"category_{column.categories}. To seal real rows, its owner passes --like instead."
        )
    if column.categories:
        return f"Spell them as {table} does: `glovebox inspect --json` lists its names."
    written = "in ISO 8601" if column.temporal else "plainly"
    return f"It is {column.dtype} in {table}. Give it values that fit that, written {written}."


def _causes(field: DeclaredField, cells: pa.Array) -> Iterator[tuple[np.ndarray, str]]:
    """Changes to the field, each with the cells that it would make fit. Ties go to the first."""
    yield is_in(cells, MISSING_NUMBER), "They look like gaps: list their text in missingValues."
    format = field.format
    if isinstance(format, NumberFormat):
        unread = format.convert(cells, ()).misfits
        yield from ((fits & unread, cause) for fits, cause in _number_causes(format, cells))
    elif isinstance(format, TimeFormat) and format.temporal in ("date", "datetime"):
        yield from _date_causes(format, cells)
    elif field.categories is not None:
        names = pa.array(field.categories, pa.string())
        yield (
            to_mask(pc.is_in(pc.utf8_lower(cells), pc.utf8_lower(names))),
            "They differ from its categories in capitals only: spell both alike.",
        )
        yield (
            to_mask(pc.is_in(pc.utf8_rtrim(cells, "."), pc.utf8_rtrim(names, "."))),
            "They differ from its categories by a final full stop: spell both alike.",
        )
        yield (
            to_mask(pc.is_in(with_plain_spaces(cells), with_plain_spaces(names))),
            "They differ from its categories in a no-break or invisible space: spell both alike.",
        )


def _number_causes(format: NumberFormat, cells: pa.Array) -> Iterator[tuple[np.ndarray, str]]:
    def fits(**changes: object) -> np.ndarray:
        with suppress(ValueError):
            return ~replace(format, **changes).convert(cells, ()).misfits  # type: ignore[arg-type]
        return np.zeros(len(cells), bool)

    other = "," if format.decimal == "." else "."
    swapped = fits(decimal=other, group=format.decimal, whole=False)
    if format.whole:
        yield fits(whole=False), "They have fractions or too many digits: make its type number."
    for group in (other, " ", "'"):
        grouped = fits(group=group)
        cause = f'They have thousands marks: set its groupChar to "{group}".'
        if group == other and swapped[grouped].all():
            cause = f'They have the mark "{other}": set it as its groupChar or as its decimalChar.'
        yield grouped, cause
    yield swapped, f'Their decimal mark is "{other}": set its decimalChar and groupChar to match.'
    if format.unit is not None:
        yield fits(unit=None), f"Their unit is not its {model.UNIT}: convert them."
    yield (
        fits(bare=False, group=other, whole=False),
        "They have units, currencies or brackets: set its bareNumber to false.",
    )


def _date_causes(format: TimeFormat, cells: pa.Array) -> Iterator[tuple[np.ndarray, str]]:
    def fits(pattern: str, order: str | None = None) -> np.ndarray:
        return ~TimeFormat("datetime", pattern, order).convert(cells, ()).misfits

    if format.temporal == "date":
        yield fits(format.pattern, format.order), "They have times of day: make its type datetime."
    yield fits("any"), 'They are written another way: set its format to match, or to "any".'
    day_first, month_first = fits("any", "dmy"), fits("any", "mdy")
    yield (
        day_first & month_first,
        "They may have the day or the month first: set its format, as in %d/%m/%Y or %m/%d/%Y.",
    )
    yield day_first, "They have the day first: set its format to match, as in %d/%m/%Y."
    yield month_first, "They have the month first: set its format to match, as in %m/%d/%Y."
