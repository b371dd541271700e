"""The ways in which `Table.features` encodes a column, and the ranges that they need."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from glovebox.core.secret import Secret
from glovebox.core.types import FLOAT32, FLOAT64
from glovebox.errors import ShapeError, TableError
from glovebox.frame.facts import Facts
from glovebox.frame.relation import Relation
from glovebox.ops.elementwise import clip, isfinite, isnan
from glovebox.ops.index import one_hot
from glovebox.ops.meaning import Meaning, with_meaning
from glovebox.ops.select import where
from glovebox.ops.shape import concatenate
from glovebox.ops.times import is_time, seconds
from glovebox.sealed.header import Column

_MAX_LEVELS = 1 << 16


def matrix(
    relation: Relation,
    facts: Mapping[str, Facts],
    columns: Iterable[str],
    ranges: Any,
    categorical: Iterable[str],
) -> Secret:
    """See `Table.features`. The result carries no mask."""
    names, known = relation.several(columns), relation.known
    levels = set(map(known, [categorical] if type(categorical) is str else categorical))
    if isinstance(ranges, Mapping):
        ranges = {known(name): pair for name, pair in ranges.items()}
    bounds = public_ranges([facts[name].schema for name in names], ranges, levels)
    parts = [_feature(relation.columns[c], facts[c], bounds.get(c), c in levels) for c in names]
    return concatenate(parts, axis=1)


def _feature(
    column: Secret, facts: Facts, bounds: tuple[float, float] | None, is_code: bool
) -> Secret:
    if categories := facts.schema.categories:
        return one_hot(column, categories)
    values, encoding = column.reshape(len(column), -1), facts.scale.encoding
    if bounds is None:
        found = standardised(values, *facts.scale.moments())
    else:
        found = (one_hot_between if is_code else scaled_between)(values, *bounds)
        encoding = replace(encoding, kind="range", public=(*bounds, is_code))
    return with_meaning(found, Meaning("features", (encoding,)))


def standardised(values: Secret, mean: Secret, deviation: Secret) -> Secret:
    """A column that varies by less than its own rounding counts as constant."""
    values = values.astype(FLOAT64)
    varies = deviation > np.finfo(FLOAT64).eps * abs(mean)
    return where(isfinite(values) & varies, (values - mean) / deviation, 0).astype(FLOAT32)


def scaled_between(values: Secret, low: float, high: float) -> Secret:
    values = values.astype(FLOAT64)
    scaled = clip((values - low) / (high - low), 0, 1) if low < high else 0
    return where(isnan(values), 0.5, scaled).astype(FLOAT32)


def one_hot_between(values: Secret, low: float, high: float) -> Secret:
    """[rows, elements] as [rows, elements * levels]."""
    hits: Secret = values[:, :, None] == np.arange(math.ceil(low), math.floor(high) + 1)
    return hits.reshape(len(values), -1).astype(FLOAT32)


def public_ranges(
    columns: Sequence[Column], ranges: Any, categorical: Collection[str]
) -> dict[str, tuple[float, float]]:
    """The (low, high) of each column that is not to be scaled by statistics. Raises TableError."""
    if ids := [column.name for column in columns if column.kind == "id"]:
        raise TableError(
            f"{ids[0]!r} holds ids, which make no feature. Leave it out, and export it beside the "
            "scores"
        )
    if texts := [column.name for column in columns if column.kind == "text"]:
        raise TableError(
            f"{texts[0]!r} holds text, which makes no feature. Leave it out, and give a model "
            f"table.tokens({texts[0]!r})"
        )
    all_declared = isinstance(ranges, str) and ranges == "schema"
    if not all_declared and ranges and not isinstance(ranges, Mapping):
        raise TableError(f'ranges must be "schema" or a dict of (low, high), not {ranges!r}')
    if others := sorted(set(categorical) - {column.name for column in columns}):
        raise TableError(f"categorical names {others[0]!r}, which is not among the columns")
    numbers = {column.name: column for column in columns if column.kind == "number"}
    given = ranges if isinstance(ranges, Mapping) else {}
    found = {name: given_range(name, pair, numbers) for name, pair in given.items()}
    wanted = [c for name, c in numbers.items() if all_declared or name in categorical]
    for column in wanted:
        if bounds := column.range or ((0, 1) if column.dtype == "bool" else None):
            found.setdefault(column.name, bounds)
    if lacking := [repr(column.name) for column in wanted if column.name not in found]:
        raise TableError(
            f"the owner declared no range for {', '.join(lacking[:8])}"
            f"{', ...' * (len(lacking) > 8)}. Ask for the table to be sealed with --range or "
            "--schema, or give ranges as a dict of (low, high)"
        )
    for name, (low, high) in found.items():
        levels = math.floor(high) - math.ceil(low) + 1
        if name in categorical and not (0 < levels <= _MAX_LEVELS and max(-low, high) < 2**63 - 1):
            raise TableError(
                f"the range of {name!r}, {low} to {high}, must hold 1 to {_MAX_LEVELS:,} whole "
                "numbers for it to be categorical. Give it another in ranges"
            )
    return found


def given_range(name: str, pair: Any, numbers: Mapping[str, Column]) -> tuple[float, float]:
    if name not in numbers:
        raise TableError(f"ranges names {name!r}, which is not a number among the columns")
    try:
        low, high = (_bound(given, numbers[name]) for given in pair)
    except ShapeError as error:
        raise TableError(f"in the range of {name!r}, {error}") from None
    except (TypeError, ValueError):
        low = high = math.nan
    if not 0 < high - low < math.inf:
        raise TableError(f"the range of {name!r} must be finite (low, high), not {pair!r}")
    return low, high


def _bound(given: Any, column: Column) -> float:
    if isinstance(given, str):
        with suppress(ValueError):
            return float(given)
    return float(seconds(given, column.temporal) if column.temporal and is_time(given) else given)
