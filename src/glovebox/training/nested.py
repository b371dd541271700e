"""Nested containers of plain values and arrays, as JSON. Reading it runs none of its code."""

import base64
import json
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from glovebox.errors import UnsupportedError

# The keys and positions that lead to a value.
Location: TypeAlias = tuple[object, ...]
Describe: TypeAlias = Callable[[Any, Location], Any]

_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"OrderedDict": OrderedDict, "Counter": Counter, "dict": dict}
_MAX_DEPTH = 100


def dumps(state: Any, describe: Describe) -> bytes:
    """`describe` turns any other value into JSON, or gives None if it cannot be saved."""
    return json.dumps(_encoded(state, (), describe)).encode()


def loads(text: bytes, restore: Callable[[Any], Any]) -> Any:
    """`restore` is given what `describe` made."""
    return _decoded(json.loads(text), restore)


def _encoded(value: Any, at: Location, describe: Describe) -> Any:
    if len(at) > _MAX_DEPTH:
        raise UnsupportedError(f"cannot save {shown(at[:3])}...: the state contains itself")
    if value is None or type(value) in (bool, int, float, str):
        return value
    if (leaf := describe(value, at)) is not None:
        return {"leaf": leaf}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        kind = type(value).__name__ if type(value) in _MAPPINGS.values() else "dict"
        pairs = [
            [_encoded(key, at, describe), _encoded(item, (*at, key), describe)]
            for key, item in value.items()
        ]
        # A model's state_dict has the versions of its layers in an attribute.
        extra = vars(value) if kind == "OrderedDict" else {}
        return {kind: [pairs, {name: _encoded(x, at, describe) for name, x in extra.items()}]}
    if type(value) in (list, *_COLLECTIONS.values()):
        items = [_encoded(item, (*at, place), describe) for place, item in enumerate(value)]
        return items if isinstance(value, list) else {type(value).__name__: items}
    raise UnsupportedError(
        f"cannot save {shown(at)}, a {type(value).__name__}: a checkpoint holds tensors, arrays, "
        "numbers, strings and None, in dicts, lists, tuples and sets. Save an object's "
        "state_dict(), its vars() or its str()"
    )


def _decoded(item: Any, restore: Callable[[Any], Any]) -> Any:
    if isinstance(item, list):
        return [_decoded(part, restore) for part in item]
    if not isinstance(item, dict):
        return item
    ((kind, body),) = item.items()
    if kind == "leaf":
        return restore(body)
    if kind == "bytes":
        return base64.b64decode(body)
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](_decoded(body, restore))
    pairs, extra = body
    mapping = _MAPPINGS[kind](dict(_decoded(pairs, restore)))
    for name, value in extra.items():
        vars(mapping)[name] = _decoded(value, restore)
    return mapping


def shown(at: Location) -> str:
    return "state" + "".join(f"[{key!r}]" for key in at)
