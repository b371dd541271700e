"""One field of a draft, from what was inferred of its column and from a pass over its values."""

import math
from collections.abc import Sequence
from datetime import datetime
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from glovebox.owner.categories import Codebook, with_order
from glovebox.owner.reading.column_format import ColumnFormat
from glovebox.owner.reading.numbers import NumberFormat
from glovebox.owner.reading.shapes import is_in
from glovebox.owner.reading.source import MAX_EXACT_FLOAT, Field, TableSource
from glovebox.owner.reading.times import TimeFormat
from glovebox.owner.reading.values import BooleanFormat
from glovebox.owner.schemas import model

MAX_LISTED = 1000
RARE = 5
# So few categories are listed even if most rows differ.
_FEW = 20


class FieldDraft:
    """`format` is None for a table with types of its own. `missing` is the schema's own list."""

    def __init__(
        self,
        table: TableSource,
        field: Field,
        format: ColumnFormat | None,
        missing: Sequence[str],
        always_list: bool,
    ) -> None:
        self.name, self._field, self._format, self._missing = field.name, field, format, missing
        self._low, self._high, self._longest = math.inf, -math.inf, 0
        # The texts that mean no value elsewhere, and are values in this column.
        self._kept: set[str] = set()
        self._codebook, self._counts, self.unlisted = None, np.zeros(0, np.int64), False
        if field.kind == "category":
            texts = table.distinct(field)
            names = table.category_names_of(texts, None)
            self._keep(names)
            many = len(names) > MAX_LISTED or len(names) > max(_FEW, table.rows // 2)
            self.unlisted = many and not (always_list or field.order)
            if not self.unlisted:
                self._codebook = Codebook(texts, names, with_order(field.order, names))
                self._counts = np.zeros(len(self._codebook.names), np.int64)

    @property
    def rare(self) -> int:
        """How many of the listed categories are in few rows."""
        if self._codebook is None:
            return 0
        few = (self._counts > 0) & (self._counts < RARE)
        return int((few & ~is_in(self._codebook.names, [""])).sum())

    def add(self, values: Any) -> None:
        if self._codebook:
            self._counts += np.bincount(self._codebook.encode(values), minlength=len(self._counts))
        elif self._field.kind == "id":
            self._keep(values)
            self._longest = max(self._longest, pc.max(pc.binary_length(values)).as_py() or 0)
        elif self._field.kind == "number" and len(finite := values[np.isfinite(values)]):
            self._low = min(self._low, finite.min().item())
            self._high = max(self._high, finite.max().item())

    def descriptor(self) -> dict[str, Any]:
        item: dict[str, Any] = {"name": self.name, "type": "string"}
        constraints: dict[str, Any] = {}
        if self._field.kind == "text":
            own = list(self._format.missing) if self._format else [""]
            return item | {model.ROLE: "text", "missingValues": own}
        if self._field.kind == "number":
            item |= self._type_and_format()
            constraints = self._constraints(item["type"], item.get("format", "default"))
        elif self._field.kind == "id":
            item[model.ROLE] = "id"
            if self._longest > model.ID_BYTES:
                constraints["maxLength"] = model.id_bytes_for(self._longest)
        elif self._codebook and (names := list(filter(None, self._codebook.names.to_pylist()))):
            item["categories"] = names
            item |= {"categoriesOrdered": True} if self._field.order else {}
        from_data = [*(["categories"] if "categories" in item else []), *constraints]
        # Before the others, so that deleting its lines leaves no stray comma.
        marked = {"name": self.name} | (
            {model.FROM_DATA: ", ".join(from_data)} if from_data else {}
        )
        seen = sorted(self._format.missing) if self._format else []
        missing = [
            text for text in dict.fromkeys([*self._missing, *seen]) if text not in self._kept
        ]
        item |= {"missingValues": missing} if missing != list(self._missing) else {}
        return marked | item | ({"constraints": constraints} if constraints else {})

    def _keep(self, names: pa.Array) -> None:
        self._kept.update(names.filter(is_in(names, self._missing[1:])).unique().to_pylist())

    def _type_and_format(self) -> dict[str, Any]:
        field, format = self._field, self._format and self._format.values
        if field.shape:
            return {"type": "array", model.SHAPE: list(field.shape), model.DTYPE: field.dtype}
        if isinstance(format, TimeFormat):
            item = {
                "type": format.temporal,
                "format": format.pattern,
                model.DATE_ORDER: format.order,
            }
            return {key: value for key, value in item.items() if value not in (None, "default")}
        if isinstance(format, BooleanFormat):
            usual = BooleanFormat()
            true, false = [*usual.true, *format.true], [*usual.false, *format.false]
            words = {"trueValues": sorted(set(true)), "falseValues": sorted(set(false))}
            is_usual = {*true, *false} == {*usual.true, *usual.false}
            return {"type": "boolean"} | ({} if is_usual else words)
        types = {"bool": "boolean", "int32": "integer", "int64": "integer"}
        type = field.temporal or types.get(field.dtype, "number")
        if field.temporal or not isinstance(format, NumberFormat):
            return {"type": type}
        # Version 1 of the standard has thousands marks only for numbers.
        type = "number" if format.group and not self._is_long() else type
        marks = {"decimalChar": format.decimal, "groupChar": format.group, model.UNIT: format.unit}
        spelled = {key: value for key, value in marks.items() if value}
        if format.decimal == ".":
            del spelled["decimalChar"]
        return {"type": type} | spelled | ({} if format.bare else {"bareNumber": False})

    def _is_long(self) -> bool:
        return self._field.dtype == "int64" and max(-self._low, self._high) > MAX_EXACT_FLOAT

    def _constraints(self, type: str, pattern: str) -> dict[str, Any]:
        bounds: tuple[Any, Any] | None = None
        if type == "date" and self._low <= self._high:
            bounds = _whole_years(self._low, self._high, pattern)
        elif type in ("integer", "number") and self._low < self._high:
            bounds = _rounded_outwards(self._low, self._high)
        constraints: dict[str, Any] = (
            {"required": True} if self._is_long() and type == "integer" else {}
        )
        return constraints | ({"minimum": bounds[0], "maximum": bounds[1]} if bounds else {})


def _rounded_outwards(low: float, high: float) -> tuple[float, float] | None:
    """To the first digit of their difference, since the extremes are cells of some rows."""
    lowest, highest = Decimal(repr(low)), Decimal(repr(high))
    place = (highest - lowest).adjusted()
    ends = [
        end.scaleb(-place).to_integral_value(way).scaleb(place)
        for end, way in ((lowest, ROUND_FLOOR), (highest, ROUND_CEILING))
    ]
    first, last = (int(end) if place >= 0 and abs(end) < 2**63 else float(end) for end in ends)
    return (first, last) if math.isfinite(last - first) else None


def _whole_years(low: float, high: float, pattern: str) -> tuple[str, str] | None:
    """Written in the field's own format, as the standard asks."""
    years = np.array([math.floor(low), math.ceil(high)], "M8[s]").astype("M8[Y]").astype(np.int64)
    first, last = 1970 + int(years[0]), 1971 + int(years[1])
    if first < 1000 or last > (2068 if "%y" in pattern else 9999):
        return None
    if pattern in ("default", "any"):
        pattern = "%Y-%m-%d"
    return datetime(first, 1, 1).strftime(pattern), datetime(last, 1, 1).strftime(pattern)
