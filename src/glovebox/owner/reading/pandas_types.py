"""What pandas keeps in an Arrow table's metadata: its index, and the meaning of periods."""

import json
import re
from collections.abc import Callable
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
    """Turns periods into the times at which they start, and leaves other values as they are."""
    # Arrow knows the type only once pandas has used it in this process.
    if isinstance(field.type, pa.ExtensionType) and field.type.extension_name == "pandas.period":
        details = field.type.__arrow_ext_serialize__()
    elif (field.metadata or {}).get(b"ARROW:extension:name") == b"pandas.period":
        details = field.metadata[b"ARROW:extension:metadata"]
    else:
        return lambda values: values
    frequency = json.loads(details)["freq"]

    def decode(periods: pa.Array) -> pa.Array:
        ordinals = getattr(periods, "storage", periods)
        starts = _starts(ordinals.fill_null(0).to_numpy(), frequency, field.name)
        return pa.array(starts, mask=ordinals.is_null().to_numpy(zero_copy_only=False))

    return decode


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
