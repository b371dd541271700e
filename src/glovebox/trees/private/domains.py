"""The public ranges and categories of a private fit's columns, label and weights."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from glovebox.core.secret import Secret
from glovebox.errors import TableError
from glovebox.frame.domains import Domains, Levels, Range, has_names_from_cells, public_names
from glovebox.frame.facts import derived_facts
from glovebox.frame.relation import Relation
from glovebox.ops.categories import names_of
from glovebox.ops.gaps import with_misses_as_gaps
from glovebox.ops.masks import unmasked
from glovebox.ops.meaning import has_kind
from glovebox.ops.names import CategorySet
from glovebox.ops.origins import origins
from glovebox.sealed.header import Column
from glovebox.trees.classes import Classes
from glovebox.trees.columns import plain_values, read_vector
from glovebox.trees.inputs import Examples, Features

MAX_COLUMNS = 500
_MATRIX = "X"


class NamedLevels(NamedTuple):
    names: CategorySet
    levels: Levels


class FitDomains(NamedTuple):
    # For each of the model's columns.
    columns: list[Range | NamedLevels]
    # None for a classifier.
    label: tuple[float, float] | None
    heaviest: float


def read_domains(
    examples: Examples, y: Any, sample_weight: Any, ranges: Any, categories: Any
) -> FitDomains:
    """From the call, or else from the schema. Raises TableError for what neither gives."""
    features, label, weight = examples.features, None, None
    columns, schema, parts = _each_column(features)
    names = list(columns)

    def add(argument: str, given: Any) -> str:
        column = unmasked(read_vector(argument, given))
        name = _range_key(argument, column, {*columns, *parts})
        columns[name] = with_misses_as_gaps(column)
        schema[name] = _with_plain_range(derived_facts(name, column, None).schema, column)
        return name

    if examples.classes is None:
        label = add("y", y)
    else:
        _require_public_classes(unmasked(read_vector("y", y)), examples.classes)
    if sample_weight is not None:
        weight = add("sample_weight", sample_weight)
    if features.names is None and isinstance(ranges, tuple | list):
        ranges = {_MATRIX: ranges}
    ranges, categories = _for_each_element(ranges, parts), _for_each_element(categories, parts)
    domains = Domains(Relation(features.runtime, columns), schema, ranges, categories)
    _require_categories(categories or (), schema)
    if features.names is None:
        _require_matrix_range(names, schema, ranges)

    bounds = domains.ranges(name for name in columns if schema[name].kind != "category")
    if weight is not None and bounds[weight].high <= 0:
        raise TableError(f"the range of {weight!r} has no weight above 0, so no row would count")
    return FitDomains(
        [bounds.get(n) or NamedLevels(names_of(columns[n]), domains.levels(n)) for n in names],
        None if label is None else (bounds[label].low, bounds[label].high),
        1.0 if weight is None else bounds[weight].high,
    )


def _each_column(
    features: Features,
) -> tuple[dict[str, Secret], dict[str, Column], dict[str, list[str]]]:
    """By name, each column and its schema. Then the names in each array or matrix."""
    if features.width > MAX_COLUMNS:
        raise TableError(
            f"a private fit takes at most {MAX_COLUMNS} columns, not {features.width:,}. Each "
            "takes a part of the budget, so choose those that matter"
        )
    names = features.names or [f"{_MATRIX}[{place}]" for place in range(features.width)]
    columns, schema, parts = dict[str, Secret](), dict[str, Column](), dict[str, list[str]]()
    for part, spec, places in zip(features.parts, features.schema, features.places, strict=True):
        own = [names[place] for place in places]
        if spec.name not in own:
            parts[spec.name] = own
            spec = replace(spec, range=spec.range or _joined_range(part))
        for place, name in enumerate(own):
            columns[name] = part if part.ndim == 1 else part[:, place]
            schema[name] = replace(spec, name=name, shape=())
    return columns, schema, parts


def _joined_range(matrix: Secret) -> tuple[float, float] | None:
    """The least that holds the declared ranges of all the columns that it was stacked from."""
    found = [origin.range for origin in origins(matrix)]
    ends = [end for pair in found for end in pair or ()]
    return (min(ends), max(ends)) if found and all(found) else None


def _range_key(argument: str, column: Secret, taken: Collection[str]) -> str:
    """What `ranges` calls the label or the weights: their sealed column, or else their argument."""
    sources = origins(column)
    name = sources[0].column if len(sources) == 1 else ""
    if not name or name in taken:
        name = argument
    while name in taken:
        name += "_"
    return name


def _with_plain_range(schema: Column, column: Secret) -> Column:
    """Numbers that the host gave are public, and so is their range."""
    values = plain_values(column)
    if values is None or not (finite := values[np.isfinite(values)]).size:
        return schema
    return replace(schema, range=(float(finite.min()), float(finite.max())))


def _for_each_element(given: Any, parts: Mapping[str, list[str]]) -> Any:
    """What is given for an array holds for each element that has nothing of its own."""
    if not isinstance(given, Mapping):
        return given
    shared = {name: value for part, value in given.items() for name in parts.get(part, ())}
    return shared | {name: value for name, value in given.items() if name not in parts}


def _require_categories(listed: Any, schema: Mapping[str, Column]) -> None:
    for name in listed if isinstance(listed, Mapping) else schema if listed else ():
        if schema[name].kind != "category":
            raise TableError(
                f"{name!r} holds numbers, which trees split by thresholds, so categories= cannot "
                f"list it. Give its range, as in ranges={{{name!r}: (low, high)}}"
            )


def _require_matrix_range(names: list[str], schema: Mapping[str, Column], ranges: Any) -> None:
    given, spec = ranges if isinstance(ranges, Mapping) else {}, schema[names[0]]
    is_known = spec.range or spec.dtype == "bool" or spec.kind == "category"
    if not is_known and not all(name in given for name in names):
        raise TableError(
            "private trees need a public range for the matrix. Give one, as in "
            "ranges={'X': (low, high)}, which is (0, 1) for table.features(ranges=\"schema\"). Or "
            "give a Table, whose ranges the owner can declare with `seal --schema` or `--range`"
        )


def _require_public_classes(labels: Secret, classes: Classes) -> None:
    if not has_kind(labels, "category"):
        return
    name = names_of(labels).encoding.column or "y"
    public_names(name, labels)
    if classes.names is names_of(labels) and has_names_from_cells(labels):
        raise TableError(
            f"the categories of {name!r} were taken from its cells, so no epsilon covers them. Ask "
            "the owner to declare them with `seal --schema`, or list the classes that you want, as "
            "n_classes=[...]"
        )
