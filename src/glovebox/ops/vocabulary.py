"""Looks secret integers up among public keys, in memory that grows with their sum."""

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from glovebox.core.secret import Secret, constant
from glovebox.core.types import INT64, Array
from glovebox.ops.elementwise import clip
from glovebox.ops.origins import Origin
from glovebox.ops.select import where
from glovebox.primitives.index import gather

# The keys in a node of the search tree.
_FAN_OUT = 16
# Keys that fill at least one part in this many of their span are looked up by position.
_DENSE = 4
MAX_TABULATED = 1 << 22
_WHOLE = re.compile(r"([-+]?[0-9]{1,30})(\.0*)?")


def look_up(keys: Array, values: Array, x: Secret, default: Any) -> Secret:
    """For each element of `x`, the value of the key that equals it, or `default`."""
    order = np.argsort(keys)
    keys, values, x = keys[order].astype(INT64), values[order], x.astype(INT64)
    if not len(keys):
        return constant(np.broadcast_to(np.array(default, values.dtype), x.shape))
    low, high = int(keys[0]), int(keys[-1])
    if high - low < _DENSE * len(keys) + _FAN_OUT:
        table = np.full(high - low + 1, default, values.dtype)
        table[keys - low] = values
        found, place, values = (x >= low) & (x <= high), x - low, table
    else:
        found, place = _search(keys, x)
    return where(found, gather(constant(values), place), np.array(default, values.dtype))


def _search(keys: Array, x: Secret) -> tuple[Secret, Secret]:
    """Whether each element is among the sorted keys, and where. It descends a B-tree."""
    levels = [keys]
    while len(levels[-1]) > _FAN_OUT:
        levels.append(levels[-1][::_FAN_OUT])
    place, wanted = constant(0), x[..., None]
    for level in reversed(levels):
        nodes = np.pad(level, (0, -len(level) % _FAN_OUT), "edge").reshape(-1, _FAN_OUT)
        node = constant(nodes[0]) if level is levels[-1] else gather(constant(nodes), place)
        place = clip(place * _FAN_OUT + (node <= wanted).sum(-1) - 1, 0, len(level) - 1)
    return (node == wanted).sum(-1) > 0, place


def whole_number(text: str) -> int | None:
    """The int64 that a text such as "-12", "007" or "3.0" stands for."""
    match = _WHOLE.fullmatch(text)
    return int(match[1]) if match and -(2**63) <= int(match[1]) < 2**63 else None


def public_values(sources: Iterable[Origin]) -> Array | None:
    """The whole numbers that these may be, in order. None if that is secret, or they are many."""
    parts = []
    for origin in sources:
        if origin.values is not None:
            parts.append(np.array(origin.values, INT64))
        elif origin.range is None:
            return None
        else:
            low, high = math.ceil(origin.range[0]), math.floor(origin.range[1])
            if high - low >= MAX_TABULATED or max(-low, high) >= 2**63 - 1:
                return None
            parts.append(np.arange(low, high + 1))
    return np.unique(np.concatenate(parts))
