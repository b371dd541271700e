"""Reading a Table Schema, of version 1 or 2. What Glovebox does not act on is named in a note."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pyarrow as pa

from glovebox.errors import TableError
from glovebox.owner.paths import errors_with_path
from glovebox.owner.reading.numbers import NumberFormat
from glovebox.owner.reading.options import ReadingOptions
from glovebox.owner.reading.source import format_flag, format_names
from glovebox.owner.reading.times import TimeFormat
from glovebox.owner.reading.values import BooleanFormat
from glovebox.owner.schemas import from_header, misplaced, model
from glovebox.owner.schemas.conversion import parse_cells, tidied
from glovebox.owner.schemas.documents import Properties, find_schema, read_json
from glovebox.owner.schemas.model import DeclaredField, DeclaredSchema, Limits, ValueFormat
from glovebox.sealed.files import StrPath
from glovebox.sealed.header import DTYPES, MAX_RANK, Column

_TEXT_TYPES = ("string", "any")
_TIME_TYPES = ("date", "datetime", "time", "duration")
# The dtypes of the types without fractions. They hold no NaN, so they are for required fields.
_EXACT_DTYPES = dict.fromkeys(("integer", "year", "yearmonth", "date"), "int64")
_EXACT_DTYPES["boolean"] = "bool"
_VALUE_TYPES = tuple(dict.fromkeys(("number", *_EXACT_DTYPES, *_TIME_TYPES)))
_DATE_ORDERS = ("dmy", "mdy", "ymd")
_OTHER_TYPES = ("array", "object", "list", "geopoint", "geojson")
_LOWS, _HIGHS = {"minimum", "exclusiveMinimum"}, {"maximum", "exclusiveMaximum"}
_MATCHES = ("exact", "equal", "subset", "superset", "partial")
# These describe a table, and ask nothing of a reader.
_DESCRIPTIVE = {"$schema", "name", "title", "description", "example", "examples", "rdfType"}
_DESCRIPTIVE |= {"homepage", "version", "created", "keywords", "contributors", "floatNumber"}


def read_schema(
    schema: StrPath | Mapping[str, Any], options: ReadingOptions, like: Iterable[Column] = ()
) -> DeclaredSchema:
    """`schema` is parsed JSON, or the path of JSON or of a sealed table. Options fill in the rest.

    A field holds text if its namesake among the sealed columns `like` does.
    """
    if not isinstance(schema, str | os.PathLike | Mapping):
        raise TypeError("schema must be the path of a Table Schema or a sealed table, or a dict")
    with nullcontext() if isinstance(schema, Mapping) else errors_with_path(schema):
        reader = _SchemaReader(options, {column.name for column in like if column.kind == "text"})
        if isinstance(schema, Mapping):
            return reader.read(schema)
        if not from_header.is_sealed(schema):
            return reader.read(read_json(schema))
        columns = from_header.table_header(schema).columns
        found = reader.read({"fields": list(map(from_header.field_document, columns))})
        return replace(found, fields=tuple(map(from_header.completed, found.fields, columns)))


class _SchemaReader:
    def __init__(self, options: ReadingOptions, texts: Collection[str]) -> None:
        self._options, self._texts = options, texts
        self._chosen = options.kinds(
            [*options.categorical, *options.numeric, *options.id, *options.text, *options.drop], {}
        )
        self._notes: list[str] = []
        # The fields that have each property which is not acted on, by its name and a hint.
        self._unused: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._from_data: list[str] = []

    def read(self, document: Any) -> DeclaredSchema:
        schema = find_schema(document, self._notes)
        self._missing = schema.texts("missingValues", ("",))
        key = schema.take("primaryKey", default=[])
        self._key = key if isinstance(key, list) else [key]
        match = schema.choice("fieldsMatch", _MATCHES, "exact")
        items = enumerate(schema.take("fields", list, []), 1)
        fields = tuple(self._field(Properties(item, f"Field {n}")) for n, item in items)
        names = [field.name for field in fields]
        if not fields:
            raise TableError("The schema has no fields. List one for each column.")
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise TableError(f"More than one field is named {format_names(repeated)}. Rename them.")
        if not all(name in names for name in self._key):
            raise schema.error("primaryKey must list the names of fields.")
        named = [name for name, kind in self._chosen.items() if kind != "dropped"]
        if unknown := sorted(set(named).difference(names)):
            raise TableError(
                f"There is no field {format_names(unknown)}. It has {format_names(names)}."
            )
        self._add_notes([name for name in schema.left() if name not in _DESCRIPTIVE])
        extra, absent = match in ("subset", "partial"), match in ("superset", "partial")
        return DeclaredSchema(fields, extra, absent, tuple(self._notes))

    def _add_notes(self, unused: list[str]) -> None:
        parts = [f"its {name!r}{misplaced.hint_in_schema(name)}" for name in unused]
        parts += ["that its 'primaryKey' is unique"] if self._key else []
        parts += [
            f"{name!r} of {format_names(fields)}{hint}"
            for (name, hint), fields in self._unused.items()
        ]
        if parts:
            self._notes.append(f"Not checked or used, in the schema: {'; '.join(parts)}.")
        if self._from_data:
            self._notes.append(
                f"The schema marks the categories or ranges of {format_names(self._from_data)} as "
                "taken from the data. They are now public, and no epsilon covers them. Once you "
                f"have checked a field, delete its {model.FROM_DATA} line."
            )

    def _field(self, item: Properties) -> DeclaredField:
        name = item.take("name", str, "")
        if not tidied(name):
            raise item.error("it has no name. Give it that of its column.")
        item.where = f"Field {name!r}"
        constraints = Properties(item.take("constraints", dict, {}), item.where)
        role = item.choice(model.ROLE, ("id", "text", "drop"))
        chosen = self._chosen.get(name) or {"drop": "dropped"}.get(role, role)
        chosen = chosen or ("text" if name in self._texts else None)
        # The schema's own list is for values. In free text, "NA" is a text like any other.
        missing = item.texts("missingValues", () if chosen == "text" else self._missing)
        field = DeclaredField(
            name,
            item.choice("type", (*_TEXT_TYPES, *_VALUE_TYPES, *_OTHER_TYPES), "any"),
            missing=("", *map(tidied, (*missing, *self._options.missing))),
            required=constraints.take("required", bool, False) or name in self._key,
        )
        pattern = item.take("format", str, "default").removeprefix("fmt:") or "default"
        if chosen == "dropped":
            return replace(field, kind="dropped")
        if item.take(model.FROM_DATA):
            self._from_data.append(name)
        if is_unique := constraints.take("unique", bool, False):
            self._unused["unique", ""].append(name)
        is_listed = "categories" in item.left() or "enum" in constraints.left()
        is_key = is_unique or self._key == [name] or pattern == "uuid"
        if is_key and field.type in _TEXT_TYPES and not is_listed:
            chosen = chosen or "id"
        if chosen == "id":
            field = _id_field(field, constraints)
        elif chosen == "text":
            field = replace(field, kind="text")
        elif field.type in _TEXT_TYPES or (field.type == "integer" and "categories" in item.left()):
            field = self._category_field(field, item, constraints)
        elif field.type in _OTHER_TYPES:
            field = _array_field(field, item)
        else:
            dtype = _EXACT_DTYPES.get(field.type, "float64") if field.required else "float64"
            field = replace(field, dtype=dtype, format=self._format(field.type, pattern, item))
            field = replace(field, limits=self._limits(field, constraints))
        if chosen not in (None, field.kind):
            flag = format_flag("numeric" if chosen == "number" else "categorical", name)
            raise item.error(
                f"{flag} contradicts its type. Edit the schema, and leave the flag out."
            )
        left = [key for key in item.left() if key not in _DESCRIPTIVE]
        unused = [(key, misplaced.hint_in_field(key)) for key in left]
        unused += [(key, misplaced.hint_in_constraints(key)) for key in constraints.left()]
        if pattern != "default" and not (field.temporal and field.type in _TIME_TYPES):
            unused.append(("format", ""))
        for key in unused:
            self._unused[key].append(name)
        return field

    def _category_field(
        self, field: DeclaredField, item: Properties, constraints: Properties
    ) -> DeclaredField:
        item.take("categoriesOrdered", bool)  # Codes follow the list in any case.
        if field.type == "integer":
            field = replace(field, format=self._format("integer", "default", item))
        values = item.values("categories")
        values = constraints.values("enum") if values is None else values
        if values is None:
            return replace(field, kind="category")
        if not all(type(value) in (str, int) for value in values):
            raise item.error("its categories must be texts in quotes, or whole numbers.")
        if field.type == "integer":
            values = [_parse_value(field, value) for value in values]
            if not all(type(value) is int for value in values):
                raise item.error("its type is integer, so its categories must be whole numbers.")
        names = [str(value) for value in values if value != ""]
        if not names:
            raise item.error("its list of categories is empty. Fill it, or delete it.")
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise item.error(f"its categories have {format_names(repeated)} twice. Keep one.")
        if both := sorted(set(names).intersection(field.missing)):
            raise item.error(
                f"{format_names(both)} is both a category and a missing value. Remove it from one "
                "list, or give this field missingValues of its own."
            )
        return replace(field, kind="category", categories=tuple(names))

    def _format(self, type: str, pattern: str, item: Properties) -> ValueFormat:
        """How a field's cells are written."""
        if type == "boolean":
            true = tuple(map(tidied, item.texts("trueValues", BooleanFormat().true)))
            false = tuple(map(tidied, item.texts("falseValues", BooleanFormat().false)))
            if both := sorted(set(true).intersection(false)):
                raise item.error(f"{format_names(both)} is both true and false. Choose one.")
            return BooleanFormat(true, false)
        try:
            if type == "yearmonth":
                return TimeFormat("date", "%Y-%m")
            if type in _TIME_TYPES:
                order = item.choice(model.DATE_ORDER, _DATE_ORDERS, self._options.date_order)
                any_order = order and pattern == "default" and type in ("date", "datetime")
                return TimeFormat(cast(Any, type), "any" if any_order else pattern, order)
            group, unit = item.take("groupChar", str, ""), item.take(model.UNIT, str)
            implied = "," if "." in group else "." if "," in group else self._options.decimal
            decimal = item.take("decimalChar", str, implied or ".")
            bare = item.take("bareNumber", bool, True) and unit is None
            return NumberFormat(decimal, group, bare, unit, whole=type != "number")
        except ValueError as error:
            raise item.error(f"its format cannot be used: {error}.") from None

    def _limits(self, field: DeclaredField, constraints: Properties) -> Limits | None:
        def value_of(name: str, given: Any) -> float:
            if (value := _parse_value(field, given)) is None:
                raise constraints.error(f"its {name}, {given!r}, is not a finite {field.type}.")
            return value

        keys = [key for key in constraints.left() if key in _LOWS | _HIGHS]
        bounds = {key: value_of(key, constraints.take(key)) for key in keys}
        listed = constraints.values("enum")
        allowed = tuple(value_of("enum", value) for value in listed) if listed else None
        if not bounds and not allowed:
            return None
        lows, highs = ([bounds[key] for key in side & bounds.keys()] for side in (_LOWS, _HIGHS))
        low = max(lows, default=min(allowed or [-math.inf]))
        high = min(highs, default=max(allowed or [math.inf]))
        if low > high:
            raise constraints.error("its minimum is above its maximum.")
        excluded = tuple(bounds[key] for key in keys if key.startswith("exclusive"))
        limits = Limits(low, high, excluded, allowed)
        if limits.range is None:
            self._notes.append(
                f"Column {field.name!r} has a limit on one side only, so it has no public range."
            )
        return limits


def _parse_value(field: DeclaredField, given: Any) -> float | None:
    """A value in the schema as it would be sealed, or None if it is not one of the field's type."""
    if isinstance(given, str):
        found = parse_cells(field, pa.array([tidied(given)], pa.string()), ("",))
        given = None if found.misfits[0] or found.missing[0] else found.values[0].item()
    elif field.temporal or (isinstance(given, bool) and field.type != "boolean"):
        return None
    if not isinstance(given, int | float) or not abs(given) <= np.finfo(np.float64).max.item():
        return None
    return int(given) if given == int(given) and abs(given) < 2**63 else float(given)


def _id_field(field: DeclaredField, constraints: Properties) -> DeclaredField:
    length = constraints.take("maxLength", int)
    if length is not None and length < 1:
        raise constraints.error("maxLength must be 1 or more.")
    return replace(field, kind="id", max_bytes=length and min(length, model.MAX_ID_BYTES))


def _array_field(field: DeclaredField, item: Properties) -> DeclaredField:
    shape = item.take(model.SHAPE, list) if field.type == "array" else None
    if shape is None:
        raise item.error(
            f"the type {field.type} cannot be sealed. Make it a string, or pass "
            f"{format_flag('drop', field.name)}. An array of numbers needs a {model.SHAPE}."
        )
    if not 0 < len(shape) < MAX_RANK or not all(type(size) is int and size > 0 for size in shape):
        raise item.error(f"{model.SHAPE} must list sizes of 1 or more, as in [28, 28].")
    return replace(field, shape=tuple(shape), dtype=item.choice(model.DTYPE, DTYPES, "float64"))
