"""What pandas keeps in an Arrow table's metadata: its index, its periods and its intervals."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from glovebox.errors import TableError

_MONTHS = ["JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"]
_WEEKDAYS = ["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"]
# Each unit's spellings since pandas 2.2 and before it, as NumPy's units.
_UNITS = {"D": "D", "h": "h", "H": "h", "min": "m", "T": "m", "s": "s", "S": "s"}
_UNITS |= {"ms": "ms", "L": "ms", "us": "us", "U": "us", "ns": "ns", "N": "ns"}


def data_columns(schema: pa.Schema) -> list[int]:
    """The positions of all but the columns in which pandas saves an index that has no name."""
    return [i for i, name in enumerate(schema.names) if not name.startswith("__index_level_")]


def range_index(schema: pa.Schema, rows: int) -> tuple[str, range] | None:
    """A named index of evenly spaced integers, of which pandas saves only the ends and the step."""
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if not isinstance(index, dict) or index["name"] is None or index["name"] in schema.names:
            continue
        values = range(index["start"], index["stop"], index["step"])
        if len(values) != rows:
            raise TableError(
                f"The index {index['name']!r} no longer fits the rows: some were added or removed "
                "after pandas wrote them. Save the DataFrame again, after reset_index()."
            )
        return str(index["name"]), values
    return None


def decoder(field: pa.Field) -> Callable[[pa.Array], pa.Array]:
    """Turns periods into the times at which they start, and intervals into their text."""
    if pa.types.is_dictionary(field.type) and has_extension(field.type):
        inner = decoder(pa.field(field.name, field.type.value_type))
        return lambda values: pa.DictionaryArray.from_arrays(
            values.indices, inner(values.dictionary), ordered=field.type.ordered
        )
    # Arrow knows a type only once pandas has used it in this process.
    if isinstance(field.type, pa.ExtensionType):
        name, details = field.type.extension_name, field.type.__arrow_ext_serialize__()
    else:
        name = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace")
        details = (field.metadata or {}).get(b"ARROW:extension:metadata")
    if name == "pandas.interval":
        return partial(_interval_texts, closed=json.loads(details)["closed"])
    if name != "pandas.period":
        return lambda values: values
    frequency = json.loads(details)["freq"]

    def decode(periods: pa.Array) -> pa.Array:
        ordinals = getattr(periods, "storage", periods)
        starts = _starts(ordinals.fill_null(0).to_numpy(), frequency, field.name)
        return pa.array(starts, mask=ordinals.is_null().to_numpy(zero_copy_only=False))

    return decode


def has_extension(kind: pa.DataType | None) -> bool:
    """Whether the values, or the categories, are of a type that `decoder` may have to convert."""
    values = kind.value_type if isinstance(kind, pa.DictionaryType) else kind
    return isinstance(values, pa.ExtensionType)


def _interval_texts(intervals: pa.Array, closed: str) -> pa.Array:
    """As pandas prints them: (0, 18]."""
    opening = "[" if closed in ("left", "both") else "("
    closing = "]" if closed in ("right", "both") else ")"
    pairs = getattr(intervals, "storage", intervals).to_pylist()
    texts = [pair and f"{opening}{pair['left']}, {pair['right']}{closing}" for pair in pairs]
    return pa.array(texts, pa.string())


def _starts(ordinals: np.ndarray, frequency: str, name: str) -> Any:
    """Periods are counted from 1970. A year, quarter or week is named for where it ends."""
    unit, _, end = re.sub("^[0-9]*", "", frequency).partition("-")
    if months := {"M": 1, "Q": 3, "Y": 12, "A": 12}.get(unit.removesuffix("E")):
        first = months * ordinals + _MONTHS.index(end or "DEC") - 11
        return first.astype("M8[M]").astype("M8[D]")
    if unit == "W":
        return (7 * ordinals + _WEEKDAYS.index(end or "SUN") - 10).astype("M8[D]")
    if unit not in _UNITS:
        raise TableError(
            f"Column {name!r} has periods of frequency {frequency!r}, which Glovebox does not "
            "know. Convert it with .dt.to_timestamp()."
        )
    times = ordinals.astype(f"M8[{_UNITS[unit]}]")
    return times.astype("M8[s]") if _UNITS[unit] in ("h", "m") else times
